"""The lengths that audio files declare. Where one is absent or wrong, libsndfile loses audio without a word."""

import io
import os
import re
import struct
from typing import BinaryIO

_MOST_WAV_CHUNKS = 1000
_UNKNOWN_LENGTH = 0x7FFF0000  # and above: what programs write that cannot seek back to the header
_WAV_SLACK_BYTES = 4096
_AFTER_WAV_DATA = re.compile(rb"\0{0,3}(ID3|TAG|APETAGEX)|\0{32}")
_CHUNK_NAME = re.compile(rb"[A-Za-z0-9_ ]{4}")
_LONGEST_OGG_PAGE = 27 + 255 + 255 * 255
_MPEG1_KBITS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG2_KBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_MP3_RATE_RANGE = _MPEG1_KBITS[-1] // _MPEG2_KBITS[0]
_MP3_FRAMES_COMPARED = 1000
_ID3V1_BYTES = 128
_LOGGED_LENGTHS = re.compile(r"(?:SSND|Riff size|riff|Data Size) *: (\d+) \(should be (\d+)\)")


class WrongLength(Exception):
    """Its message says how the file and its header disagree."""


class _Amended(io.RawIOBase):
    """A file that seems to have `size` bytes, and `patch` at byte `at`. Nothing is copied or written."""

    def __init__(self, file: BinaryIO, size: int, at: int, patch: bytes) -> None:
        self._file, self._size, self._at, self._patch = file, size, at, patch

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        start = {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: self._size}[whence]
        return self._file.seek(max(0, start + offset))

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        start = self.tell()
        content = bytearray(self._file.read(len(buffer)))
        first, last = max(start, self._at), min(start + len(buffer), self._at + len(self._patch))
        if first < last and first - start <= len(content):
            content[first - start : last - start] = self._patch[first - self._at : last - self._at]
        buffer[: len(content)] = content
        self._file.seek(start + len(content))
        return len(content)


def _read_at(file: BinaryIO, position: int, size: int) -> bytes:
    file.seek(position)
    return file.read(size)


def amended(file: BinaryIO) -> io.RawIOBase | None:
    """A view of the file that libsndfile reads to its end, if it needs one. Raises WrongLength."""
    size, head = file.seek(0, os.SEEK_END), _read_at(file, 0, 10)
    if head.startswith(b"RIFF"):
        return _wav(file, size)
    if head.startswith(b"OggS"):
        _require_whole_last_page(file, size)
        return None
    tag_bytes = 0
    if head.startswith(b"ID3"):
        tag_bytes = 10 + sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[:5:-1]))
    frame = _read_at(file, tag_bytes, 64)
    if b"Xing" not in frame and b"Info" not in frame and _is_variable_rate_mp3(file, tag_bytes):
        # With no frame count, an MP3's length is guessed from its size and first frame, and reading stops at
        # the guess. A size that is far too large lets it stop at the real end.
        return _Amended(file, size * _MP3_RATE_RANGE, size * _MP3_RATE_RANGE - _ID3V1_BYTES, bytes(_ID3V1_BYTES))
    return None


def _is_variable_rate_mp3(file: BinaryIO, position: int) -> bool:
    bit_rates = set()
    for _ in range(_MP3_FRAMES_COMPARED):
        header = int.from_bytes(_read_at(file, position, 3), "big")
        version, bit_rate, rate = header >> 11 & 3, header >> 4 & 15, header >> 2 & 3
        if header & 0xFFE600 != 0xFFE200 or version == 1 or bit_rate in (0, 15) or rate == 3:
            break
        bit_rates.add(bit_rate)
        frame_samples, kbits = (1152, _MPEG1_KBITS) if version == 3 else (576, _MPEG2_KBITS)
        hz = (44100, 48000, 32000)[rate] // {3: 1, 2: 2, 0: 4}[version]
        position += frame_samples * 125 * kbits[bit_rate - 1] // hz + (header >> 1 & 1)
    return len(bit_rates) > 1


def require_no_cut_in_log(log: str) -> None:
    """libsndfile notices a cut AIFF, RF64, Wave64 or AU file, but says so only in its log."""
    if lengths := _LOGGED_LENGTHS.search(log):
        _require_all(int(lengths[1]), int(lengths[2]))


def _require_all(promised: int, present: int) -> None:
    if present + 1 < promised < _UNKNOWN_LENGTH:
        raise WrongLength(f"it is cut short, with {present:,} of the {promised:,} bytes that its header promises")


def _wav(file: BinaryIO, size: int) -> io.RawIOBase | None:
    position = 12
    for _ in range(_MOST_WAV_CHUNKS):
        if position + 8 > size:
            return None
        name, length = struct.unpack("<4sI", _read_at(file, position, 8))
        position += 8
        if name == b"data":
            break
        position += length + length % 2
    else:
        raise WrongLength(f"its first {_MOST_WAV_CHUNKS:,} chunks hold no audio")
    present = size - position
    if length == 0 and present:  # recorded through a pipe, so the length was never filled in
        return _Amended(file, size, position - 4, struct.pack("<I", min(present, 0xFFFFFFFF)))
    _require_all(length, present)
    if present > length + _WAV_SLACK_BYTES and not _is_metadata(
        _read_at(file, position + length, 32), present - length
    ):
        raise WrongLength(
            f"its header counts only {length:,} of its {present:,} bytes of audio, as when a recorder crashes: "
            "convert it with ffmpeg -ignore_length 1"
        )
    return None


def _is_metadata(start: bytes, size: int) -> bool:
    """Do the `size` bytes after a WAV's samples begin as a chunk, a tag or padding does?"""
    chunks = (start, start[1:])  # not every writer pads an odd length
    return bool(_AFTER_WAV_DATA.match(start)) or any(
        _CHUNK_NAME.match(chunk) and int.from_bytes(chunk[4:8], "little") <= size for chunk in chunks
    )


def _require_whole_last_page(file: BinaryIO, size: int) -> None:
    """Recorders often leave out the flag that ends a stream, so only a torn page proves a cut."""
    tail = _read_at(file, max(0, size - _LONGEST_OGG_PAGE), _LONGEST_OGG_PAGE)
    start = tail.rfind(b"OggS\0")
    if start < 0:
        return
    table = start + 27
    segments = tail[table - 1] if table <= len(tail) else 0
    if table + segments + sum(tail[table : table + segments]) > len(tail):
        raise WrongLength("it is cut short, in the middle of an Ogg page")
