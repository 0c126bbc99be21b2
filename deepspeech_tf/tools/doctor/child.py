"""Run a probe in a process of its own, so that a crash or a hang is a result.

A probe is a function that calls `send(name=value, ...)` as it learns things. What it sent before a crash is kept,
and the last `stage` that it sent says what it was doing.
"""

import contextlib
import importlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from deepspeech_tf.devices.machine import python_path

PATIENCE_S = 10.0
# A child that keeps working, as on a slow network disk, gets this many times the patience for one stage.
BUSY_FACTOR = 12
_POLL_S = 0.2
_LOG_TAIL_BYTES = 20_000
_MARK = b"probe: "  # starts each message, since a start-up hook may print before we do

Send = Callable[..., None]
OnWait = Callable[[str, float], None]  # gets the stage, and its age in seconds


@dataclass(frozen=True)
class Failure:
    stage: str  # what the child was doing: "calling cuInit"
    how: str  # "was killed by SIGSEGV"
    hung: bool = False

    def __str__(self) -> str:
        return f"While {self.stage}, the test process {self.how.rstrip('.')}."


@dataclass(frozen=True)
class Answer:
    facts: dict[str, Any]  # all that the probe sent, but for its stage
    failure: Failure | None
    log: str  # the end of what the child printed


def ask(
    probe: Callable[..., None], *arguments: str, patience_s: float = PATIENCE_S, on_wait: OnWait | None = None
) -> Answer:
    """Call `probe(send, *arguments)` in a new interpreter."""
    facts: dict[str, Any] = {"stage": "starting"}
    with tempfile.TemporaryFile() as log_file:
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, probe.__module__, probe.__name__, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                env={**os.environ, "PYTHONPATH": python_path()},
            )
        except OSError as error:
            return Answer({}, Failure("starting", f"could not be created: {error}"), "")
        try:
            silent_s = _collect(process, facts, patience_s, on_wait)
        finally:
            code = _end(process)
        log_file.seek(max(0, log_file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        log = log_file.read().decode(errors="replace")
    stage, exception = facts.pop("stage"), facts.pop("exception", "")
    if facts.pop("done", False):
        return Answer(facts, None, log)
    if silent_s is not None:
        return Answer(facts, Failure(stage, f"gave no answer for {silent_s:.0f} s", hung=True), log)
    return Answer(facts, Failure(stage, f"raised {exception}" if exception else _ending(code, log)), log)


def _collect(
    process: subprocess.Popen[bytes], facts: dict[str, Any], patience_s: float, on_wait: OnWait | None
) -> float | None:
    """Merge the child's messages into `facts`. Returns how long it was silent if it hung, else None."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_forward, args=(process.stdout, lines), daemon=True).start()
    heard = worked = time.monotonic()
    faults = None
    while not facts.get("done"):
        with contextlib.suppress(queue.Empty):
            line = lines.get(timeout=_POLL_S)
            if not line:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(patience_s)  # for its own exit code, not that of our kill
                break
            if line.startswith(_MARK) and line.endswith(b"\n"):
                facts.update(pickle.loads(bytes.fromhex(line.removeprefix(_MARK).decode())))
            heard = worked = time.monotonic()
        now, previous, faults = time.monotonic(), faults, _page_faults(process.pid)
        if faults is None or faults != previous:
            worked = now
        if now - worked > patience_s or now - heard > patience_s * BUSY_FACTOR:
            return now - heard
        if on_wait:
            on_wait(facts["stage"], now - heard)
    return None


def _forward(stream: IO[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put(b"")


def _page_faults(pid: int) -> tuple[str, str] | None:
    """The counts of page faults, which grow while a process loads code, and stand still when it sleeps or spins."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    # Sandboxes such as gVisor report zeros, which say nothing.
    return None if fields[7] == "0" else (fields[7], fields[9])


def _end(process: subprocess.Popen[bytes]) -> int | None:
    process.kill()
    if process.stdin:
        process.stdin.close()
    try:
        return process.wait(1)
    except subprocess.TimeoutExpired:
        return None  # stuck inside the kernel driver, where no signal reaches it


def _ending(code: int | None, log: str) -> str:
    how = f"ended with code {code}"
    if code is not None and code < 0:
        with contextlib.suppress(ValueError):
            how = f"was killed by {signal.Signals(-code).name}"
    lines = log.strip().splitlines()
    return f'{how}, after printing "{lines[-1][:300]}"' if lines else how


def brief(error: BaseException) -> str:
    """An exception on one line. TensorFlow's run to pages, with the cause at either end."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= 600 else f"{text[:250]} [...] {text[-350:]}"


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _serve(module: str, probe: str, *arguments: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait for a hung driver call
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever libraries print goes to the log

    def send(**facts: Any) -> None:
        channel.write(b"\n" + _MARK + pickle.dumps(facts).hex().encode() + b"\n")
        channel.flush()

    try:
        getattr(importlib.import_module(module), probe)(send, *arguments)
    except Exception as error:
        send(exception=brief(error))
        os._exit(1)
    send(done=True)
    os._exit(0)  # a broken driver can hang in its exit handlers too


if __name__ == "__main__":
    _serve(*sys.argv[1:])
