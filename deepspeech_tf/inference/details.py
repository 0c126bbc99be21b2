"""What a test says beyond its two rates: intervals, kinds of error, speakers, unseen words, tones and confusions."""

import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import regex
from rapidfuzz.distance import Levenshtein

from deepspeech_tf import console, intervals
from deepspeech_tf.console import count
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.data.tones import ToneMarks

if TYPE_CHECKING:
    from deepspeech_tf.inference.scoring import ClipResult

_CONFUSIONS_KEPT = 10
_SPEAKERS_PRINTED = 30
_SPEAKER_WIDTH = 32  # Common Voice's names have 128 characters

Split = Callable[[str], Sequence[str]]  # a text -> its words, characters or labels
Edit = tuple[str, str]  # what was said and what was written. One is empty in a deletion or an insertion


@dataclass(frozen=True)
class Rate:
    name: str
    value: float
    interval: tuple[float, float] | None  # of 95%. None if the set is too small
    substitutions: int
    deletions: int
    insertions: int
    length: int  # of the references


@dataclass(frozen=True)
class SpeakerResult:
    speaker: str
    clips: int
    words: int
    wer: float
    cer: float


@dataclass(frozen=True)
class Confusion:
    src: str  # empty in an insertion
    res: str  # empty in a deletion
    count: int


@dataclass(frozen=True)
class Details:
    """docs/scores.md lists the keys of `rates` and `confusions`."""

    rates: dict[str, Rate]
    intervals_by: str  # "speaker" or "clip"
    speakers: list[SpeakerResult]  # the worst first. Empty if no clip names one
    confusions: dict[str, list[Confusion]]  # the commonest first
    remarks: list[str]  # how to read the rates


@dataclass(frozen=True)
class _Aligned:
    """The references and the results, as words, characters or labels."""

    lengths: list[int]  # of each reference
    edits: list[list[Edit]]  # of each clip

    def rate(self, name: str, groups: intervals.Groups) -> Rate:
        edits, length = [edit for clip in self.edits for edit in clip], sum(self.lengths)
        deletions, insertions = sum(not res for _, res in edits), sum(not src for src, _ in edits)
        interval = intervals.interval([len(clip) for clip in self.edits], self.lengths, groups.of_clip)
        substitutions = len(edits) - deletions - insertions
        return Rate(name, len(edits) / max(1, length), interval, substitutions, deletions, insertions, length)


def _align(references: Sequence[str], results: Sequence[str], split: Split) -> _Aligned:
    lengths, edits = [], []
    for said, written in zip(map(split, references), map(split, results), strict=True):
        lengths.append(len(said))
        edits.append(
            [
                (
                    "" if edit.tag == "insert" else said[edit.src_pos],
                    "" if edit.tag == "delete" else written[edit.dest_pos],
                )
                for edit in Levenshtein.editops(said, written)
            ]
        )
    return _Aligned(lengths, edits)


def _confusions(
    references: Sequence[str], results: Sequence[str], split: Split, separator: str = ""
) -> list[Confusion]:
    """Where a wrong stretch changes its length, nothing says which piece became which, so it counts as a whole."""
    counts: Counter[Edit] = Counter()
    for said, written in zip(map(split, references), map(split, results), strict=True):
        for is_right, group in itertools.groupby(Levenshtein.opcodes(said, written), lambda each: each.tag == "equal"):
            if not is_right:
                edits = list(group)
                src, res = (
                    said[edits[0].src_start : edits[-1].src_end],
                    written[edits[0].dest_start : edits[-1].dest_end],
                )
                whole = (separator.join(src), separator.join(res))
                counts.update(zip(src, res, strict=True) if len(src) == len(res) else [whole])
    commonest = sorted(counts, key=lambda edit: (-counts[edit], len("".join(edit))))[:_CONFUSIONS_KEPT]
    return [Confusion(*edit, counts[edit]) for edit in commonest]


def identity(clip: "ClipResult") -> tuple[str, str, str]:
    """Puts the clips of two tests into one order, even if the corpus has moved in between."""
    return os.path.basename(clip.wav_filename), clip.src, clip.wav_filename


def detail(
    clips: Sequence["ClipResult"],
    alphabet: Alphabet,
    has_words: bool,
    unseen_words: Collection[str] | None,
    greedy_texts: Sequence[str] = (),
) -> Details:
    """`unseen_words` is None if the training words are unknown. `greedy_texts` has one for each clip, or none."""
    order = sorted(range(len(clips)), key=lambda index: identity(clips[index]))  # so the CSV's order changes nothing
    clips = [clips[index] for index in order]
    references, results = [clip.src for clip in clips], [clip.res for clip in clips]
    groups = intervals.grouped([clip.speaker for clip in clips])
    remarks = [describe_groups(clips, groups)]
    splits: dict[str, Split] = {"wer": str.split, "cer": list}
    aligned = {key: _align(references, results, split) for key, split in splits.items()}
    rates = {key: aligned[key].rate(key.upper(), groups) for key in (("wer", "cer") if has_words else ("cer", "wer"))}
    confusions = {"words": _confusions(references, results, str.split, " ")} if has_words else {}
    if not has_words:
        del splits["wer"]

    if greedy_texts:
        for key, split in splits.items():
            greedy = _align(references, [greedy_texts[index] for index in order], split)
            rates[f"greedy_{key}"] = greedy.rate(f"{key.upper()}, greedy decoding", groups)

    if any(len(label) > 1 for label in alphabet.labels):
        split = functools.partial(_labels, alphabet)
        rates["label"] = _align(references, results, split).rate("Label error rate", groups)
        confusions["labels"] = _confusions(references, results, split, " ")
        remarks.append("The label error rate counts each label of the alphabet once, and spaces not at all.")
    else:
        confusions["characters"] = _confusions(references, results, regex.compile(r"\X").findall)

    if tones := ToneMarks(references):
        bare = [list(map(tones.remove, texts)) for texts in (references, results)]
        for key, split in splits.items():
            name = f"{key.upper()} without {tones.name}"
            rates[f"{key}_without_tones"] = _align(bare[0], bare[1], split).rate(name, groups)
        remarks.append(tones.describe())

    if has_words:
        if unseen_words:
            rates["unseen_words"] = _only(unseen_words, references, aligned["wer"]).rate("Unseen words wrong", groups)
        remarks.append(_describe_unseen(unseen_words, rates))
    return Details(rates, groups.by, _speakers(clips, has_words), confusions, remarks)


