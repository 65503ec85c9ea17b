"""Fitting a new encoder and a new centre to a sample of the entries, and indexing all of them.

A large write does that itself. After a small one, the following writes each do a share.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from amserve.arrays import Doubles, Floats, Indices
from amserve.kernels.sparse_keys import normalise_rows
from amserve.memories.base import EntryBatch
from amserve.memories.sparse.baseline import (
    MIN_ENERGY_FRACTION,
    FitBaseline,
    choose_centre,
    round_mantissa,
)
from amserve.memories.sparse.builder import WORK_PER_CHANGE, IndexBuilder
from amserve.memories.sparse.encoder import SparseEncoder
from amserve.memories.sparse.index import SparseIndex
from amserve.memories.sparse.rebuild_policy import MAX_EXACT_ENTRIES, RebuildPolicy
from amserve.memories.sparse.table import TOMBSTONE, EntryTable, Rows, sample_indices
from amserve.memories.sparse.whitening import (
    WhiteningTransform,
    fit_whitening_in_steps,
    multiply_in_steps,
)
from amserve.runtime.steps import Steps, run_steps

# Up to this key_dim, keys stay float32: the cost is small, and int8 would merge close keys.
MAX_EXACT_DIM = 32
_SAMPLE_COPIES = 4  # the peak memory of a fit, in multiples of its sample
_FIT_WORK = 8  # for each row of the sample, in the unit of `IndexBuilder`
_FIT_STEPS = 96  # upper bound
# Added to the work for each change, to copy the changes themselves and skip the tombstones.
_FOLLOW_WORK = 3
_ENERGY_SCALE = 1 << 30  # energies are integers, so that their sums are independent of order


@dataclass(frozen=True, slots=True)
class Fit:
    """What is derived from a sample of keys."""

    whitening: WhiteningTransform
    centre: Floats  # (key_dim,)
    variance: float  # total, of the directions


def estimate_working_bytes(entry_count: int, key_dim: int) -> int:
    """Return the temporary bytes of a fit to `entry_count` entries."""
    return _SAMPLE_COPIES * 4 * key_dim * _get_sample_size(entry_count, key_dim)


def get_refit_duration(entry_count: int, key_dim: int) -> int:
    """Return the number of changes over which a refit of `entry_count` entries is spread."""
    if entry_count <= MAX_EXACT_ENTRIES:
        return 0
    work = entry_count + _FIT_WORK * _get_sample_size(entry_count, key_dim)
    return math.ceil(work / WORK_PER_CHANGE)


def refit_index(
    index: SparseIndex, batch: EntryBatch, seed: int
) -> tuple[SparseIndex, RebuildPolicy]:
    """Return a new index of the entries that are live after `batch`, and its policy.

    Args:
        index: The current index, which is not modified.
        batch: The write that causes the refit.
        seed: Seed of the encoder.
    """
    entry_count, fit = index.table.live_count + len(batch.slots) - len(batch.removed_slots), None
    if entry_count > MAX_EXACT_ENTRIES:
        # A removal may have caused this refit by invalidating the current centre.
        centre = None if len(batch.removed_slots) else index.table.centre
        fit = run_steps(_fit_sample(_read_sample(index, batch, entry_count), entry_count, centre))
    builder = _create_builder(index, fit, entry_count, seed)
    index = builder.build_with(batch)
    return index, _create_policy(index, fit, entry_count, builder.sums)


class IncrementalRefit:
    """A refit to the entries at one log position, which takes effect at a later one.

    That position and the result depend only on the writes. How much of the work is done before it
    does not matter, so neither discarded writes nor snapshots change the state.

    Args:
        source: The current index. Until the refit ends, its rows must keep their indices.
        seed: Seed of the encoder.
        entry_count: Number of live entries at the start.
        may_keep_centre: Whether the current centre is a candidate for the new one.

    Attributes:
        remaining_changes: The write that makes this many more changes installs the new index.
        sample_rows: The rows of `source` to which the transform is fitted, once they are chosen.
        min_energies: (rank,) lower bounds on the energy of the live sample rows along each axis.
    """

    def __init__(
        self, source: SparseIndex, seed: int, entry_count: int, may_keep_centre: bool
    ) -> None:
        self._source, self._seed, self.entry_count = source, seed, entry_count
        self._centre = source.table.centre if may_keep_centre else None
        self._duration = get_refit_duration(entry_count, source.table.key_dim)
        self.remaining_changes = self._duration
        self.sample_rows: Indices | None = None
        self.min_energies: Doubles = np.zeros(0)
        self._energies: Indices = np.zeros((0, 0), np.int64)  # (len(sample_rows), rank)
        self._fit: Fit | None = None
        self._fit_steps: Steps[tuple[Fit, Indices]] | None = None
        self._fit_budget = 0.0
        self._builder: IndexBuilder | None = None

    def resume(
        self, remaining_changes: int, fit: Fit | None, sample_rows: Indices, min_energies: Doubles
    ) -> Self:
        """Continue from a snapshot, and return this refit. `fit` is the result of `get_fit`."""
        self.remaining_changes, self.sample_rows = remaining_changes, sample_rows
        if fit:
            sample = self._source.table.keys.read_directions(sample_rows)
            self._energies = run_steps(_compute_energies(sample, fit))
            self._fit, self.min_energies = fit, min_energies
            self._builder = _create_builder(self._source, fit, self.entry_count, self._seed)
            self._builder.advance(self.entry_count - remaining_changes * WORK_PER_CHANGE)
        return self

    def advance(self, change_count: float) -> None:
        """Do the share of a write that changes `change_count` rows, before it is staged."""
        work = change_count * (WORK_PER_CHANGE + _FOLLOW_WORK)
        if self._builder:
            self._builder.advance(work)
        elif (remaining_work := self._advance_fit(work)) > 0 and self._builder:
            self._builder.advance(remaining_work)

    def record_write(self, change_count: int, removed_rows: Rows) -> None:
        """Record a committed write that did not end the refit."""
        self.remaining_changes -= change_count
        if self._builder:
            self._builder.record_removal(removed_rows)

    def get_fit(self) -> Fit | None:
        """Finish the fit and return it, or None if it reveals entries that were since removed."""
        if not self._fit:
            self._advance_fit(math.inf)
        if self._fit is None or self.sample_rows is None:
            return None
        is_live = self._source.table.scopes[self.sample_rows] != TOMBSTONE
        has_lost_axis = (self._energies[is_live].sum(axis=0) < self.min_energies).any()
        return None if has_lost_axis else self._fit

    def finish(self) -> tuple[SparseIndex, RebuildPolicy] | None:
        """Return a new index of the committed entries and its policy, or None as `get_fit` does."""
        if not ((fit := self.get_fit()) and self._builder):
            return None
        index = self._builder.finish()
        return index, _create_policy(index, fit, self.entry_count, self._builder.sums)

    def _advance_fit(self, work: float) -> float:
        """Spend up to about this much `work` on the fit, and return the rest."""
        table = self._source.table
        if self.sample_rows is None:
            sample_size = _get_sample_size(self.entry_count, table.key_dim)
            self.sample_rows = table.get_live_rows()[sample_indices(self.entry_count, sample_size)]
        if not len(self.sample_rows):  # a snapshot had no fit
            return 0
        # If a step raises an error, the next call starts again.
        steps, self._fit_steps = self._fit_steps, None
        steps = steps or _fit_rows(table, self.sample_rows, self.entry_count, self._centre)
        self._fit_budget += work
        try:
            while self._fit_budget > 0:
                self._fit_budget -= _FIT_WORK * len(self.sample_rows) / _FIT_STEPS
                next(steps)
        except StopIteration as stop:
            fit, self._energies = stop.value
            self.min_energies = round_mantissa(MIN_ENERGY_FRACTION * self._energies.sum(axis=0))
            self._builder = _create_builder(self._source, fit, self.entry_count, self._seed)
            self._fit = fit
            return self._fit_budget
        self._fit_steps = steps
        return 0


def _fit_rows(
    table: EntryTable, rows: Indices, entry_count: int, centre: Floats | None
) -> Steps[tuple[Fit, Indices]]:
    """Compute a fit to `rows` and their energies. Unlike an original key, a tombstone is stable."""
    yield
    sample = table.keys.read_directions(rows)
    fit = yield from _fit_sample(sample, entry_count, centre)
    # Snapshots hold the variance until the refit ends.
    fit = Fit(fit.whitening, fit.centre, round_mantissa(np.array([fit.variance])).item())
    return fit, (yield from _compute_energies(sample, fit))


def _fit_sample(sample: Floats, entry_count: int, centre: Floats | None) -> Steps[Fit]:
    yield
    whitening = yield from fit_whitening_in_steps(sample, entry_count)
    yield
    return Fit(whitening, *choose_centre(sample, centre))


def _compute_energies(sample: Floats, fit: Fit) -> Steps[Indices]:
    coordinates = yield from multiply_in_steps(sample, fit.whitening.axes)
    return (coordinates * coordinates * _ENERGY_SCALE).astype(np.int64)


def _create_builder(
    index: SparseIndex, fit: Fit | None, entry_count: int, seed: int
) -> IndexBuilder:
    dim = index.table.key_dim
    encoder = SparseEncoder(dim, seed, fit.whitening if fit else None, entry_count)
    return IndexBuilder(index, encoder, fit.centre if fit and dim > MAX_EXACT_DIM else None)


def _create_policy(
    index: SparseIndex, fit: Fit | None, entry_count: int, sums: Indices
) -> RebuildPolicy:
    if fit is None:
        return RebuildPolicy(0, 0, None, sums)
    baseline = FitBaseline.from_sums(sums, index.table.live_count, fit.centre, fit.variance)
    return RebuildPolicy(entry_count, max(index.table.live_count - entry_count, 0), baseline, sums)


def _get_sample_size(entry_count: int, key_dim: int) -> int:
    return min(entry_count, max(entry_count // 16, 512), 2048, max((1 << 22) // key_dim, 64))


def _read_sample(index: SparseIndex, batch: EntryBatch, entry_count: int) -> Floats:
    """Return the shuffled directions of some of the entries that are live after `batch`."""
    table, dim = index.table, index.table.key_dim
    live_rows = table.get_live_rows()
    live_rows = np.delete(live_rows, live_rows.searchsorted(table.row_by_slot[batch.removed_slots]))
    indices = sample_indices(entry_count, _get_sample_size(entry_count, dim))
    is_stored = indices < len(live_rows)
    sample = np.empty((len(indices), dim), np.float32)
    sample[is_stored] = index.read_directions(live_rows[indices[is_stored]])
    sample[~is_stored] = normalise_rows(batch.keys[indices[~is_stored] - len(live_rows)])
    return sample
