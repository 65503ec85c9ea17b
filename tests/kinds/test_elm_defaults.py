"""The default options of `elm` on unscaled, drifting, extreme and sorted data."""

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_wine
from sklearn.linear_model import RidgeCV

import amserve
from tests.support.vectors import generate_unit_rows


def create_channel(key_dim, **options):
    return amserve.open().create("c", "elm", key_dim=key_dim, **options)


def compute_stream_errors(keys, targets, batch_size=1, **options):
    """Return the prequential (test-then-train) absolute error of each row."""
    channel = create_channel(keys.shape[1], value_dim=1, **options)
    batches = (slice(start, start + batch_size) for start in range(0, len(keys), batch_size))
    return np.concatenate(
        [channel.train(keys[rows], targets[rows], errors=True) for rows in batches]
    )


def generate_clusters(row_count, class_count, dim=64, seed=0):
    labels = np.arange(row_count) % class_count
    keys = generate_unit_rows(class_count, dim, 99)[labels] + 0.7 * generate_unit_rows(
        row_count, dim, seed
    )
    return keys / np.linalg.norm(keys, axis=1, keepdims=True), labels


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_timestamp_and_constant_columns_do_not_mask_signal(scale):
    signal = np.random.default_rng(0).random(1500)
    keys = scale * np.column_stack(
        [1.7e9 * min(scale, 1) / scale + np.arange(1500), signal, np.ones(1500)]
    )
    errors = compute_stream_errors(keys, 9 + 3 * signal)
    assert errors[5:50].mean() < 0.3  # predicting the running mean has an error of 0.75
    assert errors[50:].mean() < 0.05


@pytest.mark.parametrize("start", [100, 6000])
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_initially_constant_column_is_learnt_after_it_varies(scale, start):
    signal = np.random.default_rng(0).uniform(-1, 1, (start + 3000, 2))
    signal[:start, 1] = 0
    errors = compute_stream_errors(
        signal * [1, scale], signal[:, 0] + np.sin(3 * signal[:, 1]), batch_size=50
    )
    assert errors[-1000:].mean() < 0.05


SHIFTS = {"multiply": lambda x: 100 * x, "add": lambda x: 100 + x, "divide": lambda x: x / 100}


@pytest.mark.parametrize("key_dim", [3, 40])
@pytest.mark.parametrize("shift", SHIFTS)
def test_regression_survives_hundredfold_column_shift(shift, key_dim):
    keys = np.random.default_rng(0).uniform(1, 2, (8000, key_dim))
    keys[5000:, 0] = SHIFTS[shift](keys[5000:, 0])
    errors = compute_stream_errors(keys, keys[:, 0] + 10 * keys[:, 1], batch_size=100, width=128)
    assert errors[-1500:].mean() < 0.5  # ignoring column 1 gives an error of 2.5


def test_unit_change_is_learnt_without_forgetting():
    keys = np.random.default_rng(0).uniform(1, 2, (9000, 3))
    targets = keys[:, 0] + keys[:, 1]
    keys[5000:, 0] *= 100
    assert compute_stream_errors(keys, targets, batch_size=100)[-1500:].mean() < 0.1


@pytest.mark.parametrize("shift", SHIFTS)
def test_half_life_recovers_accuracy_after_column_shift(shift):
    keys = np.random.default_rng(0).uniform(-1, 1, (9000, 3))
    targets = np.sin(3 * keys[:, 0]) + keys[:, 1]
    keys[4000:, 0] = SHIFTS[shift](keys[4000:, 0])
    errors = compute_stream_errors(keys, targets, batch_size=50, half_life=200)
    assert errors[-1000:].mean() < 2 * errors[3000:4000].mean()


def test_scaler_refit_preserves_rare_early_label():
    rng = np.random.default_rng(0)
    channel = create_channel(2)
    channel.train(rng.normal([0, 4], 0.2, (10, 2)), labels=["rare"] * 10)
    channel.train(rng.normal(0, 0.5, (60_000, 2)), labels=["common"] * 60_000)
    channel.train(rng.normal([100, 0], [20, 0.5], (1000, 2)), labels=["shifted"] * 1000)
    assert channel.recall([[0, 4], [0, 0], [120, 0]]).labels == ["rare", "common", "shifted"]


def test_outliers_do_not_distort_column_scale():
    keys = np.random.default_rng(0).uniform(-1, 1, (3000, 2))
    targets = np.sin(3 * keys[:, 0])
    keys[7::400, 0] = 1e12
    assert np.median(compute_stream_errors(keys, targets, batch_size=50)[1000:]) < 0.05


def test_large_value_offset_preserves_accuracy():
    keys = np.random.default_rng(0).uniform(-1, 1, (300, 2))
    assert compute_stream_errors(keys, 1e5 + keys[:, 0], batch_size=10)[50:].mean() < 0.03


