"""A machine for the doctor's real probes to meet: compiled stand-ins for the driver and the CUDA libraries,
a /proc, /sys and /dev of plain files, and a small stand-in for TensorFlow.

Import the `machine` fixture. It starts as a healthy desktop with one card, and a test breaks one thing.
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path

import pytest

from deepspeech_tf.tools.doctor.probes.host import ROOT_VARIABLE, VARIABLES

CRASH, HANG = -1, -2
DRIVER = "570.86.15"
PCI = "sys/bus/pci/devices/0000:01:00.0"
CUDA_LIBRARIES = {
    "cuda_runtime": ["libcudart.so.12"],
    "cublas": ["libcublas.so.12", "libcublasLt.so.12"],
    "cufft": ["libcufft.so.11"],
    "cusolver": ["libcusolver.so.11"],
    "cusparse": ["libcusparse.so.12"],
    "cudnn": ["libcudnn.so.9"],
    "nccl": ["libnccl.so.2"],
}

_TENSORFLOW = """
import os
from types import SimpleNamespace as _Space

__version__ = "2.22.0"

def _listed(kind):
    exec(os.environ.get("SIM_on_listing_0", ""))
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == "-1"
    return [] if hidden else [name for name in os.environ["SIM_listed_0"].split(";") if name]

def matmul(a, b):
    product = [[sum(x * y[0] for x, y in zip(a[0], b))]]
    return _Space(numpy=lambda: _Space(tolist=lambda: product))

config = _Space(
    list_physical_devices=_listed,
    set_visible_devices=lambda devices, kind: None,
    experimental=_Space(get_device_details=lambda name: {"device_name": name}),
)
constant = list
"""
_TENSORFLOW_IO = """
from types import SimpleNamespace as _Space

