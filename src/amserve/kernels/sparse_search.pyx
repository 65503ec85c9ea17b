"""Top-k search of the `sparse` kind: collect candidates, bound them by sketches, and rerank.

Results are independent of tombstones, expired rows, other scopes and the layout of the arena, so a
reloaded memory returns identical results.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY, M_PI, NAN, fabsf, sqrt, sqrtf
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

from amserve.kernels.arrays cimport (
    get_double_pointer, get_float_pointer, get_index_pointer, round_up_to_cache_line
)
from amserve.kernels.shorts cimport (
    SHORTS, compress_store, count_above, count_trailing_zeros, find_quantile, interleave_high,
    interleave_low, look_up_bytes, mask_in_range, prefetch, shorts, sload, ssplat, sstore,
    test_and_set,
)
from amserve.kernels.simd cimport LANES, dot, inlined, vload, vstore
from amserve.kernels.sparse_encoder cimport (
    MAX_ACTIVATION, MAXIMA_COUNT, Activations, EncoderKernel, get_bucket_list, get_scope_list
)
from amserve.kernels.sparse_keys cimport (
    SIGN_BYTES, Entry, KeyStore, Sketch, hash_key, round_to_int
)
from amserve.kernels.transform cimport allocate_scratch
from amserve.kernels.vectors cimport FloatBits, compute_max_abs, normalise

cnp.import_array()

include "sparse_sketches.pxi"
include "sparse_rerank.pxi"
include "sparse_candidates.pxi"


cdef class Searcher:
    """Thread-safe search of one index. Each concurrent call takes a pooled `CandidateCollector`.

    Args:
        keys: Storage of the indexed rows.
        encoder: The encoder that produced the posting lists.
        active_units: Number of units in the code of a row.
        max_k: Largest number of results that a call may request for each cue.
    """

    cdef KeyStore keys
    cdef int active_units
    cdef tuple collector_args
    cdef list idle_collectors

    def __init__(self, KeyStore keys, EncoderKernel encoder, active_units, max_k):
        self.keys, self.active_units = keys, active_units
        self.collector_args, self.idle_collectors = (keys, encoder, max_k), []

    def search_rows(
        self, cnp.ndarray spans, cnp.ndarray arena, cnp.ndarray row_by_slot, Py_ssize_t row_count,
        cnp.ndarray cues, int scope, Py_ssize_t scope_size, cnp.ndarray filter_bits,
        Py_ssize_t passing_count, bint is_exhaustive, double effort, cnp.ndarray expires,
        double now, cnp.ndarray scores, cnp.ndarray slots, Py_ssize_t start, Py_ssize_t stop,
    ):
        """Write the k best matches of cues[start:stop] to the same rows of `scores` and `slots`.

        Args:
            spans: (list_count, 2) uint32 bounds of each posting list in `arena`.
            arena: uint32 row indices of all posting lists.
            row_by_slot: int32 row of each live slot.
            row_count: Number of indexed rows, including tombstones.
            cues: (n, dim) float32.
            scope: Code of the scope to search.
            scope_size: Number of live entries in `scope`.
            filter_bits: `memories.base.SlotFilter.bits`, or None.
            passing_count: Number of live entries in `scope` that pass the filter, if there is one.
            is_exhaustive: True to rerank every eligible row.
            effort: Multiplier of the search budget.
            expires: float64 expiry time of each slot in seconds, or None.
            now: Current time in seconds, on the clock of `expires`.
            scores: (n, k) float32 output of descending cosines, padded with NaN.
            slots: (n, k) int64 output, padded with −1.
            start: First row of `cues`.
            stop: One past the last row of `cues`.
        """
        cdef list idle = self.idle_collectors
        cdef CandidateCollector collector = (
            idle.pop() if idle else CandidateCollector(*self.collector_args)
        )
        cdef Py_ssize_t i, j, k = scores.shape[1]
        cdef const float* cue_data = get_float_pointer(cues)
        cdef float* score_data = get_float_pointer(scores)
        cdef int64_t* slot_data = get_index_pointer(slots)
        cdef Match match
        collector.spans, collector.arena = <Span*>spans.data, <uint32_t*>arena.data
        collector.row_by_slot = <int32_t*>row_by_slot.data
        collector.bitmap_word_count = (row_count + 31) >> 5
        collector.expires, collector.now = get_double_pointer(expires), now
        collector.filter_bits = NULL
        if filter_bits is not None:
            collector.filter_bits = <uint64_t*>filter_bits.data
            collector.filter_word_count = filter_bits.shape[0] // 8
        collector.scope, collector.k = scope, min(k, passing_count)
        collector.passing_count, collector.eligible_count = passing_count, -1
        collector.is_every_row_eligible = passing_count == row_count and expires is None
        collector.use_postings = not is_exhaustive
        collector.use_sketches = not is_exhaustive and self.keys.sketches != NULL
        collector.set_budgets(effort, scope_size, self.active_units)
        with nogil:
            for i in range(start, stop):
                collector.match_count = 0
                if passing_count:
                    collector.search_cue(cue_data + i * self.keys.dim)
                for j in range(k):
                    if j < collector.match_count:
                        match = collector.top_k[j]
                        score_data[i * k + j] = 1 - min(max(match.distance, 0), 2)
                        slot_data[i * k + j] = self.keys.entries[match.row].slot
                    else:
                        score_data[i * k + j], slot_data[i * k + j] = NAN, -1
        idle.append(collector)
