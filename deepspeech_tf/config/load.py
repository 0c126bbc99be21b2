"""Defaults < YAML < typed flags: the options of one command, and saving them with a run."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml

from deepspeech_tf import files
from deepspeech_tf.config import schema
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.config.option import Option, options_by_name, options_of
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError, nearest

S = TypeVar("S")

FORMAT_VERSION = 1


def build_section(section: type[S], values: Mapping[str, Any]) -> S:
    """The section with those of `values` that belong to it, and defaults for the rest."""
    return section(**{each.name: values[each.name] for each in options_of(section) if each.name in values})


@dataclass(frozen=True)
class Config:
    """All that `train` can be told. `given` holds what the user set, by flag or YAML."""

    general: schema.GeneralOptions
    data: schema.DataOptions
    text: schema.TextOptions
    features: schema.FeatureOptions
    model: schema.ModelOptions
    dropout: schema.DropoutOptions
    training: schema.TrainingOptions
    checkpoints: schema.CheckpointOptions
    saving: schema.SavingOptions
    transfer: schema.TransferOptions
    devices: schema.DeviceOptions
    testing: schema.TestOptions
    decoding: schema.DecodingOptions
    export: ExportOptions
    inherited: schema.InheritedOptions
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
        return cls(**{name: build_section(kind, given) for name, kind in cls.sections().items()}, given=given)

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
        """Every option that has an effect, in a form that `--config` takes from any folder."""
        values: dict[str, Any] = {"format_version": FORMAT_VERSION}
        for name, section in self.sections().items():
            for each in options_of(section):
                value = getattr(getattr(self, name), each.name)
                if each.no_effect or each.name == "config" or value in ("", None):
                    continue
                if each.kind is tuple:
                    value = [os.path.abspath(item) if each.path else item for item in value]
                elif each.path and value:
                    value = os.path.abspath(value)
                values[each.name] = value
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def data_home() -> Path:
    """Where DeepSpeech keeps checkpoints and summaries unless told otherwise."""
    return files.user_folder("XDG_DATA_HOME", ".local/share") / "deepspeech"


def with_yaml(typed: Mapping[str, Any], known: Mapping[str, Option], can_train: bool) -> dict[str, Any]:
    """The typed values over those of their --config file. Those that will do nothing are announced."""
    given = {**(read_yaml(typed["config"], known) if typed.get("config") else {}), **typed}
    if typed.get("checkpoint_dir"):  # it must beat the file's more specific folders too
        trains = can_train and (given.get("train_files") or given.get("auto_input_dataset"))
        for name in {"save_checkpoint_dir", *(() if trains else ("load_checkpoint_dir",))} - typed.keys():
            given.pop(name, None)
        if given.get("save_checkpoint_dir") and given.get("load_checkpoint_dir"):
            log.warning("--checkpoint_dir has no effect beside both --load_checkpoint_dir and --save_checkpoint_dir.")
    for name in given:
        if known[name].no_effect:
            log.warning("--%s has no effect here: %s", name, known[name].help)
    return given


def unknown_option(name: str, known: Mapping[str, Option], prefix: str = "") -> str:
    guess = nearest(name.replace("-", "_"), known)
    hint = f"Did you mean {prefix}{guess}?" if guess else "--help lists the options."
    return f"{prefix}{name} is not an option. {hint}"


def read_yaml(path: str | Path, known: Mapping[str, Option]) -> dict[str, Any]:
    """The checked values of a YAML file of options.

    Scalars are converted by each option's type, never by YAML's guess, which makes text of `1e-4`
    and a boolean of the language code `no`.
    """
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, node in _entries(path):
        line = key.start_mark.line + 1
        place, name = f"{path}, line {line}:", str(key.value).removeprefix("--")
        if name == "format_version":
            if node.value != str(FORMAT_VERSION):
                raise UserError(f"{place} this file is from a newer deepspeech-tf. Upgrade to read it.")
            continue
        if name == "config":
            raise UserError(f"{place} one config file cannot name another. Copy its options in.")
        if name not in known:
            raise UserError(f"{place} {unknown_option(name, known)}")
        name = known[name].name
        if name in lines:
            raise UserError(f"{place} {name} is already set on line {lines[name]}. Keep one of them.")
        lines[name] = line
        if node.tag.endswith(":null"):
            continue
        raw = [item.value for item in node.value] if isinstance(node, yaml.SequenceNode) else node.value
        values[name] = known[name].checked(raw, f"{place} {name}")
    return values


def _entries(path: str | Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        root = yaml.compose(files.read_text(path).replace("\u00a0", " "), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f'{path}, line {line}: not valid YAML ({error.problem}). Write one "name: value" a line.'
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise UserError(f'{path} is not a YAML file of options. Write one "name: value" a line.') from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f'{path}, line {root.start_mark.line + 1}: expected "name: value", one a line.')
    return root.value
