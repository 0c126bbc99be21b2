"""--unlabelled_files -> clips of training length, none of which holds any dev or test audio."""

import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from deepspeech_tf import console
from deepspeech_tf.console import count, duration, log
from deepspeech_tf.data.audio import fingerprint, reading
from deepspeech_tf.data.audio.pauses import ClipShape, speech_pieces
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.csv import AUDIO_SUFFIXES
from deepspeech_tf.data.manifests.draft import Draft
from deepspeech_tf.data.manifests.index import SampleIndex
from deepspeech_tf.data.manifests.leaks import TrainingData
from deepspeech_tf.data.manifests.listing import probed_set
from deepspeech_tf.data.manifests.probe import Probe, probe_clips
from deepspeech_tf.data.manifests.read import iterate_manifest
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.errors import UserError, explain_os_error

FLAG = "--unlabelled_files"
RATE = 16000  # at which the speech is found, since that comes before any model

_SUFFIXES = (*AUDIO_SUFFIXES, ".aif", ".aiff", ".oga", ".w64", ".caf", ".mov", ".mkv", ".avi", ".mpg", ".mts", ".wmv")
_WHOLE_UP_TO = 1.5  # times the longest transcribed clip
_FAULTS_SHOWN = 5


def list_audio(paths: Sequence[str]) -> SampleIndex:
    """Each recording or row, without its transcript. All the paths that cannot serve are reported together."""
    samples, faults = SampleIndex(), []
    for path in dict.fromkeys(paths):
        try:
            before = len(samples)
            samples.extend(_listed(path))
            if len(samples) == before:
                raise UserError(f"{path} holds no recordings. Check the path, or leave it out.")
        except UserError as error:
            faults.append(f"{FLAG}: {error}")
    if faults:
        raise UserError("\n".join(faults))
    return samples


def _listed(path: str) -> Iterator[Draft]:
    if not os.path.exists(path):
        raise UserError(f"{path} does not exist. Check the path.")
    if os.path.isdir(path):
        yield from (Draft(each, "", FLAG, 0) for each in _recordings_in(path))
    elif _is_audio(path):
        yield Draft(path, "", FLAG, 0)
    else:
        for row in iterate_manifest(path, labelled=False):
            if type(row) is not Sample:
                raise UserError(f"{path} is an SDB, whose clips a CSV of drafts cannot name. Pass their audio files.")
            yield Draft.of(row, "")


def _recordings_in(folder: str) -> list[str]:
    """At any depth. Hidden files, such as the ._NAME.wav that macOS leaves, are no recordings."""
    paths = []
    for parent, folders, names in os.walk(folder, onerror=lambda error: log.warning("%s", explain_os_error(error))):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths += [os.path.join(parent, name) for name in names if not name.startswith(".")]
    recordings = sorted(path for path in paths if path.lower().endswith(_SUFFIXES))
    if others := sorted(set(paths) - set(recordings)):
        log.info(
            "Passing over %s in %s without an audio ending, such as %s.", count(len(others), "file"), folder, others[0]
        )
    return recordings


def _is_audio(path: str) -> bool:
    try:
        reading.require_audio(path)
    except reading.AudioError:
        if path.lower().endswith(_SUFFIXES):
            raise
        return False
    return os.path.isfile(path)  # a pipe can be read only once, which is enough only for a CSV


