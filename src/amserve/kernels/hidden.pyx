"""Per-row loops of `elm`: the hidden layer, SGD steps, top-k ranking and neighbour search.

Arrays are C-contiguous, with the dtypes in `hidden.pyi`. A function with `start` and `stop`
processes that range of rows, for `run_in_parallel`.
"""

cimport numpy as cnp
from libc.math cimport NAN, copysign, fabs, log, sqrt
from libc.stdint cimport int64_t
from libc.stdlib cimport free

from amserve.kernels.arrays cimport (
    allocate_matrix, get_double_pointer, get_float_pointer, get_index_pointer,
)
from amserve.kernels.simd cimport dot
from amserve.kernels.transform cimport allocate_scratch, project, wht
from amserve.kernels.vectors cimport add_scaled

cnp.import_array()

cdef enum:  # in the order of features.ACTIVATIONS
    RELU, SHIFTED_RELU, SIGN, CRELU, DECOUPLED, BINARY

# 1/2 would equalise the outputs' energies, and amplify the noise of a label with one row too much.
cdef double EQUALISATION_EXPONENT = 0.375
# The outputs have heavier tails than the discriminant assumes, which matters beyond these odds.
cdef double GAUSSIAN_LOG_ODDS = 2.5
cdef double MAX_SCALED = 1e15  # keeps the energy of a scaled key finite
cdef double MAX_LABEL_FACTOR = 32  # beyond it, the output of a label is mostly noise


cdef double scale_key(
    float* out, const float* key, const double* centre, const double* gain, double limit,
    Py_ssize_t dim,
) noexcept nogil:
    """See `hidden.pxd`. Soft clipping starts at `limit` and saturates at 2 · `limit`."""
    cdef double scaled, inverse_sqrt_dim = 1 / sqrt(dim), energy
    cdef Py_ssize_t j
    for j in range(dim):
        out[j] = <float>((key[j] - centre[j]) * gain[j] * inverse_sqrt_dim)
    energy = dot(out, out, dim)
    if not energy < MAX_SCALED * MAX_SCALED / 2:  # rare, and clamping would double the first loop
        for j in range(dim):
            out[j] = min(max(out[j], <float>-MAX_SCALED), <float>MAX_SCALED)
        energy = dot(out, out, dim)
    if energy * dim > limit * limit:
        for j in range(dim):
            scaled = fabs(out[j]) / inverse_sqrt_dim
            if scaled > limit:
                scaled = min(limit + 2 * sqrt(1 + scaled - limit) - 2, 2 * limit)
                out[j] = <float>copysign(scaled * inverse_sqrt_dim, out[j])
    return energy


cdef void apply_activation(
    float* out, const float* gates, const float* values, Py_ssize_t unit_count, int activation,
    float mean, float gain,
) noexcept nogil:
    """Write the features of the pre-activations `gates`, (unit_count,), to `out`.

    CRELU, DECOUPLED and BINARY write (2, unit_count): the sign of a gate selects the half that
    receives the unit's element of `values`.
    """
    cdef Py_ssize_t j
    cdef float shift = activation == SHIFTED_RELU, z, gated
    if activation == RELU or activation == SHIFTED_RELU:
        for j in range(unit_count):
            z = gates[j] - shift
            out[j] = (<float>0.5 * (z + <float>fabs(z)) - mean) * gain
    elif activation == SIGN:
        for j in range(unit_count):
            out[j] = gain if gates[j] >= 0 else -gain
    else:
        for j in range(unit_count):
            z = values[j]
            gated = z if gates[j] >= 0 else 0
            out[j] = gated * gain
            out[unit_count + j] = (z - gated) * gain


