"""Requests and responses, shared by the engine and the transports.

`columns` names the fields that have one item per row, so that any message can be split into parts
and concatenated again. The first column is always present. Arrays of vectors have shape
(rows, dim). protos/amserve/v1/amserve.proto documents each field under the same name.
"""

import hashlib
import os
from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from amserve.api.errors import InvalidArgument
from amserve.arrays import Doubles, Floats

# Plain unions, here and in WriteRequest, because `isinstance` rejects a `type` alias.
Identifier = str | int

DEFAULT_MAX_ERROR = 0.01


class Message(msgspec.Struct, gc=False):
    """A request or a response."""

    columns: ClassVar[tuple[str, ...]] = ()

    @property
    def row_count(self) -> int:
        return len(getattr(self, self.columns[0])) if self.columns else 0


class Request(Message):
    """An operation on `channel`. `verb` names it in the proto, the metrics and errors."""

    verb: ClassVar[str]
    channel: str


class MutationRequest(Request, kw_only=True):
    """A request that changes state. Requests with the same `request_id` are applied once."""

    request_id: str = ""
    retry_age: float = 0.0  # seconds since the first attempt
    alias: str = ""  # the name that was resolved to `channel`; never sent


class ReadRequest(Request, kw_only=True):
    """A request that a replica serves once it has applied the log up to `min_position`."""

    min_position: int = 0
    alias: str = ""  # as in `MutationRequest`


class StoreRequest(MutationRequest):
    verb = "store"
    columns = ("keys", "values", "labels", "payloads", "ids", "ttl", "metadata")
    keys: Floats
    values: Floats | None = None
    labels: list[Identifier | None] | None = None
    payloads: list[bytes | None] | None = None
    ids: list[Identifier] | None = None
    ttl: Doubles | None = None
    scope: Identifier | None = None
    # The column names of `keys` and `values`, if the caller passed a data frame.
    key_names: list[str] | None = None
    value_names: list[str] | None = None
    metadata: list[str | None] | None = None  # JSON objects


class TrainRequest(MutationRequest):
    verb = "train"
    columns = ("keys", "values", "labels", "weights")
    keys: Floats
    values: Floats | None = None
    labels: list[Identifier] | None = None
    weights: Floats | None = None
    errors: bool = False
    key_names: list[str] | None = None
    value_names: list[str] | None = None


class DeleteRequest(MutationRequest):
    verb = "delete"
    columns = ("ids",)
    ids: list[Identifier]
    scope: Identifier | None = None
    where: str | None = None  # JSON; then `ids` is empty
    all_scopes: bool = False


class UpdateRequest(MutationRequest):
    """Replaces the columns that are present. None clears a field, as does an infinite `ttl`."""

    verb = "update"
    columns = ("ids", "labels", "payloads", "metadata", "ttl")
    ids: list[Identifier]
    labels: list[Identifier | None] | None = None
    payloads: list[bytes | None] | None = None
    metadata: list[str | None] | None = None
    ttl: Doubles | None = None
    scope: Identifier | None = None


class DropScopeRequest(MutationRequest):
    verb = "drop_scope"
    scope: Identifier | None = None


class ConfigureRequest(MutationRequest):
    """Changes the `options` of the channel, or of `scope`. None resets an option."""

    verb = "configure"
    options: dict[str, Any]
    scope: Identifier | None = None


class CalibrateRequest(MutationRequest):
    """Has either `labels` or `ids`, with None for a cue that should miss."""

    verb = "calibrate"
    columns = ("cues", "labels", "ids")
    cues: Floats
    labels: list[Identifier | None] | None = None
    ids: list[Identifier | None] | None = None
    max_error: float = DEFAULT_MAX_ERROR
    scope: Identifier | None = None


class DropLabelRequest(MutationRequest):
    verb = "drop_label"
    label: Identifier | None = None  # required


class RenameLabelRequest(MutationRequest):
    verb = "rename_label"
    label: Identifier | None = None  # both are required
    new_label: Identifier | None = None


# Logged in order with the writes, each in a record of its own.
CommandRequest = (
    UpdateRequest
    | DropScopeRequest
    | ConfigureRequest
    | CalibrateRequest
    | DropLabelRequest
    | RenameLabelRequest
)
WriteRequest = StoreRequest | TrainRequest | DeleteRequest | CommandRequest


class RecallRequest(ReadRequest):
    verb = "recall"
    columns = ("cues",)
    cues: Floats
    k: int = 1
    min_score: float | None = None
    scope: Identifier | None = None
    options: dict[str, float] | None = None
    where: str | None = None
    max_staleness: float = 0.0


class GetRequest(ReadRequest):
    verb = "get"
    columns = ("ids",)
    ids: list[Identifier]
    scope: Identifier | None = None


class ScanRequest(ReadRequest):
    verb = "scan"
    cursor: int = 0
    limit: int = 0
    scope: Identifier | None = None
    all_scopes: bool = False
    where: str | None = None


class CountRequest(ReadRequest):
    verb = "count"
    scope: Identifier | None = None
    where: str | None = None
    all_scopes: bool = False


class ListScopesRequest(ReadRequest):
    verb = "list_scopes"


class InfoRequest(ReadRequest):
    verb = "info"
    scope: Identifier | None = None


