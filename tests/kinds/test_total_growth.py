"""A `total` channel without a capacity, beyond its first partition."""

import numpy as np
import pytest

import amserve
from amserve import CorruptData, InvalidArgument
from amserve.memories.total import Total, TotalOptions
from amserve.storage.snapshot import read_snapshot
from tests.kinds.test_total import (
    add_noise,
    compute_errors,
    generate_images,
    recall_memory,
    write_entries,
)

COUNT = 1500  # enough for the index to stop scanning
KEY_GENERATORS = {
    "embeddings": lambda rng: rng.standard_normal((COUNT, 96)),
    "plane": lambda rng: rng.random((COUNT, 2)),
    "timestamps": lambda rng: np.arange(1e7, 1e7 + COUNT)[:, None],
    "table": lambda rng: np.c_[rng.normal(5e4, 1e4, COUNT), rng.integers(0, 2, (COUNT, 5))],
    "multiples": lambda rng: np.outer(np.arange(1, COUNT + 1), rng.standard_normal(64)),
    "near-duplicates": lambda rng: 1 + 1e-5 * rng.standard_normal((COUNT, 64)),
    # The scaler subtracts about 1,000, which rounds all the small keys to one number.
    "merged-by-scaler": lambda rng: np.c_[
        np.r_[1000 + np.arange(1000) / 100, np.arange(COUNT - 1000) * 1e-9], np.full(COUNT, 1e6)
    ],
}


@pytest.fixture
def db():
    with amserve.open() as database:
        yield database


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def assert_recalls(channel, keys, values, ids):
    result = channel.recall(keys, min_score=1)
    assert list(result.ids) == list(ids)
    assert compute_errors(result.values, values).max() < 1e-3


@pytest.mark.parametrize("generate_keys", KEY_GENERATORS.values(), ids=KEY_GENERATORS)
def test_every_key_recalls_its_value_after_writes_and_restore(db, tmp_path, rng, generate_keys):
    keys = np.float32(generate_keys(rng))
    values = rng.standard_normal((COUNT, 3)) * 10.0 ** rng.integers(-6, 7, (COUNT, 1))
    channel = db.create("c", "total", key_dim=keys.shape[1], value_dim=3)
    for rows in np.split(np.arange(COUNT), [100, 101, 102, 700]):
        channel.store(keys[rows], values[rows], ids=rows.tolist())
    assert_recalls(channel, keys, values, range(COUNT))

    values[5::50] *= -2
    channel.store(keys[5::50], values[5::50], ids=range(5, COUNT, 50))
    channel.delete(list(range(0, COUNT, 3)))
    ids = np.flatnonzero(np.arange(COUNT) % 3)
    channel.snapshot(tmp_path / "snapshot")
    restored, cues = db.restore("copy", tmp_path / "snapshot"), add_noise(rng, keys[:200], 0.01)
    for instance in channel, restored:
        assert_recalls(instance, keys[ids], values[ids], ids)
        np.testing.assert_array_equal(instance.get(1).key, keys[1])
    expected, actual = (instance.recall(cues, min_score=-1) for instance in (channel, restored))
    assert list(actual.ids) == list(expected.ids)
    np.testing.assert_array_equal(actual.values, expected.values)


def test_growth_by_single_stores_replays_to_the_same_answers(tmp_path, rng):
    keys, values = rng.standard_normal((2, 150, 8))
    cues = add_noise(rng, keys, 0.1)
    with amserve.open(tmp_path) as db:
        channel = db.create("c", "total", key_dim=8)
        for row in range(150):
            channel.store(keys[row], values[row], ids=row)
        assert_recalls(channel, keys, values, range(150))
        expected = channel.recall(cues).values
    with amserve.open(tmp_path) as db:
        np.testing.assert_array_equal(db["c"].recall(cues).values, expected)


def test_growing_channel_denoises_as_well_as_one_with_a_capacity(db, rng):
    keys = generate_images(rng, 128)
    cues, errors = add_noise(rng, keys, 0.3), []
    for name, options in ("grows", {}), ("bounded", {"capacity": 128}):
        channel = db.create(name, "total", key_dim=200, **options)
        channel.store(keys, ids=range(128))
        assert list(channel.recall(cues, min_score=-1).ids) == list(range(128))
        outputs = (channel.recall(cues, passes=passes).values for passes in (1, 4))
        errors.append([compute_errors(output, keys).mean() for output in outputs])
    assert np.less_equal(*errors).all()
    assert 0.01 < errors[0][1] < errors[0][0] < 0.3  # a table lookup would have no error


