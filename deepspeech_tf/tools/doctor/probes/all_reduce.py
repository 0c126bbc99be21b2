"""A timed sum over all the devices, made as a training step makes it."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from deepspeech_tf.tools.doctor import child

SIZE_BYTES = 2**25
_TIMED_RUNS = 3
_PATIENCE_FACTOR = 3  # the single devices' trials have compiled all that there is to compile


@dataclass(frozen=True)
class AllReduce:
    devices: tuple[str, ...]
    seconds: float = 0.0  # the best run after the first
    correct: bool = False
    with_nccl: bool = False
    size_bytes: int = SIZE_BYTES
    failure: child.Failure | None = None
    log: str = ""

    @property
    def bytes_per_second(self) -> float:
        """What each device sends in a ring, which is the figure that `speed` takes as the link's."""
        return 2 * (len(self.devices) - 1) / len(self.devices) * self.size_bytes / self.seconds


def probe(
    devices: Sequence[str], patience_s: float = child.PATIENCE_S, on_wait: Callable[[str, float], None] | None = None
) -> AllReduce:
    answer = child.ask(__name__, devices, patience_s * _PATIENCE_FACTOR, on_wait)
    found = {name: answer.facts[name] for name in ("seconds", "correct", "with_nccl") if name in answer.facts}
    return AllReduce(tuple(devices), **found, failure=answer.failure, log=answer.log)


def in_child(send: child.Send, *devices: str) -> None:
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
        total = context.all_reduce("SUM", tf.fill([SIZE_BYTES // 4], own))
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
