"""--average_best: the mean of several epochs' weights, which is often better than any of them."""

from collections.abc import Sequence

import numpy as np

from deepspeech_tf.checkpoints.archive import DamagedCheckpoint, read_checkpoint
from deepspeech_tf.checkpoints.store import CheckpointStore
from deepspeech_tf.console import log


def average(store: CheckpointStore, epochs: Sequence[int]) -> tuple[dict[str, np.ndarray], list[int]]:
    """The mean weights, and those of the epochs that went into them."""
    sums: dict[str, np.ndarray] = {}
    used = []
    for epoch in sorted(epochs):
        try:
            weights = read_checkpoint(store.candidate(epoch)).model.weights
        except (FileNotFoundError, DamagedCheckpoint):
            log.warning("%s is missing or damaged, and is left out of the average.", store.candidate(epoch))
            continue
        sums = {name: sums.get(name, 0) + value.astype(np.float64) for name, value in weights.items()}
        used.append(epoch)
    return {name: (total / len(used)).astype(np.float32) for name, total in sums.items()}, used
