"""A two-parameter softmax of a classifier's outputs, fitted by online Newton steps.

The exponential and the logarithm are polynomials, so a log replays to the same bits on any CPU.
"""

cimport numpy as cnp
from libc.math cimport M_LN2, NAN
from libc.stdint cimport int64_t
from libc.stdlib cimport free

from amserve.kernels.arrays cimport (
    allocate_matrix, get_double_pointer, get_float_pointer, get_index_pointer
)
from amserve.kernels.simd cimport dot
from amserve.kernels.transform cimport allocate_scratch
from amserve.kernels.vectors cimport FloatBits

cnp.import_array()

cdef float OUTPUT_FLOOR = 0.01  # added inside the logarithm; about the noise of a ridge output
cdef float MAX_OUTPUT = 4  # outputs estimate one-hot targets, so larger ones are extrapolations
cdef double MAX_WINDOW = 1024  # rows that the curvature remembers
# It remembers at most this fraction of all rows, because the early ones had other parameters.
cdef double WINDOW_FRACTION = 0.5
cdef double PRIOR_CURVATURE = 0.5  # damps the first steps, and those on separable rows
cdef double MIN_SLOPE = 1e-3, MAX_PARAMETER = 100  # keep the softmax increasing, and finite


cdef struct State:
    double slope, exponent  # the factors of the output and of its logarithm
    double slope_curvature, cross_curvature, exponent_curvature, row_count


cdef inline float compute_log(float x) noexcept nogil:
    """Return ln x within 1e-6, by the series of artanh on the mantissa."""
    cdef FloatBits m
    m.number = x
    cdef int exponent = (m.bits - 0x3F3504F3) >> 23  # leaves a mantissa in [√½, √2)
    m.bits -= exponent << 23
    cdef float t = (m.number - 1) / (m.number + 1), s = t * t
    return exponent * <float>M_LN2 + t * (2 + s * (<float>(2 / 3.0) + s * <float>0.4))


cdef void apply_softmax(
    float* work, const float* outputs, const char* mask, Py_ssize_t count, double other_count,
    const State* state,
) noexcept nogil:
    """Write probabilities, clipped outputs and their logarithms to `work`, (4, count + 1).

    The last column stands for all `other_count` labels. The last row is scratch space.
    """
    cdef Py_ssize_t i, size = count + 1
    cdef float* linear = work + size
    cdef float* logs = work + 2 * size
    cdef float* factors = work + 3 * size
    cdef float top = -MAX_OUTPUT, slope = <float>state.slope, exponent = <float>state.exponent
    for i in range(count):
        linear[i] = max(min(outputs[i], MAX_OUTPUT), -MAX_OUTPUT)
        factors[i] = mask[i] if mask else 1
    linear[count], factors[count] = 0, <float>other_count
    for i in range(size):
        top = max(top, linear[i] if factors[i] else top)
    top = slope * top + exponent * compute_log(max(top, <float>0) + OUTPUT_FLOOR)
    for i in range(size):
        logs[i] = compute_log(max(linear[i], <float>0) + OUTPUT_FLOOR)
        work[i] = compute_exp(min(slope * linear[i] + exponent * logs[i] - top, <float>0))
    top = 1 / max(dot(work, factors, size), <float>1e-30)
    for i in range(size):
        work[i] *= factors[i] * top


