"""The entries of a chain without `stages`: a write needs no solve, and its cost is constant."""

from collections import defaultdict

import msgspec
import numpy as np
import xxhash

from amserve.arrays import Arrays, Floats, Indices
from amserve.kernels.algebra import compute_row_norms
from amserve.kernels.chain import gather_keys
from amserve.kernels.chain_counters import VALUE_BANK_SIZE
from amserve.kernels.parallel import run_in_parallel
from amserve.memories.base import Commit, EntryBatch, KeyConflict
from amserve.memories.chain.addressing import SAMPLE_SIZE
from amserve.memories.chain.counters import ValueCounters, estimate_staged_bytes
from amserve.memories.chain.options import ChainOptions
from amserve.memories.chain.scope import LIST_SIZE, MAX_SCANNED_ENTRIES, ScopeIndex, SlotKey
from amserve.memories.chain.state import export_entries, load_entries
from amserve.memories.parts import add_prefix, select_prefix

# The objects of an entry and of a scope, and their items in lists and dicts.
_ENTRY_OBJECT_BYTES, _SCOPE_OBJECT_BYTES = 380, 1500
_STAGED_ROW_BYTES = 800  # the same while a row is staged
_DIGEST_SHARDS = 64  # a dict copies all its items when it grows, so each holds only a share
_FIT_COPIES = 6  # the peak memory of a fit, in multiples of its sample
_MAX_BLOCK_ELEMENTS = 1 << 16  # of the cues that are searched at once
_MAX_CACHED_ELEMENTS = 1 << 20  # of unit keys; too few to count in `nbytes`
_ZERO = np.float32(0)


class _Entry(msgspec.Struct, gc=False):
    scope: int
    row: int
    digest: int
    value: bytes  # float32; empty without value_dim
    value_norm: float  # NaN for an entry without a value


def _compute_digest(scope: int, key: Floats) -> int:
    """Return a digest of `scope` and `key`, in which -0.0 equals 0.0."""
    return scope << 64 | xxhash.xxh3_64_intdigest(key + _ZERO)


