"""--auto_input_dataset: one CSV -> train.csv, dev.csv and test.csv beside it."""

import dataclasses
import hashlib
import itertools
import math
import os
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path

from deepspeech_tf import files
from deepspeech_tf.config.data import DataOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.data.manifests.check import SKIPPED_FILE
from deepspeech_tf.data.manifests.csv import csv_text, read_csv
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


def _key(sample: Sample) -> tuple[str, str]:
    return os.path.abspath(sample.name), sample.transcript


def _make_splits(source: Path, paths: list[Path]) -> None:
    if source.name in (path.name for path in paths):
        raise UserError(f"Splitting {source} would overwrite it. Rename it, to all.csv say, and name that.")
    files.protect_inputs([source])
    samples = read_csv(str(source))
    existing = {path: [*map(_key, read_csv(str(path)))] for path in paths if path.exists()}
    if len(existing) == len(paths) and sorted(itertools.chain(*existing.values())) == sorted(map(_key, samples)):
        log.info("Using the splits of %s that are beside it.", source)
        _warn_of_shared_speakers(samples, *existing.values())
        return
    parts, how = _split(source, samples)
    for path, part in zip(paths, parts, strict=True):
        if path in existing and existing[path] != [*map(_key, part)]:
            raise UserError(
                f"{path} exists, and is not a split of {source} as it is now. Move train.csv, dev.csv and "
                "test.csv away to split afresh, or use them with --train_files, --dev_files and --test_files."
            )
    texts = {path: csv_text(path, part) for path, part in zip(paths, parts, strict=True) if path not in existing}
    files.write_all(texts, "auto_input_dataset")
    sizes = ", ".join(f"{path.name} ({len(part):,})" for path, part in zip(paths, parts, strict=True))
    log.info("Split %s into %s, beside it, %s", source, sizes, how)


def _warn_of_shared_speakers(samples: list[Sample], *sets: list[tuple[str, str]]) -> None:
    speaker_of = {_key(sample): sample.speaker.casefold() for sample in samples}
    train, dev, test = ({speaker_of[key] for key in keys} - {""} for keys in sets)
    if shared := train & (dev | test):
        several = len(train | dev | test) > 1
        fix = " Move the three files away to have them split by speaker." if several else ""
        log.warning("Dev and test share %s with train, so their scores flatter.%s", count(len(shared), "speaker"), fix)


def _split(source: Path, samples: list[Sample]) -> tuple[list[list[Sample]], str]:
    """Train, dev and test, and how they were chosen. The same rows give the same sets every time."""
    clips = {sample.name for sample in samples}
    if len(clips) < len(SETS):
        raise UserError(f"{source} has {len(clips)} clips, too few for three sets. Pass it as --train_files.")
    size = min(math.ceil(len(clips) * HELD_OUT_SHARE), MOST_HELD_OUT)
    speakers = Counter(sample.speaker.casefold() for sample in samples if sample.speaker)
    if len(speakers) >= len(SETS):
        unnamed = sum(not sample.speaker for sample in samples)
        note = f" Rows that name none ({unnamed:,}) are in train." if unnamed else ""
        return _by_group(samples, lambda sample: sample.speaker.casefold(), size), f"by speaker.{note}"
    if len(speakers) == 2:
        lesser = min(speakers, key=lambda speaker: (speakers[speaker], speaker))
        held_out = sorted({sample.name for sample in samples if sample.speaker.casefold() == lesser})
        if len(held_out) > 1:
            how = "by speaker. There are only two, so dev and test share the one who says less."
            return _dealt(samples, _name, held_out[::2], held_out[1::2]), how
    doubt = "The sets share speakers" if speakers else "Without a speaker column the sets may share speakers"
    doubt += ", so their scores say little about new voices."
    if len({sample.path for sample in samples}) >= len(SETS):
        how = "by recording" if any(sample.is_segment for sample in samples) else "at random"
        return _by_group(
            samples, lambda sample: os.path.relpath(sample.path or ".", source.parent), size
        ), f"{how}. {doubt}"
    # Neighbouring segments share words and noises, so a set takes one stretch rather than a scattering.
    in_order = list(dict.fromkeys(map(_name, sorted(samples, key=lambda sample: (sample.path, sample.start or 0)))))
    parts = _dealt(samples, _name, in_order[-2 * size : -size], in_order[-size:])
    return parts, f"with the last segments for dev and test. {doubt}"


def _name(sample: Sample) -> str:
    return sample.name


def _by_group(samples: list[Sample], group_of: Callable[[Sample], str], size: int) -> list[list[Sample]]:
    """Dev and test each take whole groups, until they have about `size` clips. The group "" stays in train."""
    sizes = Counter(group for group, _ in {(group_of(sample), sample.name) for sample in samples} if group)
    # In the order of a hash, but with those that are too large last. The very last is always trained on.
    free = deque(
        sorted(sizes, key=lambda group: (max(size, sizes[group]), hashlib.sha256(os.fsencode(group)).digest()))
    )
    held_out = []
    for groups_to_leave in (2, 1):
        taken = [free.popleft()]
        total = sizes[taken[0]]
        while total < size and len(free) > groups_to_leave and total + sizes[free[0]] <= 2 * size:
            taken.append(free.popleft())
            total += sizes[taken[-1]]
        held_out.append(taken)
    return _dealt(samples, group_of, *held_out)


def _dealt(samples: list[Sample], group_of: Callable[[Sample], str], *dev_and_test: list[str]) -> list[list[Sample]]:
    place = {group: number for number, groups in enumerate(dev_and_test, 1) for group in groups}
    parts: list[list[Sample]] = [[] for _ in SETS]
    for sample in samples:
        parts[place.get(group_of(sample), 0)].append(sample)
    return parts
