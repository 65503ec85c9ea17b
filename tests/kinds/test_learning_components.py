"""The scaler, outlier guard, novelty score and calibrator that the learners share."""

import numpy as np
import pytest
from scipy.special import softmax

from amserve.api.errors import CorruptData
from amserve.learning.novelty import Prototypes
from amserve.learning.outliers import OutlierGuard
from amserve.learning.probability import ProbabilityCalibrator
from amserve.learning.scaling import ColumnStatistics, KeyScaler


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def create_clusters(rng, row_count, label_count, dim=96):
    centres = np.random.default_rng(1).normal(size=(label_count, dim))
    labels = rng.integers(label_count, size=row_count)
    return (centres[labels] + 0.6 * rng.normal(size=(row_count, dim))).astype("f4"), labels


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for name in actual:
        np.testing.assert_array_equal(actual[name], expected[name], name)


def test_scaler_matches_the_moments_of_clean_columns(rng):
    rows = (rng.normal(size=(3000, 3)) * [1e-3, 1, 1e3] + [5, 0, 1e6]).astype("f4")
    deviations = rows - rows.mean(axis=0, dtype=float)
    units = np.square(deviations).mean(axis=0) / np.abs(deviations).mean(axis=0)
    scaler = KeyScaler.fit(rows)
    np.testing.assert_allclose(scaler.gain * units, 1, rtol=0.03)
    np.testing.assert_allclose(
        (scaler.centre - rows.mean(axis=0, dtype=float)) / units, 0, atol=0.02
    )


@pytest.mark.parametrize("indices", [(0, 1), (1, 2), (5, 90), (198, 199)])
def test_two_corrupt_rows_barely_change_the_scaler(rng, indices):
    rows = rng.normal(10, 2, (200, 4)).astype("f4")
    clean = KeyScaler.fit(rows)
    rows[list(indices)] = 99999
    assert clean.compute_distances(KeyScaler.fit(rows)).max() < 0.4


def test_binary_columns_have_similar_steps_however_rare(rng):
    rows = (rng.random((5000, 5)) < [0.5, 0.1, 0.01, 0.002, 0.999]).astype("f4")
    gain = KeyScaler.fit(rows).gain
    assert gain.max() < 2 * gain.min()


def test_wide_keys_share_a_scale_only_if_their_columns_are_similar(rng):
    rows = rng.normal(size=(300, 64)).astype("f4")
    assert KeyScaler.fit(rows).has_shared_scale
    assert not KeyScaler.fit(rows[:, :31]).has_shared_scale
    rows[:, 7] *= 100
    assert not KeyScaler.fit(rows).has_shared_scale


@pytest.mark.parametrize(("factor", "offset"), [(1e4, 0), (1e-4, 0), (1, 1e4)])
def test_statistics_follow_a_change_of_units(rng, factor, offset):
    statistics = ColumnStatistics(2)
    statistics.add_rows(rng.normal(size=(6000, 2)).astype("f4"))
    rows = (rng.normal(size=(1500, 2)) * factor + offset).astype("f4")
    statistics.add_rows(rows)
    assert statistics.create_scaler().compute_distances(KeyScaler.fit(rows)).max() < 1.5


def test_guard_rejects_corrupt_values_and_keeps_explained_tails(rng):
    keys = rng.normal(size=(3000, 4)).astype("f4")
    keys[[700, 1500], 0] = 9
    values = 10 * keys[:, :1] + rng.normal(size=(3000, 1)).astype("f4")
    values[[20, 21, 2000]], keys[2500, 1] = 99999, 1e6
    weights = OutlierGuard(4, 1).add_rows(keys, values)
    assert np.flatnonzero(weights < 1).tolist() == [20, 21, 2000, 2500]
    assert weights[weights < 1].max() < 1e-4


def test_guard_accepts_a_real_shift(rng):
    keys, values = rng.normal(size=(2, 3000, 1)).astype("f4")
    values[2000:] += 1e4
    weights = OutlierGuard(1, 1).add_rows(keys, values)
    assert weights[2000] < 1e-4
    assert (weights[2060:] == 1).all()


def test_prototypes_separate_trained_clusters_from_noise(rng):
    keys, labels = create_clusters(rng, 2200, 10)
    prototypes = Prototypes(96)
    prototypes.add_rows(keys[:2000], labels[:2000])
    noise, new_key = rng.normal(size=(200, 96)).astype("f4"), rng.normal(size=(1, 96)).astype("f4")
    assert prototypes.compute_confidences(keys[2000:], labels[2000:]).min() > 0.3
    assert (prototypes.compute_confidences(noise, labels[2000:]) < 0.1).mean() > 0.97
    prototypes.add_rows(new_key, np.array([10]))
    assert prototypes.compute_confidences(new_key, np.array([10])) > 0.5
    prototypes.drop_label(10)
    assert prototypes.compute_confidences(new_key) == 0


