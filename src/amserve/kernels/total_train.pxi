# Online training by least mean squares (Widrow and Hoff, 1960, "Adaptive switching circuits"), with
# a fixed step or the normalised step ‖e‖² / ‖Φᵀe‖². Rows are applied one at a time and in order, so
# the result is independent of how they are split into calls.

# Bound on ‖value‖ / ‖key‖ that keeps the weights well inside the range of float32.
cdef double MAX_GAIN = 1e15
# Bound on the fraction of its error that a fixed step removes. Above 2, the error grows.
cdef double MAX_FIXED_STEP = 4
# An error this many times the largest target indicates divergence.
cdef double DIVERGENCE_RATIO = 100
cdef double MAX_STEP_HALVINGS = 3
# The scaler tracks each of the first rows, when there are few learnt weights to invalidate.
cdef double WARMUP_ROWS = 32
# Rows between two checks for a column whose recent range is far below its standard deviation.
cdef int64_t DRIFT_WINDOW_ROWS = 2048


cdef enum StepOutcome:
    SKIPPED, UPDATED, SCALER_CHANGED, GAIN_EXCEEDED, DIVERGED


# The header of the float64 `statistics` array, which snapshots store as "tally". Two blocks with
# the layout of the scaler follow: the columns' means and variances, then their minima and maxima
# in the current drift window.
cdef struct Statistics:
    double row_count, mean_norm_exponent, max_gain, halving_count, overshoot_sum, squared_error_sum


cdef struct Trainer:
    float* weights
    double* scaler  # NULL if the network has none
    Statistics* statistics
    float* scratch  # (2 · density + 2, width)
    double rate
    bint normalised


def get_statistics_size(Network network):
    """Return the length of the `statistics` array for `network`."""
    return sizeof(Statistics) // sizeof(double) + 2 * network.scaler_size


cdef bint update_scaler(
    double* scaler, double* mean, double* minimum, double row_count, const float* x, Py_ssize_t dim
) noexcept nogil:
    """Add row `x` to the column statistics, and return whether a factor of `scaler` changed.

    `dim` variances follow `mean`, and `dim` maxima follow `minimum`. The moments use Welford's
    update (1962, "Note on a method for calculating corrected sums of squares and products").
    Changing the scaler invalidates the weights, so it follows the moments with hysteresis.
    """
    cdef double* variance = mean + dim
    cdef double* maximum = minimum + dim
    cdef double deviation, extent, std
    cdef int64_t phase = <int64_t>row_count % DRIFT_WINDOW_ROWS
    cdef bint in_tolerance, changed = False
    cdef Py_ssize_t i
    for i in range(dim):
        deviation = x[i] - mean[i]
        if row_count > WARMUP_ROWS and 0 < variance[i] * row_count < deviation * deviation:
            deviation = copysign(sqrt(variance[i] * row_count), deviation)  # clip an outlier
        mean[i] += deviation / row_count
        variance[i] += (deviation * (deviation - deviation / row_count) - variance[i]) / row_count
        minimum[i] = x[i] if phase == 1 else min(minimum[i], <double>x[i])
        maximum[i] = x[i] if phase == 1 else max(maximum[i], <double>x[i])
        extent = maximum[i] - minimum[i]
        if phase == 0 and 0 < 16 * extent * extent < variance[i]:  # stale rows dominate: reset
            mean[i], variance[i] = minimum[i] + extent / 2, extent * extent / 16
        std = sqrt(max(variance[i], 0.0))
        in_tolerance = 0.5 < std * scaler[dim + i] < 2 and fabs(mean[i] - scaler[i]) < std
        if not std:
            scaler[i] = mean[i]
        elif not (in_tolerance and row_count > WARMUP_ROWS):
            scaler[i], scaler[dim + i] = mean[i], 1 / std
            changed = True
    return changed


