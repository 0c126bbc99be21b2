"""The files of the export that is a whole model. `checkpoints/exported.py` lists them, and reads them back."""

import functools
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from deepspeech_tf import console
from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints import exported
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.export import ExportOptions
from deepspeech_tf.console import count, log
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.decoding.greedy import GreedyDecoder
from deepspeech_tf.devices.machine import usable_cores
from deepspeech_tf.errors import UserError
from deepspeech_tf.export import readme, sherpa, verify
from deepspeech_tf.export.onnx.convert import convert
from deepspeech_tf.export.onnx.graph import LARGEST_FILE_BYTES, Graph, value_info
from deepspeech_tf.export.onnx.operators import Unsupported
from deepspeech_tf.export.onnx.quantize import quantize
from deepspeech_tf.export.origin import Origin
from deepspeech_tf.export.plan import README_FILE, TOKENS_FILE
from deepspeech_tf.inference import confidence
from deepspeech_tf.inference.scoring import Evaluation, score_clip

Model = Callable[[np.ndarray], np.ndarray]  # samples [samples] -> logits [frames, classes]

_WITHOUT_ONNX = "Pass --export_onnx false for the other formats alone."
_OFFSET = 0.003  # as cheap recorders add to every sample


def stage_folder(
    folder: Path,
    network: keras.Model,
    spec: ModelSpec,
    fingerprint: str,
    origin: Origin,
    options: ExportOptions,
) -> None:
    """Write the files into the empty `folder`, and check the model."""
    probe, graph = verify.make_probe(network, spec), waveform_graph(network, spec)
    exact = _in_memory(graph)
    difference = verify.compare("ONNX model", exact(probe.samples), probe, verify.FLOAT_TOLERANCE, _WITHOUT_ONNX)
    log.info("Checked the ONNX model: its outputs are within %.2f%% of the checkpoint's.", 100 * difference)
    limits, scores = list(sherpa.limits(spec)), _scores(exact, origin.dev, spec, "float32")

    int8, notes = False, []
    if options.export_quantize:
        model = write_model(folder, quantize(graph), fingerprint)
        rounded = _scores(model, origin.dev, spec, "8-bit")
        difference = verify.difference(model(probe.samples), probe.logits)
        int8, verdict = _judge(scores, rounded, difference, options.export_max_cer_rise)
        notes.append(verdict)
        if int8:
            scores = rounded
            log.info("%s", verdict)
        else:
            del model  # which holds its files open
            log.warning("%s", verdict)
    if not int8:
        model = write_model(folder, graph, fingerprint)
        verify.compare("ONNX file", model(probe.samples), probe, verify.FLOAT_TOLERANCE, _WITHOUT_ONNX)
    if (folder / exported.WEIGHTS_FILE).exists():
        limits.append(f"The weights exceed 2 GiB, so they are in {exported.WEIGHTS_FILE}, which must stay beside it.")
    for limit in limits:
        log.warning("%s", limit)
    limits.append(_in_sherpa(exact, model, scores, probe.samples, origin.dev, spec))
    log.info("%s", limits[-1])

    export = exported.Export(folder, spec, fingerprint, origin.text, int8, has_scorer=bool(origin.scorer))
    card = readme.readme_text(export, origin, options, scores, notes, limits)
    contents = {TOKENS_FILE: sherpa.tokens(spec.alphabet), README_FILE: card.encode(errors="replace")}
    for name, content in (contents | exported.description_files(export)).items():
        (folder / name).write_bytes(content)
    for name, source in ((exported.SCORER_FILE, origin.scorer), (confidence.FILE, origin.confidence)):
        if source:
            shutil.copyfile(source, folder / name)


