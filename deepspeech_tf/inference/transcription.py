"""Audio -> text, a piece at a time. A whole file is a stream too, so any length fits in memory."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import soxr

from deepspeech_tf import console
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.console import log
from deepspeech_tf.data.audio import reading
from deepspeech_tf.data.audio.pauses import LONGEST_S, PauseSplitter, Piece
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.devices.runtime import Runtime
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference.transcript import Transcript, Word
from deepspeech_tf.inference.utterances import Utterance, can_stream, utterance_maker
from deepspeech_tf.models.build import build_model

_SPLIT_ADVICE = "Models trained on sentences often do better with --split_at_pauses."


def transcribing_precision(spec: ModelSpec, devices: Runtime) -> str:
    """A streamed state would be rounded after each chunk, so that the text would depend on the chunks."""
    if not can_stream(spec):
        return devices.precision_for(spec.model)
    if devices.options.automatic_mixed_precision or devices.options.precision not in ("", "float32"):
        flag = "--precision" if devices.options.precision else "--automatic_mixed_precision"
        log.warning("%s has no effect on transcribing with this model, which streams in float32.", flag)
    return "float32"


class Transcriber:
    """A loaded model. `deepspeech_tf.api.load_model` makes one. It uses the first device of `strategy`."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, np.ndarray],
        decoder: Decoder,
        strategy: Any,
        split_at_pauses: bool = False,
        precision: str = "float32",
    ) -> None:
        device = next(iter(strategy.extended.worker_devices), "/CPU:0")
        with tf.device(device):
            model = build_model(spec, weights, precision=precision)
        self.sample_rate = spec.features.audio_sample_rate
        self.can_stream = can_stream(spec)
        self._new_utterance = utterance_maker(model, spec, decoder, device)
        self._split_at_pauses = split_at_pauses
        self._warn_once = functools.cache(log.warning)

    def stream(self, sample_rate: int | None = None) -> "Stream":
        """For audio that arrives in chunks at `sample_rate`, by default the model's own."""
        if not self.can_stream:
            when = "at pauses" if self._split_at_pauses else "at pauses with split_at_pauses=True,"
            self._warn_once(f"This model cannot stream, so text comes only {when} or at the end.")
        return self._stream(sample_rate or self.sample_rate, "The stream")

    def transcribe(self, path: str | Path) -> Transcript:
        """A WAV, FLAC, MP3, Vorbis or Opus file of any length, rate and channel count."""
        stream = self._stream(self.sample_rate, str(path))
        blocks = reading.stream_audio(path, self.sample_rate)
        shown = console.progress(blocks, f"Transcribing {path}", unit=f"blocks of {reading.BLOCK_S} s")
        for number, block in enumerate(shown):
            if number * reading.BLOCK_S > LONGEST_S and self.can_stream and not self._split_at_pauses:
                self._warn_once(f"%s is long. {_SPLIT_ADVICE}", path)
            stream._feed(block)
        return stream.finish()

    def _stream(self, rate: int, name: str) -> "Stream":
        def on_cut() -> None:
            self._warn_once(
                "%s is long, and this model cannot stream, so it is cut at its quietest moments into parts of "
                f"at most {LONGEST_S} s.{f' {_SPLIT_ADVICE}' * (not self._split_at_pauses)}",
                name,
            )

        return Stream(self._new_utterance, rate, self.sample_rate, self._split_at_pauses, on_cut)


class Stream:
    """Feed it chunks of any size. The final text is that of the same audio as one file."""

    def __init__(
        self,
        new_utterance: Callable[[int], Utterance],
        rate: int,
        model_rate: int,
        split_at_pauses: bool,
        on_cut: Callable[[], None],
    ) -> None:
        self._new_utterance, self._rate, self._on_cut = new_utterance, model_rate, on_cut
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
        samples = reading.from_array(chunk)
        self._feed(self._resampler.resample_chunk(samples) if self._resampler else samples)

    def partial(self) -> str:
        """The text so far. If the model can stream, it trails the audio by the network's context, 0.2 s by default."""
        return self._result.text if self._result else " ".join(filter(None, [*self._texts, self._utterance.text()]))

    def finish(self) -> Transcript:
        if self._result is None:
            if self._resampler:
                self._feed(self._resampler.resample_chunk(np.zeros(0, np.float32), last=True))
            self._take(self._splitter.finish() if self._splitter else [])
            self._next_utterance(self._samples_seen)
            text = " ".join(filter(None, self._texts))
            self._result = Transcript(text, tuple(self._words), self._samples_seen / self._rate)
        return self._result

    def _feed(self, samples: np.ndarray) -> None:
        for start in range(0, len(samples), reading.BLOCK_S * self._rate):
            block = samples[start : start + reading.BLOCK_S * self._rate]
            self._take(self._splitter.feed(block) if self._splitter else [Piece(self._samples_seen, block)])
            self._samples_seen += len(block)
            if self._splitter and self._splitter.in_pause and self._utterance.end > self._utterance.start:
                self._next_utterance(self._utterance.end)

    def _take(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if piece.start != self._utterance.end:
                self._next_utterance(piece.start)
            self._utterance.feed(piece.samples)
            while (rest := self._utterance.overflow()) is not None:
                self._on_cut()
                self._next_utterance(self._utterance.end)
                self._utterance.feed(rest)

    def _next_utterance(self, start: int) -> None:
        self._words += self._utterance.finish()
        self._texts.append(self._utterance.text())
        self._utterance = self._new_utterance(start)
