"""What `train` does, as DeepSpeech.py did: train, test, export, transcribe, as far as its flags ask."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from deepspeech_tf import console, files
from deepspeech_tf.checkpoints import runlog, sources
from deepspeech_tf.checkpoints.store import CheckpointStore
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import log
from deepspeech_tf.data.manifests import leaks
from deepspeech_tf.data.manifests.corpus import Corpus
from deepspeech_tf.data.manifests.draft import Draft
from deepspeech_tf.data.manifests.listing import Listing, transcripts
from deepspeech_tf.data.pipeline import Pipeline
from deepspeech_tf.decoding import run_scorer
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.build import build_decoder
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.decoding.run import FILE as SCORER_FILE
from deepspeech_tf.decoding.run import decoder_for_run, decoder_with, fingerprint
from deepspeech_tf.decoding.tuning import Clips
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.errors import UserError
from deepspeech_tf.export.plan import check_export, check_source_survives
from deepspeech_tf.export.write import export_run
from deepspeech_tf.inference import confidence
from deepspeech_tf.inference.scoring import Evaluation
from deepspeech_tf.inference.transcription import Transcriber
from deepspeech_tf.inference.with_keras import KerasEvaluator, KerasRunner
from deepspeech_tf.models.build import build_model
from deepspeech_tf.tools.report.page import write_own_report
from deepspeech_tf.training import data_history, resume, run_log
from deepspeech_tf.training.choice import with_choice
from deepspeech_tf.training.engine import Engine
from deepspeech_tf.training.monitor import summary_folder
from deepspeech_tf.training.setup import Setup, usable_clips
from deepspeech_tf.training.trainer import Trainer

Show = Callable[[str], None]

_MOST_DEV_S, _MOST_DEV_LOGITS = 20 * 60, 1e8  # more would cost time and memory, and tune little better


def run(config: Config, listings: Sequence[Listing], show: Show, engine: Engine | None = None) -> list[Evaluation]:
    """Takes what `preflight.check` returns. Results are handed to `show` as they come."""
    if config.cluster.wanted and config.data.train_files and engine is None:
        raise UserError(
            "--strategy and --local_workers work only in the `train` command, since a failing worker must be able "
            "to end the process. Run that command, or leave them out."
        )
    engine = engine or Engine()
    devices = engine.start(config.devices)
    config = with_choice(config, listings, devices, engine.on_gpu)
    with out_of_memory_explained():
        if config.data.train_files:
            evaluations = _train(config, listings, engine, show)
        else:
            evaluations = _use_checkpoint(config, listings, devices, show)
    if devices.warning:
        log.warning("%s", devices.warning.splitlines()[0])
    return evaluations


def _check_export(config: Config, spec: ModelSpec) -> None:
    check_export(config.export, spec, config.decoding.scorer_path)
    check_source_survives(config.export, config.load_dir)


def evaluator_for(
    config: Config, listings: Sequence[Listing], devices: Runtime, spec: ModelSpec, weights: Mapping[str, np.ndarray]
) -> tuple[KerasEvaluator, Corpus]:
    pipeline = Pipeline(spec, config.data)
    if config.devices.memory_limit_gb and not devices.on_gpu:
        log.warning("On a CPU, --memory_limit_gb limits only training.")
    corpus, precision = usable_clips(config.data, listings, spec), devices.precision_for(spec.family)
    if corpus.with_role("dev"):  # a scorer is being tuned
        trained_on = data_history.completed(spec, config.load_dir, saying=transcripts(listings)).trained_on
        corpus = leaks.leave_out(corpus, leaks.find(corpus, trained_on))
    with devices.strategy.scope():
        model = build_model(spec, weights, precision=precision, constant=spec.family.pretrained_layers)
    return KerasEvaluator(model, devices.strategy, pipeline), corpus


def _use_checkpoint(config: Config, listings: Sequence[Listing], devices: Runtime, show: Show) -> list[Evaluation]:
    spec, weights = sources.load_for_use(config)
    _check_export(config, spec)
    decoder = decoder_for_run(config, spec, weights)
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
        export_run(config, spec, weights)
    if config.testing.one_shot_infer:
        model = Transcriber(KerasRunner(spec, weights, devices), decoder)
        show(model.transcribe(config.testing.one_shot_infer).text)


def _train(config: Config, listings: Sequence[Listing], engine: Engine, show: Show) -> list[Evaluation]:
    store = CheckpointStore(config.save_dir)
    with store.locked():
        finishes = train(config, listings, engine, store)
        evaluations = finish(config, engine, store, show)
        if finishes:
            store.mark_finished()
    return evaluations


def train(config: Config, listings: Sequence[Listing], engine: Engine, store: CheckpointStore) -> bool:
    """Train in the locked `store`, and fit the decoding to the result.

    Returns whether this command may mark the run as finished. With --epochs 0 it must leave an interrupted run for
    that run's own command to finish.
    """
    scorer, finishes = _begin(config, listings, engine, store)
    Trainer(engine, store).run()
    if engine.setup.corpus.with_role("dev"):
        with engine.alone():
            _fit_decoding(listings, engine, store, scorer)
    return finishes


def finish(config: Config, engine: Engine, store: CheckpointStore, show: Show) -> list[Evaluation]:
    """Test and export the model in `store`, which is the one just trained and never its source, and report."""
    setup, evaluations = engine.setup, []
    tests = setup.corpus.with_role("test")
    with engine.alone() as devices:
        if tests or config.export.export_dir or config.testing.one_shot_infer:
            trained = store.open(config.checkpoints.load_evaluate).model
            log.info("Loaded %s.", trained.description)
            setup.load_weights(trained.weights)
            decoder = decoder_with(store.folder / SCORER_FILE, config.decoding, setup.spec, trained.weights)
            evaluations = engine.evaluator.test(tests, setup.spec.trained_on, config.testing, decoder, show)
            for evaluation in evaluations:
                run_log.record_test(store.folder, evaluation, trained.description, decoder)
            _export_and_infer(config, setup.spec, trained.weights, decoder, devices, show)
        report = write_own_report(store.folder)
    log.info("The run's report is %s.", report)
    return evaluations


def _dev_logits(engine: Engine) -> Clips:
    """Transcripts and logits of the dev clips that the model was not trained on, or of an even sample of them."""
    setup, spec = engine.setup, engine.setup.spec
    sets = [clips.select(np.flatnonzero(~spec.trained_on.covers(clips))) for clips in setup.corpus.with_role("dev")]
    most_s = min(_MOST_DEV_S, _MOST_DEV_LOGITS / spec.alphabet.num_classes * spec.frame_step_ms / 1000)
    stride = int(sum(clips.seconds.sum() for clips in sets) // most_s) + 1
    sets = [clips.select(np.arange(0, len(clips), stride)) for clips in sets if len(clips)]
    return [
        (clips.samples[index].transcript, logits.copy())  # a view would keep its whole padded batch
        for clips in sets
        for index, logits, _ in engine.evaluator.logits(clips, setup.config.training.dev_batch_size)
        if np.isfinite(logits).all()
    ]


def _build_scorer(listings: Sequence[Listing], setup: Setup) -> bytearray:
    config, alphabet = setup.config, setup.spec.alphabet
    written = [sample.transcript for sample in setup.train_clips.samples if not isinstance(sample, Draft)]
    held_out = transcripts([each for each in listings if each.role in ("dev", "test")], alphabet.labels)
    return run_scorer.build(written, config.decoding.scorer_text, held_out, alphabet, config.text)


def _fit_decoding(
    listings: Sequence[Listing], engine: Engine, store: CheckpointStore, scorer: bytearray | None
) -> None:
    """Give the checkpoint that later commands load a scorer and calibrated confidences, from one pass over dev."""
    setup, spec, path = engine.setup, engine.setup.spec, store.folder / SCORER_FILE
    weights = store.open("auto").model.weights
    setup.load_weights(weights)
    dev, checkpoint = _dev_logits(engine), fingerprint(spec, weights)
    if scorer or run_scorer.tuned_for(path) != checkpoint:
        useless = "--greedy is set" if setup.config.decoding.greedy else run_scorer.why_useless(dev, spec.alphabet)
        if not useless:
            try:
                scorer = scorer or _build_scorer(listings, setup)
                run_scorer.keep_if_it_helps(scorer, path, checkpoint, dev, spec.alphabet)
            except UserError as error:  # no reason to give up the test and the export
                useless = str(error)
        if useless:
            files.remove(path, run_scorer.KIND)
            log.info("The run gets no scorer: %s.", useless.rstrip("."))
    calibrate(store.folder, spec, weights, dev)


def calibrate(folder: Path, spec: ModelSpec, weights: Mapping[str, np.ndarray], dev: Clips) -> None:
    """The words' confidences, for greedy decoding and for the run's scorer."""
    decoders: list[Decoder] = [GreedyDecoder(spec.alphabet)]
    if run_scorer.tuned_for(folder / SCORER_FILE) == fingerprint(spec, weights):
        decoders.append(build_decoder(DecodingOptions(scorer_path=str(folder / SCORER_FILE)), spec.alphabet))
    confidence.calibrate(folder, spec, weights, decoders, [logits for _, logits in dev], [text for text, _ in dev])


def _begin(
    config: Config, listings: Sequence[Listing], engine: Engine, store: CheckpointStore
) -> tuple[bytearray | None, bool]:
    """Check everything, the scorer and the export included, and only then change the folder.

    The loaded weights are freed on return. Returns the scorer of any --scorer_text, and what `train` returns.
    """
    initial = resume.initial_state(config, listings)
    _check_export(config, initial.spec)
    if config.decoding.scorer_path or config.decoding.hot_words:
        build_decoder(config.decoding, initial.spec.alphabet)
    sources.announce_licence(initial.spec.base)
    setup = engine.prepare(config, listings, initial, store.folder)
    _check_data_history(engine, store)
    spec, progress = setup.spec, setup.progress
    wants_scorer = config.decoding.scorer_text and config.data.dev_files and not config.decoding.greedy
    scorer = _build_scorer(listings, setup) if wants_scorer else None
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
    return scorer, trains or initial.was_finished


def _check_data_history(engine: Engine, store: CheckpointStore) -> None:
    """Refuse other data, add the training clips to the model's history, and keep them out of dev and test."""
    setup = engine.setup
    if setup.config.training.epochs:
        before, after = (
            setup.spec.trained_on,
            setup.spec.trained_on.extended(setup.train_clips, setup.config.data.trim_silence),
        )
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
