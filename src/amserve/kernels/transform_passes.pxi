# Butterfly passes of the fast Walsh-Hadamard transform. Stages always run from stride 1 upwards.
# Their grouping into passes over memory depends on the build variant, but each output is the same
# tree of additions, so all variants are bit-identical.
#
# Throughout, `offset` is the index into `source` of the first input float, and `out` already
# points to the corresponding output.

cdef enum:
    RADIX = REGISTERS // 2  # vectors that one pass keeps in registers
    LEAF_SIZE = RADIX * LANES  # floats that one pass transforms
    # With 32 registers, the spills of a leaf of twice that size cost less than a second pass.
    HAS_DOUBLE_LEAF = REGISTERS // 32
    # Floats that two passes transform, within the L1 cache.
    BLOCK_SIZE = 16 * (1 + HAS_DOUBLE_LEAF) * LEAF_SIZE


# Element-wise preprocessing that is fused into the first pass.
cdef enum LoadMode:
    SCALED  # x · scale
    FLIPPED  # x ⊙ signs
    SWITCHED  # (x + z ⊙ (if_set if z < 0 else if_clear)) ⊙ signs


cdef struct Source:
    LoadMode mode
    const float* x
    float scale
    const float* signs
    const float* z
    const float* if_clear
    const float* if_set


cdef inline inlined load_and_transform(
    vec* v, const Source* source, LoadMode mode, Py_ssize_t offset, int count
) noexcept nogil:
    """Load `count` vectors into `v` and apply every stage to them, within and across vectors."""
    cdef const float* x = source.x + offset
    cdef const float* signs
    cdef const float* z
    cdef const float* if_clear
    cdef const float* if_set
    cdef Py_ssize_t i
    # Separate short loops: one that is too long to unroll, or is a plain copy, would spill `v`.
    if mode == SCALED:
        for i in range(count):
            v[i] = vload(x + i * LANES) * vsplat(source.scale)
    elif mode == FLIPPED:
        signs = source.signs + offset
        for i in range(count):
            v[i] = vload(x + i * LANES) * vload(signs + i * LANES)
    else:
        signs, z = source.signs + offset, source.z + offset
        if_clear, if_set = source.if_clear + offset, source.if_set + offset
        for i in range(count):
            v[i] = vswitch(vload(z + i * LANES), if_clear + i * LANES, if_set + i * LANES)
        for i in range(count):
            v[i] = (v[i] + vload(x + i * LANES)) * vload(signs + i * LANES)
    for i in range(count):
        v[i] = vbutterfly(v[i], 1)
    for i in range(count):
        v[i] = vbutterfly(v[i], 2)
    if LANES > 4:
        for i in range(count):
            v[i] = vbutterfly(v[i], 4)
    if LANES > 8:
        for i in range(count):
            v[i] = vbutterfly(v[i], 8)
    butterfly_vectors(v, count, False)


cdef inline inlined transform_leaf(
    float* out, const Source* source, LoadMode mode, Py_ssize_t offset, int count
) noexcept nogil:
    """Transform up to 2 · RADIX vectors in one pass."""
    cdef vec[16] low, high
    cdef int i
    load_and_transform(low, source, mode, offset, min(count, RADIX))
    if count <= RADIX:
        for i in range(count):
            vstore(out + i * LANES, low[i])
        return
    load_and_transform(high, source, mode, offset + LEAF_SIZE, RADIX)
    for i in range(RADIX):
        vstore(out + i * LANES, low[i] + high[i])
    for i in range(RADIX):
        vstore(out + LEAF_SIZE + i * LANES, low[i] - high[i])


cdef inline inlined dispatch_leaves(
    float* out, const Source* source, Py_ssize_t offset, int count, Py_ssize_t leaf_count
) noexcept nogil:
    """Specialise `transform_leaf` per load mode: GCC spills every vector where branches join."""
    cdef Source local = source[0]  # a store to `out` cannot alias a copy, so it stays in registers
    cdef Py_ssize_t i, size = count * LANES
    if local.mode == SCALED:
        for i in range(leaf_count):
            transform_leaf(out + i * size, &local, SCALED, offset + i * size, count)
    elif local.mode == FLIPPED:
        for i in range(leaf_count):
            transform_leaf(out + i * size, &local, FLIPPED, offset + i * size, count)
    else:
        for i in range(leaf_count):
            transform_leaf(out + i * size, &local, SWITCHED, offset + i * size, count)


cdef void transform_full_leaves(
    float* out, const Source* source, Py_ssize_t offset, Py_ssize_t leaf_count
) noexcept nogil:
    dispatch_leaves(out, source, offset, RADIX, leaf_count)


cdef void transform_double_leaves(
    float* out, const Source* source, Py_ssize_t offset, Py_ssize_t leaf_count
) noexcept nogil:
    dispatch_leaves(out, source, offset, 2 * RADIX, leaf_count)


