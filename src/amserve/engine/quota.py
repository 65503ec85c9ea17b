"""The limit on the memory of all channels of a database."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from amserve.api.errors import CapacityExceeded
from amserve.runtime.cgroups import read_memory_limit

# Part of the process's fixed overhead. It lets a small `limit` hold a copy of a full database.
_COPY_ALLOWANCE_BYTES = 64 << 20


def get_default_limit() -> int:
    """Return 3/7 of the machine's or container's memory, in bytes.

    A checkpoint may copy as much again, and pending requests may take a third of it.
    """
    return int(min(psutil.virtual_memory().total, read_memory_limit())) * 3 // 7


class MemoryQuota:
    """Thread-safe accounting of memory.

    Attributes:
        limit: The maximum, in bytes.
        used: The bytes that are reserved.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._copy_bytes = 0
        self._lock = threading.Lock()

    def adjust_usage(self, delta_bytes: int, consumer: str | None = None) -> None:
        """Add to `used`.

        Args:
            delta_bytes: The change, negative to release memory.
            consumer: Names what needs the memory. With None, the limit is not enforced.

        Raises:
            CapacityExceeded: An increase would exceed `limit`.
        """
        with self._lock:
            if consumer and delta_bytes > 0 and self.used + delta_bytes > self.limit:
                raise CapacityExceeded(
                    f"{consumer} needs {delta_bytes:,} bytes, and channels already use "
                    f"{self.used:,} of max_memory={self.limit:,}",
                    limit=self.limit,
                )
            self.used += delta_bytes

    @contextmanager
    def reserve(self, byte_count: int, consumer: str) -> Iterator[None]:
        """Hold `byte_count` bytes for `consumer` during the block, or raise CapacityExceeded."""
        byte_count = max(byte_count, 0)
        self.adjust_usage(byte_count, consumer)
        try:
            yield
        finally:
            self.adjust_usage(-byte_count)

    @contextmanager
    def reserve_copy(self, byte_count: int, consumer: str | None) -> Iterator[None]:
        """Hold `byte_count` bytes for temporary copies, which with `used` may take twice `limit`.

        Args:
            byte_count: The size of the copies.
            consumer: Names what needs them. With None, the limit is not enforced.

        Raises:
            CapacityExceeded: The copies do not fit.
        """
        with self._lock:
            free_bytes = 2 * self.limit + _COPY_ALLOWANCE_BYTES - self.used - self._copy_bytes
            if consumer and byte_count > free_bytes:
                raise CapacityExceeded(
                    f"{consumer} needs {byte_count:,} bytes of working memory, and "
                    f"max_memory={self.limit:,} leaves {max(free_bytes, 0):,}; drop a channel "
                    "first, or wait for other snapshots and restores",
                    limit=self.limit,
                )
            self._copy_bytes += byte_count
        try:
            yield
        finally:
            with self._lock:
                self._copy_bytes -= byte_count

    @property
    def has_copies(self) -> bool:
        """Whether any `reserve_copy` block is running."""
        return self._copy_bytes > 0
