"""What holds a run back, as one plain hint with the flag that would help."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from deepspeech_tf.config.load import Config
from deepspeech_tf.config.models import size_flag
from deepspeech_tf.config.option import AUTO
from deepspeech_tf.devices.machine import peak_memory_bytes, total_memory_bytes, usable_cores
from deepspeech_tf.tools.doctor.gpu_meter import GpuSample

_INPUT_BOUND_SHARE = 0.15
_IDLE_GPU_UTILISATION = 0.5
_FULL_MEMORY_SHARE = 0.9
LONG_RUN_S = 24 * 3600
_SMALL_BATCH = 4


@dataclass(frozen=True)
class Hint:
    id: str
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


@dataclass(frozen=True)
class Readings:
    input_wait_share: float
    memory_share: float = 0.0  # peak, of the machine's
    gpu_utilisation: float | None = None
    throttling: tuple[str, ...] = ()


def take_readings(input_wait_share: float, gpu: Sequence[GpuSample]) -> Readings:
    peak, total = peak_memory_bytes(), total_memory_bytes()
    reasons = Counter(reason for sample in gpu for reason in sample.throttling)
    lasting = tuple(reason for reason, times in reasons.items() if 2 * times > len(gpu))
    return Readings(input_wait_share, peak / total if peak and total else 0.0, mean_utilisation(gpu), lasting)


def mean_utilisation(gpu: Sequence[GpuSample]) -> float | None:
    known = [sample.utilisation for sample in gpu if sample.utilisation is not None]
    return statistics.fmean(known) if known else None


def _input_fix(config: Config) -> str:
    if not (config.data.feature_cache or config.augmentation.speed_factors):
        return "Pass --feature_cache with a path on a local disk, so that each clip is decoded only once."
    return (
        "Put --feature_cache and the clips on a fast local disk, "
        f"{'leave out the --augment kinds that act before the cache, ' * bool(config.augmentation.augment)}"
        f"or give the run more CPU cores than its {usable_cores()}."
    )


def batch_flag(config: Config) -> str:
    return "--train_batch_seconds" if config.training.train_batch_seconds else "--train_batch_size"


def batch_fix(config: Config) -> str:
    size, seconds = config.training.train_batch_size, config.training.train_batch_seconds
    if seconds:
        return f"Raise --train_batch_seconds from {seconds:g}, to {2 * seconds:g} say, as far as memory allows."
    if size == AUTO:
        return "The batches are as large as fit. --automatic_mixed_precision may make room for larger ones."
    return f"Raise --train_batch_size from {size}, to {max(16, 2 * size)} say, as far as memory allows."


def hint(readings: Readings, config: Config) -> Hint | None:
    """The worst thing that the readings show, if any is bad."""
    if readings.memory_share > _FULL_MEMORY_SHARE:
        return Hint(
            "memory",
            f"The run has used {readings.memory_share:.0%} of this machine's memory, and may swap or be killed.",
            f"Lower {batch_flag(config)}, or cut the longest clips.",
        )
    if readings.input_wait_share > _INPUT_BOUND_SHARE:
        cause = f"{readings.input_wait_share:.0%} of the time goes on waiting for input."
        return Hint("input", cause, _input_fix(config))
    if readings.throttling:
        cause = f"The GPU is slowing itself down ({', '.join(readings.throttling)})."
        return Hint("throttling", cause, "Check its cooling and power supply.")
    if readings.gpu_utilisation is not None:
        if readings.gpu_utilisation < _IDLE_GPU_UTILISATION:
            cause = f"The GPU is busy only {readings.gpu_utilisation:.0%} of the time."
            return Hint("gpu_idle", cause, batch_fix(config))
    elif 0 < config.training.train_batch_size < _SMALL_BATCH and not config.training.train_batch_seconds:
        return Hint("small_batch", "Batches this small leave most of the processor idle.", batch_fix(config))
    return None


def long_run_fix(on_gpu: bool, config: Config) -> str:
    hardware = "" if on_gpu else "use a GPU (`deepspeech-tf doctor` says why none is used), "
    return (
        f"To shorten it: {hardware}lower --epochs or {size_flag(config.model)}, pass --early_stop, or fine-tune a "
        "trained model. `deepspeech-tf speed`, with the same flags, shows where the time goes."
    )
