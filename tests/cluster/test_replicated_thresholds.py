"""Thresholds and label edits are the same on every replica."""

import pytest

import amserve
from amserve.api.messages import get_shard_index
from tests.support.vectors import generate_unit_rows

pytestmark = pytest.mark.xdist_group("replicated_thresholds")


def test_replicas_agree_on_thresholds_and_labels(cluster):
    cache, router, *_ = (name for name in "abcdefgh" if get_shard_index(name, 2) == 0)
    keys, noise = generate_unit_rows(100, 64), generate_unit_rows(100, 64, 1)
    first_address, second_address = cluster.addresses[:2]
    with amserve.connect(first_address) as first, amserve.connect(second_address) as second:
        for start, db in (0, first), (50, second):
            channel = db.create(cache, "sparse", key_dim=64, exist_ok=True)
            channel.store(keys[start : start + 50], ids=range(start, start + 50))
        first[cache].checkpoint()
        assert first[cache].info()["min_score"] == second[cache].info()["min_score"] < 0.8
        min_score = first[cache].calibrate(keys + noise / 2, ids=range(100), max_error=0.05)
        second[cache].store(noise[0])  # a write waits until its replica is current
        assert second[cache].info()["min_score"] == min_score > 0.8

        first.create(router, "elm", key_dim=64).train(keys[:3], labels=["a", "b", "c"])
        second[router].store(keys[3], labels="b")
        first[router].rename_label("a", "z")
        assert second[router].drop_label("b") == 1
        for db in first, second:
            db[router].train(keys[4], labels="d")
            assert db[router].recall(keys[[0, 2, 4]]).labels == ["z", "c", "d"]
            assert db[router].info()["labels"] == 3
