"""What has been worked out from a clip's audio, kept on disk until the audio changes."""

import os
import sqlite3
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from deepspeech_tf.console import log
from deepspeech_tf.manifests.sample import Sample

_TABLE = "clips_v1"  # the format's version


class ClipCache:
    """One SQLite file, which a kill cannot tear. If it fails, that is said once and work goes on without."""

    def __init__(self, path: Path, settings: str) -> None:
        """`settings` names all, besides the audio, that the values depend on."""
        self.path = path
        self._settings = settings
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, timeout=60, check_same_thread=False)
            self._database.execute("PRAGMA synchronous = OFF")
            self._database.execute(f"CREATE TABLE IF NOT EXISTS {_TABLE} (key BLOB PRIMARY KEY, stamp, value)")
        except (OSError, sqlite3.Error) as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        log.warning(
            "The cache %s cannot be used (%s). Going on without it, more slowly. If it is damaged, delete it.",
            *(self.path, error),
        )
        self.close()

    def _identity(self, sample: Sample) -> tuple[bytes, str]:
        key = os.fsencode(f"{self._settings} {os.path.abspath(sample.name)}")
        try:
            status = os.stat(sample.path)
        except (OSError, ValueError):
            return key, "missing"
        return key, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def _execute(self, statement: str, rows: Iterable[tuple[Any, ...]]) -> Any:
        with self._lock:
            if self._database is None:
                return None
            try:
                with self._database:
                    found = None
                    for row in rows:
                        found = self._database.execute(statement, row).fetchone()
                    return found
            except sqlite3.Error as error:
                self._give_up(error)
                return None

    def get(self, sample: Sample) -> bytes | None:
        found = self._execute(f"SELECT value FROM {_TABLE} WHERE key = ? AND stamp = ?", [self._identity(sample)])
        return found[0] if found else None

    def put(self, values: Iterable[tuple[Sample, bytes]]) -> None:
        rows = [(*self._identity(sample), value) for sample, value in values]
        self._execute(f"REPLACE INTO {_TABLE} VALUES (?, ?, ?)", rows)

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None
