"""Measurements of training: each step's losses, each replica's speed, and the time of a step's phases."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from deepspeech_tf import console
from deepspeech_tf.backend import tf
from deepspeech_tf.console import log
from deepspeech_tf.devices import machine
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.tools.doctor.gpu_meter import GpuMeter, GpuSample

_GPU_SAMPLE_INTERVAL_S = 0.5
_GPU_TIMED_FIRST, _GPU_TIMED_EVERY = 3, 20  # steps
_STRAGGLER_RATIO, _IDLE_RATIO = 1.3, 0.5  # to the other replicas
_MIN_STEPS_TO_COMPARE = 5


class StepRecord(NamedTuple):
    """A step's result, read back from the device. The lists have an entry for each clip."""

    indices: list[int]
    losses: list[float]
    audio_seconds: list[float]
    applied: bool
    rescaled: bool


@dataclass
class ReplicaStats:
    """Sums over some steps of one replica."""

    name: str
    steps: int = 0
    clips: int = 0
    busy_seconds: float = 0.0  # computing, and not waiting for input or for other replicas
    input_wait_seconds: float = 0.0
    peak_memory_bytes: int = 0  # TensorFlow's on a GPU, else that of the process
    gpu: list[GpuSample] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "ReplicaStats":
        samples = [GpuSample(**{**each, "throttling": tuple(each["throttling"])}) for each in fields["gpu"]]
        return cls(**{**fields, "gpu": samples})

    def add(self, other: "ReplicaStats") -> None:
        self.steps += other.steps
        self.clips += other.clips
        self.busy_seconds += other.busy_seconds
        self.input_wait_seconds += other.input_wait_seconds
        self.peak_memory_bytes = max(self.peak_memory_bytes, other.peak_memory_bytes)
        self.gpu += other.gpu

    def per_step(self, total: float) -> float:
        return total / max(1, self.steps)


def mean_utilisation(gpu: Sequence[GpuSample]) -> float | None:
    known = [sample.utilisation for sample in gpu if sample.utilisation is not None]
    return statistics.fmean(known) if known else None


class ReplicaRecorder:
    """Collects the statistics of this process's replicas."""

    def __init__(self, runtime: Runtime, process: str = "") -> None:
        """`process` is this one's name, if there are others."""
        self._devices = runtime.input_devices
        cards = [f"GPU {index}" for index in runtime.gpu_indices]
        names = cards or [f"CPU replica {index}" for index in range(len(self._devices))]
        if process:
            names = [process] if len(names) == 1 else [f"{process} {name}" for name in names]
        self._meters = GpuMeter.open_all(runtime.gpu_indices) if cards else [None] * len(names)
        if unwatched := [card for card, meter in zip(cards, self._meters, strict=False) if not meter]:
            log.warning("NVML does not answer, so the utilisation of %s cannot be watched.", ", ".join(unwatched))
        self._stats = [ReplicaStats(name) for name in names]
        self._sampled_at = -np.inf

    def add_input_wait(self, seconds: float) -> None:
        for stats in self._stats:  # they all wait until each has its batch
            stats.input_wait_seconds += seconds

    def add_step(self, clip_counts: Sequence[int], busy_seconds: Sequence[float]) -> None:
        for stats, clips, seconds in zip(self._stats, clip_counts, busy_seconds, strict=True):
            stats.add(ReplicaStats("", steps=1, clips=clips, busy_seconds=seconds))

    def read(self) -> list[ReplicaStats]:
        """Statistics of the steps since the previous read. It does not wait for any device."""
        done, self._stats = self._stats, [ReplicaStats(stats.name) for stats in self._stats]
        sample_due = time.monotonic() - self._sampled_at > _GPU_SAMPLE_INTERVAL_S
        for stats, device, meter in zip(done, self._devices, self._meters, strict=True):
            peak = tf.config.experimental.get_memory_info(device)["peak"] if device else machine.peak_memory_bytes()
            stats.peak_memory_bytes = peak or 0
            if meter and sample_due and (sample := meter.sample()):
                stats.gpu, self._sampled_at = [sample], time.monotonic()
        return done


