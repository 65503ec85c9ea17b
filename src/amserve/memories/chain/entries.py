"""The keys and values of a chain with `stages`, and the normaliser that is fitted to them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import xxhash

from amserve.arrays import Arrays, Floats, Indices
from amserve.kernels.algebra import compute_row_norms
from amserve.kernels.linalg import multiply_transposed
from amserve.memories.base import EntryBatch, KeyConflict
from amserve.memories.chain.normalisation import Normaliser
from amserve.memories.chain.options import ChainOptions
from amserve.memories.chain.state import export_entries
from amserve.memories.parts import NO_SLOTS
from amserve.storage.validation import require_array

_MIN_KEY_DISTANCE = 1e-5  # unit keys that are closer differ only by rounding
_NEAR_DUPLICATE_COSINE = 0.9999  # above this, the exact distance is computed
_BLOCK_SIZE = 256  # keys that are compared with all other keys at once
# Keys that the normaliser is refitted to after a removal. The error of their mean is 1/64 of a
# key's energy, and only a removal of one of them causes another refit.
_REFIT_SAMPLE_SIZE = 64


@dataclass(frozen=True, slots=True)
class EntryTable:
    """The entries. Immutable. Arrays that are indexed by slot end at the highest slot in use.

    Attributes:
        key_dim: The number of key columns.
        value_dim: The number of value columns, or 0.
        normaliser: Maps keys to `unit_keys`.
        records: The float32 bytes of each slot's key, followed by its value.
        slots: (entries,) slots in use, ascending.
        unit_keys: Normalised keys, indexed by slot.
        value_norms: The norm of each value, indexed by slot; NaN for an entry without a value.
        fitted_slots: The slots whose keys `normaliser` depends on; -1 for a removed key.
        stores_until_refit: Stored rows that remain before `normaliser` is refitted.
    """

    key_dim: int
    value_dim: int
    normaliser: Normaliser
    records: dict[int, bytes]
    slots: Indices
    unit_keys: Floats
    value_norms: Floats
    fitted_slots: Indices
    stores_until_refit: int = 0

    @classmethod
    def create_empty(cls, options: ChainOptions) -> Self:
        key_dim, value_dim = options.key_dim, options.value_dim or 0
        keys, value_norms = np.empty((0, key_dim), np.float32), np.empty(0, np.float32)
        normaliser = options.normaliser_type.fit(keys)
        unit_keys = normaliser(keys)
        return cls(key_dim, value_dim, normaliser, {}, NO_SLOTS, unit_keys, value_norms, NO_SLOTS)

    @property
    def nbytes(self) -> int:
        record_bytes = (4 * (self.key_dim + self.value_dim) + 150) * len(self.records)
        return record_bytes + self.unit_keys.nbytes + self.value_norms.nbytes + self.slots.nbytes

    @property
    def has_stale_normaliser(self) -> bool:
        """Whether `normaliser` depends on a removed key, which a snapshot would then reveal."""
        return bool(self.fitted_slots.min(initial=0) < 0)

    def read_records(self, slots: Indices) -> Floats:
        """Return the concatenated key and value of each of `slots`."""
        buffer = bytearray().join([self.records[slot] for slot in slots.tolist()])
        return np.frombuffer(buffer, np.float32).reshape(-1, self.key_dim + self.value_dim)

    def read_entries(self, slots: Indices) -> tuple[Floats, Floats]:
        """Return copies of the keys and of the values of `slots`."""
        records = self.read_records(slots)
        return records[:, : self.key_dim].copy(), records[:, self.key_dim :].copy()

    def apply_batch(self, batch: EntryBatch) -> Self:
        """Return the entries after `batch`."""
        records = self.records.copy()
        for slot in batch.removed_slots.tolist():
            del records[slot]
        rows = batch.keys if batch.values is None else np.hstack([batch.keys, batch.values])
        # Unlike `update`, a loop lets other threads take the GIL.
        for slot, row in zip(batch.slots.tolist(), rows, strict=True):
            records[slot] = row.tobytes()
        slots = np.sort(np.fromiter(records, np.int64, len(records)))
        slot_count = int(slots[-1]) + 1 if records else 0
        unit_keys = _resize_rows(self.unit_keys, slot_count, batch.removed_slots)
        value_norms = _resize_rows(self.value_norms, slot_count, batch.removed_slots)
        unit_keys[batch.slots] = self.normaliser(batch.keys)
        if batch.values is not None:
            value_norms[batch.slots] = compute_row_norms(batch.values)
        fitted_slots = self.fitted_slots
        if erased_slots := self._find_erased_keys(batch.removed_slots, records):
            is_erased = np.zeros(len(self.unit_keys) + 1, np.bool_)  # the last is for slot -1
            is_erased[erased_slots] = True
            fitted_slots = np.where(is_erased[fitted_slots], -1, fitted_slots)
        return replace(
            self,
            records=records,
            slots=slots,
            unit_keys=unit_keys,
            value_norms=value_norms,
            fitted_slots=fitted_slots,
            stores_until_refit=self.stores_until_refit - len(batch.slots),
        )

    def _find_erased_keys(self, removed_slots: Indices, records: dict[int, bytes]) -> list[int]:
        """Return those of `removed_slots` that do not have the same key in the new `records`."""
        size, old = 4 * self.key_dim, self.records
        return [s for s in removed_slots.tolist() if records.get(s, b"")[:size] != old[s][:size]]

    def iter_normalisations(self) -> Iterator[Self]:
        """Yield the table under each normaliser that a write should try, best first.

        A stale normaliser is never among them. Otherwise a refitted one comes first if it is due.
        """
        if self.has_stale_normaliser:
            if len(self.slots) > _REFIT_SAMPLE_SIZE:
                yield self._refit_normaliser(self._sample_slots())
            yield self._refit_normaliser(self.slots)
        elif self.stores_until_refit > 0:
            yield self
            if (table := self._refit_normaliser(self.slots)).normaliser is not self.normaliser:
                yield table
        else:
            yield (table := self._refit_normaliser(self.slots))
            if table.normaliser is not self.normaliser:
                yield replace(self, stores_until_refit=len(self.slots))

    def _sample_slots(self) -> Indices:
        """Return the slots with the lowest record hashes, which no order of deletes favours."""
        digests = [xxhash.xxh3_64_intdigest(self.records[slot]) for slot in self.slots.tolist()]
        order = np.argsort(np.array(digests, np.uint64), kind="stable")
        return np.sort(self.slots[order[:_REFIT_SAMPLE_SIZE]])

    def _refit_normaliser(self, slots: Indices) -> Self:
        """Return the table under a normaliser fitted to `slots`; the same object if it is equal."""
        keys, _ = self.read_entries(slots)
        normaliser = self.normaliser.fit(keys)
        is_default = _is_equal(normaliser, normaliser.fit(keys[:0]))
        fitted_slots = NO_SLOTS if is_default else slots
        table = replace(self, fitted_slots=fitted_slots, stores_until_refit=len(self.slots))
        if _is_equal(normaliser, self.normaliser):
            return table
        unit_keys = np.zeros_like(self.unit_keys)
        for start in range(0, len(self.slots), _BLOCK_SIZE):
            block = self.slots[start : start + _BLOCK_SIZE]
            unit_keys[block] = normaliser(self.read_entries(block)[0])
        return replace(table, normaliser=normaliser, unit_keys=unit_keys)

    def build_decoding_mask(self, fallback_slots: Indices) -> Floats:
        """Return the `mask` of `rerank_candidates`: −∞ at free slots and `fallback_slots`."""
        mask = np.full(len(self.unit_keys), -np.inf, np.float32)
        mask[self.slots], mask[fallback_slots] = 0, -np.inf
        return mask

    def check_distinct_keys(self, slots: Indices) -> None:
        """Raise `KeyConflict` if the key of one of `slots` equals another key up to rounding."""
        for start in range(0, len(slots), _BLOCK_SIZE):
            block = slots[start : start + _BLOCK_SIZE]
            is_near = self._compute_leave_one_out_cosines(block) > _NEAR_DUPLICATE_COSINE
            for row in np.flatnonzero(is_near.any(axis=1)):
                others = np.flatnonzero(is_near[row])
                distances = compute_row_norms(self.unit_keys[others] - self.unit_keys[block[row]])
                if distances.min() < _MIN_KEY_DISTANCE:
                    raise KeyConflict(int(block[row]), int(others[distances.argmin()]))

    def _compute_leave_one_out_cosines(self, slots: Indices) -> Floats:
        cosines = multiply_transposed(self.unit_keys[slots], self.unit_keys)
        cosines[np.arange(len(slots)), slots] = -np.inf
        return cosines

    def export_state(self) -> Arrays:
        arrays = export_entries(self.slots, 0 * self.slots, *self.read_entries(self.slots))
        arrays["is_fitted"] = np.isin(self.slots, self.fitted_slots)
        arrays["due"] = np.array([self.stores_until_refit, self.has_stale_normaliser], np.int64)
        return arrays | self.normaliser.export_state()

    def load_state(self, arrays: Arrays, batch: EntryBatch) -> Self:
        """Return this empty table with the entries of `batch`, and the other `arrays`."""
        is_fitted = require_array(arrays, "is_fitted", np.bool_, batch.slots.shape)
        stores, is_stale = require_array(arrays, "due", np.int64, (2,)).clip(0, 1 << 32).tolist()
        table = replace(self, normaliser=self.normaliser.load_state(arrays, self.key_dim))
        fitted_slots = np.array([-1]) if is_stale else batch.slots[is_fitted]
        return replace(
            table.apply_batch(batch), stores_until_refit=stores, fitted_slots=fitted_slots
        )


def _is_equal(normaliser: Normaliser, other: Normaliser) -> bool:
    arrays = other.export_state()
    return all(np.array_equal(a, arrays[name]) for name, a in normaliser.export_state().items())


def _resize_rows(array: Floats, row_count: int, cleared_rows: Indices) -> Floats:
    """Return a copy truncated or zero-padded to `row_count` rows, with `cleared_rows` zeroed."""
    result = np.empty((row_count, *array.shape[1:]), np.float32)
    result[: len(array)], result[len(array) :] = array[:row_count], 0
    result[cleared_rows[cleared_rows < row_count]] = 0
    return result
