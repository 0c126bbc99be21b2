"""Reading text files as people save them, and writing files so that a crash cannot tear them."""

import codecs
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from deepspeech_tf.errors import UserError, explain_os_error

PARTIAL_SUFFIX = ".partial"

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


def _undecodable_line(path: Path) -> int:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                line.decode()
            except UnicodeDecodeError:
                return number
    return 1


@contextlib.contextmanager
def open_text(path: str | Path, newline: str | None = None) -> Iterator[TextIO]:
    """Open UTF-8, UTF-16 or UTF-32 text, with or without a byte-order mark.

    A legacy code page is refused: which one it is cannot be told, and a wrong guess changes letters.
    """
    path = Path(path)
    try:
        with path.open("rb") as raw:
            encoding = _encoding(raw.read(4096))
        file = path.open(encoding=encoding, newline=newline)
    except OSError as error:
        raise UserError(explain_os_error(error)) from None
    with file:
        try:
            yield file
        except UnicodeError:
            raise UserError(
                f"{path}, line {_undecodable_line(path)}: this is not UTF-8 text; it may be in a legacy "
                'code page. Save it as UTF-8 (in Excel: "CSV UTF-8").'
            ) from None


def read_text(path: str | Path) -> str:
    """The whole of a text file, with every kind of line end turned into "\\n"."""
    with open_text(path) as file:
        return file.read()


@contextlib.contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all, making its folder if need be."""
    path = Path(path)
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        with path.open("wb") as file:
            yield file
        return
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
