"""No array in a snapshot depends on a deleted or overwritten key."""

import numpy as np
import pytest

import amserve
from amserve.storage.snapshot import read_snapshot
from tests.support.vectors import generate_unit_rows

KINDS = {
    "total": {"kind": "total", "capacity": 128},
    "elm": {"kind": "elm", "width": 128},
    "chain": {"kind": "chain", "capacity": 128},
    "chain-elm": {"kind": "chain", "capacity": 128, "stages": ["elm", "elm"]},
    "chain-total": {"kind": "chain", "capacity": 128, "stages": ["total", "elm"]},
}


def read_memory_arrays(channel, path):
    channel.snapshot(path)
    arrays = read_snapshot(path).arrays
    return {name: array for name, array in arrays.items() if name.startswith("memory.")}


def assert_same_arrays(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in actual.items():
        np.testing.assert_array_equal(array, expected[name], name)


def generate_keys(row_count, key_dim, seed, offset=1.0):
    """Return keys that share a direction, which depends on `seed`."""
    centre = offset * generate_unit_rows(1, key_dim, seed + 100)
    return centre + generate_unit_rows(row_count, key_dim, seed)


@pytest.mark.parametrize("is_overwrite", [False, True], ids=["delete", "overwrite"])
@pytest.mark.parametrize(("secret_count", "offset"), [(1, 1), (30, 4)], ids=["one", "cluster"])
@pytest.mark.parametrize("key_dim", [12, 64])
@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_snapshot_is_independent_of_removed_entries(
    tmp_path, options, key_dim, secret_count, offset, is_overwrite
):
    keys, values = generate_keys(100, key_dim, 0), generate_unit_rows(100, 2, 1)
    secret_ids, snapshots = list(range(secret_count)), []
    for seed in (2, 3):
        with amserve.open() as db:
            channel = db.create("c", key_dim=key_dim, value_dim=2, **options)
            secret_keys = seed * generate_keys(secret_count, key_dim, seed, offset)
            secret_values = 10**seed * generate_unit_rows(secret_count, 2, seed)
            channel.store(
                np.concatenate([secret_keys, keys[secret_count:]]),
                np.concatenate([secret_values, values[secret_count:]]),
                ids=list(range(100)),
            )
            if is_overwrite:
                channel.store(keys[:secret_count], values[:secret_count], ids=secret_ids)
            else:
                channel.delete(secret_ids)
            assert channel.recall(keys[secret_count:]).ids == list(range(secret_count, 100))
            snapshots.append(read_memory_arrays(channel, tmp_path / "snapshot"))
    assert_same_arrays(*snapshots)


@pytest.mark.parametrize("key_dim", [12, 64])
def test_chain_refits_rarely_and_identically_after_restore_and_replay(tmp_path, key_dim):
    keys, path = generate_keys(600, key_dim, 0), tmp_path / "snapshot"
    name = "memory.axis" if key_dim == 64 else "memory.centre"
    with amserve.open(tmp_path / "data") as db:
        channel = db.create("c", "chain", key_dim=key_dim, capacity=600, stages=["elm", "elm"])
        channel.store(keys, ids=list(range(600)))
        channel.delete([0])
        channel.snapshot(path)
        copy, normalisers = db.restore("copy", path), set()
        for entry_id in range(1, 41):
            channel.delete([entry_id])
            copy.delete([entry_id])
            arrays = read_memory_arrays(channel, path)
            assert not arrays["memory.due"][1]  # the normaliser depends on no removed key
            normalisers.add(arrays[name].tobytes())
        assert 1 < len(normalisers) < 12  # a delete refits with a probability of 64 / 600
        assert channel.recall(keys[41:], min_score=1).found.all()
        np.testing.assert_array_equal(read_memory_arrays(copy, path)[name], arrays[name])
    with amserve.open(tmp_path / "data") as db:
        assert_same_arrays(read_memory_arrays(db["c"], path), arrays)


def test_chain_threshold_drops_with_the_paraphrases_that_raised_it(db):
    keys = generate_unit_rows(800, 64)
    keys[:20] = keys[20:40] + 0.6 * generate_unit_rows(20, 64, 1)
    channel, expected = (db.create(name, "chain", key_dim=64) for name in ("c", "expected"))
    channel.store(keys, ids=list(range(800)))
    expected.store(keys[20:])
    assert channel.info()["min_score"] > expected.info()["min_score"] + 0.1
    channel.delete(list(range(20)))
    assert channel.info()["min_score"] == pytest.approx(expected.info()["min_score"], abs=1e-4)
