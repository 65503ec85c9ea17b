"""The sample of a scope's entries from which its default threshold is estimated.

It holds the entries with the lowest key digests, in that order, so it does not depend on the order
of the writes.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Floats, Indices
from amserve.engine.table import EntryTable
from amserve.learning.entry_threshold import STEP_ITEMS
from amserve.memories.base import Memory
from amserve.runtime.allocator import allocate_floats
from amserve.runtime.steps import slice_blocks

# A larger sample is no more accurate, as the number of probes limits that.
_MAX_SAMPLE_SIZE, _MAX_SAMPLE_FLOATS = 4096, 1 << 22
_STEP_SLOTS, _STEP_VECTORS = 1 << 15, 32  # what one step scans or reads, in about 0.1 ms
# The candidates exceed the sample by this factor, for chance and for entries that are removed.
_CANDIDATE_FACTOR = 1.125
_CHECKED_VECTORS = 32  # are read again, to detect directions that have changed


class Sample(NamedTuple):
    """A copy of entries with distinct keys.

    Attributes:
        slots: (n,) slots of the entries.
        vectors: Holds their directions, in `rows` (n,).
        answers: Their labels and their payloads, each of shape (n,).
        entry_count: The size of the scope.
        distinct_fraction: The share of the drawn entries that have distinct keys.
        scoring: The memory's `entry_scoring`.
    """

    slots: Indices
    vectors: Floats
    rows: Indices
    answers: list[NDArray[np.object_]]
    entry_count: int
    distinct_fraction: float
    scoring: Literal["cosine", "margin"]


class ScopeSampler:
    """Draws samples of the entries in `table`, whose keys of `key_dim` are in `memory`."""

    def __init__(self, memory: Memory, table: EntryTable, key_dim: int) -> None:
        self.memory, self.table = memory, table
        self.max_size = min(max(_MAX_SAMPLE_FLOATS // key_dim, 32), _MAX_SAMPLE_SIZE)

    def draw_sample(self, code: int) -> Sample:
        """Return the sample of the scope `code`, which must have entries."""
        slots = np.concatenate(list(self.scan_slots(code, math.inf)))
        digests = self.table.columns.key_digests[slots]
        if (size := self.max_size) < len(slots):
            is_drawn = digests <= np.partition(digests, size - 1)[size - 1]
            slots, digests = slots[is_drawn], digests[is_drawn]
        rows, fraction = self.select_rows(slots, digests)
        slots = slots[rows]
        vectors = self.memory.read_directions(slots)
        return self.build_sample(code, slots, vectors, np.arange(len(slots)), fraction)

    def scan_slots(self, code: int, max_digest: float) -> Iterator[Indices]:
        """Yield in steps the slots of the scope `code` with digests up to `max_digest`."""
        columns, entry_count = self.table.columns, self.table.scopes.entry_counts[code]
        if entry_count <= _MAX_SAMPLE_SIZE:
            slots = np.array(columns.scan_scope(code, entry_count, 0, entry_count, -np.inf))
            yield slots[columns.key_digests[slots] <= max_digest]
            return
        for block in slice_blocks(len(columns.scope_codes), _STEP_SLOTS):
            is_drawn = columns.scope_codes[block] == code
            if max_digest < math.inf:
                is_drawn &= columns.key_digests[block] <= max_digest
            yield block.start + np.flatnonzero(is_drawn)

    def select_rows(self, slots: Indices, digests: Indices) -> tuple[Indices, float]:
        """Return the sample's indices into candidate `slots`, and its `distinct_fraction`."""
        order = digests.argsort()
        ordered = digests[order]
        count = ordered.searchsorted(ordered[: self.max_size][-1], "right")
        is_first = np.ones(count, bool)
        is_first[1:] = ordered[1:count] != ordered[: count - 1]
        if not is_first.all():  # the lowest slot represents equal keys
            order = np.lexsort((slots, digests))
        rows = order[:count][is_first]
        return rows, len(rows) / int(count)

    def build_sample(
        self, code: int, slots: Indices, vectors: Floats, rows: Indices, distinct_fraction: float
    ) -> Sample:
        """Return the `Sample` with these fields, and the rest from the scope `code`."""
        columns, entry_count = self.table.columns, self.table.scopes.entry_counts[code]
        answers = [columns.labels[slots], columns.payloads[slots]]
        scoring = self.memory.entry_scoring
        assert scoring is not None
        return Sample(slots, vectors, rows, answers, entry_count, distinct_fraction, scoring)


