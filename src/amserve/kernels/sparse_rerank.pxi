# Reranking: the cosine distance from a cue to stored rows, and a top-k list of the nearest.

cdef enum:
    PREFETCH_DISTANCE = 6  # in candidates


cdef struct Match:
    float distance  # 1 − cosine, or −1 if the key equals the cue
    int32_t row


cdef inline bint is_better_match(Match a, Match b) noexcept nogil:
    """Order by ascending distance, then newest row first."""
    return a.distance < b.distance or (a.distance == b.distance and a.row > b.row)


cdef inline int32_t dot_quantised(
    const int16_t* cue, const int8_t* key, Py_ssize_t dim
) noexcept nogil:
    cdef int32_t total = 0
    cdef Py_ssize_t i
    for i in range(dim):
        total += cue[i] * <int16_t>key[i]
    return total


cdef class Reranker:
    """One thread's current cue, and the k nearest rows that it has scored in one index."""

    cdef KeyStore keys
    # Set for each call.
    cdef int k
    cdef bint use_sketches
    cdef float sketch_margin  # standard errors between a sketch's estimate and its bound
    # Set for each cue. `step` and `spread` are defined as in `Entry`.
    cdef float* direction
    cdef float* difference
    cdef float* rotated
    cdef int16_t* quantised_cue
    cdef float step, spread
    cdef SketchCue sketch_cue
    cdef Match* top_k  # best first
    cdef int match_count

    def __cinit__(self, KeyStore keys, encoder, Py_ssize_t max_k):
        cdef Py_ssize_t stride = round_up_to_cache_line(keys.dim)
        self.keys = keys
        self.direction = allocate_scratch(3 * stride + keys.rotated_dim + 2 * max_k)
        self.difference = self.direction + stride
        self.quantised_cue = <int16_t*>(self.difference + stride)
        self.rotated = self.difference + 2 * stride
        self.top_k = <Match*>(self.rotated + keys.rotated_dim)

    def __dealloc__(self):
        free(self.direction)

    @cython.final
    cdef void quantise_cue(self) noexcept nogil:
        """If the keys are quantised, set `difference` to the cue's residual, and quantise it."""
        cdef Py_ssize_t i, dim = self.keys.dim
        cdef const float* centre = self.keys.centre
        cdef const float* direction = self.direction
        cdef float* residual = self.difference
        cdef int16_t* quantised = self.quantised_cue
        if self.keys.exact:
            return
        for i in range(dim):
            residual[i] = direction[i] - centre[i]
        cdef float squared_norm = dot(residual, residual, dim)
        cdef float max_abs = compute_max_abs(residual, dim), scale = 0
        if max_abs > 1e-12:  # the largest scale that fits int16 and keeps `dot_quantised` in int32
            scale = min(32000 / max_abs, 1.6e7 / sqrt(squared_norm * dim))
        for i in range(dim):
            quantised[i] = <int16_t>round_to_int(residual[i] * scale)
        self.step, self.spread = 1 / scale if scale > 0 else 0, squared_norm / 2

    @cython.final
    cdef void prepare_sketches(self) noexcept nogil:
        """Fill `sketch_cue`. Must directly follow `quantise_cue`."""
        if self.use_sketches:
            self.keys.rotate_residual(self.rotated, self.difference)
            prepare_sketch_cue(
                &self.sketch_cue, self.rotated, self.keys.rotated_dim, self.spread,
                self.sketch_margin,
            )

    @cython.final
    cdef inline float compute_cosine_distance(self, Py_ssize_t row) noexcept nogil:
        """Return ‖cue − key‖² / 2, which equals 1 − cosine but stays precise for close keys."""
        cdef Py_ssize_t i, dim = self.keys.dim
        cdef const Entry* entry = self.keys.entries + row
        cdef const float* key
        cdef const float* direction = self.direction
        cdef float* difference = self.difference
        if self.keys.exact:
            key = self.keys.exact + row * dim
            for i in range(dim):
                difference[i] = direction[i] - key[i]
            return dot(difference, difference, dim) / 2
        cdef float product = dot_quantised(self.quantised_cue, self.keys.quantised + row * dim, dim)
        return max(self.spread + entry.spread - self.step * entry.step * product, <float>0)

    @cython.final
    cdef inline void prefetch_row(self, Py_ssize_t row) noexcept nogil:
        cdef Py_ssize_t line, row_bytes = self.keys.row_bytes
        cdef const char* key = self.keys.row_data + row * row_bytes
        prefetch(self.keys.entries + row)
        for line in range(min((row_bytes + 63) >> 6, 32)):
            prefetch(key + 64 * line)
        prefetch(key + row_bytes - 1)

    @cython.final
    cdef inline void push_top_k(self, float distance, uint32_t row) noexcept nogil:
        cdef Match match = Match(distance, row)
        cdef int index = self.match_count
        if index < self.k:
            self.match_count += 1
        elif is_better_match(match, self.top_k[index - 1]):
            index -= 1
        else:
            return
        while index and is_better_match(match, self.top_k[index - 1]):
            self.top_k[index] = self.top_k[index - 1]
            index -= 1
        self.top_k[index] = match

    @cython.final
    cdef void rerank_rows(
        self, const uint32_t* rows, Py_ssize_t row_count, const uint32_t* skipped
    ) noexcept nogil:
        """Offer each of rows[:row_count] to `top_k`, unless it is in the bitmap `skipped`."""
        cdef Py_ssize_t i
        for i in range(-PREFETCH_DISTANCE, row_count):
            if i + PREFETCH_DISTANCE < row_count:
                self.prefetch_row(rows[i + PREFETCH_DISTANCE])
            if i >= 0 and not (skipped and skipped[rows[i] >> 5] >> (rows[i] & 31) & 1):
                self.push_top_k(self.compute_cosine_distance(rows[i]), rows[i])

    @cython.final
    cdef void rerank_block(
        self, const uint32_t* rows, Py_ssize_t row_count, const uint32_t* skipped
    ) noexcept nogil:
        """Rerank those of row_count ≤ BLOCK_ROWS `rows` whose sketches do not rule them out.

        Rows are taken in growing batches by ascending bound, so the k-th distance falls early.
        """
        cdef uint32_t[BLOCK_ROWS + 32] batch
        cdef int16_t[BLOCK_ROWS] bounds
        cdef Py_ssize_t offset, batch_size, length = (row_count + 31) & -32
        cdef Py_ssize_t quota = self.k + self.k // 2
        cdef int low = -1, high
        compute_bounds(bounds, &self.sketch_cue, self.keys.sketches, rows, row_count)
        while True:
            high = PADDING_BOUND - 1
            if self.match_count == self.k:
                high = encode_bound(self.top_k[self.k - 1].distance)
            if high <= low:
                return
            if length - count_above(bounds, length, high) > 2 * quota:
                high = min(high, find_quantile(bounds, length, length - quota + 1, 1) + 1)
            batch_size = 0
            for offset in range(0, length, 32):
                batch_size += compress_store(
                    batch + batch_size, rows + offset, mask_in_range(bounds + offset, low, high)
                )
            self.rerank_rows(batch, batch_size, skipped)
            low, quota = high, 3 * quota

    @cython.final
    cdef void rerank_candidates(
        self, const uint32_t* rows, Py_ssize_t row_count, const uint32_t* skipped
    ) noexcept nogil:
        """Find the best of the eligible rows[:row_count], which has 32 elements of padding."""
        cdef Py_ssize_t length, offset = 0
        if not self.use_sketches:
            self.rerank_rows(rows, row_count, skipped)
            return
        while offset < row_count:
            length = min(row_count - offset, <Py_ssize_t>BLOCK_ROWS)
            self.rerank_block(rows + offset, length, skipped)
            offset += BLOCK_ROWS
