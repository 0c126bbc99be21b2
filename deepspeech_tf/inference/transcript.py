"""A transcript with word timings, and its forms: JSON, SRT and WebVTT."""

import codecs
import html
import json
import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import regex
from rich.cells import cell_len

from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding.base import Hypothesis

# One line of subtitles, as broadcasters advise. A Chinese character takes two columns, and a combining mark none.
_CUE_COLUMNS = 42
_CUE_S = 6.0
_CUE_GAP_S = 0.6  # the least that is left of a pause of 0.8 s, once the words beside it have their margins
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


@dataclass(frozen=True)
class Transcript:
    text: str
    words: tuple[Word, ...]
    duration_s: float


def timed_characters(
    hypothesis: Hypothesis, alphabet: Alphabet, frame_s: float, start_s: float = 0.0, end_s: float = math.inf
) -> list[Word]:
    """Each code point, spaces included, with the times of its frame. The last frame is cut off at `end_s`."""
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")
    characters = []
    for number, (label, frame) in enumerate(zip(hypothesis.labels, hypothesis.frames, strict=True), 1):
        start, end = round(start_s + frame * frame_s, 3), round(min(start_s + (frame + 1) * frame_s, end_s), 3)
        is_last = number == len(hypothesis.labels)
        text = utf8.decode(bytes([label + 1]), final=is_last) if alphabet.bytes_mode else alphabet.labels[label]
        characters += [Word(character, start, end) for character in text]
    return characters


def separator(left: str, right: str, alphabet: Alphabet) -> str:
    """What stands between the texts of two utterances: a space, unless the model writes none there."""
    if not (left and right) or alphabet.space is None:
        return ""
    between_ideographs = _IDEOGRAPH.match(left[-1]) and _IDEOGRAPH.match(right[0])
    return "" if between_ideographs and " " not in left + right else " "


def group_into_words(characters: Sequence[Word], alphabet: Alphabet) -> tuple[Word, ...]:
    """Words end at spaces, and each Chinese or Japanese character is one.

    In other text without spaces, a word is what lies between two pauses, or as much of that as fits in a subtitle.
    """
    words: list[list[Word]] = [[]]
    for match in _GRAPHEME.finditer("".join(character.text for character in characters)):
        grapheme = _merged(characters[match.start() : match.end()])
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
    return Word(unicodedata.normalize("NFC", "".join(letter.text for letter in letters)), run[0].start_s, run[-1].end_s)


def formatted(transcript: Transcript, output_format: str, file: str) -> str:
    """In one of the forms of --output_format. JSON names the audio `file`."""
    if output_format == "json":
        return to_json(transcript, file)
    if output_format == "srt":
        return to_srt(transcript)
    if output_format == "vtt":
        return to_vtt(transcript)
    return transcript.text + "\n"


def to_json(transcript: Transcript, file: str) -> str:
    words = [vars(word) for word in transcript.words]
    record = {"file": file, "text": transcript.text, "duration_s": transcript.duration_s, "words": words}
    return json.dumps(record, ensure_ascii=False) + "\n"


def _cues(transcript: Transcript) -> Iterator[Word]:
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


def to_srt(transcript: Transcript) -> str:
    """SRT has no escapes, so a word joiner keeps players from reading a < as the start of a tag."""
    cues = ((cue, cue.text.replace("<", "<\u2060")) for cue in _cues(transcript))
    return "".join(f"{number}\n{_span(cue, ',')}\n{line}\n\n" for number, (cue, line) in enumerate(cues, 1))


def to_vtt(transcript: Transcript) -> str:
    cues = (f"{_span(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in _cues(transcript))
    return "WEBVTT\n\n" + "".join(cues)
