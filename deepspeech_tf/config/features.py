"""Options of the features."""

import functools
from dataclasses import dataclass

import deepspeech_tf.models.families  # noqa: F401 - an encoder's module defines its own kind of features
from deepspeech_tf.config.option import option
from deepspeech_tf.data.features import EXTRACTORS, FeatureExtractor
from deepspeech_tf.errors import UserError


@dataclass(frozen=True)
class FeatureOptions:
    """Features (a checkpoint remembers these)"""

    audio_sample_rate: int = option(
        16000, "The model's sample rate in Hz. Other audio is resampled.", minimum=4000, maximum=192000
    )
    feature_win_len: int = option(32, "Length of a feature window in ms.", minimum=5, maximum=1000)
    feature_win_step: int = option(20, "Step between feature windows in ms.", minimum=1, maximum=1000)
    feature_type: str = option(
        "mfcc",
        " ".join(f"{name}: {kind.summary}." for name, kind in EXTRACTORS.items()),
        choices=tuple(EXTRACTORS),
    )
    n_mels: int = option(64, "Bands of logmel features.", minimum=8, maximum=256)
    feature_normalization: str = option(
        "none",
        "Scale each clip's features to mean 0 and deviation 1: each band by itself, or all together.",
        choices=("none", "band", "all"),
    )

    def __post_init__(self) -> None:
        for name in ("feature_win_len", "feature_win_step"):
            if getattr(self, name) * self.audio_sample_rate % 1000:
                fitting = [ms for ms in range(10, 81) if ms * self.audio_sample_rate % 1000 == 0]
                raise UserError(
                    f"--{name} {getattr(self, name)} is not a whole number of samples at --audio_sample_rate "
                    f"{self.audio_sample_rate}. "
                    + (f"These are: {', '.join(map(str, fitting[:8]))} ms. " if fitting else "")
                    + "The default rate suits any audio, which is resampled."
                )

    @property
    def extractor(self) -> FeatureExtractor:
        return _extractor(self)

    @property
    def window_samples(self) -> int:
        return self.feature_win_len * self.audio_sample_rate // 1000

    @property
    def hop_samples(self) -> int:
        return self.feature_win_step * self.audio_sample_rate // 1000


@functools.cache
def _extractor(options: FeatureOptions) -> FeatureExtractor:
    return EXTRACTORS[options.feature_type](options)
