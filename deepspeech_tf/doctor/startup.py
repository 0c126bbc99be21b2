"""The doctor's diagnosis for a process that has already asked TensorFlow for its GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass

from deepspeech_tf.doctor.finding import Finding
from deepspeech_tf.doctor.machine import examine
from deepspeech_tf.doctor.rules import chain

__all__ = ["Finding", "NoGpu", "explain_no_gpu", "gpu_findings"]


@dataclass(frozen=True)
class NoGpu:
    present: bool  # an NVIDIA GPU exists, or may well exist, but is unusable
    message: str


def explain_no_gpu() -> NoGpu:
    """Why TensorFlow lists no GPU: the first broken link, with its evidence and fix."""
    machine = examine()
    finding = chain.why_no_gpu(machine)
    return NoGpu(machine.gpu_present, finding.cause if finding.id in ("no-gpu", "macos") else str(finding))


def gpu_findings(chosen: Sequence[int] = ()) -> list[Finding]:
    """What is wrong with the GPUs that TensorFlow lists, the worst first. An "error" makes them unusable.

    With `chosen`, TensorFlow's numbers of the cards in use, only those are looked at, and each must work.
    Call it before the first operation on a GPU. Inside a container our own memory looks like another's.
    """
    return chain.with_gpus_listed(examine(), chosen)
