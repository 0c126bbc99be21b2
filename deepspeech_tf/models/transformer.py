"""The layers of pretrained speech encoders that Keras lacks. Padding changes none of their results."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.models.layers import Activate, Dense, LayerNorm, Shape, ZeroPadded, serializable, zero_padded
from deepspeech_tf.ops import native, stages
from deepspeech_tf.ops.convolution import Filter
from deepspeech_tf.ops.cpu import attention, dense, normalization, simd

# Attention stays within windows of 30 s, so that time and memory grow in step with a longer clip.
WINDOW_FRAMES = 1500

_constant_stages: set[str] = set()


@contextlib.contextmanager
def constant_stages(names: Collection[str]) -> Iterator[None]:
    """The stages of these names that are built in here must never be trained or saved: see `ConstantDense`."""
    _constant_stages.update(names)
    try:
        yield
    finally:
        _constant_stages.clear()


@serializable
class ConstantDense(Dense):
    """Holds its kernel in the type that it computes in. In 16 bits that halves the memory, and changes no result."""

    def add_weight(self, *args: Any, name: str, **kwargs: Any) -> Any:
        return super().add_weight(*args, name=name, dtype=self.compute_dtype if name == "kernel" else None, **kwargs)


@serializable
class Stage(keras.layers.Layer):
    """A part of an encoder, (x, lengths) -> (x, lengths), which is frozen or dropped as one.

    When it trains on a GPU, its activations are computed again for the backward pass in place of being kept. So it must
    draw nothing at random.
    """

    def __init__(self, body: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.body = keras.saving.deserialize_keras_object(body) if isinstance(body, dict) else body

    def build(self, x_shape: Shape) -> None:
        """The body is built already."""

    def call(self, x: tf.Tensor, lengths: tf.Tensor, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        if not (training and self.trainable and native.has_gpu()):
            return self.body((x, lengths))
        results = []

        def run(x: tf.Tensor) -> tf.Tensor:
            results.append(self.body((x, lengths)))
            return results[-1][0]

        return tf.recompute_grad(run)(x), results[0][1]

    def compute_output_spec(self, x: Any, lengths: Any, training: bool = False) -> Any:
        return tuple(keras.KerasTensor(each.shape, each.dtype) for each in self.body.outputs)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "dtype": self.dtype_policy.name,
            "body": keras.saving.serialize_keras_object(self.body),
        }


@serializable
class Attention(keras.layers.Layer):
    """Queries, keys and values [batch, frames, width] -> the heads' results side by side.

    With `distances`, a score also depends on how far the key is from the query, clipped to (before, after) frames
    (Shaw and others, 2018).
    """

    def __init__(self, heads: int, distances: tuple[int, int] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads, self.distances = heads, distances
        self.embeddings: Any = None

    def build(self, query_shape: Shape) -> None:
        if self.distances:
            shape = sum(self.distances) + 1, query_shape[-1] // self.heads
            self.embeddings = self.add_weight(shape, "zeros", name="embeddings")

    def call(self, query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        if stages.usable(query):
            stage = attention.stage(key, value, lengths, self.heads, WINDOW_FRAMES, self.distances, self.embeddings)
            return stages.run([stage], query)[0]
        batch, frames, width = tf.shape(query)[0], tf.shape(query)[1], query.shape[-1]
        window = tf.minimum(frames, WINDOW_FRAMES)
        padding, depth = -frames % window, width // self.heads

        def by_head(x: tf.Tensor) -> tf.Tensor:
            windows = tf.reshape(tf.pad(x, [[0, 0], [0, padding], [0, 0]]), [-1, window, self.heads, depth])
            return tf.transpose(windows, [0, 2, 1, 3])

        query = by_head(query * depth**-0.5)
        scores = tf.matmul(query, by_head(key), transpose_b=True)
        if self.distances:
            scores += self._distance_scores(query, window, *self.distances)
        mask = tf.reshape(tf.sequence_mask(lengths, frames + padding, tf.float32), [-1, 1, 1, window])
        weights = tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32) + (mask - 1) * 1e9), query.dtype)
        results = tf.transpose(tf.matmul(weights, by_head(value)), [0, 2, 1, 3])
        return tf.reshape(results, [batch, -1, width])[:, :frames]

    def _distance_scores(self, query: tf.Tensor, frames: tf.Tensor, before: int, after: int) -> tf.Tensor:
        table = tf.gather(self.embeddings, tf.clip_by_value(tf.range(1 - frames, frames + 1), -before, after) + before)
        by_distance = tf.matmul(tf.reshape(query, [-1, query.shape[-1]]), table, transpose_b=True)
        # Read in rows that are one shorter, each query's scores shift by one, so that a column is a key.
        flat = tf.reshape(by_distance, [-1, frames * 2 * frames])[:, frames - 1 : -1]
        return tf.reshape(flat, [-1, self.heads, frames, 2 * frames - 1])[:, :, :, :frames]

    def compute_output_shape(self, query_shape: Shape) -> Shape:
        return query_shape


@serializable
class Positions(keras.layers.Layer):
    """Adds a stored vector for each frame's place in its window of attention."""

    def __init__(self, count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.count = count

    def build(self, x_shape: Shape) -> None:
        self.embeddings = self.add_weight((self.count, x_shape[-1]), "zeros", name="embeddings", trainable=False)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x + tf.gather(self.embeddings, tf.range(tf.shape(x)[1]) % self.count)

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return x_shape


@serializable
class UnpaddedConv(keras.layers.Conv1D):
    """Keras's, with our kernel on a CPU, unless it can use Intel's matrix unit."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if not stages.usable(inputs) or (simd.HAS_AMX and inputs.dtype == tf.bfloat16):
            return super().call(inputs)
        y = stages.run([dense.unpadded_stage(tf.convert_to_tensor(self.kernel), self.strides[0])], inputs)[0]
        return y if self.bias is None else tf.nn.bias_add(y, self.bias)


@serializable
class GroupedConv(keras.layers.Layer):
    """A convolution over time, padded by `before` frames and enough after. Keras's own needs XLA, and so cannot be
    exported."""

    def __init__(self, size: int, groups: int, before: int, use_bias: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size, self.groups, self.before, self.use_bias = size, groups, before, use_bias

    def build(self, x_shape: Shape) -> None:
        initializer = keras.initializers.RandomUniform(-(self.size**-0.5), self.size**-0.5)
        self.kernel = self.add_weight((self.size, x_shape[-1] // self.groups, x_shape[-1]), initializer, name="kernel")
        self.bias = self.add_weight(x_shape[-1:], "zeros", name="bias") if self.use_bias else None

    def call(self, x: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        x, kernel = zero_padded(x, lengths), tf.convert_to_tensor(self.kernel)
        # `Filter` centres a kernel of odd length, so the input is shifted to suit, and the result cut to size.
        kernel = tf.pad(kernel, [[0, 1 - self.size % 2], [0, 0], [0, 0]])
        frames, shift = tf.shape(x)[1], self.before - self.size // 2
        x = tf.pad(x, [[0, 0], [shift, 0], [0, 0]]) if shift else x
        if kernel.shape[1] == 1:
            y = Filter(tf.squeeze(kernel, 1))(x)
        else:
            parts = zip(tf.split(x, self.groups, axis=2), tf.split(kernel, self.groups, axis=2), strict=True)
            y = tf.concat([Filter(part_of_kernel)(part) for part, part_of_kernel in parts], axis=2)
        y = y[:, :frames] if shift else y
        return y if self.bias is None else tf.nn.bias_add(y, self.bias)

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return x_shape


@serializable
class InstanceNorm(keras.layers.Layer):
    """Normalises each channel over the frames of its clip."""

    def __init__(self, epsilon: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = epsilon

    def build(self, x_shape: Shape) -> None:
        self.gamma = self.add_weight(x_shape[-1:], "ones", name="gamma", autocast=False)
        self.beta = self.add_weight(x_shape[-1:], "zeros", name="beta", autocast=False)

    def call(self, x: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        if stages.usable(x):
            valid = tf.sequence_mask(lengths, tf.shape(x)[1])
            return stages.run([normalization.stage_by_clip(x, valid, self.gamma, self.beta, self.epsilon)], x)[0]
        mask = tf.expand_dims(tf.sequence_mask(lengths, tf.shape(x)[1], tf.float32), 1)
        weights = mask / tf.maximum(tf.reduce_sum(mask, axis=2, keepdims=True), 1.0)
        centred = tf.cast(x, tf.float32)
        centred -= tf.matmul(weights, centred)
        scale = self.gamma * tf.math.rsqrt(tf.matmul(weights, tf.square(centred)) + self.epsilon)
        return tf.cast(centred * scale + self.beta, x.dtype)

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return x_shape


class Parts:
    """Makes the stock layers of one stage, named as Transformers names them. Their weights are always loaded."""

    def __init__(self, stage: str, width: int, epsilon: float) -> None:
        self.stage, self.epsilon = stage, epsilon
        self.x = keras.Input((None, width), dtype=keras.config.dtype_policy().compute_dtype)
        self.lengths = keras.Input((), dtype="int32")

    def name(self, part: str) -> str:
        return f"{self.stage}.{part}"

    def dense(self, part: str, x: Any, units: int, activation: str | None = None, use_bias: bool = True) -> Any:
        kind = ConstantDense if self.stage in _constant_stages else Dense
        return kind(units, activation, use_bias, "zeros", name=self.name(part))(x)

    def conv(self, part: str, x: Any, channels: int, size: int, stride: int, use_bias: bool = True) -> Any:
        options = {"use_bias": use_bias, "kernel_initializer": "zeros", "name": self.name(part)}
        return UnpaddedConv(channels, size, stride, **options)(x)

    def padded_conv(self, part: str, x: Any, channels: int, size: int, stride: int) -> Any:
        """Padded by one frame on each side. Keras's "same" pads a strided one by the length of the batch."""
        x = keras.layers.ZeroPadding1D(1)(ZeroPadded()(x, self.lengths))
        return self.conv(part, x, channels, size, stride)

    def norm(self, part: str, x: Any) -> Any:
        return LayerNorm(epsilon=self.epsilon, name=self.name(part))(x)

    def activate(self, x: Any, activation: str) -> Any:
        return Activate(activation)(x)

    def attention(
        self,
        part: str,
        x: Any,
        heads: int,
        lengths: Any = None,
        key_bias: bool = True,
        distances: tuple[int, int] | None = None,
    ) -> Any:
        width = x.shape[-1]
        query = self.dense(f"{part}.q_proj", x, width)
        key = self.dense(f"{part}.k_proj", x, width, use_bias=key_bias)
        value = self.dense(f"{part}.v_proj", x, width)
        layer = Attention(heads, distances, name=self.name(f"{part}.distance_embedding"))
        x = layer(query, key, value, self.lengths if lengths is None else lengths)
        return self.dense(f"{part}.out_proj", x, width)

    def feed_forward(self, part: str, x: Any, inner_width: int, activation: str) -> Any:
        inner = self.dense(f"{part}.intermediate_dense", x, inner_width, activation)
        return self.dense(f"{part}.output_dense", inner, x.shape[-1])

    def finish(self, x: Any, lengths: Any = None) -> Stage:
        outputs = x, self.lengths if lengths is None else lengths
        return Stage(keras.Model((self.x, self.lengths), outputs, name=f"{self.stage}_body"), name=self.stage)
