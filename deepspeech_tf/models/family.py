"""The contract between a family of networks and the rest of the product."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

if TYPE_CHECKING:
    from deepspeech_tf.backend import keras, tf
    from deepspeech_tf.config.models import DropoutOptions

Frames = TypeVar("Frames", int, np.ndarray)


@dataclass(frozen=True)
class Family:
    """A subclass's fields are its sizes, and a checkpoint remembers them.

    A field made with `option()` is a flag. A plain field is no flag, unless another family has one of
    that name: then it shares that flag, with a default of its own.
    Flags are listed before TensorFlow is loaded, so a family imports Keras only inside its methods.
    """

    name: ClassVar[str]  # the value of --model
    title: ClassVar[str]  # the name in words
    size_flag: ClassVar[str]  # the flag that makes it smaller
    defaults: ClassVar[Mapping[str, Any]] = {}  # of the features' flags and of dropout
    dropout_flags: ClassVar[tuple[str, ...]] = ()  # those that it heeds besides --dropout_rate
    hours_needed: ClassVar[float] = 0  # of speech, below which training from scratch is advised against
    is_original: ClassVar[bool] = False  # it has the layers and weights of DeepSpeech's own files and clients
    is_pretrained: ClassVar[bool] = False  # it can only start from published weights, which also give its sizes
    context_frames: ClassVar[int | None] = None  # read on each side of a frame by `stream`; None if it cannot stream

    def build(self, feature_size: int, num_classes: int, dropout: "DropoutOptions") -> "keras.Model":
        """(features [batch, frames, feature_size], lengths) -> (float32 logits [batch, frames, classes], lengths).

        The blank is the last class, and padding must not change a clip's result. Name every layer that has weights:
        "block_1.conv_2" is stored as "block_1/conv_2", and is dropped or frozen with the rest of "block_1". A part
        that starts with "_" is left out of the stored name. The output layer comes last.
        """
        raise NotImplementedError

    def describe(self) -> str:
        return self.title

    @property
    def output_stride(self) -> int:
        """Feature frames to one frame of logits."""
        return 1

    @property
    def recurrent_kind(self) -> str:
        """The kind of its recurrent layers, which run on cuDNN: "LSTM", "GRU", or none."""
        return ""

    def output_frames(self, frames: Frames) -> Frames:
        """The lengths that the network returns, known here without running it."""
        return (frames + self.output_stride - 1) // self.output_stride

    def input_frames(self, output_frames: int) -> int:
        """The fewest feature frames that give so many frames of logits."""
        return (output_frames - 1) * self.output_stride + 1

    @property
    def pretrained_layers(self) -> list[str]:
        return []

    def split(self, network: "keras.Model", frozen: Sequence[str]) -> tuple["keras.Model", "keras.Model"] | None:
        """If its frozen layers' outputs are worth caching: the network below and above them, on the same weights."""
        return None

    def uses_per_frame(self, weight_name: str, feature_size: int) -> float:
        """How often a weight is multiplied for one frame of logits."""
        return 1

    def initial_state(self) -> list[np.ndarray]:
        """For the first call of `stream`."""
        raise NotImplementedError

    def stream(
        self, network: "keras.Model", features: "tf.Tensor", state: list["tf.Tensor"]
    ) -> tuple["tf.Tensor", list["tf.Tensor"]]:
        """features [frames + 2 * context_frames, size] of one clip -> logits [frames, classes] and the next state."""
        raise NotImplementedError

    @classmethod
    def flags(cls) -> list[str]:
        return [*(field.name for field in dataclasses.fields(cls)), *cls.dropout_flags]
