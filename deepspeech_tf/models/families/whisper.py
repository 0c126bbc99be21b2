"""The encoder of Whisper (arXiv:2212.04356). It runs on a clip's own length, not on 30 s of mostly silence."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from deepspeech_tf.data.features import FeatureExtractor, cosine_window, magnitude_spectrogram, power_graph
from deepspeech_tf.models.encoder import Encoder, activation_of

if TYPE_CHECKING:
    from deepspeech_tf.models.transformer import Stage


class WhisperMel(FeatureExtractor):
    """A frame for every 10 ms, whose window of 25 ms is centred on its start."""

    name = "whisper"
    summary = "Whisper's log mel bands"
    unit = "Whisper log-mel bands"
    flags = ("n_mels",)

    SPAN, FLOOR, DECADES = 400, 1e-10, 8.0  # the last is the range that is kept below the clip's loudest value

    @property
    def size(self) -> int:
        return self.options.n_mels

    @functools.cached_property
    def triangles(self) -> np.ndarray:
        """[bins, bands] of equal area, on Slaney's scale: linear up to 1 kHz, and logarithmic above."""
        log_step = np.log(6.4) / 27
        mels = np.linspace(0, 15 + np.log(8) / log_step, self.size + 2)
        edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * log_step))
        hz = np.linspace(0, 8000, self.SPAN // 2 + 1)
        corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
        bands = [np.interp(hz, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners]
        return np.stack(bands, axis=1).astype(np.float32)

    def _logarithms(self, power: Any, ops: Any) -> Any:
        return ops.log(ops.maximum(ops.matmul(power, self.triangles), self.FLOOR)) / float(np.log(10))

    def __call__(self, samples: np.ndarray, alter_power: Any = None) -> np.ndarray:
        half = self.SPAN // 2
        padded = np.pad(np.pad(samples, (0, self.SPAN)), (half, 0), "reflect")
        power = magnitude_spectrogram(padded, cosine_window(self.SPAN, 0.5), self.hop_samples, self.SPAN) ** 2
        power = power[: self.count_frames(len(samples))]
        values = self._logarithms(alter_power(power) if alter_power else power, np)
        return ((np.maximum(values, values.max(initial=-np.inf) - self.DECADES) + 4) / 4).astype(np.float32)

    def graph(self, samples: Any, lengths: Any) -> tuple[Any, Any]:
        from deepspeech_tf.backend import keras, tf

        frames, half = lengths // self.hop_samples, self.SPAN // 2
        longest = tf.maximum(tf.shape(samples)[1] // self.hop_samples, 1)
        samples = tf.pad(
            samples * tf.sequence_mask(lengths, tf.shape(samples)[1], tf.float32), [[0, 0], [0, self.SPAN]]
        )
        samples = tf.concat([tf.reverse(samples[:, 1 : half + 1], [1]), samples], axis=1)
        windows = tf.signal.frame(samples, self.SPAN, self.hop_samples)[:, :longest] * cosine_window(self.SPAN, 0.5)
        values = self._logarithms(power_graph(windows, self.SPAN), keras.ops)
        loudness = tf.reduce_max(values, axis=2) - 100 * (1 - tf.sequence_mask(frames, longest, tf.float32))
        floors = tf.reshape(tf.reduce_max(loudness, axis=1), [-1, 1, 1]) - self.DECADES
        return (tf.maximum(values, floors) + 4) / 4, frames


@dataclass(frozen=True)
class Whisper(Encoder):
    name = "whisper"
    title = "Whisper"
    useful_depth = 1.0
    model_types = ("whisper",)
    renames = (
        (r"^(model\.)?encoder\.(conv\d|embed_positions)\.", r"front_end.\2."),
        (r"^(model\.)?encoder\.layer_norm\.", "tail.layer_norm."),
        (r"^(model\.)?encoder\.layers\.", "layers."),
    )

    positions: int = 1500

    @classmethod
    def sizes_from(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "depth": config["encoder_layers"],
            "width": config["d_model"],
            "heads": config["encoder_attention_heads"],
            "inner_width": config["encoder_ffn_dim"],
            "activation": activation_of(config.get("activation_function", "gelu")),
            "positions": config.get("max_source_positions", 1500),
        }

    @classmethod
    def features_from(cls, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> dict[str, Any]:
        bands = config.get("num_mel_bins", 80)
        return {"feature_type": WhisperMel.name, "n_mels": bands, "feature_win_len": 10, "feature_win_step": 10}

    @property
    def output_stride(self) -> int:
        return 2

    def front_end(self, feature_size: int) -> "Stage":
        from deepspeech_tf.models.layers import strided
        from deepspeech_tf.models.transformer import Parts, Positions

        parts = Parts("front_end", feature_size, self.epsilon)
        x = parts.activate(parts.padded_conv("conv1", parts.x, self.width, 3, 1), "gelu")
        x = parts.activate(parts.padded_conv("conv2", x, self.width, 3, 2), "gelu")
        x = Positions(self.positions, name=parts.name("embed_positions"))(x)
        return parts.finish(x, strided(parts.lengths, 2))

    def block(self, name: str, with_tail: bool) -> "Stage":
        from deepspeech_tf.models.transformer import Parts

        parts = Parts(name, self.width, self.epsilon)
        x = parts.x
        x += parts.attention("self_attn", parts.norm("self_attn_layer_norm", x), self.heads, key_bias=False)
        inner = parts.dense("fc1", parts.norm("final_layer_norm", x), self.inner_width, self.activation)
        x += parts.dense("fc2", inner, self.width)
        return parts.finish(parts.norm("tail.layer_norm", x) if with_tail else x)
