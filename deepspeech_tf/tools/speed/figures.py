"""What `speed` measures. The fields are the keys of its JSON."""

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
    """Worked out, not measured."""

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
