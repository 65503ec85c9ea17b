"""Conversion between a channel's state and the contents of a snapshot or a checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, cast

import msgspec
import numpy as np

from amserve.api import limits
from amserve.api.errors import CorruptData
from amserve.api.filters import check_metadata
from amserve.api.messages import Identifier
from amserve.arrays import Arrays
from amserve.engine.idempotency import IdempotencyCache, Receipt
from amserve.engine.labels import LabelEncoder
from amserve.engine.metadata import estimate_metadata_bytes
from amserve.engine.options import resolve_options
from amserve.engine.quota import MemoryQuota
from amserve.engine.settings import ScopeSettings
from amserve.engine.state import ChannelState, estimate_channel_bytes
from amserve.engine.stored_entries import (
    ENTRIES_PREFIX,
    MAX_SLOTS,
    StoredEntries,
    check_stored_identifiers,
    read_stored_entries,
)
from amserve.engine.thresholds import ThresholdDocument
from amserve.memories import get_memory_type
from amserve.storage.archive import ArrayArchive
from amserve.storage.migrations import migrate_state
from amserve.storage.payloads import pack_payloads

_MEMORY_PREFIX = "memory."
# A restore keeps the slots, and so the scan order of later stores, unless more than this many and
# more than half of them are free.
_MAX_FREE_SLOTS = 1 << 12
# The object and the list item that one JSON value decodes to, without its text.
_DECODED_VALUE_BYTES = 72


class _SnapshotDocument(msgspec.Struct):
    kind: str
    options: dict[str, Any]
    position: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
    vocabulary: list[Identifier | None]
    scopes: list[tuple[Identifier | None, Annotated[int, msgspec.Meta(ge=0, lt=MAX_SLOTS)]]]
    ids: list[Identifier]
    labels: list[Identifier | None]
    receipts: list[Receipt] = []
    forgotten_until: float = 0.0
    created: float = 0.0
    state_version: Annotated[int, msgspec.Meta(ge=1)] = 1
    metadata: list[str | None] | None = None
    initial_options: dict[str, int | float | str | None] = {}
    scope_settings: list[tuple[Identifier | None, ScopeSettings]] = []
    thresholds: list[ThresholdDocument] = []


def serialize_state(
    state: ChannelState, include_receipts: bool, include_training_rows: bool = True
) -> Callable[[], ArrayArchive]:
    """Copy a channel's state. Must not overlap a write.

    Args:
        state: The state to copy.
        include_receipts: Whether to include the idempotency cache, as checkpoints do.
        include_training_rows: Whether to include the rows that a learner keeps for refits.

    Returns:
        A function that encodes the copy, and may run during later writes.
    """
    columns, memory, index = state.table.columns, state.memory, state.table.metadata
    memory_arrays = (
        memory.export_state() if include_training_rows else memory.export_shareable_state()
    )
    texts = index.texts.copy() if index and index.text_count else None
    slots = columns.get_slots_by_age()
    ids, labels, payloads = columns.ids[slots], columns.labels[slots], columns.payloads[slots]
    entry_arrays: Arrays = {
        "slots": slots,
        "scopes": columns.scope_codes[slots].astype(np.int64),
        "expires": columns.expires[slots],
        "digests": columns.key_digests[slots],
        "created": columns.created[slots],
    }
    options, vocabulary = msgspec.to_builtins(state.options), state.label_encoder.export_labels()
    scopes = list(state.table.scopes.codes.items())
    document = _SnapshotDocument(state.kind, options, state.position, vocabulary, scopes, [], [])
    document.state_version = get_memory_type(state.kind).state_version
    document.initial_options = state.initial_options.copy()
    document.scope_settings = list(state.scope_settings.items())
    document.thresholds = state.thresholds.export_documents()
    redact_receipts = state.receipts.export_receipts() if include_receipts else None
    if include_receipts:
        document.forgotten_until = state.receipts.evicted_until
        document.created = state.receipts.creation_time

    def encode_copy() -> ArrayArchive:
        document.ids, document.labels = ids.tolist(), labels.tolist()
        document.metadata = texts and [texts[slot] for slot in slots.tolist()]
        if redact_receipts:
            document.receipts = redact_receipts(document.ids)
        arrays: Arrays = {_MEMORY_PREFIX + name: array for name, array in memory_arrays.items()}
        arrays |= {ENTRIES_PREFIX + name: array for name, array in entry_arrays.items()}
        arrays |= pack_payloads(payloads.tolist(), ENTRIES_PREFIX)
        return ArrayArchive(msgspec.json.encode(document), arrays)

    return encode_copy


def deserialize_state(
    archive: ArrayArchive,
    quota: MemoryQuota,
    replaced_bytes: int = 0,
    scratch_directory: Path | None = None,
    compact_slots: bool = False,
) -> ChannelState:
    """Migrate, validate and load a channel's state.

    Args:
        archive: Untrusted contents of a snapshot. The state may keep and modify its arrays.
        quota: The quota that the state must fit in.
        replaced_bytes: The quota held by a state that this one replaces.
        scratch_directory: Where the memory may keep temporary files, or None to use only the heap.
        compact_slots: Whether slots may be renumbered, which saves the memory of free ones. It must
            be False if log records will be replayed on the state.

    Raises:
        CorruptData: The archive is invalid.
        InvalidArgument: It was written by a newer version of its kind.
        CapacityExceeded: The state does not fit in `quota`.
    """
    document_bytes = len(archive.document) + archive.document.count(b",") * _DECODED_VALUE_BYTES
    with (
        quota.reserve(document_bytes - replaced_bytes, "the snapshot"),
        _report_as_corrupt("document"),
    ):
        document = msgspec.json.decode(archive.document, type=_SnapshotDocument)
        kind, current_version = document.kind, get_memory_type(document.kind).state_version
        for name in ("ids", "labels", "vocabulary"):
            check_stored_identifiers(getattr(document, name), name)
        scopes = [scope for scope, _ in (*document.scopes, *document.scope_settings)]
        check_stored_identifiers(scopes, "scopes")
        check_metadata(document.metadata or ())
    memory_arrays = {
        name.removeprefix(_MEMORY_PREFIX): array
        for name, array in archive.arrays.items()
        if name.startswith(_MEMORY_PREFIX)
    }
    migrate_state(kind, document.state_version, current_version, document.options, memory_arrays)
    used_codes = list(dict(document.scopes).values())
    rows = read_stored_entries(
        archive.arrays, document.ids, document.labels, document.metadata, used_codes
    )
    if get_memory_type(kind).supports_scopes:
        rows.check_memory_arrays(memory_arrays)
        if compact_slots and rows.free_slot_count > max(len(rows.slots), _MAX_FREE_SLOTS):
            rows = _compact_slots(document, rows, memory_arrays)
    with _report_as_corrupt("options"):
        _, options = resolve_options(kind, None, document.options)
        byte_count = estimate_channel_bytes(kind, options, len(rows.slots), rows.free_slot_count)
    byte_count += len(archive.arrays[ENTRIES_PREFIX + "payload_bytes"])
    byte_count += sum(map(estimate_metadata_bytes, document.metadata or ()))
    with quota.reserve(byte_count - replaced_bytes, "the snapshot"):
        with _report_as_corrupt("options"):
            state = ChannelState(kind, options, scratch_directory)
        _load_state(state, document, rows, memory_arrays)
    return state


@contextmanager
def _report_as_corrupt(part: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise CorruptData(f"invalid snapshot {part}: {error}") from None


def _compact_slots(
    document: _SnapshotDocument, rows: StoredEntries, memory_arrays: Arrays
) -> StoredEntries:
    """Replace each slot and scope code with its rank. Updates `document` and `memory_arrays`."""
    used_slots, slots = np.unique(rows.slots, return_inverse=True)
    used_codes, codes = np.unique(rows.scope_codes, return_inverse=True)
    for name, used in (("slot", used_slots), ("scope", used_codes)):
        memory_arrays[name] = used.searchsorted(memory_arrays[name]).astype(np.int32)
    document.scopes = [
        (scope, int(used_codes.searchsorted(code))) for scope, code in document.scopes
    ]
    return rows._replace(slots=slots, scope_codes=codes)


def _load_state(
    state: ChannelState, document: _SnapshotDocument, rows: StoredEntries, memory_arrays: Arrays
) -> None:
    memory, scope_codes, entry_count = state.memory, dict(document.scopes), len(rows.slots)
    limit = state.limits.max_entries or state.capacity
    if limit is not None and entry_count > limit:
        raise CorruptData(f"the snapshot has {entry_count} entries but capacity {limit}")
    if (
        (not memory.supports_scopes and (scope_codes.keys() - {None} or document.scope_settings))
        or (not memory.supports_ttl and np.isfinite(rows.expires).any())
        or (not memory.supports_metadata and document.metadata)
    ):
        raise CorruptData(
            f"the snapshot has scopes, expiry times or metadata that {state.kind} cannot have"
        )
    vocabulary = [label for label in document.vocabulary if label is not None]
    if not len(set(vocabulary)) == len(vocabulary) <= len(document.vocabulary) <= limits.MAX_LABELS:
        raise CorruptData("the snapshot's vocabulary is inconsistent")
    entry_labels = cast("list[Identifier]", rows.labels if memory.store_target == "labels" else [])
    if not set(entry_labels) <= set(vocabulary):
        raise CorruptData("the snapshot has an entry whose label is not in its vocabulary")
    memory.load_state(memory_arrays, np.sort(rows.slots), len(document.vocabulary))
    state.initial_options = document.initial_options
    for scope, settings in document.scope_settings:
        state.set_scope_settings(scope, settings)
    state.table.load(rows, scope_codes)
    if state.limits.evicts or any(item.has_limit for item in state.scope_settings.values()):
        state.table.eviction_order = state.table.build_eviction_order()
    state.label_encoder = LabelEncoder(memory.is_label_trained, document.vocabulary, entry_labels)
    state.receipts = IdempotencyCache(document.receipts, document.forgotten_until, document.created)
    state.position = document.position
    state.thresholds.load_documents(document.thresholds)
