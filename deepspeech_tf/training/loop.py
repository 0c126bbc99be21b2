"""Epochs of steps, with validation, early stopping, rate reduction and saving."""

import contextlib
import dataclasses
import time

from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.checkpoints.store import CheckpointStore
from deepspeech_tf.console import log
from deepspeech_tf.data import batching
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.pipeline import Draws
from deepspeech_tf.devices.memory import OutOfMemory, out_of_memory_explained
from deepspeech_tf.errors import Interrupted, UserError
from deepspeech_tf.models.build import named_weights
from deepspeech_tf.training import feed, schedule
from deepspeech_tf.training.crew import Crew
from deepspeech_tf.training.meter import Meter
from deepspeech_tf.training.phases import PhaseTimer, seconds_taken
from deepspeech_tf.training.progress import Tally
from deepspeech_tf.training.signals import StopRequests
from deepspeech_tf.training.step import StepResult
from deepspeech_tf.training.summaries import Summaries, summary_folder
from deepspeech_tf.training.validation import Validator, in_words
from deepspeech_tf.training.window import StepWindow

_MOST_REFUSED_UPDATES = 20


class Trainer:
    def __init__(self, crew: Crew, store: CheckpointStore) -> None:
        self.crew = crew
        self.setup = setup = crew.setup
        self.store = store
        self.options = setup.config.training
        self.progress = setup.progress
        self.clips = setup.clips
        self.last_epoch = self.progress.run_start_epoch + self.options.epochs
        self.meter = Meter(crew, self.last_epoch)
        self._summaries = Summaries(summary_folder(setup.config))
        self._window = StepWindow(self.clips)
        self._stop = StopRequests()
        self._validator = Validator(crew, store, self._stop.check)
        self._phase_timer: PhaseTimer | None = None
        self._setting_up = True  # the next step may trace, and allocates
        self._in_step = False
        self._rate = self.progress.learning_rate  # of the latest step
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()

    def run(self) -> str:
        """Train until the run is over. Returns the reason that it is."""
        setup, progress = self.setup, self.progress
        if self._epochs_remain:
            self._begin()
        elif self.options.epochs:
            log.info("This run's training is already complete, so only what follows it is left to do.")
        with self._stop, contextlib.closing(self._summaries):
            try:
                while self._epochs_remain:
                    if setup.thaw_due:
                        self.crew.thaw()
                        self._setting_up = True
                    clips = setup.pipeline.for_epoch(self.clips, self.options.random_seed, progress.epoch)
                    plan = setup.layout.plan(clips, self.options.random_seed, progress.epoch)
                    self._train_epoch(clips, plan)
                    self._finish_epoch(batching.padding_share(clips.frames, feed.all_shares(clips, plan, setup.layout)))
            except (Interrupted, UserError) as error:
                # A step that ran out of memory may have updated only some of the weights.
                torn = isinstance(error, OutOfMemory) and self._in_step
                if progress.step != self._saved_step and not (self._diverged or torn):
                    self._read_window()
                    log.info("Saved %s.", self._save())
                raise
            if self._validator.average_best() or not self.store.paths():  # --epochs 0 converts a source
                self._save()
        if progress.stopped_early:
            return (
                f"the dev loss has not fallen by --es_min_delta {self.options.es_min_delta:g} for --es_epochs "
                f"{self.options.es_epochs} (--early_stop)"
            )
        return f"it reached --epochs {self.options.epochs}"

    @property
    def _epochs_remain(self) -> bool:
        return self.progress.epoch < self.last_epoch and not self.progress.stopped_early

    def _begin(self) -> None:
        setup, progress = self.setup, self.progress
        log.info(
            "Each update is %s, on %s.",
            schedule.describe(setup.config.optimizer, progress.learning_rate, self.options.epochs),
            setup.layout.describe(setup.spec.features.feature_win_step / 1000, len(self.clips)),
        )
        # A place within an epoch holds only for the batches that it came from.
        parts = (self.clips.fingerprint(), setup.layout.update_size, self.options.random_seed)
        plan = " ".join(map(str, (*parts, *setup.pipeline.speed_factors)))
        if progress.tally.batches and plan != progress.plan:
            log.warning(
                "The clips, their speeds or number in an update or the seed have changed, so epoch %d starts again.",
                progress.epoch + 1,
            )
            progress.tally = Tally()
        progress.plan = plan
        self._validator.check_stored_best(self._save)

    def _train_epoch(self, clips: ClipSet, plan: batching.Plan) -> None:
        setup, progress, window = self.setup, self.progress, self._window
        first, epochs = progress.tally.batches, self.options.epochs
        save_interval_s = setup.config.saving.checkpoint_secs

        def epochs_done(position: float) -> float:
            return progress.epoch - progress.run_start_epoch + position / len(plan)

        self.meter.start_epoch(len(plan))
        window.start_epoch(clips)
        draws = Draws(self.options.random_seed, progress.epoch, epochs_done(first) / epochs, 1 / len(plan) / epochs)
        self.crew.start_epoch(clips, plan, first, draws)
        try:
            for position in range(first, len(plan)):
                self._stop.check()
                with out_of_memory_explained(clips, plan[position]):  # batches are copied to the GPU ahead
                    update = self.crew.next_update()
                done = epochs_done(position + 0.5)
                self._rate = schedule.rate_at(setup.config.optimizer, progress.learning_rate, done, epochs)
                with out_of_memory_explained(clips, plan[position]), self.crew.runtime.hang_named():
                    self._in_step = True
                    window.add(update.indices, self._step(update))
                    progress.step += 1
                    if window.due or self._setting_up or position == len(plan) - 1:
                        self._read_window()
                    self._in_step = False
                if self._diverged:
                    raise self._divergence()
                if not len(window) and 0 < save_interval_s <= time.monotonic() - self._saved_at:
                    self._save()
                    window.restart_clock()
        finally:
            self.meter.close_bar()
        if progress.tally.nonfinite_clips == progress.tally.clips:
            window.updates_refused_in_a_row = _MOST_REFUSED_UPDATES
            raise self._divergence()

    def _step(self, update: feed.Update) -> StepResult:
        progress, step, every = self.progress, self.setup.step, self.options.time_phases_every
        if not every or (progress.step + 1) % every or self._setting_up or not update.passes:
            return self.crew.step(update, progress.step, self._rate)
        if self._phase_timer is None or self._phase_timer.step is not step:
            self._phase_timer = PhaseTimer(step)
        tf.test.experimental.sync_devices()
        results: list[StepResult] = []
        whole_s = seconds_taken(lambda: results.append(self.crew.step(update, progress.step, self._rate)))
        seconds = self._phase_timer.phases(update.passes, whole_s)
        runlog.append(self.store.folder, "phases", epoch=progress.epoch + 1, step=progress.step + 1, seconds=seconds)
        log.info("Step %d: %s", progress.step + 1, ", ".join(f"{k} {v * 1000:.0f} ms" for k, v in seconds.items()))
        return results[0]

    def _read_window(self) -> None:
        if not len(self._window):
            return
        work, others = self.crew.read()
        self._window.add_others(others)
        steps = self._window.read()
        steps.input_wait_seconds = max(each.input_wait_seconds for each in work)
        self.progress.tally.add(steps)
        if self._setting_up:
            self.meter.record_setup(steps)
        else:
            self.meter.record(steps, work)
        self._setting_up = False
        self._summaries.write("train", self.progress.step, step_loss=steps.mean_loss)

    @property
    def _diverged(self) -> bool:
        return self._window.updates_refused_in_a_row >= _MOST_REFUSED_UPDATES

    def _divergence(self) -> UserError:
        return UserError(
            "Batch after batch has a loss or gradient that is not finite, so the model has diverged. Lower "
            f"--learning_rate from {self.progress.learning_rate:g}. If it diverges again, go back further with "
            "--load_train best, or start afresh with --load_train init."
        )

    def _finish_epoch(self, padding_share: float) -> None:
        progress, started = self.progress, time.perf_counter()
        self.crew.fetch()
        scores = self._validator.score("dev", "metrics")
        tally, dev = progress.tally, scores.dev
        progress.epoch, progress.tally = progress.epoch + 1, Tally()
        is_best, on_plateau = self._validator.judge(dev) if dev else (False, False)

        # The record goes first. If the save is then cut off, resuming drops the record and redoes the epoch.
        runlog.append(
            self.store.folder,
            "epoch",
            epoch=progress.epoch,
            step=progress.step,
            train_loss=tally.mean_loss,
            **scores.dev_figures,
            best=is_best,
            learning_rate=self._rate,
            clips=tally.clips,
            nonfinite_clips=tally.nonfinite_clips,
            audio_seconds=tally.audio_seconds,
            train_seconds=tally.seconds,
            input_wait_seconds=tally.input_wait_seconds,
            validation_seconds=time.perf_counter() - started,
            padding_share=padding_share,
            replicas=self.crew.replicas,
            precision=self.crew.precision,
            **self.meter.figures(),
            sets=[
                {"file": r.file, "role": role, "loss": r.loss, "wer": r.wer, "cer": r.cer} for role, r in scores.sets
            ],
        )
        self._summaries.write("train", progress.step, epoch_loss=tally.mean_loss, learning_rate=self._rate)
        for role, result in scores.pooled.items():
            self._summaries.write(role, progress.step, step_loss=result.loss, wer=result.wer, cer=result.cer)
        reduction = self._validator.reduce_rate(go_back=not is_best) if on_plateau else ""
        self._save(best=is_best)
        line = f"train loss {tally.mean_loss:.3f}" + (f", dev {in_words(dev)}" if dev else "") + " (best)" * is_best
        self.meter.end_epoch(line, time.perf_counter() - started)
        for role, result in scores.sets if len(scores.sets) > bool(dev) else ():
            log.info("  %s %s: %s", role, result.file, in_words(result))
        if reduction:
            log.info("%s", reduction)

    def _save(self, best: bool = False) -> str:
        setup = self.setup
        self.crew.fetch()
        with self.crew.undisturbed():
            path = self.store.save(
                *(setup.spec, named_weights(setup.model), setup.step.state),
                dataclasses.asdict(self.progress),
                best=best,
                keep=setup.config.saving.max_to_keep,
            )
        self.store.keep_candidates(self.progress.candidate_epochs)
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()
        return str(path)
