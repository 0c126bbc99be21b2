"""Opening an ONNX file with its 8-bit weights left where they lie."""

import numpy as np
import onnx
import pytest

from deepspeech_tf.checkpoints import exported, mapped_onnx
from deepspeech_tf.export.onnx.graph import Graph, value_info
from deepspeech_tf.export.onnx.quantize import quantize


def write_product(path, inputs, outputs, random):
    graph = Graph([value_info("x", np.float32, [1, inputs])])
    kernel = graph.constant(random.normal(size=(inputs, outputs)).astype(np.float32))
    graph.weights.add(kernel)
    graph.outputs = [value_info(graph.add("MatMul", "x", kernel), np.float32, [1, outputs])]
    with path.open("wb") as file:
        quantize(graph).write(file, {"note": "kept"})


@pytest.mark.parametrize("seed", range(6))
def test_the_outputs_are_those_of_the_whole_file_even_through_a_link(tmp_path, seed):
    random, path, link = np.random.default_rng(seed), tmp_path / "blob é", tmp_path / "export/model.onnx"
    inputs, outputs = random.integers(32, 600, 2).tolist()
    write_product(path, inputs, outputs, random)
    link.parent.mkdir()
    link.symlink_to(path)
    assert len(mapped_onnx.description(path)) < path.stat().st_size - inputs * outputs + 200
    x = {"x": random.normal(size=(1, inputs)).astype(np.float32)}
    mapped, whole = exported.open_session(link, 1), exported.open_session(path.read_bytes(), 1)
    assert np.array_equal(mapped.run(None, x)[0], whole.run(None, x)[0])
    assert mapped.get_modelmeta().custom_metadata_map == {"note": "kept"}


def test_a_file_that_is_cut_within_its_graph_is_refused(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "model.onnx"
    write_product(path, 64, 64, random)
    content = path.read_bytes()
    for length in len(content) - random.integers(1, onnx.load(path).graph.ByteSize(), 100):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="missing"):
            mapped_onnx.description(path)
