"""A search's folder, and its record of the trials so far: search.json."""

import dataclasses
import json
import math
import tempfile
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
SEARCH_FILE = "search.json"
CACHE_NAME = "features"
DROPPED_LAYERS = "--drop_source_layers"
CLIPS = "the clips"  # the key, in a search's identity, of a digest of its transcripts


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
class TrialStore:
    folder: Path
    identity: Mapping[str, Any]  # all that must stay the same for trials to be comparable, by its name in messages
    trials: list[Trial] = field(default_factory=list)

    @classmethod
    def open(cls, folder: Path, identity: Mapping[str, Any]) -> "TrialStore":
        """Begin a search, or take up the one that is in the folder."""
        store = cls(folder, json.loads(json.dumps(identity)))
        if (folder / SEARCH_FILE).exists():
            store._resume(store._read())
        store.save()
        return store

    def _read(self) -> "TrialStore":
        path = self.folder / SEARCH_FILE
        try:
            record = json.loads(path.read_bytes())
            if record["format_version"] != FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer deepspeech-tf. Upgrade to read it.")
            identity = dict(record["identity"])
            trials = [Trial(**{**t, "results": [Result(**each) for each in t["results"]]}) for t in record["trials"]]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged. Restore it from a copy, or use a new --checkpoint_dir.") from None
        if identity.get("--normalize_text") and not record.get("clips_as_written"):
            # That digest is of the text as an earlier release normalised it, which cannot be computed again.
            identity[CLIPS] = self.identity[CLIPS]
        return TrialStore(self.folder, identity, trials)

    def _resume(self, stored: "TrialStore") -> None:
        if (stored.identity.get(DROPPED_LAYERS), self.identity.get(DROPPED_LAYERS)) == (1, "auto"):
            # The finetune recipe once said 1. A search that began so goes on so.
            self.identity = {**self.identity, DROPPED_LAYERS: 1}
        names = {**stored.identity, **self.identity}
        changed = [name for name in names if stored.identity.get(name) != self.identity.get(name)]
        if all(trial.failure and not trial.results for trial in stored.trials):
            # Whatever made them fail may have been put right. Their logs are set aside.
            if folders := [folder for folder in map(self.folder_of, stored.trials) if folder.exists()]:
                aside = Path(tempfile.mkdtemp(prefix="failed-", dir=self.folder))
                for folder in folders:
                    folder.rename(aside / folder.name)
            self.trials = [] if changed else [Trial(trial.number, trial.point) for trial in stored.trials]
            log.info("No trial in %s has succeeded, so the search starts again.", self.folder)
        elif changed:
            raise UserError(
                f"{self.folder} holds a search that differs in {', '.join(changed)}, so its trials would not be "
                f"comparable. Go back to what {self.folder / SEARCH_FILE} records, or use a new --checkpoint_dir."
            )
        else:
            self.trials = stored.trials
            log.info("Resuming the search in %s, which has %s.", self.folder, count(len(self.trials), "trial"))

    def save(self) -> None:
        trials = list(map(dataclasses.asdict, self.trials))
        record = {"format_version": FORMAT_VERSION, "identity": self.identity, "clips_as_written": True}
        with files.overwrite(self.folder / SEARCH_FILE) as file:  # `open` has accepted what was there
            file.write(json.dumps({**record, "trials": trials}, indent=1).encode() + b"\n")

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
        checkpoints = CheckpointStore(self.folder_of(trial))
        checkpoints.keep_candidates(())
        for path in checkpoints.paths():
            path.unlink(missing_ok=True)


def require_own_folder(folder: Path) -> None:
    """A search deletes checkpoints, so it must not share a folder with a run."""
    if not (folder / SEARCH_FILE).exists() and (sources.holds_model(folder) or any(folder.glob("trial-*"))):
        raise UserError(
            f"{folder} holds a model or trials, but no {SEARCH_FILE}. A search needs a folder of its own: "
            "pass a new --checkpoint_dir. To start each trial from a model, add it as --load_checkpoint_dir."
        )
