"""DeepSpeech's network: three dense layers, one forward LSTM, a dense layer and the output layer."""

from typing import Any

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.models import DropoutOptions, ModelOptions
from deepspeech_tf.data.features import CONTEXT_FRAMES
from deepspeech_tf.models.layers import TrainPass
from deepspeech_tf.ops import native
from deepspeech_tf.ops.dropout import clipped_relu_with_dropout, dropout_factors
from deepspeech_tf.ops.recurrent import FastLSTM

LAYER_NORM_EPSILON = 1e-12  # DeepSpeech's; Keras's default of 1e-3 moves the logits by 0.6
_TENSOR_CORE_MULTIPLE = 8


class Dense(keras.layers.Layer):
    """[rows, inputs] -> [rows, units]. A hidden layer adds the clipped ReLU, layer norm and dropout."""

    def __init__(self, units: int, hidden: ModelOptions | None, dropout_rate: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.hidden = hidden
        self.dropout_rate = dropout_rate

    def build(self, inputs_shape: tuple[int | None, ...]) -> None:
        self.kernel = self.add_weight(shape=(inputs_shape[-1], self.units), initializer="glorot_uniform", name="kernel")
        self.bias = self.add_weight(shape=(self.units,), initializer="zeros", name="bias", autocast=False)
        if self.hidden and self.hidden.layer_norm:
            self.gamma = self.add_weight(shape=(self.units,), initializer="ones", name="gamma", autocast=False)
            self.beta = self.add_weight(shape=(self.units,), initializer="zeros", name="beta", autocast=False)

    def call(self, inputs: tf.Tensor, seed: tf.Tensor | None = None) -> tf.Tensor:
        kernel, bias = tf.convert_to_tensor(self.kernel), tf.convert_to_tensor(self.bias)
        if (missing := -kernel.shape[0] % _TENSOR_CORE_MULTIPLE) and inputs.dtype != tf.float32 and native.has_gpu():
            inputs, kernel = tf.pad(inputs, [[0, 0], [0, missing]]), tf.pad(kernel, [[0, missing], [0, 0]])
        x = tf.matmul(inputs, kernel)
        drop = seed is not None and self.dropout_rate > 0
        if drop and self.hidden and not self.hidden.layer_norm:
            return clipped_relu_with_dropout(x, bias, self.hidden.relu_clip, self.dropout_rate, seed)
        x = tf.nn.bias_add(x, tf.cast(bias, x.dtype))
        if not self.hidden:
            return x
        x = tf.minimum(tf.nn.relu(x), self.hidden.relu_clip)
        if self.hidden.layer_norm:
            x = tf.cast(x, tf.float32)  # in float16 the epsilon would be zero
            x -= tf.reduce_mean(x, axis=1, keepdims=True)
            x *= tf.math.rsqrt(tf.reduce_mean(x * x, axis=1, keepdims=True) + LAYER_NORM_EPSILON)
            x = tf.cast(x * self.gamma + self.beta, inputs.dtype)
        return x * dropout_factors(x, self.dropout_rate, seed) if drop else x


class DeepSpeech1(keras.Model):
    def __init__(self, spec: ModelSpec, dropout: DropoutOptions) -> None:
        super().__init__(name="deepspeech1")
        options, width = spec.model, spec.model.n_hidden
        self.window_size = (2 * CONTEXT_FRAMES + 1) * spec.features.feature_size
        typed_rates = (
            dropout.dropout_rate,
            dropout.dropout_rate2,
            dropout.dropout_rate3,
            dropout.dropout_rate6,
        )
        rates = [rate if rate >= 0 else dropout.dropout_rate for rate in typed_rates]
        self.layer_1 = Dense(width, options, rates[0], name="layer_1")
        self.layer_2 = Dense(width, options, rates[1], name="layer_2")
        self.layer_3 = Dense(width, options, rates[2], name="layer_3")
        self.lstm = FastLSTM(width, name="lstm")
        self.layer_5 = Dense(width, options, rates[3], name="layer_5")
        self.layer_6 = Dense(spec.alphabet.num_classes, None, name="layer_6", dtype="float32")
        for layer in self.layers:
            layer.build((None, self.window_size if layer is self.layer_1 else width))
        self.built = True

    def call(self, features: tf.Tensor, lengths: tf.Tensor, train_pass: TrainPass | None = None) -> tf.Tensor:
        """features [batch, frames, coefficients] -> time-major logits [frames, batch, classes]."""
        frames = tf.shape(features)[1]
        features = tf.where(tf.sequence_mask(lengths, frames)[:, :, None], features, 0.0)
        padded = tf.pad(tf.transpose(features, [1, 0, 2]), [[CONTEXT_FRAMES] * 2, [0, 0], [0, 0]])
        windows = tf.concat([padded[i : i + frames] for i in range(2 * CONTEXT_FRAMES + 1)], axis=2)
        return self._layers_on(windows, train_pass.seed if train_pass else None, lengths=lengths)[0]

    def stream(
        self, windows: tf.Tensor, h: tf.Tensor, c: tf.Tensor, unroll: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """windows [frames, batch, window size] and the LSTM's state -> logits and its next state."""
        return self._layers_on(windows, None, state=[h, c], unroll=unroll)

    def _layers_on(self, windows: tf.Tensor, seed: tf.Tensor | None, **lstm_arguments: Any) -> tuple[Any, Any, Any]:
        seeds = [None] * 4 if seed is None else tf.unstack(tf.random.split(seed, 4))
        frames = windows.shape[0] or tf.shape(windows)[0]
        x = self.layer_1(tf.reshape(windows, [-1, self.window_size]), seed=seeds[0])
        x = self.layer_2(x, seed=seeds[1])
        x = self.layer_3(x, seed=seeds[2])
        x, h, c = self.lstm(tf.reshape(x, [frames, -1, self.lstm.units]), **lstm_arguments)
        x = self.layer_5(tf.reshape(x, [-1, self.lstm.units]), seed=seeds[3])
        return tf.reshape(self.layer_6(x), [frames, -1, self.layer_6.units]), h, c
