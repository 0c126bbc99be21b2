"""The first link: no card at all, or one that no driver can help."""

from deepspeech_tf.tools.doctor.finding import Finding, dotted
from deepspeech_tf.tools.doctor.machine import Machine
from deepspeech_tf.tools.doctor.probes import nvml
from deepspeech_tf.tools.doctor.rules import fixes


def no_gpu(machine: Machine) -> Finding:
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
        return Finding("macos", "info", cause, "This is a Mac.", "Train on the CPU, or on a Linux machine.")
    if host.container:
        return Finding(
            "container-without-gpu",
            "info",
            "This container has no NVIDIA GPU. If its host has one, it was started without --gpus all.",
            "There is no NVIDIA device file, driver or PCI card.",
            fixes.start_container_with_gpu(host),
        )
    if host.wsl:
        return Finding(
            "wsl-no-driver",
            "info",
            "Windows passes no NVIDIA GPU to WSL: there is none, or it has no driver.",
            "/usr/lib/wsl/lib/libcuda.so.1 does not exist.",
            fixes.install_driver(host),
        )
    return Finding(
        "no-gpu",
        "info",
        "This machine has no NVIDIA GPU.",
        "There is no NVIDIA card on the PCI bus, and no NVIDIA driver.",
        "Train on the CPU, or use a machine with an NVIDIA card.",
    )


def card_too_old(machine: Machine) -> Finding | None:
    cards = machine.host.pci_cards
    if not cards or any(card.generation != "Maxwell or older" for card in cards):
        return None
    return Finding(
        "card-too-old",
        "error",
        "The card is too old for this TensorFlow, whatever the driver.",
        f"{cards[0]}. TensorFlow needs compute capability {dotted(min(machine.build.capabilities))}.",
        "Use a GTX 10 card or newer, or train with --device cpu.",
    )


def card_lost(machine: Machine) -> Finding | None:
    reasons = {
        nvml.GPU_IS_LOST: "has fallen off the bus",
        nvml.RESET_REQUIRED: "needs a reset",
        nvml.INSUFFICIENT_POWER: "lacks a power cable",
    }
    for code in (machine.nvml.code, *(card.code for card in machine.nvml.cards)):
        if code in reasons:
            return Finding(
                "card-lost",
                "error",
                f"The GPU {reasons[code]}.",
                f"NVML returns {code}. {machine.cuda}",
                "Reboot. If it happens again, check the card's power cables, seating and cooling.",
            )
    return None
