"""A stretch of a long recording, read by seeking, to the sample.

Timestamps are exact only in PCM and FLAC. MP3 has none, WebM rounds them, and phones let them drift. So other files
are passed through once, without decoding where possible, to note the time at which a packet starts every so often.
"""

import bisect
import contextlib
import functools
import itertools
import math
import os
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import av

from deepspeech_tf.data.audio import containers
from deepspeech_tf.data.audio.containers import Incomplete, Unusable
from deepspeech_tf.data.audio.decoding import TOLERATED_LOSS_S, Block, Recording, blocks_of

_MARK_EVERY_S = 0.25
_WARM_UP_S = 0.4  # that a lossy decoder needs before its output is right
_MP3_RESERVOIR_BYTES = 1200  # an MP3 frame borrows up to 511 from earlier ones, whose headers lie in between
_SEEK_BY_BYTE = ("mp3", "aac", "amr", "ac3", "eac3", "ogg", "flac", "wav", "mpegts", "mpeg")
_RATE_BITS = {"mp3": 0x001E0C, "aac": 0x00003C}  # in the first three bytes of a packet
_SLOW_TO_OPEN = ("mov", "matroska")  # FFmpeg builds an index of the whole file
_MOST_KEPT_OPEN = 32
_MOST_FILES_INDEXED = 10_000

_idle: list[tuple["_Index", Recording]] = []
_idle_lock = threading.Lock()


class _Index:
    """Where to start decoding in one part of a file."""

    def __init__(self, file: BinaryIO, part: containers.Part) -> None:
        self.part = part
        # Of each marked packet: its byte, its timestamp, and the seconds decoded before and after it.
        self._bytes, self._timestamps, self._starts_s, self._ends_s = array("q"), array("q"), array("d"), array("d")
        with contextlib.closing(Recording(file, part)) as recording:
            stream, self._is_mp3 = recording.stream, recording.codec == "mp3"
            lossless = recording.format == "flac" or recording.is_pcm_file
            self._by_timestamp = lossless and stream.duration and not part.ignore_length
            self.length_s = float(stream.duration * stream.time_base) if self._by_timestamp else self._scan(recording)
            self.is_cut = recording.shortfall_s(self.length_s) > TOLERATED_LOSS_S
            if self.is_cut and recording.format == "ogg" and not part.is_torn:  # pages are lost from its middle
                raise Unusable("it is damaged, so times within it cannot be found")

    def _scan(self, recording: Recording) -> float:
        time_s, next_mark_s, last_byte = 0.0, 0.0, -1
        for packet, length_s in _packet_lengths(recording):
            byte = packet.pos
            if byte is not None and byte > last_byte:  # packets of one Ogg page share their byte
                last_byte = byte
                if time_s >= next_mark_s and time_s > _WARM_UP_S:
                    next_mark_s = time_s + _MARK_EVERY_S
                    self._bytes.append(byte)
                    self._timestamps.append(packet.pts or 0)
                    self._starts_s.append(time_s)
                    self._ends_s.append(time_s + length_s)
            time_s += length_s
        return time_s

    def read(self, recording: Recording, start_s: float, end_s: float) -> Iterator[Block]:
        time_s, frames = self._seek(recording, start_s)
        for block in blocks_of(_until(frames, end_s - time_s), recording.opus_rate, time_s):
            position = math.ceil(time_s * block.rate - 0.1)  # of its first sample; thinned Opus starts between two
            first, last = (max(0, round(each * block.rate) - position) for each in (start_s, end_s))
            time_s = (position + len(block.samples)) / block.rate
            if len(samples := block.samples[first:last]):
                yield block._replace(samples=samples)
        if time_s < end_s - TOLERATED_LOSS_S:
            raise Incomplete("it is cut short, before the end of this segment")
        recording.require_undamaged()

    def _seek(self, recording: Recording, start_s: float) -> tuple[float, Iterator[av.AudioFrame]]:
        """Frames from a little before `start_s` onwards, and the time of the first."""
        container, stream = recording.container, recording.stream
        if self._by_timestamp:
            container.seek(int(start_s / stream.time_base), stream=stream)
            frames = recording.frames(recording.packets())
            first = list(itertools.islice(frames, 1))
            return float(first[0].pts * stream.time_base) if first else 0.0, itertools.chain(first, frames)
        mark = self.mark_before(start_s)
        if mark < 0:
            return 0.0, recording.frames(recording.packets())
        if recording.format in _SEEK_BY_BYTE:
            container.seek(self._bytes[mark], unsupported_byte_offset=True)
        else:  # from further back, as some formats land late
            container.seek(self._timestamps[max(0, mark - 4)] - 1, stream=stream)
        recording.reset_decoder()
        packets = itertools.dropwhile(lambda packet: (packet.pos or 0) < self._bytes[mark], recording.packets())
        packet = next(packets, None)
        if packet is None or packet.pos != self._bytes[mark]:
            raise Unusable("it cannot be sought in: convert it to FLAC")
        first = recording.decode(packet)
        recording.lost_s = 0.0
        # Most decoders drop some of their first packet, or all. Opus holds its end back until the next one.
        time_s = self._starts_s[mark] if recording.codec == "opus" else self._ends_s[mark] - _seconds(first)
        return time_s, itertools.chain(first, recording.frames(packets))

    def mark_before(self, start_s: float) -> int:
        """-1 if decoding must begin at the beginning."""
        mark = bisect.bisect(self._starts_s, start_s - _WARM_UP_S) - 1
        if self._is_mp3 and mark >= 0:
            nearest_byte = self._bytes[bisect.bisect(self._starts_s, start_s) - 1]
            return min(mark, bisect.bisect(self._bytes, nearest_byte - _MP3_RESERVOIR_BYTES) - 1)
        return mark


