"""Anonymous memory of a durable channel of WordNet-100k: `python -m benchmarks.sparse.footprint`.

It reads /proc, so it needs Linux. Each phase runs in a new process.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import amserve
from benchmarks.timing import print_table
from examples.sample_data import load_wordnet

BATCH_SIZE = 1000


def read_anonymous_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon:"))


def warm_up(keys: np.ndarray) -> int:
    """Load the code that a channel needs, and return the anonymous bytes afterwards."""
    with amserve.open() as db:
        db.create("warm-up", "sparse", key_dim=keys.shape[1]).store(keys[:300])
    return read_anonymous_bytes()


def measure_inserts(keys_path: Path, directory: Path, options: dict[str, Any]) -> list[float]:
    """Return the bytes per entry after the inserts and after a checkpoint."""
    keys = np.load(keys_path, mmap_mode="r")
    initial_bytes = warm_up(keys)
    with amserve.open(directory) as db:
        channel = db.create("bench", "sparse", key_dim=keys.shape[1], **options)
        for start in range(0, len(keys), BATCH_SIZE):
            channel.store(keys[start : start + BATCH_SIZE], ids=range(start, start + BATCH_SIZE))
        sizes = [read_anonymous_bytes()]
        channel.checkpoint()
        sizes.append(read_anonymous_bytes())
    return [(size - initial_bytes) / len(keys) for size in sizes]


def measure_restart(keys_path: Path, directory: Path, options: dict[str, Any]) -> list[float]:
    """Return the bytes per entry after `directory` is opened."""
    initial_bytes = warm_up(np.load(keys_path, mmap_mode="r"))
    with amserve.open(directory) as db:
        entry_count = db["bench"].count()
        return [(read_anonymous_bytes() - initial_bytes) / entry_count]


def measure_phases(keys_path: Path, options: dict[str, Any]) -> list[float]:
    """Return the bytes per entry in each phase, for a channel with these `options`."""
    context, sizes = multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory(dir=keys_path.parent) as directory:
        for measure in measure_inserts, measure_restart:
            with ProcessPoolExecutor(1, context) as pool:
                sizes += pool.submit(measure, keys_path, Path(directory), options).result()
    return sizes


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        np.save(keys_path := Path(directory, "keys.npy"), load_wordnet().keys)
        rows = [
            [name, *map(round, measure_phases(keys_path, {"key_storage": name}))]
            for name in ("float32", "int8")
        ]
    header = ["key_storage", "After inserts", "After a checkpoint", "After a restart"]
    print_table("WordNet-100k, anonymous bytes per entry", header, rows)


if __name__ == "__main__":
    main()
