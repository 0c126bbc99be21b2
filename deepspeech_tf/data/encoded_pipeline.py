"""A pipeline whose batches hold the outputs of an encoder's frozen layers, in place of features."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.augmentation import AugmentationOptions
from deepspeech_tf.config.data import DataOptions
from deepspeech_tf.console import log
from deepspeech_tf.data.encoder_cache import EncoderCache
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.draft import Draft
from deepspeech_tf.data.pipeline import Draws, Pipeline, PlayedClips, Row

_STREAM = 1000  # the last number of the stretch's seed, which no augmentation has
_BATCH_S = 24  # of audio to encode at once: enough for the products to run at full speed


class Job(NamedTuple):
    """Clips to encode as one batch."""

    clips: ClipSet
    indices: np.ndarray
    seconds: float


class EncodedPipeline(Pipeline):
    def __init__(
        self, spec: ModelSpec, options: DataOptions, augmentation: AugmentationOptions, encoder: EncoderCache
    ) -> None:
        super().__init__(spec, dataclasses.replace(options, feature_cache=""), augmentation)
        self.encoder, self.feature_size = encoder, encoder.size
        self._stretch = augmentation.encoded_stretch
        if drawn := [each for each in self._augmenter.augmentations if each.chance]:
            log.warning(
                "The frozen layers must run again for the %s of training clips that draw --augment, which is slow. "
                "--speed_factors are cached.",
                f"{1 - np.prod([1 - each.chance for each in drawn]):.0%}",
            )

    def jobs(self, sets: Sequence[ClipSet]) -> Iterator[Job]:
        """The clips that the cache lacks, in batches that are the same after a kill, as is their rounding."""
        for clips in sets:
            factors = dict.fromkeys(self.speed_factors if clips.role == "train" else ()) or [1.0]
            for factor in factors:
                played = self._at_speeds(clips, np.full(len(clips), factor))
                order = np.argsort(played.frames, kind="stable")
                groups = (np.cumsum(played.seconds[order]) // _BATCH_S).astype(int)
                for indices in np.split(order, np.flatnonzero(np.diff(groups)) + 1):
                    if len(missing := self._missing(played, indices)):
                        yield Job(played, missing, float(played.seconds[missing].sum()))

    def _missing(self, clips: ClipSet, indices: np.ndarray) -> np.ndarray:
        names = (self._name(clips, index, self._row(clips, index, None)) for index in indices)
        return indices[~np.fromiter(map(self.encoder.holds, names), bool)]

    def _at_speeds(self, clips: ClipSet, speeds: np.ndarray, stretch: float = 1.0) -> ClipSet:
        """Drafts may be many hours, so they keep the one speed at which they were encoded for drafting."""
        drafts = np.fromiter((isinstance(sample, Draft) for sample in clips.samples), bool, len(clips))
        return super()._at_speeds(clips, np.where(drafts, 1.0, speeds), stretch)

    def run(self, job: Job) -> None:
        if not len(self._missing(job.clips, job.indices)):  # by another process that shares the cache
            return
        rows = [self._row(job.clips, index, None) for index in job.indices]
        for index, row, encoded in zip(job.indices, rows, self._encode(rows), strict=True):
            self.encoder.put(self._name(job.clips, index, row), encoded)

    def load(self, clips: ClipSet, indices: np.ndarray, draws: Draws | None) -> tuple[np.ndarray, ...]:
        rows = [self._row(clips, index, draws) for index in indices.tolist()]
        matrices = []
        for index, row in zip(indices, rows, strict=True):
            name = self._name(clips, index, row)
            matrix = None if row.chain.changes_clip else self.encoder.get(name)
            if matrix is None:
                [matrix] = self._encode([row])
                if not row.chain.changes_clip:
                    self.encoder.put(name, matrix)
            if isinstance(clips, PlayedClips) and clips.stand_ins:
                matrix = np.resize(matrix, (self.spec.output_frames(int(clips.frames[index])), self.feature_size))
            elif draws and self._stretch:
                matrix = self._stretched(matrix, row, np.random.default_rng([draws.seed, draws.epoch, index, _STREAM]))
            matrices.append(matrix)
        return self._batch(matrices, rows)

    def _stretched(self, matrix: np.ndarray, row: Row, random: np.random.Generator) -> np.ndarray:
        """By repeating or leaving out frames, but never to fewer than its transcript needs."""
        fewest = len(matrix) * row.fewest_frames * row.factor / row.checked_frames + 2
        frames = max(len(matrix) * (1 + random.uniform(-self._stretch, self._stretch)), min(fewest, len(matrix)))
        return matrix[np.linspace(0, len(matrix) - 1, math.ceil(frames)).round().astype(int)]

    def _encode(self, rows: Sequence[Row]) -> list[np.ndarray]:
        return self.encoder.encode([row.chain.finish(row.chain.extract(self._samples(row))) for row in rows])

    def _name(self, clips: ClipSet, index: int, row: Row) -> str:
        """Trimming leaves a clip the frames that its transcript needs. A draft was decoded from the fewest."""
        trimmed = f"-trimmed-{0 if isinstance(row.sample, Draft) else row.fewest_frames}" if self._trim else ""
        return f"{clips.content_ids[index]:016x}-{row.checked_frames}-{row.factor:g}{trimmed}"
