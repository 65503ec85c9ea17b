"""Peak memory and GIL stalls of `elm`, `chain`, `total` and `switchnet` at extreme options.

Each case runs in its own process: store, overwrite, train, recall, snapshot and restore. Its peak
resident size is compared with the documented bound for the smallest `max_memory` that admits it.
"""

import resource
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

import amserve
from amserve.engine.options import resolve_options
from amserve.engine.state import estimate_channel_bytes

MIB = 1 << 20
BASE_MIB = 200


class Case(NamedTuple):
    kind: str
    options: dict[str, Any]
    store_count: int
    train_count: int
    cue_count: int
    k: int = 1


WIDE = 1 << 18
SGD: dict[str, Any] = {"key_dim": 8, "trainer": "gradient"}
CASES = {
    "elm-width": Case("elm", SGD | {"value_dim": 1, "width": 2 * WIDE}, 4, 1300, 200),
    "elm-ridge": Case("elm", {"key_dim": 8, "value_dim": 1, "width": 4096}, 100, 1100, 2000),
    "elm-keys": Case("elm", {"key_dim": WIDE, "width": 128, "max_labels": 32}, 32, 32, 32),
    "elm-values": Case("elm", {"key_dim": 8, "value_dim": WIDE, "width": 8}, 32, 32, 32),
    "elm-labels": Case("elm", SGD | {"width": 8, "max_labels": 1 << 14}, 1024, 1 << 14, 4000, 100),
    "elm-entries": Case("elm", {"key_dim": 8, "capacity": 4096, "value_dim": 1}, 4096, 200, 20000),
    "chain-train": Case("chain", {"key_dim": 4, "positions": 1024}, 0, 100_000, 100_000),
    "chain-entries": Case("chain", {"key_dim": 512, "capacity": 8192}, 8192, 0, 500, 1000),
    "chain-keys": Case("chain", {"key_dim": WIDE, "value_dim": 8, "capacity": 40}, 40, 0, 40),
    "chain-values": Case("chain", {"key_dim": 8, "value_dim": WIDE, "capacity": 16}, 16, 0, 16),
    "total-keys": Case("total", {"key_dim": WIDE, "value_dim": 1, "capacity": 16}, 16, 16, 16),
    "total-density": Case("total", {"key_dim": 256, "density": 4096, "capacity": 16}, 16, 16, 16),
    "total-entries": Case("total", {"key_dim": 128, "capacity": 1024}, 1024, 500, 2000),
    "switchnet-width": Case("switchnet", {"key_dim": WIDE, "depth": 4}, 0, 32, 32, 1000),
    "switchnet-depth": Case("switchnet", {"key_dim": 8, "depth": 256, "width": 8192}, 0, 16, 16),
}


def run_operations(case: Case, directory: Path) -> None:
    key_dim, value_dim = case.options["key_dim"], case.options.get("value_dim")
    value_dim = value_dim or (key_dim if case.kind == "total" else None)
    rng = np.random.default_rng(0)

    def generate_keys(row_count: int) -> np.ndarray:
        keys = rng.random((row_count, key_dim), np.float32)
        keys -= 0.3
        return keys

    def generate_targets(row_count: int, has_values: bool) -> dict[str, Any]:
        if has_values and value_dim:
            return {"values": rng.random((row_count, value_dim), np.float32)}
        return {"labels": np.arange(row_count) % case.options.get("max_labels", 1000)}

    with amserve.open() as db:
        channel = db.create("c", case.kind, **case.options)
        if count := case.train_count:
            channel.train(generate_keys(count), **generate_targets(count, case.kind != "chain"))
        for count in (case.store_count, case.store_count // 4) if case.store_count else ():
            channel.store(generate_keys(count), ids=range(count), **generate_targets(count, True))
            channel.recall(generate_keys(1))
        channel.recall(generate_keys(case.cue_count), case.k)
        channel.snapshot(directory / "snapshot")
        db.drop("c")
        db.restore("c", directory / "snapshot").recall(generate_keys(1))


def measure_case(name: str) -> tuple[float, float]:
    """Return the peak resident MiB, and the longest wait of another thread in milliseconds."""
    import amserve.kernels.linalg  # noqa: F401 (importing SciPy holds the GIL)

    is_done, max_stall = threading.Event(), 0.0

    def measure_stalls() -> None:
        nonlocal max_stall
        previous_time = time.perf_counter()
        while not is_done.wait(0.001):
            now = time.perf_counter()
            max_stall, previous_time = max(max_stall, now - previous_time), now

    sys.setswitchinterval(0.001)
    thread = threading.Thread(target=measure_stalls)
    thread.start()
    try:
        with TemporaryDirectory() as directory:
            run_operations(CASES[name], Path(directory))
    finally:
        is_done.set()
        thread.join()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, 1e3 * max_stall


def main() -> None:
    print(f"{'case':16} {'reserved MiB':>12} {'bound':>8} {'peak':>8} {'stall ms':>9}")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in sys.argv[1:] or CASES:
            case = CASES[name]
            _, options = resolve_options(case.kind, None, case.options)
            reserved = estimate_channel_bytes(case.kind, options, case.store_count) / MIB
            peak, stall = pool.submit(measure_case, name).result()
            bound = 7 / 3 * reserved + BASE_MIB
            print(f"{name:16} {reserved:12.0f} {bound:8.0f} {peak:8.0f} {stall:9.1f}", flush=True)


if __name__ == "__main__":
    main()
