"""Free-space accounting, which keeps a full disk recoverable.

Deleted data leaves the disk only at a checkpoint, and a checkpoint needs space for a second copy of
its channel. Writes that add data are therefore refused while that space is still free. Another
program, or a disk quota, can exhaust it regardless, so a reserve file occupies part of it and is
truncated when a delete, a checkpoint or a drop needs the space.
"""

import errno
import os
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from amserve.api.errors import Unavailable

# Space for a new log segment and about a hundred separately synced deletes.
_DELETE_BYTES = 1 << 20
# The reserve covers a checkpoint up to this size. A larger one relies on free space.
_MAX_RESERVED_CHECKPOINT_BYTES = 64 << 20
# The reserve grows in blocks of this size, so that few writes have to extend it.
_BLOCK_BYTES = 1 << 20


def is_disk_full(error: BaseException) -> bool:
    """Return whether an OSError or a sqlite3.Error reports a lack of space."""
    if isinstance(error, sqlite3.Error):
        # SQLite reports an exceeded disk quota as a failed write.
        return error.sqlite_errorcode in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def describe_error(error: BaseException) -> str:
    """Return the cause of an OSError or a sqlite3.Error, without its path."""
    cause = getattr(error, "strerror", None) or str(error)
    is_described = isinstance(error, sqlite3.Error) or not is_disk_full(error)
    return cause if is_described else f"the disk is full ({cause})"


class DiskSpace:
    """The free space and the reserve file of one data directory. Thread-safe.

    Args:
        reserve_path: The reserve file. The first write creates it.
    """

    def __init__(self, reserve_path: Path) -> None:
        self._reserve_path = reserve_path
        self._directory = str(reserve_path.parent)
        self._reserve_bytes = reserve_path.stat().st_size if reserve_path.exists() else 0
        self._checkpoint_sizes: dict[Path, int] = {}
        self._max_checkpoint_bytes = 0
        self._running_checkpoint_count = 0
        # A lower bound on the available bytes once the running checkpoints have finished.
        self._bytes_after_checkpoints = 0
        self._lock = threading.Lock()

    def set_checkpoint_size(self, directory: Path, byte_count: int) -> None:
        """Record the estimated size of the next checkpoint in `directory`; 0 after a drop."""
        with self._lock:
            sizes = self._checkpoint_sizes
            previous_count = sizes.pop(directory, 0)
            if byte_count:
                sizes[directory] = byte_count
            if byte_count >= self._max_checkpoint_bytes:
                self._max_checkpoint_bytes = byte_count
            elif previous_count == self._max_checkpoint_bytes:
                self._max_checkpoint_bytes = max(sizes.values(), default=0)

    def admit_write(self, byte_count: int) -> None:
        """Raise Unavailable unless `byte_count` more bytes leave space to delete and checkpoint."""
        with self._lock:
            headroom_bytes = self._max_checkpoint_bytes + _DELETE_BYTES
            available_bytes = max(self._get_available_bytes(), self._bytes_after_checkpoints)
            if available_bytes < byte_count + headroom_bytes:
                raise Unavailable(
                    f"the disk is full: {available_bytes:,} bytes are available, the write needs "
                    f"{byte_count:,}, and {headroom_bytes:,} are reserved for deletes and "
                    "checkpoints; delete entries, drop a channel or free space"
                )
            self._bytes_after_checkpoints -= byte_count
            try:
                self._resize_reserve()
            except OSError as error:
                raise Unavailable(f"cannot reserve disk space: {describe_error(error)}") from error

    def release_reserve(self, byte_count: int = sys.maxsize) -> bool:
        """Free up to `byte_count` bytes of the reserve, and return whether any were freed."""
        with self._lock, suppress(OSError):
            if self._reserve_bytes:
                self._truncate_reserve(max(self._reserve_bytes - byte_count, 0))
                return True
        return False

    def run_with_reserve(self, task: Callable[[], object]) -> None:
        """Call the atomic `task`; if the disk is full, release the reserve and call it again."""
        try:
            task()
        except OSError as error:
            if not (is_disk_full(error) and self.release_reserve()):
                raise
            task()

    @contextmanager
    def track_checkpoint(self, byte_count: int) -> Iterator[None]:
        """Let the block write a checkpoint of `byte_count` bytes, or raise Unavailable."""
        with self._lock:
            if (available_bytes := self._get_available_bytes()) < byte_count:
                raise Unavailable(
                    f"the disk is full: {available_bytes:,} bytes are available and the checkpoint "
                    f"needs {byte_count:,}; delete more entries, drop a channel or free space"
                )
            if not self._running_checkpoint_count:
                self._bytes_after_checkpoints = available_bytes
            self._running_checkpoint_count += 1
            # Concurrent writes need space too.
            needs_reserve = available_bytes - self._reserve_bytes < 2 * byte_count
        try:
            if needs_reserve:
                self.release_reserve()
            yield
        finally:
            with self._lock, suppress(OSError):
                self._running_checkpoint_count -= 1
                if not self._running_checkpoint_count:
                    self._bytes_after_checkpoints = 0
                    self._resize_reserve()

    def _get_available_bytes(self) -> int:
        status = os.statvfs(self._directory)
        if not status.f_blocks:  # the file system has no fixed size
            return sys.maxsize
        return status.f_bavail * status.f_frsize + self._reserve_bytes

    def _resize_reserve(self) -> None:
        checkpoint_bytes = min(self._max_checkpoint_bytes, _MAX_RESERVED_CHECKPOINT_BYTES)
        target_bytes = _DELETE_BYTES + checkpoint_bytes // _BLOCK_BYTES * _BLOCK_BYTES
        if self._reserve_bytes > target_bytes:
            self._truncate_reserve(target_bytes)
        elif self._reserve_bytes < target_bytes and not self._running_checkpoint_count:
            # Random bytes, since a compressing file system would store zeros in no space.
            with self._reserve_path.open("ab", buffering=0) as file:
                while self._reserve_bytes < target_bytes:
                    file.write(os.urandom(min(target_bytes - self._reserve_bytes, _BLOCK_BYTES)))
                    self._reserve_bytes = file.tell()

    def _truncate_reserve(self, byte_count: int) -> None:
        os.truncate(self._reserve_path, byte_count)
        self._reserve_bytes = byte_count
