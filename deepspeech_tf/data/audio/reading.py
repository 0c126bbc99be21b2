"""Audio and video files -> mono float32 samples at the model's rate. The format is recognised by content."""

import contextlib
import hashlib
import io
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
import soxr

from deepspeech_tf import stalls
from deepspeech_tf.data.audio import containers, decoding, segments
from deepspeech_tf.data.audio.containers import Incomplete, Unusable
from deepspeech_tf.data.audio.decoding import BLOCK_S as BLOCK_S
from deepspeech_tf.data.audio.decoding import OPUS_RATES as OPUS_RATES
from deepspeech_tf.data.audio.decoding import TRAINING_SCALE as TRAINING_SCALE
from deepspeech_tf.data.audio.decoding import Block
from deepspeech_tf.errors import UserError

Source = str | Path | bytes | BinaryIO  # a path, a file's content, or an open file

VERSION = 3  # of the reader. Raise it when any file is read differently, or newly refused: caches then renew.
MAX_CLIP_S = 600
_MAX_CHANNELS = 32
_LOUDEST_FLOAT = 8.0  # lossy decoders overshoot 1 a little
_OTHER_CONTENT = {
    b"<": "it is a web page, not audio: download it again",
    b"version https://git-lfs": "it is a Git LFS pointer, not audio: run git lfs pull",
    b"PK\x03\x04": "it is a zip archive, not audio: unpack it",
    b"#EXTM3U": "it is a playlist, not audio: name the recordings themselves",
}


class AudioError(UserError):
    """Audio that cannot be used. `kind` is "missing", "empty", "broken" or "too long"."""

    def __init__(self, name: str, kind: str, cause: str) -> None:
        super().__init__(f"{name}: {cause}.")
        self.kind = kind
        self.cause = cause


class EndsEarly(AudioError):
    """Part of the recording is lost. `stream_audio` raises it only after it has yielded all that is there."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, "broken", cause)


@dataclass(frozen=True)
class Clip:
    samples: np.ndarray  # float32 [samples], at the rate that was asked for
    blocks: Sequence[Block]  # the same at the file's own rate
    missing_s: float = 0.0  # that its header promises beyond its end: too little to refuse it

    @property
    def file_rate(self) -> int:
        return self.blocks[0].rate

    @property
    def file_channels(self) -> int:
        return self.blocks[0].channels

    @property
    def content_id(self) -> int:
        """64 bits that are equal for copies, links and lossless conversions of the same audio."""
        digest = hashlib.sha1(usedforsecurity=False)
        for block in self.blocks:
            digest.update(block.samples.tobytes())
        return int.from_bytes(digest.digest()[:8])


def too_long(name: str) -> AudioError:
    return AudioError(name, "too long", f"it is over {MAX_CLIP_S} s long: list parts of it, with start and end columns")


def stream_audio(source: Source, rate: int, name: str | None = None) -> Iterator[np.ndarray]:
    """A file of any length, about `BLOCK_S` at a time."""
    name = name or _name_of(source)
    with _opened(source, name) as file:
        yield from _resampled(_whole(file, name, []), rate)


def duration_s(path: str | os.PathLike[str]) -> float | None:
    """As the headers give it or FFmpeg guesses it. Else None, as for a pipe, which can be read only once."""
    if not os.path.isfile(path):
        return None
    microseconds = 0
    with contextlib.suppress(AudioError), _opened(os.fspath(path), "") as file:
        for part in containers.find_parts(file):
            with contextlib.closing(decoding.Recording(file, part)) as recording:
                microseconds += max(0, recording.container.duration or 0)
    return microseconds / av.time_base or None


def read_audio(source: Source, rate: int, name: str | None = None) -> Clip:
    """A whole clip. `name` is for messages."""
    name = name or _name_of(source)
    with stalls.reading(name), _opened(source, name) as file:
        missing_s: list[float] = []
        plain = decoding.read_plain_clip(file, MAX_CLIP_S)
        blocks = [plain] if plain else _within_limit(_whole(file, name, missing_s, MAX_CLIP_S), name)
    return _clip(blocks, rate, sum(missing_s))


def read_segment(path: str, start_s: float, end_s: float | None, rate: int, name: str) -> Clip:
    """The same samples as if that stretch had been cut out into a file of its own."""
    if end_s is not None and end_s - start_s > MAX_CLIP_S:
        raise AudioError(name, "too long", f"it is over {MAX_CLIP_S} s long: give start and end in seconds")
    with stalls.reading(name), _opened(path, name) as file:
        if isinstance(file, io.BytesIO):
            raise Unusable("it is a pipe, and a segment needs a file")
        return _clip(_within_limit(segments.read_segment(file, start_s, end_s), name), rate)


def read_opus_packets(
    packets: Iterable[bytes], opus_rate: int, channels: int, length: int, rate: int, name: str
) -> Clip:
    """The first `length` samples of bare packets. The codec's delay is left in, as DeepSpeech leaves it."""
    decoder = av.CodecContext.create("opus", "r")
    decoder.layout = "mono" if channels == 1 else "stereo"
    try:
        frames = [frame for packet in [*map(av.Packet, packets), None] for frame in decoder.decode(packet)]
        samples = [block.samples for block in decoding.blocks_of(frames, opus_rate)]
    except (av.FFmpegError, Unusable):
        raise AudioError(name, "broken", "its Opus packets are damaged") from None
    if sum(map(len, samples)) < length:
        raise AudioError(name, "broken", "its Opus packets end before the length in its header")
    return _clip([Block(np.concatenate(samples)[:length], opus_rate, channels)], rate)


