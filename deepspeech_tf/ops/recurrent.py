"""LSTM and GRU layers with one set of weights each: cuDNN on a GPU, and a tuned kernel on a CPU.

The tuned kernel has a twin of standard ops, for graphs that leave the process. In both, only the recurrent product
stays inside the loop over frames: the input product is one large product before it.
"""

from collections.abc import Sequence
from typing import Any

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.ops import native
from deepspeech_tf.ops.cpu import recurrent as recurrent_cpu
from deepspeech_tf.ops.cpu import simd

State = Sequence[tf.Tensor]  # h, and for an LSTM c, each [batch, units]


def _rows(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [-1, tensor.shape[-1]])


@tf.custom_gradient
def _compiled(projected: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, first: tf.Tensor) -> tuple[State, Any]:
    """The Numba kernels. `first` is the state, stacked."""
    dtype, states, shape = projected.dtype, first.shape[0], [None, projected.shape[1], kernel.shape[0]]
    outputs, cells, kept = native.call(
        recurrent_cpu.forward,
        [projected, kernel, bias, tf.cast(first[0], dtype), first[-1]],
        [tf.TensorSpec(shape, dtype), tf.TensorSpec(shape), tf.TensorSpec(None, dtype)],
    )

    def gradient(d_outputs: tf.Tensor, *d_last: tf.Tensor) -> State:
        d_projected, d_recurrent, d_bias, d_first = native.call(
            recurrent_cpu.backward,
            [kernel, cells, kept, d_outputs, tf.stack(d_last)],
            [tf.TensorSpec.from_tensor(each) for each in (projected, projected, bias, first)],
        )
        d_kernel = tf.matmul(_rows(outputs[:-1]), _rows(d_recurrent), transpose_a=True)
        return d_projected, tf.cast(d_kernel, tf.float32), d_bias, d_first

    return (outputs[1:], *(tf.cast(outputs[-1], tf.float32), cells[-1])[-states:]), gradient


