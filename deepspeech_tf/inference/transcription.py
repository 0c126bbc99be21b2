"""Audio -> text, a piece at a time, so that any length fits in memory."""

import functools
import io
import itertools
import math
import numbers
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soxr

from deepspeech_tf import console
from deepspeech_tf.checkpoints.stored import ModelSpec
from deepspeech_tf.console import log
from deepspeech_tf.data.audio import reading
from deepspeech_tf.data.audio.bandwidth import BandwidthMeter, narrow_band_notice
from deepspeech_tf.data.audio.pauses import SHORT_PAUSE_S, ClipShape, Piece, Splitter, speech_pieces
from deepspeech_tf.decoding.base import Decoder, Search
from deepspeech_tf.errors import UserError
from deepspeech_tf.inference.confidence import Confidence
from deepspeech_tf.inference.logits import GrowingPiece, PieceLogits, Runner
from deepspeech_tf.inference.transcript import Transcript, Utterance, group_into_words, joined, timed_characters

Audio = str | Path | BinaryIO | np.ndarray

_LOWEST_RATE, _HIGHEST_RATE = 1000, 768_000


class Transcriber:
    """A loaded model. `deepspeech_tf.api.load_model` makes one."""

    def __init__(
        self, runner: Runner, decoder: Decoder, split_at_pauses: bool = False, rater: Confidence | None = None
    ) -> None:
        spec = runner.spec
        self.runner, self.spec, self.decoder, self.rater = runner, spec, decoder, rater or Confidence(decoder)
        self.sample_rate, self.can_stream = spec.features.audio_sample_rate, runner.can_stream
        self.frame_s = spec.extractor.hop_samples * spec.family.output_stride / self.sample_rate
        self.shape = ClipShape.of(spec.trained_on.clip_shape)
        if split_at_pauses:
            self.shape = self.shape._replace(pause_s=min(self.shape.pause_s, SHORT_PAUSE_S))
        self._warn_once = functools.cache(log.warning)

    @property
    def network(self) -> Any:
        """The `keras.Model`, which an export lacks."""
        return self.runner.network

    def features(self, samples: np.ndarray) -> np.ndarray:
        """samples [samples], at `sample_rate` -> float32 [frames, size], as `network` takes them."""
        return self.spec.extractor(reading.from_array(samples))

    def stream(self, sample_rate: int | None = None) -> "Stream":
        """For audio that arrives in chunks at `sample_rate`, by default the model's own."""
        if not self.can_stream:
            self._warn_once("This model cannot stream, so text comes only at pauses or at the end.")
        return Stream(self, _Converter(sample_rate, self.sample_rate))

    def transcribe(self, path: Audio, sample_rate: int | None = None) -> Transcript:
        """A recording of any length: a file's path, an open binary file, or an array as `Stream.feed` takes it.

        `sample_rate` is an array's, by default the model's own. A file knows its rate.
        """
        recording = _Recording(self, path, sample_rate)
        utterances = [self.utterance(piece) for piece in self.runner.logits(recording.pieces(), recording.reach)]
        return self.transcript(utterances, recording.duration_s)

    def pieces(self, path: Audio) -> Iterator[Piece]:
        """The speech of a recording, cut as `transcribe` cuts it."""
        recording = _Recording(self, path)
        for piece in recording.pieces():
            yield piece
            recording.reach(piece.end)

    def logits(self, path: Audio) -> Iterator[PieceLogits]:
        """Of each of those pieces. Its frames are `frame_s` apart."""
        recording = _Recording(self, path)
        return self.runner.logits(recording.pieces(), recording.reach)

    def utterance(self, piece: PieceLogits) -> Utterance:
        search, alphabet = self.decoder.start(), self.spec.alphabet
        search.feed(piece.logits)
        best = search.best()
        confidences = self.rater.of_labels(piece.logits, best)
        characters = timed_characters(best, confidences, alphabet, self.frame_s, piece.start_s, piece.end_s)
        start_s, end_s = round(piece.start_s, 3), round(piece.end_s, 3)
        return Utterance(self.decoder.text(best), start_s, end_s, group_into_words(characters, alphabet))

    def transcript(self, utterances: Iterable[Utterance], duration_s: float) -> Transcript:
        spoken = tuple(each for each in utterances if each.text)
        words = tuple(word for each in spoken for word in each.words)
        text = joined((each.text for each in spoken), self.spec.alphabet)
        return Transcript(text, words, duration_s, spoken, self.rater.calibrated)


class _Converter:
    """A caller's arrays -> mono float32 at the model's rate and scale."""

    def __init__(self, given_rate: int | None, model_rate: int) -> None:
        rate = model_rate if given_rate is None else given_rate
        if not (isinstance(rate, numbers.Real) and _LOWEST_RATE <= rate <= _HIGHEST_RATE):
            raise UserError(f"sample_rate must be in Hz, from {_LOWEST_RATE} to {_HIGHEST_RATE}, not {rate!r}.")
        self._resampler: Any = soxr.ResampleStream(rate, model_rate, 1) if rate != model_rate else None

    def __call__(self, chunk: np.ndarray, last: bool = False) -> np.ndarray:
        samples = reading.from_array(chunk)
        return self._resampler.resample_chunk(samples, last) if self._resampler else samples


