"""Pieces of audio -> logits: in batches, or frame by frame for the partial text of a stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.data.audio.pauses import Piece
from deepspeech_tf.errors import UserError

_BATCH_S = 24  # enough for an encoder's products to run at full speed
_SORTED_S = 240  # of pieces that are gathered, so that those of similar lengths can share a batch
_LEAST_FILL = 0.88  # a piece's length, as a share of the longest in its batch


class PieceLogits(NamedTuple):
    start_s: float
    end_s: float
    logits: np.ndarray  # [frames, classes], before softmax, with the blank last


class Runner(ABC):
    """Samples in, logits out. `with_keras` has one for checkpoints, and `with_onnx` one for exports."""

    spec: ModelSpec
    can_stream = False

    @abstractmethod
    def batch_logits(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Clips of similar lengths, each float32 [samples] at the model's rate -> each one's [frames, classes]."""

    def step(self, frames: np.ndarray, state: list[Any]) -> tuple[np.ndarray, list[Any]]:
        """As `Family.stream`, if it `can_stream`."""
        raise NotImplementedError

    @property
    def network(self) -> Any:
        """The Keras model."""
        raise UserError("An export holds no Keras network. Load the run that it was exported from.")

    def logits(self, pieces: Iterable[Piece], reach: Callable[[int], None] = lambda _: None) -> Iterator[PieceLogits]:
        """In the order of `pieces`, a few minutes at a time. `reach` is told the progress, in samples."""
        rate = self.spec.features.audio_sample_rate
        for gathered in _gathered(pieces, _SORTED_S * rate):
            results: dict[int, np.ndarray] = {}
            for batch in _batches(gathered, _BATCH_S * rate):
                logits = self.batch_logits([piece.samples for piece in batch])
                results |= zip((piece.start for piece in batch), logits, strict=True)
                reach(gathered[len(results) - 1].end)
            for piece in gathered:
                yield PieceLogits(piece.start / rate, piece.end / rate, results[piece.start])


class GrowingPiece:
    """A piece that is still being spoken, for a model that can stream."""

    def __init__(self, runner: Runner, start: int) -> None:
        self.start, self._runner, spec = start, runner, runner.spec
        self._context, self._frames_made = spec.family.context_frames or 0, 0
        self._frames = np.zeros((self._context, spec.extractor.size), np.float32)  # still needed as context
        self._state = spec.family.initial_state()

    def new_logits(self, samples: np.ndarray) -> np.ndarray:
        """`samples` is all of the piece so far. Returns the logits that follow those of the previous call."""
        spec = self._runner.spec
        frames = spec.extractor(samples[self._frames_made * spec.extractor.hop_samples :])
        self._frames_made += len(frames)
        self._frames = np.concatenate([self._frames, frames])
        if (ready := len(self._frames) - 2 * self._context) <= 0:
            return np.zeros((0, spec.alphabet.num_classes), np.float32)
        logits, self._state = self._runner.step(self._frames, self._state)
        self._frames = self._frames[ready:]
        return logits


def _gathered(pieces: Iterable[Piece], num_samples: int) -> Iterator[list[Piece]]:
    group, size = [], 0
    for piece in pieces:
        group.append(piece)
        size += len(piece.samples)
        if size >= num_samples:
            yield group
            group, size = [], 0
    yield group


def _batches(pieces: Iterable[Piece], num_samples: int) -> list[list[Piece]]:
    batches: list[list[Piece]] = []
    longest = 0
    for piece in sorted(pieces, key=lambda piece: -len(piece.samples)):
        if batches and len(batches[-1]) * longest < num_samples and len(piece.samples) >= _LEAST_FILL * longest:
            batches[-1].append(piece)
        else:
            batches.append([piece])
            longest = len(piece.samples)
    return batches
