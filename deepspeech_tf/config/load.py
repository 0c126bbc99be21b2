"""Defaults < YAML < typed flags: the options of one command, and saving them with a run."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from deepspeech_tf import files
from deepspeech_tf.config.augmentation import AugmentationOptions
from deepspeech_tf.config.checkpoints import CheckpointOptions, SavingOptions, TransferOptions
from deepspeech_tf.config.cluster import ClusterOptions
from deepspeech_tf.config.data import DataOptions, TextOptions
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.general import GeneralOptions
from deepspeech_tf.config.inference import DecodingOptions, TestOptions
from deepspeech_tf.config.inherited import InheritedOptions
from deepspeech_tf.config.models import DropoutOptions, ModelOptions, model_defaults
from deepspeech_tf.config.option import AUTO, build_section, options_by_name, options_of, unknown_option
from deepspeech_tf.config.training import OptimizerOptions, TrainingOptions
from deepspeech_tf.config.yaml_file import FORMAT_VERSION, with_yaml
from deepspeech_tf.errors import UserError


def with_model_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    return {**model_defaults(values.get("model", ModelOptions.model)), **values}


@dataclass(frozen=True)
class Config:
    """All that `train` can be told. `given` holds what the user set, by flag or YAML."""

    general: GeneralOptions
    data: DataOptions
    text: TextOptions
    features: FeatureOptions
    model: ModelOptions
    dropout: DropoutOptions
    augmentation: AugmentationOptions
    training: TrainingOptions
    optimizer: OptimizerOptions
    checkpoints: CheckpointOptions
    saving: SavingOptions
    transfer: TransferOptions
    devices: DeviceOptions
    cluster: ClusterOptions
    testing: TestOptions
    decoding: DecodingOptions
    export: ExportOptions
    inherited: InheritedOptions
    given: Mapping[str, Any]

    @classmethod
    def sections(cls) -> dict[str, Any]:
        return {field.name: field.type for field in dataclasses.fields(cls) if field.name != "given"}

    @classmethod
    def of(cls, **raw: Any) -> "Config":
        """From option names and values, which are checked as flags would be."""
        known = options_by_name(cls.sections().values())
        given = {}
        for name, value in raw.items():
            if name not in known:
                raise UserError(unknown_option(name, known))
            if value is not None:
                given[known[name].name] = known[name].checked(value, name)
        return cls.from_checked(with_yaml(given, known, can_train=True))

    @classmethod
    def from_checked(cls, given: Mapping[str, Any]) -> "Config":
        values = with_model_defaults(given)
        return cls(**{name: build_section(kind, values) for name, kind in cls.sections().items()}, given=given)

    def for_model(self, model: ModelOptions, features: FeatureOptions) -> "Config":
        """With the network that a checkpoint turned out to hold, and that network's defaults."""
        dropout = build_section(DropoutOptions, with_model_defaults({**self.given, "model": model.model}))
        return dataclasses.replace(self, model=model, features=features, dropout=dropout)

    @property
    def counts_hours(self) -> bool:
        """Do the epochs follow from --train_hours, once the corpus is known?"""
        return bool(self.training.train_hours) and "epochs" not in self.given

    @property
    def save_dir(self) -> Path:
        typed = self.checkpoints.save_checkpoint_dir or self.checkpoints.checkpoint_dir
        return Path(typed) if typed else data_home() / "checkpoints"

    @property
    def load_dir(self) -> Path:
        return Path(self.checkpoints.load_checkpoint_dir or self.checkpoints.checkpoint_dir or self.save_dir)

    @property
    def loads_elsewhere(self) -> bool:
        return self.load_dir.resolve() != self.save_dir.resolve()

    def to_yaml(self) -> str:
        """Every option that has an effect, in a form that `--config` takes. Path options are made absolute."""
        values: dict[str, Any] = {"format_version": FORMAT_VERSION}
        for name, section in self.sections().items():
            for each in options_of(section):
                value = getattr(getattr(self, name), each.name)
                if each.no_effect or each.name == "config" or value in ("", None):
                    continue
                if each.kind is tuple:
                    value = [os.path.abspath(item) if each.path else item for item in value]
                elif each.path and value and not value.startswith("hf://"):
                    value = os.path.abspath(value)
                values[each.name] = "auto" if each.auto and value == AUTO else value
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def data_home() -> Path:
    """Where DeepSpeech keeps checkpoints and summaries unless told otherwise."""
    return files.user_folder("XDG_DATA_HOME", ".local/share") / "deepspeech"
