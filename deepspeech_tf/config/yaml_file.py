"""YAML files of options, as people type them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from deepspeech_tf import console, files, recipes
from deepspeech_tf.config.option import Option, unknown_option
from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError

FORMAT_VERSION = 1
MAX_DEPTH = 20
MAX_VALUES = 20_000  # counting each use of an alias as all that it stands for

_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_PASTED_MARKS = re.compile("[\u200b\u200e\u200f\u2060\ufeff]")
_ESCAPED = re.compile("[\0-\x1f\ud800-\udfff]")
# Typing the first must beat a file's value for the second, which would otherwise take its place.
RIVALS = (
    ("train_hours", "epochs"),
    ("train_batch_size", "train_batch_seconds"),
    ("automatic_mixed_precision", "precision"),
)


def read_yaml(path: str | Path, known: Mapping[str, Option]) -> dict[str, Any]:
    """The checked values of a YAML file of options.

    Scalars are converted by each option's type, never by YAML's guess, which makes text of `1e-4`
    and a boolean of the language code `no`.
    """
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, node in read_entries(path):
        line = key.start_mark.line + 1
        place, name = f"{path}, line {line}:", _PASTED_MARKS.sub("", str(key.value)).removeprefix("--")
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
            if node.value == "~" and known[name].path:
                log.warning('%s in YAML a bare ~ means "not set". For the home folder, write ~/', place)
            continue
        raw = [item.value for item in node.value] if isinstance(node, yaml.SequenceNode) else node.value
        values[name] = known[name].checked(raw, f"{place} {name}")
        if known[name].path and _ESCAPED.search("".join(values[name])):
            raise UserError(f"{place} {name} holds a line break or a \\ escape. Write it on one line, with / only.")
    return values


def read_entries(path: str | Path) -> list[tuple[yaml.Node, yaml.Node]]:
    """The (name, value) nodes of a file's top level, unconverted and with their lines."""
    try:
        content = files.read_text(path).replace("\u00a0", " ")
        _check_limits(content, path)
        root = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f'{path}, line {line}: not valid YAML ({error.problem}). Write one "name: value" a line.'
        ) from None
    except (yaml.YAMLError, ValueError, OverflowError):  # the last two from escapes such as "\UFFFFFFFF"
        raise UserError(f'{path} is not a YAML file of options. Write one "name: value" a line.') from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f'{path}, line {root.start_mark.line + 1}: expected "name: value", one a line.')
    return root.value


def _check_limits(content: str, path: str | Path) -> None:
    """Before any node is built, so that whatever walks the nodes later ends soon."""
    total = 0
    opened: list[tuple[str | None, int]] = []  # each open list or mapping's anchor, and the total before it
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(content, yaml.SafeLoader):
        place = f"{path}, line {event.start_mark.line + 1 if event.start_mark else 1}:"
        if getattr(event, "tag", None) not in (None, *_PLAIN_TAGS):
            raise UserError(
                f"{place} YAML tags (!...) are not read. Write a plain value, in quotes if it starts with !."
            )
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise UserError(f"{place} *{event.anchor} stands for a value that holds itself. Write the value out.")
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.NodeEvent):
            # A long text counts as many values, since an alias would repeat all of it.
            sizes[event.anchor] = 1 + len(getattr(event, "value", "")) // 1000
            total += sizes[event.anchor]
        if len(opened) > MAX_DEPTH:
            raise UserError(f"{place} lists and mappings are nested over {MAX_DEPTH} deep. Is it the right file?")
        if total > MAX_VALUES:
            raise UserError(
                f"{place} the file holds over {MAX_VALUES:,} values, aliases included. Is it the right file?"
            )


def with_yaml(typed: Mapping[str, Any], known: Mapping[str, Option], can_train: bool) -> dict[str, Any]:
    """The typed values over those of their --config file. Those that will do nothing are announced."""
    path = recipes.locate(typed["config"]) if typed.get("config") else None
    from_file = read_yaml(path, known) if path else {}
    given = {**from_file, **typed}
    is_recipe = path is not None and path.parent == Path(recipes.__file__).parent
    # By value, since worker processes are handed the recipe's settings as flags.
    console.set_recipe_flags(name for name, value in from_file.items() if is_recipe and given[name] == value)
    for name, rival in RIVALS:
        if name in typed and rival not in typed:
            given.pop(rival, None)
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
