"""Merging of concurrent recalls, for a transport whose connections carry one request at a time.

A batch is executed as one ordinary request, so its members share its retries and its timeout.
"""

import asyncio
import copy
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any

from amserve.api.errors import AmserveError
from amserve.api.messages import Request, concatenate_rows
from amserve.transport.merging import (
    MAX_MERGED_REQUESTS,
    depends_on_batch,
    get_merge_key,
    split_response,
)

# Up to this many concurrent recalls are sent separately, which gives them the lowest latency.
_MAX_UNMERGED_CALLERS = 4
# The longest that a batch collects members while its predecessor is in flight.
_MAX_MERGE_DELAY_SECONDS = 0.005
# Beyond this, the batches of an event loop keep collecting members instead of opening connections.
_MAX_ASYNC_BATCHES = 32
# Half the default window of `recall_stream`, so one batch runs while the other is consumed.
_PIPELINE_BATCH_SIZE = 16
# The server holds each response until it is read, so later batches wait in the client.
_MAX_PIPELINED_BATCHES = 8

type _Execute = Callable[[Request], Any]


class _Batch:
    """Requests that are sent as one.

    Attributes:
        outcomes: Once complete, each member's response or error, or None if it must be resent.
        lock: Held by the member that executes the batch.
        pending_lock: Locked until completion. Only the successor acquires it, with a timeout.
        wait_for_response: Set while a pipelined request has been sent but not read.
    """

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.requests: list[Request] = []
        self.is_open = True
        self.outcomes: list[Any] | None = None
        self.lock, self.pending_lock = threading.RLock(), threading.Lock()
        self.pending_lock.acquire()
        self.wait_for_response: Callable[[], Any] | None = None

    def complete(self, get_response: Callable[[], Any]) -> None:
        try:
            outcome = get_response()
        except AmserveError as error:
            outcome = copy.copy(error)  # without the traceback, which refers to this batch
        self.outcomes = _split_outcome(self.requests, outcome)
        self.pending_lock.release()

    def get_response(self, index: int, execute: _Execute) -> Any:
        assert self.outcomes is not None
        outcome = self.outcomes[index]
        if isinstance(outcome, AmserveError):
            raise copy.copy(outcome)
        return execute(self.requests[index]) if outcome is None else outcome


class ThreadRecallMerger:
    """Merges the recalls of concurrent threads. One caller of each batch does its I/O.

    The main thread never joins a batch. An exception from a signal handler can arrive between the
    acquisition of a lock and its `with` block, which would leave the other members blocked.

    Args:
        execute: Sends one request, with retries, and returns its response.
    """

    def __init__(self, execute: _Execute) -> None:
        self._execute = execute
        # Unlike a counter, a set of thread ids stays valid if an interrupt skips an update.
        self._callers: set[int] = set()
        self._main_thread_id = threading.main_thread().ident
        self._newest_batches: dict[Hashable, _Batch] = {}
        self._lock = threading.Lock()

    def execute_recall(self, request: Request) -> Any:
        """Return the response to the recall `request`."""
        callers, thread_id = self._callers, threading.get_ident()
        try:
            callers.add(thread_id)
            if (
                len(callers) > _MAX_UNMERGED_CALLERS
                and thread_id != self._main_thread_id
                and (key := get_merge_key(request))
            ):
                return self._execute_merged(request, key)
            return self._execute(request)
        finally:
            callers.discard(thread_id)

    def _execute_merged(self, request: Request, key: Hashable) -> Any:
        predecessor = None
        with self._lock:
            batch = self._newest_batches.get(key)
            if not (batch and batch.is_open and len(batch.requests) < MAX_MERGED_REQUESTS):
                predecessor, batch = batch, _Batch(key)
                self._newest_batches[key] = batch
            index = len(batch.requests)
            batch.requests.append(request)
        with batch.lock:
            if batch.outcomes is None:
                self._execute_batch(batch, predecessor)
        return batch.get_response(index, self._execute)

    def _execute_batch(self, batch: _Batch, predecessor: _Batch | None) -> None:
        if predecessor:
            predecessor.pending_lock.acquire(timeout=_MAX_MERGE_DELAY_SECONDS)
        with self._lock:
            batch.is_open = False
        batch.complete(partial(self._execute, concatenate_rows(batch.requests)))
        with self._lock:
            if self._newest_batches.get(batch.key) is batch:
                del self._newest_batches[batch.key]


