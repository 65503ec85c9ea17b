"""Log records: groups of accepted writes, with every input that their replay depends on."""

from collections.abc import Sequence
from typing import Annotated, Any, get_args

import msgspec
import numpy as np

from amserve.api.errors import CorruptData
from amserve.api.messages import (
    CalibrateRequest,
    CommandRequest,
    DeleteRequest,
    Identifier,
    RenameLabelRequest,
    StoreRequest,
    TrainRequest,
    UpdateRequest,
    WriteRequest,
    slice_rows,
)
from amserve.arrays import Arrays, Floats
from amserve.storage.archive import ArrayArchive
from amserve.storage.payloads import pack_payloads, unpack_payloads
from amserve.storage.validation import require_array

# Part of the cluster's format: a position is this times a stream sequence, plus a write's index.
MAX_RECORD_WRITES = 256
# Bounds the latency that grouping adds to a small write. A single write may be larger.
_MAX_GROUP_ROWS = 4096
_REQUEST_TYPES: dict[str, type[WriteRequest]] = {
    request_type.verb: request_type for request_type in get_args(WriteRequest)
}
_ARRAY_FIELDS = {
    "keys": (np.float32, (None, None)),
    "cues": (np.float32, (None, None)),
    "values": (np.float32, (None, None)),
    "weights": (np.float32, (None,)),
    "ttl": (np.float64, (None,)),
}


class LogRecord(msgspec.Struct, gc=False):
    """A group of writes that is logged and committed atomically.

    Attributes:
        writes: Trains, or stores and deletes, or one write for which `needs_own_record`.
        time: Unix time from which each `ttl` counts.
        purge_expired: Whether the entries that have expired by `time` are removed first.
        id_seed: Row r of the stores gets the id `id_seed + r` if it needs a generated one.
        errors: Prequential errors of the first write, shape (rows,), if it requested them.
        reuse_label_codes: Whether the codes of unused labels are freed. False in format 1.
        evictions: The slots that each write evicts, by its index. Staging sets them. They are None
            in a decoded record of format 1, whose replay evicts the oldest entries.
        min_score: The result of a calibrate, whose cues are not logged. Staging sets it.
        sampled_errors: Prequential errors of some rows, for the rolling error. Not logged.
    """

    writes: Sequence[WriteRequest]
    time: float
    purge_expired: bool
    id_seed: int
    errors: Floats | None = None
    reuse_label_codes: bool = True
    evictions: dict[int, list[int]] | None = None
    min_score: float | None = None
    sampled_errors: Floats | None = None


class _WriteDocument(msgspec.Struct, omit_defaults=True):
    verb: str
    request_id: str = ""
    ids: list[Identifier] | None = None
    labels: list[Identifier | None] | None = None
    scope: Identifier | None = None
    key_names: list[str] | None = None
    value_names: list[str] | None = None
    metadata: list[str | None] | None = None
    where: str | None = None
    all_scopes: bool = False
    options: dict[str, Any] | None = None
    label: Identifier | None = None
    new_label: Identifier | None = None
    max_error: float | None = None


class _RecordDocument[W](msgspec.Struct, omit_defaults=True):
    writes: list[W]
    time: float
    sweep: bool
    id_seed: int
    reuse_label_codes: bool = False
    evictions: dict[int, list[int]] | None = None
    min_score: Annotated[float, msgspec.Meta(ge=-1, le=1)] | None = None


# The fields of each request type that the document holds, and those that arrays hold.
_STORED_FIELDS = {
    request_type: [
        [name for name in names if hasattr(request_type, name)]
        for names in (_WriteDocument.__struct_fields__, _ARRAY_FIELDS)
    ]
    for request_type in _REQUEST_TYPES.values()
}
_decode_document = msgspec.json.Decoder(_RecordDocument[_WriteDocument]).decode


