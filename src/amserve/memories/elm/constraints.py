"""Soft equality constraints on a linear readout, solved by dual ridge regression."""

import numpy as np

from amserve.arrays import Doubles, Floats, Indices
from amserve.kernels.linalg import add_product, multiply_matrices
from amserve.learning.dual_ridge import DualRidgeSolver
from amserve.learning.padding import pad_rows


class SoftConstraints:
    """Feature rows Φ, and the minimum-norm change of a readout that gives them chosen outputs.

    A row φ moves the readout along its gain Pφ, where P is the readout's covariance, so this is
    Gaussian-process conditioning with the Gram matrix ΦPΦᵀ (Rasmussen and Williams, 2006,
    "Gaussian Processes for Machine Learning").

    Args:
        width: The number of features.
        relative_ridge: Each diagonal element of ΦPΦᵀ is increased by this fraction of itself. An
            isolated row then corrects 1 / (1 + relative_ridge) of its residual, and near-duplicate
            rows with different targets leave the readout bounded.
        max_rows: The maximum number of rows.

    Attributes:
        row_ids: (rows,) the caller's identifiers, in row order. `remove_rows` changes the order.
    """

    def __init__(self, width: int, relative_ridge: float, max_rows: int) -> None:
        self._relative_ridge, self._max_rows, self._noise_variance = relative_ridge, max_rows, 0.0
        self._features, self._gains = np.empty((0, width)), np.empty((0, width))
        self._gram = np.empty((0, 0))
        self._solver: DualRidgeSolver | None = None  # None if a factorisation is needed
        self.row_ids: Indices = np.zeros(0, np.int64)
        self._solver_rows: Indices = np.zeros(0, np.int64)  # each row's index in the solver

    @property
    def nbytes(self) -> int:
        solver_bytes = self._solver.nbytes if self._solver else 0
        return 2 * self._features.nbytes + self._gram.nbytes + solver_bytes

    def compute_outputs(self, readout: Doubles) -> Doubles:
        """Return the outputs, (outputs, rows), of `readout`, (outputs, width), for each row."""
        return multiply_matrices(readout, self._features[: len(self.row_ids)].T)

    def compute_correction(self, residuals: Doubles) -> Doubles:
        """Return the (outputs, width) change of the readout for `residuals`, (outputs, rows)."""
        count = len(self.row_ids)
        if self._solver is None:
            ridge, capacity = self._relative_ridge, self._get_grown_capacity(count)
            self._solver = DualRidgeSolver.factorise(self._write_gram, count, ridge, capacity)
            self._solver_rows = np.arange(count)
        coefficients = self._solver.solve(residuals, self._solver_rows)
        return multiply_matrices(coefficients.take(self._solver_rows, axis=1), self._gains[:count])

    def append_rows(self, row_ids: Indices, features: Floats, gains: Doubles) -> None:
        """Append `features` and their `gains`, each (rows, width), under `row_ids`."""
        start, stop = len(self.row_ids), len(self.row_ids) + len(row_ids)
        if stop > len(self._gram):
            capacity = max(stop, self._get_grown_capacity(start))
            self._features = pad_rows(self._features, capacity)
            self._gains = pad_rows(self._gains, capacity)
            old_gram, self._gram = self._gram, np.zeros((capacity, capacity))
            self._gram[:start, :start] = old_gram[:start, :start]
        self._features[start:stop], self._gains[start:stop] = features, gains
        self.row_ids = np.concatenate([self.row_ids, row_ids])
        self._gram[start:stop, :stop] = products = self.compute_outputs(gains)
        self._gram[:start, start:stop] = products[:, :start].T
        if solver := self._solver:
            gram = np.empty((len(row_ids), len(row_ids)))
            self._write_gram(gram, solver.ridge, start)
            self._solver = solver.append_rows(products[:, :start], self._solver_rows, gram)
            new_rows = np.arange(solver.row_count, solver.row_count + len(row_ids))
            self._solver_rows = np.concatenate([self._solver_rows, new_rows])

    def remove_rows(self, rows: Indices) -> None:
        """Remove the distinct row indices `rows`. The last rows move into the gaps."""
        count = len(self.row_ids) - len(rows)
        is_kept = np.ones(len(self.row_ids), np.bool_)
        is_kept[rows] = False
        gaps, moved = rows[rows < count], is_kept[count:].nonzero()[0] + count
        if self._solver:
            deleted = np.sort(self._solver_rows[rows])
            self._solver = self._solver.delete_rows(deleted)
            self._solver_rows -= deleted.searchsorted(self._solver_rows)
            self._solver_rows[gaps] = self._solver_rows[moved]
        for array in (self._features, self._gains, self._gram, self._gram.T, self.row_ids):
            array[gaps] = array[moved]
        self.row_ids, self._solver_rows = self.row_ids[:count], self._solver_rows[:count]

    def set_noise_variance(self, variance: float) -> None:
        """Add `variance` to the diagonal: a row acts as a training row of weight 1 / variance."""
        if variance != self._noise_variance:
            self._noise_variance, self._solver = variance, None

    def downdate_covariance(self, updates: Doubles) -> None:
        """Replace the covariance P with P − VᵀV, where V is `updates`, (rank, width)."""
        count, self._solver = len(self.row_ids), None
        projections = multiply_matrices(self._features[:count], updates.T)
        add_product(self._gains[:count], projections, updates, -1)
        add_product(self._gram[:count, :count], projections, projections.T, -1)

    def _get_grown_capacity(self, row_count: int) -> int:
        return max(min(row_count + row_count // 2, self._max_rows), row_count)

    def _write_gram(self, out: Doubles, relative_ridge: float, start: int = 0) -> None:
        """Write the regularised Gram matrix of len(`out`) rows, from row `start`, to `out`."""
        out[:] = self._gram[start : start + len(out), start : start + len(out)]
        diagonal = np.abs(out.diagonal())
        regularised = diagonal * (1 + relative_ridge) + self._noise_variance
        out.flat[:: len(out) + 1] = np.where(diagonal > 0, regularised, 1)
