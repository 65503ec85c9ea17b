"""Kernels of the `switchnet` kind: the layers, training and prediction.

Every weight update uses only + − × ÷ √ in a fixed order, so a log replays to the same bits on any
CPU.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport fabs, sqrt
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from amserve.kernels.arrays cimport (
    get_double_pointer, get_float_pointer, get_index_pointer, round_up_to_cache_line
)
from amserve.kernels.hidden cimport scale_key
from amserve.kernels.probability cimport compute_exp, fit_row
from amserve.kernels.simd cimport (
    LANES, dot, inlined, vec, vload, vmax, vpartner, vselect, vsplat, vsqrt, vstore, vswitch
)
from amserve.kernels.transform cimport allocate_scratch, project, wht

import numpy as np

from amserve.kernels.transform import aligned_copy, aligned_empty, generate_sign_table

cnp.import_array()

include "switchnet_layers.pxi"
include "switchnet_model.pxi"
