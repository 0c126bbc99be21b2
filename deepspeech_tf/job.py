"""What `train` does, as DeepSpeech.py did: train, test, export, transcribe, as far as its flags ask."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from deepspeech_tf import files, runlog
from deepspeech_tf.checkpoints import sources
from deepspeech_tf.checkpoints.store import CheckpointStore
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.models import describe_network, is_recurrent
from deepspeech_tf.console import count, duration, log
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.build import build_decoder
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.devices.runtime import Runtime, kernel_name
from deepspeech_tf.errors import UserError
from deepspeech_tf.export.plan import check_export, check_source_survives
from deepspeech_tf.export.usage import old_clients_notice, suits_old_clients
from deepspeech_tf.export.write import export_model
from deepspeech_tf.inference.evaluation import Evaluator
from deepspeech_tf.inference.scoring import Evaluation
from deepspeech_tf.inference.transcription import Transcriber, transcribing_precision
from deepspeech_tf.inputs.pipeline import Pipeline
from deepspeech_tf.manifests.corpus import Corpus, Listing
from deepspeech_tf.models.build import build_model, count_parameters, load_weights
from deepspeech_tf.report.page import write_report
from deepspeech_tf.training import origin
from deepspeech_tf.training.crew import Crew
from deepspeech_tf.training.loop import Trainer
from deepspeech_tf.training.setup import usable_clips
from deepspeech_tf.training.summaries import summary_folder

REPORT_FILE = "report.html"
_WORST_CLIPS_RECORDED = 20

Show = Callable[[str], None]


def run(config: Config, listings: Sequence[Listing], show: Show, crew: Crew | None = None) -> list[Evaluation]:
    """Takes what `preflight.check` returns. Results are handed to `show` as they come."""
    if config.cluster.wanted and config.data.train_files and crew is None:
        raise UserError(
            "--strategy and --local_workers work only in the `train` command, since a failing worker must be able "
            "to end the process. Run that command, or leave them out."
        )
    crew = crew or Crew()
    devices = crew.start(config)
    with out_of_memory_explained():
        if config.data.train_files:
            evaluations = _train(config, listings, crew, show)
        else:
            evaluations = _use_checkpoint(config, listings, devices, show)
    if devices.warning:
        log.warning("%s", devices.warning.splitlines()[0])
    return evaluations


def _checked_for_later(config: Config, spec: ModelSpec) -> Decoder:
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
    corpus, precision = usable_clips(config, listings, spec), devices.precision_for(spec.model)
    with devices.strategy.scope():
        model = build_model(spec, weights, precision=precision)
    return Evaluator(model, devices.strategy, pipeline), corpus


def _use_checkpoint(config: Config, listings: Sequence[Listing], devices: Runtime, show: Show) -> list[Evaluation]:
    spec, weights = sources.load_for_use(config)
    decoder = _checked_for_later(config, spec)
    evaluations = []
    if listings:
        evaluator, corpus = evaluator_for(config, listings, devices, spec, weights)
        evaluations = evaluator.test(corpus.sets, config.testing, decoder, show)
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


def _train(config: Config, listings: Sequence[Listing], crew: Crew, show: Show) -> list[Evaluation]:
    store = CheckpointStore(config.save_dir)
    with store.locked():
        decoder = _begin(config, listings, crew, store)
        _fit(crew, store)
        setup, evaluations = crew.setup, []
        tests = setup.corpus.with_role("test")
        with crew.by_itself() as devices:
            if tests or config.export.export_dir or config.testing.one_shot_infer:
                # Always from the save folder, so that it is the model just trained and never the source.
                trained = store.open(config.checkpoints.load_evaluate).model
                log.info("Loaded %s.", trained.description)
                load_weights(setup.model, trained.weights)
                evaluations = crew.evaluator.test(tests, config.testing, decoder, show)
                for evaluation in evaluations:
                    _record_test(store.folder, evaluation, trained.description, decoder)
                _export_and_infer(config, setup.spec, trained.weights, decoder, devices, show)
            write_report([store.folder], store.folder / REPORT_FILE)
        log.info("The run's report is %s.", store.folder / REPORT_FILE)
        store.mark_finished()
    return evaluations


def _begin(config: Config, listings: Sequence[Listing], crew: Crew, store: CheckpointStore) -> Decoder:
    """Check everything, and only then change the folder. The loaded weights are freed on return."""
    start = origin.decide(config, listings)
    decoder = _checked_for_later(config, start.spec)
    if not (config.export.export_dir or suits_old_clients(start.spec)):  # an export has said so already
        log.info("%s", old_clients_notice(start.spec))
    setup = crew.prepare(config, listings, start, store.folder)
    spec, progress = setup.spec, setup.progress
    if progress.epoch < progress.run_start_epoch + setup.config.training.epochs and not progress.stopped_early:
        crew.rehearse()
    if not start.resumed:
        store.clear_for_new_run()
    runlog.rewind(store.folder, progress.epoch, progress.step, progress.averaged_at)
    resolved = dataclasses.replace(
        setup.config,
        text=dataclasses.replace(config.text, bytes_output_mode=spec.alphabet.bytes_mode),
        optimizer=dataclasses.replace(config.optimizer, learning_rate=progress.initial_learning_rate),
    )
    files.write_text(store.folder / runlog.CONFIG_FILE, resolved.to_yaml())
    sources.write_alphabet_beside(store.folder, spec.alphabet)
    log.info("Saving in %s. For curves: tensorboard --logdir %s", store.folder, summary_folder(config))
    return decoder


def _fit(crew: Crew, store: CheckpointStore) -> None:
    setup, trainer = crew.setup, Trainer(crew, store)
    progress, devices = setup.progress, setup.runtime
    runlog.append(
        store.folder,
        "start",
        epoch=progress.epoch,
        step=progress.step,
        last_epoch=trainer.last_epoch,
        versions=runlog.package_versions(),
        visible_devices=devices.visible,
        devices=crew.devices,
        strategy=setup.config.cluster.wanted or None,
        network=describe_network(setup.spec.model),
        lstm_kernel=kernel_name(crew.on_gpu) if is_recurrent(setup.spec.model) else None,
        precision=crew.precision,
        parameters=count_parameters(setup.model),
        source=progress.source[0] if progress.source else None,
        train_clips=len(trainer.clips),
        train_audio_seconds=float(trainer.clips.seconds.sum()),
        warnings=[devices.warning] if devices.warning else [],
    )
    reason = trainer.run()
    meter, steady = trainer.meter, trainer.meter.steady
    meter.name_outliers(meter.roster)
    said = {"reason": reason, "hint": meter.hint, "outliers": list(meter.outliers.values())}
    runlog.append(store.folder, "stop", epoch=progress.epoch, step=progress.step, **said)
    log.info("Training stopped after %s, since %s.", count(progress.epoch, "epoch"), reason)
    if progress.best_score:
        figure = progress.best_score[0]
        best = f"loss is {figure:.3f}" if progress.best_by == "loss" else f"{progress.best_by.upper()} is {figure:.1%}"
        log.info("The best dev %s, from epoch %d.", best, progress.best_epoch)
        if progress.best_epoch <= progress.run_start_epoch < progress.epoch:
            log.warning(
                "No epoch of this run beat that earlier one, so tests and exports still use it. "
                "For this run's model, pass --load_evaluate last."
            )
    if steady.batches:
        log.info(
            "Steady steps took %s at %.1f audio s/s, %.0f%% of it waiting for input, on %s in %s.",
            *(duration(steady.seconds), steady.audio_seconds / steady.seconds),
            *(100 * steady.input_wait_seconds / steady.seconds, ", ".join(crew.devices), crew.precision),
        )
    if len(meter.roster) > 1:
        log.info("%s", meter.roster.table())


def _record_test(folder: Path, evaluation: Evaluation, checkpoint: str, decoder: Decoder) -> None:
    runlog.append(
        folder,
        "test",
        file=evaluation.file,
        checkpoint=checkpoint,
        decoder=decoder.description,
        clips=len(evaluation.clips),
        loss=evaluation.loss,
        wer=evaluation.wer,
        cer=evaluation.cer,
        worst=[dataclasses.asdict(clip) for clip in evaluation.clips[::-1][:_WORST_CLIPS_RECORDED]],
    )
