# Candidate generation. The cue's units are probed by descending activation, and a row becomes a
# candidate at its second hit. Probing ends once a row as near as the k-th match would probably have
# become one, or gives way to a scan of all eligible rows once that is cheaper.

cdef enum:
    MAX_ROUND_UNITS = MAXIMA_COUNT // 2  # leaves `select_units` capacity for tied activations
    FALLBACK_UNITS = 16  # units probed for the component that whitening removed
    CHUNK_ROWS = 256  # postings that are marked together
    LIST_PREFETCH_DISTANCE = 6  # in lists
    MAX_PREFETCH_ROWS = 512  # of one list; the hardware prefetcher follows longer ones

# Budgets at effort=1, chosen on the tuning cues of WordNet-100k.
cdef double EXPECTED_HITS = 5  # of a row as near as the k-th match, when probing ends
cdef double INITIAL_UNITS = 8.5  # probed in the first round, for each requested match
cdef double MAX_UNITS = 300  # probed for a cue without a near match
cdef double MAX_CANDIDATES = 8192  # bounds the work for a cue in a cluster of near duplicates
cdef double SKETCH_MARGIN = 1.7  # standard errors between a sketch's estimate and its bound
cdef double MIN_GROWTH = 1.25, MAX_GROWTH = 4  # of the probed units in one round
# A filter may exclude all of a cue's neighbours, so it multiplies MAX_UNITS by this.
cdef double FILTER_BUDGET = 4
# Costs, in rows scanned: to find one list, to count one of its rows, and to compute one unit.
cdef double LIST_COST = 10, POSTING_COST = 0.6, UNIT_COST = 1.0 / 128


cdef struct Span:
    uint32_t start, stop  # bounds of one posting list in the arena


