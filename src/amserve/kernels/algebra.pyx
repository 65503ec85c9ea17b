"""Linear algebra with a fixed summation order, so that results are bit-identical on all CPUs."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset

from amserve.kernels.arrays cimport allocate_matrix, get_double_pointer, get_float_pointer, get_index_pointer
from amserve.kernels.simd cimport dot
from amserve.kernels.vectors cimport add_scaled, compute_norm, fill_inner_products, normalise

import numpy as np

cnp.import_array()


def compute_row_norms(cnp.ndarray rows):
    """Return the Euclidean norms of `rows` (row_count, dim), as float64 of shape (row_count,)."""
    cdef Py_ssize_t i, row_count = rows.shape[0], dim = rows.shape[1]
    cdef cnp.ndarray norms = np.empty(row_count)
    cdef const float* x = get_float_pointer(rows)
    cdef double* out = get_double_pointer(norms)
    with nogil:
        for i in range(row_count):
            out[i] = compute_norm(x + i * dim, dim)
    return norms


def compute_inner_products(cnp.ndarray a, cnp.ndarray b):
    """Return a · bᵀ, of shape (a_rows, b_rows), for `a` (a_rows, dim) and `b` (b_rows, dim)."""
    cdef Py_ssize_t a_rows = a.shape[0], b_rows = b.shape[0], dim = a.shape[1]
    cdef cnp.ndarray products = allocate_matrix(a_rows, b_rows, cnp.NPY_FLOAT32)
    cdef float* out = get_float_pointer(products)
    cdef const float* a_data = get_float_pointer(a)
    cdef const float* b_data = get_float_pointer(b)
    with nogil:
        fill_inner_products(out, a_data, a_rows, b_data, b_rows, dim)
    return products


def compute_gram_matrix(cnp.ndarray rows, cnp.ndarray cached=None, cnp.ndarray cached_indices=None):
    """Return the Gram matrix rows · rowsᵀ, of shape (size, size).

    Args:
        rows: Shape (size, dim).
        cached: A square Gram matrix whose entries are reused, or None.
        cached_indices: int64 of shape (size,): each row's index in `cached`, or -1 for a new row.
    """
    cdef Py_ssize_t i, j, size = rows.shape[0], dim = rows.shape[1]
    cdef Py_ssize_t cache_stride = 0 if cached is None else cached.shape[1]
    cdef cnp.ndarray gram = allocate_matrix(size, size, cnp.NPY_FLOAT32)
    cdef const float* x = get_float_pointer(rows)
    cdef const float* cache = get_float_pointer(cached)
    cdef const int64_t* indices = get_index_pointer(cached_indices)
    cdef float* out = get_float_pointer(gram)
    with nogil:
        for i in range(size):
            if cache and indices[i] >= 0:
                for j in range(size):
                    out[i * size + j] = cache[indices[i] * cache_stride + max(indices[j], 0)]
        for i in range(size):
            if not cache or indices[i] < 0:
                for j in range(size):
                    if j <= i or (cache and indices[j] >= 0):
                        out[i * size + j] = out[j * size + i] = dot(x + i * dim, x + j * dim, dim)
    return gram


def orthonormalise(cnp.ndarray rows):
    """Orthonormalise `rows` (row_count, dim) in place. Linearly dependent rows become zero.

    Uses modified Gram-Schmidt with one reorthogonalisation pass.
    """
    cdef float* basis = get_float_pointer(rows)
    cdef float* row
    cdef Py_ssize_t i, j, _, row_count = rows.shape[0], dim = rows.shape[1]
    with nogil:
        for i in range(row_count):
            row = basis + i * dim
            normalise(row, row, dim)
            for _ in range(2):
                for j in range(i):
                    add_scaled(row, basis + j * dim, -dot(row, basis + j * dim, dim), dim)
                if normalise(row, row, dim) < 1e-6:  # the residual is float32 rounding error
                    memset(row, 0, dim * sizeof(float))
