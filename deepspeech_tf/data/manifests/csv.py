"""DeepSpeech's CSV, as programs and spreadsheets save it."""

import csv
import io
import itertools
import os
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from deepspeech_tf import files
from deepspeech_tf.console import count, log
from deepspeech_tf.data import drafts, text
from deepspeech_tf.data.manifests.sample import Sample, seconds_text
from deepspeech_tf.errors import UserError

HEADER = ("wav_filename", "wav_filesize", "transcript")
HEADER_SEARCH_LINES = 20
_MAX_FAULTS_SHOWN = 10
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".webm", ".mp4", ".amr", ".3gp", ".wma")
_AUDIO_PATH_CELL = re.compile(rf"({'|'.join(map(re.escape, AUDIO_SUFFIXES))})\s*([,;\t|]|$)", re.IGNORECASE)
SPREADSHEET_ERROR = re.compile(r"#[¿¡]?[\w/]+[?!]|#N/A|Err:\d{3}")  # Excel translates them
_SPEAKER_COLUMNS = ("speaker", "speaker_id", "client_id")  # the first that is there counts
_LIKE_A_TIME_COLUMN = re.compile(r"start|begin|onset|offset|^from$|^t?min$")
_NO_TIME = ("", "na", "nan")  # as R and NumPy write a missing number
_TIME = re.compile(r"(?:(?:(\d{1,4}):)?(\d{1,6}):)?((?:\d{1,12}\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?) ?s?")


def seconds(cell: str) -> float | None:
    """Reads 75.5, 75,5, 1:15.5 or 0:01:15,500. Raises ValueError."""
    number = unicodedata.normalize("NFKC", text.clean(cell)).lower()
    if number in _NO_TIME:
        return None
    if "," in number and "." in number:  # the first of them only groups the thousands
        number = number.replace(min(",.", key=number.index), "")
    match = _TIME.fullmatch(re.sub(r"(?<=\d)[ '](?=\d{3})", "", number).replace(",", "."))
    if not match:
        raise ValueError(cell)
    return 3600 * int(match[1] or 0) + 60 * int(match[2] or 0) + float(match[3])


def speaker_name(cell: object) -> str:
    """pandas writes the number 12 as 12.0 once its column has a gap, and it must stay one speaker across files."""
    name = "" if cell is None or cell != cell else text.clean(str(cell))  # NaN is not equal to itself
    return name.removesuffix(".0") if name[:-2].isdecimal() else name


def column_name(cell: str) -> str:
    return re.sub("[ -]", "_", text.clean(cell).lower())


def _column_names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [*map(column_name, cells)]


def _find_header(path: str, lines: Iterator[str], labelled: bool) -> tuple[int, str, list[str]]:
    """Reads up to the header, past any title. Returns its line number, the delimiter and the names."""
    first = ""
    needed = {"wav_filename", "transcript"} if labelled else {"wav_filename"}
    for number, line in enumerate(itertools.islice(lines, HEADER_SEARCH_LINES), 1):
        first = first or line.strip()
        for delimiter in ",;\t|":
            names = _column_names(line[:10_000].replace("\0", ""), delimiter)
            if needed <= set(names):
                for name in ("wav_filename", "transcript", "start", "end", "speaker"):
                    if names.count(name) > 1:
                        raise UserError(f"{path}, line {number}: two columns are named {name}. Keep one.")
                if ("start" in names) != ("end" in names):
                    raise UserError(
                        f"{path}, line {number}: a segment needs both of the columns start and end, in seconds. "
                        "Add the other one, or rename this one if each file is a whole clip."
                    )
                return number, delimiter, names
    if first.startswith("client_id"):
        raise UserError(f"{path} is a Common Voice table. Turn it into CSVs with import_cv2.")
    found = f"it starts with {first[:100]!r}" if first else "the file is empty"
    raise UserError(
        f"{path}, line 1: expected a header with the columns wav_filename and transcript, but {found}. "
        f'Make the first line "{",".join(HEADER)}"; the size column may be left out.'
    )


def _locate(folder: str, cell: str) -> str:
    """The audio's path. Windows separators, the other Unicode form and no invisible marks are tried if need be."""
    path = os.path.join(folder, os.path.expanduser(cell) if cell.startswith("~") and "\0" not in cell else cell)
    if ("\\" in cell or not cell.isascii()) and not os.path.exists(path):
        slashed = text.remove_invisible(cell).replace("\\", "/")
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
    return list(iterate_csv(path))


def iterate_csv(path: str, labelled: bool = True) -> Iterator[Sample]:
    """As `read_csv`, a row at a time. Faulty rows are reported together, at the end.

    Unless `labelled`, the transcripts may be missing, or be a model's uncorrected drafts.
    """
    lines = files.read_lines(path, newline="")
    header_line, delimiter, names = _find_header(path, lines, labelled)
    table = _Table(path, delimiter, names, labelled)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = header_line + 1
    try:
        for row in rows:
            if sample := table.sample(row, line):
                yield sample
            line = header_line + rows.line_num + 1
    except csv.Error:
        table.fault(line, f'a cell is over {csv.field_size_limit():,} characters long. Is a " never closed?')
    table.finish()


