"""Find lines of text among the letters that a network heard.

It is an edit distance whose costs come from the logits, and in which any line and any speech may be left out. Each line
is sought only near its anchors, so time and memory grow linearly. Scores are in letters: a sure match gains 1, and a
letter that is surely wrong, missed or extra loses at least as much. So a line is placed only where it beats chance.
"""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from deepspeech_tf.compiling import compiled
from deepspeech_tf.data.alphabet import Alphabet

ANY = -1  # a label that stands for one letter or none, where the text does not spell what was said

_STEPS_PER_NAT = 8  # logits are kept as bytes
_WRONG, _MISSED, _EXTRA = 2.0, 1.5, 1.5  # the cost of each error, where the network was sure
_SURE = 0.7  # it was sure if the label trailed by this share of what a letter picked at random does
_ANY_GAIN = 0.1
_LINE = 1.0  # for placing a line at all, since a short one is easily matched by chance
_UNTRANSCRIBED = 2.0  # for each stretch of speech that no line covers
_EDGE = 2.0  # more, at each end of that stretch that is not at a pause
_PAUSE = 1.5  # for a pause within a line, times the logarithm of its length in _SHORT_PAUSE_S
_NO_PAUSE_S, _SHORT_PAUSE_S = 0.15, 0.45

_ANCHOR_LETTERS, _ANCHOR_ERRORS = 32, 13  # speech and text that agree this well are hardly alike by chance
_ANCHOR_REPEATS = 4  # of a passage that recurs, how many are tried on either side of the likeliest
_SLACK = 200  # letters by which an anchor may be off
_WINDOW = 2000  # where speech and text both go without an anchor for more letters, only so many are searched

_TAKE, _SKIP_LABEL, _SKIP_LETTER = range(3)


@dataclass(frozen=True)
class Heard:
    """The letters of a greedy decoding, without spaces. Gap i lies before letter i, and the last gap after them all."""

    letters: np.ndarray  # [letters]
    start_s: np.ndarray  # [letters]
    end_s: np.ndarray  # [letters]
    after_space: np.ndarray  # [letters], only for showing them
    # By how much each class trailed the best one. The blank's says how sure the network was that there is a letter.
    letter_margins: np.ndarray  # uint8 [letters, classes]
    gap_margins: np.ndarray  # uint8 [letters + 1, classes]
    pieces_s: np.ndarray  # [pieces, 2], the start and end of each stretch of speech that the network read

    @property
    def gaps_s(self) -> np.ndarray:
        """[letters + 1]. The first and the last are endless."""
        return np.append(self.start_s, np.inf) - np.append(-np.inf, self.end_s)

    def text(self, span: range, alphabet: Alphabet) -> str:
        letters, spaces = self.letters[span.start : span.stop], self.after_space[span.start : span.stop]
        return alphabet.decode(np.insert(letters, np.flatnonzero(spaces), alphabet.space or 0).tolist()).strip()


class Placement(NamedTuple):
    span: range  # of the heard letters
    letters: np.ndarray  # [labels], the heard letter that each label of the line took, or -1
    scores: np.ndarray  # [labels], each with the cost of the extra letters before it


@dataclass(frozen=True, slots=True)
class _Match:
    """A line on the letters from gap `start` to gap `end`, after the best matches of earlier lines."""

    line: int
    start: int
    end: int
    previous: "_Match | None"


