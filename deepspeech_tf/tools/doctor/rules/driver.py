"""From the hardware up to `libcuda`: why CUDA offers no card."""

import os
from collections.abc import Callable

from deepspeech_tf.tools.doctor.finding import Finding, dotted, note, problem
from deepspeech_tf.tools.doctor.machine import Machine
from deepspeech_tf.tools.doctor.probes import cuda, nvml
from deepspeech_tf.tools.doctor.rules import fixes, visibility

LAST_BRANCH_FOR_PASCAL = 580


def first_broken_link(machine: Machine) -> Finding | None:
    """None if CUDA offers a card and NVML starts, even if the PCI bus shows none: containers and WSL2 hide it."""
    if machine.cuda.cards:
        return _driver_too_old(machine) or _nvml_fails(machine)
    if machine.host.platform != "linux" or not machine.gpu_present:
        return _no_gpu(machine)
    return next(filter(None, (rule(machine) for rule in _CHAIN)), None) or _cuda_fails(machine)


def _no_gpu(machine: Machine) -> Finding:
    host = machine.host
    if host.platform == "win32":
        return Finding(
            "native-windows",
            "error" if host.windows_driver else "info",
            "TensorFlow cannot use a GPU on native Windows.",
            f"That ended with 2.10. Windows has {'an' if host.windows_driver else 'no'} NVIDIA driver.",
            fixes.steps("With an NVIDIA card, work inside WSL2:", "wsl --install"),
        )
    if host.platform == "darwin":
        cause = "TensorFlow has no CUDA build for macOS."
        return note("macos", cause, "This is a Mac.", "Train on the CPU, or on a Linux machine.")
    if host.container:
        return note(
            "container-without-gpu",
            "This container has no NVIDIA GPU. If its host has one, it was started without --gpus all.",
            "There is no NVIDIA device file, driver or PCI card.",
            fixes.start_container_with_gpu(host),
        )
    if host.wsl:
        return note(
            "wsl-no-driver",
            "Windows passes no NVIDIA GPU to WSL: there is none, or it has no driver.",
            "/usr/lib/wsl/lib/libcuda.so.1 does not exist.",
            fixes.install_driver(host),
        )
    return note(
        "no-gpu",
        "This machine has no NVIDIA GPU.",
        "There is no NVIDIA card on the PCI bus, and no NVIDIA driver.",
        "Train on the CPU, or use a machine with an NVIDIA card.",
    )


def _card_too_old(machine: Machine) -> Finding | None:
    cards = machine.host.pci_cards
    if not cards or any(card.generation != "Maxwell or older" for card in cards):
        return None
    return problem(
        "card-too-old",
        "The card is too old for this TensorFlow, whatever the driver.",
        f"{cards[0]}. TensorFlow needs compute capability {dotted(min(machine.build.capabilities))}.",
        "Use a GTX 10 card or newer, or train with --device cpu.",
    )


def _card_lost(machine: Machine) -> Finding | None:
    reasons = {
        nvml.GPU_IS_LOST: "has fallen off the bus",
        nvml.RESET_REQUIRED: "needs a reset",
        nvml.INSUFFICIENT_POWER: "lacks a power cable",
    }
    for code in (machine.nvml.code, *(card.code for card in machine.nvml.cards)):
        if code in reasons:
            return problem(
                "card-lost",
                f"The GPU {reasons[code]}.",
                f"NVML returns {code}. {machine.cuda}",
                "Reboot. If it happens again, check the card's power cables, seating and cooling.",
            )
    return None


def _driver_crashes(machine: Machine) -> Finding | None:
    failure = machine.cuda.failure
    if failure is None:
        return None
    if failure.hung:
        fix = 'Reboot; "sudo dmesg | grep NVRM" shows what the driver says. If it is only slow to wake:'
        fix = fixes.steps(fix, "sudo nvidia-smi --persistence-mode=1")
        return problem("driver-hangs", "The NVIDIA driver does not answer.", str(failure), fix)
    evidence = f"{failure} The library is {machine.cuda.path or 'libcuda.so.1'}."
    fix = f"Reboot. If that does not help: {fixes.install_driver(machine.host)}"
    return problem("driver-crashes", "The NVIDIA driver's library crashes.", evidence, fix)


