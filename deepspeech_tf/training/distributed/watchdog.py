"""A process that is alive but stuck names itself, since its heartbeat cannot tell."""

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from deepspeech_tf.console import duration
from deepspeech_tf.training.distributed.link import RESUMES, TICK_S, Link, sentence

_SLOWEST_TIMES = 10  # what has been slow before may take so many times as long
_WORKING_SHARE, _WORKING_PACE = 0.05, 0.1  # time passes slowly for a process that uses so much of a core
_NETWORK = (
    "Check that each machine can reach every other's port. Between GPUs, NCCL_DEBUG=WARN may say why: name the "
    "network with NCCL_SOCKET_IFNAME, or try NCCL_P2P_DISABLE=1."
)


class Chore(NamedTuple):
    what: str
    advice: str
    compiles: bool = False  # the first time has no limit
    waits: bool = False  # for the others, so the time does not count while one of them is at work


READING = Chore("reading its clips", "Check the disk that they are on.")
COMPUTING = Chore("computing a step", "Run `deepspeech-tf doctor` there.", compiles=True)
SCORING = Chore("scoring a dev batch", "Check the disk that the clips are on.", compiles=True)
CONNECTING = Chore("connecting to the others through TensorFlow", _NETWORK)
EXCHANGING = Chore("exchanging a step with workers that are alive and idle", _NETWORK, compiles=True, waits=True)


class Watchdog:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._slowest: dict[Chore, float] = {}
        self._times_done: Counter[Chore] = Counter()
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

    def expect_compiling(self) -> None:
        for chore in (COMPUTING, EXCHANGING):
            self._slowest.pop(chore, None)
            self._times_done[chore] = 0

    def _begin(self, chore: Chore) -> None:
        options = self._link.options
        limit = math.inf if chore.compiles else max(options.join_timeout, options.worker_timeout)
        if chore in self._slowest:
            limit = max(options.worker_timeout, _SLOWEST_TIMES * self._slowest[chore])
        self._current = chore, time.monotonic(), options.join_timeout if chore is CONNECTING else limit
        self._link.at_work = not chore.waits

    def _finish(self) -> Chore:
        assert self._current
        chore, started, _ = self._current
        taken = time.monotonic() - started
        self._times_done[chore] += 1
        # The first time, with its set-up, stands in only until there is a second.
        self._slowest[chore] = max(self._slowest[chore], taken) if self._times_done[chore] > 2 else taken
        self._current, self._link.at_work = None, False
        return chore

    def _watch(self) -> None:
        """It counts ticks, as the link does."""
        watched, age_s, used_s = None, 0.0, time.process_time()
        while True:
            time.sleep(TICK_S)
            current, used_before_s, used_s = self._current, used_s, time.process_time()
            if current is None or current is not watched:
                watched, age_s = current, 0.0
                continue
            chore, started, limit_s = current
            if chore.waits:  # NCCL spins while it waits, so here the processor says nothing
                age_s = 0.0 if self._link.others_at_work() else age_s + TICK_S
            else:
                working = chore is not CONNECTING and used_s - used_before_s > _WORKING_SHARE * TICK_S
                age_s += TICK_S * (_WORKING_PACE if working else 1)
            if age_s > limit_s:
                self._give_up(chore, time.monotonic() - started)

    def _give_up(self, chore: Chore, seconds: float) -> None:
        flag = "--worker_timeout" if chore in self._slowest and chore is not CONNECTING else "--join_timeout"
        problem = f"{sentence(self._link.topology.me)} is stuck: it has been {chore.what} for {duration(seconds)}."
        self._link.fail(f"{problem} {chore.advice} If it is only slow, raise {flag}. {RESUMES}", 1, own=False)
