"""Sparse distributed representations (SDRs): binary keys with few active bits."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from amserve.api.conversion import as_floats
from amserve.api.errors import InvalidArgument
from amserve.api.limits import MAX_DIM
from amserve.arrays import Floats
from amserve.encoders.projection import RandomProjection
from amserve.encoders.validation import check_integer, check_vectors
from amserve.kernels.parallel import run_in_parallel

type Bits = NDArray[np.bool_]
_BLOCK_FLOATS = 1 << 17  # one block of projections fits in the L2 cache


class SparseBits:
    """Encode vectors as SDRs, by k-winners-take-all over a random projection.

    The overlap of two codes grows with the cosine similarity of their vectors. A zero vector has
    no active bits.

    Args:
        in_dim: Length of an input vector.
        bits: Length of a code.
        active: Number of active bits per code.
        seed: Seed of the projection.
    """

    def __init__(self, in_dim: int, bits: int = 2048, active: int = 40, seed: int = 0) -> None:
        self.bits = check_integer("bits", bits, 1, MAX_DIM)
        self.active = check_integer("active", active, 1, self.bits)
        # With fewer rounds, inputs that have few distinct values produce many tied outputs.
        self._projection = RandomProjection(in_dim, self.bits, rounds=3, seed=seed)
        self.in_dim = self._projection.in_dim

    def __call__(self, vectors: ArrayLike) -> Bits:
        """Encode one vector or a batch.

        Args:
            vectors: Shape (in_dim,) or (row_count, in_dim).

        Returns:
            Booleans of shape (bits,) or (row_count, bits).
        """
        array = as_floats(vectors, "vectors")
        if array.ndim not in (1, 2):
            message = f"vectors must be one vector or a batch, got shape {array.shape}"
            raise InvalidArgument(message, argument="vectors")
        rows = np.atleast_2d(array)
        check_vectors(rows, self.in_dim, "vectors")
        out = np.empty((len(rows), self.bits), np.bool_)
        run_in_parallel(self._encode_rows, len(rows), 2 * self.bits, rows, out)
        return out if array.ndim == 2 else out[0]

    def _encode_rows(self, rows: Floats, out: Bits, start: int, stop: int) -> None:
        block_rows = 1 + _BLOCK_FLOATS // self.bits
        for offset in range(start, stop, block_rows):
            block = slice(offset, min(offset + block_rows, stop))
            scores = self._projection(rows[block])
            thresholds = np.partition(scores, -self.active)[:, -self.active]
            codes = np.greater_equal(scores, thresholds[:, None], out=out[block])
            # Break ties by lowest index, because the order from np.partition depends on the CPU.
            for row in np.flatnonzero(codes.sum(axis=1, dtype=np.int32) > self.active):
                tied = np.flatnonzero(scores[row] == thresholds[row])
                codes[row, tied[self.active - np.count_nonzero(codes[row]) :]] = False
            codes[~rows[block].any(axis=1)] = False


class _RecallResult(Protocol):
    values: Any
    found: Any


def category_bits(recalled: _RecallResult, repeat: int = 1) -> Bits:
    """Binarise recalled values: a bit is set where the value is positive and the cue is a hit.

    Args:
        recalled: Result of `recall` on a channel whose values are +1 for each category that
            applies and -1 for the others.
        repeat: Number of copies of each bit, which sets its weight within a larger SDR.

    Returns:
        Booleans of shape (..., value_dim · repeat).
    """
    repeat = check_integer("repeat", repeat, 1, MAX_DIM)
    if not isinstance(getattr(recalled, "values", None), np.ndarray):
        message = "recalled must be the result of recall on a channel of values"
        raise InvalidArgument(message, argument="recalled")
    positive = (recalled.values > 0) & np.asarray(recalled.found)[..., None]
    return np.repeat(positive, repeat, axis=-1)
