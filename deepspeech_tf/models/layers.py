"""What the networks share: the state of a training pass, batch norm, and layers made of named parts."""

from collections.abc import Collection, Sequence
from typing import Any, TypeVar

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.ops.convolution import Filter
from deepspeech_tf.ops.normalization import Activation, Moments, normalize

L = TypeVar("L", bound=keras.layers.Layer)


class TrainPass:
    """Given to a model, it turns on dropout and batch statistics. The pass itself changes no weight."""

    def __init__(self, seed: tf.Tensor, frozen: Collection[str] = ()) -> None:
        self.seed = seed  # int64 [2]. Dropout depends on nothing else, so a resumed run is exact.
        self.statistics: list[tuple[Any, tf.Tensor]] = []  # each running average's variable, and this batch's value
        self._frozen = frozen
        self._seeds_given = 0

    def next_seed(self) -> tf.Tensor:
        self._seeds_given += 1
        return self.seed + tf.constant([0, self._seeds_given << 40], tf.int64)


def pass_for(layer: keras.layers.Layer, train_pass: TrainPass | None) -> TrainPass | None:
    """A frozen layer runs as it does in use, so that its running averages stay true."""
    return None if train_pass is None or layer.name in train_pass._frozen else train_pass


def zero_padding(features: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """[batch, frames, size], with zeros past each clip's length."""
    inside = tf.sequence_mask(lengths, tf.shape(features)[1])
    return tf.where(tf.expand_dims(inside, 2), features, tf.zeros([], features.dtype))


class Composite(keras.layers.Layer):
    """A layer whose weights lie in parts. A checkpoint names each "layer/part/weight"."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.parts: dict[str, keras.layers.Layer] = {}

    def add(self, part: L) -> L:
        self.parts[part.name] = part
        return part

    def build(self, *_: Any) -> None:
        """The parts know their sizes from the start."""


class Normalized(keras.layers.Layer):
    """A layer that holds a batch norm, besides any weights of its own."""

    def __init__(self, channels: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.gamma = self._vector("gamma", channels, "ones")
        self.beta = self._vector("beta", channels, "zeros")
        self.moving_mean = self._vector("moving_mean", channels, "zeros", trainable=False)
        self.moving_variance = self._vector("moving_variance", channels, "ones", trainable=False)
        self.built = True

    def _vector(self, name: str, size: int, initializer: str, trainable: bool = True) -> Any:
        return self.add_weight(shape=(size,), initializer=initializer, name=name, trainable=trainable, autocast=False)

    def add_kernel(self, name: str, *shape: int) -> Any:
        return self.add_weight(shape=shape, initializer="glorot_uniform", name=name)

    def cast(self, weight: Any) -> tf.Tensor:
        return tf.cast(weight.value, self.compute_dtype)

    def normalize(
        self,
        x: tf.Tensor,
        inside: tf.Tensor,
        train_pass: TrainPass | None,
        residual: tf.Tensor | None = None,
        activation: Activation | None = None,
        filters: Sequence[Filter] = (),
    ) -> tf.Tensor:
        """x [..., channels], and `inside` [...], which is false on padding."""
        variables = (self.moving_mean.value, self.moving_variance.value)
        stored = None if train_pass else Moments(*map(tf.convert_to_tensor, variables))
        if train_pass and activation and activation.dropout_rate:
            activation = activation._replace(seed=train_pass.next_seed())
        gamma, beta = tf.convert_to_tensor(self.gamma), tf.convert_to_tensor(self.beta)
        y, moments = normalize(x, inside, gamma, beta, stored, residual, activation, filters)
        if train_pass:
            train_pass.statistics += zip(variables, moments, strict=True)
        return y


class Output(keras.layers.Layer):
    """[..., inputs] -> logits [..., classes], in float32 whatever the other layers compute in."""

    def __init__(self, inputs: int, classes: int, use_bias: bool = True, **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.kernel = self.add_weight(shape=(inputs, classes), initializer="glorot_uniform", name="kernel")
        self.bias: Any = self.add_weight(shape=(classes,), initializer="zeros", name="bias") if use_bias else None
        self.built = True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        inputs, classes = self.kernel.shape
        rows = tf.matmul(tf.reshape(x, [-1, inputs]), self.kernel)
        if self.bias is not None:
            rows = tf.nn.bias_add(rows, self.bias)
        return tf.reshape(rows, [tf.shape(x)[0], tf.shape(x)[1], classes])
