"""The training loop: epochs of steps, with validation, early stopping, rate reduction, averaging and saving."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Collection, Sequence

import numpy as np

from deepspeech_tf import files
from deepspeech_tf.checkpoints import archive, runlog
from deepspeech_tf.checkpoints.store import BEST, CheckpointStore
from deepspeech_tf.console import count, log
from deepspeech_tf.data.batching import Plan
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.pipeline import Draws
from deepspeech_tf.devices.memory import OutOfMemory, out_of_memory_explained
from deepspeech_tf.errors import Interrupted, UserError
from deepspeech_tf.inference.scoring import Evaluation
from deepspeech_tf.training import run_log
from deepspeech_tf.training.engine import Engine
from deepspeech_tf.training.metrics import StepRecord
from deepspeech_tf.training.monitor import Monitor, Summaries, summary_folder
from deepspeech_tf.training.optimizers import describe_schedule, rate_at
from deepspeech_tf.training.progress import Tally
from deepspeech_tf.training.signals import StopRequests

READ_INTERVAL_S = 1.0  # between reads of the steps' results, each of which waits for the device
_MAX_SKIPPED_IN_A_ROW = 20


class Trainer:
    def __init__(self, engine: Engine, store: CheckpointStore) -> None:
        self.engine, self.setup, self.store, self.progress = engine, engine.setup, store, engine.setup.progress
        config = engine.setup.config
        self.options, self._schedule, self._saving = config.training, config.optimizer, config.saving
        self._monitor = Monitor(self.setup, engine.on_gpu)
        self._summaries = Summaries(summary_folder(self.options.summary_dir, store.folder))
        self._stop = StopRequests()
        self._rate = self.progress.learning_rate  # of the latest step
        self._clips = self.setup.train_clips  # at the current epoch's speeds
        self._first_step = True  # the next step traces the network, so it is timed apart
        self._in_step = False
        self._skipped_in_a_row = 0
        self._overflow_announced = False
        self._read_step, self._read_at = self.progress.step, time.perf_counter()
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()

    def run(self) -> None:
        setup, progress = self.setup, self.progress
        run_log.record_start(self.store.folder, self.engine)
        if setup.epochs_remain:
            log.info(
                "Each update is %s, on %s.",
                describe_schedule(self._schedule, progress.learning_rate, self.options.epochs),
                setup.batches.describe(setup.spec.extractor.step_ms / 1000, len(setup.train_clips)),
            )
            self._check_stored_position()
            self._check_stored_best()
        elif self.options.epochs:
            log.info("This run's training is already complete, so only what follows it is left to do.")
        with self._stop, contextlib.closing(self._summaries):
            try:
                while setup.epochs_remain:
                    if setup.should_unfreeze:
                        self.engine.unfreeze()
                        self.engine.fit_batches()
                        self._first_step = True
                    clips, plan = setup.plan_epoch(progress.epoch)
                    with self._monitor.epoch(len(plan)):
                        self._train_epoch(clips, plan)
                    self._end_epoch(setup.batches.padding_fraction(clips, plan))
            except (Interrupted, UserError) as error:
                # A step that ran out of memory may have updated only some of the weights.
                half_updated = isinstance(error, OutOfMemory) and self._in_step
                if progress.step != self._saved_step and not (half_updated or isinstance(error, Diverged)):
                    self._read_steps()
                    log.info("Saved %s.", self._save())
                raise
            if self._average_best() or not self.store.paths():  # --epochs 0 converts a source model
                self._save()
        run_log.record_stop(self.store.folder, self.engine, self._monitor)

    def _train_epoch(self, clips: ClipSet, plan: Plan) -> None:
        progress, epochs, first = self.progress, self.options.epochs, self.progress.tally.batches

        def epochs_done(position: float) -> float:
            return progress.epoch - progress.run_start_epoch + position / len(plan)

        self._clips, self._read_at = clips, time.perf_counter()
        draws = Draws(self.options.random_seed, progress.epoch, epochs_done(first) / epochs, 1 / len(plan) / epochs)
        self.engine.start_epoch(clips, plan, first, draws)
        for position in range(first, len(plan)):
            self._stop.check()
            self._rate = rate_at(self._schedule, progress.learning_rate, epochs_done(position + 0.5), epochs)
            with out_of_memory_explained(clips, plan[position]):
                self._in_step = True
                self._step()
                should_read = self._first_step or time.perf_counter() - self._read_at >= READ_INTERVAL_S
                if should_read or position == len(plan) - 1:
                    self._read_steps()
                self._in_step = False
            if self._skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
                raise Diverged(progress.learning_rate)
            if should_read and 0 < self._saving.checkpoint_secs <= time.monotonic() - self._saved_at:
                self._save()
                self._read_at = time.perf_counter()  # saving does not count towards the speed
        if progress.tally.nonfinite_clips == progress.tally.clips:
            raise Diverged(progress.learning_rate)

    def _step(self) -> None:
        progress, every = self.progress, self.options.time_phases_every
        if self._first_step or not every or (progress.step + 1) % every:
            self.engine.step(progress.step, self._rate)
        elif seconds := self.engine.timed_step(progress.step, self._rate):
            runlog.append(
                self.store.folder, "phases", epoch=progress.epoch + 1, step=progress.step + 1, seconds=seconds
            )
            log.info("Step %d: %s", progress.step + 1, ", ".join(f"{k} {v * 1000:.0f} ms" for k, v in seconds.items()))
        progress.step += 1

    def _read_steps(self) -> None:
        """Fetch the results of the steps since the previous read, add them to the epoch's tally, and show them."""
        if self._read_step == self.progress.step:
            return
        records, replicas = self.engine.read()
        tally = Tally(batches=len(records), input_wait_seconds=max(each.input_wait_seconds for each in replicas))
        for record in records:
            self._clips.seconds[record.indices] = record.audio_seconds  # another worker may have trimmed their silence
            counted = list(filter(math.isfinite, record.losses)) if record.applied or record.rescaled else []
            tally.clips += len(record.indices)
            tally.nonfinite_clips += len(record.indices) - len(counted)
            tally.loss += sum(counted)
            tally.audio_seconds += sum(record.audio_seconds)
            self._warn_if_not_finite(record)
        now = time.perf_counter()
        tally.seconds, self._read_at, self._read_step = now - self._read_at, now, self.progress.step
        self.progress.tally.add(tally)
        if self._first_step:
            self._monitor.record_first_step(tally.seconds)
        else:
            self._monitor.record(tally, replicas)
        self._first_step = False
        self._summaries.write("train", self.progress.step, step_loss=tally.mean_loss)

    def _warn_if_not_finite(self, record: StepRecord) -> None:
        bad = [index for index, loss in zip(record.indices, record.losses, strict=True) if not math.isfinite(loss)]
        if record.rescaled and not bad:
            if not self._overflow_announced:
                log.info("float16 overflowed, so one update was skipped and the loss scale halved. A few are normal.")
            self._overflow_announced = True
            return
        self._skipped_in_a_row = 0 if record.applied else self._skipped_in_a_row + 1
        if bad or not record.applied:
            samples = (self._clips.samples[index] for index in bad or record.indices)
            log.warning(
                "The %s of these clips is not finite. %s.%s",
                "loss" if bad else "gradient",
                "The rest of the batch was used" if record.applied else "The batch was left out, and no weight changed",
                "".join(f"\n  {sample.place}: {sample.name}" for sample in samples),
            )

    def _end_epoch(self, padding_fraction: float) -> None:
        """Validate, record the epoch, lower the rate on a plateau, and save."""
        setup, progress, started = self.setup, self.progress, time.perf_counter()
        self.engine.pull_weights()
        results, pooled = self._validate(setup.validation_sets)
        tally, dev = progress.tally, pooled.get("dev")
        progress.epoch, progress.tally = progress.epoch + 1, Tally()
        is_best = on_plateau = False
        if dev:
            is_best, on_plateau = progress.judge(dev.loss, self.options, getattr(dev, self.options.best_by))
        if progress.epoch in progress.candidate_epochs:  # for --average_best
            with files.overwrite(self.store.candidate(progress.epoch)) as file:
                archive.write_checkpoint(file, setup.spec, setup.own_weights, {}, dataclasses.asdict(progress))

        # The record goes first. If the save is then cut off, resuming drops the record and redoes the epoch.
        self._record(
            "epoch",
            train_loss=tally.mean_loss,
            **_dev_figures(dev),
            best=is_best,
            learning_rate=self._rate,
            clips=tally.clips,
            nonfinite_clips=tally.nonfinite_clips,
            audio_seconds=tally.audio_seconds,
            train_seconds=tally.seconds,
            input_wait_seconds=tally.input_wait_seconds,
            validation_seconds=time.perf_counter() - started,
            padding_share=padding_fraction,
            replicas=self.engine.replicas,
            precision=self.engine.precision,
            **self._monitor.epoch_figures(),
            sets=[{"file": r.file, "role": role, "loss": r.loss, "wer": r.wer, "cer": r.cer} for role, r in results],
        )
        self._summaries.write("train", progress.step, epoch_loss=tally.mean_loss, learning_rate=self._rate)
        for role, result in pooled.items():
            self._summaries.write(role, progress.step, step_loss=result.loss, wer=result.wer, cer=result.cer)
        rate_notice = self._reduce_rate(restore_best=not is_best) if on_plateau else ""
        self._save(best=is_best)

        line = f"train loss {tally.mean_loss:.3f}"
        if dev:
            line += f", dev {_describe(dev)}"
            if all(setup.spec.trained_on.covers(clips).all() for clips in setup.corpus.with_role("dev")):
                line += " (trained on)"
        if is_best:
            line += " (best)"
        self._monitor.end_epoch(line, time.perf_counter() - started)
        if len(results) > 1 or not dev:
            for role, result in results:
                log.info("  %s %s: %s", role, result.file, _describe(result))
        if rate_notice:
            log.info("%s", rate_notice)

    def _validate(self, sets: Sequence[ClipSet]) -> tuple[list[tuple[str, Evaluation]], dict[str, Evaluation]]:
        """Each set's role and result, and the pooled result of each role."""
        results = [(clips.role, self.engine.validate(clips, self._stop.check)) for clips in sets]
        pooled = {
            role: Evaluation(role, [clip for other, result in results if other == role for clip in result.clips])
            for role in dict(results)
        }
        return results, pooled

    def _reduce_rate(self, restore_best: bool) -> str:
        """Returns the notice to give."""
        progress, restored = self.progress, ""
        progress.learning_rate *= self.options.plateau_reduction
        if restore_best and progress.best_dev_loss is not None:
            best = self.store.open("best", with_optimizer=True)
            self.setup.load_weights(best.model.weights)
            self.setup.step.load_state(best.optimizer)
            self.engine.push_weights()
            restored = f", from the model of epoch {progress.best_epoch}"
        return (
            f"The dev loss has not fallen by {self.options.es_min_delta:g} for "
            f"{count(progress.epochs_without_progress, 'epoch')} (--reduce_lr_on_plateau), so the rate is now "
            f"{progress.learning_rate:g}{restored}."
        )

    def _average_best(self) -> bool:
        """Make the best epochs' mean weights the best checkpoint, if they beat it. Returns whether it scored them."""
        setup, progress = self.setup, self.progress
        if self.options.average_best < 2 or progress.averaged_at == progress.epoch or not progress.candidates:
            return False
        weights, epochs = _mean_weights(
            self.store, progress.candidate_epochs[: self.options.average_best], setup.own_weights
        )
        if len(epochs) < 2:
            log.info("--average_best has only one epoch to go on, so nothing is averaged.")
            return False
        last = {name: variable.numpy() for name, variable in setup.own_weights.items()}
        setup.load_weights(weights)
        try:
            self.engine.push_weights()  # no step follows, so the workers need not get the last weights back
            dev = self._validate(setup.corpus.with_role("dev"))[1]["dev"]
        finally:
            setup.load_weights(last)
        score = [getattr(dev, self.options.best_by), dev.loss]
        is_best, progress.averaged_at = score < progress.best_score, progress.epoch
        self._record("average", epochs=epochs, **_dev_figures(dev), best=is_best)
        outcome = "It is now the best checkpoint" if is_best else f"Epoch {progress.best_epoch} stays the best"
        log.info("The average of epochs %s: dev %s. %s.", ", ".join(map(str, epochs)), _describe(dev), outcome)
        if is_best:
            progress.best_score, progress.best_epoch = score, progress.epoch
            stored = {**dataclasses.asdict(progress), "averaged_epochs": epochs}
            self.store.replace_best(setup.spec, weights, setup.step.state, stored)
        return True

    def _save(self, best: bool = False) -> str:
        setup, progress = self.setup, dataclasses.asdict(self.progress)
        self.engine.pull_weights()
        with self.engine.uninterrupted():
            weights, keep = setup.own_weights, self._saving.max_to_keep
            path = self.store.save(setup.spec, weights, setup.step.state, progress, best=best, keep=keep)
        self.store.keep_candidates(self.progress.candidate_epochs)
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()
        return str(path)

    def _check_stored_position(self) -> None:
        """A position within an epoch holds only for the batches that it came from."""
        setup, progress = self.setup, self.progress
        parts = [setup.train_clips.fingerprint(), setup.batches.update_size, self.options.random_seed]
        plan = " ".join(map(str, [*parts, *setup.pipeline.speed_factors]))
        if progress.tally.batches and plan != progress.plan:
            log.warning(
                "The clips, their speeds or number in an update or the seed have changed, so epoch %d starts again.",
                progress.epoch + 1,
            )
            progress.tally = Tally()
        progress.plan = plan

    def _check_stored_best(self) -> None:
        """The best checkpoint holds only for the dev set and the figure that chose it."""
        progress, store = self.progress, self.store
        dev_set = " ".join(clips.fingerprint() for clips in self.setup.corpus.with_role("dev"))
        changed = dev_set != progress.dev_set or self.options.best_by != progress.best_by
        if progress.step and changed and store.paths(BEST):
            self._save()  # this run may have begun from that best checkpoint, and must survive a kill
            store.retire_best(
                f"The {'dev set' if dev_set != progress.dev_set else '--best_by'} is not the one that chose"
            )
        elif store.paths(BEST):
            try:
                store.open("best", with_optimizer=True)
            except archive.DamagedCheckpoint:
                store.retire_best("Later epochs cannot go back to a damaged file such as")
        if not store.paths(BEST):
            progress.forget_best()
        progress.dev_set, progress.best_by = dev_set, self.options.best_by

    def _record(self, event: str, **fields: object) -> None:
        runlog.append(self.store.folder, event, epoch=self.progress.epoch, step=self.progress.step, **fields)


