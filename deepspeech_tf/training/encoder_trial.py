"""Try an encoder on a few minutes of the training speech, since no list tells how well it knows a language."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deepspeech_tf import console
from deepspeech_tf.checkpoints.pretrained.source import open_pretrained
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import log
from deepspeech_tf.data.encoded_pipeline import EncodedPipeline
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.listing import Listing
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.devices import machine
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.devices.runtime import Runtime, local_strategy
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference.with_keras import KerasEvaluator
from deepspeech_tf.models.build import release
from deepspeech_tf.training import resume, throwaway
from deepspeech_tf.training.setup import Setup, prepare

SPEECH_S = 300
_HELD_OUT_SHARE = 0.2
_TRAINED_S = 9000  # of speech, over all epochs. With a third of it, a head on Whisper often has not begun to spell
# A small head, which ranks encoders as the recipe's own does.
_SETTINGS = {
    "head": "gated",
    "head_layers": 2,
    "head_width": 128,
    "dropout_rate": 0.06,
    "optimizer": "adamw",
    "learning_rate": 0.004,
    "beta2": 0.98,
    "weight_decay": 0.1,
    "train_batch_seconds": 18,
    "augment": (),
    "speed_factors": (),
    "encoded_stretch": 0.2,
    "random_seed": 0,
    "load_train": "auto",
}


def held_out_cer(
    config: Config, encoder: Mapping[str, Any], listings: Sequence[Listing], devices: Runtime
) -> float | None:
    """`encoder` holds the flags that name it. What it encodes stays in the cache, for the run that follows.

    None if it cannot be tried. A fault of the corpus or the flags is left for the run, which explains it in full.
    """
    address, one_device = encoder["load_checkpoint_dir"], local_strategy("GPU" if devices.on_gpu else "CPU", 1)
    devices = dataclasses.replace(devices, strategy=one_device, first_replica=0)
    with contextlib.ExitStack() as stack:
        stack.callback(machine.return_freed_memory)  # so that only one encoder is ever in memory
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="deepspeech-tf-trial-"))
        given = {**encoder, **config.given, **_SETTINGS, "save_checkpoint_dir": folder}
        config = dataclasses.replace(Config.from_checked(given), data=config.data)
        try:
            open_pretrained(address)  # here, so that a download shows its progress
            with out_of_memory_explained(advice="on this device"):
                with console.only_errors():  # the run itself says all this again
                    setup = prepare(config, listings, devices, resume.initial_state(config, listings), Path(folder))
                stack.callback(release, setup.network)
                return _try(setup, devices)
        except UserError as error:
            cause = str(error).partition("\n")[0]
            log.warning("%s could not be tried, so the choice is made without a trial. %s", address, cause)
            return None


def _try(setup: Setup, devices: Runtime) -> float:
    assert isinstance(setup.pipeline, EncodedPipeline)
    learnt, held_out = _two_parts(setup.train_clips)
    throwaway.encode_missing(setup.pipeline, setup.train_clips.select(np.union1d(learnt, held_out)))
    clips = setup.train_clips.select(learnt)
    epochs = round(_TRAINED_S / clips.seconds.sum()) or 1
    throwaway.train(setup.step, setup.pipeline, clips, setup.config, epochs, "Training a small head")
    evaluator = KerasEvaluator(setup.step.network, devices.strategy, setup.pipeline)
    decoder = GreedyDecoder(setup.spec.alphabet)
    return evaluator.evaluate(setup.train_clips.select(held_out), throwaway.CLIPS_A_TEST_BATCH, decoder).cer


def _two_parts(clips: ClipSet) -> tuple[np.ndarray, np.ndarray]:
    """The indices of those to learn from, and of those to score. A checksum of the audio puts them in random order."""
    order = np.unique(clips.content_ids, return_index=True)[1]
    order = order[: max(2, np.searchsorted(np.cumsum(clips.seconds[order]), SPEECH_S))]
    held_out = max(1, round(_HELD_OUT_SHARE * len(order)))
    return np.sort(order[held_out:] if len(order) > 1 else order), np.sort(order[:held_out])
