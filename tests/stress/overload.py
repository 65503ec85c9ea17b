"""Open-loop load above a server's capacity, with idle streams open."""

import itertools
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

import amserve
from amserve.api import messages
from amserve.transport import grpc_status
from amserve.transport.codecs import to_proto
from amserve.transport.grpc_options import STREAM_METHOD
from benchmarks.timing import time_once
from tests.stress import Metrics
from tests.stress.sampling import collect_samples, get_rss_mib
from tests.support.connections import open_grpc_channel
from tests.support.server import Server
from tests.support.vectors import generate_unit_rows

# Makes requests expensive enough for one client process to saturate the server.
_KEY_DIM, _ROW_COUNT, _DENSITY = 256, 128, 512

type Sender = Callable[[], grpc.Future]


def run_overload_test(
    seconds: float, idle_streams: int, max_pending: int = 1024, times: int = 3
) -> Metrics:
    """Assert that an overloaded server sheds load and applies exactly the acknowledged writes.

    Args:
        seconds: Duration of the overload.
        idle_streams: Number of streams that stay open without sending requests.
        max_pending: Value of `--max-pending`.
        times: Offered request rate, as a multiple of the measured capacity.
    """
    with (
        tempfile.TemporaryDirectory() as directory,
        Server(Path(directory), "--max-pending", max_pending) as server,
        amserve.connect(server.address) as db,
        open_grpc_channel(server.address) as load_channel,
        open_grpc_channel(server.address) as probe_channel,
    ):
        channel = db.create("c", "total", key_dim=_KEY_DIM, density=_DENSITY)
        channel.train(rows := generate_unit_rows(_ROW_COUNT, _KEY_DIM))
        send_recall = _create_sender(load_channel, messages.RecallRequest("c", rows))
        send_train = _create_sender(load_channel, messages.TrainRequest("c", rows[:8]))
        senders = itertools.cycle([send_recall] * 9 + [send_train])
        capacity = _measure_capacity(senders, seconds / 15, min(max_pending // 2, 8))

        finished, open_stream = threading.Event(), probe_channel.stream_stream(STREAM_METHOD)
        # Each request iterator blocks until `finished` is set, and then ends.
        streams = [open_stream(iter(finished.wait, True)) for _ in range(idle_streams)]
        while server.read_metric("amserve_streams") <= idle_streams:
            time.sleep(0.01)
        check_health = partial(HealthStub(probe_channel).Check, HealthCheckRequest(), timeout=60)
        initial_rss, initial_position = get_rss_mib(server), channel.info()["position"]
        with (
            collect_samples(lambda: time_once(check_health), 0.05) as health_latencies,
            collect_samples(lambda: get_rss_mib(server), 0.05) as rss_samples,
        ):
            outcomes, offered_rate = _send_open_loop(senders, times * capacity, seconds)
        assert all(stream.is_active() for stream in streams)
        finished.set()
        # gRPC itself rejects some requests, with the same retryable status but no reason.
        counts = Counter(reason for _, reason in outcomes)
        assert counts.keys() - {"UNAVAILABLE"} == {"OK", "OVERLOADED"}, counts
        assert channel.info()["position"] - initial_position == outcomes.count((send_train, "OK"))
        assert server.read_metric("amserve_pending_bytes") == 0
    return {
        "sustainable calls/s": capacity,
        "offered calls/s": offered_rate,
        "answered": counts["OK"],
        "shed": counts["OVERLOADED"],
        "rejected by gRPC": counts["UNAVAILABLE"],
        "max health check latency, s": max(health_latencies),
        "initial RSS, MiB": initial_rss,
        "peak RSS in first third, MiB": max(rss_samples[: len(rss_samples) // 3]),
        "peak RSS, MiB": max(rss_samples),
    }


def check_overload_limits(seconds: float, idle_streams: int) -> Metrics:
    """Overload a server and assert that health check latency and memory stay bounded."""
    metrics = run_overload_test(seconds, idle_streams)
    assert metrics["max health check latency, s"] < 1, metrics
    assert metrics["peak RSS, MiB"] < 1.2 * metrics["peak RSS in first third, MiB"], metrics
    return metrics


def _create_sender(channel: grpc.Channel, request: messages.Request) -> Sender:
    method = channel.unary_unary(f"/amserve.v1.Data/{request.verb.title()}")
    return partial(method.future, to_proto(request).SerializeToString())


def _measure_capacity(senders: Iterator[Sender], seconds: float, concurrency: int) -> float:
    """Return the closed-loop throughput in requests per second."""

    def send_until_deadline(_: int) -> int:
        response_count = 0
        while time.perf_counter() < start_time + seconds:
            response_count += bool(next(senders)().result())
        return response_count

    start_time = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        total = sum(pool.map(send_until_deadline, range(concurrency)))
        return total / (time.perf_counter() - start_time)


def _send_open_loop(
    senders: Iterator[Sender], rate: float, seconds: float
) -> tuple[list[tuple[Sender, str]], float]:
    """Send `rate` requests per second. Return each (sender, status) and the achieved rate."""
    outcomes = []

    def record_outcome(sender: Sender, future: Any) -> None:
        error = future.exception() and grpc_status.from_rpc_error(future)
        outcomes.append((sender, error.reason if error else future.code().name))

    request_count, start_time = round(rate * seconds), time.perf_counter()
    for index, sender in enumerate(itertools.islice(senders, request_count)):
        time.sleep(max(start_time + index / rate - time.perf_counter(), 0))
        sender().add_done_callback(partial(record_outcome, sender))
    achieved_rate = request_count / (time.perf_counter() - start_time)
    while len(outcomes) < request_count:
        time.sleep(0.01)
    return outcomes, achieved_rate
