"""One trial as a `train` process of its own, so that its device, its memory and its crash are its own too."""

import errno
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deepspeech_tf.checkpoints import runlog
from deepspeech_tf.devices.machine import python_path
from deepspeech_tf.errors import Interrupted, UserError, explain_os_error
from deepspeech_tf.training.signals import StopRequests

OPTIONS_FILE = "options.yaml"
LOG_FILE = "train.log"
_POLL_S = 0.2
# Runs deepspeech-tf until standard input closes, which it does when the search ends, even by SIGKILL.
_CHILD_PROGRAM = """
import os, runpy, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
runpy.run_module("deepspeech_tf", run_name="__main__")
"""

Events = list[dict[str, Any]]


def events_in(folder: Path) -> Events:
    return runlog.read_run(folder).entries if (folder / runlog.METRICS_FILE).exists() else []


def has_reached(events: Events, epoch: int | None) -> bool:
    """Is the run over, or is that epoch done?"""
    return any(each["event"] == "stop" or _is_epoch(each, epoch) for each in events)


def train(folder: Path, pause_after: int | None, watch: Callable[[Events, str], None]) -> str:
    """Start or resume the run that the folder's options describe. Returns why it failed, or "".

    A pause is an interruption like any other, so the run keeps the schedule of its full length and resumes exactly.
    `watch` is given the run's events and this process's output whenever there is more.
    """
    log_path = folder / LOG_FILE
    command = [sys.executable, "-P", "-c", _CHILD_PROGRAM, "train", "--config", str(folder / OPTIONS_FILE)]
    environment = {**os.environ, "PYTHONPATH": python_path(), "PYTHONIOENCODING": "utf-8"}
    with log_path.open("ab") as sink, log_path.open(encoding="utf-8", errors="replace") as source:
        source.read()
        output, events, paused = "", events_in(folder), False
        with (
            StopRequests() as stop,
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=sink, stderr=sink, env=environment) as child,
        ):
            try:
                running = True
                while running:
                    time.sleep(_POLL_S)
                    running = child.poll() is None
                    stop.check()
                    # Every epoch ends with a line. What follows a pause only says how to resume.
                    if not paused and (more := source.read()):
                        output, events = output + more, events_in(folder)
                        watch(events, output)
                    if pause_after and not paused and any(_is_epoch(each, pause_after) for each in events):
                        child.terminate()
                        paused = True
            except Interrupted:
                child.terminate()
                child.wait()  # while it saves
                raise
            finally:
                child.kill()
    return "" if has_reached(events_in(folder), pause_after) else _failure(child.returncode, output, folder)


def _is_epoch(event: dict[str, Any], epoch: int | None) -> bool:
    return event["event"] == "epoch" and event["epoch"] == epoch


def _failure(code: int, output: str, folder: Path) -> str:
    """Raises if the cause is not the trial's own, so that it is not held against it."""
    if -code in (signal.SIGINT, signal.SIGTERM):
        raise Interrupted(-code, "The trial was told to stop. The same command resumes the search.")
    for number in (errno.ENOSPC, errno.EDQUOT):
        if os.strerror(number) in output[-1000:]:
            cause = explain_os_error(OSError(number, os.strerror(number), str(folder)))
            raise UserError(f"{cause} Then the same command resumes the search.")
    if code == -9:
        return "The system killed it, most likely because memory ran out."
    if code < 0:
        return f"It crashed: {signal.strsignal(-code)}."
    if code == 2 and "\nError: " in f"\n{output}":
        return f"\n{output}".rpartition("\nError: ")[2].strip()
    return output.strip().rpartition("\n")[2] or f"It ended with exit code {code}."
