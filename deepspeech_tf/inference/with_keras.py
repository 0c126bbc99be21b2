"""Running a checkpoint's network, on TensorFlow."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from deepspeech_tf import console
from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.devices import DeviceOptions
from deepspeech_tf.console import log
from deepspeech_tf.data import batching
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.pipeline import Batch, Pipeline, batch_spec
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.devices.runtime import Runtime, on_replicas, start
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference.evaluation import Evaluator
from deepspeech_tf.inference.logits import Runner
from deepspeech_tf.models.build import build_model
from deepspeech_tf.ops.ctc import ctc_loss


def one_device(options: DeviceOptions) -> Runtime:
    """Call it before the weights are read: reading DeepSpeech's files may start TensorFlow, which fixes its devices."""
    return start(options, one_device=True)


def _can_stream(spec: ModelSpec) -> bool:
    """Normalised features depend on the clip's end, so they cannot be streamed."""
    return spec.family.context_frames is not None and spec.features.feature_normalization == "none"


def _transcribing_precision(spec: ModelSpec, devices: Runtime) -> str:
    """A streamed state would be rounded after each chunk, so that the text would depend on the chunks."""
    if not _can_stream(spec):
        return devices.precision_for(spec.family)
    options = devices.options
    typed_mixed = options.automatic_mixed_precision and not console.is_recipe_flag("automatic_mixed_precision")
    if typed_mixed or options.precision not in ("", "float32"):
        flag = "--precision" if options.precision else "--automatic_mixed_precision"
        log.warning("%s has no effect on transcribing with this model, which streams in float32.", flag)
    return "float32"


class KerasRunner(Runner):
    """A network, traced once, on one device: the first of `devices`, or else the CPU."""

    def __init__(self, spec: ModelSpec, weights: Mapping[str, np.ndarray], devices: Runtime | None = None) -> None:
        self.spec, self.can_stream = spec, _can_stream(spec)
        self._device = next(iter(devices.strategy.extended.worker_devices if devices else ()), "/CPU:0")
        precision = _transcribing_precision(spec, devices) if devices else "float32"
        with tf.device(self._device), out_of_memory_explained():
            network = build_model(spec, weights, precision=precision, constant=spec.family.pretrained_layers)
        self._network = network
        batch = [tf.TensorSpec([None, None, spec.extractor.size]), tf.TensorSpec([None], tf.int32)]
        self._whole = tf.function(lambda *inputs: network(inputs, training=False), batch, autograph=False)
        if self.can_stream:
            state = [tf.TensorSpec(each.shape) for each in spec.family.initial_state()]
            chunk = [tf.TensorSpec([None, spec.extractor.size]), state]
            self._step = tf.function(lambda *inputs: spec.family.stream(network, *inputs), chunk, autograph=False)

    @property
    def network(self) -> keras.Model:
        return self._network

    def batch_logits(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        batch, lengths = batching.padded_features([self.spec.extractor(samples) for samples in clips])
        logits, frames = self._run(self._whole, batch, lengths)
        return [row[:count] for row, count in zip(logits, frames.numpy(), strict=True)]

    def step(self, frames: np.ndarray, state: list[Any]) -> tuple[np.ndarray, list[Any]]:
        return self._run(self._step, frames, state)

    def _run(self, traced: Callable[..., Any], *inputs: Any) -> tuple[np.ndarray, Any]:
        with tf.device(self._device), out_of_memory_explained(advice="while transcribing. Try --device cpu"):
            logits, other = traced(*inputs)
        if not np.isfinite(logits := logits.numpy()).all():
            raise UserError(
                "The model's outputs are not numbers. Use --precision float32, or else an earlier checkpoint, "
                "from before its weights diverged."
            )
        return logits, other


class KerasEvaluator(Evaluator):
    """On every replica of `strategy`, each of which takes whole batches."""

    def __init__(self, model: keras.Model, strategy: Any, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._replicas = len(strategy.extended.worker_devices)

        def forward(batch: Batch) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            logits, lengths = model((batch.features, batch.lengths))
            return (
                logits,
                lengths,
                ctc_loss(tf.transpose(logits, [1, 0, 2]), lengths, batch.labels, batch.label_lengths),
            )

        self._forward = tf.function(
            lambda batches: on_replicas(strategy, forward, batches),
            input_signature=[[batch_spec(pipeline.feature_size)] * self._replicas],
            autograph=False,
        )

    def logits(self, clips: ClipSet, batch_size: int) -> Iterator[tuple[int, np.ndarray, float]]:
        plan = batching.in_order(len(clips), batch_size)
        batches = console.progress(self._pipeline.batches(clips, plan), f"Scoring {clips.name}", len(plan), "batches")
        planned = zip(plan, batches, strict=True)
        while group := list(itertools.islice(planned, self._replicas)):
            fillers = [group[0][1]] * (self._replicas - len(group))
            with out_of_memory_explained(clips, group[-1][0]):
                results = self._forward([*(batch for _, batch in group), *fillers])
                arrays = [[tensor.numpy() for tensor in result] for result in results[: len(group)]]
            for (indices, _), (logits, lengths, losses) in zip(group, arrays, strict=True):
                for column, index in enumerate(indices):
                    yield int(index), logits[column, : lengths[column]], float(losses[column])
