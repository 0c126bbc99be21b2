"""Reading text files as people save them, and writing files so that a crash cannot tear them."""

import codecs
import contextlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from deepspeech_tf.errors import UserError, explain_os_error

PARTIAL_SUFFIX = ".partial"
MAX_LINE = 1_000_000  # characters
MAX_SMALL_FILE = 1_000_000  # characters of an alphabet, a config or a flagfile

_STREAM = re.compile(r"/dev/(std|fd/)|/proc/")  # even when it is redirected to a file
_SAVE_AS_TEXT = 'Save it as UTF-8 text (in Excel: "CSV UTF-8")'
_NOT_TEXT = {
    b"PK\x03\x04": f"a workbook, a document or a zip archive. {_SAVE_AS_TEXT}",
    b"\xd0\xcf\x11\xe0": f"an Excel or Word document. {_SAVE_AS_TEXT}",
    rb"\{\\rtf": "rich text (RTF). Save it as plain UTF-8 text",
    b"%PDF-": "a PDF. Copy its text into a UTF-8 text file",
    b"\x1f\x8b": "a gzip file. Unpack it",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with git lfs pull",
    b"RIFF....WAVE|fLaC|OggS|ID3[\x02-\x04]": "audio. List clips in a CSV, and name that",
}

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 without a mark: ASCII characters leave a zero in every other byte.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8 and min(even, odd) == 0:
        return "utf-16-le" if odd else "utf-16-be"
    return "utf-8-sig"


def read_lines(path: str | Path, newline: str | None = None, longest: int = MAX_LINE) -> Iterator[str]:
    """The lines of UTF-8, UTF-16 or UTF-32 text, with or without a byte-order mark. A pipe will do.

    A legacy code page is refused: which one it is cannot be told, and a wrong guess changes letters.
    """
    try:
        with open(path, "rb") as file:
            yield from decoded_lines(file, str(path), newline, longest)
    except OSError as error:
        raise UserError(explain_os_error(error)) from None


def decoded_lines(file: "io.BufferedReader[Any]", name: str, newline: str | None, longest: int) -> Iterator[str]:
    head = file.peek(4096)[:4096]
    for start, what in _NOT_TEXT.items():
        if re.match(start, head, re.DOTALL):
            raise UserError(f"{name} is not plain text, but {what}.")
    # Bytes that are not UTF-8 become surrogates, so that their line can be named.
    with io.TextIOWrapper(file, _encoding(head), "surrogateescape", newline) as decoded:
        number = 0
        try:
            for number, line in enumerate(iter(lambda: decoded.readline(longest + 1), ""), 1):
                if len(line) > longest:
                    raise UserError(f"{name}, line {number} is over {longest:,} characters long. Is it the right file?")
                if not line.isascii():
                    line.encode()
                yield line
        except UnicodeEncodeError:
            raise UserError(
                f"{name}, line {number}: this is not UTF-8 text; it may be in a legacy "
                'code page. Save it as UTF-8 (in Excel: "CSV UTF-8").'
            ) from None
        except UnicodeError:
            raise UserError(f"{name} is cut short or damaged after line {number}. Save it again, as UTF-8.") from None


def read_text(path: str | Path, longest: int = MAX_SMALL_FILE) -> str:
    """The whole of a small text file, with every kind of line end turned into "\\n"."""
    content = io.StringIO()
    for line in read_lines(path, longest=longest):
        content.write(line)
        if content.tell() > longest:
            raise UserError(f"{path} is over {longest:,} characters long. Is it the right file?")
    return content.getvalue()


@contextlib.contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all, making its folder if need be."""
    path = Path(path)
    if _STREAM.match(str(path)) or (path.exists() and not path.is_file()):
        with path.open("ab") as file:
            yield file
        return
    if path.is_symlink():
        path = Path(os.path.realpath(path))
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_text(path: str | Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # a file name need not be UTF-8


def require_writable(path: str | Path, flag: str, *, folder: bool) -> None:
    """Fail now, not after hours of work, if a file or folder cannot be made at `path`."""
    path = Path(path).absolute()
    if path.exists() and path.is_dir() != folder:
        wanted, found = ("folder", "file") if folder else ("file", "folder")
        raise UserError(f"--{flag} must name a {wanted}, but {path} is a {found}.")
    existing = next(place for place in (path, *path.parents) if place.exists())
    if existing != path and not existing.is_dir():
        raise UserError(f"--{flag}: {path} cannot be made, since {existing} is a file. Use another path.")
    if not os.access(existing, os.W_OK):
        raise UserError(f"--{flag}: {existing} cannot be written to. Change its permissions, or use another.")


def user_folder(variable: str, default: str) -> Path:
    """An XDG base folder, such as `user_folder("XDG_CACHE_HOME", ".cache")`."""
    return Path(os.environ.get(variable) or os.path.expanduser(f"~/{default}"))


def cache_folder() -> Path:
    return user_folder("XDG_CACHE_HOME", ".cache") / "deepspeech-tf"
