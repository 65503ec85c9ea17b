"""Encoding of table rows with missing cells and category codes as finite vectors.

An encoded row holds the numeric cells, the missing-cell indicators, one column for each trained
category, and `HASHED_COUNT` columns that all other categories share.
"""

cimport numpy as cnp
from libc.math cimport fabs, isnan, sqrt
from libc.stdint cimport int64_t, uint64_t

from amserve.kernels.arrays cimport get_float_pointer, get_index_pointer
from amserve.kernels.vectors cimport FloatBits

cnp.import_array()

cdef enum:
    CODE_LIMIT = 1 << 24  # also the code of a missing category
    HASHED_COUNT = 64
    MIN_EXACT_CELLS = 4  # the fill value of fewer cells is rounded, or it would reveal a row

HASHED_COLUMN_COUNT = HASHED_COUNT


cdef void add_hashed(float* out, uint64_t category, Py_ssize_t hash_count) noexcept nogil:
    """Add a pseudorandom unit vector with `hash_count` non-zero elements to out[:HASHED_COUNT]."""
    cdef Py_ssize_t i, span = HASHED_COUNT // hash_count
    cdef float magnitude = <float>(1 / sqrt(hash_count))
    cdef uint64_t bits
    for i in range(hash_count):
        bits = (category * HASHED_COUNT + i + 1) * 0x9E3779B97F4A7C15ULL
        bits = (bits ^ bits >> 32) * 0x9E3779B97F4A7C15ULL
        bits = (bits ^ bits >> 32) * 0x9E3779B97F4A7C15ULL
        out[i * span + (bits >> 32) % span] += magnitude if bits >> 63 else -magnitude


cdef float insert_cell(float* cells, Py_ssize_t count, float cell) noexcept nogil:
    """Insert `cell` into the ascending cells[:count], and return their interquartile mean."""
    cdef Py_ssize_t i = count, trim_count = (count + 2) // 4
    cdef double total = 0
    cdef FloatBits mean
    while i and cells[i - 1] > cell:
        cells[i], i = cells[i - 1], i - 1
    cells[i], count = cell, count + 1
    for i in range(trim_count, count - trim_count):
        total += cells[i]
    mean.number = <float>(total / (count - 2 * trim_count))
    if count < MIN_EXACT_CELLS:
        mean.bits &= ~0xFFFF
    return mean.number


def encode_rows(tuple layout, state, cnp.ndarray rows, bint learn):
    """Encode `rows`, (n, key_dim) float32.

    Args:
        layout: The int64 indices of the numeric and of the categorical columns, the number of
            indicators (0 if no numeric cell may be missing), and the hashes of a category.
        state: The arrays of a `memories.tabular.TableStatistics`.
        rows: The raw rows.
        learn: Whether each row updates `state` before it is encoded.

    Returns:
        The encoded rows, and whether learning from them changes `state`.

    Raises:
        ValueError: With the arguments (row, column) of an invalid cell.
    """
    cdef cnp.ndarray numeric, categorical, fill_values, cell_counts, first_cells, categories
    cdef Py_ssize_t indicator_count, hash_count, row, i, index
    numeric, categorical, indicator_count, hash_count = layout
    fill_values, cell_counts, first_cells, categories = state
    cdef Py_ssize_t numeric_count = numeric.shape[0], capacity = categories.shape[0]
    cdef Py_ssize_t offset = numeric_count + indicator_count, max_cells = first_cells.shape[1]
    cdef cnp.npy_intp[2] shape = [rows.shape[0], offset + capacity]
    shape[1] += HASHED_COUNT if categorical.shape[0] else 0
    cdef cnp.ndarray encoded = cnp.PyArray_ZEROS(2, shape, cnp.NPY_FLOAT32, 0)
    cdef const int64_t* numeric_columns = get_index_pointer(numeric)
    cdef const int64_t* categorical_columns = get_index_pointer(categorical)
    cdef int64_t* counts = get_index_pointer(cell_counts)
    cdef int64_t* known = get_index_pointer(categories)
    cdef float* fills = get_float_pointer(fill_values)
    cdef float* sorted_cells = get_float_pointer(first_cells)
    cdef const float* cells = get_float_pointer(rows)
    cdef float* out = get_float_pointer(encoded)
    cdef bint is_new = False
    cdef int64_t category
    cdef float cell
    with nogil:
        for row in range(shape[0]):
            for i in range(numeric_count):
                out[i] = cell = cells[numeric_columns[i]]
                if isnan(cell):
                    if not indicator_count:
                        with gil:
                            raise ValueError(row, numeric_columns[i])
                    out[i] = fills[i]
                    out[numeric_count + i % indicator_count] += 1
                elif counts[i] < max_cells:
                    is_new = True
                    if learn:
                        fills[i] = insert_cell(sorted_cells + i * max_cells, counts[i], cell)
                        counts[i] += 1
            for i in range(categorical.shape[0]):
                cell = cells[categorical_columns[i]]
                if not (isnan(cell) or (fabs(cell) < CODE_LIMIT and cell == <int>cell)):
                    with gil:
                        raise ValueError(row, categorical_columns[i])
                category = (4 * i + 2) * CODE_LIMIT + (CODE_LIMIT if isnan(cell) else <int>cell)
                index = 0
                while index < capacity and known[index] and known[index] != category:
                    index += 1
                if index < capacity and not known[index]:
                    is_new = True
                    if learn:
                        known[index] = category
                if index < capacity and known[index]:
                    out[offset + index] = 1
                else:
                    add_hashed(out + offset + capacity, category, hash_count)
            cells += rows.shape[1]
            out += shape[1]
    return encoded, is_new
