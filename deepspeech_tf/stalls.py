"""Say what a silent process is waiting for. A read from a dead disk cannot be broken off, only named."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator

from deepspeech_tf.console import duration, log

PATIENCE_S = 60.0
_TICK_S = 0.5

_waits: dict[object, tuple[float, str, str]] = {}  # since when, for what, and the advice


@contextlib.contextmanager
def named(what: str, advice: str) -> Iterator[None]:
    """Warn if the work takes over `PATIENCE_S`. Cheap enough to put around every read."""
    _start_watching()
    token = object()
    _waits[token] = time.monotonic(), what, advice
    try:
        yield
    finally:
        del _waits[token]


def reading(name: str) -> contextlib.AbstractContextManager[None]:
    return named(f"reading {name}", "Check the disk or network share that it is on.")


@functools.cache
def _start_watching() -> None:
    threading.Thread(target=_watch, name="stalls", daemon=True).start()


def _watch() -> None:
    told = None
    while True:
        time.sleep(_TICK_S)
        oldest = min(_waits.copy().values(), default=None)
        if oldest and oldest is not told and (waited_s := time.monotonic() - oldest[0]) > PATIENCE_S:
            told = oldest
            log.warning("Still %s after %s. %s", oldest[1], duration(waited_s), oldest[2])
