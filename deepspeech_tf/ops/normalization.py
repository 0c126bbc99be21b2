"""Batch norm that leaves padding out, with the convolutions before it and the residual, ReLU and dropout after it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from deepspeech_tf.backend import tf
from deepspeech_tf.ops import dropout, stages
from deepspeech_tf.ops.convolution import Filter
from deepspeech_tf.ops.cpu import normalization as normalization_cpu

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
    filters: Sequence[Filter] = (),
) -> tuple[tf.Tensor, Moments]:
    """x [..., channels] and a boolean mask [...] -> the result, zero outside the mask, and the moments used.

    x passes through `filters` first. Without `moments`, they are those of x inside the mask; they have no gradient.
    `residual` is added before the activation.
    """
    weights = [gamma, beta] if residual is None else [gamma, beta, residual]
    if activation and activation.seed is None:
        activation = activation._replace(dropout_rate=0.0)
    fused = [stage for each in filters if (stage := each.stage())]
    if len(fused) < len(filters):
        fused = []
        for each in filters:
            x = each(x)
    if not stages.usable(x):
        return _plain(x, mask, weights, moments, activation)
    norm = normalization_cpu.stage(x.dtype, mask, weights, moments or (), EPSILON, activation)
    y, *measured = stages.run([*fused, norm], x, reads_features=bool(fused) and filters[0].stride > 1)
    return y, moments or Moments(*measured)


def _plain(
    x: tf.Tensor, mask: tf.Tensor, weights: list[tf.Tensor], stored: Moments | None, activation: Activation | None
) -> tuple[tf.Tensor, Moments]:
    """Autodiff would keep several float32 copies. This keeps x, and the result, which the next layer keeps anyway."""
    axes, valid = list(range(x.shape.rank - 1)), tf.expand_dims(tf.cast(mask, x.dtype), -1)
    weighting = tf.cast(valid, tf.float32)
    row_weight = weighting / tf.maximum(tf.reduce_sum(weighting), 1.0)
    ceiling, rate, seed = activation or Activation()
    moments: list[tf.Tensor] = []

    @tf.custom_gradient
    def layer(
        x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, *residual: tf.Tensor
    ) -> tuple[tf.Tensor, Callable[..., Any]]:
        wide = tf.cast(x, tf.float32)
        if stored:
            mean, variance = stored
        else:
            mean = tf.reduce_sum(wide * row_weight, axes)
            variance = tf.reduce_sum(tf.math.squared_difference(wide, mean) * row_weight, axes)
        moments.extend((mean, variance))
        inverse = tf.math.rsqrt(variance + EPSILON)
        scale = gamma * inverse
        y = wide * scale + (beta - mean * scale)
        for each in residual:
            y += tf.cast(each, tf.float32)
        y = tf.cast(y * weighting, x.dtype)
        if activation:
            y = tf.nn.relu(y) if ceiling == math.inf else tf.minimum(tf.nn.relu(y), ceiling)
        if rate:
            y *= dropout.dropout_factors(y, rate, seed)

        def gradient(dy: tf.Tensor) -> list[tf.Tensor]:
            with tf.control_dependencies([dy]):  # or these would be computed early, and kept
                centred = tf.cast(x, tf.float32) - mean
                gate = (
                    y if ceiling == math.inf else tf.minimum(y, tf.constant(ceiling, y.dtype) * dropout.scale(rate) - y)
                )
            passed = tf.raw_ops.ReluGrad(gradients=dy, features=gate) if activation else dy * valid
            if rate:
                passed *= dropout.scale(rate)
            dx = tf.cast(passed, tf.float32)
            d_gamma, d_beta = tf.reduce_sum(dx * centred, axes) * inverse, tf.reduce_sum(dx, axes)
            if not stored:
                dx -= (centred * (d_gamma * inverse) + d_beta) * row_weight
            return [tf.cast(dx * scale, x.dtype), d_gamma, d_beta, *[passed] * len(residual)]

        return y, gradient

    return layer(x, *weights), Moments(*map(tf.stop_gradient, moments))