class _Table:
    """The rows under one header."""

    def __init__(self, path: str, delimiter: str, names: list[str], labelled: bool) -> None:
        self._path, self._folder, self._delimiter = path, os.path.dirname(path), delimiter
        self._width = max(index for index, name in enumerate(names) if name) + 1
        self._audio_column = names.index("wav_filename")
        self._names = names[: self._width]
        self._text_column = self._column("transcript")
        self._time_columns = (self._column("start"), self._column("end"))
        self._speaker_column = self._column(*_SPEAKER_COLUMNS)
        self._mark_column = self._column(drafts.UNCHECKED) if labelled else self._width
        self._drafts: list[int] = []  # the lines that are still as a model wrote them
        self._unread_times = "" if "start" in names else next(filter(_LIKE_A_TIME_COLUMN.search, names), "")
        self._open_ended: list[int] = []  # the lines that give only one of start and end
        self._previous = Sample("", "", "", 0)
        self._header_cells = len(names)
        self._lengths: Counter[int] = Counter()  # of the rows, in cells
        self._first_line: dict[int, int] = {}  # of each length
        self._faults: list[str] = []
        self._num_faults = 0

    def _column(self, *names: str) -> int:
        """One that the header lacks is given the place after the last, whose cell is always empty."""
        return next((self._names.index(name) for name in names if name in self._names), self._width)

    def fault(self, line: int, cause: str) -> None:
        self._num_faults += 1
        if self._num_faults <= _MAX_FAULTS_SHOWN:
            self._faults.append(f"{self._path}, line {line}: {cause}")

    def _too_many_cells(self, line: int, cells: int) -> None:
        what = "a transcript or a time" if "start" in self._names else "a transcript"
        fix = f"Put {what} that holds {self._delimiter!r} in double quotes."
        self.fault(line, f"{cells} cells under a header of {self._width}. {fix}")

    def sample(self, row: list[str], line: int) -> Sample | None:
        cells = [*map(str.strip, row), *[""] * (self._width + 1 - len(row))]
        audio, transcript = cells[self._audio_column], cells[self._text_column]
        if any(cells[self._width :]):
            self._too_many_cells(line, len(row))
        elif not "".join(cells).isprintable() and self._has_swallowed_rows(cells):
            self.fault(
                line,
                'a " is never closed, so the rows after it are read as part of this one. '
                'Remove it, or quote the cell and double it ("").',
            )
        elif SPREADSHEET_ERROR.fullmatch(transcript) and not transcript.islower():
            self.fault(line, f"a spreadsheet took the transcript for a formula, and left {transcript}. Type it again.")
        elif text.remove_invisible(audio).lower() == "wav_filename":
            if self._read_columns([*map(column_name, cells)]) != self._read_columns([*self._names, ""]):
                self.fault(line, "a second header has its columns in another order. Pass the two files apart.")
            log.info("%s, line %d: passing over a second header.", self._path, line)
        elif self._is_fragment(row, audio, transcript):
            fix = "If a line break split a transcript, join the two lines, or put the cell in double quotes."
            self.fault(line, f"{self._delimiter.join(row)[:60]!r} names no audio file. {fix} Else delete the line.")
        elif audio or transcript:
            self._lengths[len(row)] += 1
            self._first_line.setdefault(len(row), line)
            if cells[self._mark_column] and cells[self._mark_column] == drafts.mark(transcript):
                self._drafts.append(line)
            return self._with_times(cells, line)
        return None

    def _read_columns(self, cells: list[str]) -> list[str]:
        return [cells[column] for column in (self._text_column, *self._time_columns, self._speaker_column)]

    def _with_times(self, cells: list[str], line: int) -> Sample | None:
        transcript, start_cell, end_cell, speaker = self._read_columns(cells)
        try:
            start, end = (seconds(start_cell), seconds(end_cell)) if start_cell or end_cell else (None, None)
        except ValueError as error:
            self.fault(line, f"{error.args[0][:40]!r} is not a time. Give seconds into the file, as 75.5 or 0:01:15.5.")
            return None
        if end is not None and end <= (start or 0):
            fix = "Give the time at which the segment ends, not its length, and use no thousands separator."
            self.fault(line, f"its end, {end_cell}, is not after its start, {start_cell or 0}. {fix}")
            return None
        if (start is None) != (end is None):
            self._open_ended.append(line)
        audio = cells[self._audio_column] and _locate(self._folder, cells[self._audio_column])
        speaker = speaker and speaker_name(speaker)
        sample = Sample(audio, text.clean(transcript), self._path, line, start=start, end=end, speaker=speaker)
        if self._unread_times and audio == self._previous.path and sample.transcript != self._previous.transcript:
            self.fault(
                line,
                f"it gives the file of the row above another transcript, and the column {self._unread_times} is not "
                "read. If the rows are segments, name their columns start and end, and give them in seconds.",
            )
            self._unread_times = ""
        self._previous = sample
        return sample

    def _is_fragment(self, row: list[str], audio: str, transcript: str) -> bool:
        """Skipping the rest of a broken transcript would leave its other part to be trained on."""
        if self._text_column == self._width or not (audio or transcript):
            return False
        incomplete = len(row) <= max(self._audio_column, self._text_column) or not transcript
        return incomplete and not _AUDIO_PATH_CELL.search(audio) and not os.path.isfile(_locate(self._folder, audio))

    def _has_swallowed_rows(self, cells: list[str]) -> bool:
        """Do the later lines of a cell name audio? A file's own name may hold a line break."""
        audio = cells[self._audio_column]
        if os.path.isfile(_locate(self._folder, audio)):
            cells = [cell for cell in cells if cell != audio]
        for line in (line for cell in cells for line in cell.splitlines()[1:]):
            audio = "".join(line.split(self._delimiter)[self._audio_column :][:1]).strip()
            if _AUDIO_PATH_CELL.search(line) or os.path.isfile(_locate(self._folder, audio)):
                return True
        return False

    def finish(self) -> None:
        # Where an empty column follows the transcript, an unquoted delimiter shows only as a longer row.
        if self._text_column < self._width - 1 and self._lengths:
            usual = min(statistics.multimode(self._lengths.elements()))
            for length, line in self._first_line.items():
                if length > max(usual, self._header_cells):
                    self._too_many_cells(line, length)
                elif length > usual > self._text_column:
                    log.warning(
                        "%s, line %d has %d cells, and most rows have %d. If its transcript holds %r, put it in "
                        "double quotes, or only its first part is used.",
                        self._path,
                        line,
                        length,
                        usual,
                        self._delimiter,
                    )
        if self._open_ended:
            log.warning(
                "%s has %s with only one of start and end, first on line %d. The other is the file's own.",
                self._path,
                count(len(self._open_ended), "row"),
                self._open_ended[0],
            )
        if self._drafts:
            self.fault(
                self._drafts[0],
                f"this is a model's draft, with {count(len(self._drafts), 'row')} that nobody has corrected. "
                "import_corpus takes the corrected rows from it, and train's --unlabelled_files its audio. "
                f'If you have checked every row, delete the column "{drafts.UNCHECKED}".',
            )
        if more := self._num_faults - len(self._faults):
            self._faults.append(f"... and {more:,} more.")
        if self._faults:
            raise UserError("\n".join(self._faults))


