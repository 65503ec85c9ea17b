"""Timers and tables for the benchmarks. Run each from the checkout: `python -m benchmarks.NAME`."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from rich import box
from rich.console import Console
from rich.table import Table


def time_once(call: Callable[[], object]) -> float:
    """Return the wall time of one `call` in seconds."""
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


def time_best(
    *calls: Callable[[], object], seconds: float = 0.3, setup: Callable[[], object] | None = None
) -> list[float]:
    """Return the minimum seconds of each call. Calls are interleaved, so noise affects all alike.

    Args:
        *calls: Functions to time.
        seconds: Approximate total duration. At least three rounds run.
        setup: Function that runs, untimed, before each call.
    """
    best_times = [math.inf] * len(calls)
    round_count, deadline = 0, time.perf_counter() + seconds
    while round_count < 3 or time.perf_counter() < deadline:
        for index, call in enumerate(calls):
            if setup:
                setup()
            best_times[index] = min(best_times[index], time_once(call))
        round_count += 1
    return best_times


def call_in_threads(
    call: Callable[[np.ndarray], object], rows: np.ndarray, thread_count: int
) -> None:
    """Invoke `call` on each of `rows`, which are divided evenly among `thread_count` threads."""
    chunks = np.array_split(rows, thread_count)
    threads = [threading.Thread(target=list, args=[map(call, chunk)]) for chunk in chunks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def format_percent(mask: ArrayLike) -> str:
    """Return the mean of the boolean `mask` as a percentage with two decimals."""
    return f"{100 * np.mean(mask):.2f}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `title` and a Markdown table. Floats get three significant digits, or no decimals."""
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(_format_cell, row))
    print(title)
    Console(width=200, markup=False).print(table)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    return str(value)
