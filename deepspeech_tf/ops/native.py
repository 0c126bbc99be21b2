"""Calls Numba kernels from a TensorFlow graph, on TensorFlow's number of threads and with no copy of any tensor.

Every such kernel has a twin made of standard ops. `usable` tells a layer which of the two to trace.
"""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.devices.machine import usable_cores
from deepspeech_tf.ops.cpu import simd

_ALIGNMENT = 64  # TensorFlow copies an array that starts anywhere else
_BFLOAT16 = np.dtype(tf.bfloat16.as_numpy_dtype)
# Not thread-local, since a strategy traces each replica on a thread of its own.
_plain_contexts: list[None] = []
_cpu_contexts: list[None] = []


@contextlib.contextmanager
def plain_ops() -> Iterator[None]:
    """What is traced in here holds only standard ops, so another process can run it."""
    _plain_contexts.append(None)
    try:
        yield
    finally:
        _plain_contexts.pop()


def only_plain_ops() -> bool:
    return bool(_plain_contexts)


@contextlib.contextmanager
def as_without_gpu() -> Iterator[None]:
    """What is traced in here takes the CPU's kernels, even beside a GPU."""
    _cpu_contexts.append(None)
    try:
        yield
    finally:
        _cpu_contexts.pop()


def has_gpu() -> bool:
    return not _cpu_contexts and bool(tf.config.list_logical_devices("GPU"))


def usable() -> bool:
    return not only_plain_ops() and not has_gpu()


@functools.cache
def threads() -> int:
    """As many as one of TensorFlow's ops may use."""
    typed = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    wanted = tf.config.threading.get_intra_op_parallelism_threads() or (int(typed) if typed.isdecimal() else 0)
    return min(wanted, usable_cores()) if wanted > 0 else usable_cores()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads(), "kernel")


def _without_denormals(kernel: Callable[..., None], *arguments: Any) -> None:
    # They are slow, and a result must not depend on which thread took a task.
    mode = simd.exchange_float_mode(-1)
    try:
        kernel(*arguments)
    finally:
        simd.exchange_float_mode(mode)


def parallel(kernel: Callable[..., None], *arguments: Any, most_threads: int) -> None:
    """Runs `kernel(tasks, *arguments)` on several threads, which share the work out through `simd.take(tasks)`.

    The caller works too, so it never waits for a pool that is busy with another replica.
    """
    tasks = simd.new_tasks()
    count = min(threads(), most_threads)
    helpers = [_pool().submit(_without_denormals, kernel, tasks, *arguments) for _ in range(count - 1)]
    _without_denormals(kernel, tasks, *arguments)
    for helper in helpers:
        if not helper.cancel():
            helper.result()


def empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """An array that TensorFlow takes over as it is."""
    size = math.prod(map(int, shape)) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def call(
    function: Callable[..., Sequence[np.ndarray]], inputs: Sequence[Any], outputs: Sequence[tf.TensorSpec]
) -> list[tf.Tensor]:
    """`function` as an op with no gradient. It must leave its inputs alone, which are the tensors' own memory.

    Numba knows no bfloat16, so `function` gets and returns those as uint16, which `simd` loads and stores.
    """

    def on_arrays(*arrays: np.ndarray) -> list[np.ndarray]:
        results = function(*(array.view(np.uint16) if array.dtype == _BFLOAT16 else array for array in arrays))
        return [result.view(spec.dtype.as_numpy_dtype) for result, spec in zip(results, outputs, strict=True)]

    with tf.device("/CPU:0"):
        results = tf.numpy_function(on_arrays, inputs, [spec.dtype for spec in outputs], stateful=False)
    results = tf.nest.flatten(results)
    for result, spec in zip(results, outputs, strict=True):
        result.set_shape(spec.shape)
    return results
