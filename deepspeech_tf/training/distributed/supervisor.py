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

from deepspeech_tf import files
from deepspeech_tf.config.cluster import ASYNCHRONOUS, ClusterOptions
from deepspeech_tf.config.devices import DeviceOptions, choose_gpus
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import AUTO, options_by_name
from deepspeech_tf.console import count, duration, log
from deepspeech_tf.devices.machine import python_path, usable_cores
from deepspeech_tf.errors import Interrupted, UserError
from deepspeech_tf.tools.doctor.probes import cuda
from deepspeech_tf.training.distributed import topology
from deepspeech_tf.training.distributed.channel import RESUMES, capitalized

_VARIABLE = "DEEPSPEECH_TF_SUPERVISOR"  # holds the supervisor's process id
_POLL_S = 0.1
_GRACE_FOR_CHIEF_S, _GRACE_FOR_OTHERS_S = 20.0, 3.0  # the chief may be saving
_LAST_LINES = 15
_PR_SET_PDEATHSIG = 1


def is_supervised() -> bool:
    return _VARIABLE in os.environ


def end_with_supervisor() -> None:
    """Have the kernel kill this process when its supervisor dies. That works even while this one is frozen."""
    if is_supervised():
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if str(os.getppid()) != os.environ[_VARIABLE]:
            os._exit(1)


@dataclass
class _Child:
    name: str
    process: subprocess.Popen[bytes]
    output: IO[bytes] | None  # None for the chief, which writes to the supervisor's streams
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
    """The command line that gives these options. A --config file's values are among them, in case it is a pipe."""
    known, words = options_by_name(Config.sections().values()), []
    for name, value in given.items():
        read_only_once = name == "config" and files.is_stream(value) and not os.path.isdir(value)
        if read_only_once or known[name].no_effect:
            continue
        if not isinstance(value, tuple):
            value = ["auto" if known[name].auto and value == AUTO else value]
        first, *rest = map(str, value or [""])
        words += [f"--{name}={first}", *rest]
    return words


def supervise(options: ClusterOptions, devices: DeviceOptions, given: Mapping[str, Any]) -> int:
    """Run `train` with the `given` options in every process. Returns the exit code."""
    if sys.platform != "linux":
        raise UserError("--local_workers needs Linux or WSL2. Elsewhere, start each process with its own TF_CONFIG.")
    children: list[_Child] = []
    extra = 1 + options.parameter_servers if options.wanted == ASYNCHRONOUS else 0
    jobs = topology.roles(options.wanted, options.local_workers + extra, options.parameter_servers)
    cards, cores = split_gpus(devices, options.local_workers), split_cores(options.local_workers)
    flags = as_flags({**given, **({"gpus": "all"} if cards and devices.gpus else {})})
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
            resources = ""
            if task.job == "worker":
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(children[-1].process.pid, cores[task.index])
                resources = f", on cores {','.join(map(str, cores[task.index]))}"
                resources += f" and GPUs {cards[task.index]}" if cards else ""
            log.info("Started %s as process %d%s.", task.name, children[-1].process.pid, resources)
        return _outcome(children, _wait(children, signals, options.worker_timeout), signals)


def split_gpus(options: DeviceOptions, workers: int) -> list[str]:
    """Each worker's CUDA_VISIBLE_DEVICES, or nothing if they will find no GPU."""
    cards = [] if options.wanted == "cpu" else cuda.listed_by_tensorflow(cuda.probe().cards)
    if not cards:
        return []
    typed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [typed.split(",")[card.index].strip() if typed else str(card.index) for card in cards]
    chosen = [names[number] for number in choose_gpus(options.gpus, len(cards))]
    each, left_over = divmod(len(chosen), workers)
    if left_over:
        raise UserError(
            f"{count(len(chosen), 'GPU')} cannot be shared equally by --local_workers {workers}. Choose the cards "
            "with --gpus, or pass --device cpu. One process uses all of a machine's GPUs without --local_workers."
        )
    return [",".join(chosen[start : start + each]) for start in range(0, len(chosen), each)]


def split_cores(workers: int) -> list[list[int]]:
    """Equal numbers, since the slowest worker sets the pace. A physical core's threads stay together."""
    cores = sorted(os.sched_getaffinity(0), key=lambda core: (_first_sibling(core), core))
    each = len(cores) // workers
    if not each:
        log.warning(
            "%s share %s, so this is no faster than fewer.", count(workers, "worker"), count(len(cores), "core")
        )
        return [cores] * workers
    return [cores[number * each : (number + 1) * each] for number in range(workers)]


def _first_sibling(core: int) -> int:
    try:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0])
    except (OSError, ValueError):
        return core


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
    """Wait for all to end, or for a grace period after one fails. Returns those that have ended, in order."""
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
                log.error(
                    "%s is frozen: it has been stopped for %s.", capitalized(child.name), duration(child.frozen_s)
                )
                return ended
        if ended and all(child in ended or child.frozen_s for child in children):
            break
        time.sleep(_POLL_S)
    return ended


def _outcome(children: Sequence[_Child], ended: Sequence[_Child], signals: Sequence[int]) -> int:
    """The exit code. Also reports crashes that the chief could not describe."""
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
            resumes = f" {RESUMES}" if child is children[0] else ""
            log.error("%s was killed by %s.%s%s", capitalized(child.name), how, resumes, shown)
        elif '  File "' in lines or (code is None and child is ended[0]):
            log.error("%s ended with exit code %d.%s", capitalized(child.name), own, shown)
    return 2 if code == 2 else 1
