"""Sizes and random connections of the sparse code. kernels/sparse_encoder.pyx computes it."""

import math

import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Indices
from amserve.encoders.projection import next_power_of_two
from amserve.kernels.parallel import run_in_parallel
from amserve.kernels.sparse_encoder import (
    DRIFT_FEATURES,
    GROUPS_PER_TILE,
    UNITS_PER_TILE,
    EncoderKernel,
)
from amserve.kernels.transform import generate_sign_table
from amserve.memories.sparse.allocation import allocate_zeros
from amserve.memories.sparse.postings import Codes
from amserve.memories.sparse.table import EntryTable
from amserve.memories.sparse.whitening import WhiteningTransform

ACTIVE_UNITS = 64
_MAX_BLOCK_FEATURES = 2048


class SparseEncoder:
    """The k-winners-take-all encoder of a memory that had `entry_count` entries at its last fit.

    With `whitening=None` it has no units, and a row joins only its digest bucket and scope list.
    `width` overrides the number of units, a power of two.
    """

    def __init__(
        self,
        key_dim: int,
        seed: int,
        whitening: WhiteningTransform | None,
        entry_count: int,
        width: int | None = None,
    ) -> None:
        self.whitening = whitening
        # More units shorten the posting lists but slow every encoding, so they grow as √n.
        default_width = next_power_of_two(int(400 * math.sqrt(entry_count)))
        width = width or min(max(default_width, 1 << 14), 1 << 21)
        self.width, self.active_units = (width, ACTIVE_UNITS) if whitening else (0, 0)
        no_axes = np.zeros((0, key_dim), np.float32)
        whitening = whitening or WhiteningTransform(no_axes, np.zeros(0, np.float32), False)
        block_size = max(next_power_of_two(whitening.output_dim), GROUPS_PER_TILE)
        block_count = min(max(1024 // block_size, 1), 8)
        feature_count = min(block_size, _MAX_BLOCK_FEATURES)
        signs = generate_sign_table(2 * block_count, block_size, seed).reshape(-1, 2, block_size)
        tile_count = self.width // UNITS_PER_TILE
        taps = _generate_taps(tile_count, block_count, feature_count, seed, signs.size)
        bucket_count = max(next_power_of_two(entry_count // 2), 256)
        self.kernel = EncoderKernel(whitening, signs, feature_count, taps, bucket_count)
        self.first_scope_list = self.width + bucket_count
        self.nbytes = whitening.axes.nbytes + signs.nbytes + taps.nbytes
        self._sum_count = DRIFT_FEATURES + len(whitening.axes) + key_dim if self.width else 0
        self._feature_nanos = 300 + (len(whitening.axes) + 16) * key_dim / 25
        self.row_nanos = self._feature_nanos + self.width / 100

    def encode_rows(self, table: EntryTable, start: int, row_count: int) -> tuple[Codes, Indices]:
        """Return the codes of `row_count` rows from `start`, and the sums for `FitBaseline`."""
        codes = allocate_zeros((row_count, 2 + self.active_units), np.uint32)
        sums = np.zeros(self._sum_count, np.int64)
        arguments = table.keys, start, codes, sums
        run_in_parallel(self.kernel.encode_rows, row_count, self.row_nanos, *arguments)
        return codes, sums

    def subtract_rows(self, table: EntryTable, rows: NDArray[np.int32], sums: Indices) -> None:
        """Subtract from `sums` what `encode_rows` returned for `rows`."""
        if self.width:
            arguments = table.keys, rows, sums
            run_in_parallel(self.kernel.subtract_rows, len(rows), self._feature_nanos, *arguments)


def _generate_taps(
    tile_count: int, block_count: int, feature_count: int, seed: int, stream_offset: int
) -> NDArray[np.uint16]:
    """Return the (tile_count, 16) offsets of each tile's inputs in the feature pool.

    A tile's inputs are distinct features of one rotation, so all units have the same norm.
    """
    bits = generate_sign_table(tile_count * 17, 16, seed, stream_offset).reshape(-1, 17, 16) < 0
    draws = (bits << np.arange(16)).sum(axis=2)
    stride = feature_count // 16
    features = np.arange(16) * stride + (draws[:, :16] >> 1) % stride + draws[:, 16:]
    # Each block has two segments in the pool: its features and their negation.
    segments = 2 * (np.arange(tile_count)[:, None] % block_count) + (draws[:, :16] & 1)
    offsets = segments * (feature_count + GROUPS_PER_TILE) + features % feature_count
    return np.asarray(offsets, np.uint16)
