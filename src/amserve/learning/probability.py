"""Calibrated label probabilities, learnt online from a classifier's held-out outputs."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from amserve.api.errors import CorruptData
from amserve.arrays import Arrays, Floats, Indices
from amserve.kernels.probability import compute_ranked_probabilities, fit_rows
from amserve.storage.validation import require_array

# The slope and the exponent, which start by sharpening the outputs slightly, then the three
# elements of the curvature matrix and the row count.
_INITIAL_STATE = (2.0, 1.0, 0.0, 0.0, 0.0, 0.0)
_MAX_STATE = 2.0**53


class ProbabilityCalibrator:
    """Maps outputs o to softmax(slope · o + exponent · log(max(o, 0) + 0.01)).

    The first term is temperature scaling (Guo, Pleiss, Sun and Weinberger, 2017, "On Calibration
    of Modern Neural Networks"). The second suits outputs that already resemble probabilities. Both
    keep the order of the labels, and neither has state for a label.

    Attributes:
        state: (6,) parameters and curvature, which a kernel may update with `fit_row`.
    """

    def __init__(self) -> None:
        self.state = np.array(_INITIAL_STATE)
        self.nbytes = self.state.nbytes

    def copy(self) -> Self:
        """Return an independent copy."""
        clone = type(self)()
        clone.state[:] = self.state
        return clone

    def add_rows(
        self,
        outputs: Floats,
        labels: Indices,
        mask: NDArray[np.bool_] | None = None,
        other_count: int = 0,
    ) -> None:
        """Take one Newton step on the log loss for each row. About 1,000 rows are remembered.

        Args:
            outputs: (n, columns) estimates of one-hot targets, by a model without these rows.
            labels: (n,) column of the true label, or -1 for one of the other labels.
            mask: (columns,) True for the labels that exist, or None for all. A row whose label
                does not exist is skipped.
            other_count: Number of labels without a column, whose output is taken as 0.
        """
        fit_rows(self.state, outputs, labels, mask, other_count)

    def compute_probabilities(
        self,
        outputs: Floats,
        ranked: Indices,
        mask: NDArray[np.bool_] | None = None,
        other_count: int = 0,
    ) -> Floats:
        """Return the probabilities of the columns `ranked`, (n, k), with NaN where it is -1.

        The other arguments are those of `add_rows`.
        """
        return compute_ranked_probabilities(self.state, outputs, ranked, mask, other_count)

    def export_state(self, prefix: str, shareable: bool = False) -> Arrays:
        """Return the state, which is always shareable, under a name that starts with `prefix`."""
        return {f"{prefix}calibration": self.state.copy()}

    def load_state(self, arrays: Arrays, prefix: str) -> None:
        """Load the untrusted result of `export_state`, or raise CorruptData."""
        name = f"{prefix}calibration"
        state = require_array(arrays, name, np.float64, (6,), (-_MAX_STATE, _MAX_STATE))
        if np.delete(state, 3).min() < 0:  # rounding may make the cross term negative
            raise CorruptData(f"array {name!r} has a negative parameter, curvature or count")
        self.state = state.copy()
