"""DeepSpeech's CSV, as programs and spreadsheets save it."""

import csv
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from deepspeech_tf import files, text
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError
from deepspeech_tf.manifests.sample import Sample

HEADER = ("wav_filename", "wav_filesize", "transcript")
_HEADER_SEARCH_LINES = 20
_MAX_FAULTS_SHOWN = 10
_AUDIO_PATH_CELL = re.compile(r"\.(wav|flac|mp3|ogg|opus)\s*[,;\t|]", re.IGNORECASE)


def _column_names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [re.sub("[ -]", "_", text.clean(cell).lower()) for cell in cells]


def _find_header(path: str, lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """Reads up to the header, past any title. Returns its line number, the delimiter and the names."""
    first = ""
    for number, line in enumerate(itertools.islice(lines, _HEADER_SEARCH_LINES), 1):
        first = first or line.strip()
        for delimiter in ",;\t|":
            names = _column_names(line[:10_000].replace("\0", ""), delimiter)
            if "wav_filename" in names and "transcript" in names:
                for name in ("wav_filename", "transcript"):
                    if names.count(name) > 1:
                        raise UserError(f"{path}, line {number}: two columns are named {name}. Keep one.")
                return number, delimiter, names
    if first.startswith("client_id"):
        raise UserError(f"{path} is a Common Voice table. Turn it into CSVs with import_cv2.")
    found = f"it starts with {first[:100]!r}" if first else "the file is empty"
    raise UserError(
        f"{path}, line 1: expected a header with the columns wav_filename and transcript, but {found}. "
        f'Make the first line "{",".join(HEADER)}"; the size column may be left out.'
    )


def _locate(folder: str, cell: str) -> str:
    """The audio's path. Windows separators and the other Unicode form are tried if need be."""
    path = os.path.join(folder, os.path.expanduser(cell))
    if ("\\" in cell or not cell.isascii()) and not os.path.exists(path):
        slashed = cell.replace("\\", "/")
        for spelling in (
            slashed,
            unicodedata.normalize("NFC", slashed),
            unicodedata.normalize("NFD", slashed),
        ):
            if os.path.exists(other := os.path.join(folder, spelling)):
                return other
    return path


def read_csv(path: str) -> list[Sample]:
    """The rows in file order. Relative audio paths start at the CSV's folder."""
    samples: list[Sample] = []
    faults = []
    with files.open_text(path, newline="") as file:
        header_line, delimiter, names = _find_header(path, file)
        audio_column, text_column = names.index("wav_filename"), names.index("transcript")
        width = max(index for index, name in enumerate(names) if name) + 1
        rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        line = header_line + 1
        try:
            for row in rows:
                cells = [cell.strip() for cell in row] + [""] * (width - len(row))
                if any(cells[width:]):
                    faults.append(
                        f"{path}, line {line}: {len(row)} cells under a header of {width}. "
                        f"Put a transcript that holds {delimiter!r} in double quotes."
                    )
                elif any(map(_swallowed_rows, cells)):
                    faults.append(
                        f'{path}, line {line}: a " is never closed, so the rows after it are read as '
                        'part of this one. Remove it, or quote the cell and double it ("").'
                    )
                elif cells[audio_column].lower() == "wav_filename":
                    log.info("%s, line %d: passing over a second header.", path, line)
                elif cells[audio_column] or cells[text_column]:
                    audio_path = cells[audio_column] and _locate(os.path.dirname(path), cells[audio_column])
                    samples.append(Sample(audio_path, text.clean(cells[text_column]), path, line))
                line = header_line + rows.line_num + 1
        except csv.Error as error:
            faults.append(f'{path}, line {line}: {error}. Look there for a " that is never closed.')
    if faults:
        more = len(faults) - _MAX_FAULTS_SHOWN
        raise UserError("\n".join(faults[:_MAX_FAULTS_SHOWN] + [f"... and {more} more."] * (more > 0)))
    return samples


def _swallowed_rows(cell: str) -> bool:
    _, *later_lines = cell.splitlines() or [""]
    return any(map(_AUDIO_PATH_CELL.search, later_lines))


def write_csv(path: str | Path, rows: Iterable[tuple[str | Path, str]]) -> None:
    """Write (audio path, transcript) rows. Audio within the CSV's folder gets a relative path."""
    folder = Path(os.path.abspath(path)).parent
    content = io.StringIO()
    writer = csv.writer(content, lineterminator="\n")
    writer.writerow(HEADER)
    for audio_path, transcript in rows:
        full = Path(os.path.abspath(audio_path))
        name = full.relative_to(folder) if full.is_relative_to(folder) else full
        size = full.stat().st_size if full.is_file() else 0
        writer.writerow((as_text_cell(name.as_posix()), size, as_text_cell(transcript)))
    files.write_text(path, content.getvalue())


def as_text_cell(value: str) -> str:
    """A leading space keeps a spreadsheet from running the cell as a formula. Our reader drops it."""
    return " " + value if value.startswith(("=", "+", "-", "@")) else value
