"""Real processes on loopback, for the tests of clusters."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from helpers import ROOT

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, and --local_workers needs Linux")


def addresses(number):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(number)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


def tf_config(cluster, job, index):
    return json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})


def until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def listening_hosts(pid):
    """As /proc/net/tcp writes them."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(descriptor))
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


class Process(subprocess.Popen):
    def __init__(self, command, log, **variables):
        self._log = log
        with log.open("w") as file:
            environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
            super().__init__([*map(str, command)], stdout=file, stderr=file, env=environment)

    @property
    def said(self):
        return self._log.read_text()

    @property
    def children(self):
        """Of --local_workers, by name."""
        return {name: int(pid) for name, pid in re.findall(r"^Started (.+) as process (\d+)", self.said, re.MULTILINE)}

    def until_it_says(self, words):
        until(lambda: words in self.said or self.poll() is not None)
        assert words in self.said

    def ends_with(self, code, *words):
        assert self.wait(600) == code, self.said
        assert "Traceback" not in self.said
        for each in words:
            assert each in self.said
        assert not any(map(is_alive, self.children.values()))


@pytest.fixture
def start(tmp_path):
    """start(command, **variables) -> a `Process`, which does not outlive the test."""
    started = []

    def run(command, **variables):
        started.append(Process(command, tmp_path / f"process{len(started)}.log", **variables))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.wait()
