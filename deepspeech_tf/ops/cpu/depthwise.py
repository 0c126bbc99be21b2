"""The depthwise convolution on a CPU. It and both its gradients are one kernel, which slides taps along a signal."""

import functools
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.ops import native
from deepspeech_tf.ops.cpu import simd
from deepspeech_tf.ops.cpu.simd import LANES, load, store
from deepspeech_tf.ops.stages import Stage

_BLOCK = 8  # results summed at once, which keeps the multipliers busy
_TASK_VECTORS = 4  # of channels; memory delivers neighbouring cache lines far sooner than scattered ones
_PRODUCTS_PER_THREAD = 2**21  # fewer take less time than waking a thread


@simd.inlined
def _block(signal: Any, taps: Any, sums: Any, first: int, step: int, tap_step: int) -> None:
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = simd.vector(0.0)
    for j in range(len(taps)):
        tap, at = load(taps, (j, 0)), first * step + j * tap_step
        s0 += tap * load(signal, (at, 0))
        s1 += tap * load(signal, (at + step, 0))
        s2 += tap * load(signal, (at + 2 * step, 0))
        s3 += tap * load(signal, (at + 3 * step, 0))
        s4 += tap * load(signal, (at + 4 * step, 0))
        s5 += tap * load(signal, (at + 5 * step, 0))
        s6 += tap * load(signal, (at + 6 * step, 0))
        s7 += tap * load(signal, (at + 7 * step, 0))
    for n, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
        store(sums, (first + n, 0), total)


@simd.compiled
def _slide_kernel(tasks: Any, signal: Any, taps: Any, out: Any, scratch: Any, layout: tuple[int, ...]) -> None:
    padding, spread, step, tap_step = layout
    clips, results, channels = out.shape
    # Each vector of channels is copied out: in place, its frames would all fall in the same cache sets.
    own = scratch[simd.thread_number(tasks)]
    if own.shape[2] != LANES:
        return  # never so, but it lets the compiler drop each load's check for a short row
    size, width = taps.shape[1], _TASK_VECTORS * LANES
    sums_end, groups = size + results + _BLOCK, -(-channels // width)  # taps come first, then sums, then the signal
    for v in range(_TASK_VECTORS):
        for t in range(sums_end, own.shape[1]):
            store(own, (v, t, 0), simd.vector(0.0))
    while True:
        task = simd.take(tasks)
        if task >= clips * groups:
            return
        clip, start = task // groups, task % groups * width
        vectors = min(_TASK_VECTORS, -(-(channels - start) // LANES))
        for t in range(signal.shape[1]):
            for v in range(vectors):
                store(own, (v, sums_end + padding + t * spread, 0), load(signal, (clip, t, start + v * LANES)))
        for j in range(size):
            for v in range(vectors):
                store(own, (v, j, 0), load(taps, (min(clip, len(taps) - 1), j, start + v * LANES)))
        for v in range(vectors):
            own_taps, sums, padded = own[v, :size], own[v, size:], own[v, sums_end:]
            for first in range(0, results, _BLOCK):
                if step == tap_step == 1:  # with these known, one load serves several taps
                    _block(padded, own_taps, sums, first, 1, 1)
                else:
                    _block(padded, own_taps, sums, first, step, tap_step)
        for i in range(results):
            for v in range(vectors):
                store(out, (clip, i, start + v * LANES), load(own, (v, size + i, 0)))


def _slide(signal: np.ndarray, taps: np.ndarray, results: int, dtype: Any, *layout: int) -> np.ndarray:
    """out[clip, i] = the sum over j of taps[clip or 0, j] * padded[clip, i * step + j * tap_step].

    `padded` has the signal's frame t at padding + t * spread, and zeros elsewhere.
    """
    padding, spread, step, tap_step = layout
    (clips, frames, channels), size = signal.shape, taps.shape[1]
    out = native.empty((clips, results, channels), dtype)
    threads = min(native.threads(), 1 + out.size * size // _PRODUCTS_PER_THREAD)
    reach = max(padding + frames * spread, (results + _BLOCK) * step + size * tap_step)
    scratch = native.empty((threads, _TASK_VECTORS, reach + size + results + _BLOCK, LANES), np.float32)
    native.parallel(_slide_kernel, signal, taps, out, scratch, layout, most_threads=threads)
    return out


def _forward(stride: int, dilation: int, x: np.ndarray, kernel: np.ndarray) -> list[np.ndarray]:
    padding = len(kernel) // 2 * dilation
    return [_slide(x, kernel[None], -(-x.shape[1] // stride), x.dtype, padding, 1, stride, dilation)]


@simd.compiled
def _add_clips(parts: Any, total: Any) -> None:
    for tap in range(len(total)):
        for c in range(0, total.shape[1], LANES):
            value = simd.vector(0.0)
            for clip in range(len(parts)):
                value += load(parts, (clip, tap, c))
            store(total, (tap, c), value)


def _backward(stride: int, dilation: int, wants_dx: bool, dy: Any, x: Any, kernel: Any, _: Any) -> list[Any]:
    padding, dx, d_kernel = len(kernel) // 2 * dilation, None, native.empty(kernel.shape, kernel.dtype)
    _add_clips(_slide(x, dy, len(kernel), np.float32, padding, 1, dilation, stride), d_kernel)
    if wants_dx:
        dx = _slide(dy, kernel[None, ::-1].copy(), x.shape[1], x.dtype, padding, stride, 1, dilation)
    return [dx, d_kernel]


def stage(kernel: tf.Tensor, stride: int, dilation: int) -> Stage:
    forward, backward = (functools.partial(function, stride, dilation) for function in (_forward, _backward))
    return Stage(forward, backward, [tf.TensorSpec([None, None, kernel.shape[1]], kernel.dtype)], [kernel])
