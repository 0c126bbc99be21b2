"""Audio -> text, a piece at a time. A whole file is a stream too, so any length fits in memory."""

import functools
import io
import numbers
import os
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soxr

from deepspeech_tf import console
from deepspeech_tf.backend import tf
from deepspeech_tf.checkpoints.sources import load_for_use
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.config.load import Config
from deepspeech_tf.console import log
from deepspeech_tf.data.audio import reading
from deepspeech_tf.data.audio.bandwidth import BandwidthMeter, narrow_band_notice
from deepspeech_tf.data.audio.pauses import LONGEST_S, PauseSplitter, Piece
from deepspeech_tf.decoding.base import Decoder
from deepspeech_tf.decoding.build import build_decoder
from deepspeech_tf.devices import runtime
from deepspeech_tf.devices.memory import out_of_memory_explained
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference.transcript import Transcript, Word, group_into_words, separator
from deepspeech_tf.inference.utterances import Utterance, can_stream, utterance_maker
from deepspeech_tf.models.build import build_model

_SPLIT_ADVICE = "Models trained on sentences often do better with --split_at_pauses."
_LOWEST_RATE, _HIGHEST_RATE = 1000, 768_000


def transcriber_for(config: Config, split_at_pauses: bool) -> "Transcriber":
    """Choose the device, and load the model and the decoder that the options name."""
    devices = runtime.start(config.devices, one_device=True)
    spec, weights = load_for_use(config)
    decoder = build_decoder(config.decoding, spec.alphabet)
    log.info("Transcribing with %s.", decoder.description)
    precision = transcribing_precision(spec, devices)
    with out_of_memory_explained():
        return Transcriber(spec, weights, decoder, devices.strategy, split_at_pauses, precision)


def transcribing_precision(spec: ModelSpec, devices: runtime.Runtime) -> str:
    """A streamed state would be rounded after each chunk, so that the text would depend on the chunks."""
    if not can_stream(spec):
        return devices.precision_for(spec.family)
    options = devices.options
    typed_mixed = options.automatic_mixed_precision and not console.is_recipe_flag("automatic_mixed_precision")
    if typed_mixed or options.precision not in ("", "float32"):
        flag = "--precision" if options.precision else "--automatic_mixed_precision"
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
            self.network = build_model(spec, weights, precision=precision)
        self._spec = spec
        self.sample_rate = spec.features.audio_sample_rate
        self.can_stream = can_stream(spec)
        self._new_utterance = utterance_maker(self.network, spec, decoder, device)
        self._split_at_pauses = split_at_pauses
        self._warn_once = functools.cache(log.warning)

    def features(self, samples: np.ndarray) -> np.ndarray:
        """samples [samples], at `sample_rate` -> float32 [frames, size], as `network` takes them."""
        return self._spec.extractor(reading.from_array(samples))

    def stream(self, sample_rate: int | None = None) -> "Stream":
        """For audio that arrives in chunks at `sample_rate`, by default the model's own."""
        if not self.can_stream:
            self._warn_once("This model cannot stream, so text comes only at pauses or at the end.")
        return self._stream("The stream", sample_rate)

    def transcribe(self, path: str | Path | BinaryIO | np.ndarray, sample_rate: int | None = None) -> Transcript:
        """A recording of any length: a file's path, an open binary file, or an array as `Stream.feed` takes it.

        `sample_rate` is an array's, by default the model's own. A file knows its rate.
        """
        if isinstance(path, np.ndarray):
            stream = self._stream("The array", sample_rate)
            stream.feed(path)
            return stream.finish()
        name = _file_name(path)
        if sample_rate is not None:
            raise UserError(f"sample_rate is for arrays, and {name} is a file, which gives its own rate. Leave it out.")
        stream = self._stream(name)
        blocks = reading.stream_audio(path, self.sample_rate, name)
        try:
            for block in console.progress(blocks, f"Transcribing {name}", unit=f"blocks of {reading.BLOCK_S} s"):
                stream.feed_converted(block)
        except reading.EndsEarly as error:
            log.warning("%s Only the %.1f s that could be read are transcribed.", error, stream.duration_s)
        return stream.finish()

    def _stream(self, name: str, sample_rate: int | None = None) -> "Stream":
        rate = self.sample_rate if sample_rate is None else sample_rate
        if not (isinstance(rate, numbers.Real) and _LOWEST_RATE <= rate <= _HIGHEST_RATE):
            raise UserError(f"sample_rate must be in Hz, from {_LOWEST_RATE} to {_HIGHEST_RATE}, not {rate!r}.")
        on_long = functools.partial(self._warn_of_long_utterance, name)
        return Stream(name, rate, self._spec, self._new_utterance, self._split_at_pauses, on_long)

    def _warn_of_long_utterance(self, name: str) -> None:
        if self.can_stream and self._split_at_pauses:
            return
        cut = f", and this model cannot stream, so it is cut at its quietest moments into parts of up to {LONGEST_S} s"
        notice = f"{name} is long{'' if self.can_stream else cut}."
        self._warn_once(notice if self._split_at_pauses else f"{notice} {_SPLIT_ADVICE}")


