"""The write path of a channel: screen, reserve memory, stage, log, and only then commit."""

import copy
import random
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

from amserve.api.errors import AmserveError, CapacityExceeded, CutOff, Unavailable
from amserve.api.messages import (
    CommandRequest,
    DeleteRequest,
    StoreRequest,
    TrainRequest,
    UpdateRequest,
    WriteRequest,
    WriteResponse,
)
from amserve.engine import reads
from amserve.engine.commands import stage_command
from amserve.engine.eviction import QuotaShortfall
from amserve.engine.footprint import estimate_growth
from amserve.engine.observer import Observer
from amserve.engine.quota import MemoryQuota
from amserve.engine.record import (
    LogRecord,
    decode_record,
    encode_record,
    is_reclaiming,
    needs_own_record,
    split_into_groups,
)
from amserve.engine.rwlock import ReadWriteLock
from amserve.engine.state import ChannelState, StagedRecord
from amserve.engine.validation import check_write
from amserve.runtime.signals import DeferredSignals
from amserve.storage.archive import ArrayArchive
from amserve.storage.log import WriteAheadLog

type WriteOutcome = WriteResponse | Exception

# Expired entries are purged at most this often, since a batch costs less per entry.
_PURGE_INTERVAL_SECONDS = 1.0
_EDIT_TYPES = (StoreRequest, DeleteRequest, UpdateRequest)
_COMMAND_TYPES = frozenset(get_args(CommandRequest))
_random = random.SystemRandom()


