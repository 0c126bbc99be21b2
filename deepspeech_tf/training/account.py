"""A run's account of its start, its end and its tests, in metrics.jsonl and in words."""

import dataclasses
from pathlib import Path
from typing import Any

from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.config.models import describe_network, is_recurrent
from deepspeech_tf.console import count, duration, log
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.leaks import TrainingData
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.devices.runtime import kernel_name
from deepspeech_tf.inference import scoring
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
        sets=[_facts(clips, setup.spec.trained_on) for clips in setup.corpus.with_role("dev", "metrics")],
        warnings=[devices.warning] if devices.warning else [],
    )


def _facts(clips: ClipSet, trained_on: TrainingData) -> dict[str, Any]:
    """As `scoring.facts`, for a set that has not been scored yet."""
    about = {
        "file": clips.name,
        "role": clips.role,
        "clips": len(clips),
        "trained_on": int(trained_on.covers(clips).sum()),
        "left_out": clips.left_out,
        "has_words": scoring.has_words([sample.transcript for sample in clips.samples]),
    }
    return {**about, "notes": list(scoring.caveats(about))}


def record_stop(folder: Path, crew: Crew, meter: Meter, reason: str) -> None:
    progress, steady = crew.setup.progress, meter.steady
    meter.name_outliers(meter.roster)
    (run,) = read_runs([folder])
    warnings = []
    if run.best.get("dev_cer") == run.best.get("dev_wer") == 1 and not crew.setup.corpus.with_role("test"):
        warnings.append(f"Every dev result is empty, or has no character right. {scoring.WHY_NOTHING_IS_WRITTEN}")
    said = {"reason": reason, "hint": meter.hint, "outliers": list(meter.outliers.values()), "warnings": warnings}
    runlog.append(folder, "stop", epoch=progress.epoch, step=progress.step, **said)
    log.info("Training stopped after %s, since %s.", count(progress.epoch, "epoch"), reason)
    if progress.best_score:
        figure = progress.best_score[0]
        best = f"loss is {figure:.3f}" if progress.best_by == "loss" else f"{progress.best_by.upper()} is {figure:.1%}"
        source = "the average" if "epochs" in run.best else f"epoch {progress.best_epoch}"
        log.info("The best dev %s, from %s.", best, source)
        for about in run.dev_sets:
            for note in about["notes"]:
                log.info("  %s: %s", about["file"], note)
        if progress.best_epoch <= progress.run_start_epoch < progress.epoch:
            log.warning(
                "No epoch of this run beat that earlier one, so tests and exports still use it. "
                "For this run's model, pass --load_evaluate last."
            )
    for warning in warnings:
        log.warning("%s", warning)
    if steady.batches:
        log.info(
            "Steady steps took %s at %.1f audio s/s, %.0f%% of it waiting for input, on %s in %s.",
            *(duration(steady.seconds), steady.audio_seconds / steady.seconds),
            *(100 * steady.input_wait_seconds / steady.seconds, ", ".join(crew.devices), crew.precision),
        )
    if len(meter.roster) > 1:
        log.info("%s", meter.roster.table())


def record_test(folder: Path, evaluation: Evaluation, checkpoint: str, decoder: Decoder) -> None:
    about = scoring.facts(evaluation)
    runlog.append(
        folder,
        "test",
        **about,
        checkpoint=checkpoint,
        decoder=decoder.description,
        loss=evaluation.loss,
        wer=evaluation.wer,
        cer=evaluation.cer,
        notes=[*scoring.caveats(about), *evaluation.warnings],
        worst=[dataclasses.asdict(clip) for clip in evaluation.clips[::-1][:_WORST_CLIPS_RECORDED]],
    )
