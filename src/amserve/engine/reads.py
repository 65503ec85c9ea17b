"""The read-only operations on a channel's state. Callers hold the channel's read lock."""

import time
from collections import Counter
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from amserve.api import limits
from amserve.api.errors import InvalidArgument
from amserve.api.messages import (
    CountRequest,
    CountResponse,
    EntriesResponse,
    GetRequest,
    Identifier,
    ListScopesRequest,
    ListScopesResponse,
    RecallRequest,
    RecallResponse,
    ScanRequest,
    TrainRequest,
    slice_rows,
)
from amserve.api.validation import check_size
from amserve.arrays import Floats, Indices
from amserve.encoders.validation import check_vectors
from amserve.engine.column_names import align_request
from amserve.engine.metadata import passes_without_metadata
from amserve.engine.options import parse_options
from amserve.engine.scopes import Scope
from amserve.engine.state import ChannelState
from amserve.engine.validation import check_entry_access, check_metadata_support, check_scope
from amserve.kernels.rows import pack_indices, resolve_results
from amserve.memories.base import Query, RecallResult

# A page of a scan must fit in one 4 MiB gRPC message, with this overhead for each entry.
_MAX_PAGE_BYTES, _ENTRY_OVERHEAD_BYTES = 3 << 20, 64
_DEFAULT_PAGE_SIZE = 1000
# Prequential errors are computed in blocks of about this many bytes, plus this many for each row.
_ERROR_BLOCK_BYTES, _RESULT_BYTES = 16 << 20, 100


def recall_cues(state: ChannelState, request: RecallRequest) -> RecallResponse:
    """Return the best `request.k` results for each cue, with the score threshold applied."""
    memory, table, cues, k = state.memory, state.table, request.cues, request.k
    check_vectors(cues, state.options.key_dim, "cues", memory.directional, memory.allows_missing)
    if request.scope is not None:
        check_scope(request.scope, state)
    if k > 1 and memory.returns_estimates:
        raise InvalidArgument(
            f"this channel gives one estimate per cue, so k must be 1, got {k}",
            argument="k",
            limit=1,
        )
    if (result_count := len(cues) * k) > 1:
        check_size(result_count, 4 * result_count * (memory.value_dim or 0), "the reply")
    if request.options:
        options_type = memory.recall_options_type
        options = parse_options(request.options, options_type, f"recall on {state.kind}")
    else:
        options = memory.recall_options_type()

    columns, now = table.columns, time.time()
    expires = columns.expires if now >= table.next_expiry else None
    scope_code = table.scopes.codes.get(request.scope, -1)
    query = Query(k, options, scope_code, expires, now, None, request.max_staleness)
    if memory.entry_scoring and memory.train_target:
        query.default_min_score = state.thresholds.get_min_score(scope_code)
    if request.where is not None and (where := _get_effective_filter(state, request.where)):
        if table.metadata and scope_code >= 0:
            query.slot_filter = table.metadata.compile_filter(where, scope_code)
        else:
            query.scope = -1
    if result_count:
        result = memory.recall(cues, query)
    else:
        values = np.empty((0, k, memory.value_dim), np.float32) if memory.value_dim else None
        result = RecallResult(np.empty((0, k), np.float32), values)
    response = RecallResponse(
        *resolve_results(
            result.scores,
            result.values,
            result.slots,
            result.labels,
            result.probabilities,
            state.get_min_score(request.scope) if request.min_score is None else request.min_score,
            memory.returns_estimates,
            columns.ids,
            columns.labels,
            columns.payloads,
            state.label_encoder.labels,
        )
    )
    if result.slots is not None:
        if table.eviction_order:
            state.record_use(result.slots, response.found)
        if table.metadata and table.metadata.text_count:
            texts = table.metadata.texts
            pairs = zip(result.slots.ravel().tolist(), response.ids, strict=True)
            response.metadata = [None if item is None else texts[slot] for slot, item in pairs]
    return response


def compute_prequential_errors(state: ChannelState, request: TrainRequest) -> Floats:
    """Return each row's error before training: the RMS error of its value, or 0/1 for its label."""
    request, _ = align_request(request, state.options)
    block_size = _ERROR_BLOCK_BYTES // (4 * (state.memory.value_dim or 0) + _RESULT_BYTES)
    if request.row_count <= block_size:
        return _compute_block_errors(state, request)
    errors = np.empty(request.row_count, np.float32)
    for start in range(0, len(errors), block_size):
        block = slice_rows(request, start, start + block_size)
        try:
            errors[start : start + block_size] = _compute_block_errors(state, block)
        except InvalidArgument as error:
            if error.row is None:
                raise
            raise InvalidArgument(error.detail, argument="keys", row=start + error.row) from None
    return errors


def _compute_block_errors(state: ChannelState, request: TrainRequest) -> Floats:
    response = recall_cues(state, RecallRequest(request.channel, request.keys, min_score=-1))
    if request.labels is not None:
        pairs = zip(response.labels, request.labels, strict=True)
        return np.array([predicted != expected for predicted, expected in pairs], np.float32)
    assert response.values is not None
    residuals = np.nan_to_num(response.values, copy=False)
    residuals -= request.keys if request.values is None else request.values
    squared_errors = np.einsum("ij,ij->i", residuals, residuals, dtype=np.float64)
    errors: Floats = np.sqrt(squared_errors / residuals.shape[1]).astype(np.float32)
    return errors


