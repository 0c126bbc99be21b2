"""The checks that need no TensorFlow, so that a slip in a command is caught at once."""

import dataclasses

from deepspeech_tf import files
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.models import OWN_OPTIONS
from deepspeech_tf.config.option import options_by_name, options_of
from deepspeech_tf.console import log
from deepspeech_tf.data import augment
from deepspeech_tf.data.audio import reading
from deepspeech_tf.data.manifests.listing import Listing, read_listings
from deepspeech_tf.data.manifests.split import with_auto_split
from deepspeech_tf.errors import UserError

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
}
_NEEDS_CHOICE = {
    "weight_decay": ("optimizer", ("adamw", "novograd", "muon")),
    "decay_power": ("lr_schedule", ("polynomial",)),
    "final_learning_rate": ("lr_schedule", ("cosine", "polynomial")),
}


def check(config: Config) -> tuple[Config, list[Listing]]:
    """The config with --auto_input_dataset resolved, and the rows of the sets that will be used."""
    data = with_auto_split(config.data)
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
        augment.check(config.augmentation, config.features)
        if config.checkpoints.load_evaluate == "best" and not data.dev_files:
            raise UserError("--load_evaluate best needs --dev_files to choose the best by. Add them, or leave it out.")
        if config.training.summary_dir:
            files.require_writable(config.training.summary_dir, "summary_dir", folder=True)
    if config.testing.test_output_file:
        files.require_writable(config.testing.test_output_file, "test_output_file", folder=False)
    if config.testing.one_shot_infer:
        reading.require_audio(config.testing.one_shot_infer)
    return dataclasses.replace(config, data=data), read_listings(data, config.text.normalize_text)


def check_network(config: Config) -> None:
    """Once it is known, which may take opening a checkpoint."""
    known, model = options_by_name(Config.sections().values()), config.model.model
    idle = {name for names in OWN_OPTIONS.values() for name in names} - set(OWN_OPTIONS[model])
    if config.features.feature_type != "logmel":
        idle.add("n_mels")
    typed = [f"--{name}" for name, value in config.given.items() if name in idle and value != known[name].default]
    if typed:
        log.warning("No effect on --model %s with %s: %s.", model, config.features.feature_type, ", ".join(typed))


def _warn_of_idle_flags(config: Config) -> None:
    known = options_by_name(Config.sections().values())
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
        if name in config.given and values[name] != known[name].default and not values[needed]:
            idle.setdefault(needed, []).append(f"--{name}")
    for needed, names in idle.items():
        log.warning("No effect without --%s: %s.", needed, ", ".join(names))
    for name, (other, choices) in _NEEDS_CHOICE.items():
        if values[name] != known[name].default and values[other] not in choices:
            log.warning("--%s has no effect without --%s %s.", name, other, " or ".join(choices))
    if config.training.train_hours and "epochs" in config.given:
        (log.info if config.general.config else log.warning)("--train_hours has no effect beside --epochs.")
    if config.training.train_batch_seconds and config.training.train_batch_size != known["train_batch_size"].default:
        log.warning("--train_batch_size has no effect beside --train_batch_seconds.")
