"""Tiny corpora and runs, made of the demo speech."""

import json
import shutil

from deepspeech_tf.data.manifests.csv import read_csv, write_csv
from helpers import DATA

TINY = ("--n_hidden", 16, "--train_batch_size", 4, "--dev_batch_size", 4, "--test_batch_size", 4)


def demo_rows(count, language="en", start=0):
    samples = read_csv(str(DATA / language / "train.csv"))[start : start + count]
    return [(sample.path, sample.transcript) for sample in samples]


def make_csv(path, count, language="en", start=0):
    """A CSV of demo clips, with copies of them beside it that a test may spoil."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = demo_rows(count, language, start)
    write_csv(path, [(shutil.copy(audio, path.parent), text) for audio, text in rows])
    return path


def events(folder, event="epoch"):
    entries = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [entry for entry in entries if entry["event"] == event]


def stored(folder, which="last"):
    from deepspeech_tf.checkpoints.store import CheckpointStore

    return CheckpointStore(folder).open(which, with_optimizer=True)
