"""The `sparse` kind returns each key bit for bit, and keeps it in a file that it cleans."""

import gc
import resource
import tarfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import amserve
from amserve.memories.sparse.memory import Sparse, SparseOptions
from tests.kinds.test_sparse_state import export_arrays, stage_write
from tests.support.vectors import generate_unit_rows


def generate_keys(row_count, dim, seed=0):
    """Return keys whose first column dwarfs the others, and whose last column is −0 in row 0."""
    keys = np.random.default_rng(seed).standard_normal((row_count, dim), np.float32)
    keys[:, 0] += 52_000
    keys[:1, -1] = -0.0
    return keys


def read_key_bytes(entries):
    return {entry.id: np.asarray(entry.key, np.float32).tobytes() for entry in entries}


def index_key_bytes(keys, first_id=0):
    return {index: key.tobytes() for index, key in enumerate(keys, first_id)}


def read_directory(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def create_memory(keys, directory):
    memory = Sparse(SparseOptions(key_dim=keys.shape[1], value_dim=2))
    if directory:
        memory.set_scratch_directory(directory)
    stage_write(memory, keys, range(len(keys)))()
    return memory


@contextmanager
def limit_resource(resource_id, soft_limit):
    previous_limits = resource.getrlimit(resource_id)
    resource.setrlimit(resource_id, (soft_limit, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource_id, previous_limits)


@pytest.mark.parametrize("dim", [3, 40])
def test_get_scan_and_snapshot_return_exact_keys(db, dim, tmp_path):
    keys, channel = generate_keys(1000, dim), db.create("c", "sparse", key_dim=dim)
    for rows in np.split(np.arange(1000), [1, 301]):
        channel.store(keys[rows], ids=rows)
        assert read_key_bytes(channel.get(range(rows[-1] + 1))) == index_key_bytes(
            keys[: rows[-1] + 1]
        )
    channel.delete(range(100))
    channel.snapshot(path := tmp_path / "snapshot")
    assert load_file(path)["memory.exact_keys"].tobytes() == keys[100:].tobytes()
    for copy in channel, db.restore("copy", path):
        assert read_key_bytes(copy.scan()) == index_key_bytes(keys[100:], 100)


def test_images_are_exact_behind_an_encoder():
    images = np.random.default_rng(0).random((300, 64), np.float32)
    encoder = {"image": (8, 8), "patch": 3, "filters": 16, "grid": 2}
    channel = amserve.open().create("c", "sparse", key_dim=64, encoder=encoder)
    channel.store(images, ids=range(300))
    assert read_key_bytes(channel.scan()) == index_key_bytes(images)
    assert channel.recall(images, min_score=1).ids == list(range(300))


def test_keys_stay_off_the_heap_and_leave_the_data_directory(tmp_path):
    keys = generate_keys(2000, 256)
    with amserve.open(tmp_path) as db:
        for key_storage in "float32", "int8":
            channel = db.create(key_storage, "sparse", key_dim=256, key_storage=key_storage)
            channel.store(keys, ids=range(2000))
        assert db["float32"].info()["bytes"] < 1.01 * db["int8"].info()["bytes"]
        db.drop("int8")
    with amserve.open(tmp_path) as db:
        db["float32"].delete([0, 1999])
        db["float32"].store(-keys[5], ids=5)
        db["float32"].checkpoint()
        contents = read_directory(tmp_path)
        assert [keys[row].tobytes() in contents for row in (0, 5, 1999, 7)] == [0, 0, 0, 1]
        db.drop("float32")
        assert keys[7].tobytes() not in read_directory(tmp_path)


OPERATIONS = st.tuples(
    st.sampled_from([0, 1, 40, 300]),  # rows added
    st.sampled_from([0, 0.02, 0.5, 1]),  # fraction removed
    st.sampled_from(["commit", "commit", "discard", "export", "hold_export", "release_exports"]),
)


@settings(max_examples=40)
@given(st.lists(OPERATIONS, min_size=4, max_size=12), st.booleans())
def test_keys_and_live_exports_match_a_dict(tmp_path_factory, operations, use_file):
    directory = tmp_path_factory.mktemp("keys") if use_file else None
    live = dict(enumerate(generate_keys(100, 36)))
    memory, exports = create_memory(np.array(list(live.values())), directory), []
    for seed, (added_count, removed_fraction, action) in enumerate(operations, 1):
        rng, keys = np.random.default_rng(seed), generate_keys(added_count, 36, seed)
        removed = sorted(rng.permutation(list(live))[: int(removed_fraction * len(live))].tolist())
        kept = {slot: live[slot] for slot in live.keys() - set(removed)}
        slots = sorted(set(range(len(kept) + added_count)) - kept.keys())[:added_count]
        commit = stage_write(memory, keys, slots, removed)
        if action == "release_exports":
            exports.clear()
        if action != "discard":
            commit()
            live = kept | dict(zip(slots, keys, strict=True))
        if action in ("export", "hold_export"):
            state = memory.export_state()
            exports.append((state["exact_keys"], [live[slot] for slot in state["slot"].tolist()]))
            del state
        actual_keys = memory.read_entries(np.array(list(live), np.int64))[0]
        assert actual_keys.tobytes() == b"".join(live.values())
        assert all(np.asarray(actual).tobytes() == b"".join(rows) for actual, rows in exports)
        if action == "export":
            exports.pop()
    exports.clear()
    memory.export_state()
    if directory:
        assert len(read_directory(directory)) == len(live) * 36 * 4


def test_key_that_a_download_protects_is_erased_when_it_ends(tmp_path):
    memory = create_memory(keys := generate_keys(10, 8), tmp_path)
    download = memory.export_state()
    stage_write(memory, keys[:0], [], [3])()
    memory.export_state()
    assert np.asarray(download["exact_keys"]).tobytes() == keys.tobytes()
    del download
    contents = read_directory(tmp_path)
    assert [key.tobytes() in contents for key in keys] == [row != 3 for row in range(10)]


def test_file_that_cannot_grow_rejects_only_new_stores(tmp_path):
    keys, all_slots = generate_keys(400, 40), np.arange(400)
    memory = create_memory(keys[:300], tmp_path)
    with limit_resource(resource.RLIMIT_FSIZE, keys[:310].nbytes):
        with pytest.raises(amserve.Unavailable, match="File too large"):
            stage_write(memory, keys[300:], all_slots[300:])
        assert len(read_directory(tmp_path)) == keys[:300].nbytes
        stage_write(memory, keys[:0], [], all_slots[:50])()
        assert export_arrays(memory)["exact_keys"].tobytes() == keys[50:300].tobytes()
        assert len(read_directory(tmp_path)) == keys[50:300].nbytes
        stage_write(memory, keys[300:], all_slots[300:], replay=True)()
    assert memory.read_entries(all_slots[50:])[0].tobytes() == keys[50:].tobytes()


def test_damaged_file_is_reported_instead_of_read(tmp_path):
    memory = create_memory(generate_keys(10, 8), tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(bytes(4) + path.read_bytes()[4:])
    with pytest.raises(amserve.Unavailable, match="cannot read the key file"):
        memory.read_entries(np.arange(10))


def test_memories_hold_no_file_descriptors(tmp_path):
    gc.collect()
    descriptor_count = len(list(Path("/dev/fd").iterdir()))
    memories = [create_memory(generate_keys(2, 8), tmp_path) for _ in range(20)]
    assert len(list(tmp_path.iterdir())) == len(memories)
    assert len(list(Path("/dev/fd").iterdir())) < descriptor_count + len(memories) // 2


def test_rebuilds_do_not_accumulate_quantisation_error():
    keys, cues = generate_unit_rows(100, 64), generate_unit_rows(20, 64, 1)
    channel = amserve.open().create("c", "sparse", key_dim=64)
    channel.store(keys, ids=range(100))
    expected_scores = channel.recall(cues, k=100, min_score=-1).scores
    for seed in range(2, 6):
        cluster = generate_unit_rows(1, 64, seed) + generate_unit_rows(500, 64, seed) / 10
        channel.delete(channel.store(cluster, scope="other"), scope="other")
    assert channel.recall(cues, k=100, min_score=-1).scores.tobytes() == expected_scores.tobytes()


def test_format_1_channel_matches_its_options_and_stores_exact_keys(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "release-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    keys = generate_keys(1000, 40)
    with amserve.open(tmp_path / "data") as db:
        channel = db.create("sparse", "sparse", key_dim=40, value_dim=2, exist_ok=True)
        expected = read_key_bytes(channel.scan()) | index_key_bytes(keys, 10_000)
        channel.store(keys, ids=range(10_000, 11_000))
    with amserve.open(tmp_path / "data") as db:
        assert read_key_bytes(db["sparse"].scan()) == expected
