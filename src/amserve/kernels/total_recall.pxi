# Recall: score a cue against the stored keys and the reference sample, select a set of weights,
# and run the network.

cdef float VARIANCE_EPSILON = 1e-4  # a smaller variance is dominated by rounding error


cdef inline Py_ssize_t find_argmax(const float* x, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t i, argmax = 0
    cdef float maximum = x[0]
    for i in range(1, length):
        if x[i] > maximum:
            argmax, maximum = i, x[i]
    return argmax


cdef inline float compute_centred_norm(float dc_component) noexcept nogil:
    """Return the norm of a unit key after its mean is subtracted."""
    return <float>sqrt(max(1 - dc_component * dc_component, 0) + VARIANCE_EPSILON)


@cython.final
cdef class Model:
    """Weights, with the keys against which cues are scored. Immutable once visible to a recall.

    Args:
        network: The network that the weights belong to.
        weights: Aligned float32, (density, 2, width) if trained, and
            (partition_count, density, 2, width) for stored entries.
        scaler: float64 shifts and factors, or None.
        unit_keys: The stored keys or the reference sample, aligned float32, (count, unit_dim).
        gram: Cosines between `unit_keys`, float32, (count, count).
    """

    cdef readonly cnp.ndarray weights, scaler, unit_keys, gram
    cdef readonly Py_ssize_t count
    cdef public double threshold  # of the novelty score, if trained
    cdef Network network
    cdef cnp.ndarray moments  # (2, count): DC components, then reciprocal centred norms
    cdef const float* weight_data
    cdef const double* scaler_data
    cdef const float* key_data
    cdef const float* gram_data
    cdef float* moment_data

    def __init__(self, Network network, weights, scaler, unit_keys, gram):
        moments = np.empty((2, len(unit_keys)), np.float32)
        self.bind_arrays(network, weights, scaler, unit_keys, gram, moments)
        cdef Py_ssize_t i
        for i in range(self.count):
            self.moment_data[i] = network.compute_dc_component(self.key_data + i * network.unit_dim)
            self.moment_data[self.count + i] = 1 / compute_centred_norm(self.moment_data[i])

    cdef bind_arrays(self, network, weights, scaler, unit_keys, gram, moments):
        self.network, self.weights, self.scaler, self.count = network, weights, scaler, len(gram)
        self.unit_keys, self.gram, self.moments = unit_keys, gram, moments
        self.weight_data, self.scaler_data = get_float_pointer(weights), get_double_pointer(scaler)
        self.key_data, self.gram_data = get_float_pointer(unit_keys), get_float_pointer(gram)
        self.moment_data = get_float_pointer(moments)

    def replace_weights(self, weights, scaler):
        """Return a copy with other `weights` and `scaler`, which shares keys and threshold."""
        cdef Model model = Model.__new__(Model)
        model.bind_arrays(self.network, weights, scaler, self.unit_keys, self.gram, self.moments)
        model.threshold = self.threshold
        return model

    cdef void compute_cosines(self, float* out, const float* unit_cue) noexcept nogil:
        cdef Py_ssize_t i, dim = self.network.unit_dim
        for i in range(self.count):
            out[i] = dot(unit_cue, self.key_data + i * dim, dim)

    cdef float compute_max_correlation(
        self, const float* cosines, float dc_component, Py_ssize_t excluded_index
    ) noexcept nogil:
        """Return a cue's highest Pearson correlation with a key: its novelty score.

        Unlike the cosine, the correlation is low for all-positive noise.
        """
        cdef float maximum = -2, covariance
        cdef Py_ssize_t i
        for i in range(self.count):
            if i != excluded_index:
                covariance = cosines[i] - dc_component * self.moment_data[i] + VARIANCE_EPSILON
                maximum = max(maximum, covariance * self.moment_data[self.count + i])
        return maximum / compute_centred_norm(dc_component)

    def compute_held_out_correlations(self):
        """Return the leave-one-out maximum correlation of each key."""
        cdef Py_ssize_t i
        return [
            self.compute_max_correlation(self.gram_data + i * self.count, self.moment_data[i], i)
            for i in range(self.count)
        ]


# The arguments of one recall, which its cues share.
cdef struct Request:
    Py_ssize_t passes, candidate_count
    double threshold  # of the entries' scores


@cython.final
cdef class Predictor:
    """Recalls each cue from either a stored entry's weights or the trained model.

    Args:
        network: The network of both models.
        entries: A `StoredEntries` with its model, an `IndexedEntries`, or None if there are none.
        trained: Model of the training rows, or None if there are none.
        row_nanos: Estimated time to recall one cue, in nanoseconds.
    """

    cdef Network network
    cdef Model stored, trained
    cdef list sets_by_slot
    cdef object entries  # owns the buffers below
    cdef const int64_t* slots
    cdef const float* keys
    cdef const double* gains
    cdef const double* index_scaler
    cdef Py_ssize_t partition_size, scratch_size
    cdef readonly double row_nanos

    def __init__(self, Network network, entries, Model trained, double row_nanos):
        self.network, self.trained = network, trained
        self.entries, self.row_nanos = entries, row_nanos
        self.scratch_size = 3 * network.width + (0 if trained is None else 2 * trained.count)
        if hasattr(entries, "sets_by_slot"):
            self.sets_by_slot = entries.sets_by_slot
            self.index_scaler = get_double_pointer(entries.scaler)
        elif entries is not None:
            self.stored, self.partition_size = entries.model, entries.partition_size
            self.slots = get_index_pointer(entries.slots)
            self.keys = get_float_pointer(entries.keys)
            self.gains = get_double_pointer(entries.gains)
            self.scratch_size += self.stored.count

    cdef void match_stored(self, Match* match, const float* cue, float* scratch) noexcept nogil:
        """Match `cue` to the nearest of all the keys of the stored model."""
        cdef Py_ssize_t width = self.network.width, dim = self.network.unit_dim
        cdef Py_ssize_t count = self.stored.count
        cdef float* cosines = scratch + width
        self.network.normalise_key(scratch, cue, self.stored.scaler_data)
        self.stored.compute_cosines(cosines, scratch)
        cdef Py_ssize_t entry = find_argmax(cosines, count)
        match.slot, match.cosine, match.gain = self.slots[entry], cosines[entry], self.gains[entry]
        # The rounded cosine cannot show that the cue equals the key.
        match.is_exact = are_equal(scratch, self.stored.key_data + entry * dim, dim)
        match.margin = 1 if match.is_exact else compute_margin_score(
            match.cosine, cosines, self.stored.gram_data + entry * count, count
        )
        match.key, match.scaler = self.keys + entry * self.network.key_dim, self.stored.scaler_data
        match.network, match.weights = <PyObject*>self.network, self.stored.weight_data
        match.weights += match.slot // self.partition_size * self.network.density * 2 * width

    cdef float match_cue(
        self, Match* match, float* unit_cue, const float* cue, const int64_t* candidates,
        const Request* request, float* scratch,
    ) noexcept nogil:
        """Choose the weights for `cue`, which are NULL if there are none, and return its score.

        `unit_cue` (width,) receives the cue under the scaler of those weights.
        """
        cdef float* cosines = scratch + 3 * self.network.width
        cdef double knot, end
        cdef float correlation, score
        match.slot, match.is_exact, match.margin = -1, False, -1
        match.network, match.weights, match.scaler = <PyObject*>self.network, NULL, NULL
        if self.stored is not None:
            self.match_stored(match, cue, scratch)
        elif candidates and candidates[0] >= 0:
            match_candidates(
                match, self.network, <PyObject*>self.sets_by_slot, self.index_scaler, cue,
                candidates, request.candidate_count, scratch,
            )
        score = match.margin
        if self.trained is not None and not match.is_exact:
            match.cue_norm = self.network.normalise_key(unit_cue, cue, self.trained.scaler_data)
            self.trained.compute_cosines(cosines, unit_cue)
            correlation = self.trained.compute_max_correlation(
                cosines, self.network.compute_dc_component(unit_cue), -1
            )
            if match.slot < 0:
                score = correlation
            elif not self.is_entry_match(match, request.threshold, correlation, unit_cue, cosines, scratch):
                # Map the trained threshold to the entries', piecewise linearly with ±1 fixed.
                match.slot, knot = -1, self.trained.threshold
                end = 1 if correlation >= knot else -1
                score = request.threshold + (
                    (correlation - knot) * (end - request.threshold) / (end - knot)
                )
        if match.slot < 0 and self.trained is not None:
            match.network, match.weights = <PyObject*>self.network, self.trained.weight_data
            match.scaler = self.trained.scaler_data
        else:
            match.cue_norm = self.network.normalise_key(unit_cue, cue, match.scaler)
        return max(min(score, 1), -1) if match.cue_norm else -1

    cdef void compute_values(
        self, float* values, Match* matches, float* unit_cues, Py_ssize_t row_count,
        Py_ssize_t passes, float* scratch,
    ) noexcept nogil:
        """Write the values of up to one batch of rows that `match_cue` gave the same weights."""
        cdef Py_ssize_t row, pass_index, width = self.network.width, dim = self.network.value_dim
        cdef const double* scaler = matches.scaler
        cdef float* y
        if not matches.weights:
            memset(values, 0, row_count * dim * sizeof(float))
            return
        for pass_index in range(passes):
            for row in range(row_count if pass_index else 0):
                matches[row].cue_norm = self.network.normalise_key(
                    unit_cues + row * width, values + row * dim, scaler
                )
            (<Network>matches.network).forward_rows(unit_cues, row_count, matches.weights, scratch)
            for row in range(row_count):
                y = unit_cues + row * width
                if matches.slot >= 0:
                    scale_vector(values + row * dim, y, matches[row].cue_norm * matches[row].gain, dim)
                else:
                    self.network.denormalise_output(values + row * dim, y, matches[row].cue_norm, scaler)

    cdef bint is_entry_match(
        self, const Match* match, double threshold, float correlation, const float* unit_cue,
        float* cosines, float* scratch,
    ) noexcept nogil:
        """Return whether a cue matches its nearest entry when the reference sample competes.

        `correlation` and `cosines` relate the cue to the sample. `cosines` has a second row for
        the entry's key. `scratch` holds `width` floats.
        """
        cdef Py_ssize_t count = self.trained.count
        if correlation < self.trained.threshold:
            return match.margin >= threshold or match.cosine > cosines[find_argmax(cosines, count)]
        if match.margin < threshold:
            return False
        self.network.normalise_key(scratch, match.key, self.trained.scaler_data)
        self.trained.compute_cosines(cosines + count, scratch)
        cdef float cosine = dot(unit_cue, scratch, self.network.unit_dim)
        return compute_margin_score(cosine, cosines, cosines + count, count) >= threshold

    cpdef recall_rows(
        self, cnp.ndarray cues, Py_ssize_t passes, double threshold, cnp.ndarray candidates,
        cnp.ndarray scores, cnp.ndarray values, cnp.ndarray slots, Py_ssize_t start,
        Py_ssize_t stop,
    ):
        """Fill rows [start, stop) of the arrays that `recall` returns."""
        cdef Py_ssize_t row, key_dim = self.network.key_dim, value_dim = self.network.value_dim
        cdef Py_ssize_t count = 0 if candidates is None else candidates.shape[1]
        cdef Request request = Request(passes, count, threshold)
        cdef const float* cue_data = get_float_pointer(cues)
        cdef const int64_t* candidate_data = get_index_pointer(candidates)
        cdef float* score_data = get_float_pointer(scores)
        cdef float* value_data = get_float_pointer(values)
        cdef int64_t* slot_data = get_index_pointer(slots)
        cdef Py_ssize_t first, row_count, width = self.network.width
        cdef Py_ssize_t size = self.network.get_batch_size(stop - start)
        cdef Py_ssize_t scratch_size = max(self.scratch_size, self.network.get_scratch_size(size))
        cdef float* unit_cues = allocate_scratch(size * width + scratch_size + 2 * count)
        cdef float* scratch = unit_cues + size * width
        cdef Match[LANES] matches
        with nogil:
            while start < stop:
                row_count, first = min(size, stop - start), 0
                for row in range(row_count):
                    score_data[start + row] = self.match_cue(
                        matches + row, unit_cues + row * width, cue_data + (start + row) * key_dim,
                        candidate_data + (start + row) * count if count else NULL, &request, scratch,
                    )
                    slot_data[start + row] = matches[row].slot
                for row in range(1, row_count + 1):  # each run of rows with the same weights
                    if row == row_count or matches[row].weights != matches[first].weights:
                        self.compute_values(
                            value_data + (start + first) * value_dim, matches + first,
                            unit_cues + first * width, row - first, passes, scratch,
                        )
                        first = row
                start += row_count
        free(unit_cues)

    def recall(
        self, cnp.ndarray cues, Py_ssize_t passes, double threshold, cnp.ndarray candidates=None
    ):
        """Return scores (row_count, 1), values (row_count, 1, value_dim) and slots (row_count, 1).

        Args:
            cues: float32, (row_count, key_dim).
            passes: Number of forward passes. Each takes the previous output as its cue.
            threshold: The default threshold of the entries' scores.
            candidates: For indexed entries, the int64 slots nearest to each cue, (row_count, n).
        """
        cdef cnp.npy_intp[3] shape = [cnp.PyArray_DIM(cues, 0), 1, self.network.value_dim]
        cdef cnp.ndarray scores = cnp.PyArray_EMPTY(2, shape, cnp.NPY_FLOAT32, 0)
        cdef cnp.ndarray values = cnp.PyArray_EMPTY(3, shape, cnp.NPY_FLOAT32, 0)
        cdef cnp.ndarray slots = cnp.PyArray_EMPTY(2, shape, cnp.NPY_INT64, 0)
        if shape[0] == 1:
            self.recall_rows(cues, passes, threshold, candidates, scores, values, slots, 0, 1)
        else:
            run_in_parallel(
                self.recall_rows, shape[0], passes * self.row_nanos, cues, passes, threshold,
                candidates, scores, values, slots,
            )
        return scores, values, slots
