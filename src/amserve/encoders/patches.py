"""Image features: random WHT filters on local patches, average-pooled over a grid.

The pipeline follows Coates, Lee and Ng (2011), "An analysis of single-layer networks in
unsupervised feature learning", with a random projection in place of learnt filters.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from amserve.api.conversion import as_floats
from amserve.api.errors import InvalidArgument
from amserve.api.limits import MAX_DIM
from amserve.arrays import Floats
from amserve.encoders.projection import RandomProjection
from amserve.encoders.validation import check_integer, check_vectors
from amserve.kernels.encode import encode_patches
from amserve.kernels.parallel import run_in_parallel

DEFAULT_PATCH, DEFAULT_FILTERS, DEFAULT_GRID = 4, 64, 6
_MAX_SIDE = 8192
_MAX_COLOURS = 16


class Patches:
    """Encode images as pooled local features that are invariant to brightness and contrast.

    The patch around each pixel is contrast-normalised, projected and thresholded. The key holds
    the square roots of the average activations around each grid point, `out_dim` values in all.

    Args:
        image: Image shape in pixels, as (height, width) or (height, width, colours).
        patch: Side length of a patch, in pixels.
        filters: Number of random filters, a multiple of 16.
        grid: Number of pooling cells along each image axis.
        seed: Seed of the filters.
    """

    def __init__(
        self,
        image: Sequence[int],
        patch: int = DEFAULT_PATCH,
        filters: int = DEFAULT_FILTERS,
        grid: int = DEFAULT_GRID,
        seed: int = 0,
    ) -> None:
        if not isinstance(image, Sequence) or len(image) not in (2, 3):
            message = f"image must be (height, width) or (height, width, colours), got {image!r}"
            raise InvalidArgument(message, argument="image")
        height = check_integer("image height", image[0], 1, _MAX_SIDE)
        width = check_integer("image width", image[1], 1, _MAX_SIDE)
        colours = check_integer("image colours (last axis)", (*image, 1)[2], 1, _MAX_COLOURS)
        patch = check_integer("patch", patch, 2, 16)
        filters = check_integer("filters", filters, 16, 1024)
        if filters % 16:
            message = f"filters must be a multiple of 16, got {filters}"
            raise InvalidArgument(message, argument="filters")
        grid = check_integer("grid", grid, 1, math.isqrt(MAX_DIM // filters))
        grid_shape = min(grid, height), min(grid, width)
        self.image = (height, width, colours)[: len(image)]
        self.in_dim = math.prod(self.image)
        self.out_dim = math.prod(grid_shape) * filters
        self._layout = (height, width, colours, patch, filters, *grid_shape)
        self._projection = RandomProjection(patch * patch * colours, filters, seed=seed)
        self.row_nanos = height * width * (self._projection.row_nanos + self._projection.in_dim)

    def __call__(self, images: ArrayLike) -> Floats:
        """Encode one image or a batch.

        Args:
            images: Shape `image` or (in_dim,), with an optional leading batch axis.

        Returns:
            Keys of shape (out_dim,) or (image_count, out_dim).
        """
        pixels = as_floats(images, "images")
        for shape in (self.image, (self.in_dim,)):
            if pixels.shape in (shape, (*pixels.shape[:1], *shape)):
                break
        else:
            expected = f"shape {self.image} or ({self.in_dim},), with an optional batch axis"
            message = f"images: expected {expected}, got {pixels.shape}"
            raise InvalidArgument(message, argument="images")
        rows = pixels.reshape(-1, self.in_dim)
        check_vectors(rows, self.in_dim, "images")
        keys = np.empty((*pixels.shape[: -len(shape)], self.out_dim), np.float32)
        signs = self._projection.signs
        run_in_parallel(encode_patches, len(rows), self.row_nanos, self._layout, signs, rows, keys)
        return keys
