"""The usable clips of each set, once checked."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from deepspeech_tf.data.manifests.index import Selection
from deepspeech_tf.data.manifests.sample import Sample


@dataclass(frozen=True)
class ClipSet:
    """Usable clips, shortest first unless the set is reversed."""

    role: str
    name: str
    samples: Sequence[Sample]
    frames: np.ndarray  # [clips]
    seconds: np.ndarray  # [clips]
    # The check fills in both. They are empty in a set that was made up, to try a model's speed say.
    content_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # see `Clip.content_id`
    bandwidth_hz: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    left_out: int = 0  # dev or test clips that were dropped because the model is trained on them

    def __len__(self) -> int:
        return len(self.samples)

    def select(self, indices: np.ndarray) -> "ClipSet":
        samples = Selection(self.samples, indices)
        chosen = replace(self, samples=samples, frames=self.frames[indices], seconds=self.seconds[indices])
        if not len(self.content_ids):
            return chosen
        return replace(chosen, content_ids=self.content_ids[indices], bandwidth_hz=self.bandwidth_hz[indices])

    def fingerprint(self) -> str:
        """Changes with the clips' lengths or texts, but not when the corpus moves to another folder."""
        digest = hashlib.sha256(self.frames.astype("<i8").tobytes())
        for sample in self.samples:
            digest.update(sample.transcript.encode() + b"\n")
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Corpus:
    sets: list[ClipSet]

    def with_role(self, *roles: str) -> list[ClipSet]:
        return [each for each in self.sets if each.role in roles]
