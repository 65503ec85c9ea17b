from libc.stdint cimport int8_t, int32_t, uint8_t, uint64_t

# One record of memories.sparse.table.ENTRY_DTYPE.
cdef struct Entry:
    uint64_t digest  # hash of the key as it was passed in
    float norm  # L2 norm of the key
    float step  # quantisation step: direction = centre + step · quantised
    float spread  # ‖direction − centre‖² / 2
    int32_t scope  # scope code, or TOMBSTONE
    int32_t slot

cdef enum:
    TOMBSTONE = -2
    SIGN_BYTES = 56  # with two floats, a sketch fills one cache line


# A 1-bit quantisation of the residual r = direction − centre, after a fixed random rotation R.
# For any x, scale · Σ ±(Rx)ᵢ is an unbiased estimate of ⟨x, r⟩ (Gao and Long, 2024, "RaBitQ").
cdef struct Sketch:
    uint8_t[SIGN_BYTES] signs  # bit j of byte i is set if (Rr)[j · SIGN_BYTES + i] > 0
    float scale
    float spread  # as in `Entry`


cdef class KeyStore:
    cdef object arrays  # owns the memory behind the pointers
    cdef Entry* entries
    cdef float* exact  # (capacity, dim) directions, or NULL if they are quantised
    cdef int8_t* quantised  # (capacity, dim) directions, or NULL if they are exact
    cdef float* centre
    cdef char* row_data  # whichever of `exact` and `quantised` is in use
    cdef Sketch* sketches  # (capacity,), or NULL if the rows have none
    cdef const float* rotation_signs  # (2, rotated_dim)
    cdef Py_ssize_t capacity, dim, row_bytes, rotated_dim

    cdef void load_direction(self, Py_ssize_t row, float* out) noexcept nogil
    cdef void store_direction(self, Py_ssize_t row, float* direction) noexcept nogil
    cdef void rotate_residual(self, float* out, const float* residual) noexcept nogil
    cdef void store_sketch(self, Py_ssize_t row, float* scratch) noexcept nogil


cdef uint64_t hash_key(const float* key, Py_ssize_t dim) noexcept nogil


cdef inline int32_t round_to_int(float x) noexcept nogil:
    """Round `x`, with |x| < 2²², by adding and subtracting 1.5 · 2²³, which vectorises."""
    return <int32_t>((x + <float>12582912) - <float>12582912)