def test_half_life_is_stable_on_constant_rows_and_tracks_drift():
    rng = np.random.default_rng(0)
    channel = create_channel(2, value_dim=1, half_life=100, width=64)
    keys = rng.uniform(-1, 1, (1500, 2))
    channel.train(keys, keys[:, 0])
    channel.train(np.full((200_000, 2), 0.5), np.full(200_000, 7.0))
    assert channel.recall([0.5, 0.5]).values == pytest.approx(7, abs=0.01)
    assert np.abs(channel.recall(keys).values).max() < 20
    channel.train(keys, -keys[:, 0])
    assert np.abs(channel.recall(keys).values[:, 0] + keys[:, 0]).mean() < 0.02


@pytest.mark.parametrize("options", [{}, {"trainer": "gradient"}, {"scaling": "none"}], ids=str)
@pytest.mark.parametrize("width", [32, 520])
def test_extreme_magnitudes_give_finite_results(width, options):
    rng = np.random.default_rng(0)
    keys = rng.choice([0, 1e-40, 1, -1e15, 1e15], (600, 3)).astype(np.float32) * 0.99
    weights = rng.choice([1e-40, 1, 9e14], 600)
    channel = create_channel(3, value_dim=1, width=width, **options)
    channel.store(keys[-1] / 2, 5.0)
    for rows in np.split(np.arange(600), [1, 2, 3, 40, 41, 590, 591]):
        channel.train(keys[rows], keys[rows, 0], weights=weights[rows])
        result = channel.recall(keys)
        assert np.isfinite(result.values).all()
        assert np.isfinite(result.scores).all()


def test_zero_key_returns_intercept():
    keys = np.random.default_rng(0).standard_normal((400, 4))
    channel = create_channel(4, value_dim=1)
    channel.train(keys, 5 + keys @ [1, -2, 3, 0])
    assert channel.recall(np.zeros(4)).values == pytest.approx(5, abs=0.05)


@pytest.mark.parametrize(("load_dataset", "min_accuracy"), [(load_digits, 0.96), (load_wine, 0.93)])
def test_accuracy_on_datasets_sorted_by_class(load_dataset, min_accuracy):
    keys, labels = load_dataset(return_X_y=True)
    rows = 2 * np.argsort(labels[::2], kind="stable")
    channel = create_channel(keys.shape[1])
    channel.train(keys[rows], labels=labels[rows])
    assert np.mean(channel.recall(keys[1::2]).labels == labels[1::2]) >= min_accuracy


def test_embedding_labels_are_independent_of_row_order():
    (keys, labels), (cues, _) = generate_clusters(900, 30), generate_clusters(300, 30, seed=1)
    results = []
    for rows in (np.arange(900), np.argsort(labels)):
        channel = create_channel(64, width=256)
        channel.train(keys[rows], labels=labels[rows])
        results.append(channel.recall(cues, k=2, min_score=-1).labels)
    assert results[0] == results[1]


def test_embeddings_with_common_offset_are_separated():
    keys, labels = generate_clusters(900, 10)
    keys = keys + 20 * generate_unit_rows(1, 64, 5)
    keys /= np.linalg.norm(keys, axis=1, keepdims=True)
    channel = create_channel(64, width=256)
    channel.train(keys[:100], labels=labels[:100])
    assert np.mean(channel.recall(keys[100:]).labels == labels[100:]) > 0.99


@pytest.mark.parametrize(("class_count", "row_count"), [(1, 5), (2, 10), (2, 900), (30, 900)])
def test_novelty_score_accepts_inliers_and_rejects_outliers(class_count, row_count):
    channel = create_channel(128, width=512)
    keys, labels = generate_clusters(row_count, class_count, 128)
    channel.train(keys, labels=labels)
    assert channel.recall(generate_clusters(200, class_count, 128, seed=1)[0]).found.mean() >= 0.99
    assert channel.recall(generate_unit_rows(200, 128, 2)).found.mean() <= 0.02


def test_tabular_outlier_is_missed_with_finite_estimate():
    keys = np.random.default_rng(0).standard_normal((300, 3))
    channel = create_channel(3, value_dim=1)
    channel.train(keys, keys[:, 0])
    result = channel.recall([[1, -2, 2], [0, 100, 0]])
    assert result.found.tolist() == [True, False]
    assert np.isfinite(result.values).all()


def test_new_label_is_recalled_after_one_row():
    keys, labels = generate_clusters(900, 5)
    channel = create_channel(64, width=256)
    channel.train(keys, labels=labels)
    channel.recall(keys[0])
    channel.train(generate_unit_rows(1, 64, 3), labels=["new"])
    assert channel.recall(generate_unit_rows(1, 64, 3)).labels == ["new"]


