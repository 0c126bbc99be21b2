"""A search's folder, and its record of the trials so far: search.json."""

import dataclasses
import json
import math
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deepspeech_tf import files
from deepspeech_tf.checkpoints import sources
from deepspeech_tf.checkpoints.store import CheckpointStore
from deepspeech_tf.console import count, log
from deepspeech_tf.errors import UserError
from deepspeech_tf.tools.tuning.space import Point

FORMAT_VERSION = 1
LEDGER_FILE = "search.json"


@dataclass(frozen=True)
class Result:
    """The dev figures of a trial's best model, after some or all of its run."""

    share: float  # of the run that was asked for; below 1 only in Hyperband
    epochs: int
    seconds: float  # that those took, without starting up
    wer: float
    cer: float
    loss: float

    def score(self, objective: str) -> float:
        """The loss breaks ties, of which there are many while a model still writes nothing."""
        return getattr(self, objective) + 1e-8 * math.log1p(max(0, self.loss))


@dataclass
class Trial:
    number: int
    point: Point
    results: list[Result] = field(default_factory=list)  # ever longer shares of the run
    failure: str = ""
    seconds: float = 0.0

    @property
    def share(self) -> float:
        return self.results[-1].share if self.results else 0.0


@dataclass
class Ledger:
    folder: Path
    identity: Mapping[str, Any]  # all that must stay the same for trials to be comparable, by its name in messages
    trials: list[Trial] = field(default_factory=list)

    @classmethod
    def open(cls, folder: Path, identity: Mapping[str, Any]) -> "Ledger":
        """Begin a search, or take up the one that is in the folder."""
        ledger = cls(folder, json.loads(json.dumps(identity)))
        if (folder / LEDGER_FILE).exists():
            ledger._resume(_read(folder))
        ledger.save()
        return ledger

    def _resume(self, stored: "Ledger") -> None:
        names = {**stored.identity, **self.identity}
        changed = [name for name in names if stored.identity.get(name) != self.identity.get(name)]
        if all(trial.failure and not trial.results for trial in stored.trials):
            # Nothing can be lost, and whatever made them fail may have been put right.
            for trial in stored.trials:
                shutil.rmtree(self.folder_of(trial), ignore_errors=True)
            self.trials = [] if changed else [Trial(trial.number, trial.point) for trial in stored.trials]
            log.info("No trial in %s has succeeded, so the search starts again.", self.folder)
        elif changed:
            raise UserError(
                f"{self.folder} holds a search that differs in {', '.join(changed)}, so its trials would not be "
                f"comparable. Go back to what {self.folder / LEDGER_FILE} records, or use a new --checkpoint_dir."
            )
        else:
            self.trials = stored.trials
            log.info("Resuming the search in %s, which has %s.", self.folder, count(len(self.trials), "trial"))

    def save(self) -> None:
        trials = list(map(dataclasses.asdict, self.trials))
        record = {"format_version": FORMAT_VERSION, "identity": self.identity, "trials": trials}
        files.write_text(self.folder / LEDGER_FILE, json.dumps(record, indent=1) + "\n")

    def trial_at(self, point: Point) -> Trial:
        """The trial of this point, which is entered if it is new."""
        for trial in self.trials:
            if trial.point == point:
                return trial
        self.trials.append(Trial(len(self.trials) + 1, point))
        self.save()
        return self.trials[-1]

    def folder_of(self, trial: Trial) -> Path:
        return self.folder / f"trial-{trial.number:03d}"

    def ranked(self, objective: str) -> list[Trial]:
        """The best first. One that went further comes before one that was stopped, and failures come last."""
        return sorted(
            self.trials,
            key=lambda t: (bool(t.failure), -t.share, t.results[-1].score(objective) if t.results else 0),
        )

    def best(self, objective: str) -> Trial | None:
        return next((trial for trial in self.ranked(objective) if trial.share == 1), None)

    def delete_checkpoints(self, trial: Trial) -> None:
        """Its log and curves stay."""
        folder = self.folder_of(trial)
        for path in (*CheckpointStore(folder).paths(), *folder.glob("*.npz")):
            path.unlink(missing_ok=True)


def require_own_folder(folder: Path) -> None:
    """A search deletes checkpoints, so it must not share a folder with a run."""
    if not (folder / LEDGER_FILE).exists() and (sources.holds_model(folder) or any(folder.glob("trial-*"))):
        raise UserError(
            f"{folder} holds a model or trials, but no {LEDGER_FILE}. A search needs a folder of its own: "
            "pass a new --checkpoint_dir. To start each trial from a model, add it as --load_checkpoint_dir."
        )


def _read(folder: Path) -> Ledger:
    path = folder / LEDGER_FILE
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] != FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer deepspeech-tf. Upgrade to read it.")
        trials = [Trial(**{**t, "results": [Result(**result) for result in t["results"]]}) for t in record["trials"]]
        return Ledger(folder, dict(record["identity"]), trials)
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Restore it from a copy, or use a new --checkpoint_dir.") from None
