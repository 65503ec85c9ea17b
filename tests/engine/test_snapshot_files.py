"""The snapshot container against the safetensors library, and the streaming of large arrays."""

import json
import sqlite3
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy

import amserve
from amserve.engine.embedded import EmbeddedEngine
from amserve.storage.archive import ArrayArchive
from amserve.storage.snapshot import read_snapshot, write_snapshot
from tests.support.kinds import CASES, KEY_DIM
from tests.support.vectors import generate_unit_rows

MIB = 1 << 20


def store_payloads(db, payloads):
    channel = CASES["sparse"].create(db)
    keys = generate_unit_rows(len(payloads), KEY_DIM)
    channel.store(keys, ids=range(len(payloads)), payloads=payloads)
    return channel


def test_safetensors_reads_written_arrays(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        f"{dtype} {shape}": rng.integers(0, 100, shape).astype(dtype)
        for dtype in ("?", "i1", "u1", "u2", "f2", "i4", "f4", "u8", "f8")
        for shape in ((), (0,), (3, 0), (3,), (5, 7))
    }
    arrays["strided"] = rng.random((1500, 1000)).T
    write_snapshot(path := tmp_path / "snapshot", ArrayArchive(b"{}", arrays))
    for loaded in (safetensors.numpy.load_file(path), read_snapshot(path).arrays):
        for name, array in arrays.items():
            np.testing.assert_array_equal(loaded[name], array, name, strict=True)


def test_streamed_snapshot_restores_payloads_across_chunks(tmp_path):
    rng, engine = np.random.default_rng(0), EmbeddedEngine()
    payloads = [None, b"", *(rng.bytes(size) for size in rng.integers(1, MIB, 25)), None, b"x"]
    with amserve.Database(engine) as db:
        channel = store_payloads(db, payloads)
        parts = engine.stream_snapshot("c")
        first_part = next(parts)
        db.drop(channel.name)  # a slow download blocks nothing
        (path := tmp_path / "snapshot").write_bytes(b"".join([first_part, *parts]))
        assert [entry.payload for entry in db.restore("c", path).scan()] == payloads
        assert not engine.quota.has_copies


def test_checkpoint_and_restore_do_not_copy_payloads(tmp_path):
    with amserve.open(tmp_path / "data") as db:
        channel = store_payloads(db, [bytes([index]) * MIB for index in range(64)])
        tracemalloc.start()
        try:
            channel.checkpoint()
            channel.snapshot(path := tmp_path / "snapshot")
            assert tracemalloc.get_traced_memory()[1] < 24 * MIB
            db.restore("c", path, replace=True)
            assert tracemalloc.get_traced_memory()[1] < (64 + 24) * MIB
        finally:
            tracemalloc.stop()


def test_format_1_query_fails_on_current_log(tmp_path):
    with amserve.open(tmp_path / "live") as db:
        store_payloads(db, [b"x"])
        (segment,) = (tmp_path / "live").copy(tmp_path / "crashed").glob("channels/*/*.sqlite")
    with (
        closing(sqlite3.connect(segment)) as connection,
        pytest.raises(sqlite3.Error, match="newer amserve"),
    ):
        connection.execute("SELECT position, writes, part, checksum, body FROM records")


def test_only_snapshots_omit_training_rows(tmp_path, monkeypatch):
    def export_marked_state(memory):
        return memory.export_state() | {"shareable": np.ones(1)}

    with amserve.open(tmp_path / "data") as db:
        channel = db.create("c", "elm", key_dim=4)
        memory_type = type(db._backend.get_channel("c").state.memory)
        monkeypatch.setattr(memory_type, "export_shareable_state", export_marked_state)
        channel.train(np.eye(4), labels=[0, 1, 0, 1])
        channel.snapshot(tmp_path / "default")
        channel.snapshot(tmp_path / "full", include_training_rows=True)
        channel.checkpoint()
        paths = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert [path.name for path in paths if b"shareable" in path.read_bytes()] == ["default"]


@pytest.mark.parametrize("array_name", ["memory.exact_keys", "memory.slot", "document"])
def test_damage_to_a_large_snapshot_is_reported_as_a_digest_mismatch(array_name, tmp_path):
    """The digest of a large file is computed while the state is loaded."""
    path, keys = tmp_path / "snapshot", np.random.default_rng(0).standard_normal((1200, 1024))
    with amserve.open(tmp_path / "data") as db:
        db.create("c", "sparse", key_dim=1024).store(keys, ids=range(1200))
        db["c"].snapshot(path)
        assert db.restore("copy", path).recall(keys[-1]).ids == 1199
        data = bytearray(path.read_bytes())
        start = 8 + int.from_bytes(data[:8], "little")
        data[start + json.loads(data[8:start])[array_name]["data_offsets"][0]] ^= 1
        path.write_bytes(data)
        with pytest.raises(amserve.CorruptData, match="digest"):
            db.restore("damaged", path)
        with pytest.raises(amserve.NotFound):
            db["damaged"].info()
