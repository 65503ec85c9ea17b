"""Small, seeded runs of the tests in `python -m tests.stress`."""

import gc
import sys

import numpy as np
import pytest

import amserve
from tests.stress import (
    corruption,
    crash,
    disk_faults,
    full_disk,
    fuzz,
    large_data,
    lost_responses,
    memory,
    soak,
)
from tests.stress.fuzz_mutations import DataProvider, mutate_bytes
from tests.support.disk import can_mount_tmpfs, run_on_tmpfs, run_with_shim
from tests.support.vectors import generate_unit_rows
from tests.support.waiting import wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="requires /proc")


def test_sigkill_neither_loses_nor_duplicates_writes():
    metrics = crash.run_crash_test(kill_count=4)
    assert 0 < metrics["retried"] < metrics["writes"]


@linux_only
def test_acknowledged_writes_survive_power_loss():
    assert run_with_shim(disk_faults.run_power_loss_test, 24, True)["power losses"] == 24


@linux_only
def test_power_loss_test_detects_missing_sync():
    with pytest.raises(AssertionError, match="AssertionError: write acknowledged before sync"):
        run_with_shim(disk_faults.run_power_loss_test, 8, False)


@linux_only
def test_eio_causes_no_false_acknowledgement():
    metrics = run_with_shim(disk_faults.run_eio_test, 53, ["total", "elm-labels", "sparse-indexed"])
    assert metrics["failed writes"] and metrics["failed syncs"]


@linux_only
def test_full_disk_rejects_writes_serves_reads_and_recovers():
    assert run_with_shim(disk_faults.run_disk_full_test)["writes rejected with ENOSPC"]


@linux_only
def test_exhausted_disk_quota_is_recoverable():
    assert run_with_shim(full_disk.run_quota_test, 12 << 20)["entries stored"] > 10


def test_drop_during_a_compaction_frees_the_key_file_without_a_garbage_collection(tmp_path):
    gc.disable()
    try:
        with amserve.open(tmp_path) as db:
            channel = db.create("c", "sparse", key_dim=32)
            channel.store(generate_unit_rows(400, 32), ids=range(400))
            for entry_id in range(84):  # a fifth starts the compaction
                channel.delete(entry_id)
            db.drop("c")
            wait_until(lambda: not any(tmp_path.glob("scratch/*")), timeout=5)
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", ["embedded", "server"])
@pytest.mark.parametrize("filler", ["amserve", "another program"])
def test_full_file_system_is_recoverable(filler, mode):
    if not can_mount_tmpfs():
        pytest.skip("requires user namespaces")
    metrics = run_on_tmpfs(full_disk.run_file_system_test, 24 << 20, filler, mode)
    assert metrics["entries stored"] > 10


def test_corrupt_files_are_detected():
    metrics = corruption.run_corruption_test(iterations=60)
    assert all(metrics[f"{file}: detected"] for file in ("checkpoint", "log", "snapshot"))


def test_retry_after_lost_response_is_idempotent():
    assert lost_responses.run_retry_test(drop_count=50, restart_count=1)["responses dropped"] >= 50


# Mutated weights overflow float32.
@pytest.mark.filterwarnings("ignore:(overflow|invalid value):RuntimeWarning")
@pytest.mark.parametrize("name", fuzz.TARGET_CLASSES)
def test_malformed_input_raises_only_amserve_error(name):
    target, rng = fuzz.create_target(name), np.random.default_rng(0)
    seeds, accepted = target.generate_seeds(), 0
    for _ in range(300):
        seed = seeds[rng.integers(len(seeds))]
        accepted += target.try_input(mutate_bytes(seed, DataProvider(rng.bytes(32)), len(seed)))
    target.close()
    assert 0 < accepted < 300


@linux_only
def test_restore_over_full_quota_stays_within_documented_process_size():
    assert memory.measure_peak_fraction(memory.restore_over_itself, 256, "payloads") <= 1


def test_soak_workload_completes():
    assert soak.run_soak_test(seconds=0.5, step_rate=1000, pretrain_rows=1)["final RSS, MiB"] > 0


@linux_only
def test_snapshot_contains_prefix_of_concurrent_writes():
    assert large_data.run_snapshot_test(channel_bytes=8 << 20)["concurrent writes"]
