"""What ONNX has one operator for, where TensorFlow would trace many ops or a loop.

While `fused` is in force, each of these is traced as one op: TensorFlow's own, or a placeholder that names ONNX's.
"""

import contextlib
import inspect
import json
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.data.features import EXTRACTORS, power_graph
from deepspeech_tf.ops.recurrent import FastGRU, FastLSTM

PLACEHOLDER = "PyFuncStateless"  # an op with any inputs and outputs, and a text attribute. It is never run

_LONGEST_BASIS = 2048  # samples. A longer window takes the runtime's FFT
_stock_layer_norm, _stock_tensordot = keras.layers.LayerNormalization.call, tf.tensordot


def operator(kind: str, inputs: Sequence[Any], shapes: Sequence[Any], **attributes: Any) -> list[tf.Tensor]:
    """Its float32 results, which have these static shapes."""
    token = json.dumps({"kind": kind, **attributes})
    inputs = [tf.convert_to_tensor(each) for each in inputs]
    results = tf.raw_ops.PyFuncStateless(input=inputs, token=token, Tout=[tf.float32] * len(shapes))
    for result, shape in zip(results, shapes, strict=True):
        result.set_shape(shape)
    return results


def _gelu(features: tf.Tensor, approximate: bool = False) -> tf.Tensor:
    return operator("Gelu", [features], [features.shape], approximate="tanh" if approximate else "none")[0]


def _layer_norm(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    if layer.axis not in ([-1], [inputs.shape.rank - 1]) or layer.rms_scaling:
        return _stock_layer_norm(layer, inputs)
    gamma = tf.ones(inputs.shape[-1:]) if layer.gamma is None else layer.gamma
    beta = [] if layer.beta is None else [layer.beta]
    return operator("LayerNormalization", [inputs, gamma, *beta], [inputs.shape], epsilon=layer.epsilon)[0]


def _tensordot(a: tf.Tensor, b: tf.Tensor, axes: Any) -> tf.Tensor:
    """Keras's dense layers call it."""
    return tf.matmul(a, b) if axes == [[-1], [0]] and b.shape.rank == 2 else _stock_tensordot(a, b, axes)


def _power(windows: tf.Tensor, fft_size: int) -> tf.Tensor:
    """As two products, which beat the runtime's FFT. It computes their basis on loading, so the file stays small."""
    if fft_size > _LONGEST_BASIS:
        return power_graph(windows, fft_size)
    [times] = operator("Identity", [tf.range(windows.shape[-1], dtype=tf.float32)], [windows.shape[-1:]])
    steps = tf.cast(times, tf.int32)[:, None] * tf.range(fft_size // 2 + 1) % fft_size
    circle = np.exp(2j * np.pi * np.arange(fft_size) / fft_size).astype(np.complex64)
    real, imaginary = (tf.matmul(windows, tf.gather(part, steps)) for part in (circle.real, circle.imag))
    return tf.square(real) + tf.square(imaginary)


# TensorFlow's functions would fold a dilated convolution's frames into the batch.


def _convolution(x: tf.Tensor, kernel: tf.Tensor, *settings: Any, **named: Any) -> tf.Tensor:
    return (tf.nn.conv1d if x.shape.rank == 3 else tf.nn.conv2d)(x, kernel, *settings, **named)


def _depthwise(x: Any, kernel: Any, strides: Any, padding: Any, data_format: Any = None, dilations: Any = None) -> Any:
    options = {"strides": strides, "padding": padding, "dilations": [1, *(dilations or (1, 1)), 1]}
    return tf.raw_ops.DepthwiseConv2dNative(input=x, filter=kernel, data_format=data_format or "NHWC", **options)


def _separable(x: tf.Tensor, depthwise: tf.Tensor, pointwise: tf.Tensor, *settings: Any, **named: Any) -> tf.Tensor:
    return tf.nn.conv2d(_depthwise(x, depthwise, *settings, **named), pointwise, 1, "VALID")


def _recurrent(cell: Any, x: tf.Tensor, lengths: Any, state: Any, reverse: bool) -> list[tf.Tensor]:
    """As `FastLSTM` and `FastGRU`. `cell` has the weights."""
    is_lstm = cell.kernel.shape[1] == 4 * cell.units
    order = (0, 3, 1, 2) if is_lstm else (0, 1, 2)  # where Keras keeps each of ONNX's gates

    def in_order(weight: Any) -> tf.Tensor:
        gates = tf.split(tf.convert_to_tensor(weight), len(order), axis=-1)
        return tf.concat([gates[index] for index in order], axis=-1)

    kernels = [tf.transpose(in_order(each))[None] for each in (cell.kernel, cell.recurrent_kernel)]
    bias = tf.zeros([0]) if cell.bias is None else tf.reshape(in_order(cell.bias), [-1])
    bias = tf.pad(bias, [[0, 2 * cell.kernel.shape[1] - bias.shape[0]]])  # ONNX has one for each of the two kernels
    if lengths is None:
        lengths = tf.fill(tf.shape(x)[1:2], tf.shape(x)[0])
    frames, batch, _ = x.shape
    outputs, *last = operator(
        "LSTM" if is_lstm else "GRU",
        [x, *kernels, bias[None], lengths, *(each[None] for each in state or ())],
        [(frames, 1, batch, cell.units), *[(1, batch, cell.units)] * (2 if is_lstm else 1)],
        hidden_size=cell.units,
        direction="reverse" if reverse else "forward",
        **({} if is_lstm else {"linear_before_reset": 1}),
    )
    return [tf.squeeze(outputs, 1), *(each[0] for each in last)]


def _our_recurrent(layer: Any, inputs: tf.Tensor, lengths: Any = None, state: Any = None) -> Any:
    return _recurrent(layer, inputs, lengths, state, layer.reverse)


def _stock_recurrent(layer: Any, sequences: Any, initial_state: Any = None, mask: Any = None, **_: Any) -> Any:
    """With Keras's default activations, and a mask of padding. The export's check tells if it is otherwise."""
    lengths = None if mask is None else tf.reduce_sum(tf.cast(mask, tf.int32), axis=1)
    x = tf.transpose(sequences, [1, 0, 2])
    outputs, *last = _recurrent(layer.cell, x, lengths, initial_state, layer.go_backwards)
    outputs = tf.transpose(outputs[::-1] if layer.go_backwards else outputs, [1, 0, 2])
    result = outputs if layer.return_sequences else last[0]
    return (result, *last) if layer.return_state else result


@contextlib.contextmanager
def fused() -> Iterator[None]:
    feature_modules = {inspect.getmodule(kind) for kind in EXTRACTORS.values()}
    replacements: list[tuple[Any, str, Any]] = [
        *((module, "power_graph", _power) for module in feature_modules if hasattr(module, "power_graph")),
        (tf, "tensordot", _tensordot),
        (tf.nn, "gelu", _gelu),
        (tf.nn, "convolution", _convolution),
        (tf.nn, "depthwise_conv2d", _depthwise),
        (tf.nn, "separable_conv2d", _separable),
        (keras.layers.LayerNormalization, "call", _layer_norm),
        (keras.layers.LSTM, "call", _stock_recurrent),
        (keras.layers.GRU, "call", _stock_recurrent),
        (FastLSTM, "call", _our_recurrent),
        (FastGRU, "call", _our_recurrent),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)  # so that a function which a layer calls is traced in line
        yield
