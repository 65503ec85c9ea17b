# Independent sets of weights, each for a few entries, and the matching of a cue among candidates.

MAX_SET_SIZE = 16  # the cost of a solve is quadratic in it
# Bound on the ratio of value distance to key distance within a set of weights. The network
# amplifies cue noise in proportion to it. Uncorrelated values reach it at a cosine of 0.9995.
MAX_LIPSCHITZ = 45
MAX_STORE_STALLS = 40  # see `Problem.max_stalls`

cdef extern from "Python.h":
    PyObject* get_list_item "PyList_GET_ITEM" (PyObject* items, Py_ssize_t index) noexcept nogil


# The stored entry that is nearest to a cue, and what computes its value.
cdef struct Match:
    int64_t slot  # -1 if there is none
    float cosine, margin
    bint is_exact
    double gain, cue_norm
    const float* key
    const float* weights
    const double* scaler
    PyObject* network


@cython.final
@cython.no_gc
cdef class WeightSet:
    """Some entries and their weights. Immutable once `fit_weight_sets` has run.

    The value of entry i is gains[i] · network(keys[i]). The weights are solved from zero, so they
    depend on these entries only.

    Args:
        network: The network of the weights.
        slots: int64, (count,).
        keys: float32, (count, key_dim), none of them zero unless there is a `scaler`.
        values: float32, (count, value_dim).
        scaler: float64 shifts and factors, or None.
    """

    cdef readonly cnp.ndarray slots, keys, values, scaler
    cdef readonly Py_ssize_t count, nbytes
    cdef readonly bint is_accurate  # whether every key recalls its value
    cdef Network network
    cdef float* weights
    cdef double* gains
    cdef const int64_t* slot_data
    cdef const float* key_data
    cdef const float* value_data
    cdef const double* scaler_data

    def __init__(self, Network network, slots, keys, values, scaler):
        self.network, self.count = network, len(slots)
        self.slots, self.keys, self.values, self.scaler = slots, keys, values, scaler
        self.slot_data, self.scaler_data = get_index_pointer(slots), get_double_pointer(scaler)
        self.key_data, self.value_data = get_float_pointer(keys), get_float_pointer(values)
        cdef Py_ssize_t size = 2 * network.density * network.width
        self.weights = allocate_scratch(size + 2 * self.count)
        self.gains = <double*>(self.weights + size)
        self.nbytes = 4 * size + self.count * (16 + 4 * (network.key_dim + network.value_dim))

    def __dealloc__(self):
        free(self.weights)

    cdef inline Py_ssize_t find_row(self, int64_t slot) noexcept nogil:
        cdef Py_ssize_t row = 0
        while self.slot_data[row] != slot:
            row += 1
        return row

    cdef int fit(self, double max_slope, Py_ssize_t max_stalls) except -1 nogil:
        """Solve for the weights, and verify every entry with the arithmetic of a recall."""
        cdef Py_ssize_t i, count = self.count, width = self.network.width
        cdef Py_ssize_t key_dim = self.network.key_dim, unit_dim = self.network.unit_dim
        cdef Py_ssize_t dim = self.network.value_dim
        cdef float* y = allocate_scratch(3 * width + count * (unit_dim + dim + count))
        cdef float* unit_keys = y + 3 * width
        cdef float* targets = unit_keys + count * unit_dim
        cdef float* gram = targets + count * dim
        cdef double norm
        cdef Problem problem = Problem(
            self.weights, unit_keys, gram, targets, count, max_stalls, max_slope, False
        )
        try:
            for i in range(count):  # unit targets, so that large values spare small ones
                norm = compute_norm(self.value_data + i * dim, dim)
                scale_vector(
                    targets + i * dim, self.value_data + i * dim, 1 / norm if norm else 0, dim
                )
                self.gains[i] = norm / self.network.normalise_key(
                    y, self.key_data + i * key_dim, self.scaler_data
                )
                memcpy(unit_keys + i * unit_dim, y, unit_dim * sizeof(float))
            fill_inner_products(gram, unit_keys, count, unit_keys, count, unit_dim)
            memset(self.weights, 0, 2 * self.network.density * width * sizeof(float))
            if not solve_problem(self.network, &problem):
                return 0
            for i in range(count):
                norm = self.network.normalise_key(
                    y + width, self.key_data + i * key_dim, self.scaler_data
                )
                self.network.forward(y, y + width, False, self.weights)
                scale_vector(y, y, norm * self.gains[i], dim)
                add_scaled(y, self.value_data + i * dim, -1, dim)
                norm = compute_norm(self.value_data + i * dim, dim)
                if not compute_norm(y, dim) <= ERROR_LIMIT * norm:
                    return 0
            self.is_accurate = True
            return 0
        finally:
            free(y)


def fit_weight_sets(list weight_sets, Py_ssize_t start, Py_ssize_t stop):
    """Fit weight_sets[start:stop], and set `is_accurate` of each."""
    cdef Py_ssize_t i, max_stalls = MAX_STORE_STALLS
    cdef double max_slope = MAX_LIPSCHITZ
    with nogil:
        for i in range(start, stop):
            (<WeightSet>get_list_item(<PyObject*>weight_sets, i)).fit(max_slope, max_stalls)


