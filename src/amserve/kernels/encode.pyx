"""Inner loops of the encoders: image patches, the echo state network and FastRP."""

cimport numpy as cnp
from libc.math cimport sqrt, sqrtf
from libc.stdint cimport int64_t, uint32_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from amserve.kernels.arrays cimport get_float_pointer, get_index_pointer
from amserve.kernels.shorts cimport prefetch
from amserve.kernels.simd cimport LANES, vec, vload, vmax, vsplat, vstore
from amserve.kernels.transform cimport allocate_scratch, fill_signs, project, wht
from amserve.kernels.vectors cimport add_scaled, normalise

cnp.import_array()

# The keys of stored channels depend on these two constants.
cdef float VARIANCE_FLOOR = 0.004  # for pixels in [0, 1]; avoids amplifying noise in flat regions
cdef float ACTIVATION_THRESHOLD = 0.5  # in standard deviations of a filter response

cdef enum:
    PREFETCH_DISTANCE = 4  # edges
    MAX_PREFETCH_LINES = 16  # cache lines per neighbour vector


cdef struct PatchLayout:
    Py_ssize_t height, width, colours, patch, filters, grid_rows, grid_columns


cdef void pad_image(float* planes, const float* image, const PatchLayout* dims) noexcept nogil:
    """Min-max scale `image` (height, width, colours) to [0, 1] and pad it by edge replication.

    `planes` receives the result, with shape (colours, height + patch - 1, width + patch - 1).
    """
    cdef Py_ssize_t colour, y, x, margin = (dims.patch - 1) // 2
    cdef float low = image[0], high = image[0]
    cdef const float* row
    for x in range(dims.height * dims.width * dims.colours):
        low, high = min(low, image[x]), max(high, image[x])
    cdef double gain = 1 / (<double>high - low) if high > low else 0
    for colour in range(dims.colours):
        for y in range(-margin, dims.height + dims.patch - 1 - margin):
            row = image + min(max(y, 0), dims.height - 1) * dims.width * dims.colours + colour
            for x in range(-margin, dims.width + dims.patch - 1 - margin):
                planes[0] = <float>((row[min(max(x, 0), dims.width - 1) * dims.colours] - low) * gain)
                planes += 1


cdef void extract_patches(
    float* patches, Py_ssize_t patch_stride, float* means, float* squared_norms,
    const float* padded_row, const PatchLayout* dims,
) noexcept nogil:
    """Write the mean-centred patches of one image row to `patches` (width, patch_stride).

    `padded_row` points to that row in the first plane from `pad_image`. `means` and
    `squared_norms` are outputs of shape (width,).
    """
    cdef Py_ssize_t colour, dy, dx, x, width = dims.width, row_stride = width + dims.patch - 1
    cdef Py_ssize_t plane_stride = row_stride * (dims.height + dims.patch - 1)
    cdef float pixel_weight = <float>1 / (dims.colours * dims.patch * dims.patch), centred
    cdef const float* pixels
    memset(means, 0, width * sizeof(float))
    memset(squared_norms, 0, width * sizeof(float))
    for colour in range(dims.colours):
        for dy in range(dims.patch):
            pixels = padded_row + colour * plane_stride + dy * row_stride
            for dx in range(dims.patch):
                add_scaled(means, pixels + dx, pixel_weight, width)
    for colour in range(dims.colours):
        for dy in range(dims.patch):
            for dx in range(dims.patch):
                pixels = padded_row + colour * plane_stride + dy * row_stride + dx
                for x in range(width):
                    centred = pixels[x] - means[x]
                    squared_norms[x] += centred * centred
                for x in range(width):
                    patches[x * patch_stride] = pixels[x] - means[x]
                patches += 1


cdef inline float to_grid_coordinate(Py_ssize_t pixel, Py_ssize_t size, Py_ssize_t cells) noexcept nogil:
    """Map a pixel index on an axis of `size` pixels to [0, cells - 1]. Integers are cell centres."""
    return min(max((pixel + <float>0.5) * (<float>cells / size) - <float>0.5, 0), cells - 1)


