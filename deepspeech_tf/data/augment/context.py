"""What an augmentation knows of the clip that it changes."""

from typing import NamedTuple

import numpy as np

from deepspeech_tf.config.features import FeatureOptions

# The stages, in the order applied. CLIP and SIGNAL change samples, and SPECTROGRAM the power spectrogram. BANDS changes
# logmel or spectrogram features in place of that spectrogram, so that they can come from the cache.
CLIP, SIGNAL, SPECTROGRAM, BANDS, FEATURES = STAGES = ("clip", "signal", "spectrogram", "bands", "features")
BEFORE_CACHE = (CLIP, SIGNAL, SPECTROGRAM)


class Context(NamedTuple):
    stage: str
    options: FeatureOptions
    fewest_frames: int  # that its transcript needs
    random: np.random.Generator  # this clip's and this augmentation's own

    @property
    def step_ms(self) -> float:
        """The time from one sample or frame to the next."""
        return 1000 / self.options.audio_sample_rate if self.stage in (CLIP, SIGNAL) else self.options.extractor.step_ms
