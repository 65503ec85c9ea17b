# A trained network without a channel, and its entry points for `amserve.jit`. jit_status.pxd
# defines their calling convention. A thread that holds the lock never waits for the GIL.

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_rwlock_t:
        pass
    int pthread_rwlock_init(pthread_rwlock_t*, void*)
    int pthread_rwlock_destroy(pthread_rwlock_t*)
    int pthread_rwlock_rdlock(pthread_rwlock_t*)
    int pthread_rwlock_wrlock(pthread_rwlock_t*)
    int pthread_rwlock_unlock(pthread_rwlock_t*)

cdef double MAGNITUDE_LIMIT = <float>MAX_MAGNITUDE


cdef class StandaloneTrainer:
    """Thread-safe training state of one network.

    Args:
        network: The network to train.
        rate: Step size.
        normalised: Whether the step is normalised instead of fixed.
    """

    cdef readonly Py_ssize_t key_dim, value_dim
    cdef Network network
    cdef cnp.ndarray weights, scratch
    cdef cnp.ndarray state  # row 0: the statistics, then the scaler; row 1: a copy for rollback
    cdef double* rollback_state
    cdef size_t state_bytes
    cdef Trainer trainer
    cdef pthread_rwlock_t lock

    def __cinit__(self):
        pthread_rwlock_init(&self.lock, NULL)

    def __dealloc__(self):
        pthread_rwlock_destroy(&self.lock)

    def __init__(self, Network network, double rate, bint normalised):
        cdef Py_ssize_t scaler_offset = get_statistics_size(network)
        cdef Py_ssize_t state_size = scaler_offset + network.scaler_size
        self.network, self.key_dim, self.value_dim = network, network.key_dim, network.value_dim
        self.weights, self.state = network.allocate_weights(), np.zeros((2, state_size))
        self.scratch = aligned_empty(2 * network.density + 2, network.width)
        cdef double* state = get_double_pointer(self.state)
        self.rollback_state, self.state_bytes = state + state_size, state_size * sizeof(double)
        cdef double* scaler = state + scaler_offset if network.has_scaler else NULL
        self.trainer = Trainer(
            get_float_pointer(self.weights), scaler, <Statistics*>state,
            get_float_pointer(self.scratch), rate, normalised,
        )

    def __getstate__(self):
        cdef cnp.ndarray weights = np.empty_like(self.weights), state = np.empty_like(self.state[0])
        pthread_rwlock_rdlock(&self.lock)
        memcpy(get_float_pointer(weights), self.trainer.weights, cnp.PyArray_NBYTES(weights))
        memcpy(get_double_pointer(state), self.trainer.statistics, self.state_bytes)
        pthread_rwlock_unlock(&self.lock)
        return weights, state

    def __setstate__(self, state):
        self.weights[...], self.state[0] = state


cdef inline bint is_in_range(const float* x, Py_ssize_t length) noexcept nogil:
    """Return whether no element is NaN or exceeds `MAX_MAGNITUDE`."""
    return compute_max_abs(x, length) <= MAGNITUDE_LIMIT


cdef Status jit_recall(
    StandaloneTrainer memory, const float* cue, Py_ssize_t cue_length, Py_ssize_t cue_stride,
    float* out, Py_ssize_t out_length, Py_ssize_t out_stride,
) noexcept nogil:
    cdef Status status = check_shapes(
        memory.key_dim, cue_length, cue_stride, memory.value_dim, out_length, out_stride
    )
    if status:
        return status
    cdef Py_ssize_t i
    if not is_in_range(cue, memory.key_dim):
        for i in range(memory.value_dim):
            out[i] = NAN  # Numba discards exceptions raised under prange
        return OUT_OF_RANGE
    cdef float* y
    if posix_memalign(<void**>&y, 64, 3 * memory.network.width * sizeof(float)):
        return NO_MEMORY
    cdef float* z = y + memory.network.width
    pthread_rwlock_rdlock(&memory.lock)
    cdef double norm = memory.network.normalise_key(z, cue, memory.trainer.scaler)
    memory.network.forward(y, z, False, memory.trainer.weights)
    memory.network.denormalise_output(out, y, norm, memory.trainer.scaler)
    pthread_rwlock_unlock(&memory.lock)
    free(y)
    return STATUS_OK


cdef Status jit_train(
    StandaloneTrainer memory, const float* key, Py_ssize_t key_length, Py_ssize_t key_stride,
    const float* value, Py_ssize_t value_length, Py_ssize_t value_stride,
) noexcept nogil:
    cdef Status status = check_shapes(
        memory.key_dim, key_length, key_stride, memory.value_dim, value_length, value_stride
    )
    if status:
        return status
    if not (is_in_range(key, memory.key_dim) and is_in_range(value, memory.value_dim)):
        return OUT_OF_RANGE
    pthread_rwlock_wrlock(&memory.lock)
    memcpy(memory.rollback_state, memory.trainer.statistics, memory.state_bytes)
    cdef StepOutcome outcome = train_row(memory.network, &memory.trainer, key, value, 1)
    if outcome >= GAIN_EXCEEDED:
        memcpy(memory.trainer.statistics, memory.rollback_state, memory.state_bytes)
        status = GAIN_OVERFLOW if outcome == GAIN_EXCEEDED else DIVERGING
    pthread_rwlock_unlock(&memory.lock)
    return status


ENTRY_POINTS = {"recall": <uintptr_t>jit_recall, "train": <uintptr_t>jit_train}
