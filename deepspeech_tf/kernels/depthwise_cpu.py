"""The depthwise convolution on a CPU. It and both its gradients are one kernel, which slides taps along a signal."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.kernels import native, simd
from deepspeech_tf.kernels.simd import LANES, load, store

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
    thread = simd.thread_number(tasks)
    padded, own_taps, sums = scratch[0][thread], scratch[1][thread], scratch[2][thread]
    if padded.shape[1] != LANES or own_taps.shape[1] != LANES or sums.shape[1] != LANES:
        return  # never so, but it lets the compiler drop each load's check for a short row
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
    scratch = tuple(native.empty((threads, rows, LANES), np.float32) for rows in (reach, size, results + _BLOCK))
    native.parallel(_slide_kernel, signal, taps, out, scratch, layout, most_threads=threads)
    return out


def _forward(stride: int, dilation: int, x: np.ndarray, kernel: np.ndarray) -> list[np.ndarray]:
    padding = len(kernel) // 2 * dilation
    return [_slide(x, kernel[None], -(-x.shape[1] // stride), x.dtype, padding, 1, stride, dilation)]


def _input_gradient(stride: int, dilation: int, dy: np.ndarray, kernel: np.ndarray, frames: Any) -> list[np.ndarray]:
    padding = len(kernel) // 2 * dilation
    return [_slide(dy, kernel[None, ::-1].copy(), int(frames), dy.dtype, padding, stride, 1, dilation)]


def _kernel_gradient(stride: int, dilation: int, size: int, x: np.ndarray, dy: np.ndarray) -> list[np.ndarray]:
    with np.errstate(all="ignore"):  # the trainer reports a gradient that is not finite
        return [_slide(x, dy, size, np.float32, size // 2 * dilation, 1, dilation, stride).sum(axis=0)]


def convolve_depthwise(x: tf.Tensor, kernel: tf.Tensor, stride: int, dilation: int) -> tf.Tensor:
    def op(function: Callable[..., Any], inputs: list[Any], shape: Any, dtype: Any, *more: int) -> tf.Tensor:
        bound = functools.partial(function, stride, dilation, *more)
        return native.call(bound, inputs, [tf.TensorSpec(shape, dtype)])[0]

    @tf.custom_gradient
    def convolve(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            # Two ops, so that the graph drops the one that nobody needs.
            dx = op(_input_gradient, [dy, kernel, tf.shape(x)[1]], x.shape, x.dtype)
            return dx, tf.cast(op(_kernel_gradient, [x, dy], kernel.shape, tf.float32, kernel.shape[0]), kernel.dtype)

        return op(_forward, [x, kernel], [x.shape[0], None, kernel.shape[1]], x.dtype), gradient

    return convolve(x, kernel)
