"""The stored entries, and the correction that fits the readout to them."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from amserve.api.errors import CorruptData
from amserve.arrays import Arrays, Doubles, Floats, Indices
from amserve.learning.features import RandomFeatures
from amserve.learning.primal_ridge import PrimalRidgeSolver
from amserve.learning.scaling import KeyScaler
from amserve.memories.base import EntryBatch
from amserve.memories.elm.constraints import SoftConstraints
from amserve.memories.elm.options import ElmOptions
from amserve.memories.elm.sgd import SgdTrainer
from amserve.storage.validation import require_array

type Solver = PrimalRidgeSolver | SgdTrainer

# A label only needs the largest output, and a weaker correction disturbs nearby keys less.
_LABEL_RELATIVE_RIDGE, _VALUE_RELATIVE_RIDGE = 0.5, 0.01
# Entries often correct label noise, and fitting all of them exactly would degrade other answers.
# So their total weight is that of the training rows divided by this ratio.
_TRAINING_WEIGHT_RATIO = 16
_MAX_BLOCK_ELEMENTS = 1 << 21  # bounds the residuals and weights that are corrected at once


def _find_members(values: Indices, ascending: Indices) -> NDArray[np.bool_]:
    """Return `np.isin(values, ascending)`, whose overhead dominates a small update."""
    mask: NDArray[np.bool_] = ascending.searchsorted(values) < ascending.searchsorted(
        values, "right"
    )
    return mask


@dataclass(frozen=True, slots=True)
class StoredEntries:
    """The entries, oldest first. Immutable.

    Attributes:
        slots: (entries,) engine slots.
        keys: (entries, key_dim).
        targets: (entries,) label codes, or (entries, value_dim) float32 values.
        sequence_numbers: (entries,) ascending and never reused, so an overwrite gets a new one.
        next_sequence_number: The sequence number of the next entry.
    """

    slots: Indices
    keys: Floats
    targets: NDArray[Any]
    sequence_numbers: Indices
    next_sequence_number: int

    @classmethod
    def create_empty(cls, key_dim: int, value_dim: int | None) -> Self:
        empty = np.zeros(0, np.int64)
        targets = np.zeros((0, value_dim), np.float32) if value_dim else empty
        return cls(empty, np.zeros((0, key_dim), np.float32), targets, empty, 0)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.targets.nbytes + 2 * self.slots.nbytes

    def apply_batch(self, batch: EntryBatch) -> StoredEntries:
        """Return the entries after `batch`."""
        kept = ~_find_members(self.slots, batch.removed_slots)
        targets = batch.labels if self.targets.ndim == 1 else batch.values
        start, stop = self.next_sequence_number, self.next_sequence_number + len(batch.slots)
        return StoredEntries(
            np.concatenate([self.slots[kept], batch.slots]),
            np.concatenate([self.keys[kept], batch.keys]),
            np.concatenate([self.targets[kept], self.targets[:0] if targets is None else targets]),
            np.concatenate([self.sequence_numbers[kept], np.arange(start, stop)]),
            stop,
        )

    def find_rows(self, slots: Indices) -> Indices:
        """Return the row index of each of `slots`."""
        order = np.argsort(self.slots)
        return order[np.searchsorted(self.slots, slots, sorter=order)]

    def export_state(self) -> Arrays:
        return {"pin_slots": self.slots, "pin_keys": self.keys, "pin_targets": self.targets}

    def load_state(self, arrays: Arrays, slots: Indices, label_count: int) -> StoredEntries:
        """Return the entries in `arrays`, with this object's dimensions. See `Memory.load`."""
        stored_slots, keys, targets = (
            require_array(arrays, name, like.dtype, (len(slots), *like.shape[1:]))
            for name, like in self.export_state().items()
        )
        if targets.ndim == 1 and ((targets < 0) | (targets >= label_count)).any():
            raise CorruptData(f"array 'pin_targets' has a label code outside [0, {label_count})")
        if not np.array_equal(np.sort(stored_slots), slots):
            raise CorruptData("array 'pin_slots' does not match the channel's entry slots")
        return StoredEntries(stored_slots, keys, targets, np.arange(len(slots)), len(slots))


class EntryCorrection:
    """Fits one solver's readout to the entries, which stay out of its sums and so never decay."""

    def __init__(
        self, solver: Solver, layer: RandomFeatures, scaler: KeyScaler, options: ElmOptions
    ) -> None:
        self._solver, self._layer, self._scaler = solver, layer, scaler
        self._applied_update_count = 0
        relative_ridge = _VALUE_RELATIVE_RIDGE if options.value_dim else _LABEL_RELATIVE_RIDGE
        self.constraints = SoftConstraints(layer.width, relative_ridge, options.capacity)

    def correct_readout(
        self, readout: NDArray[Any], entries: StoredEntries, offset: Floats, training_weight: float
    ) -> Doubles:
        """Return `readout`, (outputs, width), corrected towards the targets of `entries`.

        Args:
            readout: The solver's readout, padded to have a row for each label of `entries`.
            entries: At least one entry.
            offset: (value_dim,) `Preprocessor.offset`.
            training_weight: The total weight of the solver's training rows.
        """
        constraints, count = self.constraints, len(entries.slots)
        constraints.set_noise_variance(self._compute_noise_variance(count, training_weight))
        self._update_constraints(entries)
        targets = entries.targets[entries.sequence_numbers.searchsorted(constraints.row_ids)]
        corrected = readout.astype(np.float64)
        block_size = _MAX_BLOCK_ELEMENTS // max(count, readout.shape[1])
        for start in range(0, len(corrected), block_size):
            stop = start + block_size
            block = corrected[start:stop]
            residuals = -constraints.compute_outputs(block)
            if targets.ndim == 1:
                residuals += targets == np.arange(start, start + len(block))[:, None]
            else:
                residuals += np.subtract(targets[:, start:stop], offset[start:stop], dtype=float).T
            block += constraints.compute_correction(residuals)
        return corrected

    def _compute_noise_variance(self, entry_count: int, training_weight: float) -> float:
        """Return 1 / (weight of an entry) as a power of two: each change costs a factorisation."""
        if not training_weight:
            return 0
        variance: float = _TRAINING_WEIGHT_RATIO * entry_count  # SGD gains are those of one row
        if isinstance(self._solver, PrimalRidgeSolver):
            variance = min(_TRAINING_WEIGHT_RATIO * (entry_count - 1) / training_weight, 1)
        return variance and 2.0 ** round(math.log2(variance))

    def _update_constraints(self, entries: StoredEntries) -> None:
        """Apply the changes to the entries and to the solver's covariance since the last call."""
        constraints, updates = self.constraints, self._solver.updates
        removed = (~_find_members(constraints.row_ids, entries.sequence_numbers)).nonzero()[0]
        if len(removed):
            constraints.remove_rows(removed)
        if len(updates) > self._applied_update_count:
            constraints.downdate_covariance(updates[self._applied_update_count :])
            self._applied_update_count = len(updates)
        if (start := len(constraints.row_ids)) < len(entries.slots):
            features, _ = self._layer(entries.keys[start:], self._scaler)
            gains = self._solver.compute_gains(features)
            constraints.append_rows(entries.sequence_numbers[start:], features, gains)