@pytest.mark.parametrize(
    ("options", "set_count"), [({}, 3), ({"value_dim": 64}, 1), ({"linear": False}, 1)]
)
def test_wide_values_get_small_sets_before_a_partition_is_full(db, rng, options, set_count):
    channel, keys = db.create("c", "total", key_dim=128, **options), rng.standard_normal((40, 128))
    values = keys[:, : options.get("value_dim")]
    for rows in np.split(np.arange(40), [16, 17]):
        channel.store(keys[rows], values[rows], ids=rows.tolist())
    assert channel.info()["details"]["nets"] == set_count
    assert_recalls(channel, keys, values, range(40))


def test_emptied_channel_accepts_entries_again(db, rng):
    channel, keys = db.create("c", "total", key_dim=4), rng.standard_normal((100, 4))
    channel.store(keys, ids=range(100))
    channel.store(-keys, ids=range(100))  # replaces every entry
    assert_recalls(channel, -keys, -keys, range(100))
    channel.delete(list(range(100)))
    assert not channel.recall(keys[0]).found
    channel.store(keys[:3], ids=range(3))
    assert_recalls(channel, keys[:3], keys[:3], range(3))


def test_zero_key_is_rejected_atomically(db, rng):
    channel, keys = db.create("c", "total", key_dim=64), rng.standard_normal((100, 64))
    channel.store(keys[:90], ids=range(90))
    keys[95] = 0
    with pytest.raises(InvalidArgument, match="all-zero key"):
        channel.store(keys[90:])
    assert channel.count() == 90
    assert_recalls(channel, keys[:90], keys[:90], range(90))
    assert not channel.recall(keys[95]).found


@pytest.mark.parametrize("key_dim", [6, 64])
def test_snapshot_is_independent_of_removed_entries(tmp_path, rng, key_dim):
    keys, snapshots = rng.standard_normal((200, key_dim)), []
    for scale in 1, 1000:
        keys[:30] = scale * rng.standard_normal((30, key_dim))
        with amserve.open() as db:
            channel = db.create("c", "total", key_dim=key_dim)
            channel.store(keys, ids=range(200))
            channel.delete(list(range(30)))
            channel.snapshot(tmp_path / "snapshot")
        arrays = read_snapshot(tmp_path / "snapshot").arrays
        names = [name for name in arrays if name.startswith("memory.")]
        snapshots.append({name: np.asarray(arrays[name]).tobytes() for name in names})
    assert snapshots[0] == snapshots[1]


@pytest.mark.parametrize(("key_dim", "value_dim"), [(384, 64), (128, 128), (8, 1)])
def test_footprint_estimate_is_a_close_upper_bound(rng, key_dim, value_dim):
    options = TotalOptions(key_dim=key_dim, value_dim=value_dim)
    memory, values = Total(options), rng.standard_normal((COUNT, value_dim))
    write_entries(memory, range(COUNT), rng.standard_normal((COUNT, key_dim)), values)
    fixed_bytes, entry_bytes = Total.estimate_footprint(options)
    assert 0.7 * COUNT * entry_bytes < memory.nbytes < fixed_bytes + COUNT * entry_bytes


def test_load_rejects_corrupt_state(rng):
    options, keys, slots = TotalOptions(key_dim=4), rng.standard_normal((70, 4)), np.arange(70)
    write_entries(memory := Total(options), slots, keys, keys)
    state = {name: np.asarray(array) for name, array in memory.export_state().items()}
    (loaded := Total(options)).load_state(state, slots, 0)
    assert recall_memory(loaded, keys).slots[:, 0].tolist() == slots.tolist()
    for name in "slots", "keys", "values", "scaler_slots", "index.slot":
        array = state[name]
        for corrupt in (
            None,
            array[:0],
            array.astype(np.int8),
            np.full_like(array, 1e30 if array.dtype.kind == "f" else 70),
        ):
            with pytest.raises(CorruptData):
                Total(options).load_state(state | {name: corrupt}, slots, 0)
