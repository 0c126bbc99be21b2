"""A transcript with word timings, and its forms: JSON, SRT and WebVTT."""

import codecs
import html
import json
import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from deepspeech_tf.data import text
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.decoding.base import Hypothesis

# One line of subtitles, as broadcasters advise.
_CUE_CHARACTERS = 42
_CUE_S = 6.0
_CUE_PAUSE_S = 0.8


@dataclass(frozen=True)
class Word:
    """From the frame of its first letter to the end of its last letter's, in seconds."""

    text: str
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Transcript:
    text: str
    words: tuple[Word, ...]
    duration_s: float


def timed_words(
    hypothesis: Hypothesis, alphabet: Alphabet, frame_s: float, start_s: float = 0.0, end_s: float = math.inf
) -> list[Word]:
    """In a script with no spaces, each character counts as a word. The last frame is cut off at `end_s`."""
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")
    words: list[Word] = []
    in_word = False
    for label, frame in zip(hypothesis.labels, hypothesis.frames, strict=True):
        start, end = round(start_s + frame * frame_s, 3), round(min(start_s + (frame + 1) * frame_s, end_s), 3)
        for character in utf8.decode(bytes([label + 1])) if alphabet.bytes_mode else alphabet.labels[label]:
            if character.isspace():
                in_word = False
            elif in_word and (unicodedata.combining(character) or not _joins_unspaced(words[-1].text, character)):
                words[-1] = Word(unicodedata.normalize("NFC", words[-1].text + character), words[-1].start_s, end)
            else:
                words.append(Word(character, start, end))
                in_word = True
    return words


def _joins_unspaced(left: str, right: str) -> bool:
    return text._is_unspaced(left[-1]) or text._is_unspaced(right[0])


def to_json(transcript: Transcript, file: str) -> str:
    words = [vars(word) for word in transcript.words]
    record = {"file": file, "text": transcript.text, "duration_s": transcript.duration_s, "words": words}
    return json.dumps(record, ensure_ascii=False) + "\n"


def _cues(words: Sequence[Word]) -> Iterator[Word]:
    cue: Word | None = None
    for word in words:
        if cue is None:
            cue = word
        elif (
            len(cue.text) + len(word.text) >= _CUE_CHARACTERS
            or word.end_s - cue.start_s > _CUE_S
            or word.start_s - cue.end_s > _CUE_PAUSE_S
        ):
            yield cue
            cue = word
        else:
            gap = "" if _joins_unspaced(cue.text, word.text) else " "
            cue = Word(cue.text + gap + word.text, cue.start_s, word.end_s)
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
    cues = ((cue, cue.text.replace("<", "<\u2060")) for cue in _cues(transcript.words))
    return "".join(f"{number}\n{_span(cue, ',')}\n{line}\n\n" for number, (cue, line) in enumerate(cues, 1))


def to_vtt(transcript: Transcript) -> str:
    cues = (f"{_span(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in _cues(transcript.words))
    return "WEBVTT\n\n" + "".join(cues)
