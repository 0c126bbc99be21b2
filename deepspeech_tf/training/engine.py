"""Run steps and validation on this process's devices.

The trainer takes every decision, and reaches devices and other workers only through an `Engine`. The subclasses in
`distributed` bring in other processes.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.option import AUTO
from deepspeech_tf.console import log
from deepspeech_tf.data.batching import Plan
from deepspeech_tf.data.encoded_pipeline import EncodedPipeline
from deepspeech_tf.data.manifests import leaks
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.manifests.listing import Listing
from deepspeech_tf.data.pipeline import Draws, Pipeline
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.devices import runtime
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.inference.scoring import Evaluation
from deepspeech_tf.inference.with_keras import KerasEvaluator
from deepspeech_tf.training import batches
from deepspeech_tf.training.batch_size import Search, fit_to_memory
from deepspeech_tf.training.batches import FILLER, BatchConfig, Update
from deepspeech_tf.training.encoding import encode_corpus
from deepspeech_tf.training.metrics import PhaseTimer, ReplicaRecorder, ReplicaStats, StepRecord, seconds_taken
from deepspeech_tf.training.resume import InitialState
from deepspeech_tf.training.setup import Setup, prepare
from deepspeech_tf.training.step import StepResult

_TIMED_UPDATES = 4
_VALIDATION_COST = 0.5  # of a second of speech, against training on it


class Engine:
    # These describe all the workers together.
    replicas: int
    devices: Sequence[str]
    on_gpu: bool
    precision: str

    # Start-up: call these in order.

    def start(self, options: DeviceOptions) -> Runtime:
        self.runtime = runtime.start(options)
        self.replicas, self.devices, self.on_gpu = self.runtime.replicas, self.runtime.used, self.runtime.on_gpu
        return self.runtime

    def prepare(self, config: Config, listings: Sequence[Listing], initial: InitialState, folder: Path) -> Setup:
        self._attach(prepare(config, listings, self.runtime, initial, folder))
        self.precision = self.setup.network.compute_dtype
        return self.setup

    def leave_out(self, leaked: Sequence[Sequence[int]]) -> None:
        """Drop the dev and test clips that `leaks.find` has returned."""
        self.setup.corpus = leaks.leave_out(self.setup.corpus, leaked)

    def fit_batches(self) -> None:
        """Dry-run the heaviest batch, and shrink or split the batches until they fit in memory."""
        setup, options = self.setup, self.setup.config.training
        if options.skip_batch_test and setup.batches.batch_size != AUTO:
            if self.runtime.options.memory_limit_gb and not self.runtime.on_gpu:
                log.warning("On a CPU, --memory_limit_gb acts through the dry run, which --skip_batch_test leaves out.")
        else:
            with self.runtime.hang_named():
                setup.batches = fit_to_memory(
                    setup.batches, setup.step, setup.pipeline, setup.train_clips, self.runtime, self._run_search
                )
        if options.train_batch_size == AUTO:
            setup.progress.auto_batch_size = setup.batches.batch_size

    def encode_corpus(self) -> None:
        """If an encoder's frozen layers are cached, run them over every clip that the cache lacks."""
        setup = self.setup
        if isinstance(setup.pipeline, EncodedPipeline):
            start_at = self.runtime.local_replicas.start / self.runtime.replicas
            encode_corpus(setup.pipeline, setup.corpus.sets, self._estimate_training_s, start_at)

    def _estimate_training_s(self) -> float:
        """Of the epochs that remain, from dry runs of a few updates."""
        setup = self.setup
        clips, plan = setup.plan_epoch(1)  # epoch 0 is sorted by length, and so untypical
        some = plan[:_TIMED_UPDATES]

        def dry_runs() -> None:
            for update in batches.load_updates(setup.pipeline, self.runtime, setup.batches, clips, some, None):
                setup.step(update.micro_batches, 0, 0.0, dry_run=True)

        dry_runs()  # which encodes these clips, and prepares kernels for their shapes
        per_audio_s = min(seconds_taken(dry_runs) for _ in range(2)) / float(clips.seconds[np.concatenate(some)].sum())
        validation_s = sum(float(each.seconds.sum()) for each in setup.validation_sets)
        epoch_s = per_audio_s * (float(clips.seconds.sum()) + _VALIDATION_COST * validation_s)
        return (setup.last_epoch - setup.progress.epoch) * epoch_s

    def _attach(self, setup: Setup, process_name: str = "") -> None:
        self.setup = setup
        self.evaluator = KerasEvaluator(setup.step.network, self.runtime.strategy, setup.pipeline)
        self._recorder = ReplicaRecorder(self.runtime, process_name)
        self._phase_timer = PhaseTimer(setup.step.phase_graphs())
        self._unread: list[tuple[np.ndarray, StepResult]] = []

    def _run_search(self, search: Search) -> BatchConfig:
        return search()

    # Training

    def unfreeze(self) -> None:
        """Train every layer from here on. That takes more memory, so call `fit_batches` next."""
        setup = self.setup
        setup.step = setup.step.unfrozen(setup.network)
        if isinstance(setup.pipeline, EncodedPipeline):
            setup.pipeline = Pipeline(setup.spec, setup.config.data, setup.config.augmentation)
            self.evaluator = KerasEvaluator(setup.network, self.runtime.strategy, setup.pipeline)
        self._phase_timer = PhaseTimer(self.setup.step.phase_graphs())
        self.setup.batches = dataclasses.replace(self.setup.batches, splits=1)

    def start_epoch(self, clips: ClipSet, plan: Plan, first: int, draws: Draws) -> None:
        """Start reading the plan's updates, from number `first`."""
        setup, self._clips = self.setup, clips
        self._updates = batches.load_updates(setup.pipeline, self.runtime, setup.batches, clips, plan[first:], draws)

    def step(self, number: int, rate: float) -> None:
        """Train on the epoch's next update. `read` returns the result."""
        self._run_step(self._next_update(), number, rate)

    def timed_step(self, number: int, rate: float) -> dict[str, float]:
        """A step, and the seconds of each of its phases."""
        update = self._next_update()
        return self._phase_timer.measure(update.micro_batches, seconds_taken(self._run_step, update, number, rate))

    def read(self) -> tuple[list[StepRecord], list[ReplicaStats]]:
        """The results of the steps since the previous read, which waits for the devices."""
        unread, self._unread = self._unread, []
        with self.runtime.hang_named():
            return [self._read_result(*each) for each in unread], self._recorder.read()

    def _next_update(self) -> Update:
        asked = time.perf_counter()
        update = next(self._updates)
        self._recorder.add_input_wait(time.perf_counter() - asked)
        return update

    def _run_step(self, update: Update, number: int, rate: float) -> None:
        with self.runtime.hang_named(), self._computing(update):
            self._unread.append((update.indices, self.setup.step(update.micro_batches, number, rate)))

    @contextlib.contextmanager
    def _computing(self, update: Update) -> Iterator[None]:
        """Count the time spent in here as the replicas' busy time."""
        started, timer = time.perf_counter(), self.setup.step.timer
        yield
        elapsed = [time.perf_counter() - started] * len(update.clip_counts)
        self._recorder.add_step(update.clip_counts, timer.busy_seconds if timer else elapsed)

    def _read_result(self, indices: np.ndarray, result: StepResult) -> StepRecord:
        real = indices != FILLER
        losses, seconds = result.losses.numpy()[real].tolist(), self._clips.seconds[indices[real]].tolist()
        return StepRecord(indices[real].tolist(), losses, seconds, bool(result.applied), bool(result.rescaled))

    def validate(self, clips: ClipSet, between_clips: Callable[[], None]) -> Evaluation:
        """Score a dev or metrics set, with greedy decoding."""
        batch_size = self.setup.config.training.dev_batch_size
        return self.evaluator.evaluate(clips, batch_size, GreedyDecoder(self.setup.spec.alphabet), between_clips)

    # A single process has nothing to do for these.

    def pull_weights(self) -> None:
        """Bring `setup`'s network and optimiser up to date with the steps."""

    def push_weights(self) -> None:
        """Make the workers go on from `setup`'s network and optimiser, after those were loaded."""

    def uninterrupted(self) -> contextlib.AbstractContextManager[object]:
        """Another process's failure does not end this one until the block is over."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def alone(self) -> Iterator[Runtime]:
        """For testing and export, in which no other process has a part."""
        yield self.runtime
