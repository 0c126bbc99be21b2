"""Clips -> padded batches of features, decoded and augmented in parallel, a few batches ahead."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.augmentation import AugmentationOptions
from deepspeech_tf.config.data import DataOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.data.audio.reading import AudioError
from deepspeech_tf.data.augment import Augmenter, speed
from deepspeech_tf.data.augment.chain import Chain
from deepspeech_tf.data.augment.context import BEFORE_CACHE
from deepspeech_tf.data.batching import Plan, padded, padded_features
from deepspeech_tf.data.feature_cache import FILE_NAME, FeatureCache
from deepspeech_tf.data.manifests.check import frames_needed
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.data.read_ahead import read_ahead
from deepspeech_tf.data.silence import SilenceTrimmer
from deepspeech_tf.errors import UserError


class Batch(NamedTuple):
    features: tf.Tensor  # [batch, frames, feature size]
    lengths: tf.Tensor  # [batch], in frames
    labels: tf.Tensor  # [batch, longest transcript]
    label_lengths: tf.Tensor  # [batch]


def batch_spec(feature_size: int) -> Batch:
    return Batch(
        tf.TensorSpec([None, None, feature_size], tf.float32),
        tf.TensorSpec([None], tf.int32),
        tf.TensorSpec([None, None], tf.int32),
        tf.TensorSpec([None], tf.int32),
    )


class Draws(NamedTuple):
    """What augmentation follows from. Batch i of a plan is at the run's progress `clock + i * clock_step`."""

    seed: int
    epoch: int
    clock: float  # from 0 to 1
    clock_step: float


@dataclass(frozen=True, kw_only=True)
class PlayedClips(ClipSet):
    """A set whose clips each have a speed, and the lengths that go with it."""

    speeds: np.ndarray  # [clips]
    checked_frames: np.ndarray  # [clips], as recorded
    stand_ins: bool  # only their lengths matter, so features are repeated to fill them

    def select(self, indices: np.ndarray) -> "PlayedClips":
        own = {"speeds": self.speeds[indices], "checked_frames": self.checked_frames[indices]}
        return _played(super().select(indices), **own, stand_ins=self.stand_ins)


def _played(clips: ClipSet, **changes: Any) -> PlayedClips:
    fields = {field.name: getattr(clips, field.name) for field in dataclasses.fields(ClipSet)}
    return PlayedClips(**fields | changes)


class Row(NamedTuple):
    sample: Sample
    checked_frames: int
    factor: float  # its speed
    labels: np.ndarray
    fewest_frames: int
    chain: Chain


