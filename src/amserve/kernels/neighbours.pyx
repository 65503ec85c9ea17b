"""Leave-one-out nearest neighbours in a sample of keys, for the default score threshold.

The directions are rounded to integers that are small enough for float32 to hold every partial sum
of an inner product exactly. BLAS then returns the same bits in any order of summation.
"""

import numpy as np

cimport numpy as cnp
from libc.math cimport INFINITY, sqrt
from libc.stdint cimport int64_t

from amserve.kernels.arrays cimport get_double_pointer, get_float_pointer, get_index_pointer
from amserve.kernels.margin cimport compute_margin_score
from amserve.kernels.simd cimport dot
from amserve.kernels.sparse_keys cimport round_to_int
from amserve.kernels.vectors cimport add_scaled, normalise

from amserve.kernels.linalg import multiply_transposed
from amserve.runtime.allocator import allocate_floats

cnp.import_array()

cdef double MAX_NORM = 2048  # with rounding, squared distances stay near 2²⁴
cdef float ISOLATION_RATIO = 4


cdef class DirectionSample:
    """Cosine distances, 1 − cosine, among `count` vectors of length `dim`.

    Every row passes through `write_rows`, from row 0 on, and after that through `quantise_rows`.
    """

    cdef readonly cnp.ndarray points
    cdef cnp.ndarray squared_norms, origin
    cdef readonly Py_ssize_t count
    cdef Py_ssize_t dim
    cdef float max_squared_norm

    def __init__(self, Py_ssize_t count, Py_ssize_t dim):
        self.count, self.dim, self.max_squared_norm = count, dim, 1e-12
        self.points, self.origin = allocate_floats(count, dim), np.empty(dim, np.float32)
        self.squared_norms = np.empty(count, np.float32)

    cdef inline float get_scale(self) noexcept nogil:
        return <float>(MAX_NORM / sqrt(self.max_squared_norm))

    def write_rows(self, Py_ssize_t start, cnp.ndarray vectors):
        """Set the rows from `start` on to the directions of `vectors` (n, dim)."""
        cdef Py_ssize_t row_count = vectors.shape[0], dim = self.dim, i
        cdef float* source = get_float_pointer(vectors)
        cdef float* origin = get_float_pointer(self.origin)
        cdef float* row = get_float_pointer(self.points) + start * dim
        with nogil:
            # Offsets from the first direction keep their precision if all directions are close.
            if not start:
                normalise(origin, source, dim)
            for i in range(row_count):
                normalise(row, source + i * dim, dim)
                add_scaled(row, origin, -1, dim)
                self.max_squared_norm = max(self.max_squared_norm, dot(row, row, dim))
                row += dim

    def quantise_rows(self, Py_ssize_t start, Py_ssize_t stop):
        """Scale the rows from `start` to `stop`, and round them to integers."""
        cdef Py_ssize_t dim = self.dim, i, j
        cdef float* row = get_float_pointer(self.points) + start * dim
        cdef float* squared_norms = get_float_pointer(self.squared_norms)
        cdef float scale = self.get_scale()
        with nogil:
            for i in range(start, stop):
                for j in range(dim):
                    row[j] = round_to_int(row[j] * scale)
                squared_norms[i] = dot(row, row, dim)
                row += dim

    def fill_distances(self, cnp.ndarray out, rows, Py_ssize_t start, Py_ssize_t stop):
        """Set out[:, start:stop] to the distances from `rows`, a slice or an array of indices.

        `out` has the shape (len(rows), count).
        """
        cdef cnp.ndarray products = multiply_transposed(self.points[rows], self.points[start:stop])
        cdef cnp.ndarray row_norm_array = self.squared_norms[rows]
        cdef const float* row_norms = get_float_pointer(row_norm_array)
        cdef const float* norms = get_float_pointer(self.squared_norms) + start
        cdef const float* row = get_float_pointer(products)
        cdef float* target = get_float_pointer(out) + start
        cdef float scale = self.get_scale(), row_norm
        cdef float unit = 0.5 / (scale * scale)  # the cosine distance of a squared distance of 1
        cdef Py_ssize_t row_count = products.shape[0], column_count = stop - start, i, j
        with nogil:
            for i in range(row_count):
                row_norm = row_norms[i]
                for j in range(column_count):
                    target[j] = ((row_norm - row[j]) + (norms[j] - row[j])) * unit
                row += column_count
                target += self.count


