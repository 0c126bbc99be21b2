"""One recording -> blocks of mono samples at its own rate, through PyAV or, for the plainest clips, libsndfile."""

import hashlib
import io
import math
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
import soundfile

from deepspeech_tf.data.audio import containers
from deepspeech_tf.data.audio.containers import Incomplete, Unusable

# DeepSpeech trains on 16-bit samples divided by 32767; decoders divide by 32768.
TRAINING_SCALE = np.float32(32768 / 32767)
OPUS_RATES = (8000, 12000, 16000, 24000, 48000)
BLOCK_S = 10
TOLERATED_LOSS_S = 0.1  # too little to hold a word
_MIN_RATE, _MAX_RATE = 1000, 768_000
_MOST_VALUES_IN_A_BLOCK = 1 << 20
_UNSCALED_FLOAT = 100.0  # no mix of clips is this loud, and all but silence is if its scale is 32768
_BURST = 4.0  # far beyond what a lossy codec overshoots
_OPPOSED = -0.5  # the correlation below which two channels cancel
_MP3_PADDING_FRAMES = 4  # at most, which a header counts and a decoder trims
_OPTIONS = {
    # No playlist or script is among these formats, and with no protocol nothing can open another file or a host.
    "format_whitelist": "wav,w64,aiff,au,caf,nistsphere,voc,ircam,avr,pvf,iff,sds,wve,epaf,flac,wv,ape,tta,ogg,mp3,"
    "aac,loas,ac3,eac3,amr,dss,qcp,oma,mov,matroska,avi,asf,flv,mpeg,mpegts,mxf,dv,rm",
    "protocol_whitelist": "none",
    # FFmpeg searches a WAV's first packets for other formats, which by default takes ten times as long as reading it.
    "max_probe_packets": "1",
    "max_size": "4096",
}
_PCM_FILES = ("wav", "w64", "aiff", "au", "caf", "nistsphere", "ircam")
# Other formats have no length in their header, and FFmpeg gives a guess.
_WITH_EXACT_DURATION = ("flac", "ogg", "wv", *_PCM_FILES)
_FLAC_OR_MONO_WAV = re.compile(rb"(?s)fLaC.{22}(?P<md5>.{16})|RIFF....WAVEfmt ....\x01\0\x01\0.{8}\x02\0")


class Block(NamedTuple):
    samples: np.ndarray  # float32 [samples], mono
    rate: int
    channels: int  # before mixing


def read_plain_clip(file: BinaryIO, longest_s: float) -> Block | None:
    """An intact WAV or FLAC of 16-bit mono, as corpora hold. None for any other file: `Recording` reads or explains it.

    FFmpeg gives the same samples, but takes longer to open such a clip than libsndfile takes to read it.
    """
    size, header = file.seek(0, os.SEEK_END), _FLAC_OR_MONO_WAV.match(containers.read_at(file, 0, 42))
    if not header or size > 2 * _MOST_VALUES_IN_A_BLOCK:
        return None
    content = io.BytesIO(containers.read_at(file, 0, size))
    if containers.find_parts(content) != [containers.Part(0, size)]:
        return None
    content.seek(0)
    try:
        with soundfile.SoundFile(content) as sound:
            rate, length = sound.samplerate, sound.frames
            if (sound.channels, sound.subtype) != (1, "PCM_16") or not _MIN_RATE <= rate <= _MAX_RATE:
                return None
            if not 0 < length <= min(longest_s * rate, _MOST_VALUES_IN_A_BLOCK):
                return None
            values = sound.read(dtype="int16")
    except soundfile.SoundFileError:
        return None
    # libsndfile stops where the header says, and an encoder that wrote to a pipe could only guess the length.
    if len(values) < length or (header["md5"] and header["md5"] != hashlib.md5(values, usedforsecurity=False).digest()):
        return None
    return Block(values * (TRAINING_SCALE / 32768), rate, 1)


