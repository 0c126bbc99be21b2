"""--checkpoint_dir -> a model in use. A checkpoint loads TensorFlow, and an export onnxruntime."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from deepspeech_tf.checkpoints import runlog, sources
from deepspeech_tf.checkpoints.exported import Export
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import log
from deepspeech_tf.data.audio.pauses import ClipShape, speech_pieces
from deepspeech_tf.data.manifests.check import check_corpus, describe_set
from deepspeech_tf.data.manifests.index import SampleIndex
from deepspeech_tf.data.manifests.listing import Listing
from deepspeech_tf.data.manifests.read import iterate_manifest
from deepspeech_tf.data.manifests.shape import shape_of
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.build import build_decoder
from deepspeech_tf.decoding.run import decoder_for_run
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference import confidence
from deepspeech_tf.inference.logits import Runner
from deepspeech_tf.inference.scoring import Evaluation
from deepspeech_tf.inference.transcription import Transcriber
from deepspeech_tf.inference.with_onnx import OnnxEvaluator, OnnxRunner

_PUBLISHED_SHAPE = ClipShape(pause_s=1.5, lead_s=0.3, tail_s=0.3)  # as LibriSpeech's clips measure


def transcriber_for(config: Config, split_at_pauses: bool = False) -> Transcriber:
    """Choose the device, and load the model and the decoder that the options name."""
    runner: Runner
    if export := sources.export_for_use(config):
        export = dataclasses.replace(export, spec=_with_clip_shape(export.spec, export.folder))
        with ThreadPoolExecutor(1) as pool:  # onnxruntime reads the file without holding Python's lock
            reading = pool.submit(OnnxRunner, export, config.devices)
            decoder = _export_decoder(export, config.decoding)
            _warm_up(decoder, export.spec.features.audio_sample_rate)
            runner = reading.result()
        rater = confidence.load_for([export.folder], lambda: export.fingerprint, decoder)
    else:
        from deepspeech_tf.inference import with_keras

        devices = with_keras.one_device(config.devices)
        spec, weights = sources.load_for_use(config)
        decoder = decoder_for_run(config, spec, weights)
        rater = confidence.load([config.save_dir, config.load_dir], spec, weights, decoder)
        runner = with_keras.KerasRunner(_with_clip_shape(spec, config.load_dir), weights, devices)
    log.info("Transcribing with %s.", decoder.description)
    return Transcriber(runner, decoder, split_at_pauses, rater)


def evaluate_export(
    export: Export, config: Config, listings: Sequence[Listing], show: Callable[[str], None]
) -> list[Evaluation]:
    """What `job.run` does for a checkpoint that is only tested."""
    if config.data.feature_cache:
        log.warning("--feature_cache has no effect on an export, which computes its features itself.")
    spec, decoder = export.spec, _export_decoder(export, config.decoding)
    runner = OnnxRunner(export, config.devices)
    evaluator = OnnxEvaluator(runner, config.data.trim_silence)
    corpus = check_corpus(
        listings, spec.alphabet, spec.features, config.data, alphabet_is_fixed=True, family=spec.family
    )
    for clips in corpus.sets:
        log.info("%s", describe_set(clips))
    evaluations = evaluator.test(corpus.sets, spec.trained_on, config.testing, decoder, show)
    if config.testing.one_shot_infer:
        show(Transcriber(runner, decoder).transcribe(config.testing.one_shot_infer).text)
    return evaluations


def _export_decoder(export: Export, options: DecodingOptions) -> Decoder:
    if export.scorer_path and not (options.scorer_path or options.greedy):
        if not export.scorer_path.is_file():
            raise UserError(f"{export.scorer_path} is missing. Copy the whole folder again, or pass --greedy.")
        options = dataclasses.replace(options, scorer_path=str(export.scorer_path))
    return build_decoder(options, export.spec.alphabet)


def _warm_up(decoder: Decoder, rate: int) -> None:
    """Load the libraries and kernels that the first recording would wait for."""
    list(speech_pieces([np.zeros(rate, np.float32)], rate, ClipShape()))
    decoder.decode(np.zeros((1, decoder.alphabet.num_classes), np.float32))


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
