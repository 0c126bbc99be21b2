"""Record a run's start, end and tests in metrics.jsonl, and sum the run up for the user."""

import dataclasses
from pathlib import Path
from typing import Any

from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.console import count, log
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.draft import Draft
from deepspeech_tf.data.manifests.leaks import TrainingData
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.devices.runtime import kernel_name
from deepspeech_tf.inference import scoring
from deepspeech_tf.inference.comparison import paired_counts
from deepspeech_tf.inference.scoring import Evaluation
from deepspeech_tf.tools.report.run import read_runs
from deepspeech_tf.training.engine import Engine
from deepspeech_tf.training.monitor import Monitor

_WORST_CLIPS_RECORDED = 20


def record_start(folder: Path, engine: Engine) -> None:
    setup, progress, runtime = engine.setup, engine.setup.progress, engine.runtime
    sets = [_facts(clips, setup.spec.trained_on) for clips in setup.validation_sets]
    runlog.append(
        folder,
        "start",
        epoch=progress.epoch,
        step=progress.step,
        last_epoch=setup.last_epoch,
        versions=runlog.package_versions(),
        visible_devices=runtime.visible,
        devices=engine.devices,
        strategy=setup.config.cluster.wanted or None,
        network=setup.spec.family.describe(),
        lstm_kernel=kernel_name(engine.on_gpu) if setup.spec.family.recurrent_kind else None,
        precision=engine.precision,
        parameters=setup.parameters,
        source=progress.source[0] if progress.source else None,
        encoder=setup.spec.base
        and {name: getattr(setup.spec.base, name) for name in ("name", "revision", "sha256", "licence")},
        train_clips=len(setup.train_clips),
        model_labelled_clips=sum(isinstance(sample, Draft) for sample in setup.train_clips.samples),
        train_audio_seconds=float(setup.train_clips.seconds.sum()),
        sets=sets,
        warnings=[runtime.warning] if runtime.warning else [],
    )
    if setup.config.training.best_by == "wer" and any(each["role"] == "dev" and not each["has_words"] for each in sets):
        log.warning("The dev text has no spaces between its words, so --best_by cer would choose better than wer.")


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


def record_stop(folder: Path, engine: Engine, monitor: Monitor) -> None:
    progress, options = engine.setup.progress, engine.setup.config.training
    reason = f"it reached --epochs {options.epochs}" if options.epochs else "--epochs 0 asks for no more"
    if progress.stopped_early:
        reason = (
            f"the dev loss has not fallen by --es_min_delta {options.es_min_delta:g} for --es_epochs "
            f"{options.es_epochs} (--early_stop)"
        )
    (run,) = read_runs([folder])
    warnings = []
    if run.best.get("dev_cer") == run.best.get("dev_wer") == 1 and not engine.setup.corpus.with_role("test"):
        warnings.append(f"Every dev result is empty, or has no character right. {scoring.WHY_NOTHING_IS_WRITTEN}")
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
    monitor.end_run(engine.devices, engine.precision)
    advice = {"hint": monitor.hint, "outliers": list(monitor.outliers.values()), "warnings": warnings}
    runlog.append(folder, "stop", epoch=progress.epoch, step=progress.step, reason=reason, **advice)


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
        details=evaluation.details and dataclasses.asdict(evaluation.details),
        paired=dataclasses.asdict(paired_counts(evaluation.clips)),
        worst=[dataclasses.asdict(clip) for clip in evaluation.clips[::-1][:_WORST_CLIPS_RECORDED]],
    )