class SamplePrefetcher:
    """Reads the candidates for the sample of the scope `code` in steps, while it is written to.

    It is only a cache: `draw_sample` returns the same entries and directions as `sampler` would.
    """

    def __init__(self, sampler: ScopeSampler, code: int) -> None:
        self._sampler, self._code = sampler, code
        entry_count = sampler.table.scopes.entry_counts[code]
        fraction = _CANDIDATE_FACTOR * sampler.max_size / entry_count
        # Digests are uniform over the 63-bit integers.
        self._max_digest = int(fraction * 2**63) if fraction < 1 else math.inf
        capacity = 3 * min(entry_count, sampler.max_size) // 2
        self._slots = np.full(capacity, -1, np.int64)  # -1 marks an unused or outdated row
        self._digests = np.empty(capacity, np.int64)
        self._vectors: Floats | None = None
        self._row_by_slot: dict[int, int] = {}
        self._row_count = self._read_count = 0
        self._has_overflowed = False
        self._scan = self._scan_candidates()

    def update_slots(self, slots: list[int]) -> None:
        """Account for a commit that removed or added the entries in `slots`."""
        for slot in slots:
            if (row := self._row_by_slot.pop(slot, None)) is not None:
                self._slots[row] = -1
        self._add_candidates(slots)

    def run_step(self) -> bool:
        """Scan or read a little, and return whether there was anything to do."""
        if self._has_overflowed:
            return False
        if next(self._scan, False):
            return True
        if self._row_count - self._read_count < _STEP_VECTORS:
            return False
        self._read_vectors(self._read_count + _STEP_VECTORS)
        return True

    def draw_sample(self) -> Sample | None:
        """Return the sample of the present entries, or None if the candidates do not hold it."""
        sampler = self._sampler
        while self.run_step():
            pass
        live_rows = np.flatnonzero(self._slots >= 0)
        entry_count = sampler.table.scopes.entry_counts[self._code]
        if self._has_overflowed or len(live_rows) < min(entry_count, sampler.max_size):
            return None
        self._read_vectors(self._row_count)
        assert self._vectors is not None
        # A memory that refits its key normaliser changes all directions, so a few rows reveal it.
        checked_rows = live_rows[:: len(live_rows) // _CHECKED_VECTORS + 1]
        directions = sampler.memory.read_directions(self._slots[checked_rows])
        if not np.array_equal(directions, self._vectors[checked_rows]):
            return None
        rows, fraction = sampler.select_rows(self._slots[live_rows], self._digests[live_rows])
        rows = live_rows[rows]
        return sampler.build_sample(self._code, self._slots[rows], self._vectors, rows, fraction)

    def _scan_candidates(self) -> Iterator[bool]:
        for slots in self._sampler.scan_slots(self._code, self._max_digest):
            yield True
            for block in slice_blocks(len(slots), STEP_ITEMS // 2):
                self._add_candidates(slots[block].tolist())
                yield True

    def _add_candidates(self, slots: list[int]) -> None:
        """Append those of `slots` that are candidates and have no row."""
        columns = self._sampler.table.columns
        get_code, get_digest = columns.scope_codes.item, columns.key_digests.item
        for slot in slots:
            if get_code(slot) != self._code or slot in self._row_by_slot:
                continue
            if (digest := get_digest(slot)) > self._max_digest:
                continue
            if (row := self._row_count) == len(self._slots):
                self._has_overflowed = True
                return
            self._slots[row], self._digests[row], self._row_by_slot[slot] = slot, digest, row
            self._row_count += 1

    def _read_vectors(self, stop: int) -> None:
        rows = self._read_count + np.flatnonzero(self._slots[self._read_count : stop] >= 0)
        if len(rows):
            directions = self._sampler.memory.read_directions(self._slots[rows])
            if self._vectors is None:
                self._vectors = allocate_floats(len(self._slots), directions.shape[1])
            self._vectors[rows] = directions
        self._read_count = stop
