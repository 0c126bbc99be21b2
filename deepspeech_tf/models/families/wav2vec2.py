"""wav2vec 2.0 (arXiv:2006.11477) in its base and pre-norm forms, and so XLS-R, MMS and HuBERT."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from deepspeech_tf.data.features import FeatureExtractor
from deepspeech_tf.models.encoder import Encoder, require
from deepspeech_tf.models.family import Frames

if TYPE_CHECKING:
    from deepspeech_tf.config.features import FeatureOptions
    from deepspeech_tf.models.transformer import Stage


class Waveform(FeatureExtractor):
    """Each sample is a frame."""

    name = "waveform"
    summary = "the samples themselves"
    unit = "sample"
    has_bands = False
    has_spectrum = False

    def __init__(self, options: "FeatureOptions") -> None:
        super().__init__(options)
        self.window_samples = self.hop_samples = 1

    @property
    def size(self) -> int:
        return 1

    def __call__(self, samples: np.ndarray, alter_power: Any = None) -> np.ndarray:
        if self.options.feature_normalization != "none" and len(samples):
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        return samples.astype(np.float32)[:, None]

    def graph(self, samples: Any, lengths: Any) -> tuple[Any, Any]:
        from deepspeech_tf.backend import tf

        samples = tf.pad(samples, [[0, 0], [0, tf.maximum(0, self.options.window_samples - tf.shape(samples)[1])]])
        if self.options.feature_normalization != "none":
            mask = tf.sequence_mask(lengths, tf.shape(samples)[1], tf.float32)
            weights = mask / tf.maximum(tf.reduce_sum(mask, axis=1, keepdims=True), 1.0)
            samples -= tf.reduce_sum(samples * weights, axis=1, keepdims=True)
            samples *= tf.math.rsqrt(tf.reduce_sum(samples * samples * weights, axis=1, keepdims=True) + 1e-7)
        return tf.expand_dims(samples, 2), lengths


@dataclass(frozen=True)
class Wav2Vec2(Encoder):
    name = "wav2vec2"
    title = "wav2vec 2"
    model_types = ("wav2vec2", "hubert")
    renames = (
        (r"^(wav2vec2|hubert)\.", ""),
        (r"^feature_extractor\.conv_layers\.", "front_end."),
        (r"^feature_projection\.", "front_end."),
        (r"^encoder\.pos_conv_embed\.conv\.", "front_end.positions."),
        (r"^encoder\.layers\.", "layers."),
    )

    conv_widths: Sequence[int] = (512,) * 7
    conv_sizes: Sequence[int] = (10, 3, 3, 3, 3, 2, 2)
    conv_strides: Sequence[int] = (5, 2, 2, 2, 2, 2, 2)
    conv_bias: bool = False
    norm_every_conv: bool = False  # else only the first is normalised, over time
    norm_projection: bool = True
    pre_norm: bool = False
    position_size: int = 128
    position_groups: int = 16
    adapter_width: int = 0  # of MMS's adapters for a language

    @classmethod
    def sizes_from(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        require(config, feat_extract_activation="gelu", add_adapter=False, conv_pos_batch_norm=False)
        return {
            **super().sizes_from(config),
            "conv_widths": config["conv_dim"],
            "conv_sizes": config["conv_kernel"],
            "conv_strides": config["conv_stride"],
            "conv_bias": config["conv_bias"],
            "norm_every_conv": config["feat_extract_norm"] == "layer",
            "norm_projection": config.get("feat_proj_layer_norm", True) or config["model_type"] != "hubert",
            "pre_norm": config["do_stable_layer_norm"],
            "position_size": config["num_conv_pos_embeddings"],
            "position_groups": config["num_conv_pos_embedding_groups"],
            "adapter_width": (config.get("adapter_attn_dim") or 0) if config["do_stable_layer_norm"] else 0,
        }

    @classmethod
    def features_from(cls, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> dict[str, Any]:
        normalization = "all" if preprocessor.get("do_normalize", True) else "none"
        return {"feature_type": Waveform.name, "feature_normalization": normalization}

    def our_name(self, name: str) -> str:
        """One norm comes before the layers in the base form, and after them in the pre-norm form."""
        place = "tail.layer_norm." if self.pre_norm else "front_end.last_norm."
        return super().our_name(name).replace("encoder.layer_norm.", place)

    @property
    def output_stride(self) -> int:
        return math.prod(self.conv_strides)

    def output_frames(self, frames: Frames) -> Frames:
        shortest = self.input_frames(1)
        return (frames >= shortest) * ((frames - shortest) // self.output_stride + 1)

    def input_frames(self, output_frames: int) -> int:
        for size, stride in zip(self.conv_sizes[::-1], self.conv_strides[::-1], strict=True):
            output_frames = (output_frames - 1) * stride + size
        return output_frames

    def uses_per_frame(self, weight_name: str, feature_size: int) -> float:
        layer, part, *_ = weight_name.split("/")
        return math.prod(self.conv_strides[int(part) + 1 :]) if layer == "front_end" and part.isdigit() else 1

    def front_end(self, feature_size: int) -> "Stage":
        from deepspeech_tf.backend import keras
        from deepspeech_tf.models.layers import LayerNorm
        from deepspeech_tf.models.transformer import GroupedConv, InstanceNorm, Parts

        parts = Parts("front_end", feature_size, self.epsilon)
        x, lengths = parts.x, parts.lengths
        for number, shape in enumerate(zip(self.conv_widths, self.conv_sizes, self.conv_strides, strict=True)):
            width, size, stride = shape
            x = parts.conv(f"{number}.conv", x, width, size, stride, self.conv_bias)
            lengths = keras.ops.maximum((lengths - size) // stride + 1, 0)
            name = parts.name(f"{number}.layer_norm")
            if self.norm_every_conv:
                x = LayerNorm(epsilon=1e-5, name=name)(x)
            elif number == 0:
                x = InstanceNorm(1e-5, name=name)(x, lengths)
            x = parts.activate(x, "gelu")
        x = parts.dense("projection", parts.norm("layer_norm", x) if self.norm_projection else x, self.width)
        size = self.position_size
        positions = GroupedConv(size, self.position_groups, size // 2, name=parts.name("positions"))
        x += parts.activate(positions(x, lengths), "gelu")
        return parts.finish(x if self.pre_norm else parts.norm("last_norm", x), lengths)

    def block(self, name: str, with_tail: bool) -> "Stage":
        from deepspeech_tf.models.transformer import Parts

        parts = Parts(name, self.width, self.epsilon)
        x, inner = parts.x, (self.inner_width, self.activation)
        if not self.pre_norm:
            x = parts.norm("layer_norm", x + parts.attention("attention", x, self.heads))
            return parts.finish(parts.norm("final_layer_norm", x + parts.feed_forward("feed_forward", x, *inner)))
        x += parts.attention("attention", parts.norm("layer_norm", x), self.heads)
        x += parts.feed_forward("feed_forward", parts.norm("final_layer_norm", x), *inner)
        if self.adapter_width:
            narrow = parts.dense(
                "adapter_layer.linear_1", parts.norm("adapter_layer.norm", x), self.adapter_width, "relu"
            )
            x += parts.dense("adapter_layer.linear_2", narrow, self.width)
        return parts.finish(parts.norm("tail.layer_norm", x) if with_tail else x)
