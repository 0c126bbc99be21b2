"""KenLM's binary format, version 5: where everything lies in one, and writing one.

The search reads the weights in place, so a model of a gigabyte opens at once and is paged in as needed.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deepspeech_tf.decoding.lm.ngrams import MAX_ORDER, NgramModel, word_hashes

MAGIC = b"mmap lm http://kheafield.com/code "
# After the version come test values, which show the writer's byte order and type sizes.
_SIGNATURE = struct.pack("<56s3f3IQ", MAGIC + b"format version 5\n", 0, 1, -0.5, 1, 2**32 - 1, 0, 1)
_PARAMETERS = struct.Struct("<B3xfI?3xI")  # order, hash table slack, kind, has word strings, kind's version
_PROBING, _TRIE, _QUANTISED, _SHORT_POINTERS = 0, 2, 1, 2  # the last two are added to _TRIE

# How to read the n-grams of one length. Positions are in bits: `start` and the two `_bins` from the
# start of the file, each `_at` from the start of an entry.
TABLE = np.dtype(
    [
        (name, np.int64)
        for name in (
            "start",
            "entries",
            "entry_bits",
            "key_bits",  # an entry starts with its first word's number, or with a 64-bit hash of all its words
            "prob_at",
            "prob_bits",
            "prob_bins",  # quantised weights index their bins; else `_bins` is 0
            "backoff_at",
            "backoff_bits",
            "backoff_bins",
            "next_at",
            "next_bits",  # in a trie: where the entry's extensions begin in the next table
            "high_start",
            "high_entries",  # 64-bit entry numbers at which that pointer's high bits step up
        )
    ]
)


class DamagedError(Exception):
    """A file is not what its first bytes promise. The message says how."""


def unpack(layout: struct.Struct, data: np.ndarray, at: int) -> tuple:
    return layout.unpack(section(data, at, layout.size, np.uint8).tobytes())


def section(data: np.ndarray, at: int, count: int, dtype: np.typing.DTypeLike) -> np.ndarray:
    """`count` items from byte `at`, without a copy."""
    end = at + count * np.dtype(dtype).itemsize
    if count < 0 or end > len(data):
        raise DamagedError("it is cut short")
    return data[at:end].view(dtype)


@dataclass(frozen=True)
class KenlmBinary:
    blocks: np.ndarray  # the whole file as uint64
    tables: np.ndarray  # a TABLE for each length
    hashes: np.ndarray  # of the words, sorted
    numbers: np.ndarray  # the number of the word with each hash
    end: int  # the byte after the last table

    def word_numbers(self, words: Sequence[str]) -> np.ndarray:
        """0 for a word that the model lacks."""
        hashes = word_hashes(words)
        places = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[places] == hashes, self.numbers[places], 0)


def _table(**fields: int) -> tuple[int, ...]:
    return tuple(fields.get(name, 0) for name in TABLE.names or ())


def _aligned(position: int) -> int:
    return -(-position // 8) * 8


def _packed_bytes(entries: int, entry_bits: int) -> int:
    return ((entries + 1) * entry_bits + 7) // 8 + 8  # with a closing entry, and room to read past it


def _high_pointer_bits(entries: int, largest: int, most: int) -> int:
    """How many high bits of each pointer KenLM moves to a side table: the number that saves most."""
    width = largest.bit_length()
    return min(range(min(width, most) + 1), key=lambda bits: (largest >> (width - bits)) * 64 - entries * bits)


def _trie_tables(data: np.ndarray, at: int, counts: list[int], variant: int) -> tuple[list[tuple], int]:
    prob_bits, backoff_bits, bins = 31, 32, 0
    if variant & _QUANTISED:
        version, prob_bits, backoff_bits = unpack(struct.Struct("<3B"), data, at)
        if version != 2 or not (0 < prob_bits <= 25 and 0 < backoff_bits <= 25):
            raise DamagedError("its weights are quantised in an unknown way")
        bins = (at + 8) * 8
        at += 8 + 4 * ((len(counts) - 1) * 2**prob_bits + (len(counts) - 2) * 2**backoff_bits)
    unigram = {"entry_bits": 128, "prob_bits": 31, "backoff_at": 32, "backoff_bits": 32}
    tables = [_table(start=at * 8, entries=counts[0], next_at=64, next_bits=57, **unigram)]
    at += (counts[0] + 2) * 16

    key_bits = counts[0].bit_length()
    for entries, longer in zip(counts[1:], [*counts[2:], None], strict=True):
        fields = {"entries": entries, "key_bits": key_bits, "prob_at": key_bits, "prob_bits": prob_bits}
        fields.update(prob_bins=bins, entry_bits=key_bits + prob_bits)
        if longer is not None:
            next_at, next_bits = key_bits + prob_bits + backoff_bits, longer.bit_length()
            fields.update(backoff_at=key_bits + prob_bits, backoff_bits=backoff_bits)
            if bins:  # quantised entries have the back-off first
                fields.update(backoff_at=key_bits, prob_at=key_bits + backoff_bits)
                fields.update(backoff_bins=bins + 32 * 2**prob_bits)
                bins += 32 * (2**prob_bits + 2**backoff_bits)
            if variant & _SHORT_POINTERS:
                _, most = unpack(struct.Struct("<2B"), data, at)
                next_bits -= _high_pointer_bits(entries + 1, longer, most)
                fields.update(high_start=_aligned(at) // 8 + 1, high_entries=(longer >> next_bits) + 1)
                at += 8 * fields["high_entries"] + 15
            fields.update(next_at=next_at, next_bits=next_bits, entry_bits=next_at + next_bits)
        tables.append(_table(start=at * 8, **fields))
        at += _packed_bytes(entries, fields["entry_bits"])
    return tables, at


def _hash_tables(at: int, words: int, buckets: list[int]) -> tuple[list[tuple], int]:
    widths = {"prob_bits": 31, "backoff_bits": 32}
    tables = [_table(start=at * 8, entries=words, entry_bits=64, backoff_at=32, **widths)]
    at += (words + 1) * 8
    for length, entries in enumerate(buckets, 1):
        entry_bits = 128 if length < len(buckets) else 96
        places = {"key_bits": 64, "prob_at": 64, "backoff_at": 96}
        tables.append(_table(start=at * 8, entries=entries, entry_bits=entry_bits, **places, **widths))
        at += entries * entry_bits // 8
    return tables, at


def read_kenlm(data: np.ndarray) -> KenlmBinary:
    """`data` is a file's bytes. Every table is checked to lie within them."""
    if data[: len(_SIGNATURE)].tobytes() != _SIGNATURE:
        raise DamagedError("its n-grams are unfinished, or not in version 5 of KenLM's format")
    order, slack, kind, _, _ = unpack(_PARAMETERS, data, len(_SIGNATURE))
    if not 2 <= order <= MAX_ORDER:
        raise DamagedError(f"its order is {order}, not 2 to {MAX_ORDER}")
    at = len(_SIGNATURE) + _PARAMETERS.size
    counts = section(data, at, order, "<u8").tolist()
    if counts[0] < 2 or max(counts) > 8 * len(data):
        raise DamagedError("it is cut short, or its header is wrong")
    at = _aligned(at + 8 * order)

    if kind == _PROBING and 1 <= slack < 1000:
        buckets = [max(count + 1, int(np.float32(slack) * np.float32(count))) for count in counts]
        vocabulary = section(data, at + 8, buckets[0], [("hash", "<u8"), ("number", "<u4")])
        ranked = vocabulary["hash"].argsort()
        hashes, numbers = vocabulary["hash"][ranked], vocabulary["number"][ranked]
        tables, end = _hash_tables(at + 8 + vocabulary.nbytes, counts[0], buckets[1:])
    elif _TRIE <= kind <= _TRIE + _QUANTISED + _SHORT_POINTERS:
        hashes, numbers = section(data, at + 8, counts[0] - 1, "<u8"), np.arange(1, counts[0])
        tables, end = _trie_tables(data, at + 8 + 8 * counts[0], counts, kind - _TRIE)
    else:
        raise DamagedError("its n-grams are neither in a KenLM trie nor in plain hash tables")
    if end > len(data):
        raise DamagedError("it is cut short")
    if numbers.max() >= counts[0]:
        raise DamagedError("its vocabulary is wrong")
    return KenlmBinary(section(data, 0, len(data) // 8, "<u8"), np.array(tables, TABLE), hashes, numbers, end)


def _pack(columns: list[tuple[np.ndarray, int]], entries: int) -> bytes:
    """Rows of (values, width in bits), with no gaps and lowest bit first. Missing values are 0."""
    entry_bits = sum(width for _, width in columns)
    size = _packed_bytes(entries, entry_bits)
    blocks = np.zeros(size // 8 + 2, "<u8")
    at = 0
    for column, width in columns:
        values = column.astype(np.uint64)
        block, shift = np.divmod(np.arange(len(values), dtype=np.uint64) * entry_bits + at, 64)
        # No two values share a bit, so adding them is joining them.
        np.add.at(blocks, block, values << shift)
        np.add.at(blocks, block + 1, values >> 1 >> (63 - shift))
        at += width
    return blocks.view(np.uint8)[:size].tobytes()


def write_kenlm(model: NgramModel) -> Iterator[bytes]:
    """The pieces of an unquantised trie without word strings, as `build_binary -v trie` writes it."""
    size, counts = len(model.words), [len(level.keys) for level in model.levels]
    header = _SIGNATURE + _PARAMETERS.pack(len(counts), 1.5, _TRIE, False, 1) + np.array(counts, "<u8").tobytes()
    yield header.ljust(_aligned(len(header)), b"\0")
    yield struct.pack("<Q", size - 1) + word_hashes(model.words[1:]).astype("<u8").tobytes() + bytes(8)

    for level, longer in zip(model.levels, [*model.levels[1:], None], strict=True):
        entries = len(level.keys)
        columns = [(level.keys % size, size.bit_length()), (np.abs(level.log_probs).view(np.uint32), 31)]
        if longer is not None:
            # To KenLM a back-off of -0 means that nothing follows the n-gram. Adding 0 makes it +0.
            backoffs = level.backoffs + np.float32(0)
            pointers = np.searchsorted(longer.keys, np.arange(entries + 1) * size)
            columns += [(backoffs.view(np.uint32), 32), (pointers, len(longer.keys).bit_length())]
        if level is model.levels[0]:
            unigrams = np.zeros(size + 2, [("prob", "<f4"), ("backoff", "<f4"), ("next", "<u8")])
            unigrams["prob"][:size], unigrams["backoff"][:size] = level.log_probs, backoffs
            unigrams["next"][: size + 1] = pointers
            yield unigrams.tobytes()
        else:
            yield _pack(columns, entries)
