"""Executes requests on the engine without blocking the event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from amserve.api import messages
from amserve.api.errors import AmserveError, NotFound, Unavailable
from amserve.api.limits import MAX_K
from amserve.api.messages import ReadRequest, RecallRequest, RecallResponse, Request
from amserve.api.validation import check_request
from amserve.engine.aliases import build_lag_error, follows_alias
from amserve.engine.channel import MAX_SHORT_READ_ROWS, Channel
from amserve.engine.engine import Engine
from amserve.engine.registry import build_not_found_error
from amserve.engine.write_queue import WriteSubmission
from amserve.kernels.parallel import THREAD_COUNT
from amserve.server.admission import AdmissionController, Permit
from amserve.server.audit import record_action
from amserve.server.authorization import FilteredRead
from amserve.server.executor import LEASE_SECONDS, FairExecutor
from amserve.server.metrics import Metrics
from amserve.server.pending_call import PendingCall, catch_errors, to_public_error
from amserve.server.sliced_recall import SlicedRecall, estimate_slice_cues
from amserve.transport.merging import MAX_SHORT_FILTER_LENGTH

# Inline work per iteration of the event loop. Further requests in that iteration go to threads.
_INLINE_BUDGET_SECONDS = 0.005
# The id, label and score of one row of a response.
_ROW_OVERHEAD_BYTES = 64
# More would starve the event loop, and requests would queue in gRPC, which sheds none.
_READ_SLOTS = max(2 * THREAD_COUNT, 4)
_BATCH_SLOTS = _READ_SLOTS // 2
# For this long after a short read, large ones use half their slots, which leaves it some CPU.
_SHORT_READ_PRIORITY_SECONDS = 0.1
# These tasks mostly wait, for a disk or for another replica.
_WRITE_SLOTS, _WAIT_SLOTS = 32, 16
# A larger write spends more time on the CPU than waiting for its sync.
_MAX_SHORT_WRITE_ROWS = 16
_POINT_READ_TYPES = (messages.GetRequest, messages.CountRequest, messages.InfoRequest)
_MODIFYING_TYPES = (messages.MutationRequest, messages.CheckpointRequest)

logger = logging.getLogger(__name__)


class Dispatcher:
    """Runs each request inline or in a thread pool. Used from the event loop only.

    Small and large reads, small and large writes, and waits each have an executor, so that none
    queues behind another.

    Args:
        engine: The database.
        admission: Limits the pending requests.
        metrics: Where completed requests are counted, or None.
    """

    def __init__(
        self, engine: Engine, admission: AdmissionController, metrics: Metrics | None
    ) -> None:
        self.engine = engine
        self.admission = admission
        self._metrics = metrics
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._reads = FairExecutor("amserve-read", _READ_SLOTS, _READ_SLOTS - 1, self._is_blocked)
        self._batches = FairExecutor("amserve-batch", _BATCH_SLOTS, _BATCH_SLOTS, self._is_blocked)
        self._writes = FairExecutor("amserve-write", _WRITE_SLOTS, 1)
        self._bulk_writes = FairExecutor("amserve-bulk", _READ_SLOTS, 1)
        self._waits = FairExecutor("amserve-wait", _WAIT_SLOTS, _WAIT_SLOTS)
        self._recall_tasks: set[asyncio.Task[None]] = set()
        # A commit waits for the sliced recalls that have started, so a client may start only a few.
        self._recall_semaphores: WeakValueDictionary[Hashable, asyncio.Semaphore] = (
            WeakValueDictionary()
        )
        self._inline_seconds = self._short_read_time = 0.0
        self._inline_results: list[tuple[Request, Any, float, str, int]] = []

    def try_execute_inline(
        self, request: Request, arrival_time: float, transport: str = "grpc", call_count: int = 1
    ) -> Any:
        """Execute a read on the event loop if that is cheaper than a switch of threads.

        Args:
            request: Any request.
            arrival_time: `time.perf_counter()` at its arrival.
            transport: The listener's name in the metrics.
            call_count: Number of calls that were merged into `request`.

        Returns:
            The response or the error, or None if the request needs `submit_call`. A merged
            request that fails also gives None, since the error may concern only one of its calls.
        """
        channel = self.engine.find_open_channel(request.channel)
        if channel is None or self._inline_seconds > _INLINE_BUDGET_SECONDS:
            return None
        if (where := getattr(request, "where", None)) and len(where) > MAX_SHORT_FILTER_LENGTH:
            return None
        if type(request) is RecallRequest and not request.options:
            row_count, max_staleness = len(request.cues) * request.k, request.max_staleness
        elif isinstance(request, _POINT_READ_TYPES) and request.row_count <= MAX_SHORT_READ_ROWS:
            row_count, max_staleness = request.row_count, 0
        else:
            return None
        # A commit after the check could make the event loop wait for it, or refit a model.
        lock = channel.long_read_lock
        if not lock.acquire_shared(self, False):
            return None
        try:
            is_quick = channel.can_run_inline(row_count, max_staleness)
            if not (is_quick and self.engine.log.is_current(request)):
                return None
            start_time = time.perf_counter()
            outcome = catch_errors(self.engine.execute, request)
        finally:
            lock.release_shared(self)
        if isinstance(outcome, AmserveError) and (call_count > 1 or isinstance(outcome, NotFound)):
            return None
        if not self._inline_results:
            self._loop.call_soon(self._record_inline_results)
        now = time.perf_counter()
        self._inline_results.append((request, outcome, now - arrival_time, transport, call_count))
        self._inline_seconds += now - start_time
        return outcome

    def submit_call(self, call: PendingCall, permit: Permit) -> None:
        """Queue a call. The writes to a channel are applied in the order in which they start.

        Args:
            call: The call. It never completes before this method returns.
            permit: Its admission, on which the response's memory is reserved. That may raise.
        """
        request = call.request
        row_count = sum(part.row_count for part in call.parts)
        permit.reserve(self._estimate_response_row_bytes(request) * row_count)
        if isinstance(request, messages.WriteRequest):
            on_complete = partial(self._post_outcome, call)
            executor = self._bulk_writes if row_count > _MAX_SHORT_WRITE_ROWS else self._writes
            schedule = partial(self._schedule_flush, executor, call.client)
            submission = WriteSubmission(call.prepare_request, on_complete, schedule)
            self.engine.write_queue.submit(request.channel, [submission])
        elif isinstance(request, _MODIFYING_TYPES):
            self._queue_call(self._writes, call, self.engine.execute)
        elif isinstance(request, messages.StatsRequest):
            self._post_outcome(call, catch_errors(self._get_stats, request.channel))
        elif isinstance(request, FilteredRead):
            self._queue_call(self._waits, call, lambda read: read.execute(self.engine))
        elif not isinstance(request, ReadRequest):
            self._queue_call(self._waits, call, self.engine.execute)
        elif self.engine.log.is_current(request):
            self._queue_read(call, row_count)
        else:
            self._queue_read_after_catch_up(call, request, row_count)

    async def run_in_thread[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`, called in a thread that may wait for the disk."""
        task = partial(function, *arguments)
        return await self._writes.run_task(task, None, task)

    def record_outcome(
        self,
        request: Request,
        outcome: Any,
        seconds: float,
        transport: str = "grpc",
        call_count: int = 1,
    ) -> None:
        """Count a `request` that ended after `seconds` with `outcome`, a response or an error."""
        if metrics := self._metrics:
            name = request.channel if self.engine.find_open_channel(request.channel) else ""
            if isinstance(outcome, AmserveError):
                metrics.record_call(request.verb, name, outcome.reason, seconds, 0, 0, transport)
            elif type(outcome) is RecallResponse and type(request) is RecallRequest:
                found, k = outcome.found, request.k
                hit_count = found.item() if len(found) == 1 else int(np.count_nonzero(found[::k]))
                metrics.record_call(
                    "recall",
                    name,
                    "OK",
                    seconds,
                    len(request.cues),
                    hit_count,
                    transport,
                    call_count,
                    outcome.scores,
                )
            else:
                metrics.record_call(
                    request.verb, name, "OK", seconds, request.row_count, 0, transport
                )
                if type(request) in (messages.DropRequest, messages.DropAliasRequest):
                    metrics.remove_dropped_channels(self.engine)

    def record_rejection(
        self, verb: str, error: AmserveError, arrival_time: float, transport: str = "grpc"
    ) -> None:
        """Count a `verb` request that was rejected with `error` before it reached the engine."""
        if self._metrics:
            seconds = time.perf_counter() - arrival_time
            self._metrics.record_call(verb, "", error.reason, seconds, 0, 0, transport)

    def close(self) -> None:
        """Wait for the calls, which the listeners have cancelled. Runs outside the event loop."""

        async def stop_executors() -> None:
            executors = (self._reads, self._batches, self._writes, self._bulk_writes, self._waits)
            while self._recall_tasks or not all(executor.is_idle for executor in executors):
                await asyncio.sleep(LEASE_SECONDS)
            for executor in executors:
                executor.stop_idle_workers()

        asyncio.run_coroutine_threadsafe(stop_executors(), self._loop).result()

    def _get_stats(self, name: str) -> messages.StatsResponse:
        if self._metrics is None:
            raise Unavailable("this server keeps no statistics, because --metrics is off")
        if self.engine.find_open_channel(name) is None:
            self.engine.log.check_route(name)
            raise build_not_found_error(name)
        return self._metrics.get_stats(name)

    def _record_inline_results(self) -> None:
        """Update the metrics after the responses are sent, so that doing so delays none."""
        for result in self._inline_results:
            self.record_outcome(*result)
        self._inline_results.clear()
        self._short_read_time = time.perf_counter()
        self._inline_seconds = 0.0

    def _estimate_response_row_bytes(self, request: Request) -> int:
        if channel := self.engine.find_open_channel(request.channel):
            if isinstance(request, messages.GetRequest):
                return channel.state.vector_bytes + _ROW_OVERHEAD_BYTES
            if isinstance(request, RecallRequest):
                value_bytes = 4 * (channel.state.memory.value_dim or 0)
                return min(request.k, MAX_K) * (value_bytes + _ROW_OVERHEAD_BYTES)
        return 0

    def _is_blocked(self, lane: tuple[str, str]) -> bool:
        """Return whether a read in `lane` would wait for a commit or for a model update."""
        name, verb = lane
        if (channel := self.engine.find_open_channel(name)) is None:
            return False
        if verb == "recall":
            return not channel.can_run_inline(1)
        return channel.long_read_lock.has_writer

    def _queue_call(
        self, executor: FairExecutor, call: PendingCall, execute: Callable[[Any], Any]
    ) -> None:
        def execute_call() -> Any:
            request = call.prepare_request()
            return request if isinstance(request, AmserveError) else execute(request)

        # A recall that accepts a stale model must not queue behind one that waits for a refit.
        is_stale = getattr(call.request, "max_staleness", 0)
        lane = call.request.channel, "stale_recall" if is_stale else call.request.verb
        executor.submit(lane, call.client, execute_call, partial(self._complete_call, call))

    def _queue_read(self, call: PendingCall, row_count: int) -> None:
        request, engine = call.request, self.engine
        if (channel := engine.find_open_channel(request.channel)) is None:
            self._queue_call(self._waits, call, engine.execute)  # it may be loaded from the disk
        elif type(request) is not RecallRequest:
            is_large = type(request) is messages.ScanRequest or row_count > MAX_SHORT_READ_ROWS
            self._queue_call(self._batches if is_large else self._reads, call, engine.execute)
        elif row_count <= max(estimate_slice_cues(channel, request), 1):
            self._short_read_time = call.arrival_time
            self._queue_call(self._reads, call, self._execute_short_recall)
        else:
            task = self._loop.create_task(self._serve_large_recall(call, channel))
            self._recall_tasks.add(task)
            task.add_done_callback(self._recall_tasks.discard)

    def _queue_read_after_catch_up(
        self, call: PendingCall, request: ReadRequest, row_count: int
    ) -> None:
        def catch_up() -> None:
            if not call.cancelled:
                self.engine.log.run_read(request, lambda _: None)

        def queue_read(error: Exception | None) -> None:
            if error:
                self._complete_call(call, error)
            elif self.engine.log.is_current(request):
                self._queue_read(call, row_count)
            else:
                self._queue_call(self._waits, call, self.engine.execute)

        self._waits.submit((request.channel, request.verb), call.client, catch_up, queue_read)

    def _execute_short_recall(self, request: RecallRequest) -> Any:
        check_request(request)
        return self.engine.log.run_read(
            request, lambda _: self.engine.get_channel(request.channel).recall_slice(request)
        )

    async def _serve_large_recall(self, call: PendingCall, channel: Channel) -> None:
        name, client = channel.name, call.client
        semaphore = self._recall_semaphores.setdefault(
            (name, client), asyncio.Semaphore(_BATCH_SLOTS)
        )
        outcome: Any
        async with semaphore:
            try:
                outcome = await self._recall_in_slices(call, channel)
            except Exception:
                outcome = None
        if outcome is None:
            # The error of a slice counts rows from that slice, or concerns a channel that has been
            # reloaded. The whole request gives the right outcome, and is validated before any work.
            call.parts.append(call.request)
            self._queue_call(self._waits, call, self.engine.execute)
        else:
            self._complete_call(call, outcome)

    async def _recall_in_slices(self, call: PendingCall, channel: Channel) -> Any:
        """Return the response, computed from one state, or the reason not to compute it."""
        lock, client = channel.long_read_lock, call.client

        def generate_outcomes() -> Iterator[Any]:
            request = call.prepare_request()
            if not isinstance(request, RecallRequest):
                yield request
                return
            recall = SlicedRecall(channel, request)
            while not call.cancelled:
                yield recall.run_slice()
            yield call.build_deadline_error("was cancelled")

        run_slice, outcome = generate_outcomes().__next__, None
        try:
            if not lock.acquire_shared(call, blocking=False):
                await self._waits.run_task(lock, client, partial(lock.acquire_shared, call))
            while outcome is None:
                is_shared = (
                    time.perf_counter() < self._short_read_time + _SHORT_READ_PRIORITY_SECONDS
                )
                self._batches.slot_count = _BATCH_SLOTS // 2 if is_shared else _BATCH_SLOTS
                outcome = await self._batches.run_task((channel.name, "recall"), client, run_slice)
            return outcome
        finally:
            lock.release_shared(call)
            if len(self._recall_tasks) == 1:
                self._batches.slot_count = _BATCH_SLOTS

    def _schedule_flush(
        self, executor: FairExecutor, client: Hashable, flush: Callable[[str], None], name: str
    ) -> None:
        """Start a flush from the event loop, so that the writes being parsed join the batch."""
        loop = self._loop
        is_on_loop = threading.get_ident() == self._loop_thread
        call_soon = loop.call_soon if is_on_loop else loop.call_soon_threadsafe
        call_soon(executor.submit, name, client, partial(flush, name), _log_flush_error)

    def _post_outcome(self, call: PendingCall, outcome: Any) -> None:
        self._loop.call_soon_threadsafe(self._complete_call, call, outcome)

    def _complete_call(self, call: PendingCall, outcome: Any) -> None:
        if isinstance(outcome, Exception):
            outcome = to_public_error(outcome)
        request: Any = call.request
        if self.engine.aliases.find_target(request.channel) and follows_alias(request):
            outcome = build_lag_error(request.channel)  # the alias arrived while it was queued
        elif isinstance(outcome, NotFound) and self.engine.aliases.is_stale(request):
            outcome = build_lag_error(request.alias)  # the old channel has been dropped
        record_action(call.key_name, request, outcome, call.transport)
        self.record_outcome(
            call.request, outcome, time.perf_counter() - call.arrival_time, call.transport
        )
        on_complete = call.on_complete
        del call.on_complete  # it may refer to the call, and a cycle would retain the request
        on_complete(outcome)


def _log_flush_error(error: BaseException | None) -> None:
    if error:
        logger.error("a flush of writes failed", exc_info=error)
