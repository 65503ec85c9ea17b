# Online training, one row at a time. The result is independent of how rows are split into calls.

# An error is clipped to this multiple of the recent mean (Huber's loss), so that one row which the
# network cannot fit does not undo the others. The mean still doubles in 22 rows after a shift.
cdef double MAX_ERROR_RATIO = 2
cdef double REDESCENT_RATIO = 8  # of an error to that limit, beyond which its step falls as 1/error
cdef double ERROR_WINDOW = 32  # rows in that mean
cdef double MIN_ERROR_LIMIT = 0.01  # lets a network that fits exactly follow a shift promptly
cdef double MIN_LOSS = 1e-12  # a smaller loss skips the backward pass
# A classifier's gradient below this norm is applied at this norm, with a probability that keeps its
# expectation. Most rows then skip the backward pass.
cdef double MIN_GRADIENT_NORM = 0.125
cdef double SURPRISE_PROBABILITY = 0.1  # of the true label
cdef int64_t UNSAMPLED_ROWS = 4096  # the first rows, from which nothing is skipped
cdef double PROTOTYPE_RATE = 1.0 / 16  # fraction of the later rows that reach the prototypes
cdef double ROW_WEIGHT_WINDOW = 1024  # rows in the moving average of the row weights
cdef double MAX_RELATIVE_WEIGHT = 100  # in multiples of that average
cdef double MAX_CUE_POWER = 6  # mean square of a scaled cue above which its confidence falls


cdef void apply_softmax(float* x, const char* mask, Py_ssize_t length) noexcept nogil:
    """Replace logits x[:length] with probabilities, which are 0 where `mask` is 0."""
    cdef Py_ssize_t i
    cdef float max_logit = -3e38, total = 0
    for i in range(length):
        max_logit = max(max_logit, x[i] if mask[i] else max_logit)
    for i in range(length):
        x[i] = compute_exp(min(x[i] - max_logit, <float>0)) * mask[i]
    for i in range(length):
        total += x[i]
    total = 1 / max(total, <float>1)
    for i in range(length):
        x[i] *= total


cdef inline double draw_uniform(uint64_t row_number) noexcept nogil:
    """Return a hash of `row_number` in [0, 1)."""
    cdef uint64_t bits = row_number * 0x9E3779B97F4A7C15ULL
    return ((bits ^ bits >> 32) * 0x9E3779B97F4A7C15ULL >> 32) / 4294967296.0


