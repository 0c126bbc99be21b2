"""Cheap readings of the GPU that trains, taken while it does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deepspeech_tf.tools.doctor.probes import cuda, nvml


@dataclass(frozen=True)
class GpuSample:
    utilisation: float | None  # 0 to 1: the share of the last moment in which some kernel ran
    memory_used_bytes: int  # by all processes
    memory_total_bytes: int
    throttling: tuple[str, ...]  # such as "too hot"; empty on a healthy card


class GpuMeter:
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    @classmethod
    def open(cls, index: int = 0) -> "GpuMeter | None":
        """A meter for TensorFlow's GPU `index`, or None if there is none or NVML cannot read it."""
        return cls.open_all([index])[0]

    @classmethod
    def open_all(cls, indices: Sequence[int]) -> list["GpuMeter | None"]:
        # NVML ignores CUDA_VISIBLE_DEVICES and orders cards differently, so ask CUDA which card it means.
        # NVML is tried in a child first, so that a crash or a hang there cannot take the training with it.
        cards = cuda.listed_by_tensorflow(cuda.probe().cards)
        if not cards or (trial := nvml.probe()).failure or trial.code:
            return [None] * len(indices)
        return [cls._of(cards[index].uuid) if index < len(cards) else None for index in indices]

    @classmethod
    def _of(cls, uuid: str) -> "GpuMeter | None":
        import pynvml

        nvml.optional(pynvml.nvmlInit)
        for prefix in ("GPU", "MIG"):
            handle = nvml.optional(pynvml.nvmlDeviceGetHandleByUUID, f"{prefix}-{uuid}")
            if handle is not None:
                return cls(handle)
        return None

    def sample(self) -> GpuSample | None:
        """None if the card cannot be read just now. It does not wait for the GPU's work, and never raises."""
        import pynvml

        memory = nvml.memory(self._handle)
        if memory is None:
            return None
        rates = nvml.optional(pynvml.nvmlDeviceGetUtilizationRates, self._handle)
        utilisation = None if rates is None else rates.gpu / 100
        return GpuSample(utilisation, memory.used, memory.total, nvml.throttling(self._handle))
