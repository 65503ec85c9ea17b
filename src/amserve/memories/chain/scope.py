"""The keys of one scope of a growing chain, and the first memory that finds them.

Scopes share nothing, so one scope's keys never change another's results. A scope's entries occupy
consecutive *rows*: the last row moves into the gap that a removal leaves. A new entry changes
places with a pseudo-random row, so that similar keys that arrive together spread over all banks
instead of hiding each other in one.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import xxhash

from amserve.api.errors import CorruptData
from amserve.arrays import Arrays, Floats, Indices
from amserve.kernels.chain import gather_keys, rank_keys
from amserve.kernels.chain_counters import UNIT_COUNT
from amserve.memories.base import Commit
from amserve.memories.chain.addressing import SAMPLE_SIZE, Addressing
from amserve.memories.chain.counters import CodewordCounters, RowChanges
from amserve.memories.chain.normalisation import Normaliser
from amserve.memories.chain.options import ChainOptions
from amserve.memories.parts import add_prefix, select_prefix
from amserve.memories.sparse.baseline import RefitUrgency
from amserve.memories.sparse.table import sample_indices
from amserve.storage.validation import require_array

# Up to this many entries, comparing a cue with every key is as fast as decoding.
MAX_SCANNED_ENTRIES = 1024
LIST_SIZE = 64  # the minimum number of candidates from the list decoder
_SCAN_SAMPLE_SIZE = 64  # keys that the normaliser of a scanned scope is fitted to
_MIGRATION_RATE = 4  # rows that move to a new addressing for each row that a write changes
_REFIT_RATIO = 3  # stores for each entry at a fit, after which even undetected drift is refitted
_ADDRESSING_BYTES = 32 << 10  # its sample and statistics

# The slot and the float32 bytes of an entry's key.
type SlotKey = tuple[int, bytes]


@dataclass(frozen=True, slots=True)
class _Layout:
    """Which addressing each row's codeword was added with. A refit is spread over many writes.

    Attributes:
        current: That of the rows below `boundary`, or None if the scope has no counters.
        previous: That of the other rows, or None if they are in no counters.
        boundary: The number of rows that use `current`.
        stores_until_refit: Stored rows that remain before the next refit.
    """

    current: Addressing | None = None
    previous: Addressing | None = None
    boundary: int = 0
    stores_until_refit: int = 0

    def get_segments(self, row_count: int) -> list[tuple[Addressing, int, int]]:
        """Return each addressing in use, with the start and the end of its rows."""
        ranges = (self.current, 0, self.boundary), (self.previous, self.boundary, row_count)
        return [(addressing, start, stop) for addressing, start, stop in ranges if addressing]

    def split_rows(self, keys_by_row: dict[int, bytes], sign: int) -> list[RowChanges]:
        """Return the changes that add `sign` times each of `keys_by_row` to the counters."""
        return [
            (addressing, sign, [item for item in keys_by_row.items() if start <= item[0] < stop])
            for addressing, start, stop in self.get_segments(1 << 62)
        ]


class ScopeIndex:
    """Finds the rows whose keys are nearest to a cue.

    Attributes:
        slots: The slot of each row.
        keys: The float32 bytes of each row's key.
    """

    __slots__ = "_counters", "_layout", "_options", "_scan_normaliser", "keys", "slots"

    def __init__(self, options: ChainOptions) -> None:
        self._options, self._layout = options, _Layout()
        self._counters = CodewordCounters(options.positions)
        self._scan_normaliser: tuple[list[bytes], Normaliser] | None = None  # with its sample
        self.slots: list[int] = []
        self.keys: list[bytes] = []

    @property
    def counter_count(self) -> int:
        return len(self._counters.banks) * UNIT_COUNT * self._options.positions

    @property
    def index_bytes(self) -> int:
        """The size of the counters and their addressings."""
        segments = self._layout.get_segments(0)
        return self.counter_count + sum(a.encoder.nbytes + _ADDRESSING_BYTES for a, *_ in segments)

    @property
    def is_scanned(self) -> bool:
        """Whether some rows are in no counters, so that a cue is compared with every key."""
        return self._layout.boundary < len(self.keys) and not self._layout.previous

    def get_normaliser(self) -> Normaliser:
        """Return the normaliser under which keys are compared."""
        if self._layout.current:
            return self._layout.current.normaliser
        # A function of the rows alone, so it is not stored, and it forgets a removed key at once.
        count = len(self.keys)
        step = max((1 << count.bit_length() - 1) // _SCAN_SAMPLE_SIZE, 1)
        sample, cached = self.keys[: step * _SCAN_SAMPLE_SIZE : step], self._scan_normaliser
        if cached is None or cached[0] != sample:
            keys = gather_keys(sample, np.arange(len(sample)), self._options.key_dim)
            cached = self._scan_normaliser = sample, self._options.normaliser_type.fit(keys)
        return cached[1]

    def normalise_keys(self) -> Floats:
        """Return the unit key of every row."""
        return self.get_normaliser().gather_unit_keys(self.keys, np.arange(len(self.keys)))

    def get_slots(self, rows: Indices) -> Indices:
        """Return the slot in each of `rows`, of any shape, and -1 for row -1."""
        slots = [self.slots[row] if row >= 0 else -1 for row in rows.ravel().tolist()]
        return np.array(slots, np.int64).reshape(rows.shape)

    def estimate_cue_nanos(self, k: int) -> float:
        """Return the approximate time to find `k` rows for one cue, in nanoseconds."""
        key_nanos = 20 + self._options.key_dim / 3
        if self.is_scanned:
            return len(self.keys) * key_nanos
        return 20_000 + max(LIST_SIZE, 2 * k) * key_nanos + self.counter_count / 3000

    def search(
        self, cues: Floats, exact_rows: Indices, k: int, unit_keys: Floats | None = None
    ) -> tuple[Floats, Indices]:
        """Return the scores and rows, each (cues, k), as `rank_keys` does.

        Args:
            cues: (cues, key_dim).
            exact_rows: (cues,) the row whose key equals each cue, or -1. It is always a candidate.
            k: The number of results per cue.
            unit_keys: The result of `normalise_keys`, if the caller has it.
        """
        normaliser, count, list_size = self.get_normaliser(), len(self.keys), max(LIST_SIZE, 2 * k)
        if self.is_scanned or list_size >= count:
            unit_keys = self.normalise_keys() if unit_keys is None else unit_keys
            return rank_keys(normaliser(cues), unit_keys, exact_rows, k)
        lists = self._counters.decode_lists(cues, self._layout.get_segments(count), list_size)
        for cue in (exact_rows >= 0).nonzero()[0].tolist():
            rows, exact_row = lists[cue], exact_rows[cue]
            rows[rows == exact_row], rows[0] = rows[0], exact_row
        return normaliser.rank_lists(cues, self.keys, lists, k)

    def stage_rows(
        self, removed: dict[int, int], added: list[SlotKey]
    ) -> tuple[dict[int, SlotKey], Commit]:
        """Stage a write, and return the new content of each changed row, and the commit.

        Args:
            removed: The row of each removed slot.
            added: The new entries.
        """
        old_count, removed_rows = len(self.keys), set(removed.values())
        count = old_count - len(removed) + len(added)
        moved_rows = [row for row in range(count, old_count) if row not in removed_rows]
        gaps = chain(sorted(row for row in removed_rows if row < count), range(old_count, count))
        entries = added + [(self.slots[row], self.keys[row]) for row in moved_rows]
        placed = dict(zip(gaps, entries, strict=True))
        for row in range(old_count, count):
            other = xxhash.xxh3_64_intdigest(b"", row) % (row + 1)
            if other not in placed:
                moved_rows.append(other)
                placed[other] = self.slots[other], self.keys[other]
            placed[row], placed[other] = placed[other], placed[row]
        layout, counters = self._plan_layout(removed, added, placed, count), self._counters
        old_keys = {row: self.keys[row] for row in chain(removed_rows, moved_rows)}
        new_keys = {row: key for row, (_, key) in placed.items()}
        old_layout, start = self._layout, self._layout.boundary
        if not layout.current or not _is_same_fit(layout.current, old_layout.current):
            start = 0
            if not layout.previous:
                old_layout, counters = _Layout(), CodewordCounters(self._options.positions)
        for row in range(start, layout.boundary):
            if row not in placed:
                old_keys[row] = new_keys[row] = self.keys[row]
        if (current := layout.current) and current.sample:  # its sums follow its rows
            current = current.update_sums(
                [key for row, key in old_keys.items() if row < start],
                [key for row, key in new_keys.items() if row < layout.boundary],
            )
            is_complete = layout.boundary == count
            layout = replace(
                layout, current=current.adopt_all_keys(count) if is_complete else current
            )
        changes = old_layout.split_rows(old_keys, -1) + layout.split_rows(new_keys, 1)
        row_count = count if layout.previous else layout.boundary
        commit_counters = counters.stage_changes(changes, row_count)

        def commit() -> None:
            commit_counters()
            self._layout, self._counters = layout, counters
            if removed:
                del self.slots[count:], self.keys[count:]
            for row, (slot, key) in placed.items():
                self.slots[row : row + 1], self.keys[row : row + 1] = (slot,), (key,)

        return placed, commit

    def _plan_layout(
        self, removed: dict[int, int], added: list[SlotKey], placed: dict[int, SlotKey], count: int
    ) -> _Layout:
        """Return the layout after a write that leaves `count` rows. See `stage_rows`."""
        layout = self._layout
        if count <= (MAX_SCANNED_ENTRIES // 2 if layout.current else MAX_SCANNED_ENTRIES):
            return _Layout()
        removed_keys = {slot: self.keys[row] for slot, row in removed.items()}
        write = removed_keys, [key for _, key in added], count
        (current, urgency), (previous, previous_urgency) = (
            addressing.record_write(*write) if addressing else (None, RefitUrgency.NONE)
            for addressing in (layout.current, layout.previous)
        )
        # A fit that would reveal removed keys must not reach the next checkpoint.
        if RefitUrgency.IMMEDIATE in (urgency, previous_urgency):
            return _Layout(self._fit_addressing(placed, count), None, count, _REFIT_RATIO * count)
        boundary, countdown = layout.boundary, layout.stores_until_refit - len(added)
        if not current or (not current.sample and (urgency or countdown <= 0)):
            current, previous = self._fit_addressing(placed, count), current
            boundary, countdown = 0, _REFIT_RATIO * count
        boundary += _MIGRATION_RATE * max(len(added), len(removed))
        if boundary >= count:
            return _Layout(current, None, count, countdown)
        return _Layout(current, previous, boundary, countdown)

    def _fit_addressing(self, placed: dict[int, SlotKey], count: int) -> Addressing:
        """Fit to a sample of the `count` rows that a write with `placed` leaves."""
        rows = sample_indices(count, SAMPLE_SIZE).tolist()
        sample = [placed.get(row) or (self.slots[row], self.keys[row]) for row in rows]
        keys = gather_keys([key for _, key in sample], np.arange(len(rows)), self._options.key_dim)
        return Addressing.fit(self._options, [slot for slot, _ in sample], keys)

    def export_state(self) -> Arrays:
        """Return what cannot be recomputed from the rows: nothing, for a scope without counters."""
        layout = self._layout
        arrays: Arrays = {}
        for name, addressing in ("current", layout.current), ("previous", layout.previous):
            if addressing:
                arrays |= add_prefix(name, addressing.export_state())
                if addressing.sample:
                    arrays["sample"] = np.flatnonzero(np.isin(self.slots, [*addressing.sample[0]]))
                arrays["due"] = np.array([layout.boundary, max(layout.stores_until_refit, 0)])
        return arrays

    def load_state(self, arrays: Arrays, slots: list[int], keys: list[bytes]) -> None:
        """Restore the `arrays` of `export_state` into this empty index, with its rows."""
        self.slots, self.keys, count = slots, keys, len(keys)
        if not arrays and count <= MAX_SCANNED_ENTRIES:
            return
        boundary, countdown = require_array(arrays, "due", np.int64, (2,), (0, 1 << 32)).tolist()
        if boundary > count:
            raise CorruptData(f"array 'due' has row {boundary} in a scope of {count} entries")
        load_addressing = partial(Addressing.load_state, self._options)
        sample = previous = None
        if boundary < count:
            rows = require_array(arrays, "sample", np.int64, (None,), (0, count - 1)).tolist()
            sample = {slots[row]: keys[row] for row in rows}
            if previous_arrays := select_prefix("previous", arrays):
                previous = load_addressing(previous_arrays, None).update_sums([], keys)
        current = load_addressing(select_prefix("current", arrays), sample)
        current = current.update_sums([], keys[:boundary])
        self._layout = layout = _Layout(current, previous, boundary, countdown)
        changes = layout.split_rows(dict(enumerate(keys)), 1)
        self._counters.stage_changes(changes, count if previous else boundary)()


def _is_same_fit(addressing: Addressing, other: Addressing | None) -> bool:
    return other is not None and addressing.encoder is other.encoder
