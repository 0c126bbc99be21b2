"""--strategy parameter_server: each worker takes the weights, computes an update by itself, and sends it back.

`ParameterServerStrategy` places the variables. A graph that the chief has traced cannot hold a worker's input pipeline
or its Numba kernels, so here it only moves tensors, and calls a Python function of the worker's own program. The chief
assigns the batches and applies one update at a time. docs/cluster.md says why `ClusterCoordinator` does not do that.
"""

import collections
import functools
import itertools
import json
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.console import native_noise_hidden
from deepspeech_tf.data.batching import Plan
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.pipeline import Batch, Draws
from deepspeech_tf.data.read_ahead import reader_pool
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference.scoring import Evaluation
from deepspeech_tf.models.build import named_weights
from deepspeech_tf.training.batches import assemble_update, or_filler
from deepspeech_tf.training.distributed import loopback
from deepspeech_tf.training.distributed.channel import Channel
from deepspeech_tf.training.distributed.engine import DistributedEngine, all_reduce_graph
from deepspeech_tf.training.distributed.topology import Topology
from deepspeech_tf.training.distributed.watchdog import COMPUTING, CONNECTING, EXCHANGING, READING
from deepspeech_tf.training.metrics import ReplicaStats, StepRecord
from deepspeech_tf.training.optimizers import assign, build_optimizer, pack, unpack
from deepspeech_tf.training.step import StepResult, TrainStep

_CHIEF = "/job:chief/replica:0/task:0/device:CPU:0"
_MAX_SHARD_BYTES = 2e9  # protobuf's limit on one tensor between processes
_READ_AHEAD = 2  # updates that a worker reads while it computes


def start_server(topology: Topology) -> Any:
    """It holds no GPU: those belong to the worker's own program."""
    cluster, me = tf.train.ClusterSpec(topology.addresses), topology.me
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    with loopback.confined(topology), native_noise_hidden():
        return tf.distribute.Server(cluster, me.job, me.index, "grpc", config)


def _unpack_named(vector: tf.Tensor, like: Mapping[str, Any]) -> dict[str, tf.Tensor]:
    return dict(zip(like, unpack(vector, list(like.values())), strict=True))


def _assign_packed(variables: Mapping[str, Any], vector: tf.Tensor) -> None:
    for name, value in _unpack_named(vector, variables).items():
        variables[name].assign(value)


class Shard:
    """One server's weights, with their optimiser state."""

    def __init__(self, strategy: Any, weights: dict[str, Any], step: TrainStep, precision: str) -> None:
        first = next(iter(weights.values()))
        self.weights, self.device = weights, first.device
        trained = {name: weights[name] for name in step.weights if name in weights}
        self._statistics = {name: weights[name] for name in step.statistics if name in weights}
        with strategy.scope(), strategy.extended.colocate_vars_with(first):
            self._optimizer = build_optimizer(trained, step.optimizer.options, step.output_layer, precision)
        self.updated, self.state = trained | self._statistics, weights | self._optimizer.state
        self.read, self.write = tf.function(self._read, autograph=False), tf.function(self._write, autograph=False)

    def _read(self) -> tf.Tensor:
        with tf.device(self.device):
            vector = pack(list(self.state.values()))
        with tf.device(_CHIEF):
            return tf.identity(vector)

    def _write(self, vector: tf.Tensor) -> None:
        with tf.device(self.device):
            _assign_packed(self.state, vector)

    def apply(self, update: tf.Tensor, rate: tf.Tensor) -> None:
        with tf.device(self.device):
            values = _unpack_named(update, self.updated)
            self._optimizer.apply([values[name] for name in self._optimizer.weights], rate, tf.constant(True))
            for name, variable in self._statistics.items():
                assign(variable, values[name])


