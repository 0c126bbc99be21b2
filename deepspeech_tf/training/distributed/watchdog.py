"""Detect that this process is alive but stuck, which its heartbeat cannot show."""

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from deepspeech_tf.console import duration
from deepspeech_tf.training.distributed.channel import RESUMES, TICK_S, Channel, capitalized

_SLOWEST_FACTOR = 10  # an activity may take this many times as long as it has ever taken
_BUSY_CPU_FRACTION, _BUSY_FACTOR = 0.05, 10  # and this many times that, while it uses so much of a core
_NETWORK_ADVICE = (
    "Check that each machine can reach every other's port. Between GPUs, NCCL_DEBUG=WARN may say why: name the "
    "network with NCCL_SOCKET_IFNAME, or try NCCL_P2P_DISABLE=1."
)


class Activity(NamedTuple):
    what: str
    advice: str
    compiles: bool = False  # so the first time has no limit
    waits: bool = False  # for the others, so time does not count while one of them is busy


READING = Activity("reading its clips", "Check the disk that they are on.")
COMPUTING = Activity("computing a step", "Run `deepspeech-tf doctor` there.", compiles=True)
SCORING = Activity("scoring a dev batch", "Check the disk that the clips are on.", compiles=True)
CONNECTING = Activity("connecting to the others through TensorFlow", _NETWORK_ADVICE)
EXCHANGING = Activity(
    "exchanging a step with workers that are alive and idle", _NETWORK_ADVICE, compiles=True, waits=True
)


class Watchdog:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._slowest_s: dict[Activity, float] = {}
        self._times_done: Counter[Activity] = Counter()
        self._current: tuple[Activity, float] | None = None  # with its start time
        threading.Thread(target=self._run, daemon=True).start()

    @contextlib.contextmanager
    def watch(self, activity: Activity) -> Iterator[None]:
        self._current, self._channel.busy = (activity, time.monotonic()), not activity.waits
        try:
            yield
        finally:
            self.note_progress()
            self._current, self._channel.busy = None, False

    def note_progress(self) -> None:
        """Record the time taken so far, and restart the timer."""
        assert self._current
        activity, started = self._current
        taken_s = time.monotonic() - started
        self._times_done[activity] += 1
        # The first time includes set-up, so the second replaces it.
        self._slowest_s[activity] = max(taken_s, self._slowest_s[activity] if self._times_done[activity] > 2 else 0)
        self._current = activity, time.monotonic()

    def expect_compiling(self) -> None:
        for activity in (COMPUTING, EXCHANGING):
            self._slowest_s.pop(activity, None)
            self._times_done[activity] = 0

    def _limit(self, activity: Activity) -> tuple[float, str]:
        """Seconds, and the flag that raises them."""
        options, slowest_s = self._channel.options, self._slowest_s.get(activity)
        if activity is CONNECTING:
            return options.join_timeout, "--join_timeout"
        if slowest_s is not None:
            return max(options.worker_timeout, _SLOWEST_FACTOR * slowest_s), "--worker_timeout"
        return math.inf if activity.compiles else max(options.join_timeout, options.worker_timeout), "--join_timeout"

    def _run(self) -> None:
        """Time is counted in ticks, so a job that was suspended as a whole goes on."""
        watched, age_s, cpu_s = None, 0.0, time.process_time()
        while True:
            time.sleep(TICK_S)
            current, previous_cpu_s, cpu_s = self._current, cpu_s, time.process_time()
            if current is None or current is not watched:
                watched, age_s = current, 0.0
                continue
            activity, started = current
            if activity.waits:  # NCCL spins while it waits, so CPU use says nothing here
                age_s = 0.0 if self._channel.others_busy() else age_s + TICK_S
            else:
                busy = activity is not CONNECTING and cpu_s - previous_cpu_s > _BUSY_CPU_FRACTION * TICK_S
                age_s += TICK_S / _BUSY_FACTOR if busy else TICK_S
            limit_s, flag = self._limit(activity)
            if age_s > limit_s:
                message = (
                    f"{capitalized(self._channel.topology.me)} is stuck: it has been {activity.what} for "
                    f"{duration(time.monotonic() - started)}. {activity.advice} If it is only slow, raise {flag}."
                )
                self._channel.fail(f"{message} {RESUMES}", 1, own=False)
