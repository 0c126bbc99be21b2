"""An ONNX file, described anew so that onnxruntime maps its 8-bit weights where they lie in it.

Left to itself, the runtime copies them twice, which for an encoder takes longer than transcribing a short clip. The
file is a protocol buffer: a row of fields, each a number and a value, which may be such a row itself.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The numbers of the fields, from onnx.proto.
_GRAPH, _INITIALIZER = 7, 5  # of a model; of a graph
_DATA_TYPE, _RAW_DATA, _EXTERNAL_DATA = 2, 9, 13  # of a tensor
_KEY, _VALUE = 1, 2  # of an entry of its external data
_INT8, _IS_EXTERNAL = b"\x03", b"\x70\x01"  # a data type; the field that says where the data is
_VARINT, _WITH_LENGTH, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # how a value is written
_FEWEST_BYTES = 1024  # a smaller tensor is not worth a page


class _Field(NamedTuple):
    number: int
    whole: slice
    value: slice


def description(path: Path) -> bytes:
    """The model without those weights, for which it refers to the file's own name. Raises if the file is damaged."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:

        def graph(within: slice) -> bytes:
            return b"".join(
                _written(_INITIALIZER, tensor(each.value)) if each.number == _INITIALIZER else data[each.whole]
                for each in _fields(data, within)
            )

        def tensor(within: slice) -> bytes:
            fields = list(_fields(data, within))
            values = {each.number: each.value for each in fields}
            raw = values.get(_RAW_DATA, slice(0, 0))
            # Wider numbers may lie at an odd address, from which not every processor can read them.
            if raw.stop - raw.start < _FEWEST_BYTES or data[values[_DATA_TYPE]] != _INT8:
                return data[within]
            place = {"location": path.name, "offset": str(raw.start), "length": str(raw.stop - raw.start)}
            entries = (_written(_KEY, key.encode()) + _written(_VALUE, text.encode()) for key, text in place.items())
            kept = (data[each.whole] for each in fields if each.number != _RAW_DATA)
            return b"".join([*kept, *(_written(_EXTERNAL_DATA, each) for each in entries), _IS_EXTERNAL])

        return b"".join(
            _written(_GRAPH, graph(each.value)) if each.number == _GRAPH else data[each.whole]
            for each in _fields(data, slice(0, len(data)))
        )


def _fields(data: mmap.mmap, within: slice) -> Iterator[_Field]:
    at = within.start
    while at < within.stop:
        tag, start = _read_varint(data, at)
        if tag & 7 == _VARINT:
            _, end = _read_varint(data, start)
        elif tag & 7 == _WITH_LENGTH:
            length, start = _read_varint(data, start)
            end = start + length
        else:
            end = start + _FIXED_SIZES.get(tag & 7, len(data))
        if end > within.stop:
            raise ValueError("a part of it is missing")
        yield _Field(tag >> 3, slice(at, end), slice(start, end))
        at = end


def _read_varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    """A number of 7 bits a byte, the lowest first, and where it ends."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a part of it is missing")


def _written(number: int, value: bytes) -> bytes:
    length = len(value)
    groups = [length >> shift & 0x7F for shift in range(0, length.bit_length() or 1, 7)]
    return bytes([number << 3 | _WITH_LENGTH, *(each | 0x80 for each in groups[:-1]), groups[-1]]) + value