class _Recurrent(keras.layers.Layer):
    """Time-major. With `reverse` it reads each clip from its end to its start.

    `use_cudnn` None means: if TensorFlow has a GPU when the layer is traced.
    """

    MODE: str  # cuDNN's name for it
    CUDNN_GATES: tuple[int, ...]  # where Keras keeps each of cuDNN's gates
    STATES: int
    BIAS_ROWS: tuple[int, ...]

    def __init__(self, units: int, use_cudnn: bool | None = None, reverse: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.use_cudnn = use_cudnn
        self.reverse = reverse

    def build(self, inputs_shape: tuple[int | None, ...]) -> None:
        def weight(name: str, rows: tuple[int | None, ...], initializer: str) -> Any:
            shape = (*rows, len(self.CUDNN_GATES) * self.units)
            return self.add_weight(shape=shape, initializer=initializer, name=name, autocast=False)

        self.kernel = weight("kernel", (inputs_shape[-1],), "glorot_uniform")
        self.recurrent_kernel = weight("recurrent_kernel", (self.units,), "glorot_uniform")
        self.bias = weight("bias", self.BIAS_ROWS, "zeros")

    def cell(self, projected: tf.Tensor, recurrent: tf.Tensor, bias: tf.Tensor, state: State) -> State:
        """The next state, from one frame's input product and recurrent product [batch, gates * units]."""
        raise NotImplementedError

    def call(
        self, inputs: tf.Tensor, lengths: tf.Tensor | None = None, state: State | None = None
    ) -> tuple[tf.Tensor, ...]:
        """inputs [frames, batch, size] -> outputs [frames, batch, units], and the last h (and an LSTM's c).

        Outputs past a clip's length are arbitrary, and so is the last state of a padded clip.
        """

        def in_reading_order(x: tf.Tensor) -> tf.Tensor:  # within each clip's length, so that padding stays last
            return tf.reverse_sequence(x, lengths, seq_axis=0, batch_axis=1) if self.reverse else x

        inputs = in_reading_order(inputs)
        if state is None:
            state = [tf.zeros([tf.shape(inputs)[1], self.units], inputs.dtype)] * self.STATES
        if native.has_gpu() if self.use_cudnn is None else self.use_cudnn:
            results = self._cudnn_or_empty(inputs, lengths, state)
        elif native.usable():
            results = self._tuned(inputs, state)
        else:
            results = self._looped(inputs, state)
        outputs, *last = (tf.cast(result, inputs.dtype) for result in results)
        return in_reading_order(outputs), *last

    def compute_output_shape(self, inputs_shape: tuple[int | None, ...]) -> tuple[Any, ...]:
        frames, batch, _ = inputs_shape
        return (frames, batch, self.units), *[(batch, self.units)] * self.STATES

    def _cudnn_or_empty(self, inputs: tf.Tensor, lengths: Any, state: State) -> State:
        """cuDNN refuses an empty batch or clip. Padding by nothing costs nothing."""
        frames, batch = tf.shape(inputs)[0], tf.shape(inputs)[1]
        more_frames, more_rows = [0, tf.maximum(1 - frames, 0)], [0, tf.maximum(1 - batch, 0)]
        outputs, *last = self._cudnn(
            tf.ensure_shape(tf.pad(inputs, [more_frames, more_rows, [0, 0]]), [None, None, self.kernel.shape[0]]),
            tf.maximum(tf.pad(tf.fill([batch], frames) if lengths is None else lengths, [more_rows]), 1),
            [tf.ensure_shape(tf.pad(each, [more_rows, [0, 0]]), [None, self.units]) for each in state],
        )
        return tf.ensure_shape(outputs[:frames, :batch], [None, None, self.units]), *(each[:batch] for each in last)

    def _projected(self, inputs: tf.Tensor) -> tf.Tensor:
        """[frames, batch, gates * units], without the bias."""
        product = tf.matmul(_rows(inputs), tf.cast(self.kernel, inputs.dtype))
        return tf.reshape(product, [tf.shape(inputs)[0], tf.shape(inputs)[1], self.kernel.shape[1]])

    def _cudnn(self, inputs: tf.Tensor, lengths: tf.Tensor, state: State) -> State:
        # TensorFlow lists a bfloat16 kernel, but its cuDNN wrapper is only known to describe the other types, and
        # aborts on any it does not know. Cards with bfloat16 have TF32, so float32 is on tensor cores too.
        dtype = tf.float32 if inputs.dtype == tf.bfloat16 else inputs.dtype

        def flat_gates(weight: tf.Tensor) -> list[tf.Tensor]:
            gates = tf.split(tf.cast(weight, dtype), len(self.CUDNN_GATES), axis=-1)
            return [tf.reshape(tf.transpose(gates[index]), [-1]) for index in self.CUDNN_GATES]

        biases = tf.unstack(self.bias) if self.BIAS_ROWS else (tf.zeros(self.bias.shape), self.bias)
        parts = [gate for weight in (self.kernel, self.recurrent_kernel, *biases) for gate in flat_gates(weight)]
        outputs, *last = tf.raw_ops.CudnnRNNV3(
            input=tf.cast(inputs, dtype),
            input_h=tf.cast(state[0], dtype)[None],
            input_c=tf.cast(state[1], dtype)[None] if self.STATES == 2 else tf.zeros([], dtype),
            params=tf.concat(parts, axis=0),
            sequence_lengths=lengths,
            rnn_mode=self.MODE,
            is_training=True,
            time_major=True,
        )
        return outputs, *(each[0] for each in last[: self.STATES])

    def _tuned(self, inputs: tf.Tensor, state: State) -> State:
        # The processor multiplies bfloat16 in pairs, if at all.
        paired = inputs.dtype == tf.bfloat16 and simd.MULTIPLIES_BFLOAT16 and self.units % 2 == 0
        return _compiled(
            tf.cast(self._projected(inputs), tf.bfloat16 if paired else tf.float32),
            tf.convert_to_tensor(self.recurrent_kernel),
            tf.convert_to_tensor(self.bias),
            tf.cast(tf.stack(state), tf.float32),
        )

    def _looped(self, inputs: tf.Tensor, state: State) -> State:
        kernel, bias = tf.convert_to_tensor(self.recurrent_kernel), tf.convert_to_tensor(self.bias)
        projected = tf.cast(self._projected(inputs), tf.float32)
        frames, state_shape = tf.shape(inputs)[0], [inputs.shape[1], self.units]

        def step(frame: tf.Tensor, outputs: tf.TensorArray, *state: tf.Tensor) -> tuple[Any, ...]:
            new = self.cell(tf.gather(projected, frame), tf.matmul(state[0], kernel), bias, state)
            return frame + 1, outputs.write(frame, new[0]), *(tf.ensure_shape(each, state_shape) for each in new)

        first = [tf.ensure_shape(tf.cast(each, tf.float32), state_shape) for each in state]
        start = (0, tf.TensorArray(tf.float32, frames, element_shape=state_shape), *first)
        _, outputs, *last = tf.while_loop(lambda frame, *_: frame < frames, step, start)
        return outputs.stack(), *last


class FastLSTM(_Recurrent):
    """With the weights of `keras.layers.LSTM`."""

    MODE, CUDNN_GATES, STATES, BIAS_ROWS = "lstm", (0, 1, 2, 3), 2, ()

    def cell(self, projected: tf.Tensor, recurrent: tf.Tensor, bias: tf.Tensor, state: State) -> State:
        i, f, g, o = tf.split(projected + recurrent + bias, 4, axis=1)
        c = tf.sigmoid(f) * state[1] + tf.sigmoid(i) * tf.tanh(g)
        return tf.sigmoid(o) * tf.tanh(c), c


class FastGRU(_Recurrent):
    """With the weights of `keras.layers.GRU(reset_after=True)`, the only kind that cuDNN has."""

    MODE, CUDNN_GATES, STATES, BIAS_ROWS = "gru", (1, 0, 2), 1, (2,)

    def cell(self, projected: tf.Tensor, recurrent: tf.Tensor, bias: tf.Tensor, state: State) -> State:
        x_z, x_r, x_n = tf.split(projected + bias[0], 3, axis=1)
        h_z, h_r, h_n = tf.split(recurrent + bias[1], 3, axis=1)
        n = tf.tanh(x_n + tf.sigmoid(x_r + h_r) * h_n)
        return (n + tf.sigmoid(x_z + h_z) * (state[0] - n),)
