# The transforms of a forward pass for LANES rows at once. Vector i holds element i of every row, so
# no butterfly needs a shuffle, and the rows share each load of a weight. The additions are those of
# `wht` in the same order, so the results have the same bits.
#
# The vectors are stored in tiles of 256, which two passes transform within the L1 cache.

cdef enum:
    TILE_VECTORS = 256
    # Keeps the addresses in a column of the tiles far apart modulo 4 KiB, where they would alias.
    TILE_STRIDE = TILE_VECTORS + 24
    MIN_INTERLEAVED_WIDTH = 16
    MAX_INTERLEAVED_WIDTH = 16 * TILE_VECTORS


cdef inline Py_ssize_t get_interleaved_offset(Py_ssize_t index) noexcept nogil:
    """Return the offset in floats of vector `index`."""
    return (index + <size_t>index // TILE_VECTORS * (TILE_STRIDE - TILE_VECTORS)) * LANES


cdef inline vec swap_lanes(vec v, int stride) noexcept nogil:
    return vpartner(v, 1) if stride == 1 else vpartner(v, 2) if stride == 2 else vpartner(v, 4)


cdef inline inlined exchange_lanes(vec* v, int stride, vec is_upper) noexcept nogil:
    """Apply one stage of a transposition. `is_upper` is negative in lanes whose index has `stride`."""
    cdef int pair, low
    cdef vec a, b
    for pair in range(LANES // 2):
        low = pair + (pair & -stride)
        a, b = v[low], v[low + stride]
        v[low] = vselect(is_upper, a, swap_lanes(b, stride))
        v[low + stride] = vselect(is_upper, swap_lanes(a, stride), b)


cdef inline inlined transpose_square(
    float* out, Py_ssize_t out_stride, const float* x, Py_ssize_t stride
) noexcept nogil:
    """Transpose LANES ≤ 8 vectors that are `stride` floats apart."""
    cdef vec[16] v
    cdef vec ones = vsplat(1)
    cdef int i
    for i in range(LANES):
        v[i] = vload(x + i * stride)
    exchange_lanes(v, 1, vbutterfly(ones, 1) - ones)
    exchange_lanes(v, 2, vbutterfly(ones, 2) - ones)
    if LANES > 4:
        exchange_lanes(v, 4, vbutterfly(ones, 4) - ones)
    for i in range(LANES):
        vstore(out + i * out_stride, v[i])


cdef void interleave_rows(float* out, const float* rows, Py_ssize_t width) noexcept nogil:
    """Write `rows` (LANES, width) to `out` as tiles of vectors."""
    cdef Py_ssize_t i
    for i in range(width // LANES):
        transpose_square(out + get_interleaved_offset(i * LANES), LANES, rows + i * LANES, width)


cdef void deinterleave_rows(float* rows, const float* x, Py_ssize_t width) noexcept nogil:
    """Invert `interleave_rows`."""
    cdef Py_ssize_t i
    for i in range(width // LANES):
        transpose_square(rows + i * LANES, width, x + get_interleaved_offset(i * LANES), LANES)


cdef inline inlined transform_eight(vec* v, int count) noexcept nogil:
    """Apply the stages between `count` ≤ 8 vectors. Some subtractions use the idle FMA units."""
    butterfly_stage(v, count, 1, True)
    butterfly_stage(v, count, 2, False)
    butterfly_stage(v, count, 4, True)


cdef inline inlined store_sixteen(float* x, Py_ssize_t stride, vec* low, vec* high) noexcept nogil:
    """Apply the stage between two transformed sets of 8 vectors, and store them `stride` apart."""
    cdef int i
    for i in range(8):
        vstore(x + i * stride, low[i] + high[i])
        vstore(x + (i + 8) * stride, low[i] - high[i])


cdef inline inlined load_eight(
    vec* v, const float* x, const float* signs, const float* z, const float* weights,
    Py_ssize_t width, bint is_switched,
) noexcept nogil:
    """Load and transform 8 vectors of the input of `wht` or, if `is_switched`, `wht_switched`.

    Only the latter reads `z` and `weights`.
    """
    cdef vec activations
    cdef int i
    for i in range(8):
        v[i] = vload(x + i * LANES)
        if is_switched:
            activations = vload(z + i * LANES)
            v[i] += activations * vselect(activations, vsplat(weights[i]), vsplat(weights[width + i]))
        v[i] *= vsplat(signs[i])
    transform_eight(v, 8)


cdef inline inlined merge_columns(float* x, Py_ssize_t stride, int count) noexcept nogil:
    """Apply the stages between `count` segments of min(stride, TILE_VECTORS) vectors."""
    cdef vec[8] low, high
    cdef Py_ssize_t _
    cdef int i
    for _ in range(min(stride, <Py_ssize_t>TILE_VECTORS)):
        for i in range(min(count, 8)):
            low[i] = vload(x + i * stride * LANES)
        transform_eight(low, min(count, 8))
        if count <= 8:
            for i in range(count):
                vstore(x + i * stride * LANES, low[i])
        else:
            for i in range(8):
                high[i] = vload(x + (i + 8) * stride * LANES)
            transform_eight(high, 8)
            store_sixteen(x, stride * LANES, low, high)
        x += LANES


cdef inline inlined dispatch_columns(float* x, Py_ssize_t stride, Py_ssize_t count) noexcept nogil:
    """Specialise `merge_columns` for each `count`."""
    if count == 2:
        merge_columns(x, stride, 2)
    elif count == 4:
        merge_columns(x, stride, 4)
    elif count == 8:
        merge_columns(x, stride, 8)
    elif count == 16:
        merge_columns(x, stride, 16)


cdef inline inlined transform_tile(
    float* x, const float* signs, const float* z, const float* weights, Py_ssize_t width,
    bint is_switched,
) noexcept nogil:
    """Apply the stages within one tile. The arguments are those of `load_eight`."""
    cdef vec[8] low, high
    cdef Py_ssize_t i, j, group_count = min(width, <Py_ssize_t>TILE_VECTORS) // 16
    for i in range(group_count):
        j = 16 * i
        load_eight(low, x + j * LANES, signs + j, z + j * LANES, weights + j, width, is_switched)
        j += 8
        load_eight(high, x + j * LANES, signs + j, z + j * LANES, weights + j, width, is_switched)
        store_sixteen(x + 16 * i * LANES, LANES, low, high)
    dispatch_columns(x, 16, group_count)


cdef void merge_tiles(float* x, Py_ssize_t width) noexcept nogil:
    dispatch_columns(x, TILE_STRIDE, width // TILE_VECTORS)


cdef void wht_interleaved(float* z, const float* signs, Py_ssize_t width) noexcept nogil:
    """Apply `wht` in place to each of the interleaved rows `z`."""
    cdef Py_ssize_t tile
    for tile in range(max(width // TILE_VECTORS, 1)):
        transform_tile(z + tile * TILE_STRIDE * LANES, signs + tile * TILE_VECTORS, z, signs, width, False)
    merge_tiles(z, width)


cdef void wht_switched_interleaved(
    float* y, const float* z, const float* weights, const float* signs, Py_ssize_t width
) noexcept nogil:
    """Apply `wht_switched` to each of the interleaved rows `y` and `z`."""
    cdef Py_ssize_t tile, start, offset
    for tile in range(max(width // TILE_VECTORS, 1)):
        start, offset = tile * TILE_VECTORS, tile * TILE_STRIDE * LANES
        transform_tile(y + offset, signs + start, z + offset, weights + start, width, True)
    merge_tiles(y, width)
