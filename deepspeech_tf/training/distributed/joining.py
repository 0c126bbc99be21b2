"""Every process connects to the chief, on the port that TensorFlow takes over once all are there."""

import contextlib
import selectors
import socket
import time
from collections.abc import Callable, Sequence

from deepspeech_tf import console
from deepspeech_tf.console import duration, log
from deepspeech_tf.errors import UserError
from deepspeech_tf.training.distributed.topology import LOOPBACK, Task, Topology
from deepspeech_tf.training.distributed.wire import Garbled, Message, Wire

PROTOCOL = "deepspeech-tf 1"
_RETRY_S = 0.1

Admit = Callable[[Task, Wire, list[Message]], None]  # with what has followed the introduction


def listed(tasks: Sequence[Task]) -> str:
    return ", ".join(map(str, tasks[:8])) + f" and {len(tasks) - 8} more" * (len(tasks) > 8)


def _listener(topology: Topology) -> socket.socket:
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


def _introduction(topology: Topology) -> Message:
    return {"hello": PROTOCOL, "name": topology.me.name, "strategy": topology.strategy, "cluster": topology.addresses}


def gather(topology: Topology, patience_s: float, admit: Admit) -> None:
    """As the chief. Connections that do not introduce themselves are passed over."""
    missing, started = list(topology.tasks[1:]), time.monotonic()
    next_notice = console.PLAIN_LINE_INTERVAL_S
    with _listener(topology) as listener, selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while missing:
            if (waited := time.monotonic() - started) > patience_s:
                raise UserError(
                    f"After {duration(patience_s)}, these have not joined: {listed(missing)}. Start the same command "
                    f"there, see what it printed, and check that it can reach {topology.chief.address}. If it is "
                    "only slow to start, raise --join_timeout."
                )
            if waited > next_notice:
                next_notice += console.PLAIN_LINE_INTERVAL_S
                log.info("Waiting for %s to join.", listed(missing))
            for key, _ in selector.select(_RETRY_S):
                if key.fileobj is listener:
                    with contextlib.suppress(OSError):
                        wire = Wire(listener.accept()[0])
                        selector.register(wire, selectors.EVENT_READ, wire)
                    continue
                try:
                    messages = key.data.read()
                except (EOFError, Garbled):
                    messages = [{}]
                if messages:
                    selector.unregister(key.data)
                    if str(messages[0].get("hello")).startswith("deepspeech-tf"):
                        task = _recognised(topology, messages[0], missing, key.data)
                        missing.remove(task)
                        admit(task, key.data, messages[1:])
                    else:
                        key.data.close()
        for key in list(selector.get_map().values()):
            if key.data:
                key.data.close()


def _recognised(topology: Topology, hello: Message, missing: list[Task], wire: Wire) -> Task:
    own, name = _introduction(topology), ascii(hello.get("name"))[1:-1][:40]
    for key, what in (("hello", "protocol"), ("strategy", "--strategy"), ("cluster", "TF_CONFIG's cluster")):
        if hello.get(key) != own[key]:
            problem = (
                f"{what} is {ascii(hello.get(key))[:500]} on {name}, but {own[key]!a} on {topology.me.name}. "
                "It must be the same on all."
            )
            break
    else:
        if task := next((task for task in missing if task.name == name), None):
            return task
        problem = f"Two processes are {name}. Give each its own index in TF_CONFIG's task."
    wire.send({"end": problem, "code": 2}, patient=False)
    raise UserError(problem)


def call(topology: Topology, patience_s: float, admit: Admit) -> None:
    """As any other process."""
    chief, started, announced = topology.chief, time.monotonic(), False
    _listener(topology).close()  # TensorFlow would not say why it cannot have the port
    while True:
        try:
            wire = Wire(socket.create_connection((chief.host.strip("[]"), chief.port), min(5, patience_s)))
            break
        except (OSError, UnicodeError) as error:
            waited = time.monotonic() - started
            if waited > patience_s:
                raise UserError(
                    f"After {duration(patience_s)}, {chief} still does not answer: {error}. Start the same command "
                    "there, see what it printed, and check the address and any firewall. If it is only slow to start, "
                    "raise --join_timeout."
                ) from None
            if waited > console.PLAIN_LINE_INTERVAL_S and not announced:
                announced = True
                log.info("Waiting for %s to answer.", chief)
            time.sleep(_RETRY_S)
    wire.send(_introduction(topology))
    admit(chief, wire, [])
