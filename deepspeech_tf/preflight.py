"""The checks that need no TensorFlow, so that a slip in a command is caught at once."""

import dataclasses
import logging
import os
from typing import Any

from deepspeech_tf import files
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import input_paths, options_by_name, options_of
from deepspeech_tf.console import is_recipe_flag, log
from deepspeech_tf.data import augment
from deepspeech_tf.data.audio import reading
from deepspeech_tf.data.features import EXTRACTORS
from deepspeech_tf.data.manifests.listing import Listing, read_listings
from deepspeech_tf.data.manifests.split import with_auto_split
from deepspeech_tf.errors import UserError
from deepspeech_tf.models.families import FAMILIES

# Flags that act only together with another.
_NEEDS = {
    "early_stop": "dev_files",
    "es_epochs": "early_stop",
    "reduce_lr_on_plateau": "dev_files",
    "plateau_epochs": "reduce_lr_on_plateau",
    "plateau_reduction": "reduce_lr_on_plateau",
    "freeze_epochs": "freeze_source_layers",
    "test_output_file": "test_files",
    "dev_files": "train_files",
    "metrics_files": "train_files",
    "average_best": "dev_files",
    "best_by": "dev_files",
    "scorer_text": "dev_files",
}
_NEEDS_CHOICE = {
    "weight_decay": ("optimizer", ("adamw", "novograd", "muon")),
    "decay_power": ("lr_schedule", ("polynomial",)),
    "final_learning_rate": ("lr_schedule", ("cosine", "polynomial")),
}


def check(config: Config) -> tuple[Config, list[Listing]]:
    """The config with --auto_input_dataset resolved, and the rows of the sets that will be used."""
    files.protect_inputs(input_paths(config.given, options_by_name(Config.sections().values())))
    data = with_auto_split(config.data)
    files.protect_inputs([*data.train_files, *data.dev_files, *data.test_files])
    _warn_of_idle_flags(dataclasses.replace(config, data=data))
    if not data.train_files:
        data = dataclasses.replace(data, dev_files=(), metrics_files=())
    if not (data.train_files or data.test_files or config.export.export_dir or config.testing.one_shot_infer):
        raise UserError("There is nothing to do. Pass --train_files, --test_files or --export_dir; see --help.")
    if data.train_files:
        flag = "save_checkpoint_dir" if config.checkpoints.save_checkpoint_dir else "checkpoint_dir"
        if config.save_dir.is_file():
            raise UserError(
                f"--{flag} {config.save_dir} is a file. To start from a model file, pass it as "
                "--load_checkpoint_dir, with a folder as --save_checkpoint_dir."
            )
        files.require_writable(config.save_dir, flag, folder=True)
        for path in config.decoding.scorer_text:
            if not os.path.isfile(path):
                raise UserError(f"--scorer_text: {path} is not a file. Check the path.")
        augment.check(config.augmentation, config.features)
        if config.checkpoints.load_evaluate == "best" and not data.dev_files:
            raise UserError("--load_evaluate best needs --dev_files to choose the best by. Add them, or leave it out.")
        if config.training.summary_dir:
            files.require_writable(config.training.summary_dir, "summary_dir", folder=True)
    if config.testing.one_shot_infer:
        reading.require_audio(config.testing.one_shot_infer)
    listings = read_listings(data, config.text)
    _check_output_files(config.testing.test_output_file, data.skipped_clips_file, listings)
    return dataclasses.replace(config, data=data), listings


def _check_output_files(results: str, skipped: str, listings: list[Listing]) -> None:
    if os.path.isfile(results) or os.path.isfile(skipped):  # else no clip can be in the way
        outputs = {os.path.basename(os.path.realpath(path)) for path in (results, skipped) if path}
        clips = (sample.path for listing in listings for sample in listing.samples)
        files.protect_inputs(path for path in clips if os.path.basename(path) in outputs)
    if results:
        files.require_writable(results, "test_output_file", folder=False, kind=files.TEST_RESULTS)
    if skipped:
        files.require_writable(skipped, "skipped_clips_file", folder=False, kind=files.SKIPPED_CLIPS)
    if results and os.path.realpath(results) == os.path.realpath(skipped) and not files.is_stream(results):
        raise UserError(f"--test_output_file and --skipped_clips_file both name {results}. Give each its own file.")


def _set_by_user(config: Config) -> dict[str, Any]:
    """The options that differ from their defaults, by a flag or the user's own YAML file."""
    known = options_by_name(Config.sections().values())
    changed = {name: value for name, value in config.given.items() if name in known and value != known[name].default}
    return {name: value for name, value in changed.items() if not is_recipe_flag(name)}


def check_network(config: Config) -> None:
    """Once it is known, which may take opening a checkpoint."""
    extractor = config.features.extractor
    idle = {name for family in FAMILIES.values() for name in family.flags()}
    idle |= {name for kind in EXTRACTORS.values() for name in kind.flags}
    idle -= {*config.model.family.flags(), *extractor.flags}
    typed = [f"--{name}" for name in _set_by_user(config) if name in idle]
    if typed:
        log.warning("No effect on --model %s with %s: %s.", config.model.model, extractor.name, ", ".join(typed))


def _warn_of_idle_flags(config: Config) -> None:
    typed = _set_by_user(config)
    values = {name: value for section in Config.sections() for name, value in vars(getattr(config, section)).items()}
    needs = dict(_NEEDS)
    if not config.data.train_files:
        sections = (
            config.training,
            config.optimizer,
            config.augmentation,
            config.dropout,
            config.saving,
            config.transfer,
        )
        needs |= {each.name: "train_files" for section in sections for each in options_of(type(section))}
    idle: dict[str, list[str]] = {}
    for name, needed in needs.items():
        if name in typed and not values[needed]:
            idle.setdefault(needed, []).append(f"--{name}")
    for needed, names in idle.items():
        log.warning("No effect without --%s: %s.", needed, ", ".join(names))
    for name, (other, choices) in _NEEDS_CHOICE.items():
        if name in typed and values[other] not in choices:
            log.warning("--%s has no effect without --%s %s.", name, other, " or ".join(choices))
    if "train_hours" in typed and "epochs" in config.given:
        level = logging.INFO if config.general.config else logging.WARNING  # a file's hours are meant to be overridden
        log.log(level, "--train_hours has no effect beside --epochs.")
    if config.training.train_batch_seconds and "train_batch_size" in typed:
        log.warning("--train_batch_size has no effect beside --train_batch_seconds.")
