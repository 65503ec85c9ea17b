"""What remains in JetStream after deletes, drops and interrupted uploads."""

import time

import msgspec
import pytest

import amserve
from amserve.cluster import blobs
from amserve.cluster.message import MessageHeader
from amserve.cluster.shard import Shard
from amserve.storage.data_directory import hash_channel_name
from tests.cluster.support import connect_to_nats, open_replica, read_stream
from tests.support.cluster import NatsNode
from tests.support.vectors import generate_unit_rows

KEYS = generate_unit_rows(3, 16)
SECRET_FIELDS = {"ids": "secret id", "labels": "secret label", "scope": "secret scope"}


@pytest.fixture
def node(tmp_path):
    with NatsNode(tmp_path, "alone") as node:
        yield node


def find_secrets(node):
    with connect_to_nats(node) as connection:
        streams = ("amserve_0", "OBJ_amserve_0")
        data = b"".join(body for stream in streams for body in read_stream(connection, stream))
    secrets = [text.encode() for text in (*SECRET_FIELDS.values(), "secret payload")]
    return [secret for secret in (*secrets, KEYS[1].tobytes()) if secret in data]


def store_secret_entry(db, payload_bytes=100, **options):
    channel = db.create("c", kind="sparse", key_dim=16)
    channel.store(KEYS[0], ids="kept")
    payload = b"secret payload".ljust(payload_bytes)
    channel.store(KEYS[1], payloads=payload, **SECRET_FIELDS, **options)
    return channel


@pytest.mark.parametrize("payload_bytes", [100, 2**20], ids=["inline", "blob"])
@pytest.mark.parametrize("is_checkpointed", [False, True], ids=["in-log", "in-checkpoint"])
def test_checkpoint_erases_deleted_entry(node, payload_bytes, is_checkpointed):
    with open_replica(node) as (db, _):
        channel = store_secret_entry(db, payload_bytes)
        assert len(find_secrets(node)) == 5
        if is_checkpointed:
            channel.checkpoint()
        channel.delete(SECRET_FIELDS["ids"], scope=SECRET_FIELDS["scope"])
        channel.checkpoint()
        assert find_secrets(node) == []
        channel.store(KEYS[2], ids="later")
    with open_replica(node) as (db, _):
        assert sorted(entry.id for entry in db["c"].scan()) == ["kept", "later"]


def test_checkpoint_erases_expired_entry(node):
    with open_replica(node) as (db, _):
        channel = store_secret_entry(db, ttl=0.01)
        time.sleep(0.02)
        channel.checkpoint()
        assert find_secrets(node) == []


def test_drop_erases_channel(node):
    with open_replica(node) as (db, _):
        store_secret_entry(db, 2**20).checkpoint()
        db.drop("c")
        assert find_secrets(node) == []


def test_other_replica_trims_checkpoint_whose_publisher_failed(node, monkeypatch):
    def fail_to_trim(name):
        raise amserve.CutOff("injected")

    with open_replica(node) as (db, replica):
        channel = store_secret_entry(db)
        channel.delete(SECRET_FIELDS["ids"], scope=SECRET_FIELDS["scope"])
        monkeypatch.setattr(replica._applier._compactor, "trim_log", fail_to_trim)
        with pytest.raises(amserve.CutOff, match="injected"):
            channel.checkpoint()
    assert find_secrets(node)
    with open_replica(node):
        assert find_secrets(node) == []


def test_checkpoint_covers_void_message_before_its_successor(node):
    with open_replica(node) as (db, replica):
        channel = store_secret_entry(db)
        shard, after = replica._shard, replica._applier.get_last_sequence("c")
        channel.delete(SECRET_FIELDS["ids"], scope=SECRET_FIELDS["scope"])
        # The loser of a race with that delete, as some NATS versions store it.
        void_message = msgspec.json.encode(MessageHeader("record", "c", after)) + b"\nsecret id"
        subject = shard.get_subject("log", hash_channel_name("c"))
        shard._run_request(shard._jetstream.publish(subject, void_message))
        channel.checkpoint()
        assert find_secrets(node) == []
        channel.store(KEYS[2], ids="later")
    with open_replica(node) as (db, _):
        assert sorted(entry.id for entry in db["c"].scan()) == ["kept", "later"]


def test_blob_of_unpublished_create_is_removed_after_timeout(node, monkeypatch):
    def fail_to_publish(*_):
        raise amserve.CutOff("injected")

    with open_replica(node) as (db, replica):
        db.create("in checkpoint", kind="total", key_dim=2)
        compactor, store = replica._applier._compactor, replica._shard.blobs
        with monkeypatch.context() as patch:
            patch.setattr(Shard, "publish_checkpoint", fail_to_publish)
            db.create("in log", kind="total", key_dim=2)
            live_blobs = set(store.list_names())
            patch.setattr(Shard, "publish_message", fail_to_publish)
            with pytest.raises(amserve.CutOff, match="injected"):
                db.create("orphan", kind="total", key_dim=2)
        compactor.remove_orphans()
        assert set(store.list_names()) > live_blobs
        monkeypatch.setattr(blobs, "ORPHAN_TIMEOUT_SECONDS", 0)
        compactor.remove_orphans()
        assert set(store.list_names()) == live_blobs
        with connect_to_nats(node) as connection:  # one chunk and the metadata of each
            assert len(read_stream(connection, "OBJ_amserve_0")) == 2 * len(live_blobs)
    with open_replica(node) as (db, _):
        assert [db[name].count() for name in db.channels()] == [0, 0]
