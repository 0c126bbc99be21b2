"""`.tflite` models: DeepSpeech's, Coqui's and our own.

Tensor names differ between exporters, so the weights are found by their place among the operators.
"""

import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from deepspeech_tf.checkpoints.original import contract, layout
from deepspeech_tf.checkpoints.stored import StoredModel
from deepspeech_tf.errors import UserError

_DTYPES = {
    schema.TensorType.FLOAT32: "<f4",
    schema.TensorType.FLOAT16: "<f2",
    schema.TensorType.INT32: "<i4",
    schema.TensorType.INT8: "i1",
}
_OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
# Any other operator could change the result in a way that the weights alone would not carry over.
_KNOWN_OPERATORS = {
    *("FULLY_CONNECTED", "ADD", "MUL", "RELU", "MINIMUM", "LOGISTIC", "TANH", "SOFTMAX", "DEQUANTIZE"),
    *("MEAN", "SUB", "SQUARED_DIFFERENCE", "RSQRT"),  # layer norm
    *("RESHAPE", "SQUEEZE", "TRANSPOSE", "SPLIT", "STRIDED_SLICE", "UNPACK", "PACK", "CONCATENATION"),
    "CUSTOM",  # the features
}


@dataclass
class _Product:
    """A matrix product, with the constants that the operators after it apply."""

    matrix: int  # the index of a tensor [outputs, inputs]
    bias: np.ndarray | None
    column_scales: np.ndarray | None = None
    ceiling: float | None = None
    norm: dict[str, np.ndarray] = field(default_factory=dict)


class _Graph:
    def __init__(self, data: bytes) -> None:
        model = schema.ModelT.InitFromPackedBuf(data, 0)
        self.main = model.subgraphs[0]
        self._buffers = model.buffers
        codes = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes]
        self.operators = [
            (_OPERATOR_NAMES.get(codes[each.opcodeIndex], "unknown"), list(each.inputs), list(each.outputs))
            for each in self.main.operators
        ]
        self._sources = {
            outputs[0]: inputs[0]
            for name, inputs, outputs in self.operators
            if name in ("RESHAPE", "DEQUANTIZE") and self._stored(inputs[0]) is not None
        }

    def _stored(self, index: int) -> np.ndarray | None:
        data = self._buffers[self.main.tensors[index].buffer].data if index >= 0 else None
        return data if data is not None and len(data) else None

    def names(self, indices: Any) -> dict[str, int]:
        return {self.main.tensors[index].name.decode(): index for index in indices}

    def constant(self, index: int) -> Any:
        """A constant's values, dequantised; bytes for a string; None if the tensor is computed."""
        index = self._sources.get(index, index)
        data, tensor = self._stored(index), self.main.tensors[index]
        if data is None:
            return None
        if tensor.type == schema.TensorType.STRING:
            _, start, end = struct.unpack("<3i", data[:12].tobytes())
            return data[start:end].tobytes()
        values = data.view(_DTYPES[tensor.type]).reshape(() if tensor.shape is None else tensor.shape)
        if tensor.type != schema.TensorType.INT8:
            return values
        # Symmetric, with one scale for the matrix or one for each of its outputs.
        return (values.T * tensor.quantization.scale).T

    def products(self) -> list[_Product]:
        products: list[_Product] = []
        for name, inputs, _ in self.operators:
            if name == "FULLY_CONNECTED":
                products.append(_Product(inputs[1], self.constant(inputs[2]) if inputs[2:] else None))
            elif products and name in ("MUL", "ADD", "SUB", "MINIMUM", "RSQRT"):
                constants = (self.constant(index) for index in inputs)
                _absorb(products[-1], name, next((each for each in constants if each is not None), None))
        return products

    def dense(self, product: _Product) -> tuple[np.ndarray, np.ndarray]:
        """kernel [inputs, outputs] and bias."""
        kernel = self.constant(product.matrix).T
        if product.column_scales is not None:
            kernel = kernel * product.column_scales
        return kernel, np.zeros(kernel.shape[1], np.float32) if product.bias is None else product.bias

    def candidate_gate(self) -> int | None:
        """Which quarter of the LSTM's product goes through tanh."""
        squashed = {inputs[0] for name, inputs, _ in self.operators if name == "TANH"}
        splits = (outputs for name, _, outputs in self.operators if name == "SPLIT" and len(outputs) == 4)
        return next((gates.index(gate) for gates in splits for gate in gates if gate in squashed), None)


