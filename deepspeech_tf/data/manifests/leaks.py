"""What a model was trained on, and which dev and test clips repeat it. Clips are known by their content."""

import dataclasses
import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from deepspeech_tf.console import count, log
from deepspeech_tf.data.audio.bandwidth import typical_hz
from deepspeech_tf.data.manifests.corpus import ClipSet, Corpus
from deepspeech_tf.data.manifests.draft import Draft
from deepspeech_tf.data.manifests.probe import Probe, probe_clips
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.data.manifests.shape import measure_shape

_SEGMENT = np.dtype([("recording", "<u8"), ("start", "<f4"), ("end", "<f4")])
_HARMLESS_OVERLAP_S = 0.1  # neighbouring segments often share a little of the pause between them
_OPENING_S = 120.0  # a recording too long to be a clip is known by this much of it, which outlasts a jingle
_PROBE_RATE = 16000


@dataclass(frozen=True)
class TrainingData:
    """All that a model has heard, through resuming and fine-tuning. Empty if its file does not say.

    It takes 12 bytes for a clip, 16 more for a segment, and 4 for each distinct word.
    """

    latest: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # content ids of the latest training set
    earlier: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # and of all other clips
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))  # the latest set's `_row_key`s
    segments: np.ndarray = field(default_factory=lambda: np.zeros(0, _SEGMENT))  # sorted
    bandwidth_hz: float | None = None  # typical of the latest set
    words: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))  # the `_word_key`s of all transcripts
    clip_shape: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the latest set's `pauses.ClipShape`

    @property
    def known(self) -> bool:
        return bool(len(self.latest))

    def extended(self, clips: ClipSet, trim_silence: bool = False) -> "TrainingData":
        """With `clips` as the latest training set. Drafts among them count as heard, and for nothing else."""
        own = clips.select(np.flatnonzero([not isinstance(sample, Draft) for sample in clips.samples]))
        latest = np.unique(own.content_ids)
        words = {word for sample in own.samples for word in sample.transcript.split()}
        return TrainingData(
            latest=latest,
            earlier=np.setdiff1d(np.concatenate([self.latest, self.earlier, clips.content_ids]), latest),
            rows=np.unique(np.fromiter(map(_row_key, own.samples, own.seconds.tolist()), np.uint32)),
            segments=np.unique(np.concatenate([self.segments, _segments(clips)[1]])),
            bandwidth_hz=typical_hz(clips.bandwidth_hz),
            words=np.union1d(self.words, np.fromiter(map(_word_key, words), np.uint32)),
            clip_shape=np.array(measure_shape(own, trim_silence)),
        )

    def without_words(self) -> "TrainingData":
        """For data that was pieced together from files, whose text may not be what the model was taught."""
        return dataclasses.replace(self, words=self.words[:0])

    def unseen_words(self, transcripts: Iterable[str]) -> set[str] | None:
        """The words of `transcripts` that no training transcript has. None if the training words are unknown."""
        if not len(self.words):
            return None
        seen = set(self.words.tolist())
        return {word for transcript in transcripts for word in transcript.split() if _word_key(word) not in seen}

    def shared_with(self, other: "TrainingData") -> int:
        """How many clips the two latest sets have in common.

        A clip that was converted, or decoded by another FFmpeg, has new samples but keeps its name, text and length.
        """
        return max(int(np.isin(self.latest, other.latest).sum()), int(np.isin(self.rows, other.rows).sum()))

    def covers(self, clips: ClipSet) -> np.ndarray:
        """bool [clips]: is it a copy of a training clip, or does it overlap one in the same recording?"""
        if not self.known:
            return np.zeros(len(clips), bool)
        heard, recordings = np.concatenate([self.latest, self.earlier]), self.segments["recording"].copy()
        covered = np.isin(clips.content_ids, np.concatenate([heard, recordings]))
        indices, segments = _segments(clips)
        covered[indices] |= np.isin(segments["recording"], heard)
        firsts, lasts = (np.searchsorted(recordings, segments["recording"], side) for side in ("left", "right"))
        for index, segment, first, last in zip(indices, segments, firsts, lasts, strict=True):
            trained = self.segments[first:last]
            overlap_s = np.minimum(trained["end"], segment["end"]) - np.maximum(trained["start"], segment["start"])
            covered[index] |= (overlap_s > _HARMLESS_OVERLAP_S).any()
        return covered


def _word_key(word: str) -> int:
    """A checksum, so that a checkpoint holds no text of the corpus."""
    return zlib.crc32(word.encode(errors="replace"))


def _row_key(sample: Sample, seconds: float) -> int:
    stem = os.path.basename(sample.path).rpartition(".")[0]
    return zlib.crc32(f"{stem}\n{sample.transcript}\n{seconds:.1f}".encode(errors="replace"))


def _segments(clips: ClipSet) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the clips that are parts of a recording, and where each of them lies."""
    parts = [(index, each.path, each.start or 0.0) for index, each in enumerate(clips.samples) if each.is_segment]
    ids = _recording_ids(list({path for _, path, _ in parts}))
    places = [(ids[path], start, start + clips.seconds[index]) for index, path, start in parts]
    return np.array([index for index, _, _ in parts], int), np.array(places, _SEGMENT)


def _recording_ids(paths: Sequence[str]) -> dict[str, int]:
    """The content id of each whole file, as if it were a clip. Failing that, of its opening, or else of its name."""
    ids: dict[str, int] = {}
    for end in (None, _OPENING_S):
        if samples := [Sample(path, "", "", 0, end=end) for path in paths if path not in ids]:
            probes = probe_clips(samples, _PROBE_RATE)
            ids |= {sample.path: probe.content_id for sample, probe in probes if isinstance(probe, Probe)}
    return {path: ids.get(path) or zlib.crc32(os.fsencode(os.path.realpath(path))) for path in paths}


def find(corpus: Corpus, trained_on: TrainingData) -> list[list[int]]:
    """For each set, the clips that the model is trained on. --metrics_files decide nothing, so they may hold any."""
    return [
        np.flatnonzero(trained_on.covers(clips)).tolist() if clips.role in ("dev", "test") else []
        for clips in corpus.sets
    ]


def leave_out(corpus: Corpus, leaked: Sequence[Sequence[int]]) -> Corpus:
    """Without the clips that `find` returned. A set that has no others stays whole, and its results are labelled."""
    sets = []
    for clips, indices in zip(corpus.sets, leaked, strict=True):
        if len(indices) == len(clips):
            log.warning(
                "The model is trained on every clip of the %s set %s, so its scores say nothing about new speech.",
                clips.role,
                clips.name,
            )
        elif indices:
            log.warning(
                "Left out %s of the %s of the %s set %s, since the model is trained on the same audio. One is %s: %s.",
                f"{len(indices):,}",
                count(len(clips), "clip"),
                clips.role,
                clips.name,
                clips.samples[indices[0]].place,
                clips.samples[indices[0]].name,
            )
            clips = dataclasses.replace(clips.select(np.delete(np.arange(len(clips)), indices)), left_out=len(indices))
        sets.append(clips)
    return Corpus(sets)