class GrowingEntries:
    """A first memory for each scope, and one second memory. `Memory` documents the methods."""

    def __init__(self, options: ChainOptions) -> None:
        self._options, self._value_dim = options, options.value_dim or 0
        self._entries: list[_Entry | None] = []  # by slot
        self._scopes: dict[int, ScopeIndex] = {}
        # An exact cue finds its entry here, however much cross-talk hides its codeword.
        self._slots_by_digest: dict[int, dict[int, int]] = defaultdict(dict)
        self._values = ValueCounters(self._value_dim)
        self._entry_count = self._index_bytes = 0
        self._scan_cache: tuple[ScopeIndex, Floats] | None = None  # until the next write

    @staticmethod
    def estimate_footprint(options: ChainOptions) -> tuple[int, int]:
        value_bytes = 4 * (options.value_dim or 0)
        return VALUE_BANK_SIZE * value_bytes, _get_entry_bytes(options) + value_bytes

    def estimate_working_bytes(self, row_count: int) -> int:
        options = self._options
        byte_count = row_count * (_STAGED_ROW_BYTES + 8 * self._value_dim)
        byte_count += _get_scope_bytes(options)
        if self._entry_count + row_count <= MAX_SCANNED_ENTRIES:
            return byte_count
        byte_count += _FIT_COPIES * SAMPLE_SIZE * 4 * options.key_dim
        return byte_count + estimate_staged_bytes(row_count, self._index_bytes, options.positions)

    @property
    def nbytes(self) -> int:
        entry_bytes = self._entry_count * _get_entry_bytes(self._options) + 8 * len(self._entries)
        scope_bytes = len(self._scopes) * _get_scope_bytes(self._options)
        return entry_bytes + scope_bytes + self._index_bytes + self._values.nbytes

    @property
    def row_nanos(self) -> float:
        """The estimated time to recall one cue in the slowest scope, in nanoseconds."""
        scan_nanos = min(self._entry_count, MAX_SCANNED_ENTRIES) * (20 + self._options.key_dim / 3)
        return 20_000 + scan_nanos + self._index_bytes / 3000 + 8 * self._value_dim

    def get_details(self) -> dict[str, int | float | str]:
        scopes = self._scopes.values()
        return {
            "stages": "sparse, linear" if self._value_dim else "sparse",
            "weights": sum(scope.counter_count for scope in scopes) + self._values.weight_count,
            "watched": sum(len(scope.keys) for scope in scopes if scope.is_scanned),
        }

    def _get_entries(self, slots: Indices) -> list[_Entry]:
        entries = self._entries
        return [entry for slot in slots.tolist() if (entry := entries[slot])]

    def _find_slot(self, digest: int) -> int | None:
        shard = self._slots_by_digest.get(digest % _DIGEST_SHARDS)
        return shard.get(digest) if shard else None

    def search(self, cues: Floats, k: int, scope: int) -> tuple[Floats, Indices]:
        """Return the scores and slots, each (cues, k), of the entries that match `cues` best."""
        shape = len(cues), k
        if not (index := self._scopes.get(scope)):
            return np.full(shape, np.nan, np.float32), np.full(shape, -1)
        scores, slots = np.empty(shape, np.float32), np.empty(shape, np.int64)
        unit_keys = self._get_unit_keys(index)

        def search_rows(start: int, stop: int) -> None:
            block_size = _MAX_BLOCK_ELEMENTS // max(cues.shape[1], LIST_SIZE, 2 * k) + 1
            for offset in range(start, stop, block_size):
                block = slice(offset, min(offset + block_size, stop))
                exact_rows = np.array([self._find_row(scope, cue) for cue in cues[block]])
                scores[block], rows = index.search(cues[block], exact_rows, k, unit_keys)
                slots[block] = index.get_slots(rows)

        run_in_parallel(search_rows, len(cues), index.estimate_cue_nanos(k))
        return scores, slots

    def _get_unit_keys(self, index: ScopeIndex) -> Floats | None:
        """Return the unit keys of a small, scanned scope. Computing them costs more than a scan."""
        if not index.is_scanned or len(index.keys) * self._options.key_dim > _MAX_CACHED_ELEMENTS:
            return None
        if (cache := self._scan_cache) is None or cache[0] is not index:
            cache = self._scan_cache = index, index.normalise_keys()
        return cache[1]

    def _find_row(self, scope: int, key: Floats) -> int:
        slot = self._find_slot(_compute_digest(scope, key))
        return entry.row if slot is not None and (entry := self._entries[slot]) else -1

    def compute_values(self, slots: Indices) -> Floats:
        """Return the (n, value_dim) outputs of the second memory for `slots`; NaN for -1."""
        entries = (self._entries[slot] if slot >= 0 else None for slot in slots.tolist())
        norms = np.array([entry.value_norm if entry else np.nan for entry in entries])
        return self._values.read_values(slots, norms)

    def read_entries(self, slots: Indices) -> tuple[Floats, Floats]:
        entries = self._get_entries(slots)
        keys = [self._scopes[entry.scope].keys[entry.row] for entry in entries]
        keys_array = gather_keys(keys, np.arange(len(keys)), self._options.key_dim)
        return keys_array, self._read_values(entries)

    def _read_values(self, entries: list[_Entry]) -> Floats:
        values = [entry.value for entry in entries]
        return gather_keys(values, np.arange(len(values)), self._value_dim)

    def read_directions(self, slots: Indices) -> Floats:
        entries = self._get_entries(slots)
        scopes = np.array([entry.scope for entry in entries], np.int64)
        rows = np.array([entry.row for entry in entries], np.int64)
        directions = np.empty((len(rows), self._options.unit_key_dim), np.float32)
        for scope in set(scopes.tolist()):
            index, mask = self._scopes[scope], scopes == scope
            directions[mask] = index.get_normaliser().gather_unit_keys(index.keys, rows[mask])
        return directions

    def stage_entries(self, batch: EntryBatch, replay: bool) -> Commit:
        slots, removed_entries = batch.slots.tolist(), self._get_entries(batch.removed_slots)
        removed = dict(zip(batch.removed_slots.tolist(), removed_entries, strict=True))
        added = dict(zip(slots, self._create_entries(batch), strict=True))
        if not replay:
            self._check_distinct_keys(added, removed)
        changes: dict[int, tuple[dict[int, int], list[SlotKey]]] = defaultdict(lambda: ({}, []))
        for slot, entry in removed.items():
            changes[entry.scope][0][slot] = entry.row
        for (slot, entry), key in zip(added.items(), batch.keys, strict=True):
            changes[entry.scope][1].append((slot, key.tobytes()))
        indexes = {scope: self._scopes.get(scope) or ScopeIndex(self._options) for scope in changes}
        staged = [(scope, *index.stage_rows(*changes[scope])) for scope, index in indexes.items()]
        commit_values = self._stage_values(batch, removed_entries)

        def commit() -> None:
            commit_values()
            self._scan_cache = None
            self._replace_entries(removed, added)
            for scope, placed, commit_scope in staged:
                index = self._scopes[scope] = indexes[scope]
                self._index_bytes -= index.index_bytes
                commit_scope()
                self._index_bytes += index.index_bytes
                for row, (slot, _) in placed.items():
                    self._entries[slot].row = row  # type: ignore[union-attr]
                if not index.keys:
                    del self._scopes[scope]

        return commit

    def _create_entries(self, batch: EntryBatch) -> list[_Entry]:
        """Return the new entries of `batch`, whose rows are yet to be set."""
        values = batch.keys[:, :0] if batch.values is None else batch.values
        columns = batch.scopes.tolist(), batch.keys, values, compute_row_norms(values).tolist()
        return [
            _Entry(scope, -1, _compute_digest(scope, key), value.tobytes(), norm)
            for scope, key, value, norm in zip(*columns, strict=True)
        ]

    def _check_distinct_keys(self, added: dict[int, _Entry], removed: dict[int, _Entry]) -> None:
        """Reject equal keys, which an encoder can make of keys that the engine found distinct."""
        new_slots: dict[int, int] = {}
        for slot, entry in added.items():
            if (other := new_slots.setdefault(entry.digest, slot)) != slot:
                raise KeyConflict(slot, other)
            if (stored := self._find_slot(entry.digest)) is not None and stored not in removed:
                raise KeyConflict(slot, stored)

    def _stage_values(self, batch: EntryBatch, removed: list[_Entry]) -> Commit:
        if batch.values is None:
            return lambda: None
        old_values = self._read_values(removed)
        return self._values.stage_changes(
            batch.removed_slots, old_values, batch.slots, batch.values
        )

    def _replace_entries(self, removed: dict[int, _Entry], added: dict[int, _Entry]) -> None:
        entries, shards = self._entries, self._slots_by_digest
        for slot, entry in removed.items():
            entries[slot] = None
            shards[entry.digest % _DIGEST_SHARDS].pop(entry.digest, None)
        entries.extend([None] * (max(added, default=-1) + 1 - len(entries)))
        for slot, entry in added.items():
            entries[slot] = entry
            shards[entry.digest % _DIGEST_SHARDS][entry.digest] = slot
        self._entry_count += len(added) - len(removed)

    def export_state(self) -> Arrays:
        """Return the entries by scope and row. The counters are recomputed on loading."""
        codes = sorted(self._scopes)
        indexes = [self._scopes[code] for code in codes]
        slots = np.array([slot for index in indexes for slot in index.slots], np.int64)
        scopes = np.repeat(codes, [len(index.slots) for index in indexes])
        arrays = export_entries(slots, scopes, *self.read_entries(slots))
        for number, index in enumerate(indexes):
            arrays |= add_prefix(f"scope{number}", index.export_state())
        return arrays

    def load_state(self, arrays: Arrays, slots: Indices) -> None:
        batch = load_entries(arrays, self._options, len(slots))
        added = dict(zip(batch.slots.tolist(), self._create_entries(batch), strict=True))
        self._stage_values(batch, [])()
        self._replace_entries({}, added)
        rows: dict[int, tuple[list[int], list[bytes]]] = defaultdict(lambda: ([], []))
        for (slot, entry), key in zip(added.items(), batch.keys, strict=True):
            scope_slots, keys = rows[entry.scope]
            entry.row = len(keys)
            scope_slots.append(slot)
            keys.append(key.tobytes())
        prefixes = {name.partition(".")[0] for name in arrays}
        for number, scope in enumerate(sorted(rows)):
            index = self._scopes[scope] = ScopeIndex(self._options)
            prefix = f"scope{number}"
            scope_arrays = select_prefix(prefix, arrays) if prefix in prefixes else {}
            index.load_state(scope_arrays, *rows[scope])
            self._index_bytes += index.index_bytes


def _get_entry_bytes(options: ChainOptions) -> int:
    """Return the size of an entry without its counters."""
    return 4 * (options.key_dim + (options.value_dim or 0)) + _ENTRY_OBJECT_BYTES


def _get_scope_bytes(options: ChainOptions) -> int:
    """Return the size of a scope's objects and its normaliser."""
    return _SCOPE_OBJECT_BYTES + 4 * options.key_dim
