"""What a run's record amounts to: its epochs, its best, its latest tests, and how it ended."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import options_by_name
from deepspeech_tf.tools.report.figures import number, objects, strings
from deepspeech_tf.tools.report.paths import short_names, without_folders

Entry = dict[str, Any]


@dataclass(frozen=True)
class Run:
    name: str
    position: int  # on the page, which sets its colour
    config: dict[str, Any]
    starts: list[Entry]
    epochs: list[Entry]  # in order, each with a number
    phases: list[Entry]
    tests: list[Entry]  # the latest for each file and decoder; `outdated` if training went on after it
    averages: list[Entry]
    self_training: list[Entry]
    stop: Entry | None  # None if training is going on, or was killed

    @property
    def start(self) -> Entry:
        return self.starts[-1] if self.starts else {}

    @property
    def best(self) -> Entry:
        """The epoch of the best checkpoint, or the average that it is. Empty without a dev set."""
        validated = [epoch for epoch in self.epochs if number(epoch.get("dev_loss")) is not None]
        marked = [entry for entry in (*validated, *self.averages) if entry.get("best")]
        marked.sort(key=lambda entry: entry["epoch"])  # an average comes after the epoch that it ends with
        return marked[-1] if marked else min(validated, key=lambda epoch: epoch["dev_loss"], default={})

    @property
    def current_tests(self) -> list[Entry]:
        return [test for test in self.tests if not test.get("outdated")]

    @property
    def dev_sets(self) -> list[Entry]:
        """Each with its counts of leaked clips, and its `notes`."""
        return [each for each in objects(self.start.get("sets")) if each.get("role") == "dev"]

    @property
    def seconds(self) -> float | None:
        return self.total("train_seconds") + self.total("validation_seconds") or None

    def values(self, key: str) -> list[float]:
        return [value for epoch in self.epochs if (value := number(epoch.get(key))) is not None]

    def total(self, key: str) -> float:
        return sum(self.values(key))

    def median(self, key: str) -> float | None:
        return statistics.median(values) if (values := self.values(key)) else None

    def peak(self, key: str) -> float | None:
        return max(self.values(key), default=None)


def _run(record: runlog.RunRecord, name: str, position: int) -> Run:
    epochs: dict[float, Entry] = {}
    tests: dict[str, Entry] = {}
    stop = None
    for entry in record.entries:
        if entry["event"] == "epoch" and number(entry.get("epoch")) is not None:
            epochs[entry["epoch"]] = entry
            for test in tests.values():
                test["outdated"] = True
        elif entry["event"] == "test":
            tests[repr((entry.get("file"), entry.get("decoder")))] = dict(entry)
        elif entry["event"] in ("start", "stop"):
            stop = entry if entry["event"] == "stop" else None
    return Run(
        name=name,
        position=position,
        config={str(key): value for key, value in record.config.items()},
        starts=record.events("start"),
        epochs=[epochs[key] for key in sorted(epochs)],
        phases=record.events("phases"),
        tests=list(tests.values()),
        averages=[entry for entry in record.events("average") if number(entry.get("epoch")) is not None],
        self_training=record.events("self_training"),
        stop=stop,
    )


def _without_folders(records: Sequence[runlog.RunRecord]) -> list[runlog.RunRecord]:
    """Files that differ keep different names, within a run and between runs."""
    entries = [entry for record in records for entry in record.entries]
    sets = [*entries, *(each for entry in entries for each in objects(entry.get("sets")))]
    names = short_names(path for each in sets for path in strings(each.get("file")))
    names |= short_names(path for entry in entries for path in strings(entry.get("source")))
    for entry in entries:
        for clip in objects(entry.get("worst")):
            clip["wav_filename"] = short_names([path := str(clip.get("wav_filename") or "")])[path]
    option_names = {
        name: short_names(path for record in records for path in strings(record.config.get(name)))
        for name, option in options_by_name(Config.sections().values()).items()
        if option.path
    }
    return [
        runlog.RunRecord(
            record.folder,
            {name: without_folders(value, option_names.get(name, {})) for name, value in record.config.items()},
            without_folders(record.entries, names),
        )
        for record in records
    ]


def read_runs(folders: Sequence[Path]) -> list[Run]:
    names = short_names(map(os.path.abspath, folders))
    records = _without_folders([runlog.read_run(Path(folder)) for folder in folders])
    return [_run(record, names[os.path.abspath(record.folder)], at) for at, record in enumerate(records)]
