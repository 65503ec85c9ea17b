"""The Walsh-Hadamard transform (WHT), and Sean O'Connor's fast random projection built on it."""

import math

import numpy as np
from numpy.typing import ArrayLike

from amserve.api.conversion import as_floats
from amserve.api.errors import InvalidArgument
from amserve.arrays import Floats
from amserve.encoders.validation import MAX_SEED, check_integer
from amserve.kernels import transform
from amserve.kernels.parallel import run_in_parallel
from amserve.kernels.transform import project_rows, try_wht_fast_path

MAX_PROJECTION_DIM = 1 << 24
# A narrow block has few distinct directions, so low-dimensional input is padded to this width.
MIN_EXPANSION_WIDTH = 256


def next_power_of_two(dim: int) -> int:
    """Return the smallest power of two that is at least `dim`."""
    return 1 << max(dim - 1, 0).bit_length()


def estimate_wht_nanos(width: int) -> float:
    """Return the approximate time of one transform of `width` floats, in nanoseconds."""
    return 5 + width / 8


def wht(x: ArrayLike, out: Floats | None = None) -> Floats:
    """Compute the orthonormal Walsh-Hadamard transform along the last axis.

    The transform is its own inverse, and its outputs are in natural (Sylvester) order.

    Args:
        x: Shape (..., width), where `width` is a power of two.
        out: float32 array shaped like `x` that receives the result. `out=x` works in place.

    Returns:
        `out`, or a new float32 array shaped like `x`.

    Raises:
        InvalidArgument: A shape or dtype is invalid, or `out` is read-only or partly overlaps `x`.
    """
    if (result := try_wht_fast_path(x, out)) is not None:
        return result
    rows = as_floats(x, "x")
    if rows.ndim == 0:
        raise InvalidArgument("x must be an array, got a scalar", argument="x")
    width = rows.shape[-1]
    if width != (padded := next_power_of_two(width)):
        message = f"x.shape[-1] must be a power of two, got {width}; pad it to {padded}"
        raise InvalidArgument(message, argument="x")
    if out is not None:
        _check_out(out, x, rows.shape)
    direct = out is not None and out.flags.c_contiguous and out.flags.aligned
    result = out if out is not None and direct else transform.aligned_empty(*rows.shape)
    row_count = rows.size // width
    run_in_parallel(transform.transform_rows, row_count, estimate_wht_nanos(width), rows, result)
    if out is None or direct:
        return result
    out[...] = result
    return out


def _check_out(out: object, x: object, shape: tuple[int, ...]) -> None:
    if not isinstance(out, np.ndarray) or out.dtype != np.float32:
        actual = getattr(out, "dtype", type(out).__name__)
        raise InvalidArgument(f"out must be a NumPy array of float32, got {actual}", argument="out")
    if out.shape != shape:
        message = f"out must have the shape of x, {shape}, got {out.shape}"
        raise InvalidArgument(message, argument="out")
    if not out.flags.writeable:
        raise InvalidArgument("out is read-only", argument="out")
    if out is x or not np.shares_memory(source := np.asarray(x), out):
        return
    if (source.ctypes.data, source.strides) != (out.ctypes.data, out.strides):
        raise InvalidArgument("out partly overlaps x; pass x or a separate array", argument="out")


class RandomProjection:
    """A fixed random linear map that preserves inner products in expectation, in O(n log n) time.

    The input is zero-padded to `width`. Each of `blocks` copies goes through `rounds` rounds of
    random sign flips and a WHT, and the first `out_dim` outputs are kept.

    Args:
        in_dim: Length of an input vector.
        out_dim: Length of an output vector.
        rounds: Number of rounds, from 1 to 3.
        seed: Seed of the sign flips, from 0 to 2³² - 1.

    Attributes:
        signs: Scaled sign table of shape (blocks, rounds, width).
        row_nanos: Estimated time per input vector, in nanoseconds.
    """

    def __init__(self, in_dim: int, out_dim: int, rounds: int = 2, seed: int = 0) -> None:
        self.in_dim = check_integer("in_dim", in_dim, 1, MAX_PROJECTION_DIM)
        self.out_dim = check_integer("out_dim", out_dim, 1, MAX_PROJECTION_DIM)
        self.rounds = check_integer("rounds", rounds, 1, 3)
        self.seed = check_integer("seed", seed, 0, MAX_SEED)
        self.width = next_power_of_two(self.in_dim)
        if self.rounds > 1:  # with one round, extra padding would only duplicate outputs
            self.width = max(self.width, min(next_power_of_two(self.out_dim), MIN_EXPANSION_WIDTH))
        self.blocks = -(-self.out_dim // self.width)
        table = transform.generate_sign_table(self.blocks * self.rounds, self.width, self.seed)
        self.signs = table.reshape(self.blocks, self.rounds, self.width)
        self.signs[:, -1] *= np.float32(math.sqrt(self.width / self.out_dim))
        self.row_nanos = self.blocks * self.rounds * estimate_wht_nanos(self.width)

    def __call__(self, x: ArrayLike) -> Floats:
        """Project the last axis of `x`.

        Args:
            x: Shape (..., in_dim).

        Returns:
            float32 array of shape (..., out_dim).
        """
        x = as_floats(x, "x")
        if x.ndim == 0 or x.shape[-1] != self.in_dim:
            actual = x.shape[-1] if x.ndim else "a scalar"
            message = f"x.shape[-1]: expected {self.in_dim}, got {actual}"
            raise InvalidArgument(message, argument="x")
        out = np.empty((*x.shape[:-1], self.out_dim), np.float32)
        run_in_parallel(project_rows, x.size // self.in_dim, self.row_nanos, x, self.signs, out)
        return out

    def __reduce__(self) -> tuple[type[RandomProjection], tuple[int, int, int, int]]:
        return type(self), (self.in_dim, self.out_dim, self.rounds, self.seed)

    def __repr__(self) -> str:
        dims = f"{self.in_dim}, {self.out_dim}"
        return f"RandomProjection({dims}, rounds={self.rounds}, seed={self.seed})"
