# Probable lower bounds on the cosine distance from a cue to rows, from their 1-bit sketches.
#
# Sixteen sketches are transposed in registers, so that one byte shuffle looks up the inner products
# of four bits for all of them (André, Kermarrec and Le Scouarnec, 2015, "Cache locality is not
# enough"). A bound is the upper half of a non-negative float32, which sorts as an int16.

cdef enum:
    BLOCK_ROWS = 2048  # rows whose bounds are computed together; a multiple of 32
    PADDING_BOUND = 32767  # above the bound of any row
    VECTOR_BYTES = 2 * SHORTS
    MAX_LEVEL = 15  # of the quantised cue: the sum of two table entries fits a byte
    TABLE_OFFSET = 4 * MAX_LEVEL  # makes every table entry non-negative
    SKETCH_PREFETCH_DISTANCE = 32  # in rows


cdef struct SketchCue:
    uint64_t[256] tables  # 16 bytes for each of the 128 nibbles of a sketch; 0 for its floats
    float gain, bias  # scale · (gain · table sum + bias) estimates the residuals' product
    float spread  # as in `Entry`
    float error  # bound on the error of that product, for scale = 1 and a cue of unit length


cdef inline int encode_bound(float distance) noexcept nogil:
    cdef FloatBits word
    word.number = distance
    return min(word.bits >> 16, PADDING_BOUND - 1)


cdef void prepare_sketch_cue(
    SketchCue* cue, const float* rotated, Py_ssize_t rotated_dim, float spread, float margin
) noexcept nogil:
    """Fill `cue` from its `rotated` residual, for bounds `margin` standard errors below estimates."""
    cdef int32_t[8 * SIGN_BYTES] levels
    cdef const int32_t* nibble
    cdef uint64_t* table
    cdef Py_ssize_t i, half
    cdef int32_t level_sum = 0
    cdef float step = max(compute_max_abs(rotated, 8 * SIGN_BYTES), <float>1e-20) / MAX_LEVEL
    cdef float inverse_step = 1 / step
    cdef double coverage = 8.0 * SIGN_BYTES / rotated_dim
    for i in range(8 * SIGN_BYTES):
        levels[i] = round_to_int(rotated[i] * inverse_step)
        level_sum += levels[i]
    for i in range(SIGN_BYTES):
        for half in range(2):
            nibble = levels + 4 * half * SIGN_BYTES + i
            # The tables of the bytes that share a vector after the transposition are adjacent.
            table = cue.tables + (
                32 * (i // VECTOR_BYTES) + 2 * (i % 16) + half
            ) * (VECTOR_BYTES // 8) + i % VECTOR_BYTES // 16 * 2
            table[0] = (
                TABLE_OFFSET * 0x0101010101010101ULL
                + nibble[0] * 0x0100010001000100ULL
                + nibble[SIGN_BYTES] * 0x0101000001010000ULL
                + nibble[2 * SIGN_BYTES] * 0x0101010100000000ULL
            )
            table[1] = table[0] + nibble[3 * SIGN_BYTES] * 0x0101010101010101ULL
    cue.gain, cue.spread = 2 * step, spread
    # Rounding adds a variance of step² / 12 for each sign.
    cue.bias = step * (
        margin * sqrt(8.0 * SIGN_BYTES / 12) - level_sum - 4 * SIGN_BYTES * TABLE_OFFSET
    )
    cue.error = margin * sqrt(coverage * (1 - coverage * 2 / M_PI))


cdef inline inlined interleave_rows(shorts* out, const shorts* rows) noexcept nogil:
    """Apply one of the four perfect shuffles that transpose each 16 × 16 block of bytes."""
    cdef int i
    for i in range(8):
        out[2 * i] = interleave_low(rows[i], rows[i + 8])
        out[2 * i + 1] = interleave_high(rows[i], rows[i + 8])


cdef inline inlined sum_tables(
    int16_t* out, const int16_t* tables, const Sketch* sketches, const uint32_t* rows
) noexcept nogil:
    """Write the sum of the table entries that each sketch of rows[:16] selects to out[:16]."""
    cdef shorts[16] a, b
    cdef shorts pair, pair_sums = ssplat(0), odd_sums = ssplat(0), mask = ssplat(0x0F0F)
    cdef uint64_t[2][SHORTS] sums  # four lanes in a word, which never carry into one another
    cdef uint64_t total
    cdef int i, part
    for part in range(sizeof(Sketch) // VECTOR_BYTES):
        for i in range(16):  # even bytes get rows[:8], and odd bytes rows[8:]
            a[i] = sload(<int16_t*>(sketches + rows[i // 2 + i % 2 * 8]) + part * SHORTS)
        interleave_rows(b, a)
        interleave_rows(a, b)
        interleave_rows(b, a)
        interleave_rows(a, b)
        for i in range(16):
            pair = look_up_bytes(sload(tables), a[i] & mask)
            pair += look_up_bytes(sload(tables + SHORTS), (a[i] >> 4) & mask)
            pair_sums += pair
            odd_sums += pair >> 8
            tables += 2 * SHORTS
    sstore(<int16_t*>sums[0], pair_sums - (odd_sums << 8))
    sstore(<int16_t*>sums[1], odd_sums)
    for i in range(4):
        total = 0
        for part in range(SHORTS // 8):
            total += sums[i >> 1][2 * part + (i & 1)]
        memcpy(out + 4 * i, &total, sizeof(total))


cdef void compute_bounds(
    int16_t* bounds, const SketchCue* cue, const Sketch* sketches, const uint32_t* rows,
    Py_ssize_t row_count,
) noexcept nogil:
    """Write the bounds of rows[:row_count], then PADDING_BOUND up to a multiple of 32."""
    cdef float[BLOCK_ROWS] scales, spreads
    cdef uint32_t[16] last_rows
    cdef const uint32_t* group
    cdef Py_ssize_t i, offset
    cdef float estimate, error, root, far_bound, near_bound
    cdef float gain = cue.gain, bias = cue.bias, spread = cue.spread
    cdef float unit_error = cue.error * sqrt(0.5), far_factor = 2 * sqrtf(spread)
    for i in range(min(row_count, <Py_ssize_t>SKETCH_PREFETCH_DISTANCE)):
        prefetch(sketches + rows[i])
    for offset in range(0, row_count, 16):
        group = rows + offset
        if offset + SKETCH_PREFETCH_DISTANCE < row_count:
            for i in range(16):  # a prefetch of an invalid address, from the padding, is harmless
                prefetch(sketches + group[SKETCH_PREFETCH_DISTANCE + i])
        elif offset + 16 > row_count:
            for i in range(16):
                last_rows[i] = rows[min(offset + i, row_count - 1)]
            group = last_rows
        sum_tables(bounds + offset, <const int16_t*>cue.tables, sketches, group)
        for i in range(16):
            scales[offset + i] = sketches[group[i]].scale
            spreads[offset + i] = sketches[group[i]].spread
    # The error is proportional to the part of the cue's residual that is orthogonal to the row's.
    # That is at most √(2 · spread), and at most √(2 · distance), which is solved for the distance.
    for i in range((row_count + 15) & -16):
        estimate = spread + spreads[i] - scales[i] * (gain * bounds[i] + bias)
        estimate = estimate if estimate > 0 else 0
        error = scales[i] * unit_error
        root = sqrtf(estimate + error * error) - error
        near_bound, far_bound = root * root, estimate - error * far_factor
        bounds[i] = encode_bound(fabsf(far_bound if far_bound > near_bound else near_bound))
    for i in range(row_count, (row_count + 31) & -32):
        bounds[i] = PADDING_BOUND
