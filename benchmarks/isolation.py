"""Latency of small recalls while another process keeps the same server busy.

python -m benchmarks.isolation [--seconds S] [SCENARIO...]
"""

import argparse
import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from multiprocessing.synchronize import Event
from pathlib import Path

import numpy as np

import amserve
from benchmarks.timing import print_table, time_once
from tests.support.server import Server

DIM, QUIET_ENTRIES, BUSY_ENTRIES = 128, 20_000, 100_000
PROBE_INTERVAL_SECONDS = 0.004

type Connect = Callable[[], amserve.Database]
# Each operation is repeated by a thread of its own.
type Operations = list[Callable[[], object]]


def generate_keys(row_count: int, seed: int = 0) -> np.ndarray:
    """Return Gaussian keys of shape (row_count, DIM)."""
    return np.random.default_rng(seed).standard_normal((row_count, DIM), np.float32)


def load_nothing(connect: Connect, directory: Path) -> Operations:
    return []


def load_elm(connect: Connect, directory: Path) -> Operations:
    """One client trains a default `elm`, and eight recall from it."""
    channel, keys = connect().create("elm", "elm", key_dim=DIM), generate_keys(2000)
    labels = keys[:, :10].argmax(axis=1)
    channel.train(keys, labels=labels)
    recalls = [partial(connect()["elm"].recall, keys[0]) for _ in range(8)]
    return [partial(channel.train, keys[:100], labels=labels[:100]), *recalls]


def load_batches(connect: Connect, directory: Path) -> Operations:
    """Four clients recall 20,000 cues at a time."""
    cues = generate_keys(20_000)
    return [partial(connect()["busy"].recall, cues) for _ in range(4)]


def load_huge_batch(connect: Connect, directory: Path) -> Operations:
    """One client recalls a million results at a time."""
    return [partial(connect()["busy"].recall, generate_keys(10_000), k=100, min_score=-1)]


def load_stream(connect: Connect, directory: Path) -> Operations:
    """One `recall_stream` of 2,000-cue batches."""
    return [connect()["busy"].recall_stream(itertools.repeat(generate_keys(2000))).__next__]


def load_stores(connect: Connect, directory: Path) -> Operations:
    """Overwrites of 50,000 entries, each of which rebuilds the `sparse` index."""
    return [partial(connect()["busy"].store, generate_keys(50_000), ids=list(range(50_000)))]


def load_total(connect: Connect, directory: Path) -> Operations:
    """Stores of 500 entries into a `total` channel, each of which solves for its weights."""
    channel = connect().create("total", "total", key_dim=DIM, capacity=1000)
    batches = itertools.cycle([generate_keys(500, seed) for seed in range(2)])
    return [lambda: channel.store(next(batches), ids=list(range(500)))]


def load_channels(connect: Connect, directory: Path) -> Operations:
    """Stores of 100 entries into each of 40 channels at once."""
    db, keys, ids = connect(), generate_keys(100), list(range(100))
    channels = [db.create(f"many-{index}", "sparse", key_dim=DIM) for index in range(40)]
    return [partial(channel.store, keys, ids=ids) for channel in channels]


def load_checkpoint(connect: Connect, directory: Path) -> Operations:
    channel, key = connect()["busy"], generate_keys(1)
    return [lambda: (channel.store(key, ids=[0]), channel.checkpoint())]


def load_snapshot(connect: Connect, directory: Path) -> Operations:
    return [partial(connect()["busy"].snapshot, directory / "snapshot")]


def load_restore(connect: Connect, directory: Path) -> Operations:
    db, path = connect(), directory / "snapshot"
    db["busy"].snapshot(path)
    return [partial(db.restore, "busy", path, replace=True)]


def load_scan(connect: Connect, directory: Path) -> Operations:
    channel = connect()["busy"]
    return [lambda: sum(1 for _ in channel.scan())]


def load_get(connect: Connect, directory: Path) -> Operations:
    return [partial(connect()["busy"].get, list(range(50_000)))]


def load_delete(connect: Connect, directory: Path) -> Operations:
    """Deletes of 50,000 entries, each followed by a store that puts them back."""
    channel, keys, ids = connect()["busy"], generate_keys(50_000), list(range(50_000))
    return [lambda: (channel.delete(ids), channel.store(keys, ids=ids))]


