"""Convolutions that mix channels, on a CPU. Each, and both its gradients, is a matrix product of overlapping windows.

The windows are read where they lie. TensorFlow's gradients copy each one out, and cannot multiply in bfloat16.
A word is what one lane multiplies: a float32, or a pair of bfloat16 as a uint32.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from deepspeech_tf.backend import tf
from deepspeech_tf.ops import native
from deepspeech_tf.ops.cpu import simd
from deepspeech_tf.ops.cpu.simd import LANES, PANEL, TILE_ROWS, load, store
from deepspeech_tf.ops.stages import Stage

_DEPTH = 128  # rows of a panel that stay in the nearest cache
_TASK_ROWS, _TASK_PANELS = 96, 8
_PRODUCTS_PER_THREAD, _COPIES_PER_THREAD = 2**23, 2**18  # fewer take less time than waking a thread


class Steps(NamedTuple):
    """Over x [clips, lines, positions, channels]. A convolution over time alone has one line."""

    line_stride: int
    stride: int
    dilation: int


@simd.inlined
def _place(places: tuple[int, ...], n: int) -> int:
    """Of the nth in (count, per group, step between groups, step within a group)."""
    return n // places[1] * places[2] + n % places[1] * places[3]


@simd.compiled
def _multiply_kernel(tasks: Any, windows: Any, panels: Any, out: Any, scratch: Any, layout: Any) -> None:
    lines, taps, row_step = layout
    rows, depth = out.shape[1], panels.shape[1] // taps[0]
    sums = scratch[simd.thread_number(tasks)]
    blocks, groups, cuts = -(-rows // _TASK_ROWS), -(-len(panels) // len(sums)), -(-depth // _DEPTH)
    while True:
        task = simd.take(tasks)
        if task >= lines[0] * blocks * groups:
            return
        line, block, first_panel = task // groups // blocks, task // groups % blocks, task % groups * len(sums)
        first, width = block * _TASK_ROWS, min(len(sums), len(panels) - first_panel)
        height = min(_TASK_ROWS, rows - first)
        tiles = -(-height // TILE_ROWS)
        for p in range(width):
            for row in range(height):
                store(sums, (p, row, 0), simd.vector(0.0))
                store(sums, (p, row, LANES), simd.vector(0.0))
        for tap in range(taps[0]):
            corner = _place(lines, line) + _place(taps, tap) + first * row_step
            left = windows[corner::row_step]
            for cut in range(cuts):
                start, stop = cut * depth // cuts, (cut + 1) * depth // cuts
                for p in range(width):
                    panel = panels[first_panel + p, tap * depth :]
                    after = start + panels.shape[1] if p + 1 < width else stop - p * panels.shape[1]
                    for tile in range(tiles):
                        # The first two tiles fetch half of the next piece each.
                        row, ahead = tile * height // tiles, after + min(tile, 1) * (stop - start) // 2
                        count = (tile + 1) * height // tiles - row
                        simd.multiply_tile(sums[p], left, panel, row, count, start, stop, ahead)
        for row in range(height):
            for c in range(0, min(width * PANEL, out.shape[2] - first_panel * PANEL), LANES):
                store(out, (line, first + row, first_panel * PANEL + c), load(sums, (c // PANEL, row, c % PANEL)))


def _multiply(words: np.ndarray, panels: np.ndarray, out: np.ndarray, lines: Any, taps: Any, *steps: int) -> None:
    """out[line, row] = the sum over taps and k of the panels' row (tap, k) times one word.

    That word lies at the line's place + the tap's place + row * steps[0] + k * steps[1].
    """
    threads = min(native.threads(), 1 + out.size * panels.shape[1] // _PRODUCTS_PER_THREAD)
    blocks = len(out) * -(-out.shape[1] // _TASK_ROWS)
    width = min(_TASK_PANELS, len(panels), max(blocks * len(panels) // (4 * threads), 1))
    scratch = native.empty((threads, width, _TASK_ROWS, PANEL), np.float32)
    # Only its strides count. With this shape it is never contiguous, for which Numba would compile again.
    windows = as_strided(words, (words.size + 1, 2), (4, 4 * steps[1]))
    native.parallel(_multiply_kernel, windows, panels, out, scratch, (lines, taps, steps[0]), most_threads=threads)


@simd.compiled
def _pack_kernel(tasks: Any, matrices: Any, panels: Any, step: int, partner: int) -> None:
    taps, rows, _ = matrices.shape
    depth = panels.shape[1] // taps
    cuts = -(-depth // LANES)
    while True:
        task = simd.take(tasks)
        if task >= taps * cuts:
            return
        tap, start = task // cuts, task % cuts * LANES
        for k in range(start, min(start + LANES, depth)):
            for c in range(0, len(panels) * PANEL, LANES):
                word = load(matrices, (tap, k * step, c))
                if matrices.itemsize == 2:
                    other = k * step + partner
                    word = simd.bfloat16_pairs(
                        word, load(matrices, (tap, other, c)) if other < rows else simd.vector(0.0)
                    )
                store(panels, (c // PANEL, tap * depth + k, c % PANEL), word)


def _pack(matrices: np.ndarray, by_halves: bool = False) -> np.ndarray:
    """[taps, rows, columns] as panels. In bfloat16 a row pairs with the next, or with the one half way further down."""
    taps, rows, columns = matrices.shape
    per_word = 4 // matrices.itemsize
    depth = -(-rows // per_word)
    panels = native.empty((-(-columns // PANEL), taps * depth, PANEL), np.float32)
    pairing = (1, depth) if by_halves else (per_word, 1)
    native.parallel(_pack_kernel, matrices, panels, *pairing, most_threads=1 + panels.size // _COPIES_PER_THREAD)
    return panels


@simd.compiled
def _transpose_kernel(tasks: Any, words: Any, panels: Any) -> None:
    taps, columns, depth = words.shape
    while True:
        task = simd.take(tasks)
        if task >= len(panels) * taps:
            return
        p, tap = task // taps, task % taps
        for start in range(0, depth, _DEPTH):
            piece = panels[p, tap * depth + start : tap * depth + min(start + _DEPTH, depth)]
            for c in range(PANEL):
                source = words[taps - 1 - tap, min(p * PANEL + c, columns - 1), start:]
                for k in range(len(piece)):
                    piece[k, c] = source[k]


def _pack_transposed(matrices: np.ndarray) -> np.ndarray:
    """[taps, columns, rows] as panels, with the last tap first."""
    words = matrices.view(np.uint32)
    panels = native.empty((-(-words.shape[1] // PANEL), len(words) * words.shape[2], PANEL), np.uint32)
    native.parallel(_transpose_kernel, words, panels, most_threads=1 + panels.size // _COPIES_PER_THREAD)
    return panels.view(np.float32)


@simd.compiled
def _fold_kernel(tasks: Any, lines: Any, words: Any, partner: int) -> None:
    cuts = -(-words.shape[1] // 4096)
    while True:
        task = simd.take(tasks)
        if task >= len(words) * cuts:
            return
        line, start = task // cuts, task % cuts * 4096
        for at in range(start, min(start + 4096, words.shape[1]), LANES):
            store(words, (line, at), simd.bfloat16_pairs(load(lines, (line, at)), load(lines, (line, at + partner))))


def _fold(lines: np.ndarray, width: int, partner: int) -> np.ndarray:
    """The first `width` bfloat16 of each line, each paired with the one `partner` further on, or with zero."""
    words = native.empty((len(lines), width), np.float32)
    native.parallel(_fold_kernel, lines, words, partner, most_threads=1 + words.size // _COPIES_PER_THREAD)
    return words.view(np.uint32)


def _multipliable(can_pair: bool, *arrays: np.ndarray) -> Any:
    if arrays[0].itemsize == 4 or (can_pair and simd.MULTIPLIES_BFLOAT16):
        return arrays
    return [np.left_shift(array, 16, dtype=np.uint32).view(np.float32) for array in arrays]


def _padded(x: np.ndarray, kernel_shape: tuple[int, ...], dilation: int) -> np.ndarray:
    (clips, lines, positions, channels), above, before = x.shape, kernel_shape[0] // 2, kernel_shape[1] // 2 * dilation
    if not above and not before:
        return x
    padded = native.empty((clips, lines + 2 * above, positions + 2 * before, channels), x.dtype)
    padded[:, :above] = padded[:, above + lines :] = padded[:, :, :before] = padded[:, :, before + positions :] = 0
    padded[:, above : above + lines, before : before + positions] = x
    return padded


def _places(x_shape: Any, kernel_shape: Any, steps: Steps, channels: int, width: int) -> tuple[Any, Any]:
    """Where each line of results and each tap starts in padded x, whose lines have `width` words."""
    (clips, lines, *_), (high, long, *_) = x_shape, kernel_shape
    results = -(-lines // steps.line_stride)
    per_line = long if steps.dilation > 1 else 1  # else a line of the kernel is one unbroken window
    return (
        (clips * results, results, (lines + high - 1) * width, steps.line_stride * width),
        (high * per_line, per_line, width, steps.dilation * channels),
    )


def _convolve(
    x: np.ndarray, kernel: np.ndarray, steps: Steps, transposed: bool = False, pads: bool = True
) -> np.ndarray:
    """`transposed` takes the kernel back to front, and from its outputs to its inputs.

    Without `pads`, the kernel must have one line and no dilation.
    """
    clips, lines, positions, channels = x.shape
    starts = positions if pads else max(positions - kernel.shape[1] + 1, 0)
    shape = clips, -(-lines // steps.line_stride), -(-starts // steps.stride), kernel.shape[2 if transposed else 3]
    y = native.empty(shape, x.dtype)
    if y.size:
        x, kernel = _multipliable(channels % 2 == 0, x, kernel)
        padded = _padded(x, kernel.shape, steps.dilation) if pads else x
        words = padded.view(np.uint32 if x.itemsize == 2 else np.float32)
        matrices = kernel.reshape(-1, *kernel.shape[2:])
        panels = _pack_transposed(matrices) if transposed else _pack(matrices)
        places = _places(x.shape, kernel.shape, steps, words.shape[3], words.shape[2] * words.shape[3])
        _multiply(words, panels, y.reshape(-1, *shape[2:]), *places, steps.stride * words.shape[3], 1)
    return y


def _input_gradient(dy: np.ndarray, x: np.ndarray, kernel: np.ndarray, steps: Steps) -> np.ndarray:
    (clips, lines, positions, channels), (high, long, _, outputs), stride = x.shape, kernel.shape, steps.stride
    if steps.line_stride > 1:
        spread = np.zeros((clips, lines, *dy.shape[2:]), dy.dtype)
        spread[:, :: steps.line_stride] = dy
        dy = spread
    if stride == 1:
        return _convolve(dy, kernel, Steps(1, 1, steps.dilation), transposed=True)
    # With `stride` positions taken as the channels of one, there is no stride, and no zeros to multiply.
    before = -(long // 2) % stride
    kernel = np.pad(kernel, [(0, 0), (before, before + stride - 1), (0, 0), (0, 0)])
    dx = _convolve(dy, kernel.reshape(high, -1, stride * channels, outputs), Steps(1, 1, 1), transposed=True)
    return np.ascontiguousarray(dx.reshape(clips, lines, dx.shape[2] * stride, channels)[:, :, :positions])


def _kernel_gradient(dy: np.ndarray, x: np.ndarray, kernel: np.ndarray, steps: Steps) -> np.ndarray:
    """The same windows as in `_convolve`, read across: its taps are the lines here, and its lines the taps."""
    if not dy.size:
        return np.zeros_like(kernel)
    gradient, (x, dy) = native.empty(kernel.shape, kernel.dtype), _multipliable(True, x, dy)
    (positions, outputs), channels = dy.shape[2:], x.shape[3]
    padded, step = _padded(x, kernel.shape, steps.dilation), steps.stride * channels
    words = padded.reshape(-1, padded.shape[2] * channels)
    if x.itemsize == 2:
        words = _fold(words, words.shape[1] - positions // 2 * step, -(-positions // 2) * step)
    taps, lines = _places(x.shape, kernel.shape, steps, channels, words.shape[1])
    panels = _pack(dy.reshape(-1, positions, outputs), by_halves=True)
    _multiply(words, panels, gradient.reshape(lines[0], -1, outputs), lines, taps, 1, step)
    return gradient


def _with_lines(steps: Steps, kernel: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
    if kernel.ndim == 4:
        return [*arrays, kernel]
    if len(kernel) == steps.stride == 1:  # the clips can lie end to end
        return [*(array.reshape(1, 1, -1, array.shape[2]) for array in arrays), kernel[None]]
    return [*(array[:, None] for array in arrays), kernel[None]]


def _forward(steps: Steps, x: np.ndarray, kernel: np.ndarray) -> list[np.ndarray]:
    lined, lined_kernel = _with_lines(steps, kernel, x)
    y = _convolve(lined, lined_kernel, steps)
    return [y if x.ndim == 4 else y.reshape(len(x), -(-x.shape[1] // steps.stride), y.shape[3])]


def _backward(steps: Steps, wants_dx: bool, dy: np.ndarray, x: np.ndarray, kernel: np.ndarray, _: Any) -> list[Any]:
    operands: Any = *_with_lines(steps, kernel, dy, x), steps
    dx = _input_gradient(*operands).reshape(x.shape) if wants_dx else None
    return [dx, _kernel_gradient(*operands).reshape(kernel.shape)]


def stage(kernel: tf.Tensor, steps: Steps) -> Stage:
    """For a kernel [size, inputs, outputs], or [lines, size, inputs, outputs]."""
    y = tf.TensorSpec([None] * (kernel.shape.rank - 1) + [kernel.shape[-1]], kernel.dtype)
    return Stage(functools.partial(_forward, steps), functools.partial(_backward, steps), [y], [kernel])


def _unpadded_forward(steps: Steps, x: np.ndarray, kernel: np.ndarray) -> list[np.ndarray]:
    return [_convolve(x[:, None], kernel[None], steps, pads=False)[:, 0]]


def _unpadded_backward(steps: Steps, wants_dx: bool, dy: Any, x: Any, kernel: Any, _: Any) -> list[Any]:
    """As that of a padded convolution of odd length, whose input is shifted so that one of its windows is our first."""

    def lengthened(array: np.ndarray, before: int, total: int) -> np.ndarray:
        return np.pad(array, [(0, 0), (before, total - before - array.shape[1]), (0, 0)])

    size, shift = len(kernel), -(len(kernel) // 2) % steps.stride
    first, positions = (size // 2 + shift) // steps.stride, x.shape[1] + size + shift
    dy = lengthened(dy, first, -(-positions // steps.stride))
    odd = np.pad(kernel, [(0, 1 - size % 2), (0, 0), (0, 0)])
    dx, d_kernel = _backward(steps, wants_dx, dy, lengthened(x, shift, positions), odd, None)
    return [np.ascontiguousarray(dx[:, shift : shift + x.shape[1]]) if wants_dx else None, d_kernel[:size]]


def unpadded_stage(kernel: tf.Tensor, stride: int) -> Stage:
    """For a kernel [size, inputs, outputs], over only the windows that lie within the input."""
    forward, backward = (functools.partial(f, Steps(1, stride, 1)) for f in (_unpadded_forward, _unpadded_backward))
    return Stage(forward, backward, [tf.TensorSpec([None, None, kernel.shape[-1]], kernel.dtype)], [kernel])
