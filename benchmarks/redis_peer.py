"""`sparse` over HTTP and gRPC against Redis vector sets, on WordNet-100k.

Needs `redis-server` 8 on PATH. amserve checks an API key, records metrics and syncs every write.
Redis has no password, and has persistence only in the section `durable`. Its searches are timed
with and without NOTHREAD, and the faster is reported.
"""

import asyncio
import inspect
import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import redis
import redis.asyncio
import redis.utils
import uvloop

import amserve
import amserve.aio
from amserve.arrays import Floats
from benchmarks.timing import call_in_threads, print_table, time_best, time_once
from examples.sample_data import load_wordnet
from tests.support.server import Server, find_free_port

SECTIONS = ("serial", "batch", "threads", "tasks", "durable")
BATCH_SIZE, CONCURRENCY, ROUND_COUNT, DURABLE_STORE_COUNT = 1000, 64, 10, 500
VSIM_FLAG_SETS = ((), ("NOTHREAD",))
API_KEY = "benchmark-key"

type Call = Callable[[Any], Any]


@contextmanager
def run_redis_server(directory: str) -> Iterator[int]:
    """Yield the loopback port of a redis-server that has loaded any dump in `directory`."""
    port = find_free_port()
    program = shutil.which("redis-server") or sys.exit("redis-server is not on PATH")
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", directory]
    with subprocess.Popen([program, *flags], stdout=subprocess.DEVNULL) as process:
        try:
            for _ in range(600):
                with suppress(redis.RedisError):
                    redis.Redis("127.0.0.1", port).dbsize()
                    break
                time.sleep(0.05)
            yield port
        finally:
            process.kill()


def build_vsim(cue: Floats, flags: Sequence[str]) -> tuple[Any, ...]:
    return "VSIM", "glosses", "FP32", cue.tobytes(), "COUNT", 1, "EF", 16, *flags


def build_vadd(key: Floats, entry_id: int) -> tuple[Any, ...]:
    return "VADD", "glosses", "FP32", key.tobytes(), entry_id


def search_redis(client: Any, flags: Sequence[str], cue: Floats) -> Any:
    return client.execute_command(*build_vsim(cue, flags))


def execute_pipelined(client: Any, commands: Sequence[tuple[Any, ...]]) -> list[Any]:
    responses = []
    for batch in itertools.batched(commands, BATCH_SIZE, strict=False):
        pipeline = client.pipeline(transaction=False)
        for command in batch:
            pipeline.execute_command(*command)
        responses += pipeline.execute()
    return responses


async def measure_p50(calls: Sequence[Call], arguments: np.ndarray) -> list[float]:
    """Return each call's median seconds over all `arguments`, in interleaved rounds."""
    samples: list[list[float]] = [[] for _ in calls]
    for chunk in np.array_split(arguments, ROUND_COUNT):
        for call, times in zip(calls, samples, strict=True):
            for argument in chunk:
                start_time = time.perf_counter()
                if inspect.iscoroutine(result := call(argument)):
                    await result
                times.append(time.perf_counter() - start_time)
    return list(map(statistics.median, samples))


async def call_in_tasks(call: Callable[[Floats], Awaitable[Any]], cues: Floats) -> None:
    async def send_chunk(chunk: Floats) -> None:
        for cue in chunk:
            await call(cue)

    await asyncio.gather(*map(send_chunk, np.array_split(cues, CONCURRENCY)))


