"""Replicas inside the test process, and direct access to their streams."""

from contextlib import closing, contextmanager

from amserve.client.sync import Database
from amserve.cluster.config import ClusterConfig
from amserve.cluster.connection import NatsConnection
from amserve.cluster.replica import Replica
from amserve.engine.embedded import EmbeddedEngine
from amserve.engine.engine import Engine


class ReplicaEngine(EmbeddedEngine):
    """The embedded backend on any log."""

    __init__ = Engine.__init__


@contextmanager
def open_replica(node, **settings):
    """Yield a database that is a replica on `node`, and its `Replica`."""
    replica = Replica(ClusterConfig(nats=node.url, **({"nats_allow_unsynced": True} | settings)))
    with Database(ReplicaEngine(replica)) as db:
        yield db, replica


def connect_to_nats(node):
    return closing(NatsConnection(ClusterConfig(nats=node.url)))


def read_stream(connection, stream):
    """Return the body of every message in `stream`."""
    bodies, sequence = [], 0
    while message := connection.run_request(
        connection.jetstream.get_next_message(stream, ">", sequence + 1)
    ):
        bodies.append(message.data)
        sequence = message.sequence
    return bodies
