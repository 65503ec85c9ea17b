"""Key storage of the `sparse` kind: a norm, and a float32 or scalar-quantised int8 direction."""

from amserve.kernels.transform import generate_sign_table

cimport numpy as cnp
from libc.math cimport fabsf
from libc.stdint cimport int8_t, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from amserve.kernels.arrays cimport allocate_matrix, get_float_pointer, get_index_pointer
from amserve.kernels.simd cimport dot
from amserve.kernels.transform cimport allocate_scratch, project
from amserve.kernels.vectors cimport FloatBits, compute_max_abs, normalise

cnp.import_array()

SKETCH_BYTES = sizeof(Sketch)
cdef uint32_t ROTATION_SEED = 0x5EED  # fixed, so that a sketch depends on its row alone


cdef uint64_t hash_key(const float* key, Py_ssize_t dim) noexcept nogil:
    """Return a 64-bit hash in which −0 equals 0. It is part of the snapshot format."""
    cdef uint64_t digest = 0, mixed, salt = 0
    cdef FloatBits word
    cdef Py_ssize_t i
    for i in range(dim):
        word.number = key[i] + <float>0
        salt += 0x9E3779B97F4A7C15ULL
        mixed = (<uint32_t>word.bits ^ salt) * 0xBF58476D1CE4E5B9ULL
        mixed = (mixed ^ (mixed >> 32)) * 0x94D049BB133111EBULL
        digest += mixed ^ (mixed >> 29)
    return digest


def normalise_rows(cnp.ndarray keys):
    """Scale each row of `keys` (n, dim) to unit length, in place, and return `keys`."""
    cdef float* data = get_float_pointer(keys)
    cdef Py_ssize_t i, row_count = keys.shape[0], dim = keys.shape[1]
    with nogil:
        for i in range(row_count):
            normalise(data + i * dim, data + i * dim, dim)
    return keys


