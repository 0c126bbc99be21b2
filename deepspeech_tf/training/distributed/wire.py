"""One TCP connection that carries JSON objects, one a line."""

import contextlib
import json
import socket
import threading
from typing import Any

Message = dict[str, Any]

LONGEST_LINE_BYTES = 2**24


class Garbled(Exception):
    pass


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._sending = threading.Lock()
        self._partial = b""

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message, patient: bool = True) -> None:
        """Never raises: it is the reading side that notices a lost peer.

        Unless `patient`, a short message is dropped sooner than wait for a peer that has stopped reading.
        """
        line = json.dumps(message).encode() + b"\n"
        if self._sending.acquire(timeout=-1 if patient else 0.1):
            with contextlib.suppress(OSError):
                self._socket.sendall(line, 0 if patient else getattr(socket, "MSG_DONTWAIT", 0))
            self._sending.release()

    def read(self) -> list[Message]:
        """What has arrived whole. Call it once the socket is readable. Raises EOFError or Garbled."""
        try:
            data = self._socket.recv(2**20)
        except OSError:
            data = b""
        if not data:
            raise EOFError
        *lines, self._partial = (self._partial + data).split(b"\n")
        try:
            messages = [json.loads(line) for line in lines]
        except (ValueError, RecursionError):
            raise Garbled from None
        if len(self._partial) > LONGEST_LINE_BYTES or not all(isinstance(each, dict) for each in messages):
            raise Garbled
        return messages

    def close(self) -> None:
        self._socket.close()
