"""Dropout that depends only on a seed, and costs little time and memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.ops import native, stages
from deepspeech_tf.ops.cpu import simd
from deepspeech_tf.ops.cpu.simd import LANES, if_less, load, store

_LEVELS = 2**16
_TASK_VALUES = 2**15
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


def stock_dropout(x: tf.Tensor, rate: float, seed: tf.Tensor) -> tf.Tensor:
    """Drops the very values that Keras's dropout does, so a run that began with that resumes exactly."""
    seed = tf.cast(seed % (2**31 - 2), tf.int32)
    if not stages.usable(x):
        return tf.nn.experimental.stateless_dropout(x, rate, seed)
    number, steps = x.dtype.as_numpy_dtype, 2**23 if x.dtype == tf.float32 else 2**7  # of a draw between 0 and 1
    lowest, factor_bits = (
        math.ceil(float(number(rate)) * steps),
        np.array(1 / (1 - rate), number).view(f"u{x.dtype.size}"),
    )

    def factors(shape: np.ndarray, key: np.ndarray, counter: np.ndarray) -> list[np.ndarray]:
        draws = drawn_levels([*shape, 2], key, counter).view(np.uint32)[..., 0]
        return [
            np.multiply(draws & (steps - 1) >= lowest, factor_bits, out=native.empty(draws.shape, factor_bits.dtype))
        ]

    key_and_counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
    return x * native.call(factors, [tf.shape(x), *key_and_counter], [tf.TensorSpec.from_tensor(x)])[0]


@simd.compiled
def _activate(tasks: np.ndarray, x: np.ndarray, levels: np.ndarray, y: np.ndarray, settings: tuple[float, ...]) -> None:
    clip, lowest, factor = settings
    while True:
        start = simd.take(tasks) * _TASK_VALUES
        if start >= len(x):
            return
        for at in range(start, min(start + _TASK_VALUES, len(x)), LANES):
            value = simd.minimum(simd.maximum(load(x, (at,)), 0.0), clip)
            store(y, (at,), value * if_less(load(levels, (at,)), lowest, 0.0, factor))


@simd.compiled
def _pass_back(tasks: np.ndarray, y: np.ndarray, dy: np.ndarray, dx: np.ndarray, ceiling: float, factor: float) -> None:
    while True:
        start = simd.take(tasks) * _TASK_VALUES
        if start >= len(y):
            return
        for at in range(start, min(start + _TASK_VALUES, len(y)), LANES):
            value = load(y, (at,))
            store(dx, (at,), if_less(0.0, simd.minimum(value, ceiling - value), load(dy, (at,)) * factor, 0.0))


def _in_one_pass(x: tf.Tensor, clip: float, rate: float, seed: tf.Tensor) -> tuple[tf.Tensor, Any]:
    factor = np.float32(scale(rate))
    ceiling = float((np.float32(clip) * factor).astype(x.dtype.as_numpy_dtype))

    def forward(x: np.ndarray, key: np.ndarray, counter: np.ndarray) -> list[np.ndarray]:
        levels = drawn_levels([x.size], key, counter)
        y, settings = native.empty(x.shape, x.dtype), (float(clip), float(threshold(rate)), float(factor))
        native.parallel(_activate, x.ravel(), levels, y.ravel(), settings, most_threads=x.size // _VALUES_PER_THREAD)
        return [y]

    def backward(y: np.ndarray, dy: np.ndarray) -> list[np.ndarray]:
        dx, threads = native.empty(y.shape, y.dtype), y.size // _VALUES_PER_THREAD
        native.parallel(_pass_back, y.ravel(), dy.ravel(), dx.ravel(), ceiling, factor, most_threads=threads)
        return [dx]

    spec = tf.TensorSpec.from_tensor(x)
    [y] = native.call(forward, [x, *tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)], [spec])
    return y, lambda dy: native.call(backward, [y, dy], [spec])[0]


def clipped_relu_with_dropout(x: tf.Tensor, clip: float, rate: float, seed: tf.Tensor) -> tf.Tensor:
    """Autodiff would keep four tensors for this. The output alone tells where the gradient passes."""
    if native.usable() and x.dtype != tf.float16:
        return tf.custom_gradient(lambda x: _in_one_pass(x, clip, rate, seed))(x)

    @tf.custom_gradient
    def activate(x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        y = tf.minimum(tf.nn.relu(x), clip) * dropout_factors(x, rate, seed)
        ceiling = tf.constant(clip, x.dtype) * scale(rate)

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            with tf.control_dependencies([dy]):  # or it would be computed early, and kept
                unclipped = tf.minimum(y, ceiling - y)
            return tf.raw_ops.ReluGrad(gradients=dy, features=unclipped) * scale(rate)

        return y, gradient

    return activate(x)
