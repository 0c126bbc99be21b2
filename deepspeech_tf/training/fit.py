"""Rehearse the heaviest batch before step 1, and settle on batches that fit in memory."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.models import size_flag
from deepspeech_tf.config.option import AUTO
from deepspeech_tf.console import count, log
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.pipeline import Pipeline
from deepspeech_tf.devices.memory import OutOfMemory, out_of_memory_explained
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.errors import UserError
from deepspeech_tf.training.feed import Layout, rehearsal_pass
from deepspeech_tf.training.host_guard import HEADROOM, HostGuard, Trial
from deepspeech_tf.training.step import TrainStep

_LARGEST_AUTO = 512
_FEW_UPDATES = 10  # in an epoch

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
        # cuDNN and NCCL take memory of their own, which a failed trial leaves none of.
        if runtime.on_gpu:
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
    size = max(1, round(low * HEADROOM))
    if auto:
        return dataclasses.replace(layout, batch_size=size - size % 8 if size >= 16 else size)  # for tensor cores
    return dataclasses.replace(layout, splits=math.ceil(wanted / size))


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
