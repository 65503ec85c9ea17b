"""Scaling with entry count and dimension, on random keys.

`python -m benchmarks.sparse.scaling [REPORT...]` runs the named reports, or all of them.
"""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import amserve
from amserve.arrays import Floats
from benchmarks.sparse.common import (
    Dataset,
    build_channel,
    generate_dataset,
    measure_channel,
    store_keys,
)
from benchmarks.sparse.peers import build_hnsw, interpolate_latency
from benchmarks.timing import print_table
from tests.support.vectors import normalise_rows


def report_entry_counts() -> None:
    rows = []
    for entry_count in (100, 1000, 10_000, 100_000, 1_000_000):
        dataset = generate_dataset(entry_count, 384)
        channel, insert_us = build_channel(dataset.keys)
        result = measure_channel(channel, dataset)
        recall = f"{result.recall:.3f}"
        rows.append([f"{entry_count:,}", insert_us, recall, result.batched_us, result.single_us])
    header = ["Entries", "Insert, µs", "Recall", "Batched, µs", "Single, µs"]
    print_table("384 dimensions, cues at cosine 0.8", header, rows)


def generate_low_rank_dataset(key_count: int, dim: int, rank: int) -> Dataset:
    """Return keys near a subspace of dimension `rank`, and cues with isotropic noise."""
    rng, isotropic = np.random.default_rng(1), generate_dataset(key_count, dim)
    basis = rng.standard_normal((rank, dim), np.float32)
    low_rank = normalise_rows(rng.standard_normal((key_count, rank), np.float32) @ basis)
    keys = normalise_rows(low_rank + isotropic.keys / 20)
    noise = normalise_rows(rng.standard_normal(isotropic.cues.shape))
    return Dataset(keys, normalise_rows(keys[isotropic.targets] + noise / 2), isotropic.targets)


def report_dimensions() -> None:
    key_count, rows = 20_000, []
    datasets = {f"{dim:,}": generate_dataset(key_count, dim) for dim in (64, 768, 1536)}
    datasets["768, rank 16"] = generate_low_rank_dataset(key_count, 768, 16)
    for name, dataset in datasets.items():
        channel, insert_us = build_channel(dataset.keys)
        result, hnsw, curve = measure_channel(channel, dataset), build_hnsw(dataset.keys), []
        subset = Dataset(dataset.keys, dataset.cues[:300], dataset.targets[:300])
        for point in hnsw.measure_curve(subset):
            curve.append(point)
            if point.recall >= result.recall:
                break
        hnsw_us = interpolate_latency(curve, min(result.recall, curve[-1].recall), "batched_us")
        hnsw_cells = hnsw.insert_us, f"{curve[-1].recall:.3f}", hnsw_us
        rows.append([name, insert_us, f"{result.recall:.3f}", result.batched_us, *hnsw_cells])
    header = ["Dimensions", "Insert, µs", "Recall", "Batched, µs"]
    print_table(f"{key_count:,} keys", header + [f"HNSW: {name}" for name in header[1:]], rows)


def report_tail_latency() -> None:
    """Recall continuously in one thread while another stores a million keys."""
    dataset = generate_dataset(1_000_000, 384)
    channel = build_channel(dataset.keys[:1])[0]
    latencies: list[float] = []
    stop_event = threading.Event()

    def run_recalls() -> None:
        while not stop_event.is_set():
            start_time = time.perf_counter()
            channel.recall(dataset.cues[len(latencies) % len(dataset.cues)], min_score=-1)
            latencies.append(time.perf_counter() - start_time)

    reader = threading.Thread(target=run_recalls)
    reader.start()
    try:
        store_keys(channel, dataset.keys)
    finally:
        stop_event.set()
        reader.join()
    row = [len(latencies), *(1e3 * np.quantile(latencies, [0.5, 0.999, 1]))]
    header = ["Recalls", "Median, ms", "p99.9, ms", "Maximum, ms"]
    print_table("Recalls during growth to 1,000,000", header, [row])


