"""Key normalisation: maps keys of any offset and scale to well-separated unit vectors."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from amserve.api.errors import CorruptData
from amserve.arrays import Arrays, Doubles, Floats, Indices
from amserve.kernels.chain import damp_and_normalise, gather_keys, rank_lists
from amserve.learning.scaling import KeyScaler
from amserve.memories.sparse.baseline import compute_moments, round_vector
from amserve.storage.validation import require_array

_MIN_KEYS = 16  # fewer keys cannot distinguish an offset from a cluster
_MAX_MEAN_ENERGY = 0.05  # the fraction of a key's energy that may remain along the mean direction
_MAX_DAMPING = 0.999
_MAX_PARAMETER = 1e100

type Normaliser = DirectionNormaliser | StereographicNormaliser


@dataclass(frozen=True, slots=True)
class DirectionNormaliser:
    """For high-dimensional keys: the direction, after damping the component along their mean.

    Attributes:
        axis: (dim,) unit vector along the mean direction, or zero.
        damping: The fraction of that component to subtract.
    """

    axis: Floats
    damping: float

    @classmethod
    def fit(cls, keys: Floats) -> Self:
        """Return a normaliser for `keys`, (rows, dim), which may have no rows."""
        key_count, dim = keys.shape
        undamped = cls(np.zeros(dim, np.float32), 0.0)
        if key_count < _MIN_KEYS:
            return undamped
        mean = undamped(keys).mean(axis=0, dtype=np.float64)
        squared_norm = math.fsum(np.square(mean).tolist())
        mean_cosine = (key_count * squared_norm - 1) / (key_count - 1)  # over pairs of keys
        if mean_cosine <= _MAX_MEAN_ENERGY:
            return undamped
        damping = 1 - math.sqrt(_MAX_MEAN_ENERGY * max(1 - mean_cosine, 0) / mean_cosine)
        return cls((mean / math.sqrt(squared_norm)).astype(np.float32), min(damping, _MAX_DAMPING))

    def __call__(self, keys: Floats) -> Floats:
        return damp_and_normalise(keys, self.axis, self.damping)

    def gather_unit_keys(self, keys: list[bytes], rows: Indices) -> Floats:
        """Return the normalised `rows` of `keys`, which holds the float32 bytes of each."""
        return gather_keys(keys, rows, len(self.axis), self.axis, self.damping)

    def rank_lists(
        self, cues: Floats, keys: list[bytes], lists: Indices, k: int
    ) -> tuple[Floats, Indices]:
        """Return the scores and rows of the `k` nearest `keys` among `lists`, (cues, rows)."""
        return rank_lists(self(cues), lists, k, keys, self.axis, self.damping)

    def round_parameters(self, keys: Floats) -> Self:
        """Return this fit to `keys` rounded to its standard error, so that it reveals no key."""
        if not self.damping:
            return self
        mean, variance = compute_moments(damp_and_normalise(keys, self.axis, 0))
        mean = round_vector(mean, variance / len(keys))
        return type(self)(damp_and_normalise(mean[None], self.axis, 0)[0], self.damping)

    def export_state(self) -> Arrays:
        return {"axis": self.axis, "damping": np.array([self.damping])}

    @classmethod
    def load_state(cls, arrays: Arrays, dim: int) -> Self:
        axis = require_array(arrays, "axis", np.float32, (dim,))
        damping = require_array(arrays, "damping", np.float64, (1,), (0, _MAX_DAMPING)).item()
        if (norm := np.linalg.norm(axis.astype(np.float64))) > 1.001:
            raise CorruptData(f"array 'axis' has norm {norm:g}; the limit is 1")
        return cls(axis, damping)


@dataclass(frozen=True, slots=True)
class StereographicNormaliser:
    """For low-dimensional keys: the inverse stereographic projection of the scaled columns.

    The result has dim + 1 columns. `centre` and `gain` are (dim,), as in `KeyScaler`.
    """

    centre: Doubles
    gain: Doubles

    @classmethod
    def fit(cls, keys: Floats) -> Self:
        """Return a normaliser for `keys`, (rows, dim), which may have no rows."""
        scaler = KeyScaler.fit(keys)
        return cls(scaler.centre, scaler.gain / math.sqrt(keys.shape[1]))

    def __call__(self, keys: Floats) -> Floats:
        # Without arcsinh, all outliers would map to nearly the same pole.
        scaled = np.arcsinh((keys - self.centre) * self.gain)
        energies = np.square(scaled).sum(axis=1, keepdims=True)
        return np.asarray(np.hstack([2 * scaled, 1 - energies]) / (1 + energies), np.float32)

    def gather_unit_keys(self, keys: list[bytes], rows: Indices) -> Floats:
        """Return the normalised `rows` of `keys`, which holds the float32 bytes of each."""
        return self(gather_keys(keys, rows, len(self.centre)))

    def rank_lists(
        self, cues: Floats, keys: list[bytes], lists: Indices, k: int
    ) -> tuple[Floats, Indices]:
        """Return the scores and rows of the `k` nearest `keys` among `lists`, (cues, rows)."""
        return rank_lists(self(cues), lists, k, self.gather_unit_keys(keys, lists.ravel()))

    def round_parameters(self, keys: Floats) -> Self:
        """Return this fit to `keys` rounded to its standard error, so that it reveals no key."""
        steps = math.sqrt(len(keys) / 12)  # for each standard deviation
        mantissas, exponents = np.frexp(self.gain)
        gain = np.ldexp(np.rint(mantissas * 2 * steps) / (2 * steps), exponents)
        steps *= math.sqrt(len(gain))
        return type(self)(np.rint(self.centre * gain * steps) / (gain * steps), gain)

    def export_state(self) -> Arrays:
        return {"centre": self.centre, "gain": self.gain}

    @classmethod
    def load_state(cls, arrays: Arrays, dim: int) -> Self:
        limit = _MAX_PARAMETER
        centre = require_array(arrays, "centre", np.float64, (dim,), (-limit, limit))
        return cls(centre, require_array(arrays, "gain", np.float64, (dim,), (1 / limit, limit)))
