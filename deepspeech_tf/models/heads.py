"""The small network that is trained on top of a pretrained encoder."""

import functools
from collections.abc import Callable
from typing import Any

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.models.layers import Activate, Dense, Dropout, FastGRU, FastLSTM, LayerNorm, Shape, serializable
from deepspeech_tf.models.transformer import GroupedConv
from deepspeech_tf.ops.dropout import dropout_factors

# Without this head start for the blank, CTC on a frozen encoder settles on some letter as its filler.
BLANK_BIAS = 4.0
# A frozen encoder's outputs are the same in every epoch, so the head gets its variety from these.
_INPUT_DROPOUT_FACTOR, _MASKED_SHARE_FACTOR, _MASK_FRAMES = 3.0, 2.5, 5  # the factors are of --dropout_rate


@serializable
class InputNoise(keras.layers.Layer):
    """In training, drops single values of [batch, frames, width], and hides whole spans of frames."""

    def __init__(self, dropout_rate: float, masked_share: float, span: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dropout_rate, self.masked_share, self.span = dropout_rate, masked_share, span
        self.seed_generator = keras.random.SeedGenerator()

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not (training and self.dropout_rate):
            return x
        x *= dropout_factors(x, self.dropout_rate, self.seed_generator.next())
        shape = [tf.shape(x)[0], tf.shape(x)[1], 1]
        starts = tf.random.stateless_uniform(shape, self.seed_generator.next()) < self.masked_share / self.span
        return x * tf.cast(1 - tf.nn.max_pool1d(tf.cast(starts, tf.float32), self.span, 1, "SAME"), x.dtype)

    def compute_output_shape(self, x_shape: Shape) -> Shape:
        return x_shape


def _gated(x: Any, lengths: Any, number: int) -> Any:
    """A conformer's convolution module (Gulati and others, 2020), without its batch norm."""
    width = x.shape[-1]
    x = Dense(2 * width, "glu", name=f"head.gate_{number}")(x)
    x = Activate("silu")(_depthwise(x, lengths, number, frames=9))
    return Dense(width, name=f"head.pointwise_{number}")(x)


def _separable(x: Any, lengths: Any, number: int) -> Any:
    return Dense(x.shape[-1], "gelu", name=f"head.pointwise_{number}")(_depthwise(x, lengths, number, frames=5))


def _depthwise(x: Any, lengths: Any, number: int, frames: int) -> Any:
    return GroupedConv(frames, x.shape[-1], frames // 2, name=f"head.depthwise_{number}")(x, lengths)


def _two_directional(recurrent: Any, x: Any, lengths: Any, number: int) -> Any:
    width, x = x.shape[-1], keras.ops.transpose(x, (1, 0, 2))
    forward = recurrent(width, name=f"head.forward_{number}")(x, lengths=lengths)[0]
    backward = recurrent(width, reverse=True, name=f"head.backward_{number}")(x, lengths=lengths)[0]
    return keras.ops.transpose(forward + backward, (1, 0, 2))


_BLOCKS: dict[str, Callable[[Any, Any, int], Any]] = {
    "gated": _gated,
    "conv": _separable,
    "lstm": functools.partial(_two_directional, FastLSTM),
    "gru": functools.partial(_two_directional, FastGRU),
}


def build(kind: str, input_width: int, width: int, depth: int, dropout_rate: float) -> keras.Model:
    """(x [batch, frames, input_width], lengths) -> [batch, frames, width]."""
    encoded = keras.Input((None, input_width), dtype=keras.config.dtype_policy().compute_dtype)
    lengths = keras.Input((), dtype="int32")
    if kind == "linear":
        return keras.Model((encoded, lengths), Dropout(dropout_rate)(encoded), name="head")

    def norm(name: str) -> Any:
        return LayerNorm(epsilon=1e-5, name=f"head.{name}")

    dropped, masked = (min(factor * dropout_rate, 0.6) for factor in (_INPUT_DROPOUT_FACTOR, _MASKED_SHARE_FACTOR))
    x = Dense(width, name="head.projection")(InputNoise(dropped, masked, _MASK_FRAMES)(encoded))
    for number in range(1, depth + 1):
        x += Dropout(dropout_rate)(_BLOCKS[kind](norm(f"norm_{number}")(x), lengths, number))
    return keras.Model((encoded, lengths), norm("norm")(x), name="head")
