"""What `speed` measures. The fields are the keys of its JSON."""

import math
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class GpuFigures:
    utilisation: float | None
    throttling: tuple[str, ...]
    peak_memory_bytes: int
    cudnn: bool
    cpu_step_audio_seconds_per_second: float


@dataclass(frozen=True)
class Projection:
    """The run on more devices: calculated, not measured."""

    devices: int
    link_gbps: float
    run_seconds: float
    efficiency: float


@dataclass(frozen=True)
class Figures:
    device: str
    first_step_seconds: float
    input_audio_seconds_per_second: float
    step_audio_seconds_per_second: float
    together_audio_seconds_per_second: float
    input_wait_share: float
    phase_seconds: dict[str, float]  # forward, loss, backward and update, of one batch
    padding_share: float
    traces: int
    achieved_flops: float  # on real frames, not padding
    attainable_flops: float
    peak_memory_bytes: int | None
    epoch_seconds: float  # projected, with validation
    epochs: int
    run_seconds: float
    gpu: GpuFigures | None
    trace_dir: str | None
    gradient_bytes: int
    projections: tuple[Projection, ...]


def project(
    replicas: int, updates: int, train_s: float, gradient_bytes: int, most_devices: int, link_gbps: float
) -> Iterator[tuple[int, float, float]]:
    """An epoch of `updates` took `train_s` on `replicas`. Yields 2, 4, 8... devices, its seconds, and the efficiency.

    Each device keeps its batch, each update ends in a ring all-reduce that overlaps nothing, and input keeps up.
    """

    def all_reduce_s(devices: int) -> float:
        return 2 * (devices - 1) / devices * gradient_bytes * 8 / (link_gbps * 1e9)

    for devices in sorted({min(2**power, most_devices) for power in range(1, most_devices.bit_length() + 1)}):
        if devices > replicas:
            update_s = train_s / updates - all_reduce_s(replicas) + all_reduce_s(devices)
            seconds = math.ceil(updates * replicas / devices) * update_s
            yield devices, seconds, train_s * replicas / (seconds * devices)
