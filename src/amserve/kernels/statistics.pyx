"""Robust running statistics of columns, and the row weights that they imply.

Rows are applied one at a time with + − × ÷ √ only, so the result depends neither on the CPU nor on
how rows are split into calls.
"""

cimport numpy as cnp
from libc.math cimport fabs
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free

from amserve.kernels.arrays cimport get_double_pointer, get_float_pointer
from amserve.kernels.simd cimport dot
from amserve.kernels.transform cimport allocate_scratch

import numpy as np

cnp.import_array()

cdef enum:
    EXTREME_COUNT = 4  # values at each end of a column that are kept out of its moments
    HORIZON = 4096  # rows after which the moments forget exponentially
    DRIFT_WINDOW = 512  # rows between two checks for a collapsed range
    CELL_BUDGET = 128  # cells per row that are observed, on average, once wide rows are subsampled
    MAX_INTERVAL = 8

cdef enum:  # the rows of `table`
    MEAN, VARIANCE, DEVIATION, CLIP_RATE, MINIMUM, MAXIMUM, HIGHEST
    LOWEST = HIGHEST + EXTREME_COUNT
    TABLE_ROWS = LOWEST + EXTREME_COUNT

cdef const double UNSET = 1e30  # beyond every valid cell
cdef const double MIN_VARIANCE = 1e-100  # below the square of any float32 difference
cdef const double MIN_DEVIATION = 1e-50  # its square root
cdef const double CLIP_UNITS = 4  # 5σ of a Gaussian column
cdef const double CLIP_RATE_STEP = 1.0 / 32  # about 20 clipped values in a row count as a shift
# Above HORIZON / DRIFT_WINDOW, so that a steady trend is not mistaken for a collapse.
cdef const double COLLAPSE_RATIO = 12
cdef const double SMALL_SAMPLE_ROWS = 32  # distances are discounted while a unit may be far too small
cdef const double UNIT_NORM_TOLERANCE = 0.02  # admits embeddings that were stored as float16 or int8


cdef struct Moments:
    double mean, variance, deviation  # `deviation` is the mean absolute deviation


cdef inline double get_unit(double variance, double deviation) noexcept nogil:
    """Return E[d²] / E|d|, or `UNSET` for a constant column."""
    cdef double unit = variance / (deviation + MIN_VARIANCE)
    return unit if variance > MIN_VARIANCE else UNSET


cdef inline Moments add_deviation(Moments m, double d, double step) noexcept nogil:
    """Welford's update with weight `step`, for a value at `d` from the mean."""
    return Moments(
        m.mean + d * step,
        m.variance + (d * d * (1 - step) - m.variance) * step,
        m.deviation + (fabs(d) * (1 - step) - m.deviation) * step,
    )


