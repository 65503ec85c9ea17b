from libc.stdint cimport int16_t, int64_t, uint16_t, uint32_t, uint64_t

cdef enum:
    MAXIMA_COUNT = 512  # winners are max-pooled to this many values for the threshold search
    MAX_ACTIVATION = 32767
    MAX_AXES = 128


# One vector's intermediate results. The pointers share one scratch buffer.
cdef struct Activations:
    float* whitened  # (whitened_dim,)
    float* rotated  # (block_count, block_size)
    int16_t* feature_pool  # (block_count, 2, feature_count + TILE_GROUPS)
    int16_t* winners  # (tile_count, TILE_GROUPS): each group's largest activation, tagged
    int16_t* maxima  # (MAXIMA_COUNT,)
    float removed_norm  # norm of the component that whitening removed
    float[MAX_AXES] coordinates  # (rank,): of the direction, on the axes


cdef class EncoderKernel:
    cdef object arrays  # owns the memory behind the pointers
    cdef const float* axes
    cdef const float* gains
    cdef const float* signs
    cdef const uint16_t* taps
    cdef bint keeps_residual
    cdef float fold_frequency
    cdef Py_ssize_t dim, rank, whitened_dim, block_size, block_count, feature_count, tile_count
    cdef Py_ssize_t width, bucket_count, scratch_size

    cdef Activations partition_scratch(self, float* scratch) noexcept nogil
    cdef void whiten_direction(
        self, const float* direction, Activations* activations, bint removed_only
    ) noexcept nogil
    cdef void compute_features(
        self, const float* direction, Activations* activations, bint removed_only
    ) noexcept nogil
    cdef void compute_winners(self, Activations* activations) noexcept nogil
    cdef void compute_activations(
        self, const float* direction, Activations* activations, bint removed_only
    ) noexcept nogil
    cdef int find_threshold(self, const Activations* activations, int unit_count) noexcept nogil
    cdef int select_units(
        self, const Activations* activations, int low, int high, int scope, uint32_t* out, int limit
    ) noexcept nogil
    cdef void add_statistics(
        self, const float* direction, const Activations* activations, int64_t* sums
    ) noexcept nogil


# Posting list ids: one for each unit, then the digest buckets, then one for each scope.

cdef inline uint32_t get_bucket_list(
    EncoderKernel encoder, uint64_t digest, uint32_t scope
) noexcept nogil:
    return encoder.width + ((digest + scope * 0x9E3779B1U) & (encoder.bucket_count - 1))


cdef inline uint32_t get_scope_list(EncoderKernel encoder, uint32_t scope) noexcept nogil:
    return encoder.width + encoder.bucket_count + scope
