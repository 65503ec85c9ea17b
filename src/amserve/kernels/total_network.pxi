# The AMTotal network, by Sean O'Connor. With H the orthonormal Walsh-Hadamard transform (WHT), D_k
# diagonal sign matrices, z₀ = x and z_k = H D_(k−1) z_(k−1):
#
#     y = 0;  for k < density:  y = D_k H (y + z_(k+2) ⊙ W_k[z_(k+2)])
#
# The z_k are the activations. The output is linear in the weights, y = Φ(x) w.
#
# Weights have shape (density, 2, width): for each layer, those for z ≥ 0 and then those for z < 0.
# With mixing, D_(k−1) W_k is stored instead of W_k, which fuses every sign flip into the load of a
# WHT. For k = 0, y is zero and the signs are arbitrary, so D_density is used.
#
# A scaler standardises short keys. It holds `key_dim` shifts and then `key_dim` factors. That of a
# trained network continues with `value_dim` shifts and `value_dim` factors.


cdef inline void add_switched(
    float* y, const float* z, const float* weights, Py_ssize_t width
) noexcept nogil:
    """Set y += z ⊙ weights[z], for one layer's (2, width) weights."""
    cdef Py_ssize_t i, block
    if width < LANES:
        for i in range(width):
            y[i] += z[i] * weights[i + width * (z[i] < 0)]
        return
    for block in range(width // LANES):
        i = block * LANES
        vstore(y + i, vload(y + i) + vswitch(vload(z + i), weights + i, weights + width + i))


cdef inline void add_switched_adjoint(
    float* weights, const float* z, const float* error, const float* signs, float step,
    Py_ssize_t width,
) noexcept nogil:
    """Set weights[z] += step · z ⊙ error ⊙ signs, for one layer. `signs` may be NULL."""
    cdef Py_ssize_t i, block
    cdef vec activations, deltas, steps = vsplat(step), zero = vsplat(0)
    cdef float delta
    if width < LANES:
        for i in range(width):
            delta = z[i] * error[i] * (signs[i] * step if signs else step)
            weights[i] += 0 if z[i] < 0 else delta
            weights[width + i] += delta if z[i] < 0 else 0
        return
    for block in range(width // LANES):
        i = block * LANES
        activations = vload(z + i)
        deltas = activations * vload(error + i) * (vload(signs + i) * steps if signs else steps)
        vstore(weights + i, vload(weights + i) + vselect(activations, deltas, zero))
        vstore(weights + width + i, vload(weights + width + i) + vselect(activations, zero, deltas))


cdef inline void standardise_key(
    float* out, const float* key, const double* scaler, Py_ssize_t dim
) noexcept nogil:
    """Write `key` (dim,) under `scaler`, followed by a bias of 1, to `out` (dim + 1,)."""
    cdef Py_ssize_t i
    for i in range(dim):
        out[i] = <float>clamp_magnitude((key[i] - scaler[i]) * scaler[dim + i], 1e15)
    out[dim] = 1


@cython.final
cdef class Network:
    """The immutable part of a network: its dimensions and signs. Methods take the weights.

    Args:
        key_dim: Length of a key.
        value_dim: Length of a value.
        width: Length of each WHT, a power of two. Keys and values are zero-padded to it.
        density: Number of layers.
        seed: Seed of the sign matrices.
        mixing: Whether a WHT follows each layer's output.
        has_scaler: Whether keys are standardised and given a bias input.
        wht_nanos: Approximate time of one WHT, in nanoseconds.
    """

    cdef readonly Py_ssize_t key_dim, value_dim, width, density
    cdef readonly Py_ssize_t unit_dim  # length of a unit key, including bias and padding
    cdef readonly Py_ssize_t scaler_size  # length of a trained network's scaler
    cdef readonly bint mixing, has_scaler
    cdef readonly double forward_nanos  # approximate time of one row's forward pass
    cdef readonly cnp.ndarray sign_table
    cdef cnp.ndarray dc_array  # the constant (DC) unit vector
    cdef const float* signs
    cdef const float* dc_vector
    cdef float sqrt_width
    cdef bint is_interleaved  # whether `forward_rows` computes LANES rows together

    def __init__(self, key_dim, value_dim, width, density, seed, mixing, has_scaler, wht_nanos):
        self.key_dim, self.value_dim, self.width, self.density = key_dim, value_dim, width, density
        self.mixing, self.has_scaler = mixing, has_scaler
        self.scaler_size = 2 * (key_dim + value_dim) * has_scaler
        self.unit_dim = min(round_up_to_cache_line(self.key_dim + self.has_scaler), self.width)
        self.sign_table = generate_sign_table(density + 1, width, seed)
        self.signs = get_float_pointer(self.sign_table)
        self.sqrt_width = <float>sqrt(self.width)
        self.forward_nanos = 2.5 * density * wht_nanos
        # With 16 lanes, a single row needs few shuffles, and interleaved ones overflow the L1 cache.
        self.is_interleaved = (
            mixing and LANES <= 8 and MIN_INTERLEAVED_WIDTH <= self.width <= MAX_INTERLEAVED_WIDTH
        )
        self.dc_array = aligned_copy(np.zeros(self.unit_dim))
        if key_dim >= 64:  # the mean of a shorter key carries too much information to discard
            self.dc_array[:key_dim] = 1 / sqrt(key_dim)
        self.dc_vector = get_float_pointer(self.dc_array)

    cdef inline float compute_dc_component(self, const float* unit_key) noexcept nogil:
        """Return the cosine between `unit_key` and the all-ones key; 0 if `key_dim` < 64."""
        return dot(unit_key, self.dc_vector, self.unit_dim)

    def allocate_weights(self):
        """Return aligned zeros of shape (density, 2, width)."""
        weights = aligned_empty(self.density, 2, self.width)
        weights[...] = 0
        return weights

    cdef double normalise_key(
        self, float* out, const float* key, const double* scaler
    ) noexcept nogil:
        """Write the unit key to `out`, zero-padded to `width`, and return the key's norm.

        Unless `scaler` is NULL, the key is first standardised and extended by a bias of 1.
        """
        cdef Py_ssize_t dim = self.key_dim
        if scaler:
            standardise_key(out, key, scaler, dim)
            key, dim = out, dim + 1
        cdef double norm = compute_norm(key, dim)
        scale_vector(out, key, 1 / norm if norm else 0, dim)
        if dim < self.width:
            memset(out + dim, 0, (self.width - dim) * sizeof(float))
        return norm

    cdef void denormalise_output(
        self, float* out, const float* y, double key_norm, const double* scaler
    ) noexcept nogil:
        """Convert the output `y` of a trained network to a value. `scaler` may be NULL."""
        cdef Py_ssize_t i, dim = self.value_dim
        cdef double offset
        if not scaler:
            scale_vector(out, y, key_norm, dim)
            return
        scaler += 2 * self.key_dim
        for i in range(dim):
            offset = y[i] * key_norm / scaler[dim + i] if scaler[dim + i] else 0
            out[i] = <float>clamp_magnitude(scaler[i] + offset, 1e38)

    def normalise_keys(self, cnp.ndarray keys, cnp.ndarray scaler):
        """Return the unit keys (row_count, unit_dim) and the norms (row_count,).

        Args:
            keys: float32, (row_count, key_dim).
            scaler: float64 shifts and factors, or None.
        """
        cdef Py_ssize_t row, row_count = len(keys), dim = self.unit_dim
        cdef cnp.ndarray unit_keys = aligned_empty(row_count, dim), norms = np.empty(row_count)
        cdef float* scratch = allocate_scratch(self.width)
        for row in range(row_count):
            get_double_pointer(norms)[row] = self.normalise_key(
                scratch, get_float_pointer(keys) + row * self.key_dim, get_double_pointer(scaler)
            )
            memcpy(get_float_pointer(unit_keys) + row * dim, scratch, dim * sizeof(float))
        free(scratch)
        return unit_keys, norms

    cdef inline const float* get_fused_signs(self, Py_ssize_t layer) noexcept nogil:
        """Return the signs by which the stored weights of `layer` are multiplied."""
        return self.signs + (layer - 1 if layer else self.density) * self.width

    cdef void forward(
        self, float* y, float* z, bint keep_activations, const float* weights
    ) noexcept nogil:
        """Set y = Φ(z) weights. With NULL `weights`, compute only the activations.

        `z` is a (2, width) buffer whose first row is the input. With `keep_activations`, it is
        (density, width) and receives every layer's activations.
        """
        cdef Py_ssize_t k, width = self.width, row_mask = -1 if keep_activations else 1
        cdef const float* signs = self.signs
        cdef const float* layer_z
        memset(y, 0, width * sizeof(float))
        wht(z, z, signs, width)
        wht(z, z, signs + width, width)
        for k in range(self.density):
            layer_z = z + (k & row_mask) * width
            # Computing the next activations first keeps consecutive WHTs independent.
            if k + 1 < self.density:
                wht(z + (k + 1 & row_mask) * width, layer_z, signs + (k + 2) * width, width)
            if weights:
                self.apply_layer(y, layer_z, weights, k)

    cdef inline Py_ssize_t get_batch_size(self, Py_ssize_t row_count) noexcept nogil:
        """Return how many of `row_count` rows to pass to `forward_rows` at once: LANES or 1."""
        return LANES if self.is_interleaved and row_count >= LANES else 1

    cdef inline Py_ssize_t get_scratch_size(self, Py_ssize_t batch_size) noexcept nogil:
        """Return the floats that `forward_rows` needs as scratch space."""
        return 2 * (get_interleaved_offset(self.width) if batch_size > 1 else self.width)

    cdef void forward_rows(
        self, float* rows, Py_ssize_t row_count, const float* weights, float* scratch
    ) noexcept nogil:
        """Replace each z of `rows` (row_count, width) with Φ(z) weights, for at most one batch."""
        cdef Py_ssize_t k, row, width = self.width, size = get_interleaved_offset(width)
        if row_count < LANES:
            for row in range(row_count):
                memcpy(scratch, rows + row * width, width * sizeof(float))
                self.forward(rows + row * width, scratch, False, weights)
            return
        cdef float* z = scratch + size
        memset(scratch, 0, size * sizeof(float))
        interleave_rows(z, rows, width)
        wht_interleaved(z, self.signs, width)
        for k in range(self.density):
            wht_interleaved(z, self.signs + (k + 1) * width, width)
            wht_switched_interleaved(scratch, z, weights + 2 * k * width, self.get_fused_signs(k), width)
        deinterleave_rows(rows, scratch, width)
        for row in range(LANES):
            self.apply_last_signs(rows + row * width)

    cdef void forward_activations(
        self, float* y, const float* z, const float* weights
    ) noexcept nogil:
        """Set y = Φ weights, for the activations `z` (density, width) that `forward` kept."""
        cdef Py_ssize_t k
        memset(y, 0, self.width * sizeof(float))
        for k in range(self.density):
            self.apply_layer(y, z + k * self.width, weights, k)

    cdef inline void apply_layer(
        self, float* y, const float* z, const float* weights, Py_ssize_t layer
    ) noexcept nogil:
        """Update the output `y` with the activations `z` (width,) of `layer`."""
        cdef Py_ssize_t width = self.width
        weights += 2 * layer * width
        if not self.mixing:
            add_switched(y, z, weights, width)
            return
        wht_switched(y, z, weights, self.get_fused_signs(layer), width)
        if layer + 1 == self.density:
            self.apply_last_signs(y)

    cdef inline void apply_last_signs(self, float* y) noexcept nogil:
        """Multiply `y` by the signs of the last layer, which no further WHT applies."""
        cdef const float* signs = self.signs + (self.density - 1) * self.width
        cdef float scale = self.sqrt_width
        cdef Py_ssize_t i
        for i in range(self.width):
            y[i] *= signs[i] * scale

    cdef void backward(
        self, float* weights, float* error, const float* errors, const float* z, float step
    ) noexcept nogil:
        """Set weights += step · Φᵀ error, for activations `z` (density, width). Alters `error`.

        `errors` is the output of `propagate_error`, or NULL.
        """
        cdef Py_ssize_t k, width = self.width
        cdef const float* signs = NULL
        cdef const float* layer_error = error
        if self.mixing:
            step *= self.sqrt_width
        for k in range(self.density - 1, -1, -1):
            if self.mixing:
                signs = self.get_fused_signs(k)
                if errors:
                    layer_error = errors + k * width
                else:
                    wht(error, error, self.signs + k * width, width)
            add_switched_adjoint(weights + 2 * k * width, z + k * width, layer_error, signs, step, width)

    cdef double propagate_error(
        self, float* errors, const float* error, const float* z, float* scratch
    ) noexcept nogil:
        """Write each layer's error to `errors` (density, width), and return ‖Φᵀ error‖².

        `z` has the activations, (density, width), and `scratch` is (width,).
        """
        cdef Py_ssize_t i, k, width = self.width
        cdef double energy = 0
        for k in range(self.density - 1, -1, -1):
            if self.mixing:
                wht(errors + k * width, error, self.signs + k * width, width)
                error = errors + k * width
            for i in range(width):
                scratch[i] = z[k * width + i] * error[i]
            energy += dot(scratch, scratch, width)
        return energy