def hear(pieces: Iterable[tuple[float, float, np.ndarray]], alphabet: Alphabet, frame_s: float) -> Heard:
    """From each piece's start and end in seconds, and its logits [frames, classes]."""
    blank = alphabet.blank
    letters, times, after_space = [np.zeros(0, np.int64)], [np.zeros((2, 0))], [np.zeros(0, bool)]
    letter_margins, gap_margins = [np.zeros((0, blank + 1), np.uint8)], [np.full((1, blank + 1), 255, np.uint8)]
    pieces_s = []
    for start_s, end_s, logits in pieces:
        pieces_s.append((start_s, end_s))
        if not len(logits):
            continue
        best = logits.argmax(axis=1)
        margins = np.minimum((logits.max(axis=1, keepdims=True) - logits) * _STEPS_PER_NAT, 255).astype(np.uint8)
        spaces = np.cumsum(best == alphabet.space)
        if alphabet.space is not None:  # people and networks disagree on spaces too often
            best[best == alphabet.space] = blank
            margins[:, blank] = margins[:, [blank, alphabet.space]].min(axis=1)
        firsts = np.flatnonzero(np.diff(best, prepend=-1))  # of each run of frames with one class
        is_letter = best[firsts] != blank
        runs = np.minimum.reduceat(margins, firsts)
        runs[:, blank] = np.maximum.reduceat(margins[:, blank], firsts)
        gaps = np.full((is_letter.sum() + 1, blank + 1), 255, np.uint8)
        gaps[is_letter.cumsum()[~is_letter]] = runs[~is_letter]
        gap_margins[-1][-1] = np.minimum(gap_margins[-1][-1], gaps[0])  # that gap began in an earlier piece
        if is_letter.any():
            letters.append(best[firsts][is_letter])
            frames = np.stack([firsts, np.append(firsts[1:], len(best))])[:, is_letter]
            times.append(np.minimum(start_s + frame_s * frames, end_s))
            after_space.append(np.diff(spaces[firsts][is_letter], prepend=-(alphabet.space is not None)) > 0)
            letter_margins.append(runs[is_letter])
            gap_margins.append(gaps[1:])
    starts_s, ends_s = np.concatenate(times, axis=1)
    all_margins = np.concatenate(letter_margins), np.concatenate(gap_margins)
    return Heard(
        np.concatenate(letters), starts_s, ends_s, np.concatenate(after_space), *all_margins, np.array(pieces_s)
    )


def place(lines: Sequence[np.ndarray], heard: Heard) -> dict[int, Placement]:
    """The best way to lay lines of labels on the letters, in order. The result holds the lines that were found."""
    size = len(heard.letters)
    if not size or not any(map(len, lines)):
        return {}
    matcher = _Matcher(heard)
    edges = _EDGE * np.interp(heard.gaps_s, (_NO_PAUSE_S, _SHORT_PAUSE_S), (1, 0))
    # For each gap: the best score with which the next line could start there, and the last match on the way to it.
    scores, matches = np.zeros(size + 1), np.full(size + 1, None)
    # The same for all that the windows have not reached yet, where the speech since that match is untranscribed.
    reached, later_score, later_match = 1, -_UNTRANSCRIBED, None
    for line, (labels, (low, high)) in enumerate(zip(lines, _windows(lines, heard.letters), strict=True)):
        scores[reached:high], matches[reached:high] = later_score - edges[reached:high], later_match
        reached = high
        if (labels == ANY).all():
            continue
        ends, starts, _ = matcher.search(labels, low, scores[low:high] - _LINE)
        ends[ends <= scores[low:high]] = -np.inf
        found = np.full(high - low, None)
        for end in np.flatnonzero(ends > -np.inf).tolist():
            found[end] = _Match(line, low + starts[end], low + end, matches[low + starts[end]])
        origins = np.full(high - low, -1)
        score, end = _carry(ends, edges[low:high], matcher.extra[low:high], scores[low:high], origins)
        matches[low:high][origins >= 0] = found[origins[origins >= 0]]
        if score > later_score:
            later_score, later_match = score, found[end]
    match = matches[size] if reached > size else later_match
    placements = {}
    while match:
        placements[match.line] = matcher.trace(lines[match.line], match.start, match.end)
        match = match.previous
    return dict(reversed(placements.items()))


