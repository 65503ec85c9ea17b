"""gRPC overhead: `total` at 256 × 10 with and without metrics, against an echo of equal size."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

import amserve
from benchmarks.echo import connect_echo, run_echo_server
from benchmarks.timing import print_table, time_once
from tests.support.server import Server

KEY_DIM, ROUND_COUNT = 256, 20


def time_median(calls: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """Return the median seconds of each call, interleaved because thread wake-up latency drifts."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUND_COUNT):
        for call, times in zip(calls, samples, strict=True):
            times += [time_once(call) for _ in range(repeats)]
    return [statistics.median(times) for times in samples]


def main() -> None:
    rng, rows, channels = np.random.default_rng(0), [], []
    with ExitStack() as stack:
        echo = stack.enter_context(connect_echo(stack.enter_context(run_echo_server())))
        for flags in ([], ["--metrics", "off"]):
            server = stack.enter_context(Server(None, *flags))
            db = stack.enter_context(amserve.connect(server.address))
            channels.append(db.create("c", preset="AMTotal", key_dim=KEY_DIM, density=10))
            channels[-1].train(np.random.default_rng(1).uniform(-0.5, 0.5, (64, KEY_DIM)))
        for batch_size in (1, 64, 256, 1000, 4000):
            cues = rng.random((batch_size, KEY_DIM), np.float32) - 0.5
            calls = [partial(echo, cues.tobytes()), *(partial(c.recall, cues) for c in channels)]
            repeats = max(2, 50 // (1 + batch_size // 64))
            echo_seconds, seconds, no_metrics_seconds = time_median(calls, repeats)
            row = [batch_size, echo_seconds * 1e6, seconds * 1e6, batch_size / seconds]
            rows.append([*row, echo_seconds / seconds, f"{seconds / no_metrics_seconds - 1:+.1%}"])
    header = ("rows/call", "echo, µs", "amserve, µs", "rows/s", "fraction of echo rate", "metrics")
    print_table("Median latency", header, rows)


if __name__ == "__main__":
    main()