class ChannelWriter:
    """A channel's state with its locks and its log, and the writes that change it.

    Lock order: `maintenance_lock`, the write lock, the long-read lock, the read lock.

    Args:
        name: The channel's name.
        state: Its initial state.
        log: Its write-ahead log, or None if it is in memory only.
        quota: The quota that its memory counts against.
        observer: Receives its events.

    Attributes:
        checkpoint_position: Position of the last write in the latest checkpoint.
        discard_position: Position of the last write after which the log holds data that the state
            does not: a delete, an overwrite, an eviction or a train.
        replay_seconds: Estimated time to replay the records since that checkpoint.
        reserved_bytes: The channel's share of `quota`.
        maintenance_lock: Serializes snapshots, checkpoints, replacement and closing, so that at
            most one copy of the state exists.
        long_read_lock: Held for reading by a long read, which postpones commits without blocking
            short reads.
    """

    def __init__(
        self,
        name: str,
        state: ChannelState,
        log: WriteAheadLog | None,
        quota: MemoryQuota,
        observer: Observer,
    ) -> None:
        self.name = name
        self.state = state
        self.log = log
        self.checkpoint_position = self.discard_position = state.position
        self.replay_seconds = 0.0
        self.reserved_bytes = 0
        self._quota = quota
        self._observer = observer
        self._closed_error: AmserveError | None = None
        self._next_purge_time = 0.0
        self._create_locks()
        self._update_reservation()

    @property
    def is_writing(self) -> bool:
        """Whether a write or an exclusive task is running."""
        return self._write_lock.locked()

    @property
    def stored_bytes(self) -> int:
        """An upper estimate of a checkpoint's size. A memory may keep its vectors in a file."""
        state, table = self.state, self.state.table
        return state.memory.nbytes + table.nbytes + table.entry_count * state.vector_bytes

    def write(self, requests: Sequence[WriteRequest]) -> list[WriteOutcome]:
        """Apply or reject each write in order. Accepted writes are durable and visible on return.

        Args:
            requests: The writes. Consecutive ones share a log record if they can.

        Returns:
            The response or the error of each request.
        """
        arrival_time = time.time()
        if len(requests) == 1:  # the common case needs no grouping
            try:
                with self._write_lock:
                    if self._closed_error:
                        self._check_open()
                    if outcome := self._screen_write(requests[0], arrival_time):
                        return [outcome]
                    return [*self._apply_record(requests)]
            except Exception as error:
                return [_detach_error(error)]
        outcomes: list[Any] = [None] * len(requests)
        for group in split_into_groups(requests):
            try:
                with self._write_lock:
                    self._check_open()
                    for index in group:
                        outcomes[index] = self._screen_write(requests[index], arrival_time)
                    if indices := [index for index in group if outcomes[index] is None]:
                        self._apply_group(requests, indices, outcomes)
            except CutOff as error:  # the later groups fail too, so that a retry keeps their order
                return [outcome or error for outcome in outcomes]
            except Exception as error:
                for index in group:
                    outcomes[index] = outcomes[index] or _detach_error(error)
        return outcomes

    def run_exclusive[T](self, task: Callable[[], T]) -> T:
        """Return `task()`, called between writes. Reads continue meanwhile."""
        with DeferredSignals(), self._write_lock:
            self._check_open()
            return task()

    def replay(self, position: int, archive: ArrayArchive) -> None:
        """Apply a record that is already in the log. Must not overlap a write.

        Args:
            position: Position of the record's first write.
            archive: The encoded record.
        """
        start_time, record = time.perf_counter(), decode_record(archive, self.name)
        for request in record.writes:
            check_write(request, self.state)
        self._commit_logged(record, self._stage(record, True), position, record.time)
        self.replay_seconds += time.perf_counter() - start_time

    def _create_locks(self) -> None:
        self.maintenance_lock, self._write_lock = threading.RLock(), threading.Lock()
        # A commit waits for long reads before it blocks short ones, so those never wait for them.
        self.long_read_lock, self._read_lock = ReadWriteLock(), ReadWriteLock()

    def _check_open(self) -> None:
        if self._closed_error:
            raise copy.copy(self._closed_error)

    def _screen_write(self, request: WriteRequest, arrival_time: float) -> WriteOutcome | None:
        """Return the outcome of a duplicate, invalid or empty write, or None to apply it."""
        state = self.state
        try:
            if request.request_id and (cached := state.receipts.deduplicate(request, arrival_time)):
                return cached
            check_write(request, state)
        except AmserveError as error:
            return _detach_error(error)
        is_empty = not request.row_count and not needs_own_record(request)
        return WriteResponse(state.position) if is_empty else None

    def _apply_group(
        self, requests: Sequence[WriteRequest], indices: list[int], outcomes: list[Any]
    ) -> None:
        """Apply the requests at `indices` as one record, bisecting to isolate a rejected one."""
        try:
            responses = self._apply_record([requests[index] for index in indices])
        except Exception as error:
            # Full storage may still accept the deletes of the group.
            is_full = self.log and self.log.is_full and not isinstance(error, CutOff)
            if self._closed_error or (isinstance(error, Unavailable) and not is_full):
                raise
            if middle := len(indices) // 2:
                self._apply_group(requests, indices[:middle], outcomes)
                self._apply_group(requests, indices[middle:], outcomes)
            else:
                outcomes[indices[0]] = _detach_error(error)
        else:
            for index, response in zip(indices, responses, strict=True):
                outcomes[index] = response

    def _build_record(self, requests: Sequence[WriteRequest]) -> LogRecord:
        state, now = self.state, time.time()
        if isinstance(first := requests[0], TrainRequest):
            errors = reads.compute_prequential_errors(state, first) if first.errors else None
            record = LogRecord(requests, now, False, 0, errors)
            if errors is None and time.perf_counter() >= state.rolling_error.next_sample_time:
                compute_errors = partial(reads.compute_prequential_errors, state)
                record.sampled_errors = state.rolling_error.measure_sample(first, compute_errors)
        else:
            should_purge = now >= state.table.next_expiry and self._is_purge_due(requests)
            has_ids = len(requests) == 1 and getattr(first, "ids", None) is not None
            id_seed = 0 if has_ids else _random.getrandbits(64)  # which takes a system call
            record = LogRecord(requests, now, should_purge, id_seed)
        return record

    def _apply_record(self, requests: Sequence[WriteRequest]) -> list[WriteResponse]:
        """Apply `requests` as one record. A cache evicts if they do not fit in the quota."""
        state, record = self.state, self._build_record(requests)
        if not (growth_bytes := estimate_growth(state, requests)):
            return self._apply_reserved(record, None)
        try:
            self._quota.adjust_usage(growth_bytes, "the write")
        except CapacityExceeded as error:
            if not (state.table.eviction_order and isinstance(requests[0], _EDIT_TYPES)):
                raise
            missing_bytes = self._quota.used + growth_bytes - self._quota.limit
            shortfall = QuotaShortfall(missing_bytes, copy.copy(error))
        else:
            try:
                return self._apply_reserved(record, None)
            finally:
                self._quota.adjust_usage(-growth_bytes)
        with self._quota.reserve_copy(growth_bytes, "the write"):  # until its victims are removed
            return self._apply_reserved(record, shortfall)

    def _stage(
        self, record: LogRecord, replay: bool, shortfall: QuotaShortfall | None = None
    ) -> StagedRecord:
        if type(record.writes[0]) in _COMMAND_TYPES:
            return stage_command(self.state, record, replay, shortfall)
        return self.state.stage(record, replay, shortfall)

    def _apply_reserved(
        self, record: LogRecord, shortfall: QuotaShortfall | None
    ) -> list[WriteResponse]:
        if self.log:
            return self._apply_logged(record, self.log, shortfall)
        staged = self._stage(record, False, shortfall)
        try:
            self._commit(record, staged, self.state.position + 1)
        except BaseException as error:
            self._close_after_interruption(error)
            raise
        return staged.responses

    def _apply_logged(
        self, record: LogRecord, log: WriteAheadLog, shortfall: QuotaShortfall | None
    ) -> list[WriteResponse]:
        archive, write_count, is_logged = encode_record(record), len(record.writes), False
        if not (frees_space := all(map(is_reclaiming, record.writes))):
            log.admit_record(archive, self.stored_bytes)
        start_time = time.perf_counter()
        staged = self._stage(record, False, shortfall)
        if record.evictions or record.min_score is not None:
            archive = encode_record(record)
        staged_time = time.perf_counter()
        try:
            while not is_logged:
                try:
                    position = log.append(archive, write_count, self.state.position, frees_space)
                    is_logged = True
                except Unavailable:
                    if not (frees_space and log.release_reserve(archive)):
                        raise
            self._observer.on_log_sync(
                log_seconds := time.perf_counter() - staged_time, write_count
            )
            self._commit_logged(record, staged, position)
        except BaseException as error:
            if is_logged or not isinstance(error, AmserveError):
                self._close_after_interruption(error)
            raise
        self.replay_seconds += time.perf_counter() - start_time - log_seconds
        return staged.responses

    def _close_after_interruption(self, error: BaseException) -> None:
        """Reject later requests: the log may be ahead of the state, or the state half committed."""
        self._closed_error = Unavailable(
            f"a write to channel {self.name!r} was interrupted by {type(error).__name__}; "
            "open the database again"
        )

    def _commit_logged(
        self, record: LogRecord, staged: StagedRecord, position: int, receipt_time: float = 0.0
    ) -> None:
        self._commit(record, staged, position, receipt_time)
        if staged.removes_entries or type(record.writes[0]) is TrainRequest:
            self.discard_position = self.state.position

    def _commit(
        self, record: LogRecord, staged: StagedRecord, position: int, receipt_time: float = 0.0
    ) -> None:
        """Make `staged` visible. A replay passes the record's time as `receipt_time`."""
        state = self.state
        with self.long_read_lock, self._read_lock:
            state.commit(staged, position)
        if state.thresholds.due_codes:
            state.thresholds.refresh()
        errors = record.sampled_errors if record.errors is None else record.errors
        if errors is not None:
            state.rolling_error.add_errors(errors)
        for request, response in zip(record.writes, staged.responses, strict=True):
            if request.request_id:
                state.receipts.add(request, response, receipt_time or time.time())
        if record.purge_expired:
            self._next_purge_time = time.monotonic() + _PURGE_INTERVAL_SECONDS
        if staged.evicted_count or staged.expired_count:
            self._observer.on_entries_removed(self.name, staged.evicted_count, staged.expired_count)
        self._update_reservation()

    def _is_purge_due(self, requests: Sequence[WriteRequest]) -> bool:
        """Return whether the interval has passed or an expired entry could block these writes."""
        state = self.state
        entry_count = state.table.entry_count + sum(request.row_count for request in requests)
        return (
            (state.capacity is not None and entry_count > state.capacity)
            or state.table.eviction_order is not None
            or not state.memory.allows_duplicate_keys
            or isinstance(requests[0], CommandRequest)
            or time.monotonic() >= self._next_purge_time
        )

    def _update_reservation(self) -> None:
        if (reserved_bytes := self.state.reserved_bytes) != self.reserved_bytes:
            self._quota.adjust_usage(reserved_bytes - self.reserved_bytes)
            self.reserved_bytes = reserved_bytes


def _detach_error(error: Exception) -> Exception:
    """Drop an expected error's traceback, whose frames would keep a dropped state and its files."""
    return copy.copy(error) if isinstance(error, AmserveError) else error