cdef void take_newton_step(State* s, float* work, Py_ssize_t size, Py_ssize_t label) noexcept nogil:
    """Update `s` for the true `label`, from the `work` of `apply_softmax`."""
    cdef float* linear = work + size
    cdef float* logs = work + 2 * size
    cdef float* weighted = work + 3 * size
    cdef float mean_linear = dot(work, linear, size), mean_log = dot(work, logs, size)
    cdef Py_ssize_t i
    for i in range(size):
        linear[i] -= mean_linear
        logs[i] -= mean_log
        weighted[i] = work[i] * linear[i]
    s.row_count += 1
    cdef double decay = 1 - 1 / min(1 + WINDOW_FRACTION * s.row_count, MAX_WINDOW)
    s.slope_curvature = decay * s.slope_curvature + dot(weighted, linear, size)
    s.cross_curvature = decay * s.cross_curvature + dot(weighted, logs, size)
    for i in range(size):
        weighted[i] = work[i] * logs[i]
    s.exponent_curvature = decay * s.exponent_curvature + dot(weighted, logs, size)

    cdef double a = s.slope_curvature + PRIOR_CURVATURE / 4, b = s.cross_curvature
    cdef double c = s.exponent_curvature + PRIOR_CURVATURE * 4
    cdef double g = linear[label], h = logs[label], determinant = max(a * c - b * b, 1e-9 * a * c)
    cdef double slope_step = (c * g - b * h) / determinant
    cdef double exponent_step = (a * h - b * g) / determinant
    # A damped step, because the curvature is too low after a run of confident rows.
    cdef double damping = 1 / (1 + max(g * slope_step + h * exponent_step, 0.0) / 4)
    cdef double slope = s.slope + damping * slope_step
    cdef double exponent = s.exponent + damping * exponent_step
    # The projection onto the bounds, in the metric of the curvature.
    if exponent < 0:
        slope += b / a * exponent
    elif slope < MIN_SLOPE:
        exponent += b / c * (slope - MIN_SLOPE)
    s.slope = min(max(slope, MIN_SLOPE), MAX_PARAMETER)
    s.exponent = min(max(exponent, 0.0), MAX_PARAMETER)


cdef void fit_row(
    double* state, float* work, const float* outputs, const char* mask, Py_ssize_t count,
    double other_count, Py_ssize_t label,
) noexcept nogil:
    apply_softmax(work, outputs, mask, count, other_count, <State*>state)
    take_newton_step(<State*>state, work, count + 1, label)


def fit_rows(
    cnp.ndarray state, cnp.ndarray outputs, cnp.ndarray labels, cnp.ndarray mask, double other_count
):
    """Update `state`, (6,) float64, in place. `ProbabilityCalibrator` documents the arguments."""
    cdef double* s = get_double_pointer(state)
    cdef const float* cells = get_float_pointer(outputs)
    cdef const int64_t* codes = get_index_pointer(labels)
    cdef const char* mask_data = NULL if mask is None else cnp.PyArray_BYTES(mask)
    cdef Py_ssize_t row, label, count = outputs.shape[1]
    cdef float* work = allocate_scratch(4 * (count + 1))
    with nogil:
        for row in range(outputs.shape[0]):
            label = codes[row]
            if label >= count or (label < 0 and other_count == 0):
                continue
            if label < 0 or mask_data == NULL or mask_data[label] != 0:
                label = count if label < 0 else label
                fit_row(s, work, cells + row * count, mask_data, count, other_count, label)
    free(work)


def compute_ranked_probabilities(
    cnp.ndarray state, cnp.ndarray outputs, cnp.ndarray ranked, cnp.ndarray mask, double other_count
):
    """Return (n, k) float32 probabilities. `ProbabilityCalibrator` documents the arguments."""
    cdef Py_ssize_t row, i, count = outputs.shape[1], k = ranked.shape[1]
    cdef cnp.ndarray result = allocate_matrix(outputs.shape[0], k, cnp.NPY_FLOAT32)
    cdef const State* s = <State*>get_double_pointer(state)
    cdef const float* cells = get_float_pointer(outputs)
    cdef const int64_t* codes = get_index_pointer(ranked)
    cdef const char* mask_data = NULL if mask is None else cnp.PyArray_BYTES(mask)
    cdef float* out = get_float_pointer(result)
    cdef float* work = allocate_scratch(4 * (count + 1))
    with nogil:
        for row in range(outputs.shape[0]):
            apply_softmax(work, cells + row * count, mask_data, count, other_count, s)
            for i in range(row * k, row * k + k):
                out[i] = min(work[codes[i]], <float>1) if 0 <= codes[i] < count else NAN
    free(work)
    return result
