"""A recording's text as people have it -> the lines to place."""

import bisect
import itertools
from dataclasses import dataclass, replace
from pathlib import Path

import regex

from deepspeech_tf import files
from deepspeech_tf.console import count, log
from deepspeech_tf.data import annotations, drafts, text
from deepspeech_tf.data.importers.sidecars import subtitle_cues
from deepspeech_tf.decoding.lm.sentences import TextFile
from deepspeech_tf.errors import UserError

_LONGEST_LINE = 200  # characters. Anything longer is a paragraph, and its sentences are placed one by one
_MOST_CHARACTERS = 5_000_000  # about 100 hours of speech
_NOT_ALPHANUMERIC = regex.compile(r"[^\p{L}\p{N}]+")
_NUMBER = regex.compile(r"\(?(\d{1,4})[.):]?(?: |$)")
_TIME_STAMP = regex.compile(r"[(\[]?(?:\d{1,2}:)?\d{1,2}:\d\d(?:[.,]\d{1,3})?[)\]]?(?: [-–]|:)?(?: |$)")
_SUBTITLES = regex.compile(r"(?m)^[ \t]*\d[\d:.,]{4,12} ?--> ?\d")
_TIERS = regex.compile(r'<ANNOTATION_DOCUMENT|"ooTextFile|ooBinaryFile')


@dataclass(frozen=True)
class Line:
    number: int  # in the file, where it begins
    text: str
    speaker: str = ""
    is_draft: bool = False  # a model wrote it, and nobody has changed it


def read_text_lines(path: str, marks_that_spell: str = "", recording: str | None = None) -> list[Line]:
    """A short line stays whole. Wrapped prose is joined, and it and other paragraphs are cut into sentences.

    With a `recording`, the lines are also searched for a model's draft of it.
    """
    if files.is_stream(path):
        raise UserError(f"--text {path} is a pipe, and the text is read more than once. Save it to a file.")
    content = files.read_text(path, _MOST_CHARACTERS)
    if _TIERS.search(content[:1000]):
        raise UserError(
            f"{path} is an ELAN or Praat file, which has times already: import_corpus reads it. "
            "If its times are wrong, export the one tier of speech as plain text, and pass that."
        )
    written = [text.clean(line) for line in content.split("\n")]
    if code_page := text.garbling_code_page(written[:1000]):
        raise UserError(
            f"{path} is garbled: a program opened UTF-8 text as {code_page} and saved it so. Go back to the original."
        )
    is_subtitles = _SUBTITLES.search(content[:10_000])
    lines = _subtitle_lines(path, content) if is_subtitles else _text_lines(path, written, marks_that_spell)
    if not lines:
        raise UserError(f"{path} holds no words. Pass the text of the recording as --text.")
    if names := [*dict.fromkeys(line.speaker for line in lines if line.speaker)]:
        log.info("Took these for the names of speakers, which are not spoken: %s.", ", ".join(names[:10]))
    return lines if recording is None else _with_drafts_marked(lines, path, content, recording)


def _with_drafts_marked(lines: list[Line], path: str, content: str, recording: str) -> list[Line]:
    """One changed word makes a short line a person's. In running text, it does so only for its own utterance."""
    divided, marked = drafts.untouched_parts([line.text for line in lines], content, Path(path), recording), []
    for line, parts in zip(lines, divided, strict=True):
        if len(line.text) > _LONGEST_LINE:
            marked += [replace(line, text=part.text, is_draft=part.is_untouched) for part in parts]
        else:
            marked.append(replace(line, is_draft=all(part.is_untouched for part in parts)))
    if all(line.is_draft for line in marked):
        raise UserError(
            f"{path} is a model's draft that nobody has corrected. A model that is trained or scored on such text "
            "looks better than it is. Correct it, or if you have checked all of it, add --text_checked."
        )
    return marked


def _subtitle_lines(path: str, content: str) -> list[Line]:
    log.info("%s holds subtitles. Their words are the text, and their times are not used.", path)
    cues = subtitle_cues(Path(path), content)
    if unread := next((cue for cue in cues if cue.fault and not cue.text), None):
        raise UserError(f"{path}, line {unread.line}: {unread.fault}. Mend its times.")
    return [Line(cue.line, words, cue.speaker) for cue in cues if (words := text.clean(cue.text))]


def _text_lines(path: str, written: list[str], marks_that_spell: str) -> list[Line]:
    file = TextFile(path, marks_that_spell)
    lines = _without_numbering(_without_time_stamps(_as_lines(list(map(text.clean, file)), written)))
    for note in file.notes():
        if "into sentences" not in note:  # short lines have been put together again
            log.info("%s", note)
    turns = annotations.named_turns([line.text for line in lines])
    return [Line(line.number, words, name) for line, (name, words) in zip(lines, turns, strict=True) if words]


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
    return _without_start(lines, _NUMBER)


def _without_time_stamps(lines: list[Line]) -> list[Line]:
    if (stamps := sum(bool(_TIME_STAMP.match(line.text)) for line in lines)) < max(3, len(lines) / 10):
        return lines
    log.info("Took the times that begin %s for time stamps, which are not spoken.", count(stamps, "line"))
    return _without_start(lines, _TIME_STAMP)


def _without_start(lines: list[Line], start: regex.Pattern[str]) -> list[Line]:
    rests = (line.text[match.end() :] if (match := start.match(line.text)) else line.text for line in lines)
    return [replace(line, text=rest) for line, rest in zip(lines, rests, strict=True) if rest]
