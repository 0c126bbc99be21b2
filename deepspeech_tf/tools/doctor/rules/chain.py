"""The whole chain, given what TensorFlow said. The doctor and the start of training share it."""

from collections.abc import Sequence

from deepspeech_tf.tools.doctor.finding import Finding
from deepspeech_tf.tools.doctor.machine import Machine
from deepspeech_tf.tools.doctor.rules import cards, driver, several, software

_SEVERITIES = ("error", "warning", "info")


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
        return [Finding("cards-unchecked", "warning", cause, str(machine.cuda), "Try deepspeech-tf doctor.")]
    fault = software.first_broken_link(machine)
    found = [fault] if fault and fault.id == "cudnn-too-old" else []
    found += cards.findings(machine, chosen)
    found += several.findings(machine, list(cards.in_use(machine, chosen).values()), with_others)
    return worst_first(found)


def worst_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity))
