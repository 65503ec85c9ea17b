"""A histogram of scores, which costs a recall less than one NumPy call would."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from amserve.kernels.arrays cimport get_float_pointer, get_index_pointer

cnp.import_array()


@cython.final
cdef class ScoreHistogram:
    """Buckets with the ascending, inclusive upper `bounds`, and one above them.

    Attributes:
        counts: The number of scores in each bucket.
        total: Their sum. Negative scores count as 0, so that it never decreases.
    """

    cdef cnp.ndarray bounds
    cdef readonly cnp.ndarray counts
    cdef readonly double total

    def __init__(self, bounds):
        self.bounds, self.counts = np.array(bounds, np.float32), np.zeros(len(bounds) + 1, np.int64)

    def add_scores(self, cnp.ndarray scores, Py_ssize_t step):
        """Add every `step`th of `scores`, of shape (count,)."""
        cdef const float* bounds = get_float_pointer(self.bounds)
        cdef const float* data = get_float_pointer(scores)
        cdef int64_t* counts = get_index_pointer(self.counts)
        cdef Py_ssize_t bound_count = self.bounds.shape[0], bucket, i, j
        cdef float score
        for i in range(scores.shape[0] // step):
            score, bucket = data[i * step], 0
            for j in range(bound_count):
                bucket += score > bounds[j]
            counts[bucket] += 1
            self.total += max(score, 0)
