"""A channel's write-ahead log in its own directory, which confines corruption to that channel."""

import logging
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import xxhash

from amserve.api.errors import CorruptData, Unavailable
from amserve.runtime import files
from amserve.storage.archive import ArrayArchive, decode_archive, encode_archive
from amserve.storage.disk_space import DiskSpace, describe_error, is_disk_full
from amserve.storage.log import WriteAheadLog
from amserve.storage.segment import SegmentWriter, checkpoint_wal, read_segment
from amserve.storage.snapshot import open_snapshot, write_snapshot

CHECKPOINT_FILE = "checkpoint.safetensors"
_HEAD_FILE = "head"
_RECOVERY_MARKER_FILE = "recovering"
_SEGMENT_PATTERN = f"log-{'[0-9]' * 20}.sqlite"
# After these errors the record is certainly absent. After any other, above all a failed fsync, the
# disk's contents are unknown, and a retry could acknowledge a write that is not durable.
_RETRYABLE_ERRORS = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_CANTOPEN)
# A record takes space in SQLite's WAL, the segment, a scratch file and the next checkpoint.
_DISK_COPIES_PER_RECORD = 4
# The files and pages that appending to a new segment allocates, rounded up.
_SEGMENT_OVERHEAD_BYTES = 64 << 10

logger = logging.getLogger(__name__)


