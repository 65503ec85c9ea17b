# Write `key`, scaled by the fields of a `KeyScaler` and by 1/√dim, to `out`. All arrays are (dim,).
# Return the squared norm of `out` before soft clipping.
cdef double scale_key(
    float* out, const float* key, const double* centre, const double* gain, double limit,
    Py_ssize_t dim,
) noexcept nogil
