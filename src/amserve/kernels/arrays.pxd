# Data pointers of NumPy arrays. The caller guarantees the dtype and C order. None maps to NULL.

cimport numpy as cnp
from libc.stdint cimport int64_t


cdef inline float* get_float_pointer(cnp.ndarray array) noexcept:
    return NULL if array is None else <float*>cnp.PyArray_DATA(array)


cdef inline double* get_double_pointer(cnp.ndarray array) noexcept:
    return NULL if array is None else <double*>cnp.PyArray_DATA(array)


cdef inline int64_t* get_index_pointer(cnp.ndarray array) noexcept:
    return NULL if array is None else <int64_t*>cnp.PyArray_DATA(array)


cdef inline cnp.ndarray allocate_matrix(Py_ssize_t row_count, Py_ssize_t column_count, int typenum):
    """Return an uninitialised (row_count, column_count) array of NumPy type number `typenum`."""
    cdef cnp.npy_intp[2] shape = [row_count, column_count]
    return cnp.PyArray_EMPTY(2, shape, typenum, 0)


cdef inline Py_ssize_t round_up_to_cache_line(Py_ssize_t float_count) noexcept nogil:
    """Round `float_count` up to a multiple of 16 floats, which is one 64-byte cache line."""
    return (float_count + 15) & -16
