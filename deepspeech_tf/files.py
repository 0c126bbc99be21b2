"""Reading text as people save it, and the one way to write a file.

A file is replaced only if we wrote it, it is unchanged, and it is no input of the running command. Each folder that we
write to has a hidden record for this, with one line a write: the file's name, its SHA-256 and its kind. A line is
appended before the file is renamed into place, and none is ever removed. So a kill at any moment leaves a file that the
record knows, writers need no lock, and the record stays true when its folder is moved or copied.
"""

import codecs
import contextlib
import hashlib
import io
import json
import math
import os
import re
import secrets
import shutil
import threading
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from deepspeech_tf.console import escaped, log
from deepspeech_tf.errors import ProtectedFile, UserError, explain_os_error

RECORD_FILE = ".deepspeech-tf-written"
PARTIAL_SUFFIX = ".partial"
MAX_LINE = 1_000_000  # characters
MAX_SMALL_FILE = 1_000_000  # characters of an alphabet, a config or a flagfile

_STREAM = re.compile(r"/dev/std(out|err)|/(dev|proc/[^/]+)/fd/\d+")  # even when it is redirected to a file
_SAVE_AS_TEXT = 'Save it as UTF-8 text (in Excel: "CSV UTF-8")'
_NOT_TEXT = {
    b"PK\x03\x04": f"a workbook, a document or a zip archive. {_SAVE_AS_TEXT}",
    b"\xd0\xcf\x11\xe0": f"an Excel or Word document. {_SAVE_AS_TEXT}",
    rb"\{\\rtf": "rich text (RTF). Save it as plain UTF-8 text",
    b"%PDF-": "a PDF. Copy its text into a UTF-8 text file",
    b".{257}ustar": "a tar archive. Unpack it",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with git lfs pull",
    b"RIFF....WAVE|fLaC|OggS|ID3[\x02-\x04]": "audio. List clips in a CSV, and name that",
}


def read_lines(path: str | Path, newline: str | None = None, longest: int = MAX_LINE) -> Iterator[str]:
    """The lines of UTF-8, UTF-16 or UTF-32 text, which may be compressed (gzip, bzip2, xz, zstd). A pipe will do.

    A legacy code page is refused: which one it is cannot be told, and a wrong guess changes letters.
    """
    from xopen import xopen

    try:
        # Given a file without a name, xopen goes by the content: browsers unpack a download and leave ".gz" on it.
        with (
            open(path, "rb") as named,
            open(named.fileno(), "rb", closefd=False) as nameless,
            xopen(nameless, "rb", threads=0) as unpacked,
        ):
            yield from _decoded_lines(io.BufferedReader(unpacked), str(path), newline, longest)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each decompressor has exceptions of its own
        if isinstance(error, OSError) and error.errno:
            raise UserError(explain_os_error(error)) from None
        raise UserError(f"{path} is a damaged or unfinished compressed file ({error}). Download it again.") from None


def _encoding(head: bytes) -> str:
    """Only a byte-order mark or many zero bytes speak for UTF-16 or UTF-32: any bytes could pass for Chinese."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        candidates = ["utf_16", "utf_32"]
    elif head.rstrip(b"\0").count(0) > len(head) // 16:
        candidates = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
    else:
        return "utf-8-sig"
    from charset_normalizer import from_bytes

    for cut in (0, 1, 2, 3):  # the head may end inside a character
        if match := from_bytes(head[: len(head) - cut], cp_isolation=candidates, threshold=math.inf).best():
            return match.encoding
    return "utf-8-sig"


def _decoded_lines(file: "io.BufferedReader[Any]", name: str, newline: str | None, longest: int) -> Iterator[str]:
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


@dataclass(frozen=True)
class Kind:
    """A kind of output. One never replaces another: test results cannot take the place of an imported CSV.

    `is_unrecorded_ours` recognises our own work by its content. It is asked only about a name that the record lacks, as
    in a folder from a release that kept no record.
    """

    name: str = ""
    is_unrecorded_ours: Callable[[Path], bool] = lambda path: False


FIXED_NAME = Kind()  # for the outputs whose names we choose. A file that the user names needs a kind of its own
TEST_RESULTS = Kind("test results")
SKIPPED_CLIPS = Kind("skipped clips")


@dataclass
class _Record:
    """What has been read of one folder's record. Only new lines are read, so thousands of outputs take linear time."""

    kinds: dict[str, dict[str, str]] = field(default_factory=dict)  # file name -> SHA-256 -> kind
    last_line: bytes = b""
    end: int = 0

    def catch_up(self, file: BinaryIO) -> None:
        file.seek(self.end - len(self.last_line))
        if file.read(len(self.last_line)) != self.last_line:  # another record has taken its place
            self.kinds, self.last_line, self.end = {}, b"", file.seek(0)
        for line in file:
            if not line.endswith(b"\n"):  # still being written
                return
            self.last_line, self.end = line, self.end + len(line)
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a line that a crash tore
                entry = json.loads(line[line.rfind(b'{"name":') :])
                self.kinds.setdefault(entry["name"], {})[entry["sha256"]] = entry["kind"]


