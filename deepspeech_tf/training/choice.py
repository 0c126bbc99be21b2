"""--choose_encoder: which pretrained encoder to use and how long to train, from the speech and the machine.

The choice rests on facts that do not change from one start to the next, never on a timing.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from deepspeech_tf import console
from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.checkpoints.pretrained import hub
from deepspeech_tf.checkpoints.store import CheckpointStore
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import options_by_name
from deepspeech_tf.config.yaml_file import read_yaml
from deepspeech_tf.console import duration, log, size
from deepspeech_tf.data.augment.speed import parse_factors
from deepspeech_tf.data.manifests.listing import Listing
from deepspeech_tf.data.manifests.probe import Probe, probe_clips
from deepspeech_tf.devices import machine


class Candidate(NamedTuple):
    address: str
    download_bytes: float
    memory_bytes: float  # the peak of a whole run
    width: int
    flop_per_s: float  # to encode a second of speech
    holds_in_8_bits: bool = False  # its dev CER has been measured to stay


# The most accurate first. Their licences, MIT and Apache 2.0, allow any use.
CANDIDATES = (
    Candidate("hf://facebook/w2v-bert-2.0", 2.32e9, 4.7e9, 1024, 44e9, holds_in_8_bits=True),
    Candidate("hf://openai/whisper-small", 0.97e9, 2.0e9, 768, 9e9),
    Candidate("hf://openai/whisper-base", 0.29e9, 1.4e9, 512, 2.2e9),
)
_CHOSEN = ("load_checkpoint_dir", "epochs", "dropout_rate", "precision")
_LONGEST_ENCODING_S = 4 * 3600  # beyond which a lighter encoder is taken
_MOST_OF_MEMORY = 0.7
_BYTES_A_NUMBER_A_SECOND = 2 * 50  # in the cache


def _nominal_flops(has_gpu: bool) -> float:
    """Roughly what encoding attains."""
    return 2e12 if has_gpu else min(machine.usable_cores(), 16) * (120e9 if machine.cpu_has_bfloat16() else 45e9)


def choose(train_s: float, flops: float, memory_bytes: float) -> tuple[Candidate, dict[str, Any]]:
    """The encoder, and the values of the flags that `_CHOSEN` names."""

    def suits(each: Candidate) -> bool:
        return (
            each.memory_bytes < _MOST_OF_MEMORY * memory_bytes
            and train_s * each.flop_per_s / flops < _LONGEST_ENCODING_S
        )

    encoder = next(filter(suits, CANDIDATES), CANDIDATES[-1])
    # Less speech is seen more often, so it needs more dropout.
    epochs = min(max(round(120 * (600 / train_s) ** 0.6), 5), 300)  # 120 for ten minutes, and 41 for an hour
    dropout_rate = min(max(round(0.14 * (600 / train_s) ** 0.2, 2), 0.05), 0.15)  # 0.14 and 0.1
    return encoder, {"load_checkpoint_dir": encoder.address, "epochs": epochs, "dropout_rate": dropout_rate}


def _wants_8_bits(config: Config, has_gpu: bool) -> bool:
    """In place of the bfloat16 that this machine lacks."""
    holds = any(each.holds_in_8_bits for each in CANDIDATES if each.address == config.checkpoints.load_checkpoint_dir)
    return holds and config.devices.automatic_mixed_precision and not (has_gpu or machine.cpu_has_bfloat16())


def with_choice(config: Config, listings: Sequence[Listing], has_gpu: bool) -> Config:
    """The config with the choice filled in, wherever no flag says otherwise. A run that has begun keeps its own."""
    if not (config.transfer.choose_encoder and config.data.train_files):
        return config
    if CheckpointStore(config.save_dir).paths() and (earlier := _stored_choice(config.save_dir)):
        log.info("Keeping the encoder and the settings that were chosen when this run began.")
        return with_values(config, earlier)
    seconds = _seconds_by_role(listings)
    if not seconds["train"]:  # the corpus check will say what is wrong
        seconds["train"] = 1.0
    encoder, values = choose(seconds["train"], _nominal_flops(has_gpu), machine.total_memory_bytes() or float("inf"))
    config = with_values(config, values)
    if _wants_8_bits(config, has_gpu):
        config = with_values(config, {"precision": "int8"})
    log.info(
        "For %s of speech on this machine: a head on %s, trained for %s.",
        duration(seconds["train"]),
        config.checkpoints.load_checkpoint_dir,
        console.count(config.training.epochs, "epoch"),
    )
    if config.checkpoints.load_checkpoint_dir == encoder.address:
        if encoder is not CANDIDATES[0]:
            log.info(
                "%s is more accurate, but too large or too slow for this machine and corpus.", CANDIDATES[0].address
            )
        encoded_s = (
            max(1, len(set(parse_factors(config.augmentation.speed_factors)))) * seconds["train"] + seconds["other"]
        )
        log.info(
            "Download: %s. Disk: %s for the encoder's outputs. Memory: about %s. The time follows once it is measured.",
            "none, since the encoder is here already" if hub.cached(encoder.address) else size(encoder.download_bytes),
            size(encoded_s * encoder.width * _BYTES_A_NUMBER_A_SECOND),
            size(encoder.memory_bytes),
        )
    return config


def chosen_values(config: Config) -> dict[str, Any]:
    """For the workers of a cluster, which take the chief's choice."""
    return {name: config.given[name] for name in _CHOSEN if name in config.given and config.transfer.choose_encoder}


def with_values(config: Config, values: dict[str, Any]) -> Config:
    if not values:
        return config
    given = {**values, **config.given}
    if config.counts_hours:
        given.pop("epochs", None)
    filled = Config.from_checked(given)
    return dataclasses.replace(filled, data=config.data)  # which has --auto_input_dataset resolved


def _stored_choice(folder: Path) -> dict[str, Any]:
    path = runlog.path_of(folder, runlog.CONFIG_FILE)
    stored = read_yaml(path, options_by_name(Config.sections().values())) if path.is_file() else {}
    return {name: stored[name] for name in _CHOSEN if name in stored} if stored.get("choose_encoder") else {}


def _seconds_by_role(listings: Sequence[Listing]) -> dict[str, float]:
    """The corpus check finds these clips in its cache afterwards."""
    seconds = {"train": 0.0, "other": 0.0}
    for listing in listings:
        probes = console.progress(probe_clips(listing.samples, 16000), "Measuring the clips", len(listing.samples))
        total = sum(probe.num_samples for _, probe in probes if isinstance(probe, Probe))
        seconds["train" if listing.role == "train" else "other"] += total / 16000
    return seconds
