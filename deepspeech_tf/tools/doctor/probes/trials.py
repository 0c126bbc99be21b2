"""Real work on the GPUs: on each alone, compared with the CPU in result and time, and then on all together."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from deepspeech_tf.tools.doctor import child

# A card that is newer than TensorFlow compiles kernels for up to 30 minutes, in one step.
_TRIALS_PATIENCE_FACTOR = 18
_KERNELS = ("CudnnRNNV3", "CTCLossV2")
ALL_REDUCE_BYTES = 2**25
_TIMED_RUNS = 3
_ALL_REDUCE_PATIENCE_FACTOR = 3  # the single devices' trials have compiled all that there is to compile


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


def probe(device: str, patience_s: float = child.PATIENCE_S, on_wait: child.OnWait | None = None) -> Trials:
    """Each device gets a process of its own, since one CUDA error spoils all that follows it."""
    answer = child.ask(_run_trials, device, patience_s=patience_s * _TRIALS_PATIENCE_FACTOR, on_wait=on_wait)
    return Trials(device, answer.facts.get("trials", ()), answer.failure, answer.log)


def _run_trials(send: child.Send, device: str) -> None:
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
        done.append(Trial(name, found.seconds, found.first_seconds, expected.seconds, difference, kernel))
        send(trials=tuple(done))


@dataclass(frozen=True)
class AllReduce:
    devices: tuple[str, ...]
    seconds: float = 0.0  # the best run after the first
    correct: bool = False
    with_nccl: bool = False
    size_bytes: int = ALL_REDUCE_BYTES
    failure: child.Failure | None = None
    log: str = ""

    @property
    def bytes_per_second(self) -> float:
        """What each device sends in a ring, which is the figure that `speed` takes as the link's."""
        return 2 * (len(self.devices) - 1) / len(self.devices) * self.size_bytes / self.seconds


def probe_all_reduce(
    devices: Sequence[str], patience_s: float = child.PATIENCE_S, on_wait: child.OnWait | None = None
) -> AllReduce:
    """A timed sum over all the devices, made as a training step makes it."""
    answer = child.ask(_run_all_reduce, *devices, patience_s=patience_s * _ALL_REDUCE_PATIENCE_FACTOR, on_wait=on_wait)
    return AllReduce(tuple(devices), **answer.facts, failure=answer.failure, log=answer.log)


def _run_all_reduce(send: child.Send, *devices: str) -> None:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    send(stage=f"starting TensorFlow on {', '.join(devices)}")
    from deepspeech_tf.backend import tf
    from deepspeech_tf.tools.doctor import workloads

    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)
    if devices[-1].startswith("CPU"):
        workloads.claim(devices[-1])
    strategy = tf.distribute.MirroredStrategy(devices)

    def on_replica() -> tf.Tensor:
        context = tf.distribute.get_replica_context()
        # Random, or it would be summed once and for all while the graph is optimised.
        own = tf.cast(context.replica_id_in_sync_group + 1, tf.float32) + tf.floor(tf.random.uniform([]))
        total = context.all_reduce("SUM", tf.fill([ALL_REDUCE_BYTES // 4], own))
        return tf.stack([tf.reduce_min(total), tf.reduce_max(total)])

    function = tf.function(lambda: strategy.experimental_local_results(strategy.run(on_replica)), autograph=False)
    send(stage="running the all-reduce")
    times, found = [], set()
    for _ in range(1 + _TIMED_RUNS):
        started = time.perf_counter()
        found |= {value for extremes in function() for value in extremes.numpy().tolist()}
        times.append(time.perf_counter() - started)
    with_nccl = any(
        op.type == "NcclAllReduce" or (op.type == "CollectiveReduceV2" and op.get_attr("communication_hint") == b"NCCL")
        for op in function.get_concrete_function().graph.get_operations()
    )
    send(seconds=min(times[1:]), correct=found == {len(devices) * (len(devices) + 1) / 2}, with_nccl=with_nccl)
