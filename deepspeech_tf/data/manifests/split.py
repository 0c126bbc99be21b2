"""--auto_input_dataset: one CSV -> train.csv, dev.csv and test.csv beside it."""

import dataclasses
import hashlib
import math
import os
from pathlib import Path

from deepspeech_tf.config.data import DataOptions
from deepspeech_tf.console import log
from deepspeech_tf.data.manifests.check import SKIPPED_FILE
from deepspeech_tf.data.manifests.csv import read_csv, write_csv
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.errors import UserError

SETS = ("train", "dev", "test")
HELD_OUT_SHARE = 0.1  # each for dev and test
MOST_HELD_OUT = 5000


def with_auto_split(options: DataOptions) -> DataOptions:
    """The options with the three splits in place of --auto_input_dataset, which are made if need be."""
    if not options.auto_input_dataset:
        return options
    if options.train_files or options.dev_files or options.test_files:
        raise UserError(
            "--auto_input_dataset makes the train, dev and test files itself. "
            "Leave out either it, or --train_files, --dev_files and --test_files."
        )
    given = Path(options.auto_input_dataset)
    paths = [(given if given.is_dir() else given.parent) / f"{role}.csv" for role in SETS]
    if given.is_dir() and all(path.exists() for path in paths):
        log.info("Using the train.csv, dev.csv and test.csv that are in %s.", given)
    else:
        _make_splits(_only_csv(given) if given.is_dir() else given, paths)
    train, dev, test = ((str(path),) for path in paths)
    return dataclasses.replace(options, auto_input_dataset="", train_files=train, dev_files=dev, test_files=test)


def _only_csv(folder: Path) -> Path:
    ours = {SKIPPED_FILE, *(f"{role}.csv" for role in SETS)}
    found = [path for path in folder.iterdir() if path.suffix.lower() == ".csv" and path.name not in ours]
    if len(found) != 1:
        raise UserError(f"--auto_input_dataset: {folder} holds {len(found)} CSVs to split. Name one CSV.")
    return found[0]


def _rows(samples: list[Sample]) -> list[tuple[str, str]]:
    return [(os.path.abspath(sample.path), sample.transcript) for sample in samples]


def _make_splits(source: Path, paths: list[Path]) -> None:
    if source.name in (path.name for path in paths):
        raise UserError(f"Splitting {source} would overwrite it. Rename it, to all.csv say, and name that.")
    rows = _rows(read_csv(str(source)))
    existing = [_rows(read_csv(str(path))) if path.exists() else None for path in paths]
    if None not in existing and sorted(row for part in existing for row in part or ()) == sorted(rows):
        log.info("Using the splits of %s that are beside it.", source)
        return
    parts = _split(source, rows)
    for path, old, new in zip(paths, existing, parts, strict=True):
        if old not in (None, new):
            raise UserError(
                f"{path} exists, and is not a split of {source} as it is now. Move train.csv, dev.csv and "
                "test.csv away to split afresh, or use them with --train_files, --dev_files and --test_files."
            )
    for path, part in zip(paths, parts, strict=True):
        write_csv(path, part)
    sizes = ", ".join(f"{path.name} ({len(part):,})" for path, part in zip(paths, parts, strict=True))
    log.info("Split %s at random into %s, beside it. The sets may share speakers.", source, sizes)


def _split(source: Path, rows: list[tuple[str, str]]) -> list[list[tuple[str, str]]]:
    """By a hash of each clip's name: the same every time, and a clip listed twice stays in one set."""
    names = {path: os.fsencode(os.path.relpath(path, source.parent)) for path, _ in rows}
    clips = sorted(names, key=lambda path: hashlib.sha256(names[path]).digest())
    if len(clips) < len(SETS):
        raise UserError(f"{source} has {len(clips)} clips, too few for three sets. Pass it as --train_files.")
    size = min(math.ceil(len(clips) * HELD_OUT_SHARE), MOST_HELD_OUT)
    members = (set(clips[2 * size :]), set(clips[:size]), set(clips[size : 2 * size]))
    return [[row for row in rows if row[0] in chosen] for chosen in members]
