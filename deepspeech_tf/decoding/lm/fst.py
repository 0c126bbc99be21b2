"""A scorer's words: an OpenFst acceptor whose arc labels are alphabet indices plus one."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from deepspeech_tf.decoding.lm.kenlm import DamagedError, section, unpack

_SIGNATURE = struct.pack("<ii5si8s", 2125659606, 5, b"const", 8, b"standard")
# The signature, version, flags, properties, start state, number of states, number of arcs.
_HEADER = struct.Struct(f"<{len(_SIGNATURE)}siiQqqq")
_ALIGNED_VERSION, _ALIGNED_FLAG = 1, 4
# An expanded, deterministic, unweighted, acyclic acceptor with sorted arcs and no epsilons.
_PROPERTIES = 0xA5A950001
_STATE = np.dtype([("final_weight", "<f4"), ("first_arc", "<u4"), ("arcs", "<u4"), ("epsilons", "<u4", 2)])
_ARC = np.dtype([("label", "<i4"), ("output", "<i4"), ("weight", "<f4"), ("target", "<i4")])

MAX_WORD_LABELS = 1000


@dataclass(frozen=True)
class WordTree:
    """The words as a prefix tree, listed breadth first. Arc i leads to node i + 1; node 0 is the root."""

    sources: np.ndarray  # the node that each arc leaves, in ascending order
    labels: np.ndarray  # alphabet indices
    ends_word: np.ndarray
    end: int  # the byte after the acceptor in its file
    is_ours: bool  # OpenFst's own tools work out more of an acceptor's properties than we state


def _padding(position: int) -> int:
    return -position % 16


def read_fst(data: np.ndarray, at: int, most_arcs: int) -> WordTree:
    """Unfold the acceptor at byte `at`. A small one can hold any number of words, hence `most_arcs`."""
    signature, version, flags, properties, start, num_states, num_arcs = unpack(_HEADER, data, at)
    if signature != _SIGNATURE or not 0 <= start < num_states:
        raise DamagedError("its word list is empty or has a wrong header")
    aligned = version == _ALIGNED_VERSION or bool(flags & _ALIGNED_FLAG)
    at += _HEADER.size
    at += _padding(at) if aligned else 0
    states = section(data, at, num_states, _STATE)
    at += states.nbytes
    at += _padding(at) if aligned else 0
    arcs = section(data, at, num_arcs, _ARC)

    first_arcs, fan_outs = states["first_arc"].astype(np.int64), states["arcs"].astype(np.int64)
    is_final = np.isfinite(states["final_weight"])
    if (
        (first_arcs + fan_outs > num_arcs).any()
        or ((arcs["target"] < 0) | (arcs["target"] >= num_states) | (arcs["label"] < 1)).any()
        or not fan_outs[start]
    ):
        raise DamagedError("its word list is inconsistent")

    layers: list[tuple[np.ndarray, ...]] = []
    total = 0
    nodes, their_states = np.array([0]), np.array([start])
    while len(nodes):
        counts = fan_outs[their_states]
        if total + counts.sum() > most_arcs or len(layers) > MAX_WORD_LABELS:
            raise DamagedError("its word list has no end")
        taken = arcs[np.repeat(first_arcs[their_states] - counts.cumsum() + counts, counts) + np.arange(counts.sum())]
        ends_word = is_final[taken["target"]]
        layers.append((np.repeat(nodes, counts), taken["label"] - 1, ends_word))
        nodes, their_states = np.flatnonzero(~ends_word) + total + 1, taken["target"][~ends_word]
        total += len(taken)
    sources, labels, ends_word = map(np.concatenate, zip(*layers, strict=True))
    return WordTree(sources, labels, ends_word, at + arcs.nbytes, properties == _PROPERTIES)


def _minimal_states(spellings: Iterable[list[int]]) -> list[tuple[tuple[int, int], ...]]:
    """Each state's (label, target) pairs, with the start state last. No spelling may begin another.

    Words are taken in order, so a state is complete once a word leaves its branch; it is then merged
    with any earlier state that has the same arcs (Daciuk and others, 2000).
    """
    numbers: dict[tuple[tuple[int, int], ...], int] = {}
    branch: list[list[tuple[int, int]]] = [[]]  # the arcs so far of each state along the previous word
    previous: list[int] = []
    for spelling in [*sorted(spellings), []]:
        shared, limit = 0, min(len(spelling), len(previous))
        while shared < limit and spelling[shared] == previous[shared]:
            shared += 1
        for label in reversed(previous[shared:]):
            state = numbers.setdefault(tuple(branch.pop()), len(numbers))
            branch[-1].append((label, state))
        branch += [[] for _ in spelling[shared:]]
        previous = spelling
    return [*numbers, tuple(branch[0])]


def write_fst(spellings: Iterable[list[int]], at: int) -> bytes:
    """The minimal acceptor of the spellings, aligned for byte `at` of a file."""
    minimal = _minimal_states(spellings)[::-1]  # so that the start is state 0
    pairs = np.array([pair for state in minimal for pair in state])
    arcs = np.zeros(len(pairs), _ARC)
    arcs["label"] = arcs["output"] = pairs[:, 0] + 1
    arcs["target"] = len(minimal) - 1 - pairs[:, 1]
    states = np.zeros(len(minimal), _STATE)
    states["arcs"] = [len(state) for state in minimal]
    states["first_arc"] = states["arcs"].cumsum() - states["arcs"]
    states["final_weight"] = np.where(states["arcs"] == 0, 0, np.inf)

    written = _HEADER.pack(_SIGNATURE, _ALIGNED_VERSION, _ALIGNED_FLAG, _PROPERTIES, 0, len(states), len(arcs))
    for table in (states, arcs):
        written += bytes(_padding(at + len(written))) + table.tobytes()
    return written
