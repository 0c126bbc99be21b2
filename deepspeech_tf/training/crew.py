"""Whoever computes a run's updates. Here that is this process; `cluster` has the crews of several.

The loop runs in one process and takes every decision. It asks for everything that others may have a part in here.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deepspeech_tf.config.load import Config
from deepspeech_tf.data.batching import Plan
from deepspeech_tf.data.manifests import leaks
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.listing import Listing
from deepspeech_tf.data.pipeline import Draws
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.devices import runtime
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.inference.evaluation import Evaluator
from deepspeech_tf.inference.scoring import Evaluation
from deepspeech_tf.training import feed
from deepspeech_tf.training.gauges import Gauges, Work
from deepspeech_tf.training.origin import Origin
from deepspeech_tf.training.setup import Setup, prepare
from deepspeech_tf.training.step import StepResult

Losses = list[tuple[np.ndarray, np.ndarray]]  # for each step, the clips' indices and their losses


class Reading(NamedTuple):
    """Of the steps since the last one."""

    work: list[Work]  # of every replica
    others: list[Losses]  # what each other process added to those steps


class Crew:
    runtime: Runtime
    setup: Setup
    evaluator: Evaluator
    gauges: Gauges

    def start(self, config: Config) -> Runtime:
        self.runtime = runtime.start(config.devices)
        return self.runtime

    def prepare(self, config: Config, listings: Sequence[Listing], origin: Origin, folder: Path) -> Setup:
        self.adopt(prepare(config, listings, self.runtime, origin, folder))
        return self.setup

    def adopt(self, setup: Setup, name: str = "") -> None:
        self.setup, self.gauges = setup, Gauges(setup.runtime, name)
        self.evaluator = Evaluator(setup.model, setup.runtime.strategy, setup.pipeline)

    @property
    def replicas(self) -> int:
        return self.runtime.replicas

    @property
    def devices(self) -> Sequence[str]:
        return self.runtime.used

    @property
    def on_gpu(self) -> bool:
        return self.runtime.on_gpu

    @property
    def precision(self) -> str:
        return self.setup.precision

    def leave_out(self, leaked: Sequence[Sequence[int]]) -> None:
        self.setup.corpus = leaks.leave_out(self.setup.corpus, leaked)

    def rehearse(self) -> None:
        with self.runtime.hang_named():
            self.setup.rehearse()

    def thaw(self) -> None:
        self.setup.thaw()

    def start_epoch(self, clips: ClipSet, plan: Plan, first: int, draws: Draws) -> None:
        self._updates = feed.updates(self.setup.pipeline, self.runtime, clips, plan[first:], self.setup.layout, draws)

    def next_update(self) -> feed.Update:
        return self.gauges.waiting(self._updates)

    def step(self, update: feed.Update, number: int, rate: float) -> StepResult:
        started = time.perf_counter()
        result = self.setup.step(update.passes, number, rate)
        self.count_step(update, started)
        return result

    def count_step(self, update: feed.Update, started: float) -> None:
        step = self.setup.step
        busy = step.clock.busy_seconds if step.times_replicas else np.array([time.perf_counter() - started])
        self.gauges.add_step(update.clips, busy)

    def read(self) -> Reading:
        return Reading(self.gauges.read(), [])

    def evaluate(self, clips: ClipSet, between_clips: Callable[[], None]) -> Evaluation:
        """With greedy decoding, for validation."""
        size = self.setup.config.training.dev_batch_size
        return self.evaluator.evaluate(clips, size, GreedyDecoder(self.setup.spec.alphabet), between_clips)

    def fetch(self) -> None:
        """Bring `setup`'s model and optimiser up to date with the steps."""

    def publish(self) -> None:
        """Make the steps go on from `setup`'s model and optimiser, which have been loaded."""

    def undisturbed(self) -> contextlib.AbstractContextManager[object]:
        """A failure elsewhere waits for what is done in here."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def by_itself(self) -> Iterator[Runtime]:
        """For what follows training, in which no other process has a part."""
        yield self.runtime
