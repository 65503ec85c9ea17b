"""The data directory: its lock, checkpoints, recovery and forks."""

import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import pytest

import amserve
from amserve import CorruptData, Database, InvalidArgument, Unavailable
from amserve.engine.embedded import EmbeddedEngine
from amserve.engine.maintenance import CheckpointPolicy
from amserve.storage import snapshot, sqlite_log
from amserve.storage.disk_space import DiskSpace
from tests.support.kinds import CASES, KEY_DIM, select_cases
from tests.support.vectors import generate_unit_rows

TOTAL = CASES["total"]
SECRET = b"a payload that must not outlive its entry"


def store_entry(channel, entry_id, case=TOTAL, **kwargs):
    channel.store(
        generate_unit_rows(1, KEY_DIM, entry_id),
        **case.build_store_targets(1),
        ids=[entry_id],
        **kwargs,
    )


def is_on_disk(directory, data):
    return any(data in path.read_bytes() for path in directory.rglob("*") if path.is_file())


@pytest.fixture
def crash_image(tmp_path):
    """A crash image with an unreplayed log for the channel `c`, and an empty channel."""
    with amserve.open(tmp_path / "live") as db:
        channel = TOTAL.create(db)
        TOTAL.create(db, "other")
        for entry_id in range(3):
            store_entry(channel, entry_id)
        return shutil.copytree(tmp_path / "live", tmp_path / "crashed")


@contextmanager
def limit_free_descriptors(count):
    original_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + count, original_limits[1])
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, original_limits)


def test_full_disk_accepts_only_the_commands_that_add_no_data(tmp_path, monkeypatch):
    with amserve.open(tmp_path) as db:
        channel = db.create("c", "sparse", key_dim=KEY_DIM)
        metadata = [{"n": row} for row in range(6)]
        channel.store(generate_unit_rows(6, KEY_DIM), ids=range(6), metadata=metadata, scope="a")
        monkeypatch.setattr(DiskSpace, "_get_available_bytes", lambda _: 100_000)
        with pytest.raises(Unavailable, match="the disk is full"):
            channel.update(0, payloads=b"more", scope="a")
        assert channel.update([0], payloads=[None], metadata=[None], ttl=60, scope="a") == 1
        assert channel.delete(where={"n": 1}, scope="a") == 1
        channel.configure(max_entries=3)
        assert channel.drop_scope("a") == 3


def test_data_directory_lock_is_exclusive(tmp_path):
    db = amserve.open(tmp_path)
    store_entry(TOTAL.create(db), 0)
    with pytest.raises(Unavailable, match="locked: this process already has it open"):
        amserve.open(tmp_path)
    command = [sys.executable, "-c", "import amserve, sys; amserve.open(sys.argv[1])", tmp_path]
    assert b"locked: another process" in subprocess.run(command, capture_output=True).stderr
    db.close()
    with amserve.open(tmp_path) as db:
        assert db["c"].count() == 1


def test_channel_names_are_not_used_as_paths(tmp_path):
    names = ["../x", "/", "A", "a", ".", "?mode=ro", "é" * 255]
    with amserve.open(tmp_path / "a b?#%41") as db:
        for name in names:
            store_entry(TOTAL.create(db, name), 0)
        assert len(list(tmp_path.glob("*/channels/*/log-*.sqlite"))) == len(names)
    with amserve.open(tmp_path / "a b?#%41") as db:
        assert db.channels() == sorted(names)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("limit", ["seconds", "replay_seconds", "log_bytes"])
def test_background_checkpoint_truncates_log(tmp_path, limit):
    with Database(EmbeddedEngine(tmp_path, policy=CheckpointPolicy(**{limit: 1e-9}))) as db:
        channel = TOTAL.create(db)
        for _ in range(3):
            store_entry(channel, 0, payloads=[bytes(1 << 20)])
        if limit == "log_bytes":  # a checkpoint between those writes leaves too short a log
            while list(tmp_path.glob("channels/*/log-*")):
                store_entry(channel, 0, payloads=[bytes(1 << 20)])
                time.sleep(0.3)
        while list(tmp_path.glob("channels/*/log-*")):
            time.sleep(0.01)
        copy = shutil.copytree(tmp_path / "channels", tmp_path / "copy/channels")
    with amserve.open(copy.parent) as db:
        assert db["c"].count() == 1


