"""What an exported model tells DeepSpeech's and Coqui's clients about itself."""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from deepspeech_tf.config.features import FeatureOptions
from deepspeech_tf.config.option import options_by_name
from deepspeech_tf.data.alphabet import Alphabet
from deepspeech_tf.data.features import Mfcc
from deepspeech_tf.errors import UserError
from deepspeech_tf.models.families.deepspeech1 import CONTEXT_FRAMES

GRAPH_VERSION = 6  # DeepSpeech 0.7 to 0.9, and every Coqui STT
WINDOW_FRAMES = 2 * CONTEXT_FRAMES + 1
NUM_INPUTS = WINDOW_FRAMES * Mfcc.COEFFICIENTS
MAX_LABELS = 0xFFFF

FEATURE_METADATA = {
    "metadata_sample_rate": "audio_sample_rate",
    "metadata_feature_win_len": "feature_win_len",
    "metadata_feature_win_step": "feature_win_step",
}
TOO_OLD = (
    "Releases before 0.7 computed their features differently, so it would give nonsense here. "
    "Use a model of DeepSpeech 0.7 to 0.9 or of Coqui STT."
)

_BYTE_LABELS = [bytes([byte]) for byte in range(1, 256)]


def label_bytes(alphabet: Alphabet) -> list[bytes]:
    return list(_BYTE_LABELS) if alphabet.bytes_mode else [label.encode() for label in alphabet.labels]


def pack_alphabet(alphabet: Alphabet) -> bytes:
    """A count, then each label's index, length and bytes. The numbers are little-endian u16."""
    labels = label_bytes(alphabet)
    entries = (struct.pack("<HH", index, len(label)) + label for index, label in enumerate(labels))
    return struct.pack("<H", len(labels)) + b"".join(entries)


def unpack_alphabet(data: bytes, origin: str) -> Alphabet:
    """The reverse of `pack_alphabet`, for labels in any order. Raises ValueError."""
    count, offset = int.from_bytes(data[:2], "little"), 2
    found = {}
    for _ in range(count):
        if offset + 4 > len(data):
            break
        index, size = struct.unpack_from("<HH", data, offset)
        offset += 4 + size
        found[index] = data[offset - size : offset]
    if not count or offset > len(data) or sorted(found) != list(range(count)):
        raise ValueError("its alphabet is incomplete")
    labels = [found[index] for index in range(count)]
    if labels == _BYTE_LABELS:
        return Alphabet(bytes_mode=True, origin=origin)
    return Alphabet(tuple(label.decode() for label in labels), origin=origin)


def read_metadata(metadata: Mapping[str, Any], path: Path) -> tuple[dict[str, Any], Alphabet]:
    """The feature settings and the alphabet, from the values of the `metadata_*` outputs."""
    if "metadata_version" not in metadata or metadata["metadata_version"] < GRAPH_VERSION:
        raise UserError(f"{path} is from an early DeepSpeech. {TOO_OLD}")
    if metadata["metadata_version"] > GRAPH_VERSION:
        raise UserError(
            f"{path} has model format {metadata['metadata_version']}, and only format {GRAPH_VERSION} "
            "can be read. Use the checkpoint that it was exported from."
        )
    known = options_by_name([FeatureOptions])
    settings = {
        name: known[name].checked(metadata[output], f"{path} is damaged: its {name}")
        for output, name in FEATURE_METADATA.items()
    }
    return settings, unpack_alphabet(metadata["metadata_alphabet"], f"the alphabet in {path}")
