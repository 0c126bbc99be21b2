"""Batch norm, residual, ReLU and dropout on a CPU: two passes over the rows forward, and two back.

Sums are taken chunk by chunk and then added in order, so they do not depend on the threads.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.ops import dropout, native
from deepspeech_tf.ops.cpu import simd
from deepspeech_tf.ops.cpu.simd import LANES, if_less, load, store
from deepspeech_tf.ops.stages import Stage

_CHUNK = 32  # rows in a task
_VALUES_PER_THREAD = 2**18  # fewer take less time than waking a thread


class _Settings(NamedTuple):
    """For the kernels, which want the same types every time."""

    epsilon: float
    floor: float  # 0 for a ReLU, else -inf
    ceiling: float
    lowest_kept: float  # of dropout's random int16
    gain: float  # of what dropout keeps
    top: float  # the ceiling, as the output holds it
    residual: bool
    stored_moments: bool


@simd.compiled
def _measure(tasks: Any, x: Any, valid: Any, sums: Any) -> None:
    """Each chunk's mean, and its squared distances from that, which lose no digits to a large mean."""
    while True:
        chunk = simd.take(tasks)
        if chunk >= sums.shape[1]:
            return
        first, last = chunk * _CHUNK, min((chunk + 1) * _CHUNK, len(x))
        count = 0
        for row in range(first, last):
            count += valid[row]
        for c in range(0, x.shape[1], LANES):
            total = squares = simd.vector(0.0)
            for row in range(first, last):
                if valid[row]:
                    total += load(x, (row, c))
            mean = total * (1 / max(count, 1))
            for row in range(first, last):
                if valid[row]:
                    distance = load(x, (row, c)) - mean
                    squares += distance * distance
            store(sums, (0, chunk, c), mean)
            store(sums, (1, chunk, c), squares)


@simd.compiled
def _combine(valid: Any, sums: Any, mean: Any, variance: Any) -> None:
    for c in range(0, len(mean), LANES):
        rows, centre, squares = 0, simd.vector(0.0), simd.vector(0.0)
        for chunk in range(sums.shape[1]):
            count = 0
            for row in range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, len(valid))):
                count += valid[row]
            weight, distance = count / max(rows + count, 1), load(sums, (0, chunk, c)) - centre
            centre += distance * weight
            squares += load(sums, (1, chunk, c)) + distance * distance * (rows * weight)
            rows += count
        store(mean, (c,), centre)
        store(variance, (c,), squares * (1 / max(rows, 1)))


@simd.compiled
def _line(settings: _Settings, gamma: Any, beta: Any, mean: Any, variance: Any, line: Any) -> None:
    for c in range(len(gamma)):
        line[0, c] = gamma[c] / math.sqrt(variance[c] + settings.epsilon)
        line[1, c] = beta[c] - mean[c] * line[0, c]


@simd.compiled
def _apply(tasks: Any, x: Any, valid: Any, settings: _Settings, line: Any, residual: Any, levels: Any, y: Any) -> None:
    while True:
        first = simd.take(tasks) * _CHUNK
        if first >= len(x):
            return
        for row in range(first, min(first + _CHUNK, len(x))):
            for c in range(0, x.shape[1], LANES):
                value = simd.vector(0.0)
                if valid[row]:
                    value = load(x, (row, c)) * load(line, (0, c)) + load(line, (1, c))
                    if settings.residual:
                        value += load(residual, (row, c))
                    value = simd.minimum(simd.maximum(value, settings.floor), settings.ceiling)
                    if len(levels):
                        value *= if_less(load(levels, (row, c)), settings.lowest_kept, 0.0, settings.gain)
                store(y, (row, c), value)


@simd.inlined
def _passed(dy: Any, y: Any, at: tuple[int, int], settings: _Settings) -> Any:
    """The gradient before the activation. The output alone tells where it passes."""
    if settings.floor < 0:
        return load(dy, at)
    output = load(y, at)
    return load(dy, at) * if_less(0.0, output, if_less(output, settings.top, settings.gain, 0.0), 0.0)


@simd.compiled
def _measure_back(tasks: Any, dy: Any, y: Any, x: Any, valid: Any, settings: _Settings, mean: Any, sums: Any) -> None:
    while True:
        chunk = simd.take(tasks)
        if chunk >= sums.shape[1]:
            return
        for row in range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, len(x))):
            if valid[row]:
                for c in range(0, x.shape[1], LANES):
                    passed, centred = _passed(dy, y, (row, c), settings), load(x, (row, c)) - load(mean, (c,))
                    store(sums, (0, chunk, c), load(sums, (0, chunk, c)) + passed)
                    store(sums, (1, chunk, c), load(sums, (1, chunk, c)) + passed * centred)


@simd.compiled
def _plane(settings: _Settings, rows: int, sums: Any, gamma: Any, mean: Any, variance: Any, out: Any) -> None:
    """The factors of dx, which is linear in the passed gradient and in x; then the gradients of gamma and beta."""
    for c in range(0, len(gamma), LANES):
        for kind in range(2):
            total = simd.vector(0.0)
            for chunk in range(sums.shape[1]):
                total += load(sums, (kind, chunk, c))
            store(out, (4 - kind, c), total)
    weight = 0.0 if settings.stored_moments else -1 / max(rows, 1)
    for c in range(len(gamma)):
        inverse = 1 / math.sqrt(variance[c] + settings.epsilon)
        out[3, c] *= inverse
        out[0, c] = gamma[c] * inverse
        out[1, c] = weight * out[0, c] * out[3, c] * inverse
        out[2, c] = weight * out[0, c] * out[4, c] - out[1, c] * mean[c]


