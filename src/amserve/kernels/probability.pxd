# Take one Newton step of the calibrator whose (6,) state is `state`, for outputs[:count] and the
# column `label` (`count` for one of the `other_count` labels). `mask` is (count,) or NULL, and
# `work` has 4 · (count + 1) floats.
cdef void fit_row(
    double* state, float* work, const float* outputs, const char* mask, Py_ssize_t count,
    double other_count, Py_ssize_t label,
) noexcept nogil


cdef inline float compute_exp(float x) noexcept nogil:
    """Return exp x for x ≤ 0, as the 32nd power of a Taylor polynomial. It is at least 1e-14."""
    cdef float y = max(x, <float>-32) / 32
    y = 1 + y * (1 + y * (<float>0.5 + y * (<float>(1 / 6.0) + y * <float>(1 / 24.0))))
    y *= y
    y *= y
    y *= y
    y *= y
    return y * y
