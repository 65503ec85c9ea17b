"""When checkpoints and purges happen, and what a failed checkpoint leaves."""

import errno
import time

import pytest

import amserve
from amserve.engine import maintenance
from amserve.engine.embedded import EmbeddedEngine
from amserve.engine.maintenance import CheckpointPolicy
from amserve.storage import sqlite_log
from tests.support.kinds import CASES, KEY_DIM
from tests.support.vectors import generate_unit_rows
from tests.support.waiting import wait_until

MIB = 1 << 20


def store_entry(channel, entry_id, **kwargs):
    channel.store(generate_unit_rows(1, KEY_DIM, entry_id), ids=[entry_id], **kwargs)


def test_large_channel_is_rewritten_only_to_erase_data(tmp_path, monkeypatch):
    monkeypatch.setattr(maintenance, "_POLL_SECONDS", 0.001)
    engine = EmbeddedEngine(tmp_path, policy=CheckpointPolicy(seconds=0, log_bytes=MIB))
    with amserve.Database(engine) as db:
        channel = CASES["sparse"].create(db)
        channel.store(generate_unit_rows(20, KEY_DIM), payloads=[bytes(MIB)] * 20)
        channel.checkpoint()
        for entry_id in range(1, 6):
            store_entry(channel, entry_id, payloads=[bytes(MIB)])
            time.sleep(0.02)
        assert engine.get_channel("c").checkpoint_position == 2
        channel.delete(1)
        wait_until(lambda: engine.get_channel("c").checkpoint_position == 8)


def test_failed_checkpoints_keep_log_bytes(tmp_path, monkeypatch):
    def raise_eio(*_):
        raise OSError(errno.EIO, "Input/output error")

    engine = EmbeddedEngine(tmp_path)
    with amserve.Database(engine) as db:
        channel, log = CASES["sparse"].create(db), engine.get_channel("c").log
        with monkeypatch.context() as patch:
            patch.setattr(sqlite_log, "write_snapshot", raise_eio)
            for entry_id in range(7):
                store_entry(channel, entry_id, payloads=[bytes(1000)])
                with pytest.raises(amserve.Unavailable, match="Input/output error"):
                    channel.checkpoint()
        assert log.log_bytes > 7000
        channel.checkpoint()
        assert log.log_bytes == 0 and not list(tmp_path.glob("channels/*/log-*"))


def test_purges_continue_after_clock_steps_forward_and_back(monkeypatch):
    engine, real_time = EmbeddedEngine(), time.time
    with amserve.Database(engine) as db:
        channel, state = CASES["sparse"].create(db), engine.get_channel("c").state
        store_entry(channel, 0, ttl=60)
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: real_time() + 3600)
            wait_until(lambda: not state.table.entry_count)
        store_entry(channel, 1, ttl=0.001)
        wait_until(lambda: not state.table.entry_count)


def test_opening_removes_files_of_interrupted_operations(tmp_path):
    with amserve.open(tmp_path) as db:
        CASES["sparse"].create(db)
    (channel_directory,) = tmp_path.glob("channels/*")
    for directory in (tmp_path / "scratch", tmp_path / "channels", channel_directory):
        (directory / ".tmp1").write_text("deleted data")
        (directory / ".tmp2").mkdir()
        (directory / ".tmp2/snapshot").write_text("deleted data")
    with amserve.open(tmp_path):
        assert not list(tmp_path.rglob(".tmp*"))


@pytest.mark.parametrize("verb", ["drop", "restore"])
def test_removed_state_leaves_no_key_file_while_caller_holds_write_error(tmp_path, verb):
    key = generate_unit_rows(1, KEY_DIM)

    def is_key_on_disk():
        paths = (path for path in tmp_path.rglob("*") if path.is_file())
        return any(key.tobytes() in path.read_bytes() for path in paths)

    with amserve.open(tmp_path / "data") as db:
        channel = CASES["sparse"].create(db, capacity=1)
        channel.snapshot(snapshot := tmp_path / "empty")
        channel.store(key)
        with pytest.raises(amserve.CapacityExceeded) as held_error:
            store_entry(channel, 1)
        assert is_key_on_disk()
        if verb == "drop":
            db.drop("c")
        else:
            db.restore("c", snapshot, replace=True)
        assert held_error.value and not is_key_on_disk()
