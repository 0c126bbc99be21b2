"""Running each exported file, and comparing what it gives with the checkpoint's own result."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from numpy.lib.stride_tricks import sliding_window_view

from deepspeech_tf import private_api
from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.original import contract
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.console import native_noise_hidden
from deepspeech_tf.errors import UserError

# The most that log-probabilities may differ from the checkpoint's, as a share of their spread.
FLOAT_TOLERANCE = 0.005
INT8_TOLERANCE = 0.5  # unrelated outputs differ by 1.4
INT8_WARNING = 0.15

_MFCC_TOLERANCE = 0.05
_PROBE_FRAMES = 64
_LOG_FLOOR = -60.0  # well above the point at which a float32 softmax gives 0
_WITHOUT_TFLITE = "Pass --export_tflite false for the other formats alone."


@dataclass(frozen=True)
class Probe:
    """A test sound, and what the checkpoint makes of it."""

    samples: np.ndarray
    features: np.ndarray
    logits: np.ndarray


def make_probe(network: keras.Model, spec: ModelSpec, n_steps: int = 1) -> Probe:
    """A buzz with a gliding pitch and a syllable's rhythm, over noise, and longer than two calls."""
    num_samples = spec.extractor.samples_for(spec.input_frames(max(_PROBE_FRAMES, 2 * n_steps + 1)))
    seconds = np.arange(num_samples) / spec.features.audio_sample_rate
    phase = 2 * np.pi * 140 * seconds + 25 * np.sin(2 * np.pi * seconds)
    buzz = sum(np.sin(k * phase) * (1.1 + np.sin(k + 9 * seconds)) / k for k in range(1, 14))
    noise = np.random.default_rng(0).normal(0, 0.002, num_samples)
    samples = (0.1 * buzz * np.sin(2 * np.pi * 2 * seconds) ** 2 + noise).astype(np.float32)
    values = spec.extractor(samples)
    logits = network((values[None], np.array([len(values)])))[0][0].numpy()
    return Probe(samples, values, logits)


def _log_probabilities(logits: np.ndarray) -> np.ndarray:
    return np.maximum(logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True), _LOG_FLOOR)


def difference(logits: np.ndarray, expected_logits: np.ndarray) -> float:
    """The deviation of the log-probabilities from those expected, as a share of their spread."""
    expected = _log_probabilities(expected_logits)
    spread = np.sqrt(expected.var(axis=1).mean())
    error = np.sqrt((_log_probabilities(logits) - expected).var(axis=1).mean())
    return float(error / max(spread, 0.01))  # an untrained network may have next to no spread


def compare(kind: str, logits: np.ndarray, probe: Probe, tolerance: float, fix: str) -> float:
    if logits.shape != probe.logits.shape:
        raise _mismatch(kind, f"its outputs are {list(logits.shape)}, not {list(probe.logits.shape)}", fix)
    share = difference(logits, probe.logits)
    if not share <= tolerance:
        raise _mismatch(kind, f"its outputs differ from the checkpoint's by {share:.1%}", fix)
    return share


def _mismatch(kind: str, cause: str, fix: str) -> UserError:
    return UserError(
        f"The {kind} failed its check: {cause}. Nothing was exported, and the checkpoint is unharmed. {fix}"
    )


def run_tflite(path: Path, samples: np.ndarray, spec: ModelSpec) -> tuple[np.ndarray, np.ndarray]:
    """Stream audio through a .tflite: its MFCCs of each call's first frame, and all probabilities."""
    # The plain kernels are the ones that old clients have.
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    with native_noise_hidden():
        interpreter = Interpreter(model_content=path.read_bytes(), experimental_op_resolver_type=kernels)
        interpreter.allocate_tensors()
    inputs = {each["name"]: each for each in interpreter.get_input_details()}
    outputs = {each["name"]: each["index"] for each in interpreter.get_output_details()}

    def call(**values: np.ndarray) -> dict[str, np.ndarray]:
        for name, each in inputs.items():
            value = values.get(name, np.zeros(each["shape"]))
            interpreter.set_tensor(each["index"], np.array(value, np.float32).reshape(each["shape"]))
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in outputs.items()}

    audio_windows = sliding_window_view(samples, spec.features.window_samples)[:: spec.features.hop_samples]
    mfccs = spec.extractor(samples)
    steps, context = inputs["input_node"]["shape"][1], contract.CONTEXT_FRAMES
    padded = np.pad(mfccs, [(context, context + -len(mfccs) % steps), (0, 0)])
    windows = sliding_window_view(padded, contract.WINDOW_FRAMES, axis=0).transpose(0, 2, 1)
    own_mfccs, probabilities = [], []
    state: dict[str, np.ndarray] = {}
    for start in range(0, len(mfccs), steps):
        result = call(input_samples=audio_windows[start], input_node=windows[start : start + steps], **state)
        state = {f"previous_state_{name}": result[f"new_state_{name}"] for name in "ch"}
        own_mfccs.append(result["mfccs"][0])
        probabilities.append(result["logits"])
    return np.array(own_mfccs), np.concatenate(probabilities)[: len(mfccs)]


def check_tflite(path: Path, spec: ModelSpec, probe: Probe, *, n_steps: int, int8: bool) -> float:
    """The difference from the checkpoint, as a share. Raises if rounding cannot explain it."""
    mfccs, probabilities = run_tflite(path, probe.samples, spec)
    if not np.allclose(mfccs, probe.features[::n_steps], rtol=0, atol=_MFCC_TOLERANCE):
        raise _mismatch(".tflite", "it computes other features than training does", _WITHOUT_TFLITE)
    return _compare_tflite(np.log(np.maximum(probabilities, np.exp(_LOG_FLOOR))), probe, int8)


def load_clip_tflite(path: Path) -> Callable[..., dict[str, np.ndarray]]:
    """The signature of a whole-clip .tflite, on the kernels that its user gets by default."""
    with native_noise_hidden():
        return Interpreter(str(path)).get_signature_runner()


def check_clip_tflite(path: Path, probe: Probe, *, int8: bool) -> float:
    """As `check_tflite`. A shorter clip goes first, since the runtime lays its memory out anew for each length."""
    run = load_clip_tflite(path)
    with native_noise_hidden():
        run(samples=probe.samples[: len(probe.samples) // 3])
        logits = run(samples=probe.samples)["logits"]
    return _compare_tflite(logits, probe, int8)


def _compare_tflite(logits: np.ndarray, probe: Probe, int8: bool) -> float:
    if int8:
        return compare("int8 .tflite", logits, probe, INT8_TOLERANCE, "Export with --export_quantize false.")
    return compare(".tflite", logits, probe, FLOAT_TOLERANCE, _WITHOUT_TFLITE)


def operations_in(folder: Path) -> set[str]:
    graph = (
        private_api.saved_model_message().FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    )
    bodies = (graph.node, *(function.node_def for function in graph.library.function))
    return {node.op for body in bodies for node in body}


def check_saved_model(folder: Path, probe: Probe) -> float:
    without = "Pass --export_savedmodel false for the other formats alone."
    if gpu_only := sorted(name for name in operations_in(folder) if name.startswith("Cudnn")):
        raise _mismatch("SavedModel", f"it holds {', '.join(gpu_only)}, which needs a GPU", without)
    if any("PyFunc" in name for name in operations_in(folder)):
        raise _mismatch("SavedModel", "it calls Python code, which no other process has", without)
    result = tf.saved_model.load(str(folder)).signatures["serving_default"](samples=tf.constant(probe.samples))
    return compare("SavedModel", result["logits"].numpy(), probe, FLOAT_TOLERANCE, without)