class _Window:
    """Some bytes of a file, as a file. It has no name, so FFmpeg goes by the content alone."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self._start, self._size, self._position = file, start, end - start, 0

    def read(self, size: int) -> bytes:
        size = min(size, self._size - self._position)
        content = containers.read_at(self._file, self._start + self._position, size) if size > 0 else b""
        self._position += len(content)
        return content

    def seek(self, offset: int, whence: int) -> int:
        self._position = max(0, offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence])
        return self._position

    def tell(self) -> int:
        return self._position


class Recording:
    """The main audio stream of one part of a file."""

    def __init__(self, file: BinaryIO, part: containers.Part) -> None:
        self.file, self.part = file, part
        options = _OPTIONS | {"ignore_length": str(int(part.ignore_length))}
        window: Any = _Window(file, part.start, part.end)
        try:
            self.container = av.open(window, "r", container_options=options, metadata_errors="ignore")
        except av.FFmpegError:
            raise Unusable(
                "it is cut short" if part.is_torn else "it is not audio or video in a known format"
            ) from None
        self.format = self.container.format.name.partition(",")[0]
        self.stream: Any = self.container.streams.best("audio")
        if self.stream is None:
            raise Unusable("it has no sound track")
        if self.stream.codec_context is None:
            raise Unusable("its codec is unknown: convert it to WAV with the program that made it")
        for other in self.container.streams:
            if other is not self.stream:
                other.discard = av.stream.Discard.all
        self.decoder = self.stream.codec_context
        self.codec = self.decoder.codec.canonical_name
        self.is_pcm_file = self.format in _PCM_FILES and self.codec.startswith("pcm")
        if self.codec == "flac":
            self.decoder.options = {"err_detect": "crccheck+explode"}
        self.lost_s = 0.0  # of packets that could not be decoded
        self.missing_s = 0.0  # a tolerated loss, known once `read_to_end` is done
        self._is_torn = part.is_torn
        self._num_packets, self._xing_frames, self._frame_s = 0, 0, 0.0

    @property
    def opus_rate(self) -> int:
        """The rate that an Opus stream was made from, or 0 for another codec."""
        if self.codec != "opus":
            return 0
        stated = int.from_bytes((self.decoder.extradata or b"")[12:16], "little") or OPUS_RATES[-1]
        return next((rate for rate in OPUS_RATES if rate >= stated), OPUS_RATES[-1])

    def packets(self) -> Iterator[av.Packet]:
        is_mp3 = self.format == "mp3"
        try:
            for packet in self.container.demux(self.stream):
                # Where MP3 files were joined, their tags come as a packet.
                if packet.size and not (is_mp3 and memoryview(packet)[0] != 0xFF):
                    if not self._num_packets and is_mp3:
                        self._xing_frames = containers.xing_frames(self.file, packet.pos or 0)
                        self._frame_s = float((packet.duration or 0) * self.stream.time_base)
                    self._num_packets += 1
                    yield packet
        except (av.FFmpegError, IndexError):  # the second is PyAV's, for a stream that appears midway
            self._is_torn = True

    def reset_decoder(self) -> None:
        """After a seek into the middle, where nothing is to be trimmed as a file's start is."""
        if self.codec in ("aac", "opus"):  # a used one keeps some state, which would change the samples a little
            used, self.decoder = self.decoder, av.CodecContext.create(self.codec, "r")
            self.decoder.extradata = used.extradata
            self.decoder.sample_rate, self.decoder.layout = used.sample_rate, used.layout
        self.decoder.flags2 |= av.codec.context.Flags2.skip_manual

    def decode(self, packet: av.Packet | None) -> list[av.AudioFrame]:
        """None asks for what the decoder still holds."""
        try:
            return self.decoder.decode(packet)
        except av.FFmpegError:
            if packet is not None:
                self.lost_s += float((packet.duration or 0) * self.stream.time_base)
            return []

    def frames(self, packets: Iterable[av.Packet]) -> Iterator[av.AudioFrame]:
        for packet in packets:
            yield from self.decode(packet)
        yield from self.decode(None)

    def read_to_end(self) -> Iterator[Block]:
        decoded_s = 0.0
        for block in blocks_of(self.frames(self.packets()), self.opus_rate):
            decoded_s += len(block.samples) / block.rate
            yield block
        missing_s = self.shortfall_s(decoded_s)
        if missing_s == math.inf:
            raise Incomplete(f"it is cut short, and breaks off after {decoded_s:,.1f} s")
        if missing_s - self.lost_s > TOLERATED_LOSS_S:
            promised = f"{decoded_s + missing_s:,.1f} s that its header promises"
            raise Incomplete(f"it is cut short, with {decoded_s:,.1f} of the {promised}")
        self.require_undamaged()
        self.missing_s = 0.0 if self.codec == "vorbis" else missing_s  # FFmpeg may trim some ms too many of that

    def require_undamaged(self) -> None:
        if self.lost_s > TOLERATED_LOSS_S:
            raise Incomplete(f"it is damaged, and {self.lost_s:,.1f} s of it cannot be decoded")

    def shortfall_s(self, length_s: float) -> float:
        """How much more than `length_s` the file promises, once every packet is read. Infinite if nothing tells."""
        if self._is_torn:
            return math.inf
        if self.format == "mp3":  # some encoders count the header as a frame
            return max(0, self._xing_frames - 1 - self._num_packets) * self._frame_s
        return max(self.part.missing_s, self.promised_s - length_s)

    @property
    def promised_s(self) -> float:
        """The length in its header, or 0. An MP3's is known once its first packet is read."""
        if self.format == "mp3":
            return max(0, self._xing_frames - _MP3_PADDING_FRAMES) * self._frame_s
        guessed = self.format == "wav" and (self.part.ignore_length or not self.codec.startswith("pcm"))
        if guessed or self.format not in _WITH_EXACT_DURATION or not self.stream.duration:
            return 0.0
        skipped = int.from_bytes((self.decoder.extradata or b"")[10:12], "little") if self.codec == "opus" else 0
        return float((self.stream.duration - skipped) * self.stream.time_base)

    def close(self) -> None:
        self.container.close()