def _file_name(file: object) -> str:
    """For messages. Raises UserError if `file` is neither a path nor an open binary file."""
    if isinstance(file, str | os.PathLike):
        return os.fsdecode(file)
    if isinstance(file, io.TextIOBase):
        raise UserError('The audio file is open as text. Open it with mode "rb".')
    if not hasattr(file, "read"):
        raise UserError(
            f"transcribe() takes a path, an open binary file or a NumPy array, not {type(file).__name__}. "
            "Wrap a file's bytes in io.BytesIO, and samples in numpy.asarray."
        )
    if getattr(file, "closed", False):
        raise UserError("The audio file is closed. Transcribe it while it is open, or pass its path.")
    return str(getattr(file, "name", "The audio file"))


class Stream:
    """Feed it chunks of any size. The final text is that of the same audio as one file.

    The network starts afresh after each pause and never hears it, since it would emit stray letters there.
    """

    def __init__(
        self,
        name: str,
        rate: int,
        spec: ModelSpec,
        new_utterance: Callable[[int], Utterance],
        split_at_pauses: bool,
        on_long_utterance: Callable[[], None],
    ) -> None:
        self._name, self._spec, self._rate = name, spec, spec.features.audio_sample_rate
        self._new_utterance, self._on_long_utterance = new_utterance, on_long_utterance
        self._resampler = soxr.ResampleStream(rate, self._rate, 1) if rate != self._rate else None
        self._splitter = PauseSplitter(self._rate, short_pauses=split_at_pauses)
        self._bandwidth = BandwidthMeter(self._rate)
        self._samples_seen = 0
        self._utterance = new_utterance(0)
        self._text = ""  # of the finished utterances
        self._characters: list[Word] = []  # the same, with times
        self._result: Transcript | None = None

    @property
    def duration_s(self) -> float:
        return self._samples_seen / self._rate

    def feed(self, chunk: np.ndarray) -> None:
        """`chunk` is [samples] or [samples, channels], of int16 or of floats from -1 to 1."""
        if self._result is not None:
            raise UserError("This stream has finished. Start another with stream().")
        samples = reading.from_array(chunk)
        self.feed_converted(self._resampler.resample_chunk(samples) if self._resampler else samples)

    def feed_converted(self, samples: np.ndarray) -> None:
        """Mono float32 at the model's rate and scale, as `reading` gives it."""
        block_size = reading.BLOCK_S * self._rate
        for start in range(0, len(samples), block_size):
            self._recognize(self._splitter.feed(samples[start : start + block_size]))
        self._samples_seen += len(samples)
        if self._splitter.in_pause:
            self._next_utterance(self._utterance.end)

    def partial(self) -> str:
        """The text so far. If the model can stream, it trails speech by the network's context, 0.2 s by default."""
        latest = self._utterance.text()
        return self._text + separator(self._text, latest, self._spec.alphabet) + latest

    def finish(self) -> Transcript:
        if self._result is None:
            if self._resampler:
                self.feed_converted(self._resampler.resample_chunk(np.zeros(0, np.float32), last=True))
            self._recognize(self._splitter.finish())
            self._next_utterance(self._samples_seen)
            self._warn_of_narrow_band()
            words = group_into_words(self._characters, self._spec.alphabet)
            self._result = Transcript(self._text, words, self.duration_s)
        return self._result

    def _recognize(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if piece.start != self._utterance.end:
                self._next_utterance(piece.start)
            self._bandwidth.add(piece.samples)
            self._utterance.feed(piece.samples)
            if self._utterance.end - self._utterance.start > LONGEST_S * self._rate:
                self._on_long_utterance()
            while (rest := self._utterance.overflow()) is not None:
                self._next_utterance(self._utterance.end)
                self._utterance.feed(rest)

    def _next_utterance(self, start: int) -> None:
        """Finish the current utterance, and begin one at sample `start`."""
        if start == self._utterance.start:
            return
        characters, text = self._utterance.finish(), self._utterance.text()
        if text:
            space = separator(self._text, text, self._spec.alphabet)
            self._text = unicodedata.normalize("NFC", self._text + space + text)
            self._characters += [Word(space, 0, 0), *characters] if space else characters
        self._utterance = self._new_utterance(start)

    def _warn_of_narrow_band(self) -> None:
        trained_hz = self._spec.trained_on.bandwidth_hz
        notice = narrow_band_notice(self._name, self._bandwidth.hz, trained_hz or self._rate / 2)
        if notice and not trained_hz:
            notice += " (This model has no record of its training audio, so the full band of its rate is assumed.)"
        if notice:
            log.warning("%s", notice)
