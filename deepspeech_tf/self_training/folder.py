"""The files of one round of self-training, in RUN/self-training-N/.

    drafts.csv      the model-labelled clips that are trained on
    first-model/    a copy of the run, as it was when it drafted them
    with-drafts/    the run, trained on from there
    state.json      written once those are in place: what they were made from, and how far the round has come

The run's own files change only in `keep_second`, which can be repeated after a kill.
"""

import itertools
import json
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from deepspeech_tf import files
from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.checkpoints.pretrained.base import ENCODER_FOLDER
from deepspeech_tf.checkpoints.sources import ALPHABET_FILE
from deepspeech_tf.checkpoints.store import BEST, LAST, CheckpointStore
from deepspeech_tf.console import log
from deepspeech_tf.data import drafts
from deepspeech_tf.data.manifests.csv import csv_text
from deepspeech_tf.data.manifests.draft import Draft
from deepspeech_tf.data.manifests.read import iterate_manifest
from deepspeech_tf.decoding.run import FILE as SCORER_FILE
from deepspeech_tf.inference.confidence import FILE as CONFIDENCE_FILE
from deepspeech_tf.self_training.drafting import Rated
from deepspeech_tf.tools.report.page import REPORT_FILE

FORMAT_VERSION = 1
_DECODING_FILES = (SCORER_FILE, CONFIDENCE_FILE)


class Round:
    def __init__(self, run: CheckpointStore, folder: Path) -> None:
        self.run, self.folder, self.drafts_path = run, folder, folder / "drafts.csv"
        self.first, self.second = CheckpointStore(folder / "first-model"), CheckpointStore(folder / "with-drafts")
        try:
            self.state: dict[str, Any] = json.loads((folder / "state.json").read_bytes())
        except (OSError, ValueError):  # it was never ready, so a new round takes its place
            self.state = {}

    @classmethod
    def unfinished(cls, run: CheckpointStore, inputs: str) -> "Round | None":
        """The round to resume. It is out of date if the inputs have changed, or the run has trained since."""
        for each in (cls(run, folder) for folder in sorted(run.folder.glob("self-training-*"))):
            if each.state and not each.state["finished"]:
                if each.state["inputs"] == inputs and _last(run) in (_last(each.first), _last(each.second)):
                    return each
                log.warning("The clips or the model have changed, so the unfinished %s is given up.", each.folder)
                each.save_state(finished=True)
        return None

    @classmethod
    def begin(cls, run: CheckpointStore, inputs: str, chosen: Sequence[Rated]) -> "Round":
        folders = (run.folder / f"self-training-{number}" for number in itertools.count(1))
        new = cls(run, next(folder for folder in folders if not folder.exists()))
        new._write_drafts(chosen)
        records = [runlog.path_of(run.folder, name) for name in (runlog.METRICS_FILE, runlog.CONFIG_FILE, REPORT_FILE)]
        others = [run.folder / name for name in (ALPHABET_FILE, *_DECODING_FILES)]
        last = run.open("last", with_weights=False).path
        _copy([*run.paths(BEST), last, *records, *others], new.first.folder)
        _copy([last, records[0]], new.second.folder)  # without the best, so that it chooses among its own epochs
        for store in (new.first, new.second):
            store.mark_finished()
            for encoder in [*run.folder.glob(ENCODER_FOLDER), *run.folder.glob("encoder-*.npz")]:
                (store.folder / encoder.name).symlink_to(os.path.relpath(encoder, store.folder))
        new.save_state(format_version=FORMAT_VERSION, inputs=inputs, outcome=None, finished=False)
        return new

    def save_state(self, **changes: Any) -> None:
        self.state |= changes
        with files.overwrite(self.folder / "state.json") as file:
            file.write(json.dumps(self.state, indent=2).encode())

    def _write_drafts(self, chosen: Sequence[Rated]) -> None:
        """With the marks that keep a draft from being read as a transcript."""
        columns = {
            "confidence": [f"{each.confidence:.3f}" for each in chosen],
            "source": ["model-labelled"] * len(chosen),
            drafts.UNCHECKED: [drafts.mark(each.draft.transcript) for each in chosen],
        }
        files.write_text(self.drafts_path, csv_text(self.drafts_path, [each.draft for each in chosen], columns))

    def read_drafts(self) -> list[Draft]:
        return [Draft.of(row, row.transcript) for row in iterate_manifest(str(self.drafts_path), labelled=False)]

    def keep_second(self) -> None:
        """Make the model that was trained with drafts the run's own. Its checkpoints have the higher serial numbers."""
        run, second = self.run, self.second
        for name in _DECODING_FILES:
            path = run.folder / name
            files.remove(path, files.Kind(files.recorded_kind(path) or ""))
            if path.exists():
                log.warning("%s is your own, so it is kept. The new model's is in %s.", path, second.folder)
            else:
                _copy([second.folder / name], run.folder)
        _copy_file(runlog.path_of(second.folder, runlog.METRICS_FILE), runlog.path_of(run.folder, runlog.METRICS_FILE))
        candidates = [second.candidate(epoch) for _, epoch in second.last_progress()["candidates"]]
        _copy([*candidates, second.paths(BEST)[0], second.paths(LAST)[0]], run.folder)
        for replaced in run.paths(BEST)[1:]:
            replaced.unlink()
        run.mark_finished()


def _last(store: CheckpointStore) -> str:
    return store.open("last", with_weights=False).path.name if store.paths() else ""


def _copy(paths: Iterable[Path], folder: Path) -> None:
    for path in filter(Path.is_file, paths):
        _copy_file(path, folder / path.name)


def _copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as original, files.overwrite(target, files.recorded_kind(source)) as copy:
        shutil.copyfileobj(original, copy)
