"""What every command shares: help, options, notices and exit codes."""

import contextlib
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from deepspeech_tf import __version__, console, files
from deepspeech_tf.cli import caches, flags
from deepspeech_tf.config import reference
from deepspeech_tf.config.general import GeneralOptions
from deepspeech_tf.config.option import build_section, input_paths, options_by_name
from deepspeech_tf.config.yaml_file import with_yaml
from deepspeech_tf.console import log
from deepspeech_tf.errors import Interrupted, UserError, explain_os_error
from deepspeech_tf.installation import not_installed

if TYPE_CHECKING:
    from deepspeech_tf.config.load import Config

S = TypeVar("S")


def _config_class() -> type["Config"]:
    """Imported late, since it needs NumPy, and `doctor` must start when that is broken."""
    from deepspeech_tf.config.load import Config

    return Config


def show_result(result: str) -> None:
    try:
        print(result, flush=True)
    except BrokenPipeError:  # whoever read the results has gone, but there may be files still to write
        console.discard(sys.stdout)


@dataclass(frozen=True)
class Invocation:
    """What the user gave a command: checked option values, and arguments."""

    given: dict[str, Any]
    arguments: list[str]

    def section(self, section: type[S]) -> S:
        return build_section(section, self.given)

    def config(self) -> "Config":
        return _config_class().from_checked(self.given)


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    sections: Sequence[type]
    action: Callable[[Invocation], int | None]  # may return an exit code
    arguments: str = ""  # as shown in the usage line; empty if it takes none
    unused: Sequence[str] = ()  # options in those sections that this command has no use for
    takes_train_flags: bool = False  # so that one set of flags, or one YAML file, serves several commands

    @property
    def all_sections(self) -> list[type]:
        return list(dict.fromkeys([*self.sections, GeneralOptions]))

    def help(self) -> str:
        usage = f"Usage: deepspeech-tf {self.name} [flags] {self.arguments}".rstrip()
        return f"{usage}\n\n{self.summary}\n{reference.help_text(self.all_sections, self.unused)}"

    def parse(self, words: Sequence[str]) -> Invocation:
        own = options_by_name(self.all_sections)
        known = {**options_by_name(_config_class().sections().values() if self.takes_train_flags else ()), **own}
        own = {name: each for name, each in own.items() if name not in self.unused}
        typed, arguments = flags.parse(words, known, bool(self.arguments))
        console.configure(typed.get("log_level", 1))
        given = with_yaml(typed, known, can_train="train_files" in own)
        files.protect_inputs([*input_paths(given, known), *arguments])
        general = build_section(GeneralOptions, given)
        console.configure(general.log_level, general.show_progressbar)
        unused = [
            f"--{name}"
            for name, value in given.items()
            if name not in own and not known[name].no_effect and (name in typed or value != known[name].default)
            if name in typed or not console.is_recipe_flag(name)
        ]
        if unused:
            log.warning("No effect on %s, which has no use for them: %s.", self.name, ", ".join(unused))
        return Invocation({name: value for name, value in given.items() if name in own}, arguments)

    def run(self, words: Sequence[str]) -> int:
        """Exit codes: 0 done, 2 the user can fix it. A bug keeps its traceback, and Python's code 1."""
        console.configure(log_level=1)
        try:
            if {"--help", "-h", "-help", "--helpfull", "--helpshort"} & set(words):
                print(self.help(), flush=True)
                return 0
            if "--version" in words:
                print(f"deepspeech-tf {__version__}")
                return 0
            with contextlib.redirect_stdout(console.EscapedStream(sys.stdout)):
                invocation = self.parse(words)
                caches.move_if_unwritable()
                code = self.action(invocation) or 0
            sys.stdout.flush()
            return code
        except UserError as error:
            log.error("%s", error)
            return 2
        except ModuleNotFoundError as error:
            log.error("%s", not_installed(error))
            return 2
        except BrokenPipeError:
            console.discard(sys.stdout)
            return 1
        except OSError as error:
            log.error("%s", explain_os_error(error))
            return 2
        except (KeyboardInterrupt, Interrupted) as stop:
            # End by the signal itself, so that a calling shell loop or scheduler sees what happened.
            number = stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT
            log.warning("%s", str(stop) or "Interrupted.")
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            return 1
        finally:
            files.forget_inputs()
