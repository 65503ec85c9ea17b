"""Building a new index from the live rows of another, while that one goes on taking writes.

The work is measured in *rows*: 1 is the cost of copying, encoding and indexing one entry.
"""

import math
import weakref
from array import array
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Floats, Indices
from amserve.memories.base import EntryBatch
from amserve.memories.sparse.allocation import HUGE_PAGE_BYTES, allocate_zeros, extend_array
from amserve.memories.sparse.encoder import SparseEncoder
from amserve.memories.sparse.index import SparseIndex
from amserve.memories.sparse.postings import PostingLists
from amserve.memories.sparse.table import TOMBSTONE, EntryTable, Rows

# The work that a write does for each row that it changes. This bounds the slowdown of a write,
# and the number of changes during a rebuild to a small fraction of the entries.
WORK_PER_CHANGE = 16
# The work for each entry in each phase. They sum to 1.
_COPY_WORK, _ENCODE_WORK, _ALLOCATE_WORK, _FILL_WORK = 1 / 8, 5 / 8, 1 / 8, 1 / 8
COMPACTION_WORK = _COPY_WORK + _ALLOCATE_WORK  # for each entry, if the encoder is kept
_PUBLISH_WORK = 1 / 512  # for each list
_HUGE_PAGE_WORK = 2 * WORK_PER_CHANGE  # more than a one-row write does
# A step amortises its calls, and bounds its temporary arrays and how long it holds the GIL.
_MIN_STEP_WORK, _MAX_STEP_WORK = 16, 4096