def generate_keys(key_count: int) -> Floats:
    return np.random.default_rng(0).standard_normal((key_count, 384), np.float32)


def time_stores(channel: Any, keys: Floats, batch_size: int) -> list[object]:
    """Store `keys` in batches. Return the table cells that describe the times of those writes."""
    seconds = np.zeros(len(keys) // batch_size)
    for index in range(len(seconds)):
        rows = range(index * batch_size, (index + 1) * batch_size)
        start_time = time.perf_counter()
        channel.store(keys[rows.start : rows.stop], ids=rows)
        seconds[index] = time.perf_counter() - start_time
    median, maximum = float(np.median(seconds)), float(seconds.max())
    slow_count = f"{np.count_nonzero(seconds > 50 * median):,} of {len(seconds):,}"
    row_us = 1e6 * float(seconds.mean()) / batch_size
    return [batch_size, row_us, f"{1e3 * median:.3f}", 1e3 * maximum, maximum / median, slow_count]


def report_pauses(options: argparse.Namespace) -> None:
    """Time every write, while a channel grows and while it evicts at a quarter of that size."""
    keys, rows = generate_keys(options.entries), []
    workloads = {"growth": {}, "eviction": {"max_entries": options.entries // 4}}
    for name in options.workloads:
        for batch_size in options.batch_sizes:
            with (
                tempfile.TemporaryDirectory(dir=options.directory) as directory,
                amserve.open(directory if options.durable else None) as db,
            ):
                channel = db.create("bench", "sparse", key_dim=keys.shape[1], **workloads[name])
                rows.append([name, *time_stores(channel, keys, batch_size)])
    header = ["Workload", "Batch", "Row, µs", "Median, ms", "Maximum, ms", "Ratio", "Over 50×"]
    print_table(f"Writes of {options.entries:,} keys", header, rows)


def evict_page_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report_restart(options: argparse.Namespace) -> None:
    """Compare opening a checkpointed directory, up to a first answer, with reading its files."""
    keys, buffer = generate_keys(options.entries), bytearray(4 << 20)
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        with amserve.open(directory) as db:
            channel = db.create("bench", "sparse", key_dim=keys.shape[1])
            time_stores(channel, keys, options.entries // 10)
            channel.checkpoint()
        paths = [path for path in Path(directory).rglob("*") if path.is_file()]
        megabytes = sum(path.stat().st_size for path in paths) / 1e6
        evict_page_cache(paths)
        start_time = time.perf_counter()
        for path in paths:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
        read_seconds = time.perf_counter() - start_time
        evict_page_cache(paths)
        start_time = time.perf_counter()
        with amserve.open(directory) as db:
            found_id = db["bench"].recall(keys[7]).ids
            restart_seconds = time.perf_counter() - start_time
    if found_id != 7:
        raise RuntimeError(f"key 7 recalled {found_id!r} after the restart")
    row = [megabytes, read_seconds, restart_seconds, restart_seconds / read_seconds]
    header = ["Files, MB", "Cold read, s", "Cold restart, s", "Ratio"]
    print_table(f"Restart with {options.entries:,} entries", header, [row])


def main() -> None:
    options = argparse.Namespace()
    reports: dict[str, Callable[[], None]] = {
        "entries": report_entry_counts,
        "dimensions": report_dimensions,
        "recalls": report_tail_latency,
        "pauses": lambda: report_pauses(options),
        "restart": lambda: report_restart(options),
    }
    workloads = ["growth", "eviction"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", choices=reports)
    parser.add_argument("--entries", type=int, default=1_000_000, help="for pauses and restart")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1000, 100, 1])
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--durable", action="store_true", help="time pauses with a data directory")
    parser.add_argument("--directory", default=".", help="a disk directory for temporary databases")
    parser.parse_args(namespace=options)
    for name in options.reports or reports:
        reports[name]()


if __name__ == "__main__":
    main()
