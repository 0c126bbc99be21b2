"""Batch norm that leaves padding out, with the residual, ReLU and dropout that follow it."""

import math
from typing import NamedTuple

from deepspeech_tf.backend import tf
from deepspeech_tf.kernels import native, normalization_cpu
from deepspeech_tf.kernels.dropout import dropout_factors

EPSILON = 1e-3


class Moments(NamedTuple):
    mean: tf.Tensor  # float32 [channels]
    variance: tf.Tensor


class Activation(NamedTuple):
    ceiling: float = math.inf  # of the ReLU
    dropout_rate: float = 0.0
    seed: tf.Tensor | None = None  # dropout needs one


def normalize(
    x: tf.Tensor,
    mask: tf.Tensor,
    gamma: tf.Tensor,
    beta: tf.Tensor,
    moments: Moments | None = None,
    residual: tf.Tensor | None = None,
    activation: Activation | None = None,
) -> tuple[tf.Tensor, Moments]:
    """x [..., channels] and a boolean mask [...] -> the result, zero outside the mask, and the moments used.

    Without `moments`, they are those of x inside the mask. `residual` is added before the activation.
    """
    if native.usable() and x.dtype != tf.float16:
        ceiling, rate, seed = activation or Activation()
        floor = -math.inf if activation is None else 0.0
        settings = normalization_cpu.Settings(
            EPSILON, floor, float(ceiling), 0.0 if seed is None else rate, moments is not None
        )
        y, *used = normalization_cpu.normalize(x, mask, gamma, beta, moments, residual, seed, settings)
        return y, Moments(*used)
    inside = tf.expand_dims(tf.cast(mask, tf.float32), -1)
    y = tf.cast(x, tf.float32)
    if moments is None:
        axes, rows = list(range(x.shape.rank - 1)), tf.maximum(tf.reduce_sum(inside), 1.0)
        mean = tf.reduce_sum(y * inside, axes) / rows
        moments = Moments(mean, tf.reduce_sum(tf.square(y - mean) * inside, axes) / rows)
    scale = gamma * tf.math.rsqrt(moments.variance + EPSILON)
    y = y * scale + (beta - moments.mean * scale)
    if residual is not None:
        y += tf.cast(residual, tf.float32)
    if activation is not None:
        y = tf.nn.relu(y)
        if activation.ceiling < math.inf:
            y = tf.minimum(y, activation.ceiling)
        if activation.dropout_rate and activation.seed is not None:
            y *= dropout_factors(y, activation.dropout_rate, activation.seed)
    return tf.cast(y * inside, x.dtype), moments
