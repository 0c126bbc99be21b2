"""YAML files of options, as people type them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from deepspeech_tf import files
from deepspeech_tf.config.option import Option, unknown_option
from deepspeech_tf.errors import UserError

FORMAT_VERSION = 1


def read_yaml(path: str | Path, known: Mapping[str, Option]) -> dict[str, Any]:
    """The checked values of a YAML file of options.

    Scalars are converted by each option's type, never by YAML's guess, which makes text of `1e-4`
    and a boolean of the language code `no`.
    """
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, node in read_entries(path):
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


def read_entries(path: str | Path) -> list[tuple[yaml.Node, yaml.Node]]:
    """The (name, value) nodes of a file's top level, unconverted and with their lines."""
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