def _wrong_libcuda(machine: Machine) -> Finding | None:
    host, driver = machine.host, machine.cuda
    folder = os.path.basename(os.path.dirname(driver.real_path))
    if driver.code == cuda.STUB_LIBRARY or folder == "stubs":
        name, cause = "stub-libcuda", "A stub libcuda, which is only meant for linking, hides the real driver."
    elif driver.code == cuda.COMPAT_NOT_SUPPORTED or (folder == "compat" and driver.code == cuda.DRIVER_MISMATCH):
        name, cause = "compat-libcuda", "A forward-compatibility libcuda does not suit this card or driver."
    else:
        return None
    command = fixes.drop_from_library_path(host, driver.path)
    if command:
        fix = fixes.steps("Take its folder out of LD_LIBRARY_PATH:", command)
    else:
        fix = f"Take {os.path.dirname(driver.path)} out of /etc/ld.so.conf.d, or the file out of that folder, "
        fix += 'then run "sudo ldconfig".'
    if host.container and not host.has_gpu_nodes:
        fix += f"\nThis container also has no GPU device file. {fixes.start_container_with_gpu(host)}"
    return problem(name, cause, str(driver), fix)


def _wsl(machine: Machine) -> Finding | None:
    host, driver = machine.host, machine.cuda
    if not host.wsl or host.container:
        return None
    if not host.windows_driver or not host.has_gpu_nodes:
        absent = "/usr/lib/wsl/lib/libcuda.so.1" if host.has_gpu_nodes else "/dev/dxg"
        fix = f'{fixes.install_driver(host)} It needs WSL 2 ("wsl --update") and Windows build 19044 or later.'
        evidence = f"{absent} does not exist. {driver}"
        return problem("wsl-no-driver", "Windows passes no NVIDIA GPU to WSL.", evidence, fix)
    if driver.path and "/usr/lib/wsl/" not in driver.real_path:
        return problem(
            "wsl-linux-driver",
            "A Linux NVIDIA driver inside WSL2 hides the one that Windows provides.",
            f"{driver} The right one is /usr/lib/wsl/lib/libcuda.so.1.",
            fixes.steps(
                "Remove the driver packages inside WSL2. On Ubuntu:",
                "sudo apt purge 'nvidia-driver-*' 'libnvidia-compute-*' && sudo ldconfig",
            ),
        )
    return None


def _driver_too_new(machine: Machine) -> Finding | None:
    host, version = machine.host, machine.driver_version
    cards = host.pci_cards
    if not cards or any(card.generation == "Turing or newer" for card in cards):
        return None
    branch = version.partition(".")[0]
    if not host.open_module and not (branch.isdigit() and int(branch) > LAST_BRANCH_FOR_PASCAL):
        return None
    return problem(
        "driver-too-new",
        "The NVIDIA driver does not support this card.",
        f"{cards[0]}; driver {version}{' with the open kernel module' if host.open_module else ''}.",
        fixes.install_driver(host),
    )


def _version_mismatch(machine: Machine) -> Finding | None:
    host, driver = machine.host, machine.cuda
    module, library = host.module_version, driver.driver_version
    # A forward-compatibility libcuda is meant to differ from the module.
    differ = module and library and module != library and "/compat/" not in driver.real_path
    if not (differ or driver.code == cuda.DRIVER_MISMATCH or machine.nvml.code == nvml.VERSION_MISMATCH):
        return None
    versions = f"The kernel module is {module} and libcuda is {library}. " if differ else ""
    fix = fixes.steps("Reboot, to load the updated module:", "sudo reboot")
    if host.container:
        fix = "Reboot the host. If the image holds an NVIDIA driver, remove it: the host's is passed in."
    cause = "The driver's libraries do not match its loaded kernel module, as after a driver update."
    return problem("driver-mismatch", cause, f"{versions}{driver} {machine.nvml}", fix)


