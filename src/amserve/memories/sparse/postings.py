"""Posting lists: for each unit, digest bucket and scope, the rows that belong to it."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from amserve.api.errors import CorruptData
from amserve.kernels.sparse_postings import (
    allocate_lists,
    append_rows,
    count_codes,
    publish_spans,
    revert_extents,
    unpack_lists,
)
from amserve.memories.sparse.allocation import allocate_zeros, extend_array
from amserve.memories.sparse.table import EntryTable, Rows

type Words = NDArray[np.uint32]
type Codes = Words  # (row_count, code_size): the posting list ids of each row

_MAX_ARENA_WORDS = 1 << 32  # offsets are uint32
_MAX_COMMIT_POSTINGS = 1 << 17  # take under a millisecond to publish


class PostingLists:
    """`list_count` lists of table rows. kernels/sparse_postings.pyx gives the layout.

    A build counts the codes, allocates every list in order, fills the lists, and publishes them.
    Each of those steps may take one range at a time. Later rows are staged and committed.

    Args:
        list_count: Initial number of lists.
        posting_count: Upper bound on the total length of the lists at the end of the build.
    """

    def __init__(self, list_count: int, posting_count: int) -> None:
        initial_size = posting_count * 5 // 4 + 2 * list_count + 1024
        self.arena: Words = allocate_zeros((min(2 * initial_size, _MAX_ARENA_WORDS),), np.uint32)
        self.spans: Words = allocate_zeros((list_count, 2), np.uint32)
        self._extents: Words = allocate_zeros((list_count, 3), np.uint32)
        self._used_words = self._staged_words = 0
        self._max_compact_words = initial_size * 3 // 2
        self._staged_codes: Codes | None = None
        self._staged_spans: Words | None = None

    @property
    def nbytes(self) -> int:
        return 4 * self._used_words + self._extents.nbytes + self.spans.nbytes

    @property
    def is_fragmented(self) -> bool:
        """Whether relocated lists have used half of the arena's spare capacity."""
        return self._used_words > self._max_compact_words

    def count_codes(self, codes: Codes) -> None:
        """Make `allocate_lists` provide room for `codes`."""
        count_codes(self._extents, codes)

    def allocate_lists(self, list_ids: slice, source: Self | None, row_map: Rows | None) -> None:
        """Allocate the next lists, with the rows that `row_map` keeps of the same in `source`."""
        retained = (source.spans[list_ids], source.arena, row_map) if source else ()
        extents = self._extents[list_ids]
        self._used_words = allocate_lists(extents, self.arena, self._used_words, *retained)

    def load_lists(self, lengths: Words, row_count: int, code_size: int) -> None:
        """Allocate the first lists from untrusted output of `pack_lists` at the start of `arena`.

        Raises:
            CorruptData: The lists are not those of `row_count` codes of up to `code_size` ids.
        """
        list_counts, used_words = np.zeros(row_count, np.uint8), -1
        if lengths.sum(dtype=np.uint64) <= row_count * code_size:
            used_words = unpack_lists(self._extents, self.arena, lengths, list_counts, code_size)
        if used_words < 0:
            raise CorruptData("arrays 'list_lengths' and 'list_rows' are not valid posting lists")
        self._used_words = used_words

    def fill_lists(self, table: EntryTable, first_row: int, codes: Codes) -> None:
        """Append the rows from `first_row` on, whose `codes` were counted."""
        append_rows(self._extents, self.arena, self._used_words, codes, first_row, table.entries)

    def publish_lists(self, list_ids: slice) -> None:
        """Make the filled lists `list_ids` readable."""
        _copy_spans(self._extents[list_ids], self.spans[list_ids])

    def reserve_lists(self, list_count: int) -> None:
        """Add empty lists until there are at least `list_count`. Safe during recalls."""
        if list_count > len(self.spans):
            self._revert_staged_rows()
            extents = extend_array(self._extents, list_count)
            self.spans, self._extents = extend_array(self.spans, list_count), extents

    def stage_rows(self, table: EntryTable, codes: Codes) -> None:
        """Append the staged rows of `table`, in place of any that were not committed."""
        while True:
            if self._staged_codes is not None:
                self._revert_staged_rows()
            self._staged_codes = codes
            self._staged_words = append_rows(
                self._extents, self.arena, self._used_words, codes, table.row_count, table.entries
            )
            if self._staged_words >= 0:
                break
            if len(self.arena) >= _MAX_ARENA_WORDS:
                raise MemoryError(f"the posting lists exceed {_MAX_ARENA_WORDS} words")
            self.arena = extend_array(self.arena, len(self.arena) + 1)[:_MAX_ARENA_WORDS]
        # For a large batch, copying all spans here keeps the commit short.
        if codes.size > max(len(self.spans) // 8, _MAX_COMMIT_POSTINGS):
            self._staged_spans = allocate_zeros(self.spans.shape, np.uint32)
            _copy_spans(self._extents, self._staged_spans)

    def commit_rows(self, codes: Codes) -> None:
        """Make the `codes` of the last `stage_rows` readable."""
        if self._staged_spans is None:
            publish_spans(self._extents, self.spans, codes)
        else:
            self.spans = self._staged_spans
        self._used_words, self._staged_codes, self._staged_spans = self._staged_words, None, None

    def _revert_staged_rows(self) -> None:
        if self._staged_codes is not None:
            revert_extents(self._extents, self.spans, self._staged_codes)
        self._staged_codes = self._staged_spans = None


def _copy_spans(extents: Words, spans: Words) -> None:
    spans[:, 0], spans[:, 1] = extents[:, 0], extents[:, 1]
