"""The entry table: every attribute of a channel's entries except their keys and values."""

import math
import operator
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pyroaring import BitMap

from amserve.api.messages import Identifier
from amserve.arrays import Indices
from amserve.engine.metadata import (
    ALL_SCOPES,
    MetadataIndex,
    estimate_metadata_bytes,
    passes_without_metadata,
)
from amserve.engine.scopes import Scope, ScopeEncoder
from amserve.engine.stored_entries import StoredEntries
from amserve.kernels.columns import EntryColumns, IndexAllocator, measure_objects
from amserve.kernels.eviction import EvictionOrder
from amserve.memories.base import Commit

# The columns and indexes of one slot, without the objects that they refer to.
SLOT_BYTES = 112
_MIN_SLOT_COUNT = 64
_BLOCK_ROWS = 4096  # bounds temporary lists, and how long one call holds the GIL
_EMPTY_COLUMNS = EntryColumns(0)


class EntryRows(NamedTuple):
    """Parallel lists with one item per entry, in write order."""

    slots: list[int]
    ids: list[Identifier]
    labels: list[Identifier | None]
    payloads: list[bytes | None]
    scope_codes: list[int]
    expires: list[float]  # Unix time, or infinity
    key_digests: list[int]  # see `hash_keys`
    created: list[float]  # Unix time, or NaN if unknown
    metadata: list[str | None]  # JSON objects

    @classmethod
    def create_empty(cls) -> EntryRows:
        """Return new empty lists."""
        return cls([], [], [], [], [], [], [], [], [])

    def select(self, rows: Sequence[int]) -> EntryRows:
        """Return a copy with only `rows`."""
        return EntryRows._make([column[row] for row in rows] for column in self)

    def measure(self, start: int = 0) -> list[int]:
        """Return the bytes of the id, label, payload and metadata of each row from `start` on."""
        sizes = measure_objects(self.ids[start:], self.labels[start:], self.payloads[start:])
        if any(texts := self.metadata[start:]):
            return list(map(operator.add, sizes, map(estimate_metadata_bytes, texts), strict=True))
        return sizes


class EntryTable:
    """Columns indexed by slot, with the allocators of slots and scope codes.

    Attributes:
        entry_count: The number of entries, expired ones included.
        metadata: The index of all entries, or None until one has metadata.
        eviction_order: The order of all entries, or None until the channel or a scope has a limit.
        next_expiry: The earliest expiry, as Unix time or infinity.
    """

    def __init__(self) -> None:
        self.columns = _EMPTY_COLUMNS
        self.scopes = ScopeEncoder()
        self.slot_allocator = IndexAllocator()
        self.entry_count = 0
        self.metadata: MetadataIndex | None = None
        self.eviction_order: EvictionOrder | None = None
        self.next_expiry = math.inf

    @property
    def nbytes(self) -> int:
        """Estimated memory use."""
        byte_count = self.columns.size * SLOT_BYTES + self.columns.object_bytes
        if self.metadata:
            byte_count += self.metadata.nbytes
        return byte_count + self.eviction_order.nbytes if self.eviction_order else byte_count

    def count_unexpired(self, scope: Scope) -> int:
        """Return the number of unexpired entries in `scope`."""
        code = self.scopes.codes.get(scope, -1)
        return self.scopes.entry_counts.get(code, 0) - self.columns.count_expired(time.time(), code)

    def get_scopes(self, slots: Indices) -> list[Scope]:
        """Return the scope of the entry in each of `slots`."""
        return list(map(self.scopes.scopes.__getitem__, self.columns.scope_codes[slots].tolist()))

    def get_metadata(self, slots: list[int]) -> list[str | None] | None:
        """Return the metadata in each of `slots`, or None if no entry of the table has any."""
        index = self.metadata
        return list(map(index.texts.__getitem__, slots)) if index and index.text_count else None

    def scan_slots(
        self, scope: Scope, cursor: int, limit: int, include_expired: bool = False
    ) -> list[int]:
        """Return the lowest `limit` slots from `cursor` on with entries of `scope`."""
        code, now = self.scopes.codes.get(scope, -1), -math.inf if include_expired else time.time()
        entry_count = self.scopes.entry_counts.get(code, 0)
        return self.columns.scan_scope(code, entry_count, cursor, limit, now)

    def select_slots(self, where: str, scope: Scope, all_scopes: bool, now: float) -> BitMap:
        """Return the slots that are unexpired at `now` and pass `where`. Do not modify them."""
        columns, code = self.columns, ALL_SCOPES if all_scopes else self.scopes.codes.get(scope)
        if code is None:
            return BitMap()
        if self.metadata:
            slots = self.metadata.select_slots(where, code)
            return slots - BitMap(columns.list_expired(now)) if now >= self.next_expiry else slots
        if not passes_without_metadata(where):
            return BitMap()
        if all_scopes:
            return BitMap(columns.scan_all_scopes(0, self.entry_count, now))
        entry_count = self.scopes.entry_counts[code]
        return BitMap(columns.scan_scope(code, entry_count, 0, entry_count, now))

    def read_rows(self, slots: list[int]) -> EntryRows:
        """Return copies of all the fields of the entries in `slots`."""
        columns, indices = self.columns, np.array(slots, np.int64)
        fields = [getattr(columns, name)[indices].tolist() for name in EntryRows._fields[1:-1]]
        return EntryRows._make([slots, *fields, self.get_metadata(slots) or [None] * len(slots)])

    def build_eviction_order(self) -> EvictionOrder:
        """Return the entries in the order of their stores. Must not overlap a write."""
        order, slots = EvictionOrder(), self.columns.get_slots_by_age()
        for start in range(0, len(slots), _BLOCK_ROWS):
            rows = self.read_rows(slots[start : start + _BLOCK_ROWS].tolist())
            order.add(rows.slots, rows.scope_codes, rows.measure())
        return order

    def load(self, entries: StoredEntries, scope_codes: dict[Scope, int]) -> None:
        """Fill this new table with `entries`, whose scopes have the codes `scope_codes`."""
        if not (slots := entries.slots.tolist()):
            return
        self.columns = columns = EntryColumns(max(int(entries.slots.max()) + 1, _MIN_SLOT_COUNT))
        columns.load(*entries[:-1])
        self.slot_allocator.update([], slots)
        codes, counts = np.unique_counts(entries.scope_codes)
        self.scopes.update_counts(
            scope_codes, dict(zip(codes.tolist(), counts.tolist(), strict=True))
        )
        self.entry_count, self.next_expiry = columns.count, columns.next_expiry
        if entries.metadata:
            self.metadata = index = MetadataIndex()
            index.stage_rows([], [], slots, entries.scope_codes.tolist(), entries.metadata)()

    def stage_rows(
        self,
        removed_slots: list[int],
        rows: EntryRows,
        scope_codes: dict[Scope, int],
        updates: EntryRows | None = None,
    ) -> Commit:
        """Return the commit that clears `removed_slots` and inserts `rows`. Safe during reads.

        Args:
            removed_slots: The slots to clear.
            rows: The entries to insert.
            scope_codes: The proposed code of each scope of `rows`.
            updates: Other entries, with new labels, payloads, expiry times or metadata.
        """
        columns, index, commit_index = self.columns, self.metadata, None
        if rows.slots and columns is _EMPTY_COLUMNS:
            columns = EntryColumns(max(max(rows.slots) + 1, _MIN_SLOT_COUNT))
        elif rows.slots and (slot_count := max(rows.slots) + 1) > columns.size:
            columns.reserve(slot_count)
        count_deltas = columns.compute_scope_deltas(removed_slots, rows.scope_codes)
        if index or any(rows.metadata) or (updates and any(updates.metadata)):
            index = index or self._build_metadata_index()
            commit_index = self._stage_metadata(index, removed_slots, rows, updates)

        def commit() -> None:
            columns.clear(removed_slots)
            columns.put(*rows[:-1])
            if updates:
                columns.update(updates.slots, updates.labels, updates.payloads, updates.expires)
            if order := self.eviction_order:
                order.remove(removed_slots)
                order.add(rows.slots, rows.scope_codes, rows.measure())
                if updates:
                    order.set_sizes(updates.slots, updates.measure())
            if commit_index:
                commit_index()
                self.metadata = index if columns.count else None
            self.slot_allocator.update(removed_slots, rows.slots)
            self.scopes.update_counts(scope_codes, count_deltas)
            self.entry_count, self.next_expiry = columns.count, columns.next_expiry
            self.columns = columns if self.entry_count else _EMPTY_COLUMNS

        return commit

    def _build_metadata_index(self) -> MetadataIndex:
        index, slots = MetadataIndex(), np.flatnonzero(self.columns.scope_codes >= 0)
        codes = self.columns.scope_codes[slots].tolist()
        index.stage_rows([], [], slots.tolist(), codes, [None] * len(slots))()
        return index

    def _stage_metadata(
        self,
        index: MetadataIndex,
        removed_slots: list[int],
        rows: EntryRows,
        updates: EntryRows | None,
    ) -> Commit:
        slots, codes, texts = rows.slots, rows.scope_codes, rows.metadata
        if updates and updates.metadata != [index.texts[slot] for slot in updates.slots]:
            removed_slots, slots = removed_slots + updates.slots, slots + updates.slots
            codes, texts = codes + updates.scope_codes, texts + updates.metadata
        removed_codes = list(map(self.columns.scope_codes.item, removed_slots))
        return index.stage_rows(removed_slots, removed_codes, slots, codes, texts)