cdef inline void zero_overflows(float* x, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(length):
        x[i] = x[i] if fabs(x[i]) < 1e30 else 0


@cython.final
cdef class Model:
    """The trainable state of a channel. Call `set_scalers` before use.

    Args:
        layers: The untrained part of the network.
        value_dim: Length of a value, or 0 for a classifier.
        rate: Multiplier of the learning rates.
    """

    cdef readonly Layers layers
    cdef readonly cnp.ndarray weights  # (depth, width / 16, block, 2, 16) float32
    cdef readonly cnp.ndarray accumulators  # (depth, width) float32 AdaGrad sums
    # The label code of each output unit, or -1 if it never had one; then a last -1. (width + 1,)
    cdef readonly cnp.ndarray label_codes
    cdef readonly cnp.ndarray seen_labels  # (width,) bool: whether a unit's label is trained
    cdef readonly object key_scaler, value_scaler
    cdef public Py_ssize_t output_count  # value_dim, or the highest unit with a code plus one
    cdef public int64_t row_count
    cdef public double mean_row_weight, mean_error
    cdef Py_ssize_t value_dim
    cdef double rate, key_limit
    cdef const double* key_centre
    cdef const double* key_gain
    cdef const double* value_centre
    cdef const double* value_gain

    def __init__(self, Layers layers, value_dim, rate):
        self.layers, self.rate, self.mean_error = layers, rate, 1
        self.value_dim = self.output_count = value_dim
        self.weights = aligned_copy(layers.create_weights())
        self.accumulators = aligned_copy(np.zeros((layers.depth, layers.width), np.float32))
        self.seen_labels = np.zeros(0 if value_dim else layers.width, np.bool_)
        self.label_codes = np.full(len(self.seen_labels) + 1, -1, np.int64)

    def set_scalers(self, key_scaler, value_scaler):
        """Use these instances of `learning.scaling.KeyScaler`."""
        self.key_scaler, self.value_scaler = key_scaler, value_scaler
        self.key_centre = get_double_pointer(key_scaler.centre)
        self.key_gain, self.key_limit = get_double_pointer(key_scaler.gain), key_scaler.limit
        self.value_centre = get_double_pointer(value_scaler.centre)
        self.value_gain = get_double_pointer(value_scaler.gain)

    def copy(self):
        """Return a copy that shares only the immutable `layers` and scalers."""
        cdef Model clone = Model.__new__(Model)
        clone.layers, clone.value_dim, clone.rate = self.layers, self.value_dim, self.rate
        clone.weights = aligned_copy(self.weights)
        clone.accumulators = aligned_copy(self.accumulators)
        clone.seen_labels, clone.label_codes = self.seen_labels.copy(), self.label_codes.copy()
        clone.output_count, clone.row_count = self.output_count, self.row_count
        clone.mean_row_weight, clone.mean_error = self.mean_row_weight, self.mean_error
        clone.set_scalers(self.key_scaler, self.value_scaler)
        return clone

    cdef inline double scale_row(self, float* out, const float* key) noexcept nogil:
        """Write the scaled key to `out`, and return its mean square."""
        return scale_key(
            out, key, self.key_centre, self.key_gain, self.key_limit, self.layers.key_dim
        )

    def train_rows(
        self, cnp.ndarray keys, cnp.ndarray targets, cnp.ndarray weights, cnp.ndarray factors,
        cnp.ndarray calibration,
    ):
        """Take one gradient step for each row.

        Args:
            keys: (n, key_dim) float32.
            targets: (n,) int64 label codes below the width, or (n, value_dim) float32 values.
            weights: (n,) float32 positive row weights, or None for equal weights.
            factors: (n,) float32 result of the outlier guard.
            calibration: The state of a `ProbabilityCalibrator`, which learns from the square root
                of the softmax before each step.

        Returns:
            The indices of the rows for the prototypes, or None for all. They are the first rows,
            those with a surprising label, and a sample of the rest.
        """
        cdef const float* key = get_float_pointer(keys)
        cdef const float* values = get_float_pointer(targets)
        cdef const int64_t* labels = get_index_pointer(targets)
        cdef const float* row_weights = get_float_pointer(weights)
        cdef const float* guard_factors = get_float_pointer(factors)
        cdef double* calibrator = get_double_pointer(calibration)
        cdef float* parameters = get_float_pointer(self.weights)
        cdef float* accumulators = get_float_pointer(self.accumulators)
        cdef cnp.npy_intp row, i, selected_count = 0, row_count = keys.shape[0]
        cdef cnp.ndarray selected = cnp.PyArray_EMPTY(1, &row_count, cnp.NPY_INT64, 0)
        cdef int64_t* selected_rows = get_index_pointer(selected)
        cdef Py_ssize_t width = self.layers.width, z_size = self.layers.depth * width, unit
        cdef Py_ssize_t stride = round_up_to_cache_line(max(self.layers.key_dim, 5 * width + 4))
        cdef float* scaled = allocate_scratch(stride + self.layers.padded_dim + z_size)
        cdef float* z = scaled + stride
        cdef float* y
        cdef double loss, importance, factor, draw
        cdef bint is_selected
        with nogil:
            for row in range(row_count):
                self.row_count += 1
                draw = draw_uniform(self.row_count) if self.row_count > UNSAMPLED_ROWS else -1
                is_selected, factor = draw < PROTOTYPE_RATE, guard_factors[row]
                self.scale_row(scaled, key + row * self.layers.key_dim)
                y = self.layers.forward(z, scaled, parameters, True)
                if self.value_dim:
                    loss = self.compute_value_errors(y, values + row * self.value_dim, factor)
                else:
                    unit = self.register_label(labels[row])
                    loss = self.compute_label_errors(y, unit, calibrator, scaled)
                    is_selected |= y[unit] > 1 - SURPRISE_PROBABILITY
                    if draw >= 0 and loss < MIN_GRADIENT_NORM * MIN_GRADIENT_NORM:
                        importance = sqrt(loss) / MIN_GRADIENT_NORM
                        factor = factor / importance if draw < importance else 0
                selected_rows[selected_count] = row
                selected_count += is_selected
                importance = self.normalise_row_weight(row_weights[row] if row_weights else 1)
                factor *= importance
                if loss * factor * factor > MIN_LOSS:
                    for i in range(self.output_count):
                        y[i] *= <float>factor
                    memset(y + self.output_count, 0, (width - self.output_count) * sizeof(float))
                    self.layers.backward(parameters, accumulators, z, self.get_limits(importance))
        free(scaled)
        return None if selected_count == row_count else selected[:selected_count]

    cdef Py_ssize_t register_label(self, int64_t code) noexcept nogil:
        """Return the output unit of the label `code`. A new label avoids those of dropped ones."""
        cdef char* seen = cnp.PyArray_BYTES(self.seen_labels)
        cdef int64_t* codes = <int64_t*>cnp.PyArray_DATA(self.label_codes)
        cdef Py_ssize_t i, unit = code
        if seen[code] and codes[code] == code:
            return code
        for i in range(self.output_count):
            if seen[i] and codes[i] == code:
                return i
        for i in range(self.layers.width):
            if codes[unit] >= 0 and (codes[i] < 0 or (seen[unit] and not seen[i])):
                unit = i
        seen[unit], codes[unit], self.output_count = True, code, max(self.output_count, unit + 1)
        return unit

    cdef double compute_label_errors(
        self, float* y, Py_ssize_t unit, double* calibrator, float* work
    ) noexcept nogil:
        """Replace logits `y` with the negative cross-entropy gradient. Return its squared norm."""
        cdef Py_ssize_t i, count = self.output_count
        cdef const char* seen = cnp.PyArray_BYTES(self.seen_labels)
        zero_overflows(y, count)
        apply_softmax(y, seen, count)
        for i in range(count):
            work[i], y[i] = sqrt(y[i]), (i == unit) - y[i]
        fit_row(calibrator, work + count, work, seen, count, 0, unit)
        return dot(y, y, count)

    cdef double compute_value_errors(
        self, float* y, const float* value, double factor
    ) noexcept nogil:
        """Replace outputs `y` with clipped residuals of the scaled `value`.

        Returns their mean square, whose root enters `mean_error` with the weight `factor`.
        """
        cdef Py_ssize_t i, count = self.value_dim
        cdef double target
        zero_overflows(y, count)
        for i in range(count):
            target = (value[i] - self.value_centre[i]) * self.value_gain[i]
            y[i] = <float>max(min(target - y[i], 1e15), -1e15)
        cdef double error = sqrt(dot(y, y, count) / count)
        cdef double limit = MAX_ERROR_RATIO * self.mean_error + MIN_ERROR_LIMIT
        if error > limit:
            for i in range(count):
                y[i] *= <float>(limit / error * min(REDESCENT_RATIO * limit / error, 1.0))
            error = limit
        self.mean_error += (error - self.mean_error) * factor / ERROR_WINDOW
        return error * error

    cdef double normalise_row_weight(self, double weight) noexcept nogil:
        """Update `mean_row_weight`, and return `weight` relative to it, which is scale-free."""
        cdef double window = min(<double>self.row_count, ROW_WEIGHT_WINDOW)
        if self.row_count > 1:
            weight = min(weight, MAX_RELATIVE_WEIGHT * self.mean_row_weight)
        self.mean_row_weight += (weight - self.mean_row_weight) / window
        return weight / self.mean_row_weight

    cdef inline StepLimits get_limits(self, double importance) noexcept nogil:
        cdef double scale = min(self.rate, 1.0) / max(importance, 1.0)
        if not self.value_dim:  # a probability changes much less than its logit
            return StepLimits(self.rate, 6 * scale, 6 * scale)
        return StepLimits(self.rate, 0.3 * scale, 0.5 * scale)

    def predict_rows(
        self, cnp.ndarray cues, cnp.ndarray outputs, cnp.ndarray confidences, Py_ssize_t start,
        Py_ssize_t stop,
    ):
        """Run the forward pass for each row in [start, stop).

        Args:
            cues: (n, key_dim) float32.
            outputs: (n, output_count) float32 output of values or label probabilities.
            confidences: (n,) float64 output in [0, 1], which falls for a cue out of range.
            start: First row.
            stop: One past the last row.
        """
        cdef const float* cue_data = get_float_pointer(cues)
        cdef const float* parameters = get_float_pointer(self.weights)
        cdef double* scores = get_double_pointer(confidences)
        cdef float* out = get_float_pointer(outputs)
        cdef Py_ssize_t row, i, count = self.output_count
        cdef Py_ssize_t stride = round_up_to_cache_line(self.layers.key_dim)
        cdef float* scaled = allocate_scratch(stride + self.layers.padded_dim)
        cdef float* y
        cdef double power, value
        with nogil:
            for row in range(start, stop):
                power = self.scale_row(scaled, cue_data + row * self.layers.key_dim)
                scores[row] = MAX_CUE_POWER / max(power, MAX_CUE_POWER) if self.row_count else 0
                y = self.layers.forward(scaled + stride, scaled, parameters, False)
                zero_overflows(y, count)
                if self.value_dim:
                    for i in range(count):
                        value = self.value_centre[i] + y[i] / self.value_gain[i]
                        y[i] = <float>max(min(value, 1e38), -1e38)
                elif count:
                    apply_softmax(y, cnp.PyArray_BYTES(self.seen_labels), count)
                memcpy(out + row * count, y, count * sizeof(float))
        free(scaled)