class Servers:
    """The chief's handle on the variables that the parameter servers hold."""

    def __init__(self, strategy: Any, step: TrainStep, precision: str) -> None:
        self.step, self._weights = step, named_weights(step.network)
        self._local = self._weights | step.optimizer.state
        by_device: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        with strategy.scope():
            # The strategy places variables on the servers in turn, so this order gives each about as much.
            for name, weight in sorted(self._weights.items(), key=lambda item: -item[1].shape.num_elements()):
                variable = tf.Variable(functools.partial(tf.zeros, weight.shape), trainable=False)
                by_device[variable.device][name] = variable
        self._shards = [Shard(strategy, weights, step, precision) for weights in by_device.values()]
        self._updated_shards = [shard for shard in self._shards if shard.updated]
        sizes = [4 * sum(each.shape.num_elements() for each in shard.state.values()) for shard in self._shards]
        if max(sizes) > _MAX_SHARD_BYTES:
            enough = max(len(sizes) + 1, math.ceil(sum(sizes) / _MAX_SHARD_BYTES))
            raise UserError(
                f"A parameter server can hold {_MAX_SHARD_BYTES / 1e9:g} GB of weights and optimiser state, and there "
                f"are {sum(sizes) / 1e9:.1f} GB. Use --parameter_servers {enough}, or --strategy multi_worker."
            )
        signature = [[tf.TensorSpec([None])] * len(self._updated_shards), tf.TensorSpec([])]
        self.apply = tf.function(self._apply, input_signature=signature, autograph=False)

    def push(self) -> None:
        for shard in self._shards:
            shard.write(pack([self._local[name] for name in shard.state]))

    def pull(self) -> None:
        for shard in self._shards:
            _assign_packed({name: self._local[name] for name in shard.state}, shard.read())

    def _apply(self, updates: list[tf.Tensor], rate: tf.Tensor) -> None:
        for shard, update in zip(self._updated_shards, updates, strict=True):
            shard.apply(update, rate)

    def worker_graph(self, worker: int, token: str) -> Any:
        """A graph that takes a request to the Python function `token` of a worker, with the servers' weights.

        It returns the worker's reply, and its update, whose parts go straight to their servers and stay there.
        """
        device = f"/job:worker/replica:0/task:{worker}/device:CPU:0"

        def call(request: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
            weights, updates = {}, []
            for shard in self._shards:
                with tf.device(shard.device):
                    vector = pack(list(shard.weights.values()))
                with tf.device(device):
                    weights.update(_unpack_named(vector, shard.weights))
            with tf.device(device):
                inputs = [request, pack([weights[name] for name in self._weights])]
                reply, update = tf.raw_ops.PyFunc(input=inputs, token=token, Tout=[tf.string, tf.float32])
                values = _unpack_named(update, self.step.weights | self.step.statistics)
                vectors = [pack([values[name] for name in shard.updated]) for shard in self._updated_shards]
            for shard, vector in zip(self._updated_shards, vectors, strict=True):
                with tf.device(shard.device):
                    updates.append(tf.identity(vector))
            with tf.device(_CHIEF):
                return tf.identity(reply), updates

        return tf.function(call, autograph=False).get_concrete_function(tf.TensorSpec([], tf.string))


class ChiefEngine(DistributedEngine):
    """The chief's own copy of the network is only for loading, saving and testing."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._workers = range(len(channel.other_workers))
        self._servers: Servers | None = None
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._chief_stale = self._workers_stale = False  # the servers have newer weights
        self._records: list[StepRecord] = []
        self._stats: dict[str, ReplicaStats] = {}

    def _connect(self, gpus: int) -> Any:
        self._tokens = self.channel.replies()
        cluster = tf.train.ClusterSpec(self.topology.addresses)
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, task_type="chief", task_id=0)
        with loopback.confined(self.topology), native_noise_hidden():
            self._strategy = tf.distribute.ParameterServerStrategy(resolver)

    def unfreeze(self) -> None:
        self.pull_weights()
        super().unfreeze()
        self.push_weights()

    def push_weights(self) -> None:
        with self.watchdog.watch(CONNECTING):
            if self._servers is None or self._servers.step is not self.setup.step:
                precision = "float32" if self.on_gpu else self.precision  # what suits a GPU may not suit the servers
                self._servers = Servers(self._strategy, self.setup.step, precision)
                self._graphs = list(map(self._servers.worker_graph, self._workers, self._tokens))
            self._servers.push()
        self._refresh_workers()  # also a trial, so that a failure is not taken for a slow first step

    def pull_weights(self) -> None:
        if self._servers and self._chief_stale:
            with self.watchdog.watch(CONNECTING):
                self._servers.pull()
            self._chief_stale = False

    def validate(self, clips: ClipSet, between_clips: Callable[[], None]) -> Evaluation:
        if self._workers_stale:
            self._refresh_workers()
        return super().validate(clips, between_clips)

    def _refresh_workers(self) -> None:
        """Send them the weights, with nothing to compute."""
        self._wait_for_workers()
        with self.watchdog.watch(CONNECTING):
            for worker in self._workers:
                self._request(worker, {})
            for _ in self._workers:
                self._next_reply()
        self._workers_stale = False

    def _wait_for_workers(self) -> None:
        """A request travels through TensorFlow, and must not overtake a call on the control channel."""
        self.channel.call_workers("_acknowledge")
        self.channel.replies()

    def _request(self, worker: int, request: dict[str, Any]) -> None:
        def run() -> None:
            try:
                reply, update = self._graphs[worker](tf.constant(json.dumps(request)))
                self._replies.put((worker, json.loads(reply.numpy()), update))
            except Exception as error:
                self._replies.put(error)

        threading.Thread(target=run, daemon=True).start()

    def _next_reply(self) -> tuple[int, dict[str, Any], list[tf.Tensor]]:
        """From whichever worker is ready first."""
        if isinstance(result := self._replies.get(), Exception):
            raise result
        worker, reply, update = result
        for stats in map(ReplicaStats.from_json, reply["replicas"]):
            self._stats.setdefault(stats.name, ReplicaStats(stats.name)).add(stats)
        return worker, reply, update

    def start_epoch(self, clips: ClipSet, plan: Plan, first: int, draws: Draws) -> None:
        self._wait_for_workers()
        self._epoch = {"first": first, "draws": draws, "first_step": self.setup.progress.step}
        positions, workers = range(first, len(plan)), len(self._workers)
        self._assigned = [list(positions[worker : _READ_AHEAD * workers : workers]) for worker in self._workers]
        self._unassigned = iter(positions[_READ_AHEAD * workers :])
        for worker in self._workers:
            self._dispatch(worker)

    def _dispatch(self, worker: int) -> None:
        positions = [*self._assigned[worker], *itertools.islice(self._unassigned, 1)]
        if positions:
            self._request(worker, {"positions": positions, **self._epoch})
        self._assigned[worker] = positions[1:]

    def step(self, number: int, rate: float) -> None:
        with self.watchdog.watch(EXCHANGING):
            worker, reply, update = self._next_reply()
        self._records.append(record := StepRecord(*reply["record"]))
        if self._servers and record.applied:
            with self.watchdog.watch(CONNECTING):
                self._servers.apply(update, rate)
            self._chief_stale = self._workers_stale = True
        self._dispatch(worker)

    def timed_step(self, number: int, rate: float) -> dict[str, float]:
        self.step(number, rate)
        return {}

    def read(self) -> tuple[list[StepRecord], list[ReplicaStats]]:
        records, replicas = self._records, [self._stats[name] for name in sorted(self._stats)]
        self._records, self._stats = [], {name: ReplicaStats(name) for name in self._stats}
        return records, replicas


class WorkerEngine(DistributedEngine):
    CALLS = (*DistributedEngine.CALLS, "_acknowledge", "_answer")

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._readers = reader_pool()
        self._reading: dict[int, tuple[list[Plan], list[Iterable[Batch]]]] = {}  # by position in the epoch's plan
        self._epoch = -1
        self._warm_step: TrainStep | None = None

    def start(self, options: DeviceOptions) -> Runtime:
        started = super().start(options)
        if started.replicas > 1:
            with self.watchdog.watch(CONNECTING):  # a trial, so that a hang is not taken for a slow first step
                all_reduce_graph(started.strategy, 1)(np.ones(1, np.float32)).numpy()
        return started

    def _connect(self, gpus: int) -> Any:
        def on_request(request: bytes, weights: np.ndarray) -> tuple[bytes, np.ndarray]:
            answer: Future[tuple[bytes, np.ndarray]] = Future()
            self.channel.call_main_thread("_answer", request=json.loads(request), weights=weights, answer=answer)
            return answer.result()

        self._server = start_server(self.topology)
        # Tracing registers the function under a token, by which any graph that runs in this process can call it.
        self._registration = tf.function(
            lambda *inputs: tf.numpy_function(on_request, inputs, [tf.string, tf.float32]), autograph=False
        ).get_concrete_function(tf.TensorSpec([], tf.string), tf.TensorSpec([None]))
        [call] = [op for op in self._registration.graph.get_operations() if op.type == "PyFunc"]
        self.channel.reply(call.get_attr("token").decode())

    def _acknowledge(self) -> None:
        self.channel.reply(True)

    @functools.cached_property
    def _load_weights(self) -> Any:
        load = functools.partial(_assign_packed, self.setup.own_weights)
        return tf.function(load, input_signature=[tf.TensorSpec([None])], autograph=False)

    def _answer(self, request: dict[str, Any], weights: np.ndarray, answer: Future[tuple[bytes, np.ndarray]]) -> None:
        self._load_weights(weights)
        step = self.setup.step
        if request:
            record, update = self._compute(**request)
        else:
            size = sum(each.shape.num_elements() for each in (step.weights | step.statistics).values())
            record, update = None, np.zeros(size, np.float32)
        replicas = [stats.to_json() for stats in self._recorder.read()]
        if self._warm_step is not step:  # its first update includes tracing, and is left out of the speeds
            replicas = [ReplicaStats(each["name"]).to_json() for each in replicas]
            self._warm_step = step if request else None
        answer.set_result((json.dumps({"record": record, "replicas": replicas}).encode(), update))

    def _compute(
        self, positions: Sequence[int], first: int, draws: list[Any], first_step: int
    ) -> tuple[StepRecord | None, np.ndarray]:
        """The update at the first of `positions` in the epoch's plan. The others are read ahead."""
        start, step = Draws(*draws), self.setup.step
        if start.epoch != self._epoch:
            self._epoch, (self._clips, self._plan) = start.epoch, self.setup.plan_epoch(start.epoch)
        for position in positions:
            if position not in self._reading:
                self._start_reading(position, start._replace(clock=start.clock + (position - first) * start.clock_step))
        with self.watchdog.watch(READING):
            asked, (parts, batches) = time.perf_counter(), self._reading.pop(positions[0])
            update = assemble_update(parts, list(map(iter, batches)))
            self._recorder.add_input_wait(time.perf_counter() - asked)
        explained = out_of_memory_explained(self._clips, self._plan[positions[0]])
        with self.watchdog.watch(COMPUTING), explained, self._computing(update):
            losses, sums = step.accumulate(update.micro_batches, first_step + positions[0] - first)
            applied, rescaled, vector = step.packed_update(sums)
            return self._read_result(update.indices, StepResult(losses, applied, rescaled)), vector.numpy()

    def _start_reading(self, position: int, draws: Draws) -> None:
        def load(indices: np.ndarray) -> Batch:
            return Batch(*self.setup.pipeline.load(self._clips, or_filler(self._clips, indices), draws))

        parts = self.setup.batches.split(self._clips, self._plan[position])
        self._reading[position] = parts, [self._readers.map(load, replica) for replica in parts]
