"""The stored form of a list of payloads: their sizes and their concatenated bytes."""

import io
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from amserve.api.errors import CorruptData
from amserve.arrays import Arrays
from amserve.storage.chunked import CHUNK_BYTES, ChunkedArray
from amserve.storage.validation import iter_array_chunks, require_array


def pack_payloads(payloads: Sequence[bytes | None], prefix: str) -> Arrays:
    """Return the sizes (-1 for None) and the concatenated bytes, in arrays named `prefix`...

    More than `CHUNK_BYTES` are returned as a `ChunkedArray` that shares the payloads.
    """
    sizes = [-1 if payload is None else len(payload) for payload in payloads]
    parts = list(filter(None, payloads))
    if (byte_count := sum(map(len, parts))) > CHUNK_BYTES:
        data = ChunkedArray(np.uint8, (byte_count,), partial(_join_in_chunks, parts)).as_array()
    else:
        data = np.frombuffer(b"".join(parts), np.uint8)
    return {f"{prefix}payload_sizes": np.array(sizes, np.int64), f"{prefix}payload_bytes": data}


def unpack_payloads(arrays: Arrays, prefix: str) -> list[bytes | None]:
    """Invert `pack_payloads`, or raise CorruptData."""
    sizes = require_array(arrays, f"{prefix}payload_sizes", np.int64, (None,))
    chunks = iter_array_chunks(arrays, f"{prefix}payload_bytes", np.uint8, (None,), None)
    byte_count = len(arrays[f"{prefix}payload_bytes"])
    if sizes.clip(0).sum(dtype=np.float64) != byte_count:  # a sum of integers could overflow
        raise CorruptData(f"{prefix}payload_sizes does not sum to the {byte_count:,} stored bytes")
    read_bytes = io.BufferedReader(_ChunkStream(chunks)).read
    return [None if size < 0 else read_bytes(size) for size in sizes.tolist()]


def _join_in_chunks(parts: list[bytes]) -> Iterator[NDArray[np.uint8]]:
    start = byte_count = 0
    for stop, part in enumerate(parts, 1):
        byte_count += len(part)
        if byte_count >= CHUNK_BYTES or stop == len(parts):
            yield np.frombuffer(b"".join(parts[start:stop]), np.uint8)
            start, byte_count = stop, 0


class _ChunkStream(io.RawIOBase):
    """A readable stream over non-empty chunks of bytes."""

    def __init__(self, chunks: Iterator[NDArray[np.uint8]]) -> None:
        self._chunks = chunks
        self._remainder = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        remainder = self._remainder or memoryview(next(self._chunks, b""))
        byte_count = min(len(buffer), len(remainder))
        buffer[:byte_count], self._remainder = remainder[:byte_count], remainder[byte_count:]
        return byte_count
