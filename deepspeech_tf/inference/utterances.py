"""Unbroken audio -> timed characters: frame by frame where the model can stream, and else all at once."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from deepspeech_tf.backend import keras, tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.data import batching
from deepspeech_tf.data.audio import pauses
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference.transcript import Word, timed_characters


def can_stream(spec: ModelSpec) -> bool:
    """Normalised features depend on the clip's end, so they cannot be streamed."""
    return spec.family.context_frames is not None and spec.features.feature_normalization == "none"


class Utterance(ABC):
    """The audio from sample `start` to sample `end`, and the decoder's state."""

    def __init__(self, spec: ModelSpec, network: Callable[..., Any], decoder: Decoder, start: int) -> None:
        self._spec, self._network, self._decoder = spec, network, decoder
        self.start = self.end = start
        self._search = decoder.start()

    @abstractmethod
    def feed(self, samples: np.ndarray) -> None: ...

    @abstractmethod
    def _decode_rest(self) -> None: ...

    def _decode(self, logits: np.ndarray) -> None:
        if not np.isfinite(logits).all():
            raise UserError(
                "The model's outputs are not numbers. Use --precision float32, or else an earlier checkpoint, "
                "from before its weights diverged."
            )
        self._search.feed(logits)

    def overflow(self) -> np.ndarray | None:
        """If it is too long to decode at once, end it at a quiet moment, and return the audio after that."""
        return None

    def text(self) -> str:
        return self._decoder.text(self._search.best())

    def finish(self) -> list[Word]:
        """Decode what is left. Returns each character with its times."""
        self._decode_rest()
        rate = self._spec.features.audio_sample_rate
        frame_s = self._spec.extractor.hop_samples * self._spec.family.output_stride / rate
        return timed_characters(self._search.best(), self._spec.alphabet, frame_s, self.start / rate, self.end / rate)


class _Streamed(Utterance):
    def __init__(self, spec: ModelSpec, network: Callable[..., Any], decoder: Decoder, start: int) -> None:
        super().__init__(spec, network, decoder, start)
        self._samples = np.zeros(0, np.float32)  # not yet in a frame
        self._frames_made = 0
        # Zeros, which stand in for the context before the first frame and after the last.
        self._padding = np.zeros((spec.family.context_frames or 0, spec.extractor.size), np.float32)
        self._frames = self._padding  # still needed as context
        self._state = spec.family.initial_state()

    def feed(self, samples: np.ndarray) -> None:
        extractor = self._spec.extractor
        self._samples = np.concatenate([self._samples, samples])
        self.end += len(samples)
        # The next frame may start beyond what has arrived, if the step is longer than the window.
        unused = max(0, self.end - self.start - self._frames_made * extractor.hop_samples)
        self._samples = self._samples[len(self._samples) - unused :]
        frames = extractor(self._samples)
        self._frames_made += len(frames)
        self._run(frames)

    def _decode_rest(self) -> None:
        self._run(self._padding)

    def _run(self, frames: np.ndarray) -> None:
        self._frames = np.concatenate([self._frames, frames])
        if (ready := len(self._frames) - 2 * len(self._padding)) > 0:
            logits, self._state = self._network(self._frames, self._state)
            self._decode(logits.numpy())
            self._frames = self._frames[ready:]


class _Whole(Utterance):
    def __init__(self, spec: ModelSpec, network: Callable[..., Any], decoder: Decoder, start: int) -> None:
        super().__init__(spec, network, decoder, start)
        self._chunks = [np.zeros(0, np.float32)]

    def feed(self, samples: np.ndarray) -> None:
        self._chunks.append(samples)
        self.end += len(samples)

    def overflow(self) -> np.ndarray | None:
        rate = self._spec.features.audio_sample_rate
        if self.end - self.start <= pauses.LONGEST_S * rate:
            return None
        samples = np.concatenate(self._chunks)
        cut = pauses.quietest_cut(samples, rate)
        self._chunks, self.end = [samples[:cut]], self.start + cut
        return samples[cut:]

    def _decode_rest(self) -> None:
        frames = self._spec.extractor(np.concatenate(self._chunks))
        if length := len(frames):
            # Padded as a batch is, since cuDNN tries out its kernels anew for each shape.
            padded = np.pad(frames, [(0, batching.padded_frames(length) - length), (0, 0)])
            logits, lengths = self._network(padded[None], np.array([length], np.int32))
            self._decode(logits.numpy()[0, : int(lengths[0])])


def utterance_maker(model: keras.Model, spec: ModelSpec, decoder: Decoder, device: str) -> Callable[[int], Utterance]:
    """What starts an utterance at a given sample. All of them share one traced network."""
    kind: type[Utterance]
    if can_stream(spec):
        state = [tf.TensorSpec(each.shape) for each in spec.family.initial_state()]
        kind, signature = _Streamed, [tf.TensorSpec([None, spec.extractor.size]), state]
        traced = tf.function(lambda *inputs: spec.family.stream(model, *inputs), signature, autograph=False)
    else:
        kind, signature = _Whole, [tf.TensorSpec([1, None, spec.extractor.size]), tf.TensorSpec([1], tf.int32)]
        traced = tf.function(lambda *inputs: model(inputs, training=False), signature, autograph=False)

    def network(*inputs: Any) -> Any:
        with tf.device(device), out_of_memory_explained(advice="while transcribing. Try --device cpu"):
            return traced(*inputs)

    return functools.partial(kind, spec, network, decoder)