def blocks_of(frames: Iterable[av.AudioFrame], opus_rate: int = 0, start_s: float = 0.0) -> Iterator[Block]:
    """Opus always decodes at 48 kHz. It holds nothing above half of `opus_rate`, so every nth sample gives that rate,
    as in libopus. A resampler would dull the top band. `start_s` is the first frame's time, which says which samples.
    """
    position = round(start_s * OPUS_RATES[-1])
    for frame in _gathered(frames):
        rate, channels = frame.sample_rate, frame.layout.nb_channels
        if not _MIN_RATE <= rate <= _MAX_RATE:
            raise Unusable(f"its header gives a rate of {rate} Hz")
        values = _values(frame)
        if opus_rate:
            step = rate // opus_rate
            values, rate = _without_bursts(values[:, -position % step :: step], opus_rate), opus_rate
            position += frame.samples
        if values.size:
            yield Block(mix(_as_floats(values)), rate, channels)


def _without_bursts(values: np.ndarray, rate: int) -> np.ndarray:
    """FFmpeg's Opus decoder can overshoot ten thousand times for a few packets of a sound file. Those are muted."""
    if not values.size or np.abs(values).max() < _BURST:
        return values
    is_burst = np.convolve(np.abs(values).max(axis=0) >= _BURST, np.ones(rate // 100))[rate // 200 :] > 0
    is_burst = is_burst[: values.shape[1]]
    return np.where(is_burst, 0, values) if is_burst.sum() <= 2 * TOLERATED_LOSS_S * rate else values


def _gathered(frames: Iterable[av.AudioFrame]) -> Iterator[Any]:
    """Frames of a few milliseconds -> frames of some seconds. A new one starts where the rate or channels change."""
    fifo, size = av.AudioFifo(), 0
    for frame in frames:
        frame.pts = None  # or the FIFO refuses a gap
        try:
            fifo.write(frame)
        except ValueError:  # a frame of another kind
            if fifo.samples:
                yield fifo.read()
            fifo, size = av.AudioFifo(), 0
            fifo.write(frame)
        size = size or max(1, min(BLOCK_S * frame.sample_rate, _MOST_VALUES_IN_A_BLOCK // frame.layout.nb_channels))
        while fifo.samples >= size:
            yield fifo.read(size)
    if fifo.samples:
        yield fifo.read()


def _values(frame: Any) -> np.ndarray:
    """[channels, samples]. Unlike `to_ndarray`, it makes no copy of a single plane."""
    channels = frame.layout.nb_channels
    if frame.format.is_planar and channels > 1:
        return frame.to_ndarray()
    dtype = av.audio.frame.format_dtypes[frame.format.name]
    return np.frombuffer(frame.planes[0], dtype, frame.samples * channels).reshape(-1, channels).T


def _as_floats(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        peak = np.maximum(values.max(), -values.min())
        if not np.isfinite(peak):
            raise Unusable("it holds samples that are not numbers")
        if peak > _UNSCALED_FLOAT:
            raise Unusable(f"its float samples reach {peak:g}: scale them to lie from -1 to 1")
        return np.ascontiguousarray(values, np.float32)
    floats = values.astype(np.float32, order="C")
    floats *= 2.0 ** (1 - 8 * values.itemsize)
    return floats - 1 if values.dtype.kind == "u" else floats


def mix(channels: np.ndarray) -> np.ndarray:
    """float32 [channels, samples] -> [samples]: their mean, after inverting any that would cancel the loudest."""
    if len(channels) == 1 or not channels.size:
        return channels[0] * TRAINING_SCALE
    centred = channels - channels.mean(axis=1, keepdims=True)
    power = np.einsum("cs,cs->c", centred, centred)
    shared = np.einsum("cs,s->c", centred, centred[power.argmax()])
    signs = np.where(shared < _OPPOSED * np.sqrt(power * power.max()), np.float32(-1), np.float32(1))
    # The first channel keeps its sign, so that the mix does not turn over from one block to the next.
    return np.einsum("c,cs->s", signs * signs[0], channels) / len(channels) * TRAINING_SCALE
