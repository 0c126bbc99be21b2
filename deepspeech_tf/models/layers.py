"""The layers that Keras lacks, or runs slowly on a CPU. Each leaves padding out of its results and statistics."""

import math
from collections.abc import Sequence
from typing import Any

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.ops import stages
from deepspeech_tf.ops.convolution import Filter, convolve_2d
from deepspeech_tf.ops.cpu import rows
from deepspeech_tf.ops.dropout import clipped_relu_with_dropout, stock_dropout
from deepspeech_tf.ops.normalization import Activation, Moments, normalize
from deepspeech_tf.ops.recurrent import FastGRU, FastLSTM

Shape = tuple[Any, ...]

NORM_MOMENTUM = 0.9  # of batch norm's moving averages

serializable = keras.saving.register_keras_serializable("deepspeech_tf")
serializable(FastLSTM)
serializable(FastGRU)


def inputs(feature_size: int) -> tuple[Any, Any]:
    """Every network's inputs: features [batch, frames, feature_size] and lengths [batch]."""
    features = keras.Input((None, feature_size), dtype="float32", name="features")
    return features, keras.Input((), dtype="int32", name="lengths")


def strided(lengths: Any, stride: int) -> Any:
    """The lengths after a layer that keeps every `stride`th frame, starting with the first."""
    return (lengths + (stride - 1)) // stride


