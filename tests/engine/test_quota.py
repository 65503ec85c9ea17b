"""The memory quota and the limit on the number of channels."""

import tracemalloc

import pytest

import amserve
from amserve import CapacityExceeded, Database, InvalidArgument
from amserve.engine import engine
from amserve.engine.embedded import EmbeddedEngine
from amserve.storage.snapshot import read_snapshot, write_snapshot
from tests.support.kinds import CASES, KEY_DIM
from tests.support.vectors import generate_unit_rows

SPARSE = CASES["sparse"]
MIB = 1 << 20


def store_large_entries(channel, ids):
    return channel.store(
        generate_unit_rows(len(ids), KEY_DIM), payloads=[bytes(MIB)] * len(ids), ids=ids
    )


@pytest.fixture
def max_memory():
    """A limit with space for one empty channel plus 10.5 MiB."""
    backend = EmbeddedEngine()
    SPARSE.create(Database(backend))
    return backend.quota.used + int(10.5 * MIB)


@pytest.mark.parametrize("name", CASES)
def test_create_over_quota_is_rejected_before_allocation(name):
    db, case = amserve.open(max_memory=MIB), CASES[name]
    case.create(amserve.open())  # imports the kind
    tracemalloc.start()
    try:
        with pytest.raises(CapacityExceeded, match="max_memory"):
            db.create("c", case.options["kind"], key_dim=1 << 16, value_dim=1 << 10)
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


def test_store_over_quota_is_rejected_until_entries_are_deleted(max_memory):
    channel = SPARSE.create(amserve.open(max_memory=max_memory))
    store_large_entries(channel, range(8))
    with pytest.raises(CapacityExceeded, match="max_memory"):
        store_large_entries(channel, range(8, 12))
    with pytest.raises(CapacityExceeded, match="max_memory"):
        channel.store(generate_unit_rows(1000, KEY_DIM), ids=[f"{n:4096}" for n in range(1000)])
    assert channel.count() == 8 and channel.delete(range(4)) == 4
    store_large_entries(channel, range(8, 12))


def test_restore_is_credited_with_the_replaced_channel(max_memory, tmp_path):
    db = amserve.open(max_memory=max_memory)
    store_large_entries(channel := SPARSE.create(db), range(8))
    channel.snapshot(tmp_path / "snapshot")
    channel.delete(0)
    with pytest.raises(CapacityExceeded, match="max_memory"):
        db.restore("second", tmp_path / "snapshot")
    assert db.channels() == ["c"] and channel.count() == 7
    assert db.restore("c", tmp_path / "snapshot", replace=True).count() == 8
    with pytest.raises(CapacityExceeded, match="max_memory"):
        amserve.open(max_memory=MIB).restore("c", tmp_path / "snapshot")


def test_stored_channel_opens_over_quota(tmp_path):
    with amserve.open(tmp_path) as db:
        store_large_entries(SPARSE.create(db), range(4))
    with amserve.open(tmp_path, max_memory=MIB) as db:
        with pytest.raises(CapacityExceeded):
            store_large_entries(db["c"], [9])
        assert db["c"].delete(range(4)) == 4


def test_drop_releases_quota(tmp_path):
    backend = EmbeddedEngine()
    db = Database(backend)
    store_large_entries(SPARSE.create(db), range(2))
    db["c"].snapshot(tmp_path / "snapshot")
    for name in "cd":
        db.restore(name, tmp_path / "snapshot", replace=True)
        db.drop(name)
    assert backend.quota.used == 0


def test_channel_count_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(engine, "MAX_CHANNELS", 1)
    db = amserve.open()
    SPARSE.create(db).snapshot(tmp_path / "snapshot")
    for operation in (
        lambda: SPARSE.create(db, "d"),
        lambda: db.restore("d", tmp_path / "snapshot"),
    ):
        with pytest.raises(CapacityExceeded, match="at most 1 channels"):
            operation()


@pytest.mark.parametrize("limit", [0, -1, "4Gi"])
def test_invalid_max_memory_is_rejected(limit):
    with pytest.raises(InvalidArgument, match="max_memory"):
        amserve.open(max_memory=limit)


def test_restore_rejects_inconsistent_scope_code(tmp_path):
    db, path = amserve.open(), tmp_path / "snapshot"
    store_large_entries(channel := SPARSE.create(db), [0])
    channel.snapshot(path)
    archive = read_snapshot(path)
    archive.arrays["memory.scope"][0] = 1 << 20
    write_snapshot(path, archive)
    with pytest.raises(amserve.CorruptData, match=r"memory\.scope"):
        db.restore("d", path)