class SqliteLog(WriteAheadLog):
    """A checkpoint file and a sequence of segments, each named after its first position.

    SQLite treats a corrupt WAL as one that a crash truncated, and silently drops its tail. To
    detect that, the `head` file records the last acknowledged position. It is not synced, so it
    can lag behind the log but never lead it.

    Args:
        directory: The channel's directory.
        disk_space: The free space of its data directory.
        on_open: Called with this log before it opens file descriptors for appending.
    """

    def __init__(
        self, directory: Path, disk_space: DiskSpace, on_open: Callable[[SqliteLog], None]
    ) -> None:
        self.directory = directory
        self._checkpoint_path = directory / CHECKPOINT_FILE
        self._disk_space = disk_space
        self._on_open = on_open
        self._checkpoint_bytes = self._rotated_bytes = 0
        with suppress(OSError):
            self._checkpoint_bytes = self._checkpoint_path.stat().st_size
        self._lock = threading.Lock()
        self._segment_path: Path | None = None
        self._writer: SegmentWriter | None = None
        self._head_descriptor = -1
        self._fatal_error: str | None = None

    def open_checkpoint(self) -> AbstractContextManager[ArrayArchive]:
        """Return `open_snapshot` of the checkpoint. Raises CorruptData if it is missing."""
        try:
            self._checkpoint_path.stat()
        except FileNotFoundError:
            raise CorruptData("the checkpoint is missing") from None
        return open_snapshot(self._checkpoint_path)

    def read_records(self, checkpoint_position: int) -> Iterator[tuple[int, ArrayArchive]]:
        """Yield each record after the checkpoint, with the position of its first write.

        Args:
            checkpoint_position: Position of the last write in the checkpoint.

        Raises:
            CorruptData: A record is damaged or missing.
        """
        last_position = checkpoint_position
        for first_position, path in self._list_segments():
            if first_position <= checkpoint_position:
                continue  # a crash came between the checkpoint and the removal of this segment
            for position, write_count, record in read_segment(path):
                if position != last_position + 1:
                    raise CorruptData(f"the log skips from position {last_position} to {position}")
                self.log_bytes += len(record)
                yield position, decode_archive(record)
                last_position += write_count
        if (head := self._read_head()) > last_position:
            raise CorruptData(f"the log ends at position {last_position}; {head} was acknowledged")

    def count_failed_recoveries(self) -> int:
        """Return how many consecutive processes have died inside `track_recovery`."""
        with suppress(FileNotFoundError):
            return (self.directory / _RECOVERY_MARKER_FILE).stat().st_size
        return 0

    @contextmanager
    def track_recovery(self) -> Iterator[None]:
        """Count a recovery attempt on disk, and reset the count if the process survives it."""
        marker_path = self.directory / _RECOVERY_MARKER_FILE
        with suppress(OSError), marker_path.open("ab") as file:
            file.truncate(file.tell() + 1)  # a sparse file's size can grow on a full disk
        try:
            yield
        finally:
            with suppress(OSError):
                marker_path.unlink()

    def finish_recovery(self, checkpoint_position: int, position: int) -> None:
        """Sync the recovered records, since a retry of any of them will be acknowledged.

        Args:
            checkpoint_position: Position of the last write in the checkpoint.
            position: Position of the last replayed write.
        """
        self._disk_space.set_checkpoint_size(self.directory, self._checkpoint_bytes)
        with suppress(OSError):
            files.sync_path(self.directory)
            self._remove_segments(checkpoint_position)
            for _, path in self._list_segments():
                checkpoint_wal(path)
            if position > checkpoint_position:
                with os.fdopen(self._open_head(), "wb") as head_file:
                    head_file.write(_encode_head(position))

    def admit_record(self, record: ArrayArchive, state_bytes: int) -> None:
        # `state_bytes` counts buffers that a small channel has allocated but does not store.
        checkpoint_bytes = min(state_bytes, 2 * (self._checkpoint_bytes + self.log_bytes))
        self._disk_space.set_checkpoint_size(self.directory, checkpoint_bytes)
        try:
            self._disk_space.admit_write(_DISK_COPIES_PER_RECORD * record.nbytes)
        except Unavailable:
            self.is_full = True
            raise

    def release_reserve(self, record: ArrayArchive) -> bool:
        byte_count = record.nbytes + _SEGMENT_OVERHEAD_BYTES
        can_retry = self.is_full and not self._fatal_error
        return can_retry and self._disk_space.release_reserve(byte_count)

    def append(
        self, record: ArrayArchive, write_count: int, last_position: int, frees_space: bool = False
    ) -> int:
        buffers = encode_archive(record)
        with self._lock:
            if self._fatal_error:
                raise Unavailable(self._fatal_error)
            writer = self._writer or self._open_writer(last_position + 1)
            try:
                writer.append(last_position + 1, write_count, buffers)
            except sqlite3.Error as error:
                if error.sqlite_errorcode in _RETRYABLE_ERRORS:
                    self.is_full |= is_disk_full(error)
                    raise Unavailable(f"cannot write the log: {error}") from error
                raise self._disable_writes(error) from error
            with suppress(OSError):
                os.pwrite(self._head_descriptor, _encode_head(last_position + write_count), 0)
            self.log_bytes += sum(map(len, buffers))
        return last_position + 1

    def rotate(self) -> None:
        with self._lock:
            if self._fatal_error:
                raise Unavailable(self._fatal_error)
            self._close_files()
            self._segment_path, self._rotated_bytes = None, self.log_bytes

    def write_checkpoint(self, archive: ArrayArchive, position: int) -> None:
        byte_count, space = archive.nbytes, self._disk_space
        try:
            with space.track_checkpoint(byte_count):
                space.run_with_reserve(lambda: write_snapshot(self._checkpoint_path, archive))
                self._remove_segments(position)
                space.set_checkpoint_size(self.directory, byte_count)
        except OSError as error:
            raise Unavailable(f"cannot write a checkpoint: {describe_error(error)}") from error
        with self._lock:
            self.log_bytes -= self._rotated_bytes
            self._checkpoint_bytes, self._rotated_bytes, self.is_full = byte_count, 0, False

    def replace_state(self, archive: ArrayArchive, position: int) -> None:
        """Replace the channel's stored state atomically. Runs between appends.

        Args:
            archive: The new serialized state.
            position: Position that the replacement takes in the log.
        """
        self.rotate()
        old_inode = self._checkpoint_path.stat().st_ino
        try:
            self.write_checkpoint(archive, position)
        except Unavailable as error:
            if self._checkpoint_path.stat().st_ino != old_inode:  # renamed but not synced
                raise self._disable_writes(error) from error
            raise

    def close(self) -> None:
        with self._lock:
            self._close_files()

    def close_if_idle(self) -> bool:
        """Close the files unless an append is running, and return whether they were closed."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            self._close_files()
        finally:
            self._lock.release()
        return True

    def detach_after_fork(self) -> None:
        """Leave the open segment to the parent process."""
        if self._writer:
            self._writer.leak_connection()

    def _open_writer(self, position: int) -> SegmentWriter:
        self._on_open(self)
        self._segment_path = self._segment_path or self.directory / f"log-{position:020d}.sqlite"
        try:
            self._head_descriptor = self._open_head()
            self._writer = SegmentWriter(self._segment_path)
            files.sync_path(self.directory)
        except (OSError, sqlite3.Error) as error:
            self._close_files()
            self.is_full |= is_disk_full(error)
            raise Unavailable(f"cannot open the log: {describe_error(error)}") from error
        return self._writer

    def _open_head(self) -> int:
        return os.open(self.directory / _HEAD_FILE, os.O_WRONLY | os.O_CREAT, 0o600)

    def _remove_segments(self, checkpoint_position: int) -> None:
        for first_position, path in self._list_segments():
            if first_position <= checkpoint_position:
                path.with_name(f"{path.name}-wal").unlink(missing_ok=True)
                path.unlink()

    def _close_files(self) -> None:
        if self._writer:
            self._writer.close()
        if self._head_descriptor >= 0:
            os.close(self._head_descriptor)
        self._writer, self._head_descriptor = None, -1

    def _disable_writes(self, error: Exception) -> Unavailable:
        self._fatal_error = f"the disk failed ({error}); the channel is read-only until a restart"
        logger.error("%s: %s", self.directory, self._fatal_error)
        return Unavailable(self._fatal_error)

    def _list_segments(self) -> list[tuple[int, Path]]:
        # Not `glob`, which would report an unreadable directory as empty.
        paths = (path for path in self.directory.iterdir() if path.match(_SEGMENT_PATTERN))
        return sorted((int(path.stem.removeprefix("log-")), path) for path in paths)

    def _read_head(self) -> int:
        try:
            data = (self.directory / _HEAD_FILE).read_bytes()[:16]
        except FileNotFoundError:
            return 0
        position = int.from_bytes(data[:8], "little")
        return position if data == _encode_head(position) else 0


def _encode_head(position: int) -> bytes:
    position_bytes = position.to_bytes(8, "little")
    return position_bytes + xxhash.xxh3_64_digest(position_bytes)
