"""Clips' features on disk, at each speed that they are played at."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.console import log, size
from deepspeech_tf.data.manifests.cache import ClipCache
from deepspeech_tf.data.manifests.sample import Sample

FILE_NAME = "features.sqlite"
_MOST_OF_FREE_SPACE = 0.8  # checkpoints may need the same disk


@dataclass(frozen=True, slots=True)
class _Renamed(Sample):
    alias: str

    @property
    def name(self) -> str:
        return self.alias


def _entry(sample: Sample, factor: float) -> Sample:
    if factor == 1:
        return sample
    return _Renamed(sample.path, "", sample.manifest, sample.line, f"{sample.name} at speed {factor}")


def _settings(options: FeatureOptions, trimmed: bool) -> str:
    """Entries are keyed by this text. If it changed, those already stored would stay on disk unused."""
    kind = " ".join([options.extractor.name, *(str(getattr(options, flag)) for flag in options.extractor.flags)])
    if options.feature_normalization != "none":
        kind += f" normalized={options.feature_normalization}"
    return (
        f"{kind} FeatureOptions(audio_sample_rate={options.audio_sample_rate}, "
        f"feature_win_len={options.feature_win_len}, feature_win_step={options.feature_win_step}) trim={trimmed}"
    )


class FeatureCache:
    def __init__(self, path: Path, options: FeatureOptions, trimmed: bool) -> None:
        self.path = path
        self._feature_size = options.extractor.size
        self._cache = ClipCache(path, _settings(options, trimmed))
        self._has_room = True

    def expect(self, frames: int) -> None:
        """Say what so many frames will take. If the disk lacks the room, nothing more is stored."""
        expected = frames * self._feature_size * np.dtype(np.float32).itemsize
        try:
            stored, free = self.path.stat().st_size, shutil.disk_usage(self.path.parent).free
        except OSError:  # the cache has already said that it cannot be used
            return
        self._has_room = expected - stored <= _MOST_OF_FREE_SPACE * free
        if self._has_room:
            log.info("The training clips will take about %s in the feature cache.", size(expected))
        else:
            log.warning(
                "The cache %s would take %s, and its disk has %s free. Nothing more is stored in it, so training "
                "may be slower. Free some space, or put --feature_cache on another disk.",
                self.path,
                size(expected),
                size(free),
            )

    def get(self, clips: Iterable[tuple[Sample, float]]) -> list[np.ndarray | None]:
        """For each clip and speed: read-only float32 [frames, feature size], if it is stored."""
        found = self._cache.get_many([_entry(sample, factor) for sample, factor in clips])
        return [np.frombuffer(each, np.float32).reshape(-1, self._feature_size) if each else None for each in found]

    def put(self, entries: Iterable[tuple[Sample, float, np.ndarray]]) -> None:
        if self._has_room:
            self._cache.put((_entry(sample, factor), matrix.tobytes()) for sample, factor, matrix in entries)
