"""Split an epoch into updates, and each update's clips over micro-batches and replicas."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deepspeech_tf.console import count
from deepspeech_tf.data import batching
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.pipeline import Batch, Draws, Pipeline
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.training.step import MicroBatch, ReplicaBatch

FILLER = -1  # in place of a clip's index


@dataclass(frozen=True)
class BatchConfig:
    """An update sees a batch x `replicas` x `accumulation`. To fit in memory, each batch is run in `splits` parts."""

    batch_size: int
    batch_frames: int  # of padded audio; replaces `batch_size` unless it is 0
    replicas: int
    accumulation: int
    splits: int = 1

    @property
    def batches(self) -> int:
        return self.replicas * self.accumulation

    @property
    def micro_batches(self) -> int:
        return self.accumulation * self.splits

    @property
    def update_size(self) -> str:
        """Equal for configs that give the same updates."""
        return f"{self.batch_frames * self.batches}f" if self.batch_frames else str(self.batch_size * self.batches)

    def plan(self, clips: ClipSet, seed: int, epoch: int) -> batching.Plan:
        """The indices of each update's clips."""
        size, frames = self.batch_size * self.batches, self.batch_frames * self.batches
        return batching.plan_epoch(clips.frames, size, seed, epoch, frames)

    def split(self, clips: ClipSet, indices: np.ndarray) -> list[batching.Plan]:
        """One update's clips, as [replica][micro-batch] -> indices. Some parts may be empty."""
        parts = batching.split(clips.frames, indices, self.micro_batches * self.replicas)
        return [parts[replica :: self.replicas] for replica in range(self.replicas)]

    def padding_fraction(self, clips: ClipSet, plan: batching.Plan) -> float:
        parts = [part for indices in plan for replica in self.split(clips, indices) for part in replica if len(part)]
        return batching.padding_share(clips.frames, parts)

    def describe(self, frame_s: float, clips: int) -> str:
        def amount(batches: int) -> str:
            if self.batch_frames:
                return f"up to {self.batch_frames * batches * frame_s:g} s of padded audio"
            return count(self.batch_size * batches, "clip")

        total = amount(self.batches)
        if self.batch_size * self.batches > clips:
            return f"all {count(clips, 'clip')}, which are fewer than the {total} asked for"
        if self.batches == 1:
            return total
        return f"{total}: {amount(1)} x {count(self.replicas, 'replica')} x {self.accumulation} accumulated"


class Update(NamedTuple):
    """This process's input to one step."""

    micro_batches: list[MicroBatch]
    indices: np.ndarray  # of the clips, in the order of the step's losses, with FILLER for a filler
    clip_counts: list[int]  # of each local replica


def or_filler(clips: ClipSet, indices: np.ndarray) -> np.ndarray:
    """A replica with no clips must still join the all-reduce, so it computes the shortest clip, with weight zero."""
    return indices if len(indices) else np.array([clips.frames.argmin()])


def load_updates(
    pipeline: Pipeline, runtime: Runtime, config: BatchConfig, clips: ClipSet, plan: batching.Plan, draws: Draws | None
) -> Iterator[Update]:
    """Reads only the clips of this process's replicas, each straight to its device. Reading starts at once."""
    local = slice(runtime.local_replicas.start, runtime.local_replicas.stop)
    updates = [config.split(clips, indices)[local] for indices in plan]
    if draws:
        draws = draws._replace(clock_step=draws.clock_step / config.micro_batches)
    readers = [
        pipeline.batches(clips, [or_filler(clips, part) for parts in updates for part in parts[replica]], draws, device)
        for replica, device in enumerate(runtime.input_devices)
    ]
    return (assemble_update(parts, readers) for parts in updates)


def assemble_update(parts: Sequence[batching.Plan], readers: Sequence[Iterator[Batch]]) -> Update:
    """`parts` is [local replica][micro-batch] -> indices. Each replica's reader yields those batches, or fillers."""
    rows = list(zip(*parts, strict=True))
    micro_batches: list[MicroBatch] = [
        [ReplicaBatch(next(reader), len(part) > 0) for reader, part in zip(readers, row, strict=True)] for row in rows
    ]
    indices = np.concatenate([part if len(part) else [FILLER] for row in rows for part in row])
    return Update(micro_batches, indices, [sum(map(len, replica)) for replica in parts])
