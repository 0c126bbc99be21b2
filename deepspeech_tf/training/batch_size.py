"""Dry-run the heaviest batch before step 1, and find batches that fit in memory."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.config.option import AUTO
from deepspeech_tf.config.training import TrainingOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.pipeline import Pipeline
from deepspeech_tf.devices import machine
from deepspeech_tf.devices.memory import OutOfMemory, out_of_memory_explained
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.errors import UserError
from deepspeech_tf.training.batches import BatchConfig
from deepspeech_tf.training.metrics import wait_for_gpus
from deepspeech_tf.training.step import ReplicaBatch, TrainStep

_LARGEST_AUTO = 512
_FEW_UPDATES = 10  # in an epoch
_HEADROOM = 0.9  # memory fragments as a run goes on

Trial = Callable[[int, int], None]  # (clips, micro-batches): dry-runs such an update, or raises OutOfMemory
Search = Callable[[], BatchConfig]


def requested_batches(options: TrainingOptions, replicas: int, frame_ms: float, auto_size: int) -> BatchConfig:
    """What the flags ask for. The batch size stays AUTO unless an earlier command has found `auto_size`."""
    frames = math.ceil(options.train_batch_seconds * 1000 / frame_ms)
    size = options.train_batch_size
    if frames:
        size = 0
    elif size == AUTO and auto_size:
        size = auto_size
    return BatchConfig(size, frames, replicas, options.gradient_accumulation)


def fit_to_memory(
    requested: BatchConfig,
    step: TrainStep,
    pipeline: Pipeline,
    clips: ClipSet,
    runtime: Runtime,
    run_search: Callable[[Search], BatchConfig],
) -> BatchConfig:
    """Changes no weight. In a cluster, `run_search` runs the search on every worker and picks one result for all."""
    clips = pipeline.at_slowest(clips)
    longest = np.argsort(-clips.frames, kind="stable")

    def dry_run(size: int, micro_batches: int) -> None:
        with out_of_memory_explained(clips, longest[:size]):
            readers = [pipeline.batches(clips, [longest[:size]], None, device) for device in runtime.input_devices]
            micro_batch = [ReplicaBatch(next(reader)) for reader in readers]
            step([micro_batch] * min(micro_batches, 2), 0, 0.0, dry_run=True)
            wait_for_gpus()

    limit_bytes = int(runtime.options.memory_limit_gb * 2**30)
    trial = dry_run if runtime.on_gpu else HostMemoryGuard(dry_run, limit_bytes, runtime.neighbours)
    wanted = _LARGEST_AUTO if requested.batch_size == AUTO else requested.batch_size
    if requested.batch_frames:
        wanted = math.ceil(requested.batch_frames * pipeline.longest_stretch / clips.frames.max())
    wanted = min(wanted, math.ceil(len(clips) / requested.batches))
    try:
        if runtime.on_gpu:  # let cuDNN and NCCL allocate first: a failed trial leaves them no memory
            dry_run(1, 1)
        fitted = run_search(lambda: search(requested, wanted, trial))
    except OutOfMemory as error:
        raise UserError(
            f"Even one clip does not fit in memory. The longest is {clips.seconds.max():.1f} s: "
            f"{clips.samples[longest[0]].name}. Cut the longest clips, lower {step.spec.family.size_flag}, or try "
            f"--automatic_mixed_precision. {error.advice}"
        ) from None
    for device in filter(None, runtime.input_devices):  # or the reported peak would be that of a failed trial
        tf.config.experimental.reset_memory_stats(device)

    if requested.batch_size == AUTO:
        why = "the most that fit in memory" if fitted.batch_size < wanted else "which fit, and more are not tried"
        log.info("--train_batch_size auto comes to %s, %s.", count(fitted.batch_size, "clip"), why)
    elif fitted.splits > 1:
        log.warning(
            "The heaviest batch does not fit in memory, so each batch is run in %d parts whose gradients are summed. "
            "The updates are the same%s.",
            fitted.splits,
            ", but for batch norm, which sees one part at a time" if step.statistics else "",
        )
    else:
        log.info("The heaviest batch fits in memory.")
    updates = len(fitted.plan(clips, 0, 1))
    if updates < _FEW_UPDATES and (requested.batch_size == AUTO or fitted.replicas > 1):
        log.warning("An epoch has only %s. Smaller batches may well learn faster.", count(updates, "update"))
    return fitted


def search(config: BatchConfig, wanted: int, trial: Trial) -> BatchConfig:
    """Bisect. `wanted` is the number of clips in the heaviest batch, or the most that "auto" may choose."""

    def fits(size: int, micro_batches: int) -> bool:
        try:
            trial(size, micro_batches)
        except OutOfMemory:
            if size == 1:
                raise
            return False
        return True

    auto = config.batch_size == AUTO
    if fits(wanted, config.micro_batches):
        return dataclasses.replace(config, batch_size=wanted) if auto else config
    low, high = 0, wanted  # the largest size known to fit, and the smallest known not to
    while high - low > max(1, low // 8):
        size = (low + high) // 2
        low, high = (size, high) if fits(size, config.micro_batches if auto else 2) else (low, size)
    size = max(1, round(low * _HEADROOM))
    if auto:
        return dataclasses.replace(config, batch_size=size - size % 8 if size >= 16 else size)  # for tensor cores
    return dataclasses.replace(config, splits=math.ceil(wanted / size))


class HostMemoryGuard:
    """A `Trial` for the CPU, where running out of memory kills the process.

    It measures small batches first, and runs a larger one only if their peaks predict that it fits.
    """

    def __init__(self, trial: Trial, limit_bytes: int, processes: int = 1) -> None:
        """The machine's free memory is divided among `processes`."""
        self._trial = trial
        idle, free = machine.resident_bytes(), machine.available_memory_bytes()
        self._limit = limit_bytes or math.inf
        if idle is None:  # nothing can be measured here
            self._limit = math.inf
        elif free is not None:
            self._limit = min(self._limit, idle + free // processes)
        self._peaks = [(0, idle or 0)]  # (batch size, peak bytes), by growing size

    def __call__(self, size: int, micro_batches: int) -> None:
        if self._limit == math.inf:
            self._trial(size, micro_batches)
            return
        too_large = OutOfMemory(
            f"{count(size, 'clip')} would take more memory than there is.",
            f"The run may use {self._limit / 2**30:.1f} GiB here.",
        )
        while (tried := self._peaks[-1][0]) < size:
            # Small batches overestimate the memory per clip, so approach a doubtful size by doubling.
            doubled = min(size, 2 * tried)
            if not tried:
                next_size = 1
            elif self._predict(size) <= self._limit:
                next_size = size
            elif tried >= 4 and self._predict(size) > 2 * self._limit:
                raise too_large
            elif tried == 1 or self._predict(doubled) <= self._limit:
                next_size = doubled
            else:
                raise too_large
            machine.forget_peak_memory()
            self._trial(next_size, micro_batches)
            if (peak := machine.peak_memory_bytes() or 0) > self._limit:
                raise too_large
            self._peaks.append((next_size, peak))

    def _predict(self, size: int) -> float:
        (previous, previous_peak), (last, last_peak) = self._peaks[-2:]
        per_clip = max((last_peak - previous_peak) / (last - previous), (last_peak - self._peaks[1][1]) / last)
        return last_peak + per_clip * (size - last) / _HEADROOM
