"""What `train` does, as DeepSpeech.py did: train, test, export, transcribe, as far as its flags ask."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from deepspeech_tf import console
from deepspeech_tf.checkpoints import runlog, sources
from deepspeech_tf.checkpoints.store import CheckpointStore
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import log
from deepspeech_tf.data.manifests import leaks
from deepspeech_tf.data.manifests.corpus import Corpus
from deepspeech_tf.data.manifests.listing import Listing, transcripts
from deepspeech_tf.data.pipeline import Pipeline
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.build import build_decoder
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.errors import UserError
from deepspeech_tf.export.plan import check_export, check_source_survives
from deepspeech_tf.export.write import export_model
from deepspeech_tf.inference.evaluation import Evaluator
from deepspeech_tf.inference.scoring import Evaluation
from deepspeech_tf.inference.transcription import Transcriber, transcribing_precision
from deepspeech_tf.models.build import build_model
from deepspeech_tf.tools.report.page import write_own_report
from deepspeech_tf.training import data_history, resume, run_log
from deepspeech_tf.training.choice import with_choice
from deepspeech_tf.training.engine import Engine
from deepspeech_tf.training.monitor import summary_folder
from deepspeech_tf.training.setup import Setup, usable_clips
from deepspeech_tf.training.trainer import Trainer

Show = Callable[[str], None]


def run(config: Config, listings: Sequence[Listing], show: Show, engine: Engine | None = None) -> list[Evaluation]:
    """Takes what `preflight.check` returns. Results are handed to `show` as they come."""
    if config.cluster.wanted and config.data.train_files and engine is None:
        raise UserError(
            "--strategy and --local_workers work only in the `train` command, since a failing worker must be able "
            "to end the process. Run that command, or leave them out."
        )
    engine = engine or Engine()
    devices = engine.start(config.devices)
    config = with_choice(config, listings, engine.on_gpu)
    with out_of_memory_explained():
        if config.data.train_files:
            evaluations = _train(config, listings, engine, show)
        else:
            evaluations = _use_checkpoint(config, listings, devices, show)
    if devices.warning:
        log.warning("%s", devices.warning.splitlines()[0])
    return evaluations


def _check_export_and_scorer(config: Config, spec: ModelSpec) -> Decoder:
    """Whatever could go wrong with the scorer or the export must do so before training, not after."""
    check_export(config.export, spec, config.decoding.scorer_path)
    check_source_survives(config.export, config.load_dir)
    return build_decoder(config.decoding, spec.alphabet)


def evaluator_for(
    config: Config, listings: Sequence[Listing], devices: Runtime, spec: ModelSpec, weights: Mapping[str, np.ndarray]
) -> tuple[Evaluator, Corpus]:
    pipeline = Pipeline(spec, config.data)
    if config.devices.memory_limit_gb and not devices.on_gpu:
        log.warning("On a CPU, --memory_limit_gb limits only training.")
    corpus, precision = usable_clips(config.data, listings, spec), devices.precision_for(spec.family)
    if corpus.with_role("dev"):  # a scorer is being tuned
        trained_on = data_history.completed(spec, config.load_dir, saying=transcripts(listings)).trained_on
        corpus = leaks.leave_out(corpus, leaks.find(corpus, trained_on))
    with devices.strategy.scope():
        model = build_model(spec, weights, precision=precision)
    return Evaluator(model, devices.strategy, pipeline), corpus


def _use_checkpoint(config: Config, listings: Sequence[Listing], devices: Runtime, show: Show) -> list[Evaluation]:
    spec, weights = sources.load_for_use(config)
    decoder = _check_export_and_scorer(config, spec)
    evaluations = []
    if listings:
        evaluator, corpus = evaluator_for(config, listings, devices, spec, weights)
        trained_on = data_history.completed(spec, config.load_dir, saying=transcripts(listings)).trained_on
        evaluations = evaluator.test(corpus.sets, trained_on, config.testing, decoder, show)
    _export_and_infer(config, spec, weights, decoder, devices, show)
    return evaluations


def _export_and_infer(
    config: Config,
    spec: ModelSpec,
    weights: Mapping[str, np.ndarray],
    decoder: Decoder,
    devices: Runtime,
    show: Show,
) -> None:
    if config.export.export_dir:
        export_model(spec, weights, config.export, config.decoding.scorer_path)
    if config.testing.one_shot_infer:
        model = Transcriber(spec, weights, decoder, devices.strategy, precision=transcribing_precision(spec, devices))
        show(model.transcribe(config.testing.one_shot_infer).text)


def _train(config: Config, listings: Sequence[Listing], engine: Engine, show: Show) -> list[Evaluation]:
    store = CheckpointStore(config.save_dir)
    with store.locked():
        decoder, finishes = _begin(config, listings, engine, store)
        Trainer(engine, store).run()
        setup, evaluations = engine.setup, []
        tests = setup.corpus.with_role("test")
        with engine.alone() as devices:
            if tests or config.export.export_dir or config.testing.one_shot_infer:
                # Always from the save folder, so that it is the model just trained and never the source.
                trained = store.open(config.checkpoints.load_evaluate).model
                log.info("Loaded %s.", trained.description)
                setup.load_weights(trained.weights)
                evaluations = engine.evaluator.test(tests, setup.spec.trained_on, config.testing, decoder, show)
                for evaluation in evaluations:
                    run_log.record_test(store.folder, evaluation, trained.description, decoder)
                _export_and_infer(config, setup.spec, trained.weights, decoder, devices, show)
            report = write_own_report(store.folder)
        log.info("The run's report is %s.", report)
        if finishes:
            store.mark_finished()
    return evaluations


def _begin(config: Config, listings: Sequence[Listing], engine: Engine, store: CheckpointStore) -> tuple[Decoder, bool]:
    """Check everything, and only then change the folder. The loaded weights are freed on return.

    Returns the decoder, and whether this command may mark the run as finished. With --epochs 0 it must leave an
    interrupted run for that run's own command to finish.
    """
    initial = resume.initial_state(config, listings)
    decoder = _check_export_and_scorer(config, initial.spec)
    sources.announce_licence(initial.spec.base)
    setup = engine.prepare(config, listings, initial, store.folder)
    _check_data_history(engine, store)
    spec, progress = setup.spec, setup.progress
    if setup.epochs_remain:
        engine.fit_batches()
        engine.encode_corpus()
    if not initial.resumed:
        store.clear_for_new_run()
    runlog.rewind(store.folder, progress.epoch, progress.step, progress.averaged_at)
    trains = bool(config.training.epochs or not initial.resumed)
    if trains:
        runlog.write_config(store.folder, _resolved(setup).to_yaml())
    sources.write_alphabet_beside(store.folder, spec.alphabet)
    curves = console.command_line("tensorboard", "--logdir", summary_folder(config.training.summary_dir, store.folder))
    log.info("Saving in %s. For curves: %s", store.folder, curves)
    return decoder, trains or initial.was_finished


def _check_data_history(engine: Engine, store: CheckpointStore) -> None:
    """Refuse other data, add the training clips to the model's history, and keep them out of dev and test."""
    setup = engine.setup
    if setup.config.training.epochs:
        before, after = setup.spec.trained_on, setup.spec.trained_on.extended(setup.train_clips)
        if setup.progress.step and not setup.progress.plan.startswith(setup.train_clips.fingerprint()):
            data_history.require_same_data(store, before, after)
        setup.spec = dataclasses.replace(setup.spec, trained_on=after)
    engine.leave_out(leaks.find(setup.corpus, setup.spec.trained_on))


def _resolved(setup: Setup) -> Config:
    """The options that resume this run, so without those that act only when one begins."""
    config, rate = setup.config, setup.progress.initial_learning_rate
    return dataclasses.replace(
        config,
        text=dataclasses.replace(config.text, bytes_output_mode=setup.spec.alphabet.bytes_mode),
        optimizer=dataclasses.replace(config.optimizer, learning_rate=rate, force_initialize_learning_rate=False),
        saving=dataclasses.replace(config.saving, load_train="auto"),
    )