class ReplicaTotals:
    """The statistics of every replica in the run, side by side."""

    def __init__(self) -> None:
        self.replicas: dict[str, ReplicaStats] = {}
        self._seconds = 0.0

    def add(self, replicas: Sequence[ReplicaStats], elapsed_s: float) -> None:
        self._seconds += elapsed_s
        for stats in replicas:
            self.replicas.setdefault(stats.name, ReplicaStats(stats.name)).add(stats)

    def figures(self) -> list[dict[str, Any]]:
        return [
            {
                "name": stats.name,
                "steps": stats.steps,
                "clips": stats.clips,
                "step_seconds": stats.busy_seconds / stats.steps if stats.steps else None,
                "input_wait_seconds": stats.input_wait_seconds,
                "clips_per_second": stats.clips / self._seconds,
                "peak_memory_bytes": stats.peak_memory_bytes,
                "gpu_utilisation": mean_utilisation(stats.gpu),
            }
            for stats in self.replicas.values()
        ]

    def table(self) -> str:
        replicas, seconds = self.replicas.values(), self._seconds
        rows = [("", "step", "input wait", "clips/s", "peak memory", "GPU busy")]
        for stats in replicas:
            utilisation = mean_utilisation(stats.gpu)
            row = (
                stats.name,
                f"{1000 * stats.per_step(stats.busy_seconds):.0f} ms",
                f"{stats.input_wait_seconds / seconds:.0%}",
                f"{stats.clips / seconds:.1f}",
                f"{stats.peak_memory_bytes / 2**30:.2f} GiB",
                "" if utilisation is None else f"{utilisation:.0%}",
            )
            rows.append(row)
        rows.append(("in all", "", "", f"{sum(stats.clips for stats in replicas) / seconds:.1f}", "", ""))
        columns = 6 if any(stats.gpu for stats in replicas) else 5
        return console.table([row[:columns] for row in rows], right=range(1, columns), indent=2)

    def outliers(self) -> Iterator[tuple[str, str]]:
        """The name of each replica that is idle or holds the others up, and a warning about it."""
        replicas = self.replicas.values()
        if len(replicas) > 1 and max(stats.steps for stats in replicas) >= _MIN_STEPS_TO_COMPARE:
            for stats in replicas:
                others = [other for other in replicas if other is not stats]
                if warning := _idle(stats, others) or _straggling(stats, others):
                    yield stats.name, warning


def _idle(own: ReplicaStats, others: Sequence[ReplicaStats]) -> str:
    if not own.steps:
        return f"{own.name} is idle: it has finished no step. It is far slower, or an epoch has too few batches."
    clips, usual_clips = own.per_step(own.clips), max(other.per_step(other.clips) for other in others)
    if clips < _IDLE_RATIO * usual_clips:
        return (
            f"{own.name} is mostly idle: it gets {clips:.1f} clips a step, and another {usual_clips:.1f}. "
            "The updates hold too few clips for all devices. Use larger batches, or fewer devices."
        )
    busy = mean_utilisation(own.gpu)
    others_busy = [each for other in others if (each := mean_utilisation(other.gpu)) is not None]
    if busy is not None and others_busy and busy < _IDLE_RATIO * statistics.median(others_busy):
        return (
            f"{own.name} is mostly idle: it is busy {busy:.0%} of the time, and the others "
            f"{statistics.median(others_busy):.0%}. It waits for its input or for a slower card."
        )
    return ""


def _straggling(own: ReplicaStats, others: Sequence[ReplicaStats]) -> str:
    # A replica that gets fewer clips is quick for that reason alone.
    peers = [each for each in others if each.steps and each.clips / each.steps >= _IDLE_RATIO * own.clips / own.steps]
    if not peers:
        return ""
    busy_ms, wait_ms = 1000 * own.busy_seconds / own.steps, 1000 * own.input_wait_seconds / own.steps
    usual_busy_ms = statistics.median(1000 * peer.busy_seconds / peer.steps for peer in peers)
    usual_wait_ms = statistics.median(1000 * peer.input_wait_seconds / peer.steps for peer in peers)
    if busy_ms + wait_ms <= _STRAGGLER_RATIO * (usual_busy_ms + usual_wait_ms):
        return ""
    if wait_ms - usual_wait_ms > busy_ms - usual_busy_ms:
        return (
            f"{own.name} is a straggler: it waits {wait_ms:.0f} ms a step for input, and the others "
            f"{usual_wait_ms:.0f} ms. Give it a faster disk or more CPU cores, or pass --feature_cache."
        )
    return (
        f"{own.name} is a straggler: its step takes {busy_ms:.0f} ms, and the others' {usual_busy_ms:.0f} ms. "
        "See what else runs on it, or leave it out if it is a slower device."
    )


