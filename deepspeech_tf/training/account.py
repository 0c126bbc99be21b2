"""A run's account of its start, its end and its tests, in metrics.jsonl and in words."""

import dataclasses
from pathlib import Path

from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.config.models import describe_network, is_recurrent
from deepspeech_tf.console import count, duration, log
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.devices.runtime import kernel_name
from deepspeech_tf.inference.scoring import Evaluation
from deepspeech_tf.models.build import count_parameters
from deepspeech_tf.tools.report.run import read_runs
from deepspeech_tf.training.crew import Crew
from deepspeech_tf.training.loop import Trainer
from deepspeech_tf.training.meter import Meter

_WORST_CLIPS_RECORDED = 20


def record_start(folder: Path, crew: Crew, trainer: Trainer) -> None:
    setup = crew.setup
    progress, devices = setup.progress, setup.runtime
    runlog.append(
        folder,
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


def record_stop(folder: Path, crew: Crew, meter: Meter, reason: str) -> None:
    progress, steady = crew.setup.progress, meter.steady
    meter.name_outliers(meter.roster)
    said = {"reason": reason, "hint": meter.hint, "outliers": list(meter.outliers.values())}
    runlog.append(folder, "stop", epoch=progress.epoch, step=progress.step, **said)
    log.info("Training stopped after %s, since %s.", count(progress.epoch, "epoch"), reason)
    if progress.best_score:
        figure = progress.best_score[0]
        best = f"loss is {figure:.3f}" if progress.best_by == "loss" else f"{progress.best_by.upper()} is {figure:.1%}"
        averaged = "epochs" in read_runs([folder])[0].best
        log.info("The best dev %s, from %s.", best, "the average" if averaged else f"epoch {progress.best_epoch}")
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


def record_test(folder: Path, evaluation: Evaluation, checkpoint: str, decoder: Decoder) -> None:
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
