"""Defer Ctrl-C and SIGTERM until the current step has ended, so that the run can save first."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from deepspeech_tf.errors import Interrupted

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequests:
    def __init__(self) -> None:
        self._received: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if kind is None:
            self.check()

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self._received == number == signal.SIGINT:  # a second Ctrl-C means now
            raise KeyboardInterrupt
        if self._received != signal.SIGINT:  # other processes pass a Ctrl-C on as SIGTERM
            self._received = number

    def check(self) -> None:
        if self._received is not None:
            name = signal.Signals(self._received).name
            raise Interrupted(self._received, f"Stopped by {name}. The same command resumes the run.")