def require_audio(path: str) -> None:
    """Fail now if the file is missing or not audio. A pipe is left alone, as it can be read only once."""
    if os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path):
        with _opened(path, path) as file:
            decoding.Recording(file, containers.find_parts(file)[0]).close()


def from_array(chunk: np.ndarray) -> np.ndarray:
    """int16 or float [samples] or [samples, channels] -> mono float32, scaled and mixed as a file would be."""
    chunk = np.asarray(chunk)
    if chunk.ndim not in (1, 2) or not (chunk.dtype == np.int16 or chunk.dtype.kind == "f"):
        raise UserError(
            f"Audio must be int16 or float, [samples] or [samples, channels], not {chunk.dtype} "
            f'{list(chunk.shape)}. For raw 16-bit bytes, use numpy.frombuffer(data, "int16").'
        )
    if chunk.ndim == 2 and not 0 < chunk.shape[1] <= _MAX_CHANNELS:
        raise UserError(f"Audio of shape {list(chunk.shape)} is not [samples, channels]. Transpose it.")
    samples = chunk.astype(np.float32) / (32768 if chunk.dtype == np.int16 else 1)
    if not (np.abs(samples) <= _LOUDEST_FLOAT).all():
        raise UserError("Float audio must lie from -1 to 1. Pass 16-bit values as int16, and remove any NaN.")
    return decoding.mix(np.ascontiguousarray(np.atleast_2d(samples.T)))


def _name_of(source: Source) -> str:
    return str(source if isinstance(source, str | Path) else getattr(source, "name", "the audio"))


@contextlib.contextmanager
def _opened(source: Source, name: str) -> Iterator[BinaryIO]:
    """A file that can seek. Whatever goes wrong while it is open becomes an `AudioError`."""
    with contextlib.ExitStack() as closing:
        try:
            if isinstance(source, str | Path):
                source = closing.enter_context(open(source, "rb"))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise AudioError(name, "missing", "there is no such file") from None
        except OSError as error:
            raise AudioError(name, "broken", f"it cannot be opened ({error.strerror})") from None
        head = b""
        try:
            if not isinstance(source, bytes) and not (source.seekable() and source.tell() == 0):
                source = source.read()
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            if not (head := file.read(64)):
                raise AudioError(name, "empty", "the file is empty")
            yield file
        except Incomplete as error:
            raise EndsEarly(name, str(error)) from None
        except Unusable as error:
            known = (cause for start, cause in _OTHER_CONTENT.items() if head.lstrip().startswith(start))
            raise AudioError(name, "broken", next(known, str(error))) from None
        except (OSError, av.FFmpegError) as error:
            raise AudioError(name, "broken", f"it cannot be read ({error.strerror})") from None


def _whole(file: BinaryIO, name: str, missing_s: list[float], longest_s: float = math.inf) -> Iterator[Block]:
    """Every part of the file, even after one that is broken. Appends to `missing_s` what each lacks."""
    fault, has_samples = None, False
    for part in containers.find_parts(file):
        try:
            with contextlib.closing(decoding.Recording(file, part)) as recording:
                for block in recording.read_to_end():
                    if recording.promised_s > longest_s:
                        raise too_long(name)
                    has_samples = True
                    yield block
                missing_s.append(recording.missing_s)
        except Unusable as error:
            fault = fault or error
    if fault:
        raise (Incomplete if has_samples else Unusable)(str(fault))
    if not has_samples:
        raise AudioError(name, "empty", "it holds no samples")


def _within_limit(blocks: Iterable[Block], name: str) -> list[Block]:
    kept, length_s = [], 0.0
    for block in blocks:
        kept.append(block)
        length_s += len(block.samples) / block.rate
        if length_s > MAX_CLIP_S + 1e-6:
            raise too_long(name)
    if not kept:
        raise AudioError(name, "empty", "it holds no samples")
    return kept


def _clip(blocks: Sequence[Block], rate: int, missing_s: float = 0.0) -> Clip:
    return Clip(np.concatenate(list(_resampled(blocks, rate))), blocks, missing_s)


def _resampled(blocks: Iterable[Block], rate: int) -> Iterator[np.ndarray]:
    for file_rate, run in itertools.groupby(blocks, lambda block: block.rate):
        if file_rate == rate:
            yield from (block.samples for block in run)
            continue
        resampler, nothing = soxr.ResampleStream(file_rate, rate, 1), np.zeros(0, np.float32)
        try:
            yield from (resampler.resample_chunk(block.samples) for block in run)
        except Incomplete:
            yield resampler.resample_chunk(nothing, last=True)
            raise
        yield resampler.resample_chunk(nothing, last=True)