_records: dict[Path, _Record] = {}
_records_lock = threading.Lock()
_inputs: set[tuple[int, int, int]] = set()


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _name(path: Path) -> str:
    return unicodedata.normalize("NFC", path.name)  # macOS may decompose the names in a copy


def _sha256(path: Path) -> str:
    if path.is_dir():  # such as a SavedModel
        listing = sorted((part.relative_to(path).parts, _sha256(part)) for part in path.rglob("*") if part.is_file())
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _versions(path: Path) -> Mapping[str, str]:
    """SHA-256 -> kind, of all that we have written under this name in this folder."""
    try:
        with _records_lock, (path.parent / RECORD_FILE).open("rb") as file:
            known = _records.setdefault(path.parent, _Record())
            known.catch_up(file)
            return known.kinds.get(_name(path), {})
    except OSError:
        return {}


def recorded_kind(path: str | Path) -> str | None:
    """The name of the kind that this file was written as. None if we did not write it, or it has changed."""
    path = _real(path)
    if not (path.exists() and _versions(path)):
        return None
    digest = _sha256(path)  # first: another process may be replacing the file, and its line precedes its rename
    return _versions(path).get(digest)


def record(content: Path, path: Path, kind: str) -> None:
    """Note that the file or folder `content` is ours, and is about to be renamed to `path`."""
    line = json.dumps({"name": _name(path), "sha256": _sha256(content), "kind": kind}) + "\n"
    try:
        with (path.parent / RECORD_FILE).open("ab") as file:
            file.write(line.encode())
            file.flush()
            os.fsync(file.fileno())
    except PermissionError as error:  # it may be another user's, in a shared folder
        log.warning("%s cannot be written, so a later command will not replace %s.", error.filename, path.name)


def _identity(path: str | Path) -> tuple[int, int, int] | None:
    """The same through every link and spelling. The time tells a file from a later one that reuses its inode."""
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_mtime_ns


def protect_inputs(paths: Iterable[str | Path]) -> None:
    """Keep every output off these files, until `forget_inputs`. A command adds those that its words name."""
    _inputs.update(filter(None, map(_identity, paths)))


def forget_inputs() -> None:
    _inputs.clear()


def is_input(path: str | Path) -> bool:
    return _identity(path) in _inputs


def is_stream(path: str | Path) -> bool:
    """Whether this is a pipe, a device or one of our descriptors: written to as it is, and never replaced."""
    is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return is_special or bool(_STREAM.fullmatch(str(path)))


def why_protected(path: str | Path, kind: Kind = FIXED_NAME) -> str | None:
    """Why the file at `path` must stay, as in "PATH was changed ...". None if we may write there."""
    if is_stream(path):
        return None
    path = _real(path)
    if not path.is_file():
        return "is a folder" if path.exists() else None
    if is_input(path):
        return "is an input of this command"
    if not path.stat().st_size:  # as mktemp leaves it
        return None
    if not _versions(path):
        return None if kind.is_unrecorded_ours(path) else "exists, and deepspeech-tf has no record of writing it"
    found = recorded_kind(path)
    if found is None:
        return "was changed after deepspeech-tf wrote it"
    return None if found == kind.name else "holds another kind of output"


