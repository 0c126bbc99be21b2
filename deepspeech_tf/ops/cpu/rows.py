"""Layer norm, and a bias with its activation, on a CPU: each is one pass over the rows forward, and one back.

The weights' gradients are summed chunk by chunk and then added in order, so they do not depend on the threads.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.ops import native
from deepspeech_tf.ops.cpu import simd
from deepspeech_tf.ops.cpu.simd import LANES, if_less, load, store
from deepspeech_tf.ops.stages import Stage

ACTIVATIONS = ("gelu", "silu", "relu", "glu")  # as Keras names them
_GELU, _SILU, _RELU, _GLU = range(len(ACTIVATIONS))
_CHUNK = 64  # rows in a task
_VALUES_PER_THREAD = 2**18  # fewer take less time than waking a thread


def _run(kernel: Callable[..., None], x: np.ndarray, *arguments: Any) -> None:
    native.parallel(kernel, x, *arguments, most_threads=1 + x.size // _VALUES_PER_THREAD)


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])


def _chunk_sums(x: np.ndarray) -> np.ndarray:
    return np.zeros((-(-len(_rows(x)) // _CHUNK), x.shape[-1]), np.float32)


@simd.inlined
def _accumulate(sums: Any, at: tuple[int, int], value: Any) -> None:
    store(sums, at, load(sums, at) + value)


@simd.inlined
def _moments(x: Any, row: int, epsilon: float) -> tuple[Any, Any]:
    """A row's mean, and the inverse of its deviation."""
    width, mean, squares = x.shape[1], simd.vector(0.0), simd.vector(0.0)
    for c in range(0, width, LANES):
        mean += load(x, (row, c))
    mean = simd.total(mean) / width
    for c in range(0, width, LANES):
        distance = if_less(simd.counting(0), width - c, load(x, (row, c)) - mean, 0.0)
        squares += distance * distance
    return mean, 1.0 / simd.square_root(simd.total(squares) / width + epsilon)


@simd.compiled
def _normalize(tasks: Any, x: Any, gamma: Any, beta: Any, epsilon: float, y: Any) -> None:
    while True:
        first = simd.take(tasks) * _CHUNK
        if first >= len(x):
            return
        for row in range(first, min(first + _CHUNK, len(x))):
            mean, inverse = _moments(x, row, epsilon)
            for c in range(0, x.shape[1], LANES):
                store(y, (row, c), (load(x, (row, c)) - mean) * inverse * load(gamma, (c,)) + load(beta, (c,)))


@simd.compiled
def _normalize_back(
    tasks: Any, x: Any, dy: Any, gamma: Any, epsilon: float, dx: Any, d_gamma: Any, d_beta: Any
) -> None:
    while True:
        chunk = simd.take(tasks)
        if chunk >= len(d_gamma):
            return
        for row in range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, len(x))):
            mean, inverse = _moments(x, row, epsilon)
            offset = slope = simd.vector(0.0)
            for c in range(0, x.shape[1], LANES):
                passed, standard = load(dy, (row, c)), (load(x, (row, c)) - mean) * inverse
                _accumulate(d_beta, (chunk, c), passed)
                _accumulate(d_gamma, (chunk, c), passed * standard)
                offset += passed * load(gamma, (c,))
                slope += passed * load(gamma, (c,)) * standard
            offset, slope = simd.total(offset) / x.shape[1], simd.total(slope) * inverse / x.shape[1]
            for c in range(0, x.shape[1], LANES):
                passed = load(dy, (row, c)) * load(gamma, (c,))
                store(dx, (row, c), (passed - offset - (load(x, (row, c)) - mean) * slope) * inverse)


def _norm_forward(epsilon: float, x: np.ndarray, gamma: np.ndarray, beta: np.ndarray) -> list[np.ndarray]:
    y = native.empty(x.shape, x.dtype)
    _run(_normalize, _rows(x), gamma, beta, epsilon, _rows(y))
    return [y]


def _norm_backward(epsilon: float, _: bool, dy: Any, x: Any, gamma: Any, *unused: Any) -> list[np.ndarray]:
    dx, d_gamma, d_beta = native.empty(x.shape, x.dtype), _chunk_sums(x), _chunk_sums(x)
    _run(_normalize_back, _rows(x), _rows(dy), gamma, epsilon, _rows(dx), d_gamma, d_beta)
    return [dx, d_gamma.sum(axis=0), d_beta.sum(axis=0)]


