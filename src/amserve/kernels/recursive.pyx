"""Single-row recursive least squares (RLS) on an explicit inverse that fits in cache.

The inverse P is symmetric, and is stored as the 4×4 tiles of its lower triangle in row-major order,
padded with zeros. One pass over the tiles applies the previous row's rank-1 update and multiplies
by the new row.
"""

cimport numpy as cnp
from libc.math cimport sqrt
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from amserve.kernels.arrays cimport get_double_pointer, get_float_pointer
from amserve.kernels.blas cimport dpotri
from amserve.kernels.transform cimport allocate_scratch

import numpy as np

cnp.import_array()

cdef extern from *:
    "typedef double double4 __attribute__((vector_size(32), aligned(8), may_alias));"
    ctypedef double double4  # declared as a scalar so that Cython passes + - * through to C


cdef inline Py_ssize_t round_up_to_tile(Py_ssize_t size) noexcept nogil:
    return (size + 3) & -4


def compute_tiled_inverse(cnp.ndarray lower):
    """Return (LLᵀ)⁻¹ in the tiled layout, for the Cholesky factor L in `lower`, (size, size)."""
    cdef int size = lower.shape[0], info = 0
    cdef Py_ssize_t padded_size = round_up_to_tile(size), top, left, i, j
    cdef cnp.ndarray inverse = lower.copy(), tiles = np.zeros(padded_size * (padded_size + 4) // 2)
    cdef double* inverse_data = get_double_pointer(inverse)
    cdef double* out = get_double_pointer(tiles)
    with nogil:
        dpotri(b"U", &size, inverse_data, &size, &info)
        for top in range(0, size, 4):
            for left in range(0, top + 4, 4):
                for i in range(top, top + 4):
                    for j in range(left, left + 4):
                        if max(i, j) < size:
                            out[0] = inverse_data[max(i, j) * size + min(i, j)]
                        out += 1
    return tiles


cdef void update_and_multiply(
    double4* tiles, const double* update, const double* x, double* out, Py_ssize_t size
) noexcept nogil:
    """Compute P −= update·updateᵀ, then out = P·x. The three vectors have the padded `size`."""
    cdef double4[4] row_sums
    cdef double[4] row_updates, row_xs  # copies, which the stores cannot alias
    cdef double4 row, column_sums, update_block, x_block
    cdef Py_ssize_t top, left, i
    memset(out, 0, size * sizeof(double))
    for top in range(0, size, 4):
        update_block, x_block = (<double4*>(update + top))[0], (<double4*>(x + top))[0]
        for i in range(4):  # a diagonal tile is stored in full, so it has no transposed term
            row_updates[i], row_xs[i] = update[top + i], x[top + i]
            row = tiles[top + i] - row_updates[i] * update_block
            tiles[top + i] = row
            row_sums[i] = row * x_block
        for left in range(0, top, 4):
            update_block, x_block = (<double4*>(update + left))[0], (<double4*>(x + left))[0]
            column_sums = (<double4*>(out + left))[0]
            for i in range(4):
                row = tiles[left + i] - row_updates[i] * update_block
                tiles[left + i] = row
                row_sums[i] += row * x_block
                column_sums += row * row_xs[i]
            (<double4*>(out + left))[0] = column_sums
        for i in range(4):
            row = row_sums[i]
            out[top + i] = sum_lanes(<double*>&row)
        tiles += top + 4


cdef inline double sum_lanes(const double* v) noexcept nogil:
    return (v[0] + v[1]) + (v[2] + v[3])


cdef inline double compute_dot(const double* a, const double* b, Py_ssize_t size) noexcept nogil:
    cdef double4 sums = (<double4*>a)[0] * (<double4*>b)[0]
    cdef Py_ssize_t j
    for j in range(4, size, 4):
        sums += (<double4*>(a + j))[0] * (<double4*>(b + j))[0]
    return sum_lanes(<double*>&sums)


def apply_rls_row(cnp.ndarray readout, cnp.ndarray energies, cnp.ndarray tiles, cnp.ndarray updates,
                  Py_ssize_t rank, cnp.ndarray features, cnp.ndarray targets, cnp.ndarray weights):
    """Apply one RLS step for a single row.

    `tiles` is the tiled inverse with all but the last of the `rank` rows of `updates` applied, and
    `readout` is float32 or float64. The other arguments and the result are those of
    `linalg.apply_rls_block`.
    """
    cdef Py_ssize_t width = features.shape[1], size = round_up_to_tile(width), i, j
    cdef bint has_labels = cnp.PyArray_NDIM(targets) == 1
    cdef bint is_float32 = cnp.PyArray_TYPE(readout) == cnp.NPY_FLOAT32
    cdef const float* feature_data = get_float_pointer(features)
    cdef const void* target = cnp.PyArray_DATA(targets)
    cdef float* float_row = get_float_pointer(readout)
    cdef double* double_row = get_double_pointer(readout)
    cdef double* new_update = get_double_pointer(updates) + rank * width
    cdef double* x = <double*>allocate_scratch(8 * size)
    cdef double* last_update = x + size
    cdef double* gain = x + 2 * size
    cdef double* row = x + 3 * size
    cdef double* energy_data = get_double_pointer(energies)
    cdef double variance, scale, error, weight = get_double_pointer(weights)[0]
    memset(x, 0, 4 * size * sizeof(double))
    for j in range(width):
        x[j] = feature_data[j]
    if rank:
        memcpy(last_update, new_update - width, width * sizeof(double))
    update_and_multiply(<double4*>cnp.PyArray_DATA(tiles), last_update, x, gain, size)
    variance = compute_dot(x, gain, size) + 1 / weight
    if variance > 0:
        scale = 1 / sqrt(variance)
        for j in range(width):
            new_update[j] = gain[j] * scale
        for i in range(readout.shape[0]):
            for j in range(width):
                row[j] = float_row[j] if is_float32 else double_row[j]
            error = <double>((<int64_t*>target)[0] == i) if has_labels else (<double*>target)[i]
            energy_data[2 * i] += weight * error * error
            error = (error - compute_dot(row, x, size)) * scale
            energy_data[2 * i + 1] += error * error
            if is_float32:
                for j in range(width):
                    float_row[j] = <float>(row[j] + error * new_update[j])
                float_row += width
            else:
                for j in range(width):
                    double_row[j] = row[j] + error * new_update[j]
                double_row += width
    free(x)
    return variance > 0
