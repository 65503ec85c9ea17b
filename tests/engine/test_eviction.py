"""Limits in bytes, eviction at the memory quota, and evictions in the log."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import amserve
from amserve import AlreadyExists, CapacityExceeded, Database, InvalidArgument
from amserve.engine.embedded import EmbeddedEngine
from tests.support.vectors import generate_unit_rows

KEYS = generate_unit_rows(1500, 16)
PAYLOAD = bytes(100_000)


def create_cache(db, name="c", **options):
    return db.create(name, "sparse", key_dim=16, **options)


def list_ids(channel, scope=None):
    return sorted(entry.id for entry in channel.scan(scope=scope))


def store_each(channel, ids, scope=None, payload=PAYLOAD):
    for entry_id in ids:
        channel.store(KEYS[entry_id], ids=entry_id, payloads=payload, scope=scope)


def test_max_bytes_counts_payloads_and_metadata():
    channel = create_cache(amserve.open(), max_bytes=550_000)
    store_each(channel, range(8))
    assert list_ids(channel) == [3, 4, 5, 6, 7]
    channel.update(3, payloads=PAYLOAD * 2)  # the oldest entry, which must not evict itself
    assert list_ids(channel) == [3, 5, 6, 7]
    channel.update(7, metadata={"text": "x" * 40_000})
    assert list_ids(channel) == [5, 6, 7]
    with pytest.raises(CapacityExceeded, match="at most 550,000 bytes"):
        store_each(channel, [9], payload=PAYLOAD * 6)
    assert list_ids(channel) == [5, 6, 7]
    channel.configure(max_bytes=200_000)
    assert list_ids(channel) == [7]


def test_max_bytes_bounds_the_reported_size():
    channel = amserve.open().create("c", "sparse", key_dim=384, max_bytes=2_000_000)
    for keys in generate_unit_rows(2000, 384).reshape(-1, 50, 384):
        channel.store(keys)
        assert channel.info()["bytes"] <= 2_000_000
    assert channel.info()["bytes"] > 1_000_000


def test_byte_limit_of_a_scope_outlasts_its_entries_and_a_restart(tmp_path):
    with amserve.open(tmp_path) as db:
        store_each(create_cache(db), range(3), "other")
        db["c"].configure(max_bytes=250_000, scope="small")
    with amserve.open(tmp_path) as db:
        store_each(db["c"], range(5), "small")
        assert db["c"].list_scopes() == {"other": 3, "small": 2}
        db["c"].drop_scope("small")
        store_each(db["c"], range(5), "small")
        assert db["c"].list_scopes() == {"other": 3, "small": 5}


@pytest.mark.parametrize(
    "limit, payload_size, entry_count",
    [({"max_entries": 10**6}, 100_000, 100), ({"max_bytes": 10**9}, 1000, 1500)],
)
def test_cache_evicts_at_the_quota(limit, payload_size, entry_count, tmp_path):
    engine = EmbeddedEngine(tmp_path)
    with Database(engine) as db:
        channel, payloads = create_cache(db, **limit), [bytes(payload_size)] * 10
        engine.quota.limit = engine.quota.used + 1_500_000
        for start in range(0, entry_count, 10):
            rows = slice(start, start + 10)
            channel.store(KEYS[rows], ids=range(entry_count)[rows], payloads=payloads)
            assert engine.quota.used <= 1.02 * engine.quota.limit
        assert engine.quota.used > 0.85 * engine.quota.limit
        kept_ids = list_ids(channel)
        assert kept_ids == list(range(kept_ids[0], entry_count)) and kept_ids[0] > 0
        shutil.copytree(tmp_path, crashed := tmp_path.with_name(tmp_path.name + "-crashed"))
    with amserve.open(crashed) as db:  # replay does not depend on the quota
        assert list_ids(db["c"]) == kept_ids


def test_quota_lets_a_scope_evict_only_its_own_entries():
    engine = EmbeddedEngine()
    channel = create_cache(Database(engine), max_entries_per_scope=1000)
    plain_channel = create_cache(Database(engine), "plain")
    store_each(plain_channel, range(2))
    store_each(channel, range(4), "quiet")
    engine.quota.limit = engine.quota.used + 550_000
    store_each(channel, range(20), "busy")
    assert list_ids(channel, "busy") == list(range(15, 20))
    for target, scope in ((channel, "new"), (plain_channel, None)):
        with pytest.raises(CapacityExceeded, match="max_memory"):
            store_each(target, [30], scope)
    assert channel.list_scopes() == {"quiet": 4, "busy": 5} and plain_channel.count() == 2


def test_replay_evicts_what_concurrent_reads_selected(tmp_path):
    with amserve.open(tmp_path / "data") as db, ThreadPoolExecutor(2) as pool:
        channel = create_cache(db, max_entries=20, eviction="lru", min_score=0.99)
        store_each(channel, range(20), payload=None)
        readers = [pool.submit(channel.recall, KEYS[start:90:7]) for start in range(60)]
        for entry_id in range(20, 90):
            assert channel.recall(KEYS[0]).ids == 0
            store_each(channel, [entry_id], payload=None)
        for reader in readers:
            reader.result()
        kept_ids = list_ids(channel)
        shutil.copytree(tmp_path / "data", tmp_path / "crashed")
    with amserve.open(tmp_path / "crashed") as db:
        assert list_ids(db["c"]) == kept_ids and len(kept_ids) == 20


def test_miss_is_not_a_use():
    channel = create_cache(amserve.open(), max_entries=2, eviction="lru")
    store_each(channel, range(2), payload=None)
    assert not channel.recall(KEYS[0] + KEYS[5] / 2, min_score=0.999).found
    store_each(channel, [2], payload=None)
    assert list_ids(channel) == [1, 2]


@pytest.mark.parametrize(
    "options, argument",
    [
        ({"key_dim": 4}, "key_dim"),
        ({"min_score": 2}, "min_score"),
        ({"max_entries": 0}, "max_entries"),
        ({"eviction": "random"}, "eviction"),
        ({"max_entries": 1, "eviction": "lru", "scope": "a"}, "eviction"),
        ({"max_bytes": -1, "scope": "a"}, "max_bytes"),
    ],
)
def test_invalid_configure_changes_nothing(options, argument):
    channel = create_cache(amserve.open())
    store_each(channel, range(3), "a", None)
    info = channel.info()
    with pytest.raises(InvalidArgument) as raised:
        channel.configure(**options)
    assert raised.value.argument == argument and channel.info() == info


def test_capacity_is_never_enforced_by_eviction():
    channel = create_cache(amserve.open(), capacity=3)
    store_each(channel, range(3), payload=None)
    with pytest.raises(CapacityExceeded, match="more than capacity=2"):
        channel.configure(capacity=2)
    channel.configure(capacity=4)
    with pytest.raises(CapacityExceeded, match="at most 4 entries"):
        store_each(channel, [3, 4], payload=None)
    assert list_ids(channel) == [0, 1, 2, 3]


def test_exist_ok_accepts_the_original_and_the_current_options(tmp_path):
    with amserve.open(tmp_path) as db:
        create_cache(db, max_entries=5).configure(max_entries=7, min_score=0.5)
        db["c"].configure(max_entries=9)
    with amserve.open(tmp_path) as db:
        assert create_cache(db, max_entries=5, exist_ok=True).info()["capacity"] == 9
        create_cache(db, max_entries=9, min_score=0.5, exist_ok=True)
        with pytest.raises(AlreadyExists, match="max_entries=9"):
            create_cache(db, max_entries=7, exist_ok=True)
