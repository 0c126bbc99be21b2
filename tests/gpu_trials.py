"""The GPU's side of test_gpu.py, in a process of its own, since TensorFlow fixes its devices once.

    python tests/gpu_trials.py gpu|pretend FOLDER

`pretend` keeps this code exercised with no GPU. TensorFlow reports one, and wherever a cuDNN
op has to run, a stand-in runs. That says nothing about cuDNN itself.
"""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np

import cudnn_stand_ins
from deepspeech_tf import api
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.sources import load_for_use
from deepspeech_tf.config.load import Config
from deepspeech_tf.devices import runtime
from deepspeech_tf.models.build import build_model
from deepspeech_tf.ops.recurrent import FastGRU, FastLSTM
from deepspeech_tf.tools.doctor.workloads import confident_batch, losses_and_gradient, operations

LENGTHS = [37, 50, 1, 23]
SIZE, UNITS = 24, 40
MFCCS = 26


def recurrent_results(kind, use_cudnn, device):
    """Of a padded batch as in training, and of one that carries its state as in streaming."""
    random = np.random.default_rng(0)

    def noise(*shape):
        return tf.constant(random.normal(size=shape), tf.float32)

    with tf.device(device):
        layer = kind(UNITS, use_cudnn=use_cudnn)
        layer.build((None, None, SIZE))
        for weight in layer.weights:  # the bias too, which starts at zero
            weight.assign(0.2 * noise(*weight.shape))
        frames, batch = max(LENGTHS), len(LENGTHS)
        direction, state = noise(frames, batch, UNITS), [noise(batch, UNITS) for _ in range(kind.STATES)]

        @tf.function(autograph=False)
        def run(inputs, lengths):
            sources = {"inputs": inputs, **{weight.name: weight.value for weight in layer.weights}}
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                live = tf.transpose(tf.sequence_mask(lengths, frames))[:, :, None]
                outputs = tf.where(live, layer(inputs, lengths=lengths)[0], 0.0)
                loss = tf.reduce_sum(outputs * direction)
            gradients = {f"gradient of {name}": each for name, each in tape.gradient(loss, sources).items()}
            streamed, *last = layer(inputs, state=state)
            return {"outputs": outputs, "streamed outputs": streamed, "last state": tf.stack(last), **gradients}

        return {name: value.numpy() for name, value in run(noise(frames, batch, SIZE), tf.constant(LENGTHS)).items()}


def recurrent_errors(kind, device):
    """The largest difference between the two kernels, as a share of the largest value."""
    # From Ampere on, products keep only 10 bits by default, and that noise could hide a real fault.
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    cpu, cudnn = recurrent_results(kind, False, "/CPU:0"), recurrent_results(kind, True, device)
    tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
    return {name: float(np.abs(cudnn[name] - cpu[name]).max() / np.abs(cpu[name]).max()) for name in cpu}


def ctc_errors(device):
    """The largest differences from the CPU's kernel, on confident frames and on transcripts of over 255 labels."""
    errors = {}
    for name, batch in {"confident": confident_batch(20, 300), "long": confident_batch(20, 1500)}.items():
        with tf.device("/CPU:0"):
            expected = losses_and_gradient(*batch, use_cudnn=False)
        with tf.device(device):
            found = losses_and_gradient(*batch, use_cudnn=True)
        for part, ours, theirs in zip(("loss", "gradient"), found, expected, strict=True):
            errors[f"{name} {part}"] = float(np.abs(ours - theirs).max())
    return errors


def step_operations(config):
    """Of the network's forward and backward pass. test_gpu_graph.py audits the rest of the training step."""
    spec, weights = load_for_use(config)
    network = build_model(spec, weights)

    @tf.function(autograph=False)
    def gradients(features, lengths):
        with tf.GradientTape() as tape:
            logits, _ = network((features, lengths), training=True)
        return tape.gradient(logits, network.trainable_weights)

    inputs = tf.TensorSpec([None, None, MFCCS]), tf.TensorSpec([None], tf.int32)
    return sorted(operations(gradients.get_concrete_function(*inputs)))


def exported_nodes(folder):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    (path,) = folder.rglob("saved_model.pb")
    graph = SavedModel.FromString(path.read_bytes()).meta_graphs[0].graph_def
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return sorted({(node.op, node.device) for node in nodes})


def main(kind, folder):
    """Goes on from the checkpoint that the CPU left, and writes trials.json."""
    real = kind == "gpu"
    options = {**json.loads((folder / "options.json").read_text()), "device": "gpu" if real else "cpu"}
    model = {name: options[name] for name in ("checkpoint_dir", "device")}
    config = Config.of(**model)
    runtime.start(config.devices)
    if not real:
        listed = tf.config.list_logical_devices
        tf.config.list_logical_devices = lambda kind=None: listed("CPU" if kind == "GPU" else kind)

    found = {"step operations": step_operations(config)}
    with contextlib.nullcontext() if real else cudnn_stand_ins.standing_in():
        device = "/GPU:0" if real else "/CPU:0"
        found["lstm errors"] = recurrent_errors(FastLSTM, device)
        found["gru errors"] = recurrent_errors(FastGRU, device)
        found["ctc errors"] = ctc_errors(device)
        found["loss as received"] = api.evaluate(test_files=options["test_files"], **model)[0].loss
        found["loss after training"] = api.train(**options)[0].loss
    api.train(export_dir=str(folder / "export"), **model)
    found["exported nodes"] = exported_nodes(folder / "export")
    (folder / "trials.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
