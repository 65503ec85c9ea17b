"""The k-winners-take-all encoder of the `sparse` kind.

A direction is whitened, then passed through a few pseudo-random rotations (sign flips and a WHT),
whose outputs, rounded to int16, form a feature pool. A *group* is a 16-point WHT of 16 pool
features, with one unit for each sign of each output. Its *winner* is the largest of those 32 units,
which is a cross-polytope hash (Andoni et al., 2015, "Practical and Optimal LSH for Angular
Distance"). The code is the set of the k largest winners. A *tile* is 32 groups that read contiguous
features, so it needs no shuffles or sign table, and its cost is independent of the key dimension.
"""

cimport numpy as cnp
from libc.math cimport fabsf, sqrt
from libc.stdint cimport int16_t, int32_t, int64_t, uint16_t, uint32_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from amserve.kernels.arrays cimport (
    get_double_pointer, get_float_pointer, get_index_pointer, round_up_to_cache_line
)
from amserve.kernels.shorts cimport (
    SHORTS, count_trailing_zeros, find_quantile, mask_in_range, sabs, shorts, sload, smax, ssplat,
    sstore,
)
from amserve.kernels.simd cimport dot, inlined
from amserve.kernels.sparse_keys cimport KeyStore, round_to_int
from amserve.kernels.transform cimport allocate_scratch, project
from amserve.kernels.vectors cimport add_scaled, normalise

cnp.import_array()

cdef enum:
    TILE_GROUPS = 32
    TAG_RANGE = 64  # features are multiples of this, so the low 6 bits can identify the winner
    FEATURE_RMS = 18  # in multiples of TAG_RANGE: a unit overflows at 7 standard deviations
    SUMMED_FEATURES = 32  # pool features that are summed to detect drift
    # Fixed-point formats in which the sum of 2²⁵ rows fits int64.
    DIRECTION_BITS = 30
    ENERGY_BITS = 36

UNITS_PER_TILE = 32 * TILE_GROUPS
GROUPS_PER_TILE = TILE_GROUPS
POOL_RMS = FEATURE_RMS * TAG_RANGE
MAX_RANK = MAX_AXES
DRIFT_FEATURES = SUMMED_FEATURES
DIRECTION_SCALE = 2.0 ** DIRECTION_BITS
ENERGY_SCALE = 2.0 ** ENERGY_BITS


cdef inline inlined compute_wht8(
    shorts* out, const int16_t* pool, const uint16_t* taps, int tag
) noexcept nogil:
    """Write the 8-point WHT of the vectors at pool + taps[:8], plus `tag`, to out[:8]."""
    cdef shorts[8] v
    cdef int i
    for i in range(8):
        v[i] = sload(pool + taps[i])
    v[0] += ssplat(tag)
    for i in range(4):
        out[2 * i], out[2 * i + 1] = v[i] + v[i + 4], v[i] - v[i + 4]
    for i in range(4):
        v[2 * i], v[2 * i + 1] = out[i] + out[i + 4], out[i] - out[i + 4]
    for i in range(4):
        out[2 * i], out[2 * i + 1] = v[i] + v[i + 4], v[i] - v[i + 4]


cdef inline inlined find_winners(
    int16_t* winners, int16_t* maxima, const int16_t* pool, const uint16_t* taps
) noexcept nogil:
    """Write the winners of SHORTS adjacent groups, and max-pool them into `maxima`."""
    # The last butterfly would give ±a ± b, whose maximum is |a| + |b|. The tags become ±1 ± 2,
    # which encodes both signs.
    cdef shorts[8] a, b
    cdef shorts best = ssplat(0)
    cdef int i
    compute_wht8(a, pool, taps, 1)
    compute_wht8(b, pool, taps + 8, 2)
    for i in range(8):
        best = smax(best, sabs(a[i]) + sabs(b[i]) + ssplat(8 * i + 4))
    sstore(winners, best)
    sstore(maxima, smax(best, sload(maxima)))


cdef inline void apply_triangle_wave(float* x, Py_ssize_t length, float frequency) noexcept nogil:
    """Apply a piecewise-linear sin(frequency · x) / 4 in place. Its mean square is 1/48."""
    cdef float phase, cycles_per_unit = frequency / 6.2831853
    cdef Py_ssize_t i
    for i in range(length):
        phase = x[i] * cycles_per_unit + <float>0.25
        x[i] = fabsf(phase - round_to_int(phase)) - <float>0.25


