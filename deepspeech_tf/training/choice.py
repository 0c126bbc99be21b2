"""--choose_encoder: which pretrained encoder to use and how long to train, from the speech and the machine.

The choice rests on facts that do not change from one start to the next, never on a timing.
"""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from deepspeech_tf import __version__, console, files
from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.checkpoints.pretrained import hub
from deepspeech_tf.checkpoints.store import CheckpointStore
from deepspeech_tf.config.checkpoints import TransferOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import AUTO, options_by_name
from deepspeech_tf.config.yaml_file import read_yaml
from deepspeech_tf.console import duration, log, size
from deepspeech_tf.data import encoder_cache
from deepspeech_tf.data.augment.speed import parse_factors
from deepspeech_tf.data.manifests.listing import Listing
from deepspeech_tf.data.manifests.probe import Probe, probe_clips
from deepspeech_tf.devices import machine
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.models.encoder import Encoder
from deepspeech_tf.training import encoder_trial


class Candidate(NamedTuple):
    address: str
    download_bytes: float
    memory_bytes: float  # the peak of a whole run
    width: int
    flop_per_s: float  # to encode a second of speech
    head_inputs: int = Encoder.head_inputs
    holds_in_8_bits: bool = False  # its dev CER has been measured to stay


# For any language, the most accurate first. All these licences, MIT and Apache 2.0, allow any use.
CANDIDATES = (
    Candidate("hf://facebook/w2v-bert-2.0", 2.32e9, 4.7e9, 1024, 44e9, holds_in_8_bits=True),
    Candidate("hf://openai/whisper-small", 0.97e9, 2.0e9, 768, 9e9),
    Candidate("hf://openai/whisper-base", 0.29e9, 1.4e9, 512, 2.2e9),
)
# Its top layers spell a language that it has learnt to write. In one that it has not, it is the worse one.
CHALLENGER = Candidate("hf://openai/whisper-large-v3-turbo", 1.62e9, 5.0e9, 1280, 64e9, head_inputs=3)
_WINNING_SHARE = 0.9  # of the other's errors. It is larger and slower, so it must be clearly better
_LEAST_TRIED_S = 180
_WHOLLY_FROZEN = TransferOptions(drop_source_layers=AUTO, freeze_source_layers=AUTO, choose_encoder=True)

_CHOSEN = ("load_checkpoint_dir", "epochs", "dropout_rate", "train_batch_seconds", "precision")
_LONGEST_ENCODING_S = 4 * 3600  # beyond which a lighter encoder is taken
_MOST_TRAINED_S = 300 * 3600  # over all epochs: an hour or two of a CPU
_MOST_OF_MEMORY = 0.7
_BYTES_A_NUMBER_A_SECOND = 2 * 50  # in the cache


class _Speech(NamedTuple):
    train_s: float
    other_s: float
    fingerprint: str  # of the training clips' audio and text


def _nominal_flops(has_gpu: bool) -> float:
    """Roughly what encoding attains."""
    return 2e12 if has_gpu else min(machine.usable_cores(), 16) * (120e9 if machine.cpu_has_bfloat16() else 45e9)


def finalists(train_s: float, flops: float, memory_bytes: float) -> list[Candidate]:
    """The most accurate encoder that suits the machine, and any other that is worth a trial against it."""

    def suits(each: Candidate) -> bool:
        return (
            each.memory_bytes < _MOST_OF_MEMORY * memory_bytes
            and train_s * each.flop_per_s / flops < _LONGEST_ENCODING_S
        )

    first = next(filter(suits, CANDIDATES), CANDIDATES[-1])
    return [first, CHALLENGER] if suits(CHALLENGER) and train_s >= _LEAST_TRIED_S else [first]


def schedule_for(train_s: float) -> dict[str, Any]:
    """Less speech is seen more often, so it needs more dropout. The comments are for 10 minutes, 1 hour and 4 hours."""
    amount = train_s / 600
    most_epochs = _MOST_TRAINED_S / train_s
    return {
        "epochs": max(round(min(120 * amount**-0.35, most_epochs, 300)), 5),  # 120, 64, 39
        "dropout_rate": min(max(round(0.14 * amount**-0.13, 2), 0.05), 0.15),  # 0.14, 0.11, 0.09
        "train_batch_seconds": min(max(round(18 * amount**0.25), 18), 60),  # 18, 28, 40
    }


def _flags_for(encoder: Candidate, config: Config, has_gpu: bool) -> dict[str, Any]:
    flags = {"load_checkpoint_dir": encoder.address, "head_inputs": encoder.head_inputs}
    lacks_16_bits = config.devices.automatic_mixed_precision and not (has_gpu or machine.cpu_has_bfloat16())
    return flags | {"precision": "int8"} if lacks_16_bits and encoder.holds_in_8_bits else flags


