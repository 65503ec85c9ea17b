"""Robust scaling of embeddings, pixels and tabular columns, from running statistics."""

import math
from typing import NamedTuple, Self

import numpy as np

from amserve.api.errors import CorruptData
from amserve.arrays import Arrays, Doubles, Floats
from amserve.kernels.statistics import RunningMoments
from amserve.storage.validation import require_array

MIN_SHARED_DIM = 32  # keys with fewer columns are a table, whatever their scales
_MIN_ROWS = 16  # fewer rows cannot distinguish an offset from a cluster, or compare two columns
_TABLE_LIMIT = 32.0  # units; far enough out that a heavy tail stays linear
_TABLE_MEAN_SQUARE = 2 / math.pi  # that of a Gaussian column in its own unit
_SHARED_LIMIT = 4.0  # times √dim: the root mean square that one column may give a key
_MIN_UNIT_NORM_FRACTION = 0.9  # of the rows, for keys to count as normalised embeddings
_MIN_OFFSET_FRACTION = 0.6  # a shared scale centres keys if the mean has this much of the energy
_MIN_DENSITY = 0.4  # (E|d|)² / E[d²] is 0.64 for a Gaussian, and 4p(1 − p) for a 0/1 column
# Under a shared scale, the largest unit exceeds that of every dense column, and those of nine in
# ten varying columns, by at most these ratios. The second admits the borders of images.
_MAX_DENSE_RATIO, _MAX_SPARSE_RATIO = 12, 32
_BINARY_TOLERANCE = 0.01  # only a 0/1 column has the variance mean · (1 − mean)
_MAX_GAIN_RATIO = 2.5  # the unit of a rare 0/1 column varies by a factor of 2 as rows arrive
_MAX_PARAMETER = 1e100


class KeyScaler(NamedTuple):
    """Scales each column as (key − centre) · gain, with soft clipping above `limit`.

    Attributes:
        centre: (dim,) offsets, in the units of the keys.
        gain: (dim,) positive factors.
        limit: The scaled magnitude at which clipping starts; infinite for unscaled keys.
    """

    centre: Doubles
    gain: Doubles
    limit: float

    @classmethod
    def identity(cls, dim: int) -> Self:
        """Return the scaler that leaves keys of `dim` columns unchanged. It suits unit vectors."""
        return cls(np.zeros(dim), np.full(dim, math.sqrt(dim)), math.inf)

    @staticmethod
    def fit(keys: Floats) -> KeyScaler:
        """Return `ColumnStatistics.create_scaler` for all of `keys`, (rows, dim)."""
        statistics = ColumnStatistics(keys.shape[1], tracks_drift=False)
        statistics.add_rows(np.ascontiguousarray(keys, np.float32))
        return statistics.create_scaler()

    @property
    def has_shared_scale(self) -> bool:
        """Whether one fitted scale applies to all columns, as for embeddings and pixels."""
        dim, gain = len(self.gain), self.gain
        is_shared = dim >= MIN_SHARED_DIM and self.limit == _SHARED_LIMIT * math.sqrt(dim)
        return is_shared and bool(gain[0] == gain[-1])

    def is_equal(self, other: Self) -> bool:
        """Return whether `other` has exactly the same parameters."""
        same_scale = self.limit == other.limit and np.array_equal(self.gain, other.gain)
        return same_scale and np.array_equal(self.centre, other.centre)

    def needs_update(self, new: Self) -> bool:
        """Return whether `new` differs by enough to be worth invalidating what was learnt."""
        low, high = np.minimum(self.gain, new.gain), np.maximum(self.gain, new.gain)
        max_shift = max(new.limit / _TABLE_LIMIT, 1)  # one unit, before sparse columns raised it
        return bool(
            self.has_shared_scale != new.has_shared_scale
            or (high > _MAX_GAIN_RATIO * low).any()
            or (np.abs(new.centre - self.centre) * low > max_shift).any()
        )

    def compute_distances(self, other: Self) -> Doubles:
        """Return (dim,) distances to `other`: max(|log₂ gain ratio|, scaled shift of centre)."""
        shifts = np.abs(other.centre - self.centre) * np.minimum(self.gain, other.gain)
        distances: Doubles = np.maximum(np.abs(np.log2(other.gain / self.gain)), shifts)
        return distances

    def export_state(self, prefix: str) -> Arrays:
        """Return the parameters under names that start with `prefix`."""
        limit = np.array([min(self.limit, _MAX_PARAMETER)])
        return {f"{prefix}centre": self.centre, f"{prefix}gain": self.gain, f"{prefix}limit": limit}

    @classmethod
    def load_state(cls, arrays: Arrays, prefix: str, dim: int) -> Self:
        """Return the scaler in the untrusted result of `export_state`, or raise CorruptData."""
        signed, positive = (-_MAX_PARAMETER, _MAX_PARAMETER), (1 / _MAX_PARAMETER, _MAX_PARAMETER)
        limit = require_array(arrays, f"{prefix}limit", np.float64, (1,), positive).item()
        return cls(
            require_array(arrays, f"{prefix}centre", np.float64, (dim,), signed),
            require_array(arrays, f"{prefix}gain", np.float64, (dim,), positive),
            math.inf if limit == _MAX_PARAMETER else limit,
        )


