"""On a CPU, taking too much memory is fatal. So a batch size is tried only if smaller ones say that it fits."""

import math
from collections.abc import Callable

from deepspeech_tf.console import count
from deepspeech_tf.devices import machine
from deepspeech_tf.devices.memory import OutOfMemory

HEADROOM = 0.9  # memory fragments as a run goes on

Trial = Callable[[int, int], None]  # runs an update of so many passes of so many clips, or raises OutOfMemory


class HostGuard:
    """A `Trial` that raises OutOfMemory in place of running one that would not fit."""

    def __init__(self, trial: Trial, limit_bytes: int, neighbours: int = 1) -> None:
        self._trial = trial
        self._idle = machine.resident_bytes()
        free = machine.available_memory_bytes()
        limits = [limit_bytes or None, None if free is None or self._idle is None else self._idle + free // neighbours]
        self._limit = min(filter(None, limits), default=None)
        self._peaks: list[tuple[int, int]] = []  # (size, bytes), of growing sizes

    def __call__(self, size: int, passes: int) -> None:
        if self._idle is None or self._limit is None:
            return self._trial(size, passes)
        while True:
            tried = self._peaks[-1][0] if self._peaks else 0
            if size <= tried:
                return None
            # The first figures include all that does not grow with the batch, so larger trials refine them.
            next_size = next((n for n in (size, min(size, 2 * tried)) if self._predict(n) <= self._limit), 0)
            if tried >= 4 and self._predict(size) > 2 * self._limit:
                next_size = 0
            next_size = next_size if tried else 1
            if not next_size and tried > 1:
                raise OutOfMemory(f"{count(size, 'clip')} would take more memory than there is.", self._advice)
            machine.forget_peak_memory()
            self._trial(next_size or 2, passes)
            peak = machine.peak_memory_bytes() or 0
            if peak > self._limit:
                raise OutOfMemory(f"{count(size, 'clip')} would take more memory than there is.", self._advice)
            self._peaks.append((next_size or 2, peak))

    @property
    def _advice(self) -> str:
        return f"The run may use {(self._limit or 0) / 2**30:.1f} GiB here."

    def _predict(self, size: int) -> float:
        if not self._peaks:
            return math.inf
        (first, first_peak), (last, last_peak) = [(0, self._idle or 0), *self._peaks][-2:]
        per_clip = max((last_peak - first_peak) / (last - first), (last_peak - self._peaks[0][1]) / last)
        return last_peak + per_clip * (size - last) / HEADROOM