cdef class KeyStore:
    """Reads and writes keys in C-contiguous arrays that the caller allocates.

    Args:
        entries: (capacity,) `Entry` records.
        directions: (capacity, dim) float32 unit vectors, or int8 residuals from `centre`.
        centre: (dim,) float32 origin of the quantisation.
        sketches: (capacity, SKETCH_BYTES) uint8 for int8 `directions`. None or no columns omits them.
    """

    def __init__(
        self, cnp.ndarray entries, cnp.ndarray directions, cnp.ndarray centre,
        cnp.ndarray sketches=None,
    ):
        self.arrays = [entries, directions, centre, sketches]
        self.entries, self.centre = <Entry*>entries.data, get_float_pointer(centre)
        self.capacity, self.dim = directions.shape[0], directions.shape[1]
        self.row_data, self.row_bytes = directions.data, directions.strides[0]
        if directions.itemsize == 1:
            self.quantised = <int8_t*>self.row_data
        else:
            self.exact = <float*>self.row_data
        if self.quantised and sketches is not None and sketches.size:
            self.sketches = <Sketch*>sketches.data
            self.rotated_dim = 1 << (max(len(centre), 8 * <int>SIGN_BYTES) - 1).bit_length()
            signs = generate_sign_table(2, self.rotated_dim, ROTATION_SEED)
            self.rotation_signs = get_float_pointer(signs)
            self.arrays.append(signs)

    cdef void load_direction(self, Py_ssize_t row, float* out) noexcept nogil:
        """Write the direction of `row`, dequantised but not normalised, to out[:dim]."""
        cdef Py_ssize_t i, dim = self.dim
        cdef float step = self.entries[row].step
        cdef const float* centre = self.centre
        if self.exact:
            memcpy(out, self.exact + row * dim, dim * sizeof(float))
            return
        cdef const int8_t* quantised = self.quantised + row * dim
        for i in range(dim):
            out[i] = centre[i] + step * quantised[i]

    cdef void store_direction(self, Py_ssize_t row, float* direction) noexcept nogil:
        """Store direction[:dim] in `row`. The next dim + rotated_dim floats are scratch space."""
        cdef Py_ssize_t i, dim = self.dim
        cdef Entry* entry = self.entries + row
        cdef const float* centre = self.centre
        cdef float* rounded = direction + dim
        if self.exact:
            entry.step = entry.spread = 0
            memcpy(self.exact + row * dim, direction, dim * sizeof(float))
            return
        for i in range(dim):
            direction[i] -= centre[i]
        cdef float max_abs = compute_max_abs(direction, dim)
        cdef float scale = 127 / max_abs if max_abs > 1e-12 else 0
        for i in range(dim):
            rounded[i] = round_to_int(direction[i] * scale)
        cdef int8_t* quantised = self.quantised + row * dim
        for i in range(dim):
            quantised[i] = <int8_t><int32_t>rounded[i]
        cdef float squared_norm = dot(direction, direction, dim)
        # With this step, the quantisation error of a score tends to 0 as the cue nears the key.
        entry.step = squared_norm / dot(direction, rounded, dim) if scale > 0 else 0
        entry.spread = squared_norm / 2
        if self.sketches:
            self.store_sketch(row, rounded)

    cdef void rotate_residual(self, float* out, const float* residual) noexcept nogil:
        """Write the rotation of residual[:dim] that the sketches use to out[:rotated_dim]."""
        project(out, residual, self.rotation_signs, self.dim, self.rotated_dim, 1, 2)

    cdef void store_sketch(self, Py_ssize_t row, float* scratch) noexcept nogil:
        """Derive the sketch of `row` from its int8 direction, using scratch[:dim + rotated_dim]."""
        cdef Py_ssize_t i, bit, dim = self.dim
        cdef const int8_t* quantised = self.quantised + row * dim
        cdef float* residual = scratch + self.rotated_dim
        cdef float step = self.entries[row].step
        cdef float[SIGN_BYTES] magnitudes
        cdef int32_t[SIGN_BYTES] signs
        cdef float absolute_sum = 0
        cdef Sketch* sketch = self.sketches + row
        for i in range(dim):
            residual[i] = step * quantised[i]
        self.rotate_residual(scratch, residual)
        for i in range(SIGN_BYTES):
            signs[i], magnitudes[i] = 0, 0
        for bit in range(8):
            for i in range(SIGN_BYTES):
                signs[i] |= <int32_t>(scratch[i] > 0) << bit
                magnitudes[i] += fabsf(scratch[i])
            scratch += SIGN_BYTES
        for i in range(SIGN_BYTES):
            sketch.signs[i] = <uint8_t>signs[i]
            absolute_sum += magnitudes[i]
        sketch.spread = self.entries[row].spread
        sketch.scale = 2 * sketch.spread / absolute_sum if absolute_sum > 0 else 0

    def write_keys(
        self, cnp.ndarray keys, Py_ssize_t first_row, bint is_new, Py_ssize_t start, Py_ssize_t stop
    ):
        """Store keys[i] in row first_row + i, for i in [start, stop). `keys` is (n, dim).

        Unless `is_new`, each row keeps its digest and its norm.
        """
        cdef const float* source = get_float_pointer(keys)
        cdef Py_ssize_t i, dim = self.dim
        cdef float* scratch = allocate_scratch(2 * dim + self.rotated_dim)
        cdef float norm
        with nogil:
            for i in range(start, stop):
                norm = normalise(scratch, source + i * dim, dim)
                if is_new:
                    self.entries[first_row + i].digest = hash_key(source + i * dim, dim)
                    self.entries[first_row + i].norm = norm
                self.store_direction(first_row + i, scratch)
        free(scratch)

    def write_sketches(self, Py_ssize_t start, Py_ssize_t stop):
        """Derive the sketches of rows [start, stop), whose directions were copied in."""
        if not self.sketches:
            return
        cdef Py_ssize_t row
        cdef float* scratch = allocate_scratch(self.dim + self.rotated_dim)
        with nogil:
            for row in range(start, stop):
                self.store_sketch(row, scratch)
        free(scratch)

    def read_directions(self, cnp.ndarray rows):
        """Return the (n, dim) float32 unit directions of the (n,) int64 `rows`."""
        cdef const int64_t* row_indices = get_index_pointer(rows)
        cdef Py_ssize_t i, row_count = rows.shape[0]
        cdef cnp.ndarray directions = allocate_matrix(row_count, self.dim, cnp.NPY_FLOAT32)
        cdef float* out = get_float_pointer(directions)
        with nogil:
            for i in range(row_count):
                self.load_direction(row_indices[i], out + i * self.dim)
                if self.quantised:
                    normalise(out + i * self.dim, out + i * self.dim, self.dim)
        return directions
