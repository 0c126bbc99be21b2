"""--strategy parameter_server: each worker takes the weights, computes an update by itself, and sends it back.

A graph that the chief traced cannot hold a worker's input pipeline or its Python kernels. So the graph only moves
the tensors, and calls a function that the worker's own program provides. The chief deals the batches out, and has
the servers apply one update at a time, so no step is lost to a race.
"""

import collections
import dataclasses
import functools
import json
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import native_noise_hidden
from deepspeech_tf.data.batching import Plan
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.pipeline import Batch, Draws
from deepspeech_tf.devices.machine import usable_cores
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.devices.runtime import Runtime, on_replicas
from deepspeech_tf.inference.scoring import Evaluation
from deepspeech_tf.models.build import named_weights
from deepspeech_tf.training import feed
from deepspeech_tf.training.crew import Reading
from deepspeech_tf.training.distributed import loopback
from deepspeech_tf.training.distributed.link import Link
from deepspeech_tf.training.distributed.member import Member
from deepspeech_tf.training.distributed.servers import Servers
from deepspeech_tf.training.distributed.steps import summed
from deepspeech_tf.training.distributed.topology import Task, Topology
from deepspeech_tf.training.distributed.watchdog import COMPUTING, CONNECTING, EXCHANGING, READING
from deepspeech_tf.training.feed import Layout
from deepspeech_tf.training.gauges import Work
from deepspeech_tf.training.packing import unpacked
from deepspeech_tf.training.step import StepResult

_DEALT_AHEAD = 2  # updates that a worker reads while it computes


def start_server(topology: Topology) -> Any:
    """It holds no GPU: those belong to the worker's own program."""
    cluster, me = tf.train.ClusterSpec(topology.addresses), topology.me
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    with loopback.confined(topology), native_noise_hidden():
        return tf.distribute.Server(cluster, me.job, me.index, "grpc", config)


class _Errands:
    """A thread that runs one worker's graph. TensorFlow's ClusterCoordinator cannot pick the worker."""

    def __init__(self, task: Task, graph: Any, done: queue.SimpleQueue[Any]) -> None:
        self.task, self.graph = task, graph
        self.dealt: collections.deque[int] = collections.deque()  # places in the epoch's plan
        self._jobs: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, args=(done,), daemon=True).start()

    def send(self, **job: Any) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        self._jobs.put(None)

    def _run(self, done: queue.SimpleQueue[Any]) -> None:
        for job in iter(self._jobs.get, None):
            try:
                report, vectors = self.graph(tf.constant(json.dumps(job)))
                done.put((self, json.loads(report.numpy()), vectors))
            except Exception as error:
                done.put(error)