class GpuTimer:
    """Times each GPU until it has its gradient, from inside the graph: whole steps end together on all of them.

    Timing makes the host wait for the GPUs, so only the first few steps and then every twentieth are timed.
    """

    def __init__(self, replicas: int) -> None:
        self.busy_seconds = [0.0] * replicas  # in the latest timed step
        self._started = 0.0
        self._step, self._steps_seen, self._timing = -1, 0, True
        with tf.device("/CPU:0"):
            self._timing_in_graph = tf.Variable(True, trainable=False)

    def start(self, step: int, micro_batch: int) -> None:
        if step != self._step:
            self._step, self._steps_seen = step, self._steps_seen + 1
        timing = self._steps_seen <= _GPU_TIMED_FIRST or self._steps_seen % _GPU_TIMED_EVERY == 0
        if timing != self._timing:
            self._timing = timing
            self._timing_in_graph.assign(timing)
        if timing and micro_batch == 0:
            self.busy_seconds = [0.0] * len(self.busy_seconds)
        self._started = time.perf_counter()

    def stop_after(self, gradient: tf.Tensor, losses: tf.Tensor) -> tf.Tensor:
        """Returns `losses`, made to depend on an op that notes the time once `gradient` is ready."""

        def note_time(replica: np.ndarray, _: np.ndarray) -> np.ndarray:
            self.busy_seconds[replica % len(self.busy_seconds)] += time.perf_counter() - self._started
            return np.zeros([], np.float32)

        def timed() -> tf.Tensor:  # tf.timestamp would wait for the other replicas
            with tf.device("/CPU:0"):
                zero = tf.ensure_shape(tf.numpy_function(note_time, inputs, tf.float32, stateful=False), [])
            return losses + zero

        inputs = [tf.distribute.get_replica_context().replica_id_in_sync_group, tf.reshape(gradient, [-1])[:1]]
        with tf.device("/CPU:0"):
            untimed = tf.logical_not(self._timing_in_graph)
        return tf.cond(untimed, lambda: losses, timed)


def wait_for_gpus() -> None:
    """Those of this process. `tf.test.experimental.sync_devices` would also try to reach other workers' devices."""
    for index in range(len(tf.config.get_visible_devices("GPU"))):
        with tf.device(f"/GPU:{index}"):
            tf.raw_ops.SyncDevice()


def seconds_taken(function: Callable[..., Any], *arguments: Any) -> float:
    """Until the devices have finished, not just until the work was handed to them."""
    wait_for_gpus()
    start = time.perf_counter()
    function(*arguments)
    wait_for_gpus()
    return time.perf_counter() - start


class PhaseTimer:
    """Splits a step's time into forward, loss, backward and update, given `TrainStep.phase_graphs`."""

    def __init__(self, graphs: Mapping[str, Callable[[Any], Any]]) -> None:
        self._graphs, self._warm = graphs, False

    def measure(self, micro_batches: Sequence[Any], whole_step_s: float) -> dict[str, float]:
        if not self._warm:
            self._warm = True
            self.measure(micro_batches, whole_step_s)
        seconds: dict[str, float] = {}
        for name, graph in self._graphs.items():
            end_s = sum(seconds_taken(graph, micro_batch) for micro_batch in micro_batches)
            seconds[name] = max(0.0, min(end_s, whole_step_s) - sum(seconds.values()))
        return {**seconds, "update": max(0.0, whole_step_s - sum(seconds.values()))}
