"""A default `total` channel at 1,000 and at 100,000 pairs of 384 → 64, and after SIGKILL.

    python -m benchmarks.total_growth [--entries 100000]

The keys are WordNet embeddings and the values are random. The baseline is a `sparse` channel, which
looks the same values up in a table. Run it again with AMSERVE_THREADS=1 for the gain from threads.
"""

import argparse
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Iterator

import numpy as np

import amserve
from amserve.arrays import Floats
from benchmarks.timing import print_table, time_best, time_once
from examples.sample_data import load_wordnet

VALUE_DIM = 64
BATCH_SIZE = 5000
SINGLE_STORES = 160
CUE_COUNT = 500
CUE_NOISE = 0.75  # relative to the key, for a cosine of 0.8


def load_pairs(count: int) -> tuple[Floats, Floats]:
    """Return up to `count` distinct keys, and their values."""
    keys = np.array(list({key.tobytes(): key for key in load_wordnet().keys[:count]}.values()))
    return keys, np.random.default_rng(0).standard_normal((len(keys), VALUE_DIM), np.float32)


def store_batches(channel: amserve.Channel, keys: Floats, values: Floats) -> None:
    for start in range(0, len(keys), BATCH_SIZE):
        stop = min(start + BATCH_SIZE, len(keys))
        channel.store(keys[start:stop], values[start:stop], ids=list(range(start, stop)))


def measure_max_error(channel: amserve.Channel, keys: Floats, values: Floats) -> float:
    errors = np.linalg.norm(channel.recall(keys).values - values, axis=1)
    return float((errors / np.linalg.norm(values, axis=1)).max())


def measure_channel(kind: str, keys: Floats, values: Floats) -> Iterator[object]:
    """Yield the cells of one table row."""
    rng, batch_count = np.random.default_rng(1), len(keys) - SINGLE_STORES
    with amserve.open() as db:
        channel = db.create("c", kind, key_dim=keys.shape[1], value_dim=VALUE_DIM)
        seconds = time_once(lambda: store_batches(channel, keys[:batch_count], values))
        yield from (kind, f"{len(keys):,}", seconds / batch_count * 1e6)
        start_time = time.perf_counter()
        for row in range(batch_count, len(keys)):
            channel.store(keys[row], values[row], ids=row)
        yield (time.perf_counter() - start_time) / SINGLE_STORES * 1e6
        rows = rng.permutation(len(keys))[:CUE_COUNT]
        exact_cues = keys[rows]
        cues = exact_cues + CUE_NOISE * keys.std() * rng.standard_normal(exact_cues.shape, "f4")
        times = time_best(
            lambda: list(map(channel.recall, exact_cues)), lambda: list(map(channel.recall, cues))
        )
        yield from (seconds / CUE_COUNT * 1e6 for seconds in times)
        yield f"{np.mean(np.array(channel.recall(cues, min_score=-1).ids) == rows):.1%}"
        yield f"{measure_max_error(channel, keys, values):.1e}"
        yield channel.info()["bytes"] // len(keys)


def store_and_kill(directory: str, count: int) -> None:
    channel = amserve.open(directory).create("c", "total", key_dim=384, value_dim=VALUE_DIM)
    store_batches(channel, *load_pairs(count))
    os.kill(os.getpid(), signal.SIGKILL)


def measure_recovery(count: int, keys: Floats, values: Floats) -> None:
    with tempfile.TemporaryDirectory() as directory:
        writer = multiprocessing.Process(target=store_and_kill, args=(directory, count))
        writer.start()
        writer.join()
        assert writer.exitcode == -signal.SIGKILL
        start_time = time.perf_counter()
        with amserve.open(directory) as db:
            entry_count, seconds = db["c"].count(), time.perf_counter() - start_time
            error = measure_max_error(db["c"], keys, values)
    print(f"After SIGKILL: {entry_count:,} entries in {seconds:.1f} s, largest error {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=100_000)
    count = parser.parse_args().entries
    keys, values = load_pairs(count)
    header = ["", "entries", "batched store", "store one", "recall a key", "recall a noisy cue"]
    print_table(
        "In memory, µs per row",
        [*header, "noisy cues right", "largest relative error", "bytes per entry"],
        [
            list(measure_channel(kind, keys[:size], values[:size]))
            for kind in ("total", "sparse")
            for size in (1000, count)
        ],
    )
    measure_recovery(count, keys, values)


if __name__ == "__main__":
    main()
