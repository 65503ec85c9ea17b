"""The keys exactly as they were stored. A search never reads them.

They are in a scratch file if the database has a data directory, and otherwise on the heap. Each
slot has the *location* of its key in that storage. The file is derived data, which recovery
rebuilds from the checkpoint and the log.
"""

import errno
import os
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amserve.api.errors import Unavailable
from amserve.arrays import Floats, Indices
from amserve.kernels.sparse_originals import RowBuffer, RowFile, assign_locations, choose_locations
from amserve.kernels.sparse_table import compute_bound
from amserve.memories.sparse.allocation import allocate_zeros, extend_array, slice_chunks
from amserve.runtime.files import TEMPORARY_PREFIX
from amserve.storage.chunked import ChunkedArray

_MIN_RECLAIMED_KEYS = 64  # amortises the fixed cost of a compaction


class OriginalKeys:
    """Allocates locations. New keys overwrite removed ones, and `export_keys` erases the rest.

    No location is reused or moved while an export is alive, so that it needs no copy.

    Attributes:
        directory: Where the first write creates the file, or None to use the heap.
    """

    def __init__(self, key_dim: int) -> None:
        self.directory: Path | None = None
        self._key_dim = key_dim
        self._storage = RowBuffer(key_dim, allocate_zeros)
        self._remove_file: weakref.finalize[..., Any] | None = None
        self._location_count = self._reused_count = 0
        self._location_by_slot = np.zeros(0, np.int32)
        self._free_locations = array("i")
        self._exports: set[int] = set()  # the ids of the live exports
        self._is_erasure_pending = False  # whether a live export prevented an erasure
        self._lock = threading.Lock()  # serialises access to the storage and to the locations

    @property
    def nbytes(self) -> int:
        index_bytes = 4 * (len(self._free_locations) + len(self._location_by_slot))
        return self._location_count * self._storage.heap_row_bytes + index_bytes

    @property
    def heap_key_bytes(self) -> int:
        """The heap bytes that one more key needs."""
        return 4 if self.directory else 4 * self._key_dim

    def stage_keys(self, slots: Indices, keys: Floats, must_accept: bool) -> Indices:
        """Write `keys` (n, key_dim) to unused locations, and return those.

        Args:
            slots: The (n,) slots of the keys.
            keys: The keys to add.
            must_accept: Whether to move all keys to the heap if the file cannot be written.

        Raises:
            Unavailable: The file cannot be written.
        """
        if not len(keys):
            self._reused_count = 0
            return np.empty(0, np.int64)
        with self._lock:
            free = self._free_locations
            self._location_by_slot = extend_array(self._location_by_slot, compute_bound(slots))
            self._reused_count = reused_count = 0 if self._exports else min(len(keys), len(free))
            location_count = self._location_count + len(keys) - reused_count
            locations = choose_locations(free, reused_count, len(keys), self._location_count)
            try:
                if self.directory and not self._remove_file:
                    self._create_file(self.directory)
                self._storage.write_rows(locations, keys, location_count)
            except OSError as error:
                with suppress(OSError):  # return the space of a partial write
                    self._storage.truncate_rows(self._location_count)
                if not must_accept:
                    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                    cause = "the disk is full" if is_full else "cannot write the key file"
                    raise Unavailable(f"{cause}: {error.strerror}") from error
                self._move_to_heap()
                self._storage.write_rows(locations, keys, location_count)
        return locations

    def commit_keys(self, slots: Indices, locations: Indices, removed_slots: Indices) -> None:
        """Free the keys in `removed_slots`, and keep those of the last `stage_keys`."""
        self._location_count += len(slots) - self._reused_count
        if self._reused_count:
            del self._free_locations[-self._reused_count :]
        by_slot, free = self._location_by_slot, self._free_locations
        assign_locations(by_slot, free, removed_slots, slots, locations)

    @property
    def needs_compaction(self) -> bool:
        """Whether most of the heap is free. Without a directory, no checkpoint releases it."""
        free_count = len(self._free_locations)
        return not self.directory and 2 * free_count > self._location_count + _MIN_RECLAIMED_KEYS

    def read_keys(self, slots: NDArray[np.integer]) -> Floats:
        """Return the (n, key_dim) keys in `slots`."""
        with self._lock:
            return self._read_locations(self._location_by_slot[slots].astype(np.int64))

    def export_keys(self, slots: NDArray[np.integer]) -> ChunkedArray:
        """Erase the removed keys, and return those in `slots`, which are all the live ones."""
        with suppress(OSError):  # a full copy-on-write file system refuses even an overwrite
            self.compact_storage(slots)
        locations = self._location_by_slot[slots]
        self._exports.add(id(locations))
        weakref.finalize(locations, self._release_export, id(locations)).atexit = False

        def iter_chunks() -> Iterator[Floats]:
            for chunk in slice_chunks(len(locations), self._key_dim):
                with self._lock:
                    keys = self._read_locations(locations[chunk].astype(np.int64))
                yield keys

        return ChunkedArray(np.float32, (len(slots), self._key_dim), iter_chunks)

    def compact_storage(self, live_slots: NDArray[np.integer]) -> None:
        """Move the last keys over the removed ones and truncate. This needs no free disk space."""
        with self._lock:
            self._is_erasure_pending = bool(self._exports)
            if self._exports:
                return
        if self._free_locations:
            live_count, free = len(live_slots), np.array(self._free_locations, np.int64)
            slots = live_slots[self._location_by_slot[live_slots] >= live_count]
            targets = np.sort(free[free < live_count])
            for chunk in slice_chunks(len(slots), self._key_dim):
                keys = self.read_keys(slots[chunk])
                with self._lock:
                    self._storage.write_rows(targets[chunk], keys, self._location_count)
            with self._lock:
                self._location_by_slot[slots] = targets
                self._location_count, self._free_locations = live_count, array("i")
        with self._lock:  # also erases the keys of a discarded write
            self._storage.truncate_rows(self._location_count)

    def _release_export(self, export_id: int) -> None:
        """Forget an export, and zero the removed keys that it protected. May overlap a write."""
        # The garbage collector can call this in a thread that holds the lock.
        if not self._is_erasure_pending or not self._lock.acquire(blocking=False):
            self._exports.discard(export_id)
            return
        try:
            self._exports.discard(export_id)
            if not self._exports:
                self._is_erasure_pending, free = False, np.sort(self._free_locations[:]).astype(int)
                for chunk in slice_chunks(len(free), self._key_dim):
                    zeros = np.zeros((len(free[chunk]), self._key_dim), np.float32)
                    with suppress(OSError):
                        self._storage.write_rows(free[chunk], zeros, self._location_count)
        finally:
            self._lock.release()

    def _read_locations(self, locations: Indices) -> Floats:
        try:
            return self._storage.read_rows(locations)
        except OSError as error:
            raise Unavailable(f"cannot read the key file: {error.strerror}") from error

    def _create_file(self, directory: Path) -> None:
        descriptor, path = tempfile.mkstemp(prefix=f"{TEMPORARY_PREFIX}keys-", dir=directory)
        os.close(descriptor)
        self._storage = RowFile(self._key_dim, allocate_zeros, os.fsencode(path))
        self._remove_file = weakref.finalize(self, _remove_file, path, os.getpid())

    def _move_to_heap(self) -> None:
        buffer, count = RowBuffer(self._key_dim, allocate_zeros), self._location_count
        # A free location may hold a partial write, which fails its checksum.
        used_locations = np.setdiff1d(np.arange(count), self._free_locations)
        for chunk in slice_chunks(len(used_locations), self._key_dim):
            locations = used_locations[chunk]
            buffer.write_rows(locations, self._read_locations(locations), count)
        self._storage, self.directory = buffer, None
        if self._remove_file:
            self._remove_file()


def _remove_file(path: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child leaves the file to its parent
        with suppress(OSError):
            Path(path).unlink()
