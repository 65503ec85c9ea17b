"""The integer counters of a growing chain: both memories, and the list decoder between them.

In the first memory, a *bank* is an int8 array (units, length) with the codewords of a range of
entries. Counters wrap around, so a subtraction is exact even after an overflow. Arrays are
C-contiguous, with the dtypes in `chain_counters.pyi`.
"""

cimport numpy as cnp
from cpython.object cimport PyObject
from libc.math cimport sqrt
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint32_t
from libc.stdlib cimport free
from libc.string cimport memset

from amserve.kernels.arrays cimport (
    allocate_matrix, get_double_pointer, get_float_pointer, get_index_pointer
)
from amserve.kernels.shorts cimport (
    SHORTS, count_bits, count_trailing_zeros, mask_greater, prefetch, shorts, sload, ssplat, sstore
)
from amserve.kernels.simd cimport dot, inlined
from amserve.kernels.sparse_encoder cimport MAX_ACTIVATION, Activations, EncoderKernel
from amserve.kernels.sparse_keys cimport round_to_int
from amserve.kernels.transform cimport allocate_scratch

cnp.import_array()

cdef extern from "Python.h" nogil:
    PyObject* PyList_GET_ITEM(PyObject* items, Py_ssize_t index)

cdef extern from "numpy/arrayobject.h" nogil:
    ctypedef struct PyArrayObject
    void* get_array_data "PyArray_DATA"(PyArrayObject* array)

cdef enum:
    ROW_COUNT = 1 << 15  # of a bank
    KEY_UNITS = 128  # the most units that a stored key selects
    MAX_UNITS = 256  # and a cue
    # A stronger unit is likelier to survive noise, so its weight rises by 1 with each 0.22 standard
    # deviations above the threshold.
    MIN_WEIGHT = 2
    WEIGHT_SHIFT = 10
    PREFETCH_ROWS = 12
    SUMMED_ROWS = 32  # weighted rows whose sum fits int16, even if they are alike
    MAX_LENGTH = 1024  # of a codeword
    LANE_COUNT = 32  # WHTs that are computed side by side
    # Bounds the L1 norm of a WHT's input, and so its outputs, to int16, rounding included.
    MAX_CORRELATION = 32767 - MAX_LENGTH
    BIN_SHIFT = 5  # correlations that are equal above this bit rank alike
    BIN_COUNT = 1 << (16 - BIN_SHIFT)
    VALUE_CODE_LENGTH = 32
    VALUE_BITS = 25  # the sum of VALUE_CODE_LENGTH unit vectors fits int32

UNIT_COUNT = ROW_COUNT
MAX_PROBES = MAX_UNITS
TRANSFORM_LANES = LANE_COUNT
VALUE_BANK_SIZE = VALUE_CODE_LENGTH


cdef struct Code:
    uint32_t[MAX_UNITS] units
    int8_t[MAX_UNITS] weights
    int size


ctypedef const int8_t* Line  # a cache line of counters


# The lines that a cue reads, in order. Those of the next bank are requested one at a time while a
# bank is decoded, because a burst of prefetches would stall the processor.
cdef struct Prefetcher:
    Line* next
    Line* end


cdef inline void prefetch_next(Prefetcher* prefetcher) noexcept nogil:
    if prefetcher.next < prefetcher.end:
        prefetch(prefetcher.next[0])
        prefetcher.next += 1


cdef inline void* get_bank(PyObject* banks, Py_ssize_t index) noexcept nogil:
    return get_array_data(<PyArrayObject*>PyList_GET_ITEM(banks, index))


