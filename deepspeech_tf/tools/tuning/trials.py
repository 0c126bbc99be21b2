"""Running the trials that an algorithm asks for: each once, with its result recorded and its progress told."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from deepspeech_tf import files
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import count, duration, log
from deepspeech_tf.errors import UserError
from deepspeech_tf.tools.tuning import process, summary, trial_options
from deepspeech_tf.tools.tuning.process import Events
from deepspeech_tf.tools.tuning.space import Point, Space, values_at
from deepspeech_tf.tools.tuning.trial_store import CACHE_NAME, Result, Trial, TrialStore

# In a trial's folder the name is ours, even where a release wrote the file and kept no record.
_TRIAL_OPTIONS = files.Kind(is_unrecorded_ours=lambda path: True)
# With no success yet, so many failures in a row for one cause end the search.
_MOST_ALIKE = 3
# Other values may cure these, so they get twice the patience.
_CURABLE = re.compile("diverged|memory", re.IGNORECASE)
_FIGURES = ("dev_wer", "dev_cer", "dev_loss")


class Budget(NamedTuple):
    runs: float  # the whole runs that a search's training adds up to
    starts: int  # of a trial's process


class Trials:
    def __init__(self, store: TrialStore, space: Space, base: Mapping[str, Any], objective: str) -> None:
        self.store, self.space, self._base, self._objective = store, space, base, objective
        self.best_file = summary.BestFile(store, space, base)
        self.budget = Budget(1, 1)  # the algorithm sets it, for estimates of the time left
        self._entered_before = len(store.trials)
        self._causes: list[str] = []
        self._warned: set[str] = set()
        self._time_told = False

    def measure(self, point: Point, share: float) -> float | None:
        """The point's score after this share of its run, or None if it failed. Trains only what the store lacks."""
        trial = self.store.trial_at(point)
        if not trial.failure and trial.share < share:
            self._advance(trial, share)
        result = next((result for result in trial.results if result.share >= share), None)
        return result.score(self._objective) if result else None

    def retire(self, points: Iterable[Point]) -> None:
        """These will be trained no further. Only the best of all keeps its checkpoints."""
        for trial in map(self.store.trial_at, points):
            if trial.share < 1:
                self.store.delete_checkpoints(trial)

    def _advance(self, trial: Trial, share: float) -> None:
        store, started = self.store, time.monotonic()
        values = values_at(self.space, trial.point)
        options = {**self._base, **values}
        refusal = trial_options.fault(options)
        log.info("Trial %d%s: %s", trial.number, " goes on" if trial.results else "", summary.describe(values))
        trial.failure = refusal or self._train(trial, options, share)
        # The clock misses what was trained before an interruption.
        trial.seconds = max([trial.seconds + time.monotonic() - started, *(each.seconds for each in trial.results)])
        store.save()
        best = store.best(self._objective)
        if best is trial:
            self.best_file.write(trial)
        for other in store.trials:
            if other is not best and (other.failure or other.share == 1):
                store.delete_checkpoints(other)
        if trial.failure:
            where = "" if refusal else f" Its log is {store.folder_of(trial) / process.LOG_FILE}."
            log.warning("Trial %d failed. %s%s", trial.number, trial.failure, where)
            if not refusal:
                self._stop_if_hopeless(trial)
        else:
            result = trial.results[-1]
            figures = f"dev WER {result.wer:.2%}, CER {result.cer:.2%}, loss {result.loss:.3f}"
            epochs = count(result.epochs, "epoch") + (" (best)" if best is trial else "")
            log.info("Trial %d: %s after %s.%s", trial.number, figures, epochs, self._time_left())

    def _train(self, trial: Trial, options: Mapping[str, Any], share: float) -> str:
        """Adds the trial's result, or returns why there is none."""
        folder, epochs = self.store.folder_of(trial), Config.from_checked(options).training.epochs
        pause_after = math.ceil(round(share * epochs, 6)) if share < 1 else None
        own = trial_options.for_trial(options, folder, self.store.folder / CACHE_NAME)
        files.write_text(folder / process.OPTIONS_FILE, trial_options.to_yaml(own), _TRIAL_OPTIONS)

        def watch(events: Events, output: str) -> None:
            self._pass_on_warnings(trial, output)
            # With --train_hours, only the run itself knows its length.
            whole = next((event["last_epoch"] for event in events if event["event"] == "start"), epochs)
            self._tell_time(events, whole, pause_after or whole)

        # Starting `train` on a run that is over would add epochs to it.
        reached = process.has_reached(process.events_in(folder), pause_after)
        if not reached and (failure := process.train(folder, pause_after, watch)):
            return failure
        result = result_of(process.events_in(folder), share, pause_after, self._objective)
        if result is None:
            return "Its dev loss was never finite, so the model has diverged."
        trial.results.append(result)
        return ""

    def _pass_on_warnings(self, trial: Trial, output: str) -> None:
        """Such as a fallback to the CPU, or skipped clips: once for the whole search."""
        for warning in re.findall("^Warning: (.*)\n", output, re.MULTILINE):
            if _gist(warning) not in self._warned:
                self._warned.add(_gist(warning))
                path = self.store.folder_of(trial) / process.LOG_FILE
                log.warning("%s (From %s.)", warning, path)

    def _tell_time(self, events: Events, epochs: int, asked: int) -> None:
        done = [event for event in events if event["event"] == "epoch"]
        if not self._time_told and len(done) >= min(2, asked):  # the first also fills the cache
            self._time_told = True
            epoch_s, (runs, starts) = _seconds(done[-1]), self._left()
            left_s = max(0, epoch_s * (runs * epochs - len(done)))
            pace = f"An epoch takes {duration(epoch_s)}. At that pace the search trains for {duration(left_s)} more"
            log.info("%s, besides starting up %s.", pace, count(starts, "time"))

    def _left(self) -> Budget:
        trials, (runs, starts) = self.store.trials, self.budget
        runs -= sum(max(t.share, runs / starts) if t.failure else t.share for t in trials)
        return Budget(max(0, runs), max(0, starts - sum(len(t.results) + bool(t.failure) for t in trials)))

    def _time_left(self) -> str:
        timed, left = [t for t in self.store.trials if t.results and not t.failure], self._left()
        training_s = sum(t.results[-1].seconds for t in timed)
        run_s = training_s / sum(t.share for t in timed)
        start_s = max(0, sum(t.seconds for t in timed) - training_s) / sum(len(t.results) for t in timed)
        return f" About {duration(run_s * left.runs + start_s * left.starts)} left." if left.starts else ""

    def _stop_if_hopeless(self, trial: Trial) -> None:
        # Trials that are being tried again do not count, so that running the command again always gets further.
        if trial.number <= self._entered_before or any(other.results for other in self.store.trials):
            return
        self._causes.append(_gist(trial.failure))
        most = _MOST_ALIKE * (2 if _CURABLE.search(trial.failure) else 1)
        if self._causes[-most:] == self._causes[-1:] * most:
            raise UserError(
                f"The search is stopped: no trial has succeeded, and the last {most} failed for one cause. "
                f"Put it right in the flags or the search space, and run the command again.\n{trial.failure}"
            )


def _seconds(epoch: Mapping[str, Any]) -> float:
    return epoch["train_seconds"] + epoch["validation_seconds"]


def _gist(message: str) -> str:
    """Its first sentence, without the numbers that differ from trial to trial."""
    return re.sub(r"\d[\d.,e+-]*", "0", summary.first_sentence(message))


def result_of(events: Events, share: float, last_epoch: int | None, objective: str) -> Result | None:
    """The figures of the model that `train` keeps as the best. A paused run may have gone a little too far."""
    epochs = [each for each in events if each["event"] == "epoch" and each["epoch"] <= (last_epoch or math.inf)]
    averages = [each for each in events if each["event"] == "average" and not last_epoch]
    results = [
        Result(share, len(epochs), sum(map(_seconds, epochs)), *(each[name] for name in _FIGURES))
        for each in epochs + averages
        if all(each.get(name) is not None for name in _FIGURES)
    ]
    return min(results, key=lambda result: result.score(objective), default=None)
