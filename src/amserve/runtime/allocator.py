"""Allocation without long pauses, and tuning of malloc, which has an effect only with glibc."""

import ctypes
import mmap
import platform

import numpy as np
from numpy.typing import NDArray

from amserve.runtime.steps import Steps, slice_blocks

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_NUMPY_HUGE_PAGE_BYTES = 4 << 20  # from this size on, NumPy asks for huge pages
_RELEASE_STEP_BYTES = 1 << 19

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def configure_server_allocator() -> None:
    """Make glibc reuse message buffers, in a server process.

    By default it unmaps each large buffer on release. The page faults for the next buffer then take
    as long as the rest of a batched recall.
    """
    if _glibc:
        _glibc.mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 32 << 20)
        # With per-thread arenas, every thread would retain its peak allocation.
        _glibc.mallopt(_M_ARENA_MAX, 1)


def raise_mmap_threshold() -> None:
    """Make glibc reuse message buffers, in a client process, where `mallopt` would be intrusive.

    Freeing one large block raises glibc's dynamic mmap threshold to that block's size.
    """
    np.empty(16 << 20, np.uint8)


def allocate_floats(row_count: int, dim: int) -> NDArray[np.float32]:
    """Return an uninitialised matrix in small pages, as mapping a huge one can take 3 ms."""
    size = 4 * row_count * dim
    buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE) if size >= _NUMPY_HUGE_PAGE_BYTES else None
    return np.ndarray((row_count, dim), np.float32, buffer)


def release_in_steps(matrix: NDArray[np.float32]) -> Steps[None]:
    """Discard the contents of `matrix`, so that freeing it later is quick."""
    if isinstance(mapping := matrix.base, mmap.mmap):
        for block in slice_blocks(len(mapping), _RELEASE_STEP_BYTES):
            mapping.madvise(mmap.MADV_DONTNEED, block.start, block.stop - block.start)
            yield


def trim_heap() -> None:
    """Return free heap memory to the operating system. glibc otherwise retains up to 64 MB."""
    if _glibc:
        _glibc.malloc_trim(0)