def _packet_lengths(recording: Recording) -> Iterator[tuple[av.Packet, float]]:
    """Each packet with the seconds that it decodes to. The first few are decoded, since formats trim their start."""
    packets, rule, decoded_s = recording.packets(), _length_rule(recording), 0.0
    for number, packet in enumerate(packets):
        length_s = _seconds(recording.decode(packet))
        decoded_s += length_s
        if rule and decoded_s > _WARM_UP_S / 2 and number > 2:
            held_back_s = _seconds(recording.decode(None)) if recording.codec == "opus" else 0.0
            yield packet, length_s + held_back_s
            yield from rule(recording, packets, packet, length_s)
            return
        yield packet, length_s


def _length_rule(recording: Recording) -> Callable[..., Iterator[tuple[av.Packet, float]]] | None:
    """How packets' lengths follow without decoding. A rule takes the packets, the one before them, and its length."""
    if recording.codec == "aac" or recording.format == "mp3":
        return _all_alike
    if (recording.format, recording.codec) == ("ogg", "vorbis"):
        return _by_their_ends
    if recording.codec == "opus" or recording.format in ("amr", "flac") or recording.is_pcm_file:
        return _as_stated
    return None


def _as_stated(recording: Recording, packets: Iterator[av.Packet], *_: object) -> Iterator[tuple[av.Packet, float]]:
    tick_s = float(recording.stream.time_base)
    return ((packet, (packet.duration or 0) * tick_s) for packet in packets)


def _by_their_ends(
    recording: Recording, packets: Iterator[av.Packet], before: av.Packet, _: float
) -> Iterator[tuple[av.Packet, float]]:
    """FFmpeg misjudges where some Vorbis packets start, but not where they end."""
    tick_s, last_end = float(recording.stream.time_base), (before.pts or 0) + (before.duration or 0)
    for packet in packets:
        end = (last_end if packet.pts is None else packet.pts) + (packet.duration or 0)
        yield packet, (end - last_end) * tick_s
        last_end = end


def _all_alike(
    recording: Recording, packets: Iterator[av.Packet], before: av.Packet, length_s: float
) -> Iterator[tuple[av.Packet, float]]:
    """The packets of AAC and MP3 have one length until the rate changes, which a bare stream shows in their headers."""
    rate_bits = _RATE_BITS.get(recording.format, 0)
    rate, to_decode = int.from_bytes(memoryview(before)[:3]) & rate_bits, 0
    for packet in packets:
        if (header := int.from_bytes(memoryview(packet)[:3]) & rate_bits) != rate:
            rate, to_decode = header, 3  # a decoder takes a packet or two to follow
        if to_decode:
            length_s, to_decode = _seconds(recording.decode(packet)), to_decode - 1
        if recording.format == "mp3" and packet.has_sidedata("skip_samples"):  # the encoder's padding, at the end
            padding = int.from_bytes(bytes(packet.get_sidedata("skip_samples"))[4:8], "little")
            yield packet, length_s - padding / recording.stream.rate
        else:
            yield packet, length_s


def _seconds(frames: Iterable[av.AudioFrame]) -> float:
    return sum(frame.samples / frame.sample_rate for frame in frames)


def _until(frames: Iterable[av.AudioFrame], length_s: float) -> Iterator[av.AudioFrame]:
    for frame in frames:
        yield frame
        length_s -= frame.samples / frame.sample_rate
        if length_s < 0:
            return


@contextlib.contextmanager
def _opened(file: BinaryIO, index: _Index, will_seek: bool) -> Iterator[Recording]:
    """A recording that is slow to open stays open for the next segment, with a descriptor of its own."""
    with _idle_lock:
        found = next((each for each in _idle if each[0] is index), None) if will_seek else None
        if found:
            _idle.remove(found)
    with contextlib.ExitStack() as closing:
        own_file = closing.enter_context(found[1].file) if found else closing.enter_context(open(file.name, "rb"))
        recording = found[1] if found else Recording(own_file, index.part)
        closing.callback(recording.close)
        yield recording
        if recording.format in _SLOW_TO_OPEN:
            closing.pop_all()
            with _idle_lock:
                _idle.append((index, recording))
                if len(_idle) > _MOST_KEPT_OPEN:
                    _, oldest = _idle.pop(0)
                    oldest.close()
                    oldest.file.close()


@functools.lru_cache(_MOST_FILES_INDEXED)
def _indexes_of(*file_identity: object) -> tuple[threading.Lock, list[_Index]]:
    """Empty at first. The lock lets one thread fill it while the others wait."""
    return threading.Lock(), []


def read_segment(file: BinaryIO, start_s: float, end_s: float | None) -> Iterator[Block]:
    """`file` was opened from a path. An `end_s` of None is the end of the recording."""
    status = os.fstat(file.fileno())
    lock, indexes = _indexes_of(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    with lock:
        if not indexes:
            indexes += [_Index(file, part) for part in containers.find_parts(file)]
    length_s, last = sum(index.length_s for index in indexes), indexes[-1]
    if end_s is None and last.is_cut:
        raise Incomplete("it is cut short, before the end of this segment")
    end_s = length_s if end_s is None else end_s
    if start_s >= length_s or end_s > length_s + TOLERATED_LOSS_S:
        advice = (
            "it is cut short" if last.is_cut else "give start and end in seconds within this file, or leave them out"
        )
        raise Unusable(f"the recording ends at {length_s:,.2f} s, before this segment does: {advice}")
    for index in indexes:
        if start_s < index.length_s and end_s > 0:
            with _opened(file, index, will_seek=index.mark_before(start_s) >= 0) as recording:
                yield from index.read(recording, max(0.0, start_s), min(end_s, index.length_s))
        start_s, end_s = start_s - index.length_s, end_s - index.length_s
