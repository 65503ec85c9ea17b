"""Per-row loops of `chain`: key normalisation, a sparse product, list decoding and reranking.

Arrays are C-contiguous, with the dtypes in `chain.pyi`.
"""

cimport numpy as cnp
from cpython.object cimport PyObject
from libc.math cimport INFINITY, NAN, sqrt
from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from amserve.kernels.arrays cimport allocate_matrix, get_float_pointer, get_index_pointer
from amserve.kernels.margin cimport compute_margin_score
from amserve.kernels.shorts cimport prefetch
from amserve.kernels.simd cimport LANES, dot, inlined, vec, vload, vsplat, vstore
from amserve.kernels.transform cimport allocate_scratch, wht
from amserve.kernels.vectors cimport normalise

cnp.import_array()

cdef extern from "Python.h" nogil:
    PyObject* PyList_GET_ITEM(PyObject* items, Py_ssize_t index)
    char* PyBytes_AS_STRING(PyObject* string)

cdef enum:
    PREFETCH_KEYS = 2
    TILE_SIZE = 1 << 16  # weights that stay in the L2 cache while a batch is multiplied by them
    ACCUMULATOR_COUNT = 8  # output vectors that are summed in registers


cdef inline void damp_row(
    float* out, const float* key, const float* axis, float damping, Py_ssize_t dim
) noexcept nogil:
    cdef float factor
    cdef Py_ssize_t i
    if damping:
        factor = -damping * dot(key, axis, dim)
        for i in range(dim):
            out[i] = key[i] + factor * axis[i]
        key = out
    normalise(out, key, dim)


def damp_and_normalise(cnp.ndarray keys, cnp.ndarray axis, float damping):
    """Return `keys` with their component along `axis` reduced, scaled to unit norm.

    Args:
        keys: (rows, dim).
        axis: (dim,) unit vector.
        damping: The fraction of that component to subtract.
    """
    cdef Py_ssize_t row_count = keys.shape[0], dim = keys.shape[1], row
    cdef cnp.ndarray result = allocate_matrix(row_count, dim, cnp.NPY_FLOAT32)
    cdef const float* key = get_float_pointer(keys)
    cdef const float* axis_data = get_float_pointer(axis)
    cdef float* out = get_float_pointer(result)
    with nogil:
        for row in range(row_count):
            damp_row(out + row * dim, key + row * dim, axis_data, damping, dim)
    return result


cdef inline const float* get_key(PyObject* keys, int64_t row) noexcept nogil:
    return <const float*>PyBytes_AS_STRING(PyList_GET_ITEM(keys, row))


