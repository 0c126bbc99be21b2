"""w2v-BERT 2.0 (arXiv:2312.05187): a conformer on filter banks, pretrained on 4.5 million hours of 143 languages."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from deepspeech_tf.data.features import FeatureExtractor, mel_distances, power_graph
from deepspeech_tf.models.encoder import Encoder, activation_of, require

if TYPE_CHECKING:
    from deepspeech_tf.models.transformer import Parts, Stage


class StackedFilterBanks(FeatureExtractor):
    """Kaldi's filter banks, of 25 ms every 10 ms and normalised over the clip. Two side by side make a frame."""

    name = "w2v_bert"
    summary = "pairs of Kaldi's filter banks"
    unit = "stacked filter banks"
    flags = ("n_mels",)
    has_bands = False

    SPAN, STEP, FFT_SIZE, PRE_EMPHASIS, FLOOR = 400, 160, 512, 0.97, 2.0**-23

    @property
    def size(self) -> int:
        return 2 * self.options.n_mels

    @functools.cached_property
    def triangles(self) -> np.ndarray:
        return np.maximum(0, 1 - mel_distances(self.options.n_mels, self.FFT_SIZE, 16000)).astype(np.float32)

    def _tapered(self, windows: Any, ops: Any) -> Any:
        windows = windows - ops.mean(windows, axis=-1, keepdims=True)
        previous = ops.concatenate([windows[..., :1], windows[..., :-1]], axis=-1)
        povey_window = (32768 * np.hanning(self.SPAN) ** 0.85).astype(np.float32)  # Kaldi's samples are 16-bit
        return (windows - self.PRE_EMPHASIS * previous) * povey_window

    def _logarithms(self, power: Any, ops: Any) -> Any:
        return ops.log(ops.maximum(ops.matmul(power, self.triangles), self.FLOOR))

    def __call__(self, samples: np.ndarray, alter_power: Any = None) -> np.ndarray:
        if not self.count_frames(len(samples)):
            return np.zeros((0, self.size), np.float32)
        windows = sliding_window_view(samples.astype(np.float64), self.SPAN)[:: self.STEP]
        power = np.abs(np.fft.rfft(self._tapered(windows, np), self.FFT_SIZE)) ** 2
        values = self._logarithms(alter_power(power) if alter_power else power, np)
        values = (values - values.mean(axis=0)) / np.sqrt(values.var(axis=0, ddof=1) + 1e-7)
        return values[: len(values) // 2 * 2].reshape(-1, self.size).astype(np.float32)

    def graph(self, samples: Any, lengths: Any) -> tuple[Any, Any]:
        from deepspeech_tf.backend import keras, tf

        counts = tf.maximum(0, 1 + (lengths - self.SPAN) // self.STEP)
        samples = tf.pad(samples, [[0, 0], [0, tf.maximum(0, self.window_samples - tf.shape(samples)[1])]])
        windows = self._tapered(tf.signal.frame(samples, self.SPAN, self.STEP), keras.ops)
        values = self._logarithms(power_graph(windows, self.FFT_SIZE), keras.ops)
        mask = tf.expand_dims(tf.sequence_mask(tf.maximum(counts, 2), tf.shape(values)[1], tf.float32), 2)
        counted = tf.reduce_sum(mask, axis=1, keepdims=True)
        for _ in range(2):  # the second pass takes out the first's rounding error
            values -= tf.reduce_sum(values * mask, axis=1, keepdims=True) / counted
        values *= tf.math.rsqrt(tf.reduce_sum(values * values * mask, axis=1, keepdims=True) / (counted - 1) + 1e-7)
        pairs = values[:, : tf.shape(values)[1] // 2 * 2]
        return tf.reshape(pairs, [tf.shape(values)[0], -1, self.size]), counts // 2


@dataclass(frozen=True)
class W2vBert(Encoder):
    name = "w2v_bert"
    title = "w2v-BERT"
    model_types = ("wav2vec2-bert",)
    renames = (
        (r"^wav2vec2_bert\.", ""),
        (r"\.linear_(q|k|v|out)\.", r".\1_proj."),
        (r"^feature_projection\.", "front_end."),
        (r"^encoder\.layers\.", "layers."),
        (r"^adapter\.layers\.", "tail."),
    )

    conv_size: int = 31
    frames_before: int = 64  # the distances that attention tells apart
    frames_after: int = 8
    adapter_layers: int = 0  # some recognisers end in these, each of which halves the frames
    adapter_activation: str = "relu"

    @classmethod
    def sizes_from(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        require(config, position_embeddings_type="relative_key", use_intermediate_ffn_before_adapter=False)
        if config.get("add_adapter"):
            require(config, adapter_kernel_size=3, adapter_stride=2, output_hidden_size=config["hidden_size"])
        return {
            **super().sizes_from(config),
            "conv_size": config["conv_depthwise_kernel_size"],
            "frames_before": config["left_max_position_embeddings"],
            "frames_after": config["right_max_position_embeddings"],
            "adapter_layers": config["num_adapter_layers"] if config.get("add_adapter") else 0,
            "adapter_activation": activation_of(config.get("adapter_act", "relu")),
        }

    @classmethod
    def features_from(cls, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> dict[str, Any]:
        require(preprocessor, stride=2)
        bands = config["feature_projection_input_dim"] // 2
        return {"feature_type": StackedFilterBanks.name, "n_mels": bands, "feature_win_len": 35, "feature_win_step": 20}

    @property
    def output_stride(self) -> int:
        return 2**self.adapter_layers if self.with_tail else 1

    def front_end(self, feature_size: int) -> "Stage":
        from deepspeech_tf.models.transformer import Parts

        parts = Parts("front_end", feature_size, self.epsilon)
        return parts.finish(parts.dense("projection", parts.norm("layer_norm", parts.x), self.width))

    def block(self, name: str, with_tail: bool) -> "Stage":
        from deepspeech_tf.models.transformer import Parts

        parts, distances = Parts(name, self.width, self.epsilon), (self.frames_before, self.frames_after)
        x, lengths = parts.x, parts.lengths
        x += 0.5 * parts.feed_forward("ffn1", parts.norm("ffn1_layer_norm", x), self.inner_width, self.activation)
        x += parts.attention("self_attn", parts.norm("self_attn_layer_norm", x), self.heads, distances=distances)
        x += self._convolution(parts, x)
        x += 0.5 * parts.feed_forward("ffn2", parts.norm("ffn2_layer_norm", x), self.inner_width, self.activation)
        x = parts.norm("final_layer_norm", x)
        for number in range(self.adapter_layers if with_tail else 0):
            x, lengths = self._adapter(parts, f"tail.{number}", x, lengths)
        return parts.finish(x, lengths)

    def _convolution(self, parts: "Parts", x: Any) -> Any:
        from deepspeech_tf.models.transformer import GroupedConv

        x = parts.norm("conv_module.layer_norm", x)
        x = parts.dense("conv_module.pointwise_conv1", x, 2 * self.width, "glu", use_bias=False)
        name = parts.name("conv_module.depthwise_conv")
        x = GroupedConv(self.conv_size, self.width, self.conv_size - 1, use_bias=False, name=name)(x, parts.lengths)
        x = parts.activate(parts.norm("conv_module.depthwise_layer_norm", x), self.activation)
        return parts.dense("conv_module.pointwise_conv2", x, self.width, use_bias=False)

    def _adapter(self, parts: "Parts", name: str, x: Any, lengths: Any) -> tuple[Any, Any]:
        from deepspeech_tf.models.layers import ZeroPadded, strided

        def halved(branch: str) -> Any:
            normalized = ZeroPadded()(parts.norm(f"{name}.{branch}_layer_norm", x), lengths)
            return parts.activate(parts.padded_conv(f"{name}.{branch}_conv", normalized, 2 * self.width, 3, 2), "glu")

        shorter = strided(lengths, 2)
        y = halved("residual") + parts.attention(f"{name}.self_attn", halved("self_attn"), self.heads, shorter)
        normalized = parts.norm(f"{name}.ffn_layer_norm", y)
        return y + parts.feed_forward(f"{name}.ffn", normalized, self.inner_width, self.adapter_activation), shorter
