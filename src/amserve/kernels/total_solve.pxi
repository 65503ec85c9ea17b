# Least-squares solver that fits one set of weights to some entries.
#
# It is CGLS (Hestenes and Stiefel, 1952, "Methods of conjugate gradients for solving linear
# systems") on L⁻¹ Φ w = L⁻¹ targets. L Lᵀ is the arc-cosine kernel matrix of the keys, so the
# iteration count is nearly independent of their correlation.

MAX_RELATIVE_ERROR = 1e-3  # guaranteed for the value of every stored key
MAX_PARTIAL_SUMS = 4  # bounds the memory and the parallelism of the adjoint

cdef double ERROR_LIMIT = MAX_RELATIVE_ERROR
cdef double TOLERANCE = 0.8 * MAX_RELATIVE_ERROR  # leaves a margin for rounding in recall
cdef double KERNEL_RIDGE = 1e-5  # exceeds the rounding error of float32 cosines
cdef Py_ssize_t PARTIAL_SUM_LIMIT = MAX_PARTIAL_SUMS
cdef Py_ssize_t CACHE_LIMIT = 1 << 20  # more activations are faster to recompute than to read


cdef struct Problem:
    float* weights  # (density, 2, width): the initial guess, and then the solution
    const float* unit_keys  # (row_count, unit_dim)
    const float* gram  # (row_count, row_count) cosines between the keys
    const float* targets  # (row_count, value_dim)
    Py_ssize_t row_count
    Py_ssize_t max_stalls  # iterations that do not halve the residual norm before the solver stops
    double max_slope  # bound on each row of L⁻¹ targets, above which nothing is solved
    bint is_parallel  # whether the operators may use the thread pool


# The arguments of Φ and of its adjoint.
cdef struct Operands:
    const float* unit_keys
    Py_ssize_t row_count, sum_count
    float* activations  # (row_count, density, width), or NULL if they are recomputed
    const float* weights  # input of Φ
    float* rows  # (row_count, value_dim): output of Φ, and input of the adjoint
    float* sums  # (sum_count, density, 2, width): output of the adjoint


cdef void copy_padded(float* out, Py_ssize_t width, const float* x, Py_ssize_t dim) noexcept nogil:
    """Copy `dim` floats from `x` to `out`, and zero-pad them to `width`."""
    memcpy(out, x, dim * sizeof(float))
    memset(out + dim, 0, (width - dim) * sizeof(float))


cdef double compute_arc_cosine_kernel(double cosine) noexcept nogil:
    """Return (sin θ + (π − θ) cos θ) / π (Cho and Saul, 2009, "Kernel methods for deep learning").

    To avoid libm, θ comes from five half-angle reductions and the Taylor series of arcsine.
    """
    cosine = clamp_magnitude(cosine, 1)
    cdef double s = sqrt((1 - cosine) / 2), c = sqrt((1 + cosine) / 2)
    cdef int _
    for _ in range(4):
        c = sqrt((1 + c) / 2)
        s /= 2 * c
    cdef double angle = 32 * s * (1 + s * s * (1 / 6.0 + s * s * (3 / 40.0 + s * s * 15 / 336.0)))
    return (sqrt(1 - cosine * cosine) + (M_PI - angle) * cosine) / M_PI


cdef int compute_preconditioner(float* out, const float* gram, Py_ssize_t count) except -1 nogil:
    """Write L⁻¹ to `out`, where L Lᵀ = K + KERNEL_RIDGE · I is a Cholesky factorisation.

    K is the arc-cosine kernel matrix of the cosines `gram`, the limit of Φ Φᵀ as `density` grows.
    """
    cdef Py_ssize_t i, j, k
    cdef double* upper = <double*>allocate_scratch(4 * count * count)
    cdef double* inverse = upper + count * count
    cdef double factor
    memset(inverse, 0, count * count * sizeof(double))
    # The row operations that reduce K to Lᵀ reduce the identity to L⁻¹.
    for i in range(count):
        for j in range(i, count):
            upper[i * count + j] = compute_arc_cosine_kernel(gram[i * count + j])
        upper[i * count + i] += KERNEL_RIDGE
        inverse[i * count + i] = 1
        for k in range(i):
            factor = upper[k * count + i]
            for j in range(i, count):
                upper[i * count + j] -= factor * upper[k * count + j]
            for j in range(k + 1):
                inverse[i * count + j] -= factor * inverse[k * count + j]
        factor = 1 / sqrt(max(upper[i * count + i], KERNEL_RIDGE))
        for j in range(i, count):
            upper[i * count + j] *= factor
        for j in range(i + 1):
            inverse[i * count + j] *= factor
    for i in range(count * count):
        out[i] = <float>inverse[i]
    free(upper)
    return 0


