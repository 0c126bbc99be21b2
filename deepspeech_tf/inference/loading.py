"""--checkpoint_dir -> a model in use. A checkpoint loads TensorFlow, and an export onnxruntime."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from deepspeech_tf.checkpoints import runlog, sources
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import log
from deepspeech_tf.data.audio.pauses import ClipShape
from deepspeech_tf.data.manifests.index import SampleIndex
from deepspeech_tf.data.manifests.read import iterate_manifest
from deepspeech_tf.data.manifests.shape import shape_of
from deepspeech_tf.decoding.run import decoder_for_run
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference import confidence
from deepspeech_tf.inference.logits import Runner
from deepspeech_tf.inference.transcription import Transcriber

_PUBLISHED_SHAPE = ClipShape(pause_s=1.5, lead_s=0.3, tail_s=0.3)  # as LibriSpeech's clips measure


def runner_for(config: Config) -> Runner:
    """The network alone."""
    return _keras_runner(config, *sources.load_for_use(config))


def transcriber_for(config: Config, split_at_pauses: bool = False) -> Transcriber:
    """Choose the device, and load the model and the decoder that the options name."""
    spec, weights = sources.load_for_use(config)
    decoder = decoder_for_run(config, spec, weights)
    rater = confidence.load([config.save_dir, config.load_dir], spec, weights, decoder)
    runner = _keras_runner(config, _with_clip_shape(spec, config.load_dir), weights)
    log.info("Transcribing with %s.", decoder.description)
    return Transcriber(runner, decoder, split_at_pauses, rater)


def _keras_runner(config: Config, spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> Runner:
    from deepspeech_tf.devices import runtime
    from deepspeech_tf.inference.with_keras import KerasRunner

    return KerasRunner(spec, weights, runtime.start(config.devices, one_device=True))


def _with_clip_shape(spec: ModelSpec, folder: Path) -> ModelSpec:
    if len(spec.trained_on.clip_shape):
        return spec
    shape = _recalled_shape(folder) or (_PUBLISHED_SHAPE if spec.base else ClipShape())
    return dataclasses.replace(spec, trained_on=dataclasses.replace(spec.trained_on, clip_shape=np.array(shape)))


def _recalled_shape(folder: Path) -> ClipShape | None:
    """For a checkpoint that does not describe its training clips: from the files that its run names, if they exist."""
    try:
        options = runlog.read_run(folder).config
        samples = SampleIndex(sample for path in options["train_files"] for sample in iterate_manifest(path))
    except (UserError, LookupError, TypeError):
        return None
    return shape_of(samples, bool(options.get("trim_silence")))
