"""A channel's state, and how a log record changes it. Takes no locks."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from amserve.api.messages import (
    DeleteRequest,
    Identifier,
    StoreRequest,
    TrainRequest,
    WriteResponse,
)
from amserve.arrays import Floats, Indices
from amserve.engine.column_names import align_request, estimate_names_bytes
from amserve.engine.edit import EditPlanner
from amserve.engine.eviction import Evictor, QuotaShortfall
from amserve.engine.idempotency import IdempotencyCache
from amserve.engine.labels import LabelEncoder
from amserve.engine.record import LogRecord
from amserve.engine.rolling_error import RollingError
from amserve.engine.scopes import Scope
from amserve.engine.settings import (
    NO_SCOPE_SETTINGS,
    Limits,
    ScopeSettings,
    estimate_settings_bytes,
    remove_limits,
)
from amserve.engine.table import SLOT_BYTES, EntryRows, EntryTable
from amserve.engine.thresholds import AutomaticThresholds
from amserve.kernels.eviction import EvictionOrder
from amserve.memories import create_memory, estimate_footprint, estimate_free_slot_bytes
from amserve.memories.base import Commit, EntryBatch, KeyConflict, Options, TrainBatch


class StagedRecord(msgspec.Struct, gc=False):
    """An accepted record that is not yet visible. `commit` sets the responses' positions."""

    commits: list[Commit]
    responses: list[WriteResponse]
    evicted_count: int = 0
    expired_count: int = 0
    removes_entries: bool = False


def estimate_channel_bytes(
    kind: str, options: Options, entry_count: int, free_slot_count: int = 0
) -> int:
    """Return the bytes to reserve for a channel, without its ids, labels and payloads.

    Args:
        kind: Name of the memory kind.
        options: The memory's validated options.
        entry_count: The number of entries.
        free_slot_count: The number of free slots below the highest one in use.
    """
    fixed_bytes, entry_bytes = estimate_footprint(kind, options)
    free_slot_bytes = free_slot_count * (estimate_free_slot_bytes(kind, options) + SLOT_BYTES)
    return fixed_bytes + entry_count * (entry_bytes + SLOT_BYTES) + free_slot_bytes


