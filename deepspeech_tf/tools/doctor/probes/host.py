"""What /proc, /sys, /dev and the environment say. Reads files only, so it cannot crash or hang."""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from deepspeech_tf.devices.machine import cpu_quota

# Tests lay out another machine's /proc, /sys and /dev under the folder that this variable names.
ROOT_VARIABLE = "DEEPSPEECH_TF_SYSROOT"
# The only variables that are read into a report, so that no secret can be.
VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CUDA_HOME",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_CACHE_DISABLE",
    "CUDA_FORCE_PTX_JIT",
    "NVIDIA_VISIBLE_DEVICES",
    "NVIDIA_DRIVER_CAPABILITIES",
    "NCCL_P2P_DISABLE",
    "NCCL_SOCKET_IFNAME",
    "TF_MIN_GPU_MULTIPROCESSOR_COUNT",
    "TF_XLA_FLAGS",
    "XLA_FLAGS",
    "LD_LIBRARY_PATH",
    ROOT_VARIABLE,
)
NVIDIA_VENDOR = "0x10de"
DISPLAY_CLASS = "0x03"  # NVIDIA also makes audio functions, bridges and switches


@dataclass(frozen=True)
class PciCard:
    address: str
    device_id: int
    driver: str  # the kernel driver that holds it, or ""

    @property
    def generation(self) -> str:
        """Device numbers rise with the generation, except for GP100, which lies among Maxwell's."""
        if 0x15F0 <= self.device_id <= 0x15FF or 0x1B00 <= self.device_id < 0x1D80:
            return "Pascal"
        if self.device_id < 0x1B00:
            return "Maxwell or older"
        return "Volta" if self.device_id < 0x1E00 else "Turing or newer"

    def __str__(self) -> str:
        return f"NVIDIA card 10de:{self.device_id:04x} ({self.generation}) at PCI {self.address}"


@dataclass(frozen=True)
class Host:
    platform: str
    kernel: str
    container: str  # "Docker", "Podman", "Kubernetes", "Apptainer", or ""
    pci_cards: tuple[PciCard, ...]
    module_version: str  # of the loaded NVIDIA kernel module, or ""
    open_module: bool
    secure_boot: bool
    nodes: tuple[str, ...]  # /dev/nvidia* and WSL2's /dev/dxg
    windows_driver: bool  # Windows has an NVIDIA driver, seen natively or from WSL2
    variables: dict[str, str]
    cpu_quota: float | None  # in cores
    shared_memory_bytes: int | None = None  # free
    interfaces: tuple[str, ...] = ()  # of the network

    @property
    def wsl(self) -> bool:
        return "microsoft" in self.kernel.lower()

    @property
    def has_gpu_nodes(self) -> bool:
        return ("/dev/dxg" if self.wsl else "/dev/nvidiactl") in self.nodes


def system_path(path: str) -> Path:
    return Path(os.environ.get(ROOT_VARIABLE) or "/") / path.lstrip("/")


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def gpu_nodes() -> tuple[str, ...]:
    names = (path.name for path in system_path("/dev").glob("*"))
    return tuple(sorted(f"/dev/{name}" for name in names if re.fullmatch(r"nvidia(ctl|-uvm|\d+)|dxg", name)))


def probe() -> Host:
    banner = read(system_path("/proc/driver/nvidia/version")).partition("\n")[0]
    version = re.search(r"\s(\d{3,}\.\d+(\.\d+)?)\s", banner + " ")
    windows_drivers = (
        system_path("/usr/lib/wsl/lib/libcuda.so.1"),
        Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32", "nvcuda.dll"),
    )
    return Host(
        platform=sys.platform,
        kernel=read(system_path("/proc/sys/kernel/osrelease")),
        container=_container(),
        pci_cards=_pci_cards(),
        module_version=version[1] if version else read(system_path("/sys/module/nvidia/version")),
        open_module="Open Kernel Module" in banner,
        secure_boot=any(
            read(path).endswith("\x01") for path in system_path("/sys/firmware/efi/efivars").glob("SecureBoot-*")
        ),
        nodes=gpu_nodes(),
        windows_driver=any(map(os.path.exists, windows_drivers)),
        variables={name: os.environ[name] for name in VARIABLES if name in os.environ},
        cpu_quota=cpu_quota(system_path("/")),
        shared_memory_bytes=_shared_memory_bytes(),
        interfaces=tuple(sorted(path.name for path in system_path("/sys/class/net").glob("*"))),
    )


def _shared_memory_bytes() -> int | None:
    try:
        return shutil.disk_usage(system_path("/dev/shm")).free
    except OSError:
        return None


def _container() -> str:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return "Kubernetes"
    markers = {"/.singularity.d": "Apptainer", "/run/.containerenv": "Podman", "/.dockerenv": "Docker"}
    return next((name for path, name in markers.items() if os.path.exists(system_path(path))), "")


def _pci_cards() -> tuple[PciCard, ...]:
    cards = []
    for folder in sorted(system_path("/sys/bus/pci/devices").glob("*")):
        if read(folder / "vendor") == NVIDIA_VENDOR and read(folder / "class").startswith(DISPLAY_CLASS):
            driver = os.readlink(folder / "driver") if os.path.islink(folder / "driver") else ""
            cards.append(PciCard(folder.name, int(read(folder / "device") or "ffff", 16), Path(driver).name))
    return tuple(cards)
