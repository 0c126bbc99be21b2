"""What the user sees while training: speed, time left, and what holds the run back.

It is fed sums that the loop has already read, and so never waits for the device itself.
"""

import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from tqdm import tqdm

from deepspeech_tf import console
from deepspeech_tf.console import duration, log
from deepspeech_tf.devices import machine
from deepspeech_tf.tools.doctor.gpu_meter import GpuSample
from deepspeech_tf.training import hints
from deepspeech_tf.training.crew import Crew
from deepspeech_tf.training.gauges import Work
from deepspeech_tf.training.progress import Tally
from deepspeech_tf.training.roster import Roster

JUDGE_AFTER_S = 10.0  # of steady steps, before projecting the run or giving a hint
_FORWARD_SHARE = 1 / 3  # of a training step's work: the guess at validation until it has been timed


class Meter:
    def __init__(self, crew: Crew, last_epoch: int) -> None:
        self._crew, self._setup = crew, crew.setup
        self._last_epoch = last_epoch
        self.steady = Tally()  # every step of this process but those that set up
        self.roster = Roster()  # of the same steps
        self.outliers: dict[str, str] = {}  # what has been said of a replica, by its name
        self.hint: str | None = None
        self._epochs_seen = 0
        self._between_epochs_s: float | None = None
        self._projected = False
        self._bar: tqdm[Any] | None = None
        self._last_line = time.monotonic()

    def start_epoch(self, num_batches: int) -> None:
        self._title = f"Epoch {self._setup.progress.epoch + 1}/{self._last_epoch}"
        self._num_batches = num_batches
        self._epoch_audio_s = float(self._setup.clips.seconds.sum())
        self._epoch_steady = Tally()
        self._epoch_roster = Roster()
        self._setup_seconds = 0.0
        self._gpu_samples: list[GpuSample] = []
        if console.bars_shown():
            layout = "{desc} |{bar}| {n}/{total}{postfix}"
            self._bar = tqdm(desc=self._title, total=num_batches, bar_format=layout, leave=False, dynamic_ncols=True)

    def record_setup(self, steps: Tally) -> None:
        self._setup_seconds += steps.seconds
        log.info("The first step took %s with its set-up, and is left out of the speeds.", duration(steps.seconds))

    def record(self, steps: Tally, work: Sequence[Work]) -> None:
        self.steady.add(steps)
        self._epoch_steady.add(steps)
        self.roster.add(work, steps.seconds)
        self._epoch_roster.add(work, steps.seconds)
        self._gpu_samples += (sample for each in work for sample in each.gpu)
        tally = self._setup.progress.tally
        status = f"loss {tally.mean_loss:.2f}, {self._speeds()}"
        if self._bar is not None:
            self._bar.n = tally.batches
            self._bar.set_postfix_str(status)
        elif time.monotonic() - self._last_line > console.PLAIN_LINE_INTERVAL_S:
            self._last_line = time.monotonic()
            log.info("%s, batch %d/%d: %s", self._title, tally.batches, self._num_batches, status)
        if self.steady.seconds >= JUDGE_AFTER_S:
            self._judge()
        if self._epoch_steady.seconds >= JUDGE_AFTER_S:
            self.name_outliers(self._epoch_roster)

    def name_outliers(self, roster: Roster) -> None:
        for name, complaint in roster.outliers():
            if name not in self.outliers:
                self.outliers[name] = complaint
                log.warning("%s", complaint)

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def figures(self) -> dict[str, Any]:
        """Of the epoch under way, for its record."""
        steady = self._epoch_steady
        return {
            "setup_seconds": self._setup_seconds,
            "audio_seconds_per_second": steady.audio_seconds / steady.seconds if steady.batches else None,
            "clips_per_second": steady.clips / steady.seconds if steady.batches else None,
            "peak_memory_bytes": machine.peak_memory_bytes(),
            "gpu_utilisation": hints.mean_utilisation(self._gpu_samples),
            "gpu_memory_bytes": max((each.memory_used_bytes for each in self._gpu_samples), default=None),
            "workers": self._epoch_roster.figures(),
        }

    def end_epoch(self, scores: str, between_epochs_s: float) -> None:
        """`between_epochs_s` is what validating and saving took."""
        self._epochs_seen += 1
        self._between_epochs_s = between_epochs_s
        self._last_line = time.monotonic()
        log.info("%s: %s%s", self._title, scores, f" | {self._speeds()}" if self.steady.batches else "")
        if self._epochs_seen == 1 and len(self.roster) > 1 and self._setup.progress.epoch < self._last_epoch:
            log.info("%s", self.roster.table())
        if self.steady.seconds >= JUDGE_AFTER_S:  # epochs may be too short to be judged by themselves
            self.name_outliers(self.roster)

    def _recent(self) -> Tally:
        """This epoch's steps once there are enough, since the first epoch's short clips are untypical."""
        enough = self._epoch_steady.batches >= max(1, self._num_batches // 4)
        return self._epoch_steady if enough else self.steady

    def seconds_left(self) -> float:
        setup, recent = self._setup, self._recent()
        epochs = 0 if setup.progress.stopped_early else self._last_epoch - setup.progress.epoch
        rate = recent.audio_seconds / recent.seconds
        between = self._between_epochs_s
        if between is None:
            scored = sum(float(clips.seconds.sum()) for clips in setup.corpus.with_role("dev", "metrics"))
            between = scored * _FORWARD_SHARE / rate
        return max(0.0, epochs * (self._epoch_audio_s / rate + between) - setup.progress.tally.audio_seconds / rate)

    def _speeds(self) -> str:
        recent = self._recent()
        clips, audio = recent.clips / recent.seconds, recent.audio_seconds / recent.seconds
        left = self.seconds_left()
        return f"{clips:.1f} clips/s, {audio:.1f} audio s/s" + (f", {duration(left)} left" if left else "")

    def _judge(self) -> None:
        setup, recent = self._setup, self._recent()
        left = self.seconds_left()
        if not self._projected:
            self._projected = True
            # No date can be given to a run of centuries.
            end = f", until {datetime.now() + timedelta(seconds=left):%Y-%m-%d %H:%M}" if left < 1e9 else ""
            projection = f"At this speed the run needs another {duration(left)}{end}."
            if left > hints.LONG_RUN_S:
                log.warning("%s %s", projection, hints.long_run_fix(self._crew.on_gpu, setup.config))
            else:
                log.info("%s", projection)
        if self.hint is None and recent.seconds >= JUDGE_AFTER_S / 2:
            readings = hints.take_readings(recent.input_wait_seconds / recent.seconds, self._gpu_samples)
            hint = hints.hint(readings, setup.config)
            filling_cache = setup.pipeline.cache and self._epochs_seen < 2 * len(setup.pipeline.speed_factors) + 1
            if hint and not (hint.id == "input" and filling_cache):
                self.hint = str(hint)
                log.warning("%s", hint)