def speech_of(listed: Sequence[Sample], train: ClipSet, held_out: ClipSet, max_skipped_share: float) -> ClipSet:
    """What there is to draft. `held_out` has the dev and test clips."""
    transcribed = TrainingData().extended(train)
    pieces = _cut(listed, _WHOLE_UP_TO * train.seconds.max(), ClipShape.of(transcribed.clip_shape), max_skipped_share)
    clips = probed_set("unlabelled", pieces, RATE)
    leaked = TrainingData().extended(held_out).covers(clips) | _holds_copy(clips, held_out)
    known = transcribed.covers(clips) & ~leaked
    repeated = ~(leaked | known)
    repeated[np.unique(clips.content_ids, return_index=True)[1]] = False
    reasons = {"hold dev or test audio": leaked, "are in --train_files": known, "repeat others": repeated}
    for reason, found in reasons.items():
        if found.any():
            amount = f"{count(int(found.sum()), 'clip')} ({duration(clips.seconds[found].sum())})"
            log.info("Left out of %s: %s that %s. One is %s.", FLAG, amount, reason, clips.samples[found.argmax()].name)
    clips = clips.select(np.flatnonzero(~(leaked | known | repeated)))
    if not len(clips):
        raise UserError(
            f"{FLAG} holds no speech besides that of the other sets. Name other recordings, or leave it out."
        )
    return clips


def _cut(listed: Sequence[Sample], longest_s: float, shape: ClipShape, max_skipped_share: float) -> SampleIndex:
    """A clip of up to `longest_s` stays whole. The speech of any other is cut into pieces of this `shape`."""

    def pieces(sample: Sample, blocks: Iterable[np.ndarray], offset_s: float) -> Iterator[Sample]:
        for piece in speech_pieces(blocks, RATE, shape):
            # Whole milliseconds, so that a CSV gives back the very same audio.
            start, end = (math.floor(1000 * (offset_s + at / RATE) + 1e-6) / 1000 for at in (piece.start, piece.end))
            start, end = max(start, sample.start or 0), min(end, sample.end or math.inf)
            if start < end:
                yield dataclasses.replace(sample, start=start, end=end)

    clips, faults = SampleIndex(), []
    for sample, probe in console.progress(probe_clips(listed, RATE), "Finding the speech", len(listed), "recordings"):
        try:
            if isinstance(probe, Probe) and probe.num_samples <= longest_s * RATE:
                clips.extend([sample])
            elif isinstance(probe, Probe) and sample.is_segment:
                clips.extend(pieces(sample, [sample.read(RATE).samples], sample.start or 0))
            elif isinstance(probe, Probe) or probe.kind == "too long" or not sample.is_segment:
                clips.extend(pieces(sample, reading.stream_audio(sample.path, RATE), 0))
            else:
                raise reading.AudioError(sample.name, *probe)
        except reading.EndsEarly as error:
            log.warning("%s Only the speech before that is used.", error)
        except reading.AudioError as error:
            faults.append(f"{sample.place}: {error}" if sample.line else str(error))
    if faults:
        shown = "".join(f"\n  {fault}" for fault in faults[:_FAULTS_SHOWN])
        summary = f"{len(faults):,} of {count(len(listed), 'recording')} in {FLAG}"
        if (share := len(faults) / len(listed)) > max_skipped_share:
            fix = f"Mend or remove them, or go on without them: --max_skipped_share {math.ceil(share * 100) / 100:g}"
            raise UserError(f"{summary} cannot be read:{shown}\n{fix}")
        log.warning("Skipped %s:%s", summary, shown)
    return clips


def _holds_copy(clips: ClipSet, held_out: ClipSet) -> np.ndarray:
    """bool [clips]. A dev clip that was cut out of a recording has no content id in common with it, so this listens."""
    known = fingerprint.KnownClips(sample.read(fingerprint.RATE).samples for sample in held_out.samples)
    places = defaultdict(list)
    for sample in console.progress(clips.samples, "Looking for dev and test audio", len(clips)):
        offset_s = sample.start or 0
        for start_s, end_s in known.find(sample.read(fingerprint.RATE).samples):
            places[sample.path].append((offset_s + start_s, offset_s + end_s))

    # A copy may reach into the next piece, by too little to be noticed there.
    def overlaps(sample: Sample) -> bool:
        return any(start < (sample.end or math.inf) and (sample.start or 0) < end for start, end in places[sample.path])

    return np.fromiter(map(overlaps, clips.samples), bool, len(clips))