def needs_own_record(request: WriteRequest) -> bool:
    """Return whether `request` reads state that does not include the other writes of a record."""
    if isinstance(request, DeleteRequest):
        return request.where is not None
    return isinstance(request, CommandRequest)


def is_reclaiming(request: WriteRequest) -> bool:
    """Return whether `request` adds no data, so that it is accepted when the storage is full."""
    if isinstance(request, UpdateRequest):
        return not any(
            any(column or ()) for column in (request.labels, request.payloads, request.metadata)
        )
    return not isinstance(request, StoreRequest | TrainRequest | RenameLabelRequest)


def split_into_groups(requests: Sequence[WriteRequest]) -> list[range]:
    """Return the index ranges of the consecutive requests that can share a record."""
    if len(requests) == 1:
        return [range(1)]
    groups, start, row_count, request_ids = [], 0, 0, set[str]()
    for index, request in enumerate(requests):
        row_count += request.row_count
        if index > start and (
            index - start == MAX_RECORD_WRITES
            or row_count > _MAX_GROUP_ROWS
            or isinstance(request, TrainRequest) != isinstance(requests[start], TrainRequest)
            or needs_own_record(request)
            or needs_own_record(requests[start])
            # Prequential errors are measured after every earlier write.
            or (isinstance(request, TrainRequest) and request.errors)
            # A retry must find the receipt of its first attempt.
            or (request.request_id and request.request_id in request_ids)
        ):
            groups.append(range(start, index))
            start, row_count, request_ids = index, request.row_count, set()
        request_ids.add(request.request_id)
    return [*groups, range(start, len(requests))]


def encode_record(record: LogRecord) -> ArrayArchive:
    """Return the stored form of `record`, which shares its arrays."""
    arrays: Arrays = {} if record.errors is None else {"errors": record.errors}
    writes = []
    for index, request in enumerate(record.writes):
        if type(request) is CalibrateRequest:
            request = slice_rows(request, 0, 0)
        document_fields, array_fields = _STORED_FIELDS[type(request)]
        writes.append(
            {name: item for name in document_fields if (item := getattr(request, name)) is not None}
        )
        for name in array_fields:
            if (array := getattr(request, name)) is not None:
                arrays[f"{index}.{name}"] = array
        if (payloads := getattr(request, "payloads", None)) is not None:
            arrays |= pack_payloads(payloads, f"{index}.")
    document = _RecordDocument(
        writes,
        record.time,
        record.purge_expired,
        record.id_seed,
        record.reuse_label_codes,
        record.evictions or {},
        record.min_score,
    )
    return ArrayArchive(msgspec.json.encode(document), arrays)


def decode_record(archive: ArrayArchive, channel: str) -> LogRecord:
    """Invert `encode_record` for the channel named `channel`, or raise CorruptData."""
    arrays, requests = archive.arrays, []
    try:
        document = _decode_document(archive.document)
        for index, write in enumerate(document.writes):
            fields = msgspec.to_builtins(write)
            for name, (dtype, shape) in _ARRAY_FIELDS.items():
                if f"{index}.{name}" in arrays:
                    fields[name] = require_array(arrays, f"{index}.{name}", dtype, shape, None)
            if f"{index}.payload_sizes" in arrays:
                fields["payloads"] = unpack_payloads(arrays, f"{index}.")
            requests.append(_REQUEST_TYPES[fields.pop("verb")](channel, **fields))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CorruptData(f"malformed log record: {error}") from None
    if len({isinstance(request, TrainRequest) for request in requests}) != 1:
        raise CorruptData("a log record must contain either trains, or stores and deletes")
    if len(requests) > 1 and any(map(needs_own_record, requests)):
        raise CorruptData("a log record groups a write that needs a record of its own")
    errors = require_array(arrays, "errors", np.float32, (None,)) if "errors" in arrays else None
    return LogRecord(
        requests,
        document.time,
        document.sweep,
        document.id_seed,
        errors,
        document.reuse_label_codes,
        document.evictions,
        document.min_score,
    )
