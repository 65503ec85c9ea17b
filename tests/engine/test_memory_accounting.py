"""What the quota counts for free slots, snapshot documents and the working memory of writes."""

import tracemalloc

import numpy as np
import pytest

import amserve
from amserve import CapacityExceeded
from amserve.engine import reads
from amserve.engine.embedded import EmbeddedEngine
from amserve.storage.snapshot import read_snapshot, write_snapshot
from tests.support.kinds import KEY_DIM, select_cases
from tests.support.vectors import generate_unit_rows

MIB = 1 << 20


def list_entries(channel):
    return [(item.scope, item.id, item.key.tolist()) for item in channel.scan(all_scopes=True)]


def test_restore_of_sparse_is_independent_of_its_highest_slot(tmp_path):
    channel = amserve.open().create("c", kind="sparse", key_dim=8)
    keys = generate_unit_rows(20_010, 8)
    channel.store(keys[:20_000], ids=range(20_000), scope="deleted")
    for row in range(20_000, 20_010):
        channel.store(keys[row], ids=row, scope=row % 2)
    channel.delete(range(20_000), scope="deleted")
    channel.snapshot(tmp_path / "snapshot")
    with amserve.open(tmp_path / "data", max_memory=2 * MIB) as db:
        restored = db.restore("c", tmp_path / "snapshot")
        assert list_entries(restored) == list_entries(channel)
        restored.store(keys[0], ids="new", scope="new")
    with amserve.open(tmp_path / "data") as db:
        assert db["c"].recall(keys[20_001::2], scope=1).ids == list(range(20_001, 20_010, 2))
        assert db["c"].recall(keys[0], scope="new").ids == "new"


@pytest.mark.parametrize("kind", ["elm", "chain", "total"])
def test_restore_fits_the_quota_that_the_channel_used(kind, tmp_path):
    engine = EmbeddedEngine()
    channel = amserve.Database(engine).create("c", kind, key_dim=32, value_dim=32, capacity=200)
    keys = generate_unit_rows(200, 32)
    channel.store(keys, keys, ids=range(200))
    channel.delete(range(198))
    channel.snapshot(tmp_path / "snapshot")
    db = amserve.open(max_memory=engine.quota.used + (64 << 10))
    assert list_entries(db.restore("c", tmp_path / "snapshot")) == list_entries(channel)


def test_large_snapshot_document_is_rejected_before_decoding(tmp_path):
    amserve.open().create("c", kind="sparse", key_dim=8).snapshot(path := tmp_path / "snapshot")
    archive = read_snapshot(path)
    document = archive.document.replace(b'"ids":[]', b'"ids":[' + b'"ab",' * 400_000 + b"0]")
    write_snapshot(path, archive._replace(document=document))
    tracemalloc.start()
    try:
        with pytest.raises(CapacityExceeded, match="max_memory"):
            amserve.open(max_memory=8 * MIB).restore("c", path)
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


def test_encoded_keys_of_a_train_count_against_the_quota():
    options = {"key_dim": 64, "value_dim": 1, "width": 64, "encoder": {"image": [8, 8]}}
    engine = EmbeddedEngine()
    amserve.Database(engine).create("c", "elm", **options)
    channel = amserve.open(max_memory=engine.quota.used + 4 * MIB).create("c", "elm", **options)
    row_count = 8 * MIB // (4 * channel.info()["details"]["encoded_dim"])
    images = generate_unit_rows(row_count, 64)
    with pytest.raises(CapacityExceeded, match="max_memory"):
        channel.train(images, images[:, :1])
    channel.train(images[:10], images[:10, :1])
    assert channel.info()["details"]["rows_learnt"] == 10


@pytest.mark.parametrize("name", select_cases("train"))
def test_prequential_errors_do_not_depend_on_the_block_size(name, monkeypatch):
    case, keys, errors = select_cases("train")[name], generate_unit_rows(50, KEY_DIM), []
    for block_bytes in (MIB, 1000):
        monkeypatch.setattr(reads, "_ERROR_BLOCK_BYTES", block_bytes)
        channel = case.create(amserve.open())
        channel.train(keys[:20], **case.build_train_targets(keys[:20]))
        errors.append(channel.train(keys, **case.build_train_targets(keys), errors=True))
    assert errors[0].any()
    np.testing.assert_allclose(errors[1], errors[0], atol=1e-5)
