"""Least squares on SciPy's BLAS and LAPACK. Releases the GIL, which SciPy's own wrappers hold.

NumPy bundles a second BLAS, and the two thread pools stall each other when calls alternate, so
general matrix products are here too. A multithreaded BLAS call waits for any other that is in
progress, so this module counts the long ones, and a recall can avoid them.

Matrices are C-contiguous unless stated otherwise, so a lower triangle here is an upper triangle to
LAPACK. A packed triangle stores each row up to its diagonal element. `m`, `n` and `k` are the
matrix dimensions, as in BLAS.
"""

cimport numpy as cnp
from libc.math cimport NAN, hypot
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from amserve.kernels.arrays cimport get_double_pointer, get_float_pointer, get_index_pointer
from amserve.kernels.blas cimport (
    dgemm, dgemv, dormtr, dpotrf, dsyrk, dsytrd, dtrsm, dtrsv, sgemm, sgemv, ssyrk,
)
from amserve.kernels.transform cimport allocate_scratch
from amserve.kernels.vectors cimport fill_inner_products

import numpy as np

from amserve.kernels.parallel import limit_blas_threads

cnp.import_array()
limit_blas_threads()

cdef enum:
    SMALL_MATRIX_SIZE = 8192  # elements; up to this size the BLAS call overhead dominates
    PANEL_ROWS = 768  # of a Gram matrix at once; a buffer for all would page-fault on every call
    LONG_CALL_COST = 1 << 26  # multiplications, which take a few milliseconds
    MAX_FALLBACK_COST = 1 << 28  # multiplications, which take about 20 ms without BLAS

cdef int long_call_count = 0  # in progress; guarded by the GIL

# Fortran takes scalars by address. These are never written.
cdef int UNIT_STRIDE = 1
cdef double ZERO = 0, ONE = 1, MINUS_ONE = -1
cdef float FLOAT_ZERO = 0, FLOAT_ONE = 1