cdef class RunningMoments:
    """Winsorised moments of each column. Its most extreme values are held back until a read.

    They are winsorised last, so even an outlier in the first row is bounded by later rows.

    Args:
        dim: Number of columns.
        tracks_drift: Whether to forget old rows.
    """

    cdef readonly cnp.ndarray table  # (TABLE_ROWS, dim) float64
    cdef readonly Py_ssize_t dim
    cdef public int64_t row_count, observed_count, unit_norm_count
    cdef double* data
    cdef bint tracks_drift

    def __init__(self, dim, tracks_drift=True):
        self.dim, self.tracks_drift = dim, tracks_drift
        self.table = np.zeros((TABLE_ROWS, dim))
        self.table[HIGHEST:LOWEST], self.table[LOWEST:] = -UNSET, UNSET
        self.data = get_double_pointer(self.table)

    def copy(self):
        """Return an independent copy."""
        cdef RunningMoments clone = type(self).__new__(type(self))
        clone.dim, clone.tracks_drift, clone.table = self.dim, self.tracks_drift, self.table.copy()
        clone.row_count, clone.observed_count = self.row_count, self.observed_count
        clone.unit_norm_count, clone.data = self.unit_norm_count, get_double_pointer(clone.table)
        return clone

    def add_rows(self, cnp.ndarray rows):
        """Add `rows`, (n, dim) float32."""
        cdef const float* cells = get_float_pointer(rows)
        cdef float* scratch = allocate_scratch(4 * self.dim)
        cdef Py_ssize_t row
        with nogil:
            for row in range(rows.shape[0]):
                self.add_row(cells + row * self.dim, scratch)
        free(scratch)

    cdef void add_row(self, const float* row, float* scratch) noexcept nogil:
        """Add row[:dim], with the scratch space scratch[: 4 · dim]."""
        cdef Py_ssize_t i, rank, dim = self.dim
        cdef uint64_t interval = min(1 + dim // CELL_BUDGET, <Py_ssize_t>MAX_INTERVAL)
        cdef double* inner = <double*>scratch
        cdef double* extremes
        cdef double old, new
        self.row_count += 1
        # Fibonacci hashing, because a fixed stride could alias with the order of the labels.
        if self.row_count > HORIZON // 4 and self.tracks_drift:
            if (<uint64_t>self.row_count * 0x9E3779B97F4A7C15ULL >> 32) * interval >> 32:
                return
        self.observed_count += 1
        self.unit_norm_count += fabs(dot(row, row, dim) - 1) < UNIT_NORM_TOLERANCE
        for i in range(dim):
            inner[i] = row[i]
        for rank in range(EXTREME_COUNT):  # insertion sort of all columns at once
            extremes = self.data + (HIGHEST + rank) * dim
            for i in range(dim):
                old, new = extremes[i], inner[i]
                extremes[i], inner[i] = max(old, new), min(new, old)
        for rank in range(EXTREME_COUNT * (self.observed_count > EXTREME_COUNT)):
            extremes = self.data + (LOWEST + rank) * dim
            for i in range(dim):
                old, new = extremes[i], inner[i]
                extremes[i], inner[i] = min(old, new), max(new, old)
        if self.observed_count > 2 * EXTREME_COUNT:
            self.update_moments(inner)
        if self.tracks_drift:
            self.update_window(row)

    cdef inline double get_inner_count(self) noexcept nogil:
        cdef double count = max(self.observed_count - 2 * EXTREME_COUNT, 0)
        return min(count, <double>HORIZON) if self.tracks_drift else count

    cdef void update_moments(self, double* values) noexcept nogil:
        """Add the winsorised values[:dim]. Overwrites values[: 2 · dim]."""
        cdef Py_ssize_t i, dim = self.dim
        cdef double* mean = self.data + MEAN * dim
        cdef double* variance = self.data + VARIANCE * dim
        cdef double* deviation = self.data + DEVIATION * dim
        cdef double* clip_rate = self.data + CLIP_RATE * dim
        cdef double* bounds = values + dim
        cdef double step_up, step = 1 / self.get_inner_count()
        cdef Moments m
        for i in range(dim):  # separate loops, because each must be simple enough to vectorise
            bounds[i] = CLIP_UNITS * variance[i] / (deviation[i] + MIN_DEVIATION)
        for i in range(dim):
            bounds[i] = max(bounds[i], UNSET if variance[i] <= MIN_VARIANCE else 0.0)
        for i in range(dim):
            # MIN_VARIANCE keeps the rate from becoming subnormal.
            step_up = CLIP_RATE_STEP if fabs(values[i] - mean[i]) > bounds[i] else MIN_VARIANCE
            clip_rate[i] = clip_rate[i] * (1 - CLIP_RATE_STEP) + step_up
        for i in range(dim):
            bounds[i] = max(bounds[i], UNSET if clip_rate[i] > 0.5 else 0.0)
        for i in range(dim):
            values[i] = max(min(values[i] - mean[i], bounds[i]), -bounds[i])
        for i in range(dim):
            m = add_deviation(Moments(mean[i], variance[i], deviation[i]), values[i], step)
            mean[i], variance[i], deviation[i] = m.mean, m.variance, m.deviation

    cdef void update_window(self, const float* row) noexcept nogil:
        """Restart each column whose recent range is far below its standard deviation."""
        cdef Py_ssize_t i, rank, dim = self.dim, phase = self.observed_count % DRIFT_WINDOW
        cdef double* low = self.data + MINIMUM * dim
        cdef double* high = self.data + MAXIMUM * dim
        cdef double* column
        cdef double extent, offset = UNSET if phase == 1 else 0
        for i in range(dim):
            low[i] = min(low[i] + offset, <double>row[i])
        for i in range(dim):
            high[i] = max(high[i] - offset, <double>row[i])
        for i in range(dim if phase == 0 else 0):
            column, extent = self.data + i, high[i] - low[i]
            if 0 < (COLLAPSE_RATIO * extent) * (COLLAPSE_RATIO * extent) < column[VARIANCE * dim]:
                # The moments of a uniform distribution over the range.
                column[MEAN * dim] = low[i] + extent / 2
                column[VARIANCE * dim], column[DEVIATION * dim] = extent * extent / 12, extent / 4
                for rank in range(EXTREME_COUNT):
                    column[(HIGHEST + rank) * dim], column[(LOWEST + rank) * dim] = high[i], low[i]

    cdef Moments summarise_column(self, Py_ssize_t index) noexcept nogil:
        """Return the moments with the extreme values added, from the innermost outwards."""
        cdef double[2 * EXTREME_COUNT] ascending
        cdef const double* column = self.data + index
        cdef Py_ssize_t i, dim = self.dim, size = min(self.observed_count, 2 * EXTREME_COUNT)
        cdef Py_ssize_t below = (size - 1) // 2, above = below + 1
        cdef double value, bound, count = self.get_inner_count()
        cdef Moments m = Moments(column[0], column[VARIANCE * dim], column[DEVIATION * dim])
        for i in range(size):
            if i < size - EXTREME_COUNT:
                ascending[i] = column[(LOWEST + i) * dim]
            else:
                ascending[i] = column[(HIGHEST + size - 1 - i) * dim]
        for i in range(size):
            if above == size or count == 0 or (
                below >= 0 and m.mean - ascending[below] <= ascending[above] - m.mean
            ):
                value, below = ascending[below], below - 1
            else:
                value, above = ascending[above], above + 1
            count += 1
            bound = CLIP_UNITS * get_unit(m.variance, m.deviation)
            m = add_deviation(m, max(min(value - m.mean, bound), -bound), 1 / count)
        return m

    def compute_moments(self):
        """Return the means, variances and mean absolute deviations, as (3, dim) float64."""
        cdef cnp.ndarray result = np.empty((3, self.dim))
        cdef double* out = get_double_pointer(result)
        cdef Py_ssize_t i, dim = self.dim
        cdef Moments m
        with nogil:
            for i in range(dim):
                m = self.summarise_column(i)
                out[i], out[dim + i], out[2 * dim + i] = m.mean, m.variance, m.deviation
        return result

    def merge_extremes(self):
        """Add the extreme values to the moments and overwrite them, so that no cell remains."""
        if self.observed_count < 2 * EXTREME_COUNT:  # the moments of so few rows reveal them
            RunningMoments.__init__(self, self.dim, self.tracks_drift)
            self.row_count = self.observed_count = self.unit_norm_count = 0
            return
        self.table[:CLIP_RATE] = self.compute_moments()
        self.table[MINIMUM:] = self.table[MEAN].astype(np.float32)
        # As if rows preceded the extremes, which would otherwise overwrite the moments.
        self.observed_count = max(self.observed_count, 4 * EXTREME_COUNT)

    cdef double compute_energy(self, const float* row, float* scaled) noexcept nogil:
        """Return the mean square of row[:dim] in the columns' units. Overwrites scaled[:dim]."""
        cdef Py_ssize_t i, dim = self.dim
        cdef const double* mean = self.data + MEAN * dim
        cdef const double* variance = self.data + VARIANCE * dim
        cdef const double* deviation = self.data + DEVIATION * dim
        cdef double z
        cdef int outlier_count = 0
        cdef Moments m
        for i in range(dim):
            z = fabs(row[i] - mean[i]) * (deviation[i] + MIN_DEVIATION)
            scaled[i] = <float>(z / (variance[i] + MIN_VARIANCE))  # may overflow to infinity
        for i in range(dim):
            outlier_count += scaled[i] > <float>CLIP_UNITS
        for i in range(dim if outlier_count else 0):
            if scaled[i] > <float>CLIP_UNITS:  # only then can the extreme values matter
                m = self.summarise_column(i)
                z = fabs(row[i] - m.mean) / get_unit(m.variance, m.deviation)
                scaled[i] = <float>min(z, 1e15)
        z = SMALL_SAMPLE_ROWS / max(self.observed_count, 1)
        return dot(scaled, scaled, dim) / dim / (1 + z * z)


def weigh_rows(
    RunningMoments key_moments, RunningMoments value_moments, cnp.ndarray keys, cnp.ndarray values,
    bint update,
):
    """Return (n,) float32 weights in (0, 1], which fall as 1/r² for outlying keys and values.

    Args:
        key_moments: Statistics of the keys.
        value_moments: Statistics of the values, or None if `values` is None.
        keys: (n, key_dim) float32.
        values: (n, value_dim) float32, or None.
        update: Whether to add each row to the statistics before weighing it.
    """
    cdef cnp.npy_intp row, row_count = keys.shape[0]
    cdef cnp.ndarray weights = cnp.PyArray_EMPTY(1, &row_count, cnp.NPY_FLOAT32, 0)
    cdef Py_ssize_t key_dim = key_moments.dim, value_dim = 0 if values is None else value_moments.dim
    cdef const float* key = get_float_pointer(keys)
    cdef const float* value = get_float_pointer(values)
    cdef float* out = get_float_pointer(weights)
    cdef float* scratch = allocate_scratch(4 * max(key_dim, value_dim))
    cdef double energy, weight, limit, max_energy = CLIP_UNITS * CLIP_UNITS
    with nogil:
        for row in range(row_count):
            if update:
                key_moments.add_row(key + row * key_dim, scratch)
            energy = key_moments.compute_energy(key + row * key_dim, scratch)
            weight = max_energy / max(energy, max_energy)  # bounds the row's leverage
            if value_dim:
                if update:
                    value_moments.add_row(value + row * value_dim, scratch)
                # An unusual key explains a proportionally unusual value.
                limit = 2 * max_energy * (1 + energy)
                energy = value_moments.compute_energy(value + row * value_dim, scratch)
                weight *= limit / max(energy, limit)
            out[row] = <float>max(weight, 1 / UNSET)
    free(scratch)
    return weights