def test_checkpoint_does_not_block_recalls_or_writes(tmp_path, monkeypatch):
    write_started, resume = threading.Event(), threading.Event()

    def write_snapshot_slowly(*arguments):
        write_started.set()
        resume.wait(30)
        snapshot.write_snapshot(*arguments)

    with amserve.open(tmp_path / "live") as db, ThreadPoolExecutor(1) as pool:
        channel = TOTAL.create(db)
        store_entry(channel, 0)
        monkeypatch.setattr(sqlite_log, "write_snapshot", write_snapshot_slowly)
        checkpoint = pool.submit(channel.checkpoint)
        write_started.wait(30)
        store_entry(channel, 1)
        assert (
            channel.recall(generate_unit_rows(1, KEY_DIM, 1)).ids == [1] and not checkpoint.done()
        )
        resume.set()
        checkpoint.result()
        shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    with amserve.open(tmp_path / "crashed") as db:
        assert db["c"].count() == 2


@pytest.mark.parametrize("name", select_cases("store"))
def test_checkpoint_erases_removed_entries(tmp_path, name):
    case = CASES[name]
    with amserve.open(tmp_path) as db:
        channel = case.create(db)
        store_entry(channel, 0, case, payloads=[SECRET])
        channel.checkpoint()
        store_entry(channel, 1, case, payloads=[SECRET])
        assert is_on_disk(tmp_path, SECRET)
        channel.delete(0)
        store_entry(channel, 1, case)
        if case.supports("ttl"):
            store_entry(channel, 2, case, payloads=[SECRET], ttl=1e-6)
        channel.checkpoint()
        assert not is_on_disk(tmp_path, SECRET)
        assert not is_on_disk(tmp_path, generate_unit_rows(1, KEY_DIM, 0).tobytes())
        store_entry(channel, 3, case, payloads=[SECRET])
        db.drop("c")
        assert not is_on_disk(tmp_path, SECRET)


def test_recovery_removes_checkpointed_segments(crash_image):
    logs = {path: path.read_bytes() for path in crash_image.glob("channels/*/log-*")}
    amserve.open(crash_image).close()
    for path, data in logs.items():
        path.write_bytes(data)
    with amserve.open(crash_image) as db:
        assert db["c"].count() == 3 and not list(crash_image.glob("channels/*/log-*"))


def test_damaged_channel_is_preserved_until_restored(crash_image, tmp_path):
    (wal,) = crash_image.glob("channels/*/*-wal")
    wal.write_bytes(damaged := wal.read_bytes()[:-1])
    with amserve.open(crash_image) as db:
        assert db.channels() == ["c", "other"] and wal.read_bytes() == damaged
        for operation in (lambda: db["c"], lambda: TOTAL.create(db, exist_ok=True)):
            with pytest.raises(CorruptData, match="4 was acknowledged"):
                operation()
        db["other"].snapshot(tmp_path / "snapshot")
        store_entry(db.restore("c", tmp_path / "snapshot", replace=True), 0)
    with amserve.open(crash_image) as db:
        assert db["c"].count() == 1


def test_truncated_log_without_head_file_recovers_its_prefix(crash_image):
    (wal,) = crash_image.glob("channels/*/*-wal")
    wal.write_bytes(wal.read_bytes()[:-1])
    wal.with_name("head").unlink()
    with amserve.open(crash_image) as db:
        assert db["c"].count() == 2


