"""One segment file of a channel's log: a SQLite table of checksummed records."""

import ctypes
import sqlite3
import struct
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import xxhash

from amserve.api.conversion import Buffer
from amserve.api.errors import CorruptData, Unavailable
from amserve.runtime.files import replace_atomically
from amserve.storage.archive import split_buffers

_PART_BYTES = 1 << 20
# Twice the size at which SQLite reuses its WAL, so that only a large record causes a truncation.
_MAX_IDLE_WAL_BYTES = 8 << 20
_COLUMNS = "position, writes, part, checksum, body"
_TABLE, _FORMAT_1_TABLE = "records_v2", "records"
# A release that reads only format 1 would misread the records. The view makes its query fail with
# an error that names the cause, even if the checkpoint has format 1.
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS {_TABLE} (
    position INTEGER, writes INTEGER, part INTEGER, checksum BLOB, body BLOB
);
CREATE VIEW IF NOT EXISTS {_FORMAT_1_TABLE} AS
    SELECT * FROM "format 2: this log needs a newer amserve"
"""
_INSERT = f"INSERT INTO {_TABLE} VALUES (?, ?, ?, ?, ?)"
# These errors are caused by the environment and do not imply that the file is corrupt.
_TRANSIENT_ERRORS = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL)


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    # The data directory is locked, so SQLite needs neither file locks nor a -shm file.
    uri = f"{path.as_uri()}?mode={mode}&vfs=unix-none"
    connection = sqlite3.connect(uri, isolation_level=None, check_same_thread=False, uri=True)
    try:
        connection.execute("PRAGMA locking_mode=EXCLUSIVE")
        # In WAL mode only FULL syncs at each commit. On macOS only F_FULLFSYNC reaches the disk.
        connection.execute("PRAGMA synchronous=FULL")
        connection.execute("PRAGMA fullfsync=ON")
        connection.execute("PRAGMA cache_size=-256")
        connection.execute(f"PRAGMA journal_size_limit={_MAX_IDLE_WAL_BYTES}")
    except BaseException:
        connection.close()
        raise
    return connection


def _compute_checksum(position: int, write_count: int, part_index: int, body: bytes) -> bytes:
    digest = xxhash.xxh3_64(struct.pack("<qqq", position, write_count, part_index))
    digest.update(body)
    return digest.digest()


def _create_segment(path: Path) -> None:
    """Create the file and its table atomically, so that a missing table implies corruption."""
    with replace_atomically(path) as temporary, closing(_connect(temporary, "rw")) as connection:
        connection.executescript(
            f"PRAGMA synchronous=OFF; PRAGMA journal_mode=OFF; {_SCHEMA}; PRAGMA journal_mode=WAL"
        )


def checkpoint_wal(path: Path) -> None:
    """Copy SQLite's WAL into the segment and sync it: after a crash it may be only in cache."""
    if path.with_name(f"{path.name}-wal").exists():
        with suppress(sqlite3.Error), closing(_connect(path, "rw")) as connection:
            connection.execute("PRAGMA wal_checkpoint")


class SegmentWriter:
    """A segment that is open for appending. Methods raise sqlite3.Error or OSError."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            _create_segment(path)
        self._connection = _connect(path, "rw")
        try:
            # An empty segment of format 1 may have this name.
            self._connection.executescript(f"PRAGMA journal_mode=WAL; {_SCHEMA}")
        except BaseException:
            self.close()
            raise

    def append(self, position: int, write_count: int, buffers: Sequence[Buffer]) -> None:
        """Commit and sync one record, whose first write is at `position`."""
        rows = (
            (
                position,
                write_count,
                part,
                _compute_checksum(position, write_count, part, body),
                body,
            )
            for part, body in enumerate(split_buffers(buffers, _PART_BYTES))
        )
        with self._connection:
            if sum(map(len, buffers)) >= _PART_BYTES:
                self._connection.execute("BEGIN")
            self._connection.executemany(_INSERT, rows)

    def close(self) -> None:
        self._connection.close()

    def leak_connection(self) -> None:
        """Prevent closing in a forked child, which would delete the parent's WAL."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._connection))


def read_segment(path: Path) -> Iterator[tuple[int, int, bytearray]]:
    """Yield the first position, the write count and the bytes of each record."""
    record = bytearray()
    try:
        # A read-write connection would discard a damaged WAL, including its salvageable frames.
        with closing(_connect(path, "ro")) as connection:
            is_current = connection.execute(f"PRAGMA table_info({_TABLE})").fetchall()
            table = _TABLE if is_current else _FORMAT_1_TABLE
            rows = connection.execute(f"SELECT {_COLUMNS} FROM {table} ORDER BY rowid")
            for position, write_count, part, checksum, body in rows:
                is_intact = checksum == _compute_checksum(position, write_count, part, body)
                if not is_intact or part * _PART_BYTES != len(record):
                    raise CorruptData(f"{path.name} contains a damaged record")
                record += body
                if len(body) < _PART_BYTES:
                    yield position, write_count, record
                    record = bytearray()
    except (sqlite3.Error, struct.error, TypeError, UnicodeError) as error:
        is_transient = getattr(error, "sqlite_errorcode", 0) & 0xFF in _TRANSIENT_ERRORS
        error_type = Unavailable if is_transient else CorruptData
        raise error_type(f"cannot read {path.name}: {error}") from None
    if record:
        raise CorruptData(f"{path.name} ends with a truncated record")
