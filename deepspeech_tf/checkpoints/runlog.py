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
from deepspeech_tf.errors import ProtectedFile, UserError

FORMAT_VERSION = 1
METRICS_FILE = "metrics.jsonl"
CONFIG_FILE = "config.yaml"
_SECOND_NAME_PREFIX = "deepspeech-tf-"
_LINE_START = b'{"event": "'

_PACKAGES = ("tensorflow", "keras", "numpy", "av", "soxr", "tensorflow-io", "nvidia-cudnn-cu12")


@dataclass(frozen=True)
class RunRecord:
    folder: Path
    config: dict[str, Any]
    entries: list[dict[str, Any]]

    def events(self, event: str) -> list[dict[str, Any]]:
        return [entry for entry in self.entries if entry["event"] == event]


def path_of(folder: Path, name: str) -> Path:
    """Where the run keeps this file. It has a second name, for a folder where the user's own file has the first."""
    second = folder / (_SECOND_NAME_PREFIX + name)
    return second if second.exists() else folder / name


def _second_name(folder: Path, name: str) -> Path:
    second = folder / (_SECOND_NAME_PREFIX + name)
    if not second.exists():
        log.info("%s is kept as it is, and the run writes %s instead.", folder / name, second.name)
    return second


def write_file(folder: Path, name: str, text: str, kind: files.Kind) -> Path:
    """Write one of the run's files, and return where. A file that the user wrote or changed is kept."""
    path = path_of(folder, name)
    if files.recorded_kind(path) == kind.name:  # even as this command's --config, which `text` takes in
        with files.overwrite(path) as file:
            file.write(text.encode(errors="backslashreplace"))
        return path
    try:
        files.write_text(path, text, kind)
    except ProtectedFile:
        path = _second_name(folder, name)
        files.write_or_keep(path, text, kind)
    return path


def _is_released_config(path: Path) -> bool:
    """Early releases kept no record of their files. Theirs has a fixed start, and no comment or layout of a person."""
    try:
        text = files.read_text(path)
        read_entries(path)  # for its limits on depth and aliases
        as_dumped = yaml.safe_dump(yaml.safe_load(text), sort_keys=False, allow_unicode=True)
    except (UserError, yaml.YAMLError, ValueError):
        return False
    return text.startswith("format_version: 1\nlog_level:") and text == as_dumped


def write_config(folder: Path, text: str) -> None:
    write_file(folder, CONFIG_FILE, text, files.Kind("run config", _is_released_config))


def is_our_log(path: Path) -> bool:
    """By its first line, which a kill may have cut short."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        line = file.readline(files.MAX_LINE)
    whole = line.rstrip().endswith(b"}")
    return _LINE_START.startswith(line[: len(_LINE_START)]) and (b'"format_version": ' in line or not whole)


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
    path = path_of(folder, METRICS_FILE)
    try:
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(_line({"event": event, **fields, "time": now, "format_version": FORMAT_VERSION}))
    except OSError as error:
        error.filename = str(path)  # a failed write names no file
        raise


def _lines(path: Path) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
    """Each line, with its entry if it is one."""
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            entry = json.loads(line)
        except ValueError:
            entry = None
        if not isinstance(entry, dict) or "event" not in entry:
            if line.strip():
                log.warning("%s, line %d is cut short or damaged, and is left out.", path, number)
            yield line, None
        elif entry.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer deepspeech-tf. Upgrade to read it.")
        else:
            yield line, entry


def rewind(folder: Path, epoch: int, step: int, averaged_at: int = 0) -> None:
    """Ready the log for a run. What came after the checkpoint that it resumes from will happen again, so it goes."""
    path = path_of(folder, METRICS_FILE)
    if path.is_dir() or (path.is_file() and not is_our_log(path)):
        path = _second_name(folder, METRICS_FILE)
        path.touch()
    if not path.is_file():
        return
    latest = {"epoch": epoch, "average": averaged_at}
    with files.overwrite(path) as file:
        for line, entry in _lines(path):
            if entry is None:  # a line of ours that a kill tore goes, and what a person added stays
                stays = not _LINE_START.startswith(line[: len(_LINE_START)]) and b"\0" not in line
            else:
                stays = entry.get("step", 0) <= step and entry.get("epoch", 0) <= latest.get(entry["event"], math.inf)
            if stays:
                file.write(line + b"\n")


def read_run(folder: Path) -> RunRecord:
    metrics_path, config_path = path_of(folder, METRICS_FILE), path_of(folder, CONFIG_FILE)
    if not metrics_path.is_file():
        raise UserError(f"{folder} holds no {METRICS_FILE}. Name the folder that `train` saved in.")
    config: Any = {}
    if config_path.is_file():
        try:
            read_entries(config_path)  # for its limits on depth and aliases
            config = yaml.safe_load(files.read_text(config_path))
        except (UserError, yaml.YAMLError, ValueError):
            config = None
        if not isinstance(config, dict):
            log.warning("%s is damaged, and is left out.", config_path)
            config = {}
    return RunRecord(folder, config, [entry for _, entry in _lines(metrics_path) if entry])