class StatsRequest(Request):
    """A request for a server's counters. An embedded database has none."""

    verb = "stats"


class CheckpointRequest(Request):
    verb = "checkpoint"


class ListChannelsRequest(Request):
    verb = "channels"
    shard: int | None = None
    for_backup: bool = False  # needs the admin role


class SetAliasRequest(MutationRequest):
    """Makes the name `channel` stand for the channel `target`."""

    verb = "set_alias"
    target: str


class DropAliasRequest(MutationRequest):
    verb = "drop_alias"


class CreateRequest(MutationRequest):
    verb = "create"
    kind: str | None
    preset: str | None
    options: dict[str, Any]
    exist_ok: bool = False


class DropRequest(MutationRequest):
    verb = "drop"


class SnapshotRequest(Request):
    """A request for a snapshot file, which is transferred separately."""

    verb = "snapshot"
    include_training_rows: bool = False


class RestoreRequest(MutationRequest):
    """A request to restore a snapshot file, which is transferred separately."""

    verb = "restore"
    replace: bool = False


class WriteResponse(Message):
    columns = ("ids", "errors")
    position: int
    ids: list[Identifier] | None = None  # set only for a store without ids
    errors: Floats | None = None
    deleted: int = 0
    updated: int = 0
    min_score: float | None = None  # set only by calibrate

    @property
    def row_count(self) -> int:
        return len(self.ids or ()) if self.errors is None else len(self.errors)


class RecallResponse(Message):
    """One row per result: the k results of the first cue, then those of the second, and so on."""

    columns = (
        "scores",
        "found",
        "values",
        "ids",
        "labels",
        "payloads",
        "metadata",
        "probabilities",
    )
    scores: Floats
    found: NDArray[np.bool_]
    values: Floats | None
    ids: list[Identifier | None]
    labels: list[Identifier | None]
    payloads: list[bytes | None]
    metadata: list[str | None] | None = None  # None if the channel has none
    probabilities: Floats | None = None


class EntriesResponse(Message):
    columns = (
        "ids",
        "keys",
        "values",
        "labels",
        "payloads",
        "expires",
        "scopes",
        "metadata",
        "created",
    )
    ids: list[Identifier]
    keys: Floats
    values: Floats | None
    labels: list[Identifier | None]
    payloads: list[bytes | None]
    expires: Doubles  # Unix time; infinite for an entry with no ttl
    cursor: int = 0  # start of the next page; 0 after the last page
    scopes: list[Identifier | None] = msgspec.field(default_factory=list)
    metadata: list[str | None] | None = None
    created: Doubles | None = None  # Unix time; NaN for an entry from format 1


class ListScopesResponse(Message):
    columns = ("counts", "scopes")
    counts: list[int]
    scopes: list[Identifier | None]


class CountResponse(Message):
    count: int


class InfoResponse(Message):
    info: dict[str, Any]


class StatsResponse(Message):
    calls: int
    cues: int
    hits: int
    latency_bounds: Doubles
    latency_counts: list[int]
    score_bounds: Doubles
    score_counts: list[int]


class ListChannelsResponse(Message):
    columns = ("names",)
    names: list[str]
    shard: int = 0
    shards: int = 0  # 0 for a single server
    aliases: dict[str, str] = msgspec.field(default_factory=dict)


def slice_rows[M: Message](message: M, start: int, stop: int) -> M:
    """Return a shallow copy of `message` with only the rows `start` to `stop`, exclusive."""
    columns = ((name, getattr(message, name)) for name in message.columns)
    return msgspec.structs.replace(
        message, **{name: column[start:stop] for name, column in columns if column is not None}
    )


def concatenate_rows[M: Message](parts: Sequence[M]) -> M:
    """Return a message with the rows of all `parts` and the other fields of the first.

    Raises:
        InvalidArgument: The parts differ in type, in which columns are present, or in width.
    """
    first = parts[0]
    if len(parts) == 1:
        return first
    if not first.columns or any(type(part) is not type(first) for part in parts):
        raise InvalidArgument("the parts of a request must share one verb that takes rows")
    # On the wire, a column with no rows is indistinguishable from an absent column.
    non_empty_parts = [part for part in parts if part.row_count] or parts
    columns: dict[str, Any] = {}
    for name in first.columns:
        segments = [getattr(part, name) for part in non_empty_parts]
        if len({(type(item), getattr(item, "shape", ())[1:]) for item in segments}) > 1:
            raise InvalidArgument(f"request parts differ in type or width of {name}", argument=name)
        if isinstance(segments[0], list):
            columns[name] = []
            for segment in segments:  # one step per part, so that other threads get the GIL
                columns[name] += segment
        elif segments[0] is not None:
            columns[name] = np.concatenate(segments)
    return msgspec.structs.replace(first, **columns)


def ensure_request_id(request: Request) -> None:
    """Assign a random `request_id` to a mutation that has none, so that retries are idempotent."""
    if isinstance(request, MutationRequest) and not request.request_id:
        request.request_id = os.urandom(12).hex()


def get_shard_index(channel: str, shard_count: int) -> int:
    """Return the index of the shard, out of `shard_count`, that owns the name `channel`."""
    return int.from_bytes(hashlib.sha256(channel.encode()).digest()[:8]) % shard_count