def write_csv(path: str | Path, rows: Iterable[Sample | tuple[str | Path, str]]) -> None:
    """Write samples, or (audio path, transcript) pairs. Audio within the CSV's folder gets a relative path.

    The columns start, end and speaker are written only if a sample has them.
    """
    files.write_text(path, csv_text(path, rows))


def csv_text(
    path: str | Path | None,
    rows: Iterable[Sample | tuple[str | Path, str]],
    more_columns: Mapping[str, Sequence[str]] | None = None,
    columns: Sequence[str] = (),
) -> str:
    """What `write_csv` would write to `path`. Without a path, that of every audio file is absolute.

    Those of start, end and speaker that `columns` names are written even if no sample has them.
    """
    more_columns = more_columns or {}
    samples = [row if isinstance(row, Sample) else Sample(str(row[0]), row[1], "", 0) for row in rows]
    times = ["start", "end"] if "start" in columns or any(sample.is_segment for sample in samples) else []
    speaker = ["speaker"] if "speaker" in columns or any(sample.speaker for sample in samples) else []
    columns = [*HEADER, *times, *speaker]
    folder = Path(os.path.abspath(path)).parent if path else None
    lines = [csv_line([*columns, *more_columns])]
    for sample, *more in zip(samples, *more_columns.values(), strict=True):
        full = Path(os.path.abspath(sample.path))
        name = (full.relative_to(folder) if folder and full.is_relative_to(folder) else full).as_posix()
        cells = {
            "wav_filename": f"./{name}" if name[0] == "~" or name[0].isspace() else name,
            "wav_filesize": str(full.stat().st_size if full.is_file() else 0),
            "transcript": sample.transcript,
            "start": "" if sample.start is None else seconds_text(sample.start),
            "end": "" if sample.end is None else seconds_text(sample.end),
            "speaker": sample.speaker,
        }
        lines.append(csv_line([*(cells[column] for column in columns), *more]))
    return "".join(lines)


def csv_line(cells: Iterable[str]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(as_text_cell, cells))  # its own line end makes it quote both \r and \n
    return line.getvalue().removesuffix("\r\n") + "\n"


def as_text_cell(value: str) -> str:
    """A leading space keeps a spreadsheet from running the cell as a formula. Our reader drops it."""
    return " " + value if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
