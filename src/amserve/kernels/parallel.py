"""Parallel loop over the rows of a batch, on the calling thread and a process-wide thread pool."""

import math
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import pairwise

from amserve.runtime.cgroups import read_cpu_quota

# Waking a thread takes tens of microseconds, so a shorter chunk does not gain from the pool.
MIN_CHUNK_NANOS = 150_000
_CHUNKS_PER_THREAD = 4  # balances the load when threads start late or run at different speeds


def detect_thread_count() -> int:
    """Return AMSERVE_THREADS if set, else the CPU count allowed by affinity and cgroup quota."""
    if setting := os.environ.get("AMSERVE_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise ImportError(f"AMSERVE_THREADS must be a positive integer, got {setting!r}")
        return int(setting)
    return math.ceil(min(os.process_cpu_count() or 1, read_cpu_quota()))


THREAD_COUNT = detect_thread_count()
_pool: ThreadPoolExecutor


def _reset_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(max(THREAD_COUNT - 1, 1), "amserve-kernel")


_reset_pool()
os.register_at_fork(after_in_child=_reset_pool)  # a child inherits the pool but not its threads


def limit_blas_threads() -> None:
    """Cap SciPy's already loaded BLAS at THREAD_COUNT threads. Its default ignores CPU quotas."""
    # Not `os.cpu_count`, which PYTHON_CPU_COUNT overrides and BLAS ignores.
    if os.sysconf("SC_NPROCESSORS_CONF") > THREAD_COUNT:
        from threadpoolctl import ThreadpoolController

        libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        # SciPy wheels bundle their own BLAS; other builds share one with NumPy.
        for blas in [lib for lib in libraries if "scipy.libs" in lib.filepath] or libraries:
            blas.set_num_threads(min(blas.num_threads, THREAD_COUNT))


def run_in_parallel(
    kernel: Callable[..., object], row_count: int, row_nanos: float, *args: object
) -> None:
    """Call `kernel(*args, start, stop)` on disjoint ranges that cover [0, row_count).

    A small batch runs as one call on the calling thread. Calls may be nested or concurrent.

    Args:
        kernel: Releases the GIL. Its result for a row must not depend on the range.
        row_count: Number of rows in the batch.
        row_nanos: Estimated time per row, in nanoseconds.
        *args: Leading arguments of `kernel`.
    """
    if THREAD_COUNT == 1 or row_count < 2 or row_count * row_nanos < 2 * MIN_CHUNK_NANOS:
        kernel(*args, 0, row_count)
        return
    max_chunks = min(row_count, THREAD_COUNT * _CHUNKS_PER_THREAD)
    chunk_count = min(int(row_count * row_nanos / MIN_CHUNK_NANOS), max_chunks)
    chunks = deque(pairwise(row_count * i // chunk_count for i in range(chunk_count + 1)))

    def process_chunks() -> None:
        while True:
            try:
                start, stop = chunks.popleft()
            except IndexError:
                return
            kernel(*args, start, stop)

    futures = []
    try:
        with suppress(RuntimeError):  # no new threads, as at shutdown: the caller runs every chunk
            for _ in range(min(THREAD_COUNT, chunk_count) - 1):
                futures.append(_pool.submit(process_chunks))
        process_chunks()
    finally:
        # Cancel tasks that are still queued: the pool may be occupied by other calls.
        chunks.clear()
        started = [future for future in futures if not future.cancel()]
        wait(started)
    for future in started:
        future.result()
