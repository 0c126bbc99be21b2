"""Pieces of audio -> logits: in batches, or frame by frame for the partial text of a stream."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.data.audio.pauses import Piece
from deepspeech_tf.data.batching import padded_frames
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.errors import UserError

_BATCH_S = 24  # enough for an encoder's products to run at full speed
_SORTED_S = 240  # of pieces that are gathered, so that those of similar lengths can share a batch
_LEAST_FILL = 0.88  # a piece's length, as a share of the longest in its batch


class PieceLogits(NamedTuple):
    start_s: float
    end_s: float
    logits: np.ndarray  # [frames, classes], before softmax, with the blank last


def can_stream(spec: ModelSpec) -> bool:
    """Normalised features depend on the clip's end, so they cannot be streamed."""
    return spec.family.context_frames is not None and spec.features.feature_normalization == "none"


class Runner:
    """A network, traced once, on one device."""

    def __init__(self, network: keras.Model, spec: ModelSpec, device: str) -> None:
        self.spec, self._device, self._rate = spec, device, spec.features.audio_sample_rate
        batch = [tf.TensorSpec([None, None, spec.extractor.size]), tf.TensorSpec([None], tf.int32)]
        self._whole = tf.function(lambda *inputs: network(inputs, training=False), batch, autograph=False)
        if can_stream(spec):
            state = [tf.TensorSpec(each.shape) for each in spec.family.initial_state()]
            chunk = [tf.TensorSpec([None, spec.extractor.size]), state]
            self._step = tf.function(lambda *inputs: spec.family.stream(network, *inputs), chunk, autograph=False)

    def logits(self, pieces: Iterable[Piece], reach: Callable[[int], None] = lambda _: None) -> Iterator[PieceLogits]:
        """In the order of `pieces`, a few minutes at a time. `reach` is told the progress, in samples."""
        for gathered in _gathered(pieces, _SORTED_S * self._rate):
            results: dict[int, np.ndarray] = {}
            for batch in _batches(gathered, _BATCH_S * self._rate):
                results |= zip((piece.start for piece in batch), self._batch_logits(batch), strict=True)
                reach(gathered[len(results) - 1].end)
            for piece in gathered:
                yield PieceLogits(piece.start / self._rate, piece.end / self._rate, results[piece.start])

    def step(self, frames: np.ndarray, state: list[Any]) -> tuple[np.ndarray, list[Any]]:
        """As `Family.stream`."""
        return self._run(self._step, frames, state)

    def _batch_logits(self, pieces: Sequence[Piece]) -> list[np.ndarray]:
        features = [self.spec.extractor(piece.samples) for piece in pieces]
        lengths = np.array([len(each) for each in features], np.int32)
        padded = padded_frames(lengths.max())
        batch = np.stack([np.pad(each, [(0, padded - len(each)), (0, 0)]) for each in features])
        logits, frames = self._run(self._whole, batch, lengths)
        return [row[:count] for row, count in zip(logits, frames.numpy(), strict=True)]

    def _run(self, traced: Callable[..., Any], *inputs: Any) -> tuple[np.ndarray, Any]:
        with tf.device(self._device), out_of_memory_explained(advice="while transcribing. Try --device cpu"):
            logits, other = traced(*inputs)
        if not np.isfinite(logits := logits.numpy()).all():
            raise UserError(
                "The model's outputs are not numbers. Use --precision float32, or else an earlier checkpoint, "
                "from before its weights diverged."
            )
        return logits, other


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
