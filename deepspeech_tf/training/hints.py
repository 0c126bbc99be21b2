"""What holds a run back, as one plain hint with the flag that would help."""

from dataclasses import dataclass

from deepspeech_tf.config.load import Config
from deepspeech_tf.machine import usable_cores

INPUT_BOUND_SHARE = 0.15
IDLE_GPU_UTILISATION = 0.5
_FULL_MEMORY_SHARE = 0.9
_SMALL_BATCH = 4


@dataclass(frozen=True)
class Readings:
    input_wait_share: float
    memory_share: float = 0.0  # peak, of the machine's
    gpu_utilisation: float | None = None
    throttling: tuple[str, ...] = ()


def input_fix(config: Config) -> str:
    if not config.data.feature_cache:
        return "Pass --feature_cache with a path on a local disk, so that each clip is decoded only once."
    return (
        "Put --feature_cache and the clips on a fast local disk, "
        f"or give the run more CPU cores than its {usable_cores()}."
    )


def batch_fix(config: Config) -> str:
    size = config.training.train_batch_size
    return f"Raise --train_batch_size from {size}, to {max(16, 2 * size)} say, as far as memory allows."


def throttling_fix(reasons: tuple[str, ...]) -> str:
    return f"The GPU is slowing itself down ({', '.join(reasons)}). Check its cooling and power supply."


def hint(readings: Readings, config: Config, filling_cache: bool) -> str | None:
    if readings.memory_share > _FULL_MEMORY_SHARE:
        return (
            f"The run has used {readings.memory_share:.0%} of this machine's memory, and may swap or be "
            "killed. Lower --train_batch_size, or cut the longest clips."
        )
    if readings.input_wait_share > INPUT_BOUND_SHARE:
        if filling_cache:  # the next epoch will tell
            return None
        return f"{readings.input_wait_share:.0%} of the time goes on waiting for input. {input_fix(config)}"
    if readings.throttling:
        return throttling_fix(readings.throttling)
    if readings.gpu_utilisation is not None:
        if readings.gpu_utilisation < IDLE_GPU_UTILISATION:
            return f"The GPU is busy only {readings.gpu_utilisation:.0%} of the time. {batch_fix(config)}"
    elif config.training.train_batch_size < _SMALL_BATCH:
        return f"Batches this small leave most of the processor idle. {batch_fix(config)}"
    return None


def long_run_fix(on_gpu: bool) -> str:
    hardware = "" if on_gpu else "use a GPU (`deepspeech-tf doctor` says why none is used), "
    return (
        f"To shorten it: {hardware}lower --epochs or --n_hidden, pass --early_stop, or fine-tune a trained "
        "model. `deepspeech-tf speed`, with the same flags, shows where the time goes."
    )