class _Matcher:
    """Compares one line with a stretch of the letters."""

    def __init__(self, heard: Heard) -> None:
        self._heard = heard
        # Some networks have larger logits than others, so margins are measured against chance.
        others = np.random.default_rng(0).permutation(heard.letters)
        margins = heard.letter_margins[np.arange(len(others)), others][others != heard.letters]
        doubt = np.minimum(np.arange(256) / max(1, _SURE * np.median(margins) if len(margins) else 1), 1)
        self._gains, self._losses = 1 - _WRONG * doubt, _MISSED * doubt  # by margin
        self.extra = np.append(_EXTRA * doubt[heard.letter_margins[:, -1]], 0)  # [letters + 1]
        self._pauses = _PAUSE * np.log(np.clip(heard.gaps_s / _SHORT_PAUSE_S, 1, 1e6))

    def search(self, labels: np.ndarray, low: int, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Given the score of starting at each gap from `low` on: that of ending there, its start, and all moves."""
        ends, starts = np.empty(len(entries)), np.empty(len(entries), np.int64)
        moves = np.empty((len(entries), len(labels) + 1), np.int8)
        column, column_starts = np.full(len(labels) + 1, -np.inf), np.zeros(len(labels) + 1, np.int64)
        margins = self._heard.letter_margins[low:], self._heard.gap_margins[low:]
        costs = self._gains, self._losses, self.extra[low:], self._pauses[low:]
        _search(labels, *margins, *costs, entries, column, column_starts, ends, starts, moves)
        return ends, starts, moves

    def trace(self, labels: np.ndarray, start: int, end: int) -> Placement:
        moves = self.search(labels, start, np.append(0.0, np.full(end - start, -np.inf)))[2]
        letters, scores = np.full(len(labels), -1), np.zeros(len(labels) + 1)
        gap, done = end, len(labels)
        while done:
            move, label = moves[gap - start, done], labels[done - 1]
            gap, done = gap - (move != _SKIP_LABEL), done - (move != _SKIP_LETTER)
            if move == _SKIP_LETTER:
                scores[done] -= self.extra[gap]
            elif move == _TAKE:
                letters[done] = gap
                scores[done] += _gain(label, self._heard.letter_margins[gap], self._gains)
            else:
                scores[done] -= _loss(label, self._heard.gap_margins[gap], self._losses)
        return Placement(range(start, end), letters, scores[:-1])


@compiled
def _gain(label: int, margins: np.ndarray, gains: np.ndarray) -> float:
    """For a label that takes a heard letter."""
    return _ANY_GAIN if label == ANY else gains[margins[label]]


@compiled
def _loss(label: int, margins: np.ndarray, losses: np.ndarray) -> float:
    """For a label that falls into a gap."""
    return 0.0 if label == ANY else losses[margins[label]]


@compiled
def _search(
    labels: np.ndarray,
    letter_margins: np.ndarray,
    gap_margins: np.ndarray,
    gains: np.ndarray,
    losses: np.ndarray,
    extra: np.ndarray,
    pauses: np.ndarray,
    entries: np.ndarray,
    column: np.ndarray,
    column_starts: np.ndarray,
    ends: np.ndarray,
    starts: np.ndarray,
    moves: np.ndarray,
) -> None:
    """Fills the last three. column[n] is the best score with n labels done, at the current gap."""
    size = len(labels)
    for gap in range(len(entries)):
        if gap:  # pass the letter before it
            for done in range(size, 0, -1):
                taken = column[done - 1] + _gain(labels[done - 1], letter_margins[gap - 1], gains)
                column[done], moves[gap, done] = column[done] - extra[gap - 1], _SKIP_LETTER
                if taken > column[done]:
                    column[done], column_starts[done], moves[gap, done] = taken, column_starts[done - 1], _TAKE
            column[0] = -np.inf
            _skip_labels(labels, gap_margins[gap], losses, column, column_starts, moves[gap])
        ends[gap], starts[gap] = column[size], column_starts[size]
        # A line that goes on pays for the pause. One that ends or starts here does not.
        for done in range(size + 1):
            column[done] -= pauses[gap]
        column[0], column_starts[0] = entries[gap], gap
        if entries[gap] > -np.inf:
            _skip_labels(labels, gap_margins[gap], losses, column, column_starts, moves[gap])
        column[size] = -np.inf  # letters after the last label are no part of the line


@compiled
def _skip_labels(
    labels: np.ndarray,
    margins: np.ndarray,
    losses: np.ndarray,
    column: np.ndarray,
    starts: np.ndarray,
    moves: np.ndarray,
) -> None:
    for done in range(1, len(column)):
        score = column[done - 1] - _loss(labels[done - 1], margins, losses)
        if score > column[done]:
            column[done], starts[done], moves[done] = score, starts[done - 1], _SKIP_LABEL


@compiled
def _carry(
    ends: np.ndarray, edges: np.ndarray, extra: np.ndarray, scores: np.ndarray, origins: np.ndarray
) -> tuple[float, int]:
    """Raise `scores` wherever one of a line's `ends` leads, and note which in `origins`.

    It leads on over a few stray letters, or over untranscribed speech. Returns the best score and end for the latter.
    """
    near, near_end, far, far_end = -np.inf, 0, -np.inf, 0
    for gap in range(len(ends)):
        if ends[gap] > near:
            near, near_end = ends[gap], gap
        if near - edges[gap] - _UNTRANSCRIBED > far:
            far, far_end = near - edges[gap] - _UNTRANSCRIBED, near_end
        if far - edges[gap] > near:
            near, near_end = far - edges[gap], far_end
        if near > scores[gap]:
            scores[gap], origins[gap] = near, near_end
        near -= extra[gap]
    return far, far_end


def _windows(lines: Sequence[np.ndarray], letters: np.ndarray) -> list[tuple[int, int]]:
    """The range of gaps in which each line is sought. Their ends never go back."""
    text = np.concatenate(lines)
    in_speech, in_text = np.array([(0, 0), *_anchors(letters, text), (len(letters), len(text))]).T
    lengths = np.array([len(line) for line in lines])
    ends = lengths.cumsum()
    before = np.maximum(np.searchsorted(in_text, ends - lengths - _SLACK) - 1, 0)
    after = np.minimum(np.searchsorted(in_text, ends + _SLACK, "right"), len(in_text) - 1)
    # A little text may be sought in much speech, and much text in a little speech, at a linear cost.
    speech_per_text = (in_speech[after] - in_speech[before]) / np.maximum(in_text[after] - in_text[before], 1)
    reach = _WINDOW * np.maximum(speech_per_text, 1)
    middle = np.interp(ends - lengths / 2, in_text, in_speech)
    lows = np.maximum(in_speech[before], middle - reach).astype(int)
    highs = np.maximum.accumulate(np.minimum(in_speech[after], middle + reach).astype(int) + 1)
    return list(zip(lows.tolist(), highs.tolist(), strict=True))


def _anchors(letters: np.ndarray, labels: np.ndarray) -> list[tuple[int, int]]:
    """The longest series of places (in the speech, in the text) at which both agree, and both move on."""
    speech, text = ("".join(map(chr, (each - ANY).tolist())) for each in (letters, labels))
    places: dict[str, list[int]] = {}
    for at in range(len(text) - _ANCHOR_LETTERS + 1):
        places.setdefault(text[at : at + _ANCHOR_LETTERS], []).append(at)
    passages = sorted(places)  # so those that begin most like what was heard lie beside it
    # Patience sorting: of the series of each length, the one that ends earliest in the text, as a linked list.
    ends: list[int] = []
    series: list[tuple] = [()]
    for at in range(len(speech) - _ANCHOR_LETTERS + 1):
        said, candidates = speech[at : at + _ANCHOR_LETTERS], []
        index = bisect.bisect(passages, said)
        for passage in passages[max(0, index - 1) : index + 1]:
            if Levenshtein.distance(said, passage) <= _ANCHOR_ERRORS:
                likeliest = bisect.bisect(places[passage], at * len(text) // len(speech))
                candidates += places[passage][max(0, likeliest - _ANCHOR_REPEATS) : likeliest + _ANCHOR_REPEATS]
        for candidate in sorted(candidates, reverse=True):  # backwards, so that no series takes two of them
            length = bisect.bisect_left(ends, candidate)
            if ends[length : length + 1] != [candidate]:
                ends[length : length + 1] = [candidate]
                series[length + 1 : length + 2] = [((at, candidate), series[length])]
    anchors, link = [], series[-1]
    while link:
        anchor, link = link
        anchors.append(anchor)
    return anchors[::-1]
