"""Where a run stands: all that a checkpoint must hold, besides weights and optimiser, to resume exactly."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from deepspeech_tf.config.schema import TrainingOptions


@dataclass
class Tally:
    """Sums over some training steps."""

    batches: int = 0
    clips: int = 0
    nonfinite_clips: int = 0
    loss: float = 0.0  # of the other clips
    audio_seconds: float = 0.0
    seconds: float = 0.0
    input_wait_seconds: float = 0.0

    def add(self, other: "Tally") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    @property
    def mean_loss(self) -> float:
        counted = self.clips - self.nonfinite_clips
        return self.loss / counted if counted else math.nan


@dataclass
class Progress:
    learning_rate: float
    initial_learning_rate: float  # as last typed, before any reduction
    epoch: int = 0  # finished epochs
    step: int = 0
    tally: Tally = field(default_factory=Tally)  # of the epoch under way
    plan: str = ""  # identifies the batches that `tally` counts

    # One run is one command, however often it is interrupted and typed again.
    command: str = ""  # identifies its options
    run_start_epoch: int = 0
    stopped_early: bool = False

    dev_set: str = ""  # identifies the clips behind the next three
    best_dev_loss: float | None = None
    best_epoch: int = 0
    epochs_without_progress: int = 0

    source: list[str] = field(default_factory=list)  # its absolute path, and the one from the save folder
    dropped_layers: int = 0
    freezing: list[int] = field(default_factory=list)  # --freeze_source_layers and --freeze_epochs, as last given
    frozen_since: int = 0  # the epoch from which they count

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Progress":
        return cls(**{**stored, "tally": Tally(**stored["tally"])})

    def judge(self, dev_loss: float, options: TrainingOptions) -> tuple[bool, bool]:
        """Take in the dev loss of the epoch just finished. Is it the best, and is this a plateau?"""
        best = math.inf if self.best_dev_loss is None else self.best_dev_loss
        progressed = math.isfinite(dev_loss) and dev_loss <= best - options.es_min_delta
        self.epochs_without_progress = 0 if progressed else self.epochs_without_progress + 1
        if dev_loss < best:
            self.best_dev_loss, self.best_epoch = dev_loss, self.epoch
        self.stopped_early = options.early_stop and self.epochs_without_progress >= options.es_epochs
        on_plateau = (
            options.reduce_lr_on_plateau
            and not (progressed or self.stopped_early)
            and self.epochs_without_progress % options.plateau_epochs == 0
        )
        return dev_loss < best, on_plateau
