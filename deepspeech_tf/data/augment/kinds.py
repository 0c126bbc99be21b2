"""The augmentations that --augment can name, with DeepSpeech's parameters and defaults."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from deepspeech_tf.data.augment import spectral, waveform
from deepspeech_tf.data.augment.context import CLIP, FEATURES, SIGNAL, SPECTROGRAM
from deepspeech_tf.data.augment.ranges import Parameter

DOMAINS = (SIGNAL, SPECTROGRAM, FEATURES)  # that `domain=` can choose
CHANCE = Parameter("1", 0, 1, fixed=True)


@dataclass(frozen=True)
class Kind:
    function: Callable[..., np.ndarray]  # (values, context, **parameters)
    domain: str
    parameters: Mapping[str, Parameter]
    takes_domain: bool = False
    takes_source: bool = False
    suits_bands: bool = False  # log bands can stand in for its spectrogram


def _count(default: str, highest: int = 100, lowest: int = 0) -> Parameter:
    return Parameter(default, lowest, highest, whole=True)


_STDDEV = Parameter("5", -1000, 1000)  # the sign is immaterial, and DeepSpeech's manual suggests 0~0.5

_KINDS = (
    Kind(waveform.overlay, CLIP, {"snr": Parameter("3", -60, 120), "layers": _count("1")}, takes_source=True),
    Kind(waveform.reverb, CLIP, {"delay": Parameter("20", 0, 2000), "decay": Parameter("10", 0, 120)}),
    Kind(waveform.resample, CLIP, {"rate": _count("8000", 192_000, 500)}),
    Kind(waveform.codec, CLIP, {"bitrate": _count("3200", waveform.HIGHEST_BITRATE, 500)}),
    Kind(waveform.volume, CLIP, {"dbfs": Parameter(str(waveform.FULL_SCALE_DB), -100, 60)}),
    Kind(spectral.pitch, SPECTROGRAM, {"pitch": Parameter("1.075~0.125", 0.25, 4)}, suits_bands=True),
    Kind(
        spectral.tempo,
        SPECTROGRAM,
        {"factor": Parameter("1.1", 0.25, 4), "max_time": Parameter("-1", -1, 600_000, fixed=True)},
        suits_bands=True,
    ),
    Kind(
        spectral.warp,
        SPECTROGRAM,
        {"nt": _count("1"), "nf": _count("1"), "wt": Parameter("0.1", 0, 10), "wf": Parameter("0", 0, 10)},
        suits_bands=True,
    ),
    Kind(spectral.frequency_mask, SPECTROGRAM, {"n": _count("3"), "size": _count("2", 10_000)}, suits_bands=True),
    Kind(
        spectral.time_mask,
        SPECTROGRAM,
        {"n": _count("3"), "size": Parameter("10", 0, 10_000)},
        takes_domain=True,
        suits_bands=True,
    ),
    Kind(spectral.dropout, SPECTROGRAM, {"rate": Parameter("0.05", 0, 0.99)}, takes_domain=True),
    Kind(spectral.add, FEATURES, {"stddev": _STDDEV}, takes_domain=True),
    Kind(spectral.multiply, FEATURES, {"stddev": _STDDEV}, takes_domain=True),
    Kind(
        spectral.spec_augment,
        FEATURES,
        {
            "freq_masks": _count("2"),
            "freq_width": _count("15", 10_000),
            "time_masks": _count("2"),
            "time_width": Parameter("400", 0, 10_000),
            "time_share": Parameter("0.2", 0, 1),
            "time_masks_per_second": Parameter("0", 0, 50, replaces="time_masks"),
            "warp": Parameter("0", 0, 10_000),
        },
    ),
)
KINDS = {kind.function.__name__: kind for kind in _KINDS}
