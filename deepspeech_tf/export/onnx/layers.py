"""What ONNX has one operator for, where TensorFlow would trace many ops or a loop.

While `fused` is in force, each of these is traced as one placeholder op, which names its ONNX operator.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.ops.recurrent import FastGRU, FastLSTM

PLACEHOLDER = "PyFuncStateless"  # an op with any inputs and outputs, and a text attribute. It is never run

_layer_norm_call = keras.layers.LayerNormalization.call


def operator(kind: str, inputs: Sequence[Any], shapes: Sequence[Any], **attributes: Any) -> list[tf.Tensor]:
    """Its float32 results, which have these static shapes."""
    token = json.dumps({"kind": kind, **attributes})
    inputs = [tf.convert_to_tensor(each) for each in inputs]
    results = tf.raw_ops.PyFuncStateless(input=inputs, token=token, Tout=[tf.float32] * len(shapes))
    for result, shape in zip(results, shapes, strict=True):
        result.set_shape(shape)
    return results


def _gelu(features: tf.Tensor, approximate: bool = False, name: str | None = None) -> tf.Tensor:
    return operator("Gelu", [features], [features.shape], approximate="tanh" if approximate else "none")[0]


def _layer_norm(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    if layer.axis not in ([-1], [inputs.shape.rank - 1]) or layer.rms_scaling:
        return _layer_norm_call(layer, inputs)
    gamma = tf.ones(inputs.shape[-1:]) if layer.gamma is None else layer.gamma
    beta = [] if layer.beta is None else [layer.beta]
    return operator("LayerNormalization", [inputs, gamma, *beta], [inputs.shape], epsilon=layer.epsilon)[0]


def _recurrent(layer: Any, inputs: tf.Tensor, lengths: Any = None, state: Any = None) -> tuple[tf.Tensor, ...]:
    is_lstm = isinstance(layer, FastLSTM)
    order = (0, 3, 1, 2) if is_lstm else (0, 1, 2)  # where Keras keeps each of ONNX's gates

    def in_order(weight: Any) -> tf.Tensor:
        gates = tf.split(tf.convert_to_tensor(weight), len(order), axis=-1)
        return tf.concat([gates[index] for index in order], axis=-1)

    kernels = [tf.transpose(in_order(each))[None] for each in (layer.kernel, layer.recurrent_kernel)]
    bias = tf.stack([tf.convert_to_tensor(layer.bias), tf.zeros(layer.bias.shape)]) if is_lstm else layer.bias
    if lengths is None:
        lengths = tf.fill(tf.shape(inputs)[1:2], tf.shape(inputs)[0])
    frames, batch, _ = inputs.shape
    outputs, *last = operator(
        "LSTM" if is_lstm else "GRU",
        [inputs, *kernels, tf.reshape(in_order(bias), [1, -1]), lengths, *(each[None] for each in state or ())],
        [(frames, 1, batch, layer.units), *[(1, batch, layer.units)] * layer.STATES],
        hidden_size=layer.units,
        direction="reverse" if layer.reverse else "forward",
        **({} if is_lstm else {"linear_before_reset": 1}),
    )
    return tf.squeeze(outputs, 1), *(each[0] for each in last)


@contextlib.contextmanager
def fused() -> Iterator[None]:
    replacements = [
        (tf.nn, "gelu", _gelu),
        (keras.layers.LayerNormalization, "call", _layer_norm),
        (FastLSTM, "call", _recurrent),
        (FastGRU, "call", _recurrent),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield
