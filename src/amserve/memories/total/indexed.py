"""Any number of entries. A `sparse` index routes each cue to a small set of weights.

Each block of `MAX_SET_SIZE` consecutive slots is solved from zero whenever one of its entries
changes, so a write costs the same at any size. A block whose keys are too close for one set of
weights is split, so no distinct key is rejected. The weights are a function of the block's entries:
snapshots omit them, and no removed entry leaves a trace in them.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Self

import numpy as np

from amserve.api.errors import CapacityExceeded, CorruptData
from amserve.arrays import Arrays, Doubles, Floats, Indices
from amserve.encoders.projection import next_power_of_two
from amserve.kernels.algebra import compute_row_norms
from amserve.kernels.parallel import run_in_parallel
from amserve.kernels.total import (
    INDEX_EXTRA_COLUMNS,
    MAX_RELATIVE_ERROR,
    MAX_SET_SIZE,
    WeightSet,
    build_index_keys,
    fit_weight_sets,
    gather_entries,
)
from amserve.memories.base import Commit, EntryBatch, Query
from amserve.memories.parts import NO_SLOTS, add_prefix, select_prefix
from amserve.memories.sparse.memory import Sparse, SparseOptions, SparseRecallOptions
from amserve.memories.total.entries import check_key_norms, propose_scalers
from amserve.memories.total.options import Layout, TotalOptions, create_network
from amserve.storage.chunked import CHUNK_BYTES, ChunkedArray
from amserve.storage.validation import STORABLE_RANGE, iter_array_chunks, require_array

MAX_ENTRIES = 1 << 24
_MATCH_QUERY = Query(1, SparseRecallOptions(), 0, None, 0)
# Any near entries serve as competitors, and proving that they are the nearest is slow.
_COMPETITOR_QUERY = Query(4, SparseRecallOptions(effort=0.25), 0, None, 0)
_SCALER_SAMPLE_SIZE = 64
_PASSES_PER_SOLVE = 15  # typical cost of a solve in forward passes, for scheduling
_SET_OVERHEAD_BYTES = 800  # the Python objects of a `WeightSet`


def _build_index_options(options: TotalOptions) -> SparseOptions:
    key_dim = options.key_dim + INDEX_EXTRA_COLUMNS * Layout(options).has_scaler
    return SparseOptions(key_dim=key_dim, seed=options.seed, key_storage="int8")


def _build_index_batch(
    removed_slots: Indices, slots: Indices, keys: Floats, scaler: Doubles | None
) -> EntryBatch:
    index_keys = keys if scaler is None else build_index_keys(keys, scaler)
    return EntryBatch(removed_slots, slots, index_keys, None, None, np.zeros(len(slots), np.int64))


class IndexedEntries:
    """The entries of a growing channel. The methods are those of `Memory`.

    Attributes:
        sets_by_slot: The `WeightSet` of each slot, or None if it is free.
        count: Number of entries.
        set_count: Number of sets of weights.
        forward_nanos: Estimated time of a forward pass through one of them, in nanoseconds.
        scaler: Shifts and factors, (2, key_dim), under which short keys are indexed, or None.
    """

    def __init__(self, options: TotalOptions) -> None:
        layout, self._index_options = Layout(options), _build_index_options(options)
        sizes = [next_power_of_two(size) for size in range(1, MAX_SET_SIZE + 1)]
        densities = [layout.compute_set_density(size) for size in sizes]
        networks = {density: create_network(options, density) for density in set(densities)}
        self._networks = [networks[density] for density in densities]  # by entry count - 1
        self._network = self._networks[-1]
        self._weight_bytes = sum(network.sign_table.nbytes for network in networks.values())
        self._index = Sparse(self._index_options)
        self.sets_by_slot: list[WeightSet | None] = []
        self.count = self.set_count = 0
        self.forward_nanos = self._network.forward_nanos
        self.scaler: Doubles | None = None
        # The entries that `scaler` describes, and the entry count at which they were sampled.
        self._scaler_slots: set[int] = set()
        self._scaler_count = 0

    @staticmethod
    def estimate_footprint(options: TotalOptions) -> tuple[int, int]:
        layout = Layout(options)
        index_fixed, index_entry = Sparse.estimate_footprint(_build_index_options(options))
        set_bytes = 8 * layout.compute_set_density(MAX_SET_SIZE) * layout.width
        set_bytes += _SET_OVERHEAD_BYTES + 16 * options.key_dim * layout.has_scaler
        entry_bytes = 24 + 4 * (options.key_dim + layout.value_dim) + set_bytes // MAX_SET_SIZE
        return index_fixed + 2 * set_bytes, index_entry + entry_bytes

    @staticmethod
    def estimate_working_bytes(options: TotalOptions, entry_count: int, row_count: int) -> int:
        """Return the temporary bytes of a write of `row_count` rows among `entry_count` entries."""
        row_bytes = 4 * (options.key_dim + (options.value_dim or options.key_dim))
        # Each written slot may replace a whole set. Its rows are gathered, merged and copied.
        replaced_count = min(MAX_SET_SIZE * row_count, entry_count)
        return row_bytes * (2 * row_count + 4 * replaced_count)

    @property
    def nbytes(self) -> int:
        return self._weight_bytes + 8 * len(self.sets_by_slot) + self._index.nbytes

    @property
    def search_nanos(self) -> float:
        """The estimated time of `find_candidates` for one cue, in nanoseconds."""
        return 2e6 / (self._index.max_inline_rows or 0.5)

    def find_candidates(self, cues: Floats) -> Indices:
        """Return slots of shape (n, candidates): each cue's match, then competitors or -1.

        The index guarantees that the match of a stored key is its own entry.
        """
        if self.scaler is not None:
            cues = build_index_keys(cues, self.scaler)
        matches = self._index.recall(cues, _MATCH_QUERY)
        assert matches.slots is not None
        rows = (matches.scores[:, 0] < 1).nonzero()[0]
        if not len(rows):
            return matches.slots
        candidates = np.full((len(cues), 1 + _COMPETITOR_QUERY.k), -1)
        candidates[:, :1] = matches.slots
        candidates[rows, 1:] = self._index.recall(cues.take(rows, 0), _COMPETITOR_QUERY).slots
        return candidates

    def read_entries(self, slots: Indices) -> tuple[Floats, Floats]:
        return gather_entries(self.sets_by_slot, np.ascontiguousarray(slots), self._network)

    def stage_entries(self, batch: EntryBatch, replay: bool) -> Commit:
        assert batch.values is not None
        if not self._network.has_scaler:
            check_key_norms(compute_row_norms(batch.keys))
        commit_sets = self._stage_sets(batch, can_reject=not replay and batch.slots.size > 0)
        commit_index = self._stage_index(batch, replay)

        def commit() -> None:
            commit_sets()
            commit_index()

        return commit

    def _stage_sets(self, batch: EntryBatch, can_reject: bool) -> Commit:
        """Stage new sets for every block that `batch` changes."""
        assert batch.values is not None
        sets_by_slot, removed_slots = self.sets_by_slot, batch.removed_slots.tolist()
        blocks = {slot // MAX_SET_SIZE for slot in (*removed_slots, *batch.slots.tolist())}
        old_sets = {
            weight_set
            for block in blocks
            for weight_set in sets_by_slot[block * MAX_SET_SIZE : (block + 1) * MAX_SET_SIZE]
            if weight_set
        }
        old_slots = {slot for weight_set in old_sets for slot in weight_set.slots.tolist()}
        slots, keys, values = batch.slots, batch.keys, batch.values
        if retained := old_slots.difference(removed_slots):
            retained_slots = np.fromiter(retained, np.int64, len(retained))
            retained_keys, retained_values = self.read_entries(retained_slots)
            slots = np.concatenate([retained_slots, slots])
            keys = np.concatenate([retained_keys, keys])
            values = np.concatenate([retained_values, values])
        new_sets = self._fit_blocks(slots, keys, values, can_reject)
        growth = sum(map(_get_set_bytes, new_sets)) - sum(map(_get_set_bytes, old_sets))
        slot_count = (max(blocks, default=0) + 1) * MAX_SET_SIZE

        # The reference in `_old_sets` defers their deallocation until recalls have resumed.
        def commit(_old_sets: set[WeightSet] = old_sets) -> None:
            sets_by_slot.extend([None] * (slot_count - len(sets_by_slot)))
            for slot in removed_slots:
                sets_by_slot[slot] = None
            for weight_set in new_sets:
                for slot in weight_set.slots.tolist():
                    sets_by_slot[slot] = weight_set
            self.count += len(batch.slots) - len(removed_slots)
            self.set_count += len(new_sets) - len(_old_sets)
            self._weight_bytes += growth

        return commit

    def _fit_blocks(
        self, slots: Indices, keys: Floats, values: Floats, can_reject: bool
    ) -> list[WeightSet]:
        """Return the fitted sets of all the entries of some blocks, which are in any order."""

        def create_set(rows: Indices, scaler: Doubles | None) -> WeightSet:
            arrays = slots[rows], keys.take(rows, 0), values.take(rows, 0)
            return WeightSet(self._networks[len(rows) - 1], *arrays, scaler)

        order, has_scaler = slots.argsort(), self._network.has_scaler
        blocks = slots[order] // MAX_SET_SIZE
        starts = np.flatnonzero(blocks[1:] != blocks[:-1]) + 1
        bounds = pairwise([0, *starts.tolist(), len(slots)]) if len(slots) else ()
        groups = [
            (rows := order[start:stop], propose_scalers(keys[rows])[0] if has_scaler else None)
            for start, stop in bounds
        ]
        fitted_sets = []
        while groups:
            weight_sets = [create_set(*group) for group in groups]
            nanos = _PASSES_PER_SOLVE * len(groups[0][0]) * self._network.forward_nanos
            run_in_parallel(fit_weight_sets, len(weight_sets), nanos, weight_sets)
            attempts, groups = zip(weight_sets, groups, strict=True), []
            for weight_set, (rows, scaler) in attempts:
                if weight_set.is_accurate or (len(rows) == 1 and not can_reject):
                    fitted_sets.append(weight_set)
                elif len(rows) == 1:
                    raise CapacityExceeded(
                        f"the weights cannot fit a value within a relative error of "
                        f"{MAX_RELATIVE_ERROR:g}; it is too small for float32",
                        argument="values",
                    )
                else:  # alternate rows, since consecutive keys are the likeliest to be close
                    groups += (rows[::2], scaler), (rows[1::2], scaler)
        return fitted_sets

    def _stage_index(self, batch: EntryBatch, replay: bool) -> Commit:
        """Stage `batch` in the index, or a new index if short keys get another scaler.

        The scaler describes a sample of the entries. It is refitted when their number has doubled
        or one of the sample is removed, which takes constant amortised time.
        """
        index, scaler = self._index, self.scaler
        scaler_slots, scaler_count = self._scaler_slots, self._scaler_count
        count = self.count + len(batch.slots) - len(batch.removed_slots)
        removed_slots, slots, keys = batch.removed_slots, batch.slots, batch.keys
        if self._network.has_scaler and (
            count >= 2 * scaler_count or not scaler_slots.isdisjoint(removed_slots.tolist())
        ):
            retained = np.setdiff1d(_list_slots(self.sets_by_slot), removed_slots, True)
            all_slots = np.concatenate([retained, slots])
            all_keys = np.concatenate([self.read_entries(retained)[0], keys])
            size = min(count, _SCALER_SAMPLE_SIZE)
            rows = (2 * np.arange(size) + 1) * count // (2 * size)
            scaler_slots, scaler_count = set(all_slots[rows].tolist()), count
            scaler = propose_scalers(all_keys[rows])[0]
            if self.scaler is None or (scaler != self.scaler).any():
                index, removed_slots = Sparse(self._index_options), NO_SLOTS
                slots, keys = all_slots, all_keys
        index_batch = _build_index_batch(removed_slots, slots, keys, scaler)
        commit_index = index.stage_entries(index_batch, replay)

        def commit() -> None:
            commit_index()
            self._index, self.scaler = index, scaler
            self._scaler_slots, self._scaler_count = scaler_slots, scaler_count

        return commit

    def export_state(self) -> Arrays:
        sets_by_slot, network = self.sets_by_slot.copy(), self._network
        slots = _list_slots(sets_by_slot)
        chunk_size = max(CHUNK_BYTES // (4 * (network.key_dim + network.value_dim)), 1)

        def export_column(column: int, dim: int) -> Floats:
            def iter_chunks() -> Iterator[Floats]:
                for start in range(0, len(slots), chunk_size):
                    chunk = slots[start : start + chunk_size]
                    yield gather_entries(sets_by_slot, chunk, network)[column]

            return ChunkedArray(np.float32, (len(slots), dim), iter_chunks).as_array()

        arrays = add_prefix("index", self._index.export_state())
        arrays["slots"], arrays["keys"] = slots, export_column(0, network.key_dim)
        arrays["values"] = export_column(1, network.value_dim)
        if self.scaler is not None:
            arrays["scaler_slots"] = np.array(sorted(self._scaler_slots), np.int64)
            arrays["scaler_count"] = np.array([self._scaler_count], np.int64)
        return arrays

    def load_state(self, arrays: Arrays, slots: Indices) -> Self:
        network, count = self._network, len(slots)
        self._index.load_state(select_prefix("index", arrays), slots, 0)
        values = require_array(
            arrays, "values", np.float32, (count, network.value_dim), STORABLE_RANGE
        )
        shape, start = (count, network.key_dim), 0
        for keys in iter_array_chunks(arrays, "keys", np.float32, shape, STORABLE_RANGE):
            if not (network.has_scaler or compute_row_norms(keys).all()):
                raise CorruptData("array 'keys' has an all-zero key")
            rows, start = slice(start, start + len(keys)), start + len(keys)
            batch = EntryBatch(NO_SLOTS, slots[rows], keys, values[rows], None, NO_SLOTS)
            self._stage_sets(batch, can_reject=False)()
        if network.has_scaler:
            sample = require_array(arrays, "scaler_slots", np.int64, (None,))
            if not (0 < len(sample) <= _SCALER_SAMPLE_SIZE and np.isin(sample, slots).all()):
                raise CorruptData("array 'scaler_slots' is not a sample of the channel's entries")
            self._scaler_slots = set(sample.tolist())
            self._scaler_count = require_array(arrays, "scaler_count", np.int64, (1,)).item()
            self.scaler = propose_scalers(self.read_entries(sample)[0])[0]
        return self


def _list_slots(sets_by_slot: list[WeightSet | None]) -> Indices:
    """Return the occupied slots in ascending order."""
    return np.flatnonzero(np.fromiter(map(bool, sets_by_slot), np.bool_, len(sets_by_slot)))


def _get_set_bytes(weight_set: WeightSet) -> int:
    scaler_bytes = 0 if weight_set.scaler is None else weight_set.scaler.nbytes
    return weight_set.nbytes + scaler_bytes + _SET_OVERHEAD_BYTES