cpdef expand_rows(layer, scaler, cnp.ndarray keys, cnp.ndarray out, cnp.ndarray energies,
                  Py_ssize_t start, Py_ssize_t stop):
    """Compute the random features of keys.

    Args:
        layer: The parameter tuple that `RandomFeatures` builds.
        scaler: A `KeyScaler`.
        keys: (rows, dim).
        out: (rows, width). Receives the unit features, the direct links and the constant.
        energies: (rows,). Receives the mean square of each scaled key.
    """
    cdef cnp.ndarray sign_array, bias_array, centre_array, gain_array
    cdef int activation
    cdef Py_ssize_t unit_count, link_count, row, block, j
    cdef float mean, unit_gain, constant
    cdef double limit
    sign_array, bias_array, activation, unit_count, mean, unit_gain, link_count, constant = layer
    centre_array, gain_array, limit = scaler
    cdef Py_ssize_t block_count = sign_array.shape[0], round_count = sign_array.shape[1]
    cdef Py_ssize_t size = sign_array.shape[2], dim = keys.shape[1], width = out.shape[1]
    cdef Py_ssize_t link_offset = unit_count * (2 if activation >= CRELU else 1)
    cdef const float* signs = get_float_pointer(sign_array)
    cdef const float* biases = get_float_pointer(bias_array)
    cdef const double* centre = get_double_pointer(centre_array)
    cdef const double* gain = get_double_pointer(gain_array)
    cdef const float* key_data = get_float_pointer(keys)
    cdef float* features = get_float_pointer(out) + start * width
    cdef double* energy_data = get_double_pointer(energies)
    cdef float* gates = allocate_scratch(2 * block_count * size + dim)
    cdef float* values = gates if activation == CRELU else gates + block_count * size
    cdef float* scaled_key = gates + 2 * block_count * size
    cdef const float* block_signs
    with nogil:
        if activation == BINARY:
            for j in range(unit_count):
                values[j] = 1
        for row in range(start, stop):
            energy_data[row] = scale_key(scaled_key, key_data + row * dim, centre, gain, limit, dim)
            for block in range(block_count):
                block_signs = signs + block * round_count * size
                project(gates + block * size, scaled_key, block_signs, dim, size, 1, 2)
                for j in range(block * size, block * size + size):
                    gates[j] += biases[j]
                if activation == DECOUPLED:
                    wht(values + block * size, gates + block * size, block_signs + 2 * size, size)
                    wht(values + block * size, values + block * size, block_signs + 3 * size, size)
            apply_activation(features, gates, values, unit_count, activation, mean, unit_gain)
            for j in range(link_count):
                features[link_offset + j] = scaled_key[j]
            for j in range(link_offset + link_count, width):
                features[j] = constant
            features += width
        free(gates)


def expand_single_row(layer, scaler, cnp.ndarray keys, Py_ssize_t width):
    """Return the `out` and `energies` of `expand_rows` for `keys`, (1, dim)."""
    cdef cnp.npy_intp row_count = 1
    out = allocate_matrix(row_count, width, cnp.NPY_FLOAT32)
    energies = cnp.PyArray_EMPTY(1, &row_count, cnp.NPY_FLOAT64, 0)
    expand_rows(layer, scaler, keys, out, energies, 0, 1)
    return out, energies


def apply_sgd_steps(cnp.ndarray readout, cnp.ndarray features, cnp.ndarray targets,
                    cnp.ndarray weights, double rate, bint normalised):
    """Apply one least-mean-squares (LMS) step for each row, in order.

    A step that would increase the row's error is shortened to the one that makes it zero.
    Widrow and Hoff (1960), "Adaptive switching circuits".

    Args:
        readout: (outputs, width), updated in place.
        features: (rows, width).
        targets: (rows,) label codes, or (rows, outputs) values.
        weights: (rows,) sample weights, which multiply `rate`.
        rate: The learning rate.
        normalised: Whether to divide each step by the row's squared norm (NLMS).
    """
    cdef Py_ssize_t width = features.shape[1], output_count = readout.shape[0], row, i
    cdef bint has_labels = cnp.PyArray_NDIM(targets) == 1
    cdef const int64_t* labels = get_index_pointer(targets)
    cdef const double* values = get_double_pointer(targets)
    cdef const double* weight_data = get_double_pointer(weights)
    cdef const float* feature_data = get_float_pointer(features)
    cdef const float* x
    cdef float* readout_data = get_float_pointer(readout)
    cdef double energy, step_size, error
    with nogil:
        for row in range(features.shape[0]):
            x = feature_data + row * width
            energy = dot(x, x, width)
            if energy < 1e-20:
                continue
            if normalised:
                step_size = min(rate * weight_data[row], max(rate, 1))
            else:
                step_size = rate * weight_data[row] * energy
                step_size = step_size if step_size <= 2 else 1
            for i in range(output_count):
                error = <double>(labels[row] == i) if has_labels else values[row * output_count + i]
                error -= dot(readout_data + i * width, x, width)
                add_scaled(readout_data + i * width, x, <float>(error * step_size / energy), width)


