"""Batch norm, residual, ReLU and dropout on a CPU: two passes over the rows forward, and two back.

Sums are taken chunk by chunk and then added in order, so they do not depend on the threads.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.kernels import native, simd
from deepspeech_tf.kernels.simd import LANES, if_less, load, store

_CHUNK = 32  # rows; they stay in the first cache
_VALUES_PER_THREAD = 2**18  # fewer take less time than waking a thread
_LEVELS = 2**16  # of dropout's random numbers


class Settings(NamedTuple):
    epsilon: float
    floor: float  # 0 for a ReLU, else -inf
    ceiling: float
    dropout_rate: float
    stored_moments: bool

    @property
    def dropped_levels(self) -> int:
        return min(round(self.dropout_rate * _LEVELS), _LEVELS - 1)

    @property
    def gain(self) -> float:
        return _LEVELS / (_LEVELS - self.dropped_levels)


@simd.compiled
def _draw(key: Any, out: Any) -> None:
    """SplitMix64, since TensorFlow's generator would take longer than all the rest."""
    for i in range(len(out)):
        z = key + np.uint64(i) * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        out[i] = z ^ (z >> np.uint64(31))


def _levels(seed: np.ndarray, rows: int, channels: int) -> np.ndarray:
    draws = np.empty(-(-rows * channels // 4), np.uint64)
    _draw(np.random.SeedSequence(seed.astype(np.uint64)).generate_state(1, np.uint64)[0], draws)
    return draws.view(np.int16)[: rows * channels].reshape(rows, channels)


@simd.compiled
def _measure(tasks: Any, x: Any, inside: Any, counts: Any, sums: Any) -> None:
    """Each chunk's mean, and its squared distances from that, which lose no digits to a large mean."""
    while True:
        chunk = simd.take(tasks)
        if chunk >= len(counts):
            return
        first, last = chunk * _CHUNK, min((chunk + 1) * _CHUNK, len(x))
        count = 0
        for row in range(first, last):
            count += inside[row]
        counts[chunk, 0] = count
        for c in range(0, x.shape[1], LANES):
            total = squares = simd.vector(0.0)
            for row in range(first, last):
                if inside[row]:
                    total += load(x, (row, c))
            mean = total * (1 / max(count, 1))
            for row in range(first, last):
                if inside[row]:
                    distance = load(x, (row, c)) - mean
                    squares += distance * distance
            store(sums, (0, chunk, c), mean)
            store(sums, (1, chunk, c), squares)


@simd.compiled
def _apply(tasks: Any, x: Any, inside: Any, line: Any, residual: Any, levels: Any, limits: Any, y: Any) -> None:
    floor, ceiling, lowest_kept, gain = limits
    while True:
        first = simd.take(tasks) * _CHUNK
        if first >= len(x):
            return
        for row in range(first, min(first + _CHUNK, len(x))):
            for c in range(0, x.shape[1], LANES):
                value = simd.vector(0.0)
                if inside[row]:
                    value = load(x, (row, c)) * load(line, (0, c)) + load(line, (1, c))
                    if len(residual):
                        value += load(residual, (row, c))
                    value = simd.minimum(simd.maximum(value, floor), ceiling)
                    if len(levels):
                        value *= if_less(load(levels, (row, c)), lowest_kept, 0.0, gain)
                store(y, (row, c), value)


@simd.inlined
def _passed(dy: Any, y: Any, at: tuple[int, int], limits: Any) -> Any:
    """The gradient before the activation. The output alone tells where it passes."""
    if not len(y):
        return load(dy, at)
    top, gain = limits
    output = load(y, at)
    return load(dy, at) * if_less(0.0, output, if_less(output, top, gain, 0.0), 0.0)


@simd.compiled
def _measure_back(tasks: Any, dy: Any, y: Any, x: Any, inside: Any, limits: Any, mean: Any, sums: Any) -> None:
    while True:
        chunk = simd.take(tasks)
        if chunk >= sums.shape[1]:
            return
        for c in range(0, x.shape[1], LANES):
            total = products = simd.vector(0.0)
            centre = load(mean, (c,))
            for row in range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, len(x))):
                if inside[row]:
                    passed = _passed(dy, y, (row, c), limits)
                    total += passed
                    products += passed * (load(x, (row, c)) - centre)
            store(sums, (0, chunk, c), total)
            store(sums, (1, chunk, c), products)


@simd.compiled
def _apply_back(tasks: Any, dy: Any, y: Any, x: Any, inside: Any, limits: Any, plane: Any, dx: Any, d_sum: Any) -> None:
    while True:
        first = simd.take(tasks) * _CHUNK
        if first >= len(x):
            return
        for row in range(first, min(first + _CHUNK, len(x))):
            for c in range(0, x.shape[1], LANES):
                passed = value = simd.vector(0.0)
                if inside[row]:
                    passed = _passed(dy, y, (row, c), limits)
                    value = passed * load(plane, (0, c)) + load(x, (row, c)) * load(plane, (1, c)) + load(plane, (2, c))
                store(dx, (row, c), value)
                if len(d_sum):
                    store(d_sum, (row, c), passed)


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])


