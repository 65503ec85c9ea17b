"""The estimate of a write's memory, which the quota reserves before the write is staged."""

from collections.abc import Sequence

from amserve.api.messages import (
    CalibrateRequest,
    ConfigureRequest,
    Identifier,
    StoreRequest,
    TrainRequest,
    UpdateRequest,
    WriteRequest,
)
from amserve.engine.metadata import estimate_metadata_bytes
from amserve.engine.settings import estimate_settings_bytes
from amserve.engine.state import ChannelState

# The object headers of an entry's id, label and payload.
_ENTRY_OBJECT_BYTES = 150
# The lists, dicts and arrays that staging builds for each row of a store, and of a train.
_STORE_ROW_BYTES, _TRAIN_ROW_BYTES = 700, 50
# Less working memory is not counted, so that small writes continue when the quota is exhausted.
_MIN_WORKING_BYTES = 1 << 20
_STRING_TYPES = (str, bytes)


def estimate_growth(state: ChannelState, requests: Sequence[WriteRequest]) -> int:
    """Return an upper bound on the bytes that `requests` add, working memory included."""
    memory, row_count, byte_count, working_bytes, is_train = state.memory, 0, 0, 0, True
    for request in requests:
        if type(request) is TrainRequest:
            target, row_count = memory.train_target, row_count + len(request.keys)
        elif type(request) is StoreRequest:
            target, row_count, is_train = memory.store_target, row_count + len(request.keys), False
            byte_count += _sum_lengths(request.ids) + _measure_fields(request)
            if request.values is None and memory.value_dim:  # filled with NaN
                working_bytes += 4 * len(request.keys) * memory.value_dim
        elif type(request) is UpdateRequest:
            target = memory.store_target
            byte_count += _measure_fields(request)
        else:
            if isinstance(request, ConfigureRequest | CalibrateRequest):
                byte_count += _estimate_new_scope_bytes(state, request.scope)
            continue
        if target == "labels":
            byte_count += state.label_encoder.estimate_growth(request.labels or ())
    if row_count:
        working_bytes += row_count * (_TRAIN_ROW_BYTES if is_train else _STORE_ROW_BYTES)
        working_bytes += memory.estimate_working_bytes(row_count, is_train)
    if working_bytes >= _MIN_WORKING_BYTES:
        byte_count += working_bytes
    if is_train:
        return byte_count
    if (max_entries := state.limits.max_entries or state.capacity) is not None:
        row_count = min(row_count, max_entries - state.table.entry_count)
    return byte_count + row_count * (state.entry_bytes + _ENTRY_OBJECT_BYTES)


def _estimate_new_scope_bytes(state: ChannelState, scope: Identifier | None) -> int:
    """An existing scope counts as 0, so that its limits can be lowered at the quota."""
    exists = scope is None or scope in state.table.scopes.codes or scope in state.scope_settings
    return 0 if exists else estimate_settings_bytes(scope)


def _measure_fields(request: StoreRequest | UpdateRequest) -> int:
    byte_count = _sum_lengths(request.labels) + _sum_lengths(request.payloads)
    if request.metadata:
        byte_count += sum(map(estimate_metadata_bytes, request.metadata))
    return byte_count


def _sum_lengths(column: Sequence[Identifier | bytes | None] | None) -> int:
    return sum([len(item) for item in column if isinstance(item, _STRING_TYPES)]) if column else 0
