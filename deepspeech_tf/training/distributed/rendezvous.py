"""Connect every process to the chief, on the port that TensorFlow takes over once all have joined."""

import contextlib
import json
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from deepspeech_tf import console
from deepspeech_tf.console import duration, log
from deepspeech_tf.errors import UserError
from deepspeech_tf.training.distributed.topology import LOOPBACK, Task, Topology

PROTOCOL = "deepspeech-tf 2"
MAX_MESSAGE_BYTES = 2**24
_RETRY_S = 0.1
_HELLO_TIMEOUT_S = 10.0

Message = dict[str, Any]


class Connection:
    """A TCP connection that carries JSON objects, one a line."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._lines = connected, connected.makefile("rb")
        self._socket.settimeout(None)
        self._send_lock = threading.Lock()

    def send(self, message: Message, block: bool = True) -> None:
        """Never raises, since `receive` notices a lost peer. Unless `block`, a frozen peer's message is dropped."""
        line = json.dumps(message).encode() + b"\n"
        if self._send_lock.acquire(timeout=-1 if block else 0.1):
            with contextlib.suppress(OSError):
                self._socket.sendall(line, 0 if block else getattr(socket, "MSG_DONTWAIT", 0))
            self._send_lock.release()

    def receive(self) -> Message:
        """Raises OSError if the connection is lost, and ValueError if the peer sends anything but a message."""
        line = self._lines.readline(MAX_MESSAGE_BYTES)
        if not line.endswith(b"\n") and len(line) < MAX_MESSAGE_BYTES:
            raise ConnectionResetError
        with contextlib.suppress(RecursionError):
            if isinstance(message := json.loads(line), dict):
                return message
        raise ValueError("not a JSON object")

    def receive_hello(self) -> Message | None:
        """None for a stray connection, such as a health check's."""
        self._socket.settimeout(_HELLO_TIMEOUT_S)
        with contextlib.suppress(OSError, ValueError):
            if str((hello := self.receive()).get("hello")).startswith("deepspeech-tf"):
                self._socket.settimeout(None)
                return hello
        self.close()
        return None

    def close(self) -> None:
        self._lines.close()
        self._socket.close()


def accept_all(topology: Topology, timeout_s: float) -> Iterator[tuple[Task, Connection]]:
    """As the chief: yield each other process as it joins."""
    missing, started = list(topology.tasks[1:]), time.monotonic()
    next_notice_s = console.PLAIN_LINE_INTERVAL_S
    with _listen(topology) as listener:
        listener.settimeout(_RETRY_S)
        while missing:
            waited_s = time.monotonic() - started
            if waited_s > timeout_s:
                raise UserError(
                    f"After {duration(timeout_s)}, these have not joined: {_names(missing)}. Start the same command "
                    f"there, see what it printed, and check that it can reach {topology.chief.address}. If it is "
                    "only slow to start, raise --join_timeout."
                )
            if waited_s > next_notice_s:
                next_notice_s += console.PLAIN_LINE_INTERVAL_S
                log.info("Waiting for %s to join.", _names(missing))
            try:
                connection = Connection(listener.accept()[0])
            except OSError:
                continue
            if hello := connection.receive_hello():
                try:
                    task = _identify(topology, hello, missing)
                except UserError as error:
                    connection.send({"end": str(error), "code": 2}, block=False)
                    raise
                missing.remove(task)
                yield task, connection


def connect_to_chief(topology: Topology, timeout_s: float) -> Connection:
    chief, started, announced = topology.chief, time.monotonic(), False
    _listen(topology).close()  # try our own port now: TensorFlow would not say why it cannot have it
    while True:
        try:
            connection = Connection(socket.create_connection((chief.host.strip("[]"), chief.port), min(5, timeout_s)))
        except (OSError, UnicodeError) as error:
            waited_s = time.monotonic() - started
            if waited_s > timeout_s:
                raise UserError(
                    f"After {duration(timeout_s)}, {chief} still does not answer: {error}. Start the same command "
                    "there, see what it printed, and check the address and any firewall. If it is only slow to start, "
                    "raise --join_timeout."
                ) from None
            if waited_s > console.PLAIN_LINE_INTERVAL_S and not announced:
                announced = True
                log.info("Waiting for %s to answer.", chief)
            time.sleep(_RETRY_S)
        else:
            connection.send(_hello(topology))
            return connection


def _listen(topology: Topology) -> socket.socket:
    port = topology.me.port
    try:
        if not topology.on_loopback and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024)
        return socket.create_server((LOOPBACK if topology.on_loopback else "", port), backlog=1024)
    except OSError as error:
        raise UserError(
            f"Port {port} cannot be opened: {error.strerror}. If an earlier run or a second {topology.me.name} holds "
            "it, stop that. Otherwise choose another port, in TF_CONFIG or with --cluster_port."
        ) from None


def _hello(topology: Topology) -> Message:
    return {"hello": PROTOCOL, "name": topology.me.name, "strategy": topology.strategy, "cluster": topology.addresses}


def _identify(topology: Topology, hello: Message, missing: list[Task]) -> Task:
    own, name = _hello(topology), ascii(hello.get("name"))[1:-1][:40]
    for key, what in (("hello", "protocol"), ("strategy", "--strategy"), ("cluster", "TF_CONFIG's cluster")):
        if hello.get(key) != own[key]:
            raise UserError(
                f"{what} is {ascii(hello.get(key))[:500]} on {name}, but {own[key]!a} on {topology.me.name}. "
                "It must be the same on all."
            )
    for task in missing:
        if task.name == name:
            return task
    raise UserError(f"Two processes are {name}. Give each its own index in TF_CONFIG's task.")


def _names(tasks: list[Task]) -> str:
    more = f" and {len(tasks) - 8} more" if len(tasks) > 8 else ""
    return ", ".join(map(str, tasks[:8])) + more