def test_prototypes_stay_within_their_footprint_with_many_labels(rng):
    prototypes = Prototypes(96)
    keys, labels = create_clusters(rng, 4000, 3000)
    prototypes.add_rows(keys, labels)
    assert prototypes.nbytes <= Prototypes.estimate_footprint(96)
    assert prototypes.compute_confidences(keys[-1:], labels[-1:]) > 0.5


def test_shareable_prototypes_give_the_same_scores_and_hold_no_row(rng):
    keys, labels = create_clusters(rng, 60, 40)
    original, restored = Prototypes(96), Prototypes(96)
    original.add_rows(np.tile(keys, (5, 1)), np.tile(labels, 5))
    arrays = original.export_state("", shareable=True)
    restored.load_state(arrays, "", 40)
    np.testing.assert_array_equal(restored.compute_cosines(keys), original.compute_cosines(keys))
    assert not np.ptp(np.abs(arrays["prototype_means"]), axis=1).any()


def test_state_is_independent_of_batches_and_restores(rng):
    keys, labels = create_clusters(rng, 1500, 5, dim=200)
    values = keys[:, :2].copy()
    guard, prototypes = OutlierGuard(200, 2), Prototypes(200)
    expected_weights = guard.add_rows(keys, values)
    prototypes.add_rows(keys, labels)
    arrays = OutlierGuard(200, 2).export_state("") | Prototypes(200).export_state("")
    for rows in np.split(np.arange(1500), [1, 2, 7, 600, 1100]):
        new_guard, new_prototypes = OutlierGuard(200, 2), Prototypes(200)
        new_guard.load_state(arrays, "")
        new_prototypes.load_state(arrays, "", 5)
        weights = new_guard.add_rows(keys[rows], values[rows])
        np.testing.assert_array_equal(weights, expected_weights[rows])
        new_prototypes.add_rows(keys[rows], labels[rows])
        arrays = new_guard.copy().export_state("") | new_prototypes.copy().export_state("")
    assert_same_arrays(arrays, guard.export_state("") | prototypes.export_state(""))


@pytest.mark.parametrize("row_count", [1, 2, 9, 600])
def test_shareable_statistics_hold_no_cell(rng, row_count):
    rows, statistics = rng.normal(size=(row_count, 5)).astype("f4"), ColumnStatistics(5)
    statistics.add_rows(rows)
    arrays = statistics.export_state("", True) | statistics.create_scaler().export_state("")
    assert not any(np.isin(np.abs(rows), np.abs(array)).any() for array in arrays.values())


@pytest.mark.parametrize(("label_count", "is_linear"), [(2, False), (2, True), (300, True)])
def test_calibrator_approaches_the_true_probabilities(rng, label_count, is_linear):
    logits = rng.normal(size=(4000, label_count)) * (2 if label_count == 2 else 4)
    expected = softmax(logits, axis=1)
    labels = (expected.cumsum(axis=1) < rng.random((4000, 1))).sum(axis=1)
    outputs = (logits / 20 if is_linear else softmax(1.5 * logits, axis=1)).astype("f4")
    calibrator = ProbabilityCalibrator()
    calibrator.add_rows(outputs, labels)
    actual = calibrator.compute_probabilities(outputs, outputs.argmax(axis=1)[:, None].copy())
    assert np.abs(actual[:, 0] - expected.max(axis=1)).mean() < 0.04


def test_calibrator_shares_probability_with_other_labels():
    outputs, ranked = np.zeros((1, 3), "f4"), np.array([[0, 1, -1]])
    mask = np.array([True, True, False])
    actual = ProbabilityCalibrator().compute_probabilities(outputs, ranked, mask, other_count=8)
    np.testing.assert_allclose(actual, [[0.1, 0.1, np.nan]], rtol=1e-5)


def test_invalid_state_is_rejected():
    components = [
        (OutlierGuard(3, 1), ()),
        (ProbabilityCalibrator(), ()),
        (prototypes := Prototypes(3), (1,)),
    ]
    prototypes.add_rows(np.eye(3, dtype="f4"), None)
    for component, arguments in components:
        arrays = component.export_state("")
        for name, array in arrays.items():
            invalid = np.full_like(array, -1 if array.dtype.kind == "i" else np.nan)
            for replacement in (invalid, array[1:]):
                with pytest.raises(CorruptData):
                    component.load_state(arrays | {name: replacement}, "", *arguments)
