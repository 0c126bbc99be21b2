"""The highest frequency that audio really holds, whatever rate its file claims."""

import numpy as np

_WINDOW_S = 0.016
_LOWEST_EDGE_HZ = 2500  # a drop below this is a vowel's own
_BAND_HZ = 1000  # below an edge, whose level is compared with all above it
_SLOPE_HZ = 250  # on each side of an edge, left to the filter that made it
_DROP_DB = 27  # speech falls by up to 23 dB within so narrow a range
_NOTICEABLE_SHARE = 0.7  # 8 kHz audio has 0.5 of what 16 kHz audio has, and codecs leave over 0.8


class BandwidthMeter:
    """Looks for the cliff that a low-pass filter leaves in the average spectrum. Speech itself falls off gently."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._window = np.hanning(round(_WINDOW_S * rate)).astype(np.float32) ** 2  # squared, to leak less
        self._power = np.zeros(len(self._window) // 2 + 1)

    def add(self, samples: np.ndarray) -> None:
        size = len(self._window)
        frames = samples[: len(samples) - len(samples) % size].reshape(-1, size)
        self._power += np.square(np.abs(np.fft.rfft(frames * self._window))).sum(axis=0)

    @property
    def hz(self) -> float:
        """Half the rate if there is no cliff, as in silence."""
        bin_hz = self._rate / len(self._window)
        band, slope = round(_BAND_HZ / bin_hz), round(_SLOPE_HZ / bin_hz)
        edges = np.arange(round(_LOWEST_EDGE_HZ / bin_hz), len(self._power) - 2 * slope)
        if not len(edges):
            return self._rate / 2
        level_db = 10 * np.log10(self._power + 1e-30)
        below = np.convolve(level_db, np.ones(band) / band)[edges - slope]
        loudest_above = np.maximum.accumulate(level_db[::-1])[::-1][edges + slope]
        cliffs = edges[below - loudest_above > _DROP_DB]
        return float(cliffs[0] * bin_hz) if len(cliffs) else self._rate / 2


def bandwidth_hz(samples: np.ndarray, rate: int) -> float:
    meter = BandwidthMeter(rate)
    meter.add(samples)
    return meter.hz


def typical_hz(clips_hz: np.ndarray) -> float:
    """What a model learns to expect of its training clips. A quarter of narrow ones teaches it those too."""
    return float(np.quantile(clips_hz, 0.25))


def narrow_band_notice(name: str, heard_hz: float | np.ndarray, trained_hz: float | None) -> str:
    """What to tell of a recording, or of a set's clips, that lack frequencies which the model needs. Else empty."""
    heard = np.atleast_1d(heard_hz)
    narrow = heard[heard < _NOTICEABLE_SHARE * (trained_hz or 0)]
    if not (trained_hz and len(narrow)):
        return ""
    edge_khz = np.median(narrow) / 1000
    subject = f"{name} holds" if len(heard) == 1 else f"{len(narrow):,} of the {len(heard):,} clips in {name} hold"
    return (
        f"{subject} no sound above about {edge_khz:.0f} kHz, like telephone audio, but the model was trained on sound "
        f"up to {trained_hz / 1000:.0f} kHz, so expect many more errors. Resampling does not help. Use the original "
        f"recording if there is one, or fine-tune with --augment 'resample[p=0.5,rate={2000 * round(edge_khz)}]'."
    )
