"""One named channel: its concurrent reads, its checkpoints and its life cycle."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from amserve.api.errors import AmserveError, Unavailable
from amserve.api.messages import (
    DeleteRequest,
    RecallRequest,
    RecallResponse,
    Request,
)
from amserve.engine import reads
from amserve.engine.channel_writer import ChannelWriter
from amserve.engine.channel_writer import WriteOutcome as WriteOutcome
from amserve.engine.serialization import serialize_state
from amserve.engine.state import ChannelState
from amserve.runtime.signals import DeferredSignals
from amserve.storage.archive import ArrayArchive

# A larger read holds `long_read_lock`.
MAX_SHORT_READ_ROWS = 256


class Channel(ChannelWriter):
    """A channel's writer, with its reads, snapshots and checkpoints."""

    def can_run_inline(self, row_count: int, max_staleness: float = 0.0) -> bool:
        """Return whether a recall of `row_count` cues would finish quickly, without waiting."""
        memory = self.state.memory
        return not self._read_lock.has_writer and row_count <= (
            memory.get_max_inline_rows(max_staleness) if max_staleness else memory.max_inline_rows
        )

    def recall(self, request: RecallRequest) -> RecallResponse:
        """Execute the recall `request` under the read lock."""
        if (count := len(request.cues)) > 1 and not self.can_run_inline(
            count, request.max_staleness
        ):
            return self.read(reads.recall_cues, request)
        return self._read_lock.run_shared(self._recall, request)

    def recall_slice(self, request: RecallRequest) -> RecallResponse:
        """Execute a recall of a few milliseconds, without waiting for `long_read_lock`."""
        return self._read_lock.run_shared(self._recall, request)

    def read[T](self, handler: Callable[[ChannelState, Any], T], request: Request) -> T:
        """Return `handler(state, request)`, called under the read lock."""

        def run_handler(request: Request) -> T:
            self._check_open()
            return handler(self.state, request)

        if type(request) is RecallRequest or request.row_count > MAX_SHORT_READ_ROWS:
            return self.long_read_lock.run_shared(
                lambda request: self._read_lock.run_shared(run_handler, request), request
            )
        return self._read_lock.run_shared(run_handler, request)

    def purge_expired(self) -> None:
        """Remove the expired entries, if a purge is due. Reads skip them until then."""
        if self._has_expired_entries() and time.monotonic() >= self._next_purge_time:
            self.run_exclusive(lambda: self._apply_record([DeleteRequest(self.name, [])]))

    @contextmanager
    def capture_snapshot(self, include_training_rows: bool = False) -> Iterator[ArrayArchive]:
        """Yield the contents of a snapshot. Checkpoints wait until the block ends."""
        with self.maintenance_lock:
            yield self.run_exclusive(lambda: self._copy_state(False, include_training_rows))()

    def write_checkpoint(self) -> int:
        """Save the state if it has changed, truncate the log, and return `checkpoint_position`.

        Writes wait only while the state is copied, and reads do not wait.
        """
        self._check_open()
        if (log := self.log) is None:
            return self.checkpoint_position

        def copy_and_rotate() -> tuple[Callable[[], ArrayArchive], int]:
            encode_copy = self._copy_state(include_receipts=True, include_training_rows=True)
            log.rotate()
            self.replay_seconds = 0.0
            return encode_copy, self.state.position

        with self.maintenance_lock:
            if self.state.position > self.checkpoint_position or self._has_expired_entries():
                start_time = time.perf_counter()
                encode_copy, position = self.run_exclusive(copy_and_rotate)
                log.write_checkpoint(encode_copy(), position)
                self.checkpoint_position = position
                self._observer.on_state_saved("checkpoint", time.perf_counter() - start_time)
            return self.checkpoint_position

    def swap_state(self, state: ChannelState) -> None:
        """Make the already checkpointed `state` visible. Call it from `run_exclusive`."""
        with self.long_read_lock, self._read_lock:
            self.state, self.checkpoint_position, self.replay_seconds = state, state.position, 0.0
        self._update_reservation()

    def close(self, error: AmserveError, cleanup: Callable[[], None] = lambda: None) -> None:
        """Wait for the running write, close the log, and release the channel's quota.

        Args:
            error: What every later request raises.
            cleanup: Called once the log is closed. If it raises, the channel stays open.
        """
        with self.maintenance_lock, DeferredSignals(), self._write_lock:
            if self.log:
                self.log.close()
            cleanup()
            self._closed_error = error
            self._quota.adjust_usage(-self.reserved_bytes)
            self.reserved_bytes = 0

    def reset_after_fork(self, closed_reason: str | None) -> None:
        """Replace the locks in a forked child, and close the channel if given a `closed_reason`."""
        self._create_locks()
        if closed_reason:
            self._closed_error, self.log = Unavailable(closed_reason), None

    def _recall(self, request: RecallRequest) -> RecallResponse:
        if self._closed_error:
            self._check_open()
        return reads.recall_cues(self.state, request)

    def _has_expired_entries(self) -> bool:
        return time.time() >= self.state.table.next_expiry

    def _copy_state(
        self, include_receipts: bool, include_training_rows: bool
    ) -> Callable[[], ArrayArchive]:
        """Purge expired entries to keep them out of files, then copy the state."""
        if self._has_expired_entries():
            self._next_purge_time = 0.0
            with suppress(Unavailable):  # a full disk must not prevent the copy
                self._apply_record([DeleteRequest(self.name, [])])
        return serialize_state(self.state, include_receipts, include_training_rows)
