"""The default trainer of `total`: a linear term, and AMTotal on its residual."""

import numpy as np
import pytest
from sklearn.linear_model import RidgeCV

import amserve
from amserve import CorruptData
from amserve.memories.base import Query, TrainBatch
from amserve.memories.total import Total, TotalOptions, TotalRecallOptions
from tests.kinds.test_total import dump_state, recall_memory, train_memory

NO_SLOTS = np.empty(0, np.int64)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def train_channel(keys, values, weights=None, **options):
    dimensions = {"key_dim": keys.shape[1], "value_dim": values.shape[1]}
    channel = amserve.open().create("c", "total", **dimensions, **options)
    channel.train(keys, values, weights=weights)
    return channel


def measure_mse(channel, keys, values):
    return np.square(channel.recall(keys).values - values).mean()


def generate_table(rng, row_count):
    keys = rng.standard_normal((row_count, 4)) * [1, 100, 0.01, 5] + [0, 1e4, 1, 0]
    return keys, keys @ [[2], [0.03], [100], [0]] + rng.standard_normal((row_count, 1))


def load_memory(options, arrays):
    memory = Total(options)
    memory.load_state({name: np.copy(array) for name, array in arrays.items()}, NO_SLOTS, 0)
    return memory


@pytest.mark.parametrize("row_count", [40, 300, 1300])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_error_is_that_of_cross_validated_ridge(rng, row_count, is_sorted):
    clusters = rng.integers(0, 10, row_count + 500)
    if is_sorted:
        clusters[500:].sort()
    keys = rng.standard_normal((10, 64))[clusters] + rng.standard_normal((len(clusters), 64))
    values = 50 + keys @ rng.standard_normal((64, 40)) / 8 + rng.standard_normal((len(keys), 40))
    ridge = RidgeCV(np.logspace(-3, 4, 30)).fit(keys[500:], values[500:])
    expected = np.square(ridge.predict(keys[:500]) - values[:500]).mean()
    channel = train_channel(keys[500:], values[500:])
    assert measure_mse(channel, keys[:500], values[:500]) < 1.05 * expected


def test_rotation_is_learnt(rng):
    keys = rng.standard_normal((700, 96))
    values = keys @ np.linalg.qr(rng.standard_normal((96, 96)))[0]
    channel = train_channel(keys[100:], values[100:])
    assert measure_mse(channel, keys[:100], values[:100]) < 1e-6
    twice = channel.recall(channel.recall(keys[:9]).values).values
    np.testing.assert_allclose(channel.recall(keys[:9], passes=2).values, twice, atol=1e-5)


def test_network_learns_what_is_not_linear_and_nothing_else(rng):
    keys = rng.standard_normal((2500, 3))
    values = np.c_[np.abs(keys[:, 0]) + keys[:, 1], rng.standard_normal(2500)]
    predicted = train_channel(keys[400:], values[400:]).recall(keys[:400]).values
    assert np.square(predicted - values[:400])[:, 0].mean() < 0.05  # a linear fit leaves 0.36
    assert predicted[:, 1].std() < 0.1


@pytest.mark.parametrize("rows", [[0, 700], [5, 1999], [511, 512]])
@pytest.mark.parametrize("corrupts_key", [False, True])
def test_two_corrupt_rows_barely_change_the_error(rng, rows, corrupts_key):
    keys, values = generate_table(rng, 2300)
    expected = measure_mse(train_channel(keys[:2000], values[:2000]), keys[2000:], values[2000:])
    (keys if corrupts_key else values)[rows, 0] = 99999
    actual = measure_mse(train_channel(keys[:2000], values[:2000]), keys[2000:], values[2000:])
    assert actual < 1.1 * expected < 1.5


def test_sums_survive_a_change_of_scale(rng):
    keys = rng.standard_normal((4000, 3))
    keys[1000:] = keys[1000:] * [20, 1, 1] + [0, 30, 0]
    values = 7 + keys @ [[1.0], [-2], [3]]
    assert measure_mse(train_channel(keys, values), keys[::7], values[::7]) < 1e-4


def test_weights_scale_rows_and_zero_removes_them(rng):
    keys, values = np.ones((300, 2)), np.tile([[0.0], [4], [1000]], (100, 1))
    channel = train_channel(keys, values, np.tile([3, 1, 0], 100))
    assert channel.recall(keys[0]).values == pytest.approx([1], abs=0.05)
    assert not train_channel(keys, values, np.zeros(300)).recall(keys[0]).found


def test_threshold_separates_training_distribution_from_noise(rng):
    centres = 3 * rng.random((10, 200))
    keys = centres[np.arange(1300) % 10] + rng.random((1300, 200))
    channel = train_channel(keys[300:], rng.random((1000, 4)))
    assert np.mean(channel.recall(keys[:300]).found) > 0.97
    for unrelated in (rng.random((300, 200)), rng.standard_normal((300, 200))):
        assert np.mean(channel.recall(unrelated).found) < 0.02