class Diverged(UserError):
    def __init__(self, rate: float) -> None:
        super().__init__(
            "Batch after batch has a loss or gradient that is not finite, so the model has diverged. Lower "
            f"--learning_rate from {rate:g}. If it diverges again, go back further with --load_train best, or start "
            "afresh with --load_train init."
        )


def _mean_weights(
    store: CheckpointStore, epochs: Sequence[int], names: Collection[str]
) -> tuple[dict[str, np.ndarray], list[int]]:
    """The mean of these epochs' stored weights, and the epochs whose files could be read."""
    sums: dict[str, np.ndarray] = {}
    used = []
    for epoch in sorted(epochs):
        try:
            weights = archive.read_checkpoint(store.candidate(epoch)).model.weights
        except (FileNotFoundError, archive.DamagedCheckpoint):
            log.warning("%s is missing or damaged, and is left out of the average.", store.candidate(epoch))
            continue
        sums = {name: sums.get(name, 0) + weights[name].astype(np.float64) for name in names}
        used.append(epoch)
    return {name: (total / len(used)).astype(np.float32) for name, total in sums.items()}, used


def _dev_figures(dev: Evaluation | None) -> dict[str, float | None]:
    return {f"dev_{name}": getattr(dev, name, None) for name in ("loss", "wer", "cer")}


def _describe(result: Evaluation) -> str:
    wer, cer = f"WER {result.wer:.1%}", f"CER {result.cer:.1%}"
    return f"loss {result.loss:.3f}, {wer}, {cer}" if result.has_words else f"loss {result.loss:.3f}, {cer}, {wer}"
