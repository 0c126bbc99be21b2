"""What the engines of both strategies have in common.

The chief runs the trainer. It has the workers call the same method of their own engines, and then does its own part.
"""

import contextlib
import dataclasses
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.stored import Base, ModelSpec
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.models import ModelOptions
from deepspeech_tf.config.option import build_section
from deepspeech_tf.console import log
from deepspeech_tf.data import batching
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.listing import Listing
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.devices import runtime
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.devices.precision import choose_precision
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference.evaluation import pooled
from deepspeech_tf.inference.scoring import ClipResult, Evaluation
from deepspeech_tf.tools.doctor.probes import cuda
from deepspeech_tf.training.batch_size import Search
from deepspeech_tf.training.batches import BatchConfig
from deepspeech_tf.training.choice import chosen_values, with_values
from deepspeech_tf.training.distributed import agreement
from deepspeech_tf.training.distributed.channel import Channel
from deepspeech_tf.training.distributed.topology import Task
from deepspeech_tf.training.distributed.watchdog import CONNECTING, SCORING, Watchdog
from deepspeech_tf.training.engine import Engine
from deepspeech_tf.training.progress import Progress
from deepspeech_tf.training.resume import InitialState
from deepspeech_tf.training.setup import Setup, prepare

_RESULTS_PER_MESSAGE = 256


