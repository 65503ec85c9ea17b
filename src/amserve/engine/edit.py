"""Computes the net effect of a sequence of writes on a channel's entries."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from amserve.api.errors import AlreadyExists, CapacityExceeded, CorruptData, KeyTooClose
from amserve.api.messages import DeleteRequest, Identifier, StoreRequest, UpdateRequest
from amserve.arrays import Floats
from amserve.engine.eviction import Evictor
from amserve.engine.record import LogRecord
from amserve.engine.scopes import Scope
from amserve.engine.settings import NO_SCOPE_SETTINGS, ScopeSettings
from amserve.engine.table import EntryRows, EntryTable
from amserve.kernels.rows import pack_indices, pack_key
from amserve.memories.base import EntryBatch, KeyConflict, Memory


def hash_keys(keys: Floats) -> list[int]:
    """Return a 63-bit digest of each key. Keys with equal digests are treated as identical.

    Args:
        keys: Shape (rows, key_dim), float32.
    """
    keys = np.ascontiguousarray(keys, np.float32)
    return [xxh3_64_intdigest(pack_key(keys, row)) >> 1 for row in range(len(keys))]


class EditPlanner:
    """Merges writes into one batch, with the same result as applying them one at a time.

    It reads the table and does not modify it. A *row* is an index into the concatenated rows of
    all the stores.

    Args:
        table: The channel's entry table.
        memory: The channel's memory.
        scopes: The scope of each write.
        record: Provides the time. Its `evictions` are applied, or else are set by `evictor`.
        capacity: The number of entries beyond which a store is rejected, or None.
        evictor: Selects the evictions. None if there are no limits, or the record is replayed.
        scope_settings: The settings of the scopes that have any.

    Attributes:
        removed_slots: The table's slots that are removed or overwritten.
        updates: The new fields of the entries that an update changes in place, or None.
    """

    def __init__(
        self,
        table: EntryTable,
        memory: Memory,
        scopes: Sequence[Scope],
        record: LogRecord,
        capacity: int | None,
        evictor: Evictor | None,
        scope_settings: dict[Scope, ScopeSettings],
    ) -> None:
        self._table, self._columns, self._memory = table, table.columns, memory
        self._record, self._now, self._capacity = record, record.time, capacity
        self._evictor, self._scope_settings = evictor, scope_settings
        self.scope_codes = table.scopes.propose_codes(scopes)
        expired_slots = table.columns.list_expired(record.time) if record.purge_expired else ()
        self.removed_slots = set(expired_slots)
        self.expired_count, self.evicted_count = len(expired_slots), 0
        self.updates: EntryRows | None = None
        self._stores: list[StoreRequest] = []
        self._rows = EntryRows.create_empty()
        self._superseded_rows: set[int] = set()  # overwritten or deleted by a later row or write
        self._surviving_rows: Sequence[int] = ()
        self._rows_by_id: dict[int, dict[Identifier, int]] = {}  # by scope code
        # Chains of the rows with one scope and key: the newest row, and each row's predecessor.
        self._newest_row_by_key: dict[int, int] = {}
        self._previous_rows: list[int] = []
        # The free slots are these, and the table's from `_next_table_slot` on.
        self._free_slots = set(self.removed_slots)
        self._next_table_slot = 0

    @property
    def removes_entries(self) -> bool:
        """Whether the writes remove or overwrite any entry, even one that they added."""
        return bool(self.removed_slots or self._superseded_rows or self.updates)

    def add_store(self, request: StoreRequest, write_index: int) -> list[Identifier]:
        """Plan the record's write number `write_index`, and return the id of each of its rows."""
        scope_code, row_count, rows = self.scope_codes[request.scope], len(request.keys), self._rows
        slots, ids, first_row, ttl = rows.slots, rows.ids, len(rows.slots), request.ttl
        rows.labels.extend(request.labels or [None] * row_count)
        rows.payloads.extend(request.payloads or [None] * row_count)
        rows.scope_codes.extend([scope_code] * row_count)
        rows.key_digests.extend(hash_keys(request.keys))
        rows.expires.extend([math.inf] * row_count if ttl is None else (ttl + self._now).tolist())
        rows.created.extend([self._now] * row_count)
        rows.metadata.extend(request.metadata or [None] * row_count)
        rows_by_id, removed_slots = self._rows_by_id.setdefault(scope_code, {}), self.removed_slots
        find_id, id_seed = self._columns.find_id, self._record.id_seed
        if match_keys := request.ids is None or not self._memory.allows_duplicate_keys:
            for row in range(len(self._previous_rows), first_row):
                self._index_key(row)
        rows_without_slot: dict[Identifier, int] = {}
        for row, entry_id in enumerate(request.ids or [None] * row_count, first_row):
            existing_id = self._index_key(row) if match_keys else None
            if entry_id is None:
                entry_id = f"{(id_seed + row) % 2**64:016x}" if existing_id is None else existing_id
            elif existing_id is not None and existing_id != entry_id:
                raise AlreadyExists(
                    f"is already stored under the id {existing_id!r}; "
                    "overwrite that entry or delete it",
                    argument="keys",
                    row=row - first_row,
                )
            if (earlier_row := rows_by_id.get(entry_id)) is not None:
                slot = slots[earlier_row]
                self._superseded_rows.add(earlier_row)
            elif (slot := find_id(scope_code, entry_id)) in removed_slots:
                slot = -1
            elif slot >= 0:
                removed_slots.add(slot)
            if slot < 0:
                rows_without_slot[entry_id] = row
            rows_by_id[entry_id] = row
            slots.append(slot)
            ids.append(entry_id)
        self._stores.append(request)
        self._plan_evictions(write_index, request.scope, rows, first_row, removed_slots)
        self._check_capacity()
        if rows_without_slot:
            self._allocate_slots(rows_without_slot.values())
        return ids[first_row:]

    def add_delete(self, request: DeleteRequest) -> int:
        """Plan a delete and return the number of unexpired entries that it removes."""
        if (where := request.where) is not None:  # it is alone in its record
            slots = self._table.select_slots(where, request.scope, request.all_scopes, self._now)
            return self.remove_slots(slots)
        scope_code, columns, deleted_count = self.scope_codes[request.scope], self._columns, 0
        rows_by_id, removed_slots = self._rows_by_id.get(scope_code, {}), self.removed_slots
        for entry_id in request.ids:
            if (row := rows_by_id.pop(entry_id, None)) is not None:
                self._free_slots.add(self._rows.slots[row])
                self._superseded_rows.add(row)
                deleted_count += 1
            elif (slot := columns.find_id(scope_code, entry_id)) >= 0 and slot not in removed_slots:
                removed_slots.add(slot)
                self._free_slots.add(slot)
                deleted_count += columns.expires.item(slot) > self._now
        return deleted_count

    def add_update(self, request: UpdateRequest) -> int:
        """Plan an update, which is alone in its record, and return the number of entries found."""
        scope_code, columns, now = self.scope_codes[request.scope], self._columns, self._now
        rows_by_slot = {
            slot: row
            for row, entry_id in enumerate(request.ids)
            if (slot := columns.find_id(scope_code, entry_id)) >= 0
            and columns.expires.item(slot) > now
        }
        if not rows_by_slot:
            return 0
        updates = self._table.read_rows(list(rows_by_slot))
        column_pairs: tuple[tuple[list[Any], list[Any] | None], ...] = (
            (updates.labels, request.labels),
            (updates.payloads, request.payloads),
            (updates.metadata, request.metadata),
            (updates.expires, None if request.ttl is None else (request.ttl + now).tolist()),
        )
        for column, new_column in column_pairs:
            if new_column is not None:
                column[:] = [new_column[row] for row in rows_by_slot.values()]
        self.updates = updates
        self._plan_evictions(0, request.scope, updates, 0, self.removed_slots | set(rows_by_slot))
        return len(rows_by_slot)

    def remove_slots(self, slots: Iterable[int]) -> int:
        """Plan the removal of the table's `slots`, and return how many of them are unexpired."""
        new_slots = set(slots) - self.removed_slots
        self.removed_slots |= new_slots
        self._free_slots |= new_slots
        return int(np.count_nonzero(self._columns.expires[list(new_slots)] > self._now))

    def evict_slots(self, slots: list[int]) -> None:
        """Plan the eviction of `slots`, which may come from an untrusted record."""
        codes = self._columns.scope_codes
        for slot in slots:
            if not 0 <= slot < len(codes) or codes.item(slot) < 0:
                raise CorruptData(f"a log record evicts the free slot {slot}")
        self.removed_slots.update(slots)
        self._free_slots.update(slots)
        self.evicted_count += len(slots)

    def build_batch(self, key_dim: int) -> tuple[list[int], EntryRows, EntryBatch]:
        """Return the table's removed slots and new rows, and the memory's batch without labels."""
        rows, removed_slots = self._rows, sorted(self.removed_slots)
        self._surviving_rows = range(len(rows.slots))
        if superseded := self._superseded_rows:
            self._surviving_rows = [row for row in self._surviving_rows if row not in superseded]
            rows = rows.select(self._surviving_rows)
        keys, values = self._gather_rows([store.keys for store in self._stores], key_dim), None
        if (value_dim := self._memory.value_dim) is not None:
            blocks = [self._get_values(store, value_dim) for store in self._stores]
            values = self._gather_rows(blocks, value_dim)
        slots, scope_codes = pack_indices(rows.slots), pack_indices(rows.scope_codes)
        batch = EntryBatch(pack_indices(removed_slots), slots, keys, values, None, scope_codes)
        return removed_slots, rows, batch

    def build_conflict_error(self, conflict: KeyConflict, rows: EntryRows) -> KeyTooClose:
        """Translate the slots of `conflict` to request rows and entry ids."""
        new_rows, entries = [], []
        for slot in (conflict.slot, conflict.other_slot):
            if self._stores and slot in rows.slots:
                new_rows.append(self._surviving_rows[rows.slots.index(slot)])
            else:
                entries.append(f"the entry {self._columns.ids[slot]!r}")
        row, other_row, *_ = *new_rows, None, None
        if len(entries) == 1:
            detail = f"is too close to the key of {entries[0]}"
        else:
            detail = f"{' and '.join(entries)} have keys that are too close".lstrip()
        return KeyTooClose(
            f"{detail} for both to be recalled", argument="keys", row=row, other_row=other_row
        )

    def _index_key(self, row: int) -> Identifier | None:
        """Index a row's key and return the id of the newest entry with that key, or None.

        Rows must be passed in ascending order, each once.
        """
        scope_code, digest = self._rows.scope_codes[row], self._rows.key_digests[row]
        previous_row = self._newest_row_by_key.get(scoped_key := scope_code << 64 | digest, -1)
        while previous_row in self._superseded_rows:
            previous_row = self._previous_rows[previous_row]
        self._newest_row_by_key[scoped_key] = row
        self._previous_rows.append(previous_row)
        if previous_row >= 0:
            return self._rows.ids[previous_row]
        slot = self._columns.find_key(scope_code, digest, self.removed_slots, self._now)
        return None if slot < 0 else self._columns.ids[slot]

    def _plan_evictions(
        self, write_index: int, scope: Scope, rows: EntryRows, first_row: int, excluded: set[int]
    ) -> None:
        """Evict for the write that added `rows` from `first_row` on, but not from `excluded`."""
        record = self._record
        if evictor := self._evictor:
            scope_code = self.scope_codes[scope]
            evictor.add_rows(scope_code, rows.measure(first_row))
            evictor.remove_rows(self._superseded_rows)
            settings = self._scope_settings.get(scope, NO_SCOPE_SETTINGS)
            if victims := evictor.evict_for_write(scope_code, settings, excluded):
                record.evictions = (record.evictions or {}) | {write_index: victims}
                self.evict_slots(victims)
        elif record.evictions and (victims := record.evictions.get(write_index, [])):
            if not excluded.isdisjoint(victims):
                raise CorruptData("a log record evicts an entry that it also replaces")
            self.evict_slots(victims)

    def _check_capacity(self) -> None:
        entry_count = self._table.entry_count - len(self.removed_slots)
        entry_count += len(self._rows.slots) - len(self._superseded_rows)
        if (capacity := self._capacity) is not None and entry_count > capacity:
            raise CapacityExceeded(
                f"the channel holds at most {capacity:,} entries, and this store needs "
                f"{entry_count:,}",
                limit=capacity,
            )

    def _allocate_slots(self, rows: Collection[int]) -> None:
        """Assign the lowest free slots to `rows`."""
        free_slots = self._table.slot_allocator.find_free(len(rows), self._next_table_slot)
        self._next_table_slot = free_slots[-1] + 1
        if self._free_slots:
            free_slots = sorted([*free_slots, *self._free_slots])
            self._free_slots = set(free_slots[len(rows) :])
        slots = self._rows.slots
        for row, slot in zip(rows, free_slots, strict=False):
            slots[row] = slot

    def _get_values(self, request: StoreRequest, value_dim: int) -> Floats:
        if request.values is not None:
            return request.values
        if self._memory.autoassociative:
            return request.keys
        return np.full((request.row_count, value_dim), np.nan, np.float32)

    def _gather_rows(self, blocks: list[Floats], column_count: int) -> Floats:
        if not blocks:
            return np.empty((0, column_count), np.float32)
        matrix = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        return matrix.take(self._surviving_rows, axis=0) if self._superseded_rows else matrix
