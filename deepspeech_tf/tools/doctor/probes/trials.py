"""Real work on one device, compared with the CPU in result and time."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass

from deepspeech_tf.tools.doctor import child

# A card that is newer than TensorFlow compiles kernels for up to 30 minutes, in one step.
PATIENCE_FACTOR = 18
_KERNELS = ("CudnnRNNV3", "CTCLossV2")


@dataclass(frozen=True)
class Trial:
    name: str
    seconds: float
    first_seconds: float
    cpu_seconds: float
    difference: float | None  # relative to the CPU's result; None if not finite
    kernel: str  # the fast operation that the graph holds, where one is expected


@dataclass(frozen=True)
class Trials:
    device: str  # "GPU:0"
    done: tuple[Trial, ...]
    failure: child.Failure | None = None
    log: str = ""


def probe(
    device: str, patience_s: float = child.PATIENCE_S, on_wait: Callable[[str, float], None] | None = None
) -> Trials:
    """Each device gets a process of its own, since one CUDA error spoils all that follows it."""
    answer = child.ask(__name__, [device], patience_s * PATIENCE_FACTOR, on_wait)
    done = tuple(Trial(**trial) for trial in answer.facts.get("done_trials", ()))
    return Trials(device, done, answer.failure, answer.log)


def in_child(send: child.Send, device: str) -> None:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"  # the reason for a failure is often only in the log
    send(stage=f"starting TensorFlow on {device}")
    from deepspeech_tf.tools.doctor import workloads

    claimed, done = workloads.claim(device), []
    for name, workload in workloads.WORKLOADS.items():
        send(stage=f"running the {name} on {device}")
        found = workloads.run(workload, claimed)
        send(stage=f"comparing the {name} with the CPU's")
        expected = workloads.run(workload, "CPU:0")
        kernel = next((kernel for kernel in _KERNELS if kernel in found.operations), "")
        difference = workloads.difference(found, expected)
        done.append(asdict(Trial(name, found.seconds, found.first_seconds, expected.seconds, difference, kernel)))
        send(done_trials=done)
