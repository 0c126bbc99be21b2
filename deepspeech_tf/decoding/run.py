"""The decoder of a run: with the scorer that `train` kept, unless the options say otherwise."""

import hashlib
from collections.abc import Mapping

import numpy as np

from deepspeech_tf.checkpoints.stored import ModelSpec, layer_of
from deepspeech_tf.config.load import Config
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.build import build_decoder


def fingerprint(spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> str:
    """Tells the weights from those of any other checkpoint, wherever the run is moved or copied."""
    digest, published = hashlib.sha256(), spec.base.layers if spec.base else ()
    for name in sorted(name for name in weights if layer_of(name) not in published):
        digest.update(np.ascontiguousarray(weights[name], "<f4").data)
    return digest.hexdigest()


def decoder_for_run(config: Config, spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> Decoder:
    """Takes what `sources.load_for_use` returns."""
    return build_decoder(config.decoding, spec.alphabet)