class Coordinator(Member):
    """The chief. Its own copy of the model is only for loading, saving and testing."""

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._done: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._errands: list[_Errands] = []
        self._laid_out_for: object = None
        self._stale = False  # the servers have weights that the chief lacks
        self._workers_stale = True
        self._work: list[Work] = []

    def connect(self, cards: Sequence[int], cpu_replicas: int) -> Any:
        self._tokens = [self.link.receive(task)["value"] for task in self.link.others]
        cluster = tf.train.ClusterSpec(self.topology.addresses)
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, task_type="chief", task_id=0)
        with loopback.confined(self.topology), native_noise_hidden():
            self._strategy = tf.distribute.ParameterServerStrategy(resolver)
        return None

    def typed_layout(self, layout: Layout) -> Layout:
        return dataclasses.replace(layout, replicas=self.local_replicas)

    def thaw(self) -> None:
        super().thaw()
        self.publish()

    def publish(self) -> None:
        setup = self.setup
        self.order("names")  # an errand takes another road than the orders, and must not overtake one
        self._names = [name for task in self.link.others for name in self.link.receive(task)["value"]]
        with self.watchdog.over(CONNECTING):
            if self._laid_out_for is not setup.step:
                self._laid_out_for = setup.step
                for errands in self._errands:
                    errands.close()
                precision = "float32" if self.on_gpu else self.precision  # what suits a GPU may not suit the servers
                self._servers = Servers(self._strategy, named_weights(setup.model), setup.step, precision)
                tokens = zip(self.link.others, self._tokens, strict=True)
                self._errands = [_Errands(task, self._servers.errand(task.index, t), self._done) for task, t in tokens]
            self._servers.load()
            self._send_weights()  # also a trial, before a failure can be mistaken for a slow first step

    def fetch(self) -> None:
        if self._stale:
            with self.watchdog.over(CONNECTING):
                self._servers.fetch()
            self._stale = False

    def _next_done(self) -> tuple[_Errands, dict[str, Any], list[tf.Tensor]]:
        done = self._done.get()
        if isinstance(done, Exception):
            raise done
        return done

    def _send_weights(self) -> None:
        for errands in self._errands:
            errands.send()
        for _ in self._errands:
            self._next_done()
        self._workers_stale = False

    def evaluate(self, clips: ClipSet, between_clips: Callable[[], None]) -> Evaluation:
        if self._workers_stale:
            with self.watchdog.over(CONNECTING):
                self._send_weights()
        return super().evaluate(clips, between_clips)

    def start_epoch(self, clips: ClipSet, plan: Plan, first: int, draws: Draws) -> None:
        self._clips, self._undealt = clips, iter(range(first, len(plan)))
        self._epoch = {"first": first, "draws": draws, "step_at_0": self.setup.progress.step - first}
        for errands in self._errands * _DEALT_AHEAD:
            self._deal(errands)
        for errands in self._errands:
            self._dispatch(errands)

    def _deal(self, errands: _Errands) -> None:
        if (position := next(self._undealt, None)) is not None:
            errands.dealt.append(position)

    def _dispatch(self, errands: _Errands) -> None:
        self._deal(errands)
        if errands.dealt:
            errands.send(positions=list(errands.dealt), **self._epoch)
            errands.dealt.popleft()

    def next_update(self) -> feed.Update:
        """Whichever is ready first. It has no passes, since they have been computed."""
        with self.watchdog.over(EXCHANGING):
            self._ready = self._next_done()
        indices = np.array(self._ready[1]["indices"])
        return feed.Update([], indices, np.zeros(0))

    def step(self, update: feed.Update, number: int, rate: float) -> StepResult:
        errands, report, vectors = self._ready
        if report["applied"]:
            with self.watchdog.over(CONNECTING):
                self._servers.apply(vectors, rate)
            self._stale = self._workers_stale = True
        self._dispatch(errands)
        self._work += map(Work.from_json, report["work"])
        self._clips.seconds[update.indices[update.indices != feed.FILLER]] = report["seconds"]
        return StepResult(*(tf.constant(report[name]) for name in ("losses", "applied", "rescaled")))

    def read(self) -> Reading:
        totals = {name: Work(name) for name in self._names}
        for work in self._work:
            totals[work.name].add(work)
        self._work = []
        return Reading(list(totals.values()), [])


