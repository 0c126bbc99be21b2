"""Attention on a CPU. A task is one head in one window of a clip, and only a block of its scores exists at a time.

Padding costs nothing, and the backward pass computes the scores again. Embeddings of distances are taken as further
keys, in the first places: a query's scores for those are then added to its scores for the real keys.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from deepspeech_tf import compiling
from deepspeech_tf.backend import tf
from deepspeech_tf.ops import native
from deepspeech_tf.ops.cpu import simd
from deepspeech_tf.ops.cpu.simd import LANES, PANEL, TILE_ROWS, load, store
from deepspeech_tf.ops.stages import Stage

_BLOCK = 48  # queries at a time
_SCORES_PER_THREAD = 2**16  # fewer take less time than waking a thread

_part = register_jitable(**compiling.OPTIONS)  # compiled once, however many places call it


class _Settings(NamedTuple):
    heads: int
    window: int
    before: int  # the distances that are told apart
    after: int


@_part
def _read(x: Any, at: tuple[int, int, int], count: int, factor: float, rows: Any) -> None:
    """`count` frames of x [clips, frames, heads, depth], from a clip, frame and head on."""
    for n in range(count):
        for c in range(0, rows.shape[1], LANES):
            store(rows, (n, c), load(x, (at[0], at[1] + n, at[2], c)) * factor)


@_part
def _write(panels: Any, first: int, count: int, factor: float, x: Any, at: tuple[int, int, int]) -> None:
    for n in range(count):
        for c in range(0, x.shape[3], LANES):
            store(x, (at[0], at[1] + n, at[2], c), load(panels, (c // PANEL, first + n, c % PANEL)) * factor)


@_part
def _pack(rows: Any, count: int, panels: Any) -> None:
    """Panels are [groups of PANEL columns, rows, PANEL]."""
    for n in range(count):
        for c in range(0, rows.shape[1], LANES):
            store(panels, (c // PANEL, n, c % PANEL), load(rows, (n, c)))


@_part
def _pack_transposed(rows: Any, count: int, panels: Any) -> None:
    for n in range(count):
        row, column = rows[n], panels[n // PANEL, :, n % PANEL]
        for c in range(len(row)):
            column[c] = row[c]


@_part
def _clear(panels: Any, count: int) -> None:
    for p in range(len(panels)):
        for n in range(count):
            store(panels, (p, n, 0), simd.vector(0.0))
            store(panels, (p, n, LANES), simd.vector(0.0))


@_part
def _add_product(sums: Any, left: Any, panels: Any, rows: int, start: int, stop: int) -> None:
    """sums[:rows] += left[:rows, start:stop] @ panels[start:stop], where `sums` are panels too."""
    for p in range(len(sums)):
        for row in range(0, rows, TILE_ROWS):
            simd.multiply_tile(sums[p], left, panels[p], row, min(TILE_ROWS, rows - row), start, stop, start)


@_part
def _product(sums: Any, left: Any, panels: Any, rows: int, start: int, stop: int) -> None:
    _clear(sums, rows)
    _add_product(sums, left, panels, rows, start, stop)


@simd.inlined
def _embedding(settings: _Settings, distance: int) -> Any:
    return np.uint64(min(max(distance, -settings.before), settings.after) + settings.before)


@_part
def _softmax(settings: _Settings, scores: Any, row: int, frame: int, start: int, stop: int, line: Any) -> None:
    """line[start:stop] = the weights of the real keys, for the query in a row of the scores."""
    for j in range(0, stop, LANES):
        store(line, (j,), load(scores, (j // PANEL, row, j % PANEL)))
    if start:
        real = line[start:stop]
        for j in range(len(real)):
            real[j] += line[_embedding(settings, j - frame)]
    store(line, (stop,), simd.vector(-np.inf))
    top, total = simd.vector(-np.inf), simd.vector(0.0)
    for j in range(start, stop, LANES):
        top = simd.maximum(top, load(line, (j,)))
    top = simd.largest(top)
    for j in range(start, stop, LANES):
        weight = simd.exp(load(line, (j,)) - top)
        store(line, (j,), weight)
        total += weight
    inverse = 1.0 / simd.total(total)
    for j in range(start, stop, LANES):
        store(line, (j,), load(line, (j,)) * inverse)


@_part
def _softmax_back(
    settings: _Settings, d_weights: Any, row: int, frame: int, start: int, stop: int, weights: Any, line: Any
) -> None:
    """line[:stop] = the gradient of a query's scores."""
    mean = simd.vector(0.0)
    for j in range(start, stop, LANES):
        passed = simd.if_less(simd.counting(0), stop - j, load(d_weights, (j // PANEL, row, j % PANEL)), 0.0)
        store(line, (j,), passed)
        mean += passed * load(weights, (j,))
    mean = simd.total(mean)
    for j in range(start, stop, LANES):
        store(line, (j,), (load(line, (j,)) - mean) * load(weights, (j,)))
    if start:
        for j in range(0, start, LANES):
            store(line, (j,), simd.vector(0.0))
        real = line[start:stop]
        for j in range(len(real)):
            line[_embedding(settings, j - frame)] += real[j]


@simd.compiled
def _attend(
    tasks: Any, settings: _Settings, inputs: Any, lengths: Any, table: Any, outputs: Any, d_table: Any, scratch: Any
) -> None:
    """`inputs` are the queries, keys, values and dy, and `outputs` are y or, with any `d_table`, three gradients."""
    own, backward = simd.thread_number(tasks), len(d_table) > 0
    rows, queries, passed = scratch.rows[own], scratch.blocks[own, 0], scratch.blocks[own, 1]
    keys_across, values_across = scratch.across[own, 0], scratch.across[own, 1]
    down, d_keys, d_values = scratch.down[own, 0], scratch.down[own, 1], scratch.down[own, 2]
    weights, d_scores, block = scratch.lines[own, 0], scratch.lines[own, 1], scratch.block[own]
    clips, frames, heads, depth = inputs[0].shape
    windows, start, factor = -(-frames // settings.window), -(-table.shape[1] // PANEL) * PANEL, depth**-0.5
    while True:
        task = simd.take(tasks)
        if task >= clips * windows * heads:
            return
        clip, first, head = task // heads // windows, task // heads % windows * settings.window, task % heads
        count = min(max(min(lengths[clip], frames) - first, 0), settings.window)
        stop, corner = start + count, (clip, first, head)
        scores = scratch.scores[own, : -(-stop // PANEL)]
        _read(table, (0, 0, 0), table.shape[1], 1.0, rows)
        _read(inputs[1], corner, count, 1.0, rows[start:])
        _pack_transposed(rows, stop, keys_across)
        if backward:
            _pack(rows, stop, down)
        _read(inputs[2], corner, count, 1.0, rows[start:])
        if backward:
            _pack_transposed(rows, stop, values_across)
            _clear(d_keys, stop)
            _clear(d_values, stop)
        else:
            _pack(rows, stop, down)
        for frame in range(0, count, _BLOCK):
            height, at = min(_BLOCK, count - frame), (clip, first + frame, head)
            _read(inputs[0], at, height, factor, queries)
            _product(scores, queries, keys_across, height, 0, depth)
            for row in range(height):
                _softmax(settings, scores, row, frame + row, start, stop, weights[row])
            if not backward:
                _product(block, weights, down, height, start, stop)
                _write(block, 0, height, 1.0, outputs[0], at)
                continue
            _read(inputs[3], at, height, 1.0, passed)
            _product(scores, passed, values_across, height, 0, depth)
            for row in range(height):
                _softmax_back(settings, scores, row, frame + row, start, stop, weights[row], d_scores[row])
            _product(block, d_scores, down, height, 0, stop)
            _write(block, 0, height, factor, outputs[0], at)
            _pack(queries, height, block)
            _add_product(d_keys, d_scores.T, block, stop, 0, height)
            _pack(passed, height, block)
            _add_product(d_values, weights.T, block, stop, 0, height)
        if backward:
            _write(d_keys, start, count, 1.0, outputs[1], corner)
            _write(d_values, start, count, 1.0, outputs[2], corner)
            _write(d_keys, 0, table.shape[1], 1.0, d_table, (task, 0, 0))


class _Scratch(NamedTuple):
    """Each has a first axis of threads. A place is that of a key, or of an embedding."""

    rows: np.ndarray  # [places, depth]
    blocks: np.ndarray  # two of [_BLOCK, depth]
    lines: np.ndarray  # two of [_BLOCK, places]
    across: np.ndarray  # two of [depth, places], as panels like the rest
    down: np.ndarray  # three of [places, depth]
    block: np.ndarray  # [_BLOCK, depth]
    scores: np.ndarray  # [_BLOCK, places]


def _scratch(threads: int, places: int, depth: int) -> _Scratch:
    deep, long = -(-depth // PANEL), places // PANEL + 2
    depth, places = deep * PANEL, long * PANEL
    plain = (places, depth), (2, _BLOCK, depth), (2, _BLOCK, places + LANES)  # so that lines fall in other cache sets
    panels = (2, long, depth, PANEL), (3, deep, places, PANEL), (deep, _BLOCK, PANEL), (long, _BLOCK, PANEL)
    scratch = _Scratch(*(native.empty((threads, *shape), np.float32) for shape in (*plain, *panels)))
    scratch.rows.fill(0)  # the places between the embeddings and the keys are multiplied by zero
    return scratch


def _run(settings: _Settings, inputs: list[Any], table: np.ndarray, lengths: np.ndarray, backward: bool) -> list[Any]:
    (clips, frames, _), depth = inputs[0].shape, table.shape[1]
    outputs = [native.empty(inputs[0].shape, inputs[0].dtype) for _ in range(3 if backward else 1)]
    for clip, length in enumerate(lengths):
        for output in outputs:
            output[clip, length:] = 0
    span, tasks = min(frames, settings.window), clips * -(-frames // settings.window) * settings.heads
    d_table = np.zeros((tasks if backward else 0, len(table), 1, depth), np.float32)
    threads = min(native.threads(), 1 + tasks * span * span // _SCORES_PER_THREAD)
    given, results = (
        tuple(each.reshape(clips, frames, settings.heads, depth) for each in arrays)
        for arrays in (inputs, outputs if backward else outputs * 3)  # the same types, so that it is compiled once
    )
    arguments = settings, given, lengths, table.reshape(1, len(table), 1, depth), results, d_table
    native.parallel(_attend, *arguments, _scratch(threads, span + len(table), depth), most_threads=threads)
    return [*outputs, d_table.sum(axis=(0, 2))] if backward else outputs


def _forward(settings: _Settings, query: Any, key: Any, value: Any, table: Any, lengths: Any) -> list[np.ndarray]:
    return _run(settings, [query, key, value, query], table, lengths, backward=False)


def _backward(settings: _Settings, _: bool, dy: Any, query: Any, key: Any, value: Any, *others: Any) -> list[Any]:
    return _run(settings, [query, key, value, dy], others[0], others[1], backward=True)


def stage(
    key: tf.Tensor, value: tf.Tensor, lengths: tf.Tensor, heads: int, window: int, distances: Any, embeddings: Any
) -> Stage:
    """Of the queries, which like the keys and values are [batch, frames, width]. Its results are zero on padding."""
    settings = _Settings(heads, window, *(distances or (0, 0)))
    table = tf.cast(embeddings, tf.float32) if distances else tf.zeros([0, key.shape[2] // heads])
    forward, backward = (functools.partial(each, settings) for each in (_forward, _backward))
    return Stage(forward, backward, [tf.TensorSpec.from_tensor(key)], [key, value, table], [lengths])
