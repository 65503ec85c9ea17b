"""When a sparse memory refits its encoder.

A refit changes results, so the policy depends only on the written entries and is stored in
snapshots. A compaction changes none, so it is not part of the policy.
"""

from dataclasses import dataclass
from typing import Self

from amserve.arrays import Indices
from amserve.memories.sparse.baseline import FitBaseline, RefitUrgency

# Up to this many entries, keys are stored as float32 and every recall is an exhaustive scan.
MAX_EXACT_ENTRIES = 256


@dataclass(slots=True)
class RebuildPolicy:
    entries_at_fit: int  # 0 if no whitening transform has been fitted
    added_since_fit: int
    baseline: FitBaseline | None  # None if no whitening transform has been fitted
    sums: Indices  # over the live rows; see `SparseEncoder.encode_rows`

    def record_write(self, added_count: int, sum_deltas: Indices) -> Self:
        """Return the state after a write. It takes ownership of `sum_deltas`."""
        sum_deltas += self.sums
        added_count += self.added_since_fit
        return type(self)(self.entries_at_fit, added_count, self.baseline, sum_deltas)

    def needs_resize(self, entry_count: int, added_count: int) -> bool:
        """Return whether a write that adds `added_count` and leaves `entry_count` needs a refit."""
        if not (fit_count := self.entries_at_fit):
            return entry_count > MAX_EXACT_ENTRIES
        return self.added_since_fit + added_count >= 2 * fit_count or entry_count < fit_count // 4

    def get_urgency(self, entry_count: int, removed_count: int) -> RefitUrgency:
        """Return how far the fit misrepresents the `entry_count` entries that a write leaves."""
        if not self.baseline or not (removed_count or 8 * self.added_since_fit > entry_count):
            return RefitUrgency.NONE
        return self.baseline.get_urgency(self.sums, entry_count, removed_count > 0)