cdef double update_damping(Statistics* statistics, double key_norm) noexcept nogil:
    """Track the typical key norm, and return a step factor that is below 1 for far shorter keys.

    A full normalised step for such a key would overwrite what other rows have taught.
    """
    cdef int exponent
    cdef double window = min(statistics.row_count, <double>MAX_SAMPLING_INTERVAL)
    frexp(key_norm, &exponent)
    statistics.mean_norm_exponent += (exponent - statistics.mean_norm_exponent) / window
    cdef double ratio = ldexp(key_norm, 3 - <int>statistics.mean_norm_exponent)
    return min(ratio * ratio, 1.0)


cdef double update_annealing(
    Network network, Statistics* statistics, double rate, const float* error, const float* target,
    double error_norm,
) noexcept nogil:
    """Adapt the step schedule, and return a step factor that is below 1 in the steady state.

    In the steady state, a step size μ makes outputs overshoot their targets by μ/2 of the squared
    error. A network that is still converging undershoots.
    """
    cdef Py_ssize_t period = 2 * network.density * network.width // network.value_dim
    cdef double step_size = ldexp(rate, -<int>statistics.halving_count), expected
    statistics.overshoot_sum += error_norm * error_norm - dot(target, error, network.value_dim)
    statistics.squared_error_sum += error_norm * error_norm
    if <int64_t>statistics.row_count % min(max(period, 256), 2048) == 0:
        expected = step_size / 2 * statistics.squared_error_sum
        if fabs(statistics.overshoot_sum) > 8 * expected:  # concept drift
            statistics.halving_count = 0
        elif 0.6 * expected < statistics.overshoot_sum < 3 * expected:
            statistics.halving_count = min(statistics.halving_count + 1, MAX_STEP_HALVINGS)
        elif not 0 < statistics.overshoot_sum < 3 * expected:
            statistics.halving_count = max(statistics.halving_count - 1, 0.0)
        statistics.overshoot_sum = statistics.squared_error_sum = 0
    return step_size / rate


cdef StepOutcome train_row(
    Network network, const Trainer* trainer, const float* key, const float* value, double row_weight
) noexcept nogil:
    """Apply one step. A failed step changes no weight, but does change scaler and statistics."""
    cdef Py_ssize_t i, width = network.width, dim = network.value_dim, offset = 2 * network.key_dim
    cdef Statistics* statistics = trainer.statistics
    cdef double* scaler = trainer.scaler
    cdef double* means = <double*>(statistics + 1)
    cdef double* minima = means + network.scaler_size
    cdef float* error = trainer.scratch
    cdef float* target = error + width
    cdef float* z = target + width
    cdef float* errors = z + network.density * width if trainer.normalised else NULL
    cdef double step = trainer.rate * row_weight, limit
    cdef double key_norm = 0 if scaler else network.normalise_key(z, key, NULL)
    cdef StepOutcome outcome = UPDATED
    if step == 0 or not (scaler or key_norm):
        return SKIPPED
    statistics.row_count += 1
    if scaler:
        if update_scaler(scaler, means, minima, statistics.row_count, key, network.key_dim):
            outcome = SCALER_CHANGED
        key_norm = network.normalise_key(z, key, scaler)
        scaler, limit = scaler + offset, 2 * sqrt(statistics.row_count) + 4 * key_norm
        update_scaler(scaler, means + offset, minima + offset, statistics.row_count, value, dim)
        for i in range(dim):
            target[i] = <float>clamp_magnitude((value[i] - scaler[i]) * scaler[dim + i], limit)
        value = target

    # The network is positively homogeneous, so it learns value / key_norm at the unit key.
    cdef double gain = compute_norm(value, dim) / key_norm
    if gain > MAX_GAIN:
        return GAIN_EXCEEDED
    statistics.max_gain = max(statistics.max_gain, gain)
    network.forward(error, z, True, trainer.weights)
    scale_vector(target, value, 1 / key_norm, dim)
    for i in range(dim):
        error[i] = target[i] - error[i]
    memset(error + dim, 0, (width - dim) * sizeof(float))
    cdef double error_norm = compute_norm(error, dim)
    if trainer.normalised:
        step *= update_annealing(network, statistics, trainer.rate, error, target, error_norm)
        # The cap stops a large `row_weight` from overshooting the target.
        step = min(step, max(trainer.rate, 1.0)) * update_damping(statistics, key_norm)
        if error_norm == 0:
            return outcome
        scale_vector(error, error, 1 / error_norm, dim)
        limit = 1e-3 * network.density / width
        step *= error_norm / max(network.propagate_error(errors, error, z, target), limit)
    else:
        step *= key_norm * key_norm / network.density
        limit = DIVERGENCE_RATIO * statistics.max_gain
        if step * network.density > MAX_FIXED_STEP * width or error_norm > limit:
            return DIVERGED
    network.backward(trainer.weights, error, errors, z, <float>step)
    return outcome


