"""`deepspeech-tf NAME ...`, and the scripts in bin/."""

import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence

from deepspeech_tf import __version__, console
from deepspeech_tf.cli.run import Command
from deepspeech_tf.devices.machine import keep_freed_memory
from deepspeech_tf.errors import nearest

COMMANDS = (
    "train",
    "evaluate",
    "transcribe",
    "align",
    "export",
    "bundle",
    "check_data",
    "audit",
    "import_corpus",
    "import_cv2",
    "import_librivox",
    "build_scorer",
    "tune",
    "doctor",
    "speed",
    "report",
)


def command(name: str) -> Command:
    return importlib.import_module(f"deepspeech_tf.cli.{name}").COMMAND


def _usage() -> str:
    rows = [f"  {name:<16} {command(name).summary.splitlines()[0]}" for name in COMMANDS]
    return "\n".join(["Usage: deepspeech-tf COMMAND [flags]", "", *rows, "", "Each has its own --help."])


def main(words: Sequence[str] | None = None) -> int:
    name, *rest = list(sys.argv[1:] if words is None else words) or [""]
    # NumPy only does small products here, and its idle threads would spin against TensorFlow's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    keep_freed_memory()
    gc.set_threshold(50_000)  # searching for cycles after every 700 new objects, and at the exit, slows a short command
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # transcripts are in any script
    if name in COMMANDS:
        return command(name).run(rest)
    if name in ("--help", "-h", "help", "--version"):
        print(f"deepspeech-tf {__version__}" if name == "--version" else _usage())
        return 0
    if name:
        guess = nearest(name.removesuffix(".py"), COMMANDS)
        hint = f" Did you mean {guess}?" if guess else ""
        print(console.escaped(f'Error: "{name}" is not a command.{hint}'), file=sys.stderr)
    print(_usage(), file=sys.stderr)
    return 2