def _driver_too_old(machine: Machine) -> Finding | None:
    version, needed = machine.cuda.version, machine.build.cuda[0]
    if version is None or version[0] >= needed:
        return None
    release = f"Driver {machine.driver_version}" if machine.driver_version else "The driver"
    return problem(
        "driver-too-old",
        "The NVIDIA driver is too old for this TensorFlow.",
        f"{release} serves CUDA up to {dotted(version)}, and TensorFlow needs "
        f"CUDA {needed}, which came with driver 525.",
        fixes.install_driver(machine.host),
    )


def _module_not_loaded(machine: Machine) -> Finding | None:
    host = machine.host
    holders = {card.driver for card in host.pci_cards}
    if host.wsl or machine.nvml.cards or "nvidia" in holders:
        return None
    cards = "".join(f"{card}, held by {card.driver or 'no driver'}. " for card in host.pci_cards)
    if "nouveau" in holders:
        cause = "The card is held by nouveau, the free driver, which has no CUDA."
        return problem("nouveau", cause, cards.strip(), fixes.install_driver(host))
    if "vfio-pci" in holders:
        fix = "Train in that virtual machine, or remove the vfio-pci setting from /etc/modprobe.d and reboot."
        return problem("vfio", "The card is reserved for a virtual machine.", cards.strip(), fix)
    if host.module_version or host.has_gpu_nodes:
        return None
    if not host.pci_cards and machine.nvml.code != nvml.DRIVER_NOT_LOADED:
        return None
    evidence = f"{cards}/proc/driver/nvidia/version does not exist. {machine.cuda} {machine.nvml}"
    if not machine.cuda.path and not machine.nvml.loaded:
        cause = f"There is an NVIDIA card, but {'the host has ' if host.container else ''}no NVIDIA driver."
        return problem("no-driver", cause, evidence, fixes.install_driver(host))
    if host.secure_boot:
        return problem(
            "secure-boot",
            "The NVIDIA kernel module is not loaded, most likely because Secure Boot refuses it.",
            f"Secure Boot is on. {evidence}",
            f"Use a signed module, or turn Secure Boot off in the firmware. {fixes.install_driver(host)}",
        )
    return problem(
        "module-not-loaded",
        "The NVIDIA driver is installed, but its kernel module is not loaded, as after a kernel update.",
        evidence,
        fixes.steps(
            f"Rebuild it for this kernel{', on the host,' if host.container else ''} and reboot:",
            "sudo dkms autoinstall && sudo reboot",
        )
        + "\nIf that builds nothing, install the driver again.",
    )


def _libcuda_missing(machine: Machine) -> Finding | None:
    host, driver = machine.host, machine.cuda
    if driver.path:
        return None
    if host.container:
        fix = fixes.start_container_with_gpu(host)
    elif host.wsl:
        command = "export LD_LIBRARY_PATH=/usr/lib/wsl/lib:$LD_LIBRARY_PATH"
        fix = fixes.steps("Let the loader find the library that Windows provides:", command)
    else:
        fix = fixes.install_driver(host)
    cause = f"The driver's CUDA library {'is not installed' if driver.missing else 'does not load'}."
    return problem("libcuda-missing", cause, f"{driver} {machine.nvml}", fix)


def _mig_without_instance(machine: Machine) -> Finding | None:
    cards = machine.nvml.cards
    if not cards or any(card.mig_instances != 0 for card in cards):
        return None
    return problem(
        "mig-without-instance",
        "The card is in MIG mode, and no instance of it is assigned to you.",
        f"{cards[0].name} has MIG on and no instance. {machine.cuda}",
        'Ask the administrator for an instance, and put its MIG-... name from "nvidia-smi -L" in CUDA_VISIBLE_DEVICES.',
    )


