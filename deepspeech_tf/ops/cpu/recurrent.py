"""The loops over frames of an LSTM or GRU, forward and backward, as Numba kernels.

The units are cut into chunks of one panel's width. A task is one chunk at one frame: its part of the recurrent product,
then its gates. The first round of tasks copies the weights into panels, which each later round reads in one stream.
Arrays are float32 or bfloat16, but sums and the cells' memory are always float32. Four gates mean an LSTM, three a GRU.
"""

import numpy as np

from deepspeech_tf.ops import native
from deepspeech_tf.ops.cpu import simd
from deepspeech_tf.ops.cpu.simd import LANES, PANEL, TILE_ROWS, load, sigmoid, store, tanh

_BLOCK = 128  # rows of a panel that stay in the nearest cache while the whole batch passes
_WORK_PER_THREAD = 250_000  # multiplications a frame; with fewer, waiting for each other costs more than it gains


@simd.compiled
def _multiply(sums: np.ndarray, left: np.ndarray, panel: np.ndarray) -> None:
    batch, depth = len(left), len(panel)
    tiles = (batch + TILE_ROWS - 1) // TILE_ROWS
    for row in range(batch):
        for at in range(0, PANEL, LANES):
            store(sums, (row, at), simd.vector(0.0))
    for start in range(0, depth, _BLOCK):
        for tile in range(tiles):
            row = tile * batch // tiles
            rows = (tile + 1) * batch // tiles - row
            # The first two tiles fetch half of the next block each, so that memory is never idle.
            ahead = start + _BLOCK + min(tile, 1) * (_BLOCK // 2)
            simd.multiply_tile(sums, left, panel, row, rows, start, min(start + _BLOCK, depth), ahead)


@simd.inlined
def _round_and_chunk(task: int, chunks: int) -> tuple[int, int]:
    """Rounds go to and fro, so that each begins with the weights that are still in the cache."""
    number, place = task // chunks, task % chunks
    return number, place if number % 2 else chunks - 1 - place


@simd.compiled
def _forward(
    tasks: np.ndarray,
    projected: np.ndarray,  # [frames, batch, gates, units]
    kernel: np.ndarray,  # [units, gates, units]
    bias: np.ndarray,  # [1 or 2, gates, units]
    panels: np.ndarray,  # [chunks, gates, depth, PANEL]
    all_sums: np.ndarray,  # [threads, gates, batch, PANEL]
    outputs: np.ndarray,  # [1 + frames, batch, units]
    cells: np.ndarray,  # the same: an LSTM's c, or a GRU's h unrounded
    kept: np.ndarray,  # [frames, chunks, batch, 4, PANEL]
) -> None:
    frames, batch, gates, units = projected.shape
    sums, chunks = all_sums[simd.thread_number(tasks)], len(panels)
    total = (1 + frames) * chunks
    while True:
        task = simd.take_in_rounds(tasks, chunks, total)
        if task >= total:
            return
        after, chunk = _round_and_chunk(task, chunks)
        t, first = after - 1, chunk * PANEL
        if t < 0:
            for k in range(panels.shape[2]):
                for gate in range(gates):
                    for at in range(0, PANEL, LANES):
                        if projected.itemsize == 4:
                            weights = load(kernel, (k, gate, first + at))
                        else:
                            even = load(kernel, (2 * k, gate, first + at))
                            weights = simd.bfloat16_pairs(even, load(kernel, (2 * k + 1, gate, first + at)))
                        store(panels, (chunk, gate, k, at), weights)
            simd.finish(tasks)
            continue
        for gate in range(gates):
            _multiply(sums[gate], outputs[t], panels[chunk, gate])
        for row in range(batch):
            for unit in range(first, min(first + PANEL, units), LANES):
                at, before = unit - first, load(cells, (t, row, unit))
                x0 = load(projected, (t, row, 0, unit)) + load(bias, (0, 0, unit)) + load(sums, (0, row, at))
                x1 = load(projected, (t, row, 1, unit)) + load(bias, (0, 1, unit)) + load(sums, (1, row, at))
                x2 = load(projected, (t, row, 2, unit)) + load(bias, (0, 2, unit))
                if gates == 4:
                    x3 = load(projected, (t, row, 3, unit)) + load(bias, (0, 3, unit)) + load(sums, (3, row, at))
                    i, f, g, o = sigmoid(x0), sigmoid(x1), tanh(x2 + load(sums, (2, row, at))), sigmoid(x3)
                    cell = f * before + i * g
                    output, parts = o * tanh(cell), (i, f, g, o)
                else:
                    z, r = sigmoid(x0 + load(bias, (1, 0, unit))), sigmoid(x1 + load(bias, (1, 1, unit)))
                    recurrent = load(sums, (2, row, at)) + load(bias, (1, 2, unit))
                    n = tanh(x2 + r * recurrent)
                    cell = n + z * (before - n)
                    output, parts = cell, (z, r, n, recurrent)
                store(cells, (after, row, unit), cell)
                store(outputs, (after, row, unit), output)
                for part in range(4):
                    store(kept, (t, chunk, row, part, at), parts[part])
        simd.finish(tasks)


@simd.inlined
def _pack_transposed(kernel: np.ndarray, first: int, panel: np.ndarray, square: np.ndarray, typed: np.ndarray) -> None:
    """Through a small square, since reading down a column of the kernel would miss the cache at every element."""
    width = 4 // typed.itemsize
    for start in range(0, len(panel), LANES):
        for unit in range(PANEL):
            for at in range(0, width * LANES, LANES):
                weights = (
                    load(kernel, (first + unit, width * start + at)) if first + unit < len(kernel) else simd.vector(0.0)
                )
                store(typed, (unit, at), weights)
        for k in range(min(LANES, len(panel) - start)):
            for unit in range(PANEL):
                panel[start + k, unit] = square[unit, k]


@simd.compiled
def _backward(
    tasks: np.ndarray,
    kernel: np.ndarray,  # [units, gates * units]
    cells: np.ndarray,
    kept: np.ndarray,
    d_outputs: np.ndarray,  # [frames, batch, units]
    panels: np.ndarray,  # [chunks, depth, PANEL]
    all_sums: np.ndarray,  # [threads, batch, PANEL]
    squares: np.ndarray,  # [threads, PANEL, LANES]
    typed_squares: np.ndarray,  # the same memory, as the type of `d_outputs`
    d_state: np.ndarray,  # [1 or 2, batch, units]: of the last state, and in the end of the first
    d_projected: np.ndarray,  # [frames + 1, batch, gates, units], with zeros in the last frame
    d_recurrent: np.ndarray,  # the same; for an LSTM, the same memory
    d_recurrent_rows: np.ndarray,  # that as [frames + 1, batch, gates * units]
    d_bias: np.ndarray,  # [4, units]; a GRU has in the last row that of its third recurrent bias
) -> None:
    frames, batch, units = d_outputs.shape
    thread, chunks, is_lstm = simd.thread_number(tasks), len(panels), len(d_state) == 2
    sums, total = all_sums[thread], (frames + 2) * chunks
    while True:
        task = simd.take_in_rounds(tasks, chunks, total)
        if task >= total:
            return
        number, chunk = _round_and_chunk(task, chunks)
        t, first = frames - number, chunk * PANEL
        if t == frames:
            _pack_transposed(kernel, first, panels[chunk], squares[thread], typed_squares[thread])
            simd.finish(tasks)
            continue
        _multiply(sums, d_recurrent_rows[t + 1], panels[chunk])
        for unit in range(first, min(first + PANEL, units), LANES):
            at = unit - first
            total0 = total1 = total2 = total3 = simd.vector(0.0)
            for row in range(batch):
                d_h = load(d_state, (0, row, unit)) + load(sums, (row, at))
                if t < 0:
                    store(d_state, (0, row, unit), d_h)
                    continue
                d_h += load(d_outputs, (t, row, unit))
                before = load(cells, (t, row, unit))
                first_two = load(kept, (t, chunk, row, 0, at)), load(kept, (t, chunk, row, 1, at))
                last_two = load(kept, (t, chunk, row, 2, at)), load(kept, (t, chunk, row, 3, at))
                if is_lstm:
                    (i, f), (g, o), squashed = first_two, last_two, tanh(load(cells, (t + 1, row, unit)))
                    d_c = load(d_state, (1, row, unit)) + d_h * o * (1.0 - squashed * squashed)
                    d0, d1 = d_c * g * i * (1.0 - i), d_c * before * f * (1.0 - f)
                    d2, d3 = d_c * i * (1.0 - g * g), d_h * squashed * o * (1.0 - o)
                    store(d_state, (0, row, unit), simd.vector(0.0))
                    store(d_state, (1, row, unit), d_c * f)
                    store(d_projected, (t, row, 3, unit), d3)
                else:
                    (z, r), (n, recurrent) = first_two, last_two
                    d2 = d_h * (1.0 - z) * (1.0 - n * n)
                    d0, d1, d3 = d_h * (before - n) * z * (1.0 - z), d2 * recurrent * r * (1.0 - r), d2 * r
                    store(d_state, (0, row, unit), d_h * z)
                    store(d_recurrent, (t, row, 0, unit), d0)
                    store(d_recurrent, (t, row, 1, unit), d1)
                    store(d_recurrent, (t, row, 2, unit), d3)
                store(d_projected, (t, row, 0, unit), d0)
                store(d_projected, (t, row, 1, unit), d1)
                store(d_projected, (t, row, 2, unit), d2)
                total0, total1, total2, total3 = total0 + d0, total1 + d1, total2 + d2, total3 + d3
            totals = (total0, total1, total2, total3)
            for part in range(4):
                store(d_bias, (part, unit), load(d_bias, (part, unit)) + totals[part])
        simd.finish(tasks)


def _threads(batch: int, kernel: np.ndarray) -> int:
    # With few rows, fetching the weights is the cost.
    return max(1, min(native.threads(), -(-len(kernel) // PANEL), max(batch, 4) * kernel.size // _WORK_PER_THREAD))


def forward(projected: np.ndarray, kernel: np.ndarray, bias: np.ndarray, *state: np.ndarray) -> tuple[np.ndarray, ...]:
    """projected [frames, batch, gates * units] -> `outputs`, `cells` and `kept`. The first two begin with `state`."""
    (frames, batch, width), units, dtype = projected.shape, len(kernel), projected.dtype
    gates, chunks, threads = width // units, -(-units // PANEL), _threads(batch, kernel)
    outputs, cells = (native.empty((1 + frames, batch, units), each) for each in (dtype, np.float32))
    outputs[0], cells[0] = state
    kept = native.empty((frames, chunks, batch, 4, PANEL), dtype)
    native.parallel(
        _forward,
        projected.reshape(frames, batch, gates, units),
        kernel.reshape(units, gates, units),
        bias.reshape(-1, gates, units),
        native.empty((chunks, gates, units * dtype.itemsize // 4, PANEL), np.float32),
        native.empty((threads, gates, batch, PANEL), np.float32),
        *(outputs, cells, kept),
        most_threads=threads,
    )
    return outputs, cells, kept


def backward(
    kernel: np.ndarray, cells: np.ndarray, kept: np.ndarray, d_outputs: np.ndarray, d_last: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The gradients of the input product, the recurrent product, the bias, and the first state."""
    (frames, batch, units), width, dtype = d_outputs.shape, kernel.shape[1], d_outputs.dtype
    gates, threads = width // units, _threads(batch, kernel)
    d_projected = native.empty((frames + 1, batch, width), dtype)
    d_recurrent = d_projected if gates == 4 else native.empty(d_projected.shape, dtype)
    d_recurrent[frames] = 0
    d_state, totals = d_last.copy(), np.zeros((4, units), np.float32)
    squares = native.empty((threads, PANEL, LANES), np.float32)
    native.parallel(
        _backward,
        *(kernel, cells, kept, d_outputs),
        native.empty((kept.shape[1], width * dtype.itemsize // 4, PANEL), np.float32),
        native.empty((threads, batch, PANEL), np.float32),
        *(squares, squares.view(dtype), d_state),
        *(each.reshape(frames + 1, batch, gates, units) for each in (d_projected, d_recurrent)),
        *(d_recurrent, totals),
        most_threads=threads,
    )
    d_bias = totals.ravel() if gates == 4 else totals[[0, 1, 2, 0, 1, 3]].reshape(2, width)
    return d_projected[:frames], d_recurrent[:frames], d_bias, d_state
