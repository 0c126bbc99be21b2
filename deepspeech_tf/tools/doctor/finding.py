"""One thing that the doctor has to say."""

import textwrap
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True)
class Finding:
    id: str  # stable, and listed in docs/gpu.md
    severity: Severity  # "error": the GPU, or TensorFlow itself, cannot be used
    cause: str
    evidence: str
    fix: str

    def __str__(self) -> str:
        rows = [("Evidence:", self.evidence), ("Fix:", self.fix)]
        # Commands stay on one line, however long, so that they can be pasted.
        parts = [f"  {label:<9} {textwrap.indent(text, ' ' * 12).lstrip()}" for label, text in rows if text]
        return "\n".join([self.cause, *parts])


def size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.0f} MiB"


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
