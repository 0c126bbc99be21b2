"""One round of self-training, from the first training to the test. The same command resumes it at any stage."""

import copy
import dataclasses
import hashlib
import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from deepspeech_tf import job
from deepspeech_tf.checkpoints import runlog, sources
from deepspeech_tf.checkpoints.store import CheckpointStore
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import count, duration, log
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.index import SampleIndex
from deepspeech_tf.data.manifests.leaks import TrainingData
from deepspeech_tf.data.manifests.listing import Listing, with_text_rules
from deepspeech_tf.decoding.run import FILE as SCORER_FILE
from deepspeech_tf.decoding.run import decoder_with
from deepspeech_tf.devices import machine
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.inference import confidence
from deepspeech_tf.inference.scoring import Evaluation
from deepspeech_tf.models.build import release
from deepspeech_tf.self_training.drafting import Rated, draft_all, most_confident
from deepspeech_tf.self_training.folder import Round
from deepspeech_tf.tools.report.run import read_runs
from deepspeech_tf.training import resume
from deepspeech_tf.training.choice import with_choice
from deepspeech_tf.training.engine import Engine
from deepspeech_tf.training.monitor import summary_folder
from deepspeech_tf.training.setup import usable_clips

_EPOCHS_EXPONENT = -0.75  # ten times the speech gets 0.18 times the epochs


