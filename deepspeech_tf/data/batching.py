"""Which clips go into which batch. A plan depends only on the lengths, the seed and the epoch."""

from collections.abc import Sequence

import numpy as np

# Clips are sorted by their length give or take this share: enough to change a batch's members from
# one epoch to the next, while padding stays at a few per cent.
_LENGTH_JITTER = 0.04
_JITTER_BESIDE_SPEEDS = 0.01  # speed factors already change a batch's members

Plan = list[np.ndarray]  # each batch's indices into a ClipSet


def padded_frames(frames: int) -> int:
    """The length of a batch whose longest clip has so many frames.

    oneDNN and cuDNN prepare their kernels anew for every shape, so there are at most 64 lengths to each
    doubling. They are multiples of 8, or of 4 up to 256 frames, where 8 would waste too much.
    """
    frames = max(1, int(frames))
    step = 4 if frames <= 256 else max(8, 1 << (frames - 1).bit_length() >> 7)
    return -(-frames // step) * step


def padded(arrays: Sequence[np.ndarray], length: int, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    padded: np.ndarray = np.zeros((len(arrays), length, *arrays[0].shape[1:]), dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return padded, np.array([len(array) for array in arrays], np.int32)


def padded_features(matrices: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each clip's [frames, size] -> float32 [batch, `padded_frames`, size], and the lengths."""
    return padded(matrices, padded_frames(max(map(len, matrices))), np.float32)


def in_order(num_clips: int, batch_size: int) -> Plan:
    """The set's own order, which is by length. The last batch may be smaller."""
    return np.split(np.arange(num_clips), range(batch_size, num_clips, batch_size))


def plan_epoch(frames: np.ndarray, batch_size: int, seed: int, epoch: int, batch_frames: int = 0) -> Plan:
    """Epoch 0 goes by length, in the set's direction. Later ones shuffle batches of similar lengths.

    Every clip is used. With `batch_frames`, a batch holds as many clips as fit in so many padded frames.
    """
    random = np.random.default_rng([seed, epoch])
    reverse = len(frames) > 1 and frames[0] > frames[-1]
    if batch_frames:
        batches = _filled(frames, batch_frames, random)
        if epoch == 0:
            return batches if reverse else batches[::-1]
    elif epoch == 0:
        order = np.argsort(-frames if reverse else frames, kind="stable")  # speed factors disturb the set's order
        return [order[batch] for batch in in_order(len(frames), batch_size)]
    else:
        steps = np.diff(frames)
        jitter = _JITTER_BESIDE_SPEEDS if (steps > 0).any() and (steps < 0).any() else _LENGTH_JITTER
        order = np.argsort(frames * random.uniform(1 - jitter, 1 + jitter, len(frames)))
        # The one smaller batch gets a random place, or it would always hold the longest clips.
        sizes = random.permutation([len(batch) for batch in in_order(len(frames), batch_size)])
        batches = np.split(order, np.cumsum(sizes)[:-1])
    return [batches[index] for index in random.permutation(len(batches))]


def _filled(frames: np.ndarray, batch_frames: int, random: np.random.Generator) -> Plan:
    """Longest first, so that a batch's length alone decides its size and shapes stay few."""
    lengths, which = np.unique(frames, return_inverse=True)
    padded = np.array([padded_frames(length) for length in lengths])[which]
    order = np.argsort(random.random(len(frames)) - padded)  # clips of one padded length change places
    batches, start = [], 0
    while start < len(order):
        size = max(1, batch_frames // int(padded[order[start]]))
        left = len(order) - start
        if size < left < 1.5 * size:  # a remnant of a few short clips would make a noisy update
            size = left // 2
        batches.append(order[start : start + size])
        start += size
    return batches


def split(frames: np.ndarray, batch: np.ndarray, parts: int) -> Plan:
    """Deal a batch's clips out by length, for replicas and accumulation. The last parts may be empty."""
    if parts == 1:
        return [batch]
    order = batch[np.argsort(-frames[batch], kind="stable")]
    return [order[part::parts] for part in range(parts)]


def padding_share(frames: np.ndarray, plan: Plan) -> float:
    padded = sum(len(batch) * padded_frames(frames[batch].max(initial=0)) for batch in plan)
    return 1 - sum(int(frames[batch].sum()) for batch in plan) / padded
