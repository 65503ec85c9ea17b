# Status codes of the C entry points behind `amserve.jit`. An entry point takes an object and two
# vectors, each as (pointer, length, stride in bytes), and never acquires the GIL. Machine code in
# users' Numba caches links to them by name, so the signatures and the numbers are a frozen ABI.

cdef enum Status:
    STATUS_OK, BAD_FIRST_LENGTH, BAD_SECOND_LENGTH, STRIDED, NO_MEMORY  # 0 to 4
    OVERLAP, OUT_OF_RANGE, GAIN_OVERFLOW, DIVERGING  # 5 to 8


cdef inline Status check_shapes(
    Py_ssize_t first_expected, Py_ssize_t first_length, Py_ssize_t first_stride,
    Py_ssize_t second_expected, Py_ssize_t second_length, Py_ssize_t second_stride,
) noexcept nogil:
    """Return STATUS_OK if both float32 vectors are contiguous and have their expected lengths."""
    if first_length != first_expected:
        return BAD_FIRST_LENGTH
    if second_length != second_expected:
        return BAD_SECOND_LENGTH
    if (first_stride != 4 and first_length > 1) or (second_stride != 4 and second_length > 1):
        return STRIDED
    return STATUS_OK
