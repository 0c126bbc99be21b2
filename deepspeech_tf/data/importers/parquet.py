"""Hugging Face's Parquet files. Audio that lies inside one is written out as it is, since a CSV can only name files."""

import hashlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from deepspeech_tf import console, files
from deepspeech_tf.data.importers import lists
from deepspeech_tf.data.importers.folder import MEDIA_SUFFIXES, Recordings
from deepspeech_tf.data.importers.tiers import Document
from deepspeech_tf.data.manifests.csv import column_name
from deepspeech_tf.errors import UserError

# Speech hardly compresses, and a table of names and sentences to about a tenth.
_MOST_EXPANSION, _FREE_BYTES = 30, 50_000_000
_FREE_ROWS, _LEAST_BYTES_A_ROW = 10_000, 4
_BATCH_BYTES = 200_000_000
_SUFFIXES = {b"RIFF": ".wav", b"fLaC": ".flac", b"OggS": ".ogg"}


def _rows(path: Path) -> Iterator[lists.Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        command = console.command_line(sys.executable, "-m", "pip", "install", "pyarrow")
        raise UserError(f"{path} is a Parquet file, and reading one needs pyarrow: {command}") from None
    size = path.stat().st_size
    budget = _FREE_BYTES + _MOST_EXPANSION * size
    bomb = UserError(f"{path} would unpack to far more than speech or text of its size can, so it is not read.")
    try:
        with path.open("rb") as opened:
            file = pyarrow.parquet.ParquetFile(opened)
            groups = [*map(file.metadata.row_group, range(file.num_row_groups))]
            chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
            sizes = [chunk.total_uncompressed_size for chunk in chunks]
            most_rows = _FREE_ROWS + size // _LEAST_BYTES_A_ROW
            if sum(sizes) > budget or sum(group.num_rows for group in groups) > most_rows:
                raise bomb
            # No lists, since one cell of a few bytes can stand for a list of any length.
            columns = [column.path for column in file.schema if not column.max_repetition_level]
            # A value is stored once however many rows have it, so each row may be as large as a whole group.
            largest = max((group.total_byte_size for group in groups), default=0)
            batch_size = min(1000, max(1, _BATCH_BYTES // max(1, largest)))
            number = 0
            for batch in file.iter_batches(batch_size, columns=columns, use_threads=False):
                if (budget := budget - batch.nbytes) < 0:
                    raise bomb
                for cells in batch.to_pylist():
                    number += 1
                    yield f"{path}, row {number}", {column_name(name): cell for name, cell in cells.items()}
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        fix = "Download it again, or in a Git clone run git lfs pull."
        raise UserError(f"{path} is damaged or unfinished ({str(error)[:80].strip()}). {fix}") from None


def _embedded(cells: Mapping[str, Any], audio_dir: Path) -> tuple[Path, bytes] | None:
    """A row's audio, and where it goes. Its content names it, so no row can choose a place or take another's."""
    for cell in cells.values():
        content, stored = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, "")
        suffix = PurePosixPath(str(stored)).suffix.lower()
        if content and isinstance(content, bytes) and (suffix in MEDIA_SUFFIXES or not suffix):
            suffix = _SUFFIXES.get(content[:4], suffix or ".audio")
            return audio_dir / f"{hashlib.sha256(content).hexdigest()[:20]}{suffix}", content
    return None


def read_parquet(path: Path, recordings: Recordings, audio_dir: Path) -> Document:
    """Nothing is written until the whole file has been read, and its column is chosen."""
    listed = lists.locator(path, recordings)

    def locate(cells: Mapping[str, Any]) -> str:
        return str(audio[0]) if (audio := _embedded(cells, audio_dir)) else listed(cells)

    def write_audio() -> None:
        for _, cells in console.progress(_rows(path), f"Writing the audio of {path.name}"):
            if (audio := _embedded(cells, audio_dir)) and not audio[0].exists():
                with files.atomic_write(audio[0]) as file:
                    file.write(audio[1])

    document = lists.table(path, _rows(path), locate)
    if document.left_out and not document.tiers:
        raise UserError(f"{path} has no column of audio files, either as bytes or as paths in file_name.")
    document.write_audio = write_audio
    return document
