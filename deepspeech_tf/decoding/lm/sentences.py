"""A file of text as people have it -> its sentences. It may hold prose, a list, a table or a CSV of clips."""

import csv
import html
import itertools
import json
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import regex

from deepspeech_tf import files
from deepspeech_tf.console import count
from deepspeech_tf.data.manifests.csv import HEADER_SEARCH_LINES, column_name
from deepspeech_tf.data.manifests.read import iterate_manifest
from deepspeech_tf.decoding import spacing
from deepspeech_tf.decoding.lm import arpa
from deepspeech_tf.decoding.lm.ngrams import BEGIN, END
from deepspeech_tf.errors import UserError

# The names of a column of text, the likeliest first. Those of utterances are not cut into sentences.
_UTTERANCE_COLUMNS = ("sentence", "sentences", "transcript", "transcription", "utterance")
_TEXT_COLUMNS = (*_UTTERANCE_COLUMNS, "text", "normalized_text", "raw_transcription", "raw_text")
_MAX_CELL = 10_000  # characters, of a header or of a cell that spans lines
_BLOCK_LINES = 1000  # wrapping is judged a block at a time, since a corpus is often many files joined
_HYPHENS = ("-", "\u2010", "\u00ad")
_ENTITY = regex.compile(r"&#?\w{2,8};")  # such as &nbsp;, which text from web pages often keeps
_CLOSING = r"""[\p{Pe}\p{Pf}\p{Pi}"']*+"""
_ENDS_SENTENCE = regex.compile(rf"(?r)[\p{{Sentence_Terminal}}…]{_CLOSING}$")
# Chinese and Japanese marks need no space after them.
_BOUNDARY = regex.compile(
    rf"[\p{{Sentence_Terminal}}…]{_CLOSING}\s+(?=\S)|(?<![。！？])[。！？]++[\p{{Pe}}\p{{Pf}}]*+(?=\S)",
)
_ABBREVIATION = regex.compile(r"(?r)\b(?:\p{Lu}|\.\p{L}|[B-DF-HJ-NP-TV-Z][b-df-hj-np-tv-xz]{1,3})\.$")  # J. e.g. Mrs.


