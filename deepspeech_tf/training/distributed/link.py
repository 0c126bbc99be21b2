"""The control channel between the chief and each other process: orders, answers, heartbeats, and the end.

TensorFlow waits for a lost peer for minutes or for ever, inside calls that Python cannot break off. So threads
watch the connections, and end the whole process themselves once they can say who failed.
"""

import collections
import contextlib
import logging
import os
import queue
import selectors
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from deepspeech_tf.config.cluster import ClusterOptions
from deepspeech_tf.console import duration, log
from deepspeech_tf.training.distributed import joining
from deepspeech_tf.training.distributed.topology import Task, Topology
from deepspeech_tf.training.distributed.wire import Garbled, Message, Wire

TICK_S = 0.25
RESUMES = "The run is stopped, and the same command resumes it from its last checkpoint."
_FAREWELL_S = 2.0
_WARNINGS_WAIT_S = 5.0


def sentence(text: object) -> str:
    return f"{str(text)[:1].upper()}{str(text)[1:]}"


@dataclass
class _Peer:
    task: Task
    wire: Wire
    patience_s: float
    at_work: bool = False
    inbox: queue.SimpleQueue[Message] = field(default_factory=queue.SimpleQueue)
    warnings: collections.deque[tuple[float, str]] = field(default_factory=collections.deque)  # with their arrival
    gone: threading.Event = field(default_factory=threading.Event)


