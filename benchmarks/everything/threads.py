"""Parallel scaling of batches. Each run is a subprocess, as AMSERVE_THREADS is read at import."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest.mock import patch

from benchmarks.everything.measure import Measurement, RunConfig
from benchmarks.everything.verbs import measure_batches
from benchmarks.everything.workloads import WORKLOADS, Workload


def measure_two_threads(config: RunConfig) -> Iterator[Measurement]:
    """Time batches on two threads, compared with linear speedup over one thread."""
    runs = (_run_in_subprocesses([*WORKLOADS.values()], config, 1, threads) for threads in (1, 2))
    for name, serial_results, parallel_results in zip(WORKLOADS, *runs, strict=True):
        for serial, parallel in zip(serial_results, parallel_results, strict=True):
            baseline = "half of one thread", serial.seconds / 2
            yield Measurement(f"{name}: {parallel.job}", parallel.seconds, *baseline)


def measure_two_processes(config: RunConfig) -> Iterator[Measurement]:
    """Time two concurrent single-threaded processes, as in two one-core containers."""
    runs = (_run_in_subprocesses([WORKLOADS["elm-labels"]] * n, config, n, 1) for n in (1, 2))
    for single, first, second in zip(*next(runs), *next(runs), strict=True):
        seconds = (first.seconds + second.seconds) / 2
        yield Measurement(single.job, seconds, "one process", single.seconds)


def _run_in_subprocesses(
    workloads: Sequence[Workload], config: RunConfig, process_count: int, thread_count: int
) -> list[list[Measurement]]:
    with (
        patch.dict(os.environ, AMSERVE_THREADS=str(thread_count)),
        ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as pool,
    ):
        list(pool.map(partial(measure_batches, config=RunConfig(0, 0)), workloads))  # warm-up
        return list(pool.map(partial(measure_batches, config=config), workloads))
