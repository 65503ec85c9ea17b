"""Applies each channel's messages in order, independently of the other channels."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from amserve.api.errors import CutOff, Overloaded
from amserve.cluster.applier import LogApplier
from amserve.cluster.jetstream import StreamMessage
from amserve.cluster.message import MessageHeader, parse_header
from amserve.cluster.shard import Shard

# Threads start on demand. This many channels must be slow at once to delay another.
_MAX_THREADS = 32
_MAX_QUEUED_BYTES, _TASK_OVERHEAD_BYTES = 64 << 20, 500
_RETRY_SECONDS = 0.2
# Each waiting read holds a server thread, so only a few may outwait one channel's slow write.
_MAX_SLOW_READS, _SLOW_TASK_SECONDS = 2, 0.5

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Task:
    """One message, or a range of log messages that were not kept and must be fetched again.

    Attributes:
        sequence: The first sequence that is not yet applied.
        last_sequence: The last sequence in the range.
        synced_time: Every write acknowledged before this monotonic time precedes `sequence`.
        message: The message, or None for a range.
        header: Its header.
    """

    sequence: int
    last_sequence: int
    synced_time: float
    message: StreamMessage | None = None
    header: MessageHeader | None = None


@dataclass(slots=True)
class _ChannelQueue:
    """The pending tasks of one channel, of which the first is running.

    Attributes:
        synced_time: That of the first task.
        progress_time: When the previous task ended.
        existence_sequence: The last message that may create or drop the channel.
    """

    synced_time: float
    progress_time: float
    tasks: deque[_Task] = field(default_factory=deque)
    existence_sequence: int = 0
    applied_log_sequence: int = 0
    slow_read_count: int = 0
    failing_since: float | None = None


class ApplyScheduler:
    """A queue for each channel that has unapplied messages, and the threads that apply them.

    Args:
        shard: Where to fetch the messages that exceed the memory bound of the queues.
        applier: Applies one message.
    """

    def __init__(self, shard: Shard, applier: LogApplier) -> None:
        self._shard, self._applier = shard, applier
        self._condition = threading.Condition()
        self._queues: dict[str, _ChannelQueue] = {}
        self._queued_bytes = 0
        self._is_stopped = False
        self._executor = ThreadPoolExecutor(_MAX_THREADS, "amserve-applier")

    def stop(self) -> None:
        """Wait for the running tasks, and discard the others."""
        with self._condition:
            self._is_stopped = True
            self._condition.notify_all()
        self._executor.shutdown(cancel_futures=True)

    def enqueue_message(self, message: StreamMessage, synced_time: float) -> None:
        """Queue the stream's next message, without blocking.

        Args:
            message: A log message or a checkpoint.
            synced_time: Every write acknowledged before this monotonic time is already queued.
        """
        sequence = message.sequence
        try:
            header = parse_header(message)
        except ValueError:
            logger.error("message %d has an invalid header", sequence)
            return  # the channel's next message will reveal the gap
        name, byte_count = header.channel, len(message.data) + _TASK_OVERHEAD_BYTES
        with self._condition:
            if (queue := self._queues.get(name)) is None:
                queue = self._queues[name] = _ChannelQueue(synced_time, time.monotonic())
                self._schedule(name, queue)
            if header.type in ("state", "drop") or not self._applier.has_channel(name):
                queue.existence_sequence = sequence
            if header.type == "checkpoint" or self._queued_bytes + byte_count <= _MAX_QUEUED_BYTES:
                queue.tasks.append(_Task(sequence, sequence, synced_time, message, header))
                self._queued_bytes += byte_count
            elif queue.tasks and queue.tasks[-1].message is None:
                queue.tasks[-1].last_sequence = sequence
            else:
                queue.tasks.append(_Task(sequence, sequence, synced_time))

    def is_synced(self, name: str, min_time: float) -> bool:
        """Return whether no write to `name` acknowledged before `min_time` is still queued."""
        return (queue := self._queues.get(name)) is None or queue.synced_time >= min_time

    def get_synced_time(self, default: float) -> float:
        """Return the earliest of `default` and the synced times of the queued channels."""
        with self._condition:
            return min([default, *(queue.synced_time for queue in self._queues.values())])

    def wait_until(self, predicate: Callable[[], bool], timeout: float) -> bool:
        """Return whether `predicate` becomes true within `timeout` seconds, as messages apply."""
        with self._condition:
            return self._condition.wait_for(predicate, timeout)

    def wait_for_channel(self, name: str, timeout: float, is_read: bool = False) -> None:
        """Wait until the messages now queued for `name` are applied, however long they take.

        Raises:
            CutOff: A message has needed an unreachable JetStream for `timeout` seconds.
            Overloaded: `is_read`, and too many other reads are waiting for a slow write.
        """
        with self._condition:
            if queue := self._queues.get(name):
                sequence = queue.tasks[-1].last_sequence
                if self._wait_for_sequence(queue, sequence, timeout, stop_if_slow=is_read):
                    return
                if queue.slow_read_count >= _MAX_SLOW_READS:
                    raise Overloaded(f"this replica is applying a slow write to channel {name!r}")
                queue.slow_read_count += 1
                try:
                    self._wait_for_sequence(queue, sequence, timeout)
                finally:
                    queue.slow_read_count -= 1

    def wait_for_all(self, timeout: float, existence_only: bool = False) -> None:
        """Like `wait_for_channel` for every channel, or only for queued creates and drops."""
        with self._condition:
            targets = [
                (
                    queue,
                    queue.existence_sequence if existence_only else queue.tasks[-1].last_sequence,
                )
                for queue in self._queues.values()
            ]
            for queue, sequence in targets:
                self._wait_for_sequence(queue, sequence, timeout)

    def _wait_for_sequence(
        self, queue: _ChannelQueue, sequence: int, timeout: float, stop_if_slow: bool = False
    ) -> bool:
        while queue.tasks and queue.tasks[0].sequence <= sequence:
            now = time.monotonic()
            if self._is_stopped:
                raise CutOff("the replica is stopping")
            if queue.failing_since and now - queue.failing_since > timeout:
                raise CutOff("this replica cannot read the channel's log from JetStream")
            if stop_if_slow and now - queue.progress_time > _SLOW_TASK_SECONDS:
                return False
            self._condition.wait(_RETRY_SECONDS)
        return True

    def _schedule(self, name: str, queue: _ChannelQueue) -> None:
        if not self._is_stopped:
            self._executor.submit(self._run_task, name, queue)

    def _run_task(self, name: str, queue: _ChannelQueue) -> None:
        """Apply one message, then yield the thread to the other channels."""
        with self._condition:
            task = queue.tasks[0]
        next_sequence = task.sequence
        try:
            next_sequence = self._apply_task(name, queue, task) + 1
            queue.failing_since, queue.progress_time = None, time.monotonic()
        except Exception as error:
            if not queue.failing_since:
                is_bug = not isinstance(error, CutOff)
                logger.warning(
                    "channel %r stalled at sequence %d: %s",
                    *(name, task.sequence, error),
                    exc_info=is_bug,
                )
                queue.failing_since = time.monotonic()
            time.sleep(_RETRY_SECONDS)
        with self._condition:
            task.sequence = next_sequence
            if next_sequence > task.last_sequence:
                queue.tasks.popleft()
                if task.message:
                    self._queued_bytes -= len(task.message.data) + _TASK_OVERHEAD_BYTES
            if queue.tasks:
                queue.synced_time = queue.tasks[0].synced_time
                self._schedule(name, queue)
            else:
                del self._queues[name]
            self._condition.notify_all()

    def _apply_task(self, name: str, queue: _ChannelQueue, task: _Task) -> int:
        """Apply the first message of `task`, and return its sequence."""
        # If compaction has removed a range, the message that follows it leads to the checkpoint.
        message = task.message or self._shard.fetch_log_message(name, task.sequence)
        try:
            header = task.header or parse_header(message)
        except ValueError:
            return message.sequence  # logged when it was queued
        if header.type == "checkpoint":
            self._applier.apply_message(header, message)
        elif message.sequence > queue.applied_log_sequence:
            self._applier.apply_message(header, message)
            queue.applied_log_sequence = message.sequence
        return message.sequence
