"""Audio -> text, a piece at a time. A whole file is a stream too, so any length fits in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from deepspeech_tf import audio, console, features
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.errors import UserError
from deepspeech_tf.features import CONTEXT_FRAMES, NUM_COEFFICIENTS
from deepspeech_tf.models.build import build_model
from deepspeech_tf.models.deepspeech1 import WINDOW_SIZE
from deepspeech_tf.transcript import Transcript, timed_words


class Transcriber:
    """A loaded model. `deepspeech_tf.api.load_model` makes one."""

    def __init__(self, spec: ModelSpec, weights: Mapping[str, np.ndarray], decoder: Decoder, strategy: Any) -> None:
        self._spec = spec
        self._decoder = decoder
        with strategy.scope():
            model = build_model(spec, weights)
        state = tf.TensorSpec([1, spec.model.n_hidden])
        self._advance = tf.function(
            lambda *inputs: strategy.run(model.stream, inputs),
            input_signature=[tf.TensorSpec([None, 1, WINDOW_SIZE]), state, state],
            autograph=False,
        )

    @property
    def sample_rate(self) -> int:
        return self._spec.features.audio_sample_rate

    def stream(self, sample_rate: int | None = None) -> "Stream":
        """For audio that arrives in chunks at `sample_rate`, by default the model's own."""
        return Stream(self, sample_rate or self.sample_rate)

    def transcribe(self, path: str | Path) -> Transcript:
        """A WAV, FLAC, MP3, Vorbis or Opus file of any length, rate and channel count."""
        stream = self.stream()
        blocks = audio.stream_audio(path, self.sample_rate)
        for block in console.progress(blocks, f"Transcribing {path}", unit=f"blocks of {audio.BLOCK_S} s"):
            stream._feed(block)
        return stream.finish()


class Stream:
    """Feed it chunks of any size. The final text is that of the same audio as one file."""

    def __init__(self, transcriber: Transcriber, sample_rate: int) -> None:
        self._spec, self._decoder, self._advance = (
            transcriber._spec,
            transcriber._decoder,
            transcriber._advance,
        )
        self._rate = transcriber.sample_rate
        self._resampler = soxr.ResampleStream(sample_rate, self._rate, 1) if sample_rate != self._rate else None
        self._search = self._decoder.start()
        self._samples = np.zeros(0, np.float32)  # not yet in a frame
        self._samples_seen = 0
        self._frames_made = 0
        self._frames = np.zeros((CONTEXT_FRAMES, NUM_COEFFICIENTS), np.float32)  # still needed as context
        self._state = [tf.zeros([1, self._spec.model.n_hidden])] * 2
        self._result: Transcript | None = None

    def feed(self, chunk: np.ndarray) -> None:
        """`chunk` is [samples] or [samples, channels], of int16 or of floats from -1 to 1."""
        if self._result is not None:
            raise UserError("This stream has finished. Start another with stream().")
        samples = audio.from_array(chunk)
        self._feed(self._resampler.resample_chunk(samples) if self._resampler else samples)

    def partial(self) -> str:
        """The text so far. It trails the audio by the network's context, 0.2 s by default."""
        return self._decoder.text(self._search.best())

    def finish(self) -> Transcript:
        if self._result is None:
            if self._resampler:
                self._feed(self._resampler.resample_chunk(np.zeros(0, np.float32), last=True))
            self._run(np.zeros((CONTEXT_FRAMES, NUM_COEFFICIENTS), np.float32))
            best = self._search.best()
            words = timed_words(best, self._spec.alphabet, self._spec.features.feature_win_step / 1000)
            self._result = Transcript(self._decoder.text(best), tuple(words), self._samples_seen / self._rate)
        return self._result

    def _feed(self, samples: np.ndarray) -> None:
        options = self._spec.features
        for start in range(0, len(samples), audio.BLOCK_S * self._rate):
            block = samples[start : start + audio.BLOCK_S * self._rate]
            self._samples = np.concatenate([self._samples, block])
            self._samples_seen += len(block)
            # The next frame may start beyond what has arrived, if the step is longer than the window.
            unused = max(0, self._samples_seen - self._frames_made * options.hop_samples)
            self._samples = self._samples[len(self._samples) - unused :]
            frames = features.mfcc(self._samples, options)
            self._frames_made += len(frames)
            self._run(frames)

    def _run(self, frames: np.ndarray) -> None:
        self._frames = np.concatenate([self._frames, frames])
        ready = len(self._frames) - 2 * CONTEXT_FRAMES
        if ready > 0:
            windows = sliding_window_view(self._frames.ravel(), WINDOW_SIZE)[::NUM_COEFFICIENTS]
            logits, *self._state = self._advance(tf.constant(windows[:, None]), *self._state)
            self._search.feed(logits.numpy()[:, 0])
            self._frames = self._frames[ready:]
