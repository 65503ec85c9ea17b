"""The weights of an `elm` stage, by dual ridge regression.

With features Φ, targets T and P = (ΦΦᵀ + ridge·I)⁻¹, the weights are ΦᵀPT. When `DualRidgeSolver`
changes P by ±vᵀv, they change by ±(vΦ)ᵀ(vT).

This module avoids NumPy's BLAS, whose threads contend with SciPy's at more than twice the cost.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from amserve.arrays import Doubles, Floats, Indices
from amserve.kernels.chain import multiply_sparse
from amserve.kernels.linalg import multiply_transposed
from amserve.kernels.transform import aligned_empty
from amserve.learning.dual_ridge import ROWS_PER_UPDATE, DualRidgeSolver
from amserve.learning.padding import pad_rows

_BLOCK_SIZE = 256  # rows of a product that are computed at once, to bound temporary arrays


def solve_ridge(
    ridge: float, features: Floats, targets: Floats
) -> tuple[DualRidgeSolver, Floats, Floats]:
    """Fit `targets`, (rows, outputs), to `features`, (rows, width), with the penalty `ridge`.

    Returns:
        The solver, the weights, (width, outputs), and the fitted outputs, (rows, outputs).
    """
    row_count, width = features.shape

    def write_gram(out: Doubles, ridge: float) -> None:
        for start in range(0, row_count, _BLOCK_SIZE):
            stop = start + _BLOCK_SIZE
            out[start:stop, :stop] = multiply_transposed(features[start:stop], features[:stop])
        out.flat[:: row_count + 1] += ridge

    row_capacity = row_count + row_count // ROWS_PER_UPDATE
    solver = DualRidgeSolver.factorise(write_gram, row_count, ridge, row_capacity)
    coefficients = solver.solve(targets.T, slice(row_count))[:, :row_count].astype(np.float32)
    weights = aligned_empty(width, targets.shape[1])
    for start in range(0, width, _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        weights[block] = multiply_transposed(features[:, block].T.copy(), coefficients)
    return solver, weights, multiply_transposed(features, weights.T.copy())


@dataclass(frozen=True, slots=True)
class RidgeReadout:
    """A ridge solution for a set of rows. No method changes its weights or outputs.

    `update_rows` writes to the spare rows of shared buffers, so of two results derived from one
    readout only the later may be used.

    Attributes:
        weights: (width, outputs).
        slots: (rows,) slot of each row, or -1 if it has been removed.
        outputs: (rows, outputs) product of each row's features and `weights`.
    """

    weights: Floats
    slots: Indices
    outputs: Floats
    _solver: DualRidgeSolver
    _features: Floats
    _targets: Floats

    @classmethod
    def fit(cls, ridge: float, slots: Indices, features: Floats, targets: Floats) -> Self:
        """Return the readout for one row per slot. See `solve_ridge` for the arguments."""
        solver, weights, outputs = solve_ridge(ridge, features, targets)
        buffers = pad_rows(features, len(solver.lower)), pad_rows(targets, len(solver.lower))
        return cls(weights, slots, outputs, solver, *buffers)

    @property
    def targets(self) -> Floats:
        return self._targets[: len(self.slots)]

    @property
    def nbytes(self) -> int:
        arrays = self.weights, self.outputs, self._features, self._targets
        return self._solver.nbytes + sum(array.nbytes for array in arrays)

    def update_rows(
        self, removed: Indices, slots: Indices, features: Floats, targets: Floats
    ) -> Self:
        """Return the readout without the slots `removed`, and with new rows for `slots`."""
        removed_rows = np.flatnonzero(np.isin(self.slots, removed, kind="sort"))
        all_slots = np.concatenate([self.slots, slots])
        all_slots[removed_rows] = -1
        kept = np.flatnonzero(all_slots[: len(self.slots)] >= 0)
        if solver := self._update_solver(removed_rows, kept, features):
            return self._update_weights(solver, all_slots, targets)
        if len(kept):
            features = np.concatenate([self._features[kept], features])
            targets = np.concatenate([self._targets[kept], targets])
        return self.fit(self._solver.ridge, all_slots[all_slots >= 0], features, targets)

    def _update_solver(
        self, removed_rows: Indices, kept_rows: Indices, features: Floats
    ) -> DualRidgeSolver | None:
        """Return the solver after the change, or None if a factorisation is needed."""
        # Removals count against the spare rows too, which limits the weights' rounding error.
        spare_count = len(self._features) - len(self.slots) - self._solver.removed_count
        if len(removed_rows) + len(features) > spare_count:
            return None
        solver = self._solver.remove_rows(removed_rows) if len(removed_rows) else self._solver
        if solver is None or not len(features):
            return solver
        start, stop = len(self.slots), len(self.slots) + len(features)
        self._features[start:stop] = features
        products = multiply_transposed(features, self._features[:stop])
        gram = products[:, start:] + solver.ridge * np.eye(len(features))
        return solver.append_rows(products.take(kept_rows, axis=1), kept_rows, gram)

    def _update_weights(self, solver: DualRidgeSolver, slots: Indices, targets: Floats) -> Self:
        """Apply the low-rank updates that `solver` adds to this readout's solver."""
        start, stop = len(self.slots), len(slots)
        self._targets[start:stop] = targets
        vectors, signs = (a.astype(np.float32) for a in solver.compute_updates(self._solver))
        errors = multiply_sparse(vectors, self._targets[:stop]) * signs[:, None]
        gains = multiply_sparse(vectors, self._features[:stop])
        weights = aligned_empty(*self.weights.shape)
        np.add(self.weights, multiply_sparse(gains.T.copy(), errors), out=weights)
        # The outputs equal T − ridge · PT, so they need no further pass over the features.
        outputs = multiply_sparse(vectors.T.copy(), errors * -solver.ridge)
        outputs[:start] += self.outputs
        outputs[start:] += targets
        return replace(self, weights=weights, slots=slots, outputs=outputs, _solver=solver)
