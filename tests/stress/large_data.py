"""Large channels and large requests, with default settings."""

import itertools
import tempfile
import time
from pathlib import Path

import numpy as np

import amserve
from benchmarks.timing import time_once
from tests.stress import Metrics
from tests.stress.sampling import MIB, collect_samples, get_peak_rss_mib, get_rss_mib
from tests.support.connections import run_restartable_server
from tests.support.vectors import generate_unit_rows

_KEY_DIM, _VALUE_DIM, _BATCH_SIZE = 128, 1024, 4096


def run_snapshot_test(channel_bytes: int) -> Metrics:
    """Snapshot and checkpoint a channel of `channel_bytes` under load, then kill and recover."""
    with (
        tempfile.TemporaryDirectory() as directory,
        run_restartable_server(Path(directory, "data")) as server,
        amserve.connect(server.address) as db,
        amserve.connect(server.address) as reader_db,
    ):
        channel = db.create("c", "sparse", key_dim=_KEY_DIM, value_dim=_VALUE_DIM)
        values, seeds = generate_unit_rows(_BATCH_SIZE, _VALUE_DIM), itertools.count()
        while (actual_bytes := channel.info()["bytes"]) < channel_bytes:
            channel.store(generate_unit_rows(_BATCH_SIZE, _KEY_DIM, next(seeds)), values)
        channel.checkpoint()
        cue, initial_count = generate_unit_rows(_BATCH_SIZE, _KEY_DIM)[0], channel.count()
        reader, snapshot = reader_db["c"], Path(directory, "snapshot")

        def store_entry() -> None:
            channel.store(generate_unit_rows(1, _KEY_DIM, next(seeds)), values[:1])

        # Writing 5 to clear_refs resets the peak RSS; see proc(5).
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
        with (
            collect_samples(lambda: time_once(store_entry), 0.002) as write_times,
            collect_samples(lambda: time_once(lambda: reader.recall(cue)), 0.002) as recall_times,
        ):
            snapshot_seconds = time_once(lambda: channel.snapshot(snapshot))
            checkpoint_seconds = time_once(channel.checkpoint)
            time.sleep(snapshot_seconds / 10)
        peak_bytes, idle_mib = get_peak_rss_mib(server.process.pid) * MIB, get_rss_mib(server)
        server.kill()
        recovery_seconds = time_once(server.start)
        recovery_peak_bytes = get_peak_rss_mib(server.process.pid) * MIB
        assert channel.count() == initial_count + len(write_times)
        assert np.array_equal(channel.recall(cue).values, values[0])
        restored = db.restore("c", snapshot, replace=True)
        assert initial_count < restored.count() <= initial_count + len(write_times)
    return {
        "entries": initial_count,
        "channel, MiB": actual_bytes / MIB,
        "idle RSS, MiB": idle_mib,
        "peak RSS / channel": peak_bytes / actual_bytes,
        "snapshot, s": snapshot_seconds,
        "checkpoint, s": checkpoint_seconds,
        "concurrent writes": len(write_times),
        "max write latency, s": max(write_times),
        "max recall latency, s": max(recall_times),
        "restart, s": recovery_seconds,
        "recovery peak RSS / channel": recovery_peak_bytes / actual_bytes,
    }


def check_snapshot_memory(channel_bytes: int) -> Metrics:
    """Run `run_snapshot_test` and assert the documented bound on peak memory."""
    metrics = run_snapshot_test(channel_bytes)
    assert metrics["peak RSS / channel"] <= 2.2, metrics
    return metrics


def run_large_request_test(batch_bytes: int) -> Metrics:
    """Store, snapshot, restore and recall `batch_bytes` of values, embedded and over gRPC."""
    row_count = batch_bytes // (4 * _VALUE_DIM)
    keys, metrics = generate_unit_rows(row_count, _KEY_DIM), {}
    values = np.random.default_rng(0).random((row_count, _VALUE_DIM), np.float32)
    with (
        tempfile.TemporaryDirectory() as directory,
        run_restartable_server(Path(directory, "server")) as server,
    ):
        for mode in ("embedded", "gRPC"):
            start_time, snapshot = time.perf_counter(), Path(directory, "snapshot")
            is_remote = mode == "gRPC"
            with amserve.connect(server.address) if is_remote else amserve.open(directory) as db:
                channel = db.create("c", "sparse", key_dim=_KEY_DIM, value_dim=_VALUE_DIM)
                ids = channel.store(keys, values)
                if is_remote:
                    server.kill()
                    server.start()
                channel.snapshot(snapshot)
                assert snapshot.stat().st_size > values.nbytes
                result = db.restore("c", snapshot, replace=True).recall(keys)
                assert result.ids == ids and np.array_equal(result.values, values)
                del result
            metrics[f"{mode}, s"] = time.perf_counter() - start_time
    return metrics
