"""The queue of pending writes, with group commit.

Group commit is described by DeWitt et al. (1984), "Implementation Techniques for Main Memory
Database Systems".
"""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from queue import SimpleQueue
from typing import Any

import msgspec

from amserve.api.errors import Unavailable
from amserve.api.messages import WriteRequest
from amserve.engine.channel_writer import WriteOutcome
from amserve.engine.idempotency import add_queue_time
from amserve.runtime.signals import DeferredSignals


class WriteSubmission(msgspec.Struct, gc=False, eq=False):
    """A queued write. Its callbacks may be called from any thread, and must not raise.

    Attributes:
        prepare: Called just before the write starts. Returns the request, or an error to complete
            it with, for example because it was cancelled.
        on_complete: Receives the response or the error, once.
        schedule: Called as `schedule(flush, name)` when the write is first in an idle queue. It
            must have `flush(name)` run in a thread that may block, like `Executor.submit`.
    """

    prepare: Callable[[], Any]
    on_complete: Callable[[WriteOutcome], object]
    schedule: Callable[[Callable[[str], None], str], object]


class WriteQueue:
    """A FIFO queue of writes for each channel name. It owns no thread.

    One flush runs per channel at a time, and takes all the writes that arrived during the previous
    one, so that they share a sync. Queues are keyed by name, so they keep their order while a
    replica reloads the channel.

    Args:
        apply_writes: `DatabaseLog.apply_writes`.
    """

    def __init__(
        self, apply_writes: Callable[[str, Sequence[WriteRequest]], list[WriteOutcome]]
    ) -> None:
        self._apply_writes = apply_writes
        self._lock = threading.Lock()
        self._pending: dict[str, list[WriteSubmission]] = {}
        self._flushing: set[str] = set()

    def submit(self, name: str, submissions: list[WriteSubmission]) -> None:
        """Queue writes without blocking.

        Args:
            name: The channel's name.
            submissions: One or more writes, in order.
        """
        with self._lock:
            pending = self._pending.setdefault(name, [])
            was_idle = not pending and name not in self._flushing
            pending += submissions
        if was_idle:
            submissions[0].schedule(self._flush, name)

    def write(self, name: str, requests: Sequence[WriteRequest]) -> list[WriteOutcome]:
        """Queue writes and wait for their outcomes, flushing in this thread when scheduled.

        The first Ctrl-C is deferred until the writes complete. A second one interrupts them.
        """
        with DeferredSignals():
            is_leader = False
            try:
                with self._lock:
                    if is_leader := name not in self._flushing and name not in self._pending:
                        self._flushing.add(name)
                # An idle queue is bypassed, which saves a fifth of the time of a small write.
                return (self._apply_batch if is_leader else self._wait_in_queue)(name, requests)
            finally:
                if is_leader:
                    self._end_flush(name)

    def _wait_in_queue(self, name: str, requests: Sequence[WriteRequest]) -> list[WriteOutcome]:
        events: SimpleQueue[WriteOutcome | None] = SimpleQueue()  # None asks for a flush
        arrival_time, submissions = time.perf_counter(), []
        outcomes: list[WriteOutcome] = []
        for request in requests:
            prepare = partial(add_queue_time, request, arrival_time)
            submissions.append(WriteSubmission(prepare, events.put, lambda *_: events.put(None)))
        try:
            self.submit(name, submissions)
            while len(outcomes) < len(requests):
                if (outcome := events.get()) is None:
                    self._flush(name)
                else:
                    outcomes.append(outcome)
        except BaseException:
            self._withdraw(name, submissions)  # the caller may reuse its arrays after this call
            raise
        return outcomes

    def _flush(self, name: str) -> None:
        """Apply the pending writes, unless another thread is flushing this channel."""
        batch: list[WriteSubmission] = []
        outcomes: list[WriteOutcome] = []
        try:
            with self._lock:
                if name not in self._flushing and (batch := self._pending.pop(name, [])):
                    self._flushing.add(name)
            prepared = [submission.prepare() for submission in batch]
            requests = [item for item in prepared if not isinstance(item, Exception)]
            applied = iter(self._apply_batch(name, requests) if requests else ())
            outcomes = [item if isinstance(item, Exception) else next(applied) for item in prepared]
        finally:
            if batch:
                self._end_flush(name)
            for submission, outcome in zip_longest(batch, outcomes):
                submission.on_complete(outcome or Unavailable("the write was interrupted"))

    def _apply_batch(self, name: str, requests: Sequence[WriteRequest]) -> list[WriteOutcome]:
        try:
            return self._apply_writes(name, requests)
        except Exception as error:
            return [error] * len(requests)

    def _end_flush(self, name: str) -> None:
        with self._lock:
            self._flushing.discard(name)
            pending = self._pending.get(name)
        if pending:
            pending[0].schedule(self._flush, name)

    def _withdraw(self, name: str, submissions: list[WriteSubmission]) -> None:
        with self._lock:
            remaining = [other for other in self._pending.pop(name, ()) if other not in submissions]
            if remaining:
                self._pending[name] = remaining
        if remaining:  # a withdrawn write may have been scheduled to flush them
            remaining[0].schedule(self._flush, name)
