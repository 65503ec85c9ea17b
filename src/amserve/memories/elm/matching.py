"""Comparison of cues with the stored entries: exact matches, and closeness as a confidence."""

import math

import numpy as np

from amserve.arrays import Doubles, Floats, Indices
from amserve.kernels.hidden import find_nearest_within
from amserve.kernels.linalg import multiply_transposed
from amserve.kernels.parallel import run_in_parallel
from amserve.learning.scaling import KeyScaler
from amserve.learning.threshold import SMALL_SAMPLE_PENALTY, estimate_threshold
from amserve.memories.base import RecallResult
from amserve.memories.elm.entries import StoredEntries

# A cue within this RMS distance of an entry, in scaled columns, gets the entry's exact target.
_SHARED_SCALE_RADIUS = 0.14  # a cosine of 0.99
_COLUMN_SCALE_RADIUS = 0.01
_MAX_PROBES = 256  # rows whose nearest neighbour is computed
_DUPLICATE_COSINE = 1 - 1e-5
_MIN_SPACING_ROWS = 32


def _normalise_keys(keys: Floats, centre: Doubles) -> Floats:
    rows = keys - centre.astype(np.float32)
    rows /= np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-30)[:, None]
    return rows


def _find_nearest_cosines(unit_keys: Floats) -> Floats:
    """Return the cosine of some of `unit_keys` with their nearest neighbours."""
    probes = np.arange(0, len(unit_keys), len(unit_keys) // _MAX_PROBES + 1)
    cosines = multiply_transposed(unit_keys[probes], unit_keys)
    cosines[np.arange(len(probes)), probes] = -1
    nearest: Floats = cosines.max(axis=1, initial=-1)
    return nearest


def estimate_spacing(keys: Floats, centre: Doubles) -> float:
    """Return the median distance between the directions of distinct neighbours, or infinity."""
    nearest = _find_nearest_cosines(_normalise_keys(keys, centre))
    distinct = np.sort(nearest[nearest < _DUPLICATE_COSINE])
    if len(distinct) <= _MIN_SPACING_ROWS:
        return math.inf
    return math.sqrt(2 - 2 * distinct[len(distinct) // 2])


class EntryMatcher:
    """Applies the entries to the results of the readout. Immutable.

    Args:
        entries: Zero or more entries.
        scaler: The channel's scaler.
        spacing: `estimate_spacing` of the training keys. The match radius is at most half of it.
        is_trained: Whether the channel has training rows. If not, a cue must be near an entry.
    """

    def __init__(
        self, entries: StoredEntries, scaler: KeyScaler, spacing: float, is_trained: bool
    ) -> None:
        self.entries, self.is_trained, self._centre = entries, is_trained, scaler.centre
        count, dim = entries.keys.shape
        needs_cosines = scaler.has_shared_scale or not is_trained
        self._unit_keys = _normalise_keys(entries.keys[: count * needs_cosines], scaler.centre)
        self._threshold = 1.0
        if count and not is_trained:
            cosines = _find_nearest_cosines(self._unit_keys)
            self._threshold = estimate_threshold(cosines, dim, count, SMALL_SAMPLE_PENALTY)
        if scaler.limit == math.inf:
            scaler = KeyScaler.fit(entries.keys)
        radius = min(_SHARED_SCALE_RADIUS, spacing / 2) * scaler.has_shared_scale
        self._gain, self._radius = scaler.gain, max(radius, _COLUMN_SCALE_RADIUS) * math.sqrt(dim)

    def compute_confidences(self, cues: Floats, low: float, high: float) -> Floats:
        """Return each cue's best cosine with an entry, mapped from [`low`, `high`] to [0, 1]."""
        cosines = multiply_transposed(_normalise_keys(cues, self._centre), self._unit_keys, False)
        ramp: Floats = (cosines.max(axis=1, initial=-1) - low) / (high - low)
        return ramp.clip(0, 1)

    def apply(self, result: RecallResult, cues: Floats) -> None:
        """For each cue that matches an entry, put the entry's exact target first in `result`."""
        entries, low = self.entries, self._threshold
        if not self.is_trained:
            high = low + max(1 - low, 0.01) / 4
            result.scores *= self.compute_confidences(cues, low, high)[:, None]
        matches = np.empty(len(cues), np.int64)
        arguments = cues, entries.keys, self._gain, self._radius, matches
        run_in_parallel(find_nearest_within, len(cues), len(entries.keys), *arguments)
        rows = np.flatnonzero(matches >= 0)
        if not len(rows):
            return
        matches = matches[rows]
        if result.values is None:
            _rank_first(result, rows, entries.targets[matches])
        else:
            result.values[rows, 0] = entries.targets[matches]
        result.scores[rows, 0] = 1
        result.slots = np.full(result.scores.shape, -1)
        result.slots[rows, 0] = entries.slots[matches]


def _rank_first(result: RecallResult, rows: Indices, labels: Indices) -> None:
    """Make each of `labels` the first, and certain, result in its row of `rows`."""
    assert result.labels is not None
    is_other_label = result.labels[rows] != labels[:, None]
    order = np.argsort(is_other_label, axis=1, kind="stable")
    is_unranked = is_other_label.all(axis=1)
    order[is_unranked] = np.roll(order[is_unranked], 1, axis=1)
    result.labels[rows] = np.take_along_axis(result.labels[rows], order, 1)
    result.scores[rows] = np.take_along_axis(result.scores[rows], order, 1)
    result.labels[rows, 0] = labels
    if result.probabilities is not None:
        result.probabilities[rows] *= 0  # NaN remains where there is no result
        result.probabilities[rows, 0] = 1