cdef void multiply_lower(
    float* out, const float* lower, bint transposed, const float* rows, Py_ssize_t count,
    Py_ssize_t dim,
) noexcept nogil:
    """Set `out` to the triangular `lower` (count, count), or its transpose, times `rows`."""
    cdef Py_ssize_t i, j
    memset(out, 0, count * dim * sizeof(float))
    for i in range(count):
        if transposed:
            for j in range(i, count):
                add_scaled(out + i * dim, rows + j * dim, lower[j * count + i], dim)
        else:
            for j in range(i + 1):
                add_scaled(out + i * dim, rows + j * dim, lower[i * count + j], dim)


cdef double compute_energy(const float* rows, Py_ssize_t count, Py_ssize_t dim) noexcept nogil:
    """Return the squared Frobenius norm of `rows` (count, dim)."""
    cdef double norm, energy = 0
    cdef Py_ssize_t i
    for i in range(count):
        norm = compute_norm(rows + i * dim, dim)
        energy += norm * norm
    return energy


cdef bint is_converged(
    const float* residual, const float* targets, Py_ssize_t count, Py_ssize_t dim
) noexcept nogil:
    cdef Py_ssize_t i
    cdef double norm
    for i in range(count):
        norm = compute_norm(targets + i * dim, dim)
        if compute_norm(residual + i * dim, dim) > TOLERANCE * (norm if norm else 1):
            return False
    return True


cdef int apply_forward(
    Network network, const Operands* operands, Py_ssize_t start, Py_ssize_t stop
) except -1 nogil:
    """Apply Φ for the rows [start, stop)."""
    cdef Py_ssize_t row, row_count, width = network.width, dim = network.value_dim
    cdef Py_ssize_t size = network.density * width, unit_dim = network.unit_dim
    cdef Py_ssize_t batch_size = 1 if operands.activations else network.get_batch_size(stop - start)
    cdef float* y = allocate_scratch(batch_size * width + network.get_scratch_size(batch_size))
    while start < stop:
        row_count = min(batch_size, stop - start)
        if operands.activations:
            network.forward_activations(y, operands.activations + start * size, operands.weights)
        else:
            for row in range(row_count):
                copy_padded(y + row * width, width, operands.unit_keys + (start + row) * unit_dim, unit_dim)
            network.forward_rows(y, row_count, operands.weights, y + batch_size * width)
        for row in range(row_count):
            memcpy(operands.rows + (start + row) * dim, y + row * width, dim * sizeof(float))
        start += row_count
    free(y)
    return 0


cdef int apply_adjoint(
    Network network, const Operands* operands, Py_ssize_t start, Py_ssize_t stop
) except -1 nogil:
    """Apply the adjoint of Φ for the partial sums [start, stop).

    Sum p covers the rows p, p + sum_count, …, so its order is independent of the thread count.
    """
    cdef Py_ssize_t index, row, width = network.width, dim = network.value_dim
    cdef Py_ssize_t size = network.density * width, unit_dim = network.unit_dim
    cdef float* y = allocate_scratch(size + 2 * width)
    cdef float* z = y + width
    for index in range(start, stop):
        memset(operands.sums + 2 * index * size, 0, 2 * size * sizeof(float))
        row = index
        while row < operands.row_count:
            if operands.activations:
                z = operands.activations + row * size
            else:
                copy_padded(z, width, operands.unit_keys + row * unit_dim, unit_dim)
                network.forward(y, z, True, NULL)
            copy_padded(y, width, operands.rows + row * dim, dim)
            network.backward(operands.sums + 2 * index * size, y, NULL, z, 1)
            row += operands.sum_count
    free(y)
    return 0


cdef int apply_operator(
    Network network, const Operands* operands, bint is_adjoint, Py_ssize_t start, Py_ssize_t stop
) except -1 nogil:
    if is_adjoint:
        return apply_adjoint(network, operands, start, stop)
    return apply_forward(network, operands, start, stop)


def apply_operator_chunk(
    Network network, uintptr_t operands, bint is_adjoint, Py_ssize_t start, Py_ssize_t stop
):
    """Call `apply_operator` from the thread pool. `operands` is an address."""
    with nogil:
        apply_operator(network, <const Operands*>operands, is_adjoint, start, stop)


