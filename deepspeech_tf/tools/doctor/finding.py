"""One thing that the doctor has to say."""

from dataclasses import dataclass
from typing import Literal

from deepspeech_tf import console

Severity = Literal["error", "warning", "info"]
UNLIMITED_WIDTH = 100_000


@dataclass(frozen=True)
class Finding:
    id: str  # stable, and listed in docs/gpu.md
    severity: Severity  # "error": the GPU, or TensorFlow itself, cannot be used
    cause: str
    evidence: str
    fix: str

    def __str__(self) -> str:
        return describe(self)


def problem(name: str, cause: str, evidence: str, fix: str) -> Finding:
    return Finding(name, "error", cause, evidence, fix)


def warning(name: str, cause: str, evidence: str, fix: str) -> Finding:
    return Finding(name, "warning", cause, evidence, fix)


def note(name: str, cause: str, evidence: str, fix: str) -> Finding:
    return Finding(name, "info", cause, evidence, fix)


def describe(finding: Finding, heading: str = "", width: int = UNLIMITED_WIDTH) -> str:
    """Cause, evidence and fix. A command, which is an indented line, is never wrapped, so that it can be pasted."""
    lines = [console.wrap(heading + finding.cause, width)]
    for label, text in (("  Evidence: ", finding.evidence), ("  Fix:      ", finding.fix)):
        for number, line in enumerate(text.splitlines()):
            start = label if number == 0 else " " * len(label)
            lines.append(start + line if line.startswith(" ") else console.wrap(line, width, len(label), start))
    return "\n".join(lines)


def size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.0f} MiB"


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
