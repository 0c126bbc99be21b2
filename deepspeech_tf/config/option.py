"""What an option is: a typed dataclass field, from which its flag, YAML key and help all derive."""

import dataclasses
import math
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from deepspeech_tf.errors import UserError, nearest

S = TypeVar("S")

AUTO = -1
BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}
# A file that any other path option names is an input, which no output may replace.
_OUTPUT_FILES = ("output", "test_output_file", "skipped_clips_file", "feature_cache")


@dataclass(frozen=True)
class Option:
    name: str
    kind: type  # bool, int, float, str, or tuple for a list of strings
    default: Any
    help: str
    choices: Sequence[str] = ()
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    below: float | None = None
    auto: bool = False  # a number that may be "auto", which becomes AUTO
    path: bool = False  # "~" is expanded
    joined_by: str | None = None  # for text that is a list, such as "0,2": what joins the values of a repeated flag
    aliases: Sequence[str] = ()
    no_effect: bool = False  # accepted for old commands' sake; `help` says why it does nothing

    def convert(self, raw: Any) -> Any:
        """Text from a flag or YAML, or a Python value -> the checked value. Raises ValueError."""
        if self.kind is tuple:
            items = raw if isinstance(raw, list | tuple) else [raw]
            return tuple(part for item in items for part in self._split(self._text(item)))
        text = self._text(raw)
        if self.kind is bool:
            if text.lower() not in BOOLEAN_WORDS:
                raise ValueError(f'must be true or false, not "{text}"')
            return BOOLEAN_WORDS[text.lower()]
        if self.auto and text.lower() == "auto":
            return AUTO
        if self.kind is not str:
            return self._number(text)
        if self.choices:
            if text.lower() not in self.choices:
                guess = nearest(text, self.choices)
                hint = f' Did you mean "{guess}"?' if guess else ""
                raise ValueError(f'must be one of {", ".join(self.choices)}, not "{text}".{hint}')
            return text.lower()
        if self.path and (variable := re.search(r"\$\{?[A-Za-z_]\w*\}?", text)) and not os.path.exists(text):
            raise ValueError(f"holds {variable[0]}, and only a shell fills in variables. Write the path, or use ~/")
        return os.path.expanduser(text) if self.path else text

    @staticmethod
    def _text(raw: Any) -> str:
        if isinstance(raw, list | tuple | dict):
            raise ValueError("takes a single value")
        return str(raw).strip()

    def _split(self, text: str) -> list[str]:
        if not self.path:
            return [text] if text else []
        # A comma or space separates files, unless it is part of a real file's name.
        pieces = [text] if os.path.exists(os.path.expanduser(text)) else text.split(",")
        paths = []
        for piece in filter(None, (piece.strip() for piece in pieces)):
            whole, words = os.path.expanduser(piece), [os.path.expanduser(word) for word in piece.split()]
            paths += words if not os.path.exists(whole) and all(map(os.path.exists, words)) else [whole]
        return paths

    def _number(self, text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            hint = " (write decimals with a point, and no thousands separator)" if "," in text else ""
            raise ValueError(f'must be a number, not "{text}"{hint}') from None
        if not math.isfinite(number) or (self.kind is int and not number.is_integer()):
            raise ValueError(f'must be a {"whole" if self.kind is int else "finite"} number, not "{text}"')
        if self.kind is int and abs(number) >= 2**31:
            raise ValueError(f"is too large: {text}")
        if (
            (self.minimum is not None and number < self.minimum)
            or (self.maximum is not None and number > self.maximum)
            or (self.above is not None and number <= self.above)
            or (self.below is not None and number >= self.below)
        ):
            raise ValueError(f"must be {self.range}, not {text}")
        return self.kind(number)

    @property
    def range(self) -> str:
        """The allowed values in words, or "" if any will do."""
        if self.choices:
            return ", ".join(self.choices)
        bounds = {"at least": self.minimum, "above": self.above, "at most": self.maximum, "below": self.below}
        return " and ".join(f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None)

    def checked(self, raw: Any, place: str) -> Any:
        """Like `convert`, with a failure worded for the user. `place` is how they named the option."""
        try:
            return self.convert(raw)
        except ValueError as error:
            raise UserError(f"{place} {error}{'' if str(error)[-1] in '.?' else '.'}") from None


def option(default: Any, help: str, **rules: Any) -> Any:
    """A field of an options dataclass. `rules` are the further fields of `Option`."""
    return dataclasses.field(default=default, metadata={"help": help, **rules})


def options_of(section: type) -> tuple[Option, ...]:
    options = []
    for field in dataclasses.fields(section):
        kind: Any = field.type
        if isinstance(kind, types.UnionType):  # `float | None`
            kind = typing.get_args(kind)[0]
        options.append(Option(field.name, typing.get_origin(kind) or kind, field.default, **field.metadata))
    return tuple(options)


def build_section(section: type[S], values: Mapping[str, Any]) -> S:
    """The section with those of `values` that belong to it, and defaults for the rest."""
    return section(**{each.name: values[each.name] for each in options_of(section) if each.name in values})


def options_by_name(sections: Iterable[type]) -> dict[str, Option]:
    """Every option of the sections, under its name and under each alias."""
    return {name: each for section in sections for each in options_of(section) for name in (each.name, *each.aliases)}


def input_paths(values: Mapping[str, Any], known: Mapping[str, Option]) -> list[str]:
    """The paths among these option values that a command reads."""
    paths: list[str] = []
    for name, value in values.items():
        if name in known and known[name].path and name not in _OUTPUT_FILES:
            paths += value if known[name].kind is tuple else [value]
    return paths


def unknown_option(name: str, known: Mapping[str, Option], prefix: str = "") -> str:
    guess = nearest(name.replace("-", "_"), known)
    hint = f"Did you mean {prefix}{guess}?" if guess else "--help lists the options."
    return f"{prefix}{name} is not an option. {hint}"
