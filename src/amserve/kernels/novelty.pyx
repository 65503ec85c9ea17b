"""Online k-means prototypes that answer from the sign bits of a random rotation.

The Hamming distance between sign bits selects a prototype (Charikar, 2002, "Similarity estimation
techniques from rounding algorithms"), and the unquantised cue then estimates the cosine with it.
Rows are applied one at a time, with the same result on every CPU.
"""

cimport numpy as cnp
from libc.math cimport M_PI, sqrt
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from amserve.kernels.arrays cimport get_double_pointer, get_float_pointer, get_index_pointer
from amserve.kernels.simd cimport dot
from amserve.kernels.transform cimport allocate_scratch, project
from amserve.kernels.vectors cimport FloatBits, compute_norm

import numpy as np

from amserve.kernels.transform import generate_sign_table

cnp.import_array()

cdef extern from *:
    int __builtin_popcountll(uint64_t word) nogil

cdef enum:
    MIN_WIDTH = 64  # one word of sign bits
    MAX_PER_LABEL = 64
    # A prototype is split at this many rows for each prototype of its label, plus one, so a label
    # with n rows has about √n prototypes.
    SPLIT_COUNT = 2
    MAX_COUNT = 256  # rows after which a prototype forgets exponentially
    BIN_COUNT = 64  # of the histogram of cosines in [0, 1]
    HISTOGRAM_ROWS = 4096  # the histogram is halved at this total
    MIN_HISTOGRAM_ROWS = 32  # fewer rows give no usable quantile

cdef double LOW_QUANTILE = 0.05, HIGH_QUANTILE = 0.9
# Bounds on the low quantile. Few rows cannot show that distant cues are usual, and duplicate rows
# must not make every paraphrase an outlier.
cdef double SMALL_SAMPLE_COSINE = 0.4, MAX_LOW_COSINE = 0.6
cdef double OUTLIER_FRACTION = 0.55, INLIER_FRACTION = 0.9  # of the low quantile


cdef struct Match:
    Py_ssize_t index  # of the nearest prototype, or -1
    Py_ssize_t count  # of the prototypes that were compared


