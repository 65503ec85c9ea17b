"""Per-row passes that surround a memory's computation: checks, copies and result assembly."""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.ref cimport PyObject
from libc.math cimport NAN, isnan
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from amserve.kernels.arrays cimport get_double_pointer, get_float_pointer, get_index_pointer
from amserve.kernels.vectors cimport compute_max_abs

cnp.import_array()

# For fewer floats than this, releasing the GIL costs more than the scan.
cdef Py_ssize_t MIN_NOGIL_FLOATS = 1 << 16

cdef enum:
    PREFETCH_ROWS = 16

cdef extern from *:
    void __builtin_prefetch(const void* address)


cdef Py_ssize_t scan_rows(
    const float* data, Py_ssize_t row_count, Py_ssize_t dim, float low, float high
) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(row_count):
        if not low <= compute_max_abs(data + row * dim, dim) <= high:
            return row
    return -1


def find_row_out_of_range(cnp.ndarray matrix, float low, float high):
    """Return the index of the first row whose largest absolute value is NaN or out of range.

    Args:
        matrix: Shape (row_count, dim).
        low: Inclusive lower bound.
        high: Inclusive upper bound.

    Returns:
        The row index, or -1 if every row is in range.
    """
    cdef Py_ssize_t row_count = matrix.shape[0], dim = matrix.shape[1], row
    cdef const float* data = get_float_pointer(matrix)
    if row_count * dim < MIN_NOGIL_FLOATS:
        return scan_rows(data, row_count, dim, low, high)
    with nogil:
        row = scan_rows(data, row_count, dim, low, high)
    return row


def pack_key(cnp.ndarray keys, Py_ssize_t row):
    """Return the bytes of a row of `keys`, (row_count, dim) float32, with 0.0 in place of -0.0."""
    cdef Py_ssize_t j, dim = keys.shape[1]
    cdef const float* key = <float*>cnp.PyArray_GETPTR1(keys, row)
    cdef bytes result = PyBytes_FromStringAndSize(NULL, dim * sizeof(float))
    cdef float* out = <float*>PyBytes_AS_STRING(result)
    for j in range(dim):
        out[j] = key[j] + <float>0
    return result


def pack_indices(list items):
    """Return the integers `items` as an int64 array without the type discovery of `np.array`."""
    cdef cnp.npy_intp i, count = len(items)
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(1, &count, cnp.NPY_INT64, 0)
    for i in range(count):
        get_index_pointer(result)[i] = items[i]
    return result


def look_up_codes(dict codes, labels):
    """Return the int64 value in `codes` of each of `labels`, or None if one is absent."""
    cdef cnp.npy_intp row, row_count = len(labels)
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(1, &row_count, cnp.NPY_INT64, 0)
    for row in range(row_count):
        if (code := codes.get(labels[row])) is None:
            return None
        get_index_pointer(result)[row] = code
    return result


def copy_training_rows(
    buffer, Py_ssize_t offset, cnp.ndarray keys, cnp.ndarray targets, cnp.ndarray weights,
    Py_ssize_t start, Py_ssize_t stop,
):
    """Copy the rows from `start` to `stop` into `buffer`, from its row `offset` on.

    Args:
        buffer: Arrays of float32 keys, int64 labels or float64 values, and float64 weights.
        offset: The first row to write.
        keys: Shape (row_count, key_dim), float32.
        targets: Shape (row_count,) int64, or (row_count, value_dim) float32.
        weights: Shape (row_count,) float32, or None for ones.
        start: The first row to read.
        stop: The end of the rows to read.
    """
    cdef cnp.ndarray key_buffer, target_buffer, weight_buffer
    key_buffer, target_buffer, weight_buffer = buffer
    cdef Py_ssize_t i, count = stop - start, dim = key_buffer.shape[1]
    cdef float* key_out = get_float_pointer(key_buffer) + offset * dim
    keys = require_array(keys, cnp.NPY_FLOAT32)
    memcpy(key_out, get_float_pointer(keys) + start * dim, count * dim * sizeof(float))
    if cnp.PyArray_NDIM(target_buffer) == 1:
        targets = require_array(targets, cnp.NPY_INT64)
        for i in range(count):
            get_index_pointer(target_buffer)[offset + i] = get_index_pointer(targets)[start + i]
    else:
        targets, dim = require_array(targets, cnp.NPY_FLOAT32), target_buffer.shape[1]
        widen_floats(target_buffer, offset * dim, targets, start * dim, count * dim)
    if weights is None:
        for i in range(count):
            get_double_pointer(weight_buffer)[offset + i] = 1
    else:
        widen_floats(weight_buffer, offset, require_array(weights, cnp.NPY_FLOAT32), start, count)


cdef cnp.ndarray require_array(cnp.ndarray array, int typenum):
    """Return `array`, or a copy unless it is C-contiguous and has the type number `typenum`."""
    if cnp.PyArray_TYPE(array) == typenum and cnp.PyArray_ISCARRAY_RO(array):
        return array
    return cnp.PyArray_FROM_OTF(array, typenum, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)


