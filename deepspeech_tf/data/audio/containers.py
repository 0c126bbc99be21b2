"""Two things that FFmpeg passes over in silence: where files joined with `cat` meet, and that a file was cut short."""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

_MOST_WAV_CHUNKS = 1000
_WAV_SLACK_BYTES = 4096
_AFTER_WAV_DATA = re.compile(rb"\0{0,3}(ID3|TAG|APETAGEX)|\0{32}")
_CHUNK_NAME = re.compile(rb"[A-Za-z0-9_ ]{4}")
_FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_OGG_START = re.compile(rb"OggS\x00\x02\x00{8}")
_LONGEST_OGG_PAGE = 27 + 255 + 255 * 255
_MATROSKA_START, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_SEARCH_BYTES = 1 << 20


class Unusable(Exception):
    """Its message is the cause, for `reading.AudioError`."""


class Incomplete(Unusable):
    """Raised once all that can be decoded has been yielded."""


@dataclass(frozen=True)
class Part:
    """The bytes of one recording. Most files hold just one."""

    start: int
    end: int
    is_torn: bool = False  # it stops amid its data, and nothing tells how much is lost
    missing_s: float = 0.0  # that a WAV's header promises beyond its end
    ignore_length: bool = False  # a WAV holds more than its header says, as when the recorder crashed


def find_parts(file: BinaryIO) -> list[Part]:
    size, head = file.seek(0, os.SEEK_END), read_at(file, 0, 128)
    if head.startswith(b"RIFF") and head[8:12] == b"WAVE":
        return list(_wav_parts(file, size))
    if head[4:8] == b"ftyp":
        return list(_mp4_parts(file, size))
    if _OGG_START.match(head):
        return list(_ogg_parts(file, size))
    if _FLAC_START.match(head):
        starts = _search(file, size, _FLAC_START)
        return [Part(start, end) for start, end in zip(starts, [*starts[1:], size], strict=True)]
    if head.startswith(_MATROSKA_START):
        return list(_matroska_parts(file, size))
    return [Part(0, size)]


def xing_frames(file: BinaryIO, first_frame: int) -> int:
    """The frames that an MP3 promises in the header before its first frame of sound, or 0."""
    start = max(0, first_frame - 1441)  # the longest frame
    header = re.search(
        rb"(?s)(?:(?:Xing|Info)\0\0\0[\x01\x03\x07\x0f]|VBRI\0\x01.{8})(....)",
        read_at(file, start, first_frame - start),
    )
    return int.from_bytes(header[1]) if header else 0


def read_at(file: BinaryIO, position: int, size: int) -> bytes:
    file.seek(position)
    return file.read(size)


def _search(file: BinaryIO, size: int, signature: re.Pattern[bytes]) -> list[int]:
    return [
        start + match.start()
        for start in range(0, size, _SEARCH_BYTES)
        for match in signature.finditer(read_at(file, start, min(size, _SEARCH_BYTES + 16)))
        if match.start() < _SEARCH_BYTES
    ]


def _wav_parts(file: BinaryIO, size: int) -> Iterator[Part]:
    start = 0
    while start < size:
        part = _wav_part(file, start, size)
        yield part
        start = part.end


def _wav_part(file: BinaryIO, start: int, size: int) -> Part:
    position, bytes_per_s = start + 12, 0
    for _ in range(_MOST_WAV_CHUNKS):
        header = read_at(file, position, 20).ljust(20, b"\0")
        name, length, byte_rate = struct.unpack("<4sI8xI", header)
        position += 8
        if name == b"data" or position > size:
            break
        if name == b"fmt ":
            bytes_per_s = byte_rate
        position += length + length % 2
    else:
        raise Unusable(f"its first {_MOST_WAV_CHUNKS:,} chunks hold no audio")
    # A program that writes to a pipe cannot fill the length in, and leaves 0 or about 2 or 4 GiB.
    if name != b"data" or length == 0 or abs(length - 2**31) <= 2**16 or length >= 2**32 - 2**16:
        return Part(start, size, ignore_length=True)
    rest = size - position - length
    if rest <= 0:
        return Part(start, size, missing_s=-rest / bytes_per_s) if bytes_per_s else Part(start, size, is_torn=rest < 0)
    riff_end = max(position + length, start + 8 + int.from_bytes(read_at(file, start + 4, 4), "little"))
    if following := re.match(rb"(?s)\0?(RIFF....WAVE)", read_at(file, riff_end, 13)):
        return Part(start, riff_end + following.start(1))
    more_audio = rest > _WAV_SLACK_BYTES and not _is_metadata(read_at(file, position + length, 32), rest)
    return Part(start, size, ignore_length=more_audio)


def _is_metadata(start: bytes, size: int) -> bool:
    """Do the `size` bytes after a WAV's samples begin as a chunk, a tag or padding does?"""
    chunks = (start, start[1:])  # not every writer pads an odd length
    return bool(_AFTER_WAV_DATA.match(start)) or any(
        _CHUNK_NAME.match(chunk) and int.from_bytes(chunk[4:8], "little") <= size for chunk in chunks
    )


def _mp4_parts(file: BinaryIO, size: int) -> Iterator[Part]:
    start, position, name = 0, 0, b""
    while position + 8 <= size:
        length, name, long_length = struct.unpack(">I4sQ", read_at(file, position, 16).ljust(16, b"\0"))
        if name == b"ftyp" and position:
            yield Part(start, position)
            start = position
        length = long_length if length == 1 else length
        position += length if length >= 8 else size - position  # 0 means all the rest
    yield Part(start, size, is_torn=position > size and name in (b"mdat", b"moof", b"moov"))


def _ogg_parts(file: BinaryIO, size: int) -> Iterator[Part]:
    first_pages = _search(file, size, _OGG_START)
    # The first pages of a film's picture and sound follow each other, and belong to one recording.
    followers = {start + _ogg_page_size(read_at(file, start, 27 + 255)) for start in first_pages}
    starts = [start for start in first_pages if start not in followers]
    for start, end in zip(starts, [*starts[1:], size], strict=True):
        # Recorders often leave out the flag that ends a stream, so only a torn page proves a cut.
        length = min(end - start, _LONGEST_OGG_PAGE)
        tail = read_at(file, end - length, length)
        last_page = tail[max(0, tail.rfind(b"OggS\0")) :]
        yield Part(start, end, is_torn=last_page.startswith(b"OggS") and _ogg_page_size(last_page) > len(last_page))


def _ogg_page_size(page: bytes) -> int:
    segments = page[26] if len(page) > 26 else 0
    return 27 + segments + sum(page[27 : 27 + segments])


def _matroska_parts(file: BinaryIO, size: int) -> Iterator[Part]:
    start = 0
    while True:
        end = start + _matroska_size(read_at(file, start, 128))
        if not start < end < size or read_at(file, end, 4) != _MATROSKA_START:
            break
        yield Part(start, end)
        start = end
    yield Part(start, size, is_torn=end > size)


def _matroska_size(head: bytes) -> int:
    """What the header promises, or 0 where that is left open, as browsers do."""
    before, found, field = head.partition(_MATROSKA_SEGMENT)
    if not field:
        return 0
    width = 9 - field[0].bit_length()  # the leading zeros count the bytes that follow
    unknown = 2 ** (7 * width) - 1
    length = int.from_bytes(field[:width]) & unknown
    return 0 if length == unknown else len(before) + len(found) + width + length