class TextFile:
    """Iterating gives the sentences. `marks_that_spell` end none: in some languages ! is a click."""

    def __init__(self, path: str, marks_that_spell: str = "") -> None:
        self.path, self._marks_that_spell = path, set(marks_that_spell)
        self._joined = self._cut = 0
        if arpa.is_arpa(path):
            raise UserError(f"{path} is an ARPA model, not text. Give it as --arpa.")
        top = [line[:_MAX_CELL] for line in itertools.islice(self._lines(), 200)]
        if "\0" in next(filter(None, top), ""):
            raise UserError(f"{path} is not plain text. Save it as UTF-8 text.")
        headers = [line.lower() for line in top[:HEADER_SEARCH_LINES]]
        self.lists_clips = any(regex.search("wav[_ -]filename", line) and "transcript" in line for line in headers)
        self._is_json = bool(top and regex.match(r'\{\s*"[^"]*"\s*:', top[0]))
        self._table = None if self.lists_clips or self._is_json else _Table.find(path, top)

    def __iter__(self) -> Iterator[str]:
        if self.lists_clips:
            return (sample.transcript for sample in iterate_manifest(self.path))
        return (_ENTITY.sub(lambda found: html.unescape(found[0]), sentence) for sentence in self._as_written())

    def _as_written(self) -> Iterator[str]:
        self._joined = self._cut = 0
        if self._is_json:
            return self._sentences(self._json_texts())
        if self._table:
            cells = self._table.cells(self._lines())
            return cells if self._table.name in _UTTERANCE_COLUMNS else self._sentences(cells)
        return self._sentences(self._paragraphs())

    def notes(self) -> list[str]:
        """How the file was read, once it has been."""
        notes = []
        if self.lists_clips:
            notes.append(f"{self.path} lists clips, so its transcripts are the text.")
        if self._table:
            column = f'the column "{self._table.name}"' if self._table.name else f"column {self._table.column + 1}"
            notes.append(f"{self.path} is a table, so {column} is the text.")
            if self._table.short_rows:
                notes.append(f"Passed over {count(self._table.short_rows, 'row')} without that column.")
        if self._joined:
            notes.append(f"{self.path} is wrapped prose, so {count(self._joined, 'line')} were joined to the next.")
        if self._cut:
            notes.append(f"{self.path}: cut {count(self._cut, 'paragraph')} into sentences.")
        return notes

    def _lines(self) -> Iterator[str]:
        return (line.rstrip("\n") for line in files.read_lines(self.path, longest=arpa.MAX_LINE))

    def _json_texts(self) -> Iterator[str]:
        for number, line in enumerate(self._lines(), 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                yield next(record[name] for name in _TEXT_COLUMNS if isinstance(record.get(name), str))
            except (ValueError, AttributeError, StopIteration, RecursionError):
                raise UserError(
                    f'{self.path}, line {number}: expected a JSON object with a "text" or a "sentence". '
                    "Save the text alone, as a plain text file."
                ) from None

    def _paragraphs(self) -> Iterator[str]:
        """The lines, joined where they were wrapped."""
        lines, pieces, width = map(str.strip, self._lines()), list[str](), None
        while block := list(itertools.islice(lines, _BLOCK_LINES)):
            if width is None or len(block) > _BLOCK_LINES / 10:  # a short last block goes on as the one before
                width = _wrapping_width(block)
            if not width and not pieces:
                yield from block
                continue
            words = Counter(regex.findall(r"[\w-]+", " ".join(block).lower()))
            splits_words = any(_around_hyphen(*pair, "") in words for pair in itertools.pairwise(block))
            for line in block:
                if pieces and width and line and _continues(pieces[-1], line, width):
                    self._joined += 1
                    last = pieces[-1]
                    if not _around_hyphen(last, line, ""):
                        pieces[-1] += "" if spacing.UNSPACED.match(last[-1]) or last[-1] in "，、。" else " "
                    elif splits_words and line[0].islower() and _around_hyphen(last, line, "-") not in words:
                        pieces[-1] = last[:-1]
                elif pieces:
                    yield "".join(pieces)
                    pieces = []
                if line:
                    pieces.append(line)
        yield "".join(pieces)

    def _sentences(self, paragraphs: Iterable[str]) -> Iterator[str]:
        for paragraph in paragraphs:
            if "<" in paragraph:  # text that was prepared for another toolkit
                paragraph = regex.sub(f"(?i){BEGIN}|{END}", " ", paragraph)
            start, has_capitals = 0, not paragraph.islower()
            for boundary in _BOUNDARY.finditer(paragraph):
                if not (
                    boundary[0][0] in self._marks_that_spell
                    or (has_capitals and paragraph[boundary.end()].islower())
                    or _ABBREVIATION.match(paragraph, 0, boundary.start() + 1)
                ):
                    yield paragraph[start : boundary.end()]
                    start = boundary.end()
            self._cut += start > 0
            yield paragraph[start:]


def _is_full(line: str, following: str, width: int) -> bool:
    """Would the first word of the following line hardly have fitted on this one?"""
    word = "" if spacing.UNSPACED.match(following) else following.partition(" ")[0]
    return len(line) + 1 + len(word) > 0.8 * width


def _continues(line: str, following: str, width: int) -> bool:
    return _is_full(line, following, width) or (following[0].islower() and not _ENDS_SENTENCE.match(line))


def _wrapping_width(lines: list[str]) -> int:
    """The length at which these lines were wrapped. 0 if each stands alone, as in a list of sentences."""
    pairs = [(line, following) for line, following in itertools.pairwise([*lines, ""]) if line]
    unfinished = [(line, following) for line, following in pairs if following and not _ENDS_SENTENCE.match(line)]
    if not unfinished:
        return 0
    width = sorted(len(line) for line, _ in unfinished)[len(unfinished) * 9 // 10]
    if width < statistics.median(len(line) for line, _ in pairs) / 2:  # only titles are unfinished
        return 0
    full = sum(_is_full(line, following, width) for line, following in unfinished)
    before_capital = sum(following[0].isupper() and not following.isupper() for _, following in unfinished)
    # In prose, sentences end within a line or at the end of a paragraph.
    endings = sum(bool(_BOUNDARY.search(line) or (not after and _ENDS_SENTENCE.match(line))) for line, after in pairs)
    is_wrapped = full >= 0.7 * len(unfinished) and before_capital <= 0.6 * len(unfinished)
    return width if is_wrapped and endings >= len(unfinished) / 10 else 0


def _around_hyphen(line: str, following: str, joint: str) -> str:
    """The two halves of a word that a hyphen splits between these lines, with `joint` between. Else ""."""
    halves = line.endswith(_HYPHENS) and regex.search(r"(?r)(\w+).\n(\w+)", f"{line}\n{following}")
    return joint.join(halves.groups()).lower() if halves else ""


def _split(line: str, delimiter: str) -> list[str]:
    """Common Voice leaves quotation marks bare, even unclosed, so they quote a cell only where that parses."""
    try:
        return next(csv.reader([line], delimiter=delimiter, strict=True, skipinitialspace=True), [])
    except csv.Error:
        return line.split(delimiter)


class _Table:
    """One column of a table, which starts after `skipped` lines of title and header."""

    def __init__(self, delimiter: str, width: int, column: int, skipped: int, name: str = "") -> None:
        self.column, self.name, self.short_rows = column, name, 0
        self._delimiter, self._width, self._skipped = delimiter, width, skipped

    @classmethod
    def find(cls, path: str, top: list[str]) -> "_Table | None":
        """By a header that names a column of text, else by one column that holds sentences."""
        is_named_so = bool({".csv", ".tsv"} & set(Path(path.lower()).suffixes))
        for number, line in enumerate(top[:HEADER_SEARCH_LINES]):
            for delimiter in sorted("\t,;|", key=line.count, reverse=True):
                names = [column_name(cell) for cell in _split(line, delimiter)]
                name = next((name for name in _TEXT_COLUMNS if name in names), "")
                if name and len(names) == 1 and is_named_so and not number:
                    return cls("\t" if ".tsv" in path.lower() else ",", 1, 0, 1, name)
                # Prose, too, may have the word "text" between two commas.
                rows = [row for row in top[number + 1 :] if row.strip()]
                fitting = sum(len(_split(row, delimiter)) == len(names) for row in rows) if name else 0
                if name and len(names) > 1 and (is_named_so or delimiter == "\t" or fitting > len(rows) / 2):
                    return cls(delimiter, len(names), names.index(name), number + 1, name)
        tables = (
            cls._by_content(path, top, delimiter, is_named_so) for delimiter in ("\t|,;" if is_named_so else "\t|")
        )
        return next(filter(None, tables), None)

    @classmethod
    def _by_content(cls, path: str, top: list[str], delimiter: str, is_named_so: bool) -> "_Table | None":
        rows = [_split(line, delimiter) for line in top if line.strip()]
        width = statistics.mode(map(len, rows)) if rows else 0
        whole = [row for row in rows if len(row) == width]
        if width < 2 or len(whole) < 0.9 * len(rows):
            return None
        words = [statistics.mean(map(spacing.count_words, column)) for column in zip(*whole, strict=True)]
        wordy = [column for column, mean in enumerate(words) if mean >= 2 and mean > max(words) / 2]
        if len(wordy) > 1 or (is_named_so and not wordy):
            found = f"columns {wordy[0] + 1} and {wordy[1] + 1} both hold text" if wordy else "no column has sentences"
            raise UserError(f'{path} is a table in which {found}. Name the one to use "sentence", in a header.')
        has_header = all(regex.fullmatch(r"[\p{L}_]*", cell.strip()) for cell in rows[0])
        return cls(delimiter, width, wordy[0], int(has_header)) if wordy else None

    def cells(self, lines: Iterator[str]) -> Iterator[str]:
        self.short_rows = 0
        for row in self._rows(itertools.islice(lines, self._skipped, None)):
            if len(row) > self.column:
                # Cells too many come from a delimiter in the text, which was not quoted.
                cell = self._delimiter.join(row[self.column : self.column + 1 + max(0, len(row) - self._width)])
                if not self.name or cell.strip().lower() != self.name:  # tables joined with cat repeat the header
                    yield cell
            elif "".join(row).strip():
                self.short_rows += 1

    def _rows(self, lines: Iterator[str]) -> Iterator[list[str]]:
        """A line is a row, unless it leaves a quoted cell open and the next line is no row of its own."""
        unclosed = ""
        for line in lines:
            if unclosed and len(unclosed) < _MAX_CELL and line.count(self._delimiter) < self._width - 1:
                line = f"{unclosed} {line}"
            elif unclosed:
                yield _split(unclosed, self._delimiter)
            unclosed = line if line.count('"') % 2 else ""
            if not unclosed:
                yield _split(line, self._delimiter)
        yield _split(unclosed, self._delimiter)
