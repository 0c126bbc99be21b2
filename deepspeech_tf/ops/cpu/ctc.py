"""CTC's forward and backward sweeps as a Numba kernel.

A probability is held as a float32 fraction and a separate power of two. That has the range of logarithms, which long
texts need, with no logarithm in the loop and none of their loss of precision.
"""

import math
from typing import Any

import numpy as np

from deepspeech_tf.ops import native
from deepspeech_tf.ops.cpu import simd
from deepspeech_tf.ops.cpu.simd import LANES, load, maximum, minimum, power_of_two, store

_NEVER = -1e30  # the power that stands for a probability of zero
_EDGE = 2  # impossible states on both sides of a row, since a path moves by up to two
_LOG_2 = math.log(2)


@simd.inlined
def _arriving(rows: np.ndarray, row: int, at: int, direction: int, skip: Any) -> tuple[Any, Any]:
    """The sum over a state itself, its neighbour, and the one beyond, whose power gets `skip` added."""
    near, far = at - direction, at - 2 * direction
    powers = load(rows, (row, 1, at)), load(rows, (row, 1, near)), load(rows, (row, 1, far)) + skip
    power = maximum(maximum(powers[0], powers[1]), powers[2])
    fraction = load(rows, (row, 0, at)) * power_of_two(powers[0] - power)
    fraction += load(rows, (row, 0, near)) * power_of_two(powers[1] - power)
    return fraction + load(rows, (row, 0, far)) * power_of_two(powers[2] - power), power


@simd.inlined
def _emit(rows: np.ndarray, row: int, at: int, fraction: Any, power: Any, log2_prob: Any) -> None:
    whole = simd.nearest(log2_prob)
    fraction += fraction * simd.exp2_less_one(log2_prob - whole)
    excess = simd.exponent(fraction)
    store(rows, (row, 0, at), fraction * power_of_two(0.0 - excess))
    store(rows, (row, 1, at), maximum(power + whole + excess, _NEVER))


@simd.inlined
def _clear(rows: np.ndarray, row: int, start: int, stop: int) -> None:
    for at in range(start, stop):
        rows[row, 0, at], rows[row, 1, at] = 1.0, _NEVER


@simd.compiled
def _sweep(
    tasks: np.ndarray,
    log_probs: np.ndarray,
    lengths: np.ndarray,
    labels: np.ndarray,
    label_lengths: np.ndarray,
    all_rows: np.ndarray,
    losses: np.ndarray,
    occupancies: np.ndarray,
) -> None:
    """States alternate: blank, label, blank. Row t + 1 holds frame t's fractions, powers and log2 probabilities.

    The last two rows take turns in the backward sweep. Their third parts hold the skips, and a frame's occupancies.
    """
    rows, blank = all_rows[simd.thread_number(tasks)], log_probs.shape[2] - 1
    skips, found = len(rows) - 2, len(rows) - 1
    while True:
        clip = simd.take(tasks)
        if clip >= len(lengths):
            return
        frames, count = np.int64(lengths[clip]), np.int64(label_lengths[clip])
        last = _EDGE + 2 * count
        stop = _EDGE + (2 * count // LANES + 1) * LANES
        for at in range(stop + _EDGE):
            rows[skips, 2, at] = _NEVER
        for n in range(1, count):
            if labels[clip, n] != labels[clip, n - 1]:
                rows[skips, 2, _EDGE + 2 * n + 1] = 0.0
        for row in (np.int64(0), skips, found):
            _clear(rows, row, np.int64(0), stop + _EDGE)
        rows[0, 1, _EDGE] = 0.0

        is_number = True
        for t in range(frames):
            is_number &= not math.isnan(log_probs[t, clip, blank])
            for n in range(count):
                rows[t + 1, 2, _EDGE + 2 * n] = log_probs[t, clip, blank]
                rows[t + 1, 2, _EDGE + 2 * n + 1] = log_probs[t, clip, labels[clip, n]]
            rows[t + 1, 2, last] = log_probs[t, clip, blank]
            for at in range(last + 1, stop):
                rows[t + 1, 2, at] = _NEVER
            _clear(rows, t + 1, np.int64(0), np.int64(_EDGE))
            for at in range(_EDGE, stop, LANES):
                log2_prob = maximum(load(rows, (t + 1, 2, at)) * (1 / _LOG_2), _NEVER)
                store(rows, (t + 1, 2, at), log2_prob)
                fraction, power = _arriving(rows, t, at, np.int64(1), load(rows, (skips, 2, at)))
                _emit(rows, t + 1, at, fraction, power, log2_prob)

        total_power = np.float64(max(rows[frames, 1, last], rows[frames, 1, last - 1]))
        total = 0.0
        for end in (last, last - 1):
            total += rows[frames, 0, end] * math.exp((rows[frames, 1, end] - total_power) * _LOG_2)
        if not is_number or total_power < _NEVER / 2:
            losses[clip] = math.inf if is_number else math.nan
            continue
        losses[clip] = max(-math.log(total) - total_power * _LOG_2, 0.0)

        later, row = skips, found
        rows[later, 1, last] = 0.0
        for t in range(frames - 1, -1, -1):
            for at in range(_EDGE, stop, LANES):
                fraction, power = _arriving(rows, later, at, np.int64(-1), load(rows, (skips, 2, at + 2)))
                _emit(rows, row, at, fraction, power, load(rows, (t + 1, 2, at)))
                scale = power_of_two(minimum(power + load(rows, (t + 1, 1, at)) - total_power, 8.0))
                store(rows, (found, 2, at), fraction * load(rows, (t + 1, 0, at)) * scale * (1 / total))
            rest = 1.0
            for n in range(count):
                occupancies[t, clip, labels[clip, n]] += rows[found, 2, _EDGE + 2 * n + 1]
                rest -= rows[found, 2, _EDGE + 2 * n + 1]
            occupancies[t, clip, blank] = rest
            later, row = row, later


def losses_and_occupancies(
    log_probs: np.ndarray, lengths: np.ndarray, labels: np.ndarray, label_lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    frames, batch, classes = log_probs.shape
    # The kernel checks no index.
    if not batch == len(lengths) == len(labels) == len(label_lengths):
        raise ValueError("The logits, the labels and their lengths are of different batch sizes.")
    if np.any((lengths < 0) | (lengths > frames) | (label_lengths < 0) | (label_lengths > labels.shape[1])):
        raise ValueError("A length lies outside its logits or labels.")
    if np.any(((labels < 0) | (labels >= classes - 1)) & (np.arange(labels.shape[1]) < label_lengths[:, None])):
        raise ValueError(f"A label is not one of the {classes - 1} classes before the blank.")
    threads = min(native.threads(), 1 + frames * labels.size // 100_000)
    states = 2 * int(label_lengths.max(initial=0)) + LANES + 2 * _EDGE
    rows = np.empty((threads, frames + 3, 3, states), np.float32)
    losses, occupancies = native.empty([batch], np.float32), native.empty(log_probs.shape, np.float32)
    occupancies.fill(0)
    native.parallel(_sweep, log_probs, lengths, labels, label_lengths, rows, losses, occupancies, most_threads=threads)
    return losses, occupancies