cdef inline inlined transform_column(
    float* out, Py_ssize_t out_stride, const float* x, Py_ssize_t stride, int count
) noexcept nogil:
    """Apply the stages between `count` vectors that are `stride` floats apart in `x`."""
    cdef vec[16] v
    cdef int i
    for i in range(count):
        v[i] = vload(x + i * stride)
    butterfly_vectors(v, count, LANES > 8)
    for i in range(count):
        vstore(out + i * out_stride, v[i])


cdef inline Py_ssize_t get_misalignment(const float* x) noexcept nogil:
    """Return the number of floats by which `x` lies past a vector boundary."""
    return <uintptr_t>x // sizeof(float) % LANES


cdef inline inlined transform_block(
    float* out, const Source* source, Py_ssize_t offset, int leaf_count, Py_ssize_t leaf_size
) noexcept nogil:
    """Transform `leaf_count` · `leaf_size` floats in two passes.

    Accesses that split a cache line are slow, so the intermediate result is in aligned memory.
    """
    cdef vec[512] buffer
    cdef float* intermediate = <float*>buffer if get_misalignment(out) else out
    cdef Py_ssize_t i
    if leaf_size == LEAF_SIZE:
        transform_full_leaves(intermediate, source, offset, leaf_count)
    else:
        transform_double_leaves(intermediate, source, offset, leaf_count)
    for i in range(leaf_size // LANES):
        transform_column(out + i * LANES, leaf_size, intermediate + i * LANES, leaf_size, leaf_count)


cdef inline inlined merge_segments(float* x, Py_ssize_t stride) noexcept nogil:
    """Combine, in place, the transforms of 8 consecutive segments of `stride` floats.

    Columns are independent, so the loop starts at the first aligned one. The two unaligned edge
    columns overlap their neighbours, so they are computed first and stored last.
    """
    cdef vec[8] first, last
    cdef Py_ssize_t i, shift = get_misalignment(x)
    cdef float* aligned = x + (LANES - shift if shift else 0)
    if shift:
        transform_column(<float*>first, LANES, x, stride, 8)
        transform_column(<float*>last, LANES, x + stride - LANES, stride, 8)
    for i in range(stride // LANES - (shift != 0)):
        transform_column(aligned + i * LANES, stride, aligned + i * LANES, stride, 8)
    if shift:
        for i in range(8):
            vstore(x + i * stride, first[i])
            vstore(x + (i + 1) * stride - LANES, last[i])


cdef void transform_scalar(float* out, const Source* source, Py_ssize_t width) noexcept nogil:
    """Transform `width` < LANES floats without SIMD."""
    cdef Py_ssize_t i, stride = 1
    cdef float a
    for i in range(width):
        a = source.x[i]
        if source.mode == SWITCHED:
            a += source.z[i] * (source.if_set[i] if source.z[i] < 0 else source.if_clear[i])
        out[i] = a * (source.scale if source.mode == SCALED else source.signs[i])
    while stride < width:
        for i in range(width):
            if not i & stride:
                a = out[i]
                out[i] = a + out[i + stride]
                out[i + stride] = a - out[i + stride]
        stride *= 2


cdef void transform_recursive(
    float* out, const Source* source, Py_ssize_t offset, Py_ssize_t width
) noexcept nogil:
    """Transform `width` > LEAF_SIZE floats depth-first, finishing each segment in cache."""
    cdef Py_ssize_t i, segment_size = width // 8
    if width > BLOCK_SIZE:
        # At most 8 segments, because their columns map to the same set of the L1 cache.
        for i in range(8):
            transform_recursive(out + i * segment_size, source, offset + i * segment_size, segment_size)
        merge_segments(out, segment_size)
    elif width == 2 * LEAF_SIZE and HAS_DOUBLE_LEAF:
        transform_double_leaves(out, source, offset, 1)
    elif width == 2 * LEAF_SIZE:
        transform_block(out, source, offset, 2, LEAF_SIZE)
    elif width == 4 * LEAF_SIZE:
        transform_block(out, source, offset, 4, LEAF_SIZE)
    elif width == 8 * LEAF_SIZE:
        transform_block(out, source, offset, 8, LEAF_SIZE)
    elif width == 16 * LEAF_SIZE:
        transform_block(out, source, offset, 16, LEAF_SIZE)
    elif HAS_DOUBLE_LEAF:
        transform_block(out, source, offset, 16, 2 * LEAF_SIZE)


cdef void dispatch_transform(float* out, const Source* source, Py_ssize_t width) noexcept nogil:
    """Write the transform of `source` to `out` (width,). `width` is a power of two."""
    if width == LEAF_SIZE:
        transform_full_leaves(out, source, 0, 1)
    elif width > LEAF_SIZE:
        transform_recursive(out, source, 0, width)
    elif width == 8 * LANES:
        dispatch_leaves(out, source, 0, 8, 1)
    elif width == 4 * LANES:
        transform_leaf(out, source, source.mode, 0, 4)
    elif width == 2 * LANES:
        transform_leaf(out, source, source.mode, 0, 2)
    elif width == LANES:
        transform_leaf(out, source, source.mode, 0, 1)
    else:
        transform_scalar(out, source, width)