cdef void gather_rows(
    float* out, PyObject* keys, const int64_t* rows, Py_ssize_t row_count, Py_ssize_t dim,
    const float* axis, float damping,
) noexcept nogil:
    cdef const float* key
    cdef Py_ssize_t i, line
    for i in range(row_count):
        prefetch(get_key(keys, rows[i]))
        prefetch(get_key(keys, rows[i]) + dim - 1)  # a key is not aligned to a cache line
    for i in range(row_count):
        key = get_key(keys, rows[min(i + PREFETCH_KEYS, row_count - 1)])
        for line in range(1, (dim + 15) // 16):
            prefetch(key + 16 * line)
        if axis:
            damp_row(out + i * dim, get_key(keys, rows[i]), axis, damping, dim)
        else:
            memcpy(out + i * dim, get_key(keys, rows[i]), dim * sizeof(float))


def gather_keys(list keys, cnp.ndarray rows, Py_ssize_t dim, cnp.ndarray axis=None, float damping=0):
    """Return the (n, dim) keys in `rows` (n,); with `axis`, as `damp_and_normalise` maps them.

    `keys` holds the float32 bytes of each row, and must not change during the call.
    """
    cdef Py_ssize_t row_count = rows.shape[0]
    cdef cnp.ndarray result = allocate_matrix(row_count, dim, cnp.NPY_FLOAT32)
    cdef const int64_t* row_data = get_index_pointer(rows)
    cdef const float* axis_data = get_float_pointer(axis)
    cdef float* out = get_float_pointer(result)
    with nogil:
        gather_rows(out, <PyObject*>keys, row_data, row_count, dim, axis_data, damping)
    return result


cdef inline inlined add_weighted_rows(
    float* out, const float* weights, const int32_t* offsets, const float* factors,
    Py_ssize_t row_count, int vector_count,
) noexcept nogil:
    """Add Σ factors[i] · weights[offsets[i]:] to the first `vector_count` vectors of `out`."""
    cdef vec[ACCUMULATOR_COUNT] sums
    cdef vec factor
    cdef const float* row
    cdef Py_ssize_t i
    cdef int j
    for j in range(vector_count):
        sums[j] = vload(out + j * LANES)
    for i in range(row_count):
        row, factor = weights + offsets[i], vsplat(factors[i])
        for j in range(vector_count):
            sums[j] += factor * vload(row + j * LANES)
    for j in range(vector_count):
        vstore(out + j * LANES, sums[j])


def multiply_sparse(cnp.ndarray features, cnp.ndarray weights, cnp.ndarray banks=None):
    """Return `features` · `weights`, (rows, outputs), skipping the features that are zero.

    Args:
        features: (rows, width).
        weights: (width, outputs), or (bank count, width, outputs) with `banks`. The number of
            outputs is a multiple of 16.
        banks: (rows,) index of the weight matrix for each row, or None.
    """
    cdef Py_ssize_t row_count = features.shape[0], width = features.shape[1]
    cdef Py_ssize_t output_count = weights.shape[weights.ndim - 1], row, nonzero_count, column, j
    cdef Py_ssize_t tile_width = max(TILE_SIZE // output_count, 64), start = 0
    cdef cnp.ndarray result = allocate_matrix(row_count, output_count, cnp.NPY_FLOAT32)
    cdef const float* feature_data = get_float_pointer(features)
    cdef const float* weight_data = get_float_pointer(weights)
    cdef const int64_t* bank_data = get_index_pointer(banks)
    cdef const float* x
    cdef const float* tile
    cdef float* result_data = get_float_pointer(result)
    cdef float* out
    cdef float* factors = allocate_scratch(2 * tile_width)
    cdef int32_t* offsets = <int32_t*>(factors + tile_width)
    with nogil:
        memset(result_data, 0, row_count * output_count * sizeof(float))
        while start < width:
            for row in range(row_count):
                x, out = feature_data + row * width + start, result_data + row * output_count
                tile = weight_data + ((bank_data[row] * width if bank_data else 0) + start) * output_count
                nonzero_count = column = 0
                for j in range(min(tile_width, width - start)):
                    factors[nonzero_count], offsets[nonzero_count] = x[j], <int32_t>(j * output_count)
                    nonzero_count += x[j] != 0
                while column + ACCUMULATOR_COUNT * LANES <= output_count:
                    add_weighted_rows(out + column, tile + column, offsets, factors, nonzero_count,
                                      ACCUMULATOR_COUNT)
                    column += ACCUMULATOR_COUNT * LANES
                while column < output_count:
                    add_weighted_rows(out + column, tile + column, offsets, factors, nonzero_count,
                                      16 // LANES)
                    column += 16
            start += tile_width
        free(factors)
    return result


def correlate_codewords(cnp.ndarray rows, cnp.ndarray columns, cnp.ndarray signs, Py_ssize_t size):
    """Return the dot products, (rows, size), of `rows` with the first `size` codewords, by WHT.

    Args:
        rows: (rows, length) soft codewords.
        columns: (length,) Hadamard column of each code position, distinct modulo `size`.
        signs: (length,) values of ±1/√length.
        size: The transform size, a power of two.
    """
    cdef Py_ssize_t row_count = rows.shape[0], length = rows.shape[1], row, j
    cdef cnp.ndarray result = allocate_matrix(row_count, size, cnp.NPY_FLOAT32)
    cdef const float* x = get_float_pointer(rows)
    cdef const float* sign_data = get_float_pointer(signs)
    cdef const int64_t* column_data = get_index_pointer(columns)
    cdef float* out = get_float_pointer(result)
    cdef float scale = <float>sqrt(size)
    cdef float* scattered = allocate_scratch(size)
    with nogil:
        memset(scattered, 0, size * sizeof(float))
        for row in range(row_count):
            for j in range(length):
                scattered[column_data[j] & (size - 1)] = x[row * length + j] * sign_data[j] * scale
            wht(out + row * size, scattered, NULL, size)
        free(scattered)
    return result


cdef Py_ssize_t select_candidates(
    int32_t* out, float* correlations, const float* mask, Py_ssize_t start, Py_ssize_t stop,
    Py_ssize_t list_size, float* maxima,
) noexcept nogil:
    """Write a superset of the top `list_size` slots in [start, stop) to `out`; return its size.

    Slots are assigned round-robin to 2 · `list_size` groups. At least `list_size` slots reach the
    median of the group maxima, which needs no sort. `maxima` is scratch space for the groups.
    """
    cdef Py_ssize_t group_count = 2 * list_size, candidate_count = 0, offset = start, i, j
    cdef float cutoff = -1e30, value
    cdef int rank
    for j in range(group_count):
        maxima[j] = -INFINITY
    while offset < stop:
        for j in range(min(group_count, stop - offset)):
            value = correlations[offset + j] = correlations[offset + j] + mask[offset + j]
            maxima[j] = value if value > maxima[j] else maxima[j]
        offset += group_count
    for i in range(group_count):
        rank = 0
        for j in range(group_count):
            rank += maxima[j] >= maxima[i]
        value = maxima[i] if rank >= list_size else cutoff
        cutoff = value if value > cutoff else cutoff
    for i in range(group_count):
        if maxima[i] >= cutoff:
            j = start + i
            while j < stop:
                out[candidate_count] = <int32_t>j
                candidate_count += correlations[j] >= cutoff
                j += group_count
    return candidate_count


cdef inline float compute_cosine_distance(
    const float* cue, const float* key, float cosine, Py_ssize_t dim, float* scratch
) noexcept nogil:
    """Return 1 − `cosine`, as ‖cue − key‖² / 2 where float32 cancellation would lose it."""
    cdef Py_ssize_t j
    if cosine < 0.9999:
        return 1 - cosine
    for j in range(dim):
        scratch[j] = cue[j] - key[j]
    return dot(scratch, scratch, dim) / 2


cdef void rank_candidates(
    float* scores, int64_t* rows, Py_ssize_t k, const float* cue, const float* keys, Py_ssize_t dim,
    const int32_t* candidates, Py_ssize_t count, float* scratch,
) noexcept nogil:
    """Write the `k` of `count` candidate rows of `keys` that are nearest to `cue`, with scores.

    The earlier candidate wins a tie. `scratch` has dim + 3 · count floats.
    """
    cdef float* cosines = scratch + dim
    cdef float* key_cosines = cosines + count
    cdef float* distances = key_cosines + count
    cdef float base_score = 1  # the score at a distance of 0
    cdef Py_ssize_t rank, best, i
    for i in range(count):
        cosines[i] = dot(cue, keys + candidates[i] * dim, dim)
    for i in range(count):
        distances[i] = compute_cosine_distance(cue, keys + candidates[i] * dim, cosines[i], dim, scratch)
    for rank in range(min(k, count)):
        best = 0
        for i in range(count):
            if distances[i] < distances[best]:
                best = i
        if rank == 0 and distances[best] > 0:
            for i in range(count):
                key_cosines[i] = dot(keys + candidates[best] * dim, keys + candidates[i] * dim, dim)
            base_score = compute_margin_score(cosines[best], cosines, key_cosines, count)
            base_score += distances[best]
        scores[rank] = max(min(base_score - distances[best], 1), -1)
        rows[rank], distances[best] = candidates[best], INFINITY
    for rank in range(count, k):
        scores[rank], rows[rank] = NAN, -1


def rank_keys(cnp.ndarray cues, cnp.ndarray keys, cnp.ndarray exact_rows, Py_ssize_t k):
    """Return the scores and rows of the `k` nearest `keys`, as `rerank_candidates` does.

    Args:
        cues: (cues, dim) unit vectors.
        keys: (rows, dim) unit vectors, at least one.
        exact_rows: (cues,) the row that wins a tie for each cue, or -1.
        k: The number of results per cue.
    """
    cdef Py_ssize_t cue_count = cues.shape[0], dim = cues.shape[1], count = keys.shape[0], row, i
    cdef cnp.ndarray scores = allocate_matrix(cue_count, k, cnp.NPY_FLOAT32)
    cdef cnp.ndarray rows = allocate_matrix(cue_count, k, cnp.NPY_INT64)
    cdef const float* cue_data = get_float_pointer(cues)
    cdef const float* key_data = get_float_pointer(keys)
    cdef const int64_t* exact_data = get_index_pointer(exact_rows)
    cdef float* score_data = get_float_pointer(scores)
    cdef int64_t* row_data = get_index_pointer(rows)
    cdef float* scratch = allocate_scratch(dim + 4 * count)
    cdef int32_t* candidates = <int32_t*>(scratch + dim + 3 * count)
    with nogil:
        for row in range(cue_count):
            for i in range(count):
                candidates[i] = <int32_t>i
            if exact_data[row] > 0:
                candidates[0], candidates[exact_data[row]] = <int32_t>exact_data[row], 0
            rank_candidates(
                score_data + row * k, row_data + row * k, k, cue_data + row * dim, key_data, dim,
                candidates, count, scratch,
            )
        free(scratch)
    return scores, rows


def rank_lists(
    cnp.ndarray cues, cnp.ndarray lists, Py_ssize_t k, keys, cnp.ndarray axis=None, float damping=0
):
    """Return the scores and rows of the `k` nearest keys in each cue's list, as `rank_keys` does.

    Args:
        cues: (cues, dim) unit vectors.
        lists: (cues, at least k) rows. The first wins a tie.
        k: The number of results per cue.
        keys: With `axis` and `damping`, the list of `gather_keys`. Otherwise an array with the unit
            key of each element of `lists`.
    """
    cdef Py_ssize_t cue_count = cues.shape[0], dim = cues.shape[1], count = lists.shape[1], row, i
    cdef cnp.ndarray scores = allocate_matrix(cue_count, k, cnp.NPY_FLOAT32)
    cdef cnp.ndarray rows = allocate_matrix(cue_count, k, cnp.NPY_INT64)
    cdef const float* cue_data = get_float_pointer(cues)
    cdef const float* axis_data = get_float_pointer(axis)
    cdef float* key_data = NULL if axis_data else get_float_pointer(keys)
    cdef const int64_t* list_data = get_index_pointer(lists)
    cdef float* score_data = get_float_pointer(scores)
    cdef int64_t* row_data = get_index_pointer(rows)
    cdef float* gathered = allocate_scratch(count * dim + dim + 4 * count)
    cdef float* scratch = gathered + count * dim
    cdef int32_t* candidates = <int32_t*>(scratch + dim + 3 * count)
    with nogil:
        for i in range(count):
            candidates[i] = <int32_t>i
        for row in range(cue_count):
            if axis_data:
                gather_rows(gathered, <PyObject*>keys, list_data, count, dim, axis_data, damping)
            rank_candidates(
                score_data + row * k, row_data, k, cue_data + row * dim,
                gathered if axis_data else key_data + row * count * dim, dim, candidates, count, scratch,
            )
            for i in range(k):
                row_data[i] = list_data[row_data[i]]
            list_data += count
            row_data += k
        free(gathered)
    return scores, rows


def rerank_candidates(
    cnp.ndarray correlations, cnp.ndarray mask, cnp.ndarray fallback_slots, cnp.ndarray cues,
    cnp.ndarray keys, Py_ssize_t bank_size, Py_ssize_t list_size, Py_ssize_t k,
):
    """List-decode each cue, and return the `k` candidates whose keys are nearest to it.

    Args:
        correlations: (cues, at least slots) decoder outputs. Overwritten.
        mask: (slots,), added to `correlations`: 0 for a slot that may be decoded, else −∞.
        fallback_slots: Slots that are candidates for every cue. Their `mask` is −∞.
        cues: (cues, dim) unit vectors.
        keys: (slots, dim) unit vectors.
        bank_size: The number of consecutive slots that are decoded together.
        list_size: The minimum number of candidates from each bank.
        k: The number of results per cue.

    Returns:
        Scores and slots, each (cues, k), padded with NaN and -1. The first score is the margin
        score, and each other score is lower by the difference in cosine.
    """
    cdef Py_ssize_t cue_count = cues.shape[0], dim = cues.shape[1], slot_count = keys.shape[0]
    cdef Py_ssize_t stride = correlations.shape[1], fallback_count = fallback_slots.shape[0]
    cdef Py_ssize_t row, count, i
    cdef cnp.ndarray scores = allocate_matrix(cue_count, k, cnp.NPY_FLOAT32)
    cdef cnp.ndarray slots = allocate_matrix(cue_count, k, cnp.NPY_INT64)
    cdef float* correlation_data = get_float_pointer(correlations)
    cdef const float* mask_data = get_float_pointer(mask)
    cdef const int64_t* fallback_data = get_index_pointer(fallback_slots)
    cdef const float* cue = get_float_pointer(cues)
    cdef const float* key_data = get_float_pointer(keys)
    cdef float* row_scores = get_float_pointer(scores)
    cdef int64_t* row_slots = get_index_pointer(slots)
    cdef float* scratch = allocate_scratch(dim + 2 * list_size + 4 * slot_count + 1)
    cdef float* maxima = scratch + dim + 3 * slot_count
    cdef int32_t* candidates = <int32_t*>(maxima + 2 * list_size)
    with nogil:
        for row in range(cue_count):
            count = 0
            for i in range((slot_count + bank_size - 1) // bank_size):
                count += select_candidates(
                    candidates + count, correlation_data + row * stride, mask_data, i * bank_size,
                    min((i + 1) * bank_size, slot_count), list_size, maxima,
                )
            for i in range(fallback_count):
                candidates[count + i] = <int32_t>fallback_data[i]
            count += fallback_count
            rank_candidates(row_scores, row_slots, k, cue, key_data, dim, candidates, count, scratch)
            cue += dim
            row_scores += k
            row_slots += k
        free(scratch)
    return scores, slots
