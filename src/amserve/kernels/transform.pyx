"""The fast Walsh-Hadamard transform (WHT), the pseudorandom sign sequence and random projections.

Random sign flips followed by a WHT are Sean O'Connor's construction, and the HD block of Ailon and
Chazelle (2006), "Approximate nearest neighbors and the fast Johnson-Lindenstrauss transform".
transform.pxd documents the C-level functions.
"""

cimport numpy as cnp
from libc.math cimport sqrt
from libc.stdint cimport uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset
from posix.stdlib cimport posix_memalign

from amserve.kernels.arrays cimport get_float_pointer
from amserve.kernels.butterflies cimport butterfly_vectors
from amserve.kernels.jit_status cimport BAD_FIRST_LENGTH, NO_MEMORY, OVERLAP, STATUS_OK, Status, check_shapes
from amserve.kernels.simd cimport (
    LANES, REGISTERS, inlined, vbutterfly, vec, vload, vsplat, vstore, vswitch
)

cnp.import_array()

# Signs are the top bits of a multiplicative congruential generator modulo 2³². The constants are
# those of Sean O'Connor's listings, and stored channels depend on them.
cdef uint32_t INITIAL_STATE = 0x9E3779B9U
cdef uint32_t MULTIPLIER = 0x93D765DDU
cdef Py_ssize_t MAX_FAST_PATH_FLOATS = 1 << 16  # too short a call to gain from releasing the GIL

include "transform_passes.pxi"


cdef extern from * nogil:
    int __builtin_ctzl(unsigned long)

# A lookup table, because a square root and a division would add 50% to a transform of width 256.
cdef float[64] ORTHONORMAL_SCALES = [1 / sqrt(2.0**power) for power in range(64)]


cdef inline float get_orthonormal_scale(Py_ssize_t width) noexcept nogil:
    """Return 1/√width. `width` is a power of two."""
    return ORTHONORMAL_SCALES[__builtin_ctzl(width)]


cdef inline Py_ssize_t get_last_dim(cnp.ndarray array) noexcept:
    return cnp.PyArray_DIM(array, cnp.PyArray_NDIM(array) - 1)


cdef void wht(float* out, const float* x, const float* signs, Py_ssize_t width) noexcept nogil:
    cdef Source source
    source.mode, source.x, source.signs = FLIPPED, x, signs
    if not signs:
        source.mode, source.scale = SCALED, get_orthonormal_scale(width)
    dispatch_transform(out, &source, width)


cdef void wht_switched(
    float* y, const float* z, const float* weights, const float* signs, Py_ssize_t width
) noexcept nogil:
    cdef Source source = Source(SWITCHED, y, 0, signs, z, weights, weights + width)
    dispatch_transform(y, &source, width)


cdef void fill_signs(
    float* out, Py_ssize_t count, uint32_t seed, uint64_t start, float scale
) noexcept nogil:
    cdef uint32_t state, jump = MULTIPLIER
    cdef Py_ssize_t i
    # Hash the seed, so that consecutive seeds give uncorrelated sequences. Seed 0 hashes to 0.
    seed = (seed ^ seed >> 16) * MULTIPLIER
    seed = (seed ^ seed >> 16) * MULTIPLIER
    state = INITIAL_STATE + 2 * (seed ^ seed >> 16)
    while start:  # jump ahead by square-and-multiply
        if start & 1:
            state *= jump
        jump *= jump
        start >>= 1
    for i in range(count):
        out[i] = scale * (1 - 2 * <int>(state >> 31))
        state *= MULTIPLIER


cdef void project(
    float* out, const float* x, const float* signs,
    Py_ssize_t in_dim, Py_ssize_t width, Py_ssize_t block_count, Py_ssize_t round_count,
) noexcept nogil:
    cdef float* last_block = out + (block_count - 1) * width
    cdef Py_ssize_t _, round_index
    if in_dim < width:
        # The last block is computed last, so until then it can hold the zero-padded input.
        memcpy(last_block, x, in_dim * sizeof(float))
        memset(last_block + in_dim, 0, (width - in_dim) * sizeof(float))
        x = last_block
    for _ in range(block_count):
        for round_index in range(round_count):
            wht(out, <const float*>out if round_index else x, signs, width)
            signs += width
        out += width


cdef float* allocate_scratch(Py_ssize_t float_count) except NULL nogil:
    cdef void* buffer = NULL
    if posix_memalign(&buffer, 64, max(float_count, 1) * sizeof(float)):
        with gil:
            raise MemoryError()
    return <float*>buffer


