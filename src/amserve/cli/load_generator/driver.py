"""Schedules and times the calls of one worker process."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from typing import Any

from amserve.api.errors import AmserveError, DeadlineExceeded
from amserve.cli.load_generator.metrics import OK, UNSENT, WRONG, RunMetrics, iterate_buckets
from amserve.cli.load_generator.plan import Plan
from amserve.cli.load_generator.workload import VerificationError, Workload

# These bound memory. Further calls wait unsent, and the wait counts towards their latency.
_MAX_PENDING_CALLS = 4096
_MAX_PENDING_BYTES = 256 << 20
_MAX_BURST = 32  # overdue calls that are started without yielding to the event loop
_TIMED_OUT = DeadlineExceeded.reason


class Driver:
    """Runs an open or a closed loop. Times are seconds since the end of the warm-up.

    Args:
        plan: Parameters of the test.
        workload: Makes and verifies the calls.
        worker_index: Index of this worker process.
    """

    def __init__(self, plan: Plan, workload: Workload, worker_index: int) -> None:
        self._plan, self._workload, self._worker_index = plan, workload, worker_index
        self._time_origin = 0.0
        self._metrics = RunMetrics(plan)
        self._tasks: set[asyncio.Task[None]] = set()
        weights = [plan.mix[operation] for operation in plan.operations]
        operations = random.Random(worker_index).choices(plan.operations, weights, k=100_003)
        self._operations = itertools.cycle(operations)
        self._timeout_message = f"no response within timeout={plan.timeout:g} s"

    async def run_load(self, warmup_start: float) -> RunMetrics:
        """Run the test from `warmup_start`, a `time.monotonic` value that all workers share."""
        self._time_origin = warmup_start + self._plan.warmup
        plan, start_time, start_cpu_time = self._plan, self._get_time(), time.process_time()
        with suppress(TimeoutError):
            async with asyncio.timeout(plan.duration + plan.timeout - start_time):
                if plan.rate:
                    await self._run_open_loop(plan.rate)
                else:
                    for _ in plan.get_caller_indices(self._worker_index):
                        self._start_task(self._run_closed_loop())
                await asyncio.gather(*self._tasks)
        elapsed_seconds = max(self._get_time(), plan.duration) - start_time
        self._metrics.cpu_utilisation = (time.process_time() - start_cpu_time) / elapsed_seconds
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(plan.timeout):
                checks = map(self._await_outcome, self._workload.create_final_checks())
                self._metrics.unmeasured_wrong_count += (await asyncio.gather(*checks)).count(WRONG)
        return self._metrics

    def _get_time(self) -> float:
        return time.monotonic() - self._time_origin

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._discard_task)

    def _discard_task(self, task: asyncio.Task[None]) -> None:
        # A task that raised is retained, so that `run_load` propagates its exception.
        if task.cancelled() or not task.exception():
            self._tasks.discard(task)

    async def _run_closed_loop(self) -> None:
        while (now := self._get_time()) < self._plan.duration:
            await self._measure_call(now)

    async def _run_open_loop(self, rate: float) -> None:
        plan, metrics = self._plan, self._metrics
        arrivals = plan.get_arrival_indices(self._worker_index, plan.warmup + plan.duration)
        max_pending = min(_MAX_PENDING_CALLS, _MAX_PENDING_BYTES // (plan.batch * plan.row_bytes))
        semaphore = asyncio.Semaphore(max(max_pending, 1))
        sent_count, unblocked_time = 0, -plan.warmup

        async def send_call(scheduled_time: float, ready_time: float) -> None:
            nonlocal sent_count
            sent_count += 1
            if scheduled_time >= 0:
                metrics.send_lag.record_value(int((self._get_time() - ready_time) * 1e6))
            await self._measure_call(scheduled_time)
            semaphore.release()

        try:
            for count, arrival_index in enumerate(arrivals):
                scheduled_time = arrival_index / rate - plan.warmup
                if (delay := scheduled_time - self._get_time()) > 0 or count % _MAX_BURST == 0:
                    await asyncio.sleep(delay)
                was_blocked = semaphore.locked()
                await semaphore.acquire()
                if was_blocked:
                    unblocked_time = self._get_time()
                self._start_task(send_call(scheduled_time, max(scheduled_time, unblocked_time)))
        except asyncio.CancelledError:
            # Unsent calls are recorded as having waited until the cancellation.
            warmup_count = len(plan.get_arrival_indices(self._worker_index, plan.warmup))
            now = self._get_time()
            for arrival_index, count in iterate_buckets(arrivals[max(sent_count, warmup_count) :]):
                scheduled_time = max(arrival_index / rate - plan.warmup, 0)
                metrics.record_calls(next(self._operations), UNSENT, scheduled_time, now, count)
                metrics.example_messages[UNSENT] = "still queued when the test ended"
            raise

    async def _measure_call(self, scheduled_time: float) -> None:
        operation, outcome = next(self._operations), _TIMED_OUT
        try:
            outcome = await self._await_outcome(getattr(self._workload, operation)())
        finally:
            end_time = self._get_time()
            if outcome == OK and end_time - scheduled_time > self._plan.timeout:
                outcome = _TIMED_OUT
            if outcome == _TIMED_OUT:
                self._metrics.example_messages.setdefault(_TIMED_OUT, self._timeout_message)
            # A closed-loop call that spans the end of the warm-up is measured from that point.
            if scheduled_time < 0 < end_time and not self._plan.rate:
                scheduled_time = 0
            self._metrics.record_calls(operation, outcome, scheduled_time, end_time)

    async def _await_outcome(self, call: Awaitable[None]) -> str:
        try:
            await call
        except (AmserveError, VerificationError) as error:
            outcome = error.reason if isinstance(error, AmserveError) else WRONG
            self._metrics.example_messages.setdefault(outcome, str(error))
            await asyncio.sleep(0)  # a call that fails without suspending must not starve others
            return outcome
        return OK
