"""A JSON document with named arrays: the contents of a snapshot or a log record."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from amserve.api.conversion import Buffer, as_byte_view
from amserve.api.errors import CorruptData
from amserve.arrays import Arrays
from amserve.storage.chunked import iter_chunks

_RECORD_DTYPES = ("|u1", "<i8", "<f4", "<f8")
# The name, NumPy type string and shape of each array.
_Header = list[tuple[str, str, list[int]]]


class ArrayArchive(NamedTuple):
    """A JSON document and the arrays that it describes.

    Attributes:
        document: UTF-8 encoded JSON.
        arrays: Arrays by name. A large one may be a `ChunkedArray`.
    """

    document: bytes
    arrays: Arrays

    @property
    def nbytes(self) -> int:
        """The size of the document and the arrays."""
        return len(self.document) + sum(array.nbytes for array in self.arrays.values())


def encode_archive(archive: ArrayArchive) -> list[Buffer]:
    """Encode a log record without copying its arrays.

    Safetensors is unsuitable here: it copies a large batch whole while it holds the GIL.

    Args:
        archive: The record's contents.

    Returns:
        Buffers to concatenate: a JSON header line, the document, and the arrays.
    """
    arrays = {"": np.frombuffer(archive.document, np.uint8), **archive.arrays}
    header = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    buffers = [as_byte_view(chunk) for array in arrays.values() for chunk in iter_chunks(array)]
    return [msgspec.json.encode(header) + b"\n", *buffers]


def decode_archive(record: bytes | bytearray) -> ArrayArchive:
    """Decode a log record. Aligned arrays are views of `record`.

    Args:
        record: The concatenated output of `encode_archive`.

    Raises:
        CorruptData: The header is invalid or does not match the data.
    """
    offset = record.find(b"\n") + 1
    arrays = {}
    try:
        for name, dtype, shape in msgspec.json.decode(record[:offset], type=_Header):
            if dtype not in _RECORD_DTYPES or min(shape, default=-1) < 0:
                raise ValueError(f"array {name!r} has invalid dtype {dtype!r} or shape {shape}")
            array = np.frombuffer(record, dtype, math.prod(shape), offset).reshape(shape)
            arrays[name] = np.require(array, requirements="A")
            offset += array.nbytes
        return ArrayArchive(arrays.pop("").tobytes(), arrays)
    except (ValueError, KeyError, OverflowError) as error:
        raise CorruptData(f"malformed log record: {error}") from None


def split_buffers(buffers: Iterable[Buffer], part_size: int) -> Iterator[bytes]:
    """Yield `buffers` as parts of `part_size` bytes, then one shorter, possibly empty, part."""
    pending: list[Buffer] = []
    free_bytes = part_size
    for buffer in buffers:
        remainder = memoryview(buffer)
        while len(remainder) >= free_bytes:
            yield b"".join([*pending, remainder[:free_bytes]])
            pending, remainder, free_bytes = [], remainder[free_bytes:], part_size
        pending.append(remainder)
        free_bytes -= len(remainder)
    yield b"".join(pending)
