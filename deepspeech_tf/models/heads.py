"""The small network that is trained on top of a pretrained encoder."""

from typing import Any

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.models.layers import FastGRU, FastLSTM, Shape, serializable
from deepspeech_tf.models.transformer import GroupedConv
from deepspeech_tf.ops.dropout import dropout_factors

# Without this head start for the blank, CTC on a frozen encoder settles on some letter as its filler.
BLANK_BIAS = 4.0
_KERNEL_FRAMES = 5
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


def build(kind: str, input_width: int, width: int, depth: int, dropout_rate: float) -> keras.Model:
    """(x [batch, frames, input_width], lengths) -> [batch, frames, width]."""
    encoded = keras.Input((None, input_width), dtype=keras.config.dtype_policy().compute_dtype)
    lengths = keras.Input((), dtype="int32")
    if kind == "linear":
        return keras.Model((encoded, lengths), keras.layers.Dropout(dropout_rate)(encoded), name="head")

    def norm(name: str) -> Any:
        return keras.layers.LayerNormalization(epsilon=1e-5, name=f"head.{name}")

    dropped, masked = (min(factor * dropout_rate, 0.6) for factor in (_INPUT_DROPOUT_FACTOR, _MASKED_SHARE_FACTOR))
    x = keras.layers.Dense(width, name="head.projection")(InputNoise(dropped, masked, _MASK_FRAMES)(encoded))
    for number in range(1, depth + 1):
        y = norm(f"norm_{number}")(x)
        if kind == "conv":
            y = GroupedConv(_KERNEL_FRAMES, width, _KERNEL_FRAMES // 2, name=f"head.depthwise_{number}")(y, lengths)
            y = keras.layers.Dense(width, "gelu", name=f"head.pointwise_{number}")(y)
        else:
            y, recurrent = keras.ops.transpose(y, (1, 0, 2)), FastLSTM if kind == "lstm" else FastGRU
            forward = recurrent(width, name=f"head.forward_{number}")(y, lengths=lengths)[0]
            backward = recurrent(width, reverse=True, name=f"head.backward_{number}")(y, lengths=lengths)[0]
            y = keras.ops.transpose(forward + backward, (1, 0, 2))
        x += keras.layers.Dropout(dropout_rate)(y)
    return keras.Model((encoded, lengths), norm("norm")(x), name="head")