def train_rows(
    Network network, cnp.ndarray weights, cnp.ndarray scaler, cnp.ndarray statistics,
    cnp.ndarray sample, Py_ssize_t sample_capacity, cnp.ndarray keys, cnp.ndarray values,
    cnp.ndarray row_weights, double rate, bint normalised,
):
    """Apply one step for each row, and maintain a reservoir sample of the keys.

    Args:
        network: The network to train.
        weights: Aligned float32, (density, 2, width). Updated in place.
        scaler: float64, (scaler_size,), or None. Updated in place.
        statistics: float64, (get_statistics_size(network),). Updated in place.
        sample: The reference sample, float32, (sample_count, key_dim). Copied on write.
        sample_capacity: Maximum number of rows in the sample, which may be 0.
        keys: float32, (row_count, key_dim).
        values: float32, (row_count, value_dim).
        row_weights: Factors on `rate`, float32, (row_count,), or None.
        rate: Step size.
        normalised: Whether the step is normalised instead of fixed.

    Returns:
        A new sample if it or the keys' scaler changed, and otherwise `sample` itself.

    Raises:
        OverflowError: With the arguments (row, diverged). If `diverged` is false, the row's gain
            exceeds `MAX_GAIN`.
    """
    cdef Py_ssize_t row, index, dim = network.key_dim, row_count = len(keys), count = len(sample)
    cdef float* reservoir = get_float_pointer(sample)
    cdef const float* key = get_float_pointer(keys)
    cdef const float* value = get_float_pointer(values)
    cdef const float* factors = get_float_pointer(row_weights)
    cdef StepOutcome outcome
    cdef cnp.ndarray new_sample = None
    cdef Trainer trainer = Trainer(
        get_float_pointer(weights), get_double_pointer(scaler),
        <Statistics*>get_double_pointer(statistics),
        allocate_scratch((2 * network.density + 2) * network.width), rate, normalised,
    )
    try:
        with nogil:
            for row in range(row_count):
                if row:
                    key, value = key + dim, value + network.value_dim
                outcome = train_row(network, &trainer, key, value, factors[row] if factors else 1)
                if outcome == SKIPPED:
                    continue
                if outcome >= GAIN_EXCEEDED:
                    with gil:
                        raise OverflowError(row, outcome == DIVERGED)
                if not sample_capacity:
                    continue
                index = choose_reservoir_index(
                    reservoir, count, sample_capacity, key, dim, trainer.statistics.row_count
                )
                if (outcome == SCALER_CHANGED or index >= 0) and new_sample is None:
                    with gil:
                        new_sample = np.empty((min(sample_capacity, count + row_count), dim), "f4")
                        new_sample[:count] = sample
                        reservoir = get_float_pointer(new_sample)
                if index >= 0:
                    memcpy(reservoir + index * dim, key, dim * sizeof(float))
                    count = max(count, index + 1)
    finally:
        free(trainer.scratch)
    return sample if new_sample is None else new_sample[:count]
