"""Loading in background threads, a few items ahead of their use."""

import collections
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from deepspeech_tf.devices.machine import usable_cores

T = TypeVar("T")

_MOST_READERS = 16
_READY = 2  # items that may wait, besides those being loaded


def reader_pool() -> ThreadPoolExecutor:
    """Python waits for these threads at its exit. One of tf.data's that is still reading aborts or hangs the exit."""
    return ThreadPoolExecutor(_readers(), "reader")


def _readers() -> int:
    return min(usable_cores(), _MOST_READERS)


def read_ahead(load: Callable[[int], T], count: int) -> Iterator[T]:
    """`load(0)` to `load(count - 1)`, in order, and an error in its item's place. Loading starts at once."""
    pool = reader_pool()
    unasked = (pool.submit(load, position) for position in range(count))
    asked = collections.deque(itertools.islice(unasked, _readers() + _READY))

    def results() -> Iterator[T]:
        try:
            while asked:
                asked.extend(itertools.islice(unasked, 1))
                yield asked.popleft().result()
        finally:
            for unwanted in asked:  # the threads end once nothing refers to their pool
                unwanted.cancel()

    return results()
