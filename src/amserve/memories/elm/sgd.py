"""The `gradient` and `delta` trainers: stochastic gradient descent on the readout."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Arrays, Doubles, Floats
from amserve.kernels.hidden import apply_sgd_steps
from amserve.learning.padding import pad_rows
from amserve.learning.primal_ridge import Targets, require_max_rows


class SgdTrainer:
    """An (outputs, width) readout that takes one least-mean-squares step per row.

    The readout is both the durable state and the solution, so this class has the methods of
    `SufficientStatistics` and of `PrimalRidgeSolver`, with the same arguments.

    Args:
        width: The number of features.
        rate: The learning rate.
        normalised: Whether to divide each step by the row's squared norm.
    """

    dtype = np.float32  # of `readout` during `add_rows`

    def __init__(self, width: int, rate: float, normalised: bool) -> None:
        self._rate, self._normalised = rate, normalised
        self.readout: NDArray[Any] = np.zeros((0, width), np.float32)
        self.updates = np.empty((0, width))  # the covariance is always the identity
        self.energies = None  # only a ridge solver tracks them

    @property
    def nbytes(self) -> int:
        return self.readout.nbytes

    def copy(self, output_count: int) -> SgdTrainer:
        result = SgdTrainer(self.readout.shape[1], self._rate, self._normalised)
        result.readout = pad_rows(self.readout.copy(), output_count)
        return result

    def add_rows(self, features: Floats, targets: Targets, weights: Doubles) -> bool:
        apply_sgd_steps(self.readout, features, targets, weights, self._rate, self._normalised)
        return True

    def fit(
        self, features: Floats, targets: Targets, weights: Doubles, output_count: int, _: Doubles
    ) -> SgdTrainer:
        result = self.copy(output_count)
        result.add_rows(features, targets, weights)
        return result

    def add_outputs(self, output_count: int) -> None:
        self.readout = pad_rows(self.readout, output_count)

    def clear_output(self, index: int) -> None:
        self.readout[index] = 0

    def compute_gains(self, features: Floats) -> Doubles:
        return features.astype(np.float64)

    def export_state(self) -> Arrays:
        return {"readout": self.readout}

    def load_state(self, arrays: Arrays, output_count: int) -> None:
        self.readout = require_max_rows(arrays, "readout", self.readout, output_count)