class Comparison:
    """Both servers and their clients. Lists of calls and of times are ordered HTTP, gRPC, Redis.

    Args:
        stack: Stops the servers and the clients.
        redis_dump: A saved vector set to load instead of timing its construction, or None.
    """

    def __init__(self, stack: ExitStack, redis_dump: str | None) -> None:
        data = load_wordnet()
        self.keys, self.cues, self.targets = data.keys, data.test.vectors, data.test.targets
        self.rows: list[tuple[Any, ...]] = []
        directory = stack.enter_context(tempfile.TemporaryDirectory(dir="."))
        if redis_dump:
            shutil.copy(redis_dump, Path(directory, "dump.rdb"))
        port = stack.enter_context(run_redis_server(directory))
        server = Server(f"{directory}/amserve", env={"AMSERVE_API_KEY": API_KEY})
        stack.enter_context(server)
        self.redis = redis.Redis("127.0.0.1", port)
        self.runner = stack.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
        async_redis = redis.asyncio.Redis(host="127.0.0.1", port=port)
        stack.callback(lambda: self.runner.run(async_redis.aclose()))
        self.databases, async_databases = [], []
        for address in (server.http_address, server.address):
            self.databases.append(stack.enter_context(amserve.connect(address, api_key=API_KEY)))
            async_databases.append(self.runner.run(amserve.aio.connect(address, api_key=API_KEY)))
            stack.callback(lambda db=async_databases[-1]: self.runner.run(db.close()))
        self._load_keys(is_timed=not redis_dump)
        self.recalls = self._build_recalls(self.databases, self.redis)
        self.async_recalls = self._build_recalls(async_databases, async_redis)

    def print_accuracy(self) -> None:
        responses = execute_pipelined(self.redis, [build_vsim(cue, ()) for cue in self.cues])
        id_lists = self.recalls[0](self.cues).ids, [int(response[0]) for response in responses]
        ours, theirs = (np.mean(ids == self.targets) for ids in id_lists)
        version = self.redis.info()["redis_version"]
        print(f"Recall@1: amserve {ours:.4f}, Redis {version} {theirs:.4f}")

    def measure_serial(self) -> None:
        for name, calls in (("sync", self.recalls), ("async", self.async_recalls)):
            self._add_latency(f"One recall, {name}", self.runner.run(measure_p50(calls, self.cues)))

    def measure_batch(self) -> None:
        batches = np.array_split(self.cues, len(self.cues) // BATCH_SIZE)
        jobs = [lambda call=call: list(map(call, batches)) for call in self.recalls[:2]]
        for flags in VSIM_FLAG_SETS:
            commands = [build_vsim(cue, flags) for cue in self.cues]
            jobs.append(partial(execute_pipelined, self.redis, commands))
        # Timed apart from Redis, so that they get many rounds.
        times = time_best(*jobs[:2], seconds=2) + time_best(*jobs[2:])
        self._add_throughput("Batched recalls", len(self.cues), times)

    def measure_threads(self) -> None:
        cues = np.tile(self.cues, (3, 1))
        jobs = [partial(call_in_threads, call, cues, CONCURRENCY) for call in self.recalls]
        self._add_throughput(f"{CONCURRENCY} threads, recalls", len(cues), time_best(*jobs))

    def measure_tasks(self) -> None:
        cues = np.tile(self.cues, (3, 1))
        jobs = [
            lambda call=call: self.runner.run(call_in_tasks(call, cues))
            for call in self.async_recalls
        ]
        self._add_throughput(f"{CONCURRENCY} tasks, recalls", len(cues), time_best(*jobs))

    def measure_durable(self) -> None:
        """Time single stores of new keys into the full sets. This changes them, so it runs last."""
        self.redis.config_set("appendfsync", "always")
        self.redis.config_set("appendonly", "yes")
        while any(map(self.redis.info().get, ("aof_rewrite_in_progress", "aof_rewrite_scheduled"))):
            time.sleep(0.1)
        new_keys, new_ids = iter(self.cues), itertools.count(len(self.keys))
        calls = [
            lambda _, store=db["glosses"].store: store(next(new_keys), ids=next(new_ids))
            for db in self.databases
        ]
        calls.append(
            lambda _: self.redis.execute_command(*build_vadd(next(new_keys), next(new_ids)))
        )
        times = self.runner.run(measure_p50(calls, np.arange(DURABLE_STORE_COUNT)))
        self._add_latency("One durable store", times)

    def _load_keys(self, is_timed: bool) -> None:
        keys, times = self.keys, []

        def store_keys(channel: amserve.Channel) -> None:
            for start in range(0, len(keys), BATCH_SIZE):
                stop = start + BATCH_SIZE
                channel.store(keys[start:stop], ids=range(start, stop))

        for index, db in enumerate(self.databases if is_timed else self.databases[:1]):
            if index:
                db.drop("glosses")
            channel = db.create("glosses", kind="sparse", key_dim=keys.shape[1])
            times.append(time_once(partial(store_keys, channel)))
            channel.checkpoint()
        if is_timed:
            commands = list(map(build_vadd, keys, itertools.count()))
            times.append(time_once(partial(execute_pipelined, self.redis, commands)))
            self._add_throughput("Batched stores", len(keys), times)

    def _build_recalls(self, databases: list[Any], redis_client: Any) -> list[Call]:
        calls = [partial(db["glosses"].recall, min_score=-1) for db in databases]
        return calls + [partial(search_redis, redis_client, flags) for flags in VSIM_FLAG_SETS]

    def _add_latency(self, name: str, times: list[float]) -> None:
        times = [*times[:2], min(times[2:])]
        self.rows.append((f"{name}, p50 in µs", *(t * 1e6 for t in times), times[2] / times[0]))

    def _add_throughput(self, name: str, count: int, times: list[float]) -> None:
        times = [*times[:2], min(times[2:])]
        self.rows.append((f"{name} per second", *(count / t for t in times), times[2] / times[0]))


@click.command(help=__doc__)
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
@click.option(
    "--redis-dump",
    type=click.Path(exists=True, dir_okay=False),
    help="Load the vector set `glosses` from this RDB file, and skip the batched stores.",
)
def main(sections: tuple[str, ...], redis_dump: str | None) -> None:
    if not redis.utils.HIREDIS_AVAILABLE:
        sys.exit("hiredis is not installed, and redis-py is slower without it")
    with ExitStack() as stack:
        comparison = Comparison(stack, redis_dump)
        comparison.print_accuracy()
        for section in SECTIONS:
            if section in (sections or SECTIONS):
                getattr(comparison, f"measure_{section}")()
    header = ("", "HTTP", "gRPC", "Redis", "HTTP over Redis")
    print_table("Over loopback", header, comparison.rows)


if __name__ == "__main__":
    main()
