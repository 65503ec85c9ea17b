"""The `total` kind, through a channel and as a bare `Memory`."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import amserve
from amserve import CapacityExceeded, CorruptData, InvalidArgument, KeyTooClose
from amserve.learning.threshold import estimate_chance_cosine, estimate_threshold
from amserve.memories.base import EntryBatch, Query, TrainBatch
from amserve.memories.total import Total, TotalOptions, TotalRecallOptions
from tests.kernels.oracles import ReferenceTotal


@pytest.fixture
def create_total():
    with amserve.open() as db:
        names = map("c{}".format, itertools.count())
        yield lambda key_dim, **options: db.create(next(names), "total", key_dim=key_dim, **options)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def compute_errors(actual, expected):
    """Return the relative error of each row."""
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def measure_errors(channel, cues, expected):
    """Return the relative error of the value that `channel` recalls for each cue."""
    return compute_errors(channel.recall(cues).values, expected)


def add_noise(rng, keys, relative_std):
    scale = relative_std * np.sqrt(np.square(keys).mean(axis=1, keepdims=True))
    return keys + scale * rng.standard_normal(keys.shape)


def generate_images(rng, count):
    """Return low-frequency, non-negative rows. As with real images, all cosines are high."""
    basis = np.cos(np.outer(np.arange(1, 25), np.linspace(0, np.pi, 200)))
    return np.maximum(4 + rng.standard_normal((count, 24)) @ basis, 0)


def write_entries(memory, slots=(), keys=None, values=None, removed=()):
    keys, values = map(
        np.float32, (keys, values) if len(slots) else memory.read_entries(np.int64([]))
    )
    slots = np.int64(slots)
    batch = EntryBatch(np.int64(removed), slots, keys, values, None, slots * 0)
    memory.stage_entries(batch, False)()


def train_memory(memory, keys, values):
    memory.stage_train(TrainBatch(np.float32(keys), np.float32(values), None, None), False)()


def recall_memory(memory, cues):
    return memory.recall(np.float32(cues), Query(1, TotalRecallOptions(), 0, None, 0))


def dump_state(memory):
    return {name: array.tobytes() for name, array in memory.export_state().items()}


def test_amtotal_matches_golden_output(create_total):
    golden = json.loads(Path(__file__).with_name("amtotal_golden.json").read_text())
    channel = create_total(preset="AMTotal", **golden["options"])
    for _ in range(golden["epochs"]):
        channel.train(golden["keys"], golden["values"])
    np.testing.assert_allclose(channel.recall(golden["cues"]).values, golden["recalled"], atol=1e-5)


@pytest.mark.parametrize("preset", ["AMTotal", "AM"])
@pytest.mark.parametrize(("width", "density"), [(2, 3), (16, 1), (512, 2), (1024, 3), (8192, 2)])
def test_presets_match_reference_implementation(create_total, rng, preset, width, density):
    channel = create_total(width, preset=preset, density=density, rate=0.9)
    listing = ReferenceTotal(width, density, 0.9, preset == "AMTotal")
    keys, values, cues = rng.random((3, 4, width)) - 0.5
    channel.train(keys, values)
    for key, value in zip(keys, values, strict=True):
        listing.train(key, value)
    expected = [listing.recall(cue) for cue in cues]
    np.testing.assert_allclose(channel.recall(cues).values, expected, atol=1e-5)


@pytest.mark.parametrize("width", [8, 16, 32, 128, 256, 512, 2048, 4096])
def test_batched_recall_has_the_bits_of_single_recalls(create_total, rng, width):
    channel = create_total(width, preset="AMTotal", density=3, capacity=2)
    keys = rng.random((40, width)) - 0.5
    channel.train(keys[2:6])
    channel.store(keys[:2])
    keys[19] = keys[0]  # splits a batch between two sets of weights
    for passes in 1, 2:
        batch = channel.recall(keys, passes=passes)
        singles = [channel.recall(key, passes=passes) for key in keys]
        np.testing.assert_array_equal(batch.values, [result.values for result in singles])
        np.testing.assert_array_equal(batch.scores, [result.scores for result in singles])


@pytest.mark.parametrize("magnitude", [1.7, 10, 1e12])
def test_diverging_fixed_step_is_rejected_atomically(create_total, rng, magnitude):
    channel = create_total(256, preset="AMTotal", density=8)
    keys = rng.standard_normal((8, 256))
    channel.train(keys / 2)
    before = channel.recall(keys).values
    with pytest.raises(InvalidArgument, match="diverges") as raised:
        channel.train(np.tile(keys * magnitude, (50, 1)))
    assert raised.value.argument == "keys"
    assert raised.value.row in range(400)
    np.testing.assert_array_equal(channel.recall(keys).values, before)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(2, 150), st.integers(1, 150), st.integers(-12, 12), st.integers(0, 99))
def test_entries_meet_tolerance_at_any_shape_and_scale(key_dim, value_dim, exponent, seed):
    rng = np.random.default_rng(seed)
    memory = Total(TotalOptions(key_dim=key_dim, value_dim=value_dim, capacity=12, seed=seed))
    keys = rng.standard_normal((12, key_dim)) * 10.0**exponent
    values = rng.standard_normal((12, value_dim)) * 10.0 ** rng.integers(-12, 13, (12, 1))
    values[5] = 0
    write_entries(memory, range(9), keys[:9], values[:9])
    train_memory(memory, keys + keys[::-1], rng.standard_normal(values.shape))
    write_entries(memory, range(9, 12), keys[9:], values[9:])
    write_entries(memory, removed=[0, 1])
    result = recall_memory(memory, keys[2:])
    errors = np.linalg.norm(result.values[:, 0] - values[2:], axis=1)
    assert (errors <= 1e-3 * np.linalg.norm(values[2:], axis=1)).all()
    assert result.slots[:, 0].tolist() == list(range(2, 12))
    assert (result.scores >= memory.default_min_score).all()


def test_default_channel_stores_and_denoises_64_images(create_total, rng):
    channel, keys = create_total(200), generate_images(rng, 64)
    ids = [channel.store(key) for key in keys]
    assert measure_errors(channel, keys, keys).max() < 1e-3

    cues = add_noise(rng, keys, 0.5)
    one_pass, four_passes = channel.recall(cues), channel.recall(cues, passes=4)
    assert list(one_pass.ids) == list(four_passes.ids) == ids
    one_pass_error = compute_errors(one_pass.values, keys).mean()
    assert compute_errors(four_passes.values, keys).mean() < 0.8 * one_pass_error < 0.8 * 0.4
    assert np.mean(channel.recall(generate_images(rng, 300)).found) < 0.05
    assert not np.any(channel.recall(rng.random((300, 200))).found)


@pytest.mark.parametrize("options", [{"capacity": 64}, {"preset": "AMTotal"}, {"density": 64}])
def test_explicit_size_and_presets_do_not_grow(create_total, rng, options):
    channel, keys = create_total(64, **options), rng.standard_normal((65, 64))
    assert channel.info()["capacity"] == 64
    with pytest.raises(CapacityExceeded):
        channel.store(keys)


def test_single_image_rejects_unrelated_positive_cues(create_total, rng):
    channel, key = create_total(200), generate_images(rng, 1)
    channel.store(key)
    assert np.all(channel.recall(add_noise(rng, key, 0.4)).found)
    assert np.mean(channel.recall(generate_images(rng, 300)).found) < 0.05


def test_scalar_keys_are_stored(create_total):
    channel, keys, values = create_total(1), np.arange(6.0)[:, None], np.c_[[3, 1, 4, 1, 5, 9]]
    channel.store(keys, values)
    np.testing.assert_allclose(channel.recall(keys).values, values, rtol=1e-3)


def test_short_keys_survive_scaler_change_on_delete(rng):
    memory = Total(TotalOptions(key_dim=8))
    magnitudes = np.c_[[1e-6] * 9 + [1e6] * 6]
    keys, values = rng.standard_normal((15, 8)) * magnitudes, rng.standard_normal((15, 8))
    write_entries(memory, range(15), keys, values)
    write_entries(memory, removed=range(6))
    assert compute_errors(recall_memory(memory, keys[6:]).values[:, 0], values[6:]).max() < 1e-3


@pytest.mark.parametrize(
    ("key_dim", "factor", "noise"), [(128, 2, 0), (128, 1, 1e-2), (4, 1, 1e-6)]
)
def test_key_too_close_error_names_conflicting_id(create_total, rng, key_dim, factor, noise):
    channel = create_total(key_dim)
    keys, values = rng.standard_normal((2, 5, key_dim))
    channel.store(keys, values, ids=list("abcde"))
    before = channel.recall(keys).values
    with pytest.raises(KeyTooClose, match="'c'"):
        channel.store(add_noise(rng, factor * keys, noise)[2], values[0], ids="f")
    assert channel.count() == 5
    np.testing.assert_array_equal(channel.recall(keys).values, before)


def test_near_duplicate_keys_with_similar_values_are_stored(create_total, rng):
    channel, key = create_total(128), rng.standard_normal((1, 128))
    keys = np.concatenate([key, add_noise(rng, key, 1e-2)])
    channel.store(keys)
    assert measure_errors(channel, keys, keys).max() < 1e-3


def test_insufficient_density_raises_capacity_exceeded(create_total, rng):
    with pytest.raises(CapacityExceeded, match="higher density"):
        create_total(4096, density=1).store(*rng.standard_normal((2, 4096)))


@pytest.mark.parametrize("key_dim", [5, 100])
def test_state_is_independent_of_removed_entries(rng, key_dim):
    keys, values = rng.standard_normal((2, 10, key_dim))
    states = []
    for removed_scale in (1, 1000):
        memory = Total(TotalOptions(key_dim=key_dim, capacity=10))
        write_entries(memory, range(8), keys[:8], values[:8])
        write_entries(memory, [8, 9], *removed_scale * rng.standard_normal((2, 2, key_dim)))
        train_memory(memory, values, keys)
        write_entries(memory, removed=[9])
        write_entries(memory, [8], keys[8:9], values[8:9], removed=[8])
        states.append(dump_state(memory))
    assert states[0] == states[1]


@pytest.mark.parametrize("key_dim", [6, 100])
def test_write_solves_only_affected_partitions(rng, key_dim):
    options = TotalOptions(key_dim=key_dim, value_dim=5, capacity=200)
    memory, keys = Total(options), rng.standard_normal((201, key_dim))
    values = rng.standard_normal((201, 5))
    write_entries(memory, range(200), keys[:200], values[:200])
    before = memory.export_state()["stored_weights"]
    write_entries(memory, [70], keys[200:], values[200:], removed=[70, *range(128, 192)])
    after = memory.export_state()["stored_weights"]
    assert [np.array_equal(*pair) for pair in zip(before, after, strict=True)] == [1, 0, 0, 1]
    assert not after[2].any()

    keys[70], values[70] = keys[200], values[200]
    slots, loaded = np.r_[:128, 192:200], Total(options)
    loaded.load_state(memory.export_state(), slots, 0)
    assert loaded.default_min_score == memory.default_min_score
    for instance in memory, loaded:
        result = recall_memory(instance, keys[slots])
        assert result.slots[:, 0].tolist() == slots.tolist()
        assert compute_errors(result.values[:, 0], values[slots]).max() < 1e-3
    assert memory.nbytes <= np.dot(Total.estimate_footprint(options), [1, 200])


def test_store_rejects_scaled_key_of_another_partition(create_total, rng):
    channel, keys = create_total(64, capacity=100), rng.standard_normal((80, 64))
    channel.store(keys, ids=range(80))
    with pytest.raises(KeyTooClose, match=r"(entry|id)\W+3\b"):
        channel.store(2 * keys[3])


def test_step_anneals_and_recovers_after_concept_drift(create_total, rng):
    channel, keys = create_total(64, value_dim=16, linear=False), rng.standard_normal((9000, 64))
    noiseless = keys @ rng.standard_normal((64, 16)) / 8
    for sign in 1, -1:
        channel.train(keys[:8500], sign * noiseless[:8500] + rng.standard_normal((8500, 16)))
        assert measure_errors(channel, keys[8500:], sign * noiseless[8500:]).mean() < 0.5


def test_underparameterised_network_beats_zero_predictor(create_total, rng):
    channel, keys = create_total(256, linear=False), rng.standard_normal((3200, 256))
    values = keys @ rng.standard_normal((256, 256)) / 16
    channel.train(keys[:3000], values[:3000])
    assert measure_errors(channel, keys[3000:], values[3000:]).mean() < 0.85


@pytest.mark.parametrize("linear", [True, False])
def test_value_columns_are_scaled_independently(create_total, rng, linear):
    channel, keys = create_total(3, value_dim=2, linear=linear), rng.random((3100, 3))
    values = np.c_[keys[:, 0], 101_325 + 300 * keys[:, 1]]
    channel.train(keys[:3000], values[:3000])
    errors = np.abs(channel.recall(keys[3000:]).values - values[3000:]).mean(axis=0)
    assert (errors < 0.05 * values.std(axis=0)).all()


@pytest.mark.parametrize("magnitude", [1e-6, 1, 1e6])
@pytest.mark.parametrize("linear", [True, False])
def test_training_is_invariant_to_key_magnitude(create_total, rng, linear, magnitude):
    channel = create_total(64, value_dim=20, linear=linear)
    keys = rng.standard_normal((2100, 64))
    values = keys @ rng.standard_normal((64, 20))
    channel.train(magnitude * keys[0], values[0])
    assert measure_errors(channel, magnitude * keys[0], values[0]) < 0.3
    channel.train(magnitude * keys[:2000], values[:2000])
    channel.train(magnitude * 1e-7 * keys[0], values[1])  # an outlier must not dominate
    assert measure_errors(channel, magnitude * keys[2000:], values[2000:]).mean() < 0.3


def test_small_range_column_distinguishes_stored_keys(create_total, rng):
    keys = np.c_[rng.uniform(20, 70, 64), rng.normal(5e4, 1e4, 64)]
    values, channel = rng.standard_normal((64, 2)), create_total(2, value_dim=2)
    for key, value in zip(keys, values, strict=True):
        channel.store(key, value)
    assert np.allclose(channel.recall(keys).values, values, atol=5e-3)


@pytest.mark.parametrize("linear", [True, False])
def test_short_keys_are_standardised_and_get_intercept(create_total, rng, linear):
    channel, signal = create_total(3, value_dim=1, linear=linear), rng.random(1000)
    keys = np.c_[1.7e9 + np.arange(1000), signal, np.ones(1000)]
    values = 9 + 3 * signal
    channel.train(keys[:950], values[:950])
    errors = channel.recall(keys[950:]).values.ravel() - values[950:]
    assert np.abs(errors).mean() < np.abs(values - values.mean()).mean() / 2


def test_row_weights_scale_step_without_overshoot(create_total, rng):
    key, value = rng.standard_normal((2, 1, 256))
    for weight, expected_step in [(0, 0), (0.25, 0.25), (1, 1), (100, 1)]:
        channel = create_total(256, linear=False)
        channel.train(key, value, weights=[weight])
        step = (channel.recall(key).values * value).sum() / np.square(value).sum()
        assert step == pytest.approx(expected_step, abs=1e-4)


def test_threshold_separates_training_distribution_from_noise(create_total, rng):
    channel = create_total(200, value_dim=4, linear=False)
    channel.train(generate_images(rng, 1000), rng.random((1000, 4)))
    unseen = channel.recall(generate_images(rng, 300))
    assert np.mean(unseen.found) > 0.97
    assert set(unseen.ids) == {None}
    for unrelated in (rng.random((300, 200)), rng.standard_normal((300, 200))):
        assert np.mean(channel.recall(unrelated).found) < 0.02


@pytest.mark.parametrize("linear", [True, False])
def test_threshold_rejects_novel_keys_for_small_sample(create_total, rng, linear):
    channel, keys = create_total(128, linear=linear), rng.standard_normal((20, 128))
    channel.train(np.tile(keys, (20, 1)))
    assert np.all(channel.recall(add_noise(rng, keys, 0.7)).found)
    assert not np.any(channel.recall(rng.standard_normal((100, 128))).found)


@pytest.mark.parametrize("linear", [True, False])
def test_stored_and_trained_weights_are_independent(create_total, rng, linear):
    channel = create_total(200, linear=linear)
    keys, unseen = generate_images(rng, 4), generate_images(rng, 200)
    channel.train(generate_images(rng, 500))
    before = channel.recall(unseen).values
    ids = channel.store(keys, -keys)
    assert (channel.recall(unseen).values == before).all(axis=1).mean() > 0.97
    channel.train(np.tile(keys, (20, 1)))
    assert measure_errors(channel, keys, -keys).max() < 1e-3
    assert list(channel.recall(add_noise(rng, keys, 0.3)).ids) == list(ids)


@pytest.mark.parametrize("key_dim", [3, 70])
def test_training_is_invariant_to_batching_and_reload(rng, key_dim):
    options = TotalOptions(key_dim=key_dim, value_dim=2, density=16)
    keys, values = rng.standard_normal((400, key_dim)), rng.standard_normal((400, 2))
    single_batch, reloaded = Total(options), Total(options)
    for memory in (single_batch, reloaded):
        write_entries(memory, [0, 1], keys[:2], values[:2])
    train_memory(single_batch, keys, values)
    for rows in np.split(np.arange(400), [1, 2, 9, 200, 201]):
        arrays, reloaded = reloaded.export_state(), Total(options)
        reloaded.load_state(arrays, np.arange(2), 0)
        train_memory(reloaded, keys[rows], values[rows])
    assert dump_state(single_batch) == dump_state(reloaded)
    assert single_batch.default_min_score == reloaded.default_min_score
    assert single_batch.nbytes <= np.dot(Total.estimate_footprint(options), [1, 2])


def test_load_rejects_corrupt_state(rng):
    options = TotalOptions(key_dim=4, capacity=4, linear=False)
    memory, keys = Total(options), rng.standard_normal((4, 4))
    write_entries(memory, range(4), keys, keys)
    train_memory(memory, keys, keys)
    valid_state = memory.export_state()
    for name, array in valid_state.items():
        too_large = array + 1 if name == "slots" else np.full_like(array, np.finfo(array.dtype).max)
        for corrupt in (None, array[:0], array.astype(np.int8), too_large):
            with pytest.raises(CorruptData):
                Total(options).load_state(valid_state | {name: corrupt}, np.arange(4), 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda create: create(64, capacity=1025), "capacity"),
        (lambda create: create(64, capacity=64, density=8), "holds at most 8 entries"),
        (lambda create: create(64, linear=True, step="fixed"), "requires step='normalised'"),
        (lambda create: create(16384, linear=True), "at most 134,217,728"),
        (lambda create: create(64, rate=2), "rate below 2"),
        (lambda create: create(64).store(np.zeros(64), np.ones(64)), "all-zero key"),
        (
            lambda create: create(64, linear=False).train(np.full(64, 1e-20), np.ones(64)),
            "values: row 0 .*1e15",
        ),
        (lambda create: create(64).recall(np.ones(64), passes=0), "passes"),
        (lambda create: create(64, value_dim=2).recall(np.ones(64), passes=2), "must be key_dim"),
    ],
)
def test_invalid_argument_names_cause(create_total, call, message):
    with pytest.raises(InvalidArgument, match=message):
        call(create_total)


def test_threshold_exceeds_chance_and_median_neighbour(rng):
    keys, cues = (x / np.linalg.norm(x, axis=1)[:, None] for x in rng.normal(size=(2, 500, 32)))
    max_cosines = (cues @ keys.T).max(axis=1)
    chance = estimate_chance_cosine(32, 500)
    assert np.mean(max_cosines > chance) < 0.01 < np.mean(max_cosines > 0.6)
    assert estimate_threshold([], 32, 500) == chance
    assert estimate_threshold([0.7, 0.7, 0.7, 1, 1], 384, 5) == pytest.approx(0.8)
