# The inputs of the linear term, and the network's correction of its output.

cdef double MAX_FEATURE = 1e15  # keeps a sum of squares within float32


def scale_features(cnp.ndarray keys, cnp.ndarray centre, cnp.ndarray gain):
    """Return the features of `keys` (n, dim), and the mean square of each scaled key, (n,).

    The features, (n, dim + 1), are (key − centre) · gain and a bias of 1. They are not clipped, so
    the linear term extrapolates.
    """
    cdef cnp.npy_intp row, i, row_count = keys.shape[0], dim = keys.shape[1]
    cdef cnp.ndarray features = allocate_matrix(row_count, dim + 1, cnp.NPY_FLOAT32)
    cdef cnp.ndarray energies = cnp.PyArray_EMPTY(1, &row_count, cnp.NPY_FLOAT64, 0)
    cdef const float* key = get_float_pointer(keys)
    cdef const double* shifts = get_double_pointer(centre)
    cdef const double* factors = get_double_pointer(gain)
    cdef float* out = get_float_pointer(features)
    cdef double* energy = get_double_pointer(energies)
    for row in range(row_count):
        for i in range(dim):
            out[i] = <float>clamp_magnitude((key[i] - shifts[i]) * factors[i], MAX_FEATURE)
        out[dim], energy[row] = 1, compute_energy(out, 1, dim) / dim
        key, out = key + dim, out + dim + 1
    return features, energies


def compare_features(cnp.ndarray features, cnp.ndarray others):
    """Return the Pearson correlation and the RMS difference of each pair of rows, each (n,).

    Both arguments are results of `scale_features`, whose bias is ignored.
    """
    cdef cnp.npy_intp row, i, row_count = features.shape[0], dim = features.shape[1] - 1
    cdef cnp.ndarray correlations = cnp.PyArray_EMPTY(1, &row_count, cnp.NPY_FLOAT64, 0)
    cdef cnp.ndarray distances = cnp.PyArray_EMPTY(1, &row_count, cnp.NPY_FLOAT64, 0)
    cdef const float* a = get_float_pointer(features)
    cdef const float* b = get_float_pointer(others)
    cdef double x, y, mean_a, mean_b, product, energy_a, energy_b, distance
    for row in range(row_count):
        mean_a = mean_b = product = energy_a = energy_b = distance = 0
        for i in range(dim):
            x, y = a[i], b[i]
            mean_a, mean_b, distance = mean_a + x, mean_b + y, distance + (x - y) * (x - y)
        mean_a, mean_b = mean_a / dim, mean_b / dim
        for i in range(dim):
            x, y = a[i] - mean_a, b[i] - mean_b
            product, energy_a, energy_b = product + x * y, energy_a + x * x, energy_b + y * y
        get_double_pointer(correlations)[row] = product / max(sqrt(energy_a * energy_b), 1e-300)
        get_double_pointer(distances)[row] = sqrt(distance / dim)
        a, b = a + dim + 1, b + dim + 1
    return correlations, distances


def add_network_outputs(
    Network network, cnp.ndarray weights, cnp.ndarray features, cnp.ndarray row_factors,
    cnp.ndarray column_factors, cnp.ndarray out, Py_ssize_t start, Py_ssize_t stop,
):
    """Add the network's output, times both factors, to the rows [start, stop) of `out`.

    Args:
        network: Takes the first `key_dim` features as its key.
        weights: Aligned float32, (density, 2, width).
        features: float32, (row_count, at least key_dim).
        row_factors: float64, (row_count,).
        column_factors: float64, (value_dim,).
        out: float32, (row_count, value_dim).
        start: First row.
        stop: One past the last row.
    """
    cdef Py_ssize_t row, i, dim = network.value_dim, stride = features.shape[1]
    cdef const float* weight_data = get_float_pointer(weights)
    cdef const float* feature_data = get_float_pointer(features)
    cdef const double* factors = get_double_pointer(row_factors)
    cdef const double* mix = get_double_pointer(column_factors)
    cdef float* out_data = get_float_pointer(out)
    cdef Py_ssize_t row_count, width = network.width, batch_size = network.get_batch_size(stop - start)
    cdef float* y = allocate_scratch(batch_size * width + network.get_scratch_size(batch_size))
    cdef double[LANES] scales
    with nogil:
        while start < stop:
            row_count = min(batch_size, stop - start)
            for row in range(row_count):
                scales[row] = factors[start + row] * network.normalise_key(
                    y + row * width, feature_data + (start + row) * stride, NULL
                )
            network.forward_rows(y, row_count, weight_data, y + batch_size * width)
            for row in range(row_count):
                for i in range(dim):
                    out_data[(start + row) * dim + i] += <float>(y[row * width + i] * mix[i] * scales[row])
            start += row_count
    free(y)
