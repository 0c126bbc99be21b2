"""The lines of a large text file, which may be gzipped."""

import gzip
import io
import zlib
from collections.abc import Iterator

from deepspeech_tf import files
from deepspeech_tf.errors import UserError, explain_os_error

MAX_LINE = 20_000_000  # characters: a whole book may lie on one line


def first_bytes(path: str, count: int) -> bytes:
    try:
        with open(path, "rb") as file:
            if not file.seekable():
                raise UserError(f"{path} is a pipe, which cannot be read twice. Save its content as a file.")
            return file.read(count)
    except OSError as error:
        raise UserError(explain_os_error(error)) from None


def is_gzip(path: str) -> bool:
    return first_bytes(path, 2) == b"\x1f\x8b"


def read_lines(path: str) -> Iterator[str]:
    if not is_gzip(path):
        yield from files.read_lines(path, longest=MAX_LINE)
        return
    try:
        with io.BufferedReader(gzip.open(path)) as file:
            yield from files.decoded_lines(file, path, None, MAX_LINE)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise UserError(f"{path} is a damaged or unfinished gzip file. Download it again.") from None
