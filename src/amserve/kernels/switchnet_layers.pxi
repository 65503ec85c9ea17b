# Layers of Sean O'Connor's Switch Net (block=1) and Switch Net 4 (block=4). With z₀ the projected
# key plus fixed offsets, H the WHT and D_k a diagonal of random signs:
#
#     z_(k+1) = H D_k switch_k(z_k),   switch(z)[i ^ r] += z[i] · W[i, r, z[i] < 0]  for r < block
#
# The outputs are a prefix of z_depth. Weights have shape (depth, width / 16, block, 2, 16): a tile
# holds all weights of 16 units, so a layer reads memory sequentially.
#
# Updates use AdaGrad (Duchi, Hazan and Singer, 2011, "Adaptive Subgradient Methods for Online
# Learning and Stochastic Optimization"), with one slowly decaying accumulator for each unit.

cdef enum:
    TILE = 16  # units in a tile

cdef double OFFSET_STD = 0.5  # of the fixed offsets that replace biases
# The last layer is initialised to zero, and so is the backward gain of all other layers.
cdef double MIN_BACKWARD_GAIN = 0.02
cdef double MIN_INPUT_POWER = 0.25
cdef double OUTPUT_RATE = 0.5
cdef double HIDDEN_RATE = 0.35  # root sum of squares over the hidden layers
cdef float ACCUMULATOR_DECAY = 1 - 1.0 / (1 << 18)  # keeps step sizes from converging to zero


cdef struct StepLimits:
    double rate
    # The largest fraction of the error that one step may remove through the last layer, and
    # through all hidden layers together.
    double output_fraction, hidden_fraction


