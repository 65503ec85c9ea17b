"""A channel whose write is slow to apply delays only its own requests."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import amserve
from amserve.api import messages
from amserve.cluster import scheduler
from amserve.engine.channel import Channel
from tests.cluster.support import open_replica
from tests.support.cluster import NatsNode
from tests.support.vectors import generate_unit_rows
from tests.support.waiting import wait_until

KEYS = generate_unit_rows(40, 16)
MAX_STALENESS = 2


@pytest.fixture
def shard(tmp_path, monkeypatch):
    """Two replicas. On the second, replaying the channel "slow" blocks until `resume` is set."""

    def replay_when_resumed(channel, *arguments):
        if channel is blocked_channel:
            is_blocked.set()
            resume.wait()
        replay(channel, *arguments)

    replay, is_blocked, resume = Channel.replay, threading.Event(), threading.Event()
    with (
        NatsNode(tmp_path, "alone") as node,
        open_replica(node) as (writer, _),
        open_replica(node, max_staleness=MAX_STALENESS) as (reader, replica),
        ThreadPoolExecutor() as pool,
    ):
        slow, _ = (writer.create(name, kind="total", key_dim=16) for name in ("slow", "other"))
        assert reader.channels() == ["other", "slow"]
        blocked_channel = reader._backend.get_channel("slow")
        monkeypatch.setattr(Channel, "replay", replay_when_resumed)
        try:
            slow.store(KEYS[0], ids=0)
            assert is_blocked.wait(30)
            yield SimpleNamespace(
                writer=writer, reader=reader, replica=replica, slow=slow, resume=resume, pool=pool
            )
        finally:
            resume.set()


def count_entries(db, name, min_position=0):
    return db._backend.execute(messages.CountRequest(name, min_position=min_position)).count


def test_other_channels_and_readiness_outlast_slow_write(shard):
    reader, start_time = shard.reader, time.monotonic()
    wait_until(lambda: shard.replica._follower.synced_time > start_time + MAX_STALENESS)
    assert shard.replica.is_ready
    assert shard.replica.staleness > MAX_STALENESS
    reader["other"].store(KEYS[0], ids=0)
    (channel := shard.writer["other"]).store(KEYS[1], ids=1)
    assert count_entries(reader, "other", channel.position) == 2
    shard.writer.create("new", kind="total", key_dim=1)
    reader.drop("other")
    assert reader.channels() == ["new", "slow"]

    # The blocked channel is now too stale to read, even without a position.
    count = shard.pool.submit(count_entries, reader, "slow")
    with pytest.raises(TimeoutError):
        count.result(0.3)
    shard.resume.set()
    assert count.result() == 1


def test_reads_of_own_write_wait_and_hold_few_threads(shard):
    counts = [
        shard.pool.submit(count_entries, shard.reader, "slow", shard.slow.position)
        for _ in range(5)
    ]
    wait_until(lambda: sum(count.done() for count in counts) == 3)
    waiting = [count for count in counts if not count.done()]
    assert all(type(c.exception()) is amserve.Overloaded for c in counts if c not in waiting)
    shard.resume.set()
    assert [count.result() for count in waiting] == [1, 1]


@pytest.mark.parametrize("is_compacted", [False, True], ids=["kept", "compacted"])
def test_messages_beyond_queue_bound_are_fetched_again(shard, monkeypatch, is_compacted):
    monkeypatch.setattr(scheduler, "_MAX_QUEUED_BYTES", max_bytes := 50_000)
    slow, other = shard.slow, shard.writer["other"]
    for row in range(1, 40):
        slow.store(KEYS[row], ids=row, payloads=bytes([row]) * 10_000)
        if is_compacted and row == 30:
            slow.checkpoint()
    other.store(KEYS[0], payloads=bytes(max_bytes))
    assert count_entries(shard.reader, "other", other.position) == 1
    assert shard.replica._scheduler._queued_bytes <= max_bytes
    assert len(shard.replica._scheduler._queues["slow"].tasks) < 12
    shard.resume.set()
    wait_until(lambda: shard.reader._backend.get_channel("slow").state.position == slow.position)
    payloads = {entry.id: entry.payload for entry in shard.reader["slow"].scan()}
    assert payloads == {0: None} | {row: bytes([row]) * 10_000 for row in range(1, 40)}


def test_a_switch_does_not_overtake_the_writes_to_its_channel(shard):
    shard.writer.set_alias("live", "slow")
    assert shard.reader.list_aliases() == {"live": "slow"}
    count = shard.pool.submit(count_entries, shard.reader, "live")
    with pytest.raises(TimeoutError):
        count.result(0.2)
    shard.resume.set()
    assert count.result(30) == 1
