"""The public Python API. What `__all__` lists keeps working in every later release; nothing else does.

Options have the names of the flags, and are checked in the same way. Notices go to the logger
"deepspeech_tf".
"""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

from deepspeech_tf import files, preflight, self_training
from deepspeech_tf.checkpoints.sources import export_for_use
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference.loading import evaluate_export, transcriber_for
from deepspeech_tf.inference.scoring import ClipResult, Evaluation
from deepspeech_tf.inference.transcript import Transcript, Utterance, Word
from deepspeech_tf.inference.transcription import Transcriber

with contextlib.suppress(UserError):  # exports run without TensorFlow, and whatever needs it will say so
    import deepspeech_tf.models.layers  # noqa: F401 - so that `keras.saving.load_model` knows our layers

__all__ = [
    "ClipResult",
    "Evaluation",
    "Transcript",
    "UserError",
    "Utterance",
    "Word",
    "evaluate",
    "load_model",
    "train",
]


def train(**options: Any) -> list[Evaluation]:
    """Train, test and export as the `train` command does. Returns the results on `test_files`."""
    try:
        config = Config.of(**options)
        self_training.check_options(config)
        config, listings = preflight.check(config)
        show = functools.partial(log.info, "%s")
        if not (config.data.train_files or config.export.export_dir) and (export := export_for_use(config)):
            return evaluate_export(export, config, listings, show)
        return self_training.run(config, listings, show)
    finally:
        files.forget_inputs()


def evaluate(checkpoint_dir: str | Path, test_files: Any, **options: Any) -> list[Evaluation]:
    """One result for each of `test_files`, which is a path or a list of them."""
    for name in ("train_files", "auto_input_dataset"):
        if options.get(name):
            raise UserError(f"evaluate() does not train, so it takes no {name}. Call train().")
    return train(checkpoint_dir=os.fspath(checkpoint_dir), test_files=test_files, **{**options, "train_files": ()})


def load_model(checkpoint_dir: str | Path, *, split_at_pauses: bool = False, **options: Any) -> Transcriber:
    """A model with `transcribe`, `stream`, `features` and `network`, from any checkpoint, model file or export."""
    config = Config.of(checkpoint_dir=os.fspath(checkpoint_dir), **{**options, "train_files": ()})
    return transcriber_for(config, split_at_pauses)
