"""Which clips go into which batch. A plan depends only on the lengths, the seed and the epoch."""

import numpy as np

# Clips are sorted by their length give or take this share: enough to change a batch's members from
# one epoch to the next, while padding stays at a few per cent.
_LENGTH_JITTER = 0.04

Plan = list[np.ndarray]  # each batch's indices into a ClipSet


def in_order(num_clips: int, batch_size: int) -> Plan:
    """The set's own order, which is by length. The last batch may be smaller."""
    return np.split(np.arange(num_clips), range(batch_size, num_clips, batch_size))


def plan_epoch(frames: np.ndarray, batch_size: int, seed: int, epoch: int) -> Plan:
    """Epoch 0 keeps the set's order. Later ones shuffle batches of similar lengths. Every clip is used."""
    if epoch == 0:
        return in_order(len(frames), batch_size)
    random = np.random.default_rng([seed, epoch])
    order = np.argsort(frames * random.uniform(1 - _LENGTH_JITTER, 1 + _LENGTH_JITTER, len(frames)))
    # The partial batch moves about, lest the longest clips always get an update to themselves.
    sizes = random.permutation([len(batch) for batch in in_order(len(frames), batch_size)])
    batches = np.split(order, np.cumsum(sizes)[:-1])
    return [batches[index] for index in random.permutation(len(batches))]


def padding_share(frames: np.ndarray, plan: Plan) -> float:
    padded = sum(len(batch) * int(frames[batch].max()) for batch in plan)
    return 1 - sum(int(frames[batch].sum()) for batch in plan) / padded
