"""The automatic `min_score` of each scope: when it is estimated, and from which entries.

Both depend only on the scope's own writes, so replay and replicas reach the same thresholds. Each
threshold counts down the changes to its scope. Shortly before zero, the sample for its successor
is drawn; the following writes share the computation, and the result takes effect at zero. A large
write, or a removal that the threshold must forget, estimates at once instead.
"""

import threading
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import count
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from amserve.api.errors import CorruptData
from amserve.api.messages import Identifier
from amserve.arrays import Indices
from amserve.engine.scopes import Scope
from amserve.engine.table import EntryTable
from amserve.engine.threshold_sample import Sample, SamplePrefetcher, ScopeSampler
from amserve.learning.entry_threshold import (
    MAX_PROBES,
    SINGLE_ENTRY_MIN_SCORE,
    STEP_ITEMS,
    estimate_min_score,
)
from amserve.memories.base import Commit, Memory
from amserve.runtime.allocator import release_in_steps
from amserve.runtime.steps import Steps, run_steps, slice_blocks

_INTERVAL_DIVISOR = 2  # an estimate is due once half as many entries as it saw have changed
# A successor is computed in the last third of the interval, one step a change. The maximum exceeds
# the steps of the largest sample. Below the minimum, a whole estimate costs only a few steps.
_LEAD_DIVISOR, _MIN_LEAD, _MAX_LEAD = 3, 6, 2048
# Bounds the memory of the samples of different scopes. Beyond it, one write does more of the work.
_MAX_CONCURRENT_SAMPLES = 4
# Up to this size, a threshold says enough about each entry that every removal replaces it.
_MAX_TRACEABLE_ENTRIES = 16
_THRESHOLD_BYTES = 500

type _Count = Annotated[int, msgspec.Meta(ge=1, lt=1 << 32)]


class _Threshold(msgspec.Struct, gc=False):
    min_score: float
    countdown: int  # changed entries until the next estimate
    # By slot, the changes that the removal of an entry counts as, if it raised `min_score`.
    source_weights: dict[int, int]
    lead: int  # the countdown at which the next sample is drawn

    def count_changes(self, change_count: int, removed_slots: Iterable[int]) -> None:
        """Count down `change_count` changes, among which are the removals of `removed_slots`."""
        self.countdown -= change_count
        for slot in removed_slots:
            self.countdown -= self.source_weights.pop(slot, 1) - 1


class _ScopeEdit(msgspec.Struct, gc=False):
    """What one commit does to a scope."""

    change_count: int
    removed_slots: list[int]
    added_slots: list[int]  # of any scope
    old_countdown: int = 0
    needs_erasure: bool = False  # whether the threshold may reveal a removed entry


class _PendingThreshold:
    """A successor. `source` is that threshold, or the sample from which steps compute it."""

    def __init__(self, source: Sample | _Threshold) -> None:
        self.change_count = 0  # since the sample was drawn
        self.removed_slots: list[int] = []
        self._source, self._lock = source, threading.Lock()  # snapshots may overlap
        self._steps: Steps[_Threshold | None] | None = None

    def run_step(self) -> bool:
        """Run one step, if there is any left, and return whether all have run."""
        with self._lock:
            source, steps, self._steps = self._source, self._steps, None
            if isinstance(source, Sample):  # after an exception, the next call starts again
                steps = steps or _estimate_threshold(source)
            try:
                if steps:
                    next(steps)
                    self._steps = steps
            except StopIteration as stop:
                if isinstance(source, Sample):
                    self._source, self._steps = stop.value, release_in_steps(source.vectors)
            return self._steps is None

    def finish_estimate(self) -> _Threshold | None:
        """Return the result with the later changes counted, or None if they have made it due."""
        while not isinstance(result := self._source, _Threshold):
            self.run_step()
        result = msgspec.structs.replace(result, source_weights=result.source_weights.copy())
        result.count_changes(self.change_count, self.removed_slots)
        return result if result.countdown > 0 else None


class ThresholdDocument(msgspec.Struct, array_like=True):
    """The stored form of a scope's threshold. It names entries by id, as slots may change."""

    scope: Scope
    min_score: Annotated[float, msgspec.Meta(ge=-1, le=1)]
    countdown: _Count
    source_weights: list[tuple[Identifier, _Count]]
    lead: Annotated[int, msgspec.Meta(ge=0, le=_MAX_LEAD)] = 0
    is_pending: bool = False  # whether it is the successor of the scope's threshold


