"""What the chief and the workers do alike, under either strategy. The chief orders it, and then does its own part."""

import contextlib
import dataclasses
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.load import Config, build_section
from deepspeech_tf.config.models import ModelOptions, is_recurrent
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
from deepspeech_tf.training.crew import Crew
from deepspeech_tf.training.distributed import agreement
from deepspeech_tf.training.distributed.link import Link
from deepspeech_tf.training.distributed.steps import HalvedStep
from deepspeech_tf.training.distributed.topology import Task
from deepspeech_tf.training.distributed.watchdog import CONNECTING, SCORING, Watchdog
from deepspeech_tf.training.feed import Layout
from deepspeech_tf.training.origin import Origin
from deepspeech_tf.training.progress import Progress
from deepspeech_tf.training.setup import Setup, prepare

_RESULTS_IN_A_MESSAGE = 256


class Member(Crew):
    def __init__(self, link: Link) -> None:
        self.link, self.topology, self.watchdog = link, link.topology, Watchdog(link)
        self.computes = self.topology.me in self.topology.workers
        self._equipment: dict[str, Any] = {}  # of each worker
        self._devices: list[str] = []
        self._precision = ""

    def connect(self, cards: Sequence[int], cpu_replicas: int) -> Any:
        """Start TensorFlow's server. Returns the strategy, unless it is the usual one for this process's devices."""
        raise NotImplementedError

    def orders(self) -> dict[str, Callable[..., object]]:
        """What a worker does on each order."""
        return {
            "leave_out": self.leave_out,
            "rehearse": self.rehearse,
            "thaw": self._thaw_at,
            "publish": self.publish,
            "score": self._score_for_chief,
        }

    def serve(self, config: Config, listings: Sequence[Listing]) -> None:
        """As a worker, until the link ends the process."""
        self.start(config)
        with out_of_memory_explained():
            self._prepare_as_told(config, listings, self.link.receive(self.topology.chief))
        orders = self.orders()
        while True:
            message = self.link.receive(self.topology.chief)
            orders[message.pop("do")](**message)

    def order(self, do: str, **details: Any) -> None:
        if self.link.leads:
            self.link.order(do, **details)

    def start(self, config: Config) -> Runtime:
        def connect(cards: Sequence[int]) -> Any:
            self._compare_devices(cards, config.devices.cpu_replicas)
            with self.watchdog.over(CONNECTING):
                strategy = self.connect(cards, config.devices.cpu_replicas)
            self.link.claim_signals()
            return strategy

        options = config.devices
        if not self.computes:
            plain: dict[str, Any] = {"gpus": "", "cpu_replicas": 1, "automatic_mixed_precision": False, "precision": ""}
            options = dataclasses.replace(options, device="cpu", train_cudnn=False, **plain)
        with self.link.may_fall_silent():
            started = runtime.start(options, connect=connect)
        neighbours = sum(task.host == self.topology.me.host for task in self.topology.workers)
        self.runtime = dataclasses.replace(started, neighbours=max(1, neighbours))
        return self.runtime

    def _compare_devices(self, cards: Sequence[int], cpu_replicas: int) -> None:
        def decide(found: dict[Task, Any]) -> agreement.Facts:
            holders: dict[str, Task] = {}
            for task, each in found.items():
                for card in each["cards"]:
                    if holders.setdefault(card, task) != task:
                        raise UserError(
                            f"The same GPU is used by {holders[card]} and {task}. Start one process on each machine, "
                            "or give each its own cards, with --gpus or Slurm's --gpus-per-task."
                        )
            fix = "Give each as many, with --gpus. Where a GPU is missing, run `deepspeech-tf doctor`."
            return agreement.require_same({task: each["kind"] for task, each in found.items()}, "their devices", fix)

        known = enumerate(cuda.listed_by_tensorflow(cuda.probe().cards) if cards else ())
        identities = [f"{socket.gethostname()} {card.uuid}" for number, card in known if number in cards and card.uuid]
        kind = {"The number of GPUs": len(cards), "--cpu_replicas": 1 if cards else cpu_replicas}
        self._equipment = self.link.settle({"kind": kind, "cards": identities} if self.computes else None, decide)

    @property
    def local_replicas(self) -> int:
        """Of each worker."""
        return self._equipment["The number of GPUs"] or self._equipment["--cpu_replicas"]

    @property
    def replicas(self) -> int:
        return self.local_replicas * len(self.topology.workers)

    @property
    def devices(self) -> Sequence[str]:
        return self._devices

    @property
    def on_gpu(self) -> bool:
        return bool(self._equipment["The number of GPUs"])

    @property
    def precision(self) -> str:
        return self._precision

    def prepare(self, config: Config, listings: Sequence[Listing], origin: Origin, folder: Path) -> Setup:
        """Only the chief reads checkpoints. The others are sent the network, and then its weights."""
        spec = origin.spec
        described = {"settings": spec.settings, "labels": spec.alphabet.labels, "in_bytes": spec.alphabet.bytes_mode}
        self.order("prepare", **described, progress=dataclasses.asdict(origin.progress))
        self._build(config, listings, origin, folder)
        self.publish()
        return self.setup

    def _prepare_as_told(self, config: Config, listings: Sequence[Listing], told: dict[str, Any]) -> None:
        settings = told["settings"]
        model, features = build_section(ModelOptions, settings), build_section(FeatureOptions, settings)
        spec = ModelSpec(model, features, Alphabet(tuple(told["labels"]), told["in_bytes"], "the chief's alphabet"))
        folder, data = config.save_dir, config.data
        if not self.topology.on_loopback:  # SQLite must not be shared over a network's disk
            own = f"worker-{self.topology.me.index}"
            cache = (
                Path(data.feature_cache) / own if Path(data.feature_cache).is_dir() else f"{data.feature_cache}-{own}"
            )
            folder, data = folder / own, dataclasses.replace(data, feature_cache=data.feature_cache and str(cache))
        origin = Origin(spec, Progress.from_stored(told["progress"]))
        self._build(dataclasses.replace(config, data=data), listings, origin, folder)

    def _build(self, config: Config, listings: Sequence[Listing], origin: Origin, folder: Path) -> None:
        def same_precision(found: dict[Task, Any]) -> agreement.Facts:
            self._devices = [f"{task.name}: {device}" for task, each in found.items() for device in each["devices"]]
            precisions = {task: {"The precision": each["precision"]} for task, each in found.items()}
            return agreement.require_same(precisions, "what to compute in", "Choose one for all with --precision.")

        def same_corpus(found: dict[Task, Any]) -> agreement.Facts:
            return agreement.require_same(found, "the clips", "Each machine needs a whole, equal copy of the corpus.")

        precision = choose_precision(config.devices, self.runtime.hardware, is_recurrent(origin.spec.model))[0]
        own = {"precision": precision, "devices": self.runtime.used}
        self._precision = self.link.settle(own if self.computes else None, same_precision)["The precision"]
        setup = prepare(config, listings, self.runtime, origin, folder, HalvedStep)
        if not self.computes:
            log.info("That is the chief's copy. Training is in %s, on %s.", self._precision, ", ".join(self._devices))
        self.link.settle(agreement.of_corpus(setup.corpus), same_corpus)
        setup.layout, setup.settle = self.typed_layout(setup.layout), self._settle_layout
        self.adopt(setup, self.topology.me.name.removeprefix("the "))

    def typed_layout(self, layout: Layout) -> Layout:
        return layout

    @property
    def halved_step(self) -> HalvedStep:
        assert isinstance(self.setup.step, HalvedStep)
        return self.setup.step

    def _settle_layout(self, search: Callable[[], Layout]) -> Layout:
        """Each worker rehearses by itself, and all keep to what fits the smallest."""

        def smallest(found: dict[Task, Any]) -> dict[str, int]:
            return min(found.values(), key=lambda layout: (layout["batch_size"], -layout["splits"]))

        return Layout(**self.link.settle(dataclasses.asdict(search()) if self.computes else None, smallest))

    def leave_out(self, leaked: Sequence[Sequence[int]]) -> None:
        """Only the chief knows what the model was trained on before."""
        self.order("leave_out", leaked=leaked)
        super().leave_out(leaked)

    def rehearse(self) -> None:
        self.order("rehearse")
        self.setup.rehearse()

    def thaw(self) -> None:
        self.fetch()
        self.order("thaw", epoch=self.setup.progress.epoch)
        self._thaw_at(self.setup.progress.epoch)

    def _thaw_at(self, epoch: int) -> None:
        self.watchdog.expect_compiling()
        self.setup.progress.epoch = epoch
        self.setup.thaw()

    def epoch_plan(self, epoch: int) -> tuple[ClipSet, batching.Plan]:
        """A worker works out the chief's."""
        setup, seed = self.setup, self.setup.config.training.random_seed
        clips = setup.pipeline.for_epoch(setup.clips, seed, epoch)
        return clips, setup.layout.plan(clips, seed, epoch)

    def evaluate(self, clips: ClipSet, between_clips: Callable[[], None]) -> Evaluation:
        """The batches are dealt out to the workers."""
        number = [each is clips for each in self.setup.corpus.with_role("dev", "metrics")].index(True)
        self.order("score", number=number)
        results = self._score_share(clips, between_clips) if self.computes else []
        for task in self.link.others:
            while rows := self.link.receive(task, between_clips)["value"]:
                results += (ClipResult(*row) for row in rows)
        return pooled(clips.name, results, GreedyDecoder(self.setup.spec.alphabet))

    def _score_for_chief(self, number: int) -> None:
        results = self._score_share(self.setup.corpus.with_role("dev", "metrics")[number], lambda: None)
        for start in range(0, len(results), _RESULTS_IN_A_MESSAGE):
            self.link.answer([dataclasses.astuple(each) for each in results[start : start + _RESULTS_IN_A_MESSAGE]])
        self.link.answer([])

    def _score_share(self, clips: ClipSet, between_clips: Callable[[], None]) -> list[ClipResult]:
        def after_clip() -> None:
            self.watchdog.renew()
            between_clips()

        workers, size = self.topology.workers, self.setup.config.training.dev_batch_size
        mine = batching.in_order(len(clips), size)[workers.index(self.topology.me) :: len(workers)]
        if not mine:
            return []
        decoder = GreedyDecoder(self.setup.spec.alphabet)
        with self.watchdog.over(SCORING):
            return self.evaluator.results(clips.select(np.concatenate(mine)), size, decoder, after_clip)

    def undisturbed(self) -> contextlib.AbstractContextManager[object]:
        return self.link.undisturbed

    @contextlib.contextmanager
    def by_itself(self) -> Iterator[Runtime]:
        """The others wait for the end, since TensorFlow here would take their exit for a failure."""
        if self.link.others:
            log.info("The rest is done by %s alone.", self.topology.me.name)
        strategy = tf.distribute.OneDeviceStrategy(self.runtime.strategy.extended.worker_devices[0])
        with self.link.may_fall_silent():
            yield dataclasses.replace(self.runtime, strategy=strategy)
