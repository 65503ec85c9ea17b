# Butterfly stages of the Walsh-Hadamard transform between vectors that are held in registers.

from amserve.kernels.simd cimport inlined, vec, vflip_add, vsplat


cdef inline inlined butterfly_stage(vec* v, int count, int stride, bint fused) noexcept nogil:
    """Apply one butterfly stage to `count` vectors, pairing those `stride` vectors apart."""
    cdef int pair, low
    cdef vec a
    if stride < count:
        for pair in range(count // 2):
            low = pair + (pair & -stride)
            a = v[low]
            v[low] = a + v[low + stride]
            if fused:
                v[low + stride] = vflip_add(v[low + stride], vsplat(-1), a)
            else:
                v[low + stride] = a - v[low + stride]


cdef inline inlined butterfly_vectors(vec* v, int count, bint fused) noexcept nogil:
    """Apply all stages between `count` vectors, at most 16.

    With `fused`, subtractions run as FMA, because CPUs with AVX-512 may have FMA units that are
    otherwise idle. With AVX2, on Zen 3, they are slower than plain subtractions.
    """
    butterfly_stage(v, count, 1, fused)
    butterfly_stage(v, count, 2, fused)
    butterfly_stage(v, count, 4, fused)
    butterfly_stage(v, count, 8, fused)