def rank_outputs(cnp.ndarray outputs, cnp.ndarray mask, cnp.ndarray confidences, Py_ssize_t k,
                 bint normalise=False, cnp.ndarray factors=None):
    """Return the `k` labels with the largest outputs in each row, in descending order.

    Args:
        outputs: (rows, labels).
        mask: (labels,). Only labels that are True are ranked.
        confidences: (rows,). A score is the output, clipped to [-1, 1], times this factor.
        k: The number of results per row.
        normalise: Whether to scale each row of `outputs` to unit norm first.
        factors: (labels,) by which each row of `outputs` is multiplied in place before all that.

    Returns:
        Scores and label codes, each (rows, k), padded with NaN and -1.
    """
    cdef Py_ssize_t label_count = outputs.shape[1], row, i, rank, result_count
    cdef cnp.ndarray scores = allocate_matrix(outputs.shape[0], k, cnp.NPY_FLOAT32)
    cdef cnp.ndarray labels = allocate_matrix(outputs.shape[0], k, cnp.NPY_INT64)
    cdef const char* mask_data = <char*>cnp.PyArray_DATA(mask)
    cdef const double* confidence_data = get_double_pointer(confidences)
    cdef const float* factor_data = get_float_pointer(factors)
    cdef float* row_outputs = get_float_pointer(outputs)
    cdef float* row_scores = get_float_pointer(scores)
    cdef int64_t* row_labels = get_index_pointer(labels)
    cdef double norm = 1, score
    with nogil:
        for row in range(outputs.shape[0]):
            result_count = 0
            if factor_data:
                for i in range(label_count):
                    row_outputs[i] *= factor_data[i]
            if normalise:
                norm = max(sqrt(dot(row_outputs, row_outputs, label_count)), 1e-30)
            for i in range(label_count):
                if not mask_data[i] or (result_count == k and row_outputs[i] <= row_scores[k - 1]):
                    continue
                result_count = min(result_count + 1, k)
                rank = result_count - 1
                while rank and row_scores[rank - 1] < row_outputs[i]:
                    row_scores[rank], row_labels[rank] = row_scores[rank - 1], row_labels[rank - 1]
                    rank -= 1
                row_scores[rank], row_labels[rank] = row_outputs[i], i
            for i in range(result_count):
                score = max(min(row_scores[i] / norm, 1), -1)
                row_scores[i] = <float>(score * confidence_data[row])
            for i in range(result_count, k):
                row_scores[i], row_labels[i] = NAN, -1
            row_outputs += label_count
            row_scores += k
            row_labels += k
    return scores, labels