def test_memory_usage_is_bounded():
    rng, channel, sizes = np.random.default_rng(0), create_channel(3, value_dim=1), []
    for row_count in (4096, 40_960):
        channel.train(rng.random((row_count, 3)), rng.random(row_count))
        channel.recall(np.ones(3))
        sizes.append(channel.info()["bytes"])
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("width", [None, 1024])
@pytest.mark.parametrize("outlier_count", [1, 1000])
def test_half_life_forgets_initial_value_offset(width, outlier_count):
    keys = np.random.default_rng(0).random((9200, 3))
    values = keys @ [1, 2, 3] + 101_325
    channel = create_channel(3, value_dim=1, half_life=200, width=width)
    channel.train(keys[:9000], values[:9000] * (np.arange(9000) >= outlier_count))
    assert np.abs(channel.recall(keys[9000:]).values[:, 0] - values[9000:]).mean() < 0.05


def test_three_shot_label_accuracy_is_near_nearest_neighbour():
    keys, labels = load_digits(return_X_y=True)
    accuracy_sums = np.zeros(3)
    for new_label in range(10):
        rows = np.r_[
            np.flatnonzero(labels[:1200] != new_label), np.flatnonzero(labels == new_label)[:3]
        ]
        channel = create_channel(64, width=512)
        channel.train(keys[rows], labels=labels[rows])
        cues, expected = keys[1200:], labels[1200:]
        elm_hits = np.array(channel.recall(cues, min_score=-1).labels) == expected
        distances = np.square(keys[rows]).sum(axis=1) - 2 * cues @ keys[rows].T
        knn_hits = labels[rows][distances.argmin(axis=1)] == expected
        accuracy_sums += (
            elm_hits[expected == new_label].mean(),
            knn_hits[expected == new_label].mean(),
            elm_hits[expected != new_label].mean(),
        )
    assert accuracy_sums[0] > 0.8 * accuracy_sums[1]
    assert accuracy_sums[2] > 9.3


def test_newer_entry_wins_among_keys_equal_up_to_rounding():
    channel, key = create_channel(384, width=64), generate_unit_rows(1, 384)
    near_duplicates = key + 1e-7 * np.random.default_rng(0).standard_normal((102, 384))
    channel.store(near_duplicates[:2], labels=["old", "new"])
    assert channel.recall(near_duplicates).labels == ["old", *["new"] * 101]


@pytest.mark.parametrize("noise", [0, 0.3, 3])
@pytest.mark.parametrize("key_dim", [8, 80])
def test_linear_map_is_learnt_as_well_as_by_ridge_regression(key_dim, noise):
    rng = np.random.default_rng(0)
    keys = rng.standard_normal((2100, key_dim))
    values = keys @ rng.standard_normal((key_dim, 20)) / key_dim**0.5
    values += noise * rng.standard_normal(values.shape)
    channel = create_channel(key_dim, value_dim=20)
    channel.train(keys[:1100], values[:1100])
    expected = RidgeCV(np.logspace(-6, 4, 21)).fit(keys[:1100], values[:1100]).predict(keys[1100:])
    errors = [
        np.square(x - values[1100:]).mean() for x in (channel.recall(keys[1100:]).values, expected)
    ]
    assert errors[0] < 1.05 * errors[1] + 1e-4


@pytest.mark.parametrize("rows", [[0, 1], [20, 700], [1498, 1499]], ids=str)
@pytest.mark.parametrize("column", [0, 3])
def test_two_corrupt_keys_or_targets_barely_change_the_error(rows, column):
    rng = np.random.default_rng(0)
    table = rng.lognormal(0, 0.5, (2500, 4))
    table[:, 3] += table[:, :3] @ [3, 1, 2]
    errors = []
    for _ in range(2):
        channel = create_channel(3, value_dim=1)
        channel.train(table[:1500, :3], table[:1500, 3])
        errors.append(np.abs(channel.recall(table[1500:, :3]).values - table[1500:, 3:]).mean())
        table[rows, column] = 99999
    assert errors[1] < 1.1 * errors[0]


def test_heavy_tail_is_extrapolated_linearly():
    rng = np.random.default_rng(0)
    keys = np.c_[rng.lognormal(0, 1, 3000), rng.standard_normal((3000, 3))]
    channel = create_channel(4, value_dim=1)
    channel.train(keys, keys[:, 0] + 0.2 * rng.standard_normal(3000))
    assert channel.recall([50, 0, 0, 0]).values == pytest.approx(50, rel=0.05)


def test_rare_class_is_found_with_few_false_alarms():
    rng = np.random.default_rng(1)
    labels = np.r_[rng.permutation(10_000) < 20, np.arange(10_000) < 1000].astype(int)
    keys = rng.standard_normal((20_000, 4)) + 2 * labels[:, None]
    channel = create_channel(4)
    channel.train(keys[:10_000], labels=labels[:10_000])
    predicted = np.array(channel.recall(keys[10_000:], min_score=-1).labels)
    assert predicted[:1000].mean() > 0.55  # the Bayes classifier finds 0.67
    assert predicted[1000:].mean() < 0.002
