"""Audio -> text, a piece at a time. A whole file is a stream too, so any length fits in memory."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from deepspeech_tf import audio, console, features
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.console import log
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.errors import UserError
from deepspeech_tf.features import CONTEXT_FRAMES, NUM_COEFFICIENTS
from deepspeech_tf.models.build import build_model
from deepspeech_tf.models.deepspeech1 import WINDOW_SIZE
from deepspeech_tf.pauses import PauseSplitter, Piece
from deepspeech_tf.transcript import Transcript, Word, timed_words

_LONG_RECORDING_S = 60


class Transcriber:
    """A loaded model. `deepspeech_tf.api.load_model` makes one."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, np.ndarray],
        decoder: Decoder,
        strategy: Any,
        split_at_pauses: bool = False,
    ) -> None:
        with strategy.scope():
            model = build_model(spec, weights)
        state = tf.TensorSpec([1, spec.model.n_hidden])
        advance = tf.function(
            lambda *inputs: strategy.run(model.stream, inputs),
            input_signature=[tf.TensorSpec([None, 1, WINDOW_SIZE]), state, state],
            autograph=False,
        )
        self.sample_rate = spec.features.audio_sample_rate
        self._new_utterance = functools.partial(_Utterance, spec, advance, decoder)
        self._split_at_pauses = split_at_pauses
        self._hinted = False

    def stream(self, sample_rate: int | None = None) -> "Stream":
        """For audio that arrives in chunks at `sample_rate`, by default the model's own."""
        return Stream(self._new_utterance, sample_rate or self.sample_rate, self.sample_rate, self._split_at_pauses)

    def transcribe(self, path: str | Path) -> Transcript:
        """A WAV, FLAC, MP3, Vorbis or Opus file of any length, rate and channel count."""
        stream = self.stream()
        blocks = audio.stream_audio(path, self.sample_rate)
        shown = console.progress(blocks, f"Transcribing {path}", unit=f"blocks of {audio.BLOCK_S} s")
        for number, block in enumerate(shown):
            if number * audio.BLOCK_S > _LONG_RECORDING_S and not (self._split_at_pauses or self._hinted):
                self._hinted = True
                log.warning("%s is long. Models trained on sentences often do better with --split_at_pauses.", path)
            stream._feed(block)
        return stream.finish()


class Stream:
    """Feed it chunks of any size. The final text is that of the same audio as one file."""

    def __init__(
        self, new_utterance: Callable[[int], "_Utterance"], rate: int, model_rate: int, split_at_pauses: bool
    ) -> None:
        self._new_utterance, self._rate = new_utterance, model_rate
        self._resampler = soxr.ResampleStream(rate, model_rate, 1) if rate != model_rate else None
        self._splitter = PauseSplitter(model_rate) if split_at_pauses else None
        self._samples_seen = 0
        self._utterance = new_utterance(0)
        self._texts: list[str] = []
        self._words: list[Word] = []
        self._result: Transcript | None = None

    def feed(self, chunk: np.ndarray) -> None:
        """`chunk` is [samples] or [samples, channels], of int16 or of floats from -1 to 1."""
        if self._result is not None:
            raise UserError("This stream has finished. Start another with stream().")
        samples = audio.from_array(chunk)
        self._feed(self._resampler.resample_chunk(samples) if self._resampler else samples)

    def partial(self) -> str:
        """The text so far. It trails the audio by the network's context, 0.2 s by default."""
        return self._result.text if self._result else " ".join(filter(None, [*self._texts, self._utterance.text()]))

    def finish(self) -> Transcript:
        if self._result is None:
            if self._resampler:
                self._feed(self._resampler.resample_chunk(np.zeros(0, np.float32), last=True))
            self._take(self._splitter.finish() if self._splitter else [])
            self._end_utterance()
            text = " ".join(filter(None, self._texts))
            self._result = Transcript(text, tuple(self._words), self._samples_seen / self._rate)
        return self._result

    def _feed(self, samples: np.ndarray) -> None:
        for start in range(0, len(samples), audio.BLOCK_S * self._rate):
            block = samples[start : start + audio.BLOCK_S * self._rate]
            self._take(self._splitter.feed(block) if self._splitter else [Piece(self._samples_seen, block)])
            self._samples_seen += len(block)

    def _take(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if piece.start != self._utterance.end:
                self._end_utterance()
                self._utterance = self._new_utterance(piece.start)
            self._utterance.feed(piece.samples)

    def _end_utterance(self) -> None:
        self._words += self._utterance.finish()
        self._texts.append(self._utterance.text())


class _Utterance:
    """Unbroken audio from sample `start` on, with the network's and the decoder's state."""

    def __init__(self, spec: ModelSpec, advance: Callable[..., Any], decoder: Decoder, start: int) -> None:
        self._spec, self._advance, self._decoder = spec, advance, decoder
        self._start = self.end = start
        self._search = decoder.start()
        self._samples = np.zeros(0, np.float32)  # not yet in a frame
        self._frames_made = 0
        self._frames = np.zeros((CONTEXT_FRAMES, NUM_COEFFICIENTS), np.float32)  # still needed as context
        self._state = [tf.zeros([1, spec.model.n_hidden])] * 2

    def feed(self, samples: np.ndarray) -> None:
        options = self._spec.features
        self._samples = np.concatenate([self._samples, samples])
        self.end += len(samples)
        # The next frame may start beyond what has arrived, if the step is longer than the window.
        unused = max(0, self.end - self._start - self._frames_made * options.hop_samples)
        self._samples = self._samples[len(self._samples) - unused :]
        frames = features.mfcc(self._samples, options)
        self._frames_made += len(frames)
        self._run(frames)

    def text(self) -> str:
        return self._decoder.text(self._search.best())

    def finish(self) -> list[Word]:
        self._run(np.zeros((CONTEXT_FRAMES, NUM_COEFFICIENTS), np.float32))
        options = self._spec.features
        start_s = self._start / options.audio_sample_rate
        return timed_words(self._search.best(), self._spec.alphabet, options.feature_win_step / 1000, start_s)

    def _run(self, frames: np.ndarray) -> None:
        self._frames = np.concatenate([self._frames, frames])
        ready = len(self._frames) - 2 * CONTEXT_FRAMES
        if ready > 0:
            windows = sliding_window_view(self._frames.ravel(), WINDOW_SIZE)[::NUM_COEFFICIENTS]
            logits, *self._state = self._advance(tf.constant(windows[:, None]), *self._state)
            self._search.feed(logits.numpy()[:, 0])
            self._frames = self._frames[ready:]
