"""Which augmentations a clip gets in an epoch, and applying them.

Nothing random has state: a draw follows from the seed, the epoch, the clip and the augmentation's position.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from deepspeech_tf.config.augmentation import AugmentationOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.data.augment import speed, syntax
from deepspeech_tf.data.augment.context import BANDS, BEFORE_CACHE, CLIP, FEATURES, SIGNAL, SPECTROGRAM, STAGES, Context
from deepspeech_tf.data.augment.waveform import Sounds
from deepspeech_tf.errors import UserError

# The last number of a seed. NumPy pads seeds with zeros, so 0 would repeat the numbers of the epoch's batch plan.
_SPEED_STREAM, _FIRST_AUGMENT_STREAM = 1, 2


class _Step(NamedTuple):
    augmentation: syntax.Augmentation
    context: Context
    values: dict[str, Any]


class Chain:
    """The augmentations drawn for one clip."""

    def __init__(self, steps: list[_Step], options: FeatureOptions) -> None:
        self._steps, self._options = steps, options
        # If so, cached features are of no use, and what `extract` gives must not be cached.
        self.needs_audio = self._has(*BEFORE_CACHE)
        self.changes_clip = bool(steps)

    def extract(self, samples: np.ndarray) -> np.ndarray:
        alter_power = (lambda power: self._apply(power, SPECTROGRAM)) if self._has(SPECTROGRAM) else None
        return self._options.extractor(self._apply(samples, CLIP, SIGNAL), alter_power)

    def finish(self, matrix: np.ndarray) -> np.ndarray:
        """Apply the augmentations that work on features, cached or fresh."""
        return self._apply(matrix, BANDS, FEATURES)

    def _has(self, *stages: str) -> bool:
        return any(step.context.stage in stages for step in self._steps)

    def _apply(self, values: np.ndarray, *stages: str) -> np.ndarray:
        if self._has(*stages):
            values = values.copy()  # masks work in place
        for augmentation, context, parameters in self._steps:
            if context.stage in stages:
                values = augmentation.kind.function(values, context, **parameters)
        return values


class Augmenter:
    def __init__(self, options: AugmentationOptions, feature_options: FeatureOptions) -> None:
        self._options = feature_options
        self.factors = speed.parse_factors(options.speed_factors)
        # In the order applied: by domain, and within one as they were given.
        self.augmentations = sorted(
            syntax.parse(options.augment), key=lambda each: STAGES.index(each.stage(feature_options))
        )
        for each in self.augmentations:
            if each.stage(feature_options) == SPECTROGRAM and not feature_options.extractor.has_spectrum:
                raise UserError(
                    f"--augment {each.name} changes a spectrogram, and this model reads the waveform. Leave it out."
                )
        rate = feature_options.audio_sample_rate
        self.sounds = {each.source: Sounds(each.source, rate) for each in self.augmentations if each.source}

    @property
    def longest_stretch(self) -> float:
        """The most that `tempo` can multiply a clip's frames by."""
        tempos = [each.ranges["factor"] for each in self.augmentations if each.name == "tempo" and each.chance]
        return math.prod(1 / min(1.0, factor.lowest) for factor in tempos)

    def draw_speeds(self, usable: np.ndarray, seed: int, epoch: int) -> np.ndarray:
        """usable [clips] -> factors [clips]. `usable` counts the factors that leave room for each clip's text."""
        chances = np.random.default_rng([seed, epoch, 0, _SPEED_STREAM]).random(len(usable))
        return speed.draw_factors(self.factors, usable, chances)

    def draw(self, seed: int, epoch: int, index: int, clock: float, fewest_frames: int) -> Chain:
        steps = []
        for stream, each in enumerate(self.augmentations, _FIRST_AUGMENT_STREAM):
            random = np.random.default_rng([seed, epoch, index, stream])
            if random.random() < each.chance:
                values: dict[str, Any] = {key: value.draw(clock, random) for key, value in each.ranges.items()}
                if each.source:
                    values["source"] = self.sounds[each.source]
                context = Context(each.stage(self._options), self._options, fewest_frames, random)
                steps.append(_Step(each, context, values))
        return Chain(steps, self._options)
