"""Train, dev and test sets for a corpus that grows. A clip never changes its set, so scores stay comparable and honest.

The sets take whole groups: speakers, or else recordings. A group's name chooses its set, by a hash. Since a small
corpus needs exceptions to that, each clip's set is also recorded in the output folder, and the record comes first.
"""

import bisect
import hashlib
import json
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from deepspeech_tf import files
from deepspeech_tf.console import count, log
from deepspeech_tf.data.importers.folder import folded
from deepspeech_tf.data.importers.screening import Utterance
from deepspeech_tf.data.manifests.split import HELD_OUT_SHARE, MOST_HELD_OUT, SETS
from deepspeech_tf.errors import UserError

SPLIT_FILE = "split.jsonl"
_VERSION = 1
_HELD_OUT = SETS[1:]
_LEAST_SHARE, _MOST_SHARE = 0.04, 0.25  # of the clips, in each of dev and test


class Clip(NamedTuple):
    recording: str  # its name and size, which stay when the corpus is moved
    middle_s: float
    speaker: str


class Split(NamedTuple):
    sets: dict[str, list[Utterance]]
    record: str  # the content of SPLIT_FILE


def _clip(utterance: Utterance) -> Clip:
    recording = f"{folded(Path(utterance.audio_path).stem)} {os.path.getsize(utterance.audio_path)}"
    return Clip(recording, round((utterance.start or 0) + utterance.duration_s / 2, 2), folded(utterance.speaker))


def read_record(folder: Path) -> dict[Clip, str]:
    path = folder / SPLIT_FILE
    try:
        header, *rows = [*map(json.loads, files.read_lines(path))] if path.is_file() else [{"version": _VERSION}]
        if header["version"] != _VERSION:
            raise ValueError
        return {Clip(str(name), float(time_s), str(who)): SETS[SETS.index(part)] for name, time_s, who, part in rows}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or from a later release. Delete it to make new sets.") from None


def _recorded(clips: Sequence[Clip], lengths_s: Sequence[float], record: Mapping[Clip, str]) -> dict[Clip, str]:
    """The sets of the clips that were imported before, even if their times or their speaker's name were corrected."""
    earlier, speakers, placed = sorted(record), {clip.speaker for clip in record} - {""}, {}
    for clip, length_s in zip(clips, lengths_s, strict=True):
        first = bisect.bisect(earlier, (clip.recording, clip.middle_s - length_s / 2))
        within = earlier[first : bisect.bisect(earlier, (clip.recording, clip.middle_s + length_s / 2))]
        same = [each for each in within if each.speaker in (clip.speaker, "") or clip.speaker not in speakers]
        if same:
            placed[clip] = record[min(same, key=lambda each: abs(each.middle_s - clip.middle_s))]
    return placed


def _hash(group: str) -> float:
    """From 0 to 1."""
    return int.from_bytes(hashlib.sha256(group.encode(errors="replace")).digest()[:6]) / 2**48


def _deal(groups: Mapping[str, list[Clip]], placed: dict[Clip, str], total: int, wanted: Sequence[str]) -> None:
    """Give each new group to train, or to one of the `wanted` sets."""
    sizes = Counter(placed.values())
    least, most = min(_LEAST_SHARE * total, MOST_HELD_OUT / 2), min(_MOST_SHARE * total, MOST_HELD_OUT)
    free = dict.fromkeys(sorted(groups, key=_hash))
    if free and not sizes["train"]:
        del free[max(reversed(free), key=lambda group: len(groups[group]))]

    def take(group: str, name: str) -> None:
        placed.update(dict.fromkeys(groups[group], name))
        sizes[name] += len(groups[group])
        del free[group]

    for group in list(free):
        index = int(_hash(group) / HELD_OUT_SHARE)
        name = _HELD_OUT[index] if index < len(_HELD_OUT) else "train"
        others = [each for each in wanted if each != name and not sizes[each]]
        if name in wanted and sizes[name] + len(groups[group]) <= most and len(free) > len(others):
            take(group, name)
    for name in wanted:
        if free and not sizes[name]:
            take(min(free, key=lambda group: max(most, len(groups[group]))), name)
    for name in wanted:
        for group in list(free):
            if sizes[name] < least and sizes[name] + len(groups[group]) <= most:
                take(group, name)
    placed.update({clip: "train" for clips in groups.values() for clip in clips if clip not in placed})


def _first_of_few(groups: Mapping[str, list[Clip]]) -> dict[Clip, str]:
    """One or two groups cannot fill three sets. Dev and test share the smaller, or take the end of the only one."""
    ranked = sorted(groups.values(), key=lambda clips: (len(clips), clips))
    in_order = sorted(ranked[0])
    if len(ranked) == 2 and len(in_order) > 1:
        size = len(in_order) // 2
        dev, test = in_order[:size], in_order[size:]
    else:
        in_order = [*sorted(ranked[-1]), *(in_order if len(ranked) == 2 else [])]
        size = max(1, min(round(len(in_order) * HELD_OUT_SHARE), MOST_HELD_OUT))
        dev, test = in_order[-2 * size : -size], in_order[-size:]
    rest = {clip: "train" for clips in ranked for clip in clips}
    return rest | dict.fromkeys(dev, "dev") | dict.fromkeys(test, "test")


