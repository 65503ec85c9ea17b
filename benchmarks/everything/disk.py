"""Durable writes, snapshots and recovery, compared with plain file I/O of the same size."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import amserve
from amserve.engine.embedded import EmbeddedEngine
from amserve.engine.maintenance import CheckpointPolicy
from benchmarks.everything.measure import Measurement, RunConfig, time_mean
from benchmarks.everything.workloads import KEY_DIM, Dataset, Workload
from benchmarks.timing import time_once

_NO_CHECKPOINTS = CheckpointPolicy(1e9, 1e9, 1 << 60)
_SYNC_BASELINE = "in memory + fsync"


def write_and_sync(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def measure_snapshots(workload: Workload, config: RunConfig) -> Iterator[Measurement]:
    """Time snapshot and restore, per megabyte of snapshot, and a backup."""
    data, time_call = (
        workload.generate_dataset(config),
        partial(time_mean, min_seconds=config.min_seconds),
    )
    with tempfile.TemporaryDirectory() as directory, amserve.open() as db:
        snapshot, plain_file = Path(directory, "snapshot"), Path(directory, "baseline")
        channel = workload.create_channel(db)
        workload.populate_channel(channel, data, config)
        channel.recall(data.keys[0])
        seconds = snapshot_seconds = time_call(partial(channel.snapshot, snapshot))
        content = snapshot.read_bytes()
        megabytes = len(content) / 1e6
        baseline = "write and sync", time_call(partial(write_and_sync, plain_file, content))
        yield Measurement("snapshot, per MB", seconds, *baseline).divide_by(megabytes)
        seconds = time_call(lambda: db.restore("copy", snapshot, replace=True).recall(data.keys[0]))
        baseline = "read", time_call(plain_file.read_bytes)
        yield Measurement("restore and recall, per MB", seconds, *baseline).divide_by(megabytes)
        db.drop("copy")
        seconds = time_call(partial(db.backup, Path(directory, "backup")))
        yield Measurement("backup", seconds, "snapshot", snapshot_seconds)


def measure_log(workload: Workload, config: RunConfig) -> Iterator[Measurement]:
    """Time one-row writes to a durable channel, and their replay after a crash."""
    record_count = config.scale_count(100)
    data = Dataset(record_count)

    def time_writes(db: amserve.Database) -> float:
        channel = db.create("c", workload.kind, key_dim=KEY_DIM, **workload.options)
        write = channel.train if workload.train_rows else channel.store
        get_args = workload.get_train_args if workload.train_rows else workload.get_store_args
        return time_once(lambda: [write(**get_args(data, row)) for row in range(record_count)])

    with tempfile.TemporaryDirectory() as directory, amserve.open() as db:
        root, memory_seconds = Path(directory), time_writes(db)
        with amserve.Database(EmbeddedEngine(root / "data", policy=_NO_CHECKPOINTS)) as durable_db:
            seconds = time_writes(durable_db)
            shutil.copytree(root / "data", root / "crashed")
        sync_seconds = record_count * _time_append(root / "baseline", config)
        baseline = _SYNC_BASELINE, memory_seconds + sync_seconds
        yield Measurement("durable write", seconds, *baseline).divide_by(record_count)
        opened = []
        seconds = time_once(lambda: opened.append(amserve.open(root / "crashed")))
        with opened[0] as recovered_db:
            assert recovered_db["c"].info()["position"] == record_count + 1
        baseline = "in-memory writes", memory_seconds
        yield Measurement("recovery, per record", seconds, *baseline).divide_by(record_count)


def measure_bulk_store(workload: Workload, config: RunConfig) -> Iterator[Measurement]:
    """Time one large durable store, and a restart."""
    data, entry_count = workload.generate_dataset(config), workload.get_entry_count(config)

    def time_store(path: Path | None) -> float:
        with amserve.open(path) as db:
            channel = workload.create_channel(db)
            return time_once(partial(workload.populate_channel, channel, data, config))

    with tempfile.TemporaryDirectory() as directory:
        root, memory_seconds = Path(directory), time_store(None)
        write_file = partial(write_and_sync, root / "baseline", data.keys[:entry_count].tobytes())
        baseline = _SYNC_BASELINE, memory_seconds + time_once(write_file)
        seconds = time_store(root / "data")
        yield Measurement("store all, per row", seconds, *baseline).divide_by(entry_count)
        seconds = time_once(lambda: amserve.open(root / "data").close())
        baseline = "read", time_once(lambda: [p.read_bytes() for p in root.rglob("*.safetensors")])
        yield Measurement("open and close, per row", seconds, *baseline).divide_by(entry_count)


def _time_append(path: Path, config: RunConfig) -> float:
    """Return the mean seconds to append one key's bytes to `path` and fsync it."""
    with path.open("wb", buffering=0) as file:
        record, offsets = bytes(4 * KEY_DIM), itertools.count(0, 4 * KEY_DIM)

        def append_record() -> None:
            os.pwrite(file.fileno(), record, next(offsets))
            os.fsync(file.fileno())

        return time_mean(append_record, config.min_seconds)