class SelfTraining:
    def __init__(self, config: Config, listings: Sequence[Listing], labelled_s: float, speech: ClipSet) -> None:
        self._started = Engine()  # each training gets a copy, so that only one network is in memory
        devices = self._started.start(config.devices)
        self.config = with_choice(config, listings, devices, self._started.on_gpu)
        self.listings, self.speech, self.store = listings, speech, CheckpointStore(config.save_dir)
        self.labelled_s, self.speech_s = labelled_s, float(speech.seconds.sum())
        self.growth = 1 + config.data.drafts_share * self.speech_s / labelled_s  # of the training set

    def run(self, show: job.Show) -> list[Evaluation]:
        store, inputs = self.store, self._inputs()
        with store.locked(), out_of_memory_explained():
            if current := Round.unfinished(store, inputs):
                log.info("Resuming with the drafts in %s.", current.drafts_path)
            else:
                self._announce()
                engine = self._train_first()
                if chosen := self._draft(engine):
                    current = Round.begin(store, inputs, chosen)
                    release(engine.setup.network)
                    del engine
                    machine.return_freed_memory()
            if current:
                engine = self._train_second(current)
                if not current.state["outcome"]:
                    current.save_state(outcome=self._compare(engine, current))
                outcome = current.state["outcome"]
                if outcome["kept"]:
                    current.keep_second()
            else:
                outcome = {
                    "kept": False,
                    "note": "The model writes nothing for --unlabelled_files, so it stays as it is.",
                }
            if not any(
                outcome.items() <= each.items() for each in runlog.read_run(store.folder).events("self_training")
            ):
                runlog.append(store.folder, "self_training", **outcome)
            log.info("%s", outcome["note"])
            evaluations = job.finish(self.config, engine, store, show)
            store.mark_finished()
            if current:
                current.save_state(finished=True)
        if warning := self._started.runtime.warning:
            log.warning("%s", warning.splitlines()[0])
        return evaluations

    def _inputs(self) -> str:
        """Changes with whatever makes the drafts out of date. The test clips count through what they leave out."""
        config, digest = self.config, hashlib.sha256(self.speech.content_ids.tobytes())
        rows = (sample for each in self.listings if each.role in ("train", "dev") for sample in each.samples)
        for sample in itertools.chain(rows, self.speech.samples):
            digest.update(ascii((os.path.abspath(sample.name), sample.transcript)).encode())
        # These two begin a run afresh, unless it is their very own command that was interrupted.
        command = resume.command_id(config) if config.saving.load_train in ("init", "best") else ""
        digest.update(ascii((config.data.drafts_share, command)).encode())
        return digest.hexdigest()[:16]

    def _second_epochs(self) -> int:
        first = self.config.given.get("epochs") or runlog.read_run(self.store.folder).config.get("epochs")
        return self.config.data.drafts_epochs or max(1, round((first or 1) * self.growth**_EPOCHS_EXPONENT))

    def _announce(self) -> None:
        epochs = self.config.data.drafts_epochs
        cost = (
            f"{count(epochs, 'epoch')}, each {self.growth:.1f} times as long as one of the first"
            if epochs
            else f"about {self.growth ** (1 + _EPOCHS_EXPONENT):.1f} times as long as the first"
        )
        log.info(
            "Self-training: a model is trained on the %s of transcribed speech, and drafts the %s that is not (%s). "
            "A second training on both then takes %s. Its time follows once it is measured.",
            *(duration(self.labelled_s), duration(self.speech_s), count(len(self.speech), "clip"), cost),
        )

    def _train_first(self) -> Engine:
        config, engine = self.config, copy.copy(self._started)
        if self._is_trained_already():
            log.info("The run in %s has finished on these clips, so its model is the first.", self.store.folder)
            config = _changed(config, epochs=0)
        job.train(config, self.listings, engine, self.store)
        return engine

    def _is_trained_already(self) -> bool:
        if not self.store.paths() or self.config.saving.load_train in ("init", "best"):
            return False
        last = self.store.open("last", with_weights=False)
        if not self.store.finished_with(last):
            return False
        spec = sources.spec_of(
            last.model, self.config, sources.same_alphabet(last.model, self.store.folder, self.config)
        )
        [clips] = usable_clips(self.config.data, self.listings, spec, folder=self.store.folder).with_role("train")
        if same := np.array_equal(TrainingData().extended(clips).rows, last.model.trained_on.rows):
            # A forgotten recipe would spoil the second training, and --epochs 0 does not look for one.
            resume.check_same_method(self.config.for_model(spec.model, spec.features), self.store)
        return same

    def _load(self, engine: Engine, store: CheckpointStore) -> confidence.Confidence:
        """Put the store's model in `engine`. Returns its confidences and decoder, as `transcribe` would use them."""
        spec, weights = engine.setup.spec, store.open(self.config.checkpoints.load_evaluate).model.weights
        engine.setup.load_weights(weights)
        decoder = decoder_with(store.folder / SCORER_FILE, self.config.decoding, spec, weights)
        return confidence.load([store.folder], spec, weights, decoder)

    def _draft(self, engine: Engine) -> list[Rated]:
        rater = self._load(engine, self.store)
        log.info("Drafting %s of speech with %s.", duration(self.speech_s), rater.decoder.description)
        rated = draft_all(engine, self.speech, rater, self._estimate_second_s)
        if chosen := most_confident(rated, self.config.data.drafts_share):
            log.info(
                "Keeping the %s most confident of %s (%s). Training with them takes about %s, for %s.",
                *(f"{len(chosen):,}", count(len(rated), "draft"), duration(sum(each.seconds for each in chosen))),
                *(duration(self._estimate_second_s()), count(self._second_epochs(), "epoch")),
            )
        return chosen

    def _estimate_second_s(self) -> float:
        """From the speed of the epochs so far."""
        [run] = read_runs([self.store.folder])
        per_audio_s = (run.median("train_seconds") or 0) / (run.median("audio_seconds") or 1)
        epoch_s = per_audio_s * self.growth * self.labelled_s + (run.median("validation_seconds") or 0)
        return self._second_epochs() * epoch_s

    def _train_second(self, current: Round) -> Engine:
        """It goes on from the first model's last weights, with the schedule begun again."""
        last, engine = current.first.open("last", with_weights=False), copy.copy(self._started)
        rate = self.config.given.get("learning_rate", last.progress["initial_learning_rate"])
        begins = current.second.last_progress()["step"] == last.progress["step"]
        log.info("The second training goes on from a copy of the run, in %s.", current.second.folder)
        config = _changed(
            self.config,
            checkpoint_dir=str(current.second.folder),
            load_checkpoint_dir="",
            save_checkpoint_dir="",
            load_train="auto",
            epochs=self._second_epochs(),
            learning_rate=rate,
            force_initialize_learning_rate=begins and last.progress["learning_rate"] != rate,
            summary_dir=str(summary_folder(self.config.training.summary_dir, self.store.folder)),
        )
        assert last.model.alphabet is not None
        train, *others = with_text_rules(self.listings, last.model.alphabet)  # before the drafts, which need none
        both = SampleIndex(itertools.chain(train.samples, current.read_drafts()))
        listings = [Listing("train", f"{train.name} and the model-labelled {current.drafts_path}", both), *others]
        with current.second.locked():
            job.train(config, listings, engine, current.second)
        return engine

    def _dev_result(self, engine: Engine, store: CheckpointStore) -> Evaluation:
        decoder, batch_size = self._load(engine, store).decoder, self.config.training.dev_batch_size
        results = (
            engine.evaluator.evaluate(each, batch_size, decoder) for each in engine.setup.corpus.with_role("dev")
        )
        return Evaluation("dev", [clip for result in results for clip in result.clips])

    def _compare(self, engine: Engine, current: Round) -> dict[str, Any]:
        """The `self_training` event. Each model is decoded as its user would, so with its own scorer."""
        first, second = self._dev_result(engine, current.first), self._dev_result(engine, current.second)
        rate = "wer" if self.config.training.best_by == "wer" else "cer"
        kept, number = getattr(second, rate) < getattr(first, rate), len(current.read_drafts())
        verdict = (
            f"That model is kept, and the one from before is in {current.folder.name}/{current.first.folder.name}."
            if kept
            else "That is no better, so the model from before is kept."
        )
        return {
            "kept": kept,
            "round": current.folder.name,
            "model_labelled_clips": number,
            "dev_before": {"cer": first.cer, "wer": first.wer},
            "dev_after": {"cer": second.cer, "wer": second.wer},
            "note": f"Training with {count(number, 'model-labelled draft')} took the dev {rate.upper()} from "
            f"{getattr(first, rate):.1%} to {getattr(second, rate):.1%}. {verdict}",
        }


def _changed(config: Config, **values: Any) -> Config:
    """`data` stays, since it has --auto_input_dataset resolved."""
    return dataclasses.replace(Config.from_checked({**config.given, **values}), data=config.data)
