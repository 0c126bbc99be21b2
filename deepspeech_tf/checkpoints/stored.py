"""A trained model in memory, whichever kind of file it came from."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.data.features import FeatureExtractor
from deepspeech_tf.data.manifests.leaks import TrainingData
from deepspeech_tf.models.family import Family, Frames

# Licences that allow any use, as Hugging Face spells them.
_OPEN_LICENCES = ("mit", "apache-2.0", "bsd", "bsd-2-clause", "bsd-3-clause", "cc0-1.0", "cc-by-4.0", "unlicense")


def layer_of(weight_name: str) -> str:
    return weight_name.partition("/")[0]


@dataclass(frozen=True)
class Base:
    """The published encoder that a model is built on."""

    name: str  # hf://OWNER/NAME, or a folder
    revision: str
    sha256: str  # of its weights' file
    licence: str  # empty if its card names none
    language: str  # of its adapters, if it has several
    sizes: Mapping[str, Any]  # the family's fields that are not flags
    layers: Sequence[str]  # those whose weights are still the published ones, which a checkpoint leaves out

    def describe(self) -> str:
        return f"{self.name} (revision {self.revision[:7]})" if self.revision else self.name

    @property
    def allows_any_use(self) -> bool:
        return self.licence.lower() in _OPEN_LICENCES


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to build a network and feed it."""

    model: ModelOptions
    features: FeatureOptions
    alphabet: Alphabet
    trained_on: TrainingData = field(default_factory=TrainingData, compare=False, repr=False)
    base: Base | None = None

    @functools.cached_property
    def family(self) -> Family:
        return dataclasses.replace(self.model.family, **self.base.sizes) if self.base else self.model.family

    @property
    def frame_step_ms(self) -> int:
        """From one frame of logits to the next."""
        return round(self.extractor.step_ms * self.family.output_stride)

    @property
    def extractor(self) -> FeatureExtractor:
        return self.features.extractor

    def output_frames(self, frames: Frames) -> Frames:
        """Feature frames -> frames of logits, for a number, an array or a tensor."""
        return self.family.output_frames(frames)

    def input_frames(self, output_frames: int) -> int:
        """The fewest feature frames that give so many frames of logits."""
        return self.family.input_frames(output_frames)

    @property
    def settings(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self.model), **dataclasses.asdict(self.features)}


@dataclass(frozen=True)
class StoredModel:
    """Weights, with as much about them as the file records.

    Weights are float32, and named "layer/weight" or "layer/part/weight". DeepSpeech's, for width H, are:
      layer_{1,2,3,5,6}/kernel [inputs, outputs] and /bias
      layer_{1,2,3,5}/gamma and /beta [H], with layer norm
      lstm/kernel and lstm/recurrent_kernel [H, 4H], lstm/bias [4H], in Keras's gate order i, f, c, o
    """

    description: str  # the file, and what kind it is
    weights: Mapping[str, np.ndarray]
    settings: Mapping[str, Any]  # the model and feature options that the file determines, by name
    alphabet: Alphabet | None  # None if the file stores none
    trained_on: TrainingData = field(default_factory=TrainingData, compare=False, repr=False)
    base: Base | None = None

    @property
    def num_classes(self) -> int:
        return self.alphabet.num_classes if self.alphabet else len(self.weights["layer_6/bias"])
