"""Dropout that depends only on a seed, and costs little time and memory."""

from collections.abc import Callable
from typing import Any

from deepspeech_tf.backend import tf

_LEVELS = 2**16


def _dropped_levels(rate: float) -> int:
    return min(round(rate * _LEVELS), _LEVELS - 1)


def _scale(rate: float) -> float:
    return _LEVELS / (_LEVELS - _dropped_levels(rate))


def dropout_factors(x: tf.Tensor, rate: float, seed: tf.Tensor) -> tf.Tensor:
    """Shaped like `x`: 0 with probability `rate`, else 1 / (1 - rate)."""
    # Drawing is most of the cost, so each 32-bit draw serves two values.
    size = tf.size(x)
    draws = tf.random.stateless_uniform([(size + 1) // 2], seed, minval=None, maxval=None, dtype=tf.int32)
    levels = tf.reshape(tf.reshape(tf.bitcast(draws, tf.int16), [-1])[:size], tf.shape(x))
    return tf.cast(levels >= _dropped_levels(rate) - _LEVELS // 2, x.dtype) * _scale(rate)


def clipped_relu_with_dropout(x: tf.Tensor, clip: float, rate: float, seed: tf.Tensor) -> tf.Tensor:
    """Autodiff would keep four tensors for this. The output alone tells where the gradient passes."""

    @tf.custom_gradient
    def activate(x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        y = tf.minimum(tf.nn.relu(x), clip) * dropout_factors(x, rate, seed)
        ceiling = tf.constant(clip, x.dtype) * _scale(rate)

        def gradient(dy: tf.Tensor) -> tf.Tensor:
            with tf.control_dependencies([dy]):  # or it would be computed early, and kept
                inside = tf.minimum(y, ceiling - y)
            return tf.raw_ops.ReluGrad(gradients=dy, features=inside) * _scale(rate)

        return y, gradient

    return activate(x)
