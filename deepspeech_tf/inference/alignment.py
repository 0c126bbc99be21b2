"""Lines of text and the letters that a network heard -> each line's times, or the reason why it has none."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import regex

from deepspeech_tf.config.data import TextOptions
from deepspeech_tf.data import text
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.data.spelling import TextRules, evenly_sampled
from deepspeech_tf.decoding.spacing import UNSPACED
from deepspeech_tf.inference.align_search import ANY, Heard, Placement, place
from deepspeech_tf.inference.align_text import Line
from deepspeech_tf.inference.transcript import Word

# Of text that is left out.
NOT_FOUND = "not found in the recording"
NO_LETTERS = "no letters that the model knows"
DRAFT = "a model's draft that nobody has corrected (if you found it right: --text_checked)"
# Of text with times, which is no clip to train on.
DIFFERS = "text and speech differ by several words"
UNSPELT = "digits or symbols. Write them out as spoken, or if they are letters, name them in --keep_characters"
UNINTELLIGIBLE = "speech is marked as unintelligible"
# Of times without text.
UNTRANSCRIBED = "speech without text"

# An annotation with spaces in it is one word, and so is each character of a script that has no spaces.
_WORD = regex.compile(
    rf"(?={UNSPACED.pattern})\X|(?:[\[<{{][^\]>}}]{{1,200}}[\]>}}]|(?!{UNSPACED.pattern})[^ ]){{1,60}}"
)
_LETTERS_PER_SIGN = 8  # the most that a digit or symbol is read as
_LONGEST_PART, _PART = 250, 100  # labels. A longer sentence is sought in parts, so that a fault costs only one of them
_STRAY_LETTERS = 4  # more than these between two lines are speech without text
_LISTED_LETTERS = 10  # of such speech, the least that is worth a mention
_WORST_STRETCH = -15  # the score of a stretch within a line, at which text and speech differ
_SOLID = 100  # the score of a series of lines that chance does not reach
_SERIES_LETTERS = 150  # the most speech without text that a series may have in one place
_PAUSE_S = 0.25
_LEAD_S, _TAIL_S = 0.3, 0.35  # a network emits a letter at one moment of its sound
_BEYOND_SPEECH_S = 0.1  # how far a margin may reach into what was taken for silence


@dataclass(frozen=True)
class Passage:
    """A line, or a part of one that was too long or only partly spoken. `problem` is one of the reasons above."""

    line: int  # its number in the file, or 0
    text: str  # as the user wrote it
    start_s: float = 0.0
    end_s: float = 0.0
    problem: str = ""
    transcript: str = ""  # as a model spells it
    heard: str = ""
    words: tuple[Word, ...] = ()
    speaker: str = ""


@dataclass(frozen=True)
class Alignment:
    passages: list[Passage]  # in order
    text_share: float  # of the text's letters, those that were placed
    speech_share: float  # of the heard letters, those that a line covers
    is_solid: bool  # whether most placed lines lie in long series, which proves the text right even if shares are low
    unknown_letters: Counter[str]  # in the transcripts to train on, those that the alphabet lacks
    notes: list[str]  # on what the text rules changed

    @property
    def placed(self) -> list[Passage]:
        return [each for each in self.passages if each.words]


@dataclass(slots=True)
class _Token:
    """A written word, with the punctuation and annotations around it."""

    line: Line
    begin: int  # in the line's text
    end: int
    labels: list[int]
    letters: list[int] = field(default_factory=list)  # the heard ones that it took
    scores: list[float] = field(default_factory=list)  # of its labels


def align(lines: Sequence[Line], heard: Heard, alphabet: Alphabet, options: TextOptions, longest_s: float) -> Alignment:
    """No passage is longer than `longest_s`, if it can be cut between words."""
    speller = _Speller(alphabet, options, [line.text for line in evenly_sampled(lines)])
    parts = [part for line in lines for part in _parts(speller.tokens(line))]
    labels = [np.array([label for token in part for label in token.labels], np.int64) for part in parts]
    placements = place(labels, heard)
    solid = _in_solid_series(placements)
    placements = _without_chance_matches(placements, solid, labels)
    for index, placement in placements.items():
        letters, scores = iter(placement.letters.tolist()), iter(placement.scores.tolist())
        for token in parts[index]:
            token.letters = [letter for letter in itertools.islice(letters, len(token.labels)) if letter >= 0]
            token.scores = list(itertools.islice(scores, len(token.labels)))

    clips = [clip for run in _runs(parts) for clip in _cut(run, heard, longest_s - _LEAD_S - _TAIL_S)]
    spans = _spans([_letters(clip) for clip in clips if _letters(clip)], heard.gaps_s)
    passages = list(_passages(clips, spans, heard, speller))
    trainable = (each.transcript for each in passages if not each.problem)
    return Alignment(
        passages,
        text_share=sum(len(token.scores) for part in parts for token in part) / max(1, sum(map(len, labels))),
        speech_share=sum(map(len, spans)) / max(1, len(heard.letters)),
        is_solid=len(solid) > len(placements) / 2,
        unknown_letters=Counter(letter for each in trainable for letter in alphabet.spell(each)[1]),
        notes=speller.rules.notes(),
    )


class _Speller:
    """Written text -> labels to seek, and transcripts to train on."""

    def __init__(self, alphabet: Alphabet, options: TextOptions, sample: Sequence[str]) -> None:
        self.alphabet, self._keep = alphabet, options.keep_characters
        options = replace(options, normalize_text=True)
        self.rules = TextRules(options, alphabet.labels, sample=sample)
        self._word_rules = TextRules(options, alphabet.labels, sample=sample)  # so that no change is counted twice

    def tokens(self, line: Line) -> list[_Token]:
        """At least one, and together the whole line."""
        tokens = [_Token(line, 0, 0, [])]
        for word in _WORD.finditer(line.text):
            if (labels := self._labels(self._word_rules.apply(word[0]))) and tokens[-1].labels:
                tokens.append(_Token(line, word.start(), 0, []))
            tokens[-1].end = word.end()
            tokens[-1].labels += labels
        return tokens

    def _labels(self, word: str) -> list[int]:
        labels, unknown = self.alphabet.spell(word)
        if unknown or self._unspelt(word):
            labels = [label for character in word for label in self._nearest_labels(character)]
        return [label for label in labels if label != self.alphabet.space]

    def _nearest_labels(self, character: str) -> list[int]:
        if self._unspelt(character):
            return [ANY] * _LETTERS_PER_SIGN
        bare = unicodedata.normalize("NFD", character)[0]
        return self.alphabet.spell(character)[0] or self.alphabet.spell(bare)[0] or [ANY] * character.isalnum()

    def _unspelt(self, spelt: str) -> list[str]:
        return [sign for sign in text.unspelt(spelt) if sign not in self._keep and sign not in self.alphabet.labels]

    def problem(self, written: str, transcript: str) -> str:
        if self.rules.is_unintelligible(written):
            return UNINTELLIGIBLE
        return UNSPELT if self._unspelt(transcript) else ""


def _parts(tokens: list[_Token]) -> list[list[_Token]]:
    ends = list(itertools.accumulate(len(token.labels) for token in tokens))
    if ends[-1] <= _LONGEST_PART:
        return [tokens]
    size = ends[-1] / round(ends[-1] / _PART)
    groups = itertools.groupby(zip(tokens, ends, strict=True), lambda pair: (pair[1] - 1) // size)
    return [[token for token, _ in group] for _, group in groups]


def _in_solid_series(placements: dict[int, Placement]) -> set[int]:
    """The lines that follow each other in both text and speech for long, with at most one left out in any place."""
    series: list[list[int]] = []
    before, stop = 0, 0
    for index, placement in placements.items():
        between = placement.span.start - stop
        if not series or index - before - 1 + (between > _STRAY_LETTERS) > 1 or between > _SERIES_LETTERS:
            series.append([])
        series[-1].append(index)
        before, stop = index, placement.span.stop
    return {index for each in series if sum(placements[i].scores.sum() for i in each) >= _SOLID for index in each}


def _without_chance_matches(
    placements: dict[int, Placement], solid: set[int], labels: Sequence[np.ndarray]
) -> dict[int, Placement]:
    """Pages of unspoken text hold lines that resemble any speech. So a lone line must fit as well as the others do."""
    if not solid:
        return placements
    fits = {index: each.scores[labels[index] != ANY].mean() for index, each in placements.items()}
    least = np.quantile([fits[index] for index in solid], 0.05) - 0.1
    return {index: each for index, each in placements.items() if index in solid or fits[index] >= least}


def _letters(tokens: Sequence[_Token]) -> range:
    taken = [letter for token in tokens for letter in token.letters]
    return range(taken[0], taken[-1] + 1) if taken else range(0)


def _runs(parts: Sequence[list[_Token]]) -> list[list[_Token]]:
    """Join the parts of a line again, where they follow each other in the speech, or are all missing from it."""
    runs: list[list[_Token]] = []
    line, before = None, range(0)
    for part in parts:
        letters = _letters(part)
        if part[0].line is line and bool(letters) == bool(before) and letters.start - before.stop <= _STRAY_LETTERS:
            runs[-1] += part
        else:
            runs.append(list(part))
        line, before = part[0].line, letters
    return runs


def _cut(run: list[_Token], heard: Heard, longest_s: float) -> Iterator[list[_Token]]:
    """Into clips of at most `longest_s`, at the longest pauses that leave no very short one."""
    timed = [index for index, token in enumerate(run) if token.letters]
    starts = heard.start_s[[run[index].letters[0] for index in timed]]
    ends = heard.end_s[[run[index].letters[-1] for index in timed]]
    first, begin = 0, 0  # of the next clip, in `timed` and in `run`
    while first < len(timed) - 1 and ends[-1] - starts[first] > longest_s:
        cuts = np.arange(first + 1, max(first + 1, np.searchsorted(ends, starts[first] + longest_s, "right")) + 1)
        shorter_side_s = np.minimum(ends[cuts - 1] - starts[first], ends[-1] - starts[cuts])
        first = cuts[np.argmax((starts[cuts] - ends[cuts - 1]) * np.minimum(shorter_side_s, longest_s / 4))]
        yield run[begin : timed[first]]
        begin = timed[first]
    yield run[begin:]


def _spans(taken: Sequence[range], gaps_s: np.ndarray) -> list[range]:
    """Add to each clip the few letters that lie between it and a pause or the next clip: they are misheard edges."""
    bounds = [0, *(bound for letters in taken for bound in (letters.start, letters.stop)), len(gaps_s) - 1]
    for index in range(0, len(bounds), 2):
        stop, start = bounds[index : index + 2]
        between = gaps_s[stop : start + 1]
        pauses = np.flatnonzero(between >= _PAUSE_S)
        if not len(pauses) and start - stop <= _STRAY_LETTERS:
            pauses = np.array([between.argmax()])
        if len(pauses) and pauses[0] <= _STRAY_LETTERS:
            bounds[index] = stop + pauses[0]
        if len(pauses) and start - stop - pauses[-1] <= _STRAY_LETTERS:
            bounds[index + 1] = stop + pauses[-1]
    return list(map(range, bounds[1:-1:2], bounds[2::2]))


def _passages(
    clips: Sequence[list[_Token]], spans: Sequence[range], heard: Heard, speller: _Speller
) -> Iterator[Passage]:
    # No margin reaches beyond the middle of a gap.
    limits_s = np.concatenate([[0], (heard.end_s[:-1] + heard.start_s[1:]) / 2, [heard.pieces_s.max(initial=0)]])

    def timed(passage: Passage, span: range) -> Passage:
        first, last = span.start, span.stop - 1
        pieces_s = heard.pieces_s[np.searchsorted(heard.pieces_s[:, 0], heard.start_s[[first, last]], "right") - 1]
        start_s = max(heard.start_s[first] - _LEAD_S, limits_s[first], pieces_s[0, 0] - _BEYOND_SPEECH_S)
        end_s = min(heard.end_s[last] + _TAIL_S, limits_s[last + 1], pieces_s[1, 1] + _BEYOND_SPEECH_S)
        said = heard.text(span, speller.alphabet)
        return replace(passage, start_s=round(float(start_s), 3), end_s=round(float(end_s), 3), heard=said)

    def untranscribed(span: range) -> list[Passage]:
        return [timed(Passage(0, "", problem=UNTRANSCRIBED), span)] if len(span) >= _LISTED_LETTERS else []

    remaining, covered = iter(spans), 0
    for clip in clips:
        line = clip[0].line
        passage = Passage(line.number, line.text[clip[0].begin : clip[-1].end], speaker=line.speaker)
        if not _letters(clip):
            has_letters = any(label != ANY for token in clip for label in token.labels)
            yield replace(passage, problem=NOT_FOUND if has_letters else NO_LETTERS)
            continue
        span = next(remaining)
        yield from untranscribed(range(covered, span.start))
        covered, transcript = span.stop, speller.rules.apply(passage.text)
        problem = speller.problem(passage.text, transcript) or (DIFFERS if _differs(clip) else "")
        if line.is_draft:
            yield timed(replace(passage, problem=DRAFT), span)
        else:
            yield timed(replace(passage, problem=problem, transcript=transcript, words=_words(clip, heard)), span)
    yield from untranscribed(range(covered, len(heard.letters)))


def _differs(clip: Sequence[_Token]) -> bool:
    totals = np.cumsum([0, *(score for token in clip for score in token.scores)])
    return bool((totals - np.maximum.accumulate(totals)).min() < _WORST_STRETCH)


def _words(clip: Sequence[_Token], heard: Heard) -> tuple[Word, ...]:
    """A word of which nothing was heard gets no length, and lies where the one before it ends."""
    words, end_s = [], heard.start_s[_letters(clip).start]
    for token in clip:
        start_s = heard.start_s[token.letters[0]] if token.letters else end_s
        end_s = heard.end_s[token.letters[-1]] if token.letters else end_s
        agreement = max(0.0, (1 + sum(token.scores) / len(token.scores)) / 2)
        written = token.line.text[token.begin : token.end]
        words.append(Word(written, round(float(start_s), 3), round(float(end_s), 3), round(agreement, 3)))
    return tuple(words)