class Worker(Member):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._readers = ThreadPoolExecutor(min(usable_cores(), 16), "reader")
        self._reading: dict[int, tuple[list[Plan], list[list[Future[Batch]]]]] = {}
        self._epoch = -1
        self._warm_step: object = None

    def start(self, config: Config) -> Runtime:
        started = super().start(config)
        if started.replicas > 1:
            with self.watchdog.over(CONNECTING):  # a trial, before a hang can be mistaken for a slow first step
                trial = tf.function(lambda: on_replicas(started.strategy, summed, [tf.ones([1])] * started.replicas))
                trial()[0].numpy()
        return started

    def connect(self, cards: Sequence[int], cpu_replicas: int) -> Any:
        def errand(job: bytes, weights: np.ndarray) -> tuple[bytes, np.ndarray]:
            answer: Future[tuple[bytes, np.ndarray]] = Future()
            self.link.post(do="errand", job=json.loads(job), weights=weights, answer=answer)
            return answer.result()

        self._server = start_server(self.topology)
        # Tracing registers the function under a token, by which any graph that runs in this process can call it.
        self._entrance = tf.function(
            lambda *inputs: tf.numpy_function(errand, inputs, [tf.string, tf.float32]), autograph=False
        ).get_concrete_function(tf.TensorSpec([], tf.string), tf.TensorSpec([None]))
        [call] = [op for op in self._entrance.graph.get_operations() if op.type == "PyFunc"]
        self.link.answer(call.get_attr("token").decode())
        return None

    def orders(self) -> dict[str, Callable[..., object]]:
        return super().orders() | {"errand": self._errand, "names": lambda: self.link.answer(self.gauges.names)}

    @functools.cached_property
    def _assign(self) -> Any:
        variables = list(named_weights(self.setup.model).values())

        def assign(vector: tf.Tensor) -> None:
            for variable, value in zip(variables, unpacked(vector, [each.shape for each in variables]), strict=True):
                variable.assign(value)

        return tf.function(assign, input_signature=[tf.TensorSpec([None])], autograph=False)

    def _errand(self, job: dict[str, Any], weights: np.ndarray, answer: Future[tuple[bytes, np.ndarray]]) -> None:
        self._assign(weights)
        step = self.halved_step
        if job:
            report, update = self._compute(**job)
        else:
            size = sum(
                each.shape.num_elements() for each in (*step.optimizer.weights.values(), *step.averages.values())
            )
            report, update = {}, np.zeros(size, np.float32)
        answer.set_result((json.dumps(report).encode(), update))

    def _compute(
        self, positions: list[int], first: int, draws: list[Any], step_at_0: int
    ) -> tuple[dict[str, Any], np.ndarray]:
        """The update at the first of `positions`. The others come next."""
        start = Draws(*draws)
        if start.epoch != self._epoch:
            self._epoch, (self._clips, self._plan) = start.epoch, self.epoch_plan(start.epoch)
        for position in positions:
            if position not in self._reading:
                self._read(position, start._replace(clock=start.clock + (position - first) * start.clock_step))
        with self.watchdog.over(READING):
            update = self.gauges.waiting(self._take(positions[0]))
        started, step = time.perf_counter(), self.halved_step
        with self.watchdog.over(COMPUTING), out_of_memory_explained(self._clips, self._plan[positions[0]]):
            losses, vectors = step.local_sums(update.passes, step_at_0 + positions[0])
            applied, rescaled, vector = (each.numpy() for each in step.packed_means(vectors))
        if self._warm_step is step:  # the first one sets up
            self.count_step(update, started)
        self._warm_step = step
        report = {
            "indices": update.indices.tolist(),
            "seconds": self._clips.seconds[update.indices[update.indices != feed.FILLER]].tolist(),
            "losses": losses.numpy().tolist(),
            "applied": bool(applied),
            "rescaled": bool(rescaled),
            "work": [dataclasses.asdict(work) for work in self.gauges.read()],
        }
        return report, vector

    def _read(self, position: int, draws: Draws) -> None:
        def batch(part: np.ndarray) -> Batch:
            indices = part if len(part) else feed.filler_batch(clips)
            return Batch(*self.setup.pipeline.load(clips, indices, draws))

        clips, layout = self._clips, self.setup.layout
        shares = feed.shared_out(clips.frames, self._plan[position], layout)
        parts = [shares[replica :: layout.replicas] for replica in range(layout.replicas)]
        self._reading[position] = parts, [[self._readers.submit(batch, part) for part in own] for own in parts]

    def _take(self, position: int) -> Iterator[feed.Update]:
        parts, futures = self._reading.pop(position)
        yield feed.assemble(parts, [map(Future.result, own) for own in futures])