cdef inline const float* get_slot_key(PyObject* sets_by_slot, int64_t slot) noexcept nogil:
    cdef PyObject* item = get_list_item(sets_by_slot, slot)
    cdef Py_ssize_t row = (<WeightSet>item).find_row(slot)
    return (<WeightSet>item).key_data + row * (<WeightSet>item).network.key_dim


cdef inline bint are_equal(const float* a, const float* b, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(length):
        if a[i] != b[i]:
            return False
    return True


cdef void match_candidates(
    Match* match, Network network, PyObject* sets_by_slot, const double* scaler, const float* cue,
    const int64_t* candidates, Py_ssize_t count, float* scratch,
) noexcept nogil:
    """Match `cue` to the first candidate. The others are the competitors of its margin score.

    Args:
        match: Receives the result.
        network: Normalises the keys, under `scaler`, for scoring.
        sets_by_slot: A list of the `WeightSet` of each slot.
        scaler: Shifts and factors, or NULL.
        cue: (key_dim,).
        candidates: (count,) slots, of which any but the first may be -1.
        count: Number of candidates.
        scratch: Has 3 · width + 2 · count floats.
    """
    cdef Py_ssize_t i, competitor_count = 0, width = network.width, dim = network.unit_dim
    cdef float* unit_key = scratch + width
    cdef float* competitor = scratch + 2 * width
    cdef float* cosines = scratch + 3 * width
    match.slot, match.cosine, match.margin = candidates[0], 1, 1
    cdef PyObject* item = get_list_item(sets_by_slot, match.slot)
    match.key = get_slot_key(sets_by_slot, match.slot)
    match.gain = (<WeightSet>item).gains[(<WeightSet>item).find_row(match.slot)]
    match.weights, match.scaler = (<WeightSet>item).weights, (<WeightSet>item).scaler_data
    match.network = <PyObject*>(<WeightSet>item).network
    match.is_exact = are_equal(cue, match.key, network.key_dim)
    if match.is_exact:
        return
    network.normalise_key(scratch, cue, scaler)
    network.normalise_key(unit_key, match.key, scaler)
    match.cosine = dot(scratch, unit_key, dim)
    for i in range(1, count):
        if candidates[i] >= 0 and candidates[i] != match.slot:
            network.normalise_key(competitor, get_slot_key(sets_by_slot, candidates[i]), scaler)
            cosines[competitor_count] = dot(scratch, competitor, dim)
            cosines[count + competitor_count] = dot(unit_key, competitor, dim)
            competitor_count += 1
    match.margin = compute_margin_score(match.cosine, cosines, cosines + count, competitor_count)


def gather_entries(list sets_by_slot, cnp.ndarray slots, Network network):
    """Return the keys (n, key_dim) and the values (n, value_dim) in the int64 `slots` (n,)."""
    cdef Py_ssize_t i, row, key_dim = network.key_dim, dim = network.value_dim
    cdef cnp.ndarray keys = allocate_matrix(len(slots), key_dim, cnp.NPY_FLOAT32)
    cdef cnp.ndarray values = allocate_matrix(len(slots), dim, cnp.NPY_FLOAT32)
    cdef WeightSet weight_set
    for i in range(len(slots)):
        weight_set = sets_by_slot[get_index_pointer(slots)[i]]
        row = weight_set.find_row(get_index_pointer(slots)[i])
        memcpy(
            get_float_pointer(keys) + i * key_dim, weight_set.key_data + row * key_dim,
            key_dim * sizeof(float),
        )
        memcpy(
            get_float_pointer(values) + i * dim, weight_set.value_data + row * dim,
            dim * sizeof(float),
        )
    return keys, values


INDEX_EXTRA_COLUMNS = 3


def build_index_keys(cnp.ndarray keys, cnp.ndarray scaler):
    """Return short `keys` (n, key_dim) as the (n, key_dim + 3) rows that an index compares.

    A row has the key under `scaler`, the bias, and a hash of the key that is too small to change
    any cosine. The hash keeps apart distinct keys that the scaler rounds to the same numbers.
    """
    cdef Py_ssize_t row, i, dim = keys.shape[1]
    cdef cnp.ndarray rows = allocate_matrix(len(keys), dim + 3, cnp.NPY_FLOAT32)
    cdef const float* key = get_float_pointer(keys)
    cdef float* out = get_float_pointer(rows)
    cdef FloatBits word
    cdef uint64_t digest
    for row in range(len(keys)):
        standardise_key(out, key, get_double_pointer(scaler), dim)
        digest = 1
        for i in range(dim):
            word.number = key[i] + <float>0  # −0 equals 0
            digest = (digest ^ digest >> 29 ^ <uint32_t>word.bits) * 0x9E3779B97F4A7C15ULL
        digest = (digest ^ digest >> 29) * 0xBF58476D1CE4E5B9ULL
        out[dim + 1] = <float>ldexp(digest >> 40, -60)  # a float holds 24 bits
        out[dim + 2] = <float>ldexp(digest >> 16 & 0xFFFFFF, -60)
        key, out = key + dim, out + dim + 3
    return rows
