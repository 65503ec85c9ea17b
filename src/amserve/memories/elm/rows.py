"""Training rows, and a bounded priority sample of the training stream."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Arrays, Doubles, Floats, Indices
from amserve.learning.primal_ridge import Targets

_INVERSE_GOLDEN_RATIO = 0.6180339887498949


def draw_priorities(positions: Indices) -> Doubles:
    """Return −log₂ of a quasi-random number in (0, 1] for each of the stream `positions`."""
    priorities: Doubles = -np.log2(1 - np.modf((positions + 1) * _INVERSE_GOLDEN_RATIO)[0])
    return priorities


class TrainingRows(NamedTuple):
    """Keys, targets and sample weights. The field names are part of the file format."""

    keys: Floats
    targets: Targets
    weights: Doubles

    @classmethod
    def allocate(cls, row_count: int, key_dim: int, value_dim: int | None) -> Self:
        """Return a buffer of `row_count` rows, whose targets are labels without a `value_dim`."""
        targets = np.zeros((row_count, value_dim)) if value_dim else np.zeros(row_count, np.int64)
        return cls(np.zeros((row_count, key_dim), np.float32), targets, np.ones(row_count))

    def select(self, rows: slice | NDArray[Any]) -> TrainingRows:
        """Return the rows at a slice, a mask or indices."""
        return TrainingRows(self.keys[rows], self.targets[rows], self.weights[rows])

    def concatenate(self, other: TrainingRows) -> TrainingRows:
        pairs: zip[Any] = zip(self, other, strict=True)
        return TrainingRows._make(map(np.concatenate, pairs))

    def to_arrays(self, prefix: str, row_count: int | None = None) -> Arrays:
        """Return the first `row_count` rows, by default all, under names with `prefix`."""
        return {f"{prefix}_{name}": array[:row_count] for name, array in self._asdict().items()}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)


@dataclass(frozen=True, slots=True)
class PrioritySample:
    """A weighted sample of the training rows, oldest first.

    Duffield, Lund and Thorup (2007), "Priority sampling for estimation of arbitrary subset sums".
    A row's quasi-random number depends only on its position, so log replay selects the same rows.

    Attributes:
        rows: The sampled rows.
        positions: (rows,) index of each row in the training stream.
        log_importances: (rows,) log₂ sampling weights, which are higher for rows with a large
            sample weight, rows with a rare label and, with a `half_life`, recent rows.
        log_priorities: (rows,) log₂ of importance / quasi-random number.
    """

    rows: TrainingRows
    positions: Indices
    log_importances: Doubles
    log_priorities: Doubles

    @classmethod
    def from_rows(cls, rows: TrainingRows, positions: Indices, log_importances: Doubles) -> Self:
        return cls(rows, positions, log_importances, log_importances + draw_priorities(positions))

    def select(self, mask: NDArray[np.bool_]) -> PrioritySample:
        """Return the sample without the rows where `mask` is False."""
        arrays = self.positions[mask], self.log_importances[mask], self.log_priorities[mask]
        return PrioritySample(self.rows.select(mask), *arrays)

    def merge(self, newer: PrioritySample, max_size: int) -> PrioritySample:
        """Return the `max_size` rows with the highest priority in this sample and `newer`."""
        priorities = np.concatenate([self.log_priorities, newer.log_priorities])
        is_kept = np.ones(len(priorities), np.bool_)
        if (excess := len(priorities) - max_size) > 0:
            is_kept[np.argpartition(priorities, excess)[:excess]] = False
        old_rows, new_rows = map(np.flatnonzero, np.split(is_kept, [len(self.positions)]))

        def gather_rows(old: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
            result = np.empty((len(old_rows) + len(new_rows), *old.shape[1:]), old.dtype)
            old.take(old_rows, 0, result[: len(old_rows)], "clip")  # "clip" avoids a buffered copy
            new.take(new_rows, 0, result[len(old_rows) :], "clip")
            return result

        return PrioritySample(
            TrainingRows(*map(gather_rows, self.rows, newer.rows, strict=True)),
            gather_rows(self.positions, newer.positions),
            gather_rows(self.log_importances, newer.log_importances),
            priorities[is_kept],
        )

    def compute_inverse_probabilities(self) -> Doubles:
        """Return how many training rows each sampled row represents, if some were not sampled."""
        result: Doubles = np.exp2(np.clip(self.log_priorities.min() - self.log_importances, 0, 64))
        return result
