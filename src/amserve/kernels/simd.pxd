# float32 SIMD primitives. LANES differs between build variants. To stay bit-identical across them,
# kernels use element-wise operations only and leave horizontal sums to `dot`.

cdef extern from "simd.h" nogil:
    # A vector of LANES floats. Declared as a scalar, so that Cython passes + - * / through to C.
    ctypedef float vec
    # `void` with the always_inline attribute. As the return type of a `cdef inline` function, it
    # keeps vector arguments in registers and lets constant arguments unroll loops.
    ctypedef void inlined

    enum:
        LANES  # floats per vector: 4, 8 or 16
        REGISTERS  # number of vector registers: 16 or 32

    vec vload(const float* source)  # accepts any alignment; 64 bytes is fastest
    void vstore(float* target, vec v)
    vec vsplat(float value)  # broadcasts `value` to every lane
    vec vabs(vec v)
    vec vsqrt(vec v)
    vec vmax(vec a, vec b)  # a if a > b else b
    vec vselect(vec sign, vec if_clear, vec if_set)  # blends by the sign bit of `sign`
    # v * signs + addend. `signs` must be ±1: an exact product rounds alike with and without FMA.
    vec vflip_add(vec v, vec signs, vec addend)
    vec vpartner(vec v, int stride)  # lane i receives lane i ^ stride; `stride` is a literal
    vec vbutterfly(vec v, int stride)  # one WHT butterfly stage; `stride` is a literal below LANES


cdef inline vec vswitch(vec z, const float* if_clear, const float* if_set) noexcept nogil:
    """Multiply each lane of `z` by the weight in `if_clear` or `if_set`, by its sign bit."""
    return z * vselect(z, vload(if_clear), vload(if_set))


cdef inline float dot(const float* a, const float* b, Py_ssize_t length) noexcept nogil:
    """Return the dot product of `a` and `b`, each (length,), for any length.

    64 interleaved partial sums are reduced pairwise, so the summation order is independent of LANES.
    """
    # Four arrays stay in registers. GCC would zero a single one in memory, with a slow `rep stos`.
    cdef vec[4] sums, second, third, fourth
    cdef vec total
    cdef float tail_sum = 0
    cdef Py_ssize_t i = 0, j, k
    for j in range(16 // LANES):
        sums[j] = second[j] = third[j] = fourth[j] = vsplat(0)
    while i + 64 <= length:
        for j in range(16 // LANES):
            k = i + j * LANES
            sums[j] += vload(a + k) * vload(b + k)
            second[j] += vload(a + k + 16) * vload(b + k + 16)
            third[j] += vload(a + k + 32) * vload(b + k + 32)
            fourth[j] += vload(a + k + 48) * vload(b + k + 48)
        i += 64
    for j in range(16 // LANES):
        sums[j] = (sums[j] + third[j]) + (second[j] + fourth[j])
    while i + 16 <= length:
        for j in range(16 // LANES):
            sums[j] += vload(a + i + j * LANES) * vload(b + i + j * LANES)
        i += 16
    for j in range(i, length):
        tail_sum += a[j] * b[j]
    if LANES == 4:
        total = (sums[0] + sums[2]) + (sums[1] + sums[3])
    elif LANES == 8:
        total = sums[0] + sums[1]
    else:
        total = sums[0] + vpartner(sums[0], 8)
    if LANES > 4:
        total += vpartner(total, 4)
    total += vpartner(total, 2)
    total += vpartner(total, 1)
    return (<float*>&total)[0] + tail_sum
