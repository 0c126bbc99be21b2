"""How an epoch's clips become updates, and each update's clips are shared out over passes and replicas."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from deepspeech_tf.console import count
from deepspeech_tf.data import batching
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.data.pipeline import Batch, Draws, Pipeline
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.training.step import Pass, Share

FILLER = -1


@dataclass(frozen=True)
class Layout:
    """An update sees a batch x `replicas` x `accumulation`. Each batch is run in `splits` passes."""

    batch_size: int
    batch_frames: int  # of padded audio, in place of `batch_size` unless it is 0
    replicas: int
    accumulation: int
    splits: int = 1

    @property
    def batches(self) -> int:
        return self.replicas * self.accumulation

    @property
    def passes(self) -> int:
        return self.accumulation * self.splits

    @property
    def update_size(self) -> str:
        """Equal for layouts that give the same updates."""
        return f"{self.batch_frames * self.batches}f" if self.batch_frames else str(self.batch_size * self.batches)

    def plan(self, clips: ClipSet, seed: int, epoch: int) -> batching.Plan:
        size, frames = self.batch_size * self.batches, self.batch_frames * self.batches
        return batching.plan_epoch(clips.frames, size, seed, epoch, frames)

    def describe(self, frame_s: float, clips: int) -> str:
        def amount(times: int) -> str:
            if self.batch_frames:
                return f"up to {self.batch_frames * times * frame_s:g} s of padded audio"
            return count(self.batch_size * times, "clip")

        if self.batch_size * self.batches > clips:
            return f"all {count(clips, 'clip')}, which are fewer than the {amount(self.batches)} asked for"
        if self.batches == 1:
            return amount(1)
        return (
            f"{amount(self.batches)}: {amount(1)} x {count(self.replicas, 'replica')} x {self.accumulation} accumulated"
        )


class Update(NamedTuple):
    passes: list[Pass]
    indices: np.ndarray  # of this process's clips, in the order of the step's losses, with FILLER for a filler
    clips: np.ndarray  # how many each local replica has


def filler_batch(clips: ClipSet) -> np.ndarray:
    """What a replica with no clips computes instead: the shortest one."""
    return np.array([clips.frames.argmin()])


def shared_out(frames: np.ndarray, batch: np.ndarray, layout: Layout) -> list[np.ndarray]:
    """Share number `pass * replicas + replica`. Some may be empty."""
    return batching.split(frames, batch, layout.passes * layout.replicas)


def all_shares(clips: ClipSet, plan: batching.Plan, layout: Layout) -> batching.Plan:
    """The batches that are really computed, each padded by itself."""
    return [share for batch in plan for share in shared_out(clips.frames, batch, layout) if len(share)]


def rehearsal_pass(pipeline: Pipeline, runtime: Runtime, clips: ClipSet, indices: np.ndarray) -> Pass:
    """The same clips for every replica."""
    return [Share(next(pipeline.batches(clips, [indices], None, device))) for device in runtime.input_devices]


def updates(
    pipeline: Pipeline,
    runtime: Runtime,
    clips: ClipSet,
    plan: batching.Plan,
    layout: Layout,
    draws: Draws | None = None,
) -> Iterator[Update]:
    """Reads only the clips of this process's replicas, each straight to its device. Reading starts at once."""
    shares = [shared_out(clips.frames, batch, layout) for batch in plan]
    mine = [[each[replica :: layout.replicas] for each in shares] for replica in runtime.local_replicas]
    filler = filler_batch(clips)
    if draws:
        draws = draws._replace(clock_step=draws.clock_step / layout.passes)
    readers = [
        pipeline.batches(clips, [part if len(part) else filler for parts in own for part in parts], draws, device)
        for own, device in zip(mine, runtime.input_devices, strict=True)
    ]
    return (assemble([own[position] for own in mine], readers) for position in range(len(plan)))


def assemble(parts: Sequence[batching.Plan], readers: Sequence[Iterator[Batch]]) -> Update:
    """For each local replica: its clips in each pass, and where their batches come from, fillers included."""
    rows = list(zip(*parts, strict=True))
    passes: list[Pass] = [
        [Share(next(reader), len(part) > 0) for reader, part in zip(readers, row, strict=True)] for row in rows
    ]
    indices = np.concatenate([part if len(part) else [FILLER] for row in rows for part in row])
    return Update(passes, indices, np.array([sum(map(len, own)) for own in parts]))
