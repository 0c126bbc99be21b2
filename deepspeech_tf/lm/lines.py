"""The lines of a large text file, which may be gzipped."""

import gzip
import zlib
from collections.abc import Iterator

from deepspeech_tf import files
from deepspeech_tf.errors import UserError, explain_os_error


def first_bytes(path: str, count: int) -> bytes:
    try:
        with open(path, "rb") as file:
            if not file.seekable():
                raise UserError(f"{path} is a pipe, which cannot be read twice. Save its content as a file.")
            return file.read(count)
    except OSError as error:
        raise UserError(explain_os_error(error)) from None


def read_lines(path: str) -> Iterator[str]:
    if first_bytes(path, 2) != b"\x1f\x8b":
        with files.open_text(path) as file:
            yield from file
        return
    try:
        with gzip.open(path, "rt", encoding="utf-8-sig") as file:
            yield from file
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise UserError(f"{path} is a damaged or unfinished gzip file. Download it again.") from None
    except UnicodeError:
        raise UserError(f"{path} does not hold UTF-8 text. Unpack it, and save the text as UTF-8.") from None
