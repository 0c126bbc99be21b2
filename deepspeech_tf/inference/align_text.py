"""A recording's text as people have it -> the lines to place."""

import bisect
import itertools
from collections import Counter
from dataclasses import dataclass, replace

import regex

from deepspeech_tf import files
from deepspeech_tf.console import count, log
from deepspeech_tf.data import text
from deepspeech_tf.decoding.lm.sentences import TextFile
from deepspeech_tf.errors import UserError

_LONGEST_LINE = 200  # characters. Anything longer is a paragraph, and its sentences are placed one by one
_MOST_CHARACTERS = 5_000_000  # about 100 hours of speech
_NOT_ALPHANUMERIC = regex.compile(r"[^\p{L}\p{N}]+")
_NUMBER = regex.compile(r"\(?(\d{1,4})[.):]?(?: |$)")
_SPEAKER = regex.compile(r"((?:[\p{Lu}\p{Lo}][\w.'-]{0,19}(?: [\w.'-]{1,20}){0,2}))(?:: |:$|：)")


@dataclass(frozen=True)
class Line:
    number: int  # in the file, where it begins
    text: str
    speaker: str = ""


def read_text_lines(path: str, marks_that_spell: str = "") -> list[Line]:
    """A short line stays whole. Wrapped prose is joined, and it and other paragraphs are cut into sentences."""
    if files.is_stream(path):
        raise UserError(f"--text {path} is a pipe, and the text is read more than once. Save it to a file.")
    written = [text.clean(line) for line in files.read_text(path, _MOST_CHARACTERS).split("\n")]
    if code_page := text.garbling_code_page(written[:1000]):
        raise UserError(
            f"{path} is garbled: a program opened UTF-8 text as {code_page} and saved it so. Go back to the original."
        )
    file = TextFile(path, marks_that_spell)
    lines = _without_speakers(_without_numbering(_as_lines(list(map(text.clean, file)), written)))
    if not lines:
        raise UserError(f"{path} holds no words. Pass the text of the recording as --text.")
    for note in file.notes():
        if "into sentences" not in note:  # short lines have been put together again
            log.info("%s", note)
    return lines


def _as_lines(sentences: list[str], written: list[str]) -> list[Line]:
    """Find each sentence in the file by its letters, and take a short line whole if it holds only whole sentences."""
    letters = [_NOT_ALPHANUMERIC.sub("", line) for line in written]
    ends, everything = list(itertools.accumulate(map(len, letters))), "".join(letters)
    found, position = [], 0
    for sentence in sentences:
        if own := _NOT_ALPHANUMERIC.sub("", sentence):
            position = max(position, everything.find(own, position, position + len(own) + files.MAX_LINE // 100))
            found.append(Line(bisect.bisect(ends, position, hi=len(ends) - 1) + 1, sentence))
            position += len(own)
    lines = []
    for number, group in itertools.groupby(found, lambda line: line.number):
        parts, whole = list(group), written[number - 1]
        is_whole = _NOT_ALPHANUMERIC.sub("", "".join(part.text for part in parts)) == letters[number - 1]
        lines += [Line(number, whole)] if is_whole and len(parts) > 1 and len(whole) <= _LONGEST_LINE else parts
    return lines


def _without_numbering(lines: list[Line]) -> list[Line]:
    """Numbers that count the lines or verses are not read aloud."""
    numbers = [int(match[1]) for line in lines if (match := _NUMBER.match(line.text))]
    steps = sum(after == before + 1 for before, after in itertools.pairwise(numbers))
    if steps < max(2, 0.7 * len(numbers) - 1):
        return lines
    log.info("Took the numbers that begin %s for numbering, which is not spoken.", count(len(numbers), "line"))
    rests = (line.text[match.end() :] if (match := _NUMBER.match(line.text)) else line.text for line in lines)
    return [replace(line, text=rest) for line, rest in zip(lines, rests, strict=True) if rest]


def _without_speakers(lines: list[Line]) -> list[Line]:
    """In an interview, a few names with a colon begin many lines. Each holds until the next."""
    matches = [_SPEAKER.match(line.text) for line in lines]
    names = Counter(match[1] for match in matches if match)
    if names.total() < max(3, 2 * len(names), len(lines) / 10):
        return lines
    log.info("Took these for the names of speakers, which are not spoken: %s.", ", ".join(list(names)[:10]))
    spoken, speaker = [], ""
    for line, match in zip(lines, matches, strict=True):
        speaker, rest = (match[1], line.text[match.end() :].strip()) if match else (speaker, line.text)
        if rest:
            spoken.append(Line(line.number, rest, speaker))
    return spoken
