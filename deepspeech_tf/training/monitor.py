"""What the user sees while training: speed, time left, hints, and TensorBoard's curves.

It is fed sums that the trainer has already read, so it never waits for a device.
"""

import contextlib
import hashlib
import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from tqdm import tqdm

from deepspeech_tf import console
from deepspeech_tf.backend import tf
from deepspeech_tf.config.augmentation import AugmentationOptions
from deepspeech_tf.config.load import data_home
from deepspeech_tf.config.option import AUTO
from deepspeech_tf.config.training import TrainingOptions
from deepspeech_tf.console import duration, log
from deepspeech_tf.devices import machine
from deepspeech_tf.tools.doctor.gpu_meter import GpuSample
from deepspeech_tf.training.metrics import ReplicaStats, ReplicaTotals, mean_utilisation
from deepspeech_tf.training.progress import Tally
from deepspeech_tf.training.setup import Setup

ADVISE_AFTER_S = 10.0  # of steady steps, before projecting the run or giving a hint
_LONG_RUN_S = 24 * 3600
_FORWARD_FRACTION = 1 / 3  # of a training step's work: the estimate of validation until it has been timed
_INPUT_BOUND = 0.15  # of the time
_IDLE_GPU = 0.5  # utilisation
_FULL_MEMORY = 0.9  # of the machine's
_SMALL_BATCH = 4