def _fabric_not_ready(machine: Machine) -> Finding | None:
    if machine.cuda.code != cuda.SYSTEM_NOT_READY:
        return None
    fix = fixes.steps("Start it on the host:", "sudo systemctl enable --now nvidia-fabricmanager")
    cause = "The system is not ready: a machine with NVSwitch needs NVIDIA's fabric manager running."
    return problem("fabric-not-ready", cause, str(machine.cuda), fix)


def _uvm_broken(machine: Machine) -> Finding | None:
    host = machine.host
    if machine.cuda.code != cuda.UNKNOWN or host.wsl or not machine.nvml.cards:
        return None
    evidence = f"{machine.cuda} {machine.nvml}"
    command = "sudo modprobe -r nvidia_uvm && sudo modprobe nvidia_uvm"
    if "/dev/nvidia-uvm" not in host.nodes:
        evidence, command = f"{evidence} /dev/nvidia-uvm does not exist.", "sudo nvidia-modprobe -c 0 -u"
    advice = "Run this on the host and start the container again" if host.container else "Run this"
    cause = "The driver's nvidia_uvm module is missing, or was broken by suspending the machine."
    return problem("uvm-broken", cause, evidence, fixes.steps(f"{advice}, or reboot:", command))


def _nvml_fails(machine: Machine) -> Finding | None:
    """TensorFlow starts NVML right after CUDA. If that fails it lists no GPU, and logs nothing."""
    host, management = machine.host, machine.nvml
    if not management.code and not (management.failure and management.failure.stage == nvml.STARTING):
        return None
    if known := _card_lost(machine) or _version_mismatch(machine) or visibility.no_access(machine):
        return known
    if host.container:
        fix = fixes.start_container_with_all_of_the_driver()
    elif "stubs" in host.variables.get("LD_LIBRARY_PATH", ""):
        fix = "Take the stubs folder out of LD_LIBRARY_PATH."
    else:
        fix = fixes.install_driver(host)
    cause = "CUDA works, but TensorFlow also needs the driver's libnvidia-ml.so.1 (NVML), which does not."
    return problem("nvml-fails", cause, f"{machine.cuda} {management}", fix)


def _cuda_fails(machine: Machine) -> Finding:
    """No known cause fits, but a libcuda that loads and then fails is always worth saying."""
    host = machine.host
    if machine.cuda.code in (0, cuda.NO_DEVICE):
        cause, fix = "The NVIDIA driver is installed, but finds no GPU.", "Check that the card is attached. "
    else:
        cause, fix = "The NVIDIA driver is installed, but CUDA does not start.", ""
    fix += 'Reboot; "nvidia-smi" and "sudo dmesg | grep NVRM" show what the driver says.'
    if machine.cuda.code == cuda.UNKNOWN and not host.wsl:
        fix += " After a suspend, reloading the nvidia_uvm module is enough."
    if host.container and not host.has_gpu_nodes:
        fix += f"\nThis container also has no GPU device file. {fixes.start_container_with_gpu(host)}"
    return problem("cuda-fails", cause, f"{machine.cuda} {machine.nvml}", fix)


# From the hardware upwards, except that a stub or a crash comes early: it makes the later evidence worthless.
_CHAIN: tuple[Callable[[Machine], Finding | None], ...] = (
    _card_too_old,
    _card_lost,
    _driver_crashes,
    _wrong_libcuda,
    _wsl,
    _driver_too_new,
    _version_mismatch,
    _module_not_loaded,
    _driver_too_old,
    visibility.withheld_by_container,
    visibility.container_without_gpu,
    visibility.no_access,
    _libcuda_missing,
    _mig_without_instance,
    visibility.hidden_by_variable,
    _fabric_not_ready,
    _uvm_broken,
)
