"""Snapshot files: safetensors with a format version and a digest of the contents.

The safetensors library validates a file's layout. It transfers only whole arrays, or maps the file
and so adds it to the resident set, which is why the data is streamed here.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from amserve.api.conversion import Buffer, as_byte_view
from amserve.api.errors import CorruptData
from amserve.arrays import Arrays
from amserve.runtime.background import run_in_background
from amserve.runtime.files import replace_atomically
from amserve.storage.archive import ArrayArchive
from amserve.storage.chunked import ChunkedArray, iter_chunks
from amserve.storage.migrations import FORMAT_VERSION, check_format_version

_DOCUMENT_ARRAY = "document"
# The arrays that a channel does not keep in memory in their stored form.
_STREAMED_SUFFIXES = (".payload_bytes", ".exact_keys", ".directions", ".sketches", ".list_rows")
_LENGTH_BYTES = 8
_READ_BYTES = 1 << 20  # a chunk stays in the CPU's cache while it is validated, hashed or copied
_DTYPES = {"BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in (("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)), ("f", (2, 4, 8)))
    for size in sizes
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def encode_snapshot(archive: ArrayArchive) -> Iterator[Buffer]:
    """Yield the consecutive parts of a snapshot file. They share the arrays of `archive`."""
    arrays = archive.arrays | {_DOCUMENT_ARRAY: np.frombuffer(archive.document, np.uint8)}
    metadata = {"amserve_format": FORMAT_VERSION, "xxh3_128": _hash_arrays(FORMAT_VERSION, arrays)}
    header: dict[str, Any] = {"__metadata__": metadata}
    # With the widest elements first, every array is aligned.
    names, offset = sorted(arrays, key=lambda name: (-arrays[name].dtype.itemsize, name)), 0
    for name in names:
        array = arrays[name]
        offsets = (offset, offset := offset + array.nbytes)
        dtype_name = _DTYPE_NAMES[array.dtype]
        header[name] = {"dtype": dtype_name, "shape": array.shape, "data_offsets": offsets}
    header_json = msgspec.json.encode(header)
    header_json += b" " * (-len(header_json) % _LENGTH_BYTES)
    yield len(header_json).to_bytes(_LENGTH_BYTES, "little") + header_json
    for name in names:
        yield from map(as_byte_view, iter_chunks(arrays[name]))


def write_snapshot(path: Path, archive: ArrayArchive) -> None:
    """Write a snapshot file atomically and durably.

    Args:
        path: The file to create or replace.
        archive: The serialized channel state.

    Raises:
        OSError: The file cannot be written.
    """
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(encode_snapshot(archive))


def read_snapshot(path: Path) -> ArrayArchive:
    """Read a whole snapshot file into memory; otherwise as `open_snapshot`."""
    with open_snapshot(path) as (document, arrays):
        return ArrayArchive(document, {name: np.asarray(array) for name, array in arrays.items()})


@contextmanager
def open_snapshot(path: Path) -> Iterator[ArrayArchive]:
    """Yield the contents of a snapshot file. Nothing built from them is valid until the block ends.

    The digest of a large file is computed during the block, and a mismatch is raised at its end.
    Payloads and exact keys are `ChunkedArray`s that read the file until the block ends. The other
    arrays are in memory, and the archive releases them when the block ends.

    Args:
        path: The file to read.

    Raises:
        OSError: The file cannot be read.
        CorruptData: The file is damaged or is not a snapshot.
        InvalidArgument: The file has a newer format.
    """
    with _open_arrays(path) as (metadata, unread_arrays):
        version = metadata["amserve_format"]

        def verify_digest() -> None:
            if metadata.get("xxh3_128") != _hash_arrays(version, unread_arrays):
                raise CorruptData("the snapshot is damaged: its contents do not match its digest")

        with run_in_background(verify_digest, ArrayArchive(b"", unread_arrays).nbytes):
            check_format_version(version)
            if _DOCUMENT_ARRAY not in unread_arrays:
                raise CorruptData("the snapshot is damaged: it has no document")
            arrays = unread_arrays.copy()
            arrays |= {name: np.asarray(arrays[name]) for name in _list_loaded_names(arrays)}
            yield ArrayArchive(arrays.pop(_DOCUMENT_ARRAY).tobytes(), arrays)
            arrays.clear()


def measure_snapshot(path: Path) -> tuple[int, int]:
    """Return the bytes that `open_snapshot` loads, and the payload bytes that it streams."""
    with _open_arrays(path) as (_, arrays):
        payload_names = [name for name in arrays if name.endswith(_STREAMED_SUFFIXES[0])]
        loaded_bytes = sum(arrays[name].nbytes for name in _list_loaded_names(arrays))
        return loaded_bytes, sum(arrays[name].nbytes for name in payload_names)


def _list_loaded_names(arrays: Arrays) -> list[str]:
    return [name for name in arrays if not name.endswith(_STREAMED_SUFFIXES)]


@contextmanager
def _open_arrays(path: Path) -> Iterator[tuple[dict[str, str], Arrays]]:
    """Yield the file's metadata and its unread arrays."""
    with path.open("rb") as file:
        try:
            with safe_open(path, "numpy") as validated_file:
                metadata = validated_file.metadata() or {}
            if "amserve_format" not in metadata:
                raise CorruptData("the file is not an amserve snapshot")
            header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = msgspec.json.decode(file.read(header_bytes))
            arrays = {
                name: _locate_array(file.fileno(), file.tell(), entry)
                for name, entry in header.items()
                if name != "__metadata__"
            }
        except (SafetensorError, TypeError, ValueError, KeyError, OverflowError) as error:
            raise CorruptData(f"the snapshot is damaged: {error}") from None
        yield metadata, arrays


def _locate_array(descriptor: int, data_offset: int, entry: dict[str, Any]) -> NDArray[Any]:
    dtype, shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
    offset, row_bytes = data_offset + entry["data_offsets"][0], dtype.itemsize
    row_bytes *= math.prod(shape[1:])

    def read_rows(first_row: int, chunk_shape: tuple[int, ...]) -> NDArray[Any]:
        chunk = np.empty(chunk_shape, dtype)
        remainder, position = as_byte_view(chunk), offset + first_row * row_bytes
        while remainder:
            if not (byte_count := os.preadv(descriptor, [remainder], position)):
                raise CorruptData("the snapshot was truncated while it was read")
            remainder, position = remainder[byte_count:], position + byte_count
        return chunk

    def read_chunks() -> Iterator[NDArray[Any]]:
        chunk_rows = max(1, _READ_BYTES // row_bytes)
        for start in range(0, shape[0], chunk_rows):
            yield read_rows(start, (min(chunk_rows, shape[0] - start), *shape[1:]))

    if not shape or 0 in shape:
        return read_rows(0, shape)
    np.broadcast_to(False, shape)  # raises ValueError if there are too many dimensions
    return ChunkedArray(dtype, shape, read_chunks).as_array()


def _hash_arrays(version: str, arrays: Arrays) -> str:
    digest = xxhash.xxh3_128(version.encode())
    for name, array in sorted(arrays.items()):
        digest.update(msgspec.json.encode((name, array.dtype.str, array.shape)))
        for chunk in iter_chunks(array):
            digest.update(as_byte_view(chunk))
    return digest.hexdigest()
