"""Coarse statistics of the entries at the last fit, which show when that fit must be replaced.

The whitening transform and the centre of the quantisation are stored in snapshots, so they must not
outlive a group of entries that dominated them. Each write updates exact integer sums over the live
entries, and a removal that moves those far from the baseline causes a refit. The baseline is
rounded, so that subtracting the live entries from it leaves only noise.
"""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Self

import numpy as np

from amserve.arrays import Doubles, Floats, Indices
from amserve.kernels.sparse_encoder import (
    DIRECTION_SCALE,
    DRIFT_FEATURES,
    ENERGY_SCALE,
    POOL_RMS,
    compare_sums,
)

# The fraction of rows with one common direction from which the keys count as drifted.
_MAX_ALIGNED_FRACTION = 1 / 8
_FEATURE_STEP = POOL_RMS // 16
# The fraction of its energy at the fit that the live entries must retain along each axis.
MIN_ENERGY_FRACTION = 0.6
# As fractions of the total variance: the squared rounding error of a centre, and the squared
# distance that the mean may move from it. The latter is a cluster of about 9% of the entries.
_CENTRE_ERROR = _MAX_SHIFT = 1 / 128
_MIN_VARIANCE = 1e-9  # the float32 rounding of identical keys stays far below this
# A gradual change is detected halfway to each limit, in time for an incremental refit.
_EARLY_FRACTION = 1 / 2
_EARLY_ENERGY_RATIO = (1 - _EARLY_FRACTION * (1 - MIN_ENERGY_FRACTION)) / MIN_ENERGY_FRACTION
# With fewer entries, sampling noise alone would reach those limits.
_MIN_EARLY_ENTRIES = 8192


class RefitUrgency(IntEnum):
    """When a fit must be replaced."""

    NONE = 0
    INCREMENTAL = 1  # over the following writes
    IMMEDIATE = 2  # in this write, because the fit reveals removed entries


@dataclass(slots=True)
class FitBaseline:
    """The methods take `sums` of `entry_count` live rows, as `SparseEncoder` computes them."""

    feature_means: Doubles  # (DRIFT_FEATURES,)
    min_energies: Doubles  # (rank,): lower bounds on the mean squared coordinates on the axes
    centre: Floats  # (key_dim,): the approximate mean direction
    max_shifts: tuple[float, float]  # early and final bounds on ‖mean − centre‖²
    _early_energies: Doubles = field(init=False)

    def __post_init__(self) -> None:
        self._early_energies = self.min_energies * _EARLY_ENERGY_RATIO

    @classmethod
    def from_sums(cls, sums: Indices, entry_count: int, centre: Floats, variance: float) -> Self:
        """Return the baseline of a new fit to keys with this total `variance`."""
        features = sums[:DRIFT_FEATURES] / entry_count
        energies = sums[DRIFT_FEATURES : -len(centre)] / (ENERGY_SCALE * entry_count)
        mean = sums[-len(centre) :] / (DIRECTION_SCALE * entry_count)
        # One outlier raises this variance, so that its removal cannot cause a refit by itself.
        variance = max(variance, 1 - float(np.sum(mean * mean)), _MIN_VARIANCE)
        margins = _MAX_SHIFT * variance * np.array([_EARLY_FRACTION**2, 1])
        return cls(
            np.rint(features / _FEATURE_STEP) * _FEATURE_STEP,
            round_mantissa(MIN_ENERGY_FRACTION * energies),
            centre,
            tuple(round_mantissa(np.sum((mean - centre) ** 2) + margins).tolist()),
        )

    def get_urgency(self, sums: Indices, entry_count: int, has_removed: bool) -> RefitUrgency:
        """Return when the fit must be replaced, after a write that `has_removed` entries or not."""
        is_early = has_removed and entry_count >= _MIN_EARLY_ENTRIES
        if not self.is_outdated(sums, entry_count, has_removed, is_early):
            return RefitUrgency.NONE
        if has_removed and self.is_outdated(sums, entry_count, has_removed):
            return RefitUrgency.IMMEDIATE
        return RefitUrgency.INCREMENTAL

    def is_outdated(
        self, sums: Indices, entry_count: int, has_removed: bool, is_early: bool = False
    ) -> bool:
        """Return whether the keys have gained or lost a direction that whitening retains.

        With `has_removed`, also whether they fail to account for an axis or for the centre. With
        `is_early`, the limits are halved.
        """
        min_energies = self._early_energies if is_early else self.min_energies
        drift, has_lost_axis, shift = compare_sums(
            sums, entry_count, self.feature_means, min_energies, self.centre
        )
        max_drift = _MAX_ALIGNED_FRACTION * POOL_RMS * (_EARLY_FRACTION if is_early else 1)
        has_shifted = shift > self.max_shifts[not is_early]
        return drift > max_drift or (has_removed and (has_lost_axis or has_shifted))


def choose_centre(sample: Floats, current: Floats | None) -> tuple[Floats, float]:
    """Return a centre for the directions in `sample` (n, key_dim), and their total variance.

    The result is `current` if that is as close to the mean as rounding, which spares requantising.
    """
    mean, variance = compute_moments(sample)
    if current is not None and np.sum((mean - current) ** 2) <= 2 * _CENTRE_ERROR * variance:
        return current, variance
    return round_vector(mean, _CENTRE_ERROR * variance), variance


def compute_moments(sample: Floats) -> tuple[Floats, float]:
    """Return the mean and the total variance of the rows of `sample`."""
    mean = sample.mean(axis=0, dtype=np.float64).astype(np.float32)
    deviations = sample - mean
    return mean, float(np.square(deviations, out=deviations).sum(dtype=np.float64)) / len(sample)


def round_vector(vector: Floats, squared_error: float) -> Floats:
    """Round `vector`, with components in [−1, 1], to a grid that causes about `squared_error`."""
    step = round_mantissa(np.array([math.sqrt(12 * squared_error / len(vector))])).item()
    if not step:
        return vector
    return np.asarray(np.clip(np.rint(vector / np.float64(step)) * step, -1, 1) + 0, np.float32)


def round_mantissa(values: Doubles) -> Doubles:
    """Round `values` to four significant bits."""
    mantissas, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(16 * mantissas) / 16, exponents))
