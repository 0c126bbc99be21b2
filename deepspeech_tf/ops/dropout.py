"""Dropout that depends only on a seed, and costs little time and memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.ops import native
from deepspeech_tf.ops.cpu import simd
from deepspeech_tf.ops.cpu.simd import LANES, if_less, load, store

_LEVELS = 2**16
_TASK_ROWS = 64
_VALUES_PER_THREAD = 200_000


def threshold(rate: float) -> int:
    """The lowest of `dropout_levels` that is kept."""
    return min(round(rate * _LEVELS), _LEVELS - 1) - _LEVELS // 2


def scale(rate: float) -> float:
    """Of what is kept."""
    return _LEVELS / (_LEVELS // 2 - threshold(rate))


@simd.compiled
def _philox(draws: np.ndarray, key: np.ndarray, counter: np.ndarray) -> None:
    """Philox 4x32-10 (Salmon and others, 2011), as TensorFlow runs it, but in a loop that LLVM vectorises."""
    low, half = np.uint64(0xFFFFFFFF), np.uint64(32)
    first_key, upper_counter = key[0], counter[1]
    for n in range(len(draws) // 2):
        a, b, c, d = np.uint64(n) & low, np.uint64(n) >> half, upper_counter & low, upper_counter >> half
        key_a, key_c = first_key & low, first_key >> half
        for _ in range(10):
            left, right = (a & low) * np.uint64(0xD2511F53), (c & low) * np.uint64(0xCD9E8D57)
            a, b, c, d = (right >> half) ^ b ^ key_a, right, (left >> half) ^ d ^ key_c, left
            key_a, key_c = key_a + np.uint64(0x9E3779B9), key_c + np.uint64(0xBB67AE85)
        draws[2 * n], draws[2 * n + 1] = (a & low) | (b << half), (c & low) | (d << half)


def drawn_levels(shape: Sequence[int], key: np.ndarray, counter: np.ndarray) -> np.ndarray:
    size = math.prod(map(int, shape))
    draws = native.empty([-(-size // 8) * 2], np.uint64)
    _philox(draws, key, counter)
    return draws.view(np.int16)[:size].reshape(shape)


def dropout_levels(shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Uniform int16. Drawing is most of dropout's cost, so each 32-bit draw serves two values."""
    shape = tf.convert_to_tensor(shape)
    if native.usable():
        inputs = [shape, *tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)]
        spec = tf.TensorSpec([None] * shape.shape[0], tf.int16)
        return native.call(lambda *arrays: [drawn_levels(*arrays)], inputs, [spec])[0]
    size = tf.reduce_prod(shape)
    draws = tf.random.stateless_uniform([(size + 1) // 2], seed, minval=None, maxval=None, dtype=tf.int32)
    return tf.reshape(tf.reshape(tf.bitcast(draws, tf.int16), [-1])[:size], shape)


def dropout_factors(x: tf.Tensor, rate: float, seed: tf.Tensor) -> tf.Tensor:
    """Shaped like `x`: 0 with probability `rate`, else 1 / (1 - rate)."""
    return tf.cast(dropout_levels(tf.shape(x), seed) >= threshold(rate), x.dtype) * scale(rate)


@simd.compiled
def _activate(
    tasks: np.ndarray, x: np.ndarray, bias: np.ndarray, levels: np.ndarray, y: np.ndarray, settings: tuple[float, ...]
) -> None:
    clip, lowest, factor = settings
    while True:
        start = simd.take(tasks) * _TASK_ROWS
        if start >= len(x):
            return
        for row in range(start, min(start + _TASK_ROWS, len(x))):
            for at in range(0, len(bias), LANES):
                value = simd.minimum(simd.maximum(load(x, (row, at)) + load(bias, (at,)), 0.0), clip)
                store(y, (row, at), value * if_less(load(levels, (row, at)), lowest, 0.0, factor))


@simd.compiled
def _pass_back(
    tasks: np.ndarray, y: np.ndarray, dy: np.ndarray, dx: np.ndarray, sums: np.ndarray, ceiling: float, factor: float
) -> None:
    while True:
        task = simd.take(tasks)
        if task >= len(sums):
            return
        for row in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, len(y))):
            for at in range(0, y.shape[1], LANES):
                value = load(y, (row, at))
                passed = if_less(0.0, simd.minimum(value, ceiling - value), load(dy, (row, at)) * factor, 0.0)
                store(dx, (row, at), passed)
                store(sums, (task, at), load(sums, (task, at)) + passed)


def _in_one_pass(x: tf.Tensor, bias: tf.Tensor, clip: float, rate: float, seed: tf.Tensor) -> tuple[tf.Tensor, Any]:
    factor = np.float32(scale(rate))
    ceiling = float((np.float32(clip) * factor).astype(x.dtype.as_numpy_dtype))

    def forward(x: np.ndarray, bias: np.ndarray, key: np.ndarray, counter: np.ndarray) -> list[np.ndarray]:
        levels = drawn_levels(x.shape, key, counter)
        y, settings = native.empty(x.shape, x.dtype), (float(clip), float(threshold(rate)), float(factor))
        native.parallel(_activate, x, bias, levels, y, settings, most_threads=x.size // _VALUES_PER_THREAD)
        return [y]

    def backward(y: np.ndarray, dy: np.ndarray) -> list[np.ndarray]:
        dx, sums = native.empty(y.shape, y.dtype), np.zeros((-(-len(y) // _TASK_ROWS), y.shape[1]), np.float32)
        native.parallel(_pass_back, y, dy, dx, sums, ceiling, factor, most_threads=y.size // _VALUES_PER_THREAD)
        return [dx, sums.sum(axis=0)]

    specs = [tf.TensorSpec.from_tensor(x), tf.TensorSpec.from_tensor(bias)]
    [y] = native.call(forward, [x, bias, *tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)], specs[:1])
    return y, lambda dy: native.call(backward, [y, dy], specs)


def clipped_relu_with_dropout(x: tf.Tensor, bias: tf.Tensor, clip: float, rate: float, seed: tf.Tensor) -> tf.Tensor:
    """Of x [rows, units] plus a float32 bias.

    Autodiff would keep four tensors for this. The output alone tells where the gradient passes.
    """
    if native.usable() and x.dtype != tf.float16:
        return tf.custom_gradient(lambda x, bias: _in_one_pass(x, bias, clip, rate, seed))(x, bias)

    @tf.custom_gradient
    def activate(x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        y = tf.minimum(tf.nn.relu(x), clip) * dropout_factors(x, rate, seed)
        ceiling = tf.constant(clip, x.dtype) * scale(rate)

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            with tf.control_dependencies([dy]):  # or it would be computed early, and kept
                inside = tf.minimum(y, ceiling - y)
            return tf.raw_ops.ReluGrad(gradients=dy, features=inside) * scale(rate)

        return y, gradient

    return activate(tf.nn.bias_add(x, tf.cast(bias, x.dtype)))