cdef inline void pool_responses(
    float* cells, float coordinate, const float* responses, float gain, Py_ssize_t filters
) noexcept nogil:
    """Threshold gain · `responses` (filters,) and add it to the two cells around `coordinate`.

    The weights are those of linear interpolation. `cells` is (grid_columns + 1, filters).
    """
    cdef Py_ssize_t i, j, cell = <Py_ssize_t>coordinate
    cdef float* left = cells + cell * filters
    cdef float* right = left + filters
    cdef vec active, right_weight = vsplat(coordinate - cell), left_weight = vsplat(1) - right_weight
    for i in range(filters // LANES):
        j = i * LANES
        active = vmax(vload(responses + j) * vsplat(gain) - vsplat(ACTIVATION_THRESHOLD), vsplat(0))
        vstore(left + j, vload(left + j) + active * left_weight)
        vstore(right + j, vload(right + j) + active * right_weight)


def encode_patches(
    tuple layout, cnp.ndarray signs, cnp.ndarray images, cnp.ndarray out,
    Py_ssize_t start, Py_ssize_t stop,
):
    """Encode images[start:stop] into out[start:stop].

    Args:
        layout: The fields of `PatchLayout`, in order. `filters` is a multiple of 16.
        signs: Sign table of the patch projection, of shape (blocks, rounds, block_width).
        images: Shape (image_count, height · width · colours).
        out: Shape (image_count, grid_rows · grid_columns · filters).
        start: Index of the first image.
        stop: Index after the last image.
    """
    cdef PatchLayout dims
    dims.height, dims.width, dims.colours, dims.patch, dims.filters = layout[:5]
    dims.grid_rows, dims.grid_columns = layout[5:]
    cdef Py_ssize_t blocks = signs.shape[0], rounds = signs.shape[1], stride = signs.shape[2]
    cdef Py_ssize_t image, y, x, cell, padded_width = dims.width + dims.patch - 1
    cdef Py_ssize_t row_size = dims.grid_columns * dims.filters, out_dim = dims.grid_rows * row_size
    cdef Py_ssize_t in_dim = dims.height * dims.width * dims.colours
    cdef float epsilon = VARIANCE_FLOOR * dims.colours * dims.patch * dims.patch, grid_y, gain
    cdef float cells_per_pixel = <float>(dims.grid_rows * dims.grid_columns) / (dims.height * dims.width)
    cdef const float* sign_table = get_float_pointer(signs)
    cdef const float* source = get_float_pointer(images)
    cdef float* target = get_float_pointer(out)
    # `row_cells` has one extra cell and `cells` one extra row, so interpolation needs no bounds check.
    cdef float* responses = allocate_scratch(
        blocks * stride + (row_size + dims.filters) + (out_dim + row_size) + dims.width * (stride + 3)
        + dims.colours * (dims.height + dims.patch - 1) * padded_width
    )
    cdef float* row_cells = responses + blocks * stride
    cdef float* cells = row_cells + row_size + dims.filters
    cdef float* patches = cells + out_dim + row_size
    cdef float* means = patches + dims.width * stride
    cdef float* squared_norms = means + dims.width
    cdef float* grid_x = squared_norms + dims.width
    cdef float* planes = grid_x + dims.width
    with nogil:
        memset(patches, 0, dims.width * stride * sizeof(float))
        for x in range(dims.width):
            grid_x[x] = to_grid_coordinate(x, dims.width, dims.grid_columns)
        for image in range(start, stop):
            pad_image(planes, source + image * in_dim, &dims)
            memset(cells, 0, (out_dim + row_size) * sizeof(float))
            for y in range(dims.height):
                extract_patches(patches, stride, means, squared_norms, planes + y * padded_width, &dims)
                memset(row_cells, 0, (row_size + dims.filters) * sizeof(float))
                for x in range(dims.width):
                    if squared_norms[x]:
                        project(responses, patches + x * stride, sign_table, stride, stride, blocks, rounds)
                        gain = sqrtf(dims.filters / (squared_norms[x] + epsilon))
                        pool_responses(row_cells, grid_x[x], responses, gain, dims.filters)
                grid_y = to_grid_coordinate(y, dims.height, dims.grid_rows)
                cell = <Py_ssize_t>grid_y
                add_scaled(cells + cell * row_size, row_cells, 1 - (grid_y - cell), row_size)
                add_scaled(cells + (cell + 1) * row_size, row_cells, grid_y - cell, row_size)
            for x in range(out_dim):
                target[image * out_dim + x] = sqrtf(cells[x] * cells_per_pixel)
    free(responses)


cdef inline vec vtanh(vec x) noexcept nogil:
    """Approximate tanh within 1e-4 by Lambert's continued fraction. libm's result varies by CPU."""
    x = -vmax(-vmax(x, vsplat(-4.97)), vsplat(-4.97))  # the approximation reaches ±1 at ±4.97
    cdef vec square = x * x
    cdef vec numerator = ((square + vsplat(378)) * square + vsplat(17325)) * square
    cdef vec denominator = ((vsplat(28) * square + vsplat(3150)) * square + vsplat(62370)) * square
    return x * (numerator + vsplat(135135)) / (denominator + vsplat(135135))


def run_reservoir(
    cnp.ndarray series, cnp.ndarray input_signs, cnp.ndarray recurrent_signs, cnp.ndarray bias,
    float leak, cnp.ndarray state, cnp.ndarray out,
):
    """Update the reservoir state once per time step, and record it.

    Args:
        series: Shape (step_count, in_dim).
        input_signs: Sign table of the input projection, of shape (blocks, rounds, block_width).
        recurrent_signs: Shape (1, width), scaled by the spectral radius.
        bias: Shape (width,).
        leak: Leak rate, in (0, 1].
        state: Shape (width,), updated in place. `width` is a power of two, at least 16.
        out: Shape (step_count, units). Receives state[:units] after each step.
    """
    cdef Py_ssize_t step, i, j, step_count = series.shape[0], in_dim = series.shape[1]
    cdef Py_ssize_t blocks = input_signs.shape[0], rounds = input_signs.shape[1]
    cdef Py_ssize_t block_width = input_signs.shape[2], width = state.shape[0], units = out.shape[1]
    cdef const float* inputs = get_float_pointer(series)
    cdef const float* input_table = get_float_pointer(input_signs)
    cdef const float* recurrent_table = get_float_pointer(recurrent_signs)
    cdef const float* biases = get_float_pointer(bias)
    cdef float* x = get_float_pointer(state)
    cdef float* target = get_float_pointer(out)
    cdef float* recurrent = allocate_scratch(width + blocks * block_width)
    cdef float* projected = recurrent + width
    cdef vec activation
    with nogil:
        for step in range(step_count):
            project(projected, inputs + step * in_dim, input_table, in_dim, block_width, blocks, rounds)
            wht(recurrent, x, recurrent_table, width)
            for i in range(width // LANES):
                j = i * LANES
                activation = vtanh(vload(recurrent + j) + vload(projected + j) + vload(biases + j))
                vstore(x + j, vload(x + j) * vsplat(1 - leak) + activation * vsplat(leak))
            memcpy(target + step * units, x, units * sizeof(float))
    free(recurrent)


def fill_node_vectors(cnp.ndarray seeds, cnp.ndarray out, Py_ssize_t start, Py_ssize_t stop):
    """Fill rows [start, stop) of `out` (node_count, dim) with random ±1/√dim.

    `seeds` is uint32 of shape (node_count,), and selects the sign sequence of each row.
    """
    cdef Py_ssize_t node, dim = out.shape[1]
    cdef const uint32_t* seed = <const uint32_t*>cnp.PyArray_DATA(seeds)
    cdef float* target = get_float_pointer(out)
    with nogil:
        for node in range(start, stop):
            fill_signs(target + node * dim, dim, seed[node], 0, <float>(1 / sqrt(dim)))


def propagate_hop(
    tuple adjacency, cnp.ndarray current, cnp.ndarray out, float hop_weight, bint is_last_hop,
    cnp.ndarray keys, Py_ssize_t start, Py_ssize_t stop,
):
    """Run one FastRP iteration for nodes [start, stop).

    Args:
        adjacency: CSR matrix as (indptr, indices, data), with dtypes int64, int64 and float32.
        current: Node vectors before this hop, of shape (node_count, dim).
        out: Shaped like `current`. Receives the normalised rows of adjacency · current.
        hop_weight: Factor by which `out` is added to `keys`.
        is_last_hop: Whether to normalise the rows of `keys` afterwards.
        keys: Accumulator, shaped like `current`.
        start: Index of the first node.
        stop: Index after the last node.
    """
    cdef const int64_t* indptr = get_index_pointer(adjacency[0])
    cdef const int64_t* neighbours = get_index_pointer(adjacency[1])
    cdef const float* edge_weights = get_float_pointer(adjacency[2])
    cdef const float* source = get_float_pointer(current)
    cdef float* target = get_float_pointer(out)
    cdef float* key_data = get_float_pointer(keys)
    cdef float* row
    cdef const float* lookahead
    cdef Py_ssize_t node, edge, line, dim = keys.shape[1]
    with nogil:
        for node in range(start, stop):
            row = target + node * dim
            memset(row, 0, dim * sizeof(float))
            for edge in range(indptr[node], indptr[node + 1]):
                lookahead = source + neighbours[min(edge + PREFETCH_DISTANCE, indptr[stop] - 1)] * dim
                for line in range(min(dim // 16, <Py_ssize_t>MAX_PREFETCH_LINES)):
                    prefetch(lookahead + 16 * line)
                add_scaled(row, source + neighbours[edge] * dim, edge_weights[edge], dim)
            normalise(row, row, dim)
            if hop_weight:
                add_scaled(key_data + node * dim, row, hop_weight, dim)
            if is_last_hop:
                normalise(key_data + node * dim, key_data + node * dim, dim)
