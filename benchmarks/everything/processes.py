"""Wall time of whole processes: import, server startup and CLI commands."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import numpy as np

import amserve
from benchmarks.echo import run_echo_server
from benchmarks.everything.measure import Measurement, RunConfig
from benchmarks.everything.workloads import KEY_DIM, WORKLOADS, Workload
from benchmarks.timing import time_once
from tests.support.server import Server


def _time_python(*arguments: object, repeat: bool) -> float:
    """Return the wall time of `python ARGUMENTS`; the better of two runs if `repeat` is true."""
    command = [sys.executable, *map(str, arguments)]
    run_command = partial(subprocess.run, command, check=True, capture_output=True)
    return min(time_once(run_command) for _ in range(2 if repeat else 1))


def _start_and_stop(create_server: Callable[[], AbstractContextManager[object]]) -> None:
    with create_server():
        pass


def measure_startup(config: RunConfig) -> Iterator[Measurement]:
    """Time the import, the first recall of each kind, and server startup."""
    time_script = partial(_time_python, "-c", repeat=config.min_seconds > 0)
    baseline = "import numpy", time_script("import numpy")
    yield Measurement("import amserve", time_script("import amserve"), *baseline)
    for kind in dict.fromkeys(workload.kind for workload in WORKLOADS.values()):
        script = f"import amserve; amserve.open().create('c', {kind!r}, key_dim=3).recall([1,2,3])"
        yield Measurement(f"import, create {kind}, recall", time_script(script), *baseline)
    seconds, echo_seconds = (
        time_once(partial(_start_and_stop, s)) for s in (Server, run_echo_server)
    )
    yield Measurement("amserve serve, until it listens", seconds, "gRPC echo server", echo_seconds)


def measure_commands(workload: Workload, config: RunConfig) -> Iterator[Measurement]:
    """Time CLI commands on a data directory, compared with the same calls in a running process."""
    data, verb = workload.generate_dataset(config), "train" if workload.train_rows else "store"
    row_count = config.scale_count(workload.train_rows or workload.store_rows)
    write_args, repeat = workload.get_train_args(data, slice(row_count)), config.min_seconds > 0
    with tempfile.TemporaryDirectory() as directory, amserve.open(f"{directory}/baseline") as db:
        root, import_seconds = Path(directory), _time_python("-c", "import amserve", repeat=repeat)
        np.savez(root / "rows.npz", **{k.removesuffix("s"): v for k, v in write_args.items()})
        np.save(root / "cues.npy", data.keys[:row_count])
        with amserve.open(root / "data") as cli_db:
            workload.create_channel(cli_db)
        channel = workload.create_channel(db)
        write_seconds = time_once(partial(getattr(channel, verb), **write_args))
        recall_seconds = time_once(partial(channel.recall, data.keys[:row_count]))
        for job, filename, call_seconds in (
            (verb, "rows.npz", write_seconds),
            ("recall", "cues.npy", recall_seconds),
            ("recall --json", "cues.npy", recall_seconds),
        ):
            command = ["-m", "amserve", *job.split(), "c", root / filename, "--data", root / "data"]
            seconds = _time_python(*command, repeat=repeat and job != verb)
            title = f"amserve {job}, {row_count:,} × {KEY_DIM}"
            yield Measurement(title, seconds, "import + call", import_seconds + call_seconds)
