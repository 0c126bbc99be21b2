"""Bare Opus packets -> an Ogg Opus file (RFC 3533 and RFC 7845), which libsndfile can decode."""

import struct
import zlib
from collections.abc import Sequence

GRANULE_RATE = 48000  # Ogg Opus counts samples at this rate, whatever the audio's own
_FIRST_PAGE, _LAST_PAGE = 2, 4
_CHECKSUM_AT = 22
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
# The largest packet that one page's 255 segments can end.
MAX_PACKET_BYTES = 255 * 255 - 1


def _checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's with the bits in the other order, and no inversion at either end."""
    mirrored = zlib.crc32(page.translate(_BITS_REVERSED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int(f"{mirrored:032b}"[::-1], 2)


def _page(packet: bytes, number: int, granule: int, flags: int = 0) -> bytes:
    segments = bytes([255] * (len(packet) // 255) + [len(packet) % 255])
    page = struct.pack("<4sBBqIIIB", b"OggS", 0, flags, granule, 1, number, 0, len(segments))
    page += segments + packet
    return page[:_CHECKSUM_AT] + struct.pack("<I", _checksum(page)) + page[_CHECKSUM_AT + 4 :]


def wrap_opus(packets: Sequence[bytes], packet_ms: int, rate: int, channels: int, num_samples: int) -> bytes:
    """A file that decodes to the first `num_samples` samples of mono or stereo packets.

    The codec's delay is not skipped, as DeepSpeech does not skip it.
    """
    head = struct.pack("<8sBBHIhB", b"OpusHead", 1, channels, 0, rate, 0, 0)
    tags = struct.pack("<8sII", b"OpusTags", 0, 0)
    pages = [_page(head, 0, 0, _FIRST_PAGE), _page(tags, 1, 0)]
    for done, packet in enumerate(packets[:-1], 1):
        pages.append(_page(packet, len(pages), done * packet_ms * GRANULE_RATE // 1000))
    pages.append(_page(packets[-1], len(pages), num_samples * GRANULE_RATE // rate, _LAST_PAGE))
    return b"".join(pages)