def get_entries(state: ChannelState, request: GetRequest) -> EntriesResponse:
    """Return the unexpired entries among `request.ids`, each once."""
    check_entry_access(request.scope, request.verb, state)
    scope_code, columns = state.table.scopes.codes.get(request.scope, -1), state.table.columns
    matches = (columns.find_id(scope_code, entry_id) for entry_id in dict.fromkeys(request.ids))
    slots = pack_indices([slot for slot in matches if slot >= 0])
    check_size(len(slots), len(slots) * state.vector_bytes, "the reply")
    if (now := time.time()) >= state.table.next_expiry:
        slots = slots[columns.expires[slots] > now]
    if state.table.eviction_order:
        state.record_use(slots, np.ones(len(slots), bool))
    return _read_entries(state, slots, [request.scope] * len(slots))


def scan_entries(state: ChannelState, request: ScanRequest) -> EntriesResponse:
    """Return one page of the unexpired entries of a scope or of all scopes, in slot order."""
    check_entry_access(request.scope, request.verb, state)
    table, limit = state.table, request.limit or _DEFAULT_PAGE_SIZE
    if where := _get_effective_filter(state, request.where):
        matches = table.select_slots(where, request.scope, request.all_scopes, time.time())
        first_slot = min(max(request.cursor, 0), table.columns.size)
        slot_list = list(islice(matches.iter_equal_or_larger(first_slot), limit + 1))
    elif request.all_scopes:
        slot_list = table.columns.scan_all_scopes(request.cursor, limit + 1, time.time())
    else:
        slot_list = table.scan_slots(request.scope, request.cursor, limit + 1)
    slots, columns = np.array(slot_list, np.int64), table.columns
    sizes = np.full(len(slots), state.vector_bytes + _ENTRY_OVERHEAD_BYTES)
    items = [column[slots].tolist() for column in (columns.ids, columns.labels, columns.payloads)]
    for column in (
        *items,
        *filter(None, [table.get_metadata(slot_list)]),
        scopes := table.get_scopes(slots),
    ):
        sizes += np.array(list(map(_get_encoded_size, column)), np.int64)
    page_size = min(limit, max(1, int(np.searchsorted(sizes.cumsum(), _MAX_PAGE_BYTES))))
    page = _read_entries(state, slots[:page_size], scopes[:page_size])
    page.cursor = int(slots[page_size]) if page_size < len(slots) else 0
    return page


def count_entries(state: ChannelState, request: CountRequest) -> CountResponse:
    """Return the number of unexpired entries of a scope or of all scopes that pass the filter."""
    check_scope(request.scope, state)
    table, now = state.table, time.time()
    if where := _get_effective_filter(state, request.where):
        return CountResponse(len(table.select_slots(where, request.scope, request.all_scopes, now)))
    if request.all_scopes:
        return CountResponse(table.entry_count - table.columns.count_expired(now))
    return CountResponse(table.count_unexpired(request.scope))


def list_scopes(state: ChannelState, request: ListScopesRequest) -> ListScopesResponse:
    """Return each scope that has unexpired entries, with their number."""
    columns, scopes = state.table.columns, state.table.scopes
    counts = Counter(scopes.entry_counts)
    counts -= Counter(columns.scope_codes[columns.list_expired(time.time())].tolist())
    codes = sorted(counts)
    return ListScopesResponse(
        [counts[code] for code in codes], [scopes.scopes[code] for code in codes]
    )


def get_info(state: ChannelState, name: str) -> dict[str, Any]:
    """Return the result of `info()` for the channel `name`."""
    memory, table = state.memory, state.table
    return {
        "name": name,
        "kind": state.kind,
        "key_dim": state.options.key_dim,
        "value_dim": memory.value_dim,
        "entries": table.entry_count - table.columns.count_expired(time.time()),
        "capacity": state.limits.max_entries or state.capacity,
        "labels": state.label_encoder.label_count,
        "min_score": float(state.get_min_score(None)),
        "rolling_error": state.rolling_error.value,
        "bytes": int(memory.nbytes + table.nbytes),
        "position": state.position,
        "options": msgspec.json.decode(msgspec.json.encode(state.options)),
        "details": memory.get_details(),
    }


def _get_effective_filter(state: ChannelState, where: str | None) -> str | None:
    """Return `where`, or None if there is no metadata index and every entry passes."""
    check_metadata_support(where, "where", state)
    return None if where and not state.table.metadata and passes_without_metadata(where) else where


def _get_encoded_size(item: Identifier | bytes | None) -> int:
    if isinstance(item, int):
        return limits.MAX_IDENTIFIER_BITS // 3  # an upper bound on its decimal digits
    return len(item.encode() if isinstance(item, str) else item or b"")


def _read_entries(state: ChannelState, slots: Indices, scopes: list[Scope]) -> EntriesResponse:
    columns, value_dim = state.table.columns, state.memory.value_dim
    if len(slots):
        keys, values = state.memory.read_entries(slots)
    else:
        keys = np.empty((0, state.options.key_dim), np.float32)
        values = None if value_dim is None else np.empty((0, value_dim), np.float32)
    labels, payloads = columns.labels[slots].tolist(), columns.payloads[slots].tolist()
    ids = columns.ids[slots].tolist()
    metadata, created = state.table.get_metadata(slots.tolist()), columns.created[slots]
    return EntriesResponse(
        ids, keys, values, labels, payloads, columns.expires[slots], 0, scopes, metadata, created
    )
