"""Staging of the logged writes other than stores, trains and deletes. Each is a whole record."""

from functools import partial
from typing import Any

from amserve.api.errors import CapacityExceeded, CorruptData
from amserve.api.messages import (
    CalibrateRequest,
    ConfigureRequest,
    DropLabelRequest,
    DropScopeRequest,
    RenameLabelRequest,
    UpdateRequest,
    WriteResponse,
)
from amserve.engine.calibration import compute_min_score
from amserve.engine.eviction import Evictor, QuotaShortfall
from amserve.engine.label_commands import stage_drop_label, stage_rename_label
from amserve.engine.record import LogRecord
from amserve.engine.scopes import Scope
from amserve.engine.settings import (
    NO_SCOPE_SETTINGS,
    Limits,
    change_options,
    change_scope_settings,
)
from amserve.engine.state import ChannelState, StagedRecord


def stage_command(
    state: ChannelState, record: LogRecord, replay: bool, shortfall: QuotaShortfall | None = None
) -> StagedRecord:
    """Like `ChannelState.stage`, for a record that holds one `CommandRequest`."""
    match request := record.writes[0]:
        case UpdateRequest():
            planner = state.plan_edit(record, [request.scope], replay, shortfall)
            response = WriteResponse(0, updated=planner.add_update(request))
            return state.stage_edit(planner, record, [response], replay)
        case DropScopeRequest():
            return _stage_drop_scope(state, request.scope, record, replay)
        case ConfigureRequest():
            return _stage_configure(state, request.options, request.scope, record, replay)
        case CalibrateRequest():
            return _stage_calibrate(state, request, record, replay)
        case DropLabelRequest():
            return stage_drop_label(state, request, record, replay)
        case RenameLabelRequest():
            return stage_rename_label(state, request, record, replay)
    raise TypeError(f"{request.verb} is not a command")


def _stage_drop_scope(
    state: ChannelState, scope: Scope, record: LogRecord, replay: bool
) -> StagedRecord:
    planner = state.plan_edit(record, [], replay)
    slots = state.table.scan_slots(scope, 0, state.table.entry_count, include_expired=True)
    response = WriteResponse(0, deleted=planner.remove_slots(slots))
    staged = state.stage_edit(planner, record, [response], replay)
    staged.commits.append(lambda: state.set_scope_settings(scope, NO_SCOPE_SETTINGS))
    staged.removes_entries |= scope in state.scope_settings
    return staged


def _stage_calibrate(
    state: ChannelState, request: CalibrateRequest, record: LogRecord, replay: bool
) -> StagedRecord:
    """The cues of the default scope set the threshold of that scope, and of no other."""
    if not replay:
        record.min_score = compute_min_score(state, request)
    elif record.min_score is None:
        raise CorruptData("the log record of a calibrate has no min_score")
    changes, scope = {"min_score": record.min_score}, request.scope
    if state.memory.supports_scopes:
        settings = change_scope_settings(state.get_scope_settings(scope), changes)
        commit = partial(state.set_scope_settings, scope, settings)
    else:
        commit = partial(state.configure, change_options(state.kind, state.options, changes))
    return StagedRecord([commit], [WriteResponse(0, min_score=record.min_score)])


def _stage_configure(
    state: ChannelState, changes: dict[str, Any], scope: Scope, record: LogRecord, replay: bool
) -> StagedRecord:
    """Stage new options of the channel or of `scope`, with the evictions that they require."""
    table, options, settings = state.table, state.options, NO_SCOPE_SETTINGS
    if scope is None:
        options = change_options(state.kind, options, changes)
    else:
        settings = change_scope_settings(state.get_scope_settings(scope), changes)
    limits, order = Limits.from_options(options), table.eviction_order
    if order is None or limits.eviction != state.limits.eviction:
        has_limits = order is not None or limits.evicts or settings.has_limit
        order = table.build_eviction_order() if has_limits else None

    planner = state.plan_edit(record, [], replay)
    if order is not None and not replay:
        evictor = Evictor(order, limits, state.entry_bytes, state.vector_bytes)
        excluded, victims = set(planner.removed_slots), []
        if scope in table.scopes.codes and scope is not None:
            victims += evictor.evict_from_scope(table.scopes.codes[scope], settings, excluded)
        if limits.max_entries_per_scope != state.limits.max_entries_per_scope:
            for name, code in table.scopes.codes.items():
                victims += evictor.evict_from_scope(code, state.get_scope_settings(name), excluded)
        victims += evictor.evict_from_channel(excluded)
        record.evictions = {0: victims} if victims else None
    planner.evict_slots((record.evictions or {}).get(0, []))
    entry_count = table.entry_count - len(planner.removed_slots)
    if limits.capacity and entry_count > limits.capacity:
        raise CapacityExceeded(
            f"the channel has {entry_count:,} entries, more than capacity={limits.capacity:,}; "
            "delete some, or set max_entries to evict them",
            argument="capacity",
            limit=limits.capacity,
        )

    def commit() -> None:
        table.eviction_order = order
        state.configure(options)
        if scope is not None or "min_score" in changes:  # it replaces a calibrated one
            state.set_scope_settings(scope, settings)

    staged = state.stage_edit(planner, record, [WriteResponse(0)], replay)
    staged.commits.insert(0, commit)
    return staged
