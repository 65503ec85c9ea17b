"""The gRPC and HTTP clients, compared with an embedded call plus a gRPC echo round trip."""

import asyncio
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import amserve
from benchmarks.echo import connect_echo, run_echo_server
from benchmarks.everything.measure import Measurement, RunConfig
from benchmarks.everything.workloads import BATCH_SIZE, KEY_DIM, Dataset, Workload
from tests.support.server import Server

_CLIENT_NAMES = ("gRPC sync", "gRPC async", "HTTP sync", "HTTP async")
_MAX_ECHO_ROWS = 1000  # keeps the message under gRPC's default size limit
# A job's name, the number of rows that it transfers, and the call.
type Job = tuple[str, int, Callable[[], Any]]


def measure_clients(workload: Workload, config: RunConfig) -> list[Measurement]:
    """Time each operation through each client, per row."""
    with (
        Server() as server,
        run_echo_server() as echo_address,
        connect_echo(echo_address) as echo,
        amserve.open() as local_db,
        amserve.connect(server.address) as grpc_db,
        amserve.connect(server.http_address) as http_db,
    ):
        data = workload.generate_dataset(config)
        for db, name in [(local_db, "local"), *((grpc_db, name) for name in _CLIENT_NAMES)]:
            channel = workload.create_channel(db, name)
            workload.populate_channel(channel, data, config)
            channel.recall(data.keys[0])

        async def measure_jobs() -> list[Measurement]:
            results = []
            async with (
                await amserve.aio.connect(server.address) as async_grpc_db,
                await amserve.aio.connect(server.http_address) as async_http_db,
            ):
                databases = grpc_db, async_grpc_db, http_db, async_http_db
                remote_channels = map(operator.getitem, databases, _CLIENT_NAMES, strict=True)
                channels = [local_db["local"], *remote_channels]
                job_lists = [_build_jobs(workload, channel, data, config) for channel in channels]
                for (job, row_count, local_call), *remote_jobs in zip(*job_lists, strict=True):
                    echo_rows = min(row_count, _MAX_ECHO_ROWS)
                    local_seconds = await _time_mean(local_call, config)
                    rtt = await _time_mean(partial(echo, bytes(4 * KEY_DIM * echo_rows)), config)
                    baseline = "embedded + echo", local_seconds + rtt * row_count / echo_rows
                    for client, (*_, call) in zip(_CLIENT_NAMES, remote_jobs, strict=True):
                        seconds = await _time_mean(call, config)
                        result = Measurement(f"{job}, {client}", seconds, *baseline)
                        results.append(result.divide_by(row_count))
            return results

        return asyncio.run(measure_jobs())


def _build_jobs(
    workload: Workload, channel: Any, data: Dataset, config: RunConfig
) -> Iterator[Job]:
    entry_count, counter = workload.get_entry_count(config), itertools.count()
    cues = data.sample_cues(entry_count or BATCH_SIZE)
    yield "recall", 1, lambda: channel.recall(cues[next(counter) % BATCH_SIZE])
    yield "recall 1,000, per row", BATCH_SIZE, partial(channel.recall, cues)
    if entry_count:
        batch_size, get_args = min(entry_count, BATCH_SIZE), partial(workload.get_store_args, data)
        yield "overwrite", 1, lambda: channel.store(**get_args(next(counter) % entry_count))
        batch = get_args(slice(batch_size))
        yield "overwrite a batch, per row", batch_size, partial(channel.store, **batch)
        yield "get", 1, lambda: channel.get(data.ids[next(counter) % entry_count])
        yield (
            "update",
            1,
            lambda: channel.update(data.ids[next(counter) % entry_count], payloads=b""),
        )
        yield "scan, per row", entry_count, partial(_scan_entries, channel)
        yield "delete an unknown id", 1, partial(channel.delete, "unknown")
    if workload.train_rows:
        get_train_args = partial(workload.get_train_args, data)
        yield "train", 1, lambda: channel.train(**get_train_args(next(counter) % BATCH_SIZE))
        batch = get_train_args(slice(BATCH_SIZE))
        yield "train 1,000, per row", BATCH_SIZE, partial(channel.train, **batch)


def _scan_entries(channel: Any) -> Any:
    entries = channel.scan()
    return entries if inspect.isawaitable(entries) else list(entries)


async def _time_mean(call: Callable[[], Any], config: RunConfig) -> float:
    """Return the mean seconds per `call`, awaiting its result if that is awaitable."""
    call_count, start_time = 0, perf_counter()
    while call_count < 2 or perf_counter() - start_time < config.min_seconds:
        if inspect.isawaitable(result := call()):
            await result
        call_count += 1
    return (perf_counter() - start_time) / call_count
