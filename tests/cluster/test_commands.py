"""Filters, commands and evictions reach every replica."""

import pytest

from tests.cluster.support import open_replica
from tests.support.cluster import NatsNode
from tests.support.vectors import generate_unit_rows

pytestmark = pytest.mark.xdist_group("cluster")

KEYS = generate_unit_rows(8, 16)


def describe_channel(db):
    db.channels()  # waits for the log
    db["c"].checkpoint()
    entries = db["c"].scan(all_scopes=True, where={"n": {"$gte": 0}})
    fields = [
        (item.scope, item.id, item.payload, item.metadata, item.created_at) for item in entries
    ]
    return fields, db["c"].list_scopes(), db["c"].info()["options"], db["c"].info()["min_score"]


def test_replicas_follow_commands_and_the_writer_s_evictions(tmp_path):
    with NatsNode(tmp_path, "alone") as node, open_replica(node) as (writer, _):
        with open_replica(node) as (follower, _):
            channel = writer.create("c", "sparse", key_dim=16, eviction="lru")
            metadata = [{"n": row} for row in range(6)]
            for scope in ("a", "b", "c"):
                channel.store(KEYS[:6], ids=range(6), metadata=metadata, scope=scope)
            channel.get([0, 1], scope="a")
            channel.configure(max_entries=3, scope="a")
            channel.store(KEYS[7], ids=7, metadata={"n": 7}, scope="a")
            assert follower["c"].update(7, payloads=b"new", scope="a") == 1
            assert channel.delete(where={"n": {"$gt": 1}}, scope="b") == 4
            assert follower["c"].drop_scope("c") == 6
            channel.configure(min_score=0.5)
            expected = describe_channel(follower)
            assert sorted(fields[:2] for fields in expected[0]) == [
                *(("a", entry_id) for entry_id in (0, 1, 7)),
                *(("b", entry_id) for entry_id in (0, 1)),
            ]
            assert describe_channel(writer) == expected
        with open_replica(node) as (restarted, _):  # loads the checkpoint
            assert describe_channel(restarted) == expected
            restarted["c"].store(KEYS[6], ids=6, scope="a")
            assert restarted["c"].count(scope="a") == 3
