"""The control channel between the chief and each other process: calls, replies, heartbeats and shutdown.

TensorFlow waits for a lost peer for minutes or for ever, inside calls that Python cannot interrupt. So threads
watch these connections, and end the whole process once they can say who failed.
"""

import collections
import contextlib
import logging
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from deepspeech_tf.config.cluster import ClusterOptions
from deepspeech_tf.console import duration, log
from deepspeech_tf.training.distributed import rendezvous
from deepspeech_tf.training.distributed.rendezvous import Connection
from deepspeech_tf.training.distributed.topology import Task, Topology

TICK_S = 0.25
RESUMES = "The run is stopped, and the same command resumes it from its last checkpoint."
_SHUTDOWN_WAIT_S = 2.0
_WARNING_DELAY_S = 5.0


def capitalized(text: object) -> str:
    return f"{str(text)[:1].upper()}{str(text)[1:]}"


@dataclass
class _Peer:
    task: Task
    connection: Connection
    timeout_s: float
    silent_s: float = 0.0
    busy: bool = False
    inbox: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)
    warnings: collections.deque[tuple[float, str]] = field(default_factory=collections.deque)  # (arrival, text)
    gone: threading.Event = field(default_factory=threading.Event)


class Channel:
    def __init__(self, topology: Topology, options: ClusterOptions) -> None:
        self.topology, self.options = topology, options
        self.is_chief = topology.me == topology.chief
        self.other_workers = [task for task in topology.workers if task != topology.chief]
        self.exit_lock = threading.Lock()  # hold it to keep the process alive, as during a save
        self.busy = False  # with work that the others may be waiting for
        self._peers: dict[Task, _Peer] = {}
        self._timeout_s = options.worker_timeout  # how long the others should let this process be silent
        self._stopping = False
        self._shown_warnings: set[str] = set()
        self._warnings_lock = threading.Lock()
        self._stderr = os.dup(2)  # descriptor 2 may be redirected just when an error must be shown

    def join(self) -> None:
        if self.is_chief:
            for task, connection in rendezvous.accept_all(self.topology, self.options.join_timeout):
                self._add_peer(task, connection)
        else:
            self._add_peer(self.topology.chief, rendezvous.connect_to_chief(self.topology, self.options.join_timeout))
        self.install_signal_handlers()
        log.addFilter(self._forward_warning)

    def install_signal_handlers(self) -> None:
        """A signal to any process goes to the chief, which saves and then ends them all.

        Call it again after starting TensorFlow's server, which installs a handler of its own.
        """
        for number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(number) if self.is_chief else lambda *_: setattr(self, "_stopping", True)
            signal.signal(number, handler)

    # Calls and replies

    def send(self, task: Task, value: Any) -> None:
        self._peers[task].connection.send({"value": value})

    def receive(self, task: Task, while_waiting: Callable[[], None] = lambda: None) -> Any:
        while True:
            try:
                value = self._peers[task].inbox.get(timeout=TICK_S)
            except queue.Empty:
                while_waiting()
            else:
                self._show_warnings(self._peers[task])
                return value

    def call_workers(self, method: str, **arguments: Any) -> None:
        """On the chief: have every other worker call this method of its engine. Elsewhere it does nothing."""
        if self.is_chief:
            for task in self.other_workers:
                self.send(task, (method, arguments))

    def call_main_thread(self, method: str, **arguments: Any) -> None:
        """On a worker: queue a call behind those that the chief has sent."""
        self._peers[self.topology.chief].inbox.put((method, arguments))

    def reply(self, value: Any) -> None:
        self.send(self.topology.chief, value)

    def replies(self) -> list[Any]:
        """On the chief: the next reply of each other worker."""
        return [self.receive(task) for task in self.other_workers]

    def agree(self, own: Any, decide: Callable[[dict[Task, Any]], Any], among: Sequence[Task] | None = None) -> Any:
        """Gather each worker's value, unless it is None, and return on all of them what the chief decides."""
        if not self.is_chief:
            self.reply(own)
            return self.receive(self.topology.chief)
        others = self.other_workers if among is None else among
        values = {self.topology.me: own} | {task: self.receive(task) for task in others}
        decision = decide({task: value for task, value in values.items() if value is not None})
        for task in others:
            self.send(task, decision)
        return decision

    # Heartbeats

    def others_busy(self) -> bool:
        return any(peer.busy for peer in list(self._peers.values()))

    @contextlib.contextmanager
    def longer_timeout(self) -> Iterator[None]:
        """For compiled code that holds the GIL, and so stops the heartbeat: imports and model conversion."""
        self._timeout_s = max(self.options.join_timeout, self.options.worker_timeout)
        for peer in list(self._peers.values()):
            peer.connection.send({"timeout_s": self._timeout_s})
        try:
            yield
        finally:
            self._timeout_s = self.options.worker_timeout

    def _add_peer(self, task: Task, connection: Connection) -> None:
        peer = self._peers[task] = _Peer(task, connection, self.options.worker_timeout)
        for target in (self._read, self._beat):
            threading.Thread(target=target, args=(peer,), daemon=True).start()

    def _beat(self, peer: _Peer) -> None:
        """Silence is counted in ticks, not by the clock, so a job that was suspended as a whole goes on."""
        while peer.silent_s < peer.timeout_s:
            busy = self.busy or (self.is_chief and self.others_busy())
            peer.connection.send({"timeout_s": self._timeout_s, "stop": self._stopping, "busy": busy}, block=False)
            self._show_warnings(peer, older_than_s=_WARNING_DELAY_S)
            time.sleep(TICK_S)
            peer.silent_s += TICK_S
        self._lost(
            peer,
            f"is frozen, or cut off: it has been silent for {duration(peer.silent_s)}. If its machine is only "
            "overloaded, raise --worker_timeout.",
        )

    def _read(self, peer: _Peer) -> None:
        try:
            while True:
                message, peer.silent_s = peer.connection.receive(), 0.0
                if "timeout_s" in message:
                    peer.timeout_s, peer.busy = float(message["timeout_s"]), bool(message.get("busy"))
                    if message.get("stop") and self.is_chief and not self._stopping:
                        self._stopping = True
                        os.kill(os.getpid(), signal.SIGTERM)
                elif "warning" in message:
                    peer.warnings.append((time.monotonic(), str(message["warning"])))
                elif "end" in message:
                    peer.gone.set()
                    self.fail(str(message["end"]), int(message["code"]), own=False)
                else:
                    peer.inbox.put(message["value"])
        except OSError:
            self._lost(peer, "has died, or the network to it has failed: its connection closed.")
        except (KeyError, TypeError, ValueError):
            self._lost(
                peer, "sends something that is not deepspeech-tf's. Check the address, and that no other run has it."
            )

    def _lost(self, peer: _Peer, problem: str) -> NoReturn:
        peer.gone.set()
        self.fail(f"{capitalized(peer.task)} {problem} {RESUMES}", 1, own=False)

    # Warnings

    def _forward_warning(self, record: logging.LogRecord) -> bool:
        """A log filter. The chief shows the others' warnings, except those that it has given itself."""
        if record.levelno == logging.WARNING:
            if self.is_chief:
                self._shown_warnings.add(record.getMessage())
            else:
                self._peers[self.topology.chief].connection.send({"warning": record.getMessage()[:10_000]})
        return True

    def _show_warnings(self, peer: _Peer, older_than_s: float = 0.0) -> None:
        """A new warning may wait a little, since the chief may be about to give the same."""
        with self._warnings_lock:
            while peer.warnings and time.monotonic() - peer.warnings[0][0] >= older_than_s:
                if (text := peer.warnings.popleft()[1]) not in self._shown_warnings:
                    log.warning("On %s: %s", peer.task.name, text)
                    self._shown_warnings.add(text)

    # Shutdown

    def fail(self, message: str, code: int, own: bool = True) -> NoReturn:
        """End every process, from any thread. If the problem is this process's `own`, the others are told so."""
        self.shut_down(f"On {self.topology.me}: {message}" if own else message, code, error=message)
        self.exit(code)

    def shut_down(self, message: str, code: int, error: str = "") -> None:
        """Show `error`, and have the others show `message` and exit with `code`. Only the first call returns."""
        self.exit_lock.acquire()  # never released, so that no further save begins
        self._stopping = True
        peers = list(self._peers.values())
        for peer in peers:
            self._show_warnings(peer)
        if error:
            newline = "\n" if os.isatty(self._stderr) else ""  # after a progress bar
            kind = "Warning" if code > 128 else "Error"  # codes over 128 stand for signals
            with contextlib.suppress(OSError):
                os.write(self._stderr, f"{newline}{kind}: {error}\n".encode(errors="backslashreplace"))
        deadline = time.monotonic() + _SHUTDOWN_WAIT_S
        for peer in peers:
            peer.connection.send({"end": message, "code": code}, block=False)
        for peer in peers:
            peer.gone.wait(max(0.0, deadline - time.monotonic()))

    @staticmethod
    def exit(code: int) -> NoReturn:
        """Skips TensorFlow's exit handlers, which would wait for peers that are gone."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, RuntimeError):
                stream.flush()
        os._exit(code)
