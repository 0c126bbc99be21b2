"""Small models in the files that DeepSpeech and Coqui STT write, and their network in NumPy."""

import struct

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from deepspeech_tf import private_api
from deepspeech_tf.backend import tf
from deepspeech_tf.export.flatbuffer import GraphWriter

CELL = "cudnn_lstm/rnn/multi_rnn_cell/cell_0/cudnn_compatible_lstm_cell"
HIDDEN = ("layer_1", "layer_2", "layer_3", "layer_5")


def random_variables(width=8, classes=5, layer_norm=False, seed=0):
    shapes = {f"{CELL}/kernel": (2 * width, 4 * width), f"{CELL}/bias": (4 * width,)}
    for layer in (*HIDDEN, "layer_6"):
        outputs = classes if layer == "layer_6" else width
        shapes[f"{layer}/weights"] = (494 if layer == "layer_1" else width, outputs)
        shapes[f"{layer}/bias"] = (outputs,)
        if layer_norm and layer in HIDDEN:
            shapes[f"{layer}/LayerNorm/gamma"] = shapes[f"{layer}/LayerNorm/beta"] = (width,)
    random = np.random.default_rng(seed)
    spread = {name: 1.5 / np.sqrt(shape[0]) if len(shape) == 2 else 0.3 for name, shape in shapes.items()}
    return {
        name: random.normal(name.endswith("gamma"), spread[name], shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def original_logits(variables, mfccs, relu_clip=20.0):
    """mfccs [frames, 26] -> logits [frames, classes], with the original's names and gate order."""

    def hidden(x, layer):
        x = np.clip(x @ variables[f"{layer}/weights"] + variables[f"{layer}/bias"], 0, relu_clip)
        if f"{layer}/LayerNorm/gamma" not in variables:
            return x
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-12)
        return x * variables[f"{layer}/LayerNorm/gamma"] + variables[f"{layer}/LayerNorm/beta"]

    def sigmoid(x):
        return (1 + np.tanh(x / 2)) / 2

    padded = np.pad(mfccs.astype(np.float64), [(9, 9), (0, 0)])
    x = np.array([padded[frame : frame + 19].ravel() for frame in range(len(mfccs))])
    for layer in HIDDEN[:3]:
        x = hidden(x, layer)
    h = c = np.zeros(x.shape[1])
    outputs = []
    for frame in x:
        i, candidate, f, o = np.split(np.append(frame, h) @ variables[f"{CELL}/kernel"] + variables[f"{CELL}/bias"], 4)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(candidate)
        h = sigmoid(o) * np.tanh(c)
        outputs.append(h)
    return hidden(np.array(outputs), "layer_5") @ variables["layer_6/weights"] + variables["layer_6/bias"]


def write_checkpoint(prefix, variables):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    everything = {
        **variables,
        **{f"{name}/Adam": 0 * value for name, value in variables.items()},
        "global_step": np.int64(7),
    }
    names, values = list(everything), list(everything.values())
    tf.raw_ops.SaveV2(prefix=str(prefix), tensor_names=names, shape_and_slices=[""] * len(names), tensors=values)
    return prefix


def point_at(pointer, prefix):
    pointer.write_text(f'model_checkpoint_path: "{prefix}"\nall_model_checkpoint_paths: "{prefix}"\n')


def metadata(labels, version=6, rate=8000):
    """The labels are stored last first: the original writes them in a hash map's order."""
    entries = [struct.pack("<HH", index, len(label)) + label for index, label in enumerate(labels)]
    return {
        "metadata_version": version,
        "metadata_sample_rate": rate,
        "metadata_feature_win_len": 25,
        "metadata_feature_win_step": 10,
        "metadata_alphabet": struct.pack("<H", len(labels)) + b"".join(reversed(entries)),
    }


def frozen_graph(variables, described, relu_clip=20.0):
    """The nodes of a .pb that carry its weights and settings."""
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, name="input_node")
        for name, value in variables.items():
            tf.constant(value, name=name)
        for _ in HIDDEN:
            x = tf.minimum(x, relu_clip)
        tf.identity(x, name="logits")
        for name, value in described.items():
            tf.constant([value], name=name)
    return graph.as_graph_def()


def memory_mapped(graph, smallest_bytes=200):
    """What TensorFlow's convert_graphdef_memmapped_format makes of a graph. The graph is changed."""
    data, directory = bytearray(), private_api.memmapped_directory_message()
    for node in graph.node:
        if node.op != "Const" or len(node.attr["value"].tensor.tensor_content) < smallest_bytes:
            continue
        tensor = node.attr["value"].tensor
        data += bytes(-len(data) % 64)
        region = directory.element.add(offset=len(data), name=f"memmapped_package://{node.name.replace('/', '_')}")
        region.length = len(tensor.tensor_content)
        data += tensor.tensor_content
        node.op = "ImmutableConst"
        node.attr["shape"].shape.CopyFrom(tensor.tensor_shape)
        node.attr["memory_region_name"].s = region.name.encode()
        del node.attr["value"]
    directory.element.add(offset=len(data), name="memmapped_package://.", length=graph.ByteSize())
    data += graph.SerializeToString()
    return bytes(data) + directory.SerializeToString() + struct.pack("<Q", len(data))


def original_tflite(variables, described, relu_clip=20.0, activation="RELU"):
    """One float step in the original's form: biases inside the products, and one matrix for the LSTM."""
    graph = GraphWriter()

    def apply(operator, *inputs, **how):
        return graph.apply(operator, inputs, **how)[0]

    def product(x, kernel, bias):
        constants = graph.constant("", variables[kernel].T), graph.constant("", variables[bias])
        return apply("FULLY_CONNECTED", x, *constants, shape=[1, len(variables[bias])])

    def hidden(x, layer):
        x = apply(activation, product(x, f"{layer}/weights", f"{layer}/bias"))
        return apply("MINIMUM", x, graph.constant("", np.float32(relu_clip)))

    width = len(variables["layer_1/bias"])
    x = graph.input("input_node", [1, 1, 19, 26])
    c, h = (graph.input(f"previous_state_{name}", [1, width]) for name in "ch")
    for layer in HIDDEN[:3]:
        x = hidden(x, layer)
    joined = apply("CONCATENATION", x, h, options=schema.ConcatenationOptionsT(1), shape=[1, 2 * width])
    i, candidate, f, o = graph.split(product(joined, f"{CELL}/kernel", f"{CELL}/bias"), 4, axis=1)
    kept, added = apply("MUL", apply("LOGISTIC", f), c), apply("MUL", apply("LOGISTIC", i), apply("TANH", candidate))
    h = apply("MUL", apply("LOGISTIC", o), apply("TANH", apply("ADD", kept, added)))
    graph.output("logits", apply("SOFTMAX", product(hidden(h, "layer_5"), "layer_6/weights", "layer_6/bias")))
    for name, value in described.items():
        is_text = isinstance(value, bytes)
        constant = graph.strings("", [value]) if is_text else graph.constant("", np.array([value], np.int32))
        graph.output(name, graph.reshape(constant, [1]))
    return bytes(graph.finish(b"Another exporter"))
