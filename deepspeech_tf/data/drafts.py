"""Telling a model's draft from a person's transcript.

Each utterance of a draft gets a mark, which is a checksum of its words. An utterance whose words still match a mark has
not been corrected. The marks stand in the draft itself, where editors keep them. SRT and plain text have no room for
them, so a copy of the marks is also kept on this computer, filed under the recording.
"""

import hashlib
import itertools
import json
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import regex

from deepspeech_tf import files
from deepspeech_tf.console import log
from deepspeech_tf.data import text

# The names of a draft's tiers. People correct the first.
UTTERANCES, WORDS, DOUBTFUL, UNCHECKED = "utterances", "words", "doubtful words", "unchecked"

_MARK = re.compile(r"\bdraft-[0-9a-f]{8}\b")
_MOST_WORDS_JOINED = 300
_MOST_WORDS_SOUGHT = 200  # in one utterance
# With the space before it. Utterances in Chinese or Japanese may meet between any two characters.
_WORD = regex.compile(r" ?(?:[\p{Line_Break=ID}\p{Line_Break=CJ}]|[^ \p{Line_Break=ID}\p{Line_Break=CJ}]+)")
_LEAST_SHARE_UNTOUCHED = 0.1  # of a text that began as a draft. A person's own has a few of the same utterances

Cue = tuple[float | None, str]  # when an utterance starts (None in plain text), and its text


class Part(NamedTuple):
    text: str
    is_untouched: bool


def _words(transcript: str) -> list[str]:
    """Editors add capitals and full stops by themselves, so those are no sign that anyone listened."""
    return regex.sub(r"\p{P}", "", text.clean(transcript)).casefold().split()


def _checksum(words: Sequence[str]) -> str:
    return f"draft-{zlib.crc32(' '.join(words).encode(errors='replace')):08x}"


def mark(transcript: str) -> str:
    return _checksum(_words(transcript))


def marks_in(content: str) -> set[str]:
    return set(_MARK.findall(content))


def is_untouched(transcript: str, marks: Collection[str]) -> bool:
    """Whether this is one of the marked utterances, or only several of them joined."""
    if not marks:
        return False
    words = _words(transcript)
    if len(words) > _MOST_WORDS_JOINED:
        return _checksum(words) in marks
    starts = [0]
    for end in range(1, len(words) + 1):
        if any(_checksum(words[start:end]) in marks for start in starts):
            starts.append(end)
    return bool(words) and starts[-1] == len(words)


def _folder(media: str | Path) -> Path:
    """Named after the recording's content, so that it may be moved or renamed."""
    with open(media, "rb") as file:
        digest = hashlib.sha256(b"%d " % os.fstat(file.fileno()).st_size + file.read(1 << 18)).hexdigest()
    return files.cache_folder() / "drafts" / digest[:20]


def _timed_marks(cues: Iterable[Cue]) -> list[tuple[int | None, str]]:
    return [(None if start_s is None else round(start_s * 1000), mark(words)) for start_s, words in cues]


def remember(media: str | Path, cues: Iterable[Cue]) -> None:
    """Call this before the draft is written."""
    if not os.path.isfile(media):  # a pipe
        return
    content = json.dumps(_timed_marks(cues))
    try:
        path = _folder(media) / f"{zlib.crc32(content.encode()):08x}.json"
        if not path.exists():
            files.write_text(path, content)
    except OSError as error:
        log.warning("import_corpus and align may not know this for a draft: %s cannot be written.", error.filename)


def _stored(media: str | Path, source: Path) -> Iterator[tuple[set[tuple[int | None, str]], bool]]:
    """The timed marks of each draft of `media`, and whether it was written before the file `source`."""
    if not os.path.isfile(media) or not os.access(media, os.R_OK):
        return
    for path in _folder(media).glob("*.json"):
        try:
            draft = {(start_ms, each) for start_ms, each in json.loads(path.read_bytes()) if _MARK.fullmatch(each)}
        except (ValueError, TypeError):
            log.warning("%s is damaged, so a draft of %s may pass for a person's transcript.", path, media)
            continue
        yield draft, path.stat().st_mtime <= source.stat().st_mtime


def remembered(media: str | Path, cues: Iterable[Cue], source: Path) -> set[str]:
    """The marks of the drafts of `media` that the file `source` stems from.

    A person may well write the same words as a model. So subtitles must also share a cue's start, to the millisecond,
    and a text must not be older than the draft.
    """
    marks, found = set(), set(_timed_marks(cues))
    for draft, is_earlier in _stored(media, source):
        if any(start_ms is not None or is_earlier for start_ms, _ in draft & found):
            marks |= {each for _, each in draft}
    return marks


def _marked(words: Sequence[str], marks: Collection[str]) -> list[bool]:
    """Which words lie in a marked utterance, wherever it starts. Each word has the space before it."""
    if mark("".join(words)) in marks:
        return [True] * len(words)
    checksums = {int(each.removeprefix("draft-"), 16) for each in marks}
    letters = ["".join(_words(word)).encode(errors="replace") for word in words]
    plain = [b" " + own if own and word[0] == " " else own for word, own in zip(words, letters, strict=True)]
    marked, marked_until = [], 0
    for first, word in enumerate(plain):
        checksum = 0
        for length, part in enumerate([word.lstrip(), *plain[first + 1 : first + _MOST_WORDS_SOUGHT]], 1):
            if (checksum := zlib.crc32(part, checksum)) in checksums and word:
                marked_until = max(marked_until, first + length)
        marked.append(first < marked_until)
    return marked


def untouched_parts(lines: Sequence[str], content: str, source: Path, media: str | Path) -> list[list[Part]]:
    """Divides each line of the file `source` where what is left of a model's draft of `media` begins and ends.

    The draft's utterances are found however the lines divide them. `content` is that of the file, for its marks.
    """
    if files.recorded_kind(source) == "transcript":
        return [[Part(line, True)] for line in lines]
    line_words = [_WORD.findall(f" {line}") for line in lines]
    words = [word for each in line_words for word in each]
    if own_marks := marks_in(content):
        marked = _marked(words, own_marks)
    else:
        stored = ({each for _, each in draft} for draft, is_earlier in _stored(media, source) if is_earlier)
        marked = max((_marked(words, marks) for marks in stored), key=sum, default=[])
        if sum(marked) < _LEAST_SHARE_UNTOUCHED * len(words):
            return [[Part(line, False)] for line in lines]
    flags = iter(marked)
    runs = (itertools.groupby(each, lambda _: next(flags)) for each in line_words)
    parts = ([Part("".join(run).strip(), is_marked) for is_marked, run in each] for each in runs)
    return [[part for part in each if _words(part.text)] for each in parts]
