"""Background sampling of a server's memory use and latency."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.server import Server

MIB = 1 << 20


def get_rss_mib(server: Server) -> float:
    """Return the resident set size of the `server` process in MiB."""
    return psutil.Process(server.process.pid).memory_info().rss / MIB


def get_peak_rss_mib(pid: int | str = "self") -> float:
    """Return the peak resident set size of a process in MiB. Linux only."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


@contextmanager
def collect_samples(measure: Callable[[], float], interval: float) -> Iterator[list[float]]:
    """Yield a list to which a thread appends `measure()` every `interval` seconds."""
    samples, stop_event = [measure()], threading.Event()

    def append_samples() -> None:
        while not stop_event.wait(interval):
            samples.append(measure())

    with ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(append_samples)
        try:
            yield samples
        finally:
            stop_event.set()
    sampler.result()