cdef inline void pack_signs(uint64_t* out, const float* x, Py_ssize_t width) noexcept nogil:
    """Write the sign bits of x[:width] to `out`, in an order that vectorises."""
    cdef uint32_t[8] words
    cdef const uint32_t* bits = <const uint32_t*>x
    cdef Py_ssize_t block, i, j
    if width < 256:
        for i in range(width):
            out[i // 64] = (out[i // 64] << 1) | (bits[i] >> 31)
        return
    for block in range(width // 256):
        for j in range(8):
            words[j] = 0
        for i in range(32):
            for j in range(8):
                words[j] = (words[j] >> 1) | (bits[256 * block + 8 * i + j] & 0x80000000U)
        memcpy(out + 4 * block, words, sizeof(words))


cdef class PrototypeSet:
    """Prototypes of the keys of each label, and a histogram of held-out cosines with them.

    Args:
        dim: Length of a key.
        capacity: Maximum number of prototypes.
    """

    cdef readonly cnp.ndarray means  # (size or more, width) float32, centred and rotated
    cdef readonly cnp.ndarray counts, labels  # (size or more,) int64
    cdef readonly cnp.ndarray centre, histogram  # (dim,) and (BIN_COUNT,) float64
    cdef readonly Py_ssize_t dim, width, size, capacity
    cdef cnp.ndarray signs, rotation, ones
    cdef double outlier_cosine, inlier_cosine, close_cosine

    def __init__(self, dim, capacity):
        self.dim, self.capacity = dim, capacity
        self.width = max(1 << (dim - 1).bit_length(), MIN_WIDTH)
        self.rotation, self.ones = generate_sign_table(2, self.width, 0), np.ones(dim, np.float32)
        means, integers = np.zeros((0, self.width), np.float32), np.zeros(0, np.int64)
        self.set_state(means, integers, integers, np.zeros(dim), np.zeros(BIN_COUNT))

    def set_state(self, means, counts, labels, centre, histogram):
        """Replace the state with copies of arrays that are shaped like the attributes."""
        self.means, self.counts, self.labels = means.copy(), counts.copy(), labels.copy()
        self.centre, self.histogram, self.size = centre.copy(), histogram.copy(), len(means)
        self.signs = np.empty((self.size, self.width // 64), np.uint64)
        cdef Py_ssize_t index
        for index in range(self.size):
            pack_signs(self.get_signs(index), self.get_mean(index), self.width)
        self.update_levels()

    def copy(self):
        """Return an independent copy."""
        cdef PrototypeSet clone = type(self).__new__(type(self))
        clone.dim, clone.width, clone.capacity = self.dim, self.width, self.capacity
        clone.rotation, clone.ones = self.rotation, self.ones
        arrays = self.means[: self.size], self.counts[: self.size], self.labels[: self.size]
        clone.set_state(*arrays, self.centre, self.histogram)
        return clone

    def set_centre(self, centre):
        """Measure directions from `centre`, (dim,) float64."""
        if np.array_equal(centre, self.centre):
            return
        cdef cnp.ndarray shift = np.empty(2 * self.width, np.float32)
        cdef cnp.ndarray new_centre = centre.astype(np.float32)
        self.rotate_key(get_float_pointer(shift), get_float_pointer(new_centre))
        means, size = self.means[: self.size] - shift[: self.width], self.size
        self.set_state(means, self.counts[:size], self.labels[:size], centre, self.histogram)

    @property
    def levels(self):
        """The cosines of an outlier, an inlier and a close match."""
        return self.outlier_cosine, self.inlier_cosine, self.close_cosine

    cdef inline float* get_mean(self, Py_ssize_t index) noexcept nogil:
        return <float*>cnp.PyArray_DATA(self.means) + index * self.width

    cdef inline uint64_t* get_signs(self, Py_ssize_t index) noexcept nogil:
        return <uint64_t*>cnp.PyArray_DATA(self.signs) + index * (self.width // 64)

    cdef void rotate_key(self, float* out, const float* key) noexcept nogil:
        """Write the rotation of the centred key[:dim] to out[:width], using out[: 2 · width].

        The key's own mean is removed, or all-positive noise would correlate with every image.
        """
        cdef const double* centre = <double*>cnp.PyArray_DATA(self.centre)
        cdef Py_ssize_t i, dim = self.dim
        cdef float* centred = out + self.width
        for i in range(dim):
            centred[i] = <float>(key[i] - centre[i])
        cdef float mean = dot(centred, <float*>cnp.PyArray_DATA(self.ones), dim) / dim
        for i in range(dim):
            centred[i] -= mean
        project(out, centred, <float*>cnp.PyArray_DATA(self.rotation), dim, self.width, 1, 2)

    cdef Match find_nearest(
        self, const uint64_t* signs, int64_t label, Py_ssize_t excluded
    ) noexcept nogil:
        """Search the prototypes of `label`, or all if it is negative, except index `excluded`."""
        cdef const int64_t* labels = <int64_t*>cnp.PyArray_DATA(self.labels)
        cdef const uint64_t* other
        cdef Py_ssize_t index, i, distance, best = self.width + 1
        cdef Match match = Match(-1, 0)
        for index in range(self.size):
            if (labels[index] == label or label < 0) and index != excluded:
                other, distance = self.get_signs(index), 0
                for i in range(self.width // 64):
                    distance += __builtin_popcountll(signs[i] ^ other[i])
                match.count += 1
                if distance < best:
                    best, match.index = distance, index
        return match

    cdef double estimate_cosine(self, const float* x, Py_ssize_t index, float* work) noexcept nogil:
        """Return the cosine of x[:width] with a prototype. Overwrites work[:width]."""
        if index < 0:
            return 0
        cdef const float* mean = self.get_mean(index)
        cdef double norm = compute_norm(x, self.width)
        cdef FloatBits sign
        cdef Py_ssize_t i
        for i in range(self.width):
            sign.number = mean[i]
            work[i] = -1 if sign.bits < 0 else 1
        if norm == 0:  # a constant key has no direction, so it matches only another one
            return compute_norm(mean, self.width) == 0
        # A Gaussian vector has the cosine √(2/π) with its own signs.
        return min(dot(x, work, self.width) / (norm * sqrt(2 * self.width / M_PI)), 1.0)

    cdef void update_levels(self) noexcept nogil:
        cdef double* histogram = <double*>cnp.PyArray_DATA(self.histogram)
        cdef double total = 0, below = 0, low = 0, high = 0
        cdef Py_ssize_t i
        for i in range(BIN_COUNT):
            total += histogram[i]
        for i in range(BIN_COUNT):
            if below <= LOW_QUANTILE * total:
                low = (i + 0.5) / <double>BIN_COUNT
            if below <= HIGH_QUANTILE * total:
                high = (i + 0.5) / <double>BIN_COUNT
            below += histogram[i]
        low = SMALL_SAMPLE_COSINE if total < MIN_HISTOGRAM_ROWS else min(low, MAX_LOW_COSINE)
        self.outlier_cosine, self.inlier_cosine = OUTLIER_FRACTION * low, INLIER_FRACTION * low
        self.close_cosine = max(high, low) if total else low
        for i in range(BIN_COUNT if total >= HISTOGRAM_ROWS else 0):
            histogram[i] /= 2

    def add_rows(self, cnp.ndarray keys, cnp.ndarray labels):
        """Add `keys`, (n, dim) float32, with their (n,) int64 `labels`, or None."""
        cdef const float* cells = get_float_pointer(keys)
        cdef const int64_t* codes = get_index_pointer(labels)
        cdef Py_ssize_t row = 0, row_count = keys.shape[0], size
        cdef float* x = allocate_scratch(3 * self.width)
        try:
            while row < row_count:
                if self.size == self.means.shape[0] < self.capacity:
                    size = min(self.size + self.size // 4 + 4, self.capacity)
                    self.means, self.signs, self.counts, self.labels = [
                        np.resize(array, (size, *np.shape(array)[1:]))
                        for array in (self.means, self.signs, self.counts, self.labels)
                    ]
                size = self.means.shape[0]
                with nogil:
                    while row < row_count and (self.size < size or size == self.capacity):
                        self.rotate_key(x, cells + row * self.dim)
                        self.add_row(x, codes[row] if codes else 0)
                        row += 1
        finally:
            free(x)

    cdef void add_row(self, float* x, int64_t label) noexcept nogil:
        """Add the rotated key x[:width]. 2 · width floats of scratch space follow it."""
        cdef int64_t* counts = <int64_t*>cnp.PyArray_DATA(self.counts)
        cdef uint64_t* signs = <uint64_t*>(x + 2 * self.width)
        cdef Py_ssize_t index = -1
        pack_signs(signs, x, self.width)
        cdef Match match = self.find_nearest(signs, label, -1)
        cdef double cosine = self.estimate_cosine(x, match.index, x + self.width)
        cdef bint has_room = self.size < self.capacity and match.count < MAX_PER_LABEL
        cdef bint is_novel = cosine < self.inlier_cosine
        if has_room and (is_novel or counts[match.index] >= SPLIT_COUNT * (match.count + 1)):
            index, self.size = self.size, self.size + 1
        elif is_novel:
            index = self.merge_smallest(label if match.count >= MAX_PER_LABEL else -1)
        if index >= 0:
            (<int64_t*>cnp.PyArray_DATA(self.labels))[index], counts[index] = label, 1
            # A child starts between its parent and the row, or it would attract no other row.
            memcpy(self.get_mean(index), x, self.width * sizeof(float))
            pack_signs(self.get_signs(index), x, self.width)
            if not is_novel:
                self.move_prototype(index, self.get_mean(match.index), 2)
                counts[match.index] //= 2
        else:
            self.move_prototype(match.index, x, 1)
        if match.index >= 0:
            index = min(<Py_ssize_t>(max(cosine, 0.0) * <double>BIN_COUNT), BIN_COUNT - 1)
            (<double*>cnp.PyArray_DATA(self.histogram))[index] += 1
            self.update_levels()

    cdef void move_prototype(self, Py_ssize_t index, const float* x, int64_t weight) noexcept nogil:
        """Average `weight` rows at x[:width] into a prototype."""
        cdef int64_t* count = <int64_t*>cnp.PyArray_DATA(self.counts) + index
        cdef float* mean = self.get_mean(index)
        cdef float step = <float>weight / <float>(count[0] + weight)
        cdef Py_ssize_t i
        for i in range(self.width):
            mean[i] += (x[i] - mean[i]) * step
        count[0] = min(count[0] + weight, <int64_t>MAX_COUNT)
        pack_signs(self.get_signs(index), mean, self.width)

    cdef Py_ssize_t merge_smallest(self, int64_t label) noexcept nogil:
        """Merge the smallest prototype of `label`, or of all, into its nearest. Return its index.

        That is one of the same label if there is any.
        """
        cdef const int64_t* counts = <int64_t*>cnp.PyArray_DATA(self.counts)
        cdef const int64_t* labels = <int64_t*>cnp.PyArray_DATA(self.labels)
        cdef Py_ssize_t i, index = -1
        for i in range(self.size):
            if (labels[i] == label or label < 0) and (index < 0 or counts[i] < counts[index]):
                index = i
        cdef Match match = self.find_nearest(self.get_signs(index), labels[index], index)
        if match.index < 0:
            match = self.find_nearest(self.get_signs(index), -1, index)
        self.move_prototype(match.index, self.get_mean(index), counts[index])
        return index

    def compute_cosines(self, cnp.ndarray cues):
        """Return the (m,) float64 cosines of `cues`, (m, dim), with their nearest prototypes."""
        return self.score_cues(cues, None, False, False)

    def compute_confidences(self, cnp.ndarray cues, cnp.ndarray labels=None, bint graded=True):
        """Return (m,) float64 factors, from 0 for an outlier to 1 near the predicted label.

        Args:
            cues: (m, dim) float32.
            labels: (m,) C-contiguous int64 predicted label codes, or None for regression.
            graded: Whether an inlier's factor depends on its closeness to `labels`, or is 1.
        """
        return self.score_cues(cues, labels, True, graded and labels is not None)

    cdef score_cues(self, cnp.ndarray cues, cnp.ndarray labels, bint as_confidence, bint graded):
        cdef cnp.npy_intp row, row_count = cues.shape[0]
        cdef cnp.ndarray result = cnp.PyArray_EMPTY(1, &row_count, cnp.NPY_FLOAT64, 0)
        cdef const float* cells = get_float_pointer(cues)
        cdef const int64_t* codes = get_index_pointer(labels)
        cdef double* out = get_double_pointer(result)
        cdef float* x = allocate_scratch(3 * self.width)
        cdef float* work = x + self.width
        cdef uint64_t* signs = <uint64_t*>(work + self.width)
        cdef double cosine, nearest
        cdef Match match
        with nogil:
            for row in range(row_count):
                self.rotate_key(x, cells + row * self.dim)
                pack_signs(signs, x, self.width)
                cosine = -1
                if codes:
                    match = self.find_nearest(signs, codes[row], -1)
                    cosine = self.estimate_cosine(x, match.index, work)
                if cosine < self.inlier_cosine:
                    nearest = self.estimate_cosine(x, self.find_nearest(signs, -1, -1).index, work)
                    cosine = max(cosine, min(nearest, self.inlier_cosine)) if codes else nearest
                out[row] = self.convert_cosine(cosine, graded) if as_confidence else cosine
        free(x)
        return result

    cdef inline double convert_cosine(self, double cosine, bint graded) noexcept nogil:
        cdef double low = self.outlier_cosine, ramp = (cosine - low) / (self.inlier_cosine - low)
        cdef double closeness = min((1 + cosine) / (1 + self.close_cosine), 1.0) if graded else 1
        closeness *= closeness
        return min(max(ramp, 0.0), 1.0) * closeness * closeness if self.size else 1