cdef void accumulate_sums(cnp.ndarray sums, const int64_t* partial_sums, int sign) noexcept:
    """Add sign · `partial_sums` to `sums`. The GIL serialises this with other threads' ranges."""
    cdef int64_t* out = get_index_pointer(sums)
    cdef Py_ssize_t i, length = sums.shape[0]
    for i in range(length):
        out[i] += partial_sums[i] if sign > 0 else -partial_sums[i]


def compare_sums(
    cnp.ndarray sums, double row_count, cnp.ndarray feature_means, cnp.ndarray min_energies,
    cnp.ndarray centre,
):
    """Compare the `sums` that `encode_rows` gives for `row_count` rows with a baseline.

    Returns the RMS deviation of the mean features from the float64 `feature_means`, whether a mean
    squared coordinate is below the float64 `min_energies`, and the squared distance of the mean
    direction from `centre`.
    """
    cdef Py_ssize_t i, rank = min_energies.shape[0], dim = centre.shape[0]
    cdef const int64_t* features = get_index_pointer(sums)
    cdef const int64_t* energies = features + <int>SUMMED_FEATURES
    cdef const int64_t* directions = energies + rank
    cdef const double* means = get_double_pointer(feature_means)
    cdef const double* minima = get_double_pointer(min_energies)
    cdef const float* origin = get_float_pointer(centre)
    cdef double deviation, drift = 0, shift = 0, scale = 1 / (row_count * (1 << DIRECTION_BITS))
    cdef bint is_below_minimum = False
    for i in range(SUMMED_FEATURES):
        deviation = features[i] / row_count - means[i]
        drift += deviation * deviation
    for i in range(rank):
        is_below_minimum |= energies[i] < minima[i] * row_count * (1LL << ENERGY_BITS)
    for i in range(dim):
        deviation = directions[i] * scale - origin[i]
        shift += deviation * deviation
    return sqrt(drift / <double>SUMMED_FEATURES), is_below_minimum, shift