cdef void widen_floats(
    cnp.ndarray out, Py_ssize_t offset, cnp.ndarray source, Py_ssize_t start, Py_ssize_t count
) noexcept:
    cdef double* doubles = get_double_pointer(out) + offset
    cdef const float* floats = get_float_pointer(source) + start
    cdef Py_ssize_t i
    for i in range(count):
        doubles[i] = floats[i]


cdef object reshape_array(cnp.ndarray array, int ndim, cnp.npy_intp* shape):
    cdef cnp.PyArray_Dims dims = cnp.PyArray_Dims(shape, ndim)
    return cnp.PyArray_Newshape(array, &dims, cnp.NPY_CORDER)


cdef inline object get_object(cnp.ndarray column, int64_t slot):
    return <object>(<PyObject**>cnp.PyArray_DATA(column))[slot]


def resolve_results(
    cnp.ndarray scores, cnp.ndarray values, cnp.ndarray slots, cnp.ndarray label_codes,
    cnp.ndarray probabilities, float threshold, bint keep_values,
    cnp.ndarray id_column, cnp.ndarray label_column, cnp.ndarray payload_column, list label_table,
):
    """Apply the score threshold to recall results, and look up the fields of each hit.

    Args:
        scores: Shape (cue_count, k), NaN where there is no result. Modified in place: NaN becomes
            -1, and other scores are clamped to [-1, 1].
        values: Shape (cue_count, k, value_dim), or None. Misses are set to NaN in place.
        slots: int64 entry slots of shape (cue_count, k), negative for no entry; or None.
        label_codes: int64 indices into `label_table`, shaped like `slots`; or None. A code that is
            not negative overrides the entry's label.
        probabilities: Shape (cue_count, k), or None.
        threshold: Minimum score of a hit.
        keep_values: Whether misses keep their values.
        id_column: Object array of ids, indexed by slot.
        label_column: Object array of labels, indexed by slot.
        payload_column: Object array of payloads, indexed by slot.
        label_table: The label of each code.

    Returns:
        The fields of a `RecallResponse` without metadata, each with cue_count · k rows.
    """
    cdef Py_ssize_t result_count = cnp.PyArray_SIZE(scores), i, j
    cdef Py_ssize_t value_dim = 0 if values is None else cnp.PyArray_DIM(values, 2)
    cdef cnp.npy_intp[2] shape = [result_count, value_dim]
    cdef cnp.ndarray found = cnp.PyArray_EMPTY(1, shape, cnp.NPY_BOOL, 0)
    cdef uint8_t* is_hit = <uint8_t*>cnp.PyArray_DATA(found)
    cdef float* score = get_float_pointer(scores)
    cdef float* value = get_float_pointer(values)
    cdef int64_t* slot = get_index_pointer(slots)
    cdef int64_t* code = get_index_pointer(label_codes)
    cdef list ids = [None] * result_count, labels = [None] * result_count
    cdef list payloads = [None] * result_count

    for i in range(result_count):
        if slot != NULL and i % PREFETCH_ROWS == 0:  # the cache misses of these rows then overlap
            for j in range(i, min(i + PREFETCH_ROWS, result_count)):
                if 0 <= slot[j] < cnp.PyArray_DIM(id_column, 0):
                    __builtin_prefetch((<PyObject**>cnp.PyArray_DATA(id_column))[slot[j]])
                    __builtin_prefetch((<PyObject**>cnp.PyArray_DATA(label_column))[slot[j]])
                    __builtin_prefetch((<PyObject**>cnp.PyArray_DATA(payload_column))[slot[j]])
        if isnan(score[i]):
            score[i], is_hit[i] = -1, False
        else:
            score[i] = min(max(score[i], -1), 1)
            is_hit[i] = score[i] >= threshold
        if not is_hit[i]:
            if not keep_values:
                for j in range(value_dim):
                    value[i * value_dim + j] = NAN
            continue
        if slot != NULL and slot[i] >= 0:
            if slot[i] >= cnp.PyArray_DIM(id_column, 0):
                raise IndexError(f"slot {slot[i]} is out of range for {len(id_column)} slots")
            ids[i] = get_object(id_column, slot[i])
            labels[i] = get_object(label_column, slot[i])
            payloads[i] = get_object(payload_column, slot[i])
        if code != NULL and code[i] >= 0:
            if code[i] >= len(label_table):
                raise IndexError(f"code {code[i]} is out of range for {len(label_table)} labels")
            labels[i] = label_table[code[i]]

    flat_values = None if values is None else reshape_array(values, 2, shape)
    flat_probabilities = None if probabilities is None else reshape_array(probabilities, 1, shape)
    flat_scores = reshape_array(scores, 1, shape)
    return flat_scores, found, flat_values, ids, labels, payloads, None, flat_probabilities