@simd.compiled
def _apply_back(
    tasks: Any, dy: Any, y: Any, x: Any, valid: Any, settings: _Settings, plane: Any, dx: Any, d_sum: Any
) -> None:
    while True:
        first = simd.take(tasks) * _CHUNK
        if first >= len(x):
            return
        for row in range(first, min(first + _CHUNK, len(x))):
            for c in range(0, x.shape[1], LANES):
                passed = value = simd.vector(0.0)
                if valid[row]:
                    passed = _passed(dy, y, (row, c), settings)
                    value = passed * load(plane, (0, c)) + load(x, (row, c)) * load(plane, (1, c)) + load(plane, (2, c))
                store(dx, (row, c), value)
                if settings.residual:
                    store(d_sum, (row, c), passed)


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])


def _run(kernel: Callable[..., None], *arguments: Any) -> None:
    native.parallel(kernel, *arguments, most_threads=1 + arguments[0].size // _VALUES_PER_THREAD)


def _chunk_sums(x: np.ndarray) -> np.ndarray:
    return np.zeros((2, -(-len(x) // _CHUNK), x.shape[1]), np.float32)


def _forward(settings: _Settings, x: Any, gamma: Any, beta: Any, *others: Any) -> list[np.ndarray]:
    y, (mask, key, counter, *moments) = native.empty(x.shape, x.dtype), others[settings.residual :]
    x, valid, line = _rows(x), mask.reshape(-1), np.empty((2, len(gamma)), np.float32)
    if not settings.stored_moments:
        sums, moments = _chunk_sums(x), [np.empty_like(gamma), np.empty_like(gamma)]
        _run(_measure, x, valid, sums)
        _combine(valid, sums, *moments)
    _line(settings, gamma, beta, *moments, line)
    levels = dropout.drawn_levels(x.shape, key, counter) if settings.gain != 1 else np.empty((0, 0), np.int16)
    _run(_apply, x, valid, settings, line, _rows(others[0]) if settings.residual else x, levels, _rows(y))
    return [y] if settings.stored_moments else [y, *moments]


def _backward(settings: _Settings, _: bool, dy: Any, x: Any, gamma: Any, *others: Any) -> list[np.ndarray]:
    mask, _key, _counter, *rest = others[1 + settings.residual :]
    y, (mean, variance) = (rest[2], rest[:2]) if settings.stored_moments else (rest[0], rest[1:])
    dx, *d_residual = results = [native.empty(x.shape, x.dtype) for _ in range(1 + settings.residual)]
    operands = _rows(dy), _rows(y), _rows(x), mask.reshape(-1), settings
    sums, plane = _chunk_sums(_rows(x)), np.empty((5, len(gamma)), np.float32)
    _run(_measure_back, *operands, mean, sums)
    _plane(settings, int(np.count_nonzero(mask)), sums, gamma, mean, variance, plane)
    _run(_apply_back, *operands, plane, _rows(dx), _rows(results[-1]))
    return [dx, plane[3], plane[4], *d_residual]


def stage(
    dtype: tf.DType,
    mask: tf.Tensor,
    weights: Sequence[tf.Tensor],
    moments: Sequence[tf.Tensor],
    epsilon: float,
    activation: tuple[float, float, tf.Tensor | None] | None,
) -> Stage:
    """`weights` are gamma, beta and any residual. Without `moments`, they follow the result as outputs."""
    ceiling, rate, seed = activation or (math.inf, 0.0, None)
    gain = np.float32(dropout.scale(rate))
    top = (np.float32(ceiling) * gain).astype(dtype.as_numpy_dtype)
    numbers = epsilon, 0 if activation else -math.inf, ceiling, dropout.threshold(rate), gain, top
    settings = _Settings._make([*map(float, numbers), len(weights) == 3, bool(moments)])
    y, vector = tf.TensorSpec([*mask.shape, weights[0].shape[0]], dtype), tf.TensorSpec(weights[0].shape)
    return Stage(
        functools.partial(_forward, settings),
        functools.partial(_backward, settings),
        [y] if moments else [y, vector, vector],
        weights,
        [mask, *(tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed) if rate else (0, 0)), *moments],
    )


def _stacked(results: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    groups = zip(*results, strict=True)
    return [np.stack(each, out=native.empty((len(each), *each[0].shape), each[0].dtype)) for each in groups]


def stage_by_clip(x: tf.Tensor, mask: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float) -> Stage:
    """Instance norm: each clip of x [clips, frames, channels] is a batch of its own."""
    settings = _Settings(float(epsilon), -math.inf, math.inf, 0.0, 1.0, math.inf, False, False)

    def forward(x: Any, gamma: Any, beta: Any, mask: Any) -> list[np.ndarray]:
        return _stacked([_forward(settings, x[n], gamma, beta, mask[n], 0, 0) for n in range(len(x))])

    def backward(_: bool, dy: Any, x: Any, gamma: Any, beta: Any, mask: Any, *outputs: Any) -> list[np.ndarray]:
        def of_clip(n: int) -> list[np.ndarray]:
            return _backward(settings, True, dy[n], x[n], gamma, beta, mask[n], 0, 0, *(each[n] for each in outputs))

        dx, *d_weights = _stacked([of_clip(n) for n in range(len(x))])
        return [dx, *(each.sum(axis=0) for each in d_weights)]

    moments = tf.TensorSpec([None, x.shape[2]])
    return Stage(forward, backward, [tf.TensorSpec.from_tensor(x), moments, moments], [gamma, beta], [mask])
