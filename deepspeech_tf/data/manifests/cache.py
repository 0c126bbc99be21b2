"""What has been worked out from a clip's audio, kept on disk until the audio changes."""

import os
import sqlite3
import threading
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from deepspeech_tf import stalls
from deepspeech_tf.console import log
from deepspeech_tf.data.audio import reading
from deepspeech_tf.data.manifests.sample import Sample

_TABLE = "clips_v1"  # the format's version
LOCK_WAIT_S = 10.0
_KEYS_IN_A_QUERY = 500
_MOST_MISSES_KEPT = 50_000
_MISSING = "missing"


def _stamp(sample: Sample) -> str:
    try:
        status = os.stat(sample.path)
    except (OSError, ValueError):
        return _MISSING
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {reading.VERSION}"


class ClipCache:
    """One SQLite file, which a kill cannot tear. If it fails, that is said once and work goes on without.

    A row's stamp names the audio file's state and the reader's version, then "/" and a checksum of the value.
    SQLite has none of its own, and is not told to wait for the disk, so a power cut can spoil a value.
    """

    def __init__(self, path: Path, settings: str) -> None:
        """`settings` names all, besides the audio, that the values depend on."""
        self.path = path
        self._settings = settings
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._writable = True
        self._damage_told = False
        self._stamp_at_miss: dict[bytes, str] = {}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, timeout=LOCK_WAIT_S, check_same_thread=False)
            tables = {name for (name,) in self._database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            if tables - {_TABLE}:
                log.warning("%s is another program's database, so it is left alone and nothing is cached.", path)
                self.close()
                return
            self._database.execute("PRAGMA synchronous = OFF")
            self._database.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE} (key BLOB PRIMARY KEY, stamp, value)")
        except (OSError, sqlite3.Error) as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        log.warning(
            "The cache %s cannot be used (%s). Going on without it, more slowly. %s", self.path, error, _fix(error)
        )
        self.close()

    def _key(self, sample: Sample) -> bytes:
        return os.fsencode(f"{self._settings} {os.path.abspath(sample.name)}")

    def get(self, sample: Sample) -> bytes | None:
        return self.get_many([sample])[0]

    def get_many(self, samples: Sequence[Sample]) -> list[bytes | None]:
        with stalls.reading(samples[0].name if samples else ""):
            keys, stamps = [*map(self._key, samples)], [*map(_stamp, samples)]
        with self._lock:
            rows = self._rows(keys)
        values = [self._current(rows.get(key), stamp) for key, stamp in zip(keys, stamps, strict=True)]
        if len(self._stamp_at_miss) > _MOST_MISSES_KEPT:  # those that were never put
            self._stamp_at_miss.clear()
        for key, stamp, value in zip(keys, stamps, values, strict=True):
            if value is None:
                self._stamp_at_miss[key] = stamp
        return values

    def _rows(self, keys: list[bytes]) -> dict[bytes, tuple[object, object]]:
        rows: dict[bytes, tuple[object, object]] = {}
        if self._database is None:
            return rows
        try:
            for start in range(0, len(keys), _KEYS_IN_A_QUERY):
                some = keys[start : start + _KEYS_IN_A_QUERY]
                query = f"SELECT key, stamp, value FROM {_TABLE} WHERE key IN ({','.join('?' for _ in some)})"
                rows.update((key, (stamp, value)) for key, stamp, value in self._database.execute(query, some))
        except (sqlite3.Error, UnicodeError) as error:
            self._give_up(error)
        return rows

    def _current(self, row: tuple[object, object] | None, stamp: str) -> bytes | None:
        if row is None or stamp == _MISSING:
            return None
        stored_stamp, _, checksum = str(row[0]).partition("/")
        if stored_stamp != stamp:
            return None
        if isinstance(row[1], bytes) and checksum == str(zlib.crc32(row[1])):
            return row[1]
        if not self._damage_told:
            self._damage_told = True
            log.warning("The cache %s holds damaged entries. They are worked out again.", self.path)
        return None

    def put(self, values: Iterable[tuple[Sample, bytes]]) -> None:
        """A value gets the stamp from before its audio was read, so a change in between makes it stale."""
        rows = []
        for sample, value in values:
            key = self._key(sample)
            stamp = self._stamp_at_miss.pop(key, None) or _stamp(sample)
            rows.append((key, f"{stamp}/{zlib.crc32(value)}", value))
        with self._lock:
            if not (rows and self._database and self._writable):
                return
            try:
                with self._database:
                    self._database.executemany(f"REPLACE INTO {_TABLE} VALUES (?, ?, ?)", rows)
            except (sqlite3.Error, UnicodeError) as error:
                self._writable = False
                log.warning("Nothing more can be stored in the cache %s (%s). %s", self.path, error, _fix(error))

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None


def _fix(error: Exception) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
        return "Another program holds it: end that one, or use another cache."
    if name.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
        return "Free some space, or put it on another disk."
    if name.startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN")) or isinstance(error, OSError):
        return "Put it in a folder that can be written to."
    return "If it is damaged, delete it."
