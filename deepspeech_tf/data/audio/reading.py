"""Audio files -> mono float32 samples at the model's rate. The format is recognised by content."""

import contextlib
import hashlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile
import soxr

from deepspeech_tf import stalls
from deepspeech_tf.data.audio import headers
from deepspeech_tf.errors import UserError

# DeepSpeech trains on 16-bit samples divided by 32767; libsndfile divides by 32768.
TRAINING_SCALE = np.float32(32768 / 32767)
OPUS_RATES = (8000, 12000, 16000, 24000, 48000)
MAX_CLIP_S = 600
BLOCK_S = 10
_MIN_RATE, _MAX_RATE = 1000, 768_000
_MAX_CHANNELS = 32
_LOUDEST_FLOAT = 8.0  # lossy decoders overshoot 1 a little
_UNSCALED_FLOAT = 100.0  # no mix of clips is this loud, and all but silence is if its scale is 32768
_CANCELLED_POWER = 0.01
_OTHER_CONTENT = {
    b"<": "it is a web page, not audio: download it again",
    b"version https://git-lfs": "it is a Git LFS pointer, not audio: run git lfs pull",
    b"PK\x03\x04": "it is a zip archive, not audio: unpack it",
    b"\x1a\x45\xdf\xa3": "it is WebM or Matroska: convert it to WAV or FLAC, with ffmpeg for one",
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
    file_rate: int
    file_channels: int

    @property
    def content_id(self) -> int:
        """64 bits that are equal for copies, links and lossless conversions of the same audio."""
        return int.from_bytes(hashlib.sha1(self.samples.tobytes()).digest()[:8])


def _unreadable(head: bytes, error: Exception) -> str:
    for start, cause in _OTHER_CONTENT.items():
        if head.lstrip().startswith(start):
            return cause
    if head[4:8] == b"ftyp":
        return "it is MP4 or M4A: convert it to WAV or FLAC, with ffmpeg for one"
    reason = str(getattr(error, "error_string", error)).rstrip(".")
    return f"it is not readable WAV, FLAC, MP3, Vorbis or Opus ({reason})"


class _Sound(soundfile.SoundFile):
    length_is_known = True

    def seekable(self) -> bool:
        """Otherwise soundfile seeks after every read, which fails in a FLAC whose header has no length."""
        return False


@contextlib.contextmanager
def _opened(source: str | Path | bytes | BinaryIO, name: str) -> Iterator[_Sound]:
    if not isinstance(source, str | Path | bytes):
        source = source.read()
    try:
        file: BinaryIO = io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")  # noqa: SIM115
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise AudioError(name, "missing", "there is no such file") from None
    except OSError as error:
        raise AudioError(name, "broken", f"it cannot be opened ({error.strerror})") from None
    with file:
        content = file if file.seekable() else io.BytesIO(file.read())
        head = content.read(64)
        if not head:
            raise AudioError(name, "empty", "the file is empty")
        try:
            amended = headers.amended(content)
            content.seek(0)
            # A descriptor lets libsndfile read without calling back into Python, and hides the extension.
            target: object = amended or content
            if not amended and not isinstance(content, io.BytesIO):
                os.lseek(content.fileno(), 0, os.SEEK_SET)
                target = os.dup(content.fileno())
            with _Sound(target) as sound:
                if not _MIN_RATE <= sound.samplerate <= _MAX_RATE:
                    raise AudioError(name, "broken", f"its header gives a rate of {sound.samplerate} Hz")
                if sound.format != "WAV":
                    headers.require_no_cut_in_log(sound.extra_info)
                sound.length_is_known = sound.frames < 2**62 and not (amended and sound.format == "MP3")
                yield sound
        except headers.WrongLength as error:
            raise AudioError(name, "broken", str(error)) from None
        except soundfile.SoundFileError as error:
            raise AudioError(name, "broken", _unreadable(head, error)) from None


def _blocks(sound: _Sound, name: str, rate: int) -> Iterator[np.ndarray]:
    resampler = soxr.ResampleStream(sound.samplerate, rate, 1) if sound.samplerate != rate else None
    block_frames = max(1, min(sound.frames, BLOCK_S * min(sound.samplerate, 48000) // sound.channels))
    total, power, mono_power = 0, 0.0, 0.0
    while len(block := sound.read(block_frames, dtype="float32", always_2d=True)):
        total += len(block)
        if not sound.subtype.startswith("PCM"):
            _require_sane_floats(block, name)
        mono = _mono(block)
        if sound.channels > 1:
            power += float(np.square(block).sum()) / sound.channels
            mono_power += float(np.square(mono).sum())
        yield resampler.resample_chunk(mono) if resampler else mono
    if not total:
        raise AudioError(name, "empty", "it holds no samples")
    if mono_power < _CANCELLED_POWER * power:
        raise AudioError(name, "broken", "its channels cancel out when mixed, as one is inverted: keep only one")
    # Encoders differ in how they count an MP3's frames, so only a large shortfall proves anything.
    if sound.length_is_known and total < sound.frames * (0.8 if sound.format == "MP3" else 1):
        raise AudioError(name, "broken", f"it is cut short, with {total:,} of {sound.frames:,} samples")
    if resampler:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _require_sane_floats(block: np.ndarray, name: str) -> None:
    peak = np.abs(block).max()
    if not np.isfinite(peak):
        raise AudioError(name, "broken", "it holds samples that are not numbers")
    if peak > _UNSCALED_FLOAT:
        raise AudioError(name, "broken", f"its float samples reach {peak:g}: scale them to lie from -1 to 1")


def too_long(name: str) -> AudioError:
    return AudioError(name, "too long", f"it is over {MAX_CLIP_S} s long: cut it into shorter clips")


def stream_audio(source: str | Path | bytes | BinaryIO, rate: int, name: str | None = None) -> Iterator[np.ndarray]:
    """A file of any length, a few seconds at a time."""
    name = name or str(getattr(source, "name", "the audio") if hasattr(source, "read") else source)
    with _opened(source, name) as sound:
        yield from _blocks(sound, name, rate)


def read_audio(source: str | Path | bytes, rate: int, name: str | None = None) -> Clip:
    """A whole clip, from a path or from the bytes of a file. `name` is for messages."""
    name = name or str(source)
    with stalls.reading(name), _opened(source, name) as sound:
        if sound.length_is_known and sound.frames > MAX_CLIP_S * sound.samplerate:
            raise too_long(name)
        blocks, length = [], 0
        for block in _blocks(sound, name, rate):
            blocks.append(block)
            length += len(block)
            if length > MAX_CLIP_S * rate:
                raise too_long(name)
        return Clip(np.concatenate(blocks), sound.samplerate, sound.channels)


def from_array(chunk: np.ndarray) -> np.ndarray:
    """int16 or float [samples] or [samples, channels] -> mono float32, scaled as a file would be."""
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
    return _mono(samples) if samples.ndim == 2 else samples * TRAINING_SCALE


def _mono(block: np.ndarray) -> np.ndarray:
    return (block[:, 0] if block.shape[1] == 1 else block.mean(axis=1)) * TRAINING_SCALE


def require_audio(path: str) -> None:
    """Fail now if the file is missing or not audio. A pipe is left alone, as it can be read only once."""
    if os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path):
        with _opened(path, path):
            pass
