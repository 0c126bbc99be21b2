"""The depthwise convolution on a CPU. It and both its gradients are one kernel, which slides taps along a signal."""

import functools
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.kernels import native, simd
from deepspeech_tf.kernels.simd import LANES, load, store
from deepspeech_tf.kernels.stages import Stage

_BLOCK = 8  # results summed at once, which keeps the multipliers busy
_TASK_CHANNELS = 32  # a cache line of bfloat16, so that no two threads write the same one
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
    # One vector of channels is copied out at a time: in place, its frames would all fall in the same cache sets.
    own = scratch[simd.thread_number(tasks)]
    if own.shape[1] != LANES:
        return  # never so, but it lets the compiler drop each load's check for a short row
    size, sums_end = taps.shape[1], taps.shape[1] + results + _BLOCK
    own_taps, sums, padded = own[:size], own[size:sums_end], own[sums_end:]
    for t in range(len(padded)):
        store(padded, (t, 0), simd.vector(0.0))
    groups = -(-channels // _TASK_CHANNELS)
    while True:
        task = simd.take(tasks)
        if task >= clips * groups:
            return
        clip, start = task // groups, task % groups * _TASK_CHANNELS
        for c in range(start, min(start + _TASK_CHANNELS, channels), LANES):
            for t in range(signal.shape[1]):
                store(padded, (padding + t * spread, 0), load(signal, (clip, t, c)))
            for j in range(len(own_taps)):
                store(own_taps, (j, 0), load(taps, (min(clip, len(taps) - 1), j, c)))
            for first in range(0, results, _BLOCK):
                _block(padded, own_taps, sums, first, step, tap_step)
            for i in range(results):
                store(out, (clip, i, c), load(sums, (i, 0)))


def _slide(signal: np.ndarray, taps: np.ndarray, results: int, dtype: Any, *layout: int) -> np.ndarray:
    """out[clip, i] = the sum over j of taps[clip or 0, j] * padded[clip, i * step + j * tap_step].

    `padded` has the signal's frame t at padding + t * spread, and zeros elsewhere.
    """
    padding, spread, step, tap_step = layout
    (clips, frames, channels), size = signal.shape, taps.shape[1]
    out = native.empty((clips, results, channels), dtype)
    threads = min(native.threads(), 1 + out.size * size // _PRODUCTS_PER_THREAD)
    reach = max(padding + frames * spread, (results + _BLOCK) * step + size * tap_step)
    scratch = native.empty((threads, reach + size + results + _BLOCK, LANES), np.float32)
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
