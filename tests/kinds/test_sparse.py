"""The `sparse` kind through the public API, against exhaustive float64 search."""

import numpy as np
import pytest

import amserve
from tests.support.vectors import compute_relative_errors, generate_unit_rows

ENTRY_COUNT = 6000  # large enough that recalls use the posting lists


def create_channel(keys, batch_size=1000, **options):
    """Return a channel that holds `keys`, with row indices as ids."""
    channel = amserve.open().create("c", kind="sparse", key_dim=keys.shape[1], **options)
    for start in range(0, len(keys), batch_size):
        batch = keys[start : start + batch_size]
        channel.store(batch, ids=np.arange(start, start + len(batch)))
    return channel


def normalise_float64(rows):
    rows = np.asarray(rows, np.float64)
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def compute_cosines(cues, keys):
    return normalise_float64(cues) @ normalise_float64(keys).T


def add_noise(keys, noise_norm, seed=99):
    return keys + noise_norm * generate_unit_rows(*keys.shape, seed)


def compute_recall_at_1(channel, cues, keys, **options):
    ids = channel.recall(cues, min_score=-1, **options).ids
    return np.mean(np.array(ids) == compute_cosines(cues, keys).argmax(axis=1))


def generate_distributions():
    """Return {name: (keys, norm of the noise in their cues)}."""
    keys, offset = generate_unit_rows(ENTRY_COUNT, 96), generate_unit_rows(1, 96, 1)
    low_rank = generate_unit_rows(ENTRY_COUNT, 12) @ generate_unit_rows(12, 96, 1)
    return {
        "isotropic": (keys, 0.8),
        "offset": (keys + 100 * offset, 0.8),
        "dominant_column": (keys + 30 * np.eye(96)[0], 0.8),
        "offset_drift": (keys + 20 * offset * (np.arange(ENTRY_COUNT) >= 4000)[:, None], 0.6),
        "low_rank": (normalise_float64(low_rank) + keys / 50, 0.5),
        "clustered": (generate_unit_rows(20, 96, 1)[np.arange(ENTRY_COUNT) % 20] + keys / 4, 0.2),
        "low_dim": (generate_unit_rows(ENTRY_COUNT, 3), 0.01),
        "small_magnitude": (keys * 1e-13, 0.8e-13),
        "odd_dim": (generate_unit_rows(ENTRY_COUNT, 77), 0.8),
    }


def test_default_recall_matches_exhaustive_search(subtests):
    for name, (keys, noise_norm) in generate_distributions().items():
        with subtests.test(name):
            channel = create_channel(keys)
            assert channel.info()["details"]["width"] > 0
            assert compute_recall_at_1(channel, add_noise(keys[::20], noise_norm), keys) >= 0.98


@pytest.mark.parametrize("dim", [1, 2, 33, 3000])
def test_stored_keys_are_recalled_for_any_key_dim(dim):
    keys = generate_unit_rows(1100, dim) * np.linspace(1, 2, 1100, dtype=np.float32)[:, None]
    channel = create_channel(keys, batch_size=400)
    assert channel.recall(keys[::10]).ids == list(range(0, 1100, 10))
    assert channel.recall(3 * keys[::10], min_score=-1).scores.min() > 0.9999


@pytest.mark.parametrize(("entry_count", "tolerance"), [(200, 1e-6), (ENTRY_COUNT, 4e-3)])
def test_high_effort_returns_exact_top_k_cosines(entry_count, tolerance):
    keys, cues = generate_unit_rows(entry_count, 64) + 0.1, generate_unit_rows(50, 64, 1)
    result = create_channel(keys).recall(cues, k=10, min_score=-1, effort=100)
    cosines = compute_cosines(cues, keys)
    np.testing.assert_allclose(result.scores, -np.sort(-cosines)[:, :10], atol=tolerance)
    expected_scores = np.take_along_axis(cosines, np.array(result.ids), axis=1)
    np.testing.assert_allclose(result.scores, expected_scores, atol=tolerance)


def test_recall_rate_increases_with_effort():
    keys, cues = generate_unit_rows(20_000, 64), generate_unit_rows(200, 64, 1)
    channel = create_channel(keys, batch_size=20_000)
    low_effort_recall = compute_recall_at_1(channel, cues, keys, effort=0.05)
    assert low_effort_recall + 0.1 < compute_recall_at_1(channel, cues, keys)


@pytest.mark.parametrize("k", [2, 100, 1000])
def test_unrelated_cue_gets_k_distinct_sorted_results(k):
    channel = create_channel(generate_unit_rows(ENTRY_COUNT, 64))
    result = channel.recall(generate_unit_rows(5, 64, 1), k=k, min_score=-1, effort=0.01)
    assert result.found.all()
    assert all(len(set(ids)) == k for ids in result.ids)
    assert (np.diff(result.scores) <= 0).all()