def _run(kernel: Callable[..., None], *arguments: Any) -> None:
    native.parallel(kernel, *arguments, most_threads=1 + arguments[0].size // _VALUES_PER_THREAD)


def _chunk_sums(x: np.ndarray) -> np.ndarray:
    return np.empty((2, -(-len(x) // _CHUNK), x.shape[1]), np.float32)


def _moments(x: np.ndarray, inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    means, squares = sums = _chunk_sums(x)
    counts = np.empty((len(means), 1), np.float32)
    _run(_measure, x, inside, counts, sums)
    rows = max(np.count_nonzero(inside), 1)
    mean = (counts * means).sum(axis=0) / np.float32(rows)
    return mean, (squares + counts * np.square(means - mean)).sum(axis=0) / np.float32(rows)


@np.errstate(all="ignore")  # the trainer reports what is not finite
def _forward(settings: Settings, x: Any, mask: Any, gamma: Any, beta: Any, *others: Any) -> list[np.ndarray]:
    others_left, y = list(others), native.empty(x.shape, x.dtype)
    x, inside = _rows(x), mask.reshape(-1)
    levels = _levels(others_left.pop(), *x.shape) if settings.dropout_rate else np.empty((0, 0), np.int16)
    variance, mean = (others_left.pop(), others_left.pop()) if settings.stored_moments else _moments(x, inside)[::-1]
    residual = _rows(others_left.pop()) if others_left else x[:0]
    scale = gamma / np.sqrt(variance + np.float32(settings.epsilon))
    limits = settings.floor, settings.ceiling, float(settings.dropped_levels - _LEVELS // 2), settings.gain
    _run(_apply, x, inside, np.array([scale, beta - mean * scale]), residual, levels, limits, _rows(y))
    return [y] if settings.stored_moments else [y, mean, variance]


@np.errstate(all="ignore")
def _backward(settings: Settings, top: float, has_residual: bool, *arrays: Any) -> list[np.ndarray]:
    dy, x, mask, gamma, mean, variance, *output = arrays
    results = [native.empty(x.shape, x.dtype) for _ in range(1 + has_residual)]
    x, inside = _rows(x), mask.reshape(-1)
    operands = _rows(dy), _rows(output[0]) if output else x[:0], x, inside, (top, settings.gain)
    sums = _chunk_sums(x)
    _run(_measure_back, *operands, mean, sums)
    d_beta, products = sums.sum(axis=1)
    inverse = 1 / np.sqrt(variance + np.float32(settings.epsilon))
    d_gamma, scale = products * inverse, gamma * inverse
    through_moments = scale * np.float32(0 if settings.stored_moments else -1 / max(np.count_nonzero(inside), 1))
    slope = through_moments * d_gamma * inverse
    plane = np.array([scale, slope, through_moments * d_beta - slope * mean])
    _run(_apply_back, *operands, plane, _rows(results[0]), _rows(results[-1])[: len(x) * has_residual])
    return [d_gamma, d_beta, *results]


def normalize(
    x: tf.Tensor,
    mask: tf.Tensor,
    gamma: tf.Tensor,
    beta: tf.Tensor,
    moments: Any,
    residual: Any,
    seed: Any,
    settings: Settings,
) -> list[tf.Tensor]:
    """The result, the mean and the variance."""
    like_x, vector = tf.TensorSpec(x.shape, x.dtype), tf.TensorSpec(gamma.shape)
    top = settings.ceiling * settings.gain
    top = float(np.float32(top).astype(x.dtype.as_numpy_dtype))  # as the output holds it

    @tf.custom_gradient
    def run(gamma: tf.Tensor, beta: tf.Tensor, x: tf.Tensor, *added: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        inputs = [x, mask, gamma, beta, *added, *(moments or ()), *([seed] if settings.dropout_rate else [])]
        y, *measured = native.call(
            functools.partial(_forward, settings), inputs, [like_x] if moments else [like_x, vector, vector]
        )

        def gradient(dy: tf.Tensor, *_: Any) -> list[tf.Tensor]:
            inputs = [dy, x, mask, gamma, *(moments or measured), *([y] if settings.floor > -math.inf else [])]
            backward = functools.partial(_backward, settings, top, bool(added))
            return native.call(backward, inputs, [vector, vector, *[like_x] * (1 + len(added))])

        return [y, *measured], gradient

    return [*run(gamma, beta, x, *([] if residual is None else [residual])), *(moments or ())]
