"""--strategy multi_worker: every worker holds the weights, and all apply the same all-reduced update."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import native_noise_hidden
from deepspeech_tf.data.batching import Plan
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.pipeline import Draws
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.devices.runtime import Runtime, on_replicas
from deepspeech_tf.errors import UserError
from deepspeech_tf.models.build import named_weights
from deepspeech_tf.training import feed
from deepspeech_tf.training.crew import Reading
from deepspeech_tf.training.distributed import loopback
from deepspeech_tf.training.distributed.member import Member
from deepspeech_tf.training.distributed.steps import summed
from deepspeech_tf.training.distributed.topology import Task
from deepspeech_tf.training.distributed.watchdog import COMPUTING, CONNECTING, EXCHANGING, READING
from deepspeech_tf.training.gauges import Work
from deepspeech_tf.training.step import StepResult

_BROADCAST_SIZE = 2**20  # a collective keeps the shape that it was first given
_DAY_MS = 24 * 3600 * 1000


def _leave_heartbeats_to_the_link(chief: Task) -> None:
    """TensorFlow would end the run after 10 s of silence, whatever --worker_timeout says. It has no public setting."""
    from tensorflow.python.eager import context

    leader = f"/job:{chief.job}/replica:0/task:{chief.index}"
    context.context().configure_coordination_service("standalone", leader, heartbeat_timeout_in_ms=_DAY_MS)


class InStep(Member):
    def start(self, config: Config) -> Runtime:
        started = super().start(config)
        rank = self.topology.workers.index(self.topology.me)
        self.runtime = dataclasses.replace(started, first_replica=rank * self.local_replicas)
        self._unread: list[tuple[np.ndarray, tf.Tensor]] = []
        with self.watchdog.over(CONNECTING):  # a trial, before a failure can be mistaken for a slow first step
            self._from_chief(np.zeros(1, np.float32))
        return self.runtime

    def connect(self, cards: Sequence[int], cpu_replicas: int) -> Any:
        if cpu_replicas > 1 and not cards:
            raise UserError(
                "--cpu_replicas does not work with --strategy multi_worker, where TensorFlow gives each worker one "
                "CPU device. Start more workers instead."
            )
        me, kinds = self.topology.me, tf.distribute.experimental.CommunicationImplementation
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec(self.topology.addresses),
            task_type=me.job,
            task_id=me.index,
            num_accelerators={"GPU": len(cards)},
            rpc_layer="grpc",
        )
        options = tf.distribute.experimental.CommunicationOptions(implementation=kinds.NCCL if cards else kinds.RING)
        _leave_heartbeats_to_the_link(self.topology.chief)
        with loopback.confined(self.topology), native_noise_hidden():
            return tf.distribute.MultiWorkerMirroredStrategy(resolver, options)

    def orders(self) -> dict[str, Callable[..., object]]:
        return super().orders() | {"epoch": self._follow_epoch, "step": self._follow_step, "read": self._report}

    def publish(self) -> None:
        self.order("publish")
        state = {**named_weights(self.setup.model), **self.setup.step.state}
        sizes = [variable.shape.num_elements() for variable in state.values()]
        values = np.zeros(sum(sizes), np.float32)
        parts = np.split(values, np.cumsum(sizes)[:-1])
        if self.link.leads:
            for part, variable in zip(parts, state.values(), strict=True):
                part[:] = np.ravel(variable.numpy())
        with self.watchdog.over(CONNECTING):
            self._from_chief(values)
        if not self.link.leads:
            for part, variable in zip(parts, state.values(), strict=True):
                variable.assign(part.reshape(variable.shape))

    def _from_chief(self, values: np.ndarray) -> None:
        """Fills `values`, which are zeros on all the others."""
        for part in np.array_split(values, math.ceil(len(values) / _BROADCAST_SIZE)):
            part[:] = self._summed(np.pad(part, (0, _BROADCAST_SIZE - len(part)))).numpy()[: len(part)]
            self.watchdog.renew()

    @functools.cached_property
    def _summed(self) -> Any:
        def over_workers(vector: tf.Tensor) -> tf.Tensor:
            vectors = [vector, *[tf.zeros_like(vector)] * (self.local_replicas - 1)]
            return on_replicas(self.runtime.strategy, summed, vectors)[0]

        return tf.function(over_workers, input_signature=[tf.TensorSpec([_BROADCAST_SIZE])], autograph=False)

    def start_epoch(self, clips: ClipSet, plan: Plan, first: int, draws: Draws) -> None:
        self.order("epoch", first=first, draws=draws)
        self._clips = clips
        super().start_epoch(clips, plan, first, draws)

    def next_update(self) -> feed.Update:
        with self.watchdog.over(READING):
            return super().next_update()

    def step(self, update: feed.Update, number: int, rate: float) -> StepResult:
        self.order("step", number=number, rate=rate)
        started = time.perf_counter()
        with self.watchdog.over(COMPUTING):
            losses, vectors = self.halved_step.local_sums(update.passes, number)
        self.count_step(update, started)
        with self.watchdog.over(EXCHANGING):
            return StepResult(losses, *self.halved_step.all_reduce_and_apply(vectors, rate))

    def read(self) -> Reading:
        self.order("read")
        work, others = self.gauges.read(), []
        for task in self.link.others:
            report = self.link.receive(task)["value"]
            work += map(Work.from_json, report["work"])
            others.append([(np.array(indices), np.array(losses)) for indices, losses in report["steps"]])
            self._clips.seconds[report["read"]] = report["seconds"]  # which --trim_silence changes
        return Reading(work, others)

    def _follow_epoch(self, first: int, draws: list[Any]) -> None:
        clips, plan = self.epoch_plan(Draws(*draws).epoch)
        self.start_epoch(clips, plan, first, Draws(*draws))
        self._batches = iter(plan[first:])
        self._take_next()

    def _take_next(self) -> None:
        """Before it is ordered, so that this worker's wait for input and the chief's do not add up."""
        self._batch = next(self._batches, None)
        if self._batch is not None:
            self._update = self.next_update()

    def _follow_step(self, number: int, rate: float) -> None:
        with out_of_memory_explained(self._clips, self._batch):
            self._unread.append((self._update.indices, self.step(self._update, number, rate).losses))
        self._take_next()

    def _report(self) -> None:
        read = [index for indices, _ in self._unread for index in indices.tolist() if index != feed.FILLER]
        self.link.answer(
            {
                "steps": [(indices.tolist(), losses.numpy().tolist()) for indices, losses in self._unread],
                "read": read,
                "seconds": self._clips.seconds[read].tolist(),
                "work": [dataclasses.asdict(work) for work in self.gauges.read()],
            }
        )
        self._unread = []