cdef inline inlined apply_switches(
    float* out, const float* inputs, const float* weights, Py_ssize_t width, int block
) noexcept nogil:
    """Write switch(inputs[:width]) to `out`, which may be `inputs`."""
    cdef Py_ssize_t tile, part, i
    cdef const float* w
    cdef vec z, y
    for tile in range(width // TILE):
        for part in range(TILE // LANES):
            i, w = tile * TILE + part * LANES, weights + tile * block * 2 * TILE + part * LANES
            z = vload(inputs + i)
            y = vswitch(z, w, w + TILE)
            if block == 4:
                y += vpartner(vswitch(z, w + 2 * TILE, w + 3 * TILE), 1)
                y += vpartner(
                    vswitch(z, w + 4 * TILE, w + 5 * TILE)
                    + vpartner(vswitch(z, w + 6 * TILE, w + 7 * TILE), 1),
                    2,
                )
            vstore(out + i, y)


cdef inline vec update_weights(float* weights, vec z, vec step, vec error) noexcept nogil:
    """Add step · error to the weights that the signs of `z` select. Return old weights · error."""
    cdef vec if_positive = vload(weights), if_negative = vload(weights + TILE)
    cdef vec old = vselect(z, if_positive, if_negative)
    cdef vec new = old + step * error
    vstore(weights, vselect(z, new, if_positive))
    vstore(weights + TILE, vselect(z, if_negative, new))
    return old * error


cdef inline inlined backpropagate_switches(
    float* errors, const float* inputs, float* weights, float* accumulators, const float* signs,
    double rate, double max_step, Py_ssize_t width, int block,
) noexcept nogil:
    """Update one layer's `weights`, and replace errors[:width] with the errors of its `inputs`.

    A unit's step size is min(rate / √accumulator, max_step).
    """
    cdef Py_ssize_t tile, part, i
    cdef float* w
    cdef vec z, step, error, squared, input_error
    cdef vec sqrt_width = vsplat(<float>sqrt(width)), decay = vsplat(ACCUMULATOR_DECAY)
    cdef vec inverse_rate = vsplat(<float>(1 / rate)), min_divisor = vsplat(<float>(1 / max_step))
    for tile in range(width // TILE):
        for part in range(TILE // LANES):
            i, w = tile * TILE + part * LANES, weights + tile * block * 2 * TILE + part * LANES
            z = vload(inputs + i)
            error = vload(errors + i) * (vload(signs + i) * sqrt_width)
            squared = error * error
            if block == 4:
                squared += vpartner(squared, 1)
                squared += vpartner(squared, 2)
            squared = vload(accumulators + i) * decay + squared * (z * z)
            vstore(accumulators + i, squared)
            step = z / vmax(vsqrt(squared) * inverse_rate, min_divisor)
            input_error = update_weights(w, z, step, error)
            if block == 4:
                input_error += update_weights(w + 2 * TILE, z, step, vpartner(error, 1))
                input_error += update_weights(w + 4 * TILE, z, step, vpartner(error, 2))
                input_error += update_weights(w + 6 * TILE, z, step, vpartner(error, 3))
            vstore(errors + i, input_error)


@cython.final
cdef class Layers:
    """The untrained part of a network: its sizes, sign flips and offsets.

    Args:
        key_dim: Length of a key.
        width: Units in each layer, a power of two of at least 16.
        depth: Number of layers.
        block: Units that one switch mixes, 1 or 4.
        seed: Seed of the sign flips and offsets.
    """

    cdef readonly Py_ssize_t width
    cdef readonly cnp.ndarray constants  # owns the memory behind the pointers
    cdef Py_ssize_t key_dim, padded_dim, depth, block, layer_size
    cdef const float* projection  # (2, padded_dim)
    cdef const float* offsets  # (width,)
    cdef const float* signs  # (depth, width)

    def __init__(self, key_dim, width, depth, block, seed):
        self.key_dim, self.width, self.depth, self.block = key_dim, width, depth, block
        self.padded_dim = max(width, 1 << (key_dim - 1).bit_length())
        self.layer_size = 2 * block * width
        projection = generate_sign_table(2, self.padded_dim, seed)
        projection[1] *= np.float32(sqrt(self.padded_dim))  # a unit key gives unit-variance inputs
        table = generate_sign_table(1 + depth, width, seed, projection.size)  # offsets, then signs
        wht(get_float_pointer(table), get_float_pointer(table), NULL, width)
        table[0] *= np.float32(OFFSET_STD * sqrt(width))
        self.constants = aligned_empty(projection.size + table.size)
        np.concatenate([projection, table], axis=None, out=self.constants)
        self.projection = get_float_pointer(self.constants)
        self.offsets = self.projection + 2 * self.padded_dim
        self.signs = self.offsets + self.width

    def create_weights(self):
        """Return initial weights: the identity in hidden layers, and zero in the last."""
        weights = np.zeros((self.depth, self.width // TILE, self.block, 2, TILE), np.float32)
        weights[: self.depth - 1, :, 0] = 1
        return weights

    cdef float* forward(
        self, float* z, const float* scaled_key, const float* weights, bint keep_inputs
    ) noexcept nogil:
        """Return a pointer into `z` to the (width,) outputs for scaled_key[:key_dim].

        `z` has padded_dim floats. With `keep_inputs` it has depth · width more, and receives the
        inputs of every layer, then the outputs.
        """
        cdef Py_ssize_t i, layer, width = self.width
        cdef float* out
        project(z, scaled_key, self.projection, self.key_dim, self.padded_dim, 1, 2)
        for i in range(width):
            z[i] += self.offsets[i]
        for layer in range(self.depth):
            out = z + width * keep_inputs
            if self.block == 4:  # a literal `block` specialises the inlined loop
                apply_switches(out, z, weights + layer * self.layer_size, width, 4)
            else:
                apply_switches(out, z, weights + layer * self.layer_size, width, 1)
            wht(out, out, self.signs + layer * width, width)
            z = out
        return z

    cdef void backward(
        self, float* weights, float* accumulators, float* z, StepLimits limits
    ) noexcept nogil:
        """Update every layer. `z` is as `forward` left it, with errors in place of the outputs.

        A layer's maximum step is inversely proportional to the power of its inputs and the gain of
        the later layers. This enforces `limits` whatever the magnitude of the weights.
        """
        cdef Py_ssize_t layer, n = self.width, hidden_count = self.depth - 1
        cdef float* errors = z + self.depth * n
        cdef float* w
        cdef const float* inputs
        cdef const float* signs
        cdef double output_energy = dot(errors, errors, n), gain = 1, power, max_step
        cdef double rate = limits.rate * OUTPUT_RATE, fraction = limits.output_fraction
        accumulators += self.depth * n
        for layer in range(hidden_count, -1, -1):
            inputs, signs = z + layer * n, self.signs + layer * n
            w, accumulators = weights + layer * self.layer_size, accumulators - n
            if layer < hidden_count:
                rate = limits.rate * HIDDEN_RATE / sqrt(hidden_count)
                fraction = limits.hidden_fraction / hidden_count
                gain = dot(errors, errors, n) / output_energy
            power = dot(inputs, inputs, n) / n
            if not (gain < 1e10 and power < 1e10):  # keeps the updates finite
                return
            max_step = fraction / (
                self.block * max(gain, MIN_BACKWARD_GAIN) * max(power, MIN_INPUT_POWER)
            )
            wht(errors, errors, NULL, n)
            if self.block == 4:
                backpropagate_switches(errors, inputs, w, accumulators, signs, rate, max_step, n, 4)
            else:
                backpropagate_switches(errors, inputs, w, accumulators, signs, rate, max_step, n, 1)