__version__ = "0.37.1"
audio = _Space(**dict.fromkeys(["trim", "fade", "resample"], lambda *args, **kwargs: None))
"""


@dataclass
class Card:
    name: str = "GeForce RTX 3060"
    major: int = 8
    minor: int = 6
    cores: int = 28
    mode: int = 0
    total_mib: int = 12288
    used_mib: int = 300
    holder: int = 0  # the pid that holds the used memory
    utilisation: int = 0  # negative: not supported
    throttle: int = 0x1  # idle
    clock: int = 210
    mig: int = 0
    instances: int = 0  # of MIG
    code: int = 0  # NVML's answer when asked for the card
    memory_code: int = 0


@functools.cache
def _build_folder():
    return tempfile.TemporaryDirectory(prefix="simulated-machine-")


@functools.cache
def compiled(source, *flags):
    """The shared library built from one of the C files here."""
    handle, path = tempfile.mkstemp(".so", dir=_build_folder().name)
    os.close(handle)
    source_path = Path(__file__).with_name(source)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source_path, *flags], check=True)
    return Path(path)


@functools.cache
def _obstacle():
    if sys.platform != "linux" or not shutil.which("cc"):
        return "the simulated machine needs Linux and a C compiler"
    known = subprocess.getoutput("/sbin/ldconfig -p").split()
    if {"libcuda.so.1", "libnvidia-ml.so.1", "libcudart.so.12", "libcudnn.so.9"} & set(known):
        return "this machine's own NVIDIA libraries would show through the simulated one"
    return ""


def answer(name):
    """What `SimulatedMachine.answers` has set."""
    return os.environ.get(f"SIM_{name}_0", "")


class SimulatedMachine:
    def __init__(self, folder, monkeypatch):
        self.root, self.site, self._patch = folder / "root", folder / "site", monkeypatch
        self.lib = self.root / "usr/lib"
        for name in (*VARIABLES, "KUBERNETES_SERVICE_HOST", "DEEPSPEECH_TF_DEVICE"):
            monkeypatch.delenv(name, raising=False)
        self.env(**{ROOT_VARIABLE: self.root, "LD_LIBRARY_PATH": self.lib, "PYTHONPATH": self.site})
        self.env(PATH=os.defpath)  # without this machine's own ptxas
        self.write("proc/sys/kernel/osrelease", "6.8.0-51-generic\n")
        self.pci_card(0x2504)
        self.kernel_module(DRIVER)
        self.driver_libraries(self.lib)
        for node in ("nvidiactl", "nvidia0", "nvidia-uvm"):
            self.write(f"dev/{node}")
        self.answers(cu_init=0, nvml_init=0, cuda_version=12080, driver=DRIVER, cudnn=91002, cudnn_cuda=12090)
        self.cards(Card())
        self._install_packages()
        monkeypatch.syspath_prepend(self.site)

    def env(self, **variables):
        for name, value in variables.items():
            self._patch.setenv(name, str(value))

    def answers(self, index=0, **values):
        """What the stand-ins reply."""
        self.env(**{f"SIM_{name}_{index}": value for name, value in values.items()})

    def write(self, path, text=""):
        """`path` is under the machine's root, unless it is absolute."""
        target = self.root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text)

    def remove(self, *patterns):
        for pattern in patterns:
            paths = list(self.root.glob(pattern))
            assert paths, pattern
            for path in paths:
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def place(self, library, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, path)

    def pci_card(self, device, driver="nvidia", kind="0x030000"):
        for name, text in {"vendor": "0x10de", "device": f"{device:#06x}", "class": kind}.items():
            self.write(f"{PCI}/{name}", f"{text}\n")
        link = self.root / PCI / "driver"
        link.unlink(missing_ok=True)
        if driver:
            link.symlink_to(f"../../../bus/pci/drivers/{driver}")

    def kernel_module(self, version, is_open=False):
        kind = "Open Kernel Module for x86_64" if is_open else "x86_64 Kernel Module"
        banner = f"NVRM version: NVIDIA UNIX {kind}  {version}  Thu Jan 23 23:23:10 UTC 2025\n"
        self.write("proc/driver/nvidia/version", banner + "GCC version:  gcc version 13.3.0\n")

    def driver_libraries(self, folder, version=DRIVER):
        for name in ("libcuda.so", "libnvidia-ml.so"):
            self.place(compiled("driver.c"), folder / f"{name}.{version}")
            (folder / f"{name}.1").unlink(missing_ok=True)
            (folder / f"{name}.1").symlink_to(f"{name}.{version}")

    def cards(self, *cards, offered=None):
        """The cards in NVML's order. `offered`: which of them CUDA and TensorFlow list, in their order."""
        offered = range(len(cards)) if offered is None else offered
        for index, card in enumerate(cards):
            self.answers(index, **asdict(card), uuid=f"GPU-{uuid.UUID(bytes=bytes([0xA0 + index] * 16))}")
        for ordinal, index in enumerate(offered):
            self.answers(ordinal, offered=index)
        self.answers(card_count=len(cards), offered_count=len(offered))
        self.tensorflow_lists(*(cards[index].name for index in offered))

    def tensorflow_lists(self, *names):
        self.answers(listed=";".join(names))

    def cuda_fails(self, code, nvml=0):
        self.answers(cu_init=code, nvml_init=nvml)
        self.tensorflow_lists()

    def without_driver_libraries(self):
        self.remove("usr/lib/lib*")
        self.tensorflow_lists()

    def without_kernel_module(self, device=0x2504, held_by=""):
        self.remove("proc/driver", "dev/nvidia*")
        self.pci_card(device, held_by)
        self.cuda_fails(100, nvml=9)

    def without_nvidia(self):
        self.remove("proc/driver", "dev/nvidia*", PCI)
        self.without_driver_libraries()

    def in_container(self, marker=".dockerenv"):
        self.write(marker)

    def in_wsl(self):
        self.remove("proc/driver", "dev/nvidia*", PCI, "usr/lib/lib*")
        self.write("proc/sys/kernel/osrelease", "5.15.167.4-microsoft-standard-WSL2\n")
        self.write("dev/dxg")
        for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
            self.place(compiled("driver.c"), self.lib / "wsl/lib" / name)
        self.env(LD_LIBRARY_PATH=f"{self.lib}:{self.lib}/wsl/lib")

    def refuse_device_files(self, error_number):
        self.answers(errno=error_number)
        self.env(LD_PRELOAD=compiled("refuse.c"))

    def with_real_tensorflow(self):
        """It lists the simulated cards, but cannot compute on them."""
        for package in ("tensorflow", "tensorflow_io", "keras"):
            shutil.rmtree(self.site / package)
        folders = [self.lib, *self.site.glob("nvidia/*/lib")]
        self.env(LD_LIBRARY_PATH=":".join(map(str, folders)), CUDA_HOME=self.site / "nvidia/cuda_nvcc")

    def toolkit(self, folder):
        self.write(f"{folder}/nvvm/libdevice/libdevice.10.bc")
        self.write(f"{folder}/bin/ptxas")
        (self.root / folder / "bin/ptxas").chmod(0o755)

    def on_import(self, package, code):
        path = self.site / package / "__init__.py"
        path.write_text(f"{code}\n{path.read_text()}")

    def tensorflow_build(self, cuda=True, distribution="tensorflow"):
        info = f"build_info = collections.OrderedDict([('is_cuda_build', {cuda}), ('is_rocm_build', False)])"
        self.write(self.site / "tensorflow/python/platform/build_info.py", info)
        (self.site / f"{distribution}-2.22.0.dist-info").mkdir()

    def _install_packages(self):
        self.write(self.site / "tensorflow/__init__.py", _TENSORFLOW)
        self.write(self.site / "tensorflow_io/__init__.py", _TENSORFLOW_IO)
        self.write(self.site / "keras/__init__.py", '__version__ = "3.16.0"')
        self.tensorflow_build()
        for package, names in CUDA_LIBRARIES.items():
            for name in names:
                self.place(compiled("library.c"), self.site / "nvidia" / package / "lib" / name)
        self.toolkit(self.site / "nvidia/cuda_nvcc")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    if _obstacle():
        pytest.skip(_obstacle())
    return SimulatedMachine(tmp_path, monkeypatch)