cdef inline void copy_padded(uint32_t* out, const uint32_t* rows, Py_ssize_t length) noexcept nogil:
    """Copy rows[:length] and up to 15 more, which is faster than handling the remainder."""
    cdef Py_ssize_t _, offset = 0
    while offset < length:
        for _ in range(16 // LANES):
            vstore(<float*>out + offset, vload(<float*>rows + offset))
            offset += LANES


cdef inline Py_ssize_t compress_rows(
    uint32_t* out, const uint32_t* rows, uint32_t* masks, Py_ssize_t row_count
) noexcept nogil:
    """Copy each of rows[:row_count] whose bit in `masks` is set to `out`, and return how many.

    All three buffers are padded by 32 rows. `out` may overlap `rows` unless it starts later.
    """
    cdef Py_ssize_t i, copied_count = 0
    masks[row_count >> 5] &= (1U << (row_count & 31)) - 1
    for i in range((row_count + 31) >> 5):
        copied_count += compress_store(out + copied_count, rows + 32 * i, masks[i])
    return copied_count


cdef inline Py_ssize_t mark_rows(
    uint32_t* out, uint32_t* bitmap, uint32_t* rows, Py_ssize_t row_count, bint was_marked
) noexcept nogil:
    """Set the bits of row_count <= 2 · CHUNK_ROWS `rows`, which are padded as in `compress_rows`.

    Copies those whose bit equalled `was_marked` to `out`, and returns how many. That is a second
    pass, because some processors make every load wait for the addresses of earlier stores.
    """
    cdef uint32_t[CHUNK_ROWS] masks
    cdef uint32_t[8] group
    cdef uint32_t mask
    cdef Py_ssize_t i, j
    for j in range(8):
        rows[row_count + j] = rows[0]
    for i in range((row_count + 7) >> 3):
        mask = 0
        for j in range(8):
            group[j] = rows[8 * i + j]
        for j in range(8):
            mask = test_and_set(bitmap, group[j], mask)
        (<uint8_t*>masks)[i] = mask
    for i in range((row_count + 31) >> 5):  # reverses the bits of each byte
        mask = masks[i] if was_marked else ~masks[i]
        mask = (mask >> 4 & 0x0F0F0F0F) | (mask & 0x0F0F0F0F) << 4
        mask = (mask >> 2 & 0x33333333) | (mask & 0x33333333) << 2
        masks[i] = (mask >> 1 & 0x55555555) | (mask & 0x55555555) << 1
    return compress_rows(out, rows, masks, row_count)


@cython.final
cdef class CandidateCollector(Reranker):
    """Finds the rows to rerank for one cue, through the posting lists or by a scan."""

    cdef EncoderKernel encoder
    # Set for each call.
    cdef const Span* spans
    cdef const uint32_t* arena
    cdef const double* expires
    cdef const uint64_t* filter_bits  # bitmap of the slots that pass the filter, or NULL
    cdef const int32_t* row_by_slot
    cdef Py_ssize_t filter_word_count, passing_count, bitmap_word_count
    cdef bint is_every_row_eligible, use_postings
    cdef int scope, overlap_exponent
    cdef double now, expected_hits, initial_units, max_units, max_candidates, unit_cost
    # Set for each cue.
    cdef float* scratch
    cdef Activations activations, match_activations
    cdef uint32_t* hit_rows  # bitmap of the rows in the probed lists; all zero between cues
    cdef uint32_t* visited_rows  # bitmap of the rows that were candidates; all zero between cues
    cdef uint32_t* candidates
    cdef uint32_t* eligible_rows  # all of them, listed by the first scan of a call
    cdef Py_ssize_t eligible_count  # −1 until then
    cdef uint32_t* probed_lists
    cdef Py_ssize_t probed_count, posting_count, candidate_count

    def __cinit__(self, KeyStore keys, EncoderKernel encoder, Py_ssize_t max_k):
        cdef Py_ssize_t list_capacity = encoder.tile_count * 32 + 2 * MAXIMA_COUNT
        cdef Py_ssize_t word_count = (keys.capacity + 31) >> 5
        self.encoder = encoder
        self.scratch = allocate_scratch(
            2 * encoder.scratch_size + list_capacity + 2 * (keys.capacity + 64)
        )
        self.activations = encoder.partition_scratch(self.scratch)
        self.match_activations = encoder.partition_scratch(self.scratch + encoder.scratch_size)
        self.probed_lists = <uint32_t*>(self.scratch + 2 * encoder.scratch_size)
        self.candidates = self.probed_lists + list_capacity
        self.eligible_rows = self.candidates + keys.capacity + 64
        self.hit_rows = <uint32_t*>calloc(2 * word_count, sizeof(uint32_t))
        if not self.hit_rows:
            raise MemoryError
        self.visited_rows = self.hit_rows + word_count

    def __dealloc__(self):
        free(self.scratch)
        free(self.hit_rows)

    cdef void set_budgets(self, double effort, Py_ssize_t scope_size, int active_units) noexcept:
        """Derive the limits of a search from `effort`. Requires `k` and `passing_count`."""
        cdef Py_ssize_t units_per_active = max(self.encoder.width // max(active_units, 1), 1)
        self.expected_hits = EXPECTED_HITS * sqrt(effort)
        self.sketch_margin = SKETCH_MARGIN * sqrt(sqrt(effort))
        self.max_candidates = MAX_CANDIDATES * max(effort, 1)
        self.max_units = MAX_UNITS * effort + self.k + 1
        if self.passing_count < scope_size:
            self.max_units *= FILTER_BUDGET
        # A filter raises the rank that the k-th match is expected to have in the whole scope.
        cdef double rank = self.k * <double>scope_size / max(self.passing_count, 1)
        self.initial_units = min(
            max(INITIAL_UNITS * sqrt(effort) * rank, 2), self.max_units, <double>MAX_ROUND_UNITS
        )
        self.unit_cost = LIST_COST + POSTING_COST * scope_size / units_per_active
        self.overlap_exponent = 0
        while 3 << self.overlap_exponent < 2 * units_per_active:
            self.overlap_exponent += 1

    cdef inline bint is_eligible(self, uint32_t row) noexcept nogil:
        """Return whether `row` is live, unexpired, in the searched scope and passes the filter."""
        cdef const Entry* entry = self.keys.entries + row
        cdef bint is_eligible = entry.scope == self.scope
        cdef Py_ssize_t slot = entry.slot if is_eligible else 0  # a tombstone's may be out of range
        if self.filter_bits:
            is_eligible &= self.filter_bits[slot >> 6] >> (slot & 63)
        if self.expires:
            is_eligible &= not self.expires[slot] <= self.now
        return is_eligible

    cdef Py_ssize_t keep_eligible(self, uint32_t* rows, Py_ssize_t row_count) noexcept nogil:
        """Remove the ineligible ones from the padded rows[:row_count]. Return how many remain."""
        cdef uint32_t[CHUNK_ROWS] masks
        cdef uint32_t mask = 0
        cdef Py_ssize_t i, length, offset = 0, kept_count = 0
        if self.is_every_row_eligible:
            return row_count
        while offset < row_count:
            length = min(row_count - offset, <Py_ssize_t>CHUNK_ROWS)
            for i in range(length):
                mask = mask if i & 31 else 0
                mask |= <uint32_t>self.is_eligible(rows[offset + i]) << (i & 31)
                masks[i >> 5] = mask
            kept_count += compress_rows(rows + kept_count, rows + offset, masks, length)
            offset += length
        return kept_count

    cdef Span trim_list(self, Span span) noexcept nogil:
        """Return the end of `span` that holds its newest `max_candidates` eligible rows."""
        cdef Py_ssize_t offset = span.stop, remaining = <Py_ssize_t>self.max_candidates
        while offset > span.start and remaining:
            offset -= 1
            remaining -= self.is_eligible(self.arena[offset])
        return Span(offset, span.stop)

    cdef inline void prefetch_list(self, uint32_t list_id) noexcept nogil:
        cdef Span span = self.spans[list_id]
        cdef Py_ssize_t line, length = min(span.stop - span.start, <uint32_t>MAX_PREFETCH_ROWS)
        for line in range((length + 31) >> 4):
            prefetch(self.arena + span.start + 16 * line)

    cdef Py_ssize_t add_candidates(
        self, uint32_t* out, uint32_t* postings, Py_ssize_t posting_count
    ) noexcept nogil:
        """Count a hit for each of `postings`. Write the new candidates to `out`, and count them."""
        cdef Py_ssize_t i, row_count
        self.posting_count += posting_count
        row_count = mark_rows(postings, self.hit_rows, postings, posting_count, True)
        row_count = mark_rows(out, self.visited_rows, postings, row_count, False)
        if self.use_sketches:
            for i in range(row_count):
                prefetch(self.keys.sketches + out[i])
        return row_count

    cdef int probe_units(self, Py_ssize_t unit_count, int high) noexcept nogil:
        """Probe those of the top `unit_count` units whose activation is at most `high`.

        Reranks the new candidates. Returns the activation threshold: the next round's `high`.
        """
        cdef uint32_t[2 * CHUNK_ROWS + 64] postings
        cdef uint32_t* list_ids = self.probed_lists + self.probed_count
        cdef uint32_t* rows = self.candidates
        cdef int low = min(self.encoder.find_threshold(&self.activations, unit_count), high)
        cdef Py_ssize_t i, length, row_count = 0, posting_count = 0
        cdef Py_ssize_t list_count = self.encoder.select_units(
            &self.activations, low, high, self.scope, list_ids, MAXIMA_COUNT
        )
        cdef Span span
        self.probed_count += list_count
        for i in range(list_count):
            prefetch(self.spans + list_ids[i])
        for i in range(min(list_count, <Py_ssize_t>LIST_PREFETCH_DISTANCE)):
            self.prefetch_list(list_ids[i])
        for i in range(list_count):
            if i + LIST_PREFETCH_DISTANCE < list_count:
                self.prefetch_list(list_ids[i + LIST_PREFETCH_DISTANCE])
            span = self.spans[list_ids[i]]
            if span.stop - span.start > self.max_candidates:
                span = self.trim_list(span)
            while span.start < span.stop:
                length = min(span.stop - span.start, <uint32_t>CHUNK_ROWS)
                copy_padded(postings + posting_count, self.arena + span.start, length)
                span.start, posting_count = span.start + length, posting_count + length
                if posting_count >= CHUNK_ROWS:
                    row_count += self.add_candidates(rows + row_count, postings, posting_count)
                    posting_count = 0
        row_count += self.add_candidates(rows + row_count, postings, posting_count)
        row_count = self.keep_eligible(rows, row_count)
        self.candidate_count += row_count
        self.rerank_candidates(rows, row_count, NULL)
        return low

    cdef double estimate_required_units(self, Py_ssize_t row) noexcept nogil:
        """Return how many units give a row as near as `row` `expected_hits` hits.

        If the features of a row and the cue have correlation ρ, one of the cue's units holds the
        row with a probability of about ((1 + ρ) / 2) ** log₂(width / active_units). That is exact
        for ρ = 0 and ρ = 1.
        """
        cdef double overlap = 1, frequency = self.encoder.fold_frequency
        cdef int _
        self.keys.load_direction(row, self.difference)
        self.encoder.whiten_direction(self.difference, &self.match_activations, False)
        cdef double distance = 1 - dot(
            self.activations.whitened, self.match_activations.whitened, self.encoder.whitened_dim
        )
        # Folding multiplies small distances by its squared frequency.
        distance = min(distance * max(frequency * frequency, 1), 1)
        for _ in range(self.overlap_exponent):
            overlap *= 1 - distance / 2
        return self.expected_hits / overlap

    cdef inline bint is_scan_cheaper(self, double unit_count) noexcept nogil:
        """Return whether to scan instead of probing up to `unit_count` units in the next round.

        The round's own units count twice, because it may not be the last. The total counts too,
        which bounds the work that a later scan would waste.
        """
        cdef double charged_units = max(2 * (unit_count - self.probed_count), unit_count)
        return (
            charged_units * self.unit_cost + UNIT_COST * self.encoder.width >= self.passing_count
            or 32 * unit_count > self.encoder.width
        )

    cdef bint search_postings(self) noexcept nogil:
        """Search through the posting lists. Return False if a scan must finish the search."""
        cdef double required = INFINITY, unit_count = self.initial_units
        cdef int high = MAX_ACTIVATION, last_row = -1
        if self.is_scan_cheaper(unit_count):
            return False
        self.encoder.compute_activations(self.direction, &self.activations, False)
        while True:
            high = self.probe_units(<Py_ssize_t>unit_count, high)
            if self.match_count == self.k:
                if self.top_k[self.k - 1].row != last_row:
                    last_row = self.top_k[self.k - 1].row
                    required = min(self.estimate_required_units(last_row), self.max_units)
                if required <= unit_count or self.candidate_count >= self.max_candidates:
                    break
            unit_count = min(
                max(required, MIN_GROWTH * unit_count), MAX_GROWTH * unit_count,
                unit_count + <double>MAX_ROUND_UNITS,
            )
            if self.is_scan_cheaper(unit_count):
                return False
        # If whitening removes almost all of a key, noise dominates the code of its cue. When such
        # a key could outscore the best match, probe with the removed component alone.
        if 1 - self.top_k[0].distance < self.activations.removed_norm:
            self.encoder.compute_activations(self.direction, &self.activations, True)
            self.probe_units(FALLBACK_UNITS, MAX_ACTIVATION)
        return True

    cdef void list_eligible_rows(self) noexcept nogil:
        """Fill `eligible_rows` from the filter or, without one, from the scope's posting list."""
        cdef Span span = self.spans[get_scope_list(self.encoder, self.scope)]
        cdef uint32_t* rows = self.eligible_rows
        cdef uint64_t word
        cdef Py_ssize_t i, row_count = 0
        if self.filter_bits:
            for i in range(self.filter_word_count):
                word = self.filter_bits[i]
                while word:
                    rows[row_count] = self.row_by_slot[64 * i + count_trailing_zeros(word)]
                    row_count, word = row_count + 1, word & (word - 1)
        else:
            row_count = span.stop - span.start
            copy_padded(rows, self.arena + span.start, row_count)
        if self.expires or not self.filter_bits:
            row_count = self.keep_eligible(rows, row_count)
        self.eligible_count = row_count

    cdef void push_exact_matches(self, const Span* bucket, uint64_t digest) noexcept nogil:
        """Rank the rows whose key equals the cue first, so rounding cannot displace them."""
        cdef Py_ssize_t offset = bucket.stop
        cdef uint32_t row
        while offset > bucket.start and self.match_count < self.k:
            offset -= 1
            row = self.arena[offset]
            if self.keys.entries[row].digest == digest and self.is_eligible(row):
                self.visited_rows[row >> 5] |= 1U << (row & 31)
                self.push_top_k(-1, row)

    cdef void clear_bitmaps(self) noexcept nogil:
        """Zero `hit_rows` and `visited_rows`: whole, or at the rows that this cue has marked."""
        cdef uint32_t list_id, row
        cdef Py_ssize_t i
        if 8 * self.posting_count > self.bitmap_word_count:
            memset(self.hit_rows, 0, 4 * self.bitmap_word_count)
            memset(self.visited_rows, 0, 4 * self.bitmap_word_count)
            return
        for list_id in self.probed_lists[:self.probed_count]:
            for row in self.arena[self.spans[list_id].start:self.spans[list_id].stop]:
                self.hit_rows[row >> 5] = self.visited_rows[row >> 5] = 0
        for i in range(self.match_count):  # includes every exact match
            self.visited_rows[self.top_k[i].row >> 5] = 0

    cdef void search_cue(self, const float* cue) noexcept nogil:
        """Fill `top_k` for cue[:dim]. Requires match_count == 0 and k > 0."""
        cdef uint64_t digest = hash_key(cue, self.keys.dim)
        cdef const Span* bucket = self.spans + get_bucket_list(self.encoder, digest, self.scope)
        cdef uint32_t row
        self.probed_count = self.posting_count = self.candidate_count = 0
        prefetch(bucket)
        normalise(self.direction, cue, self.keys.dim)
        prefetch(self.arena + bucket.start)
        self.quantise_cue()
        for row in self.arena[bucket.start:min(bucket.start + 8, bucket.stop)]:
            prefetch(self.keys.entries + row)
        self.prepare_sketches()
        self.push_exact_matches(bucket, digest)
        if self.match_count < self.k and not (self.use_postings and self.search_postings()):
            if self.eligible_count < 0:
                self.list_eligible_rows()
            self.rerank_candidates(self.eligible_rows, self.eligible_count, self.visited_rows)
        self.clear_bitmaps()
