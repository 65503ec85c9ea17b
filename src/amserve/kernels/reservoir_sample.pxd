from libc.stdint cimport uint64_t
from libc.string cimport memcmp

cdef enum:
    MAX_SAMPLING_INTERVAL = 256  # however long the stream, one row in this many is accepted


cdef inline Py_ssize_t choose_reservoir_index(
    const float* sample, Py_ssize_t sample_size, Py_ssize_t capacity, const float* row,
    Py_ssize_t dim, double row_number,
) noexcept nogil:
    """Return the index at which `row` enters a reservoir sample of distinct rows, or -1.

    Algorithm R (Vitter, 1985, "Random Sampling with a Reservoir"), with a hash of `row_number` in
    place of a random draw, and a lower bound on the acceptance rate.

    Args:
        sample: (capacity, dim) reservoir.
        sample_size: Number of rows of `sample` in use.
        capacity: Maximum number of rows in `sample`.
        row: (dim,) candidate.
        dim: Number of columns.
        row_number: Position of `row` in the stream, counted from 1.
    """
    cdef Py_ssize_t i, index = sample_size
    cdef uint64_t draw = <uint64_t>row_number * 0x9E3779B97F4A7C15ULL
    if sample_size == capacity:
        draw = (draw ^ draw >> 32) * 0x9E3779B97F4A7C15ULL
        index = (draw >> 32) % <uint64_t>min(row_number, capacity * MAX_SAMPLING_INTERVAL)
        if index >= capacity:
            return -1
    for i in range(sample_size):
        if memcmp(sample + i * dim, row, dim * sizeof(float)) == 0:
            return -1
    return index