class _Recording:
    """One pass through a file or an array, with its progress and warnings."""

    def __init__(self, model: Transcriber, audio: Audio, sample_rate: int | None = None) -> None:
        self._model, self._rate, self._num_samples = model, model.sample_rate, 0
        self._blocks: Iterable[np.ndarray]
        if isinstance(audio, np.ndarray):
            samples = _Converter(sample_rate, self._rate)(audio, last=True)
            size = reading.BLOCK_S * self._rate
            self._name, self._blocks = "The array", np.split(samples, range(size, len(samples), size))
            expected_s: float | None = len(samples) / self._rate
        else:
            self._name = name = _file_name(audio)
            if sample_rate is not None:
                raise UserError(f"sample_rate is for arrays, and {name} is a file with its own rate. Leave it out.")
            self._blocks = reading.stream_audio(audio, self._rate, name)
            expected_s = reading.duration_s(audio) if isinstance(audio, str | os.PathLike) else None
        total = math.ceil(expected_s) if expected_s else None
        self._seconds, self._shown_s = console.progress(itertools.count(), f"Transcribing {self._name}", total, "s"), 0

    def reach(self, sample: int) -> None:
        """Show the progress up to here."""
        while self._shown_s < sample // self._rate:
            self._shown_s = next(self._seconds)

    @property
    def duration_s(self) -> float:
        """Of what has been read."""
        return self._num_samples / self._rate

    def pieces(self) -> Iterator[Piece]:
        bandwidth, piece = BandwidthMeter(self._rate), None
        for piece in speech_pieces(self._read(), self._rate, self._model.shape):
            bandwidth.add(piece.samples)
            yield piece
        if piece is None:
            log.warning("%s holds no speech, only silence or steady noise.", self._name)
        _warn_of_narrow_band(self._name, bandwidth, self._model.spec)

    def _read(self) -> Iterator[np.ndarray]:
        try:
            for block in self._blocks:
                yield block
                self._num_samples += len(block)
        except reading.EndsEarly as error:
            log.warning("%s Only the %.1f s that could be read are transcribed.", error, self.duration_s)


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


def _warn_of_narrow_band(name: str, bandwidth: BandwidthMeter, spec: ModelSpec) -> None:
    trained_hz = spec.trained_on.bandwidth_hz
    notice = narrow_band_notice(name, bandwidth.hz, trained_hz or spec.features.audio_sample_rate / 2)
    if notice and not trained_hz:
        notice += " (This model has no record of its training audio, so the full band of its rate is assumed.)"
    if notice:
        log.warning("%s", notice)


class Stream:
    """Feed it chunks of any size. The final text is that of the same audio as one file."""

    def __init__(self, model: Transcriber, convert: _Converter) -> None:
        self._model, self._convert = model, convert
        self._splitter, self._bandwidth = Splitter(model.sample_rate, model.shape), BandwidthMeter(model.sample_rate)
        self._utterances: list[Utterance] = []  # of the settled pieces
        self._previews: dict[tuple[int, int], Utterance] = {}  # of later ones, by their start and end
        self._growing: tuple[GrowingPiece, Search] | None = None
        self._result: Transcript | None = None

    @property
    def duration_s(self) -> float:
        return self._splitter.num_samples / self._model.sample_rate

    def feed(self, chunk: np.ndarray) -> None:
        """`chunk` is [samples] or [samples, channels], of int16 or of floats from -1 to 1."""
        if self._result is not None:
            raise UserError("This stream has finished. Start another with stream().")
        self._settle(self._splitter.feed(self._convert(chunk)))

    def partial(self) -> str:
        """The text so far. If the model can stream, it trails speech by the network's context, 0.2 s by default."""
        if self._result is not None:
            return self._result.text
        pieces, latest = self._splitter.rest(), ""
        if pieces and not self._splitter.in_pause:
            latest = self._growing_text(pieces.pop())
        previews = self._recognized(pieces)
        self._previews = {(piece.start, piece.end): each for piece, each in zip(pieces, previews, strict=True)}
        return joined([*(each.text for each in self._utterances + previews), latest], self._model.spec.alphabet)

    def finish(self) -> Transcript:
        if self._result is None:
            last = self._splitter.feed(self._convert(np.zeros(0, np.float32), last=True))
            self._settle(last + self._splitter.rest())
            _warn_of_narrow_band("The stream", self._bandwidth, self._model.spec)
            self._result = self._model.transcript(self._utterances, self.duration_s)
        return self._result

    def _settle(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self._bandwidth.add(piece.samples)
        self._utterances += self._recognized(pieces)

    def _recognized(self, pieces: list[Piece]) -> list[Utterance]:
        new = self._model.runner.logits(piece for piece in pieces if (piece.start, piece.end) not in self._previews)
        return [self._previews.get((piece.start, piece.end)) or self._model.utterance(next(new)) for piece in pieces]

    def _growing_text(self, piece: Piece) -> str:
        if not self._model.can_stream:
            return ""
        if self._growing is None or self._growing[0].start != piece.start:
            self._growing = GrowingPiece(self._model.runner, piece.start), self._model.decoder.start()
        growing, search = self._growing
        if len(logits := growing.new_logits(piece.samples)):
            search.feed(logits)
        return self._model.decoder.text(search.best())