class IndexBuilder:
    """Copies the committed entries of `source`, and then follows its writes.

    The result depends only on the entries of `source` at the end, and not on the pace of the build.

    Args:
        source: The index to copy. If `encoder` is its own, so are the postings of its rows.
        encoder: The encoder of the new index.
        centre: The centre of the new table.

    Attributes:
        sums: The sums of `encoder` over the live rows that the builder has encoded.
    """

    def __init__(self, source: SparseIndex, encoder: SparseEncoder, centre: Floats | None) -> None:
        self._source, self._encoder, self._centre = source, encoder, centre
        self._keeps_postings = encoder is source.encoder
        self._restart(None)

    def _restart(self, batch: EntryBatch | None) -> None:
        self.sums: Indices = self._encoder.encode_rows(self._source.table, 0, 0)[1]
        self._row_map: Rows = allocate_zeros((len(self._source.table.entries),), np.int32)
        self._removed_rows = array("i")  # of the source, since the start
        self._budget: float = 0
        # A reference cycle would keep both indexes until the next garbage collection.
        self._steps: Iterator[bool] = IndexBuilder._iter_steps(weakref.proxy(self), batch)

    def record_removal(self, rows: Rows) -> None:
        """Record that a committed write has removed `rows` from the source."""
        self._removed_rows.frombytes(rows.tobytes())

    def advance(self, work: float) -> bool:
        """Do about this much `work`, and return whether the copy is up to date."""
        self._budget += work
        try:
            while self._budget > 0:
                if next(self._steps):
                    self._budget = 0
                    return True
        except BaseException:  # the step may be half done
            self._restart(None)
            raise
        return False

    def finish(self) -> SparseIndex:
        """Do all remaining work, and return the new index."""
        self.advance(math.inf)
        return SparseIndex(self._table, self._source.originals, self._encoder, self._postings)

    def build_with(self, batch: EntryBatch) -> SparseIndex:
        """Return an index of the entries that are live after the uncommitted `batch`."""
        self._restart(batch)
        return self.finish()

    def _iter_steps(self, batch: EntryBatch | None) -> Iterator[bool]:
        """Yield after each step whether the copy is up to date."""
        # `self` is a proxy, but its bound method would refer to the builder while it is suspended.
        split_range = partial(IndexBuilder._split_range, self)
        source, encoder = self._source.table, self._encoder
        next_row, entry_count, is_removed = source.row_count, source.live_count, None
        if batch:
            entry_count += len(batch.slots) - len(batch.removed_slots)
            is_removed = np.zeros(next_row, np.bool_)
            is_removed[source.row_by_slot[batch.removed_slots]] = True
        self._table = table = EntryTable(
            entry_count, source.key_dim, source.values.shape[1], self._centre
        )
        for column in table.entries.view(np.uint8), table.directions, table.sketches, table.values:
            if column.nbytes >= HUGE_PAGE_BYTES:  # map its first huge page in a step of its own
                column[0] = 0
                self._budget -= _HUGE_PAGE_WORK
                yield False
        for rows in split_range(0, next_row, _COPY_WORK):
            table.commit_rows(self._stage_copies(rows, is_removed))
            yield False
        first_row = table.row_count if self._keeps_postings else 0
        if batch:
            table.reserve_rows(batch.slots, batch.scopes)
            table.stage_rows(batch)
            table.commit_rows(len(batch.slots))

        list_count = encoder.first_scope_list + len(table.scope_sizes)
        posting_count = table.row_count * (2 + encoder.active_units)
        self._postings = postings = PostingLists(list_count, posting_count)
        codes = allocate_zeros((table.row_count - first_row, 2 + encoder.active_units), np.uint32)
        for rows in split_range(0, len(codes), _ENCODE_WORK):
            codes[rows], sums = encoder.encode_rows(table, first_row + rows.start, len(codes[rows]))
            postings.count_codes(codes[rows])
            self.sums += sums
            yield False
        retained = self._source.postings if self._keeps_postings else None
        list_work = _ALLOCATE_WORK * (table.row_count + 1) / list_count
        for list_ids in split_range(0, list_count, list_work):
            postings.allocate_lists(list_ids, retained, self._row_map[:next_row])
            yield False
        for rows in split_range(0, len(codes), _FILL_WORK):
            postings.fill_lists(table, first_row + rows.start, codes[rows])
            yield False
        del codes
        for list_ids in split_range(0, list_count, _PUBLISH_WORK):
            postings.publish_lists(list_ids)
            yield False

        while True:
            if self._removed_rows:
                self._apply_removals()
            elif next_row < source.row_count:
                rows = next(self._split_range(next_row, source.row_count, 1))
                self._append_copies(rows)
                next_row = rows.stop
            yield not self._removed_rows and next_row == source.row_count

    def _split_range(self, start: int, stop: int, item_work: float) -> Iterator[slice]:
        """Yield ranges that cover [start, stop) and fit the budget, and charge their work to it."""
        while start < stop:
            work = min(max(self._budget, _MIN_STEP_WORK), _MAX_STEP_WORK)
            item_count = min(math.ceil(work / item_work), stop - start)
            self._budget -= item_count * item_work
            yield slice(start, start := start + item_count)

    def _stage_copies(self, source_rows: slice, is_removed: NDArray[np.bool_] | None) -> int:
        """Stage the live ones of `source_rows` in the new table, and return their number."""
        source, table = self._source, self._table
        is_live = source.table.scopes[source_rows] != TOMBSTONE
        if is_removed is not None:
            is_live &= ~is_removed[source_rows]
        rows = np.flatnonzero(is_live) + source_rows.start
        table.stage_copies(source.table, rows, source.read_keys)
        self._row_map = extend_array(self._row_map, source.table.row_count)
        self._row_map[rows] = np.arange(table.row_count + 1, table.row_count + 1 + len(rows))
        return len(rows)

    def _append_copies(self, source_rows: slice) -> None:
        """Add the live ones of `source_rows` to the finished table and posting lists."""
        table, postings = self._table, self._postings
        row_count = self._stage_copies(source_rows, None)
        codes, sums = self._encoder.encode_rows(table, table.row_count, row_count)
        postings.reserve_lists(self._encoder.first_scope_list + len(table.scope_sizes))
        postings.stage_rows(table, codes)
        postings.commit_rows(codes)
        table.commit_rows(row_count)
        self.sums += sums

    def _apply_removals(self) -> None:
        """Remove the copies of some of the recorded rows."""
        count = next(self._split_range(0, len(self._removed_rows), _ENCODE_WORK)).stop
        self._row_map = extend_array(self._row_map, self._source.table.row_count)
        rows = self._row_map[np.array(self._removed_rows[-count:])]
        rows = rows[rows > 0] - 1
        if not self._keeps_postings:
            self._encoder.subtract_rows(self._table, rows, self.sums)
        self._table.remove_rows(rows)
        del self._removed_rows[-count:]
