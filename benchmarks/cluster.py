"""Write performance of a cluster and a single server, and replica startup. Needs `nats-server`."""

import statistics
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import amserve
from benchmarks.timing import call_in_threads, print_table, time_once
from tests.support.cluster import Cluster
from tests.support.server import Server

ENTRY_COUNT, KEY_DIM, SERIAL_COUNT, BATCH_SIZE, THREAD_COUNT = 100_000, 384, 1000, 1000, 64


def measure_stores(db: amserve.Database) -> tuple[float, float, float, float]:
    """Return p50 and p99 in µs of serial stores, and rows/s of concurrent and batched stores."""
    store = db.create("c", kind="sparse", key_dim=KEY_DIM).store
    keys = np.random.default_rng(0).standard_normal((ENTRY_COUNT, KEY_DIM), np.float32)
    serial, concurrent, batched = np.split(keys, [SERIAL_COUNT, 10 * SERIAL_COUNT])
    latencies = [time_once(partial(store, key)) * 1e6 for key in serial]
    concurrent_seconds = time_once(partial(call_in_threads, store, concurrent, THREAD_COUNT))
    batches = np.split(batched, len(batched) // BATCH_SIZE)
    batched_seconds = time_once(lambda: list(map(store, batches)))
    p50, p99 = statistics.median(latencies), statistics.quantiles(latencies, n=100)[-1]
    return p50, p99, len(concurrent) / concurrent_seconds, len(batched) / batched_seconds


def main() -> None:
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="."))).resolve()
        with Server(root / "single") as server, amserve.connect(server.address) as db:
            rows = [("Single server", *measure_stores(db))]
        cluster = stack.enter_context(Cluster(root, shards=1, use_relays=False))
        db = stack.enter_context(amserve.connect(cluster.addresses))
        rows.append(("Two replicas, three NATS nodes", *measure_stores(db)))
        header = ("", "p50, µs", "p99, µs", f"{THREAD_COUNT} threads, rows/s", "batches, rows/s")
        print_table(f"Stores into a sparse channel with key_dim={KEY_DIM}", header, rows)

        for source in ("after the writes", "after a checkpoint"):
            start_time = time.perf_counter()
            with (
                cluster.create_replica(0) as replica,
                amserve.connect(replica.address) as replica_db,
            ):
                seconds, entry_count = time.perf_counter() - start_time, replica_db["c"].count()
                print(f"New replica, {source}: {entry_count:,} entries in {seconds:.1f} s")
            db["c"].checkpoint()


if __name__ == "__main__":
    main()
