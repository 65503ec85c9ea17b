"""Reads a shard's stream in order, and tracks this replica's staleness."""

import logging
import math
import threading
import time
from collections.abc import Callable

from amserve.api.errors import CutOff
from amserve.cluster.compaction import GARBAGE_COLLECTION_SECONDS
from amserve.cluster.jetstream import StreamMessage
from amserve.cluster.shard import Shard

# After this long without JetStream, a request should fail over to another replica.
FAILOVER_TIMEOUT_SECONDS = 3.0
_HEARTBEAT_SECONDS, _RETRY_SECONDS = 1.0, 0.2
_MAX_BUFFER_BYTES, _MESSAGE_OVERHEAD_BYTES = 32 << 20, 200
_MAX_FETCH_COUNT = 64

logger = logging.getLogger(__name__)


class Follower:
    """A thread that queues pushed messages in sequence, and fetches those that were lost.

    A heartbeat is a read barrier: a replica that has reached its own heartbeat has queued every
    write that was acknowledged before it sent that heartbeat.

    Args:
        shard: The stream to follow.
        enqueue_message: Receives each message and `synced_time`. It must not block.

    Attributes:
        synced_time: The monotonic time before which every acknowledged write is queued.
    """

    def __init__(
        self, shard: Shard, enqueue_message: Callable[[StreamMessage, float], None]
    ) -> None:
        self.synced_time = -math.inf
        self._shard = shard
        self._enqueue_message = enqueue_message
        self._condition = threading.Condition()
        self._queued_sequence = self._latest_sequence = self._collectable_sequence = 0
        self._buffer: dict[int, StreamMessage] = {}
        self._buffer_bytes = 0
        # The sequence and send time of each heartbeat that is confirmed but not yet reached.
        self._pending_heartbeats: list[tuple[int, float]] = []
        self._last_heartbeat_time = self._last_gap_time = -math.inf
        self._last_ack_time = self._last_collection_time = time.monotonic()
        self._failing_since: float | None = None
        self._stop_reason: str | None = None
        self._thread = threading.Thread(target=self._run, name="amserve-follower", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._condition:
            self._stop_reason = "the replica is stopping"
            self._condition.notify_all()
        if self._thread.is_alive():
            self._thread.join()

    def buffer_message(self, message: StreamMessage) -> None:
        """Accept a pushed message. If the buffer is full, it is fetched later."""
        sequence = message.sequence
        with self._condition:
            self._latest_sequence = max(self._latest_sequence, sequence)
            is_new = sequence > self._queued_sequence and sequence not in self._buffer
            if is_new and self._buffer_bytes < _MAX_BUFFER_BYTES:
                self._buffer[sequence] = message
                self._buffer_bytes += len(message.data) + _MESSAGE_OVERHEAD_BYTES
            self._condition.notify_all()

    def catch_up(self, timeout: float) -> None:
        """Wait until every write acknowledged before this call is queued.

        Raises:
            CutOff: JetStream has been unreachable for `timeout` seconds.
        """
        start_time = time.monotonic()
        with self._condition:
            while self.synced_time < start_time:
                now, heartbeat_time = time.monotonic(), self._last_heartbeat_time
                if self._stop_reason:
                    raise CutOff(self._stop_reason)
                if heartbeat_time < start_time or now - heartbeat_time >= _RETRY_SECONDS:
                    self._send_heartbeat()
                contact_time = min(max(self._last_ack_time, start_time), self._failing_since or now)
                if now - contact_time > timeout:
                    raise CutOff("this replica is cut off from its shard's JetStream leader")
                self._condition.wait(_RETRY_SECONDS)

    def _send_heartbeat(self) -> None:
        self._last_heartbeat_time = send_time = time.monotonic()
        known_sequence = self._latest_sequence

        def on_confirmed(sequence: int, is_new: bool) -> None:
            if sequence < known_sequence and not is_new:
                return
            with self._condition:
                if is_new and sequence <= known_sequence and not self._stop_reason:
                    self._stop_reason = "the shard's stream has lost messages; restart its replicas"
                    logger.error(self._stop_reason)
                self._last_ack_time = time.monotonic()
                self._latest_sequence = max(self._latest_sequence, sequence)
                self._pending_heartbeats.append((sequence, send_time))
                self._update_synced_time()

        self._shard.send_heartbeat(known_sequence, on_confirmed)
        if send_time - self._last_collection_time > GARBAGE_COLLECTION_SECONDS:
            if self._collectable_sequence:
                self._shard.purge_heartbeats(self._collectable_sequence)
            self._last_collection_time = send_time
            self._collectable_sequence = self._queued_sequence

    def _update_synced_time(self) -> None:
        heartbeats, self._pending_heartbeats = self._pending_heartbeats, []
        for sequence, send_time in heartbeats:
            if sequence > self._queued_sequence:
                self._pending_heartbeats.append((sequence, send_time))
            # The checkpoint that covers a gap may come after a heartbeat sent before the gap.
            elif send_time > self._last_gap_time and not self._stop_reason:
                self.synced_time = max(self.synced_time, send_time)
        self._condition.notify_all()

    def _run(self) -> None:
        fetch_count = 1
        while self._wait_for_messages():
            try:
                if message := self._buffer.get(self._queued_sequence + 1):
                    messages, fetch_count = [message], 1
                else:
                    messages = self._shard.fetch_messages(self._queued_sequence, fetch_count)
                    fetch_count = min(2 * fetch_count, _MAX_FETCH_COUNT)
                    if not messages:
                        raise CutOff("the leader lacks messages that it has announced")
                for message in messages:
                    self._process_message(message)
                self._failing_since = None
            except CutOff as error:
                if not self._failing_since:
                    logger.warning(
                        "stream stalled at sequence %d: %s", self._queued_sequence, error
                    )
                self._failing_since, fetch_count = self._failing_since or time.monotonic(), 1
                time.sleep(_RETRY_SECONDS)

    def _wait_for_messages(self) -> bool:
        """Send heartbeats until there is a message to queue. Return False once stopped."""
        with self._condition:
            while not self._stop_reason:
                if time.monotonic() - self._last_heartbeat_time >= _HEARTBEAT_SECONDS:
                    self._send_heartbeat()
                if self._latest_sequence > self._queued_sequence:
                    return True
                self._condition.wait(_HEARTBEAT_SECONDS / 4)
        return False

    def _process_message(self, message: StreamMessage) -> None:
        if has_gap := message.sequence > self._queued_sequence + 1:
            self._last_gap_time = time.monotonic()
        if message.data:
            self._enqueue_message(message, self.synced_time)
        with self._condition:
            for sequence in list(self._buffer) if has_gap else [message.sequence]:
                if sequence <= message.sequence:
                    self._discard_buffered(sequence)
            self._queued_sequence = message.sequence
            self._update_synced_time()

    def _discard_buffered(self, sequence: int) -> None:
        with self._condition:
            if message := self._buffer.pop(sequence, None):
                self._buffer_bytes -= len(message.data) + _MESSAGE_OVERHEAD_BYTES