class Link:
    def __init__(self, topology: Topology, options: ClusterOptions) -> None:
        self.topology, self.options = topology, options
        self.leads = topology.me == topology.chief
        self.undisturbed = threading.Lock()  # the process does not end while this is held
        self.at_work = False  # on something that others may have to wait for
        self._peers: dict[Task, _Peer] = {}
        self._patience_s = options.worker_timeout
        self._ending = False
        self._stop_wanted = False
        self._warnings: set[str] = set()
        self._showing = threading.Lock()
        self._stderr = os.dup(2)  # which may be redirected just when the last words are due

    def join(self) -> None:
        self.claim_signals()
        meet = joining.gather if self.leads else joining.call
        meet(self.topology, self.options.join_timeout, self._admit)
        log.addFilter(self._note_warning)

    def claim_signals(self) -> None:
        """A signal to any process is passed to the chief, which saves and then ends them all."""
        for number in (signal.SIGINT, signal.SIGTERM):
            if self.leads:
                signal.signal(number, signal.getsignal(number))  # TensorFlow puts in its own, behind Python's back
            elif self._peers:
                signal.signal(number, lambda *_: setattr(self, "_stop_wanted", True))

    @property
    def others(self) -> list[Task]:
        """The workers that the chief gives orders to."""
        return [task for task in self.topology.workers if task != self.topology.chief]

    def others_at_work(self) -> bool:
        return any(peer.at_work for peer in list(self._peers.values()))

    def tell(self, task: Task, **message: Any) -> None:
        self._peers[task].wire.send(message)

    def order(self, do: str, **details: Any) -> None:
        for task in self.others:
            self.tell(task, do=do, **details)

    def answer(self, value: Any) -> None:
        self.tell(self.topology.chief, value=value)

    def receive(self, task: Task, while_waiting: Callable[[], None] = lambda: None) -> Message:
        while True:
            try:
                message = self._peers[task].inbox.get(timeout=TICK_S)
            except queue.Empty:
                while_waiting()
                continue
            self._show_warnings(task)
            return message

    def _show_warnings(self, task: Task, after_s: float = 0.0) -> None:
        """They wait a little, since the chief may be about to give the same."""
        waiting = self._peers[task].warnings
        with self._showing:
            while waiting and time.monotonic() - waiting[0][0] >= after_s:
                if (text := waiting.popleft()[1]) not in self._warnings:
                    log.warning("On %s: %s", task.name, text)
                    self._warnings.add(text)

    def post(self, **message: Any) -> None:
        """To this process's main thread, as if from the chief."""
        self._peers[self.topology.chief].inbox.put(message)

    def settle(self, own: Any, decide: Callable[[dict[Task, Any]], Any], among: Sequence[Task] | None = None) -> Any:
        """Each worker hands in a value, unless that is None. Returns, on all of them, what the chief makes of those."""
        if not self.leads:
            self.answer(own)
            return self.receive(self.topology.chief)["value"]
        others = self.others if among is None else among
        values = {self.topology.me: own} | {task: self.receive(task)["value"] for task in others}
        decision = decide({task: value for task, value in values.items() if value is not None})
        for task in others:
            self.tell(task, value=decision)
        return decision

    @contextlib.contextmanager
    def may_fall_silent(self) -> Iterator[None]:
        """For compiled code that keeps Python's lock for long, and with it the heartbeat: loading, converting."""

        def ask_for(seconds: float) -> None:
            self._patience_s = seconds
            for peer in list(self._peers.values()):
                peer.wire.send({"patience": seconds})

        ask_for(max(self.options.join_timeout, self.options.worker_timeout))
        try:
            yield
        finally:
            ask_for(self.options.worker_timeout)

    def _note_warning(self, record: logging.LogRecord) -> bool:
        """The chief shows the others' warnings, but for those that it has given too."""
        if record.levelno == logging.WARNING:
            if self.leads:
                self._warnings.add(record.getMessage())
            else:
                self.tell(self.topology.chief, warning=record.getMessage()[:10_000])
        return True

    def _admit(self, task: Task, wire: Wire, early: list[Message]) -> None:
        peer = self._peers[task] = _Peer(task, wire, self.options.worker_timeout)
        self.claim_signals()
        threading.Thread(target=self._watch, args=(peer, early), daemon=True).start()

    def _watch(self, peer: _Peer, early: list[Message]) -> None:
        try:
            for message in early:
                self._take(peer, message)
            problem = self._listen(peer)
        except EOFError:
            problem = "has died, or the network to it has failed: its connection closed."
        except (Garbled, KeyError, TypeError, ValueError):
            problem = "sends something that is not deepspeech-tf's. Check the address, and that no other run has it."
        peer.gone.set()
        self.fail(f"{sentence(peer.task)} {problem} {RESUMES}", 1, own=False)

    def _listen(self, peer: _Peer) -> str:
        """Until the peer is lost. Silence is counted in ticks, so a job that was suspended as a whole goes on."""
        silent_s, beaten = 0.0, time.monotonic()
        with selectors.DefaultSelector() as selector:
            selector.register(peer.wire, selectors.EVENT_READ)
            while silent_s < peer.patience_s:
                if time.monotonic() - beaten >= TICK_S:
                    beaten = time.monotonic()
                    at_work = self.at_work or (self.leads and self.others_at_work())
                    beat = {"patience": self._patience_s, "stop": self._stop_wanted, "at_work": at_work}
                    peer.wire.send(beat, patient=False)
                    self._show_warnings(peer.task, _WARNINGS_WAIT_S)
                if not selector.select(TICK_S):
                    silent_s += TICK_S
                    continue
                silent_s = 0.0
                for message in peer.wire.read():
                    self._take(peer, message)
        return (
            f"is frozen, or cut off: it has been silent for {duration(silent_s)}. If its machine is only overloaded, "
            "raise --worker_timeout."
        )

    def _take(self, peer: _Peer, message: Message) -> None:
        if "patience" in message:
            peer.patience_s, peer.at_work = float(message["patience"]), bool(message.get("at_work"))
            if message.get("stop") and self.leads and not (self._stop_wanted or self._ending):
                self._stop_wanted = True
                os.kill(os.getpid(), signal.SIGTERM)
        elif "warning" in message:
            peer.warnings.append((time.monotonic(), str(message["warning"])))
        elif "end" in message:
            peer.gone.set()
            self.fail(str(message["end"]), int(message["code"]), own=False)
        else:
            peer.inbox.put(message)

    def await_verdict(self) -> None:
        """An error from TensorFlow may only be the echo of another's failure, which is about to be named."""
        time.sleep(min(self.options.worker_timeout, 2 * _FAREWELL_S))

    def fail(self, message: str, code: int, own: bool = True) -> NoReturn:
        """End every process, from any thread. The others are told whose problem it is."""
        self.end(f"On {self.topology.me}: {message}" if own else message, code, message)
        self.exit(code)

    def end(self, message: str, code: int, shown: str = "") -> None:
        """Tell the others to exit with `code`, and show an error if there is one. Only the first call returns."""
        self.undisturbed.acquire()  # for good, so that no further save begins
        self._ending = True
        for task in list(self._peers):
            self._show_warnings(task)
        if shown:
            start = "\n" if os.isatty(self._stderr) else ""  # after a progress bar
            kind = "Warning" if code > 128 else "Error"  # the first is a signal
            with contextlib.suppress(OSError):
                os.write(self._stderr, f"{start}{kind}: {shown}\n".encode(errors="backslashreplace"))
        peers, deadline = list(self._peers.values()), time.monotonic() + _FAREWELL_S
        for peer in peers:
            peer.wire.send({"end": message, "code": code}, patient=False)
        for peer in peers:
            peer.gone.wait(max(0.0, deadline - time.monotonic()))

    @staticmethod
    def exit(code: int) -> NoReturn:
        """At once: TensorFlow's exit handlers would wait for peers that are gone."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, RuntimeError):
                stream.flush()
        os._exit(code)
