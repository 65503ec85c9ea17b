"""The durable state of a `switchnet` channel: the network and the components around it."""

import copy
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from amserve.api.errors import CorruptData
from amserve.arrays import Arrays, Floats
from amserve.encoders.projection import next_power_of_two
from amserve.kernels.switchnet import Model
from amserve.learning.novelty import Prototypes
from amserve.learning.outliers import OutlierGuard
from amserve.learning.probability import ProbabilityCalibrator
from amserve.learning.refit import get_next_refit
from amserve.learning.scaling import KeyScaler
from amserve.storage.validation import require_array

_WARMUP_ROWS = 256  # before this many rows, a new scaler invalidates little training
_RESET_DISTANCE = 3.0  # between two value scalers, from which the old weights only mislead
_MIN_REFIT_PERIOD, _MAX_REFIT_PERIOD = 256, 4096
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Learner:
    """Trains `model`. Scalers are refitted at fixed row counts, whatever the batch boundaries.

    Attributes:
        model: The network.
        prototypes: The novelty score, or None while the keys are a table.
        calibrator: Maps the square root of the network's softmax to probabilities.
        next_refit: The number of the next row that a refit precedes.
    """

    def __init__(self, model: Model, key_dim: int, value_dim: int) -> None:
        self.model, self._key_dim, self._value_dim = model, key_dim, value_dim
        model.set_scalers(KeyScaler.identity(key_dim), KeyScaler.identity(value_dim))
        self._guard = OutlierGuard(key_dim, value_dim)
        self.prototypes: Prototypes | None = None
        self.calibrator, self.next_refit = ProbabilityCalibrator(), 1
        # A refit takes time in proportion to the columns; this keeps it to a few percent.
        period = max(next_power_of_two(2 * (key_dim + value_dim)), _MIN_REFIT_PERIOD)
        self._refit_period = min(period, _MAX_REFIT_PERIOD)

    @property
    def nbytes(self) -> int:
        model = self.model
        arrays = model.layers.constants, model.weights, model.accumulators, model.label_codes
        prototype_bytes = self.prototypes.nbytes if self.prototypes else 0
        return sum(array.nbytes for array in arrays) + self._guard.nbytes + prototype_bytes

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone.model, clone._guard = self.model.copy(), self._guard.copy()
        clone.prototypes = self.prototypes and self.prototypes.copy()
        clone.calibrator = self.calibrator.copy()
        return clone

    def train(self, keys: Floats, targets: NDArray[Any], weights: Floats | None) -> None:
        """Learn `keys` (n, key_dim), label codes (n,) or values, and positive `weights` (n,)."""
        start = 0
        while start < len(keys):
            # The row that a refit precedes is among its statistics, so it forms its own piece.
            rows_before_refit = self.next_refit - self.model.row_count - 1
            rows = slice(start, start + max(rows_before_refit, 1))
            piece = keys[rows], targets[rows], None if weights is None else weights[rows]
            factors = self._guard.add_rows(piece[0], piece[1] if self._value_dim else None)
            if not rows_before_refit:
                self._refit_scalers()
            self._take_steps(*piece, factors)
            start = rows.stop

    def train_without_refit(
        self, keys: Floats, targets: NDArray[Any], weights: Floats | None
    ) -> None:
        """As `train`, for rows that all precede `next_refit`."""
        factors = self._guard.add_rows(keys, targets if self._value_dim else None)
        self._take_steps(keys, targets, weights, factors)

    def _take_steps(
        self, keys: Floats, targets: NDArray[Any], weights: Floats | None, factors: Floats
    ) -> None:
        rows = self.model.train_rows(keys, targets, weights, factors, self.calibrator.state)
        if self.prototypes and (rows is None or len(rows)):
            if rows is not None:
                keys, targets = keys[rows], targets[rows]
            self.prototypes.add_rows(keys, None if self._value_dim else targets)

    def _refit_scalers(self) -> None:
        model = self.model
        self.next_refit = get_next_refit(self.next_refit, self._refit_period)
        keys, values = model.key_scaler, model.value_scaler
        is_warm = model.row_count >= _WARMUP_ROWS
        new = self._guard.key_statistics.create_scaler()
        if not is_warm or keys.needs_update(new):
            keys = new
            if keys.has_shared_scale:
                self.prototypes = self.prototypes or Prototypes(self._key_dim)
                self.prototypes.set_centre(keys.centre)
            else:
                self.prototypes = None
        if self._value_dim:
            new = self._guard.value_statistics.create_scaler()
            if not is_warm:
                values = new
            elif values.needs_update(new):  # the targets change, so the step sizes start again
                if np.median(values.compute_distances(new)) > _RESET_DISTANCE:
                    model.weights[...] = model.layers.create_weights()
                values, model.accumulators[...], model.mean_error = new, 0, 1
        model.set_scalers(keys, values)

    def drop_label(self, code: int) -> None:
        """Retire the output unit of the label `code`. The weights are common to all labels."""
        model = self.model
        model.seen_labels[model.label_codes[:-1] == code] = False
        if self.prototypes:
            self.prototypes.drop_label(code)

    def export_state(self, shareable: bool) -> Arrays:
        model = self.model
        arrays: Arrays = {
            "weights": model.weights.copy(),
            "squares": model.accumulators.copy(),
            "known": model.seen_labels.astype(np.uint8),
            "label_codes": model.label_codes[:-1].copy(),
            "tally": np.array([model.row_count, model.mean_row_weight, model.mean_error]),
        }
        arrays |= model.key_scaler.export_state("key_") | model.value_scaler.export_state("value_")
        arrays |= self._guard.export_state("", shareable) | self.calibrator.export_state("")
        return arrays | (self.prototypes.export_state("", shareable) if self.prototypes else {})

    def load_state(self, arrays: Arrays, label_count: int) -> None:
        """Load the untrusted result of `export_state` into this new learner."""
        model, unit_count = self.model, len(self.model.seen_labels)
        model.weights[...] = require_array(arrays, "weights", np.float32, model.weights.shape)
        shape, limits = model.accumulators.shape, (0, _FLOAT32_MAX)
        model.accumulators[...] = require_array(arrays, "squares", np.float32, shape, limits)
        seen = require_array(arrays, "known", np.uint8, (unit_count,)) > 0
        codes = require_array(arrays, "label_codes", np.int64, (unit_count,), (-1, unit_count - 1))
        trained = codes[seen].tolist()
        if len(set(trained)) < len(trained) or not all(0 <= code < label_count for code in trained):
            raise CorruptData(f"arrays 'known' and 'label_codes' do not match {label_count} labels")
        model.seen_labels[...], model.label_codes[:-1] = seen, codes
        model.output_count = self._value_dim or int(np.flatnonzero(codes >= 0).max(initial=-1)) + 1
        tally = require_array(arrays, "tally", np.float64, (3,), (0, 1e50)).tolist()
        row_count, model.mean_row_weight, model.mean_error = tally
        is_weight_valid = tally[1] > 1e-50 if row_count else tally[1] == 0
        if not (row_count < 2**53 and row_count.is_integer() and is_weight_valid):
            raise CorruptData(f"array 'tally' = {tally} is out of range")
        model.row_count = int(row_count)
        self.next_refit = get_next_refit(model.row_count, self._refit_period)
        key_scaler = KeyScaler.load_state(arrays, "key_", self._key_dim)
        model.set_scalers(key_scaler, KeyScaler.load_state(arrays, "value_", self._value_dim))
        self._guard.load_state(arrays, "")
        self.calibrator.load_state(arrays, "")
        if key_scaler.has_shared_scale:
            self.prototypes = Prototypes(self._key_dim)
            self.prototypes.load_state(arrays, "", label_count)
