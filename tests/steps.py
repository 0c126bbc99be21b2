"""Training steps of tiny networks, and batches of noise for them."""

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.load import Config
from deepspeech_tf.data.alphabet import ENGLISH
from deepspeech_tf.data.pipeline import Batch
from deepspeech_tf.models.build import build_model, named_weights
from deepspeech_tf.training.step import ReplicaBatch, TrainStep

# It takes the same 26 numbers a frame as DeepSpeech does.
QUARTZNET = {"model": "quartznet", "blocks": 1, "sub_blocks": 1, "channels": 8, "kernel_size": 3, "n_mels": 26}


def make_step(frozen=(), **options):
    config = Config.of(**{"n_hidden": 12, "dropout_rate": 0, **options})
    spec, strategy = ModelSpec(config.model, config.features, ENGLISH), tf.distribute.OneDeviceStrategy("/CPU:0")
    with strategy.scope():
        model = build_model(spec, dropout=config.dropout, precision=config.devices.precision or "float32")
    return TrainStep(model, spec, strategy, config.optimizer, config.training.random_seed, frozen)


def make_batch(lengths, frames=None, seed=0):
    """What lies past a clip's length is noise, not zeros."""
    random = np.random.default_rng(seed)
    labels = np.tile(np.int32([0, 3, 3, 0]), (len(lengths), 1))
    features = random.normal(size=(len(lengths), frames or max(lengths), 26)).astype(np.float32)
    return Batch(features, np.int32(lengths), labels, np.int32([4, 2, 3][: len(lengths)]))


def rows(batch, start, stop):
    return Batch(*(part[start:stop] for part in batch))


def micro_batches(*batches):
    return [[ReplicaBatch(batch)] for batch in batches]


def snapshot(step):
    return {name: value.numpy() for name, value in {**named_weights(step.network), **step.state}.items()}


def changed(step, before):
    return {name for name, value in snapshot(step).items() if not np.array_equal(value, before[name])}
