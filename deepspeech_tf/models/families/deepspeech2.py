"""DeepSpeech 2, as in deepspeech.pytorch: two convolutions over time and frequency, then recurrent layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from deepspeech_tf.config.option import option
from deepspeech_tf.models.family import Family

if TYPE_CHECKING:
    from deepspeech_tf.backend import keras
    from deepspeech_tf.config.models import DropoutOptions

LOOKAHEAD_FRAMES = 20  # the current one and those after it


@dataclass(frozen=True)
class DeepSpeech2(Family):
    name = "deepspeech2"
    title = "DeepSpeech 2"
    size_flag = "--n_hidden"
    defaults: ClassVar[Mapping[str, Any]] = {
        "feature_type": "spectrogram",
        "feature_normalization": "all",
        "feature_win_len": 20,
        "feature_win_step": 10,
        "dropout_rate": 0.0,
    }

    n_hidden: int = 1024
    relu_clip: float = 20.0
    rnn_type: str = option("lstm", "the kind of recurrent layer.", choices=("lstm", "gru"))
    rnn_layers: int = option(5, "recurrent layers.", minimum=1, maximum=32)
    bidirectional: bool = option(True, "read both ways. Otherwise look 19 frames ahead.")
    conv_channels: int = option(32, "channels of the two convolutions.", minimum=1, maximum=1024)
    stride: int = option(2, "feature frames to one output frame.", minimum=1, maximum=8)

    def build(self, feature_size: int, num_classes: int, dropout: "DropoutOptions") -> "keras.Model":
        from deepspeech_tf.backend import keras
        from deepspeech_tf.models import layers

        features, feature_lengths = layers.inputs(feature_size)
        lengths = layers.strided(feature_lengths, self.stride)
        x = keras.ops.expand_dims(layers.ZeroPadded(name="zero_padded")(features, feature_lengths), 3)
        for name, size, stride in (("conv_1", (11, 41), self.stride), ("conv_2", (11, 21), 1)):
            x = layers.Conv2DNorm(self.conv_channels, size, (stride, 2), self.relu_clip, name=name)(x, lengths)
        x = keras.layers.Reshape((-1, x.shape[2] * x.shape[3]), name="flatten_bands")(x)
        x = keras.ops.transpose(x, (1, 0, 2))  # time-major from here on

        recurrent = {"lstm": layers.FastLSTM, "gru": layers.FastGRU}[self.rnn_type]
        for number in range(1, self.rnn_layers + 1):
            name = f"rnn_{number}"
            if number > 1:
                x = layers.BatchNorm(time_major=True, name=f"{name}.norm")(x, lengths)
            y = recurrent(self.n_hidden, name=f"{name}.forward")(x, lengths=lengths)[0]
            if self.bidirectional:
                y += recurrent(self.n_hidden, reverse=True, name=f"{name}.backward")(x, lengths=lengths)[0]
            x = keras.layers.Dropout(dropout.dropout_rate, name=f"{name}.dropout")(y)
        if not self.bidirectional:
            x = layers.Lookahead(LOOKAHEAD_FRAMES, self.relu_clip, name="lookahead")(x, lengths)

        x = layers.BatchNorm(time_major=True, name="output.norm")(x, lengths)
        logits = keras.layers.Dense(num_classes, use_bias=False, dtype="float32", name="output.linear")(x)
        outputs = keras.ops.transpose(logits, (1, 0, 2)), lengths
        return keras.Model((features, feature_lengths), outputs, name=self.name)

    def describe(self) -> str:
        ways = "two-directional" if self.bidirectional else "one-directional"
        return f"DeepSpeech 2, {self.rnn_layers} x {ways} {self.recurrent_kind} of width {self.n_hidden}"

    @property
    def output_stride(self) -> int:
        return self.stride

    @property
    def recurrent_kind(self) -> str:
        return self.rnn_type.upper()

    def uses_per_frame(self, weight_name: str, feature_size: int) -> float:
        """Each convolution halves the bands, and applies its kernel to each band that is left."""
        return {"conv_1/kernel": feature_size / 2, "conv_2/kernel": feature_size / 4}.get(weight_name, 1)
