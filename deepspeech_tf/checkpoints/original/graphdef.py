"""Frozen graphs: `.pb`, and `.pbmm`, which is the same graph with its large constants moved out.

A `.pbmm` is a package of TensorFlow's memory-mapped file system: regions, a directory that gives each
one's name and offset, and last the directory's own offset as a little-endian u64. The region "." is
the graph, in which an `ImmutableConst` names the region that holds its raw values.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from deepspeech_tf import private_api
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.original import contract, layout
from deepspeech_tf.checkpoints.stored import StoredModel
from deepspeech_tf.errors import UserError

_GRAPH_REGION = "memmapped_package://."
_MOST_REPEATS = 2**20  # a constant may store one value for all its elements


def read_graph(path: Path, *, memmapped: bool) -> StoredModel:
    data = memoryview(path.read_bytes())
    try:
        regions = _regions(data) if memmapped else {_GRAPH_REGION: data}
        nodes = {node.name: node for node in tf.compat.v1.GraphDef.FromString(regions[_GRAPH_REGION]).node}
        if "input_node" not in nodes:
            raise layout.not_our_network(path, "it is a TensorFlow graph of something else")
        if "logits" not in nodes:
            raise ValueError("the graph ends early")
        metadata = {name: _value(nodes[name], regions).item() for name in nodes if name.startswith("metadata_")}
        settings, alphabet = contract.read_metadata(metadata, path)
        variables = {name: _value(nodes[name], regions) for name in layout.ORIGINAL_NAMES & nodes.keys()}
        clips = [_value(nodes[node.input[1]], regions).item() for node in nodes.values() if node.op == "Minimum"]
        settings["relu_clip"] = layout.only_relu_clip(clips, path)
    except (DecodeError, ValueError, LookupError, TypeError):
        raise UserError(f"{path} is cut short or damaged. {layout.FETCH_AGAIN}") from None
    kind = "memory-mapped .pbmm model" if memmapped else "frozen .pb model"
    return layout.checked_model(path, kind, layout.from_original(variables), settings, alphabet)


def _regions(data: memoryview) -> dict[str, memoryview]:
    """Older converters store no lengths, so a region is taken to reach the next, padding included."""
    directory_offset = int.from_bytes(data[-8:], "little")
    elements = private_api.memmapped_directory_message().FromString(data[directory_offset:-8]).element
    ends = [element.offset for element in elements[1:]] + [directory_offset]
    return {element.name: data[element.offset : end] for element, end in zip(elements, ends, strict=True)}


def _value(node: Any, regions: dict[str, memoryview]) -> np.ndarray:
    if node.op == "ImmutableConst":
        shape = [dimension.size for dimension in node.attr["shape"].shape.dim]
        region = regions[node.attr["memory_region_name"].s.decode()]
        if node.attr["dtype"].type != tf.float32.as_datatype_enum or 4 * math.prod(shape) > len(region):
            raise ValueError("a constant does not fit its region")
        return np.frombuffer(region, "<f4", math.prod(shape)).reshape(shape)
    tensor = node.attr["value"].tensor
    size = math.prod(dimension.size for dimension in tensor.tensor_shape.dim)
    if not tensor.tensor_content and abs(size) > max(_MOST_REPEATS, len(tensor.float_val)):
        raise ValueError("a constant is larger than its values")
    return tf.make_ndarray(tensor)