cdef inline int get_row_stride(cnp.ndarray matrix) noexcept:
    return max(matrix.strides[0] // cnp.PyArray_ITEMSIZE(matrix), matrix.shape[1], 1)


cdef inline bint begin_call(double m, double n, double k) noexcept:
    """Count a call of m·n·k multiplications if it is long. Pass the result to `end_call`."""
    global long_call_count
    cdef bint is_long = m * n * k >= LONG_CALL_COST
    long_call_count += is_long
    return is_long


cdef inline void end_call(bint is_long) noexcept:
    global long_call_count
    long_call_count -= is_long


def is_blas_busy():
    """Return whether a long call occupies the BLAS threads."""
    return long_call_count > 0


cdef void solve_triangular(
    double* lower, int lower_stride, double* rows, int row_stride, int m, int n, bint transposed
) noexcept nogil:
    """Replace each row x of `rows`, (m, n), with L⁻ᵀx if `transposed`, else with L⁻¹x."""
    cdef char* transpose = b"N" if transposed else b"T"
    cdef Py_ssize_t row
    if n == 0:
        return
    if m > 2:
        dtrsm(b"L", b"U", transpose, b"N", &n, &m, &ONE, lower, &lower_stride, rows, &row_stride)
    else:  # trsm would first copy the whole triangle
        for row in range(m):
            dtrsv(b"U", transpose, b"N", &n, lower, &lower_stride, rows + row * row_stride,
                  &UNIT_STRIDE)


cdef void solve_factored(double* lower, double* rows, int m, int n) noexcept nogil:
    """Replace each row x of `rows`, (m, n), with (LLᵀ)⁻¹x."""
    solve_triangular(lower, n, rows, n, m, n, False)
    solve_triangular(lower, n, rows, n, m, n, True)


cdef void add_inner_products(
    double* out, double* a, int m, double* b, int n, int k, double alpha, double beta
) noexcept nogil:
    """Compute out = beta·out + alpha·A·Bᵀ, where A is (m, k) and B is (n, k)."""
    if m == 1:
        dgemv(b"T", &k, &n, &alpha, b, &k, a, &UNIT_STRIDE, &beta, out, &UNIT_STRIDE)
    else:
        dgemm(b"T", b"N", &n, &m, &k, &alpha, b, &k, a, &k, &beta, out, &n)


def factorise_cholesky(cnp.ndarray matrix):
    """Overwrite the lower triangle of `matrix`, (n, n), with its Cholesky factor.

    Its rows may be strided.

    Returns:
        False if `matrix` is not positive definite. Its contents are then undefined.
    """
    cdef int n = matrix.shape[0], stride = get_row_stride(matrix), info = 0
    cdef double* matrix_data = get_double_pointer(matrix)
    cdef bint is_long = begin_call(n, n, n // 3)
    with nogil:
        dpotrf(b"U", &n, matrix_data, &stride, &info)
    end_call(is_long)
    return info == 0


def delete_factor_row(cnp.ndarray lower, Py_ssize_t size, Py_ssize_t index):
    """Update the Cholesky factor `lower[:size, :size]` for the deletion of row and column `index`.

    Later rows move up by one, and Givens rotations eliminate their column `index`.
    """
    cdef Py_ssize_t stride = lower.shape[1], i, j
    cdef double* cosines = <double*>allocate_scratch(4 * size)
    cdef double* sines = cosines + size
    cdef double* row = get_double_pointer(lower) + index * stride
    cdef double* source
    cdef double residual
    with nogil:
        for i in range(index, size - 1):
            source = row + stride
            memcpy(row, source, index * sizeof(double))
            residual = source[index]
            for j in range(index, i):
                row[j] = cosines[j] * source[j + 1] + sines[j] * residual
                residual = cosines[j] * residual - sines[j] * source[j + 1]
            row[i] = hypot(source[i + 1], residual)
            cosines[i], sines[i] = source[i + 1] / row[i], residual / row[i]
            row = source
        free(cosines)


def solve_lower(cnp.ndarray lower, int size, cnp.ndarray rows, bint transposed):
    """Replace each x in `rows[:, :size]` with L⁻¹x or L⁻ᵀx, where L is `lower[:size, :size]`."""
    cdef double* lower_data = get_double_pointer(lower)
    cdef double* row_data = get_double_pointer(rows)
    cdef bint is_long = begin_call(rows.shape[0], size, size)
    with nogil:
        solve_triangular(
            lower_data, lower.shape[1], row_data, rows.shape[1], rows.shape[0], size, transposed
        )
    end_call(is_long)


def solve_cholesky(cnp.ndarray lower, cnp.ndarray rows):
    """Replace each row x of `rows`, (m, n), with (LLᵀ)⁻¹x, where L is `lower`, (n, n)."""
    cdef double* lower_data = get_double_pointer(lower)
    cdef double* row_data = get_double_pointer(rows)
    cdef bint is_long = begin_call(rows.shape[0], rows.shape[1], rows.shape[1])
    with nogil:
        solve_factored(lower_data, row_data, rows.shape[0], rows.shape[1])
    end_call(is_long)


def multiply_transposed(cnp.ndarray a, cnp.ndarray b, bint can_wait=True):
    """Return A·Bᵀ in float32, where `a` is (m, k) and `b` is (n, k).

    If `b` has at most SMALL_MATRIX_SIZE elements, the bits of a result row do not depend on m.
    Without `can_wait`, a small product bypasses a busy BLAS, which changes its rounding.
    """
    cdef int m = a.shape[0], n = b.shape[0], k = a.shape[1]
    cdef cnp.npy_intp[2] shape = [m, n]
    cdef cnp.ndarray result = cnp.PyArray_ZEROS(2, shape, cnp.NPY_FLOAT32, 0)
    cdef float* out = get_float_pointer(result)
    cdef float* a_data = get_float_pointer(a)
    cdef float* b_data = get_float_pointer(b)
    cdef bint is_direct = <Py_ssize_t>n * k <= SMALL_MATRIX_SIZE or (
        not can_wait and long_call_count > 0 and <double>m * n * k <= MAX_FALLBACK_COST
    )
    cdef bint is_long = not is_direct and begin_call(m, n, k)
    if m:
        with nogil:
            if is_direct:
                fill_inner_products(out, a_data, m, b_data, n, k)
            elif m == 1:
                sgemv(b"T", &k, &n, &FLOAT_ONE, b_data, &k, a_data, &UNIT_STRIDE, &FLOAT_ONE, out,
                      &UNIT_STRIDE)
            else:
                sgemm(b"T", b"N", &n, &m, &k, &FLOAT_ONE, b_data, &k, a_data, &k, &FLOAT_ONE, out, &n)
    end_call(is_long)
    return result


def multiply_matrices(cnp.ndarray a, cnp.ndarray b):
    """Return A·B in float64. `a`, (m, k), and `b`, (k, n), are C- or Fortran-contiguous."""
    cdef cnp.npy_intp[2] shape = [a.shape[0], b.shape[1]]
    cdef cnp.ndarray result = cnp.PyArray_ZEROS(2, shape, cnp.NPY_FLOAT64, 0)
    add_product(result, a, b, 1)
    return result


cpdef add_product(cnp.ndarray out, cnp.ndarray a, cnp.ndarray b, double scale):
    """Add `scale`·A·B to `out` without a temporary array.

    Args:
        out: (m, n). Its rows may be strided.
        a: (m, k), C- or Fortran-contiguous.
        b: (k, n), C- or Fortran-contiguous.
        scale: The factor on the product.
    """
    cdef int m = a.shape[0], n = b.shape[1], k = a.shape[1], out_stride = get_row_stride(out)
    cdef bint a_row_major = cnp.PyArray_IS_C_CONTIGUOUS(a)
    cdef bint b_row_major = cnp.PyArray_IS_C_CONTIGUOUS(b)
    cdef int a_stride = k if a_row_major else m, b_stride = n if b_row_major else k
    cdef int b_outer_size = k if b_row_major else n
    cdef char* a_transpose = b"N" if a_row_major else b"T"
    cdef char* b_transpose = b"N" if b_row_major else b"T"
    cdef double* a_data = get_double_pointer(a)
    cdef double* b_data = get_double_pointer(b)
    cdef double* out_data = get_double_pointer(out)
    cdef bint is_long = begin_call(m, n, k)
    if m and n and k:
        with nogil:
            if m == 1:
                dgemv(b_transpose, &b_stride, &b_outer_size, &scale, b_data, &b_stride, a_data,
                      &UNIT_STRIDE, &ONE, out_data, &UNIT_STRIDE)
            else:
                dgemm(b_transpose, a_transpose, &n, &m, &k, &scale, b_data, &b_stride, a_data,
                      &a_stride, &ONE, out_data, &out_stride)
    end_call(is_long)


def add_gram(cnp.ndarray packed, cnp.ndarray rows, double scale):
    """Add `scale`·XᵀX to a packed triangle.

    Args:
        packed: (n · (n + 1) / 2,) float64, updated in place.
        rows: X, (m, n). The product is computed in its dtype, float32 or float64.
        scale: The factor on the product.
    """
    cdef int m = rows.shape[0], n = rows.shape[1]
    cdef int top, height, stride = 0
    cdef bint is_float32 = cnp.PyArray_ITEMSIZE(rows) == 4
    cdef cnp.ndarray panel = np.empty((min(n, PANEL_ROWS), n), rows.dtype)
    cdef float* x32 = get_float_pointer(rows)
    cdef double* x64 = get_double_pointer(rows)
    cdef float* panel32 = get_float_pointer(panel)
    cdef double* panel64 = get_double_pointer(panel)
    cdef double* packed_row = get_double_pointer(packed)
    cdef Py_ssize_t i, j
    cdef bint is_long = begin_call(m, n, n)
    with nogil:
        while stride < n:
            top, height = stride, min(n - stride, <int>PANEL_ROWS)
            stride = top + height
            if is_float32:
                sgemm(b"N", b"T", &top, &height, &m, &FLOAT_ONE, x32, &n, x32 + top, &n,
                      &FLOAT_ZERO, panel32, &stride)
                ssyrk(b"U", b"N", &height, &m, &FLOAT_ONE, x32 + top, &n, &FLOAT_ZERO,
                      panel32 + top, &stride)
            else:
                dgemm(b"N", b"T", &top, &height, &m, &ONE, x64, &n, x64 + top, &n, &ZERO, panel64,
                      &stride)
                dsyrk(b"U", b"N", &height, &m, &ONE, x64 + top, &n, &ZERO, panel64 + top, &stride)
            for i in range(height):
                for j in range(i * stride, i * stride + top + i + 1):
                    packed_row[j - i * stride] += scale * (panel32[j] if is_float32 else panel64[j])
                packed_row += top + i + 1
    end_call(is_long)


def unpack_triangle(cnp.ndarray packed, cnp.ndarray out, Py_ssize_t start=0):
    """Write `packed`, from row and column `start`, to the lower triangle of `out`, (n, n)."""
    cdef Py_ssize_t n = out.shape[0], i
    cdef double* packed_data = get_double_pointer(packed)
    cdef double* out_data = get_double_pointer(out)
    with nogil:
        for i in range(n):
            memcpy(out_data + i * n, packed_data + (start + i) * (start + i + 1) // 2 + start,
                   (i + 1) * sizeof(double))


def evaluate_resolvents(cnp.ndarray matrix, cnp.ndarray vectors, cnp.ndarray shifts):
    """Return sums over R = (A + s·I)⁻¹ for each shift s, from one tridiagonalisation of A.

    With A + s·I = QLDLᵀQᵀ, tr(R) is the derivative of Σ log D by s, and |Rv|² is minus that of
    vᵀRv. So one forward recurrence, with its derivative, gives all three sums.

    Args:
        matrix: A, (n, n), symmetric, in the lower triangle. Overwritten.
        vectors: (m, n) rows v. Overwritten.
        shifts: (shifts,).

    Returns:
        (3, shifts): tr(R), Σ vᵀRv and Σ |Rv|². They are NaN if A + s·I is not positive definite.
    """
    cdef int n = matrix.shape[0], m = vectors.shape[0], work_size = 64 * (n + m + 128), info = 0
    cdef Py_ssize_t count = shifts.shape[0], i, row, s
    cdef cnp.ndarray result = np.zeros((3, count))
    cdef double* sums = get_double_pointer(result)
    cdef double* a = get_double_pointer(matrix)
    cdef double* v = get_double_pointer(vectors)
    cdef const double* shift_data = get_double_pointer(shifts)
    cdef double* diagonal = <double*>allocate_scratch(2 * (3 * n + work_size + 2 * m))
    cdef double* off_diagonal = diagonal + n
    cdef double* reflectors = off_diagonal + n
    cdef double* work = reflectors + n
    cdef double* z = work + work_size  # the current element of L⁻¹Qᵀv
    cdef double* z_slopes = z + m
    cdef double pivot, pivot_slope, coupling, factor, factor_slope, square_sum, product_sum
    cdef bint is_long = begin_call(n, n, n + m)
    with nogil:
        dsytrd(b"U", &n, a, &n, diagonal, off_diagonal, reflectors, work, &work_size, &info)
        dormtr(b"L", b"U", b"T", &n, &m, a, &n, reflectors, v, &n, work, &work_size, &info)
        for s in range(count):
            pivot, pivot_slope = 1, 0
            for row in range(m):
                z[row] = z_slopes[row] = 0
            for i in range(n):
                coupling = off_diagonal[i - 1] if i else 0
                factor = coupling / pivot
                factor_slope = -factor * pivot_slope / pivot
                pivot = diagonal[i] + shift_data[s] - factor * coupling
                pivot, pivot_slope = pivot if pivot > 0 else NAN, 1 - factor_slope * coupling
                square_sum = product_sum = 0
                for row in range(m):
                    z_slopes[row] = -factor_slope * z[row] - factor * z_slopes[row]
                    z[row] = v[row * n + i] - factor * z[row]
                    square_sum += z[row] * z[row]
                    product_sum += z[row] * z_slopes[row]
                sums[s] += pivot_slope / pivot
                sums[count + s] += square_sum / pivot
                sums[2 * count + s] += (square_sum * pivot_slope / pivot - 2 * product_sum) / pivot
        free(diagonal)
    end_call(is_long)
    return result


def add_rows_by_label(cnp.ndarray sums, cnp.ndarray rows, cnp.ndarray labels, cnp.ndarray weights):
    """Compute sums[labels[i]] += weights[i] · rows[i] for each i.

    Args:
        sums: (label count, n) float64, updated in place.
        rows: (m, n) float32.
        labels: (m,) row indices of `sums`.
        weights: (m,) float64.
    """
    cdef Py_ssize_t n = rows.shape[1], i, j
    cdef const float* row_data = get_float_pointer(rows)
    cdef const int64_t* label_data = get_index_pointer(labels)
    cdef const double* weight_data = get_double_pointer(weights)
    cdef double* sum_data = get_double_pointer(sums)
    with nogil:
        for i in range(rows.shape[0]):
            for j in range(n):
                sum_data[label_data[i] * n + j] += weight_data[i] * row_data[i * n + j]


def apply_rls_block(cnp.ndarray readout, cnp.ndarray energies, cnp.ndarray lower,
                    cnp.ndarray ridges, cnp.ndarray updates, int rank, cnp.ndarray features,
                    cnp.ndarray targets, cnp.ndarray weights):
    """Apply one block step of recursive least squares (RLS).

    The inverse of the normal matrix is (LLᵀ)⁻¹ − VᵀV. Plackett (1950), "Some theorems in least
    squares".

    Args:
        readout: (outputs, n), updated in place.
        energies: (outputs, 2) `PrimalRidgeSolver.energies`, updated in place.
        lower: L, (n, n), or None for LLᵀ = diag(`ridges`).
        ridges: (n,), used only if `lower` is None.
        updates: (at least rank + m, n). Its first `rank` rows are V; the next m are written.
        rank: The number of rows of V.
        features: (m, n).
        targets: (m,) label codes, or (m, outputs) values.
        weights: (m,) positive sample weights.

    Returns:
        False, with `readout` unchanged, if rounding made the innovation covariance indefinite.
    """
    cdef int m = features.shape[0], n = features.shape[1], output_count = readout.shape[0], info = 0
    cdef bint has_labels = cnp.PyArray_NDIM(targets) == 1
    cdef const float* feature_data = get_float_pointer(features)
    cdef const int64_t* labels = get_index_pointer(targets)
    cdef const double* values = get_double_pointer(targets)
    cdef const double* weight_data = get_double_pointer(weights)
    cdef double* lower_data = get_double_pointer(lower)
    cdef double* readout_data = get_double_pointer(readout)
    cdef double* v = get_double_pointer(updates)
    cdef double* gains = v + <Py_ssize_t>rank * n
    cdef double* x = <double*>allocate_scratch(2 * <Py_ssize_t>m * (n + rank + m + output_count))
    cdef double* projections = x + m * n
    cdef double* covariance = projections + m * rank
    cdef double* errors = covariance + m * m
    cdef const double* ridge_data = get_double_pointer(ridges)
    cdef double* energy_data = get_double_pointer(energies)
    cdef double scale
    cdef Py_ssize_t i, j
    cdef bint is_long = begin_call(m, n, n + rank + output_count)
    with nogil:
        for i in range(m):
            for j in range(n):
                x[i * n + j] = feature_data[i * n + j]
                gains[i * n + j] = x[i * n + j] if lower_data else x[i * n + j] / ridge_data[j]
        if lower_data:
            solve_factored(lower_data, gains, m, n)
        if rank:
            add_inner_products(projections, x, m, v, rank, n, 1, 0)
            if m == 1:
                dgemv(b"N", &n, &rank, &MINUS_ONE, v, &n, projections, &UNIT_STRIDE, &ONE, gains,
                      &UNIT_STRIDE)
            else:
                dgemm(b"N", b"N", &n, &m, &rank, &MINUS_ONE, v, &n, projections, &rank, &ONE, gains, &n)
        add_inner_products(covariance, x, m, gains, m, n, 1, 0)
        for i in range(m):
            covariance[i * m + i] += 1 / weight_data[i]
            for j in range(output_count):
                errors[i * output_count + j] = (
                    <double>(labels[i] == j) if has_labels else values[i * output_count + j]
                )
                energy_data[2 * j] += weight_data[i] * errors[i * output_count + j] ** 2
        add_inner_products(errors, x, m, readout_data, output_count, n, -1, 1)
        if m == 1 and covariance[0] > 0:  # the BLAS call overhead would dominate
            scale = covariance[0] ** -0.5
            for j in range(n):
                gains[j] *= scale
            for i in range(output_count):
                errors[i] *= scale
                for j in range(n):
                    readout_data[i * n + j] += errors[i] * gains[j]
        else:
            dpotrf(b"U", &m, covariance, &m, &info)
            if info == 0:
                dtrsm(b"R", b"U", b"N", b"N", &n, &m, &ONE, covariance, &m, gains, &n)
                dtrsm(b"R", b"U", b"N", b"N", &output_count, &m, &ONE, covariance, &m, errors,
                      &output_count)
                dgemm(b"N", b"T", &n, &output_count, &m, &ONE, gains, &n, errors, &output_count,
                      &ONE, readout_data, &n)
        for i in range(m):
            for j in range(output_count):
                energy_data[2 * j + 1] += errors[i * output_count + j] ** 2
        free(x)
    end_call(is_long)
    return info == 0
