"""The CUDA driver, `libcuda.so.1`: does it load, does it start, and which cards does it offer."""

import ctypes
import errno
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from deepspeech_tf.tools.doctor import child
from deepspeech_tf.tools.doctor.probes import host

# CUresult and CUdevice_attribute, from cuda.h.
STUB_LIBRARY, NO_DEVICE, INVALID_DEVICE = 34, 100, 101
SYSTEM_NOT_READY, DRIVER_MISMATCH, COMPAT_NOT_SUPPORTED, UNKNOWN = 802, 803, 804, 999
_MULTIPROCESSOR_COUNT, _COMPUTE_MODE, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 20, 75, 76
MODE_PROHIBITED, MODE_EXCLUSIVE = 2, 3
MIN_CORES_VARIABLE = "TF_MIN_GPU_MULTIPROCESSOR_COUNT"
_DEFAULT_MIN_CORES = 8
_RTLD_DI_LINKMAP = 2  # from dlfcn.h


@dataclass(frozen=True)
class CudaCard:
    index: int  # CUDA's, after CUDA_VISIBLE_DEVICES
    name: str
    uuid: str  # without NVML's "GPU-" or "MIG-"
    capability: tuple[int, int]
    multiprocessors: int
    compute_mode: int

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})"


def min_cores(cards: Sequence[CudaCard], variables: Mapping[str, str]) -> int:
    """TensorFlow skips cards with fewer multiprocessors than this."""
    chosen = variables.get(MIN_CORES_VARIABLE, "").strip()
    return int(chosen) if chosen.isdecimal() else min(_DEFAULT_MIN_CORES, max(card.multiprocessors for card in cards))


def listed_by_tensorflow(cards: Sequence[CudaCard], variables: Mapping[str, str] = os.environ) -> list[CudaCard]:
    """The cards that TensorFlow does not skip. Their places in this list are the numbers of --gpus."""
    return [card for card in cards if card.multiprocessors >= min_cores(cards, variables)]


@dataclass(frozen=True)
class Node:
    """A device file that could not be opened."""

    path: str
    error: str  # "EACCES"
    mode: int
    group: int


@dataclass(frozen=True)
class Cuda:
    path: str = ""  # empty if it did not load
    real_path: str = ""
    load_error: str = ""
    version: tuple[int, int] | None = None  # the newest CUDA that it serves
    code: int | None = None  # of cuInit
    code_name: str = ""
    cards: tuple[CudaCard, ...] = ()
    closed_nodes: tuple[Node, ...] = ()
    failure: child.Failure | None = None

    @property
    def driver_version(self) -> str:
        """The driver's release, which is the suffix of the library's real name."""
        match = re.search(r"\.so\.(\d{3,}[.\d]+)$", self.real_path)
        return match[1] if match else ""

    @property
    def missing(self) -> bool:
        return self.load_error.startswith("libcuda.so.1: cannot open shared object file")

    def __str__(self) -> str:
        if self.failure:
            return str(self.failure)
        if not self.path:
            return "libcuda.so.1 was not found." if self.missing else f"{self.load_error}."
        if self.code:
            name = f" ({self.code_name})" if self.code_name else ""
            return f"{self.path} loads, but cuInit returns {self.code}{name}."
        return f"{self.path} starts and offers {len(self.cards)} GPU{'' if len(self.cards) == 1 else 's'}."


def probe(patience_s: float = child.PATIENCE_S) -> Cuda:
    answer = child.ask(_in_child, patience_s=patience_s)
    return Cuda(**answer.facts, failure=answer.failure)


def _in_child(send: child.Send) -> None:
    send(stage="loading libcuda.so.1")
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        send(load_error=str(error))
        return
    path = path_of(driver)
    send(path=path, real_path=os.path.realpath(path), stage="calling cuDriverGetVersion")
    number = ctypes.c_int()
    if hasattr(driver, "cuDriverGetVersion") and driver.cuDriverGetVersion(ctypes.byref(number)) == 0:
        send(version=cuda_version(number.value) if number.value else None)
    send(stage="calling cuInit")
    code = driver.cuInit(0)
    send(code=code)
    if code:
        name = ctypes.c_char_p()
        if hasattr(driver, "cuGetErrorName") and driver.cuGetErrorName(code, ctypes.byref(name)) == 0:
            send(code_name=(name.value or b"").decode())
        send(stage="opening the device files")
        send(closed_nodes=tuple(node for node in map(_try_node, host.gpu_nodes()) if node))
        return
    send(stage="listing CUDA's devices")
    _call(driver, "cuDeviceGetCount", ctypes.byref(number))
    send(cards=tuple(_card(driver, index) for index in range(number.value)))


def _call(driver: ctypes.CDLL, function: str, *arguments: Any) -> None:
    if code := getattr(driver, function)(*arguments):
        raise RuntimeError(f"{function} returned {code}")


def _card(driver: ctypes.CDLL, index: int) -> CudaCard:
    device, name, identity = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    _call(driver, "cuDeviceGet", ctypes.byref(device), index)
    _call(driver, "cuDeviceGetName", name, len(name), device)
    # Only the second version tells MIG instances apart. A card without a UUID can still train.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", None) or getattr(driver, "cuDeviceGetUuid", None)
    known = get_uuid is not None and get_uuid(identity, device) == 0

    def attribute(which: int) -> int:
        value = ctypes.c_int()
        _call(driver, "cuDeviceGetAttribute", ctypes.byref(value), which, device)
        return value.value

    return CudaCard(
        index,
        name.value.decode(errors="replace"),
        str(uuid.UUID(bytes=identity.raw)) if known else "",
        (attribute(_CAPABILITY_MAJOR), attribute(_CAPABILITY_MINOR)),
        attribute(_MULTIPROCESSOR_COUNT),
        attribute(_COMPUTE_MODE),
    )


def _try_node(name: str) -> Node | None:
    path = host.system_path(name)
    try:
        os.close(os.open(path, os.O_RDWR))
    except PermissionError as error:
        status = path.stat()
        return Node(name, errno.errorcode[error.errno or 0], status.st_mode & 0o777, status.st_gid)
    except OSError:
        pass  # not a matter of permission; cuInit's own code describes it better
    return None


class _LinkMap(ctypes.Structure):
    _fields_ = (("l_addr", ctypes.c_void_p), ("l_name", ctypes.c_char_p))  # the start of <link.h>'s link_map


def path_of(library: ctypes.CDLL) -> str:
    """The path as the loader found it, with links left as they are, so its folder is the one searched."""
    entry = ctypes.POINTER(_LinkMap)()
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(entry))
    return os.path.abspath(os.fsdecode(entry.contents.l_name))


def cuda_version(number: int) -> tuple[int, int]:
    """CUDA writes 12.4 as 12040."""
    return number // 1000, number % 1000 // 10
