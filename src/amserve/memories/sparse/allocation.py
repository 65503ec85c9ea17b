"""Allocation of large arrays in anonymous memory mappings, and bounds on temporary ones."""

import math
import mmap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_MIN_MAPPING_BYTES = 1 << 16
HUGE_PAGE_BYTES = 1 << 21
# Mapping a huge page can take milliseconds. With this offset, parallel arrays of unequal row size
# reach their next one at different rows, and so in different writes.
_HUGE_PAGE_OFFSET = 1 << 16
_CHUNK_FLOATS = 1 << 18  # stays in the L2 cache


def slice_chunks(row_count: int, key_dim: int) -> Iterator[slice]:
    """Yield slices that cover `row_count` rows, each with about 1 MiB of float32 keys."""
    chunk_rows = max(_CHUNK_FLOATS // key_dim, 1)
    return (slice(start, start + chunk_rows) for start in range(0, row_count, chunk_rows))


def allocate_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return zeros whose pages become resident on first write and are unmapped when freed."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _MIN_MAPPING_BYTES:
        return np.zeros(shape, dtype)
    use_huge_pages = size >= HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE")
    offset = _HUGE_PAGE_OFFSET if use_huge_pages else 0
    size += offset
    # Linux aligns a mapping of whole huge pages, which avoids most TLB misses on random reads.
    padding = -size % HUGE_PAGE_BYTES if use_huge_pages else 0
    mapping = mmap.mmap(-1, size + padding, mmap.MAP_PRIVATE)
    if use_huge_pages:
        with suppress(OSError):  # the kernel was built without transparent huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE, 0, size - size % HUGE_PAGE_BYTES)
    return np.ndarray(shape, dtype, mapping, offset)


def extend_array(array: NDArray[Any], min_length: int) -> NDArray[Any]:
    """Return `array` if it has `min_length` rows, or else a zero-padded copy with 50% more."""
    if len(array) >= min_length:
        return array
    extended = allocate_zeros((add_headroom(min_length), *array.shape[1:]), array.dtype)
    extended[: len(array)] = array
    return extended


def add_headroom(count: int) -> int:
    """Return the capacity for `count` items, which lasts until a rebuild replaces their array."""
    return count + count // 2 + 64
