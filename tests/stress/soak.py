"""Soak test: a long mix of every operation on every kind, to detect memory leaks in the server."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

import amserve
from amserve.api import messages
from amserve.arrays import Floats
from tests.stress import Metrics
from tests.stress.sampling import MIB, get_rss_mib
from tests.stress.workload import ALL_CASES, build_setup_requests, generate_any_write
from tests.support.connections import open_connection
from tests.support.kinds import KEY_DIM
from tests.support.server import Server
from tests.support.vectors import generate_unit_rows

_WARMUP_FRACTION = 0.25


def run_soak_test(seconds: float, step_rate: float, pretrain_rows: int) -> Metrics:
    """Run the workload and compare the server's RSS after the warm-up and at the end.

    Args:
        seconds: Total duration, including the warm-up.
        step_rate: Steps per second. A step is one write and three reads.
        pretrain_rows: Rows trained beforehand, to fill each kind's bounded sample buffers.
    """
    rng, names, samples = np.random.default_rng(0), list(ALL_CASES), []
    rejected_count = 0
    with (
        tempfile.TemporaryDirectory() as directory,
        Server(Path(directory, "data"), "--checkpoint-seconds", 30) as server,
        open_connection(server.address, retry_for=600) as grpc_client,
        open_connection(server.http_address, retry_for=600) as client,
    ):
        clients = grpc_client, client
        for name, case in ALL_CASES.items():
            for request in build_setup_requests(name):
                client.execute(request)
            if case.supports("train"):
                keys = _generate_cues(pretrain_rows, 0)
                client.execute(messages.TrainRequest(name, keys, **case.build_train_targets(keys)))
        for step, elapsed in _schedule_steps(seconds, step_rate):
            name, client = names[step % len(names)], clients[rng.integers(2)]
            write = generate_any_write(rng, name)
            if isinstance(write, messages.StoreRequest) and write.ttl is not None:
                write.ttl[:] = 2
            try:
                client.execute(write)
            except amserve.InvalidArgument, amserve.AlreadyExists, amserve.CapacityExceeded:
                rejected_count += 1
            cues = _generate_cues(int(rng.choice((1, 1, 1, 64))), step)
            where = f'{{"group":{{"$lt":{step}}}}}' if name.startswith("sparse") else None
            client.execute(messages.RecallRequest(name, cues, where=where, max_staleness=1))
            client.execute(messages.RecallRequest(name, cues[:1], min_score=-1))
            has_entries = ALL_CASES[name].supports("store")
            client.execute((messages.ScanRequest if has_entries else messages.InfoRequest)(name))
            if step % 101 == 0:
                _run_short_session(server, name, Path(directory, "snapshot"), step)
                sizes = [client.execute(messages.InfoRequest(n)).info["bytes"] for n in names]
                samples.append((elapsed / seconds, get_rss_mib(server), sum(sizes) / MIB))
    assert not [line for line in server.log if "Traceback" in line]
    assert rejected_count <= 3 + step / 5, f"{rejected_count} of {step} writes were rejected"
    window = max(len(samples) // 20, 1)
    steady = [sample for sample in samples if sample[0] >= _WARMUP_FRACTION] or samples[-1:]
    _, initial_rss, initial_channel_mib = np.median(steady[:window], axis=0).tolist()
    _, final_rss, final_channel_mib = np.median(steady[-window:], axis=0).tolist()
    return {
        "calls": 4 * (step + 1),
        "rejected writes": rejected_count,
        "RSS after warm-up, MiB": initial_rss,
        "final RSS, MiB": final_rss,
        "channel size after warm-up, MiB": initial_channel_mib,
        "final channel size, MiB": final_channel_mib,
        "RSS growth, %": 100 * (final_rss / initial_rss - 1),
    }


def check_memory_growth(minutes: float, step_rate: float) -> Metrics:
    """Run `run_soak_test` and assert that RSS grows by less than 5% after the warm-up."""
    metrics = run_soak_test(60 * minutes, step_rate, pretrain_rows=20_000)
    assert metrics["RSS growth, %"] < 5, metrics
    return metrics


def _generate_cues(row_count: int, seed: int) -> Floats:
    cues = generate_unit_rows(row_count, KEY_DIM, seed)
    cues[:, -1] = 0  # a valid category
    return cues


def _schedule_steps(seconds: float, step_rate: float) -> Iterator[tuple[int, float]]:
    """Yield (step index, elapsed seconds). A step adds at most 1 s, in case of suspension."""
    step, elapsed = 0, 0.0
    while elapsed < seconds:
        start_time = time.monotonic()
        yield step, elapsed
        time.sleep(max(start_time + 1 / step_rate - time.monotonic(), 0))
        step, elapsed = step + 1, elapsed + min(time.monotonic() - start_time, 1)


def _run_short_session(server: Server, name: str, snapshot: Path, step: int) -> None:
    """On a new connection, clone channel `name`, send an invalid request and drop the clone."""
    with amserve.connect(server.address, retry_for=600) as db:
        db[name].snapshot(snapshot)
        clone = db.restore(f"copy {step}", snapshot)
        db.set_alias(f"alias {step}", clone.name)
        db[f"alias {step}"].recall(_generate_cues(2, step))
        db.drop_alias(f"alias {step}")
        with suppress(amserve.InvalidArgument):
            clone.recall([1, 2])
        db.drop(clone.name)
    server.read_metric("amserve_streams")
