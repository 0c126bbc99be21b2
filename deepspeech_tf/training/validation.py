"""What follows from the dev set: the best checkpoint, the rate on a plateau, and the final average."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from deepspeech_tf import files
from deepspeech_tf.checkpoints import archive, runlog
from deepspeech_tf.checkpoints.store import BEST, CheckpointStore
from deepspeech_tf.console import count, log
from deepspeech_tf.inference.scoring import Evaluation
from deepspeech_tf.models.build import load_weights, named_weights
from deepspeech_tf.training.averaging import average
from deepspeech_tf.training.crew import Crew


class Scores(NamedTuple):
    sets: list[tuple[str, Evaluation]]  # each with its role
    pooled: dict[str, Evaluation]  # by role

    @property
    def dev(self) -> Evaluation | None:
        return self.pooled.get("dev")

    @property
    def dev_figures(self) -> dict[str, float | None]:
        return {f"dev_{name}": getattr(self.dev, name, None) for name in ("loss", "wer", "cer")}


def in_words(result: Evaluation) -> str:
    return f"loss {result.loss:.3f}, WER {result.wer:.1%}, CER {result.cer:.1%}"


class Validator:
    def __init__(self, crew: Crew, store: CheckpointStore, between_clips: Callable[[], None]) -> None:
        self._crew, self._setup, self._store = crew, crew.setup, store
        self._options, self._progress = crew.setup.config.training, crew.setup.progress
        self._between_clips = between_clips

    def check_stored_best(self, save: Callable[[], object]) -> None:
        """A best figure holds only for the clips that it came from, and the way that it was picked."""
        progress, store = self._progress, self._store
        dev_set = " ".join(clips.fingerprint() for clips in self._setup.corpus.with_role("dev"))
        changed = (
            "dev set" if dev_set != progress.dev_set else "--best_by" * (self._options.best_by != progress.best_by)
        )
        if progress.step and changed and store.paths(BEST):
            save()  # this run may have begun from that best checkpoint, and must survive a kill
            store.retire_best(f"The {changed} is not the one that chose")
        elif store.paths(BEST):
            try:
                store.open("best", with_optimizer=True)
            except archive.DamagedCheckpoint:
                store.retire_best("Later epochs cannot go back to a damaged file such as")
        if not store.paths(BEST):
            progress.forget_best()
        progress.dev_set, progress.best_by = dev_set, self._options.best_by

    def score(self, *roles: str) -> Scores:
        sets = [
            (clips.role, self._crew.evaluate(clips, self._between_clips))
            for clips in self._setup.corpus.with_role(*roles)
        ]
        pooled = {
            role: Evaluation(role, [clip for other, result in sets if other == role for clip in result.clips])
            for role, _ in sets
        }
        return Scores(sets, pooled)

    def judge(self, dev: Evaluation) -> tuple[bool, bool]:
        """Is the epoch just finished the best, and is this a plateau?"""
        setup, progress = self._setup, self._progress
        verdict = progress.judge(dev.loss, self._options, getattr(dev, self._options.best_by))
        if progress.epoch in progress.candidate_epochs:
            with files.atomic_write(self._store.candidate(progress.epoch)) as file:
                archive.write_checkpoint(file, setup.spec, named_weights(setup.model), {}, dataclasses.asdict(progress))
        return verdict

    def reduce_rate(self, go_back: bool) -> str:
        """Returns the notice to give."""
        progress = self._progress
        progress.learning_rate *= self._options.plateau_reduction
        go_back = go_back and progress.best_dev_loss is not None
        if go_back:
            best = self._store.open("best", with_optimizer=True)
            load_weights(self._setup.model, best.model.weights)
            self._setup.step.load(best.optimizer)
            self._crew.publish()
        return (
            f"The dev loss has not fallen by {self._options.es_min_delta:g} for "
            f"{count(progress.epochs_without_progress, 'epoch')} (--reduce_lr_on_plateau), so the rate is now "
            f"{progress.learning_rate:g}{f', from the model of epoch {progress.best_epoch}' * go_back}."
        )

    def average_best(self) -> bool:
        """Make the average the best checkpoint, if it beats that. Returns whether the run must be saved."""
        setup, progress = self._setup, self._progress
        if self._options.average_best < 2 or progress.averaged_at == progress.epoch or not progress.candidates:
            return False
        weights, epochs = average(self._store, progress.candidate_epochs[: self._options.average_best])
        if len(epochs) < 2:
            log.info("--average_best has only one epoch to go on, so nothing is averaged.")
            return False
        last = {name: np.asarray(variable).copy() for name, variable in named_weights(setup.model).items()}
        load_weights(setup.model, weights)
        try:
            self._crew.publish()  # no step follows, so the others need not get the last weights back
            scores = self.score("dev")
        finally:
            load_weights(setup.model, last)
        dev = scores.pooled["dev"]
        score = [getattr(dev, self._options.best_by), dev.loss]
        is_best, progress.averaged_at = score < progress.best_score, progress.epoch
        place = {"epoch": progress.epoch, "step": progress.step}
        runlog.append(self._store.folder, "average", **place, epochs=epochs, **scores.dev_figures, best=is_best)
        outcome = "It is now the best checkpoint" if is_best else f"Epoch {progress.best_epoch} stays the best"
        log.info("The average of epochs %s: dev %s. %s.", ", ".join(map(str, epochs)), in_words(dev), outcome)
        if is_best:
            progress.best_score, progress.best_epoch = score, progress.epoch
            stored = {**dataclasses.asdict(progress), "averaged_epochs": epochs}
            self._store.replace_best(setup.spec, weights, setup.step.state, stored)
        return True
