"""Where a run stands: all that a checkpoint must hold, besides weights and optimiser, to resume exactly."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from deepspeech_tf.config.training import TrainingOptions


@dataclass
class Tally:
    """Sums over some training steps."""

    batches: int = 0
    clips: int = 0
    nonfinite_clips: int = 0
    loss: float = 0.0  # summed over the clips that are finite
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
    initial_learning_rate: float  # as last given, before any reduction
    epoch: int = 0  # finished epochs
    step: int = 0
    tally: Tally = field(default_factory=Tally)  # of the current epoch
    plan: str = ""  # identifies the batches that `tally` counts

    # One run is one command, however often it is interrupted and typed again.
    command: str = ""  # identifies its options
    run_start_epoch: int = 0
    stopped_early: bool = False

    dev_set: str = ""  # identifies the dev clips that the next figures come from
    best_dev_loss: float | None = None  # the lowest so far, whatever --best_by says
    best_epoch: int = 0
    epochs_without_progress: int = 0
    best_by: str = "loss"
    best_score: list[float] = field(default_factory=list)  # the --best_by figure, then the loss to break ties
    candidates: list[list[Any]] = field(default_factory=list)  # [score, epoch] for --average_best, the best first
    averaged_at: int = 0  # the epoch after which they were last averaged
    averaged_epochs: list[int] = field(default_factory=list)  # only in a checkpoint that is an average
    auto_batch_size: int = 0  # what --train_batch_size auto has found

    source: list[str] = field(default_factory=list)  # the source model's path: absolute, and from the save folder
    dropped_layers: int = 0
    freezing: list[int] = field(default_factory=list)  # --freeze_source_layers and --freeze_epochs, as last given
    frozen_since: int = 0  # the epoch from which --freeze_epochs counts

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Progress":
        progress = cls(**{**stored, "tally": Tally(**stored["tally"]), "averaged_epochs": []})
        if progress.best_dev_loss is not None and not progress.best_score:  # format 1
            progress.best_score = [progress.best_dev_loss] * 2
        return progress

    @property
    def candidate_epochs(self) -> list[int]:
        return [epoch for _, epoch in self.candidates]

    def forget_best(self) -> None:
        self.best_dev_loss, self.best_epoch, self.epochs_without_progress = None, 0, 0
        self.best_score, self.candidates = [], []

    def judge(self, dev_loss: float, options: TrainingOptions, figure: float | None = None) -> tuple[bool, bool]:
        """Take in the finished epoch's dev loss and --best_by figure. Is it the best, and is this a plateau?"""
        best = math.inf if self.best_dev_loss is None else self.best_dev_loss
        progressed = math.isfinite(dev_loss) and dev_loss <= best - options.es_min_delta
        self.epochs_without_progress = 0 if progressed else self.epochs_without_progress + 1
        if dev_loss < best:
            self.best_dev_loss = dev_loss
        score = [dev_loss if figure is None else figure, dev_loss]
        is_best = math.isfinite(dev_loss) and (not self.best_score or score < self.best_score)
        if is_best:
            self.best_score, self.best_epoch = score, self.epoch
        if options.average_best > 1 and math.isfinite(dev_loss):
            self.candidates = sorted([*self.candidates, [score, self.epoch]])[: options.average_best]
        self.stopped_early = options.early_stop and self.epochs_without_progress >= options.es_epochs
        on_plateau = (
            options.reduce_lr_on_plateau
            and not (progressed or self.stopped_early)
            and self.epochs_without_progress % options.plateau_epochs == 0
        )
        return is_best, on_plateau