class Monitor:
    """Speeds come from steady steps, which leaves out those that trace the network."""

    def __init__(self, setup: Setup, on_gpu: bool) -> None:
        self._setup, self._progress, self._on_gpu = setup, setup.progress, on_gpu
        self.steady, self._replicas = Tally(), ReplicaTotals()  # of this command
        self._advisor = Advisor(setup.config.training, setup.config.augmentation, setup.config.data.feature_cache)
        self.hint: str | None = None
        self.outliers: dict[str, str] = {}  # the warning about a replica, by its name
        self._epochs_seen = 0
        self._between_epochs_s: float | None = None
        self._projected = False
        self._bar: tqdm[Any] | None = None
        self._last_line_at = time.monotonic()

    @contextlib.contextmanager
    def epoch(self, num_batches: int) -> Iterator[None]:
        """Put this around an epoch's steps."""
        self._title, self._num_batches = f"Epoch {self._progress.epoch + 1}/{self._setup.last_epoch}", num_batches
        self._epoch_audio_s = float(self._setup.train_clips.seconds.sum())
        self._epoch_steady, self._epoch_replicas, self._setup_seconds = Tally(), ReplicaTotals(), 0.0
        self._gpu_samples: list[GpuSample] = []
        style = "{desc} |{bar}| {n}/{total}{postfix}"
        hidden = not console.bars_shown()
        with tqdm(None, self._title, num_batches, False, bar_format=style, dynamic_ncols=True, disable=hidden) as bar:
            self._bar = None if hidden else bar
            yield

    def record_first_step(self, seconds: float) -> None:
        self._setup_seconds += seconds
        log.info("The first step took %s with its set-up, and is left out of the speeds.", duration(seconds))

    def record(self, steps: Tally, replicas: Sequence[ReplicaStats]) -> None:
        self.steady.add(steps)
        self._epoch_steady.add(steps)
        self._replicas.add(replicas, steps.seconds)
        self._epoch_replicas.add(replicas, steps.seconds)
        self._gpu_samples += (sample for stats in replicas for sample in stats.gpu)
        epoch = self._progress.tally
        status = f"loss {epoch.mean_loss:.2f}, {self._speeds()}"
        if self._bar is not None:
            self._bar.n = epoch.batches
            self._bar.set_postfix_str(status)
        elif time.monotonic() - self._last_line_at > console.PLAIN_LINE_INTERVAL_S:
            self._last_line_at = time.monotonic()
            log.info("%s, batch %d/%d: %s", self._title, epoch.batches, self._num_batches, status)
        if self.steady.seconds >= ADVISE_AFTER_S:
            self._project_end()
            self._give_hint()
        if self._epoch_steady.seconds >= ADVISE_AFTER_S:
            self._name_outliers(self._epoch_replicas)

    def epoch_figures(self) -> dict[str, Any]:
        """For the epoch's record in metrics.jsonl."""
        steady = self._epoch_steady
        return {
            "setup_seconds": self._setup_seconds,
            "audio_seconds_per_second": steady.audio_seconds / steady.seconds if steady.batches else None,
            "clips_per_second": steady.clips / steady.seconds if steady.batches else None,
            "peak_memory_bytes": machine.peak_memory_bytes(),
            "gpu_utilisation": mean_utilisation(self._gpu_samples),
            "gpu_memory_bytes": max((each.memory_used_bytes for each in self._gpu_samples), default=None),
            "workers": self._epoch_replicas.figures(),
        }

    def end_epoch(self, scores: str, between_epochs_s: float) -> None:
        """`between_epochs_s` is what validating and saving took."""
        self._epochs_seen += 1
        self._between_epochs_s, self._last_line_at = between_epochs_s, time.monotonic()
        log.info("%s: %s%s", self._title, scores, f" | {self._speeds()}" if self.steady.batches else "")
        if (
            self._epochs_seen == 1
            and len(self._replicas.replicas) > 1
            and self._progress.epoch < self._setup.last_epoch
        ):
            log.info("%s", self._replicas.table())
        if self.steady.seconds >= ADVISE_AFTER_S:  # a single epoch may be too short to judge
            self._name_outliers(self._replicas)

    def end_run(self, devices: Sequence[str], precision: str) -> None:
        if self.steady.batches:
            log.info(
                "Steady steps took %s at %.1f audio s/s, %.0f%% of it waiting for input, on %s in %s.",
                duration(self.steady.seconds),
                self.steady.audio_seconds / self.steady.seconds,
                100 * self.steady.input_wait_seconds / self.steady.seconds,
                ", ".join(devices),
                precision,
            )
        if len(self._replicas.replicas) > 1:
            log.info("%s", self._replicas.table())
        self._name_outliers(self._replicas)

    def _recent(self) -> Tally:
        """This epoch's steps once there are enough, since the first epoch's short clips are untypical."""
        enough = self._epoch_steady.batches >= max(1, self._num_batches // 4)
        return self._epoch_steady if enough else self.steady

    def _seconds_left(self) -> float:
        progress, recent = self._progress, self._recent()
        epochs = 0 if progress.stopped_early else self._setup.last_epoch - progress.epoch
        speed, between_s = recent.audio_seconds / recent.seconds, self._between_epochs_s
        if between_s is None:
            scored_s = sum(float(clips.seconds.sum()) for clips in self._setup.validation_sets)
            between_s = scored_s * _FORWARD_FRACTION / speed
        return max(0.0, epochs * (self._epoch_audio_s / speed + between_s) - progress.tally.audio_seconds / speed)

    def _speeds(self) -> str:
        recent, left_s = self._recent(), self._seconds_left()
        speeds = f"{recent.clips / recent.seconds:.1f} clips/s, {recent.audio_seconds / recent.seconds:.1f} audio s/s"
        return f"{speeds}, {duration(left_s)} left" if left_s else speeds

    def _project_end(self) -> None:
        if self._projected:
            return
        self._projected, left_s = True, self._seconds_left()
        # datetime cannot hold the end of a run of many centuries.
        end = f", until {datetime.now() + timedelta(seconds=left_s):%Y-%m-%d %H:%M}" if left_s < 1e9 else ""
        projection = f"At this speed the run needs another {duration(left_s)}{end}."
        if left_s <= _LONG_RUN_S:
            log.info("%s", projection)
            return
        log.warning(
            "%s To shorten it: %slower --epochs or %s, pass --early_stop, or fine-tune a trained model. "
            "`deepspeech-tf speed`, with the same flags, shows where the time goes.",
            projection,
            "" if self._on_gpu else "use a GPU (`deepspeech-tf doctor` says why none is used), ",
            self._setup.spec.family.size_flag,
        )

    def _give_hint(self) -> None:
        recent, pipeline = self._recent(), self._setup.pipeline
        if self.hint is None and recent.seconds >= ADVISE_AFTER_S / 2:
            hint = self._advisor.hint(recent.input_wait_seconds / recent.seconds, self._gpu_samples)
            filling_cache = pipeline.cache and self._epochs_seen < 2 * len(pipeline.speed_factors) + 1
            if hint and not (hint.id == "input" and filling_cache):
                self.hint = str(hint)
                log.warning("%s", hint)

    def _name_outliers(self, replicas: ReplicaTotals) -> None:
        for name, warning in replicas.outliers():
            if name not in self.outliers:
                self.outliers[name] = warning
                log.warning("%s", warning)


@dataclass(frozen=True)
class Hint:
    id: str
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


@dataclass(frozen=True)
class Advisor:
    """Says what holds a run back, and which of its flags would help."""

    training: TrainingOptions
    augmentation: AugmentationOptions
    feature_cache: str

    def hint(self, input_wait_fraction: float, gpu: Sequence[GpuSample]) -> Hint | None:
        """The worst thing that these measurements and the peak memory show, if any is bad."""
        peak, total = machine.peak_memory_bytes(), machine.total_memory_bytes()
        if peak and total and peak > _FULL_MEMORY * total:
            cause = f"The run has used {peak / total:.0%} of this machine's memory, and may swap or be killed."
            return Hint("memory", cause, f"Lower {self.batch_flag}, or cut the longest clips.")
        if input_wait_fraction > _INPUT_BOUND:
            return Hint(
                "input", f"{input_wait_fraction:.0%} of the time goes on waiting for input.", self._faster_input
            )
        if reasons := lasting_throttling(gpu):
            cause = f"The GPU is slowing itself down ({', '.join(reasons)})."
            return Hint("throttling", cause, "Check its cooling and power supply.")
        utilisation = mean_utilisation(gpu)
        if utilisation is not None and utilisation < _IDLE_GPU:
            return Hint("gpu_idle", f"The GPU is busy only {utilisation:.0%} of the time.", self.larger_batches)
        small = 0 < self.training.train_batch_size < _SMALL_BATCH and not self.training.train_batch_seconds
        if utilisation is None and small:
            return Hint("small_batch", "Batches this small leave most of the processor idle.", self.larger_batches)
        return None

    @property
    def batch_flag(self) -> str:
        return "--train_batch_seconds" if self.training.train_batch_seconds else "--train_batch_size"

    @property
    def larger_batches(self) -> str:
        size, seconds = self.training.train_batch_size, self.training.train_batch_seconds
        if seconds:
            return f"Raise --train_batch_seconds from {seconds:g}, to {2 * seconds:g} say, as far as memory allows."
        if size == AUTO:
            return "The batches are as large as fit. --automatic_mixed_precision may make room for larger ones."
        return f"Raise --train_batch_size from {size}, to {max(16, 2 * size)} say, as far as memory allows."

    @property
    def _faster_input(self) -> str:
        if not (self.feature_cache or self.augmentation.speed_factors):
            return "Pass --feature_cache with a path on a local disk, so that each clip is decoded only once."
        augment = "leave out the --augment kinds that act before the cache, " if self.augmentation.augment else ""
        return (
            f"Put --feature_cache and the clips on a fast local disk, {augment}"
            f"or give the run more CPU cores than its {machine.usable_cores()}."
        )


def lasting_throttling(gpu: Sequence[GpuSample]) -> tuple[str, ...]:
    """The reasons for throttling that most samples give."""
    reasons = Counter(reason for sample in gpu for reason in sample.throttling)
    return tuple(reason for reason, times in reasons.items() if 2 * times > len(gpu))


def summary_folder(summary_dir: str, save_dir: Path) -> Path:
    if summary_dir:
        return Path(summary_dir)
    save_dir = save_dir.resolve()
    return data_home() / "summaries" / f"{save_dir.name}-{hashlib.sha256(os.fsencode(save_dir)).hexdigest()[:8]}"


class Summaries:
    """TensorBoard summaries, under DeepSpeech's folder names: train, dev and metrics."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writers: dict[str, Any] = {}
        self._failed = False

    def write(self, role: str, step: int, **scalars: float) -> None:
        if self._failed:
            return
        try:
            with tf.device("/CPU:0"):
                if role not in self._writers:
                    self._writers[role] = tf.summary.create_file_writer(str(self._folder / role), flush_millis=10_000)
                with self._writers[role].as_default():
                    for name, value in scalars.items():
                        tf.summary.scalar(name, value, step)
        except tf.errors.OpError as error:
            self._failed = True
            log.warning("No more TensorBoard summaries: %s. See --summary_dir.", error.message)

    def close(self) -> None:
        for writer in self._writers.values():
            with contextlib.suppress(tf.errors.OpError):  # a full disk must not hide the error that ends the run
                writer.close()
