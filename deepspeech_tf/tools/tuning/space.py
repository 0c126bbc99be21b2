"""The search space: a YAML file that gives each varied option a list of choices, or a range."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import AUTO, Option, options_by_name, unknown_option
from deepspeech_tf.config.yaml_file import FORMAT_VERSION, read_entries
from deepspeech_tf.errors import UserError
from deepspeech_tf.tools.tuning import trial_options

_FORMS = "Write choices as [a, b, c], or a range as {min: a, max: b}, with log: true for a rate."
_LOG = Option("log", bool, False, "")

# For each option, the index of a choice or a number in the range. This is what the algorithms see.
Point = dict[str, float]


@dataclass(frozen=True)
class Dimension:
    name: str
    place: str  # for messages
    values: tuple[Any, ...]  # the choices, or the two ends of a range
    is_range: bool = False
    log: bool = False

    @property
    def is_whole(self) -> bool:
        return isinstance(self.values[0], int)

    @property
    def size(self) -> float:
        if not self.is_range:
            return len(self.values)
        return self.values[1] - self.values[0] + 1 if self.is_whole else math.inf

    def rounded(self, position: float) -> float:
        """Three digits, or as many more as a narrow range needs: further ones only clutter a table."""
        if not self.is_range or self.is_whole:
            return int(position)
        low, high = self.values
        digits = 3 + max(0, int(math.log10(max(abs(low), abs(high)) / (high - low))))
        return min(high, max(low, float(f"{position:.{digits}g}")))

    def value_at(self, position: float) -> Any:
        return position if self.is_range else self.values[int(position)]


Space = Sequence[Dimension]


def values_at(space: Space, point: Point) -> dict[str, Any]:
    return {each.name: each.value_at(point[each.name]) for each in space}


def read_space(path: str) -> list[Dimension]:
    known = options_by_name(Config.sections().values())
    space: dict[str, Dimension] = {}
    for key, node in read_entries(path):
        place, name = _place(path, key), str(key.value).removeprefix("--")
        if name == "format_version":
            if node.value != str(FORMAT_VERSION):
                raise UserError(f"{place} this file is from a newer deepspeech-tf. Upgrade to read it.")
            continue
        if name not in known:
            raise UserError(f"{place} {unknown_option(name, known)}")
        option = known[name]
        if option.name in space:
            raise UserError(f"{place} {name} is already in the search space. Keep one of them.")
        if why := trial_options.why_not_searchable(option):
            raise UserError(f"{place} {name} cannot be searched: {why}")
        if isinstance(node, yaml.SequenceNode):
            space[option.name] = Dimension(option.name, place, _choices(option, node, path))
        elif isinstance(node, yaml.MappingNode):
            space[option.name] = _range(option, node, path, place)
        else:
            raise UserError(f"{place} {name} has nothing to choose from. {_FORMS} A fixed value belongs in --config.")
    if not space:
        raise UserError(f"{path} names no option to vary. Write one a line, such as dropout_rate: [0.1, 0.2].")
    return list(space.values())


def _place(path: str, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}:"


def _value(option: Option, node: yaml.Node, path: str) -> Any:
    place = f"{_place(path, node)} {option.name}"
    if node.tag.endswith(":null"):
        raise UserError(
            f"{place} has an empty value. Write it out{', or [] for none' if option.kind is tuple else ''}."
        )
    raw = [item.value for item in node.value] if isinstance(node, yaml.SequenceNode) else node.value
    value = option.checked(raw, place)
    for named in (value if option.kind is tuple else [value]) if option.path else ():
        if named and not os.path.exists(named):
            raise UserError(f"{place} names {named}, which does not exist. Check the path.")
    return value


def _choices(option: Option, node: yaml.SequenceNode, path: str) -> tuple[Any, ...]:
    values: list[Any] = []
    for item in node.value:
        if option.kind is tuple and not isinstance(item, yaml.SequenceNode):
            # [a, b] might mean both together, as it does in a config file, or either.
            raise UserError(
                f"{_place(path, item)} {option.name} takes a list, so each choice must be one. "
                "Write [[a], [b], [a, b], []], where [] is none."
            )
        if (value := _value(option, item, path)) in values:
            raise UserError(f"{_place(path, item)} {option.name} has the same choice twice. Keep one of them.")
        values.append(value)
    if len(values) < 2:
        raise UserError(f"{_place(path, node)} {option.name} needs two choices or more. Put a fixed value in --config.")
    return tuple(values)


def _range(option: Option, node: yaml.MappingNode, path: str, place: str) -> Dimension:
    name = option.name
    if option.kind not in (int, float):
        raise UserError(f"{place} {name} is not a number, so it has no range. Write its choices as [a, b, c].")
    parts = {}
    for key, part in node.value:
        if key.value not in ("min", "max", "log") or key.value in parts:
            raise UserError(f"{_place(path, key)} a range takes min, max and log, once each. {_FORMS}")
        parts[key.value] = part
    if not {"min", "max"} <= parts.keys():
        raise UserError(f"{place} the range of {name} needs both min and max.")
    low, high = (_value(option, parts[end], path) for end in ("min", "max"))
    log = "log" in parts and _value(_LOG, parts["log"], path)
    if option.auto and AUTO in (low, high):
        raise UserError(f"{place} auto cannot be an end of a range. Write the choices as [a, b, auto].")
    if low >= high:
        raise UserError(f"{place} the max of {name} must be above its min.")
    if log and low <= 0:
        raise UserError(f"{place} with log: true, the min of {name} must be above 0.")
    return Dimension(name, place, (low, high), is_range=True, log=log)


def check_with_base(space: Space, base: Mapping[str, Any]) -> None:
    """Apply the rules that span options. A value passes if it suits the base options or some other searched ones."""
    turns = range(max(len(each.values) for each in space))
    others = [{}, *({each.name: each.values[turn % len(each.values)] for each in space} for turn in turns)]
    if all(faults := [trial_options.fault({**base, **other}) for other in others]) and faults[0] == faults[1]:
        raise UserError(faults[0])  # it is the base options' own
    for each in space:
        for value in each.values:
            faults = [trial_options.fault({**base, **other, each.name: value}) for other in others]
            if all(faults):
                raise UserError(f"{each.place} {faults[0]}")
