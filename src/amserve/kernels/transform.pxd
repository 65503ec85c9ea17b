from libc.stdint cimport uint32_t, uint64_t

# Fast Walsh-Hadamard transform: out = H·(signs ⊙ x), where H is the Hadamard matrix of ±1.
# All three arrays are (width,), and `width` is a power of two. `signs` includes the scale, normally
# ±1/√width; NULL means +1/√width. `out` either equals `x` or does not overlap it.
cdef void wht(float* out, const float* x, const float* signs, Py_ssize_t width) noexcept nogil

# In place: y = H·(signs ⊙ (y + z ⊙ weights[z < 0])). `y`, `z` and `signs` are (width,).
# `weights` is (2, width): row 0 applies where z ≥ 0, and row 1 where z < 0.
cdef void wht_switched(
    float* y, const float* z, const float* weights, const float* signs, Py_ssize_t width
) noexcept nogil

# Writes elements [start, start + count) of the pseudorandom sign sequence of `seed` to
# `out` (count,), as ±scale.
cdef void fill_signs(
    float* out, Py_ssize_t count, uint32_t seed, uint64_t start, float scale
) noexcept nogil

# Zero-pads `x` (in_dim,) to `width` and writes `block_count` random projections of it, each
# `round_count` applications of `wht`. `signs` is (block_count, round_count, width).
# `out` is (block_count, width) and must not overlap `x`.
cdef void project(
    float* out, const float* x, const float* signs,
    Py_ssize_t in_dim, Py_ssize_t width, Py_ssize_t block_count, Py_ssize_t round_count,
) noexcept nogil

# Returns a 64-byte-aligned buffer, which the caller releases with `free`. Raises MemoryError.
cdef float* allocate_scratch(Py_ssize_t float_count) except NULL nogil
