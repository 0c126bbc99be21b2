"""A layer's CPU kernels as one op forward and one back, since a call into Python costs as much as a small kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.ops import native

Arrays = Sequence[np.ndarray]


class Stage(NamedTuple):
    """`forward(x, *operands)` gives the outputs, and the first is the next stage's x.

    `backward(wants_dx, dy, x, *operands, *outputs)` gives the gradient of x, then that of each weight.
    """

    forward: Callable[..., Arrays]
    backward: Callable[..., Sequence[Any]]
    outputs: Sequence[tf.TensorSpec]
    weights: Sequence[tf.Tensor]  # the operands that have a gradient
    constants: Sequence[tf.Tensor] = ()  # and those after them


def usable(x: tf.Tensor) -> bool:
    return native.usable() and x.dtype in (tf.float32, tf.bfloat16)


def _split(items: Sequence[Any], sizes: Sequence[int]) -> list[Sequence[Any]]:
    rest = iter(items)
    return [[next(rest) for _ in range(size)] for size in sizes]


def run(stages: Sequence[Stage], x: tf.Tensor, reads_features: bool = False) -> Sequence[tf.Tensor]:
    """The last stage's outputs. Only the first of them has a gradient.

    With `reads_features`, the gradient of x is an op of its own, which the graph drops unless somebody asks for it.
    """
    operands = [[tf.convert_to_tensor(each) for each in (*stage.weights, *stage.constants)] for stage in stages]
    weights = [weight for stage, own in zip(stages, operands, strict=True) for weight in own[: len(stage.weights)]]
    operand_counts, output_counts = list(map(len, operands)), [len(stage.outputs) for stage in stages]
    # The graph keeps these functions alive, so they must hold no tensor, which would keep the graph alive.
    forwards, backwards = [stage.forward for stage in stages], [stage.backward for stage in stages]

    def forward(x: np.ndarray, *arrays: np.ndarray) -> Arrays:
        results: list[np.ndarray] = []
        for function, own in zip(forwards, _split(arrays, operand_counts), strict=True):
            x, *others = function(x, *own)
            results += x, *others
        return results

    def backward(wants_dx: np.ndarray, dy: np.ndarray, x: np.ndarray, *arrays: np.ndarray) -> Arrays:
        parts = _split(arrays, operand_counts + output_counts)
        results: list[np.ndarray] = []
        for n in reversed(range(len(backwards))):
            own_x = parts[len(backwards) + n - 1][0] if n else x
            dy, *d_weights = backwards[n](bool(n or wants_dx), dy, own_x, *parts[n], *parts[len(backwards) + n])
            results[:0] = d_weights
        return [dy, *results] if wants_dx else results

    outputs: list[tf.Tensor] = []

    @tf.custom_gradient
    def layer(*sources: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        inputs = [x, *tf.nest.flatten(operands)]
        outputs.extend(native.call(forward, inputs, [spec for stage in stages for spec in stage.outputs]))

        def gradient(dy: tf.Tensor) -> list[tf.Tensor]:
            specs = [tf.TensorSpec(each.shape, each.dtype) for each in sources]
            gradients = native.call(backward, [True, dy, *inputs, *outputs], specs)
            if reads_features:
                gradients[1:] = native.call(backward, [False, dy, *inputs, *outputs], specs[1:])
            return gradients

        return outputs[-output_counts[-1]], gradient

    return [layer(x, *weights), *outputs[len(outputs) - output_counts[-1] + 1 :]]
