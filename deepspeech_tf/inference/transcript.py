"""A transcript with word timings, and its forms: JSON, SRT and WebVTT."""

import codecs
import html
import json
import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field

import regex
from rich.cells import cell_len

from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding.base import Hypothesis

# One line of subtitles, as broadcasters advise. A Chinese character takes two columns, and a combining mark none.
_CUE_COLUMNS = 42
_CUE_S = 6.0
_CUE_GAP_S = 0.6
_LETTER_GAP_S = 0.5  # the letters of a word follow one another more closely

# Unicode's line-breaking classes tell the scripts that are written without spaces.
_IDEOGRAPH = regex.compile(r"[\p{Line_Break=ID}\p{Line_Break=CJ}]")  # Chinese, Japanese
_SOUTHEAST_ASIAN = regex.compile(r"\p{Line_Break=SA}")  # Thai, Lao, Khmer, Burmese
# What is never split: a letter with its marks, and in Thai or Lao the vowel that is written before it.
_GRAPHEME = regex.compile(r"\s|\p{Logical_Order_Exception}?(?!\s)\X")


@dataclass(frozen=True)
class Word:
    """Text, with the times at which the network emitted its first and last letter."""

    text: str
    start_s: float
    end_s: float
    confidence: float = field(default=1.0, compare=False)  # its last digit can depend on how the audio was batched


@dataclass(frozen=True)
class Utterance:
    """What the network read in one go. Its times include some silence at each end, as a training clip's do."""

    text: str
    start_s: float
    end_s: float
    words: tuple[Word, ...]


@dataclass(frozen=True)
class Transcript:
    text: str
    words: tuple[Word, ...]
    duration_s: float
    utterances: tuple[Utterance, ...] = ()
    confidence_calibrated: bool = False


def timed_characters(
    hypothesis: Hypothesis,
    confidences: Sequence[float],
    alphabet: Alphabet,
    frame_s: float,
    start_s: float = 0.0,
    end_s: float = math.inf,
) -> list[Word]:
    """Each code point, spaces included, with the times of its frame. The last frame is cut off at `end_s`."""
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")
    characters = []
    labels = zip(hypothesis.labels, hypothesis.frames, confidences, strict=True)
    for number, (label, frame, confidence) in enumerate(labels, 1):
        start, end = round(start_s + frame * frame_s, 3), round(min(start_s + (frame + 1) * frame_s, end_s), 3)
        is_last = number == len(hypothesis.labels)
        text = utf8.decode(bytes([label + 1]), final=is_last) if alphabet.bytes_mode else alphabet.labels[label]
        characters += [Word(character, start, end, confidence) for character in text]
    return characters


def joined(texts: Iterable[str], alphabet: Alphabet) -> str:
    """The texts of utterances, with a space between each two, unless the model writes none there."""
    parts: list[str] = []
    for text in filter(None, texts):
        if parts and alphabet.space is not None:
            between_ideographs = _IDEOGRAPH.match(parts[-1][-1]) and _IDEOGRAPH.match(text[0])
            if not between_ideographs or " " in parts[-1] + text:
                parts.append(" ")
        parts.append(text)
    return "".join(parts)


def group_into_words(characters: Sequence[Word], alphabet: Alphabet) -> tuple[Word, ...]:
    """Words end at spaces, and each Chinese or Japanese character is one.

    In other text without spaces, a word is what lies between two pauses, or as much of that as fits in a subtitle.
    """
    words: list[list[Word]] = [[]]
    for match in _GRAPHEME.finditer("".join(character.text for character in characters)):
        grapheme = characters[match.start()] if len(match[0]) == 1 else _merged(characters[match.start() : match.end()])
        if grapheme.text.isspace():
            words.append([])
        elif words[-1] and _starts_word(grapheme, words[-1], alphabet):
            words.append([grapheme])
        else:
            words[-1].append(grapheme)
    return tuple(_merged(graphemes) for graphemes in words if graphemes)


def _starts_word(grapheme: Word, word: Sequence[Word], alphabet: Alphabet) -> bool:
    """Whether a new word begins at `grapheme`, although no space lies between it and the graphemes of `word`."""
    if _IDEOGRAPH.match(word[-1].text) or _IDEOGRAPH.match(grapheme.text):
        return True
    if alphabet.space is not None and not _SOUTHEAST_ASIAN.match(grapheme.text):
        return False
    return (
        grapheme.start_s - word[-1].end_s > _LETTER_GAP_S
        or grapheme.end_s - word[0].start_s > _CUE_S
        or cell_len("".join(each.text for each in [*word, grapheme])) > _CUE_COLUMNS
    )


def _merged(letters: Sequence[Word]) -> Word:
    """Timed by its longest run of close letters, so that one which was emitted far from the rest stretches nothing."""
    runs = [[letters[0]]]
    for letter in letters[1:]:
        if letter.start_s - runs[-1][-1].end_s > _LETTER_GAP_S:
            runs.append([])
        runs[-1].append(letter)
    run = max(runs, key=len)
    text = unicodedata.normalize("NFC", "".join(letter.text for letter in letters))
    return Word(text, run[0].start_s, run[-1].end_s, min(letter.confidence for letter in letters))


def to_json(transcript: Transcript, file: str) -> str:
    return json.dumps({"file": file, **asdict(transcript)}, ensure_ascii=False) + "\n"


def cues(transcript: Transcript) -> Iterator[Word]:
    """The lines of its subtitles."""
    cue: Word | None = None
    position = 0  # in the transcript's text, which shows whether a space precedes each word
    for word in transcript.words:
        space = "" if transcript.text.startswith(word.text, position) else " "
        position += len(space + word.text)
        if cue is None:
            cue = word
        elif (
            cell_len(cue.text + space + word.text) > _CUE_COLUMNS
            or word.end_s - cue.start_s > _CUE_S
            or word.start_s - cue.end_s > _CUE_GAP_S
        ):
            yield cue
            cue = word
        else:
            cue = Word(cue.text + space + word.text, cue.start_s, word.end_s)
    if cue is not None:
        yield cue


def _span(cue: Word, decimal_mark: str) -> str:
    times = (round(seconds * 1000) for seconds in (cue.start_s, cue.end_s))
    return " --> ".join(
        f"{ms // 3_600_000:02d}:{ms // 60_000 % 60:02d}:{ms // 1000 % 60:02d}{decimal_mark}{ms % 1000:03d}"
        for ms in times
    )


def subtitles(lines: Iterable[Word], output_format: str) -> str:
    """As "srt" or "vtt". SRT has no escapes, so a word joiner keeps players from reading a < as the start of a tag."""
    if output_format == "vtt":
        blocks = (f"{_span(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in lines)
        return "WEBVTT\n\n" + "".join(blocks)
    escaped = ((cue, cue.text.replace("<", "<\u2060")) for cue in lines)
    return "".join(f"{number}\n{_span(cue, ',')}\n{text}\n\n" for number, (cue, text) in enumerate(escaped, 1))
