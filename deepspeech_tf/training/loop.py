"""Epochs of steps, with validation, early stopping, rate reduction and saving."""

import contextlib
import dataclasses
import time

from deepspeech_tf import batching, runlog
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.store import BEST, CheckpointStore
from deepspeech_tf.console import count, log
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.errors import Interrupted, UserError
from deepspeech_tf.evaluation import Evaluator
from deepspeech_tf.memory import out_of_memory_explained
from deepspeech_tf.models.build import load_weights, named_weights
from deepspeech_tf.pipeline import Batch
from deepspeech_tf.runtime import PRECISION
from deepspeech_tf.scoring import Evaluation
from deepspeech_tf.training.meter import Meter
from deepspeech_tf.training.phases import PhaseTimer, seconds_taken
from deepspeech_tf.training.progress import Tally
from deepspeech_tf.training.setup import Setup
from deepspeech_tf.training.signals import StopRequests
from deepspeech_tf.training.step import StepResult
from deepspeech_tf.training.summaries import Summaries, summary_folder
from deepspeech_tf.training.window import StepWindow

_MOST_REFUSED_UPDATES = 20


class Trainer:
    def __init__(self, setup: Setup, store: CheckpointStore, evaluator: Evaluator) -> None:
        self.setup = setup
        self.store = store
        self.evaluator = evaluator
        self.options = setup.config.training
        self.progress = setup.progress
        self.clips = setup.corpus.with_role("train")[0]
        self.last_epoch = self.progress.run_start_epoch + self.options.epochs
        self.meter = Meter(setup, self.last_epoch)
        self._summaries = Summaries(summary_folder(setup.config))
        self._window = StepWindow(self.clips)
        self._stop = StopRequests()
        self._phase_timer: PhaseTimer | None = None
        self._setting_up = True  # the next step traces and allocates
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()

    def run(self) -> str:
        """Train until the run is over. Returns the reason that it is."""
        progress = self.progress
        if self._epochs_remain:
            self._check_stored_position()
        elif self.options.epochs:
            log.info("This run's training is already complete, so only what follows it is left to do.")
        with self._stop, contextlib.closing(self._summaries):
            try:
                while self._epochs_remain:
                    self._setting_up |= self.setup.thaw_if_due()
                    plan = batching.plan_epoch(
                        self.clips.frames,
                        self.options.train_batch_size,
                        self.options.random_seed,
                        progress.epoch,
                    )
                    self._train_epoch(plan)
                    self._finish_epoch(plan)
            except (Interrupted, UserError):
                if progress.step != self._saved_step and not self._diverged:
                    self._read_window()
                    log.info("Saved %s.", self._save())
                raise
        if not self.store.paths():  # --epochs 0 converts a source to our format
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

    def _check_stored_position(self) -> None:
        """A place within an epoch, and a best loss, hold only for the data that they came from."""
        progress = self.progress
        plan = f"{self.clips.fingerprint()} {self.options.train_batch_size} {self.options.random_seed}"
        if progress.tally.batches and plan != progress.plan:
            log.warning("The clips, batch size or seed have changed, so epoch %d starts again.", progress.epoch + 1)
            progress.tally = Tally()
        dev_set = " ".join(clips.fingerprint() for clips in self.setup.corpus.with_role("dev"))
        if progress.step and dev_set != progress.dev_set and self.store.paths(BEST):
            self._save()  # this run may have begun from that best checkpoint, and must survive a kill
            self.store.retire_best()
        if not self.store.paths(BEST):
            progress.best_dev_loss, progress.best_epoch, progress.epochs_without_progress = None, 0, 0
        progress.plan, progress.dev_set = plan, dev_set

    def _train_epoch(self, plan: batching.Plan) -> None:
        progress, window = self.progress, self._window
        todo = plan[progress.tally.batches :]
        save_interval_s = self.setup.config.saving.checkpoint_secs
        self.meter.start_epoch(len(plan))
        window.restart_clock()
        batches = self.setup.pipeline.batches(self.clips, todo)
        try:
            for indices in todo:
                self._stop.check()
                asked = time.perf_counter()
                batch = next(batches)
                waited = time.perf_counter() - asked
                with out_of_memory_explained(self.clips, indices):
                    window.add(indices, self._step(batch), waited)
                    progress.step += 1
                    if window.due or self._setting_up or indices is todo[-1]:
                        self._read_window()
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

    def _step(self, batch: Batch) -> StepResult:
        progress, step, every = self.progress, self.setup.step, self.options.time_phases_every
        if not every or (progress.step + 1) % every or self._setting_up:
            return step(batch, progress.step, progress.learning_rate)
        if self._phase_timer is None or self._phase_timer.step is not step:
            self._phase_timer = PhaseTimer(step)
        tf.test.experimental.sync_devices()
        results: list[StepResult] = []
        whole_s = seconds_taken(lambda: results.append(step(batch, progress.step, progress.learning_rate)))
        seconds = self._phase_timer.phases(batch, whole_s)
        runlog.append(self.store.folder, "phases", epoch=progress.epoch + 1, step=progress.step + 1, seconds=seconds)
        log.info("Step %d: %s", progress.step + 1, ", ".join(f"{k} {v * 1000:.0f} ms" for k, v in seconds.items()))
        return results[0]

    def _read_window(self) -> None:
        if not len(self._window):
            return
        steps = self._window.read()
        self.progress.tally.add(steps)
        (self.meter.record_setup if self._setting_up else self.meter.record)(steps)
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

    def _validate(self) -> list[tuple[str, Evaluation]]:
        decoder = GreedyDecoder(self.setup.spec.alphabet)
        return [
            (
                clips.role,
                self.evaluator.evaluate(clips, self.options.dev_batch_size, decoder, self._stop.check),
            )
            for clips in self.setup.corpus.with_role("dev", "metrics")
        ]

    def _finish_epoch(self, plan: batching.Plan) -> None:
        progress, started = self.progress, time.perf_counter()
        results = self._validate()
        pooled = {
            role: Evaluation(role, [clip for other, result in results if other == role for clip in result.clips])
            for role, _ in results
        }
        dev = pooled.get("dev")
        tally, rate = progress.tally, progress.learning_rate
        progress.epoch, progress.tally = progress.epoch + 1, Tally()
        is_best, on_plateau = progress.judge(dev.loss, self.options) if dev else (False, False)

        # The record goes first. If the save is then cut off, resuming drops the record and redoes the epoch.
        runlog.append(
            self.store.folder,
            "epoch",
            epoch=progress.epoch,
            step=progress.step,
            train_loss=tally.mean_loss,
            **{f"dev_{name}": getattr(dev, name, None) for name in ("loss", "wer", "cer")},
            best=is_best,
            learning_rate=rate,
            clips=tally.clips,
            nonfinite_clips=tally.nonfinite_clips,
            audio_seconds=tally.audio_seconds,
            train_seconds=tally.seconds,
            input_wait_seconds=tally.input_wait_seconds,
            validation_seconds=time.perf_counter() - started,
            padding_share=batching.padding_share(self.clips.frames, plan),
            replicas=self.setup.runtime.strategy.num_replicas_in_sync,
            precision=PRECISION,
            **self.meter.figures(),
            sets=[{"file": r.file, "role": role, "loss": r.loss, "wer": r.wer, "cer": r.cer} for role, r in results],
        )
        self._summaries.write("train", progress.step, epoch_loss=tally.mean_loss, learning_rate=rate)
        for role, result in pooled.items():
            self._summaries.write(role, progress.step, step_loss=result.loss, wer=result.wer, cer=result.cer)
        reduction = self._reduce_rate(go_back=not is_best) if on_plateau else ""
        self._save(best=is_best)
        scores = f"train loss {tally.mean_loss:.3f}" + (f", dev {_scores(dev)}" if dev else "") + " (best)" * is_best
        self.meter.end_epoch(scores, time.perf_counter() - started)
        for role, result in results if len(results) > bool(dev) else ():
            log.info("  %s %s: %s", role, result.file, _scores(result))
        if reduction:
            log.info("%s", reduction)

    def _reduce_rate(self, go_back: bool) -> str:
        """Returns the notice to give."""
        progress = self.progress
        progress.learning_rate *= self.options.plateau_reduction
        go_back = go_back and progress.best_dev_loss is not None
        if go_back:
            best = self.store.open("best", with_optimizer=True)
            load_weights(self.setup.model, best.model.weights)
            self.setup.step.optimizer.load(best.optimizer)
        return (
            f"The dev loss has not fallen by {self.options.es_min_delta:g} for "
            f"{count(progress.epochs_without_progress, 'epoch')} (--reduce_lr_on_plateau), so the rate is now "
            f"{progress.learning_rate:g}{f', from the model of epoch {progress.best_epoch}' * go_back}."
        )

    def _save(self, best: bool = False) -> str:
        setup = self.setup
        path = self.store.save(
            *(setup.spec, named_weights(setup.model), setup.step.optimizer.state),
            dataclasses.asdict(self.progress),
            best=best,
            keep=setup.config.saving.max_to_keep,
        )
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()
        return str(path)


def _scores(result: Evaluation) -> str:
    return f"loss {result.loss:.3f}, WER {result.wer:.1%}, CER {result.cer:.1%}"
