"""Every replica's figures side by side, and the name of one that idles or holds the others up."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from deepspeech_tf.training.gauges import Work
from deepspeech_tf.training.hints import mean_utilisation

_STRAGGLER_RATIO = 1.3  # to the others' median
_IDLE_RATIO = 0.5
_FEWEST_STEPS = 5


def _ms_a_step(seconds: float, work: Work) -> float:
    return 1000 * seconds / max(1, work.steps)


class Roster:
    def __init__(self) -> None:
        self._work: dict[str, Work] = {}
        self._seconds = 0.0

    def __len__(self) -> int:
        return len(self._work)

    def add(self, work: Sequence[Work], seconds: float) -> None:
        """`seconds` is how long they all took together."""
        self._seconds += seconds
        for each in work:
            self._work.setdefault(each.name, Work(each.name)).add(each)

    def figures(self) -> list[dict[str, Any]]:
        return [
            {
                "name": work.name,
                "steps": work.steps,
                "clips": work.clips,
                "step_seconds": work.busy_seconds / work.steps if work.steps else None,
                "input_wait_seconds": work.input_wait_seconds,
                "clips_per_second": work.clips / self._seconds,
                "peak_memory_bytes": work.peak_memory_bytes,
                "gpu_utilisation": mean_utilisation(work.gpu),
            }
            for work in self._work.values()
        ]

    def table(self) -> str:
        everyone, seconds = list(self._work.values()), self._seconds
        rows = [("", "step", "input wait", "clips/s", "peak memory", "GPU busy")]
        for work in everyone:
            utilisation = mean_utilisation(work.gpu)
            times = f"{_ms_a_step(work.busy_seconds, work):.0f} ms", f"{work.input_wait_seconds / seconds:.0%}"
            amounts = f"{work.clips / seconds:.1f}", f"{work.peak_memory_bytes / 2**30:.2f} GiB"
            rows.append((work.name, *times, *amounts, "" if utilisation is None else f"{utilisation:.0%}"))
        rows.append(("in all", "", "", f"{sum(work.clips for work in everyone) / seconds:.1f}", "", ""))
        columns = range(6 if any(work.gpu for work in everyone) else 5)
        widths = [max(len(row[column]) for row in rows) for column in columns]
        lines = ("  ".join([row[0].ljust(widths[0]), *(row[n].rjust(widths[n]) for n in columns[1:])]) for row in rows)
        return "\n".join(f"  {line}".rstrip() for line in lines)

    def outliers(self) -> Iterator[tuple[str, str]]:
        """The name of each replica that is unlike the others, and what to say of it."""
        everyone = list(self._work.values())
        if len(everyone) < 2 or max(work.steps for work in everyone) < _FEWEST_STEPS:
            return
        for work in everyone:
            others = [other for other in everyone if other is not work]
            if complaint := _idle(work, others) or _straggling(work, others):
                yield work.name, complaint


def _clips_a_step(work: Work) -> float:
    return work.clips / max(1, work.steps)


def _idle(work: Work, others: Sequence[Work]) -> str:
    if not work.steps:
        return f"{work.name} is idle: it has finished no step. It is far slower, or an epoch has too few batches."
    usual = max(map(_clips_a_step, others))
    if _clips_a_step(work) < _IDLE_RATIO * usual:
        return (
            f"{work.name} is mostly idle: it gets {_clips_a_step(work):.1f} clips a step, and another {usual:.1f}. "
            "The updates hold too few clips to share out. Use larger batches, or fewer devices."
        )
    own, theirs = mean_utilisation(work.gpu), [mean_utilisation(other.gpu) for other in others]
    known = [each for each in theirs if each is not None]
    if own is not None and known and own < _IDLE_RATIO * statistics.median(known):
        return (
            f"{work.name} is mostly idle: it is busy {own:.0%} of the time, and the others "
            f"{statistics.median(known):.0%}. It waits for its input or for a slower card."
        )
    return ""


def _straggling(work: Work, others: Sequence[Work]) -> str:
    # A replica that gets fewer clips is quick for that reason alone.
    peers = [other for other in others if _clips_a_step(other) >= _IDLE_RATIO * _clips_a_step(work) and other.steps]
    if not peers:
        return ""
    busy, waiting = _ms_a_step(work.busy_seconds, work), _ms_a_step(work.input_wait_seconds, work)
    usual_busy = statistics.median(_ms_a_step(peer.busy_seconds, peer) for peer in peers)
    usual_waiting = statistics.median(_ms_a_step(peer.input_wait_seconds, peer) for peer in peers)
    if busy + waiting <= _STRAGGLER_RATIO * (usual_busy + usual_waiting):
        return ""
    if waiting - usual_waiting > busy - usual_busy:
        return (
            f"{work.name} is a straggler: it waits {waiting:.0f} ms a step for input, and the others "
            f"{usual_waiting:.0f} ms. Give it a faster disk or more CPU cores, or pass --feature_cache."
        )
    return (
        f"{work.name} is a straggler: its step takes {busy:.0f} ms, and the others' {usual_busy:.0f} ms. "
        "See what else runs on it, or leave it out if it is a slower device."
    )
