"""Runs a command and measures it from outside: when it printed each line, and its peak memory. Linux only."""

import contextlib
import os
import platform
import re
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

SAMPLE_EVERY_S = 0.5


@dataclass(frozen=True)
class Measured:
    lines: list[tuple[float, str]]  # seconds since the start, and the line
    wall_seconds: float
    # The whole tree, sampled. A page that forked workers share counts once (PSS), not once for each.
    tree_peak_bytes: int
    # The kernel's exact high-water mark of the largest process, which no brief spike escapes.
    process_peak_bytes: int
    # The whole tree, sampled, without pages of files such as libraries, which the kernel can drop at will.
    allocated_peak_bytes: int

    @property
    def peak_bytes(self) -> int:
        """Each figure can only fall short of the tree's true peak, so the larger is the nearer."""
        return max(self.tree_peak_bytes, self.process_peak_bytes)


def _tree_bytes(pid: int) -> tuple[int, int]:
    """All its memory, and the part that no file backs."""
    total = allocated = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(OSError, KeyError):  # workers come and go
                kib = dict(
                    re.findall(r"^(\w+): +(\d+) kB", Path(f"/proc/{process.pid}/smaps_rollup").read_text(), re.M)
                )
                total, allocated = total + int(kib["Pss"]) * 1024, allocated + int(kib["Pss_Anon"]) * 1024
    return total, allocated


def measure(command: list[str], log: Path, env: dict[str, str]) -> Measured:
    """Runs `command` to its end, with its output in `log`. Raises CalledProcessError if it fails."""
    lines = []
    samples = [(0, 0)]
    finished = threading.Event()

    def sample_memory(pid: int) -> None:
        while not finished.wait(SAMPLE_EVERY_S):
            samples.append(_tree_bytes(pid))

    start = time.monotonic()
    with (
        log.open("w", encoding="utf-8", buffering=1) as file,
        subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **env},
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        assert process.stdout
        threading.Thread(target=sample_memory, args=(process.pid,), daemon=True).start()
        for line in process.stdout:
            lines.append((time.monotonic() - start, line.rstrip()))
            file.write(line)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        finished.set()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    total, allocated = map(max, zip(*samples, strict=True))
    return Measured(lines, time.monotonic() - start, total, usage.ru_maxrss * 1024, allocated)


def describe_cpu() -> str:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{found[1] if found else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def describe_python(python: str | Path, packages: tuple[str, ...]) -> str:
    """The versions of an interpreter and of some of its packages, such as "Python 3.7.16, numpy 1.18.5"."""
    program = (
        "import platform, sys\n"
        "try: from importlib.metadata import version\n"
        "except ImportError: from importlib_metadata import version\n"
        "versions = [name + ' ' + version(name) for name in sys.argv[1:]]\n"
        "print('Python ' + platform.python_version(), *versions, sep=', ')"
    )
    done = subprocess.run([python, "-c", program, *packages], capture_output=True, text=True, check=True)
    return done.stdout.strip()
