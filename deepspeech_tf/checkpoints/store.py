"""A folder of our checkpoints: the latest few and the best.

There is no index to fall out of step. Each file appears whole, by a rename, and its name carries a
serial number that only grows.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from deepspeech_tf import files
from deepspeech_tf.checkpoints import archive, runlog
from deepspeech_tf.checkpoints.archive import Checkpoint, DamagedCheckpoint
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError

LAST, BEST = "train", "best_dev"
_NAME = re.compile(rf"({LAST}|{BEST})-(\d+)-step\d+\.npz")
_FINISHED_FILE = "finished.json"
_FINISHED = files.Kind("finished", lambda path: path.read_bytes().startswith(b'{"format_version": 1, "serial": '))
_CANDIDATE = "to_average-epoch"


def _serial(path: Path) -> int:
    return int(path.name.split("-")[1])


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def paths(self, *kinds: str) -> list[Path]:
        """Checkpoints of these kinds (by default both), the newest first."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        matches = (match for match in map(_NAME.fullmatch, names) if match)
        found = (self.folder / match[0] for match in matches if match[1] in (kinds or (LAST, BEST)))
        return sorted(found, key=lambda path: (_serial(path), path.name), reverse=True)

    def open(self, which: str, with_optimizer: bool = False, with_weights: bool = True) -> Checkpoint:
        """`which` is "last", "best", or "auto" for the best, else the last. Passes over damaged files."""
        best, last = self.paths(BEST), self.paths(LAST)
        wanted = {"last": last + best, "best": best, "auto": best + last}[which]
        # A best epoch is saved twice under one serial, so either file stands in for the other.
        twins = (twin for path in wanted for twin in (path, *best, *last) if _serial(twin) == _serial(path))
        candidates = list(dict.fromkeys(twins))
        if not candidates:
            raise UserError(
                f"{self.folder} holds no best checkpoint: that takes an epoch with --dev_files. "
                'Ask for "last" or "auto" instead of "best".'
            )
        for path in candidates[:-1]:
            try:
                return archive.read_checkpoint(path, with_optimizer, with_weights)
            except DamagedCheckpoint as error:
                log.warning("%s Falling back to the next checkpoint.", error)
        return archive.read_checkpoint(candidates[-1], with_optimizer, with_weights)

    def last_progress(self) -> dict[str, Any]:
        return self.open("last", with_weights=False).progress

    def save(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Any],
        optimizer: Mapping[str, Any],
        progress: Mapping[str, Any],
        *,
        best: bool,
        keep: int,
    ) -> Path:
        suffix = f"{self._latest_serial() + 1:04d}-step{progress['step']}.npz"
        path = self.folder / f"{LAST}-{suffix}"
        # The best comes first: a latest checkpoint must never speak of a best one that is not there.
        first = self.folder / f"{BEST}-{suffix}" if best else path
        with files.overwrite(first) as file:
            archive.write_checkpoint(file, spec, weights, optimizer, progress)
        if best:
            _duplicate(first, path)
        for old in self.paths(BEST)[1:] + (self.paths(LAST)[keep:] if keep else []):
            old.unlink()
        return path

    def replace_best(
        self, spec: ModelSpec, weights: Mapping[str, Any], optimizer: Mapping[str, Any], progress: Mapping[str, Any]
    ) -> None:
        """With weights that training does not go on from. A `save` must follow."""
        name = f"{BEST}-{self._latest_serial() + 1:04d}-step{progress['step']}.npz"
        with files.overwrite(self.folder / name) as file:
            archive.write_checkpoint(file, spec, weights, optimizer, progress)

    def candidate(self, epoch: int) -> Path:
        """Where an epoch's weights wait for --average_best."""
        return self.folder / f"{_CANDIDATE}{epoch}.npz"

    def keep_candidates(self, epochs: Collection[int]) -> None:
        for path in set(self._candidates()) - set(map(self.candidate, epochs)):
            path.unlink()

    def _candidates(self) -> list[Path]:
        return [path for path in self.folder.glob("*.npz") if re.fullmatch(rf"{_CANDIDATE}\d+", path.stem)]

    def _latest_serial(self) -> int:
        return max(map(_serial, self.paths()), default=0)

    def mark_finished(self) -> None:
        """The run is over, its test and export included, so the next one adds epochs."""
        record = {"format_version": 1, "serial": self._latest_serial()}
        runlog.write_file(self.folder, _FINISHED_FILE, json.dumps(record) + "\n", _FINISHED)

    def finished_with(self, checkpoint: Checkpoint) -> bool:
        try:
            record = json.loads(runlog.path_of(self.folder, _FINISHED_FILE).read_bytes())
            return record["serial"] == _serial(checkpoint.path)
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def retire_best(self, why: str) -> None:
        """Keep the best checkpoint's file, but stop treating it as the best."""
        for path in self.paths(BEST):
            kept = path.replace(_earlier_name(path))
            log.warning("%s the best checkpoint, which is set aside as %s.", why, kept)

    def keep_copy(self, which: str) -> Path:
        """Copy a checkpoint to a name that is never rotated away."""
        path = self.open(which, with_weights=False).path
        _duplicate(path, copy := _earlier_name(path))
        return copy

    def clear_for_new_run(self) -> None:
        """An earlier run is set aside, even if only the log of its training is left."""
        log_path = runlog.path_of(self.folder, runlog.METRICS_FILE)
        if self.paths() or (runlog.is_our_log(log_path) and runlog.read_run(self.folder).events("stop")):
            self._set_run_aside()
        files.remove(runlog.path_of(self.folder, _FINISHED_FILE), _FINISHED)

    def _set_run_aside(self) -> None:
        """Move the run that is here into a folder of its own, so that a fresh one cannot overwrite it."""
        folders = (self.folder / f"earlier-run-{number}" for number in itertools.count(1))
        target = next(folder for folder in folders if not folder.exists())
        target.mkdir()
        # These are copied: the mark must outlast the checkpoints, and the config may be the user's own.
        for name in (_FINISHED_FILE, runlog.CONFIG_FILE):
            if (path := runlog.path_of(self.folder, name)).is_file():
                shutil.copy(path, target / name)
        if runlog.is_our_log(path := runlog.path_of(self.folder, runlog.METRICS_FILE)):
            path.replace(target / runlog.METRICS_FILE)
        for name in ("run.scorer", "confidence.json"):  # they fit only this run's weights
            if files.recorded_kind(self.folder / name) in ("run scorer", "confidence"):
                (self.folder / name).replace(target / name)
        for path in (*self._candidates(), *reversed(self.paths())):
            path.replace(target / path.name)
        log.warning("The run that was in %s is now in %s.", self.folder, target)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder and keep other runs out of it. The lock dies with the process."""
        import filelock

        self.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                # A soft lock is a mere file, which would outlive a killed run and keep it from resuming.
                stack.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0, fallback_to_soft=False))
            except filelock.Timeout:
                raise UserError(
                    f"Another run is training in {self.folder}. Stop it, or use another --checkpoint_dir."
                ) from None
            except (OSError, NotImplementedError) as error:
                log.warning("%s cannot be locked (%s). Do not start two runs in it.", self.folder, error)
            for leftover in filter(Path.is_file, self.folder.glob(f".*{files.PARTIAL_SUFFIX}")):
                leftover.unlink()
            yield


def _earlier_name(path: Path) -> Path:
    name = f"earlier_{path.name}"
    return _earlier_name(path.with_name(name)) if path.with_name(name).exists() else path.with_name(name)


def _duplicate(source: Path, target: Path) -> None:
    # A copy rather than a hard link: damage to one must leave the other to fall back on.
    with source.open("rb") as original, files.overwrite(target) as copy:
        shutil.copyfileobj(original, copy, 1 << 20)
