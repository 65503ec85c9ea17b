"""A replica serves only if NATS syncs each write, or if that is waived."""

import pytest

import amserve
from amserve.cluster import durability
from amserve.cluster.config import ClusterConfig
from tests.cluster.support import open_replica
from tests.support.cluster import NATS_SERVER_PATH, Cluster, NatsNode, supports_sync_always
from tests.support.server import Server
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("cluster")
needs_sync_always = pytest.mark.skipif(
    not (NATS_SERVER_PATH and supports_sync_always()), reason="needs NATS 2.10"
)

REMEDIES = r"set `sync_interval: always`.*--nats-monitor.*--nats-allow-unsynced"


def open_verified_replica(node, monitored_nodes):
    urls = ",".join(other.monitor_url for other in monitored_nodes)
    return open_replica(node, nats_allow_unsynced=False, nats_monitor=urls)


def test_replica_on_default_nats_starts_only_with_waiver(tmp_path):
    node = NatsNode(tmp_path, "default")
    node.jetstream_options = {}
    with node:
        with pytest.raises(RuntimeError, match=f"--nats-monitor is not set.*{REMEDIES}"):
            Server(None, "--nats", node.url).start()
        with (
            pytest.raises(amserve.Unavailable, match=f"node default does not have.*{REMEDIES}"),
            open_verified_replica(node, [node]),
        ):
            pass
        with open_replica(node, nats_allow_unsynced=True) as (db, _):
            assert db.channels() == []


def test_monitor_url_needs_http_scheme():
    with pytest.raises(amserve.InvalidArgument, match="must list URLs"):
        ClusterConfig(nats="", nats_monitor="nats-0:8222")


@needs_sync_always
def test_monitor_of_namesake_node_verifies_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(durability, "STARTUP_TIMEOUT_SECONDS", 0)
    node = NatsNode(tmp_path / "unsynced", "n")
    node.jetstream_options = {}
    with (
        node,
        NatsNode(tmp_path / "synced", "n") as namesake,
        open_replica(namesake),  # waits until it listens
        pytest.raises(amserve.Unavailable, match=f"answers for node n.*{REMEDIES}"),
        open_verified_replica(node, [namesake]),
    ):
        pass


@needs_sync_always
def test_writes_are_refused_while_restarted_node_does_not_sync(tmp_path, monkeypatch):
    def restart_node(jetstream_options):
        node.kill()
        node.jetstream_options = jetstream_options
        node.start()

    def try_store():
        try:
            channel.store([1, 2], ids="a")
        except amserve.Unavailable as error:
            return str(error)
        return "stored"

    monkeypatch.setattr(durability, "_POLL_SECONDS", 0.1)
    with NatsNode(tmp_path, "n") as node, open_verified_replica(node, [node]) as (db, _):
        channel = db.create("c", kind="total", key_dim=2)
        assert try_store() == "stored"
        restart_node({})
        wait_until(lambda: "node n does not have `sync_interval: always`" in try_store())
        assert channel.count() == 1
        restart_node({"sync_interval": "always"})
        wait_until(lambda: try_store() == "stored")


@needs_sync_always
def test_every_online_node_of_cluster_is_verified(tmp_path, monkeypatch):
    with Cluster(tmp_path, shards=1, replicas=0, use_relays=False) as cluster:
        first, _, last = nodes = cluster.nodes
        with open_verified_replica(first, nodes):
            pass
        with monkeypatch.context() as patch:
            patch.setattr(durability, "STARTUP_TIMEOUT_SECONDS", 0)
            with (
                pytest.raises(amserve.Unavailable, match="answers for node n2"),
                open_verified_replica(first, nodes[:2]),
            ):
                pass
        last.kill()
        with open_verified_replica(first, nodes):
            pass
        last.jetstream_options = {}
        last.start()
        cluster.wait_for_leader("amserve_0")
        with (
            pytest.raises(amserve.Unavailable, match="node n2 does not have"),
            open_verified_replica(first, nodes),
        ):
            pass