def zero_padded(x: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """x [batch, frames, size], with zeros past each clip's length."""
    mask = tf.sequence_mask(lengths, tf.shape(x)[1])
    return tf.where(tf.expand_dims(mask, 2), x, tf.zeros([], x.dtype))


def activate(x: tf.Tensor, activation: str, bias: Any = None) -> tf.Tensor:
    """One of `rows.ACTIVATIONS`, after any bias."""
    if stages.usable(x):
        return stages.run([rows.activation(x, activation, bias)], x)[0]
    return keras.activations.get(activation)(x if bias is None else x + bias)


@serializable
class Activate(keras.layers.Activation):
    """Keras's, in one pass over the values on a CPU."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return activate(inputs, self.activation.__name__)

    def compute_output_spec(self, inputs: Any) -> Any:
        return self.activation(inputs)


@serializable
class Dense(keras.layers.Dense):
    """Keras's, with its bias and activation in one pass on a CPU. With "glu", the result is half as wide."""

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        name = self.activation.__name__
        if not stages.usable(inputs) or name not in (*rows.ACTIVATIONS, "linear"):
            return super().call(inputs)
        y = tf.matmul(tf.reshape(inputs, [-1, inputs.shape[-1]]), self.kernel)
        # With this between them, oneDNN does not fuse the product and the bias, which would take a tenth longer.
        y = tf.reshape(y, [*tf.unstack(tf.shape(inputs)[:-1]), self.units])
        if name != "linear":
            return activate(y, name, self.bias)
        return y if self.bias is None else tf.nn.bias_add(y, self.bias)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return *input_shape[:-1], rows.activated_width(self.units, self.activation.__name__)


@serializable
class LayerNorm(keras.layers.LayerNormalization):
    """Keras's over the last axis, as one kernel on a CPU."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if not stages.usable(inputs):
            return super().call(inputs)
        gamma = tf.ones(inputs.shape[-1:]) if self.gamma is None else self.gamma
        beta = tf.zeros(inputs.shape[-1:]) if self.beta is None else self.beta
        return tf.cast(stages.run([rows.layer_norm(inputs, gamma, beta, self.epsilon)], inputs)[0], self.compute_dtype)


@serializable
class Dropout(keras.layers.Dropout):
    """Keras's, with its random numbers drawn sooner on a CPU."""

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not (training and 0 < self.rate < 1 and self.noise_shape is None):
            return super().call(inputs, training)
        return stock_dropout(inputs, self.rate, self.seed_generator.next())


@serializable
class FrameMask(keras.layers.Layer):
    """[batch, frames, size] -> bool [batch, frames], false on padding: the mask that stock layers take."""

    def call(self, x: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        return tf.sequence_mask(lengths, tf.shape(x)[1])

    def compute_output_spec(self, x: Any, lengths: Any) -> Any:
        return keras.KerasTensor(x.shape[:2], "bool")


@serializable
class ZeroPadded(keras.layers.Layer):
    def call(self, x: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        return zero_padded(x, lengths)

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return x_shape


@serializable
class ContextWindows(keras.layers.Layer):
    """[batch, frames, size] -> time-major [frames, batch, (2 * context + 1) * size]: each frame with its neighbours."""

    def __init__(self, context: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.context = context

    def call(self, x: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        time_major = tf.transpose(zero_padded(x, lengths), [1, 0, 2])
        return self.stack(tf.pad(time_major, [[self.context] * 2, [0, 0], [0, 0]]))

    def stack(self, x: tf.Tensor) -> tf.Tensor:
        """Of time-major frames whose first and last `context` serve only as neighbours."""
        frames = tf.shape(x)[0] - 2 * self.context
        return tf.concat([x[start : start + frames] for start in range(2 * self.context + 1)], axis=2)

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return x_shape[1], x_shape[0], (2 * self.context + 1) * x_shape[2]


@serializable
class ClippedReLU(keras.layers.Layer):
    """min(max(x, 0), ceiling), then dropout."""

    def __init__(self, ceiling: float, dropout_rate: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ceiling, self.dropout_rate = ceiling, dropout_rate
        self.seed_generator = keras.random.SeedGenerator() if dropout_rate else None

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        if training and self.seed_generator is not None:
            return clipped_relu_with_dropout(x, self.ceiling, self.dropout_rate, self.seed_generator.next())
        return tf.minimum(tf.nn.relu(x), self.ceiling)

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return x_shape


@serializable
class BatchNorm(keras.layers.Layer):
    """Batch norm over the frames within each clip's length. When frozen, it uses its moving averages."""

    def __init__(self, time_major: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.time_major = time_major

    def build(self, x_shape: Shape) -> None:
        def vector(name: str, initializer: str, trainable: bool) -> Any:
            shape = self.compute_output_shape(x_shape)[-1:]
            return self.add_weight(shape, initializer, name=name, trainable=trainable, autocast=False)

        self.gamma, self.beta = vector("gamma", "ones", True), vector("beta", "zeros", True)
        self.moving_mean = vector("moving_mean", "zeros", False)
        self.moving_variance = vector("moving_variance", "ones", False)

    def call(self, x: tf.Tensor, lengths: tf.Tensor, training: bool = False) -> tf.Tensor:
        if self.time_major:
            return self.normalize(x, tf.transpose(tf.sequence_mask(lengths, tf.shape(x)[0])), training)
        return self.normalize(x, tf.sequence_mask(lengths, tf.shape(x)[1]), training)

    def normalize(self, x: tf.Tensor, mask: tf.Tensor, training: bool, **fused: Any) -> tf.Tensor:
        """`fused` is what `ops.normalization.normalize` does before and after, in the same kernel."""
        averages = self.moving_mean, self.moving_variance
        measures = training and self.trainable
        stored = None if measures else Moments(*map(tf.convert_to_tensor, averages))
        gamma, beta = tf.convert_to_tensor(self.gamma), tf.convert_to_tensor(self.beta)
        y, moments = normalize(x, mask, gamma, beta, stored, **fused)
        if measures:
            for average, value in zip(averages, moments, strict=True):
                average.assign(NORM_MOMENTUM * average + (1 - NORM_MOMENTUM) * value)
        return y

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return x_shape


@serializable
class Conv1DNorm(BatchNorm):
    """[batch, frames, inputs] -> [batch, frames / stride, channels]: convolution, batch norm, residual, ReLU, dropout.

    The input must be zero past each clip's end, and `lengths` are those of the output. A separable convolution is a
    depthwise one and then a pointwise one. There is no bias, which the batch norm would cancel.
    """

    def __init__(
        self,
        channels: int,
        size: int,
        stride: int = 1,
        dilation: int = 1,
        separable: bool = False,
        relu: bool = False,
        dropout_rate: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.channels, self.size, self.stride, self.dilation = channels, size, stride, dilation
        self.separable, self.relu, self.dropout_rate = separable and size > 1, relu, dropout_rate
        self.seed_generator = keras.random.SeedGenerator() if dropout_rate else None

    def build(self, x_shape: Shape) -> None:
        super().build(x_shape)
        size, inputs = self.size, x_shape[-1]
        self.depthwise_kernel = self.add_weight((size, inputs), name="depthwise_kernel") if self.separable else None
        self.kernel = self.add_weight((1 if self.separable else size, inputs, self.channels), name="kernel")

    def call(
        self, x: tf.Tensor, lengths: tf.Tensor, training: bool = False, residual: tf.Tensor | None = None
    ) -> tf.Tensor:
        kernel = tf.convert_to_tensor(self.kernel)
        if self.separable:
            filters = [Filter(tf.convert_to_tensor(self.depthwise_kernel), self.stride, self.dilation), Filter(kernel)]
        else:
            filters = [Filter(kernel, self.stride, self.dilation)]
        seed = self.seed_generator.next() if self.seed_generator is not None and training and self.trainable else None
        activation = Activation(math.inf, self.dropout_rate, seed) if self.relu else None
        mask = tf.sequence_mask(lengths, strided(tf.shape(x)[1], self.stride))
        return self.normalize(x, mask, training, filters=filters, residual=residual, activation=activation)

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return x_shape[0], None, self.channels


@serializable
class Conv2DNorm(BatchNorm):
    """`Conv1DNorm` over time and frequency, [batch, frames, bands, inputs], with a clipped ReLU."""

    def __init__(
        self, channels: int, size: Sequence[int], strides: Sequence[int], ceiling: float, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.channels, self.size, self.strides, self.ceiling = channels, tuple(size), (strides[0], strides[1]), ceiling

    def build(self, x_shape: Shape) -> None:
        super().build(x_shape)
        self.kernel = self.add_weight((*self.size, x_shape[-1], self.channels), name="kernel")

    def call(self, x: tf.Tensor, lengths: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = convolve_2d(x, tf.convert_to_tensor(self.kernel), self.strides)
        mask = tf.broadcast_to(tf.expand_dims(tf.sequence_mask(lengths, tf.shape(x)[1]), 2), tf.shape(x)[:3])
        return self.normalize(x, mask, training, activation=Activation(self.ceiling))

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return x_shape[0], None, strided(x_shape[2], self.strides[1]), self.channels


@serializable
class Lookahead(keras.layers.Layer):
    """Time-major [frames, batch, width] -> the same: each channel's weighted sum of the next frames, and a ReLU."""

    def __init__(self, frames: int, ceiling: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.frames, self.ceiling = frames, ceiling

    def build(self, x_shape: Shape) -> None:
        initializer = keras.initializers.RandomUniform(-(self.frames**-0.5), self.frames**-0.5)
        self.kernel = self.add_weight((self.frames, x_shape[-1]), initializer, name="kernel")

    def call(self, x: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        centred = tf.pad(self.kernel, [[self.frames - 1, 0], [0, 0]])
        y = Filter(centred)(zero_padded(tf.transpose(x, [1, 0, 2]), lengths))
        return tf.transpose(tf.minimum(tf.nn.relu(y), self.ceiling), [1, 0, 2])

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return x_shape