cdef void encode_direction(
    Code* code, int limit, EncoderKernel encoder, const float* direction, float* scratch
) noexcept nogil:
    """Select up to `limit` of the most active units, weighted by their activation above the threshold."""
    cdef Activations activations = encoder.partition_scratch(scratch)
    encoder.compute_activations(direction, &activations, False)
    # The threshold counts max-pooled winners, so a few more units exceed it.
    cdef int i, low = encoder.find_threshold(&activations, limit - limit // 8)
    code.size = encoder.select_units(&activations, low, MAX_ACTIVATION, 0, code.units, limit)
    for i in range(code.size):
        code.weights[i] = MIN_WEIGHT + ((activations.winners[code.units[i] >> 5] - low) >> WEIGHT_SHIFT)
        code.units[i] &= ROW_COUNT - 1
    for i in range(code.size, (code.size + 3) & -4):  # a recall reads four rows at a time
        code.weights[i] = 0


cdef inline void prefetch_row(const int8_t* row, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(length >> 6):
        prefetch(row + 64 * i)


def sum_statistics(EncoderKernel encoder, cnp.ndarray directions, cnp.ndarray sums):
    """Add the statistics of `EncoderKernel.add_statistics` for `directions` (n, dim) to `sums`."""
    cdef float* scratch = allocate_scratch(encoder.scratch_size)
    cdef Activations activations = encoder.partition_scratch(scratch)
    cdef const float* direction = get_float_pointer(directions)
    cdef int64_t* sum_data = get_index_pointer(sums)
    cdef Py_ssize_t count = directions.shape[0], i
    with nogil:
        for i in range(count):
            encoder.compute_features(direction + i * encoder.dim, &activations, False)
            encoder.add_statistics(direction + i * encoder.dim, &activations, sum_data)
        free(scratch)


def add_codewords(
    cnp.ndarray bank, EncoderKernel encoder, cnp.ndarray directions, cnp.ndarray indices,
    cnp.ndarray lane_signs, cnp.ndarray hadamard, int sign,
):
    """Add `sign` times a codeword to the rows of `bank` that each of `directions` selects.

    Args:
        bank: (UNIT_COUNT, length).
        encoder: Selects the rows.
        directions: (n, dim) unit vectors.
        indices: (n,) index of each codeword.
        lane_signs: See `decode_lists`.
        hadamard: (length, length) int8 Hadamard matrix.
        sign: 1 or -1.
    """
    cdef Py_ssize_t count = directions.shape[0], length = bank.shape[1], row, lane, i, j
    cdef const float* direction = get_float_pointer(directions)
    cdef const int64_t* index_data = get_index_pointer(indices)
    cdef const int16_t* sign_data = <int16_t*>lane_signs.data
    cdef const int8_t* hadamard_data = <int8_t*>hadamard.data
    cdef int8_t* counters = <int8_t*>bank.data
    cdef int8_t* out
    cdef int8_t[MAX_LENGTH] codeword
    cdef int8_t weight
    cdef const int16_t* signs
    cdef const int8_t* hadamard_row
    cdef float* scratch = allocate_scratch(encoder.scratch_size)
    cdef Code code
    with nogil:
        for row in range(count):
            encode_direction(&code, KEY_UNITS, encoder, direction + row * encoder.dim, scratch)
            lane = index_data[row] // length
            signs = sign_data + lane // LANE_COUNT * length * LANE_COUNT + lane % LANE_COUNT
            hadamard_row = hadamard_data + index_data[row] % length * length
            for j in range(length):
                codeword[j] = sign * signs[j * LANE_COUNT] * hadamard_row[j]
            for i in range(code.size):
                if i + PREFETCH_ROWS < code.size:
                    prefetch_row(counters + code.units[i + PREFETCH_ROWS] * length, length)
                out, weight = counters + code.units[i] * length, code.weights[i]
                for j in range(length):
                    out[j] += <int8_t>(weight * codeword[j])
        free(scratch)


cdef inline inlined read_soft_codeword(
    int16_t* out, Line* lines, const Code* code, Py_ssize_t length, Prefetcher* prefetcher
) noexcept nogil:
    """Write the sum of the rows at `lines`, weighted by `code` and scaled to a fixed norm.

    The fixed norm makes the correlations of different banks comparable, as z-scores.
    """
    cdef int16_t[MAX_LENGTH] sums
    cdef float[MAX_LENGTH] values
    cdef const int8_t* rows[4]
    cdef int16_t[4] weights
    cdef Py_ssize_t _, i = 0, j, line_count = length // 64
    memset(sums, 0, length * sizeof(int16_t))
    memset(values, 0, length * sizeof(float))
    while i < code.size:
        while prefetcher.next < min(lines + (i + PREFETCH_ROWS) * line_count, prefetcher.end):
            prefetch_next(prefetcher)
        for _ in range(2 * line_count):
            prefetch_next(prefetcher)
        for j in range(4):
            rows[j], weights[j] = lines[min(i + j, code.size - 1) * line_count], code.weights[i + j]
        for j in range(length):
            sums[j] += <int16_t>(
                weights[0] * rows[0][j] + weights[1] * rows[1][j]
                + weights[2] * rows[2][j] + weights[3] * rows[3][j]
            )
        i += 4
        if i % SUMMED_ROWS == 0 or i >= code.size:
            for j in range(length):
                values[j] += sums[j]
                sums[j] = 0
    values[0] = 0  # all codewords agree there, so it holds only the rows' load
    cdef float scale = <float>(<int>MAX_CORRELATION / sqrt(length * (dot(values, values, length) + 1.0)))
    for j in range(length):
        out[j] = <int16_t>round_to_int(values[j] * scale)


cdef inline inlined apply_butterflies(shorts* v, int count, int stride) noexcept nogil:
    cdef int pair, low
    for pair in range(count // 2 if stride < count else 0):
        low = pair + (pair & -stride)
        v[low], v[low + stride] = v[low] + v[low + stride], v[low] - v[low + stride]


cdef inline inlined transform_pass(
    int16_t* x, Py_ssize_t size, Py_ssize_t stride, int count, const int16_t* soft,
    const int16_t* signs, Prefetcher* prefetcher,
) noexcept nogil:
    """Apply the stages between `count` vectors `stride` apart, of x[:size] or else soft ⊙ signs."""
    cdef shorts[8] v
    cdef Py_ssize_t i, offset, start = 0
    cdef int j
    while start < size:
        for i in range(stride // SHORTS):
            offset = start + i * SHORTS
            if not i & (16 // count - 1):
                prefetch_next(prefetcher)
            for j in range(count):
                if soft:
                    v[j] = ssplat(soft[<size_t>start // LANE_COUNT + j]) * sload(signs + offset + j * stride)
                else:
                    v[j] = sload(x + offset + j * stride)
            apply_butterflies(v, count, 1)
            apply_butterflies(v, count, 2)
            apply_butterflies(v, count, 4)
            for j in range(count):
                sstore(x + offset + j * stride, v[j])
        start += count * stride


cdef inline inlined correlate_lanes(
    int16_t* x, const int16_t* soft, const int16_t* signs, Py_ssize_t length, Prefetcher* prefetcher
) noexcept nogil:
    """Set `x` (length, LANE_COUNT) to the unnormalised WHT of soft[:, None] · signs by column."""
    cdef Py_ssize_t size = length * LANE_COUNT, stride = 8 * LANE_COUNT
    transform_pass(x, size, LANE_COUNT, 8, soft, signs, prefetcher)
    while 8 * stride <= size:
        transform_pass(x, size, stride, 8, NULL, NULL, prefetcher)
        stride *= 8
    if 4 * stride == size:
        transform_pass(x, size, stride, 4, NULL, NULL, prefetcher)
    elif 2 * stride == size:
        transform_pass(x, size, stride, 2, NULL, NULL, prefetcher)


# Selects the rows of highest correlation by a histogram, at a constant cost for each row.
cdef struct TopList:
    int32_t* rows
    int16_t* bins
    Py_ssize_t count  # of `rows` and `bins`, which include rows that have since been outranked
    Py_ssize_t size  # the number of rows to select
    Py_ssize_t above_count  # rows in the bins above `cutoff`: fewer than `size`
    int cutoff  # the lowest bin that the list reaches
    int32_t[BIN_COUNT] histogram


cdef inline shorts get_pivot(const TopList* top) noexcept nogil:
    """Return the largest correlation that the list would reject."""
    return ssplat(((top.cutoff + 1) << BIN_SHIFT) - 32769)


cdef inline inlined offer_correlations(
    TopList* top, const int16_t* x, Py_ssize_t length, Py_ssize_t first_row, Py_ssize_t start,
    Py_ssize_t stop, Prefetcher* prefetcher,
) noexcept nogil:
    """Offer x[i, lane] as the correlation of first_row + lane · length + i, if in [start, stop)."""
    cdef Py_ssize_t i, lane, row
    cdef uint32_t mask, lane_mask = 0
    cdef shorts pivot = get_pivot(top)
    cdef int bin_index
    for lane in range(LANE_COUNT):
        lane_mask |= <uint32_t>(start - length < first_row + lane * length < stop) << lane
    for i in range(length):
        if not i & 3:
            prefetch_next(prefetcher)
        mask = mask_greater(x + i * LANE_COUNT, ssplat(0), pivot) & lane_mask
        while mask:
            lane = count_trailing_zeros(mask)
            mask &= mask - 1
            row, bin_index = first_row + lane * length + i, (x[i * LANE_COUNT + lane] + 32768) >> BIN_SHIFT
            if start <= row < stop and bin_index > top.cutoff:
                top.rows[top.count], top.bins[top.count] = <int32_t>row, <int16_t>bin_index
                top.count += 1
                top.histogram[bin_index] += 1
                top.above_count += 1
                while top.above_count >= top.size:
                    top.cutoff += 1
                    top.above_count -= top.histogram[top.cutoff]
                pivot = get_pivot(top)


cdef void write_top_rows(int64_t* out, const TopList* top) noexcept nogil:
    """Write the `top.size` best rows to `out`. At least as many must have been offered."""
    cdef Py_ssize_t i, tie_count = top.size - top.above_count
    for i in range(top.count):
        if top.bins[i] > top.cutoff or (top.bins[i] == top.cutoff and tie_count):
            tie_count -= top.bins[i] == top.cutoff
            out[0] = top.rows[i]
            out += 1


def decode_lists(
    list banks, cnp.ndarray bank_starts, list segments, cnp.ndarray lane_signs,
    int probe_count, Py_ssize_t list_size,
):
    """Return the (cues, list_size) rows whose codewords correlate best with each cue's counters.

    The codeword with index lane · length + i is the product of `lane_signs` and row i of a Hadamard
    matrix, so one WHT of `length` points for each lane yields every correlation.

    Args:
        banks: The counters.
        bank_starts: The first row of each bank, and the end of the last one.
        segments: One or two tuples (encoder, directions, start, stop). The rows in [start, stop)
            were added with that encoder, and `directions`, (cues, dim), are the cues for it.
        lane_signs: (lanes / TRANSFORM_LANES, length, TRANSFORM_LANES) int16 values of ±1.
        probe_count: The most rows to read from each bank; at most MAX_PROBES.
        list_size: At most the number of rows in `segments`.
    """
    cdef Py_ssize_t cue_count = len(segments[0][1]), length = lane_signs.shape[1]
    cdef Py_ssize_t row_count = segments[len(segments) - 1][3], bank_count = len(banks)
    cdef Py_ssize_t block_size = length * LANE_COUNT, cue, start, stop, bank, first_row, i, j
    cdef Py_ssize_t first_bank, stop_bank, bank_start, bank_stop, bank_lines, line_count = length // 64
    cdef cnp.ndarray result = allocate_matrix(cue_count, list_size, cnp.NPY_INT64)
    cdef const int64_t* starts = get_index_pointer(bank_starts)
    cdef const int16_t* sign_data = <int16_t*>lane_signs.data
    cdef const int16_t* signs
    cdef const int8_t* counters
    cdef Line* line
    cdef Prefetcher prefetcher
    cdef const float* direction
    cdef int16_t[MAX_LENGTH] soft
    cdef EncoderKernel encoder
    cdef Code code
    cdef TopList top
    cdef Py_ssize_t scratch_size = 0
    for encoder, _, _, _ in segments:
        scratch_size = max(scratch_size, encoder.scratch_size)
    cdef Py_ssize_t max_line_count = bank_count * probe_count * line_count
    cdef float* scratch = allocate_scratch(
        block_size // 2 + scratch_size + 2 * max_line_count + 2 * row_count
    )
    cdef int16_t* x = <int16_t*>scratch
    cdef float* encoder_scratch = scratch + block_size // 2
    cdef Line* lines = <Line*>(encoder_scratch + scratch_size)
    top.rows, top.size = <int32_t*>(lines + max_line_count), list_size
    top.bins = <int16_t*>(top.rows + row_count)
    for cue in range(cue_count):
        top.count = top.above_count = top.cutoff = 0
        memset(top.histogram, 0, sizeof(top.histogram))
        for encoder, directions, start, stop in segments:
            direction = get_float_pointer(directions) + cue * encoder.dim
            with nogil:
                encode_direction(&code, probe_count, encoder, direction, encoder_scratch)
                line, first_bank, stop_bank = lines, 0, bank_count
                while starts[first_bank + 1] <= start:
                    first_bank += 1
                while stop_bank and starts[stop_bank - 1] >= stop:
                    stop_bank -= 1
                for bank in range(first_bank, stop_bank):
                    counters = <int8_t*>get_bank(<PyObject*>banks, bank)
                    for i in range(code.size):
                        for j in range(line_count):
                            line[j] = counters + code.units[i] * length + 64 * j
                        line += line_count
                prefetcher.next, bank_lines = lines, code.size * line_count
                for bank in range(first_bank, stop_bank):
                    bank_start, bank_stop = max(starts[bank], start), min(starts[bank + 1], stop)
                    i = (bank - first_bank) * bank_lines
                    prefetcher.end = min(lines + i + 2 * bank_lines, line)
                    read_soft_codeword(soft, lines + i, &code, length, &prefetcher)
                    first_row, signs = starts[bank], sign_data
                    while first_row < bank_stop:
                        correlate_lanes(x, soft, signs, length, &prefetcher)
                        offer_correlations(&top, x, length, first_row, bank_start, bank_stop, &prefetcher)
                        first_row += block_size
                        signs += block_size
        write_top_rows(get_index_pointer(result) + cue * list_size, &top)
    free(scratch)
    return result


cdef inline int32_t get_hadamard_sign(uint32_t row, uint32_t column) noexcept nogil:
    return 1 - 2 * (count_bits(row & column) & 1)


def add_values(list banks, cnp.ndarray slots, cnp.ndarray values, cnp.ndarray norms, int sign):
    """Add `sign` times the outer product of each slot's codeword and its value's direction.

    Args:
        banks: int32 (VALUE_BANK_SIZE, dim) counters for each VALUE_BANK_SIZE slots.
        slots: (n,).
        values: (n, dim).
        norms: (n,) float64 norms of `values`. A row is skipped unless its norm is positive.
        sign: 1 or -1.
    """
    cdef Py_ssize_t count = values.shape[0], dim = values.shape[1], row, i, j
    cdef const int64_t* slot_data = get_index_pointer(slots)
    cdef const float* value = get_float_pointer(values)
    cdef const double* norm_data = get_double_pointer(norms)
    cdef int32_t* quantised = <int32_t*>allocate_scratch(dim)
    cdef int32_t* counters
    cdef int32_t factor
    cdef double scale
    with nogil:
        for row in range(count):
            if norm_data[row] > 0:
                scale = (1 << VALUE_BITS) / norm_data[row]
                for j in range(dim):
                    quantised[j] = <int32_t>(value[row * dim + j] * scale)
                counters = <int32_t*>get_bank(<PyObject*>banks, slot_data[row] // VALUE_CODE_LENGTH)
                for i in range(VALUE_CODE_LENGTH):
                    factor = sign * get_hadamard_sign(<uint32_t>slot_data[row], i)
                    for j in range(dim):
                        counters[i * dim + j] += factor * quantised[j]
        free(quantised)


def read_values(
    list banks, cnp.ndarray slots, cnp.ndarray norms, cnp.ndarray values, Py_ssize_t start,
    Py_ssize_t stop,
):
    """Write the value of slots[i] to values[i], for i in [start, stop). See `add_values`.

    A row whose norm is NaN becomes NaN, and its slot is not read.
    """
    cdef Py_ssize_t dim = values.shape[1], row, i, j
    cdef const int64_t* slot_data = get_index_pointer(slots)
    cdef const double* norm_data = get_double_pointer(norms)
    cdef float* out = get_float_pointer(values)
    cdef int32_t* sums = <int32_t*>allocate_scratch(dim)
    cdef const int32_t* counters
    cdef int32_t factor
    cdef double scale
    with nogil:
        for row in range(start, stop):
            memset(sums, 0, dim * sizeof(int32_t))
            if norm_data[row] > 0:
                counters = <int32_t*>get_bank(<PyObject*>banks, slot_data[row] // VALUE_CODE_LENGTH)
                for i in range(VALUE_CODE_LENGTH):  # partial sums may wrap around
                    factor = get_hadamard_sign(<uint32_t>slot_data[row], i)
                    for j in range(dim):
                        sums[j] += factor * counters[i * dim + j]
            scale = norm_data[row] / (VALUE_CODE_LENGTH << VALUE_BITS)
            for j in range(dim):
                out[row * dim + j] = <float>(sums[j] * scale)
        free(sums)
