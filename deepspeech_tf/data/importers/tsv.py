"""Common Voice's tables, of every release.

Older releases quote cells as CSV does, and newer ones leave quotes bare, even unclosed. A CSV reader
would let one such quote swallow the rows after it, so here a line is a row wherever it can be one.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from deepspeech_tf import files
from deepspeech_tf.data import text
from deepspeech_tf.data.manifests.csv import HEADER_SEARCH_LINES, column_name
from deepspeech_tf.errors import UserError

_MOST_LINES_IN_A_ROW = 10
_SPONTANEOUS_NAMES = {"audio_file": "path", "transcription": "sentence"}
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Row(NamedTuple):
    line: int
    path: str = ""
    sentence: str = ""
    client_id: str = ""
    locale: str = ""
    split: str = ""  # only in Spontaneous Speech, as are the votes
    votes: str = ""
    fault: str = ""  # why the line could not be read


_COLUMNS = Row._fields[1:-1]


def _cells(line: str) -> list[str]:
    cells = [cell.strip() for cell in line.split("\t")]
    return [match[1].replace('""', '"') if (match := _QUOTED.fullmatch(cell)) else cell for cell in cells]


def _names(line: str) -> list[str]:
    names = [column_name(cell) for cell in _cells(text.remove_invisible(line))]
    return [_SPONTANEOUS_NAMES.get(name, name) for name in names] if "audio_file" in names else names


def _header(path: Path, lines: Sequence[str], required: Sequence[str]) -> tuple[int, list[str]]:
    for index, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        names = _names(line)
        if set(required) <= set(names):
            if twice := [name for name in _COLUMNS if names.count(name) > 1]:
                raise UserError(f"{path}, line {index + 1}: two columns are named {twice[0]}. Keep one.")
            return index, names
    raise UserError(
        f"{path}, line 1: expected a header with the columns path and sentence, or audio_file and transcription, "
        f"separated by tabs, but it starts with {lines[0][:100]!r}. "
        "Unpack the file again, or save it as tab-separated text."
    )


def _quoted_row(lines: Sequence[str], width: int) -> tuple[list[str], int] | None:
    """A row with a tab or a line break inside a quoted cell, and the number of lines that it takes."""
    reader = csv.reader((line + "\n" for line in lines), delimiter="\t", strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return None
    swallowed_a_row = any(line.count("\t") >= width - 1 for line in lines[1 : reader.line_num])
    return (cells, reader.line_num) if len(cells) == width and not swallowed_a_row else None


def read_table(path: Path, required: Sequence[str] = ("path", "sentence")) -> Iterator[Row]:
    lines = [line.removesuffix("\n") for line in files.read_lines(path)]
    if not any(map(str.strip, lines)):
        return
    index, names = _header(path, lines, required)
    columns = {name: names.index(name) for name in _COLUMNS if name in names}
    width = max(number for number, name in enumerate(names, 1) if name)
    # Editors trim empty cells from a line's end. But a line that stops at the sentence may stop inside it.
    fewest = min(width, max(columns[name] for name in required) + 2)
    index += 1
    while index < len(lines):
        cells, taken = _cells(lines[index]), 1
        if len(cells) != len(names):
            cells, taken = _quoted_row(lines[index : index + _MOST_LINES_IN_A_ROW], len(names)) or (cells, 1)
        is_header = len(cells) > columns["path"] and cells[columns["path"]].lower() in ("path", "audio_file")
        if any(cells) and not is_header:
            if len(cells) < fewest or len(cells) > len(names):
                yield Row(index + 1, fault=f"{len(cells)} cells under a header of {width}")
            else:
                yield Row(index + 1, **{name: cells[at] for name, at in columns.items() if at < len(cells)})
        index += taken
