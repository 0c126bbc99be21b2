"""Commands and advice that several findings share."""

import os
import shlex
import sys

from deepspeech_tf.tools.doctor.probes.host import Host

IMAGE = "deepspeech-tf"
_RUN_OPTIONS = '--shm-size=1g --ulimit memlock=-1 -v "$PWD:/workspace" -w /workspace'
DOCKER_RUN = f'docker run --rm -it --gpus all --user "$(id -u):$(id -g)" {_RUN_OPTIONS} {IMAGE} doctor'
PODMAN_RUN = f"podman run --rm -it --device nvidia.com/gpu=all --userns=keep-id {_RUN_OPTIONS} {IMAGE} doctor"

TENSORFLOW = "tensorflow>=2.22,<2.23"
CUDNN_PIN = "nvidia-cudnn-cu12==9.10.2.21"  # the last cuDNN for Pascal and Volta
GPU_PACKAGES = ("tensorflow[and-cuda]>=2.22,<2.23", CUDNN_PIN)


def pip(*words: str) -> str:
    """A pip command for this very interpreter, so that nothing is installed into another environment."""
    return shlex.join([sys.executable, "-m", "pip", *words])


INSTALL_FOR_GPU = pip("install", *GPU_PACKAGES)
REINSTALL = pip("install", "--force-reinstall", *GPU_PACKAGES)


def steps(advice: str, *commands: str | None) -> str:
    """The advice, with each command that applies indented on a line of its own."""
    return "\n".join([advice, *(f"  {command}" for command in commands if command)])


def start_container_with_gpu(host: Host) -> str:
    if host.container == "Kubernetes":
        return 'Give the pod a GPU: add "nvidia.com/gpu: 1" under resources.limits (Docker: --gpus all).'
    if host.container == "Apptainer":
        return "Start it with --nv, which is Apptainer's --gpus all."
    if host.container == "Podman":
        return steps("Start it with the GPU (with Docker: --gpus all):", PODMAN_RUN)
    return (
        steps("Start the container with --gpus all:", DOCKER_RUN)
        + '\nIf Docker answers "could not select device driver", install the NVIDIA Container Toolkit on '
        "the host and restart Docker."
    )


def start_container_with_all_of_the_driver() -> str:
    settings = "-e NVIDIA_VISIBLE_DEVICES=all -e NVIDIA_DRIVER_CAPABILITIES=compute,utility"
    line = DOCKER_RUN.replace("--gpus all", f"--gpus all {settings}")
    return steps("Start a new container with these variables, which are read only at its start:", line)


def install_driver(host: Host, oldest: str = "525 or later (555 for an H100 or H200)") -> str:
    if host.wsl:
        return 'Install the current NVIDIA driver in Windows, never inside WSL2, then run "wsl --shutdown".'
    place = " on the host" if host.container else ""
    if any(card.generation in ("Pascal", "Volta") for card in host.pci_cards):
        return steps(
            f"Install the proprietary 580 driver{place}, the last for this card, and reboot. On Ubuntu:",
            "sudo apt install nvidia-driver-580 && sudo reboot",
        )
    return steps(
        f"Install NVIDIA's driver{place}, {oldest}, and reboot. On Ubuntu:",
        "sudo ubuntu-drivers install && sudo reboot",
    )


def drop_from_library_path(host: Host, library: str) -> str | None:
    """The command that takes a library's folder out of LD_LIBRARY_PATH, or None if it is not in it."""
    folders = [folder for folder in host.variables.get("LD_LIBRARY_PATH", "").split(":") if folder]
    kept = [folder for folder in folders if os.path.abspath(folder) != os.path.dirname(library)]
    if kept == folders:
        return None
    return f"export LD_LIBRARY_PATH={shlex.quote(':'.join(kept))}" if kept else "unset LD_LIBRARY_PATH"


def more_shared_memory(host: Host) -> str:
    if host.container:
        return "Start the container with --shm-size=1g --ulimit memlock=-1."
    return steps("Free some of it, or enlarge it:", "sudo mount -o remount,size=1G /dev/shm")
