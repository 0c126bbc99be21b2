"""The four pieces of a training step that the trials run. Imported only in the trials' child process."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.ops.ctc import ctc_loss
from deepspeech_tf.ops.native import plain_ops
from deepspeech_tf.ops.recurrent import FastLSTM

BATCH, FRAMES, WIDTH, CLASSES = 16, 100, 512, 29
TIMED_RUNS = 2

Step = Callable[..., list[tf.Tensor]]
Workload = Callable[[np.random.Generator, bool], tuple[Step, list[np.ndarray]]]


@dataclass(frozen=True)
class Outcome:
    values: list[np.ndarray]
    seconds: float  # the best run after the first
    first_seconds: float  # includes tracing, compiling and cuDNN's tuning
    operations: frozenset[str]


def _noise(random: np.random.Generator, *shape: int, scale: float = 1.0) -> np.ndarray:
    return scale * random.standard_normal(shape, np.float32)


def _lengths(frames: int = FRAMES) -> np.ndarray:
    return np.linspace(frames, frames // 2, BATCH).astype(np.int32)


def matrix_product(random: np.random.Generator, on_gpu: bool) -> tuple[Step, list[np.ndarray]]:
    return lambda a, b: [tf.matmul(a, b)], [_noise(random, 2048, 2048), _noise(random, 2048, 2048)]


def convolution(random: np.random.Generator, on_gpu: bool) -> tuple[Step, list[np.ndarray]]:
    def step(inputs: tf.Tensor, kernel: tf.Tensor) -> list[tf.Tensor]:
        outputs = tf.nn.conv1d(inputs, kernel, stride=1, padding="SAME")
        return [outputs, *tf.gradients(tf.nn.l2_loss(outputs), [inputs, kernel])]

    return step, [_noise(random, BATCH, FRAMES, 256), _noise(random, 11, 256, 256, scale=0.02)]


def lstm_step(random: np.random.Generator, on_gpu: bool) -> tuple[Step, list[np.ndarray]]:
    layer = FastLSTM(WIDTH, use_cudnn=on_gpu)
    layer.build((None, None, WIDTH))
    layer.set_weights([_noise(random, *weight.shape, scale=0.03) for weight in layer.weights])

    def step(inputs: tf.Tensor, lengths: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            # The kernels differ past a clip's end, as they may.
            real = tf.transpose(tf.sequence_mask(lengths, FRAMES, tf.float32))[:, :, None]
            outputs = layer(inputs, lengths)[0] * real
            loss = tf.nn.l2_loss(outputs)
        return [outputs, *tape.gradient(loss, layer.trainable_weights)]

    return step, [_noise(random, FRAMES, BATCH, WIDTH), _lengths()]


def confident_batch(confidence: float, frames: int) -> list[np.ndarray]:
    """Logits, lengths, labels and label lengths as late in training, when cuDNN's CTC gradient is easily wrong.

    A label is spoken every fifth frame. The right class leads by `confidence`, except in one frame of twenty.
    """
    random, lengths = np.random.default_rng(0), _lengths(frames)
    labels = random.integers(0, CLASSES - 1, (BATCH, frames // 5), np.int32)
    spoken = np.full((frames, BATCH), CLASSES - 1)
    spoken[4::5] = labels.T
    is_sure = random.random((frames, BATCH, 1)) > 0.05
    lead = np.eye(CLASSES, dtype=np.float32)[spoken] * np.float32(confidence) * is_sure
    return [_noise(random, frames, BATCH, CLASSES) + lead, lengths, labels, lengths // 5]


def losses_and_gradient(
    logits: Any, lengths: Any, labels: Any, label_lengths: Any, *, use_cudnn: bool
) -> list[tf.Tensor]:
    logits = tf.convert_to_tensor(logits)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        losses = ctc_loss(logits, lengths, labels, label_lengths, use_cudnn)
    return [losses, tape.gradient(losses, logits)]


def ctc(random: np.random.Generator, on_gpu: bool) -> tuple[Step, list[np.ndarray]]:
    return lambda *batch: losses_and_gradient(*batch, use_cudnn=on_gpu), confident_batch(20, FRAMES)


WORKLOADS: dict[str, Workload] = {
    "matrix product": matrix_product,
    "convolution": convolution,
    "LSTM step": lstm_step,
    "CTC loss": ctc,
}


def claim(device: str) -> str:
    """Let TensorFlow use this physical device alone beside the CPU. Returns its name from then on."""
    kind, index = device.split(":")
    gpus = [tf.config.list_physical_devices("GPU")[int(index)]] if kind == "GPU" else []
    tf.config.set_visible_devices(gpus, "GPU")
    if gpus:
        tf.config.experimental.set_memory_growth(gpus[0], True)
        return "GPU:0"
    # A further logical CPU stands in for a GPU where there is none.
    parts = [tf.config.LogicalDeviceConfiguration()] * (int(index) + 1)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    return device


def trace(workload: Workload, on_gpu: bool) -> tuple[Any, list[tf.Tensor]]:
    """The workload as a graph, and its inputs, which are the same on every call."""
    step, arrays = workload(np.random.default_rng(0), on_gpu)
    inputs = [tf.identity(array) for array in arrays]  # unlike tf.constant, this copies to the device
    with plain_ops():  # the tuned CPU kernels would first have to compile
        return tf.function(step, autograph=False).get_concrete_function(*inputs), inputs


def operations(function: Any) -> frozenset[str]:
    graph = function.graph.as_graph_def()
    nested = (node for each in graph.library.function for node in each.node_def)
    return frozenset(node.op for node in (*graph.node, *nested))


def run(workload: Workload, device: str) -> Outcome:
    times = []
    with tf.device(device):
        started = time.perf_counter()
        function, inputs = trace(workload, device.startswith("GPU"))
        for _ in range(1 + TIMED_RUNS):
            results = function(*inputs)
            tf.reshape(results[-1], [-1])[0].numpy()  # waits for the device, without timing a large copy
            times.append(time.perf_counter() - started)
            started = time.perf_counter()
    return Outcome([result.numpy() for result in results], min(times[1:]), times[0], operations(function))


def difference(found: Outcome, expected: Outcome) -> float | None:
    """The largest relative error among the results, or None if one is not finite."""
    pairs = zip(found.values, expected.values, strict=True)
    errors = [float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) for ours, theirs in pairs]
    return max(errors) if np.isfinite(errors).all() else None
