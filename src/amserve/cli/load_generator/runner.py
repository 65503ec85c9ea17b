"""Runs a load test, and cleans up its channel and worker processes."""

import asyncio
import gc
import multiprocessing
import secrets
import selectors
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import amserve
from amserve import aio
from amserve.api.errors import AmserveError, InvalidArgument, NotFound, Unavailable
from amserve.cli.load_generator import workload
from amserve.cli.load_generator.driver import Driver
from amserve.cli.load_generator.metrics import RunMetrics
from amserve.cli.load_generator.plan import Plan
from amserve.cli.output import print_note
from amserve.memories import get_memory_type

_CHANNEL_PREFIX = "loadtest-"
# Extra time for a worker to start or to report when processes far outnumber cores.
_WORKER_GRACE_SECONDS = 120.0


def run_load_test(plan: Plan, address: str, settings: Mapping[str, Any]) -> RunMetrics:
    """Run a test in a temporary channel, and return the merged metrics of all workers.

    Args:
        plan: Parameters of the test.
        address: Address of the server.
        settings: Keywords of `amserve.connect`.
    """
    with ExitStack() as stack:
        db = stack.enter_context(amserve.connect(address, **{**settings, "timeout": plan.timeout}))
        channel = stack.enter_context(_create_temporary_channel(db, plan))
        pipes = [
            stack.enter_context(_spawn_worker(plan, address, settings, channel.name, worker_index))
            for worker_index in range(plan.processes)
        ]
        print_note(f"Storing {plan.entries:,} entries in {channel.name}")
        for batch in workload.generate_static_entries(plan):
            channel.store(**workload.get_store_keywords(plan, batch))
        if "train" in plan.operations:  # fail before the test if the kind has no `train`
            channel.train(**workload.generate_train_keywords(plan, np.random.default_rng(2)))
        for pipe in pipes:
            _receive_message(pipe, plan.timeout)
        print_note(f"Warming up for {plan.warmup:g} s, then measuring for {plan.duration:g} s")
        warmup_start = time.monotonic() + 0.05
        for pipe in pipes:
            pipe.send(warmup_start)
        metrics, timeout = RunMetrics(plan), plan.warmup + plan.duration + 2 * plan.timeout
        for pipe in pipes:
            metrics.merge_from(_receive_message(pipe, timeout))
        return metrics


@contextmanager
def _create_temporary_channel(db: amserve.Database, plan: Plan) -> Iterator[amserve.Channel]:
    name = _CHANNEL_PREFIX + secrets.token_hex(8)
    options = {"key_dim": plan.key_dim, "value_dim": plan.value_dim, **plan.options}
    if "capacity" in get_memory_type(plan.kind).options_type.__struct_fields__:
        options.setdefault("capacity", plan.max_entries)
    requirement = f"the test requires a capacity of {plan.max_entries:,} entries"
    may_exist = True
    try:
        try:
            channel = db.create(name, plan.kind, **options)
        except AmserveError as error:
            may_exist = isinstance(error, Unavailable)
            if isinstance(error, InvalidArgument) and error.argument == "capacity":
                raise InvalidArgument(f"{error} ({requirement})", argument="capacity") from None
            raise
        # Evictions and rejections by a channel that is too small would be reported as faults.
        capacity = channel.info()["capacity"]
        if capacity == 0:
            raise InvalidArgument(f"--kind {plan.kind} stores no entries", argument="kind")
        if capacity is not None and capacity < plan.max_entries:
            message = f"{requirement}, but this {plan.kind} channel has capacity={capacity}"
            raise InvalidArgument(message, argument="capacity", limit=capacity)
        yield channel
    finally:
        try:
            if may_exist:
                db.drop(name)
        except AmserveError as error:
            if not isinstance(error, NotFound):
                print_note(f"Could not drop the test's channel ({error}); run: amserve drop {name}")


@contextmanager
def _spawn_worker(*arguments: Any) -> Iterator[Connection]:
    """Start `_run_worker` with `arguments`, yield a pipe to it, and kill it on exit."""
    context = multiprocessing.get_context("spawn")  # gRPC is not fork-safe
    parent_pipe, child_pipe = context.Pipe()
    process = context.Process(target=_run_worker, args=(child_pipe, *arguments), daemon=True)
    with child_pipe:
        process.start()
    try:
        yield parent_pipe
    finally:
        process.kill()
        process.join()
        parent_pipe.close()


def _receive_message(pipe: Connection, timeout: float) -> Any:
    """Return a worker's next message, or raise the error that it sent."""
    try:
        if not pipe.poll(timeout := timeout + _WORKER_GRACE_SECONDS):
            raise AmserveError(f"a load test worker did not respond within {timeout:g} s")
        message = pipe.recv()
    except EOFError, ConnectionError:
        raise AmserveError("a load test worker exited unexpectedly") from None
    if isinstance(message, AmserveError):
        raise message
    return message


def _run_worker(
    pipe: Connection, plan: Plan, address: str, settings: dict[str, Any], channel: str, index: int
) -> None:
    """Connect, signal readiness, receive the start time, run the load, and send the metrics."""

    async def connect_and_run() -> RunMetrics:
        try:
            async with asyncio.timeout(plan.timeout):
                # The driver enforces the timeout, which is cheaper than one timer per call.
                db = await aio.connect(address, **{**settings, "timeout": None})
        except TimeoutError:
            raise Unavailable(f"{address} did not respond within {plan.timeout:g} s") from None
        driver = Driver(plan, workload.Workload(plan, db[channel], index), index)
        gc.freeze()
        pipe.send(None)
        warmup_start = await asyncio.to_thread(pipe.recv)
        # The pipe becomes readable again only at EOF, when the parent has exited.
        asyncio.get_running_loop().add_reader(pipe, signal.raise_signal, signal.SIGKILL)
        return await driver.run_load(warmup_start)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent cleans up and kills this process
    # epoll and uvloop round timers to a millisecond, which is longer than a call.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    try:
        pipe.send(loop.run_until_complete(connect_and_run()))
    except AmserveError as error:
        pipe.send(error)
