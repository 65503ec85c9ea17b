# int16 SIMD primitives. Integer arithmetic is exact, so all build variants are bit-identical.

from libc.stdint cimport int16_t, uint32_t, uint64_t

cdef extern from "shorts.h" nogil:
    # A vector of SHORTS int16 lanes. Declared as a scalar, so that Cython passes + and - through
    # to C. Overflow wraps.
    ctypedef int shorts

    enum:
        SHORTS  # lanes per vector: 8, 16 or 32

    shorts sload(const int16_t* source)  # accepts any alignment
    void sstore(int16_t* target, shorts v)
    shorts ssplat(int value)  # broadcasts `value` to every lane
    shorts sabs(shorts v)
    shorts smax(shorts a, shorts b)
    uint32_t sgreater_mask(shorts a, shorts b)  # bitmask: bit i is set if a > b in lane i
    # Bit i is set if values[i] + shift > pivot, for i < 32.
    uint32_t mask_greater(const int16_t* values, shorts shift, shorts pivot)

    # These treat each 16-byte block of a vector separately, as bytes.
    shorts interleave_low(shorts a, shorts b)  # a[0], b[0], a[1], b[1], …, a[7], b[7]
    shorts interleave_high(shorts a, shorts b)  # a[8], b[8], …, a[15], b[15]
    shorts look_up_bytes(shorts table, shorts indices)  # table[indices[i]], for indices below 16

    # Compress-store: copies each source[i], i < 32, whose bit in `mask` is set, and returns their
    # count. `target` needs capacity for 32 elements, because all of them may be overwritten.
    # It may overlap `source` if it does not start after it.
    int compress_store(uint32_t* target, const uint32_t* source, uint32_t mask)
    # Sets bit `index` of `bitmap`, and returns 2 · history + the value that the bit had.
    uint32_t test_and_set(uint32_t* bitmap, uint32_t index, uint32_t history)
    void prefetch(const void* address)
    int count_trailing_zeros(uint64_t mask)  # number of trailing zeros; `mask` must not be 0
    int count_bits(uint32_t mask)  # population count


cdef inline uint32_t mask_in_range(const int16_t* values, int low, int high) noexcept nogil:
    """Return a bitmask whose bit i is set if low < values[i] <= high. `values` is (32,).

    Requires low <= high.
    """
    # The shift maps `high` to the largest int16, so that greater values wrap to the smallest.
    return mask_greater(values, ssplat(32767 - high), ssplat(32767 - high + low))


cdef inline Py_ssize_t count_above(
    const int16_t* values, Py_ssize_t length, int threshold
) noexcept nogil:
    """Count the values[:length] that exceed `threshold`. `length` is a multiple of 32."""
    cdef Py_ssize_t i, above_count = 0
    for i in range(length // 32):
        above_count += count_bits(mask_greater(values + 32 * i, ssplat(0), ssplat(threshold)))
    return above_count


cdef inline int find_quantile(
    const int16_t* values, Py_ssize_t length, Py_ssize_t above_count, int resolution
) noexcept nogil:
    """Bisect for the largest multiple of `resolution` that `above_count` values exceed, or 0.

    `length` is a multiple of 32, and `resolution` is a power of two.
    """
    cdef int threshold = 0, step = 16384
    while step >= resolution:
        threshold += step if count_above(values, length, threshold + step) >= above_count else 0
        step >>= 1
    return threshold
