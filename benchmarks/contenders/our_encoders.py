"""The parts that `train` uses, encoding or fine-tuning the clips of encoder_speed.py: python our_encoders.py FOLDER"""

import functools
import sys
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))

import numpy as np

import turns
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.exported import open_session
from deepspeech_tf.checkpoints.pretrained.source import open_pretrained, without_top
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.load import Config
from deepspeech_tf.data import encoder_cache
from deepspeech_tf.data.alphabet import build_alphabet
from deepspeech_tf.data.pipeline import Batch, padded_batch
from deepspeech_tf.devices.machine import keep_freed_memory
from deepspeech_tf.export.onnx.convert import convert_network
from deepspeech_tf.models.build import build_model, load_weights, named_weights
from deepspeech_tf.ops import native
from deepspeech_tf.training import encoding
from deepspeech_tf.training.step import ReplicaBatch, TrainStep
from ours import product_flops


def load(job: dict[str, Any], precision: str) -> tuple[ModelSpec, Any, Any]:
    """With the network's frozen and trained parts."""
    model = open_pretrained(f"hf://{job['model']}")
    drop = model.base.sizes["depth"] - job["layers"] + (model.alphabet is not None)
    model = without_top(model, drop, "linear" if job["tunes"] else "conv")
    config = Config.of(**model.settings, head_inputs=job["mixed_layers"])
    spec = ModelSpec(config.model, config.features, build_alphabet(job["transcripts"]), base=model.base)
    network = build_model(spec, precision=precision)
    load_weights(network, model.weights, leave=("head", "output"))
    return spec, *spec.family.split(network, spec.family.pretrained_layers[: 1 if job["tunes"] else None])


def flop(spec: ModelSpec, part: Any, frames: list[int], passes: int) -> float:
    """Of the products with weights and those of attention, without padding."""
    family = spec.family
    sizes = {name: weight.shape.num_elements() for name, weight in named_weights(part).items() if "kernel" in name}
    uses = sum(size * family.uses_per_frame(name, spec.extractor.size) for name, size in sizes.items())
    return passes * sum(2 * count * uses + 4 * count**2 * family.width * family.depth for count in frames)


def limits(
    folder: Path, spec: ModelSpec, part: Any, precisions: list[str], passes: int, clock: Any
) -> dict[str, float]:
    [clips] = turns.read_clips(folder)
    frames = [spec.output_frames(spec.extractor.count_frames(len(each))) for each in clips]
    return {f"limit {name}": flop(spec, part, frames, passes) / product_flops(name, clock) for name in precisions}


def encode(folder: Path, job: dict[str, Any]) -> None:
    floats = [name for name in job["precisions"] if name != "int8"]
    spec, exact, _ = load(job, "float32")
    runs = {"ours float32": encoder_cache.in_batches(exact)}
    if "bfloat16" in floats:
        frozen = spec.family.pretrained_layers
        mixed, _ = spec.family.split(build_model(spec, precision="bfloat16", constant=frozen), frozen)
        load_weights(mixed, {name: each.value() for name, each in named_weights(exact).items()})
        runs["ours bfloat16"] = encoder_cache.in_batches(mixed)
    runs["ours int8"] = encoding.in_eight_bits(exact)
    with (folder / "model.onnx").open("wb") as file, (folder / "weights").open("wb") as weights:
        convert_network(exact).write(file, beside=("weights", weights))
    session = open_session(folder / "model.onnx", native.threads())
    runs["onnxruntime float32"] = functools.partial(encoding.clip_by_clip, session)

    def encoder(run: encoder_cache.Run, clips: list[np.ndarray]) -> np.ndarray:
        cache = encoder_cache.EncoderCache(run, spec.family.width, folder, dict)
        return np.float32(cache.encode([spec.extractor(each) for each in clips])[-1])

    encoders = {name: functools.partial(encoder, run) for name, run in runs.items()}
    turns.take_turns(folder, encoders, turns.read_clips, functools.partial(limits, folder, spec, exact, floats, 1))


def tune(folder: Path, job: dict[str, Any]) -> None:
    [precision] = job["precisions"]
    spec, frozen, trained = load(job, precision)
    options = Config.of(optimizer="adamw", weight_decay=0.1).optimizer
    step = TrainStep(trained, spec, tf.distribute.OneDeviceStrategy("/CPU:0"), options, 0, ["front_end"])
    front_end = encoder_cache.in_batches(frozen)

    def make_batch(folder: Path) -> list[np.ndarray]:
        [clips], texts = turns.read_clips(folder), turns.read_plain_job(folder)["batch_transcripts"]
        outputs = [front_end([spec.extractor(each)])[0] for each in clips]
        batch = list(padded_batch(outputs, [np.int32(spec.alphabet.encode(text)) for text in texts]))
        turns.write_batches(folder, [batch])
        return batch

    def update(*arrays: np.ndarray) -> None:
        assert step([[ReplicaBatch(Batch(*arrays))]], 0, 1e-5).applied

    limit = functools.partial(limits, folder, spec, trained, [precision], 3)
    turns.take_turns(folder, {f"ours {precision}": update}, make_batch, limit)


if __name__ == "__main__":
    keep_freed_memory()
    where = Path(sys.argv[1])
    asked = turns.read_plain_job(where)
    (tune if asked["tunes"] else encode)(where, asked)
