"""DeepSpeech's network: three dense layers, one forward LSTM, a dense layer and the output layer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from deepspeech_tf.config.option import option
from deepspeech_tf.models.family import Family

if TYPE_CHECKING:
    from deepspeech_tf.backend import keras, tf
    from deepspeech_tf.config.models import DropoutOptions

CONTEXT_FRAMES = 9
LAYER_NORM_EPSILON = 1e-12  # DeepSpeech's; Keras's default of 1e-3 moves the logits by 0.6


@dataclass(frozen=True)
class DeepSpeech1(Family):
    name = "deepspeech1"
    title = "DeepSpeech 1"
    size_flag = "--n_hidden"
    dropout_flags = ("dropout_rate2", "dropout_rate3", "dropout_rate6")
    hours_needed = 100
    is_original = True
    context_frames = CONTEXT_FRAMES

    n_hidden: int = option(2048, "width of the hidden layers.", minimum=1, maximum=16384)
    layer_norm: bool = option(False, "normalise the output of each dense hidden layer.")
    relu_clip: float = option(20.0, "ceiling of the ReLUs.", above=0)

    def build(self, feature_size: int, num_classes: int, dropout: "DropoutOptions") -> "keras.Model":
        from deepspeech_tf.backend import keras
        from deepspeech_tf.models import layers

        def hidden(x: Any, name: str, rate: float) -> Any:
            rate = rate if rate >= 0 else dropout.dropout_rate
            x = keras.layers.Dense(self.n_hidden, name=name)(x)
            if not self.layer_norm:
                return layers.ClippedReLU(self.relu_clip, rate, name=f"{name}.relu")(x)
            x = layers.ClippedReLU(self.relu_clip, name=f"{name}.relu")(x)
            x = keras.layers.LayerNormalization(epsilon=LAYER_NORM_EPSILON, name=f"{name}._norm")(x)
            return keras.layers.Dropout(rate, name=f"{name}.dropout")(x)

        features, lengths = layers.inputs(feature_size)
        x = layers.ContextWindows(CONTEXT_FRAMES, name="windows")(features, lengths)  # time-major from here on
        x = hidden(x, "layer_1", dropout.dropout_rate)
        x = hidden(x, "layer_2", dropout.dropout_rate2)
        x = hidden(x, "layer_3", dropout.dropout_rate3)
        x = layers.FastLSTM(self.n_hidden, name="lstm")(x, lengths=lengths)[0]
        x = hidden(x, "layer_5", dropout.dropout_rate6)
        logits = keras.layers.Dense(num_classes, dtype="float32", name="layer_6")(x)
        outputs = keras.ops.transpose(logits, (1, 0, 2)), layers.strided(lengths, 1)
        return keras.Model((features, lengths), outputs, name=self.name)

    def describe(self) -> str:
        return f"DeepSpeech, width {self.n_hidden}{' with layer norm' if self.layer_norm else ''}"

    @property
    def recurrent_kind(self) -> str:
        return "LSTM"

    def initial_state(self) -> list[np.ndarray]:
        return [np.zeros((1, self.n_hidden), np.float32)] * 2

    def stream(
        self, network: "keras.Model", features: "tf.Tensor", state: list["tf.Tensor"]
    ) -> tuple["tf.Tensor", list["tf.Tensor"]]:
        x = network.get_layer("windows").stack(features[:, None])
        for layer in network.layers:
            if layer.name == "lstm":
                x, *state = layer(x, state=state)
            elif layer.name.startswith("layer_"):
                x = layer(x)
        return x[:, 0], state