def require_replaceable(path: str | Path, kind: Kind = FIXED_NAME, flag: str = "") -> None:
    if why := why_protected(path, kind):
        if flag:
            raise ProtectedFile(f"--{flag}: {path} {why}, so it is kept. Move it away, or use another --{flag}.")
        raise ProtectedFile(f"{path} {why}, so it is kept. Move it away, or write somewhere else.")


def require_writable(path: str | Path, flag: str, *, folder: bool, kind: Kind = FIXED_NAME) -> None:
    """Fail now, not after hours of work, if a file or folder cannot be made at `path`, or a file there must stay."""
    typed, path = path, Path(path).absolute()
    if path.exists() and path.is_dir() != folder:
        wanted, found = ("folder", "file") if folder else ("file", "folder")
        raise UserError(f"--{flag} must name a {wanted}, but {path} is a {found}.")
    if not folder:
        require_replaceable(typed, kind, flag)
    existing = next(place for place in (path, *path.parents) if place.exists())
    if existing != path and not existing.is_dir():
        raise UserError(f"--{flag}: {path} cannot be made, since {existing} is a file. Use another path.")
    if not os.access(existing, os.W_OK):
        raise UserError(f"--{flag}: {existing} cannot be written to. Change its permissions, or use another.")


@contextlib.contextmanager
def _staged(path: str | Path, approve: Callable[[Path, Path], bool]) -> Iterator[BinaryIO]:
    """Write beside `path`, making its folder if need be, and rename if `approve(new file, target)` agrees."""
    if is_stream(path):
        with open(path, "ab") as stream:
            yield stream
        return
    target = _real(path)
    partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if approve(partial, target):
            with contextlib.suppress(OSError):
                shutil.copymode(target, partial)  # a private file stays private
            partial.replace(target)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def atomic_write(path: str | Path, kind: Kind = FIXED_NAME) -> contextlib.AbstractContextManager[BinaryIO]:
    """Write a file that appears whole or not at all. Raises `ProtectedFile` if other bytes there must stay."""

    def approve(new: Path, target: Path) -> bool:
        if target.is_file() and target.stat().st_size == new.stat().st_size and _sha256(target) == _sha256(new):
            if not is_input(target) and recorded_kind(target) is None:
                record(new, target, kind.name)
            return False
        require_replaceable(path, kind)
        record(new, target, kind.name)
        return True

    return _staged(path, approve)


def overwrite(path: str | Path, record_as: str | None = None) -> contextlib.AbstractContextManager[BinaryIO]:
    """Like `atomic_write`, with no check: the caller has made sure that the file is its own, or was asked to edit it.

    A file that was recorded as ours stays so. Any other stays unrecorded, unless `record_as` names a kind for it.
    """

    def approve(new: Path, target: Path) -> bool:
        if (kind := record_as or recorded_kind(target)) is not None:
            record(new, target, kind)
        return True

    return _staged(path, approve)


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # a file name need not be UTF-8


def write_text(path: str | Path, text: str, kind: Kind = FIXED_NAME) -> None:
    with atomic_write(path, kind) as file:
        file.write(_encoded(escaped(text) if is_stream(path) else text))  # a stream may be the terminal


def write_all(texts: Mapping[Path, str], flag: str) -> None:
    """Write files that belong together: none, if one that is there must stay."""
    for path, text in texts.items():
        content = _encoded(text)
        if not (path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content):
            require_replaceable(path, flag=flag)
    for path, text in texts.items():
        write_text(path, text)


def write_or_keep(path: str | Path, text: str, kind: Kind = FIXED_NAME) -> bool:
    """Write a by-product, which is no reason to stop. False, with a warning, if the file there was kept."""
    try:
        write_text(path, text, kind)
    except ProtectedFile:
        log.warning("%s %s, so it is kept as it is.", path, why_protected(path, kind))
        return False
    return True


def remove(path: Path, kind: Kind = FIXED_NAME) -> None:
    """Delete an output that is out of date, unless it must stay."""
    if path.is_file() and not why_protected(path, kind):
        path.unlink(missing_ok=True)


def user_folder(variable: str, default: str) -> Path:
    """An XDG base folder, such as `user_folder("XDG_CACHE_HOME", ".cache")`."""
    return Path(os.environ.get(variable) or os.path.expanduser(f"~/{default}"))


def cache_folder() -> Path:
    return user_folder("XDG_CACHE_HOME", ".cache") / "deepspeech-tf"
