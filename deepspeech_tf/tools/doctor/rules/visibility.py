"""A working card that is kept from this process: by its container, by permissions or by a variable."""

import shlex

from deepspeech_tf.tools.doctor.finding import Finding, problem, warning
from deepspeech_tf.tools.doctor.machine import Machine
from deepspeech_tf.tools.doctor.probes import cuda, nvml
from deepspeech_tf.tools.doctor.rules import fixes

VISIBLE = "CUDA_VISIBLE_DEVICES"


def withheld_by_container(machine: Machine) -> Finding | None:
    host = machine.host
    if not host.container:
        return None
    devices = host.variables.get("NVIDIA_VISIBLE_DEVICES")
    abilities = host.variables.get("NVIDIA_DRIVER_CAPABILITIES", "")
    # Working containers have "void" too, when CDI gave them their GPU, so the devices must really be absent.
    no_card = not any(node[-1].isdigit() or node == "/dev/dxg" for node in host.nodes)
    if devices in ("", "none", "void") and no_card:
        evidence = f"NVIDIA_VISIBLE_DEVICES={shlex.quote(devices)}, and there is no GPU device file."
    elif abilities and not {"compute", "all"} & set(abilities.split(",")) and machine.cuda.missing:
        evidence = f"NVIDIA_DRIVER_CAPABILITIES={abilities} lacks compute. {machine.cuda} {machine.nvml}"
    else:
        return None
    fix = fixes.start_container_with_all_of_the_driver()
    return problem("container-withholds-gpu", "The container's variables withhold the GPU.", evidence, fix)


def container_without_gpu(machine: Machine) -> Finding | None:
    host, driver = machine.host, machine.cuda
    if not host.container or host.has_gpu_nodes or machine.nvml.cards:
        return None
    if not driver.missing and driver.code != cuda.NO_DEVICE:
        return None
    if driver.path and VISIBLE in host.variables and not _valid_prefix(machine):
        return None  # the variable alone explains cuInit's answer
    signs = [f"The host has an {card}." for card in host.pci_cards[:1]]
    signs += [f"The host runs driver {host.module_version}."] if host.module_version else []
    signs += [f"{'/dev/dxg' if host.wsl else '/dev/nvidiactl'} does not exist here.", str(driver)]
    cause = "This container was started without the GPU."
    return problem("container-without-gpu", cause, " ".join(signs), fixes.start_container_with_gpu(host))


def no_access(machine: Machine) -> Finding | None:
    host, closed = machine.host, machine.cuda.closed_nodes
    codes = {machine.nvml.code, *(card.code for card in machine.nvml.cards)}
    denied = next((node for node in closed if node.error == "EACCES"), None)
    if denied or nvml.NO_PERMISSION in codes:
        group = str(denied.group) if denied else '"$(stat -c %g /dev/nvidiactl)"'
        evidence = f"{denied.path} has mode {denied.mode:04o} and group {group}. " if denied else ""
        if host.container:
            line = fixes.DOCKER_RUN.replace("--gpus all", f"--gpus all --group-add {group}")
            fix = fixes.steps("Start the container in the group that owns them:", line)
        else:
            command = f'sudo usermod -aG "$(stat -c %G {denied.path if denied else "/dev/nvidiactl"})" "$USER"'
            fix = fixes.steps("Join the group that owns them, then log in again:", command)
        cause = "This user may not open the GPU's device files."
        return problem("no-permission", cause, f"{evidence}{machine.nvml}", fix)
    # A job is often barred from other jobs' cards, but never from the control file.
    barred = any(node.path == "/dev/nvidiactl" for node in closed)
    evidence = f"Opening {closed[0].path} gives {closed[0].error}. " if closed else ""
    if host.container and host.has_gpu_nodes and (barred or machine.nvml.code == nvml.UNKNOWN):
        return problem(
            "container-lost-gpu",
            "The container has lost its GPU, as happens when systemd reloads on the host.",
            f"{evidence}{machine.nvml}",
            "Start the container again. To stop it recurring, update the NVIDIA Container Toolkit.",
        )
    if (closed and not machine.nvml.cards) or nvml.BLOCKED in codes:
        fix = "Ask the job scheduler for a GPU (Slurm: --gres=gpu:1), or ask the administrator."
        cause = "The system bars this process from the GPU."
        return problem("gpu-blocked", cause, f"{evidence}{machine.nvml}", fix)
    return None


def hidden_by_variable(machine: Machine) -> Finding | None:
    value = machine.host.variables.get(VISIBLE)
    if value is None or machine.cuda.code not in (0, cuda.NO_DEVICE, cuda.INVALID_DEVICE):
        return None
    evidence = f"{VISIBLE}={shlex.quote(value)}. {machine.cuda} {machine.nvml}"
    if value.strip() in ("", "-1", "NoDevFiles"):  # the last is Slurm's word for a job without a GPU
        fix = fixes.steps("Unset it (in a scheduler's job, ask for a GPU instead):", f"unset {VISIBLE}")
        return problem("gpus-hidden", f"{VISIBLE} hides every GPU.", evidence, fix)
    if _valid_prefix(machine) == value.split(","):
        return None
    cause = f"{VISIBLE} names a card that is not there, or names one twice."
    return problem("visible-devices-invalid", cause, evidence, _choose_cards(machine))


def list_cut_short(machine: Machine) -> Finding | None:
    """CUDA reads the list up to its first invalid entry, and drops the rest without a word."""
    value, offered = machine.host.variables.get(VISIBLE, ""), len(machine.cuda.cards)
    entries = [entry for entry in value.split(",") if entry.strip()]
    if len(entries) <= offered:
        return None
    return warning(
        "visible-devices-invalid",
        f'CUDA ignores {VISIBLE} from "{entries[offered]}" onwards.',
        f"{VISIBLE}={shlex.quote(value)}. {machine.cuda}",
        _choose_cards(machine),
    )


def _valid_prefix(machine: Machine) -> list[str]:
    """The leading entries that name a card. Where NVML lists none, card 0 is assumed."""
    cards, valid = machine.nvml.cards, []
    for entry in machine.host.variables[VISIBLE].split(","):
        by_index = entry.strip().isdecimal() and int(entry) < max(len(cards), 1)
        by_uuid = entry.startswith("GPU-") and any(card.uuid.startswith(entry) for card in cards)
        if entry in valid or not (by_index or by_uuid):
            break
        valid.append(entry)
    return valid


def _choose_cards(machine: Machine) -> str:
    fix = fixes.steps("Unset it:", f"unset {VISIBLE}")
    if not machine.nvml.cards:
        return fix
    cards = (f"{card.index}: {card.name} ({card.uuid})" for card in machine.nvml.cards)
    return fixes.steps(f"{fix}\nor set CUDA_DEVICE_ORDER=PCI_BUS_ID and choose among:", *cards)
