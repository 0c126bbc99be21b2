"""NVML, the library behind nvidia-smi: every card, whatever CUDA_VISIBLE_DEVICES says, and its state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from deepspeech_tf.tools.doctor import child
from deepspeech_tf.tools.doctor.probes import host

STARTING = "starting NVML"

# nvmlReturn_t, from nvml.h.
NO_PERMISSION, INSUFFICIENT_POWER, DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND = 4, 8, 9, 12
GPU_IS_LOST, RESET_REQUIRED, BLOCKED, VERSION_MISMATCH, UNKNOWN = 15, 16, 17, 18, 999

# Left out: idle (0x1), and the power cap (0x4), which is how a healthy card runs at full load.
_THROTTLES = (
    (0x20 | 0x40, "too hot"),
    (0x80, "power supply too weak"),
    (0x2, "clocks set low"),
)
_HARDWARE_SLOWDOWN = 0x8  # set along with 0x40 or 0x80, or alone on cards that do not say which
_LOW_CLOCK_SHARE = 0.6


@dataclass(frozen=True)
class Holder:
    pid: int
    name: str  # empty for a process outside our container
    used_bytes: int | None

    def __str__(self) -> str:
        return f"{self.name or 'a process that is not visible from here'} (pid {self.pid})"


@dataclass(frozen=True)
class NvmlCard:
    index: int
    code: int = 0  # why it could not be read
    name: str = ""
    uuid: str = ""
    total_bytes: int | None = None
    free_bytes: int | None = None
    used_bytes: int | None = None
    holders: tuple[Holder, ...] = ()
    mig_instances: int | None = None  # None: MIG is off
    throttling: tuple[str, ...] = ()
    clock_mhz: int | None = None
    max_clock_mhz: int | None = None
    temperature_c: int | None = None


@dataclass(frozen=True)
class Nvml:
    code: int | None = None  # of nvmlInit
    code_name: str = ""
    driver_version: str = ""
    cards: tuple[NvmlCard, ...] = ()
    failure: child.Failure | None = None

    @property
    def loaded(self) -> bool:
        return self.code not in (None, LIBRARY_NOT_FOUND)

    def card(self, cuda_uuid: str) -> NvmlCard | None:
        return next((card for card in self.cards if card.uuid == f"GPU-{cuda_uuid}"), None)

    def __str__(self) -> str:
        if self.failure:
            return str(self.failure)
        if not self.loaded:
            return "NVML was not found."
        if self.code:
            return f"NVML returns {self.code} ({self.code_name})."
        return f"NVML lists {', '.join(card.name or 'an unreadable card' for card in self.cards) or 'no card'}."


def probe(patience_s: float = child.PATIENCE_S) -> Nvml:
    answer = child.ask(_in_child, patience_s=patience_s)
    return Nvml(**answer.facts, failure=answer.failure)


def _in_child(send: child.Send) -> None:
    send(stage="importing nvidia-ml-py")
    import pynvml

    send(stage=STARTING)
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        send(code=error.value, code_name=str(error))
        return
    send(code=0, stage="reading the cards through NVML")
    send(driver_version=optional(pynvml.nvmlSystemGetDriverVersion) or "")
    send(cards=tuple(_card(index) for index in range(count)))


def optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """A query's answer, or None: which ones work depends on the card, the driver, MIG and WSL2."""
    import pynvml

    try:
        return query(*arguments)
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):  # the second: the driver lacks the function
        return None


def memory(handle: Any) -> Any:
    """Total, free and used bytes. The first version of the query counts the driver's reserve as used."""
    import pynvml

    query = pynvml.nvmlDeviceGetMemoryInfo
    return optional(query, handle, pynvml.nvmlMemory_v2) or optional(query, handle)


def throttling(handle: Any) -> tuple[str, ...]:
    """Why the card runs slower than it should, in plain words."""
    import pynvml

    # The older name is the one that every driver has.
    mask = optional(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0
    if mask & 0x2:
        # Data-centre cards report their ordinary default clocks this way too.
        clock, top = _clocks(handle)
        if not clock or not top or clock > top * _LOW_CLOCK_SHARE or mask & 0x1:
            mask &= ~0x2
    reasons = tuple(words for bits, words in _THROTTLES if mask & bits)
    return reasons or (("too hot or short of power",) if mask & _HARDWARE_SLOWDOWN else ())


def _clocks(handle: Any) -> tuple[int | None, int | None]:
    import pynvml

    return (
        optional(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        optional(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
    )


def _card(index: int) -> NvmlCard:
    import pynvml

    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        name = pynvml.nvmlDeviceGetName(handle)
    except pynvml.NVMLError as error:
        return NvmlCard(index, error.value)
    except UnicodeDecodeError:  # some WSL2 drivers return noise for the name
        name = "NVIDIA GPU"
    room = memory(handle)
    clock, top = _clocks(handle)
    return NvmlCard(
        index,
        name=name,
        uuid=optional(pynvml.nvmlDeviceGetUUID, handle) or "",
        total_bytes=room and room.total,
        free_bytes=room and room.free,
        used_bytes=room and room.used,
        holders=_holders(handle),
        mig_instances=_mig_instances(handle),
        throttling=throttling(handle),
        clock_mhz=clock,
        max_clock_mhz=top,
        temperature_c=optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
    )


def _holders(handle: Any) -> tuple[Holder, ...]:
    import pynvml

    queries = (pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses)
    used = {each.pid: each.usedGpuMemory for query in queries for each in optional(query, handle) or ()}
    # The short name only: a command line can hold secrets.
    holders = [Holder(pid, host.read(host.system_path(f"/proc/{pid}/comm")), used[pid]) for pid in used]
    return tuple(sorted(holders, key=lambda holder: -(holder.used_bytes or 0)))


def _mig_instances(handle: Any) -> int | None:
    import pynvml

    current, _pending = optional(pynvml.nvmlDeviceGetMigMode, handle) or (0, 0)
    if not current:
        return None
    slots = range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    return sum(optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) is not None for slot in slots)
