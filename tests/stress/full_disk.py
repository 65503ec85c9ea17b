"""Recovery from a full disk with amserve's own commands, across a restart."""

import itertools
import logging
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import amserve
from tests.stress import Metrics
from tests.support.disk import (
    SimulatedDisk,
    can_mount_tmpfs,
    count_file_bytes,
    run_on_tmpfs,
    run_with_shim,
)
from tests.support.server import Server
from tests.support.vectors import generate_unit_rows

_KEY_DIM, _PAYLOAD_BYTES = 32, 100_000


def run_full_disk_tests(disk_bytes: int) -> Metrics:
    """Run every test of this module. The tmpfs tests need user namespaces."""
    results = {"quota": run_with_shim(run_quota_test, 32 << 20)}
    if can_mount_tmpfs():
        results["tmpfs"] = run_on_tmpfs(run_file_system_test, disk_bytes, "amserve", "server")
    return {
        f"{name}: {metric}": value
        for name, metrics in results.items()
        for metric, value in metrics.items()
    }


def run_quota_test(capacity_bytes: int) -> Metrics:
    """Exhaust a quota that statvfs does not report. Call it through `run_with_shim`."""
    with tempfile.TemporaryDirectory() as directory, SimulatedDisk(Path(directory)) as disk:
        disk.capacity_bytes, disk.ignores_syncs = capacity_bytes, True
        return _check_recovery(disk.directory / "data", "embedded", lambda: None)


def run_file_system_test(directory: str, filler: str, mode: str) -> Metrics:
    """Fill the file system of `directory`. Call it through `run_on_tmpfs`.

    Args:
        directory: The mount point.
        filler: "amserve", or "another program" that takes every free byte after a few writes.
        mode: "embedded" or "server".
    """

    def fill_file_system() -> None:
        with suppress(OSError), Path(directory, "filler").open("ab", buffering=0) as file:
            while filler != "amserve":
                file.write(bytes(4096))

    metrics = _check_recovery(Path(directory, "data"), mode, fill_file_system)
    stored_bytes = metrics["entries stored"] * _PAYLOAD_BYTES
    return metrics | {"payloads / disk": stored_bytes / shutil.disk_usage(directory).total}


def _check_recovery(path: Path, mode: str, fill_disk: Callable[[], None]) -> Metrics:
    logging.disable()
    with _open_database(path, mode) as db:
        channel = db.create("c", "sparse", key_dim=_KEY_DIM)
        _store_entry(db.create("other", "sparse", key_dim=_KEY_DIM), 0)
        with pytest.raises(amserve.Unavailable, match=r"disk is full"):
            for entry_count in itertools.count():
                if entry_count == 40:
                    fill_disk()
                _store_entry(channel, entry_count)
        _check_entries(channel, range(entry_count))
        assert channel.delete(0) == 1
    fill_disk()
    with _open_database(path, mode) as db:
        _check_entries(channel := db["c"], range(1, entry_count))
        full_bytes = count_file_bytes(path / "channels")  # the reserve file comes and goes
        for entry_id in range(1, entry_count // 2):
            assert channel.delete(entry_id) == 1
        channel.checkpoint()
        assert count_file_bytes(path / "channels") < 0.75 * full_bytes
        _store_entry(channel, entry_count)
        _check_entries(channel, range(entry_count // 2, entry_count + 1))
        fill_disk()
        db.drop("c")
        deadline = time.monotonic() + 5  # a server thread may still be releasing the channel
        while len(key_files := list(path.glob("scratch/*"))) > 1:  # one belongs to "other"
            assert time.monotonic() < deadline, key_files
            time.sleep(0.01)
        _store_entry(db["other"], 1)
    return {"entries stored": entry_count}


@contextmanager
def _open_database(path: Path, mode: str) -> Iterator[amserve.Database]:
    """Yield a database. A server is killed afterwards, so it writes no final checkpoint."""
    if mode == "embedded":
        with amserve.open(path) as db:
            yield db
    else:
        with Server(path) as server, amserve.connect(server.address, retry_for=0) as db:
            yield db


def _build_payload(entry_id: int) -> bytes:
    return entry_id.to_bytes(4) * (_PAYLOAD_BYTES // 4)


def _store_entry(channel: amserve.Channel, entry_id: int) -> None:
    key = generate_unit_rows(1, _KEY_DIM, entry_id)
    channel.store(key, ids=[entry_id], payloads=[_build_payload(entry_id)])


def _check_entries(channel: amserve.Channel, entry_ids: range) -> None:
    """Assert that a recall works, and that a snapshot holds exactly the entries `entry_ids`."""
    assert channel.recall(generate_unit_rows(1, _KEY_DIM, entry_ids[-1])).ids == [entry_ids[-1]]
    with tempfile.TemporaryDirectory() as directory, amserve.open() as db:
        channel.snapshot(snapshot := Path(directory, "snapshot"))
        payloads = {entry.id: entry.payload for entry in db.restore("c", snapshot).scan()}
    assert payloads == {entry_id: _build_payload(entry_id) for entry_id in entry_ids}