class ChannelState:
    """Everything that a checkpoint stores. A new state is empty.

    Args:
        kind: Name of the memory kind.
        options: The memory's validated options.
        scratch_directory: Where the memory may keep temporary files, or None to use only the heap.

    Attributes:
        position: Position of the last committed write.
        vector_bytes: Size of one entry's key and value.
        entry_bytes: What the quota counts for an entry, without its objects and metadata.
        options: The current options, with the changes of `configure`.
        initial_options: The value at creation of each option that `configure` has changed.
        limits: The limits among `options`.
        capacity: The number of entries beyond which a store is rejected, or None.
        scope_settings: The settings of each scope that has any.
    """

    def __init__(self, kind: str, options: Options, scratch_directory: Path | None = None) -> None:
        self.kind = kind
        self.memory = create_memory(kind, remove_limits(options), scratch_directory)
        self.table = EntryTable()
        self.label_encoder = LabelEncoder(self.memory.is_label_trained)
        self.thresholds = AutomaticThresholds(self.memory, self.table, options.key_dim)
        self.rolling_error = RollingError()
        self.receipts = IdempotencyCache()
        self.position = 0
        self.vector_bytes = 4 * (options.key_dim + (self.memory.value_dim or 0))
        self.initial_options: dict[str, Any] = {}
        self.scope_settings: dict[Scope, ScopeSettings] = {}
        self._settings_bytes = 0
        self._set_options(options)
        if self.limits.evicts:
            self.table.eviction_order = EvictionOrder()

    def get_scope_settings(self, scope: Scope) -> ScopeSettings:
        """Return the settings of `scope`, which are empty unless it has been configured."""
        return self.scope_settings.get(scope, NO_SCOPE_SETTINGS)

    def set_scope_settings(self, scope: Scope, settings: ScopeSettings) -> None:
        """Replace the settings of `scope`. Empty ones leave no trace of it."""
        if self.scope_settings.pop(scope, None):
            self._settings_bytes -= estimate_settings_bytes(scope)
        if settings != NO_SCOPE_SETTINGS:
            self.scope_settings[scope] = settings
            self._settings_bytes += estimate_settings_bytes(scope)

    def configure(self, options: Options) -> None:
        """Replace the options with ones that differ only in the threshold and the limits."""
        for name, value in msgspec.structs.asdict(self.options).items():
            if value != getattr(options, name):
                self.initial_options.setdefault(name, value)
        self._set_options(options)

    def record_use(self, slots: Indices, mask: NDArray[np.bool_]) -> None:
        """Note a use of the entries in `slots` where `mask` is set. Safe in concurrent reads."""
        if (order := self.table.eviction_order) and self.limits.eviction == "lru":
            order.touch(slots, mask)

    def get_min_score(self, scope: Scope) -> float:
        """Return the default score threshold of `scope`."""
        if (min_score := self.scope_settings.get(scope, NO_SCOPE_SETTINGS).min_score) is not None:
            return min_score
        if (min_score := self.options.min_score) is not None:
            return min_score
        if not self.memory.entry_scoring:
            return self.memory.default_min_score
        # Without unscoped entries, `info` reports the threshold of the largest scope.
        scope_code = self.table.scopes.codes.get(scope, None if scope is None else -1)
        return self.thresholds.get_min_score(scope_code)

    @property
    def reserved_bytes(self) -> int:
        """The bytes that the channel uses, or may come to use without further entries."""
        estimated_bytes = self._fixed_bytes + self.table.entry_count * self._memory_entry_bytes
        engine_bytes = self.table.nbytes + self.label_encoder.nbytes + self.receipts.nbytes
        engine_bytes += self._names_bytes + self._settings_bytes + self.thresholds.nbytes
        return max(estimated_bytes, self.memory.nbytes) + engine_bytes

    def stage(
        self, record: LogRecord, replay: bool, shortfall: QuotaShortfall | None = None
    ) -> StagedRecord:
        """Compute the effect of a record, or reject it. Changes only `record.evictions`.

        Args:
            record: Trains, or stores and deletes, that have passed `check_write`.
            replay: Whether the record is already in the log, so that it must be accepted.
            shortfall: Set if the record must evict to fit in the memory quota.
        """
        if isinstance(record.writes[0], TrainRequest):
            return self._stage_trains(record, replay)
        return self._stage_entries(record, replay, shortfall)

    def plan_edit(
        self,
        record: LogRecord,
        scopes: Sequence[Scope],
        replay: bool,
        shortfall: QuotaShortfall | None = None,
    ) -> EditPlanner:
        """Return a planner for `record`, whose writes name `scopes`. See `stage` for the rest."""
        evictor, table = None, self.table
        if (order := table.eviction_order) and not (replay and record.evictions is not None):
            evictor = Evictor(order, self.limits, self.entry_bytes, self.vector_bytes, shortfall)
        return EditPlanner(
            table, self.memory, scopes, record, self.capacity, evictor, self.scope_settings
        )

    def stage_edit(
        self, planner: EditPlanner, record: LogRecord, responses: list[WriteResponse], replay: bool
    ) -> StagedRecord:
        """Stage the plan of `planner` in the table, the label encoder and the memory."""
        table, memory, updates = self.table, self.memory, planner.updates
        removed_slots, rows, batch = planner.build_batch(self.options.key_dim)
        changed_slots = (
            removed_slots + self._list_changed_answers(updates) if updates else removed_slots
        )
        commits = [
            self.thresholds.stage_changes(changed_slots, rows.scope_codes, rows.slots),
            table.stage_rows(removed_slots, rows, planner.scope_codes, updates),
        ]
        if updates:
            slots = np.array(updates.slots, np.int64)
            commits.append(partial(self.record_use, slots, np.ones(len(slots), bool)))
        commit_labels = None
        if memory.store_target == "labels":
            if updates:
                rows, batch = self._build_relabel_batch(updates, batch)
            batch.labels, commit_labels = self.label_encoder.stage_entry_labels(
                cast("list[Identifier]", rows.labels),
                table.columns.labels[batch.removed_slots].tolist(),
                record.reuse_label_codes,
            )
        if rows.slots or removed_slots:
            try:
                commits.append(memory.stage_entries(batch, replay))
            except KeyConflict as conflict:
                raise planner.build_conflict_error(conflict, rows) from None
        if commit_labels:
            commits.append(commit_labels)
        return StagedRecord(
            commits,
            responses,
            planner.evicted_count,
            planner.expired_count,
            planner.removes_entries,
        )

    def commit(self, staged: StagedRecord, position: int) -> None:
        """Make `staged` visible, with its first write at `position`."""
        for commit in staged.commits:
            commit()
        for self.position, response in enumerate(staged.responses, position):
            response.position = self.position
        if staged.removes_entries:
            self.receipts.removal_position = self.position

    def _align_columns[R: StoreRequest | TrainRequest | DeleteRequest](
        self, requests: Sequence[R], commits: list[Commit]
    ) -> Sequence[R]:
        """Return `requests` in the channel's column order, and stage the names that are new."""
        aligned_requests: list[Any] = []
        options = self.options
        for request in requests:
            if not isinstance(request, DeleteRequest) and (
                request.key_names or request.value_names
            ):
                request, options = align_request(request, options)  # type: ignore[type-var]
            aligned_requests.append(request)
        if options is not self.options:
            commits.append(partial(self._set_options, options))
        return aligned_requests

    def _set_options(self, options: Options) -> None:
        self.options, self._names_bytes = options, estimate_names_bytes(options)
        self.limits = Limits.from_options(options)
        self.capacity = self.limits.capacity or self.memory.capacity
        self._fixed_bytes, self._memory_entry_bytes = estimate_footprint(self.kind, options)
        self.entry_bytes = self._memory_entry_bytes + SLOT_BYTES

    def _list_changed_answers(self, updates: EntryRows) -> list[int]:
        """Return the slots among `updates` whose label or payload changes."""
        labels, payloads = self.table.columns.labels, self.table.columns.payloads
        rows = zip(updates.slots, updates.labels, updates.payloads, strict=True)
        return [slot for slot, *answer in rows if answer != [labels[slot], payloads[slot]]]

    def _build_relabel_batch(
        self, updates: EntryRows, removals: EntryBatch
    ) -> tuple[EntryRows, EntryBatch]:
        """Return the rows whose label changes, and `removals` extended to store them again."""
        labels = self.table.columns.labels
        changed_rows = [
            row for row, slot in enumerate(updates.slots) if updates.labels[row] != labels[slot]
        ]
        rows = updates.select(changed_rows)
        if not changed_rows:
            return rows, removals
        slots, scope_codes = np.array(rows.slots, np.int64), np.array(rows.scope_codes, np.int64)
        keys, values = self.memory.read_entries(slots)
        removed_slots = np.union1d(removals.removed_slots, slots)
        return rows, EntryBatch(removed_slots, slots, keys, values, None, scope_codes)

    def _stage_trains(self, record: LogRecord, replay: bool) -> StagedRecord:
        commits: list[Commit] = []
        requests: Sequence[TrainRequest] = record.writes  # type: ignore[assignment]
        requests, responses = self._align_columns(requests, commits), [WriteResponse(0)]
        responses[0].errors, request = record.errors, requests[0]
        if len(requests) > 1:
            request = _merge_trains(requests)
            responses += [WriteResponse(0) for _ in requests[1:]]
        batch, commit_labels = TrainBatch(request.keys, None, None, request.weights), None
        if self.memory.train_target == "values":
            batch.values = _get_values(request)
        else:
            batch.labels, commit_labels = self.label_encoder.stage_train_labels(
                request.labels or (), record.reuse_label_codes
            )
        commits.append(self.memory.stage_train(batch, replay))
        if commit_labels:
            commits.append(commit_labels)
        return StagedRecord(commits, responses)

    def _stage_entries(
        self, record: LogRecord, replay: bool, shortfall: QuotaShortfall | None
    ) -> StagedRecord:
        commits: list[Commit] = []
        requests = cast("Sequence[StoreRequest | DeleteRequest]", record.writes)
        requests = self._align_columns(requests, commits)
        planner = self.plan_edit(record, [request.scope for request in requests], replay, shortfall)
        responses = []
        for index, request in enumerate(requests):
            if isinstance(request, DeleteRequest):
                responses.append(WriteResponse(0, deleted=planner.add_delete(request)))
            else:
                ids = planner.add_store(request, index)
                responses.append(WriteResponse(0, ids if request.ids is None else None))
        staged = self.stage_edit(planner, record, responses, replay)
        staged.commits += commits
        return staged


def _get_weights(request: TrainRequest) -> Floats:
    return np.ones(request.row_count, np.float32) if request.weights is None else request.weights


def _get_values(request: TrainRequest) -> Floats:
    return request.keys if request.values is None else request.values


def _merge_trains(requests: Sequence[TrainRequest]) -> TrainRequest:
    merged = TrainRequest("", np.concatenate([request.keys for request in requests]))
    if requests[0].labels is None:
        merged.values = np.concatenate(list(map(_get_values, requests)))
    else:
        merged.labels = [label for request in requests for label in request.labels or ()]
    if any(request.weights is not None for request in requests):
        merged.weights = np.concatenate(list(map(_get_weights, requests)))
    return merged
