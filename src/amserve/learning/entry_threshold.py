"""The default `min_score` of stored entries, estimated from those entries.

An entry that is left out is distributed like a cue that has no entry. Its best score against the
entries with another answer is therefore a sample of the score of a false match. Scores are handled
as *closeness*, −log(1 − score), in which an embedding model's baseline cosine is a mere offset and
the upper tail of a nearest neighbour is exponential.

The threshold is an upper prediction bound on that closeness. Where the entries are too few or too
varied for a tight bound, it stops at a fixed multiple of the closeness of a typical pair, unless
more than `_TOLERATED_FALSE_HITS` entries are seen to have a false match beyond that.

The constants were chosen on WordNet, Fashion-MNIST and half of Banking77's training split.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Doubles, Floats, Indices
from amserve.kernels.neighbours import (
    DirectionSample,
    compute_margins,
    exclude_duplicates,
    exclude_equivalents,
)
from amserve.learning.threshold import estimate_chance_cosine
from amserve.runtime.allocator import release_in_steps
from amserve.runtime.steps import Steps, slice_blocks

# One entry shows nothing about the baseline cosine, which reaches 0.85 in text embedding models.
SINGLE_ENTRY_MIN_SCORE = 0.93
# Entries that are left out. A long extrapolation amplifies their error, so it takes more of them.
_PROBE_COUNT, MAX_PROBES, _LONG_EXTRAPOLATION = 256, 1024, 6
# This is 2.3% of `_PROBE_COUNT`. Among fewer probes, three close pairs are no evidence of a rate.
_TOLERATED_FALSE_HITS = 6
# Standard deviations of the bound. The second is divided by √entries, like a standard error.
_BOUND_DEVIATIONS, _SMALL_SAMPLE_DEVIATIONS = 2.5, 30
_MIN_MARGIN = 0.4  # a third of the way to a score of 1, for cues that differ from the entries
_SMALL_SAMPLE_MARGIN = 4  # divided by the entries; the bias of a mean distance shrinks likewise
# As ratios of the mean distance between entries: paraphrases, and copies of one text.
_MATCH_RATIO, _DUPLICATE_RATIO = 6, 32
_MAX_TAIL_RATIO = 5  # so that a minority of near duplicates does not reject every inexact cue
_TAIL_SIZE = 32  # the closest probes, which give the scale of the exponential tail
_MIN_DISTANCE = 1e-6  # the precision of a score
_CLOSENESS_STEP = 1 / 64  # rounding keeps a threshold from being the score of two entries
# The work of one step, about 0.1 ms at 384 dimensions: vectors that are prepared, the rows and
# columns of a tile of distances, distances that are scanned, and items in a Python loop.
_STEP_VECTORS, _TILE_ROWS, _TILE_COLUMNS = 64, 64, 160
_STEP_DISTANCES, STEP_ITEMS = 1 << 15, 256


class ThresholdEstimate(NamedTuple):
    """A threshold, with the (pairs, 2) rows of the false matches that reach it or come closest."""

    min_score: float
    source_rows: Indices


class _Neighbours(NamedTuple):
    """The nearest entry with another answer of each probe. The arrays have one item a probe."""

    rows: Indices
    gaps: Doubles  # 1 − score, or infinity if there is no such entry
    is_false_hit: NDArray[np.bool_]
    mean_distance: float
    pair_count: int


def estimate_min_score(
    vectors: Floats,
    rows: Indices,
    groupings: list[Indices],
    entry_count: int,
    scoring: Literal["cosine", "margin"],
) -> Steps[ThresholdEstimate]:
    """Return the threshold for `entry_count` entries, from a sample in random order.

    Args:
        vectors: Shape (n, dim).
        rows: Shape (sample_size,). The sample is `vectors[rows]`.
        groupings: Arrays of shape (sample_size,). Two entries have the same answer if they have
            the same number in any of them.
        entry_count: The number of entries that the sample represents.
        scoring: The memory's `entry_scoring`.
    """
    dim, growth = vectors.shape[1], entry_count / len(rows)
    sample = DirectionSample(len(rows), dim)
    for block in slice_blocks(len(rows), _STEP_VECTORS):
        sample.write_rows(block.start, vectors[rows[block]])
        yield
    for block in slice_blocks(len(rows), 4 * _STEP_VECTORS):
        sample.quantise_rows(block.start, block.stop)
        yield
    estimate = yield from _estimate_from_sample(sample, groupings, growth, scoring)
    if estimate is None:  # entries with one answer must not be stricter than one of them is
        estimate = yield from _estimate_from_sample(sample, [], growth, scoring)
        if estimate is None or estimate.min_score > SINGLE_ENTRY_MIN_SCORE:
            estimate = ThresholdEstimate(SINGLE_ENTRY_MIN_SCORE, np.empty((0, 2), np.int64))
    yield from release_in_steps(sample.points)
    if scoring == "cosine" and (chance := estimate_chance_cosine(dim, entry_count)) > estimate[0]:
        return estimate._replace(min_score=_round_to_score(_to_closeness(1 - chance)))
    return estimate


def _fill_distances(sample: DirectionSample, out: Floats, rows: slice | Indices) -> Steps[None]:
    for columns in slice_blocks(sample.count, _TILE_COLUMNS):
        sample.fill_distances(out, rows, columns.start, columns.stop)
        yield


def _find_neighbours(
    sample: DirectionSample, groupings: list[Indices], probe_count: int, scoring: str
) -> Steps[_Neighbours]:
    """Return the neighbours of the first `probe_count` entries of `sample`."""
    step_rows = max(_STEP_DISTANCES // sample.count, 1)
    nearest, gaps = np.empty(probe_count, np.int64), np.empty(probe_count)
    equivalent_distances, distance_sum, pair_count = np.empty(probe_count), 0.0, 0
    bands: list[tuple[slice, Floats]] = []  # of the distance matrix, so that each is freed alone
    for probes in slice_blocks(probe_count, _TILE_ROWS):
        distances = np.empty((probes.stop - probes.start, sample.count), np.float32)
        bands.append((probes, distances))
        yield from _fill_distances(sample, distances, probes)
        for block in slice_blocks(len(distances), step_rows):
            result = exclude_equivalents(distances[block], groupings, probes.start + block.start)
            equivalent_distances[probes][block] = result[0]
            distance_sum, pair_count = distance_sum + result[1], pair_count + result[2]
            nearest[probes][block] = distances[block].argmin(axis=1)
            yield
    mean_distance = max(distance_sum / max(pair_count, 1), 0)
    radius = max(mean_distance / _DUPLICATE_RATIO, _MIN_DISTANCE)
    is_false_hit = np.empty(probe_count, bool)
    while bands:
        probes, distances = bands.pop()
        columns, band_gaps = nearest[probes], gaps[probes]
        exclude_duplicates(distances, columns, radius)
        band_gaps[:] = distances[np.arange(len(columns)), columns]
        # A neighbour with the same answer that is nearer turns the false match into a correct hit.
        is_false_hit[probes] = band_gaps <= equivalent_distances[probes]
        yield
        if scoring == "margin":
            key_distances = np.empty_like(distances)
            yield from _fill_distances(sample, key_distances, columns)
            for block in slice_blocks(len(distances), step_rows):
                margins = compute_margins(distances[block], columns[block], key_distances[block])
                np.copyto(band_gaps[block], 1 - margins, where=band_gaps[block] < np.inf)
                yield
    return _Neighbours(nearest, gaps, is_false_hit, mean_distance, pair_count)


def _estimate_from_sample(
    sample: DirectionSample, groupings: list[Indices], growth: float, scoring: str
) -> Steps[ThresholdEstimate | None]:
    """Return the threshold for `growth` times the entries of `sample`, or None if all are equal."""
    probe_count = min(MAX_PROBES if growth > _LONG_EXTRAPOLATION else _PROBE_COUNT, sample.count)
    probe_factor = max(probe_count // _PROBE_COUNT, 1)
    neighbours = yield from _find_neighbours(sample, groupings, probe_count, scoring)
    nearest, gaps, is_false_hit, mean_distance, pair_count = neighbours
    rows = gaps.argsort(kind="stable")[: np.count_nonzero(gaps < np.inf)]
    if not len(rows):
        return None
    closeness: list[float] = []  # descending
    for block in slice_blocks(len(rows), STEP_ITEMS):
        closeness += map(_to_closeness, gaps[rows[block]].tolist())
        yield
    false_ranks = np.flatnonzero(is_false_hit[rows]).tolist()
    rival_count = 1 + pair_count / probe_count
    if scoring == "margin":  # a margin is already relative to the spread of the nearby keys
        level = closeness[len(rows) // 2] + _MIN_MARGIN
    else:
        level = _compute_bound(closeness, mean_distance, rival_count)
    level += _SMALL_SAMPLE_MARGIN / rival_count
    if len(false_ranks) > (tolerated_count := _TOLERATED_FALSE_HITS * probe_factor):
        limit = closeness[len(rows) // 2] + math.log(_MAX_TAIL_RATIO)
        level = max(level, min(closeness[false_ranks[tolerated_count]], limit))
    sources = rows[[rank for rank in false_ranks if closeness[rank] >= level] or [0]]
    if growth > 1:
        # Weissman's extrapolation. Entries that are nearest to their own answer add no false hits.
        tail = closeness[: _TAIL_SIZE * probe_factor + 1]
        level += (_mean(tail) - tail[-1]) * math.log(growth) * len(false_ranks) / len(rows)
    return ThresholdEstimate(_round_to_score(level), np.column_stack([sources, nearest[sources]]))


def _compute_bound(closeness: Sequence[float], mean_distance: float, entry_count: float) -> float:
    """Return the prediction bound on the `closeness` of a false match among `entry_count`."""
    mean = _mean(closeness)
    deviation = math.sqrt(_mean([(item - mean) ** 2 for item in closeness]))
    deviation_count = _BOUND_DEVIATIONS + _SMALL_SAMPLE_DEVIATIONS / math.sqrt(entry_count)
    bound = mean + max(deviation_count * deviation, _MIN_MARGIN)
    return min(bound, _to_closeness(mean_distance / _MATCH_RATIO))


def _mean(items: Sequence[float]) -> float:
    return math.fsum(items) / len(items)


def _to_closeness(distance: float) -> float:
    return -math.log(min(max(distance, _MIN_DISTANCE), 1))


def _round_to_score(closeness: float) -> float:
    rounded = math.ceil(closeness / _CLOSENESS_STEP) * _CLOSENESS_STEP
    return round(1 - max(math.exp(-rounded), _MIN_DISTANCE), 7)
