"""DeepSpeech 2, as in deepspeech.pytorch: two convolutions over time and frequency, then recurrent layers."""

from typing import Any

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.models import DropoutOptions, ModelOptions
from deepspeech_tf.models.layers import Composite, Normalized, Output, TrainPass, pass_for, zero_padding
from deepspeech_tf.ops.convolution import Filter, convolve_2d
from deepspeech_tf.ops.dropout import dropout_factors
from deepspeech_tf.ops.normalization import Activation
from deepspeech_tf.ops.recurrent import FastGRU, FastLSTM

LOOKAHEAD_FRAMES = 20  # the current one and those after it


class Convolution(Normalized):
    """[batch, frames, bands, inputs] -> [batch, frames, half the bands, channels].

    It has no bias, which its batch norm would cancel.
    """

    def __init__(self, shape: tuple[int, int, int], stride: int, options: ModelOptions, **kwargs: Any) -> None:
        super().__init__(options.conv_channels, **kwargs)
        self.kernel = self.add_kernel("kernel", *shape, options.conv_channels)
        self._strides = (stride, 2)
        self._ceiling = options.relu_clip

    def call(self, x: tf.Tensor, inside: tf.Tensor, train_pass: TrainPass | None) -> tf.Tensor:
        x = convolve_2d(x, self.cast(self.kernel), self._strides)
        inside = tf.broadcast_to(tf.expand_dims(inside, 2), tf.shape(x)[:3])
        return self.normalize(x, inside, train_pass, activation=Activation(self._ceiling))


class Recurrent(Composite):
    """[frames, batch, inputs] -> [frames, batch, width]: batch norm, then the sum of the directions."""

    def __init__(self, inputs: int, options: ModelOptions, norm: bool, dropout_rate: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        kind = {"lstm": FastLSTM, "gru": FastGRU}[options.rnn_type]
        self.dropout_rate = dropout_rate
        self.norm = self.add(Normalized(inputs, name="norm")) if norm else None
        names = ("forward", "backward") if options.bidirectional else ("forward",)
        self.directions = [self.add(kind(options.n_hidden, name=name)) for name in names]
        for direction in self.directions:
            direction.build((None, None, inputs))

    def call(self, x: tf.Tensor, lengths: tf.Tensor, inside: tf.Tensor, train_pass: TrainPass | None) -> tf.Tensor:
        def reverse(x: tf.Tensor) -> tf.Tensor:  # each clip within its own length, so that padding stays last
            return tf.reverse_sequence(x, lengths, seq_axis=0, batch_axis=1)

        if self.norm is not None:
            x = self.norm.normalize(x, inside, train_pass)
        y = self.directions[0](x, lengths=lengths)[0]
        for backward in self.directions[1:]:
            y += reverse(backward(reverse(x), lengths=lengths)[0])
        if train_pass and self.dropout_rate:
            y *= dropout_factors(y, self.dropout_rate, train_pass.next_seed())
        return y


class Lookahead(keras.layers.Layer):
    """[frames, batch, width] -> the same. What a one-directional network sees of the future."""

    def __init__(self, options: ModelOptions, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        start = keras.initializers.RandomUniform(-(LOOKAHEAD_FRAMES**-0.5), LOOKAHEAD_FRAMES**-0.5)
        self.kernel = self.add_weight(shape=(LOOKAHEAD_FRAMES, options.n_hidden), initializer=start, name="kernel")
        self._ceiling = options.relu_clip
        self.built = True

    def call(self, x: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        centred = tf.pad(self.kernel, [[LOOKAHEAD_FRAMES - 1, 0], [0, 0]])
        y = Filter(centred)(zero_padding(tf.transpose(x, [1, 0, 2]), lengths))
        return tf.transpose(tf.minimum(tf.nn.relu(y), self._ceiling), [1, 0, 2])


class Head(Composite):
    def __init__(self, width: int, classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.norm = self.add(Normalized(width, name="norm"))
        self.linear = self.add(Output(width, classes, use_bias=False, name="linear"))

    def call(self, x: tf.Tensor, inside: tf.Tensor, train_pass: TrainPass | None) -> tf.Tensor:
        return self.linear(self.norm.normalize(x, inside, train_pass))


class DeepSpeech2(keras.Model):
    def __init__(self, spec: ModelSpec, dropout: DropoutOptions) -> None:
        super().__init__(name="deepspeech2")
        options, width = spec.model, spec.model.n_hidden
        self._output_frames = spec.output_frames
        self.convolutions = [
            Convolution((11, 41, 1), options.stride, options, name="conv_1"),
            Convolution((11, 21, options.conv_channels), 1, options, name="conv_2"),
        ]
        self._conv_size = -(-spec.features.feature_size // 4) * options.conv_channels
        self.recurrent = [
            Recurrent(width if n else self._conv_size, options, n > 0, dropout.dropout_rate, name=f"rnn_{n + 1}")
            for n in range(options.rnn_layers)
        ]
        self.lookahead = None if options.bidirectional else Lookahead(options, name="lookahead")
        self.head = Head(width, spec.alphabet.num_classes, name="output")
        self.built = True

    def call(self, features: tf.Tensor, lengths: tf.Tensor, train_pass: TrainPass | None = None) -> tf.Tensor:
        """features [batch, frames, size] -> time-major logits [output frames, batch, classes]."""
        x = tf.expand_dims(zero_padding(features, lengths), 3)
        lengths, frames = self._output_frames(lengths), self._output_frames(tf.shape(features)[1])
        inside = tf.sequence_mask(lengths, frames)
        for layer in self.convolutions:
            x = layer(x, inside, train_pass=pass_for(layer, train_pass))
        x = tf.transpose(tf.reshape(x, [tf.shape(x)[0], frames, self._conv_size]), [1, 0, 2])
        inside = tf.transpose(inside)  # time-major from here on
        for layer in self.recurrent:
            x = layer(x, lengths, inside, train_pass=pass_for(layer, train_pass))
        if self.lookahead is not None:
            x = self.lookahead(x, lengths)
        return self.head(x, inside, train_pass=pass_for(self.head, train_pass))
