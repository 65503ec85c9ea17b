"""Removed entries leave no trace in a `sparse` snapshot, and scopes do not affect each other."""

import time

import numpy as np
import pytest
from safetensors.numpy import load_file

import amserve
from tests.kinds.test_sparse import add_noise, compute_cosines, normalise_float64
from tests.kinds.test_sparse_state import create_memory, export_arrays, stage_write
from tests.support.vectors import generate_unit_rows

DIM = 128
SECRET = generate_unit_rows(1, DIM, 77)
MAX_CHANCE_COSINE = 0.45  # five standard deviations of the cosine between random keys


def generate_copies(row_count, noise_norm=0.05):
    return add_noise(SECRET.repeat(row_count, axis=0), noise_norm)


def compute_max_cosine(arrays, secret=SECRET):
    """Return the largest |cosine| between `secret` and a row of any array with its length."""
    rows = np.vstack([array for array in arrays.values() if array.shape[-1:] == (DIM,)])
    return np.abs(compute_cosines(secret, rows[rows.any(axis=1)])).max()


def read_snapshot(channel, directory):
    channel.snapshot(directory / "snapshot")
    arrays = load_file(directory / "snapshot")
    return {name: array for name, array in arrays.items() if name.startswith("memory.")}


def test_snapshot_does_not_reveal_a_deleted_scope(db, tmp_path):
    channel = db.create("c", "sparse", key_dim=DIM)
    ids = channel.store(generate_copies(150), scope="secret")
    channel.store(generate_unit_rows(300, DIM))
    assert compute_max_cosine({"": read_snapshot(channel, tmp_path)["memory.centre"]}) > 0.9
    channel.delete(ids, scope="secret")
    assert compute_max_cosine(read_snapshot(channel, tmp_path)) < MAX_CHANCE_COSINE


@pytest.mark.parametrize("key_storage", ["float32", "int8"])
@pytest.mark.parametrize("removal", ["delete_each", "overwrite", "evict", "expire"])
@pytest.mark.parametrize(("copy_count", "other_count"), [(25, 300), (150, 300), (200, 4000)])
def test_every_removal_erases_a_cluster(copy_count, other_count, removal, key_storage, tmp_path):
    options = {"max_entries": copy_count + other_count, "key_storage": key_storage}
    channel = amserve.open().create("c", "sparse", key_dim=DIM, **options)
    keys = np.vstack([generate_copies(copy_count), generate_unit_rows(other_count, DIM)])
    ttl = [0.01 if removal == "expire" and row < copy_count else 1e6 for row in range(len(keys))]
    channel.store(keys, ids=range(len(keys)), ttl=ttl)
    for row, key in enumerate(generate_unit_rows(copy_count, DIM, 1)):
        if removal == "delete_each":
            channel.delete([row])
        elif removal != "expire":
            channel.store(key, ids=row if removal == "overwrite" else -1 - row)
    time.sleep(0.02)
    assert compute_max_cosine(read_snapshot(channel, tmp_path)) < MAX_CHANCE_COSINE


def test_centre_does_not_reveal_a_cluster_beside_a_common_offset():
    offset = 10 * generate_unit_rows(1, DIM, 5)
    keys = np.vstack([generate_copies(100), generate_unit_rows(400, DIM)]) + offset
    memory = create_memory(keys)
    stage_write(memory, keys[:0], [], range(100))()
    shift = export_arrays(memory)["centre"] - normalise_float64(keys[100:]).mean(axis=0)
    assert compute_max_cosine({"shift": shift}) < MAX_CHANCE_COSINE


@pytest.mark.parametrize("row", [0, 1, 2, 150])
def test_subtracting_the_live_keys_from_the_centre_does_not_recover_a_key(row):
    memory = create_memory(keys := generate_unit_rows(300, DIM))
    stage_write(memory, keys[:0], [], [row])()
    arrays = export_arrays(memory)
    difference = 300 * arrays["centre"] - arrays["exact_keys"].sum(axis=0)
    assert compute_max_cosine({"difference": difference}, keys[[row]]) < MAX_CHANCE_COSINE


def test_axes_do_not_reveal_an_outlier():
    keys = generate_unit_rows(20_000, 24) @ generate_unit_rows(24, DIM, 1)
    keys = normalise_float64(keys) + generate_unit_rows(20_000, DIM, 2) / 5
    outlier = SECRET - SECRET @ np.linalg.pinv(basis := generate_unit_rows(24, DIM, 1)) @ basis
    keys[0] = outlier  # every sample starts with the first row
    memory = create_memory(keys)
    stage_write(memory, keys[:0], [], [0])()
    assert compute_max_cosine({"axes": export_arrays(memory)["axes"]}, outlier) < MAX_CHANCE_COSINE


def test_key_that_is_added_and_deleted_changes_only_counters():
    memory = create_memory(generate_unit_rows(1000, DIM))
    expected = export_arrays(memory)
    stage_write(memory, SECRET, [1000])()
    stage_write(memory, SECRET[:0], [], [1000])()
    actual = export_arrays(memory)
    changed = {name for name in actual if actual[name].tobytes() != expected[name].tobytes()}
    assert changed == {"counts"}


def test_turnover_of_stationary_keys_rarely_refits():
    memory, fits = create_memory(generate_unit_rows(2000, DIM)), set()
    for seed in range(1, 101):
        slots = range(seed * 20 % 2000, seed * 20 % 2000 + 20)
        stage_write(memory, generate_unit_rows(20, DIM, seed), slots, slots)()
        fits.add(memory.export_state()["axes"].tobytes())
    assert len(fits) <= 2


def test_single_entry_scope_keeps_its_hit_rate(db):
    channel, cues = db.create("c", "sparse", key_dim=DIM), generate_copies(100, 0.3)
    channel.store(SECRET, scope="alone")
    assert channel.recall(cues, scope="alone").found.all()
    channel.store(generate_copies(300, 0.1), scope="other")
    channel.store(SECRET, scope="late")
    for scope in "alone", "late":
        assert channel.recall(cues, scope=scope).found.all()
        assert channel.recall(SECRET, min_score=1, scope=scope).found.all()


@pytest.mark.parametrize("entry_count", [1, 2, 30, 256])
def test_threshold_is_bit_identical_beside_another_scope(entry_count):
    db, keys = amserve.open(), generate_copies(entry_count, 0.6)
    dedicated, shared = (db.create(name, "sparse", key_dim=DIM) for name in "ab")
    other_ids = []
    for seed, batch in enumerate(np.array_split(keys, min(entry_count, 12))):
        dedicated.store(batch)
        shared.store(batch)
        other_keys = add_noise(SECRET.repeat(150, axis=0), 0.1, seed)
        other_ids += shared.store(other_keys, scope="other")
        if seed % 5 == 4:
            shared.delete(other_ids, scope="other")
        assert shared.info()["min_score"] == dedicated.info()["min_score"]


def test_oldest_of_many_near_copies_recalls_its_own_entry():
    keys = np.float32(generate_unit_rows(1, 40) + 1e-4 * generate_unit_rows(30_000, 40, 1))
    channel = amserve.open().create("c", "sparse", key_dim=40)
    channel.store(generate_unit_rows(30_000, 40, 2), scope="other")
    channel.store(keys, ids=range(30_000))
    result = channel.recall(keys[:3000], min_score=1, effort=0.01)
    assert result.ids == list(range(3000))
