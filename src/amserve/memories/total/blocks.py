"""The durable state of a linear term after its last complete block of rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from amserve.arrays import Arrays, Doubles, Floats
from amserve.kernels import linalg
from amserve.kernels.hidden import convert_energy_to_confidence
from amserve.kernels.total import scale_features
from amserve.learning.gcv import INTERCEPT_PENALTY
from amserve.learning.outliers import OutlierGuard
from amserve.learning.primal_ridge import FeatureRows, PrimalRidgeSolver, SufficientStatistics
from amserve.learning.refit import get_last_refit
from amserve.learning.scaling import MIN_SHARED_DIM, KeyScaler
from amserve.memories.total.residual import ResidualTerm, Rows
from amserve.storage.validation import require_array

BLOCK_SIZE = 512  # rows; amortises the factorisation at the end of each block
_MAX_ENERGY = 16  # mean square of a scaled key, beyond which it is outside the training data
_MAX_TARGET = 1e15  # keeps scaled values and their squares within float32


@dataclass(frozen=True, slots=True)
class BlockState:
    """Immutable once committed.

    Attributes:
        row_count: Number of rows in `sums`.
        key_scaler: Defines the features.
        value_scaler: Defines the targets. It is fixed once `sums` has rows.
        sums: The normal equations of the linear term.
        ridges: (key_dim + 1,) penalties, chosen by generalised cross-validation (GCV).
        residual: The AMTotal term.
    """

    row_count: int
    key_scaler: KeyScaler
    value_scaler: KeyScaler
    sums: SufficientStatistics
    ridges: Doubles
    residual: ResidualTerm

    @classmethod
    def create_empty(cls, residual: ResidualTerm) -> Self:
        key_dim, value_dim = residual.validation.keys.shape[1], len(residual.shares)
        scalers = KeyScaler.identity(key_dim), KeyScaler.identity(value_dim)
        sums = SufficientStatistics(key_dim + 1, BLOCK_SIZE)
        return cls(0, *scalers, sums, np.ones(key_dim + 1), residual)

    def compute_features(self, keys: Floats) -> tuple[Floats, Doubles]:
        """Return the (n, key_dim + 1) features, and (n,) confidences that fall for extreme keys."""
        features, confidences = scale_features(keys, self.key_scaler.centre, self.key_scaler.gain)
        convert_energy_to_confidence(confidences, _MAX_ENERGY)
        return features, confidences

    def encode_rows(self, rows: Rows) -> FeatureRows:
        """Return the features, the scaled values and the weights of `rows`."""
        features = self.compute_features(rows.keys)[0]
        return features, self._scale_values(rows.values), rows.weights * rows.factors

    def _scale_values(self, values: Floats) -> Doubles:
        targets: Doubles = (values - self.value_scaler.centre) * self.value_scaler.gain
        return targets.clip(-_MAX_TARGET, _MAX_TARGET, out=targets)

    def select_ridges(self, rows: FeatureRows | None) -> Doubles:
        """Return the best ridges for the sums and any further `rows`."""
        penalties = np.append(np.ones(len(self.ridges) - 1), INTERCEPT_PENALTY)
        return self.sums.select_ridges([penalties], rows, len(self.value_scaler.gain))

    def fit(self, rows: FeatureRows, ridges: Doubles) -> PrimalRidgeSolver:
        """Return the ridge solution for the sums and zero or more further `rows`."""
        return self.sums.fit(*rows, len(self.value_scaler.gain), ridges)

    def replace_scalers(self, guard: OutlierGuard) -> Self:
        """Return the state with the current scalers of `guard`. `sums` must have no rows."""
        value_scaler = guard.value_statistics.create_scaler()
        if len(gain := value_scaler.gain) >= MIN_SHARED_DIM:  # minimise the plain squared error
            value_scaler = value_scaler._replace(gain=np.full_like(gain, gain.min()))
        key_scaler = guard.key_statistics.create_scaler()
        return replace(self, key_scaler=key_scaler, value_scaler=value_scaler)

    def add_sums(self, rows: Rows) -> Self:
        """Return the state with one or more `rows` added to the sums only."""
        sums = self.sums.copy(len(self.value_scaler.gain))
        sums.add_rows(*self.encode_rows(rows))
        return replace(self, row_count=self.row_count + len(rows.keys), sums=sums)

    def add_block(
        self, rows: Rows, key_scaler: KeyScaler, rate: float
    ) -> tuple[Self, PrimalRidgeSolver]:
        """Return the state after `rows`, whose residual term has stale shares, and its solution.

        Args:
            rows: The rows that complete a block.
            key_scaler: The scaler that suits the keys by now.
            rate: Step size of the residual term.
        """
        is_rescaled = self.row_count > 0 and self.key_scaler.needs_update(key_scaler)
        state = (self._rescale_keys(key_scaler) if is_rescaled else self).add_sums(rows)
        if is_rescaled or get_last_refit(state.row_count) > self.row_count:
            state = replace(state, ridges=state.select_ridges(None))
        solver = state.fit(state.encode_rows(rows.select(slice(0))), state.ridges)
        features, _, residuals = state._compute_residuals(rows, solver)
        residual = self.residual.add_rows(rows, self.row_count, features, residuals, rate)
        return replace(state, residual=residual), solver

    def fit_shares(self, solver: PrimalRidgeSolver) -> Self:
        """Return the state with the residual term's shares fitted behind `solver`."""
        arrays = self._compute_residuals(self.residual.validation, solver)
        is_shared = len(self.value_scaler.gain) >= MIN_SHARED_DIM
        return replace(self, residual=self.residual.fit_shares(*arrays, is_shared))

    def _compute_residuals(
        self, rows: Rows, solver: PrimalRidgeSolver
    ) -> tuple[Floats, Doubles, Floats]:
        """Return the features, the confidences and the scaled residuals of `rows`."""
        features, confidences = self.compute_features(rows.keys)
        residuals = self._scale_values(rows.values)
        if len(features):
            residuals -= linalg.multiply_matrices(features.astype(np.float64), solver.readout.T)
        return features, confidences, residuals.clip(-_MAX_TARGET, _MAX_TARGET).astype(np.float32)

    def _rescale_keys(self, scaler: KeyScaler) -> Self:
        """Return the state under `scaler`. The change is affine, so the sums convert exactly."""
        old, arrays, width = self.key_scaler, self.sums.export_state(), len(self.ridges)
        scales = np.append(scaler.gain / old.gain, 1)
        shifts = np.append((old.centre - scaler.centre) * scaler.gain, 0)
        linalg.unpack_triangle(arrays["gram"], gram := np.zeros((width, width)))
        gram += np.tril(gram, -1).T
        gram = (gram * scales + np.outer(gram[:, -1], shifts)).T
        gram = gram * scales + np.outer(gram[:, -1], shifts)
        moments = arrays["moments"] * scales + np.outer(arrays["moments"][:, -1], shifts)
        sums = SufficientStatistics(width, BLOCK_SIZE)
        arrays |= {"gram": gram[np.tri(width, dtype=bool)], "moments": moments}
        sums.load_state(arrays, len(moments))
        return replace(self, key_scaler=scaler, sums=sums)

    def export_state(self) -> Arrays:
        arrays = self.key_scaler.export_state("key_") | self.value_scaler.export_state("value_")
        if self.row_count:
            arrays |= self.sums.export_state() | self.residual.export_state()
            arrays["ridges"] = self.ridges
        return arrays

    def load_state(self, arrays: Arrays, row_count: int) -> Self:
        """Return the state of `row_count` rows in the untrusted `arrays`. This one is empty."""
        width, value_dim = len(self.ridges), len(self.value_scaler.gain)
        key_scaler = KeyScaler.load_state(arrays, "key_", width - 1)
        value_scaler = KeyScaler.load_state(arrays, "value_", value_dim)
        if not row_count:
            return replace(self, key_scaler=key_scaler, value_scaler=value_scaler)
        sums = SufficientStatistics(width, BLOCK_SIZE)
        require_array(arrays, "moments", np.float64, (value_dim, width), (-1e100, 1e100))
        sums.load_state(arrays, value_dim)
        ridges = require_array(arrays, "ridges", np.float64, (width,), (1e-30, 1e100))
        residual = self.residual.load_state(arrays)
        return type(self)(row_count, key_scaler, value_scaler, sums, ridges, residual)