def compute_label_factors(cnp.ndarray energies, bint assume_equal_priors):
    """Return the factor on each label's least-squares output that corrects its shrinkage.

    A least-squares output is the linear discriminant up to scale and offset (Hastie, Tibshirani
    and Friedman, 2009, "The Elements of Statistical Learning", section 4.3), but that of a rare
    label never reaches 1/2. The factor moves the discriminant's decision threshold to 1/2.

    Args:
        energies: (labels, 2) `PrimalRidgeSolver.energies`, of one-hot targets.
        assume_equal_priors: Whether a label with few rows is new rather than rare. The factors
            then bring the energies of the fitted outputs closer together.

    Returns:
        (labels,) float32.
    """
    cdef cnp.npy_intp i, count = energies.shape[0]
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(1, &count, cnp.NPY_FLOAT32, 0)
    cdef const double* energy = get_double_pointer(energies)
    cdef double total = 1e-300, typical = 0, weight, fit, prior, explained, factor
    cdef double log_odds, variance
    for i in range(count):
        total += energy[2 * i]
        typical += energy[2 * i] * (energy[2 * i] - energy[2 * i + 1])
    for i in range(count):
        weight, fit, factor = energy[2 * i], energy[2 * i] - energy[2 * i + 1], 1
        prior = weight / total
        if assume_equal_priors and fit > 0 and typical > 0:
            factor = (typical / total / fit) ** EQUALISATION_EXPONENT
        elif not assume_equal_priors and 0 < prior < 1:
            explained = min(max((fit / weight - prior) / (1 - prior), 0.0), 1.0)  # R²
            log_odds = log(1 / prior - 1)
            log_odds *= max(fabs(log_odds) / GAUSSIAN_LOG_ODDS, 1.0)
            variance = (1 - explained) * prior * (1 - prior)  # of the residuals
            factor = 0.5 / (prior + explained * (0.5 - prior) + variance * log_odds)
        get_float_pointer(result)[i] = <float>min(factor, MAX_LABEL_FACTOR)
    return result


def convert_energy_to_confidence(cnp.ndarray energies, double max_energy):
    """Replace each element of `energies`, (rows,), with min(1, `max_energy` / element)."""
    cdef double* energy_data = get_double_pointer(energies)
    cdef Py_ssize_t row
    for row in range(energies.shape[0]):
        energy_data[row] = max_energy / max(energy_data[row], max_energy)


def find_nearest_within(cnp.ndarray cues, cnp.ndarray keys, cnp.ndarray gains, double radius,
                        cnp.ndarray out, Py_ssize_t start, Py_ssize_t stop):
    """Find the nearest key within `radius` of each cue, by partial distance search.

    Of keys whose distances differ only by rounding, the last is chosen, unless one equals the cue.
    Most keys exceed the radius within a few columns, so for 4 or more cues that prefix of the
    columns is transposed and vectorised across keys.

    Args:
        cues: (cues, dim).
        keys: (keys, dim).
        gains: (dim,) factors on the difference in each column.
        radius: The exclusive upper bound on the scaled Euclidean distance.
        out: (cues,). Receives a row index of `keys`, or -1.
    """
    cdef Py_ssize_t key_count = keys.shape[0], dim = keys.shape[1], row, i, j
    cdef Py_ssize_t prefix_dim = min(dim, 12 + dim // 32) if stop - start >= 4 else 0
    cdef int64_t* nearest = get_index_pointer(out)
    cdef const float* cue = get_float_pointer(cues) + start * dim
    cdef const float* key_data = get_float_pointer(keys)
    cdef const double* gain_data = get_double_pointer(gains)
    cdef double* prefix_distances = <double*>allocate_scratch((2 + prefix_dim) * key_count)
    cdef float* prefix_columns = <float*>(prefix_distances + key_count)
    cdef double bound, distance, difference, component, gain, tolerance = radius / 1000
    with nogil:  # `bound` and the distances are squared
        for i in range(key_count):
            for j in range(prefix_dim):
                prefix_columns[j * key_count + i] = key_data[i * dim + j]
        for row in range(start, stop):
            bound, nearest[row] = radius * radius, -1
            for i in range(key_count):
                prefix_distances[i] = 0
            for j in range(prefix_dim):
                component, gain = cue[j], gain_data[j]
                for i in range(key_count):
                    difference = (component - prefix_columns[j * key_count + i]) * gain
                    prefix_distances[i] += difference * difference
            for i in range(key_count):
                distance, j = prefix_distances[i], prefix_dim
                while distance < bound and j < dim:
                    for j in range(j, min(j + 8, dim)):
                        difference = (<double>cue[j] - key_data[i * dim + j]) * gain_data[j]
                        distance += difference * difference
                    j += 1
                if distance < bound:
                    bound, nearest[row] = (sqrt(distance) + tolerance) ** 2 if distance else 0, i
            cue += dim
        free(prefix_distances)
