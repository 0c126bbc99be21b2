"""Rehearse the heaviest batch before step 1, and settle on batches that fit in memory."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from deepspeech_tf import machine
from deepspeech_tf.backend import tf
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.models import size_flag
from deepspeech_tf.config.option import AUTO
from deepspeech_tf.console import count, log
from deepspeech_tf.devices.memory import OutOfMemory, out_of_memory_explained
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.errors import UserError
from deepspeech_tf.inputs.pipeline import Pipeline
from deepspeech_tf.manifests.corpus import ClipSet
from deepspeech_tf.training.feed import Layout, rehearsal_pass
from deepspeech_tf.training.step import TrainStep

_LARGEST_AUTO = 512
_HEADROOM = 0.9  # memory fragments as a run goes on
_FEW_UPDATES = 10  # in an epoch

Trial = Callable[[int, int], None]  # runs an update of so many passes of so many clips, or raises OutOfMemory
Settle = Callable[[Callable[[], Layout]], Layout]  # a search on this process's devices -> the layout for all


def typed_layout(config: Config, replicas: int, frame_ms: int, auto_size: int) -> Layout:
    """Its batch size is AUTO if that is wanted, and no earlier rehearsal has found `auto_size`."""
    options = config.training
    frames = math.ceil(options.train_batch_seconds * 1000 / frame_ms)
    size = options.train_batch_size
    if frames:
        size = 0
    elif size == AUTO and auto_size:
        size = auto_size
    return Layout(size, frames, replicas, options.gradient_accumulation)


def fit_layout(
    layout: Layout,
    step: TrainStep,
    pipeline: Pipeline,
    clips: ClipSet,
    runtime: Runtime,
    config: Config,
    settle: Settle | None = None,
) -> Layout:
    """No weight changes."""
    if config.training.skip_batch_test and layout.batch_size != AUTO:
        if config.devices.memory_limit_gb and not runtime.on_gpu:
            log.warning("On a CPU, --memory_limit_gb acts through the rehearsal, which --skip_batch_test leaves out.")
        return layout
    clips = pipeline.at_slowest(clips)
    longest = np.argsort(-clips.frames, kind="stable")

    def trial(size: int, passes: int) -> None:
        with out_of_memory_explained(clips, longest[:size]):
            shares = rehearsal_pass(pipeline, runtime, clips, longest[:size])
            step([shares] * min(passes, 2), 0, 0.0, commit=False).applied.numpy()

    limit = int(config.devices.memory_limit_gb * 2**30)
    guarded = trial if runtime.on_gpu else HostGuard(trial, limit, runtime.neighbours)
    most = math.ceil(len(clips) / layout.batches)
    wanted = _LARGEST_AUTO if layout.batch_size == AUTO else layout.batch_size
    wanted = min(most, wanted or math.ceil(layout.batch_frames * pipeline.longest_stretch / clips.frames.max()))
    try:
        if (
            runtime.on_gpu and not settle
        ):  # cuDNN and NCCL take memory of their own, which a failed trial leaves none of
            trial(1, 1)
        fitted = settle(lambda: search(layout, wanted, guarded)) if settle else search(layout, wanted, guarded)
    except OutOfMemory as error:
        raise UserError(
            f"Even one clip does not fit in memory. The longest is {clips.seconds.max():.1f} s: "
            f"{clips.samples[longest[0]].name}. Cut the longest clips, lower {size_flag(step.spec.model)}, or try "
            f"--automatic_mixed_precision. {error.advice}"
        ) from None
    for device in filter(None, runtime.input_devices):  # or the peak would be that of a trial that failed
        tf.config.experimental.reset_memory_stats(device)
    _announce(layout, fitted, wanted, step.normalizes_batches)
    updates = len(fitted.plan(clips, 0, 1))
    if updates < _FEW_UPDATES and (layout.batch_size == AUTO or fitted.replicas > 1):
        log.warning("An epoch has only %s. Smaller batches may well learn faster.", count(updates, "update"))
    return fitted


def search(layout: Layout, wanted: int, trial: Trial) -> Layout:
    """`wanted` is the clips in the heaviest batch, or the most that "auto" may choose."""

    def fits(size: int, passes: int) -> bool:
        try:
            trial(size, passes)
        except OutOfMemory:
            if size == 1:
                raise
            return False
        return True

    auto = layout.batch_size == AUTO
    if fits(wanted, layout.passes):
        return dataclasses.replace(layout, batch_size=wanted) if auto else layout
    low, high = 0, wanted  # the largest size known to fit, and the smallest known not to
    while high - low > max(1, low // 8):
        size = (low + high) // 2
        low, high = (size, high) if fits(size, layout.passes if auto else 2) else (low, size)
    size = max(1, round(low * _HEADROOM))
    if auto:
        return dataclasses.replace(layout, batch_size=size - size % 8 if size >= 16 else size)  # for tensor cores
    return dataclasses.replace(layout, splits=math.ceil(wanted / size))


class HostGuard:
    """On a CPU, taking too much memory is fatal. So a size is tried only if smaller ones say that it fits."""

    def __init__(self, trial: Trial, limit_bytes: int, neighbours: int = 1) -> None:
        self._trial = trial
        self._idle = machine.resident_bytes()
        free = machine.available_memory_bytes()
        limits = [limit_bytes or None, None if free is None or self._idle is None else self._idle + free // neighbours]
        self._limit = min(filter(None, limits), default=None)
        self._peaks: list[tuple[int, int]] = []  # (size, bytes), of growing sizes

    def __call__(self, size: int, passes: int) -> None:
        if self._idle is None or self._limit is None:
            return self._trial(size, passes)
        while True:
            tried = self._peaks[-1][0] if self._peaks else 0
            if size <= tried:
                return None
            # The first figures include all that does not grow with the batch, so larger trials refine them.
            next_size = next((n for n in (size, min(size, 2 * tried)) if self._predict(n) <= self._limit), 0)
            if tried >= 4 and self._predict(size) > 2 * self._limit:
                next_size = 0
            next_size = next_size if tried else 1
            if not next_size and tried > 1:
                raise OutOfMemory(f"{count(size, 'clip')} would take more memory than there is.", self._advice)
            machine.forget_peak_memory()
            self._trial(next_size or 2, passes)
            peak = machine.peak_memory_bytes() or 0
            if peak > self._limit:
                raise OutOfMemory(f"{count(size, 'clip')} would take more memory than there is.", self._advice)
            self._peaks.append((next_size or 2, peak))

    @property
    def _advice(self) -> str:
        return f"The run may use {(self._limit or 0) / 2**30:.1f} GiB here."

    def _predict(self, size: int) -> float:
        if not self._peaks:
            return math.inf
        (first, first_peak), (last, last_peak) = [(0, self._idle or 0), *self._peaks][-2:]
        per_clip = max((last_peak - first_peak) / (last - first), (last_peak - self._peaks[0][1]) / last)
        return last_peak + per_clip * (size - last) / _HEADROOM


def _announce(typed: Layout, fitted: Layout, wanted: int, batch_norm: bool) -> None:
    if typed.batch_size == AUTO:
        why = "the most that fit in memory" if fitted.batch_size < wanted else "which fit, and more are not tried"
        log.info("--train_batch_size auto comes to %s, %s.", count(fitted.batch_size, "clip"), why)
    elif fitted.splits > 1:
        log.warning(
            "The heaviest batch does not fit in memory, so each batch is run in %d parts whose gradients are summed. "
            "The updates are the same%s.",
            *(fitted.splits, ", but for batch norm, which sees one part at a time" * batch_norm),
        )
    else:
        log.info("The heaviest batch fits in memory.")
