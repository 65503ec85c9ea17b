"""Creation, snapshots and deletion of channels, through each interface."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import amserve
from tests.support.vectors import compute_relative_errors, generate_unit_rows

KEYS = generate_unit_rows(4, 24)


def test_create_list_and_drop(db):
    db.create("b", kind="total", key_dim=8)
    db.create("a", preset="AMTotal", key_dim=np.int64(8), density=3, rate=1.0)
    assert db.channels() == ["a", "b"]
    info = db["a"].info()
    assert (info["kind"], info["key_dim"], info["value_dim"], info["entries"]) == ("total", 8, 8, 0)
    assert info["options"]["density"] == 3
    assert -1 <= info["min_score"] <= 1
    handle = db["b"]
    db.drop("b")
    assert db.channels() == ["a"]
    for call in (lambda: db["b"], lambda: db.drop("b"), lambda: handle.recall(np.ones(8))):
        with pytest.raises(amserve.NotFound, match="'b'"):
            call()


def test_exist_ok_requires_same_options(db):
    db.create("c", kind="total", key_dim=24, capacity=4).store(KEYS)
    assert db.create("c", kind="total", key_dim=24, capacity=4, exist_ok=True).count() == 4
    with pytest.raises(amserve.AlreadyExists):
        db.create("c", kind="total", key_dim=24, capacity=4)
    with pytest.raises(amserve.AlreadyExists, match="key_dim=24, not 25"):
        db.create("c", kind="total", key_dim=25, capacity=4, exist_ok=True)


def test_concurrent_creates_share_one_channel(db):
    def create_and_store(row):
        db.create("c", kind="total", key_dim=24, exist_ok=True).store(KEYS[row])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(create_and_store, range(4)))
    assert db["c"].count() == 4


@pytest.mark.parametrize(
    ("arguments", "message_pattern"),
    [
        ({"kind": "totl", "key_dim": 8}, "unknown kind 'totl'"),
        ({"key_dim": 8}, "name a kind"),
        ({"preset": "nope", "key_dim": 8}, "unknown preset"),
        ({"kind": "total"}, "key_dim"),
        ({"kind": "total", "key_dim": 0}, "key_dim"),
        ({"kind": "total", "key_dim": 8.5}, "key_dim"),
        ({"kind": "total", "key_dim": 10**12}, "key_dim"),
        ({"kind": "total", "key_dim": 8, "colour": 1}, "no option 'colour'"),
        ({"kind": "total", "key_dim": 8, "min_score": float("nan")}, "min_score"),
        ({"kind": "total", "key_dim": 8, "seed": object()}, "seed"),
    ],
)
def test_invalid_options_are_named(db, arguments, message_pattern):
    with pytest.raises(amserve.InvalidArgument, match=message_pattern):
        db.create("c", **arguments)
    assert db.channels() == []


def test_integer_options_are_exact(db):
    options = db.create("c", "total", key_dim=8.0, seed=np.uint32(2**32 - 1)).info()["options"]
    assert (repr(options["key_dim"]), repr(options["seed"])) == ("8", "4294967295")
    with pytest.raises(amserve.InvalidArgument, match=str(2**53 + 1)) as raised:
        db.create("d", "total", key_dim=8, seed=2**53 + 1)
    assert raised.value.argument == "seed"
    db["c"].store(KEYS[:, :8])
    expected = db["c"].recall(KEYS[:, :8] + 0.1, passes=3).values
    np.testing.assert_array_equal(db["c"].recall(KEYS[:, :8] + 0.1, passes=3.0).values, expected)
    with pytest.raises(amserve.InvalidArgument, match="passes"):
        db["c"].recall(KEYS[:, :8], passes=2.5)


def test_channel_name_is_not_used_as_path(db, tmp_path):
    names = ["../x", "A", "a", "/etc/x", ".", 'é "q" \\ 日本', "n" * 255]
    for dim, name in enumerate(names, 1):
        db.create(name, kind="total", key_dim=dim, capacity=1)
    assert db.channels() == sorted(names)
    assert [db[name].info()["key_dim"] for name in names] == list(range(1, len(names) + 1))
    assert not list(tmp_path.parent.glob("**/x"))
    for name in ("", "n" * 10_000, "a\nb", "\0", "\ud800", 7, None):
        with pytest.raises(amserve.InvalidArgument, match="name"):
            db.create(name, kind="total", key_dim=1)


def test_snapshot_and_restore(db, tmp_path):
    path = tmp_path / "c.safetensors"
    channel = db.create("c", kind="total", key_dim=24)
    channel.store(
        KEYS[:3], ids=["a", 2, 2**100], payloads=[b"", None, b"\0p"], labels=[1, "1", None]
    )
    channel.snapshot(path)
    channel.store(KEYS[3])

    restored = db.restore("copy", path)
    recalled = restored.recall(KEYS[:3])
    assert recalled.ids == ["a", 2, 2**100]
    assert (recalled.payloads, recalled.labels) == ([b"", None, b"\0p"], [1, "1", None])
    assert compute_relative_errors(recalled.values, KEYS[:3]).max() < 1e-3

    with pytest.raises(amserve.AlreadyExists):
        db.restore("c", path)
    assert channel.count() == 4
    assert db.restore("c", str(path), replace=True).position > channel.position
    assert channel.count() == 3


def test_corrupt_snapshot_is_rejected_and_channel_is_unchanged(db, tmp_path):
    path = tmp_path / "c.safetensors"
    channel = db.create("c", kind="total", key_dim=24, capacity=4)
    channel.store(KEYS, ids=[0, 1, 2, 3])
    channel.snapshot(path)
    valid = path.read_bytes()
    flipped = [valid[:i] + bytes([valid[i] ^ 4]) + valid[i + 1 :] for i in (0, 30, 300, -2)]
    for corrupt in (b"", b"not a snapshot", valid[:-1], valid[:100], valid + b"\0", *flipped):
        path.write_bytes(corrupt)
        with pytest.raises(amserve.CorruptData):
            db.restore("c", path, replace=True)
    assert channel.recall(KEYS).ids == [0, 1, 2, 3]


def test_file_errors_name_the_path(db, tmp_path):
    channel = db.create("c", kind="total", key_dim=4)
    with pytest.raises(amserve.NotFound, match="absent"):
        db.restore("d", tmp_path / "absent")
    with pytest.raises(amserve.NotFound, match="absent"):
        channel.snapshot(tmp_path / "absent" / "c")
    with pytest.raises(amserve.InvalidArgument, match="directory"):
        db.restore("d", tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(amserve.InvalidArgument, match="not a regular file"):
        channel.snapshot(tmp_path / "pipe")
    existing = tmp_path / "existing"
    existing.write_bytes(b"old")
    db.drop("c")
    with pytest.raises(amserve.NotFound):
        channel.snapshot(existing)
    assert existing.read_bytes() == b"old"


def test_closed_database_raises_unavailable(db):
    channel = db.create("c", kind="total", key_dim=24)
    db.close()
    for call in (
        db.channels,
        channel.count,
        lambda: channel.store(KEYS),
        lambda: channel.recall(KEYS),
    ):
        with pytest.raises(amserve.Unavailable, match="closed"):
            call()
