"""Time the input pipeline, the step, and both together, on the user's own model and clips."""

import itertools
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.config.speed import SpeedOptions
from deepspeech_tf.console import log, native_noise_hidden
from deepspeech_tf.data.batching import Plan
from deepspeech_tf.data.pipeline import Draws
from deepspeech_tf.devices import machine
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.models.build import build_model, named_weights
from deepspeech_tf.ops import native
from deepspeech_tf.tools.doctor.gpu_meter import GpuMeter, GpuSample
from deepspeech_tf.tools.speed.figures import Figures, GpuFigures, Projection, project
from deepspeech_tf.training.batches import Update, load_updates
from deepspeech_tf.training.engine import Engine
from deepspeech_tf.training.metrics import PhaseTimer, mean_utilisation, seconds_taken, wait_for_gpus
from deepspeech_tf.training.monitor import lasting_throttling
from deepspeech_tf.training.step import MicroBatch, TrainStep

_MAX_UPDATES = 5000
_MAX_UPDATES_KEPT = 50
_MIN_STEPS = 2
_GPU_SAMPLE_INTERVAL_S = 0.25


class _Kept(NamedTuple):
    """An update that stays in memory."""

    micro_batches: list[MicroBatch]
    audio_seconds: float
    frames: int


def measure(engine: Engine, options: SpeedOptions) -> tuple[Figures, list[GpuSample]]:
    """This trains the engine's network, and saves nothing."""
    setup, runtime, budget_s = engine.setup, engine.runtime, options.seconds / 10
    if setup.step.frozen and setup.config.transfer.freeze_epochs:
        log.warning("These figures are for the frozen epochs. Leave out --freeze_source_layers to time the later ones.")
    if setup.config.data.trim_silence:
        log.warning("Padding and the projection count most clips untrimmed, so the run will be somewhat shorter.")
    log.info("Timing the first step.")
    first_step_s = seconds_taken(engine.fit_batches)
    engine.encode_corpus()
    bench = Benchmark(engine)
    first_step_s += bench.first_step()
    log.info("Timing the input pipeline alone.")
    input_speed = bench.input_alone(budget_s)
    log.info("Timing input and step together.")
    speed, input_wait = bench.together(3 * budget_s)
    log.info("Timing the step alone, and its phases.")
    step_speed, frames_per_s = bench.step_alone(setup.step, bench.kept, 2 * budget_s)
    phases, peak_memory = bench.phases(2 * budget_s), machine.peak_memory_bytes()
    train_s, validation_s = float(bench.clips.seconds.sum()) / speed, bench.validation_seconds()
    gpu = None
    if runtime.on_gpu:
        log.info("Timing the same step on the CPU.")
        gpu = GpuFigures(
            mean_utilisation(bench.gpu_samples),
            lasting_throttling(bench.gpu_samples),
            tf.config.experimental.get_memory_info("GPU:0")["peak"],
            "CudnnRNNV3" in setup.step.operation_types(),
            bench.step_on_cpu(budget_s),
        )
    if options.trace:
        bench.trace(options.trace_dir)
    epochs = max(0, setup.last_epoch - setup.progress.epoch)
    gradient_bytes = 4 * sum(weight.shape.num_elements() for weight in setup.step.weights.values())
    on_more_devices = project(
        runtime.replicas, len(bench.epoch_plan), train_s, gradient_bytes, options.project_devices, options.link_gbps
    )
    figures = Figures(
        device=f"{runtime}, in {engine.precision}",
        first_step_seconds=first_step_s,
        input_audio_seconds_per_second=input_speed,
        step_audio_seconds_per_second=step_speed,
        together_audio_seconds_per_second=speed,
        input_wait_share=input_wait,
        phase_seconds=phases,
        padding_share=setup.batches.padding_fraction(bench.clips, bench.epoch_plan),
        traces=setup.step.gradient_graph.experimental_get_tracing_count(),
        achieved_flops=flop_per_frame(setup.step) * frames_per_s,
        attainable_flops=bench.attainable_flops(),
        peak_memory_bytes=peak_memory,
        epoch_seconds=train_s + validation_s,
        epochs=epochs,
        run_seconds=epochs * (train_s + validation_s),
        gpu=gpu,
        trace_dir=options.trace_dir if options.trace else None,
        gradient_bytes=gradient_bytes,
        projections=tuple(
            Projection(devices, options.link_gbps, epochs * (seconds + validation_s), efficiency)
            for devices, seconds, efficiency in on_more_devices
        ),
    )
    return figures, bench.gpu_samples


