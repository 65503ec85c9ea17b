"""A shard's streams on one NATS server."""

from contextlib import closing

import pytest
from nats.js.api import StorageType

from amserve import InvalidArgument
from amserve.cluster import blobs
from amserve.cluster.config import ClusterConfig
from amserve.cluster.connection import NatsConnection
from amserve.cluster.reserve import RequiredTiers
from amserve.cluster.shard import Shard
from tests.support.cluster import NatsNode


@pytest.fixture
def connection(tmp_path):
    with NatsNode(tmp_path, "alone") as node:
        config = ClusterConfig(nats=node.url)
        with closing(NatsConnection(config)) as connection:
            yield connection


def test_shard_count_check_paginates_stream_list(connection):
    Shard(connection, ClusterConfig(nats=""))
    for index in range(260):
        connection.run_request(
            connection.jetstream.add_stream(name=f"A{index}", storage=StorageType.MEMORY)
        )
    with pytest.raises(InvalidArgument, match="number of shards is fixed"):
        Shard(connection, ClusterConfig(nats="", shard=1, shards=2))


def test_orphan_chunks_are_removed_once_upload_stalls(connection, monkeypatch):
    def collect_and_count_chunks():
        store.remove_orphan_chunks()
        info = connection.run_request(connection.jetstream.stream_info("OBJ_amserve_0", subject))
        return sum((info.state.subjects or {}).values())

    store, subject = Shard(connection, ClusterConfig(nats="")).blobs, "$O.amserve_0.C.died"
    connection.run_request(connection.jetstream.publish(subject, b"chunk"))
    assert (collect_and_count_chunks(), collect_and_count_chunks()) == (1, 1)
    monkeypatch.setattr(blobs, "ORPHAN_TIMEOUT_SECONDS", 0)
    store.upload_buffers("whole", [b"kept"], 4, RequiredTiers.GROW)
    connection.run_request(connection.jetstream.publish(subject, b"chunk"))
    assert (collect_and_count_chunks(), collect_and_count_chunks()) == (2, 0)
    assert store.download_bytes("whole") == b"kept"
