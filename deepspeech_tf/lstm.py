"""One LSTM layer with one set of weights: cuDNN on a GPU, and a tuned kernel on a CPU.

The CPU kernel keeps only the recurrent product inside the loop over frames. The input product comes
before the loop, and each weight gradient after the backward loop, as one large product each.
Inside the loops the batch is the last axis. The weights are then the left factor of each product,
which is faster for wide layers and needs no transposed copy of them.
"""

from collections.abc import Callable
from typing import Any

from deepspeech_tf.backend import keras, tf


def _cell(gates: tf.Tensor, c: tf.Tensor) -> tuple[Any, ...]:
    """One frame: gates [4 * units, batch] and c [units, batch] -> h, c, and what the gradient needs."""
    i, f, g, o = tf.split(gates, 4)
    i, f, g, o = tf.sigmoid(i), tf.sigmoid(f), tf.tanh(g), tf.sigmoid(o)
    new_c = f * c + i * g
    tanh_c = tf.tanh(new_c)
    return o * tanh_c, new_c, (i, f, g, o, c, tanh_c)


def _per_frame(frames: tf.Tensor, like: tf.Tensor) -> tf.TensorArray:
    return tf.TensorArray(like.dtype, frames, element_shape=like.shape[-2:])


def _swapped(tensor: tf.Tensor) -> tf.Tensor:
    """[..., batch, size] <-> [..., size, batch]"""
    return tf.linalg.matrix_transpose(tensor)


@tf.custom_gradient
def _recurrence(
    inputs: tf.Tensor, first_h: tf.Tensor, first_c: tf.Tensor, recurrent_kernel: tf.Tensor
) -> tuple[Any, Callable[..., Any]]:
    """inputs [frames, batch, 4 * units], with input product and bias -> outputs [frames, batch, units], h, c."""
    frames, units = tf.shape(inputs)[0], recurrent_kernel.shape[0]
    columns = _swapped(tf.ensure_shape(inputs, [None, first_h.shape[0], None]))

    def forward(t: tf.Tensor, h: tf.Tensor, c: tf.Tensor, outputs: Any, kept: Any) -> tuple[Any, ...]:
        h, c, activations = _cell(columns[t] + tf.matmul(recurrent_kernel, h, transpose_a=True), c)
        kept = tuple(array.write(t, value) for array, value in zip(kept, activations, strict=True))
        return t + 1, h, c, outputs.write(t, h), kept

    h, c = _swapped(first_h), _swapped(first_c)
    start = (0, h, c, _per_frame(frames, h), tuple(_per_frame(frames, h) for _ in range(6)))
    _, last_h, last_c, output_array, kept = tf.while_loop(lambda t, *_: t < frames, forward, start)
    outputs = _swapped(output_array.stack())

    def gradient(d_outputs: tf.Tensor, d_last_h: tf.Tensor, d_last_c: tf.Tensor) -> tuple[Any, ...]:
        d_columns = _swapped(d_outputs)
        sigmoid_grad, tanh_grad = tf.raw_ops.SigmoidGrad, tf.raw_ops.TanhGrad

        def backward(t: tf.Tensor, dh: tf.Tensor, dc: tf.Tensor, d_inputs: Any) -> tuple[Any, ...]:
            i, f, g, o, previous_c, tanh_c = (array.read(t) for array in kept)
            dh += d_columns[t]
            dc += tanh_grad(y=tanh_c, dy=dh * o)
            d_gates = tf.concat(
                [
                    sigmoid_grad(y=i, dy=dc * g),
                    sigmoid_grad(y=f, dy=dc * previous_c),
                    tanh_grad(y=g, dy=dc * i),
                    sigmoid_grad(y=o, dy=dh * tanh_c),
                ],
                axis=0,
            )
            return t - 1, tf.matmul(recurrent_kernel, d_gates), dc * f, d_inputs.write(t, d_gates)

        end = (frames - 1, _swapped(d_last_h), _swapped(d_last_c), _per_frame(frames, columns))
        shapes = (tf.TensorShape([]), h.shape, c.shape, tf.TensorShape(None))
        _, d_first_h, d_first_c, d_array = tf.while_loop(lambda t, *_: t >= 0, backward, end, shapes)
        d_inputs = _swapped(d_array.stack())
        previous_h = tf.concat([first_h[None], outputs[:-1]], axis=0)
        d_kernel = tf.matmul(
            tf.reshape(previous_h, [-1, units]), tf.reshape(d_inputs, [-1, 4 * units]), transpose_a=True
        )
        return d_inputs, _swapped(d_first_h), _swapped(d_first_c), d_kernel

    return (outputs, _swapped(last_h), _swapped(last_c)), gradient


class FastLSTM(keras.layers.Layer):
    """A time-major LSTM with the weights of `keras.layers.LSTM`.

    `use_cudnn` None means: if TensorFlow has a GPU when the layer is traced.
    """

    def __init__(self, units: int, use_cudnn: bool | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.use_cudnn = use_cudnn
        # It owns the weights and is the cuDNN path. With use_cudnn=True it raises, never falls back.
        self.stock = keras.layers.LSTM(
            units,
            return_sequences=True,
            return_state=True,
            use_cudnn=True,
            recurrent_initializer="glorot_uniform",
            unit_forget_bias=False,
            name="stock",
        )
        self.stock.supports_masking = True  # it does use the mask; without this, Keras warns at every trace

    def build(self, inputs_shape: tuple[int | None, ...]) -> None:
        self.stock.build((None, None, inputs_shape[-1]))

    def call(
        self, inputs: tf.Tensor, lengths: tf.Tensor | None = None, state: Any = None, unroll: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """inputs [frames, batch, size] -> outputs [frames, batch, units], and the last h and c.

        Outputs past a clip's length are arbitrary, and so is the last state of a padded clip.
        `unroll` gives plain ops with no loop, for export; the number of frames must be fixed.
        """
        frames, batch = tf.shape(inputs)[0], tf.shape(inputs)[1]
        h, c = state if state is not None else [tf.zeros([batch, self.units], inputs.dtype)] * 2
        use_cudnn = bool(tf.config.list_logical_devices("GPU")) if self.use_cudnn is None else self.use_cudnn
        if use_cudnn and not unroll:
            mask = None if lengths is None else tf.sequence_mask(lengths, frames)
            outputs, h, c = self.stock(tf.transpose(inputs, [1, 0, 2]), initial_state=[h, c], mask=mask)
            return tf.transpose(outputs, [1, 0, 2]), h, c

        cell = self.stock.cell
        recurrent_kernel = tf.convert_to_tensor(cell.recurrent_kernel)
        projected = tf.nn.bias_add(tf.matmul(tf.reshape(inputs, [-1, inputs.shape[-1]]), cell.kernel), cell.bias)
        if not unroll:
            return _recurrence(tf.reshape(projected, [frames, batch, 4 * self.units]), h, c, recurrent_kernel)
        unrolled, h, c = [], _swapped(h), _swapped(c)
        for frame in tf.split(projected, inputs.shape[0]):
            h, c, _ = _cell(_swapped(frame) + tf.matmul(recurrent_kernel, h, transpose_a=True), c)
            unrolled.append(h)
        return _swapped(tf.stack(unrolled)), _swapped(h), _swapped(c)
