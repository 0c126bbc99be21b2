"""A process that is alive but stuck names itself, since its heartbeat cannot tell."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from deepspeech_tf.cluster.link import RESUMES, TICK_S, Link, sentence
from deepspeech_tf.console import duration

_SLOWEST_TIMES = 10  # what has been slow before may take so many times as long
_NETWORK = (
    "Check that each machine can reach every other's port. Between GPUs, NCCL_DEBUG=WARN may say why: name the "
    "network with NCCL_SOCKET_IFNAME, or try NCCL_P2P_DISABLE=1."
)


class Chore(NamedTuple):
    what: str
    advice: str
    # Of --worker_timeout. Waiting for others gets more, so that one who keeps them waiting is named first.
    share: float = 1.0
    compiles: bool = False  # the first time has no limit


READING = Chore("reading its clips", "Check the disk that they are on.")
COMPUTING = Chore("computing a step", "Run `deepspeech-tf doctor` there.", compiles=True)
SCORING = Chore("scoring a dev batch", "Check the disk that the clips are on.", compiles=True)
CONNECTING = Chore("connecting to the others through TensorFlow", _NETWORK)
EXCHANGING = Chore("exchanging a step with the others, who are all alive", _NETWORK, 1.5, compiles=True)


class Watchdog:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._slowest: dict[Chore, float] = {}  # but for the first time
        self._current: tuple[Chore, float, float] | None = None  # with its start and its limit
        threading.Thread(target=self._watch, daemon=True).start()

    @contextlib.contextmanager
    def over(self, chore: Chore) -> Iterator[None]:
        self._begin(chore)
        try:
            yield
        finally:
            self._finish()

    def renew(self) -> None:
        """The chore under way has made progress."""
        if self._current:
            self._begin(self._finish())

    def _begin(self, chore: Chore) -> None:
        options = self._link.options
        limit = math.inf if chore.compiles else max(options.join_timeout, options.worker_timeout)
        if chore in self._slowest:
            limit = chore.share * max(options.worker_timeout, _SLOWEST_TIMES * self._slowest[chore])
        self._current = chore, time.monotonic(), options.join_timeout if chore is CONNECTING else limit

    def _finish(self) -> Chore:
        assert self._current
        chore, started, _ = self._current
        taken = time.monotonic() - started
        self._slowest[chore] = max(self._slowest[chore], taken) if chore in self._slowest else 0.0
        self._current = None
        return chore

    def _watch(self) -> None:
        """It counts ticks, as the link does."""
        watched, age_s = None, 0.0
        while True:
            time.sleep(TICK_S)
            current = self._current
            watched, age_s = current, age_s + TICK_S if current is watched else 0.0
            if current and age_s > current[2]:
                chore, me = current[0], self._link.topology.me
                flag = "--worker_timeout" if chore in self._slowest and chore is not CONNECTING else "--join_timeout"
                problem = f"{sentence(me)} is stuck: it has been {chore.what} for {duration(age_s)}. {chore.advice}"
                self._link.fail(f"{problem} If it is only slow, raise {flag}. {RESUMES}", 1, own=False)
