"""What each replica of this process has done, measured where it happens."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.console import log
from deepspeech_tf.devices import machine
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.tools.doctor.gpu_meter import GpuMeter, GpuSample

T = TypeVar("T")

_GPU_SAMPLE_INTERVAL_S = 0.5


@dataclass
class Work:
    """One replica's, over some steps."""

    name: str
    steps: int = 0
    clips: int = 0
    busy_seconds: float = 0.0  # computing, and not waiting for input or for other replicas
    input_wait_seconds: float = 0.0
    peak_memory_bytes: int = 0  # TensorFlow's on a GPU, else that of the process
    gpu: list[GpuSample] = field(default_factory=list)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Work":
        samples = [GpuSample(**{**each, "throttling": tuple(each["throttling"])}) for each in fields["gpu"]]
        return cls(**{**fields, "gpu": samples})

    def add(self, other: "Work") -> None:
        self.steps += other.steps
        self.clips += other.clips
        self.busy_seconds += other.busy_seconds
        self.input_wait_seconds += other.input_wait_seconds
        self.peak_memory_bytes = max(self.peak_memory_bytes, other.peak_memory_bytes)
        self.gpu += other.gpu


class Gauges:
    def __init__(self, runtime: Runtime, process: str = "") -> None:
        """`process` is this one's name, if there are others."""
        self._devices = runtime.input_devices
        cards = [f"GPU {index}" for index in runtime.gpu_indices]
        own = cards or [f"CPU replica {index}" for index in range(len(self._devices))]
        self.names = [process] if process and len(own) == 1 else [f"{process} {name}".strip() for name in own]
        self._meters = GpuMeter.open_all(runtime.gpu_indices) if cards else [None] * len(own)
        if unwatched := [card for card, meter in zip(cards, self._meters, strict=False) if not meter]:
            log.warning("NVML does not answer, so the utilisation of %s cannot be watched.", ", ".join(unwatched))
        self._work = [Work(name) for name in self.names]
        self._sampled = -np.inf

    def waiting(self, items: Iterator[T]) -> T:
        """The next of `items`. A process's replicas all wait until each has its batch."""
        asked = time.perf_counter()
        item = next(items)
        for work in self._work:
            work.input_wait_seconds += time.perf_counter() - asked
        return item

    def add_step(self, clips: np.ndarray, busy_seconds: np.ndarray) -> None:
        """Both are [local replicas]."""
        if not any(self._devices):  # logical CPUs take turns on one processor, so none is slower than another
            busy_seconds = np.full(len(clips), busy_seconds.max())
        for work, number, seconds in zip(self._work, clips.tolist(), busy_seconds.tolist(), strict=True):
            work.add(Work("", 1, number, seconds))

    def read(self) -> list[Work]:
        """Since the last reading. It does not wait for any device."""
        done, self._work = self._work, [Work(name) for name in self.names]
        sample_due = time.monotonic() - self._sampled > _GPU_SAMPLE_INTERVAL_S
        for work, device, meter in zip(done, self._devices, self._meters, strict=True):
            peak = tf.config.experimental.get_memory_info(device)["peak"] if device else machine.peak_memory_bytes()
            work.peak_memory_bytes = peak or 0
            if meter and sample_due and (sample := meter.sample()):
                work.gpu, self._sampled = [sample], time.monotonic()
        return done