@pytest.mark.parametrize("radius", [0, 1e-6, 1e-3, 0.05])
def test_key_in_dense_cluster_recalls_its_newest_duplicate(radius):
    background = generate_unit_rows(3000, 48)
    cluster = np.float32(generate_unit_rows(1, 48, 1) + radius * generate_unit_rows(3000, 48, 2))
    channel = create_channel(np.concatenate([background, cluster]))
    newest_ids = {key.tobytes(): 3000 + row for row, key in enumerate(cluster)}
    result = channel.recall(cluster)
    assert result.ids == [newest_ids[key.tobytes()] for key in cluster]
    assert (result.scores == 1).all()
    assert min(channel.recall(add_noise(cluster[:20], 0.5), min_score=-1).ids) >= 3000
    assert channel.recall(add_noise(background[:50], 0.3), min_score=-1).ids == list(range(50))


def test_duplicates_rank_newest_first_for_noisy_cue():
    keys = generate_unit_rows(ENTRY_COUNT, 64)
    keys[[2000, 5000]] = keys[7]
    channel = create_channel(keys, batch_size=ENTRY_COUNT)
    assert channel.recall(add_noise(keys[7:8], 0.3)[0], k=3).ids == [5000, 2000, 7]


def test_scopes_of_all_sizes_are_isolated():
    keys = generate_unit_rows(ENTRY_COUNT, 64)
    channel = create_channel(keys)
    channel.store(keys[:3000], ids=np.arange(3000) + 10_000, scope="large")
    for scope in range(150):
        channel.store(keys[scope : scope + 10], ids=np.arange(10) + 20_000, scope=scope)
    cues = add_noise(keys[:200], 0.6)
    assert channel.recall(cues, min_score=-1).ids == list(range(200))
    assert channel.recall(cues, min_score=-1, scope="large").ids == list(range(10_000, 10_200))
    result = channel.recall(cues, k=11, min_score=-1, scope=149)
    assert (result.found.sum(axis=1) == 10).all()
    cosines = compute_cosines(cues, keys[149:159])
    best_cosines = cosines[np.arange(200), [ids[0] - 20_000 for ids in result.ids]]
    # Quantisation may swap two entries whose cosines differ by less than its documented error.
    np.testing.assert_allclose(best_cosines, cosines.max(axis=1), atol=0.02 / np.sqrt(64))
    assert not channel.recall(cues, min_score=-1, scope="unknown").found.any()


@pytest.mark.parametrize("offset", [0, 50])
def test_default_threshold_rejects_unseen_keys_and_accepts_close_cues(offset):
    centroids = generate_unit_rows(300, 64, 1)[np.arange(ENTRY_COUNT + 1000) % 300]
    radii = np.random.default_rng(0).uniform(0.4, 1.2, (len(centroids), 1))
    keys = add_noise(centroids, radii, seed=0) + offset * generate_unit_rows(1, 64, 2)
    channel = create_channel(keys[:ENTRY_COUNT])
    assert channel.recall(keys[ENTRY_COUNT:]).found.mean() <= 0.05
    assert channel.recall(add_noise(keys[:1000], 0.25)).found.mean() >= 0.95


def test_int8_storage_returns_approximate_keys_and_exact_values():
    rng = np.random.default_rng(0)
    keys = generate_unit_rows(600, 64) * 10 ** rng.uniform(-13, 10, (600, 1))
    values = rng.standard_normal((600, 3), np.float32)
    channel = amserve.open().create("c", kind="sparse", key_dim=64, value_dim=3, key_storage="int8")
    for rows in np.array_split(np.arange(600), 4):
        channel.store(keys[rows], values[rows], ids=rows)
    entries = channel.get(np.arange(600))
    stored_keys = np.array([entry.key for entry in entries], float)
    assert compute_relative_errors(stored_keys, keys).max() < 0.015
    np.testing.assert_array_equal([entry.value for entry in entries], values)
    np.testing.assert_array_equal(channel.recall(keys).values, values)


def test_memory_is_bounded_under_overwrites_and_freed_by_deletes():
    channel = create_channel(generate_unit_rows(ENTRY_COUNT, 128))
    initial_bytes = channel.info()["bytes"]
    for seed in range(1, 4):
        keys = generate_unit_rows(ENTRY_COUNT, 128, seed)
        for rows in np.array_split(np.arange(ENTRY_COUNT), 12):
            channel.store(keys[rows], ids=rows)
            assert channel.info()["bytes"] < 1.4 * initial_bytes
    assert compute_recall_at_1(channel, add_noise(keys[::20], 0.8), keys) >= 0.98
    channel.delete(np.arange(ENTRY_COUNT - 100))
    assert channel.info()["bytes"] < initial_bytes / 4
    assert channel.recall(keys[-100:]).ids == list(range(ENTRY_COUNT - 100, ENTRY_COUNT))