cdef class EncoderKernel:
    """Maps unit directions to the ids of their posting lists.

    Args:
        whitening: A `memories.sparse.whitening.WhiteningTransform`.
        signs: (block_count, 2, block_size) float32 sign flips of the rotations.
        feature_count: Number of outputs of each rotation that enter the feature pool.
        taps: (tile_count, 16) uint16 offsets of each tile's inputs in the feature pool.
        bucket_count: Number of digest buckets, a power of two.
    """

    def __init__(self, whitening, cnp.ndarray signs, feature_count, cnp.ndarray taps, bucket_count):
        self.arrays = whitening.axes, whitening.gains, signs, taps
        self.axes = get_float_pointer(whitening.axes)
        self.gains = get_float_pointer(whitening.gains)
        self.signs, self.taps = get_float_pointer(signs), <uint16_t*>taps.data
        self.rank, self.dim = whitening.axes.shape
        self.whitened_dim, self.keeps_residual = whitening.output_dim, whitening.keeps_residual
        self.fold_frequency = whitening.fold_frequency
        self.block_count, self.block_size = signs.shape[0], signs.shape[2]
        self.feature_count, self.tile_count = feature_count, taps.shape[0]
        self.width, self.bucket_count = self.tile_count * UNITS_PER_TILE, bucket_count
        self.scratch_size = (
            round_up_to_cache_line(self.whitened_dim)
            + self.block_count * (self.block_size + self.feature_count + TILE_GROUPS)
            + (self.tile_count * TILE_GROUPS + MAXIMA_COUNT) // 2
        )

    cdef Activations partition_scratch(self, float* scratch) noexcept nogil:
        """Return `Activations` backed by `scratch_size` floats at `scratch`."""
        cdef float* rotated = scratch + round_up_to_cache_line(self.whitened_dim)
        cdef int16_t* pool = <int16_t*>(rotated + self.block_count * self.block_size)
        cdef int16_t* winners = pool + 2 * self.block_count * (self.feature_count + TILE_GROUPS)
        cdef int16_t* maxima = winners + self.tile_count * TILE_GROUPS
        cdef Activations activations
        activations.whitened, activations.rotated, activations.feature_pool = scratch, rotated, pool
        activations.winners, activations.maxima = winners, maxima
        return activations

    cdef void compute_activations(
        self, const float* direction, Activations* activations, bint removed_only
    ) noexcept nogil:
        """Encode direction[:dim] or, with `removed_only`, the component that whitening removes."""
        self.compute_features(direction, activations, removed_only)
        self.compute_winners(activations)

    cdef void whiten_direction(
        self, const float* direction, Activations* activations, bint removed_only
    ) noexcept nogil:
        """Fill `whitened`, `coordinates` and `removed_norm` of `activations`."""
        cdef Py_ssize_t i, dim = self.dim
        cdef float* whitened = activations.whitened
        cdef float coordinate, removed, scaled, removed_energy = 0
        if removed_only:
            memset(whitened, 0, self.whitened_dim * sizeof(float))
        elif self.keeps_residual:
            memcpy(whitened, direction, dim * sizeof(float))
        for i in range(self.rank):
            activations.coordinates[i] = coordinate = dot(self.axes + i * dim, direction, dim)
            removed = coordinate * (1 - self.gains[i])
            scaled = (removed if removed_only else coordinate) * self.gains[i]
            removed_energy += removed * removed
            if self.keeps_residual:
                add_scaled(whitened, self.axes + i * dim, scaled if removed_only else -removed, dim)
            else:
                whitened[i] = scaled
        activations.removed_norm = sqrt(removed_energy)
        normalise(whitened, whitened, self.whitened_dim)

    cdef void compute_features(
        self, const float* direction, Activations* activations, bint removed_only
    ) noexcept nogil:
        """Fill every field of `activations` except `winners` and `maxima`."""
        cdef Py_ssize_t i, block, feature_count = self.feature_count
        cdef Py_ssize_t block_size = self.block_size, block_count = self.block_count
        cdef float* rotated = activations.rotated
        cdef int16_t* pool = activations.feature_pool
        cdef float scale = FEATURE_RMS * sqrt(block_size)
        self.whiten_direction(direction, activations, removed_only)
        project(
            rotated, activations.whitened, self.signs, self.whitened_dim, block_size, block_count, 2
        )
        if self.fold_frequency:
            apply_triangle_wave(
                rotated, block_count * block_size, self.fold_frequency * sqrt(block_size)
            )
            scale = FEATURE_RMS * sqrt(48)
        # Each block's pool: its features, the first TILE_GROUPS again so that reads wrap around,
        # and the negation of both.
        for block in range(block_count):
            for i in range(feature_count):
                pool[i] = <int16_t>(round_to_int(rotated[i] * scale) * TAG_RANGE)
            memcpy(pool + feature_count, pool, TILE_GROUPS * sizeof(int16_t))
            for i in range(feature_count + TILE_GROUPS):
                pool[feature_count + TILE_GROUPS + i] = -pool[i]
            rotated, pool = rotated + block_size, pool + 2 * (feature_count + TILE_GROUPS)

    cdef void compute_winners(self, Activations* activations) noexcept nogil:
        """Fill `winners` and `maxima` from `feature_pool`."""
        cdef Py_ssize_t i, tile, part
        cdef const int16_t* pool = activations.feature_pool
        cdef int16_t* winners = activations.winners
        cdef int16_t* maxima = activations.maxima
        cdef const uint16_t* taps = self.taps
        memset(maxima, 0, MAXIMA_COUNT * sizeof(int16_t))
        for tile in range(self.tile_count):
            for part in range(TILE_GROUPS // SHORTS):
                i = tile * TILE_GROUPS + part * SHORTS
                find_winners(
                    winners + i, maxima + (i & (MAXIMA_COUNT - 1)), pool + part * SHORTS,
                    taps + 16 * tile,
                )

    cdef int find_threshold(self, const Activations* activations, int unit_count) noexcept nogil:
        """Bisect for an activation that `unit_count` winners, or slightly more, exceed."""
        if 2 * unit_count <= MAXIMA_COUNT:  # beyond that, pooling hides too many winners
            return find_quantile(activations.maxima, MAXIMA_COUNT, unit_count, 8)
        return find_quantile(activations.winners, self.tile_count * TILE_GROUPS, unit_count, 8)

    cdef int select_units(
        self, const Activations* activations, int low, int high, int scope, uint32_t* out, int limit
    ) noexcept nogil:
        """Write the list ids of up to `limit` ≤ MAXIMA_COUNT winners in (low, high]; count them."""
        # A per-scope cyclic shift puts similar keys of different scopes in different lists.
        cdef uint32_t shift = <uint32_t>scope * 0x9E3779B1U, width_mask = self.width - 1, mask
        cdef const int16_t* winners = activations.winners
        cdef Py_ssize_t offset = 0, group, group_count = self.tile_count * TILE_GROUPS
        cdef int i, unit_count = 0, hit_count = 0
        cdef uint32_t hit_tiles
        cdef uint32_t[MAXIMA_COUNT + 32] offsets
        # Most tiles have no winner in range. Compacting the others avoids branch mispredictions.
        while offset < group_count and hit_count < limit:
            hit_tiles = 0
            for i in range(min((group_count - offset) // TILE_GROUPS, 32)):
                mask = mask_in_range(winners + offset + i * TILE_GROUPS, low, high)
                hit_tiles |= <uint32_t>(mask != 0) << i
            while hit_tiles:
                offsets[hit_count] = offset + TILE_GROUPS * count_trailing_zeros(hit_tiles)
                hit_count, hit_tiles = hit_count + 1, hit_tiles & (hit_tiles - 1)
            offset += 32 * TILE_GROUPS
        for i in range(hit_count):
            mask = mask_in_range(winners + offsets[i], low, high)
            while mask and unit_count < limit:
                group = offsets[i] + count_trailing_zeros(mask)
                out[unit_count] = (
                    32 * group + ((winners[group] & (TAG_RANGE - 1)) >> 1) + shift
                ) & width_mask
                unit_count += 1
                mask &= mask - 1
        return unit_count

    cdef void add_statistics(
        self, const float* direction, const Activations* activations, int64_t* sums
    ) noexcept nogil:
        """Add a row's first pool features, squared coordinates and direction to `sums`.

        They are integers, so the sums are independent of order, and a removal is exact.
        """
        cdef Py_ssize_t i, rank = self.rank, dim = self.dim
        cdef double coordinate
        for i in range(SUMMED_FEATURES):
            sums[i] += activations.feature_pool[i]
        sums += SUMMED_FEATURES
        for i in range(rank):
            coordinate = activations.coordinates[i]
            sums[i] += <int64_t>(coordinate * coordinate * <double>(1LL << ENERGY_BITS))
        sums += rank
        for i in range(dim):
            sums[i] += <int32_t>(direction[i] * <float>(1 << DIRECTION_BITS))

    def subtract_rows(
        self, KeyStore keys, cnp.ndarray rows, cnp.ndarray sums, Py_ssize_t start, Py_ssize_t stop
    ):
        """Subtract from `sums` what `encode_rows` adds for the int32 rows[start:stop] of `keys`."""
        cdef Py_ssize_t i, sum_count = sums.shape[0]
        cdef float* scratch = allocate_scratch(self.scratch_size + 2 * sum_count + self.dim)
        cdef int64_t* partial_sums = <int64_t*>(scratch + self.scratch_size)
        cdef float* direction = <float*>(partial_sums + sum_count)
        cdef Activations activations = self.partition_scratch(scratch)
        cdef const int32_t* row_indices = <int32_t*>rows.data
        with nogil:
            memset(partial_sums, 0, sum_count * sizeof(int64_t))
            for i in range(start, stop):
                keys.load_direction(row_indices[i], direction)
                self.compute_features(direction, &activations, False)
                self.add_statistics(direction, &activations, partial_sums)
        accumulate_sums(sums, partial_sums, -1)
        free(scratch)

    def encode_rows(
        self, KeyStore keys, Py_ssize_t first_row, cnp.ndarray codes, cnp.ndarray sums,
        Py_ssize_t start, Py_ssize_t stop,
    ):
        """Write the posting list ids of row first_row + i to codes[i], for i in [start, stop).

        Args:
            keys: Storage of the rows.
            first_row: Row of `keys` that codes[0] describes.
            codes: (n, 2 + k) uint32 output: scope list, bucket, then units padded with 2³² − 1.
            sums: int64 accumulator of `add_statistics`, of length DRIFT_FEATURES + rank + dim.
            start: First index into `codes`.
            stop: One past the last index into `codes`.
        """
        cdef Py_ssize_t row, code_size = codes.shape[1], sum_count = sums.shape[0]
        cdef float* scratch = allocate_scratch(self.scratch_size + 2 * sum_count + self.dim)
        cdef int64_t* partial_sums = <int64_t*>(scratch + self.scratch_size)
        cdef float* direction = <float*>(partial_sums + sum_count)
        cdef Activations activations = self.partition_scratch(scratch)
        cdef uint32_t* code = <uint32_t*>codes.data + start * code_size
        cdef int scope, low, k = code_size - 2
        with nogil:
            memset(partial_sums, 0, sum_count * sizeof(int64_t))
            for row in range(first_row + start, first_row + stop):
                scope = keys.entries[row].scope
                code[0] = get_scope_list(self, scope)
                code[1] = get_bucket_list(self, keys.entries[row].digest, scope)
                if k:
                    keys.load_direction(row, direction)
                    self.compute_activations(direction, &activations, False)
                    low = self.find_threshold(&activations, k - 2)
                    memset(code + 2, 0xFF, k * sizeof(uint32_t))
                    self.select_units(&activations, low, MAX_ACTIVATION, scope, code + 2, k)
                    self.add_statistics(direction, &activations, partial_sums)
                code += code_size
        accumulate_sums(sums, partial_sums, 1)
        free(scratch)
