"""--local_workers: start a whole cluster on this machine, watch it, and leave nothing behind."""

import contextlib
import ctypes
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from deepspeech_tf.config.cluster import ASYNCHRONOUS
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import AUTO, options_by_name
from deepspeech_tf.console import duration, log
from deepspeech_tf.devices.machine import python_path, usable_cores
from deepspeech_tf.errors import Interrupted, UserError
from deepspeech_tf.training.distributed import topology
from deepspeech_tf.training.distributed.link import RESUMES, sentence
from deepspeech_tf.training.distributed.shares import cards_for, cores_for

_VARIABLE = "DEEPSPEECH_TF_SUPERVISOR"  # its process id
_POLL_S = 0.1
_GRACE_FOR_CHIEF_S, _GRACE_FOR_OTHERS_S = 20.0, 3.0  # the chief may be saving
_LAST_LINES = 15
_PR_SET_PDEATHSIG = 1


def is_supervised() -> bool:
    return _VARIABLE in os.environ


def end_with_supervisor() -> None:
    """Have the kernel see to it, which works even if that is killed while this is frozen."""
    if is_supervised():
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if str(os.getppid()) != os.environ[_VARIABLE]:
            os._exit(1)


@dataclass
class _Child:
    name: str
    process: subprocess.Popen[bytes]
    output: IO[bytes] | None  # the chief's goes to ours
    frozen_s: float = 0.0

    def is_stopped(self) -> bool:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"
        return False

    def last_lines(self) -> str:
        if self.output is None:
            return ""
        self.output.seek(max(0, self.output.seek(0, os.SEEK_END) - 10_000))
        return "\n".join(
            f"  {line}" for line in self.output.read().decode(errors="replace").splitlines()[-_LAST_LINES:]
        )


def as_flags(given: Mapping[str, Any]) -> list[str]:
    """The command line that gives these options. A --config file's values are among them already."""
    known, words = options_by_name(Config.sections().values()), []
    for name, value in given.items():
        if name == "config" or known[name].no_effect:
            continue
        if not isinstance(value, tuple):
            value = ["auto" if known[name].auto and value == AUTO else value]
        first, *rest = map(str, value or [""])
        words += [f"--{name}={first}", *rest]
    return words


def supervise(config: Config) -> int:
    if sys.platform != "linux":
        raise UserError("--local_workers needs Linux or WSL2. Elsewhere, start each process with its own TF_CONFIG.")
    options, children = config.cluster, list[_Child]()
    extra = 1 + options.parameter_servers if options.wanted == ASYNCHRONOUS else 0
    jobs = topology.roles(options.wanted, options.local_workers + extra, options.parameter_servers)
    cards, cores = cards_for(config.devices, options.local_workers), cores_for(options.local_workers)
    flags = as_flags({**config.given, **({"gpus": "all"} if cards and config.devices.gpus else {})})
    signals: list[int] = []
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, lambda number, _: signals.append(number)))
        addresses = [f"{topology.LOOPBACK}:{_reserved_port(stack)}" for _ in jobs]
        for rank in range(len(jobs)):
            described = topology.tf_config(jobs, addresses, rank)
            task = topology.Task(jobs[rank], described["task"]["index"], "", 0)
            variables = {**os.environ, "TF_CONFIG": json.dumps(described), _VARIABLE: str(os.getpid())}
            if task.job == "worker":
                variables.setdefault("TF_NUM_INTRAOP_THREADS", str(max(1, usable_cores() // options.local_workers)))
                variables |= {"CUDA_VISIBLE_DEVICES": cards[task.index]} if cards else {}
            children.append(_start(task.name, flags, variables, stack, quiet=rank > 0))
            share = ""
            if task.job == "worker":
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(children[-1].process.pid, cores[task.index])
                share = f", on cores {','.join(map(str, cores[task.index]))}"
                share += f" and GPUs {cards[task.index]}" if cards else ""
            log.info("Started %s as process %d%s.", task.name, children[-1].process.pid, share)
        return _outcome(children, _wait(children, signals, options.worker_timeout), signals)


def _reserved_port(stack: contextlib.ExitStack) -> int:
    """Bound but not listened on, so that the system gives it to nobody else while a child can still have it."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((topology.LOOPBACK, 0))
    return holder.getsockname()[1]


def _start(name: str, flags: list[str], variables: dict[str, str], stack: contextlib.ExitStack, quiet: bool) -> _Child:
    output = stack.enter_context(tempfile.TemporaryFile()) if quiet else None  # noqa: SIM115
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "deepspeech_tf", "train", *flags],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env={**variables, "PYTHONPATH": python_path()},
    )
    stack.callback(process.wait)
    stack.callback(process.kill)
    return _Child(name, process, output)


def _wait(children: Sequence[_Child], signals: list[int], timeout_s: float) -> list[_Child]:
    """Until all have ended, or one has and the rest have had their time. Returns those that have, in order."""
    chief, ended, deadline, passed_on = children[0], list[_Child](), math.inf, False
    while time.monotonic() < deadline and signals.count(signal.SIGINT) < 2:  # a second Ctrl-C means now
        if signals and not passed_on:
            passed_on = True
            chief.process.terminate()  # not SIGINT, of which a terminal has just sent it one
        for child in (child for child in children if child not in ended):
            child.frozen_s = child.frozen_s + _POLL_S if child.is_stopped() else 0.0
            if child.process.poll() is not None:
                ended.append(child)
                if child is chief or child.process.returncode:
                    grace_s = _GRACE_FOR_OTHERS_S if child is chief else _GRACE_FOR_CHIEF_S
                    deadline = min(deadline, time.monotonic() + grace_s)
            elif child.frozen_s > timeout_s + _GRACE_FOR_OTHERS_S and not ended:  # the others allow more for loading
                log.error("%s is frozen: it has been stopped for %s.", sentence(child.name), duration(child.frozen_s))
                return ended
        if ended and all(child in ended or child.frozen_s for child in children):
            break
        time.sleep(_POLL_S)
    return ended


def _outcome(children: Sequence[_Child], ended: Sequence[_Child], signals: Sequence[int]) -> int:
    """Adds what the chief could not say."""
    code = children[0].process.returncode
    if code == 0:
        return 0
    if signals or code in (-signal.SIGINT, -signal.SIGTERM):
        raise Interrupted(signals[0] if signals else -code, f"All {len(children)} processes have ended.")
    for child in ended:
        own, lines = child.process.returncode, child.last_lines()
        shown = f" Its last lines:\n{lines}" if lines else ""
        if own < 0:
            causes: dict[int, str] = {
                signal.SIGKILL: ", perhaps because memory ran out",
                signal.SIGBUS: ", perhaps for lack of shared memory (Docker: --shm-size=1g)",
            }
            how = f"signal {-own} ({signal.strsignal(-own)}){causes.get(-own, '')}"
            log.error(
                "%s", f"{sentence(child.name)} was killed by {how}.{f' {RESUMES}' * (child is children[0])}{shown}"
            )
        elif '  File "' in lines or (code is None and child is ended[0]):
            log.error("%s", f"{sentence(child.name)} ended with exit code {own}.{shown}")
    return 2 if code == 2 else 1
