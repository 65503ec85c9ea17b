"""Aliases and backups on two shards of two replicas."""

import itertools
from functools import partial

import pytest

import amserve
from amserve.api.messages import SetAliasRequest, get_shard_index
from amserve.transport.retry import RetryState
from tests.support.server import fetch_url
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("cluster")


def find_name(prefix, shard):
    names = (f"{prefix}-{number}" for number in itertools.count())
    return next(name for name in names if get_shard_index(name, 2) == shard)


@pytest.mark.parametrize("address_name", ["address", "http_address"])
def test_an_alias_switches_within_and_across_shards(cluster, address_name, tmp_path):
    addresses = [getattr(replica, address_name) for replica in cluster.replicas]
    alias = find_name(f"alias-{address_name}", 0)
    names = [find_name(f"{address_name}-{index}", shard) for index, shard in enumerate((0, 0, 1))]
    with amserve.connect(addresses) as db, amserve.connect(addresses[::-1]) as other:
        for name in names:
            db.create(name, "sparse", key_dim=2)
        for round_index, name in enumerate(names * 2):
            db.set_alias(alias, name)
            db[alias].store([1, round_index], labels=name, ids=round_index)
            assert db[alias].recall([1, round_index]).labels == name
            assert wait_until(partial(db[name].get, round_index)).label == name
        assert other.list_aliases()[alias] == names[2]
        assert other[alias].info()["name"] == names[2]
        with pytest.raises(amserve.InvalidArgument, match="is an alias"):
            db.set_alias(find_name("second", 1), alias)
        db[alias].snapshot(tmp_path / "snapshot")
        db.backup(tmp_path / "backup")
        db.drop_alias(alias)
        assert alias not in other
    with amserve.open() as copy:
        copy.restore_backup(tmp_path / "backup")
        assert copy[alias].count() == 2
    with (
        amserve.connect(addresses[:2]) as db,
        pytest.raises(amserve.InvalidArgument, match="shard 1"),
    ):
        db.backup(tmp_path / "partial")


def test_a_cycle_of_aliases_across_shards_is_not_found(cluster):
    first, second = find_name("cycle", 0), find_name("cycle", 1)
    with amserve.connect(cluster.addresses, timeout=30) as db:
        for alias, target in ((first, second), (second, first)):
            db._backend.execute(SetAliasRequest(alias, target))  # without the SDK's own check
            with pytest.raises(amserve.NotFound, match=f"no channel '{second}' behind"):
                db[first]
        for alias in (first, second):
            db.drop_alias(alias)


def test_a_read_follows_an_alias_whose_channel_is_replaced_meanwhile(cluster, monkeypatch):
    alias, old, new = find_name("moving", 0), find_name("old", 1), find_name("new", 1)
    prepare_retry = RetryState.prepare_retry

    def switch_after_redirect(retry, error):
        if getattr(error, "target", None) == old:
            db.set_alias(alias, new)
            db.drop(old)
        return prepare_retry(retry, error)

    with amserve.connect(cluster.addresses) as db:
        for name in (old, new):
            db.create(name, "sparse", key_dim=2)
        db.set_alias(alias, old)
        channel = db[alias]
        monkeypatch.setattr(RetryState, "prepare_retry", switch_after_redirect)
        assert channel.info()["name"] == new


def test_a_replica_frees_the_metrics_of_a_channel_that_another_drops(cluster):
    name, (writer, reader) = find_name("labelled", 0), cluster.replicas[:2]
    with amserve.connect(writer.address) as db, amserve.connect(reader.address) as reader_db:
        db.create(name, "sparse", key_dim=2)
        reader_db[name].count()
        assert reader.read_metric("amserve_call_seconds_count", channel=name)
        db.drop(name)
        wait_until(lambda: name not in fetch_url(f"http://{reader.metrics_address}/metrics"))
