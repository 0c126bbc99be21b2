"""The findings that follow from TensorFlow's list of GPUs. The doctor and the start of every run share them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from deepspeech_tf.tools.doctor.finding import Finding, warning
from deepspeech_tf.tools.doctor.machine import Machine, examine
from deepspeech_tf.tools.doctor.rules import cards, driver, software

_SEVERITIES = ("error", "warning", "info")


@dataclass(frozen=True)
class NoGpu:
    present: bool  # an NVIDIA GPU exists, or may well exist, but is unusable
    message: str


def explain_no_gpu() -> NoGpu:
    """Why TensorFlow lists no GPU: the first broken link, with its evidence and fix."""
    machine = examine()
    finding = why_no_gpu(machine)
    return NoGpu(machine.gpu_present, finding.cause if finding.id in ("no-gpu", "macos") else str(finding))


class GpuReview(NamedTuple):
    used: list[int]  # TensorFlow's numbers; empty if the cards cannot be probed
    findings: list[Finding]  # the worst first. An "error" makes those cards unusable


def review_gpus(chosen: Sequence[int] = (), with_others: bool = False) -> GpuReview:
    """Each of the `chosen` cards must work. With none chosen, faulty ones are left out while any other is left.

    Call it before the first operation on a GPU. Inside a container our own memory looks like another's.
    """
    machine = examine(with_nccl=with_others)
    return GpuReview(list(cards.in_use(machine, chosen)), with_gpus_listed(machine, chosen, with_others))


def broken_link(machine: Machine) -> Finding | None:
    """The first reason, short of TensorFlow's own word, why no GPU can be used."""
    return (
        driver.first_broken_link(machine)
        or software.first_broken_link(machine)
        or next((finding for finding in cards.findings(machine) if finding.severity == "error"), None)
    )


def why_no_gpu(machine: Machine, tensorflow_log: str = "") -> Finding:
    return broken_link(machine) or software.unexplained(machine, tensorflow_log)


def with_gpus_listed(machine: Machine, chosen: Sequence[int] = (), with_others: bool = False) -> list[Finding]:
    """TensorFlow lists GPUs, which overrules any doubt about the driver or about finding the libraries."""
    if not machine.cuda.cards:
        cause = "TensorFlow lists a GPU, but its memory, age and libraries could not be checked."
        return [warning("cards-unchecked", cause, str(machine.cuda), "Try deepspeech-tf doctor.")]
    fault = software.first_broken_link(machine)
    found = [fault] if fault and fault.id == "cudnn-too-old" else []
    found += cards.findings(machine, chosen)
    found += cards.of_several(machine, list(cards.in_use(machine, chosen).values()), with_others)
    return worst_first(found)


def worst_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity))