def aligned_empty(*shape):
    """Return an uninitialised, 64-byte-aligned float32 array with the axis lengths `shape`."""
    cdef cnp.npy_intp size = 1
    for length in shape:
        size *= length
    cdef cnp.npy_intp padded_size = size + 15
    cdef cnp.ndarray buffer = cnp.PyArray_EMPTY(1, &padded_size, cnp.NPY_FLOAT32, 0)
    cdef Py_ssize_t offset = (-<uintptr_t>cnp.PyArray_DATA(buffer) & 63) // sizeof(float)
    return buffer[offset : offset + size].reshape(shape)


def aligned_copy(array):
    """Return a 64-byte-aligned, C-contiguous float32 copy of `array`, which has any shape."""
    copy = aligned_empty(*array.shape)
    copy[...] = array
    return copy


def generate_sign_table(Py_ssize_t row_count, Py_ssize_t width, uint32_t seed, uint64_t start=0):
    """Return consecutive elements of a sign sequence, as ±1/√width of shape (row_count, width).

    Args:
        row_count: Number of rows.
        width: Number of columns, a power of two.
        seed: Selects the sequence.
        start: Index within the sequence of the first element.
    """
    cdef cnp.ndarray table = aligned_empty(row_count, width)
    fill_signs(get_float_pointer(table), row_count * width, seed, start, get_orthonormal_scale(width))
    return table


def transform_rows(cnp.ndarray x, cnp.ndarray out, Py_ssize_t start, Py_ssize_t stop):
    """Write the orthonormal WHT of rows [start, stop) of `x` to the same rows of `out`.

    Both are (..., width), with the leading axes flattened into rows. `out` may be `x`.
    """
    cdef Py_ssize_t row, width = get_last_dim(x)
    cdef Source source  # set up once: calling `wht` per row doubles the time at width 16
    source.mode, source.scale = SCALED, get_orthonormal_scale(width)
    source.x = get_float_pointer(x) + start * width
    cdef float* target = get_float_pointer(out)
    with nogil:
        for row in range(start, stop):
            dispatch_transform(target + row * width, &source, width)
            source.x += width


cdef bint is_contiguous_float32(array):
    return (
        cnp.PyArray_CheckExact(array)
        and cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32
        and cnp.PyArray_ISCARRAY_RO(array)
        and cnp.PyArray_NDIM(array) > 0
    )


def try_wht_fast_path(x, out):
    """Return `amserve.wht(x, out)` for small, valid, contiguous float32 arguments, else None.

    Validating such a call in Python would take several times as long as the transform.
    """
    if not is_contiguous_float32(x):
        return None
    cdef Py_ssize_t row, size = cnp.PyArray_SIZE(x), width = get_last_dim(x)
    if not 0 < size <= MAX_FAST_PATH_FLOATS or width & (width - 1):
        return None
    if out is None:
        out = cnp.PyArray_EMPTY(cnp.PyArray_NDIM(x), cnp.PyArray_DIMS(x), cnp.NPY_FLOAT32, 0)
    elif not (
        is_contiguous_float32(out)
        and cnp.PyArray_ISWRITEABLE(out)
        and cnp.PyArray_SAMESHAPE(x, out)
        and not 0 < abs(get_float_pointer(out) - get_float_pointer(x)) < size
    ):
        return None
    for row in range(size // width):
        wht(get_float_pointer(out) + row * width, get_float_pointer(x) + row * width, NULL, width)
    return out


def project_rows(
    cnp.ndarray x, cnp.ndarray signs, cnp.ndarray out, Py_ssize_t start, Py_ssize_t stop
):
    """Write the random projection of rows [start, stop) of `x` to the same rows of `out`.

    `x` is (..., in_dim) and `out` is (..., out_dim), with the leading axes flattened into rows.
    `signs` is (blocks, rounds, width), where in_dim <= width and out_dim <= blocks · width.
    """
    cdef Py_ssize_t row, in_dim = get_last_dim(x), out_dim = get_last_dim(out)
    cdef Py_ssize_t blocks = signs.shape[0], rounds = signs.shape[1], width = signs.shape[2]
    cdef const float* source = get_float_pointer(x)
    cdef const float* sign_table = get_float_pointer(signs)
    cdef float* target = get_float_pointer(out)
    cdef float* scratch_buffer = allocate_scratch(blocks * width)
    with nogil:
        for row in range(start, stop):
            project(scratch_buffer, source + row * in_dim, sign_table, in_dim, width, blocks, rounds)
            memcpy(target + row * out_dim, scratch_buffer, out_dim * sizeof(float))
    free(scratch_buffer)


include "transform_entry_points.pxi"