def _labels(alphabet: Alphabet, text: str) -> list[str]:
    return [alphabet.labels[label] for label in alphabet.spell(text)[0] if label != alphabet.space]


def _only(words: Collection[str], references: Sequence[str], aligned: _Aligned) -> _Aligned:
    """An insertion belongs to no word of the reference, so none is left."""
    lengths = [sum(word in words for word in reference.split()) for reference in references]
    return _Aligned(lengths, [[edit for edit in clip if edit[0] in words] for clip in aligned.edits])


def _describe_unseen(unseen_words: Collection[str] | None, rates: dict[str, Rate]) -> str:
    if unseen_words is None:
        return "The rate on unseen words is unknown, since this checkpoint does not record its training words."
    if not unseen_words:
        return "There are no unseen words: the training transcripts have every one."
    share = rates["unseen_words"].length / rates["wer"].length
    return f"Unseen words, which no training transcript has, are {share:.1%} of this text."


def describe_groups(clips: Sequence["ClipResult"], groups: intervals.Groups) -> str:
    speakers, unnamed = len({clip.speaker for clip in clips}), sum(not clip.speaker for clip in clips)
    if len(clips) < intervals.MIN_GROUPS:
        return f"An interval takes at least {intervals.MIN_GROUPS} clips."
    if groups.by == "speaker":
        return f"Intervals are a bootstrap by speaker ({speakers:,} of them), so they allow for new speakers."
    if unnamed == len(clips):
        why = "the clips name no speakers"
    elif unnamed:
        why = f"the speaker is missing for {count(unnamed, 'clip')}"
    else:
        why = f"the set has only {count(speakers, 'speaker')}"
    return f"Intervals are a bootstrap by clip, since {why}. They hold for these voices, and not for new ones."


def _speakers(clips: Sequence["ClipResult"], has_words: bool) -> list[SpeakerResult]:
    if not any(clip.speaker for clip in clips):
        return []
    own: dict[str, list[ClipResult]] = defaultdict(list)
    for clip in clips:
        own[clip.speaker].append(clip)
    results = []
    for speaker, spoken in own.items():
        words = sum(clip.word_length for clip in spoken)
        wer = sum(clip.word_distance for clip in spoken) / words
        cer = sum(clip.char_distance for clip in spoken) / sum(clip.char_length for clip in spoken)
        results.append(SpeakerResult(speaker, len(spoken), words, wer, cer))
    return sorted(results, key=lambda each: (-each.wer if has_words else 0, -each.cer, each.speaker))


def _rate_rows(details: Details) -> Iterator[Sequence[str]]:
    yield ("", "Rate", "95% interval", "Substituted", "Deleted", "Inserted", "Out of")
    for rate in details.rates.values():
        interval = "{:.1%} to {:.1%}".format(*rate.interval) if rate.interval else "too few"
        counts = (rate.substitutions, rate.deletions, rate.insertions, rate.length)
        yield (rate.name, f"{rate.value:.1%}", interval, *(f"{each:,}" for each in counts))


def _speaker_rows(details: Details) -> Iterator[Sequence[str]]:
    yield ("Speaker", "Clips", "Words", "WER", "CER")
    for each in details.speakers[:_SPEAKERS_PRINTED]:
        name = each.speaker[:_SPEAKER_WIDTH] or "(not named)"
        yield (name, f"{each.clips:,}", f"{each.words:,}", f"{each.wer:.1%}", f"{each.cer:.1%}")


def _shown(piece: str) -> str:
    if piece in ("", " "):
        return "(space)" if piece else "(nothing)"
    return f'"{piece}"' if piece != piece.strip() else piece


def format_details(details: Details) -> str:
    parts = [console.table(_rate_rows(details), right=range(1, 7)), *(console.wrap(each) for each in details.remarks)]
    if details.speakers:
        parts += ["", console.table(_speaker_rows(details), right=range(1, 5))]
    if (rest := len(details.speakers) - _SPEAKERS_PRINTED) > 0:
        parts.append(f"And {rest:,} more, whose rates are no worse. --test_output_file has them all.")
    columns = [
        [f"Confused {kind}", *(f"{each.count:>4}  {_shown(each.src)} -> {_shown(each.res)}" for each in confusions)]
        for kind, confusions in details.confusions.items()
        if confusions
    ]
    if columns:
        parts += ["", console.table(itertools.zip_longest(*columns, fillvalue=""))]
    return "\n".join(parts)
