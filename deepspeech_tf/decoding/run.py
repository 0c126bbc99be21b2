"""The decoder of a run: with the scorer that `train` kept in it, unless the options say otherwise.

That scorer is one file, which appears whole and names the weights that it was tuned for. So whenever a run is
killed, extended or copied, the scorer either fits the checkpoint or is seen not to.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from deepspeech_tf.config.inference import DecodingOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import command_line, log
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.build import build_decoder
from deepspeech_tf.decoding.lm.scorer import Tuning, read_scorer
from deepspeech_tf.errors import UserError

if TYPE_CHECKING:
    from deepspeech_tf.checkpoints.stored import ModelSpec

FILE = "run.scorer"


def fingerprint(spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> str:
    """Tells the weights from those of any other checkpoint, wherever the run is moved or copied."""
    digest, published = hashlib.sha256(), spec.base.layers if spec.base else ()
    for name in sorted(name for name in weights if name.partition("/")[0] not in published):
        digest.update(np.ascontiguousarray(weights[name], "<f4").data)
    return digest.hexdigest()


def tuning_of(path: Path) -> Tuning:
    """Empty unless `train` made this file. Raises UserError if it is damaged."""
    return read_scorer(path.read_bytes(), str(path)).tuning if path.is_file() else Tuning()


def kept_scorer(config: Config) -> Path | None:
    """Of the run that the options name. After a transfer that is the save folder, not its source."""
    typed, folder = config.checkpoints, config.load_dir
    if (typed.save_checkpoint_dir or typed.checkpoint_dir) and any(config.save_dir.glob("*.npz")):
        folder = config.save_dir
    path = (folder.parent if folder.is_file() else folder) / FILE
    return path if path.is_file() else None


def _usable(path: Path | None, options: DecodingOptions, spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> Tuning:
    """Empty unless the run's scorer at `path` is to be used."""
    if path is None or options.scorer_path or options.greedy:
        return Tuning()
    try:
        tuning = tuning_of(path)
    except UserError:
        log.warning("%s is damaged, so it is not used. Delete it, and run `train` with --epochs 0 for a new one.", path)
        return Tuning()
    if tuning.checkpoint and tuning.checkpoint != fingerprint(spec, weights):
        log.warning(
            "The run's scorer was tuned for another checkpoint, so it is not used. Let `train` finish, or run `tune` "
            "with --dev_files. To use it as it is, pass %s",
            command_line("--scorer_path", path),
        )
        return Tuning()
    return tuning


def decoder_with(
    path: Path | None, options: DecodingOptions, spec: ModelSpec, weights: Mapping[str, np.ndarray]
) -> Decoder:
    """`path` is where the run's scorer would be."""
    if _usable(path, options, spec, weights).checkpoint:
        options = dataclasses.replace(options, scorer_path=str(path))
    return build_decoder(options, spec.alphabet)


def decoder_for_run(config: Config, spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> Decoder:
    """Takes what `sources.load_for_use` returns."""
    return decoder_with(kept_scorer(config), config.decoding, spec, weights)


def scorer_to_pack(config: Config, spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> str:
    """For --export_zip: --scorer_path, else the run's own if it helps the clients too, else ""."""
    path = kept_scorer(config) if config.export.export_zip else None
    tuning = _usable(path, config.decoding, spec, weights)
    if tuning.helps_closed:
        log.info("Packing the run's scorer, %s. --greedy leaves it out.", path)
        return str(path)
    if tuning.checkpoint:
        log.info("The run's scorer is not packed: it does not help clients, which can write only the words it lists.")
    return config.decoding.scorer_path
