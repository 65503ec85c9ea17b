"""The kernels of the default threshold and of the score histogram, against NumPy in float64."""

import numpy as np
import pytest

from amserve.kernels.histogram import ScoreHistogram
from amserve.kernels.neighbours import DirectionSample, compute_margins, exclude_equivalents
from tests.support.vectors import generate_unit_rows


def compute_expected_distances(vectors):
    directions = vectors / np.linalg.norm(vectors.astype(np.float64), axis=1, keepdims=True)
    return 1 - directions @ directions.T


def create_sample(vectors):
    sample = DirectionSample(*vectors.shape)
    sample.write_rows(0, vectors[:5])
    sample.write_rows(5, vectors[5:])
    sample.quantise_rows(0, 9)
    sample.quantise_rows(9, len(vectors))
    return sample


def compute_distances(sample, rows):
    distances = np.empty((len(np.arange(sample.count)[rows]), sample.count), np.float32)
    sample.fill_distances(distances, rows, 0, 11)
    sample.fill_distances(distances, rows, 11, sample.count)
    return distances


@pytest.mark.parametrize("offset", [0, 3, 300])
@pytest.mark.parametrize("dim", [40, 700])
def test_distances_are_accurate_and_do_not_depend_on_the_blas_routine(dim, offset):
    vectors = 1e5 * (generate_unit_rows(600, dim) + offset * generate_unit_rows(1, dim, 1))
    expected, sample = compute_expected_distances(vectors), create_sample(vectors)
    distances = compute_distances(sample, slice(None))
    np.testing.assert_allclose(distances, expected, atol=0.003 * expected.mean())
    np.testing.assert_array_equal(compute_distances(sample, np.array([7]))[0], distances[7])
    np.testing.assert_array_equal(distances, distances.T)


def test_equivalents_are_excluded_by_any_grouping():
    vectors, numbers = generate_unit_rows(30, 16), np.arange(30)
    distances = compute_distances(create_sample(vectors), slice(4, 14))
    expected = distances.copy()
    nearest, total, pair_count = exclude_equivalents(distances, [numbers % 7, numbers // 3], 4)
    is_equivalent = np.equal.outer(numbers % 7, numbers % 7)[4:14]
    is_equivalent |= np.equal.outer(numbers // 3, numbers // 3)[4:14]
    np.testing.assert_array_equal(distances, np.where(is_equivalent, np.inf, expected))
    assert pair_count == np.count_nonzero(~is_equivalent)
    assert total == pytest.approx(expected[~is_equivalent].sum(), rel=1e-5)
    is_other = is_equivalent & (expected > 0)
    np.testing.assert_array_equal(nearest, np.where(is_other, expected, np.inf).min(axis=1))


def test_margin_ignores_excluded_competitors():
    distances = np.float32([[np.inf, 0.1, 0.2], [np.inf, 0.1, np.inf]])
    key_distances = np.float32([[0.1, 0, 0.5]] * 2)
    margins = compute_margins(distances, np.array([1, 1]), key_distances)
    np.testing.assert_allclose(margins, [0.1 / 0.5, 0.9], atol=0.01)


def test_histogram_counts_every_kth_score_with_inclusive_bounds():
    histogram = ScoreHistogram([0, 0.9])
    histogram.add_scores(np.float32([-1, 0.5, 0.9, 0.5, 1, 0.5, 0.25, 0.1]), 2)
    assert histogram.counts.tolist() == [1, 2, 1]
    assert histogram.total == pytest.approx(2.15)
