"""Replicas and shards on three real NATS nodes."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import amserve
import amserve.aio
from amserve.api import messages
from amserve.api.messages import get_shard_index
from tests.stress import cluster as cluster_faults
from tests.support.cluster import Cluster
from tests.support.kinds import CASES, KEY_DIM
from tests.support.reference_model import ChannelView, build_create_request, generate_write
from tests.support.vectors import generate_unit_rows
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("cluster")

KEYS = generate_unit_rows(8, KEY_DIM)
_name_counter = itertools.count()


def generate_channel_name(shard):
    return next(name for n in _name_counter if get_shard_index(name := f"c.{n} >*", 2) == shard)


@pytest.fixture
def clients(cluster):
    """One client for each replica. The first two belong to shard 0."""
    with ExitStack() as stack:
        yield [stack.enter_context(amserve.connect(address)) for address in cluster.addresses]


def test_client_routes_by_shard_and_wrong_shard_is_reported(cluster, clients):
    names = [generate_channel_name(0), generate_channel_name(1), generate_channel_name(1)]
    with amserve.connect(cluster.addresses) as db:
        for name in names:
            db.create(name, kind="total", key_dim=KEY_DIM).store(KEYS, ids=range(8))
        assert set(names) <= set(db.channels())

    async def recall_async():
        async with await amserve.aio.connect(",".join(cluster.addresses)) as db:
            assert set(names) <= set(await db.channels())
            return [(await db[name].recall(KEYS[3])).ids for name in names]

    assert asyncio.run(recall_async()) == [3, 3, 3]
    with amserve.connect(cluster.addresses[:2]) as shard_client:
        assert set(shard_client.channels()) & set(names) == {names[0]}
    for operation in (
        lambda: clients[0][names[1]],
        lambda: clients[1].create(generate_channel_name(1), "total", key_dim=1),
    ):
        with pytest.raises(amserve.WrongShard, match="belongs to shard 1 of 2") as raised:
            operation()
        assert raised.value.shard == 1


@pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
def test_replicas_converge_under_concurrent_writes(clients, case):
    name, backends = generate_channel_name(0), [db._backend for db in clients[:2]]
    backends[0].execute(build_create_request(name, case))

    def run_writer(seed):
        rng = np.random.default_rng(seed)
        return [
            backends[seed % 2].execute(generate_write(rng, name, case)).position for _ in range(10)
        ]

    with ThreadPoolExecutor(4) as pool:
        positions = list(itertools.chain(*pool.map(run_writer, range(4))))
    assert len(set(positions)) == 40
    cluster_faults.assert_replicas_agree(backends, name, case, max(positions))


def test_racing_writes_are_linearizable(clients):
    name = generate_channel_name(0)
    with ThreadPoolExecutor(8) as pool:

        def run_concurrently(action):
            attempts = [pool.submit(action, clients[n % 2], n) for n in range(8)]
            return [type(attempt.exception()).__name__ for attempt in attempts]

        created = run_concurrently(
            lambda db, n: db.create(name, kind="total", key_dim=KEY_DIM, capacity=3)
        )
        assert sorted(created) == ["AlreadyExists"] * 7 + ["NoneType"]
        stored = run_concurrently(lambda db, n: db[name].store(KEYS[n], ids=n))
        assert sorted(stored) == ["CapacityExceeded"] * 5 + ["NoneType"] * 3
        stored_ids = [n for n, outcome in enumerate(stored) if outcome == "NoneType"]
        for db in clients[:2]:
            cluster_faults.catch_up(db._backend, name)
            assert sorted(entry.id for entry in db[name].scan()) == stored_ids
        assert (
            sorted(run_concurrently(lambda db, n: db.drop(name))) == ["NoneType"] + ["NotFound"] * 7
        )


def test_retry_on_another_replica_is_deduplicated(clients):
    name = generate_channel_name(0)
    clients[0].create(name, kind="total", key_dim=KEY_DIM)
    first, second = (
        db._backend.execute(messages.StoreRequest(name, KEYS, request_id="r")) for db in clients[:2]
    )
    assert (first.position, first.ids) == (second.position, second.ids)


def test_partitioned_replica_raises_cut_off_and_reloads_after_compaction(
    cluster, clients, tmp_path
):
    name, dropped_name, lagging = (
        generate_channel_name(0),
        generate_channel_name(0),
        cluster.replicas[1],
    )
    channel = clients[0].create(name, kind="total", key_dim=KEY_DIM)
    clients[0].create(dropped_name, kind="total", key_dim=KEY_DIM)
    with amserve.connect(lagging.address, retry_for=0) as stale_db:
        stale_channel = stale_db[name]
        for relay in lagging.relays:
            relay.disconnect()
        try:
            # Larger than a NATS message, and later removed by compaction.
            channel.store(KEYS[:3], ids=range(3), payloads=[bytes([n]) * 2**20 for n in range(3)])
            with pytest.raises(amserve.CutOff):
                stale_db._backend._router._positions[name] = {channel.position}
                stale_channel.count()
            stale_db._backend._router._positions.clear()
            channel.delete(1)
            channel.checkpoint()
            channel.store(KEYS[3], ids=3)
            clients[0].drop(dropped_name)
            with pytest.raises(amserve.CutOff, match="not synchronized"):
                stale_channel.count()
            with pytest.raises(amserve.CutOff):
                stale_channel.delete("absent")
            wait_until(lambda: not cluster_faults.is_serving(lagging))
        finally:
            for relay in lagging.relays:
                relay.reconnect(discard_buffered=True)
        wait_until(lambda: cluster_faults.is_serving(lagging))
        assert dropped_name not in stale_db.channels()
        cluster_faults.catch_up(stale_db._backend, name)
        assert {e.id: e.payload for e in stale_channel.scan()} == {
            0: bytes(2**20),
            2: b"\2" * 2**20,
            3: None,
        }


def test_replica_loads_checkpoint_when_record_blob_is_deleted(cluster, clients):
    name, lagging = generate_channel_name(0), cluster.replicas[1]
    channel = clients[0].create(name, kind="total", key_dim=KEY_DIM)
    stale_channel = clients[1][name]
    for relay in lagging.relays:
        relay.disconnect()
    try:
        channel.store(KEYS[0], payloads=bytes(2**20))
        channel.checkpoint()
        channel.store(KEYS[1])
    finally:
        for relay in lagging.relays:
            relay.reconnect(discard_buffered=True)
    cluster_faults.catch_up(clients[1]._backend, name)
    assert stale_channel.count() == 2


def test_checkpoint_compacts_stream_and_bootstraps_new_replica(cluster, clients):
    name = generate_channel_name(1)
    channel = clients[2].create(name, kind="total", key_dim=KEY_DIM)

    def get_stream_bytes():
        return cluster.wait_for_leader("amserve_1").get_streams()["amserve_1"]["state"]["bytes"]

    initial_bytes = get_stream_bytes()
    for row in range(6):
        channel.store(KEYS[row], ids=row, payloads=bytes(100_000))
    assert get_stream_bytes() > initial_bytes + 600_000
    channel.checkpoint()
    wait_until(lambda: get_stream_bytes() < initial_bytes + 200_000)
    channel.train(KEYS)
    channel.store(KEYS[6], ids=6, payloads=b"p" * 2**20)
    with cluster.create_replica(1) as new_replica, amserve.connect(new_replica.address) as db:
        assert new_replica.read_metric("amserve_channel_position", channel=name) == channel.position
        ChannelView.capture(db._backend, name).assert_same(
            ChannelView.capture(clients[2]._backend, name)
        )


def test_snapshot_and_restore_between_embedded_and_cluster(cluster, tmp_path):
    name, path = generate_channel_name(1), tmp_path / "snapshot"
    with amserve.open() as local, amserve.connect(cluster.addresses) as db:
        local.create("c", kind="total", key_dim=KEY_DIM).store(KEYS[:4], ids=range(4))
        local["c"].snapshot(path)
        channel = db.restore(name, path)
        channel.store(KEYS[4], ids=4)
        with pytest.raises(amserve.AlreadyExists):
            db.restore(name, path)
        assert db.restore(name, path, replace=True).position > channel.position
        channel.store(KEYS[5], ids=5)
        channel.snapshot(path)
        restored = local.restore("c", path, replace=True)
        assert sorted(entry.id for entry in restored.scan()) == [0, 1, 2, 3, 5]
        db.drop(name)
        assert db.create(name, kind="total", key_dim=3).count() == 0


def test_different_shard_count_is_rejected(cluster):
    with pytest.raises(RuntimeError, match="number of shards is fixed"):
        cluster.create_replica(2, "--shards", 3).start()


def test_writes_apply_exactly_once_under_replica_and_node_kills(cluster):
    faults = [cluster_faults.kill_replica, cluster_faults.kill_node]
    report = cluster_faults.run_cluster_test(cluster, faults, rounds=1, seed=0)
    assert report.write_count > 20
    assert len(report.outages) == 2


def test_channels_survive_kill_of_all_processes(tmp_path):
    with Cluster(tmp_path, shards=1, replicas=1, use_relays=False) as cluster:
        with amserve.connect(cluster.addresses, retry_for=60) as db:
            for checkpoint_count, name in enumerate("abc"):
                channel = db.create(name, kind="total", key_dim=KEY_DIM)
                for row in range(checkpoint_count):
                    channel.store(KEYS[row], ids=row)
                    channel.checkpoint()
                channel.store(KEYS[7], ids=7)
        for process in (*cluster.replicas, *cluster.nodes):
            process.kill()
        for process in (*cluster.nodes, *cluster.replicas):
            process.start()
        with amserve.connect(cluster.addresses, retry_for=60) as db:
            assert [db[name].count() for name in "abc"] == [1, 2, 3]