def test_max_entries_evicts_oldest_and_capacity_rejects():
    keys = generate_unit_rows(3000, 32)
    found = create_channel(keys, max_entries=2000).recall(keys).found
    assert list(found) == [False] * 1000 + [True] * 2000
    with pytest.raises(amserve.CapacityExceeded):
        create_channel(keys, capacity=2000)
    with pytest.raises(amserve.InvalidArgument, match="not both"):
        create_channel(keys, capacity=10, max_entries=10)


@pytest.mark.parametrize("effort", [0, -1, float("nan"), float("inf"), "high"])
def test_recall_rejects_invalid_effort(effort):
    with pytest.raises(amserve.InvalidArgument, match="effort"):
        create_channel(generate_unit_rows(2, 8)).recall(generate_unit_rows(1, 8), effort=effort)


def generate_correlated_keys(row_count, seed):
    """Return keys in 30 clusters whose centroids share an offset."""
    centroids = generate_unit_rows(30, 128, 90) + 0.6 * generate_unit_rows(1, 128, 91)
    clusters = np.random.default_rng(seed).integers(30, size=row_count)
    return normalise_float64(add_noise(normalise_float64(centroids)[clusters], 0.8, seed))


@pytest.mark.parametrize("entry_count", [2, 3, 5, 10])
def test_small_channel_has_low_false_hit_rate(entry_count):
    channels = [create_channel(generate_correlated_keys(entry_count, seed)) for seed in range(10)]
    cues = generate_correlated_keys(300, 99)
    assert np.mean([channel.recall(cues).found for channel in channels]) < 0.06


def test_scope_threshold_is_independent_of_other_scopes(tmp_path):
    keys, centroid = generate_unit_rows(200, 128), generate_unit_rows(1, 128, 2)
    cluster = normalise_float64(centroid + 0.1 * generate_unit_rows(4000, 128, 3))
    db = amserve.open()
    dedicated, shared = (db.create(name, "sparse", key_dim=128) for name in "ab")
    shared.store(cluster[:3000], scope="cluster")
    for start in range(0, 200, 10):
        for channel in dedicated, shared:
            channel.store(keys[start : start + 10], scope="tenant")
    shared.snapshot(tmp_path / "snapshot")
    for channel in dedicated, shared, db.restore("c", tmp_path / "snapshot"):
        assert channel.recall(add_noise(keys, 0.9, seed=1), scope="tenant").found.all()
        assert channel.recall(cluster[3000:], scope="cluster").found.mean() < 0.05
    shared.delete([entry.id for entry in shared.scan(scope="cluster")], scope="cluster")
    assert shared.info()["min_score"] == pytest.approx(dedicated.info()["min_score"], abs=0.02)


@pytest.mark.parametrize("duplicate_count", [1, 3])
def test_threshold_ignores_common_near_duplicates(duplicate_count):
    keys = generate_unit_rows(400, 128)
    duplicates = [add_noise(keys, 0.15, seed) for seed in range(1, duplicate_count + 1)]
    channel = create_channel(np.vstack([keys, *duplicates]))
    assert channel.recall(add_noise(keys, 0.35, seed=9)).found.all()
    assert not channel.recall(generate_unit_rows(400, 128, 8)).found.any()


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize("noise_norm", [0, 0.05])
@pytest.mark.parametrize("pattern", ["twofold", "tenfold", "zipf", "single_key"])
def test_threshold_is_robust_to_duplication_pattern(pattern, noise_norm, offset):
    rng = np.random.default_rng(0)
    low_rank = normalise_float64(generate_unit_rows(900, 24) @ rng.standard_normal((24, 128)))
    keys, unseen = np.split(low_rank + offset * generate_unit_rows(1, 128, 5), [400])
    frequencies = 1 / np.arange(1, 401)
    rows = {
        "twofold": np.arange(400),
        "tenfold": np.arange(3600) % 400,
        "zipf": rng.choice(400, 2000, p=frequencies / frequencies.sum()),
        "single_key": np.zeros(30, int),
    }[pattern]
    channel = create_channel(np.vstack([keys, add_noise(keys[rows], noise_norm)]), batch_size=5000)
    assert channel.recall(add_noise(keys, 0.4, seed=7)).found.all()
    assert channel.recall(unseen).found.mean() < 0.08


def test_two_entry_scope_rejects_unseen_keys_with_common_offset():
    keys = generate_unit_rows(1200, 128) + 3 * generate_unit_rows(1, 128, 5)
    channel = create_channel(keys[:1000])
    channel.store(keys[1000:1002], scope="new")
    assert channel.recall(add_noise(keys[1000:1002], 0.3), scope="new").found.all()
    assert not channel.recall(keys[1002:], scope="new").found.any()
