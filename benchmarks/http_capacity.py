"""The server's cost of a one-row call over HTTP against Redis vector sets, on WordNet-100k.

Needs `wrk`, and `redis-server` and `redis-benchmark` 8, on PATH. amserve checks an API key and
records metrics. Both servers sync every write. Capacity is calls per second of server CPU time.
Serial calls use a bare socket, so they show the server's share of the latency.
"""

import argparse
import re
import select
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

import amserve
from amserve.api.messages import RecallRequest, Request, StoreRequest
from amserve.arrays import Floats
from amserve.transport.codecs import to_proto
from amserve.transport.connect_protocol import PATHS, UNARY_PROTO
from amserve.v1 import amserve_pb2 as pb
from benchmarks.timing import print_table
from examples.sample_data import load_wordnet
from tests.http.raw_client import WRITE_KEY, encode_request
from tests.support.server import Server, find_free_port

CONNECTION_COUNT, ROUND_COUNT, BATCH_SIZE, REDIS_CALL_COUNT = 64, 4, 1000, 8000
# The cost of a search varies about fivefold between cues, so a few are not representative.
REPEATED_CUE_COUNT = 20
AUTHORIZATION = f"Bearer {WRITE_KEY}"
SUCCESS_PREFIXES = (b"HTTP/1.1 200", b"*1", b":1")
VSIM_FLAGS = ("COUNT", "1", "EF", "16", "NOTHREAD")


@contextmanager
def run_redis(directory: Path) -> Iterator[tuple[redis.Redis, int, psutil.Process]]:
    """Yield a client, the port and the process of a redis-server that stores in `directory`."""
    port = find_free_port()
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", str(directory)]
    with subprocess.Popen(["redis-server", *flags], stdout=subprocess.DEVNULL) as process:
        try:
            retry = Retry(ConstantBackoff(0.1), 600)
            client = redis.Redis("127.0.0.1", port, retry=retry, socket_timeout=None)
            client.ping()
            yield client, port, psutil.Process(process.pid)
        finally:
            process.kill()


def encode_http(request: Request) -> bytes:
    method = PATHS[request.verb].removeprefix("/amserve.v1.")
    body = to_proto(request).SerializeToString()
    return encode_request(method, body, UNARY_PROTO, authorization=AUTHORIZATION)


def encode_resp(*arguments: str | bytes) -> bytes:
    items = [item.encode() if isinstance(item, str) else item for item in arguments]
    return b"*%d\r\n" % len(items) + b"".join(b"$%d\r\n%b\r\n" % (len(x), x) for x in items)


def measure_cpu_seconds[T](process: psutil.Process, function: Callable[[], T]) -> tuple[float, T]:
    """Return the CPU seconds that `process` uses during `function()`, and its result."""
    start_seconds = sum(process.cpu_times()[:2])
    result = function()
    return sum(process.cpu_times()[:2]) - start_seconds, result


def send_serially(port: int, requests: Sequence[bytes]) -> tuple[list[float], list[bytes]]:
    """Return the latency and the response of each request. A response fits one TCP segment."""
    latencies, responses = [], []
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for request in requests:
            start_time = time.perf_counter()
            connection.sendall(request)
            response = connection.recv(4096)
            latencies.append(time.perf_counter() - start_time)
            assert response.startswith(SUCCESS_PREFIXES), response
            responses.append(response)
    return latencies, responses


def send_concurrently(port: int, requests: Sequence[bytes]) -> None:
    """Send `requests` with one in flight on each of CONNECTION_COUNT connections."""
    with ExitStack() as stack:
        poller, connections = stack.enter_context(select.epoll()), {}
        for request in requests[:CONNECTION_COUNT]:
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connections[connection.fileno()] = connection
            poller.register(connection, select.EPOLLIN)
            connection.sendall(request)
        unsent, pending_count = iter(requests[CONNECTION_COUNT:]), len(requests)
        while pending_count:
            for descriptor, _ in poller.poll():
                response = connections[descriptor].recv(4096)
                assert response.startswith(SUCCESS_PREFIXES), response
                pending_count -= 1
                if request := next(unsent, None):
                    connections[descriptor].sendall(request)