def layer_norm(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float) -> Stage:
    """`gamma` and `beta` are float32."""
    forward, backward = (functools.partial(each, float(epsilon)) for each in (_norm_forward, _norm_backward))
    return Stage(forward, backward, [tf.TensorSpec.from_tensor(x)], [gamma, beta])


@simd.inlined
def _gate(kind: int, x: Any) -> tuple[Any, Any]:
    """Each activation multiplies by a gate between 0 and 1. Returns that gate at x, and its slope."""
    if kind == _RELU:
        return if_less(0.0, x, 1.0, 0.0), simd.vector(0.0)
    if kind == _GELU:  # the normal distribution to within 1e-7 (Abramowitz and Stegun, 26.2.17)
        density = 0.3989422804014327 * simd.exp(-0.5 * x * x)
        t = 1.0 / (1.0 + 0.2316419 * simd.maximum(x, 0.0 - x))
        tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (t * 1.330274429 - 1.821255978))))
        return if_less(x, 0.0, tail, 1.0 - tail), density
    gate = simd.sigmoid(x)
    return gate, gate - gate * gate


@simd.compiled
def _activate(tasks: Any, x: Any, bias: Any, kind: int, y: Any) -> None:
    gates = x.shape[1] - y.shape[1]  # where they start in a row: GLU has its own, and the others gate themselves
    while True:
        first = simd.take(tasks) * _CHUNK
        if first >= len(x):
            return
        for row in range(first, min(first + _CHUNK, len(x))):
            for c in range(0, y.shape[1], LANES):
                gate, _ = _gate(kind, load(x, (row, gates + c)) + load(bias, (gates + c,)))
                store(y, (row, c), (load(x, (row, c)) + load(bias, (c,))) * gate)


@simd.compiled
def _activate_back(tasks: Any, x: Any, dy: Any, bias: Any, kind: int, dx: Any, d_bias: Any) -> None:
    gates = x.shape[1] - dy.shape[1]
    while True:
        chunk = simd.take(tasks)
        if chunk >= len(d_bias):
            return
        for row in range(chunk * _CHUNK, min((chunk + 1) * _CHUNK, len(x))):
            # The values come first, since their last vector may reach into the gates.
            for start in range(0, gates + 1, max(gates, 1)):
                for c in range(0, dy.shape[1], LANES):
                    gate, slope = _gate(kind, load(x, (row, gates + c)) + load(bias, (gates + c,)))
                    by_gate = slope * (load(x, (row, c)) + load(bias, (c,)))
                    passed = load(dy, (row, c)) * (by_gate + gate if not gates else by_gate if start else gate)
                    store(dx, (row, start + c), passed)
                    _accumulate(d_bias, (chunk, start + c), passed)


def activated_width(width: int, name: str) -> int:
    return width // 2 if name == "glu" else width


def _activation_forward(name: str, x: np.ndarray, bias: np.ndarray) -> list[np.ndarray]:
    y = native.empty((*x.shape[:-1], activated_width(x.shape[-1], name)), x.dtype)
    _run(_activate, _rows(x), bias, ACTIVATIONS.index(name), _rows(y))
    return [y]


def _activation_backward(name: str, _: bool, dy: Any, x: Any, bias: Any, *unused: Any) -> list[np.ndarray]:
    dx, d_bias = native.empty(x.shape, x.dtype), _chunk_sums(x)
    _run(_activate_back, _rows(x), _rows(dy), bias, ACTIVATIONS.index(name), _rows(dx), d_bias)
    return [dx, d_bias.sum(axis=0)]


def activation(x: tf.Tensor, name: str, bias: Any) -> Stage:
    bias = tf.zeros(x.shape[-1:]) if bias is None else tf.cast(bias, tf.float32)
    forward, backward = (functools.partial(each, name) for each in (_activation_forward, _activation_backward))
    return Stage(
        forward, backward, [tf.TensorSpec([*x.shape[:-1], activated_width(x.shape[-1], name)], x.dtype)], [bias]
    )
