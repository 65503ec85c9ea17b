"""The staging of writes on an index, and the rebuilds that they cause and pay for."""

from dataclasses import dataclass, field
from typing import Self

from amserve.memories.base import Commit, EntryBatch, Options
from amserve.memories.sparse.baseline import RefitUrgency
from amserve.memories.sparse.builder import COMPACTION_WORK, WORK_PER_CHANGE, IndexBuilder
from amserve.memories.sparse.encoder import SparseEncoder
from amserve.memories.sparse.index import SparseIndex
from amserve.memories.sparse.originals import OriginalKeys
from amserve.memories.sparse.postings import PostingLists
from amserve.memories.sparse.rebuild_policy import RebuildPolicy
from amserve.memories.sparse.refit import IncrementalRefit, get_refit_duration, refit_index
from amserve.memories.sparse.table import EntryTable
from amserve.runtime import allocator

_MIN_TRIM_BYTES = 4 << 20  # table size from which a large write's rebuild trims the heap
# Changes of this fraction of the entries cause a compaction, before the lists' spare 25% is full.
_MAX_CHANGE_FRACTION = 1 / 5
_MIN_COMPACTION_CHANGES = 16  # amortises the fixed cost of a compaction


@dataclass(slots=True)
class IndexWriter:
    """The current index, and the state of its rebuilds.

    Attributes:
        index: What recalls read. Staging may replace it with one that gives the same results.
        policy: The state of the fit of `index`.
        seed: Seed of the encoder.
        refit: The refit in progress, or None.
    """

    index: SparseIndex
    policy: RebuildPolicy
    seed: int
    refit: IncrementalRefit | None = None
    _compaction: IndexBuilder | None = field(default=None, init=False)
    _changes_until_compaction: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self._install_index(self.index)

    @classmethod
    def create_empty(cls, options: Options, originals: OriginalKeys | None) -> Self:
        """Return the writer of an index without entries."""
        table = EntryTable(0, options.key_dim, options.value_dim, None)
        encoder = SparseEncoder(options.key_dim, options.seed, None, 0)
        # A list that was never allocated is empty and full, so its first row relocates it.
        postings = PostingLists(encoder.first_scope_list + len(table.scope_sizes), 0)
        policy = RebuildPolicy(0, 0, None, encoder.encode_rows(table, 0, 0)[1])
        return cls(SparseIndex(table, originals, encoder, postings), policy, options.seed)

    def stage_entries(self, batch: EntryBatch) -> Commit:
        """Return the commit of `batch`, after doing its share of any rebuild."""
        added_count, removed_count = len(batch.slots), len(batch.removed_slots)
        change_count = added_count if added_count > removed_count else removed_count
        index, policy, refit = self.index, self.policy, self.refit
        entry_count = index.table.live_count + added_count - removed_count
        if refit and change_count < refit.remaining_changes:
            refit.advance(change_count)
        elif refit:
            if self._can_afford_refit(change_count, entry_count) or not (result := refit.finish()):
                return self._stage_refit(batch)
            (index, policy), refit = result, None
        needs_resize = policy.needs_resize(entry_count, added_count)
        if needs_resize and self._can_afford_refit(change_count, entry_count):
            return self._stage_refit(batch)

        is_compacted = False
        if change_count > self._changes_until_compaction and not refit and index is self.index:
            is_compacted = change_count * WORK_PER_CHANGE >= entry_count * COMPACTION_WORK
            index = index if is_compacted else self._advance_compaction(change_count)
        table, postings, encoder = index.table, index.postings, index.encoder
        if is_compacted:
            builder = IndexBuilder(index, encoder, table.centre)
            index, sums = builder.build_with(batch), builder.sums
        else:
            if table.reserve_rows(batch.slots, batch.scopes):
                index = self._refresh_index(index)
            table.stage_rows(batch)
            codes, sums = encoder.encode_rows(table, table.row_count, added_count)
            postings.stage_rows(table, codes)
        removed_rows = table.row_by_slot[batch.removed_slots]
        if removed_count:
            encoder.subtract_rows(table, removed_rows, sums)
        policy = policy.record_write(added_count, sums)
        urgency = policy.get_urgency(entry_count, removed_count)
        if urgency is RefitUrgency.IMMEDIATE or (
            urgency and self._can_afford_refit(change_count, entry_count)
        ):
            return self._stage_refit(batch)
        next_refit = refit
        if (needs_resize or urgency) and not refit:
            next_refit = IncrementalRefit(index, self.seed, entry_count, not removed_count)

        # The reference in `_old_index` defers its deallocation until recalls have resumed.
        def commit(_old_index: SparseIndex = self.index) -> None:
            if index is not self.index:
                self._install_index(index)
            self.policy, self.refit = policy, next_refit
            if is_compacted:
                return
            postings.commit_rows(codes)
            if removed_count:
                table.remove_rows(removed_rows)
            table.commit_rows(added_count)
            self._changes_until_compaction -= change_count
            if refit:
                refit.record_write(change_count, removed_rows)
            elif next_refit:
                self._compaction = None
            elif self._compaction:
                self._compaction.record_removal(removed_rows)
            elif postings.is_fragmented:
                self._changes_until_compaction = 0

        return commit

    def _can_afford_refit(self, change_count: int, entry_count: int) -> bool:
        return change_count >= get_refit_duration(entry_count, self.index.table.key_dim)

    def _stage_refit(self, batch: EntryBatch) -> Commit:
        index, policy = refit_index(self.index, batch, self.seed)
        if index.table.nbytes > _MIN_TRIM_BYTES:
            allocator.trim_heap()

        def commit(_old_index: SparseIndex = self.index) -> None:
            self._install_index(index)
            self.policy, self.refit = policy, None

        return commit

    def _advance_compaction(self, change_count: int) -> SparseIndex:
        """Do a write's share of a compaction, install it once complete, and return the index."""
        index, self._changes_until_compaction = self.index, 0
        if not self._compaction:
            self._compaction = IndexBuilder(index, index.encoder, index.table.centre)
        if self._compaction.advance(change_count * WORK_PER_CHANGE):
            self._install_index(self._compaction.finish())
        return self.index

    def _refresh_index(self, index: SparseIndex) -> SparseIndex:
        """Return the replacement of `index`, whose table has reallocated an array."""
        table, encoder, postings = index.table, index.encoder, index.postings
        postings.reserve_lists(encoder.first_scope_list + len(table.scope_sizes))
        refreshed = SparseIndex(table, index.originals, encoder, postings)
        if index is self.index:
            self.index = refreshed
        return refreshed

    def _install_index(self, index: SparseIndex) -> None:
        max_changes = int(index.table.live_count * _MAX_CHANGE_FRACTION)
        self.index, self._compaction = index, None
        self._changes_until_compaction = max(max_changes, _MIN_COMPACTION_CHANGES)
