"""A thread pool that is shared fairly between channels and between clients."""

import asyncio
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from queue import SimpleQueue
from typing import Any

# A task that runs for longer is waiting or cannot be divided, so it gives up its slot. This is
# several slices of a recall: otherwise an overloaded CPU would admit ever more threads.
LEASE_SECONDS = 0.02

type _Task = tuple[Callable[[], Any], Callable[[Any], object]]
type _Inbox = SimpleQueue[tuple[_Task, Hashable] | None]
type _QueueIndex = dict[Hashable, dict[Hashable, deque[_Task]]]


class FairExecutor:
    """Runs tasks in threads. Use it from the event loop only.

    Each task belongs to a client and to a lane, which is usually its channel. The next task is
    chosen round-robin by lane and by client in turn, so neither a lane with many clients nor a
    client with many lanes gets over half of the turns while another waits.

    Slots limit the threads that compete for the CPU. A task holds its slot for at most
    LEASE_SECONDS and then continues without one, so blocked tasks exhaust only their own lane.

    Args:
        name: Name of the threads.
        slot_count: Number of slots. The attribute may be changed at any time.
        lane_limit: Limit on the running tasks of one lane, with or without a slot.
        is_blocked: Returns whether a lane's next task is expected to wait. It then takes no slot.
    """

    def __init__(
        self,
        name: str,
        slot_count: int,
        lane_limit: int,
        is_blocked: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        self._name = name
        self.slot_count = slot_count
        self._lane_limit = lane_limit
        self._is_blocked = is_blocked
        self._loop = asyncio.get_running_loop()
        # Two indexes of the same queues. The order of each dict is its round-robin order.
        self._by_lane: _QueueIndex = {}
        self._by_client: _QueueIndex = {}
        self._is_lane_turn = True
        self._running_counts: Counter[Hashable] = Counter()
        self._lease_expiries: dict[_Inbox, float] = {}
        self._idle_workers: list[_Inbox] = []
        self._has_timer = False

    @property
    def is_idle(self) -> bool:
        """Whether no task is queued or running."""
        return not (self._by_lane or self._running_counts)

    def submit(
        self,
        lane: Hashable,
        client: Hashable,
        function: Callable[[], Any],
        on_complete: Callable[[Any], object],
    ) -> None:
        """Queue a task. The tasks of one client in one lane start in order.

        Args:
            lane: Identifies the resource that the task may wait for.
            client: Identifies the connection that sent it.
            function: Called in a thread.
            on_complete: Called on the event loop with the result or the exception of `function`.
        """
        queues = self._by_lane.setdefault(lane, {})
        if client not in queues:
            queues[client] = self._by_client.setdefault(client, {})[lane] = deque()
        queues[client].append((function, on_complete))
        self._start_tasks()

    async def run_task[T](self, lane: Hashable, client: Hashable, function: Callable[[], T]) -> T:
        """Return `function()`, queued as by `submit`. Cancellation skips it unless it has begun."""
        future: asyncio.Future[T] = self._loop.create_future()

        def resolve_future(outcome: Any) -> None:
            if not future.cancelled():
                is_error = isinstance(outcome, BaseException)
                (future.set_exception if is_error else future.set_result)(outcome)

        self.submit(lane, client, lambda: future.cancelled() or function(), resolve_future)
        return await future

    def stop_idle_workers(self) -> None:
        """End the threads that have no task."""
        while self._idle_workers:
            self._idle_workers.pop().put(None)

    def _start_tasks(self) -> None:
        leases = self._lease_expiries
        while self._by_lane:
            now = time.monotonic()
            if len(leases) >= self.slot_count:
                oldest_worker = next(iter(leases))
                if leases[oldest_worker] > now:
                    return self._retry_after(leases[oldest_worker] - now)
                del leases[oldest_worker]
            if (selected := self._select_queue()) is None:
                return None
            try:
                worker = self._idle_workers.pop() if self._idle_workers else self._start_worker()
            except RuntimeError:  # the process is at its thread limit
                return self._retry_after(LEASE_SECONDS)
            lane, client = selected
            self._running_counts[lane] += 1
            if not self._is_blocked(lane):
                leases[worker] = now + LEASE_SECONDS
            worker.put((self._pop_task(lane, client), lane))
        return None

    def _select_queue(self) -> tuple[Hashable, Hashable] | None:
        """Return the lane and client whose turn it is, or None if every waiting lane is full."""
        by_lane = self._is_lane_turn
        index = self._by_lane if by_lane else self._by_client
        for outer_key, queues in index.items():
            for inner_key in queues:
                lane, client = (outer_key, inner_key) if by_lane else (inner_key, outer_key)
                if self._running_counts.get(lane, 0) < self._lane_limit:
                    queues[inner_key] = queues.pop(inner_key)
                    index[outer_key] = index.pop(outer_key)
                    self._is_lane_turn = not by_lane
                    return lane, client
                if by_lane:
                    break
        return None

    def _pop_task(self, lane: Hashable, client: Hashable) -> _Task:
        queue = self._by_lane[lane][client]
        if len(queue) == 1:
            _remove_queue(self._by_lane, lane, client)
            _remove_queue(self._by_client, client, lane)
        return queue.popleft()

    def _retry_after(self, seconds: float) -> None:
        def retry_start() -> None:
            self._has_timer = False
            self._start_tasks()

        if not self._has_timer:
            self._has_timer = True
            self._loop.call_later(max(seconds, 0.001), retry_start)  # uvloop rounds to milliseconds

    def _start_worker(self) -> _Inbox:
        inbox: _Inbox = SimpleQueue()
        threading.Thread(
            target=self._run_worker, name=self._name, args=[inbox], daemon=True
        ).start()
        return inbox

    def _run_worker(self, inbox: _Inbox) -> None:
        while item := inbox.get():
            (function, on_complete), lane = item
            try:
                outcome = function()
            except BaseException as error:
                outcome = error
            self._loop.call_soon_threadsafe(self._finish_task, inbox, lane, on_complete, outcome)
            del item, function, on_complete, outcome  # an idle thread must not retain a request

    def _finish_task(
        self, worker: _Inbox, lane: Hashable, on_complete: Callable[[Any], object], outcome: Any
    ) -> None:
        self._lease_expiries.pop(worker, None)
        self._running_counts[lane] -= 1
        if not self._running_counts[lane]:
            self._running_counts.pop(lane)
        if len(self._idle_workers) < self.slot_count + self._lane_limit:
            self._idle_workers.append(worker)
        else:
            worker.put(None)
        self._start_tasks()
        on_complete(outcome)


def _remove_queue(index: _QueueIndex, outer_key: Hashable, inner_key: Hashable) -> None:
    del index[outer_key][inner_key]
    if not index[outer_key]:
        del index[outer_key]
