"""The doctor's diagnosis for a process that has already asked TensorFlow for its GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from deepspeech_tf.tools.doctor.finding import Finding
from deepspeech_tf.tools.doctor.machine import examine
from deepspeech_tf.tools.doctor.rules import cards, chain

__all__ = ["Finding", "NoGpu", "explain_no_gpu", "review_gpus"]


@dataclass(frozen=True)
class NoGpu:
    present: bool  # an NVIDIA GPU exists, or may well exist, but is unusable
    message: str


def explain_no_gpu() -> NoGpu:
    """Why TensorFlow lists no GPU: the first broken link, with its evidence and fix."""
    machine = examine()
    finding = chain.why_no_gpu(machine)
    return NoGpu(machine.gpu_present, finding.cause if finding.id in ("no-gpu", "macos") else str(finding))


class GpuReview(NamedTuple):
    used: list[int]  # TensorFlow's numbers; empty if the cards cannot be probed
    findings: list[Finding]  # the worst first. An "error" makes those cards unusable


def review_gpus(chosen: Sequence[int] = (), with_others: bool = False) -> GpuReview:
    """Each of the `chosen` cards must work. With none chosen, faulty ones are left out while any other is left.

    Call it before the first operation on a GPU. Inside a container our own memory looks like another's.
    """
    machine = examine(with_nccl=with_others)
    return GpuReview(list(cards.in_use(machine, chosen)), chain.with_gpus_listed(machine, chosen, with_others))
