# C entry points for `amserve.jit`. jit_status.pxd describes their calling convention.

cdef enum:
    MAX_STACK_FLOATS = 8192  # a heap allocation would take as long as a projection this small


cdef class Projector:
    """The parameters of a random projection, readable without the GIL.

    Args:
        signs: Sign table of shape (blocks, rounds, width).
        in_dim: Input length, at most `width`.
        out_dim: Output length, at most blocks · width.
    """

    cdef readonly Py_ssize_t in_dim, out_dim
    cdef Py_ssize_t blocks, rounds, width
    cdef object sign_array  # owns the memory that `signs` points to
    cdef const float* signs

    def __init__(self, signs, in_dim, out_dim):
        self.sign_array, self.signs = signs, get_float_pointer(signs)
        self.in_dim, self.out_dim = in_dim, out_dim
        self.blocks, self.rounds, self.width = signs.shape


cdef Status jit_wht(
    void* unused, const float* x, Py_ssize_t width, Py_ssize_t x_stride,
    float* out, Py_ssize_t out_length, Py_ssize_t out_stride,
) noexcept nogil:
    if width & (width - 1) or not width:
        return BAD_FIRST_LENGTH
    cdef Status status = check_shapes(width, width, x_stride, width, out_length, out_stride)
    if status:
        return status
    if out != x and out < x + width and x < out + width:
        return OVERLAP
    wht(out, x, NULL, width)
    return STATUS_OK


cdef Status jit_project(
    Projector self, const float* x, Py_ssize_t x_length, Py_ssize_t x_stride,
    float* out, Py_ssize_t out_length, Py_ssize_t out_stride,
) noexcept nogil:
    cdef Status status = check_shapes(
        self.in_dim, x_length, x_stride, self.out_dim, out_length, out_stride
    )
    if status:
        return status
    cdef float[MAX_STACK_FLOATS + 16] stack_buffer
    cdef void* buffer = stack_buffer + (-<uintptr_t>stack_buffer & 63) // sizeof(float)
    cdef Py_ssize_t buffer_size = self.blocks * self.width
    if buffer_size > MAX_STACK_FLOATS and posix_memalign(&buffer, 64, buffer_size * sizeof(float)):
        return NO_MEMORY
    project(<float*>buffer, x, self.signs, self.in_dim, self.width, self.blocks, self.rounds)
    memcpy(out, buffer, self.out_dim * sizeof(float))
    if buffer_size > MAX_STACK_FLOATS:
        free(buffer)
    return STATUS_OK


ENTRY_POINTS = {"wht": <uintptr_t>jit_wht, "project": <uintptr_t>jit_project}
