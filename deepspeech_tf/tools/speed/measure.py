"""Time the input pipeline, the step, and both together, on the user's own model and clips."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.config.load import Config
from deepspeech_tf.config.speed import SpeedOptions
from deepspeech_tf.console import log, native_noise_hidden
from deepspeech_tf.data import batching
from deepspeech_tf.data.manifests.listing import Listing
from deepspeech_tf.data.pipeline import Draws
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.devices import machine, runtime
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.inference.evaluation import Evaluator
from deepspeech_tf.models.build import build_model, named_weights
from deepspeech_tf.ops import native
from deepspeech_tf.tools.doctor.gpu_meter import GpuMeter, GpuSample
from deepspeech_tf.tools.speed.figures import Figures, GpuFigures
from deepspeech_tf.tools.speed.projection import Measured, project
from deepspeech_tf.training import feed, hints, origin
from deepspeech_tf.training.phases import PhaseTimer, seconds_taken
from deepspeech_tf.training.setup import Setup, prepare
from deepspeech_tf.training.step import TrainStep

_MOST_BATCHES = 5000
_MOST_BATCHES_HELD = 50
_FEWEST_STEPS = 2
_GPU_SAMPLE_INTERVAL_S = 0.25


class _Held(NamedTuple):
    update: feed.Update
    audio_seconds: float
    frames: int


class _Together(NamedTuple):
    audio_rate: float
    readings: hints.Readings
    held: list[_Held]


def measure(
    config: Config, listings: Sequence[Listing], options: SpeedOptions, folder: Path
) -> tuple[Figures, hints.Readings, Config]:
    """Trains a throwaway copy of the model. `folder` takes the place of the save folder, which is left alone."""
    devices = runtime.start(config.devices)
    setup = prepare(config, listings, devices, origin.decide(config, listings), folder)
    config = setup.config
    if setup.step.frozen and config.transfer.freeze_epochs:
        log.warning("These figures are for the frozen epochs. Leave out --freeze_source_layers to time the later ones.")
    if config.data.trim_silence:
        log.warning("Padding and the projection count most clips untrimmed, so the run will be somewhat shorter.")
    log.info("Timing the first step.")
    with devices.hang_named():
        first_step_s = seconds_taken(setup.rehearse)
        bench, share_s = Bench(setup), options.seconds / 10
        first_step_s += bench.first_step()
    log.info("Timing the input pipeline alone.")
    input_rate = bench.input_alone(share_s)
    log.info("Timing input and step together.")
    together = bench.together(3 * share_s)
    log.info("Timing the step alone, and its phases.")
    step_rate, frame_rate = bench.step_alone(setup.step, together.held, 2 * share_s)
    phases = bench.phases(together.held, 2 * share_s)
    traces, peak_memory = setup.step.traces, machine.peak_memory_bytes()
    train_s = float(bench.clips.seconds.sum()) / together.audio_rate
    epoch_s = train_s + bench.validation_seconds()
    gpu = None
    if devices.on_gpu:
        log.info("Timing the same step on the CPU.")
        gpu = GpuFigures(
            together.readings.gpu_utilisation,
            together.readings.throttling,
            tf.config.experimental.get_memory_info("GPU:0")["peak"],
            "CudnnRNNV3" in setup.step.operation_types(),
            bench.step_on_cpu(together.held, share_s),
        )
    if options.trace:
        bench.trace(options.trace_dir)
    epochs = max(0, setup.progress.run_start_epoch + config.training.epochs - setup.progress.epoch)
    gradient_bytes = 4 * sum(weight.shape.num_elements() for weight in setup.step.optimizer.weights.values())
    measured = Measured(devices.replicas, len(bench.epoch_plan), train_s, epoch_s - train_s, epochs, gradient_bytes)
    figures = Figures(
        device=f"{devices}, in {setup.precision}",
        first_step_seconds=first_step_s,
        input_audio_seconds_per_second=input_rate,
        step_audio_seconds_per_second=step_rate,
        together_audio_seconds_per_second=together.audio_rate,
        input_wait_share=together.readings.input_wait_share,
        phase_seconds=phases,
        padding_share=batching.padding_share(
            bench.clips.frames, feed.all_shares(bench.clips, bench.epoch_plan, setup.layout)
        ),
        traces=traces,
        achieved_flops=bench.flop_per_frame() * frame_rate,
        attainable_flops=bench.attainable_flops(),
        peak_memory_bytes=peak_memory,
        epoch_seconds=epoch_s,
        epochs=epochs,
        run_seconds=epochs * epoch_s,
        gpu=gpu,
        trace_dir=options.trace_dir if options.trace else None,
        gradient_bytes=gradient_bytes,
        projections=project(measured, options.project_devices, options.link_gbps),
    )
    return figures, together.readings, config


class Bench:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        seed = setup.config.training.random_seed
        self.clips = setup.pipeline.for_epoch(setup.clips, seed, 1)
        self.epoch_plan = setup.layout.plan(self.clips, seed, 1)
        self._draws = Draws(seed, 1, 0.5, 0.0)
        self._plan = list(itertools.islice(itertools.cycle(self.epoch_plan), _MOST_BATCHES))

    def _run(self, step: TrainStep, update: feed.Update) -> None:
        step(update.passes, 0, self.setup.progress.learning_rate)

    def _updates(self, plan: batching.Plan) -> Iterator[feed.Update]:
        setup = self.setup
        return feed.updates(setup.pipeline, setup.runtime, self.clips, plan, setup.layout, self._draws)

    def first_step(self) -> float:
        batch = next(self._updates(self._plan[:1]))
        with out_of_memory_explained(self.clips, self._plan[0]):
            return seconds_taken(lambda: self._run(self.setup.step, batch))

    def _read(self, budget_s: float) -> tuple[float, int]:
        batches = self._updates(self._plan)
        start, audio_s, count = time.perf_counter(), 0.0, 0
        for indices, _ in zip(self._plan, batches, strict=True):
            audio_s, count = audio_s + float(self.clips.seconds[indices].sum()), count + 1
            if count >= 4 * _FEWEST_STEPS and time.perf_counter() - start > budget_s:
                break
        return audio_s / (time.perf_counter() - start), count

    def input_alone(self, budget_s: float) -> float:
        """Audio seconds per second, as in any epoch after the first."""
        rate, count = self._read(budget_s)
        if self.setup.pipeline.cache:  # that pass filled it, so keep to the batches that it reached
            self._plan = list(itertools.islice(itertools.cycle(self._plan[:count]), _MOST_BATCHES))
            return self._read(budget_s / 2)[0]
        self._plan = self._plan[count:] + self._plan[:count]  # on to clips that the disk has not just read
        return rate

    def together(self, budget_s: float) -> _Together:
        meter = GpuMeter.open(self.setup.runtime.gpu_indices[0]) if self.setup.runtime.on_gpu else None
        samples: list[GpuSample] = []
        held: list[_Held] = []
        batches = self._updates(self._plan)
        pending = next(batches)  # every epoch waits for its first batch, and only once
        start = sampled = time.perf_counter()
        audio_s = waited_s = 0.0
        for count, indices in enumerate(self._plan[:-1], 1):
            with out_of_memory_explained(self.clips, indices):
                self._run(self.setup.step, pending)
            item = _Held(pending, float(self.clips.seconds[indices].sum()), int(self.clips.frames[indices].sum()))
            held += [item] * (len(held) < _MOST_BATCHES_HELD)
            audio_s += item.audio_seconds
            asked = time.perf_counter()
            pending = next(batches)
            now = time.perf_counter()
            waited_s += now - asked
            if meter and now - sampled > _GPU_SAMPLE_INTERVAL_S:
                sampled = now
                samples += filter(None, [meter.sample()])
            if count >= _FEWEST_STEPS and now - start > budget_s:
                break
        tf.test.experimental.sync_devices()
        elapsed_s = time.perf_counter() - start
        return _Together(audio_s / elapsed_s, hints.take_readings(waited_s / elapsed_s, samples), held)

    def step_alone(self, step: TrainStep, held: list[_Held], budget_s: float) -> tuple[float, float]:
        """Audio seconds, and frames, per second."""
        start, audio_s, frames = time.perf_counter(), 0.0, 0
        for item in itertools.cycle(held):
            self._run(step, item.update)
            audio_s, frames = audio_s + item.audio_seconds, frames + item.frames
            if time.perf_counter() - start > budget_s:
                break
        tf.test.experimental.sync_devices()
        elapsed_s = time.perf_counter() - start
        return audio_s / elapsed_s, frames / elapsed_s

    def phases(self, held: list[_Held], budget_s: float) -> dict[str, float]:
        batch = sorted(held, key=lambda item: item.frames)[len(held) // 2].update
        timer, start = PhaseTimer(self.setup.step), time.perf_counter()
        rounds: list[dict[str, float]] = []
        while not rounds or time.perf_counter() - start < budget_s:
            rounds.append(timer.phases(batch.passes, seconds_taken(lambda: self._run(self.setup.step, batch))))
        return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}

    def step_on_cpu(self, held: list[_Held], budget_s: float) -> float:
        """Audio seconds per second. A step of a large batch could take minutes, so it takes the smallest."""
        setup, strategy = self.setup, tf.distribute.OneDeviceStrategy("/CPU:0")
        with strategy.scope():
            model = build_model(setup.spec, dropout=setup.config.dropout)
        step = TrainStep(model, setup.spec, strategy, setup.config, setup.step.frozen)
        with native.as_without_gpu():
            step.function.get_concrete_function()
        shares = sum(map(len, held[0].update.passes))  # of which one is timed
        held = [
            _Held(item.update._replace(passes=[item.update.passes[0][:1]]), item.audio_seconds / shares, item.frames)
            for item in held
        ]
        smallest = min(held, key=lambda item: item.frames)
        if seconds_taken(lambda: self._run(step, smallest.update)) > budget_s:
            held = [smallest]
        return self.step_alone(step, held, budget_s)[0]

    def validation_seconds(self) -> float:
        """Of one epoch, from a few batches of clips of all lengths."""
        setup, batch_size = self.setup, self.setup.config.training.dev_batch_size
        sets = setup.corpus.with_role("dev", "metrics")
        if not sets:
            return 0.0
        evaluator = Evaluator(setup.model, setup.runtime.strategy, setup.pipeline)
        decoder, first = GreedyDecoder(setup.spec.alphabet), sets[0]
        evaluator.evaluate(first.select(np.arange(1)), 1, decoder)
        middle, size = len(first) // 2, max(batch_size, 8)
        few = first.select(np.arange(max(0, middle - size), min(len(first), middle + size)))
        taken_s = seconds_taken(lambda: evaluator.evaluate(few, batch_size, decoder))
        return taken_s * float(sum(clips.seconds.sum() for clips in sets) / few.seconds.sum())

    def flop_per_frame(self) -> float:
        """Two for each use of a weight going forward, and four more going back unless it is frozen."""
        spec, trained = self.setup.spec, self.setup.step.optimizer.weights
        bands = {"conv_1/kernel": spec.features.feature_size / 2, "conv_2/kernel": spec.features.feature_size / 4}
        per_output_frame = sum(
            (6 if name in trained else 2) * weight.shape.num_elements() * bands.get(name, 1)
            for name, weight in named_weights(self.setup.model, trainable_only=True).items()
        )
        return per_output_frame / spec.model.output_stride

    def attainable_flops(self) -> float:
        size = 4096 if self.setup.runtime.on_gpu else 1536
        devices = self.setup.runtime
        with tf.device(devices.strategy.extended.worker_devices[0]):
            matrix = tf.cast(tf.random.normal([size, size]), self.setup.precision)
            return (
                len(devices.used)
                * 2
                * size**3
                / min(seconds_taken(lambda: tf.matmul(matrix, matrix)) for _ in range(6))
            )

    def trace(self, folder: str) -> None:
        batches = self._updates(self._plan[:3])
        with native_noise_hidden(), tf.profiler.experimental.Profile(folder):
            for number in range(3):
                with tf.profiler.experimental.Trace("train", step_num=number, _r=1):
                    self._run(self.setup.step, next(batches))