def _absorb(product: _Product, operator: str, constant: np.ndarray | None) -> None:
    if operator == "RSQRT":  # a converter leaves out a gamma of ones and a beta of zeros
        product.norm = {"gamma": np.ones(1, np.float32), "beta": np.zeros(1, np.float32)}
    elif constant is None:
        return
    elif operator == "MINIMUM":
        product.ceiling = constant.item()
    elif product.norm:
        product.norm["gamma" if operator == "MUL" else "beta"] = constant
    elif product.ceiling is not None:
        return  # layer norm's epsilon
    elif operator == "MUL" and product.bias is None:
        product.column_scales = constant
    elif operator == "ADD":
        product.bias = constant if product.bias is None else product.bias + constant
    else:
        raise ValueError(f"unexpected {operator}")


def _weights(graph: _Graph, products: list[_Product]) -> dict[str, np.ndarray]:
    weights = {}
    for layer, product in zip((*layout.HIDDEN_LAYERS, "layer_6"), products[:3] + products[-2:], strict=True):
        weights[f"{layer}/kernel"], weights[f"{layer}/bias"] = _, bias = graph.dense(product)
        weights |= {f"{layer}/{name}": value * np.ones_like(bias) for name, value in product.norm.items()}
    kernel, bias = graph.dense(products[3])
    if 2 * kernel.shape[0] == kernel.shape[1]:  # the original multiplies input and state together
        kernel, recurrent = np.split(kernel, 2)
    else:
        recurrent, second_bias = graph.dense(products[4])
        bias = bias + second_bias
    lstm = {"lstm/kernel": kernel, "lstm/recurrent_kernel": recurrent, "lstm/bias": bias}
    if graph.candidate_gate() == 1:
        lstm = {name: layout.swap_gates(value) for name, value in lstm.items()}
    return weights | lstm


def read_tflite(path: Path) -> StoredModel:
    try:
        graph = _Graph(path.read_bytes())
        if {*graph.names(graph.main.inputs), *graph.names(graph.main.outputs)} >= {"samples", "logits", "stride"}:
            raise UserError(
                f"{path} is an export that takes whole clips, and its network cannot be read back. "
                "Name the checkpoint folder that it came from."
            )
        if "input_node" not in graph.names(graph.main.inputs):
            raise layout.not_our_network(path, "it is a TFLite model of something else")
        outputs = graph.names(graph.main.outputs)
        values = {name: graph.constant(outputs[name]) for name in outputs if name.startswith("metadata_")}
        metadata = {name: each if isinstance(each, bytes) else each.item() for name, each in values.items()}
        settings, alphabet = contract.read_metadata(metadata, path)
        if unknown := {name for name, _, _ in graph.operators} - _KNOWN_OPERATORS:
            raise layout.not_our_network(path, f"it uses {', '.join(sorted(unknown))}")
        products = graph.products()
        if len(products) < 6 or graph.candidate_gate() not in (1, 2):
            raise layout.not_our_network(path, "it is not five dense layers around an unrolled LSTM")
        ceilings = [product.ceiling for product in products if product.ceiling is not None]
        settings["relu_clip"] = layout.only_relu_clip(ceilings, path)
        weights = _weights(graph, products)
    # A flatbuffer has no checksum, so damage shows as whatever a wrong offset leads to.
    except (struct.error, ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise UserError(f"{path} is cut short or damaged. {layout.FETCH_AGAIN}") from None
    rounded = any(tensor.type == schema.TensorType.INT8 for tensor in graph.main.tensors)
    kind = f".tflite model, {'int8' if rounded else 'float'} weights"
    return layout.checked_model(path, kind, weights, settings, alphabet)