class ColumnStatistics(RunningMoments):
    """Robust running statistics of `dim` columns. See `kernels/statistics.pyx`.

    A column's unit is E[d²] / E|d|, where d is the deviation from its mean. That is 1.25σ for a
    Gaussian, more for a heavy tail, and half the step of a two-valued column, however rare.
    """

    @property
    def nbytes(self) -> int:
        """The memory in use, in bytes."""
        return self.table.nbytes

    def create_scaler(self) -> KeyScaler:
        """Return one shared scale for embeddings and pixels, and otherwise one for each column.

        Without rows, the result is the identity.
        """
        dim = self.dim
        if not self.observed_count:
            return KeyScaler.identity(dim)
        means, variances, deviations = self.compute_moments()
        is_varying = (variances > 1 / _MAX_PARAMETER) & (deviations > 0)
        variances, deviations = variances[is_varying], deviations[is_varying]
        units = variances / deviations
        if dim >= MIN_SHARED_DIM:
            variance = float(variances.sum()) / dim
            if self.unit_norm_count >= _MIN_UNIT_NORM_FRACTION * self.observed_count:
                return self._create_shared_scaler(means, variance, 1 / dim)
            if self._is_homogeneous(means[is_varying], variances, units):
                mean_square = variance + float(np.square(means).mean())
                return self._create_shared_scaler(means, variance, mean_square)
        # A constant column uses its magnitude, or else the median unit.
        median_unit = np.sort(units)[len(units) // 2] if len(units) else 1
        all_units = np.where(means != 0, np.abs(means), median_unit)
        all_units[is_varying] = units
        if self.observed_count <= 2:  # the exact centre and unit would reveal the rows
            all_units = np.ldexp(1.0, np.frexp(all_units)[1])
            means = np.rint(means / all_units) * all_units
        # Sparse and constant columns have little energy, so all gains rise to make up for it.
        energy = float((deviations / units).sum())
        factor = math.sqrt(_TABLE_MEAN_SQUARE * dim / max(energy, _TABLE_MEAN_SQUARE))
        return KeyScaler(means, factor / all_units, factor * _TABLE_LIMIT)

    def _is_homogeneous(self, means: Doubles, variances: Doubles, units: Doubles) -> bool:
        """Return whether the varying columns, which the arguments describe, resemble each other."""
        if not len(units):
            return True
        binary_count = (np.abs(means * (1 - means) / variances - 1) < _BINARY_TOLERANCE).sum()
        is_one_hot = len(units) / 2 < binary_count < len(units)  # beside numeric columns
        if self.observed_count >= _MIN_ROWS and (len(units) < MIN_SHARED_DIM or is_one_hot):
            return False
        is_dense = variances > _MIN_DENSITY * np.square(units)
        ordered = np.sort(units)
        if ordered[len(units) // 10] * _MAX_SPARSE_RATIO < ordered[-1]:
            return False
        are_dense_similar = (units[is_dense] * _MAX_DENSE_RATIO >= ordered[-1]).all()
        return self.observed_count < _MIN_ROWS or bool(are_dense_similar)

    def _create_shared_scaler(
        self, means: Doubles, variance: float, mean_square: float
    ) -> KeyScaler:
        """Centre only a dominant offset, so keys sorted by class scale like shuffled keys."""
        has_offset = np.square(means).mean() > _MIN_OFFSET_FRACTION * mean_square
        if not (has_offset and variance and self.observed_count >= _MIN_ROWS):
            means, variance = np.zeros(self.dim), mean_square or 1
        gain = np.full(self.dim, 1 / math.sqrt(variance))
        return KeyScaler(means, gain, _SHARED_LIMIT * math.sqrt(self.dim))

    def export_state(self, prefix: str, shareable: bool = False) -> Arrays:
        """Return the state under names that start with `prefix`.

        Args:
            prefix: The start of each name.
            shareable: Whether to omit the extreme values of each column, which are training cells.
        """
        state = self.copy()
        if shareable:
            state.merge_extremes()
        counts = np.array([state.row_count, state.observed_count, state.unit_norm_count], np.int64)
        return {f"{prefix}moments": state.table, f"{prefix}moment_counts": counts}

    def load_state(self, arrays: Arrays, prefix: str) -> None:
        """Load the untrusted result of `export_state`, or raise CorruptData."""
        name = f"{prefix}moments"
        table = require_array(arrays, name, np.float64, self.table.shape, (-1e40, 1e40))
        counts = require_array(arrays, f"{prefix}moment_counts", np.int64, (3,), (0, 2**53))
        if table[1:3].min(initial=0) < 0:
            raise CorruptData(f"array {name!r} has a negative variance or deviation")
        self.table[...] = table
        self.row_count, self.observed_count, self.unit_norm_count = counts.tolist()
