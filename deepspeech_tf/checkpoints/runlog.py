"""A run's record in its save folder: config.yaml, and metrics.jsonl, whose keys docs/training.md lists."""

import json
import math
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from deepspeech_tf import __version__, files
from deepspeech_tf.config.yaml_file import read_entries
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError

FORMAT_VERSION = 1
METRICS_FILE = "metrics.jsonl"
CONFIG_FILE = "config.yaml"

_PACKAGES = ("tensorflow", "keras", "numpy", "soundfile", "soxr", "tensorflow-io", "nvidia-cudnn-cu12")


@dataclass(frozen=True)
class RunRecord:
    folder: Path
    config: dict[str, Any]
    entries: list[dict[str, Any]]

    def events(self, event: str) -> list[dict[str, Any]]:
        return [entry for entry in self.entries if entry["event"] == event]


def package_versions() -> dict[str, str]:
    versions = {"deepspeech-tf": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        for found in metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    return versions


def finite_or_null(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_null(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _line(entry: dict[str, Any]) -> str:
    return json.dumps(finite_or_null(entry), ensure_ascii=False) + "\n"


def append(folder: Path, event: str, **fields: Any) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    try:
        with (folder / METRICS_FILE).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(_line({"event": event, **fields, "time": now, "format_version": FORMAT_VERSION}))
    except OSError as error:
        error.filename = str(folder / METRICS_FILE)  # a failed write names no file
        raise


def _entries(path: Path) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            entry = json.loads(line)
        except ValueError:
            entry = None
        if not isinstance(entry, dict) or "event" not in entry:
            if line.strip():
                log.warning("%s, line %d is cut short or damaged, and is left out.", path, number)
        elif entry.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer deepspeech-tf. Upgrade to read it.")
        else:
            yield entry


def rewind(folder: Path, epoch: int, step: int, averaged_at: int = 0) -> None:
    """Forget what happened after the checkpoint that a run resumes from, as it will happen again."""
    path = folder / METRICS_FILE
    if path.exists():
        latest = {"epoch": epoch, "average": averaged_at}
        kept = (
            entry
            for entry in _entries(path)
            if entry.get("step", 0) <= step and entry.get("epoch", 0) <= latest.get(entry["event"], math.inf)
        )
        files.write_text(path, "".join(map(_line, kept)))


def read_run(folder: Path) -> RunRecord:
    if not (folder / METRICS_FILE).is_file():
        raise UserError(f"{folder} holds no {METRICS_FILE}. Name the folder that `train` saved in.")
    config: Any = {}
    if (folder / CONFIG_FILE).is_file():
        try:
            read_entries(folder / CONFIG_FILE)  # for its limits on depth and aliases
            config = yaml.safe_load(files.read_text(folder / CONFIG_FILE))
        except (UserError, yaml.YAMLError, ValueError):
            config = None
        if not isinstance(config, dict):
            log.warning("%s is damaged, and is left out.", folder / CONFIG_FILE)
            config = {}
    return RunRecord(folder, config, list(_entries(folder / METRICS_FILE)))
