"""Command-line words -> checked option values, through absl flags made from the schema.

absl alone ignores stray words, so that `--train_cudnn False` turns cuDNN on. Here every word must
be a flag, a flag's value, or an argument that the command takes.
"""

import os
import re
import shlex
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from deepspeech_tf import files
from deepspeech_tf.config.option import BOOLEAN_WORDS, Option, unknown_option
from deepspeech_tf.errors import UserError, nearest

_PASTED_DASH = re.compile("^-*[\u2010-\u2015\u2212\ufe58\ufe63\uff0d][-\u2010-\u2015\u2212]*")
_FLAG = re.compile(r"--?([A-Za-z_][^=]*)(?:=(.*))?", re.DOTALL)
_COMMENT = re.compile(r"""((?<!\w)(?:"[^"]*"|'[^']*'))|\s+#(?!\d).*""")  # outside quotes, and not as in "run #2"
_MAX_FLAGFILES = 100


class _Parser(flags.ArgumentParser):
    def __init__(self, option: Option) -> None:
        self.option = option

    def parse(self, argument: Any) -> Any:
        return self.option.checked(argument, f"--{self.option.name}")


def _define(known: Mapping[str, Option]) -> flags.FlagValues:
    values = flags.FlagValues()
    for name, option in known.items():
        if name == option.name:
            define = flags.DEFINE_multi if option.kind is tuple or option.joined_by is not None else flags.DEFINE
            define(
                parser=_Parser(option),
                serializer=flags.ArgumentSerializer(),
                name=name,
                default=None,
                help=option.help,
                flag_values=values,
            )
    return values


def parse(words: Sequence[str], known: Mapping[str, Option], takes_arguments: bool) -> tuple[dict[str, Any], list[str]]:
    """The values of the flags that were typed, and the arguments."""
    pairs, arguments = _pair_up(words, known, takes_arguments)
    values = _define(known)
    values(["", *(f"--{name}={value}" for name, value in pairs)])
    typed = {name: values[name].value for name in values if values[name].present}
    for name, value in typed.items():
        if known[name].kind is tuple:
            typed[name] = tuple(item for items in value for item in items)
        elif (separator := known[name].joined_by) is not None:
            typed[name] = separator.join(filter(None, value))
    return typed, arguments


def _pair_up(
    words: Sequence[str], known: Mapping[str, Option], takes_arguments: bool
) -> tuple[list[tuple[str, str]], list[str]]:
    pairs: list[tuple[str, str]] = []
    arguments: list[str] = []
    rest = deque(words)
    flagfiles = 0

    def value_follows() -> bool:
        return bool(rest) and rest[0] != "--" and not (_FLAG.fullmatch(rest[0]) or _is_mangled(rest[0], known))

    while rest:
        word = rest.popleft()
        if word == "--" and takes_arguments:
            return pairs, [*arguments, *rest]
        if not (match := _FLAG.fullmatch(word)):
            if not takes_arguments or _is_mangled(word, known):
                raise UserError(_stray(word, known, pairs[-1][0] if pairs else None))
            arguments.append(word)
            continue
        name, value = match.groups()
        if name == "flagfile":
            flagfiles += 1
            if flagfiles > _MAX_FLAGFILES:
                raise UserError("--flagfile: these files name each other in a circle. Remove one such line.")
            if value is None and not value_follows():
                raise UserError("--flagfile needs a file.")
            rest.extendleft(reversed(_flagfile_words(value or rest.popleft())))
            continue
        negated = known.get(name[2:]) if name.startswith("no") and name not in known else None
        if negated and negated.kind is bool:
            if value is not None:
                raise UserError(f"--{name} takes no value. Write --{name} or --{negated.name}={value}.")
            name, value = negated.name, "false"
        if name not in known:
            raise UserError(_unknown(name, known))
        option = known[name]
        if value is None and option.kind is bool:
            value = rest.popleft() if rest and rest[0].lower() in BOOLEAN_WORDS else "true"
        elif value is None:
            if not (value_follows() or (option.path and rest and rest[0] == name)):  # a folder named after its flag
                raise UserError(f"--{name} needs a value. {option.help}")
            value = rest.popleft()
        pairs.append((option.name, value))
        while option.kind is tuple and not takes_arguments and value_follows():  # Coqui's lists
            pairs.append((option.name, rest.popleft()))
    return pairs, arguments


def _is_mangled(word: str, known: Mapping[str, Option]) -> bool:
    """Is this a flag with the wrong dashes, or none?"""
    bare = word.strip().lstrip("-").partition("=")[0]
    return not os.path.exists(word) and bool(_PASTED_DASH.match(word) or ("_" in bare and bare in known))


def _unknown(name: str, known: Mapping[str, Option]) -> str:
    if name.split()[0] in known:
        return (
            f'"--{name}" arrived as one word: it is in quotes, or its space is a pasted non-breaking one. '
            f"Type it again as --{' '.join(name.split())}"
        )
    return unknown_option(name, known, "--")


def _stray(word: str, known: Mapping[str, Option], previous: str | None) -> str:
    bare = _PASTED_DASH.sub("", word.strip()).lstrip("-").partition("=")[0]
    guess = bare if bare in known else nearest(bare, known)
    if _PASTED_DASH.match(word):
        return f'"{word}" starts with a long dash, as pasted from a web page. Type --{guess or bare}'
    if not word.strip():
        return "There is an empty word among the flags. Remove any space after a \\ at the end of a line."
    if bare in known:
        return f'"{word}" is not a flag. Did you mean --{bare}?'
    if previous and known[previous].kind is bool:
        return f'Stray word "{word}" after --{previous}, which takes true, false or nothing.'
    where = f" after the value of --{previous}" if previous else ""
    hint = f"Did you mean --{guess}?" if guess else "Flags start with --, and a value with spaces needs quotes."
    return f'Stray word "{word}"{where}. {hint}'


def _flagfile_words(path: str) -> list[str]:
    words = []
    files.protect_inputs([os.path.expanduser(path)])
    for number, line in enumerate(files.read_text(os.path.expanduser(path)).split("\n"), 1):
        line = re.sub(r"\s\\$", "", line.strip()).rstrip()  # as pasted from a shell script
        if not line or line.startswith(("#", "//")):
            continue
        try:
            line = _COMMENT.sub(lambda match: match[1] or "", line)
            # absl's form, `--name=value`, keeps its spaces without quotes.
            is_one_flag = re.match(r"--?\w+=(?![\"'])", line) and not re.search(r"\s--\w", line)
            words += [line] if is_one_flag else shlex.split(line)
        except ValueError as error:
            raise UserError(f"{path}, line {number}: {error}. Write it as --name=value.") from None
    return words