def test_entry_of_a_table_applies_only_near_its_key(rng):
    keys, values = generate_table(rng, 600)
    channel = train_channel(keys, values)
    entry_id = channel.store(keys[0], [-5])
    result = channel.recall(np.r_[keys[:1] * (1 + 1e-6), keys])
    assert list(result.ids[:2]) == [entry_id] * 2
    assert np.mean(np.abs(result.values[2:] - values[1:]) < 4) > 0.98


@pytest.mark.parametrize("key_dim", [3, 40])
def test_state_is_invariant_to_batching_recalls_discarded_stages_and_reload(rng, key_dim):
    options = TotalOptions(key_dim=key_dim, value_dim=2)
    keys = np.float32(rng.standard_normal((1100, key_dim)))
    values, single_batch, reloaded = np.abs(keys[:, :2]), Total(options), Total(options)
    train_memory(single_batch, keys, values)
    for rows in np.split(np.arange(1100), [1, 2, 9, 10, 200, 511, 513, 514, 1090, 1099]):
        reloaded.stage_train(TrainBatch(-keys[:600], values[:600], None, None), False)
        train_memory(reloaded, keys[rows], values[rows])
        expected = recall_memory(reloaded, keys[:5]).values
        loaded = load_memory(options, reloaded.export_state())
        np.testing.assert_allclose(recall_memory(loaded, keys[:5]).values, expected, atol=1e-4)
        reloaded = loaded if len(rows) > 1 else reloaded
    assert dump_state(single_batch) == dump_state(reloaded)


@pytest.mark.parametrize("row_count", [30, 1100])
@pytest.mark.parametrize("key_dim", [5, 64])
@pytest.mark.parametrize("linear", [True, False])
def test_shareable_state_has_no_training_row_and_goes_on_learning(rng, linear, key_dim, row_count):
    options = TotalOptions(key_dim=key_dim, value_dim=key_dim, linear=linear)
    keys = np.float32(rng.standard_normal((2200, key_dim)))
    values, memory = np.abs(keys) + keys[:, ::-1], Total(options)
    train_memory(memory, keys[:row_count], values[:row_count])
    shared, exact = memory.export_shareable_state(), memory.export_state()

    def count_rows(arrays):
        data = b"".join(np.float32(array).tobytes() for array in arrays.values())
        return sum(row[:3].tobytes() in data for row in np.r_[keys[:row_count], values[:row_count]])

    assert count_rows(shared) == 0 < count_rows(exact)
    restored = load_memory(options, shared)
    expected, actual = (recall_memory(each, keys[-200:]) for each in (memory, restored))
    np.testing.assert_array_equal(actual.values, expected.values)
    if linear:
        np.testing.assert_array_equal(actual.scores, expected.scores)
    errors = []
    for each in memory, restored:
        train_memory(each, keys[row_count:-200], values[row_count:-200])
        errors.append(np.square(recall_memory(each, keys[-200:]).values[:, 0] - values[-200:]))
    assert errors[1].mean() < 1.1 * errors[0].mean() + 0.01


def test_max_staleness_allows_the_previous_model(rng):
    memory, (keys, values) = Total(TotalOptions(key_dim=4, value_dim=1)), generate_table(rng, 20)
    train_memory(memory, keys[:10], values[:10])
    before = recall_memory(memory, keys).values
    train_memory(memory, keys[10:], values[10:])
    assert memory.max_inline_rows == 0
    query = Query(1, TotalRecallOptions(), 0, None, 0, max_staleness=1e6)
    np.testing.assert_array_equal(memory.recall(np.float32(keys), query).values, before)
    query.max_staleness = 1e-9
    assert (memory.recall(np.float32(keys), query).values != before).any()
    assert memory.max_inline_rows > 0


def test_wide_channel_has_no_linear_term_and_empty_channel_reserves_little():
    with amserve.open(max_memory=64 << 20) as db:
        assert db.create("wide", "total", key_dim=4096, density=4).info()["details"]["linear"] == 0
        for name in "abcdefgh":
            assert db.create(name, "total", key_dim=384).info()["details"]["linear"] == 1
    assert Total(TotalOptions(key_dim=4096)).get_details()["linear"] == 0


def test_load_rejects_corrupt_state(rng):
    options = TotalOptions(key_dim=4, value_dim=1)
    train_memory(memory := Total(options), *generate_table(rng, 600))
    state = memory.export_state()
    for name in state.keys() - {"slots", "keys", "values", "gains"}:
        array = state[name]
        invalid = np.full_like(array, np.inf if array.dtype.kind == "f" else -1)
        for corrupt in (None, array.astype(np.bool_), invalid)[: 3 if array.size else 2]:
            with pytest.raises(CorruptData):
                Total(options).load_state(state | {name: corrupt}, NO_SLOTS, 0)
