"""DeepSpeech's sample database: transcripts and audio in one file.

After the magic come three parts, each behind its length: a JSON schema, the rows, and an index of the
rows' offsets. A row holds one cell for each entry of the schema. All integers are big-endian.
"""

import json
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from deepspeech_tf import stalls
from deepspeech_tf.data import text
from deepspeech_tf.data.audio import reading
from deepspeech_tf.data.audio.reading import OPUS_RATES
from deepspeech_tf.data.manifests.sample import Sample
from deepspeech_tf.errors import UserError

MAGIC = b"SAMPLEDB"
RAW_OPUS = "application/vnd.mozilla.opus"
_OPUS_HEADER = struct.Struct(">IIBB")  # bytes of PCM, rate, channels, bytes a sample
_OPUS_PACKET_MS = 60
_MAX_TEXT_BYTES = 1 << 20
_MAX_AUDIO_BYTES = 1 << 28  # the longest clip fits, as 32-bit stereo at 48 kHz


@dataclass(frozen=True, slots=True)
class SdbSample(Sample):
    """A row of an SDB. `path` is the SDB itself, and `line` the row's index, from 0 as in DeepSpeech."""

    offset: int  # of the audio
    size: int
    raw_opus: bool

    @property
    def name(self) -> str:
        return f"{self.path}:{self.line}"

    @property
    def place(self) -> str:
        return f"{self.manifest}, sample {self.line}"

    def read(self, rate: int) -> reading.Clip:
        if self.size > _MAX_AUDIO_BYTES:
            raise reading.too_long(self.name)
        try:
            with stalls.reading(self.name), open(self.path, "rb") as file:
                file.seek(self.offset)
                content = file.read(self.size)
        except OSError as error:
            kind = "missing" if isinstance(error, FileNotFoundError) else "broken"
            raise reading.AudioError(self.name, kind, f"it cannot be opened ({error.strerror})") from None
        if len(content) < self.size:
            raise reading.AudioError(self.name, "broken", "the file has shrunk since it was opened")
        if self.raw_opus and content:
            return _read_raw_opus(content, rate, self.name)
        return reading.read_audio(content, rate, self.name)


def _read_raw_opus(content: bytes, model_rate: int, name: str) -> reading.Clip:
    """Mozilla's own container: a header, and then each packet behind its length."""
    if len(content) < _OPUS_HEADER.size:
        raise reading.AudioError(name, "broken", "its Opus header is cut short")
    pcm_bytes, rate, channels, width = _OPUS_HEADER.unpack_from(content)
    if rate not in OPUS_RATES or channels not in (1, 2) or width != 2:
        cause = f"its Opus header gives {rate} Hz, {channels} channels and {8 * width} bits"
        raise reading.AudioError(name, "broken", cause)
    num_samples = pcm_bytes // (channels * width)
    if not num_samples:
        raise reading.AudioError(name, "empty", "it holds no samples")
    if num_samples > reading.MAX_CLIP_S * rate:
        raise reading.too_long(name)
    packets: list[bytes] = []
    position = _OPUS_HEADER.size
    while len(packets) * _OPUS_PACKET_MS * rate < num_samples * 1000:
        size = int.from_bytes(content[position : position + 2], "big")
        position += 2 + size
        if position > len(content) or not size:
            raise reading.AudioError(name, "broken", "its Opus packets end before the length in its header")
        packets.append(content[position - size : position])
    return reading.read_opus_packets(packets, rate, channels, num_samples, model_rate, name)


class _Reader:
    """Checks each length that the file declares against the bytes that are there."""

    def __init__(self, file: BinaryIO, path: str) -> None:
        self.file, self.path = file, path
        self.size = os.fstat(file.fileno()).st_size

    def damaged(self, cause: str) -> UserError:
        return UserError(f"{self.path} is a damaged SDB: {cause}. Copy or build it again.")

    def number(self, width: int, what: str) -> int:
        content = self.file.read(width)
        if len(content) < width:
            raise self.damaged(f"it is cut short in {what}")
        return int.from_bytes(content, "big")

    def part(self, width: int, what: str, limit: int) -> int:
        """Reads a part's length, and returns where it ends."""
        end = self.number(width, what) + self.file.tell()
        if end > limit:
            raise self.damaged(f"it is cut short in {what}" if limit == self.size else f"{what} is too long")
        return end

    def text(self, end: int, what: str) -> str:
        size = end - self.file.tell()
        if size > _MAX_TEXT_BYTES:
            raise self.damaged(f"{what} claims {size:,} bytes")
        try:
            return self.file.read(size).decode()
        except UnicodeDecodeError:
            raise self.damaged(f"{what} is not UTF-8") from None


def _columns(reader: _Reader, labelled: bool) -> tuple[int, int, bool]:
    """The cell that holds the audio, the one that holds the transcript (or -1), and whether it is raw Opus."""
    metadata = reader.text(reader.part(8, "its schema", reader.size), "its schema")
    try:
        schema = json.loads(metadata)["schema"]
        contents = [entry["content"] for entry in schema]
        speech = contents.index("speech")
        kind = str(schema[speech]["mime-type"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise reader.damaged("its schema describes no speech") from None
    if labelled and "transcript" not in contents:
        raise UserError(f"{reader.path} holds audio without transcripts. Build it again without --unlabeled.")
    if kind != RAW_OPUS and not kind.startswith("audio/"):
        raise UserError(f"{reader.path} holds audio of the type {kind[:60]!r}. Build it with WAV or Opus.")
    return speech, contents.index("transcript") if "transcript" in contents else -1, kind == RAW_OPUS


def iterate_sdb(path: str, labelled: bool = True) -> Iterator[Sample]:
    """The rows in stored order. Their audio stays on disk until it is read."""
    with open(path, "rb") as file:
        reader = _Reader(file, path)
        file.seek(len(MAGIC))
        speech, transcript, raw_opus = _columns(reader, labelled)
        rows_end = reader.part(8, "its samples", reader.size)
        if rows_end == file.tell():  # the writer fills this length in last
            raise reader.damaged("the program that wrote it did not finish")
        count = reader.number(8, "its samples")
        # The rows follow each other, so the index would only repeat what their lengths say.
        found, words = 0, ""
        while file.tell() < rows_end:
            what = f"sample {found}"
            row_end = reader.part(4, what, rows_end)
            for column in range(max(speech, transcript) + 1):
                cell_end = reader.part(4, what, row_end)
                if column == speech:
                    offset, size = file.tell(), cell_end - file.tell()
                elif column == transcript:
                    words = text.clean(reader.text(cell_end, f"the transcript of {what}"))
                file.seek(cell_end)
            yield SdbSample(path, words, path, found, offset, size, raw_opus)
            found += 1
            file.seek(row_end)
        if found != count:
            raise reader.damaged(f"it promises {count:,} samples and holds {found:,}")
        reader.part(8, "its index", reader.size)
