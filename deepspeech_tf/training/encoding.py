"""Run an encoder's frozen layers over the corpus once, before training, and say how long the whole run will take."""

import functools
import hashlib
import io
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deepspeech_tf import console
from deepspeech_tf.backend import keras
from deepspeech_tf.checkpoints.exported import open_session
from deepspeech_tf.checkpoints.stored import ModelSpec, layer_of
from deepspeech_tf.console import duration, log, size
from deepspeech_tf.data import encoder_cache
from deepspeech_tf.data.encoded_pipeline import EncodedPipeline
from deepspeech_tf.data.encoder_cache import EncoderCache
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.models.build import named_weights
from deepspeech_tf.ops import native

_FRAMES_A_SECOND = 50
_TIMED_BATCHES = 3  # after one that traces the graph


def cache_for(frozen_part: keras.Model, spec: ModelSpec, folder: str, precision: str = "") -> EncoderCache:
    """`folder` is --feature_cache, and `precision` is --precision."""
    parent = encoder_cache.parent_folder(folder)
    if precision == "int8":
        run = in_eight_bits(frozen_part)
    else:
        run, precision = encoder_cache.in_batches(frozen_part), frozen_part.get_layer("front_end").compute_dtype
    return EncoderCache(run, frozen_part.outputs[0].shape[-1], parent, lambda: _cache_key(frozen_part, spec, precision))


def in_eight_bits(frozen_part: keras.Model) -> encoder_cache.Run:
    """Of a float32 network, which is converted for onnxruntime on first use."""

    @functools.cache
    def session() -> Any:
        from deepspeech_tf.export.onnx.convert import convert_network
        from deepspeech_tf.export.onnx.quantize import quantize

        file = io.BytesIO()
        quantize(convert_network(frozen_part)).write(file)
        return open_session(file.getvalue(), native.threads())

    return lambda clips: clip_by_clip(session(), clips)


def clip_by_clip(session: Any, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
    """So that no clip sways another's rounding."""
    results = []
    for features in clips:
        outputs, lengths = session.run(
            None, {"features": features[None], "lengths": np.array([len(features)], "int64")}
        )
        results.append(outputs[0, : lengths[0]])
    return results


def _cache_key(frozen_part: keras.Model, spec: ModelSpec, precision: str) -> dict[str, Any]:
    assert spec.base is not None
    weights, tuned = named_weights(frozen_part), hashlib.sha256()
    for name, variable in weights.items():
        if layer_of(name) not in spec.base.layers:  # an earlier run has changed it
            tuned.update(variable.numpy().tobytes())
    return {
        "weights": [spec.base.sha256, spec.base.revision, tuned.hexdigest()],
        "layers": [layer_of(list(weights)[-1]), spec.base.sizes],
        "head": [spec.settings["head"] == "linear", spec.settings["head_inputs"]],
        "features": vars(spec.features),
        "precision": precision,
    }


def encode_corpus(
    pipeline: EncodedPipeline, sets: Sequence[ClipSet], estimate_training_s: Callable[[], float], start_at: float
) -> None:
    """Workers that share the cache each `start_at` another part of it."""
    cache, jobs = pipeline.encoder, list(pipeline.jobs(sets))
    if not jobs:
        log.info(
            "The frozen layers' outputs are in %s already. Training takes about %s.",
            cache.folder,
            duration(estimate_training_s()),
        )
        return
    audio_s = sum(job.seconds for job in jobs)
    frames = round(audio_s * _FRAMES_A_SECOND)
    cache.require_room(frames)
    log.info(
        "Encoding %s of speech, once. It takes %s in %s, which you may delete after training.",
        duration(audio_s),
        size(cache.bytes_for(frames)),
        cache.folder,
    )
    # In a fixed shuffled order, so that the first few batches are typical of all.
    order = np.roll(np.random.default_rng(0).permutation(len(jobs)), -round(start_at * len(jobs)))
    rates, done_s = [], 0.0
    for number, index in enumerate(console.progress(order, "Encoding", len(jobs), "batches")):
        started = time.perf_counter()
        pipeline.run(jobs[index])
        rates.append((time.perf_counter() - started) / jobs[index].seconds)
        done_s += jobs[index].seconds
        if number == min(_TIMED_BATCHES, len(jobs) - 1):
            training_s = estimate_training_s()
            encoding_s = (audio_s - done_s) * float(np.median(rates[1:] or rates))
            log.info(
                "This run will take about %s more: %s to encode, and %s to train.",
                duration(encoding_s + training_s),
                duration(encoding_s),
                duration(training_s),
            )
