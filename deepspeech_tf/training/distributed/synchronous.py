"""--strategy multi_worker: every worker holds the weights, and all apply the same all-reduced update."""

import dataclasses
import math
from typing import Any

import numpy as np

from deepspeech_tf import private_api
from deepspeech_tf.backend import tf
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.console import native_noise_hidden
from deepspeech_tf.data.batching import Plan
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.pipeline import Draws
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.errors import UserError
from deepspeech_tf.training.batches import Update
from deepspeech_tf.training.distributed import loopback
from deepspeech_tf.training.distributed.engine import DistributedEngine, all_reduce_graph
from deepspeech_tf.training.distributed.topology import Task
from deepspeech_tf.training.distributed.watchdog import COMPUTING, CONNECTING, EXCHANGING, READING
from deepspeech_tf.training.metrics import ReplicaStats, StepRecord
from deepspeech_tf.training.step import StepResult

_BROADCAST_SIZE = 2**20  # a collective op keeps the shape that it was first given
_DAY_MS = 24 * 3600 * 1000


def _disable_tensorflow_heartbeat(chief: Task) -> None:
    """TensorFlow would end the run after 10 s of silence, whatever --worker_timeout says. It has no public setting."""
    leader = f"/job:{chief.job}/replica:0/task:{chief.index}"
    private_api.tensorflow_context().configure_coordination_service(
        "standalone", leader, heartbeat_timeout_in_ms=_DAY_MS
    )


class SynchronousEngine(DistributedEngine):
    CALLS = (*DistributedEngine.CALLS, "push_weights", "_follow_epoch", "_follow_step", "_read_for_chief")

    def start(self, options: DeviceOptions) -> Runtime:
        started = super().start(options)
        rank = self.topology.workers.index(self.topology.me)
        self.runtime = dataclasses.replace(started, first_replica=rank * self._replicas_per_worker)
        self._all_reduce = all_reduce_graph(started.strategy, _BROADCAST_SIZE)
        self._broadcast(np.zeros(1, np.float32))  # a trial, so that a failure is not taken for a slow first step
        return self.runtime

    def _connect(self, gpus: int) -> Any:
        if not gpus and self._replicas_per_worker > 1:
            raise UserError(
                "--cpu_replicas does not work with --strategy multi_worker, where TensorFlow gives each worker one "
                "CPU device. Start more workers instead."
            )
        me, kinds = self.topology.me, tf.distribute.experimental.CommunicationImplementation
        cluster = tf.train.ClusterSpec(self.topology.addresses)
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            cluster, task_type=me.job, task_id=me.index, num_accelerators={"GPU": gpus}, rpc_layer="grpc"
        )
        options = tf.distribute.experimental.CommunicationOptions(implementation=kinds.NCCL if gpus else kinds.RING)
        _disable_tensorflow_heartbeat(self.topology.chief)
        with loopback.confined(self.topology), native_noise_hidden():
            return tf.distribute.MultiWorkerMirroredStrategy(resolver, options)

    def push_weights(self) -> None:
        self.channel.call_workers("push_weights")
        for_all = [*self.setup.own_weights.values(), *self.setup.step.state.values()]
        values = self._broadcast(np.concatenate([np.ravel(each.numpy()) for each in for_all], dtype=np.float32))
        ends = np.cumsum([variable.shape.num_elements() for variable in for_all])
        for variable, part in zip(for_all, np.split(values, ends[:-1]), strict=True):
            variable.assign(part.reshape(variable.shape))

    def _broadcast(self, values: np.ndarray) -> np.ndarray:
        """Overwrite `values` with the chief's, by adding zeros to those."""
        if not self.channel.is_chief:
            values[:] = 0
        with self.watchdog.watch(CONNECTING):
            for part in np.array_split(values, math.ceil(len(values) / _BROADCAST_SIZE)):
                part[:] = self._all_reduce(np.pad(part, (0, _BROADCAST_SIZE - len(part)))).numpy()[: len(part)]
                self.watchdog.note_progress()
        return values

    def start_epoch(self, clips: ClipSet, plan: Plan, first: int, draws: Draws) -> None:
        self.channel.call_workers("_follow_epoch", first=first, draws=draws)
        super().start_epoch(clips, plan, first, draws)

    def _next_update(self) -> Update:
        with self.watchdog.watch(READING):
            return super()._next_update()

    def _run_step(self, update: Update, number: int, rate: float) -> None:
        self.channel.call_workers("_follow_step", number=number, rate=rate)
        with self.watchdog.watch(COMPUTING), self._computing(update):
            losses, sums = self.setup.step.accumulate(update.micro_batches, number)
        with self.watchdog.watch(EXCHANGING):
            self._unread.append((update.indices, StepResult(losses, *self.setup.step.apply(sums, rate))))

    def read(self) -> tuple[list[StepRecord], list[ReplicaStats]]:
        self.channel.call_workers("_read_for_chief")
        records, replicas = super().read()
        for their_records, their_replicas in self.channel.replies():
            replicas += map(ReplicaStats.from_json, their_replicas)
            for record, (indices, losses, audio_seconds, *_) in zip(records, their_records, strict=True):
                record.indices.extend(indices)
                record.losses.extend(losses)
                record.audio_seconds.extend(audio_seconds)
        return records, replicas

    # The other workers' side

    def _follow_epoch(self, first: int, draws: list[Any]) -> None:
        clips, plan = self.setup.plan_epoch(Draws(*draws).epoch)
        self.start_epoch(clips, plan, first, Draws(*draws))
        self._plan_left = iter(plan[first:])
        self._fetch_update()

    def _fetch_update(self) -> None:
        """Before the chief calls for the step, so that this worker's wait for input is measured in full."""
        self._indices = next(self._plan_left, None)
        if self._indices is not None:
            self._update = self._next_update()

    def _follow_step(self, number: int, rate: float) -> None:
        with out_of_memory_explained(self._clips, self._indices):
            self._run_step(self._update, number, rate)
        self._fetch_update()

    def _read_for_chief(self) -> None:
        records, replicas = super().read()
        self.channel.reply((records, [stats.to_json() for stats in replicas]))
