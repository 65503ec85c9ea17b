"""Streaming ridge regression in the primal form, whose size is independent of the row count.

`SufficientStatistics` accumulates the normal equations (Hoerl and Kennard, 1970, "Ridge regression:
biased estimation for nonorthogonal problems"). `PrimalRidgeSolver` holds their solution and updates
it by recursive least squares (RLS).

Throughout, `features` is (rows, width), `targets` is (rows,) label codes, which stand for one-hot
rows, or (rows, outputs) float64 values, and `weights` is (rows,) sample weights.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amserve.api.errors import CorruptData
from amserve.arrays import Arrays, Doubles, Floats
from amserve.kernels import linalg
from amserve.kernels.recursive import apply_rls_row, compute_tiled_inverse
from amserve.learning.cholesky import factorise_with_jitter
from amserve.learning.gcv import select_dual_ridge, select_primal_ridge
from amserve.learning.padding import pad_rows
from amserve.storage.validation import require_array

type Targets = NDArray[Any]
type FeatureRows = tuple[Floats, Targets, Doubles]  # features, targets and weights

_MAX_FLOAT64_WIDTH = 512  # wider rows are multiplied in float32, twice as fast, summed in float64
MAX_TILED_WIDTH = 512  # a wider explicit inverse does not fit in cache
_UPDATE_STEP_ELEMENTS = 1 << 15  # the smallest increment of a solver's buffer
_MAX_RLS_ROWS = 128  # per block step
_MAX_RLS_ERRORS = 1 << 22  # rows × outputs per block step, which bounds its scratch buffer
# GCV is cubic in the width. Random features are exchangeable, so this many represent them all.
_MAX_GCV_RANDOM_FEATURES = 384


def get_update_capacity(row_count: int, width: int) -> int:
    """Return the rows that a solver of `width` allocates when `row_count` have been added."""
    step = max(_UPDATE_STEP_ELEMENTS // width, 1 << max(row_count.bit_length() - 4, 0))
    return -(-row_count // step) * step


def encode_targets(targets: Targets, output_count: int) -> Doubles:
    """Return `targets` as (rows, `output_count`) values."""
    return targets if targets.ndim == 2 else np.equal.outer(targets, range(output_count)) * 1.0


class PrimalRidgeSolver:
    """A ridge solution, with a Cholesky factor and low-rank updates of its inverse P.

    Args:
        readout: (outputs, width) regression coefficients, which `add_rows` updates in place.
        lower: (width, width) Cholesky factor of the normal matrix, or None for diag(`ridges`).
            That is the dual form, whose size is proportional to the number of added rows.
        ridges: (width,) the ridge of each feature.
        max_updates: The total number of rows that `add_rows` may be given.

    Attributes:
        energies: (outputs, 2): each output's weighted sum of squared targets, and its ridge loss,
            which is that of the residuals plus the penalty.
    """

    dtype = np.float64  # of a `readout` that `add_rows` does not round

    def __init__(
        self, readout: Doubles, lower: Doubles | None, ridges: Doubles, max_updates: int
    ) -> None:
        self.readout: NDArray[Any] = readout
        self._lower, self._ridges = lower, ridges
        self._updates, self._max_updates = np.empty((0, readout.shape[1])), max_updates
        self.energies, self._rank = np.zeros((len(readout), 2)), 0
        self._tiles: Doubles | None = None  # the explicit inverse, while rows arrive one at a time

    @property
    def updates(self) -> Doubles:
        """V, (added rows, width), such that P has decreased by VᵀV. Rows are only appended."""
        return self._updates[: self._rank]

    @property
    def nbytes(self) -> int:
        factor_bytes = 0 if self._lower is None else self._lower.nbytes
        return self.readout.nbytes + factor_bytes + self._updates.nbytes

    def reserve(self, row_count: int) -> None:
        """Allocate for `row_count` added rows in total."""
        if row_count > len(self._updates):
            updates, width = self.updates, self._updates.shape[1]
            capacity = min(get_update_capacity(row_count, width), self._max_updates)
            self._updates = np.empty((capacity, width))
            self._updates[: len(updates)] = updates

    def add_rows(self, features: Floats, targets: Targets, weights: Doubles) -> bool:
        """Update the solution with more rows. The module docstring gives the shapes.

        Returns:
            False if a new factorisation is cheaper or necessary. This solver is then invalid.
        """
        row_count, width = features.shape
        if row_count > _MAX_RLS_ROWS or row_count * len(self.readout) > _MAX_RLS_ERRORS:
            # RLS costs 2·width² per row, and a factorisation width³/3.
            if self._lower is not None and row_count > width // 6:
                return False
            self.reserve(self._rank + row_count)
            size = min(_MAX_RLS_ROWS, _MAX_RLS_ERRORS // len(self.readout))
            blocks = (slice(i, i + size) for i in range(0, row_count, size))
            return all(self.add_rows(features[i], targets[i], weights[i]) for i in blocks)
        rank = self._rank
        if rank + row_count > len(self._updates):
            self.reserve(rank + row_count)
        self._rank += row_count
        if row_count > 1:
            self._tiles = None
        elif not rank and self._lower is not None and width <= MAX_TILED_WIDTH:
            self._tiles = compute_tiled_inverse(self._lower)
        step = self._updates, rank, features, targets, weights
        if self._tiles is not None:
            return apply_rls_row(self.readout, self.energies, self._tiles, *step)
        self.readout = self.readout.astype(np.float64, copy=False)
        return linalg.apply_rls_block(self.readout, self.energies, self._lower, self._ridges, *step)

    def add_outputs(self, output_count: int) -> None:
        """Extend to `output_count` outputs, whose targets have been 0 so far."""
        self.readout = pad_rows(self.readout, output_count)
        self.energies = pad_rows(self.energies, output_count)

    def compute_variances(self, features: Floats) -> Doubles:
        """Return φᵀPφ for each row φ of `features`. Times its weight, that is its leverage."""
        rows = features.astype(np.float64)
        projections = linalg.multiply_matrices(rows, self.updates.T)
        if self._lower is None:
            rows /= np.sqrt(self._ridges)
        else:
            linalg.solve_lower(self._lower, len(self._lower), rows, False)
        variances: Doubles = np.einsum("ij,ij->i", rows, rows)
        variances -= np.einsum("ij,ij->i", projections, projections)
        return variances

    def compute_gains(self, features: Floats) -> Doubles:
        """Return the RLS gain direction Pφ of each row φ of `features`, as (rows, width)."""
        gains = features.astype(np.float64)
        projections = linalg.multiply_matrices(gains, self.updates.T)
        if self._lower is None:
            gains /= self._ridges
        else:
            linalg.solve_cholesky(self._lower, gains)
        linalg.add_product(gains, projections, self.updates, -1)
        return gains


class SufficientStatistics:
    """The weighted sums ΦᵀΦ and YᵀΦ. They exclude the ridge, so `decay` does not weaken it.

    `total_weight`, `target_sums` and `centre_targets` require the last feature to be 1.

    Args:
        width: The number of features.
        max_updates: The number of rows that a solver from `fit` can take, including those passed
            to `fit`.
    """

    def __init__(self, width: int, max_updates: int) -> None:
        self._width, self._max_updates = width, max_updates
        self._gram = np.zeros(0)  # a packed triangle, allocated by the first `add_rows`
        self._moments = np.zeros((0, width))
        self._squares = np.zeros(0)  # Σ w·y² of each output
        self._weight_sums = np.zeros(2)  # Σ w and Σ w²

    @property
    def nbytes(self) -> int:
        return self._gram.nbytes + self._moments.nbytes

    @property
    def is_empty(self) -> bool:
        """Whether no row has been added, in which case `fit` may use the dual form."""
        return not len(self._gram)

    @property
    def total_weight(self) -> float:
        """The sum of the sample weights."""
        return float(self._gram[-1]) if len(self._gram) else 0

    @property
    def target_sums(self) -> Doubles:
        """(outputs,) weighted sums of the targets."""
        return self._moments[:, -1]

    def copy(self, output_count: int) -> SufficientStatistics:
        """Return an independent copy with at least `output_count` outputs."""
        result = SufficientStatistics(self._width, self._max_updates)
        result._gram, result._weight_sums = self._gram.copy(), self._weight_sums.copy()
        result._squares = pad_rows(self._squares.copy(), output_count)
        result._moments = pad_rows(self._moments.copy(), output_count)
        return result

    def add_rows(self, features: Floats, targets: Targets, weights: Doubles) -> None:
        """Add one or more rows to the sums. The module docstring gives the shapes."""
        self._gram = pad_rows(self._gram, self._width * (self._width + 1) // 2)
        max_weight = weights.max()
        if max_weight == 0:
            return
        rows: NDArray[Any] = (
            features if self._width > _MAX_FLOAT64_WIDTH else features.astype(float)
        )
        if weights.min() < max_weight:
            rows = rows * np.sqrt(weights / max_weight).astype(rows.dtype)[:, None]
        linalg.add_gram(self._gram, rows, max_weight)
        self._weight_sums += weights.sum(), np.square(weights).sum()
        if targets.ndim == 1:
            self._squares += np.bincount(targets, weights, len(self._squares))
            linalg.add_rows_by_label(self._moments, features, targets, weights)
        else:
            weighted_targets = targets * weights[:, None]
            self._squares += np.einsum("ij,ij->j", weighted_targets, targets)
            self._moments += linalg.multiply_matrices(weighted_targets.T, features.astype(float))

    def centre_targets(self, offset: Floats) -> Floats:
        """Subtract the mean from the accumulated targets.

        Args:
            offset: (outputs,) value that has already been subtracted from them.

        Returns:
            (outputs,) new offset: the weighted mean of the original targets.
        """
        mean: Floats = (offset + self.target_sums / max(self._gram[-1], 1e-300)).astype(np.float32)
        feature_sums = self._gram[-self._width :]
        shift = np.subtract(mean, offset, dtype=float)
        self._squares += shift * (shift * self._gram[-1] - 2 * self.target_sums)
        np.maximum(self._squares, 0, out=self._squares)
        self._moments -= shift[:, None] * feature_sums
        return mean

    def decay(self, factor: float) -> None:
        """Multiply the weight of every accumulated row by `factor`."""
        self._gram *= factor
        self._moments *= factor
        self._squares *= factor
        self._weight_sums *= factor, factor**2

    def clear_output(self, index: int) -> None:
        """Set output `index` of every accumulated row to 0."""
        self._moments[index], self._squares[index] = 0, 0

    def restore_noise(self, original: SufficientStatistics, losses: Doubles) -> None:
        """Give rows whose targets are a model's predictions the noise of that model's own rows.

        Args:
            original: The statistics of the model's rows.
            losses: (outputs,) its ridge losses.
        """
        self._squares += np.maximum(losses, 0)
        self._weight_sums = original._weight_sums.copy()

    def select_ridges(
        self,
        candidates: Sequence[Doubles],
        rows: FeatureRows | None = None,
        output_count: int = 0,
        random_count: int = 0,
        degree_cost: float = 1,
    ) -> Doubles:
        """Return the (width,) ridges with the best GCV score. The statistics do not change.

        Args:
            candidates: Each is (width,) relative penalties, of which the result is a multiple.
            rows: Rows to include besides the accumulated ones. There must be one in total.
            output_count: The number of outputs of `rows`.
            random_count: The number of leading features that are exchangeable random features.
            degree_cost: See `gcv`.
        """
        start = max(random_count - _MAX_GCV_RANDOM_FEATURES, 0)
        if rows and not len(self._gram) and len(rows[0]) < self._width - start:
            results = [
                _select_for_rows(rows, penalties, output_count, degree_cost)
                for penalties in candidates
            ]
        else:
            tail = self._slice_features(start).copy(output_count)
            if rows and len(rows[0]):
                tail.add_rows(np.ascontiguousarray(rows[0][:, start:]), *rows[1:])
            # Each stands for several. Its penalty should fall in proportion if they span the
            # target, and not at all if they are far too few; this is the geometric mean.
            shares = np.ones(tail._width)
            shares[: random_count - start] = (1 - start / max(random_count, 1)) ** 0.5
            rounding = _get_rounding_error(self._width)
            results = [
                tail._select(shares * each[start:], rounding, degree_cost) for each in candidates
            ]
        best = min(range(len(results)), key=lambda index: results[index][1])
        return results[best][0] * candidates[best]

    def _slice_features(self, start: int) -> SufficientStatistics:
        """Return the statistics of the features from `start`, for reading."""
        if not start:
            return self
        result = SufficientStatistics(size := self._width - start, 0)
        result._moments, result._squares = self._moments[:, start:], self._squares
        result._weight_sums = self._weight_sums
        if len(self._gram):
            linalg.unpack_triangle(self._gram, gram := np.empty((size, size)), start)
            result._gram = gram[np.tri(size, dtype=bool)]
        return result

    def _select(
        self, penalties: Doubles, rounding: float, degree_cost: float
    ) -> tuple[float, float]:
        """Return the best multiple of `penalties`, and its GCV score."""
        linalg.unpack_triangle(self._gram, gram := np.zeros((self._width, self._width)))
        min_ridge, scales = abs(gram.trace()) * rounding, penalties**-0.5
        gram *= scales
        gram *= scales[:, None]
        square_sum, (weight, square_weight) = self._squares.sum(), self._weight_sums.tolist()
        row_count = weight**2 / max(square_weight, 1e-300)  # Kish's effective sample size
        return select_primal_ridge(
            gram, self._moments * scales, square_sum, row_count, min_ridge, degree_cost
        )

    def fit(
        self,
        features: Floats,
        targets: Targets,
        weights: Doubles,
        output_count: int,
        ridges: Doubles,
    ) -> PrimalRidgeSolver:
        """Return the solution for the accumulated rows plus zero or more additional rows.

        The statistics do not change. The module docstring gives the shapes, `ridges` is (width,)
        and positive, and the solver's readout is (`output_count`, width).
        """
        if not len(self._gram) and len(features) < self._width:
            readout = np.zeros((output_count, self._width))
            solver = PrimalRidgeSolver(readout, None, ridges, self._max_updates)
            if not len(features) or solver.add_rows(features, targets, weights):
                return solver
        combined = self
        if len(features):
            combined = self.copy(output_count)
            combined.add_rows(features, targets, weights)

        def write_gram(out: Doubles, jitter: float) -> None:
            linalg.unpack_triangle(combined._gram, out)
            out.flat[:: self._width + 1] += ridges + jitter

        lower = np.empty((self._width, self._width))
        increment = max(combined._estimate_rounding_error(), ridges.min())
        factorise_with_jitter(write_gram, lower, self._estimate_rounding_error(), increment)
        readout = pad_rows(combined._moments.copy(), output_count)
        linalg.solve_cholesky(lower, readout)
        solver = PrimalRidgeSolver(readout, lower, ridges, self._max_updates)
        moments, count = combined._moments, len(combined._moments)
        solver.energies[:count] = combined._squares[:, None]
        solver.energies[:count, 1] -= np.einsum("ij,ij->i", moments, readout[:count])
        return solver

    def derive_moments(self, ridges: Doubles) -> None:
        """Replace a readout that was loaded as "moments" with the YᵀΦ from which `fit` finds it."""
        linalg.unpack_triangle(self._gram, lower := np.zeros((self._width, self._width)))
        readout = self._moments
        self._moments = readout * (ridges + self._estimate_rounding_error() - lower.diagonal())
        for triangle in (lower, lower.T):
            linalg.add_product(self._moments, readout, triangle, 1)

    def _estimate_rounding_error(self) -> float:
        """Return a ridge that exceeds the rounding error of ΦᵀΦ, even if rows repeat."""
        if not len(self._gram):
            return 0
        trace = self._gram[np.arange(1, self._width + 1).cumsum() - 1].sum()
        return abs(float(trace)) * _get_rounding_error(self._width)

    def export_state(self) -> Arrays:
        """Return the arrays of the sums. Requires at least one call of `add_rows`."""
        arrays = {"gram": self._gram, "moments": self._moments}
        return arrays | {"squares": self._squares, "weight_sums": self._weight_sums}

    def load_state(self, arrays: Arrays, output_count: int) -> None:
        """Restore the sums from the `arrays` of `export_state`.

        Raises:
            CorruptData: If an array is invalid, or has more than `output_count` outputs.
        """
        packed_size = self._width * (self._width + 1) // 2
        self._gram = require_array(arrays, "gram", np.float64, (packed_size,), (-1e100, 1e100))
        self._moments = require_max_rows(arrays, "moments", self._moments, output_count)
        shape, limits = (len(self._moments),), (0, 1e100)
        self._squares = require_array(arrays, "squares", np.float64, shape, limits)
        self._weight_sums = require_array(arrays, "weight_sums", np.float64, (2,), limits)


def _get_rounding_error(width: int) -> float:
    """Return a bound on the rounding error of ΦᵀΦ, relative to its trace."""
    return 2e-8 if width > _MAX_FLOAT64_WIDTH else 1e-14


def _select_for_rows(
    rows: FeatureRows, penalties: Doubles, output_count: int, degree_cost: float
) -> tuple[float, float]:
    """Return the best multiple of `penalties` for `rows` alone, and its GCV score."""
    features, targets, weights = rows
    roots = np.sqrt(weights)
    scaled = np.multiply(features, roots[:, None], dtype=np.float64)
    min_ridge = np.einsum("ij,ij->", scaled, scaled) * _get_rounding_error(len(penalties))
    scaled *= penalties**-0.5
    gram = linalg.multiply_matrices(scaled, scaled.T)
    targets = np.multiply(encode_targets(targets, output_count).T, roots, order="C")
    row_count = weights.sum() ** 2 / max(np.square(weights).sum(), 1e-300)
    return select_dual_ridge(gram, targets, row_count, min_ridge, degree_cost)


def require_max_rows(arrays: Arrays, name: str, like: NDArray[Any], max_rows: int) -> NDArray[Any]:
    """Return `arrays[name]`, which has the dtype and row shape of `like` and at most `max_rows`.

    Raises:
        CorruptData: If the array is missing or does not meet these conditions.
    """
    array = require_array(arrays, name, like.dtype, (None, *like.shape[1:]))
    if len(array) > max_rows:
        raise CorruptData(f"array {name!r} has {len(array)} rows; the limit is {max_rows}")
    return array