class AutomaticThresholds:
    """The default thresholds of the entries in `table`, whose keys of `key_dim` are in `memory`.

    Attributes:
        due_codes: The scopes that committed writes have left for `refresh`.
    """

    def __init__(self, memory: Memory, table: EntryTable, key_dim: int) -> None:
        self._memory, self._table = memory, table
        self._sampler = ScopeSampler(memory, table, key_dim)
        self._by_code: dict[int, _Threshold] = {}
        self._pending: dict[int, _PendingThreshold] = {}
        self._prefetchers: dict[int, SamplePrefetcher] = {}
        self._unfinished: list[_PendingThreshold] = []  # oldest first
        self.due_codes: dict[int, _ScopeEdit] = {}

    @property
    def nbytes(self) -> int:
        return _THRESHOLD_BYTES * len(self._by_code)

    def get_min_score(self, scope_code: int | None) -> float:
        """Return the threshold of the scope `scope_code`, or with None of the largest scope."""
        if scope_code is None:
            scope_code = self._table.scopes.find_largest_code()
        if threshold := self._by_code.get(scope_code):
            return threshold.min_score
        if self.due_codes or self._memory.supports_scopes:
            return SINGLE_ENTRY_MIN_SCORE
        return self._memory.default_min_score

    def stage_changes(
        self, removed_slots: list[int], added_codes: list[int], added_slots: list[int]
    ) -> Commit:
        """Return the commit that counts an edit of the table, which must not be committed yet.

        Args:
            removed_slots: The entries that are removed, overwritten or given another answer.
            added_codes: The scope code of each new entry.
            added_slots: The slot of each new entry.
        """
        edits: dict[int, _ScopeEdit] = {}
        if self._memory.entry_scoring:
            for code in set(added_codes):  # at most one for each write of the record
                edits[code] = _ScopeEdit(added_codes.count(code), [], added_slots)
            for slot in removed_slots:
                code = self._table.columns.scope_codes.item(slot)
                if not (edit := edits.get(code)):
                    edit = edits[code] = _ScopeEdit(0, [], added_slots)
                edit.removed_slots.append(slot)
                edit.change_count = max(edit.change_count, len(edit.removed_slots))
                if self._table.scopes.entry_counts[code] <= _MAX_TRACEABLE_ENTRIES:
                    edit.change_count = max(edit.change_count, self._by_code[code].countdown)
                    edit.needs_erasure = True
                elif slot in self._by_code[code].source_weights:
                    edit.needs_erasure = True
        return partial(self._commit_edits, edits)

    def _commit_edits(self, edits: dict[int, _ScopeEdit]) -> None:
        for code, edit in edits.items():
            if current := self._by_code.get(code):
                edit.old_countdown = current.countdown
                current.count_changes(edit.change_count, edit.removed_slots)
                is_idle = current.countdown > _get_prefetch_lead(current)
                if is_idle and not self._unfinished and not self._prefetchers:
                    continue
            self.due_codes[code] = edit

    def refresh(self) -> None:
        """Do the work for the edits in `due_codes`. May overlap reads, but not a write."""
        step_count = 0
        for code, edit in self.due_codes.items():
            step_count += edit.change_count
            if pending := self._pending.get(code):
                pending.change_count += edit.change_count
                pending.removed_slots += edit.removed_slots
            if prefetcher := self._prefetchers.get(code):
                prefetcher.update_slots(edit.removed_slots + edit.added_slots)
            current = self._by_code.get(code)
            is_small = current is not None and edit.change_count < current.lead
            if not current or current.countdown <= 0:
                self._replace_threshold(code, is_small and not edit.needs_erasure)
            elif current.countdown <= current.lead < edit.old_countdown and is_small:
                self._pending[code] = pending = _PendingThreshold(self._draw_sample(code))
                self._unfinished.append(pending)
                step_count -= 1  # drawing the sample is a step
            elif current.countdown <= _get_prefetch_lead(current) < edit.old_countdown and is_small:
                self._prefetchers[code] = SamplePrefetcher(self._sampler, code)
                if len(self._prefetchers) > _MAX_CONCURRENT_SAMPLES:
                    del self._prefetchers[next(iter(self._prefetchers))]
        self.due_codes = {}
        self._run_steps(step_count)

    def _run_steps(self, step_count: int) -> None:
        """Run `step_count` steps for any scopes. No result depends on when they run."""
        unfinished = self._unfinished
        while unfinished and (step_count > 0 or len(unfinished) > _MAX_CONCURRENT_SAMPLES):
            step_count -= 1
            if unfinished[0].run_step():
                del unfinished[0]
        for prefetcher in self._prefetchers.values():
            while step_count > 0 and prefetcher.run_step():
                step_count -= 1

    def _replace_threshold(self, code: int, may_use_pending: bool) -> None:
        if (pending := self._pending.pop(code, None)) in self._unfinished:
            self._unfinished.remove(pending)
        if not self._table.scopes.entry_counts.get(code):
            self._by_code.pop(code, None)
            self._prefetchers.pop(code, None)
            return
        threshold = pending.finish_estimate() if pending and may_use_pending else None
        self._by_code[code] = threshold or run_steps(_estimate_threshold(self._draw_sample(code)))

    def _draw_sample(self, code: int) -> Sample:
        prefetcher = self._prefetchers.pop(code, None)
        return (prefetcher and prefetcher.draw_sample()) or self._sampler.draw_sample(code)

    def export_documents(self) -> list[ThresholdDocument]:
        """Return the stored form of every threshold. Finishes the pending ones."""
        scopes, ids = self._table.scopes.scopes, self._table.columns.ids
        pending = {code: item.finish_estimate() for code, item in self._pending.items()}
        return [
            ThresholdDocument(
                scopes[code],
                threshold.min_score,
                threshold.countdown,
                [(ids[slot], weight) for slot, weight in sorted(threshold.source_weights.items())],
                threshold.lead,
                threshold is not current,
            )
            for code, current in sorted(self._by_code.items())
            for threshold in (current, pending.get(code))
            if threshold
        ]

    def load_documents(self, documents: Sequence[ThresholdDocument]) -> None:
        """Load untrusted `documents` for the loaded table, and estimate the missing thresholds."""
        if not self._memory.entry_scoring:
            return
        scopes, find_id = self._table.scopes, self._table.columns.find_id
        for document in documents:
            code = scopes.codes.get(document.scope, -1)
            weights = {find_id(code, id_): weight for id_, weight in document.source_weights}
            threshold = _Threshold(document.min_score, document.countdown, weights, document.lead)
            current = self._by_code.get(code)
            # Only the last `lead` changes of a threshold have a successor.
            is_expected = current.countdown <= current.lead if current else False
            if (
                -1 in weights
                or document.countdown > scopes.entry_counts.get(code, 0)
                or (not is_expected if document.is_pending else current is not None)
            ):
                raise CorruptData("the snapshot's thresholds do not match its entries")
            if document.is_pending:
                self._pending[code] = _PendingThreshold(threshold)
            else:
                self._by_code[code] = threshold
        for code in scopes.entry_counts.keys() - self._by_code.keys():
            self._replace_threshold(code, may_use_pending=False)


