"""Kernels of the `total` kind: Sean O'Connor's AMTotal network, its training, solver and recall.

Every weight is computed with + − × ÷ √ in a fixed order, without BLAS or libm, so a log replays
to the same bits on any CPU. Arrays are C-contiguous, and the caller has validated their shapes.
"""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from libc.math cimport INFINITY, M_PI, NAN, copysign, fabs, frexp, ldexp, sqrt
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset
from posix.stdlib cimport posix_memalign

from amserve.kernels.arrays cimport (
    allocate_matrix, get_double_pointer, get_float_pointer, get_index_pointer,
    round_up_to_cache_line,
)
from amserve.kernels.butterflies cimport butterfly_stage
from amserve.kernels.jit_status cimport (
    DIVERGING, STATUS_OK, NO_MEMORY, OUT_OF_RANGE, GAIN_OVERFLOW, Status, check_shapes
)
from amserve.kernels.margin cimport compute_margin_score
from amserve.kernels.reservoir_sample cimport MAX_SAMPLING_INTERVAL, choose_reservoir_index
from amserve.kernels.simd cimport (
    LANES, dot, inlined, vbutterfly, vec, vload, vpartner, vselect, vsplat, vstore, vswitch
)
from amserve.kernels.transform cimport allocate_scratch, wht, wht_switched
from amserve.kernels.vectors cimport (
    FloatBits, add_scaled, compute_max_abs, compute_norm, fill_inner_products
)

import numpy as np

from amserve.api.limits import MAX_MAGNITUDE
from amserve.kernels.parallel import MIN_CHUNK_NANOS, run_in_parallel
from amserve.kernels.transform import aligned_copy, aligned_empty, generate_sign_table

cnp.import_array()


cdef void scale_vector(float* out, const float* x, double factor, Py_ssize_t length) noexcept nogil:
    """Set out = factor · x. A very large `factor` saturates at ±1e38 instead of overflowing."""
    cdef float float_factor = <float>factor
    cdef Py_ssize_t i
    if fabs(factor) < 1e20:
        for i in range(length):
            out[i] = x[i] * float_factor
    else:
        for i in range(length):
            out[i] = <float>clamp_magnitude(x[i] * factor, 1e38)


cdef inline double clamp_magnitude(double x, double limit) noexcept nogil:
    return max(min(x, limit), -limit)


include "total_lanes.pxi"
include "total_network.pxi"
include "total_train.pxi"
include "total_solve.pxi"
include "total_sets.pxi"
include "total_recall.pxi"
include "total_residual.pxi"
include "total_standalone.pxi"