class Pipeline:
    def __init__(
        self,
        spec: ModelSpec,
        options: DataOptions,
        augmentation: AugmentationOptions | None = None,
        folder: Path | None = None,
    ) -> None:
        """`folder` takes the cache that --speed_factors needs, if --feature_cache names none."""
        self.spec, self.feature_size = spec, spec.extractor.size
        self._augmenter = Augmenter(augmentation or AugmentationOptions(), spec.features)
        self._unchanged = Chain([], spec.features)
        self._trim = SilenceTrimmer(spec.features.audio_sample_rate) if options.trim_silence else None
        self._surveyed: ClipSet | None = None
        self._usable_factors = np.zeros(0, np.int32)  # [surveyed clips]
        path = folder / FILE_NAME if folder and self._augmenter.factors else None
        if options.feature_cache:
            prefix = Path(options.feature_cache)
            path = prefix / FILE_NAME if prefix.is_dir() else Path(f"{prefix}.sqlite")
        self.cache = FeatureCache(path, spec.features, options.trim_silence) if path else None
        if path:
            log.info("Features are cached in %s.", path)
            self._announce_bypass()

    def _announce_bypass(self) -> None:
        early = [
            each
            for each in self._augmenter.augmentations
            if each.chance and each.stage(self.spec.features) in BEFORE_CACHE
        ]
        if early:
            share = 1 - np.prod([1 - each.chance for each in early])
            log.info(
                "The cache cannot serve the %s of training clips that draw %s, which must precede the features.",
                *(f"{share:.0%}", " or ".join(dict.fromkeys(each.name for each in early))),
            )

    @property
    def speed_factors(self) -> tuple[float, ...]:
        return self._augmenter.factors

    @property
    def longest_stretch(self) -> float:
        """`tempo` is drawn after a batch is planned, and can multiply its frames by up to this."""
        return self._augmenter.longest_stretch

    def for_epoch(self, clips: ClipSet, seed: int, epoch: int) -> ClipSet:
        """The same clips in the same order, each at its speed for this epoch."""
        usable = self._survey(clips)
        if not self._augmenter.factors:
            return clips
        return self._at_speeds(clips, self._augmenter.draw_speeds(usable, seed, epoch))

    def at_slowest(self, clips: ClipSet) -> ClipSet:
        """Each clip at the longest that training can make it. Its batches serve to try the memory, not to learn."""
        usable = self._survey(clips)
        slowest = np.where(usable > 0, min(self._augmenter.factors, default=1.0), 1.0)
        return self._at_speeds(clips, slowest, self.longest_stretch)

    def _at_speeds(self, clips: ClipSet, speeds: np.ndarray, stretch: float = 1.0) -> ClipSet:
        frames = (speed.frames_at(clips.frames, speeds, self.spec.features) * stretch + 1e-6).astype(np.int32)
        seconds = clips.seconds / speeds * stretch
        return _played(
            clips, frames=frames, seconds=seconds, speeds=speeds, checked_frames=clips.frames, stand_ins=stretch > 1
        )

    def _survey(self, clips: ClipSet) -> np.ndarray:
        """For each training clip, how many of the factors leave room for its text. They are the slowest ones."""
        if clips is self._surveyed:
            return self._usable_factors
        factors, options = self._augmenter.factors, self.spec.features
        usable = np.full(len(clips), len(factors), np.int32)
        if factors and factors[-1] > 1:
            needed = np.fromiter((self._spelt(sample)[1] for sample in clips.samples), np.int32, len(clips))
            for factor in factors:
                usable -= speed.frames_at(clips.frames, factor, options) < needed
            if limited := int((usable < len(factors)).sum()):
                log.info(
                    "%s would be too short for the transcript at the higher --speed_factors, and will not get those.",
                    count(limited, "training clip"),
                )
        if self.cache:
            self.cache.expect(sum(int(speed.frames_at(clips.frames, f, options).sum()) for f in set(factors) or {1.0}))
        self._surveyed, self._usable_factors = clips, usable
        return usable

    def batches(
        self, clips: ClipSet, plan: Plan, draws: Draws | None = None, device: str | None = None
    ) -> Iterator[Batch]:
        """The plan's batches, in order, augmented only if there are `draws`. Reading starts at once.

        They are copied to `device` ahead of their use.
        """

        def load(position: int) -> Batch:
            now = draws and draws._replace(clock=draws.clock + position * draws.clock_step)
            arrays = self.load(clips, plan[position], now)
            with tf.device(device or "/CPU:0"):
                return Batch(*map(tf.constant, arrays))

        return read_ahead(load, len(plan))

    def _spelt(self, sample: Sample) -> tuple[list[int], int]:
        """Its labels, and the fewest feature frames that they need."""
        labels = self.spec.alphabet.encode(sample.transcript)
        return labels, self.spec.input_frames(max(1, frames_needed(labels)))

    def _row(self, clips: ClipSet, index: int, draws: Draws | None) -> Row:
        sample = clips.samples[index]
        labels, needed = self._spelt(sample)
        checked_frames, factor = clips.frames[index], 1.0
        if isinstance(clips, PlayedClips):
            checked_frames, factor = clips.checked_frames[index], float(clips.speeds[index])
        chain = self._augmenter.draw(draws.seed, draws.epoch, index, draws.clock, needed) if draws else self._unchanged
        return Row(sample, checked_frames, factor, np.array(labels, np.int32), needed, chain)

    def load(self, clips: ClipSet, indices: np.ndarray, draws: Draws | None) -> tuple[np.ndarray, ...]:
        """The arrays of one `Batch`, made in the calling thread, which may be any."""
        options = self.spec.features
        rows = [self._row(clips, index, draws) for index in indices.tolist()]
        cacheable = [(row.sample, row.factor) for row in rows if not row.chain.needs_audio]
        stored = iter(self.cache.get(cacheable) if self.cache else ())
        matrices, computed = [], []
        for index, row in zip(indices, rows, strict=True):
            matrix = None if row.chain.needs_audio else next(stored, None)
            if matrix is None or self._is_stale(matrix, row):
                samples = self._samples(row)
                matrix, frames = row.chain.extract(samples), options.extractor.count_frames(len(samples))
                if not row.chain.needs_audio:
                    computed.append((row.sample, row.factor, matrix))
            else:
                frames = len(matrix)
            if self._trim:  # from here on, the set knows the length that is really trained on
                clips.seconds[index] = options.extractor.samples_for(frames) / options.audio_sample_rate
            if isinstance(clips, PlayedClips) and clips.stand_ins:
                matrix = np.resize(matrix, (clips.frames[index], options.extractor.size))
            matrices.append(row.chain.finish(matrix))
        if self.cache and computed:
            self.cache.put(computed)
        return self._batch(matrices, rows)

    @staticmethod
    def _batch(matrices: list[np.ndarray], rows: list[Row]) -> tuple[np.ndarray, ...]:
        return padded_batch(matrices, [row.labels for row in rows])

    def _is_stale(self, matrix: np.ndarray, row: Row) -> bool:
        """Stored features may have been trimmed for a shorter transcript, or made by an earlier release's reader."""
        as_checked = row.factor == 1 and not self._trim
        return len(matrix) != row.checked_frames if as_checked else len(matrix) < row.fewest_frames

    def _samples(self, row: Row) -> np.ndarray:
        options, sample = self.spec.features, row.sample
        changed = "It has changed since the corpus was checked. Restore it, or run the same command to check it again."
        try:
            samples = sample.read(options.audio_sample_rate).samples
        except AudioError as error:
            raise UserError(f"{sample.place}: {error} {changed}") from None
        if (frames := options.extractor.count_frames(len(samples))) != row.checked_frames:
            raise UserError(f"{sample.place}: {sample.name} has {frames} frames, not {row.checked_frames}. {changed}")
        samples = speed.played_at(samples, row.factor, options)
        return self._trim(samples, options.extractor.samples_for(row.fewest_frames)) if self._trim else samples


def padded_batch(matrices: list[np.ndarray], transcripts: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    return *padded_features(matrices), *padded(transcripts, max(map(len, transcripts)), np.int32)