def waveform_graph(network: keras.Model, spec: ModelSpec) -> Graph:
    def run(samples: tf.Tensor) -> Mapping[str, tf.Tensor]:
        samples = sherpa.restored(samples, spec.features.audio_sample_rate)
        features, frames = spec.extractor.graph(samples, tf.shape(samples)[1:])
        features = tf.reshape(features, [1, -1, spec.extractor.size])
        return {exported.OUTPUT: network((features, tf.maximum(frames, 1)))[0]}

    try:
        graph = convert(run, [tf.TensorSpec([1, None], tf.float32, exported.INPUT)])
    except Unsupported as error:
        raise UserError(f"This network cannot be written as ONNX, since it uses {error}. {_WITHOUT_ONNX}") from None
    graph.inputs = [value_info(exported.INPUT, np.float32, [1, "samples"])]
    graph.outputs = [value_info(exported.OUTPUT, np.float32, [1, "frames", spec.alphabet.num_classes])]
    return graph


def write_model(folder: Path, graph: Graph, fingerprint: str) -> Model:
    """Returns the file, loaded again."""
    metadata, weights = {exported.FINGERPRINT_KEY: fingerprint}, folder / exported.WEIGHTS_FILE
    with (folder / exported.MODEL_FILE).open("wb") as file:
        if graph.size_bytes <= LARGEST_FILE_BYTES:
            graph.write(file, metadata)
        else:
            with weights.open("wb") as weights_file:
                graph.write(file, metadata, (weights.name, weights_file))
    return functools.partial(exported.logits, exported.open_session(folder / exported.MODEL_FILE, usable_cores()))


def _in_memory(graph: Graph) -> Model:
    run = graph.runner(usable_cores())
    return lambda samples: run({exported.INPUT: samples.astype(np.float32)[None]})[0][0]


def _scores(model: Model, clips: Sequence[Sample], spec: ModelSpec, form: str) -> Evaluation | None:
    """With greedy decoding, which no scorer flatters."""
    decoder, results = GreedyDecoder(spec.alphabet), []
    for clip in console.progress(clips, f"Scoring the {form} model", len(clips)):
        text = decoder.decode(model(clip.read(spec.features.audio_sample_rate).samples))
        results.append(score_clip(clip.name, clip.transcript, text, loss=0.0))
    return Evaluation("dev", results) if results else None


def _judge(
    exact: Evaluation | None, rounded: Evaluation | None, difference: float, most_points: float
) -> tuple[bool, str]:
    """Whether to keep the 8-bit model, and why. `difference` is that of its outputs on the test sound."""
    instead = "so the export has float32 weights, at four times the size"
    if exact is None or rounded is None:
        finding = f"change the outputs on a test sound by {difference:.1%}"
        unmeasured = "Their CER was not measured, which takes --dev_files."
        if difference <= verify.INT8_WARNING:
            return True, f"8-bit weights {finding}. {unmeasured}"
        return False, f"8-bit weights would {finding}, {instead}. {unmeasured}"
    clips = count(len(exact.clips), "dev clip")
    finding = f"The CER on {clips} is {rounded.cer:.2%} with 8-bit weights, and {exact.cer:.2%} with float32 ones."
    if rounded.cer - exact.cer <= most_points / 100:
        return True, finding
    return False, f"{finding} That is worse by more than --export_max_cer_rise {most_points:g}, {instead}."


def _in_sherpa(
    exact: Model, model: Model, scores: Evaluation | None, sound: np.ndarray, dev: Sequence[Sample], spec: ModelSpec
) -> str:
    """What it costs that sherpa-onnx takes away a clip's mean and resamples it, which the model cannot wholly undo."""
    rate, sound = spec.features.audio_sample_rate, sound + np.float32(_OFFSET)
    raw, fed = exact(sound), exact(sherpa.standardized(sound, rate))
    difference = verify.difference(fed[: len(raw)], raw[: len(fed)])
    if difference <= verify.FLOAT_TOLERANCE:
        return "sherpa-onnx standardises each clip, which does not change this model's outputs."
    cause = "sherpa-onnx takes away each clip's mean" + ("" if rate == sherpa.RATE else " and resamples it")
    changed = _scores(lambda samples: model(sherpa.standardized(samples, rate)), dev, spec, "sherpa-onnx")
    if changed is None or scores is None:
        return (
            f"{cause}, which changes the outputs on a test sound by {difference:.1%}. --dev_files would give the CER."
        )
    return f"{cause}. On dev clips changed in that way the CER is {changed.cer:.2%}, against {scores.cer:.2%}."
