"""The inverted index: all the state that a recall reads."""

import numpy as np

from amserve.api.limits import MAX_K
from amserve.arrays import Doubles, Floats, Indices
from amserve.kernels.parallel import run_in_parallel
from amserve.kernels.sparse_keys import normalise_rows
from amserve.kernels.sparse_search import Searcher
from amserve.memories.base import SlotFilter
from amserve.memories.sparse.encoder import SparseEncoder
from amserve.memories.sparse.originals import OriginalKeys
from amserve.memories.sparse.postings import PostingLists
from amserve.memories.sparse.table import EntryTable


class SparseIndex:
    """An entry table with its encoder, its posting lists and its original keys, if they are kept.

    It must be replaced whenever `table` reallocates its rows.
    """

    def __init__(
        self,
        table: EntryTable,
        originals: OriginalKeys | None,
        encoder: SparseEncoder,
        postings: PostingLists,
    ) -> None:
        self.table, self.originals, self.encoder = table, originals, encoder
        self.postings = postings
        self._searcher = Searcher(table.keys, encoder.kernel, encoder.active_units, MAX_K)
        # Up to this scope size, an exhaustive scan is about as fast as any other search.
        break_even = min(max(200_000 // table.key_dim, 256), 1024)
        self._max_scan_size = break_even if encoder.whitening else len(table.entries)
        self._rerank_nanos = 5 + table.directions.strides[0] / 50

    def get_scope_size(self, scope: int) -> int:
        """Return the number of live entries with the scope code `scope`, which may be unused."""
        sizes = self.table.scope_sizes
        return int(sizes.item(scope)) if 0 <= scope < len(sizes) else 0

    def read_keys(self, rows: Indices) -> Floats:
        """Return the (n, key_dim) keys in `rows`: the originals, or else approximations."""
        if self.originals:
            return self.originals.read_keys(self.table.slots[rows])
        return self.table.reconstruct_keys(rows)

    def read_directions(self, rows: Indices) -> Floats:
        """Return the (n, key_dim) unit directions in `rows`, unquantised if possible."""
        if self.originals and self.table.centre is not None:
            return normalise_rows(self.read_keys(rows))
        return self.table.keys.read_directions(rows)

    def estimate_cue_nanos(self, scope_size: int, k: int = 1, effort: float = 1) -> float:
        """Return the approximate nanoseconds to search `scope_size` entries for one cue."""
        if scope_size <= self._max_scan_size * effort:
            return 300 + scope_size * self._rerank_nanos
        return self.encoder.row_nanos + effort * (k + 4) * (2000 + 10 * self._rerank_nanos)

    def search(
        self,
        cues: Floats,
        k: int,
        scope: int,
        effort: float,
        expires: Doubles | None,
        now: float,
        slot_filter: SlotFilter | None = None,
    ) -> tuple[Floats, Indices]:
        """Return the (n, k) scores and slots of the entries nearest to the (n, key_dim) `cues`.

        Missing results are NaN and −1. `Searcher.search_rows` describes the other parameters.
        """
        cue_count, table, postings = len(cues), self.table, self.postings
        scores, slots = np.empty((cue_count, k), np.float32), np.empty((cue_count, k), np.int64)
        passing_count = scope_size = self.get_scope_size(scope)
        filter_bits = None
        if slot_filter is not None:
            filter_bits, passing_count = slot_filter.bits, slot_filter.count
        is_exhaustive = passing_count <= self._max_scan_size * (effort if effort > 1 else 1)
        arguments = (
            postings.spans, postings.arena, table.row_by_slot, table.row_count, cues, scope,
            scope_size, filter_bits, passing_count, is_exhaustive, effort, expires, now,
        )  # fmt: skip
        if cue_count == 1:
            self._searcher.search_rows(*arguments, scores, slots, 0, 1)
        else:
            nanos = self.estimate_cue_nanos(passing_count, k, effort)
            run_in_parallel(self._searcher.search_rows, cue_count, nanos, *arguments, scores, slots)
        return scores, slots
