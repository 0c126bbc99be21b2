"""Clips -> padded batches of features, decoded in parallel by tf.data a few batches ahead."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deepspeech_tf import features
from deepspeech_tf.audio import AudioError
from deepspeech_tf.backend import tf
from deepspeech_tf.batching import Plan
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.schema import DataOptions
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError
from deepspeech_tf.machine import usable_cores
from deepspeech_tf.manifests.cache import ClipCache
from deepspeech_tf.manifests.check import frames_needed
from deepspeech_tf.manifests.corpus import ClipSet
from deepspeech_tf.manifests.sample import Sample
from deepspeech_tf.silence import SilenceTrimmer

# Both are fixed rather than tuned by tf.data, which would spend memory on ever longer queues.
_MOST_READERS = 16
_BATCHES_AHEAD = 2


class Batch(NamedTuple):
    features: tf.Tensor  # [batch, frames, coefficients]
    lengths: tf.Tensor  # [batch], in frames
    labels: tf.Tensor  # [batch, longest transcript]
    label_lengths: tf.Tensor  # [batch]


BATCH_SPEC = Batch(
    tf.TensorSpec([None, None, features.NUM_COEFFICIENTS], tf.float32),
    tf.TensorSpec([None], tf.int32),
    tf.TensorSpec([None, None], tf.int32),
    tf.TensorSpec([None], tf.int32),
)


class Pipeline:
    def __init__(self, spec: ModelSpec, options: DataOptions) -> None:
        self.spec = spec
        self._trim = SilenceTrimmer(spec.features.audio_sample_rate) if options.trim_silence else None
        self.cache = None
        if options.feature_cache:
            prefix = Path(options.feature_cache)
            path = prefix / "features.sqlite" if prefix.is_dir() else Path(f"{prefix}.sqlite")
            self.cache = ClipCache(path, f"mfcc {spec.features} trim={options.trim_silence}")
            log.info("Features are cached in %s.", path)

    def batches(self, clips: ClipSet, plan: Plan) -> Iterator[Batch]:
        """The plan's batches, in order. Reading starts at once."""
        failures: list[Exception] = []

        def load(position: np.ndarray) -> tuple[np.ndarray, ...]:
            try:
                return self._load(clips, plan[int(position)])
            except Exception as error:  # TensorFlow would flatten it into the text of its own error
                failures.append(error)
                raise StopIteration from None

        def to_batch(position: tf.Tensor) -> Batch:
            tensors = tf.numpy_function(load, [position], [spec.dtype for spec in BATCH_SPEC])
            return Batch(*(tf.ensure_shape(t, spec.shape) for t, spec in zip(tensors, BATCH_SPEC, strict=True)))

        def checked(iterator: Iterator[Batch]) -> Iterator[Batch]:
            for _ in plan:
                try:
                    yield next(iterator)
                except (StopIteration, tf.errors.OpError):
                    if failures:
                        raise failures[0] from None
                    raise

        readers = min(usable_cores(), _MOST_READERS)
        options = tf.data.Options()
        options.autotune.enabled = False
        options.threading.private_threadpool_size = readers  # so that a slow disk cannot stall the step
        with tf.device("/CPU:0"):
            dataset = tf.data.Dataset.range(len(plan))
            dataset = dataset.map(tf.autograph.experimental.do_not_convert(to_batch), readers, deterministic=True)
            return checked(iter(dataset.prefetch(_BATCHES_AHEAD).with_options(options)))

    def _load(self, clips: ClipSet, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        transcripts, matrices, computed = [], [], []
        for index in indices:
            sample = clips.samples[index]
            labels = self.spec.alphabet.encode(sample.transcript)
            needed = frames_needed(labels)
            stored = self.cache.get(sample) if self.cache else None
            matrix = np.frombuffer(stored or b"", np.float32).reshape(-1, features.NUM_COEFFICIENTS)
            if len(matrix) < needed:
                matrix = self._features(sample, needed)
                computed.append((sample, matrix))
            if self._trim:  # from here on, the set knows the length that is really trained on
                length = features.samples_for(len(matrix), self.spec.features)
                clips.seconds[index] = length / self.spec.features.audio_sample_rate
            transcripts.append(np.array(labels, np.int32))
            matrices.append(matrix)
        if self.cache and computed:
            self.cache.put((sample, matrix.tobytes()) for sample, matrix in computed)
        return *_padded(matrices), *_padded(transcripts)

    def _features(self, sample: Sample, frames_at_least: int) -> np.ndarray:
        options = self.spec.features
        changed = "It has changed since the corpus was checked. Restore it, or run the same command to skip it."
        try:
            samples = sample.read(options.audio_sample_rate).samples
        except AudioError as error:
            raise UserError(f"{sample.place}: {error} {changed}") from None
        if features.count_frames(len(samples), options) < frames_at_least:
            raise UserError(f"{sample.place}: {sample.name} is too short for its transcript. {changed}")
        if self._trim:
            samples = self._trim(samples, features.samples_for(frames_at_least, options))
        return features.mfcc(samples, options)


def _padded(arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(array) for array in arrays], np.int32)
    padded = np.zeros((len(arrays), lengths.max(), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return padded, lengths