def with_choice(config: Config, listings: Sequence[Listing], devices: Runtime, has_gpu: bool) -> Config:
    """The config with the choice filled in, wherever no flag says otherwise. A run that has begun keeps its own.

    `devices` are this process's, and `has_gpu` is of those that will train.
    """
    if not (config.transfer.choose_encoder and config.data.train_files):
        return config
    if CheckpointStore(config.save_dir).paths() and (earlier := _stored_choice(config.save_dir)):
        log.info("Keeping the encoder and the settings that were chosen when this run began.")
        return with_values(config, earlier)
    speech, encoder = _measure(listings), None
    if named := config.checkpoints.load_checkpoint_dir:
        encoder = next((each for each in (*CANDIDATES, CHALLENGER) if each.address == named), None)
    else:
        memory_bytes = machine.total_memory_bytes() or float("inf")
        encoder, *others = finalists(speech.train_s, _nominal_flops(has_gpu), memory_bytes)
        if encoder is not CANDIDATES[0]:
            log.info(
                "%s is more accurate, but too large or too slow for this machine and corpus.", CANDIDATES[0].address
            )
        if others and config.transfer == _WHOLLY_FROZEN:  # a number of layers would suit only one of them
            encoder = _winner([encoder, *others], config, listings, speech, devices, has_gpu)
    values = schedule_for(speech.train_s) | (_flags_for(encoder, config, has_gpu) if encoder else {})
    config = with_values(config, values)
    log.info(
        "For %s of speech on this machine: a head on %s, trained for %s.",
        duration(speech.train_s),
        config.checkpoints.load_checkpoint_dir,
        console.count(config.training.epochs, "epoch"),
    )
    if encoder:
        speeds = max(1, len(set(parse_factors(config.augmentation.speed_factors))))
        log.info(
            "Download: %s. Disk: %s for the encoder's outputs. Memory: up to %s. The time follows once it is measured.",
            _download([encoder]),
            size((speeds * speech.train_s + speech.other_s) * encoder.width * _BYTES_A_NUMBER_A_SECOND),
            size(encoder.memory_bytes),
        )
    return config


def _download(encoders: Sequence[Candidate]) -> str:
    missing = sum(each.download_bytes for each in encoders if not hub.cached(each.address))
    return size(missing) if missing else "nothing more"


def _winner(
    encoders: Sequence[Candidate],
    config: Config,
    listings: Sequence[Listing],
    speech: _Speech,
    devices: Runtime,
    has_gpu: bool,
) -> Candidate:
    """The rates are remembered, so that `tune`'s trials and a command that is typed again need not wait."""
    first, second = encoders
    key = [__version__, speech.fingerprint, vars(config.text), config.given.get("head_inputs"), encoders]
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
    note = encoder_cache.parent_folder(config.data.feature_cache) / f"trial-{digest}.json"
    rates: list[float] = []
    with contextlib.suppress(OSError, ValueError):
        rates = json.loads(note.read_bytes())
    if not rates:
        log.info(
            "Trying %s and %s on %s of your speech, which takes a few minutes. Download: %s. Memory: up to %s. "
            "--load_checkpoint_dir skips this.",
            *(first.address, second.address, duration(min(speech.train_s, encoder_trial.SPEECH_S))),
            *(_download(encoders), size(max(each.memory_bytes for each in encoders))),
        )
        for encoder in encoders:
            rate = encoder_trial.held_out_cer(config, _flags_for(encoder, config, has_gpu), listings, devices)
            if rate is None:
                return first
            rates.append(rate)
        with contextlib.suppress(OSError), files.overwrite(note) as file:
            file.write(json.dumps(rates).encode())
    found = (f"{rate:.0%} with {encoder.address}" for rate, encoder in zip(rates, encoders, strict=True))
    log.info("The CER of a small trial head is %s.", ", and ".join(found))
    return second if rates[1] < _WINNING_SHARE * rates[0] else first


def chosen_values(config: Config) -> dict[str, Any]:
    """For the workers of a cluster, which take the chief's choice."""
    return {name: config.given[name] for name in _CHOSEN if name in config.given and config.transfer.choose_encoder}


def with_values(config: Config, values: dict[str, Any]) -> Config:
    if not values:
        return config
    given = {**values, **config.given}
    if config.counts_hours:
        given.pop("epochs", None)
    if "train_batch_size" in config.given and "train_batch_seconds" not in config.given:
        given.pop("train_batch_seconds", None)
    filled = Config.from_checked(given)
    return dataclasses.replace(filled, data=config.data)  # which has --auto_input_dataset resolved


def _stored_choice(folder: Path) -> dict[str, Any]:
    path = runlog.path_of(folder, runlog.CONFIG_FILE)
    stored = read_yaml(path, options_by_name(Config.sections().values())) if path.is_file() else {}
    return {name: stored[name] for name in _CHOSEN if name in stored} if stored.get("choose_encoder") else {}


def _measure(listings: Sequence[Listing]) -> _Speech:
    """The corpus check finds these clips in its cache afterwards, and says what is wrong if none is usable."""
    train_s, other_s, digest = 0.0, 0.0, hashlib.sha256()
    for listing in listings:
        probes = console.progress(probe_clips(listing.samples, 16000), "Measuring the clips", len(listing.samples))
        for sample, probe in probes:
            if isinstance(probe, Probe) and listing.role == "train":
                train_s += probe.num_samples / 16000
                digest.update(f"{probe.content_id} {sample.transcript}\n".encode())
            elif isinstance(probe, Probe):
                other_s += probe.num_samples / 16000
    return _Speech(train_s or 1.0, other_s, digest.hexdigest())