cdef int run_operator(
    Network network, const Operands* operands, bint is_adjoint, bint is_parallel
) except -1 nogil:
    cdef Py_ssize_t count = operands.sum_count if is_adjoint else operands.row_count
    if not is_parallel:
        return apply_operator(network, operands, is_adjoint, 0, count)
    with gil:
        run_in_parallel(
            apply_operator_chunk, count, network.forward_nanos * operands.row_count / count,
            network, <uintptr_t>operands, is_adjoint,
        )
    return 0


cdef int solve_problem(Network network, const Problem* problem) except -1 nogil:
    """Apply the minimum-norm update that maps the keys to the targets. The caller verifies it.

    Returns:
        0 if the targets exceed `max_slope`, and otherwise 1.
    """
    cdef Py_ssize_t i, count = problem.row_count, dim = network.value_dim, width = network.width
    cdef Py_ssize_t size = 2 * network.density * width, stall_count = 0
    cdef Py_ssize_t sum_count = min(1 + count // 16, PARTIAL_SUM_LIMIT)
    cdef Py_ssize_t cache_size = count * size // 2 if count * size // 2 <= CACHE_LIMIT else 0
    cdef float* direction = allocate_scratch(
        (1 + sum_count) * size + cache_size + count * (4 * dim + count)
    )
    cdef float* gradient = direction + size
    cdef float* cache = gradient + sum_count * size
    cdef float* rows = cache + cache_size
    cdef float* residual = rows + count * dim
    cdef float* whitened_residual = residual + count * dim
    cdef float* whitened_delta = whitened_residual + count * dim
    cdef float* preconditioner = whitened_delta + count * dim
    cdef float* activations = cache if cache_size else NULL
    cdef Operands operands = Operands(
        problem.unit_keys, count, sum_count, activations, problem.weights, rows, gradient
    )
    cdef double energy, curvature, previous_energy = INFINITY, energy_goal = INFINITY
    cdef float step
    try:
        compute_preconditioner(preconditioner, problem.gram, count)
        multiply_lower(rows, preconditioner, False, problem.targets, count, dim)
        for i in range(count):
            if compute_norm(rows + i * dim, dim) > problem.max_slope:
                return 0
        for i in range(count if cache_size else 0):
            copy_padded(
                cache + i * size // 2, width, problem.unit_keys + i * network.unit_dim,
                network.unit_dim,
            )
            network.forward(gradient, cache + i * size // 2, True, NULL)
        run_operator(network, &operands, False, problem.is_parallel)
        for i in range(count * dim):
            residual[i] = problem.targets[i] - rows[i]
        multiply_lower(whitened_residual, preconditioner, False, residual, count, dim)
        memset(direction, 0, size * sizeof(float))
        operands.weights = direction
        while stall_count < problem.max_stalls:
            if is_converged(residual, problem.targets, count, dim):
                break
            multiply_lower(rows, preconditioner, True, whitened_residual, count, dim)
            run_operator(network, &operands, True, problem.is_parallel)
            for i in range(1, sum_count):
                add_scaled(gradient, gradient + i * size, 1, size)
            energy = compute_energy(gradient, network.density, 2 * width)
            step = <float>(energy / previous_energy)
            for i in range(size):
                direction[i] = direction[i] * step + gradient[i]
            run_operator(network, &operands, False, problem.is_parallel)
            multiply_lower(whitened_delta, preconditioner, False, rows, count, dim)
            curvature = compute_energy(whitened_delta, count, dim)
            if not (energy > 0 and curvature > 0):
                break
            step, previous_energy = <float>(energy / curvature), energy
            add_scaled(problem.weights, direction, step, size)
            add_scaled(residual, rows, -step, count * dim)
            add_scaled(whitened_residual, whitened_delta, -step, count * dim)
            stall_count += 1
            energy = compute_energy(whitened_residual, count, dim)
            if energy < energy_goal:
                energy_goal, stall_count = energy / 4, 0
        return 1
    finally:
        free(direction)


def solve_weights(
    Network network, cnp.ndarray weights, cnp.ndarray unit_keys, cnp.ndarray gram,
    cnp.ndarray targets, Py_ssize_t max_stalls,
):
    """Update `weights` in place. `Problem` describes the arguments, which are float32."""
    cdef Problem problem = Problem(
        get_float_pointer(weights), get_float_pointer(unit_keys), get_float_pointer(gram),
        get_float_pointer(targets), len(targets), max_stalls, INFINITY,
        len(targets) * network.forward_nanos >= 2 * MIN_CHUNK_NANOS,
    )
    with nogil:
        solve_problem(network, &problem)
