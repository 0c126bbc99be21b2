"""What the run that made a model adds to its export: a scorer, confidences, dev clips and recorded scores."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from deepspeech_tf.checkpoints import archive, runlog
from deepspeech_tf.checkpoints.store import CheckpointStore
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.data import DataOptions, TextOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import build_section
from deepspeech_tf.console import log
from deepspeech_tf.data.manifests.listing import probed_set, read_listings, with_text_rules
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.decoding import run, run_scorer
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference import confidence

_MOST_DEV_CLIPS, _MOST_DEV_S = 400, 600  # enough to tell two tenths of a point of CER between two forms of a model


@dataclass(frozen=True)
class Origin:
    text: TextOptions = field(default_factory=TextOptions)
    scorer: Path | None = None
    confidence: Path | None = None
    dev: Sequence[Sample] = ()  # clips that the model was not trained on, with transcripts as it writes them
    start: Mapping[str, Any] = field(default_factory=dict)  # the latest such entry of metrics.jsonl
    tests: Sequence[Mapping[str, Any]] = ()  # those of its entries that are of these very weights


def origin_of(config: Config, spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> Origin:
    """Takes what `sources.load_for_use` returns."""
    fingerprint = run.fingerprint(spec, weights)
    record, made_of = _run_of(config, spec, fingerprint)
    text = build_section(TextOptions, {**(record.config if record else {}), **config.given})
    origin = Origin(text, _scorer(config, fingerprint), dev=_dev_clips(config, record, text, spec))
    if record is None:
        return origin
    calibration = record.folder / confidence.FILE
    tests = [each for each in record.events("test") if str(each.get("checkpoint")).endswith(made_of)]
    return dataclasses.replace(
        origin,
        confidence=calibration if calibration.is_file() and fingerprint.encode() in calibration.read_bytes() else None,
        start=next(reversed(record.events("start")), {}),
        tests=list({(each.get("file"), each.get("decoder")): each for each in tests}.values()),
    )


def _run_of(config: Config, spec: ModelSpec, fingerprint: str) -> tuple[runlog.RunRecord | None, str]:
    """The run that holds these weights, and how its record names them, such as "(epoch 3, step 120)"."""
    for place in (config.save_dir, config.load_dir):
        with contextlib.suppress(UserError):
            if archive.is_checkpoint(place):
                folder, model = place.parent, archive.read_checkpoint(place).model
            else:
                folder, model = place, CheckpointStore(place).open(config.checkpoints.load_evaluate).model
            if model.base == spec.base and run.fingerprint(spec, model.weights) == fingerprint:
                made_of = model.description[model.description.rindex("(") :]
                has_record = runlog.path_of(folder, runlog.METRICS_FILE).is_file()
                return runlog.read_run(folder) if has_record else runlog.RunRecord(folder, {}, []), made_of
    return None, ""


def _scorer(config: Config, fingerprint: str) -> Path | None:
    if config.decoding.greedy:
        return None
    if config.decoding.scorer_path:
        return Path(config.decoding.scorer_path)
    path = run.kept_scorer(config)
    if path and run_scorer.tuned_for(path) != fingerprint:
        log.warning("%s was not tuned for this checkpoint, so it is left out. --scorer_path puts it in.", path)
        return None
    return path


def _dev_clips(config: Config, record: runlog.RunRecord | None, text: TextOptions, spec: ModelSpec) -> list[Sample]:
    """Of --dev_files, else of the run's own, as far as they are still there."""
    if config.data.dev_files:
        clips = _unheard(config.data.dev_files, text, spec)
        if not clips:
            log.warning("--dev_files hold no clip that can be read and that the model was not trained on.")
        return clips
    paths = tuple(path for path in (record.config.get("dev_files") or () if record else ()) if os.path.isfile(path))
    try:
        return _unheard(paths, text, spec)
    except UserError as error:
        log.warning("The run's dev set cannot be used: %s", error)
        return []


def _unheard(paths: tuple[str, ...], text: TextOptions, spec: ModelSpec) -> list[Sample]:
    """An even sample of the clips that can be read, and that the model was not trained on."""
    listings = with_text_rules(read_listings(DataOptions(dev_files=paths), text), spec.alphabet)
    samples = [sample for listing in listings for sample in listing.samples if sample.transcript]
    if not samples:
        return []
    clips = probed_set("dev", _evenly(samples, _MOST_DEV_CLIPS), spec.features.audio_sample_rate)
    if not len(clips):
        return []
    clips = clips.select(np.flatnonzero(~spec.trained_on.covers(clips)))
    return _evenly(clips.samples, int(np.ceil(len(clips) * _MOST_DEV_S / max(clips.seconds.sum(), _MOST_DEV_S))))


def _evenly(samples: Sequence[Sample], most: int) -> list[Sample]:
    return [samples[index] for index in np.linspace(0, len(samples) - 1, min(most, len(samples)), dtype=int).tolist()]