def flop_per_frame(step: TrainStep) -> float:
    """Two for each use of a weight going forward, and four more going back unless it is frozen."""
    family, feature_size = step.spec.family, step.spec.extractor.size
    per_output_frame = sum(
        (6 if name in step.weights else 2) * weight.shape.num_elements() * family.uses_per_frame(name, feature_size)
        for name, weight in named_weights(step.network).items()
    )
    is_encoded = step.network.name != family.name and family.is_pretrained  # its frames are then the output's
    return per_output_frame / (1 if is_encoded else family.output_stride)


class Benchmark:
    """Speeds are in audio seconds per second. Each measurement goes on for about `budget_s`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._setup, self._runtime = engine, engine.setup, engine.runtime
        self.clips, self.epoch_plan = engine.setup.plan_epoch(1)  # epoch 0 is sorted by length, and so untypical
        self._plan = list(itertools.islice(itertools.cycle(self.epoch_plan), _MAX_UPDATES))
        self.kept: list[_Kept] = []
        self.gpu_samples: list[GpuSample] = []

    def _run(self, step: TrainStep, micro_batches: list[MicroBatch]) -> None:
        with self._runtime.hang_named():
            step(micro_batches, 0, self._setup.progress.learning_rate)

    def _load(self, plan: Plan) -> Iterator[Update]:
        draws = Draws(self._setup.config.training.random_seed, epoch=1, clock=0.5, clock_step=0.0)
        return load_updates(self._setup.pipeline, self._runtime, self._setup.batches, self.clips, plan, draws)

    def first_step(self) -> float:
        with out_of_memory_explained(self.clips, self._plan[0]):
            return seconds_taken(self._run, self._setup.step, next(self._load(self._plan[:1])).micro_batches)

    def _read(self, budget_s: float) -> tuple[float, int]:
        """The speed, and the number of updates read."""
        updates = self._load(self._plan)
        start, audio_s, count = time.perf_counter(), 0.0, 0
        for indices, _ in zip(self._plan, updates, strict=True):
            audio_s, count = audio_s + float(self.clips.seconds[indices].sum()), count + 1
            if count >= 4 * _MIN_STEPS and time.perf_counter() - start > budget_s:
                break
        return audio_s / (time.perf_counter() - start), count

    def input_alone(self, budget_s: float) -> float:
        """As in any epoch after the first."""
        speed, count = self._read(budget_s)
        if self._setup.pipeline.cache:  # it now holds those batches, so use only them
            self._plan = list(itertools.islice(itertools.cycle(self._plan[:count]), _MAX_UPDATES))
            return self._read(budget_s / 2)[0]
        self._plan = self._plan[count:] + self._plan[:count]  # go on to clips that the disk has not just read
        return speed

    def together(self, budget_s: float) -> tuple[float, float]:
        """The speed, and the fraction of the time spent waiting for input. It fills `kept` and `gpu_samples`."""
        meter = GpuMeter.open(self._runtime.gpu_indices[0]) if self._runtime.on_gpu else None
        updates = self._load(self._plan)
        update = next(updates)  # an epoch waits for its first batch only once, so that is not timed
        start = sampled_at = time.perf_counter()
        audio_s = waited_s = 0.0
        for count, indices in enumerate(self._plan[:-1], 1):
            with out_of_memory_explained(self.clips, indices):
                self._run(self._setup.step, update.micro_batches)
            seconds = float(self.clips.seconds[indices].sum())
            audio_s += seconds
            if count <= _MAX_UPDATES_KEPT:
                self.kept.append(_Kept(update.micro_batches, seconds, int(self.clips.frames[indices].sum())))
            asked = time.perf_counter()
            update = next(updates)
            now = time.perf_counter()
            waited_s += now - asked
            if meter and now - sampled_at > _GPU_SAMPLE_INTERVAL_S:
                sampled_at = now
                self.gpu_samples += filter(None, [meter.sample()])
            if count >= _MIN_STEPS and now - start > budget_s:
                break
        wait_for_gpus()
        elapsed_s = time.perf_counter() - start
        return audio_s / elapsed_s, waited_s / elapsed_s

    def step_alone(self, step: TrainStep, updates: list[_Kept], budget_s: float) -> tuple[float, float]:
        """The speed, and frames per second."""
        start, audio_s, frames = time.perf_counter(), 0.0, 0
        for update in itertools.cycle(updates):
            self._run(step, update.micro_batches)
            audio_s, frames = audio_s + update.audio_seconds, frames + update.frames
            if time.perf_counter() - start > budget_s:
                break
        wait_for_gpus()
        elapsed_s = time.perf_counter() - start
        return audio_s / elapsed_s, frames / elapsed_s

    def phases(self, budget_s: float) -> dict[str, float]:
        """Seconds of each phase of a middle-sized update."""
        step, start = self._setup.step, time.perf_counter()
        micro_batches = sorted(self.kept, key=lambda update: update.frames)[len(self.kept) // 2].micro_batches
        timer = PhaseTimer(step.phase_graphs())
        rounds: list[dict[str, float]] = []
        while not rounds or time.perf_counter() - start < budget_s:
            rounds.append(timer.measure(micro_batches, seconds_taken(self._run, step, micro_batches)))
        return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}

    def step_on_cpu(self, budget_s: float) -> float:
        """Of one replica's first micro-batch. If that is slow it takes only the smallest, as one could take minutes."""
        setup, strategy = self._setup, tf.distribute.OneDeviceStrategy("/CPU:0")
        with strategy.scope():
            network = build_model(setup.spec, dropout=setup.config.dropout)
        if halves := setup.spec.family.split(network, setup.step.frozen):
            network = halves[1]
        step = TrainStep(network, setup.spec, strategy, setup.config.optimizer, 0, setup.step.frozen)
        with native.as_without_gpu():
            step.gradient_graph.get_concrete_function()
        parts = setup.batches.micro_batches * setup.batches.replicas
        updates = [_Kept([each.micro_batches[0][:1]], each.audio_seconds / parts, each.frames) for each in self.kept]
        smallest = min(updates, key=lambda update: update.frames)
        slow = seconds_taken(self._run, step, smallest.micro_batches) > budget_s
        return self.step_alone(step, [smallest] if slow else updates, budget_s)[0]

    def validation_seconds(self) -> float:
        """Of one epoch, from a few batches of middle-sized clips."""
        sets = self._setup.validation_sets
        if not sets:
            return 0.0
        self._engine.validate(sets[0].select(np.arange(1)), lambda: None)  # traces the network
        middle, size = len(sets[0]) // 2, max(self._setup.config.training.dev_batch_size, 8)
        few = sets[0].select(np.arange(max(0, middle - size), min(len(sets[0]), middle + size)))
        taken_s = seconds_taken(self._engine.validate, few, lambda: None)
        return taken_s * float(sum(clips.seconds.sum() for clips in sets) / few.seconds.sum())

    def attainable_flops(self) -> float:
        """In one large matrix product on each device."""
        size = 4096 if self._runtime.on_gpu else 1536
        with tf.device(self._runtime.strategy.extended.worker_devices[0]):
            matrix = tf.cast(tf.random.normal([size, size]), self._engine.precision)
            best_s = min(seconds_taken(tf.matmul, matrix, matrix) for _ in range(6))
        return len(self._runtime.used) * 2 * size**3 / best_s

    def trace(self, folder: str) -> None:
        updates = self._load(self._plan[:3])
        with native_noise_hidden(), tf.profiler.experimental.Profile(folder):
            for number in range(3):
                with tf.profiler.experimental.Trace("train", step_num=number, _r=1):
                    self._run(self._setup.step, next(updates).micro_batches)
