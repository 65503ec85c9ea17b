"""The `sparse` kind: its options, and its implementation of `Memory`."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np

from amserve.arrays import Arrays, Floats, Indices
from amserve.kernels.sparse_encoder import MAX_RANK
from amserve.kernels.sparse_keys import SKETCH_BYTES
from amserve.memories.base import (
    Commit,
    EntryBatch,
    Memory,
    Options,
    Query,
    RecallOptions,
    RecallResult,
)
from amserve.memories.sparse import refit, snapshot
from amserve.memories.sparse.encoder import ACTIVE_UNITS
from amserve.memories.sparse.originals import OriginalKeys
from amserve.memories.sparse.rebuild_policy import MAX_EXACT_ENTRIES
from amserve.memories.sparse.table import ENTRY_DTYPE, MAX_ENTRIES
from amserve.memories.sparse.writer import IndexWriter

EntryCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_ENTRIES)]


class SparseOptions(Options, frozen=True, kw_only=True):
    """Options of a `sparse` channel.

    Attributes:
        capacity: Number of entries beyond which a store is rejected.
        max_entries: Number of entries beyond which the engine evicts.
        max_entries_per_scope: Number of a scope's entries beyond which its own are evicted.
        max_bytes: Estimated size of all entries beyond which the engine evicts.
        eviction: "fifo" evicts the oldest stores first, and "lru" the least recently used entries.
        key_storage: "float32" keeps each key as it was stored, for `get`, `scan` and snapshots.
            "int8" keeps only the direction that the search uses, which may be quantised.
    """

    capacity: EntryCount | None = None
    max_entries: EntryCount | None = None
    max_entries_per_scope: EntryCount | None = None
    max_bytes: Annotated[int, msgspec.Meta(ge=1, le=1 << 53)] | None = None
    eviction: Literal["fifo", "lru"] = "fifo"
    key_storage: Literal["float32", "int8"] = "float32"

    def __post_init__(self) -> None:
        if self.capacity and self.max_entries:
            raise ValueError(
                f"set capacity={self.capacity} or max_entries={self.max_entries}, not both"
            )


class SparseRecallOptions(RecallOptions, frozen=True, kw_only=True):
    """`effort` multiplies the search budget. Larger values are slower and closer to exact."""

    effort: Annotated[float, msgspec.Meta(gt=0, le=1e6)] = 1.0


class Sparse(Memory):
    """Approximate nearest-neighbour search by cosine. `Memory` documents the methods."""

    options_type = SparseOptions
    recall_options_type = SparseRecallOptions
    state_version = 2
    capacity = MAX_ENTRIES
    directional = allows_duplicate_keys = supports_ttl = supports_scopes = supports_metadata = True
    entry_scoring = "cosine"

    def __init__(self, options: SparseOptions) -> None:
        self._options, self.value_dim = options, options.value_dim
        originals = OriginalKeys(options.key_dim) if options.key_storage == "float32" else None
        self._originals = originals
        self._writer = IndexWriter.create_empty(options, originals)

    @classmethod
    def estimate_footprint(cls, options: SparseOptions) -> tuple[int, int]:
        dim, value_bytes = options.key_dim, 4 * (options.value_dim or 0)
        key_bytes = 4 * dim if dim <= refit.MAX_EXACT_DIM else dim + SKETCH_BYTES
        row_bytes = ENTRY_DTYPE.itemsize + key_bytes + value_bytes + 8 * (ACTIVE_UNITS + 2)
        exact_count = min(options.max_entries or options.capacity or MAX_ENTRIES, MAX_EXACT_ENTRIES)
        return (1 << 20) + 4 * dim * (exact_count + MAX_RANK), row_bytes * 5 // 4

    def set_scratch_directory(self, directory: Path) -> None:
        if self._originals:
            self._originals.directory = directory

    def estimate_working_bytes(self, row_count: int, is_train: bool) -> int:
        # The second index of a rebuild is within the process's allowance for one copy of its state.
        writer, originals = self._writer, self._originals
        entry_count = writer.index.table.live_count + row_count
        byte_count = row_count * originals.heap_key_bytes if originals else 0
        if writer.policy.needs_resize(entry_count, row_count):
            byte_count += refit.estimate_working_bytes(entry_count, self._options.key_dim)
        return byte_count

    @property
    def nbytes(self) -> int:
        index, byte_count = self._writer.index, self._originals.nbytes if self._originals else 0
        return byte_count + index.table.nbytes + index.postings.nbytes + index.encoder.nbytes

    @property
    def default_min_score(self) -> float:
        return 1.0  # the engine calibrates the threshold of every scope

    @property
    def max_inline_rows(self) -> int:
        index = self._writer.index
        return int(1e6 / index.estimate_cue_nanos(index.table.live_count))

    def recall(self, cues: Floats, query: Query) -> RecallResult:
        index, effort = self._writer.index, query.options.effort
        scores, slots = index.search(
            cues, query.k, query.scope, effort, query.expires, query.now, query.slot_filter
        )
        if self.value_dim is None:
            return RecallResult(scores, None, slots)
        values = index.table.values[index.table.row_by_slot[slots]]
        values[slots < 0] = np.nan
        return RecallResult(scores, values, slots)

    def read_entries(self, slots: Indices) -> tuple[Floats, Floats | None]:
        index = self._writer.index
        rows = index.table.row_by_slot[slots].astype(np.int64)
        return index.read_keys(rows), index.table.values[rows] if self.value_dim else None

    def read_directions(self, slots: Indices) -> Floats:
        if self._originals:
            return self._originals.read_keys(slots)
        table = self._writer.index.table
        return table.keys.read_directions(table.row_by_slot[slots].astype(np.int64))

    def get_details(self) -> dict[str, int | float | str]:
        index = self._writer.index
        encoder = index.encoder
        return {
            "width": encoder.width,
            "active_units": encoder.active_units,
            "lens_dim": encoder.whitening.output_dim if encoder.whitening else 0,
            "key_bits": 8 * index.table.directions.itemsize,
        }

    def export_state(self) -> Arrays:
        return snapshot.to_arrays(self._writer)

    def load_state(self, arrays: Arrays, slots: Indices, label_count: int) -> None:
        self._writer = snapshot.from_arrays(arrays, slots, self._options, self._originals)

    def stage_entries(self, batch: EntryBatch, replay: bool) -> Commit:
        if (originals := self._originals) is None:
            return self._writer.stage_entries(batch)
        locations = originals.stage_keys(batch.slots, batch.keys, replay)
        commit_index = self._writer.stage_entries(batch)

        def commit() -> None:
            commit_index()
            originals.commit_keys(batch.slots, locations, batch.removed_slots)
            if len(batch.removed_slots) and originals.needs_compaction:
                table = self._writer.index.table
                originals.compact_storage(table.slots[table.get_live_rows()])

        return commit
