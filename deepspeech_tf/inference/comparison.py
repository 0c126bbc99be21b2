"""Do two models differ? A paired test on the same clips, from fresh results or stored ones."""

import dataclasses
import hashlib
import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from deepspeech_tf import console, files, intervals
from deepspeech_tf.console import count
from deepspeech_tf.data import text
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference import scoring
from deepspeech_tf.inference.details import describe_groups, identity
from deepspeech_tf.inference.scoring import ClipResult, Evaluation

_MAX_RESULTS_CHARACTERS = 500_000_000


@dataclass(frozen=True)
class Results:
    """One model's, on each of its test files."""

    name: str
    sets: Sequence[Evaluation]


@dataclass(frozen=True)
class PairedCounts:
    """All that a paired test needs of one side. A run's record keeps it, so that the report can compare runs."""

    clips_id: str  # equal for tests on the same clips, with the same transcripts and groups
    by: str
    groups: list[int]  # this and the counts have one entry for each clip
    wer_errors: list[int]
    wer_lengths: list[int]
    cer_errors: list[int]
    cer_lengths: list[int]


def paired_counts(clips: Sequence[ClipResult]) -> PairedCounts:
    clips = sorted(clips, key=identity)
    groups = intervals.grouped([clip.speaker for clip in clips])
    listing = json.dumps([[identity(clip)[:2] for clip in clips], groups.of_clip])
    return PairedCounts(
        hashlib.sha256(listing.encode()).hexdigest()[:16],
        groups.by,
        groups.of_clip,
        wer_errors=[clip.word_distance for clip in clips],
        wer_lengths=[clip.word_length for clip in clips],
        cer_errors=[clip.char_distance for clip in clips],
        cer_lengths=[clip.char_length for clip in clips],
    )


def is_results_file(path: str) -> bool:
    """Not a model. --test_output_file may have any name, so a list at the start of a file counts too."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return ".json" in os.path.basename(path).lower() or file.read(1) == b"["


def read_results(path: str) -> Results:
    """Ours of any release, or DeepSpeech's. The errors are counted again from the texts."""
    clips: dict[str, list[ClipResult]] = defaultdict(list)
    facts: dict[str, dict[str, int]] = {}
    try:
        for entry in json.loads(files.read_text(path, _MAX_RESULTS_CHARACTERS)):
            clip, about = _stored_clip(entry), entry.get("set", {})
            if not clip.src:
                raise UserError(f"{path}: {clip.wav_filename} has no transcript in src. Remove it from both results.")
            file = str(about.get("file", "the stored clips"))
            clips[file].append(clip)
            facts[file] = {key: int(about.get(key, 0)) for key in ("left_out", "seen_by_scorer")}
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno} is cut short or not JSON. Run `evaluate` again.") from None
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        clips.clear()
    if not clips:
        raise UserError(
            f"{path} is not what --test_output_file writes: a list of clips, each with wav_filename, src and res."
        )
    return Results(
        path,
        [Evaluation(file, own, facts[file]["left_out"], facts[file]["seen_by_scorer"]) for file, own in clips.items()],
    )


def _stored_clip(entry: dict[str, Any]) -> ClipResult:
    reference, result = text.clean(entry["src"]), text.clean(entry["res"])
    clip = scoring.score_clip(str(entry["wav_filename"]), reference, result, math.nan, bool(entry.get("trained_on")))
    return dataclasses.replace(clip, speaker=str(entry.get("speaker") or ""), audio_id=str(entry.get("audio_id") or ""))


def _names(evaluation: Evaluation) -> Counter[str]:
    return Counter(identity(clip)[0] for clip in evaluation.clips)


def _nearest(evaluation: Evaluation, others: Sequence[Evaluation]) -> Evaluation:
    """The set with the most of the same clips."""
    own = {identity(clip)[:2] for clip in evaluation.clips}
    return min(others, key=lambda other: (-len(own & (its := {identity(clip)[:2] for clip in other.clips})), len(its)))


def compare(first: Results, second: Results) -> str:
    """A table and a verdict for each test file of the side that has fewer."""
    if len(first.sets) <= len(second.sets):
        pairs = [(each, _nearest(each, second.sets)) for each in first.sets]
    else:
        pairs = [(_nearest(each, first.sets), each) for each in second.sets]
    return "\n\n".join("\n".join(_compared((first.name, second.name), pair)) for pair in pairs)


def _require_same_clips(names: tuple[str, str], sets: tuple[Evaluation, Evaluation]) -> None:
    causes = []
    for name, one, other in zip(names, sets, sets[::-1], strict=True):
        if only := _names(one) - _names(other):
            causes.append(f"  Only {name} has {count(only.total(), 'clip')} of {one.file}, such as {min(only)}.")
    if causes:
        left_out = [
            f"  The test of {name} left out {count(each.left_out, 'clip')} that it was trained on."
            for name, each in zip(names, sets, strict=True)
            if each.left_out
        ]
        heading = f"{names[0]} and {names[1]} were tested on different clips, so they cannot be compared."
        fix = "Test both on the same --test_files, without any clip that one of them skips."
        raise UserError("\n".join([heading, *causes, *left_out, fix]))


def _require_same_transcripts(names: tuple[str, str], pairs: Sequence[tuple[ClipResult, ClipResult]]) -> None:
    if differing := [(one, other) for one, other in pairs if one.src != other.src]:
        one, other = differing[0]
        raise UserError(
            f"{names[0]} and {names[1]} were tested on different transcripts for {count(len(differing), 'clip')}, so "
            f'they cannot be compared. {identity(one)[0]} is "{one.src}" in one, and "{other.src}" in the other. '
            "Test both on the same text. --normalize_text fits it to each alphabet, so normalise the CSV instead."
        )


def _compared(names: tuple[str, str], sets: tuple[Evaluation, Evaluation]) -> Iterator[str]:
    _require_same_clips(names, sets)
    pairs = list(zip(sorted(sets[0].clips, key=identity), sorted(sets[1].clips, key=identity), strict=True))
    _require_same_transcripts(names, pairs)
    speakers = [one.speaker or other.speaker for one, other in pairs]  # older results name none
    sides = [
        [dataclasses.replace(clip, speaker=speaker) for clip, speaker in zip(side, speakers, strict=True)]
        for side in zip(*pairs, strict=True)
    ]
    first, second = (vars(paired_counts(side)) for side in sides)
    rows: list[tuple[str, ...]] = [("", *names, "Difference", "95% interval", "p", "")]
    for key in ("wer", "cer") if sets[0].has_words else ("cer",):
        errors, lengths = f"{key}_errors", f"{key}_lengths"
        difference = intervals.difference(first[errors], second[errors], first[lengths], first["groups"])
        if not difference:
            raise UserError(f"A paired test takes at least {intervals.MIN_GROUPS} clips, and there are {len(pairs)}.")
        rates = (f"{getattr(each, key):.1%}" for each in sets)
        rows.append((key.upper(), *rates, *difference.cells(), difference.verdict(*names)))
    yield f"Paired test on {sets[0].file} ({count(len(pairs), 'clip')})"
    yield console.table(rows, right=range(1, 6))
    yield console.wrap(
        f"Differences are in percentage points. {describe_groups(sides[0], intervals.grouped(speakers))}"
    )
    if other_audio := sum(bool(a.audio_id and b.audio_id) and a.audio_id != b.audio_id for a, b in pairs):
        yield f"The audio differs in {count(other_audio, 'clip')} of the same name, which may explain any difference."
    for name, each in zip(names, sets, strict=True):
        yield from (f"{name}: {caveat}" for caveat in scoring.caveats(scoring.facts(each)))