def _groups(clip: Clip, by_speaker: bool) -> list[str]:
    """The groups that a clip belongs to, from the one that matters most down to the clip alone."""
    speaker = [f"speaker {clip.speaker}"] if by_speaker and clip.speaker else []
    return [*speaker, f"recording {clip.recording}", f"clip {clip.recording} {clip.middle_s} {clip.speaker}"]


def _sets_of_groups(placed: Mapping[Clip, str], by_speaker: bool) -> dict[str, set[str]]:
    sets = defaultdict(set)
    for clip, name in placed.items():
        for group in _groups(clip, by_speaker)[:-1]:
            sets[group].add(name)
    return sets


def _published(clips: Sequence[Clip], parts: Sequence[str], by_speaker: bool) -> dict[Clip, str]:
    """The sets that the corpus came with, if it has some to train on and some to hold out, and keeps those apart."""
    placed = {clip: part for clip, part in zip(clips, parts, strict=True) if part}
    names = set(placed.values())
    if "train" not in names or len(names) < 2:
        return {}
    trained, held_out = (
        {_groups(clip, by_speaker)[0] for clip, name in placed.items() if (name == "train") == is_train}
        for is_train in (True, False)
    )
    if shared := trained & held_out:
        log.warning("The corpus's own sets are not kept, since train shares %s with the others.", min(shared))
        return {}
    log.info("Keeping the sets that the corpus came with: %s.", ", ".join(sorted(names)))
    return {clip: name for clip, name in placed.items() if name != "train" or len(names) == len(SETS)}


def _place_new(
    clips: Sequence[Clip], placed: dict[Clip, str], record: Mapping[Clip, str], by_speaker: bool, wanted: Sequence[str]
) -> None:
    sets_of, groups = _sets_of_groups({**record, **placed}, by_speaker), defaultdict(list)
    for clip in clips:
        if clip in placed:
            continue
        # A group that is in train and in another set has nothing left to keep apart, so a smaller one decides.
        group = next(
            each for each in _groups(clip, by_speaker) if len(sets_of[each]) < 2 or "train" not in sets_of[each]
        )
        if names := sorted(sets_of[group]):
            placed[clip] = names[int(_hash(f"{clip}") * len(names))]
        elif by_speaker and not clip.speaker:
            placed[clip] = "train"
        else:
            groups[group].append(clip)
    if record or set(placed.values()) - {"train"} or len(groups) >= len(SETS):
        _deal(groups, placed, len(clips), wanted)
    elif groups:
        placed.update(_first_of_few(groups))


def _report(placed: Mapping[Clip, str], by_speaker: bool, had_record: bool) -> None:
    sizes, again = Counter(placed.values()), " --resplit makes new sets." if had_record else ""
    in_train, held_out = ([clip for clip in placed if (placed[clip] == "train") == each] for each in (True, False))
    speakers = ({clip.speaker for clip in in_train} & {clip.speaker for clip in held_out}) - {""}
    recordings = {clip.recording for clip in in_train} & {clip.recording for clip in held_out}
    doubt = "so their scores say little about new voices."
    if speakers:
        log.warning("Dev and test share %s with train, %s%s", count(len(speakers), "speaker"), doubt, again)
    elif not by_speaker and recordings:
        log.warning("Dev and test share %s with train, %s%s", count(len(recordings), "recording"), doubt, again)
    elif not by_speaker:
        log.info("The sets share no recording. They may share speakers, %s", doubt)
    elif unnamed := sum(not clip.speaker for clip in in_train):
        log.info("The sets share no named speaker. Train has %s without one.", count(unnamed, "clip"))
    else:
        log.info("Train shares no speaker with dev and test.")
    if sizes["train"] < 0.6 * len(placed) and len(placed) > 20:
        fix = " --share_speakers --resplit keeps only the recordings apart." if by_speaker else again
        log.warning("Only %.0f%% of the clips are left to train on.%s", 100 * sizes["train"] / len(placed), fix)


def split(utterances: Sequence[Utterance], record: Mapping[Clip, str], share_speakers: bool) -> Split:
    """An utterance's `part` is the set that its corpus gives it, if any."""
    clips = [*map(_clip, utterances)]
    if len(set(clips)) < len(SETS) and not record:
        log.warning("With only %s, none is left for dev and test.", count(len(clips), "clip"))
        return Split({"train": list(utterances), "dev": [], "test": []}, "")
    by_speaker = not share_speakers and len({clip.speaker for clip in [*clips, *record]} - {""}) > 1
    published = _published(clips, [each.part for each in utterances], by_speaker)
    placed = published | _recorded(clips, [each.duration_s for each in utterances], record)
    wanted = [name for name in _HELD_OUT if name not in published.values()]
    _place_new(clips, placed, record, by_speaker, wanted)
    _report(placed, by_speaker, bool(record))
    sets: dict[str, list[Utterance]] = {name: [] for name in SETS}
    for utterance, clip in zip(utterances, clips, strict=True):
        sets[placed[clip]].append(utterance)
    rows = [{"version": _VERSION}, *([*clip, name] for clip, name in sorted({**record, **placed}.items()))]
    return Split(sets, "".join(json.dumps(row) + "\n" for row in rows))
