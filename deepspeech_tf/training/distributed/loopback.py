"""Keep TensorFlow's server off the network when the whole cluster is on one machine.

It listens on "0.0.0.0:" and its port whatever address it is given, has no setting for that, and runs any graph
that it is sent. So that constant is replaced, in this process's memory, before the server starts.
"""

import contextlib
import ipaddress
import mmap
import os
import socket
import sys
from collections.abc import Iterator

from deepspeech_tf.console import log
from deepspeech_tf.errors import UserError
from deepspeech_tf.training.distributed.topology import Topology

_LIBRARY = "libtensorflow_cc.so"
_EVERYWHERE, _HERE_ONLY = b"\x000.0.0.0:\0", b"\x00127.0.1:\0"  # 127.0.1 is short for 127.0.0.1, and as long


@contextlib.contextmanager
def confined(topology: Topology) -> Iterator[None]:
    """Start the server in here, once TensorFlow is imported."""
    os.environ["no_grpc_proxy"] = ",".join({task.host for task in topology.tasks})  # noqa: SIM112
    if not topology.on_loopback or sys.platform != "linux":
        log.warning("TensorFlow's ports are open on every network interface, and have no authentication.")
        yield
        return
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    try:
        replaced = _replace_constant()
    except OSError:
        replaced = False
    if replaced:
        yield
    if not replaced or not all(map(_is_loopback, _listening_hosts(topology.me.port))):
        raise UserError(
            "This TensorFlow cannot be kept to loopback here, and its ports have no authentication. On a network "
            "that you trust, start each process with TF_CONFIG, and give this machine's name in it."
        )


def _replace_constant() -> bool:
    places = []
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        regions = [line.rstrip("\n").split(maxsplit=5) for line in maps if _LIBRARY in line]
    for addresses, rights, offset, _, _, path in regions:
        if "w" in rights or "r" not in rights:
            continue
        (start, end), first = (int(each, 16) for each in addresses.split("-")), int(offset, 16)
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            at = content.find(_EVERYWHERE, first, first + end - start)
            while at >= 0:
                places.append(start + at - first)
                at = content.find(_EVERYWHERE, at + 1, first + end - start)
        if places:  # constants lie together, before the code
            break
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        for place in places:
            memory.seek(place)
            memory.write(_HERE_ONLY)
    return bool(places)


def _listening_hosts(port: int) -> Iterator[str]:
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as each:
                    address = each.getsockname()
                    if isinstance(address, tuple) and address[1] == port:
                        yield address[0]


def _is_loopback(host: object) -> bool:
    return not isinstance(host, str) or ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
