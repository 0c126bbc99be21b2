"""Steps whose results are still on the device. Reading waits for it, so they are read together."""

import time
from collections.abc import Sequence

import numpy as np

from deepspeech_tf.backend import tf
from deepspeech_tf.console import log
from deepspeech_tf.data.manifests.corpus import ClipSet
from deepspeech_tf.training.crew import Losses
from deepspeech_tf.training.feed import FILLER
from deepspeech_tf.training.progress import Tally
from deepspeech_tf.training.step import StepResult

READ_INTERVAL_S = 1.0


class StepWindow:
    def __init__(self, clips: ClipSet) -> None:
        self._clips = clips
        self._pending: list[tuple[np.ndarray, StepResult]] = []
        self._others: Sequence[Losses] = ()
        self._opened = time.perf_counter()
        self._overflow_announced = False
        self.updates_refused_in_a_row = 0

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, indices: np.ndarray, result: StepResult) -> None:
        self._pending.append((indices, result))

    def add_others(self, others: Sequence[Losses]) -> None:
        """What other processes computed in the same steps, which are about to be read."""
        self._others = others

    @property
    def due(self) -> bool:
        return time.perf_counter() - self._opened >= READ_INTERVAL_S

    def restart_clock(self) -> None:
        """After a chore, such as saving, that is no part of a step."""
        self._opened = time.perf_counter()

    def start_epoch(self, clips: ClipSet) -> None:
        """`clips` has this epoch's lengths."""
        self._clips = clips
        self.restart_clock()

    def read(self) -> Tally:
        """Sum up and empty the window, naming the clips that were kept out of the weights."""
        padded, results = zip(*self._pending, strict=True)
        losses = tf.concat([result.losses for result in results], axis=0).numpy().astype(np.float64)
        applied, rescaled = tf.stack([[result.applied, result.rescaled] for result in results]).numpy().T
        own = zip(padded, np.split(losses, np.cumsum([len(batch) for batch in padded])[:-1]), strict=True)
        steps = [[*map(np.concatenate, zip(*parts, strict=True))] for parts in zip(own, *self._others, strict=True)]
        losses = np.concatenate([values[batch != FILLER] for batch, values in steps])
        batches = [batch[batch != FILLER] for batch, _ in steps]
        indices = np.concatenate(batches)
        counted = np.isfinite(losses) & np.repeat(applied | rescaled, [len(batch) for batch in batches])
        start = 0
        for batch, was_applied, was_rescaled in zip(batches, applied, rescaled, strict=True):
            finite = np.isfinite(losses[start : start + len(batch)])
            if was_rescaled and finite.all():
                self._announce_overflow()
            else:
                self._announce(batch, finite, was_applied)
            start += len(batch)
        now = time.perf_counter()
        tally = Tally(
            batches=len(batches),
            clips=len(indices),
            nonfinite_clips=int((~counted).sum()),
            loss=float(losses[counted].sum()),
            audio_seconds=float(self._clips.seconds[indices].sum()),
            seconds=now - self._opened,
        )
        self._pending, self._others, self._opened = [], (), now
        return tally

    def _announce_overflow(self) -> None:
        if not self._overflow_announced:
            log.info("float16 overflowed, so one update was skipped and the loss scale halved. A few such are normal.")
        self._overflow_announced = True

    def _announce(self, batch: np.ndarray, finite: np.ndarray, applied: bool) -> None:
        self.updates_refused_in_a_row = 0 if applied else self.updates_refused_in_a_row + 1
        if applied and finite.all():
            return
        what, suspects = ("gradient", batch) if finite.all() else ("loss", batch[~finite])
        outcome = "The rest of the batch was used" if applied else "The batch was left out, and no weight changed"
        samples = (self._clips.samples[index] for index in suspects)
        names = "".join(f"\n  {sample.place}: {sample.name}" for sample in samples)
        log.warning("The %s of these clips is not finite. %s.%s", what, outcome, names)
