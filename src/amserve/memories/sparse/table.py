"""The entries of a sparse memory, as rows in write order."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Floats, Indices
from amserve.kernels.parallel import run_in_parallel
from amserve.kernels.sparse_keys import SKETCH_BYTES, KeyStore
from amserve.kernels.sparse_table import assign_rows, compute_bound, register_rows, tombstone_rows
from amserve.memories.base import EntryBatch
from amserve.memories.sparse.allocation import (
    add_headroom,
    allocate_zeros,
    extend_array,
    slice_chunks,
)

type Rows = NDArray[np.int32]

# Matches the struct Entry in kernels/sparse_keys.pxd. ENTRY_FIELDS are also snapshot arrays.
ENTRY_FIELDS = ["digest", "norm", "step", "spread", "scope", "slot"]
_ENTRY_FORMATS = ["u8", "f4", "f4", "f4", "i4", "i4"]
ENTRY_DTYPE = np.dtype({"names": ENTRY_FIELDS, "formats": _ENTRY_FORMATS}, align=True)
_RAW_DTYPE = np.dtype((np.void, ENTRY_DTYPE.itemsize))  # copies much faster than named fields
TOMBSTONE = -2  # the scope of a removed row
MAX_ENTRIES = 1 << 25  # keeps offsets into the posting lists within 32 bits


class EntryTable:
    """Append-only rows. A write is staged from `row_count` on, where recalls do not read.

    A removed entry remains as a tombstone until a rebuild replaces the table. No other part of a
    committed row changes.

    Args:
        entry_count: Expected number of rows. The initial capacity is 50% larger.
        key_dim: Length of a key.
        value_dim: Length of a value, or None.
        centre: (key_dim,) origin for int8 quantisation, or None to store float32 directions.
    """

    def __init__(
        self, entry_count: int, key_dim: int, value_dim: int | None, centre: Floats | None
    ) -> None:
        capacity = add_headroom(entry_count)
        has_sketches = centre is not None and key_dim > SKETCH_BYTES
        self.key_dim, self.centre = key_dim, centre
        self.row_count = self.live_count = 0
        self.row_by_slot: Rows = allocate_zeros((capacity,), np.int32)
        self.scope_sizes: Indices = np.zeros(64, np.int64)
        self._set_row_arrays(
            allocate_zeros((capacity,), ENTRY_DTYPE),
            allocate_zeros((capacity, key_dim), "f4" if centre is None else "i1"),
            allocate_zeros((capacity, SKETCH_BYTES if has_sketches else 0), np.uint8),
            allocate_zeros((capacity, value_dim or 0), np.float32),
        )

    @property
    def nbytes(self) -> int:
        return self.row_count * self._row_bytes + self.row_by_slot.nbytes + self.scope_sizes.nbytes

    def get_live_rows(self) -> Indices:
        """Return the ascending rows that are not tombstones."""
        return np.flatnonzero(self.scopes[: self.row_count] != TOMBSTONE)

    def reconstruct_keys(self, rows: Indices) -> Floats:
        """Return the approximate (n, key_dim) keys in `rows`, from their norms and directions."""
        keys = self.keys.read_directions(rows)
        keys *= self.entries["norm"][rows, None]
        return keys

    def reserve_rows(self, slots: Indices, scopes: Indices) -> bool:
        """Make room for new rows with these `slots` and `scopes`. Safe during recalls.

        Returns whether any array was reallocated. Every row keeps its index.
        """
        row_count = self.row_count + len(slots)
        slot_count, scope_count = compute_bound(slots), compute_bound(scopes)
        if (
            row_count <= len(self.entries)
            and slot_count <= len(self.row_by_slot)
            and scope_count <= len(self.scope_sizes)
        ):
            return False
        self.row_by_slot = extend_array(self.row_by_slot, slot_count)
        self.scope_sizes = extend_array(self.scope_sizes, scope_count)
        if row_count > len(self.entries):
            self._set_row_arrays(*[extend_array(array, row_count) for array in self._row_arrays])
        return True

    def stage_rows(self, batch: EntryBatch) -> None:
        """Write the added entries of `batch` to the reserved rows from `row_count` on."""
        added_count, first_row = len(batch.keys), self.row_count
        arguments = batch.keys, first_row, True
        run_in_parallel(self.keys.write_keys, added_count, self.key_dim, *arguments)
        assign_rows(self.entries, first_row, batch.slots, batch.scopes)
        if batch.values is not None:
            self.values[first_row : first_row + added_count] = batch.values

    def stage_copies(
        self, source: Self, rows: Indices, read_keys: Callable[[Indices], Floats]
    ) -> None:
        """Reserve rows from `row_count` on, and copy `rows` of `source` to them.

        If the centres differ, `read_keys(rows)` supplies the keys to quantise, at any scale.
        """
        self.reserve_rows(source.slots[rows].astype(np.int64), source.scopes[rows].astype(np.int64))
        targets = slice(self.row_count, self.row_count + len(rows))
        _gather_rows(source.entries.view(_RAW_DTYPE), rows, self.entries.view(_RAW_DTYPE)[targets])
        _gather_rows(source.values, rows, self.values[targets])
        if np.array_equal(self.centre, source.centre):  # type: ignore[arg-type]
            _gather_rows(source.directions, rows, self.directions[targets])
            _gather_rows(source.sketches, rows, self.sketches[targets])
            return
        for chunk in slice_chunks(len(rows), self.key_dim):
            keys = read_keys(rows[chunk])
            self.keys.write_keys(keys, targets.start + chunk.start, False, 0, len(keys))

    def commit_rows(self, added_count: int) -> None:
        """Make the first `added_count` staged rows live."""
        row_count = self.row_count + added_count
        register_rows(self.entries, self.row_by_slot, self.scope_sizes, self.row_count, row_count)
        self.row_count = row_count
        self.live_count += added_count

    def remove_rows(self, rows: Rows) -> None:
        """Make the distinct live `rows` tombstones."""
        tombstone_rows(self.entries, self.scope_sizes, rows)
        self.live_count -= len(rows)

    def _set_row_arrays(self, *arrays: NDArray[Any]) -> None:
        self.entries, self.directions, self.sketches, self.values = self._row_arrays = arrays
        self._row_bytes = sum(array[:1].nbytes for array in arrays)
        origin = np.zeros(self.key_dim, np.float32) if self.centre is None else self.centre
        self.keys = KeyStore(self.entries, self.directions, origin, self.sketches)
        self.scopes, self.slots = self.entries["scope"], self.entries["slot"]


def sample_indices(population: int, sample_size: int) -> Indices:
    """Return up to `sample_size` distinct indices below `population`.

    The golden-ratio stride spreads every contiguous part of the result evenly over that range.
    """
    stride = int(population * 0.6180339887)
    while math.gcd(stride, population) > 1:
        stride += 1
    return np.arange(min(sample_size, population)) * stride % max(population, 1)


def _gather_rows(source: NDArray[Any], rows: Indices, target: NDArray[Any]) -> None:
    # The default, mode="raise", would buffer the output in a temporary copy.
    np.take(source, rows, axis=0, out=target, mode="clip")