def compare_concurrent(
    servers: Sequence[tuple[int, psutil.Process]], requests: Sequence[list[bytes]]
) -> tuple[object, ...]:
    """Return a table row for distinct cues, whose search misses the CPU's caches."""
    cpu_seconds = np.zeros(2)
    for _ in range(ROUND_COUNT):
        for index, (port, process) in enumerate(servers):
            send_requests = partial(send_concurrently, port, requests[index])
            cpu_seconds[index] += measure_cpu_seconds(process, send_requests)[0]
    rates = ROUND_COUNT * len(requests[0]) / cpu_seconds
    name = f"{CONNECTION_COUNT} connections, distinct cues, recalls per CPU second"
    return name, *rates, rates[0] / rates[1]


def compare_serial(
    name: str, servers: Sequence[tuple[int, psutil.Process]], requests: Sequence[list[bytes]]
) -> tuple[list[tuple[object, ...]], list[list[bytes]]]:
    """Return table rows and each server's responses, from interleaved rounds."""
    latencies, responses, cpu_seconds = [[], []], [[], []], [0.0, 0.0]
    call_count = len(requests[0])
    for start in range(0, call_count, step := call_count // ROUND_COUNT):
        for index, (port, process) in enumerate(servers):
            chunk = requests[index][start : start + step]
            seconds, result = measure_cpu_seconds(process, partial(send_serially, port, chunk))
            cpu_seconds[index] += seconds
            latencies[index] += result[0]
            responses[index] += result[1]
    figures = {
        "p50": [statistics.median(times) * 1e6 for times in latencies],
        "server CPU": [seconds / call_count * 1e6 for seconds in cpu_seconds],
    }
    rows = [(f"{name}, {key} in µs", *pair, pair[1] / pair[0]) for key, pair in figures.items()]
    return rows, responses


def run_wrk(port: int, cue: Floats, script: Path) -> tuple[int, float]:
    """Return the number of recalls of `cue` in one second of load, and their rate."""
    body = to_proto(RecallRequest("glosses", cue[None], min_score=-1)).SerializeToString()
    escaped_body = "".join(f"\\{byte:03}" for byte in body)
    script.write_text(f'wrk.method = "POST"\nwrk.body = "{escaped_body}"\n')
    command = ["wrk", "-t1", f"-c{CONNECTION_COUNT}", "-d1s", "-s", str(script)]
    command += ["-H", f"Content-Type: {UNARY_PROTO}", "-H", f"Authorization: {AUTHORIZATION}"]
    output = subprocess.check_output([*command, f"http://127.0.0.1:{port}{PATHS['recall']}"])
    assert b"Non-2xx" not in output and b"errors" not in output, output
    count, rate = re.search(rb"(\d+) requests in.*Requests/sec:\s*(\S+)", output, re.S).groups()
    return int(count), float(rate)


def run_redis_benchmark(port: int, cue: Floats) -> tuple[int, float]:
    """Return the number of searches for `cue` that were sent, and their rate."""
    command = ["redis-benchmark", "-h", "127.0.0.1", "-p", str(port), "--csv"]
    command += ["-c", str(CONNECTION_COUNT), "-n", str(REDIS_CALL_COUNT)]
    search = ["VSIM", "glosses", "FP32", cue.tobytes(), *VSIM_FLAGS]
    output = subprocess.check_output([*command, *search])
    return REDIS_CALL_COUNT, float(re.findall(rb'","([\d.]+)', output)[-7])


def compare_capacity(
    servers: Sequence[tuple[int, psutil.Process]], cues: Floats, script: Path
) -> list[tuple[object, ...]]:
    """Return table rows. redis-benchmark repeats one command, so each round has one cue."""
    totals = np.zeros((2, 3))
    # A command-line argument cannot contain a zero byte.
    for cue in np.maximum(cues[:REPEATED_CUE_COUNT].view(np.uint8), 1).view(np.float32):
        generators = (partial(run_wrk, script=script), run_redis_benchmark)
        for index, ((port, process), generate) in enumerate(zip(servers, generators, strict=True)):
            seconds, (count, rate) = measure_cpu_seconds(process, partial(generate, port, cue))
            totals[index] += count, seconds, count / rate
    counts, cpu_seconds, wall_seconds = totals.T
    figures = {"second": counts / wall_seconds, "CPU second": counts / cpu_seconds}
    return [
        (f"{CONNECTION_COUNT} connections, one cue, recalls per {unit}", *pair, pair[0] / pair[1])
        for unit, pair in figures.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, help="Directory that keeps both built indexes.")
    cache, data = parser.parse_args().cache, load_wordnet()
    keys, cues, targets = data.keys, data.test.vectors, data.test.targets
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=".")))
        cache = cache or directory / "cache"
        cache.mkdir(exist_ok=True)
        if not (cache / "dump.rdb").exists():
            with run_redis(cache) as (client, _, _):
                for row, key in enumerate(keys):
                    client.execute_command("VADD", "glosses", "FP32", key.tobytes(), row)
                client.save()
        server = stack.enter_context(Server(directory / "amserve", "--api-key", WRITE_KEY))
        db = stack.enter_context(amserve.connect(server.address, api_key=WRITE_KEY))
        if (snapshot := cache / "glosses.safetensors").exists():
            db.restore("glosses", snapshot)
        else:
            channel = db.create("glosses", kind="sparse", key_dim=keys.shape[1])
            for rows in np.array_split(np.arange(len(keys)), len(keys) // BATCH_SIZE):
                channel.store(keys[rows], ids=rows)
            channel.checkpoint()
            channel.snapshot(snapshot)
        shutil.copy(cache / "dump.rdb", directory)
        client, redis_port, redis_process = stack.enter_context(run_redis(directory))
        client.config_set("appendfsync", "always")
        client.config_set("appendonly", "yes")
        while client.info("persistence")["aof_rewrite_in_progress"]:
            time.sleep(0.1)
        port = int(server.http_address.rpartition(":")[2])
        servers = [(port, psutil.Process(server.process.pid)), (redis_port, redis_process)]

        recalls = [encode_http(RecallRequest("glosses", cue[None], min_score=-1)) for cue in cues]
        vsims = [encode_resp("VSIM", "glosses", "FP32", cue.tobytes(), *VSIM_FLAGS) for cue in cues]
        rows, responses = compare_serial("Serial recall", servers, [recalls * 4, vsims * 4])
        bodies = [response.partition(b"\r\n\r\n")[2] for response in responses[0]]
        ids = [pb.RecallReply.FromString(body).ids.numbers[0] for body in bodies]
        redis_ids = [int(response.split()[2]) for response in responses[1]]
        accuracies = [np.mean(found == np.tile(targets, 4)) for found in (ids, redis_ids)]
        print(f"Recall@1: amserve {accuracies[0]:.4f}, Redis {accuracies[1]:.4f}")
        rows += compare_capacity(servers, cues, directory / "recall.lua")
        rows.append(compare_concurrent(servers, [recalls * 2, vsims * 2]))

        stores, vadds = [], []
        for row, key in enumerate(data.unseen, len(keys)):
            request = StoreRequest("glosses", key[None], ids=[row], request_id=f"{row:024}")
            stores.append(encode_http(request))
            vadds.append(encode_resp("VADD", "glosses", "FP32", key.tobytes(), str(row)))
        rows += compare_serial("Serial durable store", servers, [stores, vadds])[0]
    print_table("Over loopback", ("", "amserve", "Redis", "Speedup"), rows)


if __name__ == "__main__":
    main()
