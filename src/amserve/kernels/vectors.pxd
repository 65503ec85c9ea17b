# BLAS-style routines on contiguous float32 vectors, bit-identical across build variants.

from libc.math cimport sqrt
from libc.stdint cimport int32_t

from amserve.kernels.simd cimport dot


cdef union FloatBits:
    float number
    int32_t bits


cdef inline void add_scaled(
    float* out, const float* x, float factor, Py_ssize_t length
) noexcept nogil:
    """Compute out += factor · x (axpy). `out` and `x` are (length,)."""
    cdef Py_ssize_t i
    for i in range(length):
        out[i] += factor * x[i]


cdef inline float compute_max_abs(const float* x, Py_ssize_t length) noexcept nogil:
    """Return the largest absolute value in `x` (length,), or NaN if `x` contains NaN."""
    cdef FloatBits element, maximum
    cdef Py_ssize_t i
    maximum.bits = 0
    # With the sign bit cleared, IEEE 754 bit patterns sort by magnitude, and NaN sorts last.
    for i in range(length):
        element.number = x[i]
        maximum.bits = max(maximum.bits, element.bits & <int32_t>0x7FFFFFFF)
    return maximum.number


cdef inline double compute_norm(const float* x, Py_ssize_t length) noexcept nogil:
    """Return the Euclidean norm of `x` (length,)."""
    cdef double squared_norm = dot(x, x, length)
    cdef Py_ssize_t i
    if not 1e-25 < squared_norm < 1e37:  # float32 may have underflowed or overflowed
        squared_norm = 0
        for i in range(length):
            squared_norm += <double>x[i] * x[i]
    return sqrt(squared_norm)


cdef inline float normalise(float* out, const float* x, Py_ssize_t length) noexcept nogil:
    """Write x / ‖x‖ to `out` and return ‖x‖. Both are (length,), and `out` may alias `x`.

    A vector whose reciprocal norm could overflow float32 is mapped to zero.
    """
    cdef double norm = compute_norm(x, length)
    cdef float inverse_norm = <float>(1 / norm) if norm > 1e-37 else 0
    cdef Py_ssize_t i
    for i in range(length):
        out[i] = x[i] * inverse_norm
    return <float>norm


cdef inline void fill_inner_products(
    float* out, const float* a, Py_ssize_t a_rows, const float* b, Py_ssize_t b_rows, Py_ssize_t dim
) noexcept nogil:
    """Compute out = a · bᵀ for row-major a (a_rows, dim), b (b_rows, dim), out (a_rows, b_rows)."""
    cdef Py_ssize_t i, j, tile_start
    for tile_start in range(0, a_rows, 8):  # a tile of 8 rows of `a` stays in the L1 cache
        for j in range(b_rows):
            for i in range(tile_start, min(tile_start + 8, a_rows)):
                out[i * b_rows + j] = dot(a + i * dim, b + j * dim, dim)
