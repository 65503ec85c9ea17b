"""What `elm` learns about its rows apart from the readout: their scale, outliers and prototypes."""

from typing import NamedTuple, Self

import numpy as np

from amserve.arrays import Doubles, Floats
from amserve.learning.novelty import Prototypes
from amserve.learning.outliers import WARMUP_ROWS, OutlierGuard
from amserve.learning.scaling import KeyScaler
from amserve.memories.elm.options import ElmOptions
from amserve.memories.elm.rows import TrainingRows


class Preprocessor(NamedTuple):
    """The state that precedes the trainer. Only a `copy` that nothing else reads may be modified.

    Attributes:
        scaler: Scales the keys.
        offset: (value_dim,) subtracted from the targets, so the ridge does not shrink their mean.
        guard: The running statistics, or None if scaling is off.
        prototypes: None unless the keys have a shared scale.
    """

    scaler: KeyScaler
    offset: Floats
    guard: OutlierGuard | None
    prototypes: Prototypes | None

    @classmethod
    def create_empty(cls, options: ElmOptions) -> Self:
        dim, value_dim = options.key_dim, options.value_dim or 0
        guard = OutlierGuard(dim, value_dim) if options.scaling == "auto" else None
        return cls(KeyScaler.identity(dim), np.zeros(value_dim, np.float32), guard, None)

    @classmethod
    def fit(cls, options: ElmOptions, rows: TrainingRows) -> tuple[Preprocessor, Doubles]:
        """Return the preprocessor of a channel's first `rows`, and their `weigh_rows`."""
        result = cls.create_empty(options)
        weights = result.weigh_rows(rows)
        if guard := result.guard:
            if options.value_dim:
                keys, values, first_weights = rows.select(slice(WARMUP_ROWS))
                factors = guard.compute_weights(keys, values.astype(np.float32))
                weights[:WARMUP_ROWS] = first_weights * factors
            result = result.replace_scaler(guard.key_statistics.create_scaler(), rows)
        if options.value_dim and options.bias:
            mean = np.average(rows.targets, 0, weights)
            result = result._replace(offset=mean.astype(np.float32))
        return result, weights

    def copy(self) -> Preprocessor:
        guard, prototypes = self.guard, self.prototypes
        return self._replace(
            guard=guard and guard.copy(), prototypes=prototypes and prototypes.copy()
        )

    def weigh_rows(self, rows: TrainingRows) -> Doubles:
        """Add `rows` to the statistics, and return their weights, reduced for outliers.

        Labelled rows keep theirs: their targets are bounded, and a distant key may be a new label.
        """
        keys, targets, weights = rows
        if self.guard is None:
            return weights
        if targets.ndim == 1:
            self.guard.key_statistics.add_rows(keys)
            return weights
        return weights * self.guard.add_rows(keys, targets.astype(np.float32))

    def update_prototypes(self, rows: TrainingRows) -> None:
        if self.prototypes:
            self.prototypes.add_rows(rows.keys, rows.targets if rows.targets.ndim == 1 else None)

    def replace_scaler(self, scaler: KeyScaler, rows: TrainingRows) -> Preprocessor:
        """Return this with `scaler`. If that first needs prototypes, they are those of `rows`."""
        if not scaler.has_shared_scale:
            return self._replace(scaler=scaler, prototypes=None)
        prototypes = self.prototypes or Prototypes(len(scaler.centre))
        prototypes.set_centre(scaler.centre)
        result = self._replace(scaler=scaler, prototypes=prototypes)
        if self.prototypes is None:
            result.update_prototypes(rows)
        return result