def test_transient_read_error_is_retried(crash_image, monkeypatch):
    def raise_emfile(path):
        raise OSError(24, os.strerror(24))

    with monkeypatch.context() as patch:
        patch.setattr(sqlite_log, "open_snapshot", raise_emfile)
        db = amserve.open(crash_image)
        with pytest.raises(Unavailable, match="Too many open files"):
            db["c"]
    with db:
        assert db["c"].count() == 3


def test_snapshot_follows_symlink_and_rejects_fifo(tmp_path):
    channel = TOTAL.create(amserve.open())
    (tmp_path / "link").symlink_to("target")
    channel.snapshot(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").is_file()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InvalidArgument, match="pipe"):
        channel.snapshot(tmp_path / "pipe")


def test_restore_rejects_newer_format_version(crash_image, tmp_path, monkeypatch):
    with amserve.open(crash_image) as db:
        with monkeypatch.context() as patch:
            patch.setattr(snapshot, "FORMAT_VERSION", "3")
            db["c"].snapshot(tmp_path / "snapshot")
        with pytest.raises(InvalidArgument, match=r"format 3 .* newer amserve"):
            db.restore("new", tmp_path / "snapshot")


def test_fatal_record_causes_no_crash_loop(crash_image, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "from amserve.engine.channel import Channel\n"
        "Channel.replay = lambda *_: os.kill(os.getpid(), 9)\n"
    )
    script = "import amserve, sys; db = amserve.open(sys.argv[1]); print(db['other'].count())"
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    command, env = [sys.executable, "-c", script, crash_image], os.environ | {"PYTHONPATH": path}
    runs = [subprocess.run(command, env=env, capture_output=True, text=True) for _ in range(3)]
    assert [run.returncode for run in runs] == [-9, -9, 0]
    assert runs[-1].stdout == "0\n" and "signal 9" in runs[-1].stderr
    with amserve.open(crash_image) as db:
        assert db["c"].count() == 3 and not list(crash_image.glob("channels/*/recovering"))


def test_open_logs_stay_within_descriptor_limit(tmp_path):
    # Logs get a share of the whole limit, so it must exceed what earlier tests left open.
    free_count = max(100, psutil.Process().num_fds())
    channel_count = free_count * 3 // 5  # each open log takes more than one descriptor
    with limit_free_descriptors(free_count), closing(amserve.open(tmp_path / "live")) as db:
        channels = [TOTAL.create(db, str(index)) for index in range(channel_count)]
        for entry_id in range(2):
            for channel in channels:
                store_entry(channel, entry_id)
        with amserve.open(shutil.copytree(tmp_path / "live", tmp_path / "crashed")) as reopened:
            assert [reopened[name].count() for name in reopened] == [2] * channel_count


def run_in_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_cannot_use_data_directory(tmp_path):
    def check_child():
        for operation in (
            lambda: store_entry(channel, 9),
            channel.count,
            channel.checkpoint,
            db.channels,
        ):
            with pytest.raises(Unavailable, match="forked"):
                operation()
        db.close()
        with pytest.raises(Unavailable, match="locked"):
            amserve.open(tmp_path / "live")

    with amserve.open(tmp_path / "live") as db:
        channel = TOTAL.create(db)
        store_entry(channel, 0)
        run_in_fork(check_child)
        store_entry(channel, 1)
        shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    with amserve.open(tmp_path / "crashed") as db:
        assert db["c"].count() == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_keeps_copy_of_in_memory_database():
    def check_child():
        store_entry(channel, 1)
        assert channel.recall(generate_unit_rows(1, KEY_DIM, 0)).ids == [0] and channel.count() == 2

    channel = TOTAL.create(amserve.open())
    store_entry(channel, 0)
    run_in_fork(check_child)
    assert channel.count() == 1


def test_a_backup_is_not_opened_as_an_empty_database(tmp_path):
    with amserve.open() as db:
        db.create("c", "sparse", key_dim=2)
        db.backup(tmp_path)
    with pytest.raises(amserve.InvalidArgument, match="is a backup"):
        amserve.open(tmp_path)
    assert not (tmp_path / "channels").exists()
