"""Recovery from JetStream's storage limits with amserve's own commands."""

import re
from contextlib import ExitStack, suppress

import pytest

import amserve
from amserve.cluster.reserve import TIER_BYTES
from tests.cluster.support import connect_to_nats, open_replica
from tests.support.cluster import Cluster, NatsNode, supports_sync_always
from tests.support.vectors import generate_unit_rows
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("cluster")

DATA_BYTES = 3 << 20
LIMIT_BYTES = 2 * TIER_BYTES + DATA_BYTES
KEYS = generate_unit_rows(1000, 16)
ACCOUNT_CONFIG = f"""
    accounts {{ A {{ jetstream {{ max_file: {LIMIT_BYTES} }}, users: [{{ user: a }}] }} }}
    no_auth_user: a"""
CAUSES = {
    "server": "a NATS node has reached max_file_store",
    "account": "the NATS account has reached its storage limit",
    "stream": "a stream has reached its limit",
}


def fill_channel(channel, cause, payload_bytes=100_000):
    """Store until a write is refused for `cause`, and return the number of stored entries."""
    for row in range(len(KEYS) - 1):
        try:
            channel.store(KEYS[row], ids=row, payloads=bytes(payload_bytes))
        except amserve.Unavailable as error:
            assert re.search(f"storage is full: {cause}", str(error))
            assert not isinstance(error, amserve.CutOff)
            return row
    raise AssertionError("no write was refused")


def wait_for_store(channel):
    """Store one entry. NATS accounts for freed storage asynchronously."""

    def try_store():
        with suppress(amserve.Unavailable):
            return channel.store(KEYS[-1], ids="after recovery")

    wait_until(try_store)


def limit_stream(node, **limits):
    with connect_to_nats(node) as connection:
        config = connection.run_request(connection.jetstream.stream_info("amserve_0")).config
        connection.run_request(connection.jetstream.update_stream(config, **limits))


@pytest.fixture(params=CAUSES)
def limit(request):
    return request.param


@pytest.fixture
def node(tmp_path, limit):
    if limit == "account" and not supports_sync_always():
        pytest.skip("NATS 2.9 loses a subject's last sequence at an account limit")
    node = NatsNode(tmp_path, "alone", ACCOUNT_CONFIG if limit == "account" else "")
    if limit == "server":
        node.jetstream_options["max_file_store"] = LIMIT_BYTES
    with node:
        if limit == "stream":
            with open_replica(node):
                limit_stream(node, max_bytes=DATA_BYTES)
        yield node


def test_full_store_serves_reads_snapshot_restart_and_drop(node, limit, tmp_path):
    with open_replica(node) as (db, _):
        small, large = (db.create(name, kind="sparse", key_dim=16) for name in ("small", "large"))
        entry_count = fill_channel(large, CAUSES[limit])
        assert entry_count > 20
        large.snapshot(tmp_path / "snapshot")
    with open_replica(node) as (db, _), amserve.open() as local:
        assert local.restore("copy", tmp_path / "snapshot").count() == entry_count
        assert db["large"].count() == entry_count
        fill_channel(db["large"], CAUSES[limit])
        db.drop("large")
        wait_for_store(small := db["small"])
        assert fill_channel(small, CAUSES[limit]) > 20


def test_delete_and_checkpoint_recover_full_store(node, limit):
    with open_replica(node) as (db, _):
        channel = db.create("c", kind="sparse", key_dim=16)
        entry_count = fill_channel(channel, CAUSES[limit])
        channel.delete(list(range(2, entry_count)))
        channel.checkpoint()
        wait_for_store(channel)
    with open_replica(node) as (db, _):
        assert {entry.id for entry in db["c"].scan()} == {0, 1, "after recovery"}


@pytest.mark.parametrize("limit", ["server"], indirect=True)
def test_heartbeats_store_nothing_while_full(node, limit):
    with open_replica(node) as (db, replica):
        fill_channel(db.create("c", kind="sparse", key_dim=16), CAUSES[limit])
        last_sequence = node.get_streams()["amserve_0"]["state"]["last_seq"]
        for _ in range(5):
            assert db.channels() == ["c"]  # waits for a heartbeat
        assert node.get_streams()["amserve_0"]["state"]["last_seq"] == last_sequence
        assert replica.is_ready


@pytest.mark.parametrize("limit", ["server"], indirect=True)
def test_oversized_checkpoint_is_refused_and_frees_its_chunks(node, limit):
    with open_replica(node) as (db, _):
        channel = db.create("c", kind="sparse", key_dim=16)
        for row in range(5):
            channel.store(KEYS[row], payloads=bytes(DATA_BYTES // 7))
        with pytest.raises(amserve.Unavailable, match=CAUSES[limit]):
            channel.checkpoint()
        wait_for_store(channel)
    with open_replica(node) as (db, _):
        assert db["c"].count() == 6


@pytest.mark.slow
def test_replicated_stream_recovers_from_max_file_store(tmp_path):
    cluster = Cluster(tmp_path, shards=1, use_relays=False)
    for node in cluster.nodes:
        node.jetstream_options["max_file_store"] = LIMIT_BYTES
    with cluster, ExitStack() as stack:
        first, second = (
            stack.enter_context(amserve.connect(address, retry_for=60))
            for address in cluster.addresses
        )
        small, large = (first.create(name, "sparse", key_dim=16) for name in ("small", "large"))
        entry_count = fill_channel(large, CAUSES["server"])
        assert fill_channel(second["small"], CAUSES["server"]) == 0
        large.snapshot(tmp_path / "snapshot")
        cluster.replicas[1].kill()
        cluster.replicas[1].start()
        assert second["large"].count() == entry_count
        second.drop("large")
        wait_for_store(small)


@pytest.mark.slow
def test_replica_starts_after_another_tenant_exceeds_max_file_store(tmp_path):
    cluster = Cluster(tmp_path, shards=1, replicas=1, use_relays=False)
    for node in cluster.nodes:
        node.jetstream_options["max_file_store"] = LIMIT_BYTES
    with cluster, amserve.connect(cluster.addresses, retry_for=60) as db:
        (replica,) = cluster.replicas
        db.create("c", "sparse", key_dim=16).store(KEYS[0], payloads=bytes(2**20))
        replica.kill()
        with connect_to_nats(cluster.nodes[0]) as connection:
            jetstream = connection.jetstream
            connection.run_request(jetstream.add_stream(name="tenant", num_replicas=3))
            # The second subject is the shard's, whose leader then steps down.
            for subject in ("tenant", "amserve.0.in.beat"):
                with pytest.raises(amserve.CutOff):
                    for _ in range(LIMIT_BYTES >> 18):
                        connection.run_request(jetstream.publish(subject, bytes(1 << 18)))
        replica.start()
        assert db["c"].count() == 1
        assert fill_channel(db["c"], CAUSES["server"]) == 0
        db.drop("c")