def _get_prefetch_lead(threshold: _Threshold) -> int:
    """Return the countdown at which the reading of the next sample starts."""
    return threshold.lead + threshold.lead // 2


def _estimate_threshold(sample: Sample) -> Steps[_Threshold]:
    interval = max(sample.entry_count // _INTERVAL_DIVISOR, 1)
    # An extrapolation aims at the size that the scope may reach before its next estimate.
    key_count = sample.distinct_fraction * sample.entry_count
    if key_count > len(sample.slots) + 0.5:
        key_count += sample.distinct_fraction * interval
    groupings = []
    for items in sample.answers:
        if (numbers := (yield from _number_items(items))) is not None:
            groupings.append(numbers)
    min_score, rows = yield from estimate_min_score(
        sample.vectors, sample.rows, groupings, round(key_count), sample.scoring
    )
    # The estimate is due at the latest when each of these pairs has lost an entry.
    pairs = {frozenset(pair) for pair in sample.slots[rows].tolist()}
    source_weights: dict[int, int] = {}
    for pair in pairs:
        for slot in pair:
            source_weights[slot] = source_weights.get(slot, 0) + -(-interval // len(pairs))
    lead = min(interval // _LEAD_DIVISOR, _MAX_LEAD)
    return _Threshold(min_score, interval, source_weights, lead if lead >= _MIN_LEAD else 0)


def _number_items(items: NDArray[np.object_]) -> Steps[Indices | None]:
    """Return numbers that are equal where `items` are equal to one probe's, and not None.

    Returns None if every probe's item is None.
    """
    probe_items = items[:MAX_PROBES].tolist()
    if probe_items.count(None) == len(probe_items):
        return None
    number_by_item: dict[Any, int] = {}
    numbers = np.empty(len(items), np.int64)
    for block in slice_blocks(len(probe_items), STEP_ITEMS):
        number_by_item.update(zip(probe_items[block], count(block.start)))
        number_by_item.pop(None, None)
        yield
    for block in slice_blocks(len(items), STEP_ITEMS):
        unique_numbers = range(MAX_PROBES + block.start, MAX_PROBES + block.stop)
        numbers[block] = list(map(number_by_item.get, items[block], unique_numbers, strict=True))
        yield
    return numbers