def load_create(connect: Connect, directory: Path) -> Operations:
    """Create and drop a channel of each kind."""
    db, kinds = connect(), itertools.cycle(["sparse", "elm", "total", "chain", "switchnet"])
    return [lambda: (db.create("new", next(kinds), key_dim=DIM), db.drop("new"))]


SCENARIOS = {
    "idle": load_nothing,
    "elm": load_elm,
    "batches": load_batches,
    "results": load_huge_batch,
    "stream": load_stream,
    "store": load_stores,
    "total": load_total,
    "channels": load_channels,
    "checkpoint": load_checkpoint,
    "snapshot": load_snapshot,
    "restore": load_restore,
    "scan": load_scan,
    "get": load_get,
    "delete": load_delete,
    "create": load_create,
}
# These do not use the channel "busy", so recalls from it would measure nothing new.
OTHER_CHANNEL_ONLY = {"elm", "total", "channels", "create"}


def run_load(
    name: str, address: str, directory: Path, started: Event, stop: Event, count: Synchronized[int]
) -> None:
    """Repeat the operations of the scenario `name` until `stop`, and add up those completed."""
    operations = SCENARIOS[name](partial(amserve.connect, address), directory)

    def repeat_operation(operation: Callable[[], object]) -> None:
        while not stop.is_set():
            operation()
            with count.get_lock():
                count.value += 1

    with ThreadPoolExecutor(max(len(operations), 1)) as pool:
        futures = [pool.submit(repeat_operation, operation) for operation in operations]
        started.set()
    for future in futures:
        future.result()


def measure_latencies(address: str, name: str, seconds: float) -> list[list[float]]:
    """Return the milliseconds of alternating recalls of 1 and 100 cues from the channel `name`."""
    batches, samples = [generate_keys(1), generate_keys(100)], [[], []]
    with amserve.connect(address) as db:
        channel, end_time = db[name], time.perf_counter() + seconds
        while time.perf_counter() < end_time:
            for cues, sample in zip(batches, samples, strict=True):
                sample.append(1000 * time_once(partial(channel.recall, cues)))
                time.sleep(PROBE_INTERVAL_SECONDS)
    return samples


def run_scenario(name: str, address: str, directory: Path, seconds: float) -> list[object]:
    """Return one row of the table."""
    context = multiprocessing.get_context("spawn")
    started, stop, count = context.Event(), context.Event(), context.Value("i")
    load = context.Process(target=run_load, args=(name, address, directory, started, stop, count))
    load.start()
    while not started.wait(0.1) and load.is_alive():
        pass
    channels = ["quiet"] if name in OTHER_CHANNEL_ONLY else ["quiet", "busy"]
    try:
        with ThreadPoolExecutor(2) as pool:
            probes = [pool.submit(measure_latencies, address, item, seconds) for item in channels]
    finally:
        stop.set()
        load.join()
    if load.exitcode:
        raise RuntimeError(f"the load of scenario {name!r} failed")
    samples = [sample for probe in probes for sample in probe.result()]
    cells = [f"{np.percentile(sample, 99):.1f} ({max(sample):.0f})" for sample in samples]
    return [name, count.value, *cells, *["-"] * (4 - len(cells))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", choices=list(SCENARIOS), help="default: all")
    parser.add_argument("--seconds", type=float, default=2.5, help="duration of each scenario")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, Server(Path(directory, "data")) as server:
        with amserve.connect(server.address) as db:
            for name, entry_count in (("quiet", QUIET_ENTRIES), ("busy", BUSY_ENTRIES)):
                channel = db.create(name, "sparse", key_dim=DIM)
                channel.store(generate_keys(entry_count), ids=list(range(entry_count)))
                channel.checkpoint()
        rows = [
            run_scenario(name, server.address, Path(directory), arguments.seconds)
            for name in arguments.scenarios or SCENARIOS
        ]
    header = ["load", "calls", "other, 1 cue", "other, 100 cues", "same, 1 cue", "same, 100 cues"]
    print_table("p99 (maximum) in ms of recalls from another or the same channel", header, rows)


if __name__ == "__main__":
    main()