def exclude_equivalents(cnp.ndarray distances, list groupings, Py_ssize_t first_probe):
    """Set to infinity the distance of each probe to itself and to its equivalent entries.

    Args:
        distances: (probe_count, count). Modified in place.
        groupings: int64 arrays of shape (count,). Entries are equivalent if they have the same
            number in any of them.
        first_probe: Probe i is entry `first_probe` + i.

    Returns:
        The distance from each probe to its nearest other equivalent entry, float64, and the sum
        and the number of the remaining distances.
    """
    cdef Py_ssize_t probe_count = distances.shape[0], count = distances.shape[1], i, j
    cdef cnp.ndarray nearest_array = np.full(probe_count, np.inf)
    cdef double* nearest = get_double_pointer(nearest_array)
    cdef float* data = get_float_pointer(distances)
    cdef float* row
    cdef const int64_t* groups
    cdef int64_t group
    cdef double total = 0
    cdef Py_ssize_t pair_count = probe_count * (count - 1)
    cdef cnp.ndarray ones_array = np.ones(count, np.float32)
    cdef const float* ones = get_float_pointer(ones_array)
    with nogil:
        for i in range(probe_count):
            total += dot(data + i * count, ones, count)
            data[i * count + first_probe + i] = INFINITY
    for grouping in groupings:
        groups = get_index_pointer(grouping)
        with nogil:
            for i in range(probe_count):
                row, group = data + i * count, groups[first_probe + i]
                for j in range(count):
                    if groups[j] == group and row[j] < INFINITY:
                        nearest[i] = min(nearest[i], row[j])
                        total, pair_count, row[j] = total - row[j], pair_count - 1, INFINITY
    return nearest_array, total, pair_count


def exclude_duplicates(cnp.ndarray distances, cnp.ndarray nearest, float radius):
    """Set a probe's `distances` below `radius` to infinity, if those entries are isolated.

    They are not if another is within `ISOLATION_RATIO` times `radius`, as among dense keys.
    `nearest` (probe_count,) holds the column of each row's minimum, and is updated.
    """
    cdef Py_ssize_t probe_count = distances.shape[0], count = distances.shape[1], i, j
    cdef int64_t* columns = get_index_pointer(nearest)
    cdef float* row = get_float_pointer(distances)
    cdef int shell_count
    with nogil:
        for i in range(probe_count):
            if row[columns[i]] < radius:
                shell_count = 0
                for j in range(count):
                    shell_count += (row[j] >= radius) & (row[j] < ISOLATION_RATIO * radius)
                if not shell_count:
                    for j in range(count):
                        if row[j] < radius:
                            row[j] = INFINITY
                        elif row[j] < row[columns[i]] or row[columns[i]] < radius:
                            columns[i] = j
            row += count


def compute_margins(cnp.ndarray distances, cnp.ndarray nearest, cnp.ndarray key_distances):
    """Return the margin score of each probe with its nearest entry, float64.

    Args:
        distances: (probe_count, count); infinity for an entry that does not compete. Overwritten.
        nearest: (probe_count,) int64, the column of each row's minimum.
        key_distances: (probe_count, count), the distances from those entries. Overwritten.
    """
    cdef Py_ssize_t probe_count = distances.shape[0], count = distances.shape[1], i, j
    cdef cnp.ndarray margin_array = np.empty(probe_count)
    cdef double* margins = get_double_pointer(margin_array)
    cdef const int64_t* columns = get_index_pointer(nearest)
    cdef float* row = get_float_pointer(distances)
    cdef float* key_row = get_float_pointer(key_distances)
    with nogil:
        for i in range(probe_count):
            for j in range(count):
                row[j], key_row[j] = 1 - row[j], 1 - key_row[j]
            margins[i] = compute_margin_score(row[columns[i]], row, key_row, count)
            row += count
            key_row += count
    return margin_array