class RequestPipeline:
    """Implements `Backend.submit` without a thread.

    A batch is sent when it is full or when a member is awaited. Only its members refer to it
    strongly, so discarding them closes its connection, which cancels it on the server.

    Each thread submits to its own pipeline, and any thread may wait. The locks are reentrant, so
    one that an interrupt leaves acquired does not block the thread's later streams.

    Args:
        execute: Sends one request, with retries, and returns its response.
        start: Sends one request, and returns a function that returns its response.
    """

    def __init__(self, execute: _Execute, start: Callable[[Request], Callable[[], Any]]) -> None:
        self._execute, self._start = execute, start
        self._open_batches = weakref.WeakValueDictionary[Hashable, _Batch]()
        self._full_batches = weakref.WeakKeyDictionary[_Batch, None]()  # an ordered set
        self._sent_batches = weakref.WeakSet[_Batch]()
        self._lock = threading.RLock()

    def submit(self, request: Request) -> Callable[[], Any]:
        """Queue `request`, and return a function that blocks until it can return the response."""
        key = get_merge_key(request)
        with self._lock:
            batch = self._open_batches.get(key)
            if not (batch and batch.is_open):
                batch = self._open_batches[key] = _Batch(key)
            index = len(batch.requests)
            batch.requests.append(request)
            if is_full := key is None or index + 1 == _PIPELINE_BATCH_SIZE:
                batch.is_open = False
                self._full_batches[batch] = None
        if is_full:
            self._send_full_batches()
        return partial(self._wait_for_member, batch, index)

    def _send_full_batches(self) -> None:
        while len(self._sent_batches) < _MAX_PIPELINED_BATCHES:
            with self._lock:
                if (batch := next(iter(self._full_batches), None)) is None:
                    return
                del self._full_batches[batch]
            with batch.lock:
                if batch.outcomes is None:
                    batch.wait_for_response = self._start(concatenate_rows(batch.requests))
                    self._sent_batches.add(batch)

    def _wait_for_member(self, batch: _Batch, index: int) -> Any:
        if batch.outcomes is None:
            with self._lock:
                batch.is_open = False
                self._full_batches.pop(batch, None)
            with batch.lock:
                if batch.outcomes is None:
                    wait, batch.wait_for_response = batch.wait_for_response, None
                    batch.complete(wait or partial(self._execute, concatenate_rows(batch.requests)))
            self._sent_batches.discard(batch)
            self._send_full_batches()
        return batch.get_response(index, self._execute)


class _TaskBatch:
    """Recalls that are sent as one by `task`, with one future per member."""

    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.futures: list[asyncio.Future[Any]] = []
        self.start_time = time.monotonic()


class TaskRecallMerger:
    """Merges the recalls that tasks start in one iteration of the running event loop.

    Args:
        execute: Sends one request, with retries, and returns its response. The second argument is
            the `time.monotonic()` from which the timeout counts, or None for the present.
    """

    def __init__(self, execute: Callable[[Request, float | None], Awaitable[Any]]) -> None:
        self._execute = execute
        self._loop = asyncio.get_running_loop()
        self._caller_count = 0
        self._open_batches: dict[Hashable, _TaskBatch] = {}
        self._batch_slots = asyncio.Semaphore(_MAX_ASYNC_BATCHES)

    async def execute_recall(self, request: Request) -> Any:
        """Return the response to the recall `request`."""
        self._caller_count += 1
        try:
            if self._caller_count > _MAX_UNMERGED_CALLERS and (key := get_merge_key(request)):
                batch, future = self._open_batches.get(key), self._loop.create_future()
                if batch is None or len(batch.requests) == MAX_MERGED_REQUESTS:
                    batch = self._open_batches[key] = _TaskBatch()
                    batch.task = self._loop.create_task(self._execute_batch(key, batch))
                batch.requests.append(request)
                batch.futures.append(future)
                try:
                    outcome = await future
                except asyncio.CancelledError:
                    if all(member.done() for member in batch.futures):
                        self._close_batch(key, batch)
                        batch.task.cancel()
                    raise
                if isinstance(outcome, Exception):
                    raise copy.copy(outcome)
                if outcome is not None:
                    return outcome
            return await self._execute(request, None)
        finally:
            self._caller_count -= 1

    async def _execute_batch(self, key: Hashable, batch: _TaskBatch) -> None:
        await asyncio.sleep(0)  # with an eager task factory, no member has joined yet
        try:
            async with self._batch_slots:
                self._close_batch(key, batch)
                outcome = await self._execute(concatenate_rows(batch.requests), batch.start_time)
        except Exception as error:  # raised by each member
            outcome = error
        for future, item in zip(
            batch.futures, _split_outcome(batch.requests, outcome), strict=True
        ):
            if not future.done():
                future.set_result(item)

    def _close_batch(self, key: Hashable, batch: _TaskBatch) -> None:
        if self._open_batches.get(key) is batch:
            del self._open_batches[key]


def _split_outcome(requests: list[Request], outcome: Any) -> list[Any]:
    """Return each request's response or error, or None if it must be resent separately."""
    if len(requests) == 1:
        return [outcome]
    if not isinstance(outcome, Exception):
        return list(split_response(requests, outcome))
    must_resend = isinstance(outcome, AmserveError) and depends_on_batch(outcome)
    return [None if must_resend else outcome] * len(requests)
