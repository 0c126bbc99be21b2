"""What reaches the terminal. Notices and progress bars go to standard error, and results to standard output."""

import contextlib
import io
import logging
import os
import re
import shlex
import sys
import tempfile
import textwrap
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TextIO, TypeVar

from tqdm import tqdm

T = TypeVar("T")

log = logging.getLogger("deepspeech_tf")

PLAIN_LINE_INTERVAL_S = 15.0
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)
# Control characters but for tab and line feed, and the marks that reverse the direction of a line.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_bars_wanted = True
_recipe_flags: frozenset[str] = frozenset()
_set_aside: list[int] = []  # standard error's descriptors, while `native_noise_hidden` has it


def escaped(text: str) -> str:
    """Text that cannot steer a terminal. The escapes are JSON's, so JSON keeps its meaning."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escaped(record.getMessage()), ()
    return True


log.addFilter(_escape_record)  # on the logger, so that it also holds for the handlers of a program that calls the API


class EscapedStream:
    """Stands in for a text stream, and escapes all that is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(escaped(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def discard(stream: TextIO) -> None:
    """Send all further output of a closed pipe nowhere, so that writing and flushing it no longer fail."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        # A closed log pipe must not end a run that has taken days.
        try:
            if _set_aside and sys.stderr is sys.__stderr__:
                os.write(_set_aside[0], f"{prefix}{record.getMessage()}\n".encode(errors="backslashreplace"))
            else:
                tqdm.write(prefix + record.getMessage(), file=sys.stderr)
        except BrokenPipeError:
            discard(sys.stderr)
        except OSError:
            pass


def configure(log_level: int, show_progressbar: bool = True) -> None:
    """Print notices from DeepSpeech's level (0 debug to 3 error) upwards."""
    global _bars_wanted
    _bars_wanted = show_progressbar
    log.handlers = [_Handler()]
    log.propagate = False
    log.setLevel(_LEVELS[log_level])


@contextlib.contextmanager
def only_errors() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def set_recipe_flags(names: Iterable[str]) -> None:
    global _recipe_flags
    _recipe_flags = frozenset(names)


def is_recipe_flag(name: str) -> bool:
    """Whether a recipe set this option. The user never typed it, so no warning should blame it."""
    return name in _recipe_flags


def bars_shown() -> bool:
    return _bars_wanted and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)


def progress(items: Iterable[T], title: str, total: int | None = None, unit: str = "clips") -> Iterator[T]:
    """Yield `items`, with a bar on a terminal and an occasional plain line elsewhere."""
    if bars_shown():
        yield from tqdm(items, escaped(title), total, leave=False, unit=f" {unit}", delay=0.5, dynamic_ncols=True)
        return
    last_line = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last_line > PLAIN_LINE_INTERVAL_S:
            last_line = time.monotonic()
            log.info("%s: %s%s %s", title, f"{done:,}", f" of {total:,}" if total else "", unit)
        yield item


@contextlib.contextmanager
def native_noise_hidden() -> Iterator[None]:
    """Hide what compiled libraries write to standard error, unless the log level is debug. Our notices still show."""
    if log.isEnabledFor(logging.DEBUG):
        yield
        return
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        _set_aside.append(saved)
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(saved, 2)
            _set_aside.remove(saved)
            os.close(saved)


def duration(seconds: float) -> str:
    """A time span in the unit that a person would use."""
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    if seconds < 2 * 86400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:.1f} days"


def size(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:,.1f} GB" if num_bytes >= 1e9 else f"{max(1, num_bytes / 1e6):.0f} MB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def command_line(*words: object) -> str:
    """A command for the user to paste into a shell."""
    return shlex.join(map(str, words))


def table(rows: Iterable[Sequence[object]], right: Collection[int] = (), indent: int = 0) -> str:
    """Rows as aligned columns, measured as a terminal shows them. `right` numbers the columns to align right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(escaped(str(cell))) for cell in row))
    for number in right:
        grid.columns[number].justify = "right"
    page = io.StringIO()
    Console(file=page, width=100_000, color_system=None, force_jupyter=False).print(grid)
    return "\n".join((" " * indent + line).rstrip() for line in page.getvalue().splitlines())


def wrap(text: str, width: int = 100, indent: int = 0, first: str | None = None) -> str:
    """Text in indented lines of at most `width` columns. `first`, such as "  Fix: ", replaces the first indent.

    A longer word, such as a path, is never split.
    """
    margin = " " * indent
    start = margin if first is None else first
    return textwrap.fill(
        text, width, initial_indent=start, subsequent_indent=margin, break_long_words=False, break_on_hyphens=False
    )