class DistributedEngine(Engine):
    CALLS: tuple[str, ...] = (
        "leave_out",
        "fit_batches",
        "encode_corpus",
        "unfreeze",
        "_validate_for_chief",
    )  # what a chief may call

    def __init__(self, channel: Channel) -> None:
        self.channel, self.topology, self.watchdog = channel, channel.topology, Watchdog(channel)
        self._computes = self.topology.me in self.topology.workers  # false for the chief of parameter servers

    def serve(self, config: Config, listings: Sequence[Listing]) -> NoReturn:
        """A worker's main loop. The channel ends the process."""
        self.start(config.devices)
        _, received = self.channel.receive(self.topology.chief)
        config = with_values(config, received["chosen"])
        settings, folder = received["settings"], config.save_dir
        alphabet = Alphabet(tuple(received["labels"]), received["bytes_mode"], "the chief's alphabet")
        spec = ModelSpec(build_section(ModelOptions, settings), build_section(FeatureOptions, settings), alphabet)
        spec = dataclasses.replace(spec, base=received["base"] and Base(**received["base"]))
        if not self.topology.on_loopback:  # SQLite files must not be shared over a network's disk
            own = f"worker-{self.topology.me.index}"
            folder /= own
            if cache := config.data.feature_cache:
                cache = str(Path(cache) / own) if Path(cache).is_dir() else f"{cache}-{own}"
                config = dataclasses.replace(config, data=dataclasses.replace(config.data, feature_cache=cache))
        with out_of_memory_explained():
            self._prepare(config, listings, InitialState(spec, Progress.from_stored(received["progress"])), folder)
        methods = {name: getattr(self, name) for name in self.CALLS}
        while True:
            name, arguments = self.channel.receive(self.topology.chief)
            methods[name](**arguments)

    def start(self, options: DeviceOptions) -> Runtime:
        def connect(gpus: Sequence[int]) -> Any:
            self._agree_on_devices(gpus, options.cpu_replicas)
            with self.watchdog.watch(CONNECTING):
                strategy = self._connect(len(gpus))
            self.channel.install_signal_handlers()
            return strategy

        if not self._computes:
            options = DeviceOptions(
                device="cpu",
                inter_op_parallelism_threads=options.inter_op_parallelism_threads,
                intra_op_parallelism_threads=options.intra_op_parallelism_threads,
                log_placement=options.log_placement,
            )
        with self.channel.longer_timeout():
            started = runtime.start(options, connect=connect)
        on_this_machine = sum(task.host == self.topology.me.host for task in self.topology.workers)
        self.runtime = dataclasses.replace(started, neighbours=max(1, on_this_machine))
        return self.runtime

    def _connect(self, gpus: int) -> Any:
        """Start TensorFlow's server. Returns the strategy, or None for the usual one over this process's devices."""
        raise NotImplementedError

    def _agree_on_devices(self, gpus: Sequence[int], cpu_replicas: int) -> None:
        def check(found: dict[Task, Any]) -> agreement.Facts:
            users: dict[str, Task] = {}
            for task, each in found.items():
                for card in each["cards"]:
                    if users.setdefault(card, task) != task:
                        raise UserError(
                            f"The same GPU is used by {users[card]} and {task}. Start one process on each machine, "
                            "or give each its own cards with --gpus."
                        )
            fix = "Give each as many, with --gpus. Where a GPU is missing, run `deepspeech-tf doctor`."
            return agreement.require_same({task: each["counts"] for task, each in found.items()}, "their devices", fix)

        visible = enumerate(cuda.listed_by_tensorflow(cuda.probe().cards) if gpus else ())
        cards = [f"{socket.gethostname()} {card.uuid}" for number, card in visible if number in gpus and card.uuid]
        counts = {"The number of GPUs": len(gpus), "--cpu_replicas": 1 if gpus else cpu_replicas}
        worker_gpus, worker_cpus = self._agree({"counts": counts, "cards": cards}, check).values()
        self.on_gpu, self._replicas_per_worker = bool(worker_gpus), worker_gpus or worker_cpus
        self.replicas = self._replicas_per_worker * len(self.topology.workers)

    def _agree(self, own: Any, decide: Callable[[dict[Task, Any]], Any]) -> Any:
        """Among the processes that compute."""
        return self.channel.agree(own if self._computes else None, decide)

    def prepare(self, config: Config, listings: Sequence[Listing], initial: InitialState, folder: Path) -> Setup:
        """Only the chief reads checkpoints. The workers are sent the network's description, and then its weights."""
        self.channel.call_workers(
            "prepare",
            settings=initial.spec.settings,
            chosen=chosen_values(config),
            base=initial.spec.base and vars(initial.spec.base),
            labels=initial.spec.alphabet.labels,
            bytes_mode=initial.spec.alphabet.bytes_mode,
            progress=dataclasses.asdict(initial.progress),
        )
        self._prepare(config, listings, initial, folder)
        self.push_weights()
        return self.setup

    def _prepare(self, config: Config, listings: Sequence[Listing], initial: InitialState, folder: Path) -> None:
        def same_precision(found: dict[Task, Any]) -> agreement.Facts:
            self.devices = [f"{task.name}: {device}" for task, each in found.items() for device in each["devices"]]
            precisions = {task: {"The precision": each["precision"]} for task, each in found.items()}
            return agreement.require_same(precisions, "what to compute in", "Choose one for all with --precision.")

        precision = choose_precision(config.devices, self.runtime.hardware, bool(initial.spec.family.recurrent_kind))[0]
        (self.precision,) = self._agree({"precision": precision, "devices": self.runtime.used}, same_precision).values()
        setup = prepare(config, listings, self.runtime, initial, folder)
        if not self._computes:
            log.info("That is the chief's copy. Training is in %s, on %s.", self.precision, ", ".join(self.devices))
            setup.batches = dataclasses.replace(setup.batches, replicas=self._replicas_per_worker)
        fix = "Each machine needs a whole, equal copy of the corpus."
        self.channel.agree(
            agreement.corpus_facts(setup.corpus), lambda found: agreement.require_same(found, "the clips", fix)
        )
        self._attach(setup, self.topology.me.name.removeprefix("the "))

    def leave_out(self, leaked: Sequence[Sequence[int]]) -> None:
        """Only the chief knows what the model was trained on, and only the chief has test sets."""
        sets = zip(self.setup.corpus.sets, leaked, strict=True)
        self.channel.call_workers("leave_out", leaked=[indices for clips, indices in sets if clips.role != "test"])
        super().leave_out(leaked)

    def fit_batches(self) -> None:
        self.channel.call_workers("fit_batches")
        super().fit_batches()

    def encode_corpus(self) -> None:
        self.channel.call_workers("encode_corpus")
        if self._computes:
            super().encode_corpus()
        self._agree(None, lambda _: {})  # nobody's first step is timed while another still encodes

    def _run_search(self, search: Search) -> BatchConfig:
        """Each worker searches by itself, and all use the smallest batches found."""

        def smallest(found: dict[Task, Any]) -> dict[str, int]:
            return min(found.values(), key=lambda config: (config["batch_size"], -config["splits"]))

        own = dataclasses.asdict(search()) if self._computes else None
        return BatchConfig(**self._agree(own, smallest))

    def unfreeze(self) -> None:
        self.channel.call_workers("unfreeze")
        self.watchdog.expect_compiling()
        super().unfreeze()

    def validate(self, clips: ClipSet, between_clips: Callable[[], None]) -> Evaluation:
        """The batches are divided among the workers."""
        number = [each is clips for each in self.setup.validation_sets].index(True)
        self.channel.call_workers("_validate_for_chief", number=number)
        results = self._validate_own_batches(clips, between_clips) if self._computes else []
        for task in self.channel.other_workers:
            while rows := self.channel.receive(task, between_clips):
                results += (ClipResult(*row) for row in rows)
        return pooled(clips.name, results, GreedyDecoder(self.setup.spec.alphabet))

    def _validate_for_chief(self, number: int) -> None:
        results = self._validate_own_batches(self.setup.validation_sets[number], lambda: None)
        for start in range(0, len(results), _RESULTS_PER_MESSAGE):
            self.channel.reply([dataclasses.astuple(each) for each in results[start : start + _RESULTS_PER_MESSAGE]])
        self.channel.reply([])

    def _validate_own_batches(self, clips: ClipSet, between_clips: Callable[[], None]) -> list[ClipResult]:
        def after_clip() -> None:
            self.watchdog.note_progress()
            between_clips()

        workers, batch_size = self.topology.workers, self.setup.config.training.dev_batch_size
        own = batching.in_order(len(clips), batch_size)[workers.index(self.topology.me) :: len(workers)]
        if not own:
            return []
        decoder = GreedyDecoder(self.setup.spec.alphabet)
        with self.watchdog.watch(SCORING):
            return self.evaluator.results(clips.select(np.concatenate(own)), batch_size, decoder, after_clip)

    def uninterrupted(self) -> contextlib.AbstractContextManager[object]:
        return self.channel.exit_lock

    @contextlib.contextmanager
    def alone(self) -> Iterator[Runtime]:
        """The others wait for the end, since TensorFlow here would take their exit for a failure."""
        if self.channel.other_workers:
            log.info("The rest is done by %s alone.", self.topology.me.name)
        strategy = tf.distribute.OneDeviceStrategy(self.runtime.strategy.extended.worker_devices[0])
        with self.channel.longer_timeout():
            yield dataclasses.replace(self.runtime, strategy=strategy)


def all_reduce_graph(strategy: Any, size: int) -> Callable[[np.ndarray], tf.Tensor]:
    """A function that sums a vector over the processes that are in step."""

    def on_replica(vector: tf.Tensor) -> tf.Tensor:
        # The identity puts the graph's input on a device, which the all-reduce needs to know.
        return tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(vector))

    def all_reduce(vector: tf.Tensor) -> tf.Tensor:
        zeros = [tf.zeros_like(vector)] * (len(strategy.extended.worker_devices) - 1)
        return runtime.on_replicas(strategy, on_replica, [vector, *zeros])[0]

    return tf.function(all_reduce, input_signature=[tf.TensorSpec([size])], autograph=False)
