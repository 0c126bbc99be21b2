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
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Row(NamedTuple):
    line: int
    path: str = ""
    sentence: str = ""
    client_id: str = ""
    locale: str = ""
    fault: str = ""  # why the line could not be read


def _cells(line: str) -> list[str]:
    cells = [cell.strip() for cell in line.split("\t")]
    return [match[1].replace('""', '"') if (match := _QUOTED.fullmatch(cell)) else cell for cell in cells]


def _names(line: str) -> list[str]:
    return [column_name(cell) for cell in _cells(text.remove_invisible(line))]


def _header(path: Path, lines: Sequence[str]) -> tuple[int, list[str]]:
    for index, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        names = _names(line)
        if "path" in names and "sentence" in names:
            if twice := [name for name in Row._fields if names.count(name) > 1]:
                raise UserError(f"{path}, line {index + 1}: two columns are named {twice[0]}. Keep one.")
            return index, names
    raise UserError(
        f"{path}, line 1: expected a header with the columns path and sentence, separated by tabs, but it "
        f"starts with {lines[0][:100]!r}. Unpack the file again, or save it as tab-separated text."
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


def read_table(path: Path) -> Iterator[Row]:
    lines = [line.removesuffix("\n") for line in files.read_lines(path)]
    if not any(map(str.strip, lines)):
        return
    index, names = _header(path, lines)
    columns = {name: names.index(name) for name in ("path", "sentence", "client_id", "locale") if name in names}
    width = max(number for number, name in enumerate(names, 1) if name)
    # Editors trim empty cells from a line's end. But a line that stops at the sentence may stop inside it.
    fewest = min(width, max(columns["path"], columns["sentence"]) + 2)
    index += 1
    while index < len(lines):
        cells, taken = _cells(lines[index]), 1
        if len(cells) != len(names):
            cells, taken = _quoted_row(lines[index : index + _MOST_LINES_IN_A_ROW], len(names)) or (cells, 1)
        is_header = len(cells) > columns["path"] and cells[columns["path"]].lower() == "path"
        if any(cells) and not is_header:
            if len(cells) < fewest or len(cells) > len(names):
                yield Row(index + 1, fault=f"{len(cells)} cells under a header of {width}")
            else:
                yield Row(index + 1, **{name: cells[at] for name, at in columns.items() if at < len(cells)})
        index += taken
