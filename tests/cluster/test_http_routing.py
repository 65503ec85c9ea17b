"""Routing and failover of the HTTP clients in a cluster."""

import itertools
import signal

import pytest

import amserve
from amserve.api.messages import get_shard_index
from tests.support.blocking_adapter import BlockingAdapter
from tests.support.vectors import generate_unit_rows

pytestmark = pytest.mark.xdist_group("http_cluster")

KEYS = generate_unit_rows(8, 64)
_name_counter = itertools.count()


def generate_channel_name(shard):
    return next(name for n in _name_counter if get_shard_index(name := f"c{n}", 2) == shard)


@pytest.mark.parametrize("connect", [amserve.connect, BlockingAdapter.connect], ids=["sync", "aio"])
def test_client_routes_by_shard_and_reads_its_writes(cluster, connect, tmp_path):
    urls = [replica.http_address for replica in cluster.replicas]
    names = [generate_channel_name(0), generate_channel_name(1)]
    with connect(urls) as db:
        channel = db.create(names[0], kind="total", key_dim=64)
        for index, key in enumerate(KEYS):
            channel.store(key, ids=index)
            assert channel.recall(key).ids == index
        channel.snapshot(tmp_path / "snapshot")
        stream = db.restore(names[1], tmp_path / "snapshot").recall_stream(list(KEYS) * 5)
        assert [result.ids for result in stream] == list(range(8)) * 5
        assert set(names) <= set(db.channels())
    with connect(",".join(urls[:2])) as db, pytest.raises(amserve.WrongShard) as raised:
        db[names[1]]
    assert raised.value.shard == 1


def test_clients_fail_over_from_a_silent_and_from_a_dead_replica(cluster):
    urls = [replica.http_address for replica in cluster.replicas]
    for shard, signal_number in enumerate([signal.SIGSTOP, signal.SIGKILL]):
        with amserve.connect(urls) as db, BlockingAdapter.connect(urls) as async_db:
            name = generate_channel_name(shard)
            db.create(name, kind="total", key_dim=64).store(KEYS[0], ids=0)
            channels = db[name], async_db[name]
            channels[1].store(KEYS[1], ids=1)
            # Both clients send the writes of one channel to the same replica.
            (writer,) = [
                replica
                for replica in cluster.replicas
                if replica.read_metric("amserve_call_seconds_count", call="store", channel=name)
            ]
            writer.process.send_signal(signal_number)
            try:
                for index, channel in enumerate(channels, 2):
                    channel.store(KEYS[index], ids=index)
                    assert channel.recall(KEYS[: index + 1]).ids == list(range(index + 1))
            finally:
                writer.process.send_signal(signal.SIGCONT)
