from google.protobuf import any_pb2 as _any_pb2
from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Vectors(_message.Message):
    __slots__ = ("floats", "packed", "dim")
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    PACKED_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    floats: _containers.RepeatedScalarFieldContainer[float]
    packed: bytes
    dim: int
    def __init__(self, floats: _Optional[_Iterable[float]] = ..., packed: _Optional[bytes] = ..., dim: _Optional[int] = ...) -> None: ...

class Tag(_message.Message):
    __slots__ = ("text", "number", "big_number")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    BIG_NUMBER_FIELD_NUMBER: _ClassVar[int]
    text: str
    number: int
    big_number: str
    def __init__(self, text: _Optional[str] = ..., number: _Optional[int] = ..., big_number: _Optional[str] = ...) -> None: ...

class Tags(_message.Message):
    __slots__ = ("texts", "numbers", "kinds")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_NONE: _ClassVar[Tags.Kind]
        KIND_TEXT: _ClassVar[Tags.Kind]
        KIND_NUMBER: _ClassVar[Tags.Kind]
        KIND_BIG_NUMBER: _ClassVar[Tags.Kind]
    KIND_NONE: Tags.Kind
    KIND_TEXT: Tags.Kind
    KIND_NUMBER: Tags.Kind
    KIND_BIG_NUMBER: Tags.Kind
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    texts: _containers.RepeatedScalarFieldContainer[str]
    numbers: _containers.RepeatedScalarFieldContainer[int]
    kinds: _containers.RepeatedScalarFieldContainer[Tags.Kind]
    def __init__(self, texts: _Optional[_Iterable[str]] = ..., numbers: _Optional[_Iterable[int]] = ..., kinds: _Optional[_Iterable[_Union[Tags.Kind, str]]] = ...) -> None: ...

class Payloads(_message.Message):
    __slots__ = ("items", "absent")
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedScalarFieldContainer[bytes]
    absent: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, items: _Optional[_Iterable[bytes]] = ..., absent: _Optional[_Iterable[int]] = ...) -> None: ...

class StoreRequest(_message.Message):
    __slots__ = ("channel", "keys", "values", "labels", "payloads", "ids", "ttl", "scope", "key_names", "value_names", "metadata", "request_id", "retry_age")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    KEY_NAMES_FIELD_NUMBER: _ClassVar[int]
    VALUE_NAMES_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_AGE_FIELD_NUMBER: _ClassVar[int]
    channel: str
    keys: Vectors
    values: Vectors
    labels: Tags
    payloads: Payloads
    ids: Tags
    ttl: _containers.RepeatedScalarFieldContainer[float]
    scope: Tag
    key_names: _containers.RepeatedScalarFieldContainer[str]
    value_names: _containers.RepeatedScalarFieldContainer[str]
    metadata: _containers.RepeatedScalarFieldContainer[str]
    request_id: str
    retry_age: float
    def __init__(self, channel: _Optional[str] = ..., keys: _Optional[_Union[Vectors, _Mapping]] = ..., values: _Optional[_Union[Vectors, _Mapping]] = ..., labels: _Optional[_Union[Tags, _Mapping]] = ..., payloads: _Optional[_Union[Payloads, _Mapping]] = ..., ids: _Optional[_Union[Tags, _Mapping]] = ..., ttl: _Optional[_Iterable[float]] = ..., scope: _Optional[_Union[Tag, _Mapping]] = ..., key_names: _Optional[_Iterable[str]] = ..., value_names: _Optional[_Iterable[str]] = ..., metadata: _Optional[_Iterable[str]] = ..., request_id: _Optional[str] = ..., retry_age: _Optional[float] = ...) -> None: ...

class TrainRequest(_message.Message):
    __slots__ = ("channel", "keys", "values", "labels", "weights", "errors", "key_names", "value_names", "request_id", "retry_age")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    KEY_NAMES_FIELD_NUMBER: _ClassVar[int]
    VALUE_NAMES_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_AGE_FIELD_NUMBER: _ClassVar[int]
    channel: str
    keys: Vectors
    values: Vectors
    labels: Tags
    weights: _containers.RepeatedScalarFieldContainer[float]
    errors: bool
    key_names: _containers.RepeatedScalarFieldContainer[str]
    value_names: _containers.RepeatedScalarFieldContainer[str]
    request_id: str
    retry_age: float
    def __init__(self, channel: _Optional[str] = ..., keys: _Optional[_Union[Vectors, _Mapping]] = ..., values: _Optional[_Union[Vectors, _Mapping]] = ..., labels: _Optional[_Union[Tags, _Mapping]] = ..., weights: _Optional[_Iterable[float]] = ..., errors: _Optional[bool] = ..., key_names: _Optional[_Iterable[str]] = ..., value_names: _Optional[_Iterable[str]] = ..., request_id: _Optional[str] = ..., retry_age: _Optional[float] = ...) -> None: ...

class DeleteRequest(_message.Message):
    __slots__ = ("channel", "ids", "scope", "where", "all_scopes", "request_id", "retry_age")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    ALL_SCOPES_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_AGE_FIELD_NUMBER: _ClassVar[int]
    channel: str
    ids: Tags
    scope: Tag
    where: str
    all_scopes: bool
    request_id: str
    retry_age: float
    def __init__(self, channel: _Optional[str] = ..., ids: _Optional[_Union[Tags, _Mapping]] = ..., scope: _Optional[_Union[Tag, _Mapping]] = ..., where: _Optional[str] = ..., all_scopes: _Optional[bool] = ..., request_id: _Optional[str] = ..., retry_age: _Optional[float] = ...) -> None: ...

class UpdateRequest(_message.Message):
    __slots__ = ("channel", "ids", "labels", "payloads", "metadata", "ttl", "scope", "request_id", "retry_age")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_AGE_FIELD_NUMBER: _ClassVar[int]
    channel: str
    ids: Tags
    labels: Tags
    payloads: Payloads
    metadata: _containers.RepeatedScalarFieldContainer[str]
    ttl: _containers.RepeatedScalarFieldContainer[float]
    scope: Tag
    request_id: str
    retry_age: float
    def __init__(self, channel: _Optional[str] = ..., ids: _Optional[_Union[Tags, _Mapping]] = ..., labels: _Optional[_Union[Tags, _Mapping]] = ..., payloads: _Optional[_Union[Payloads, _Mapping]] = ..., metadata: _Optional[_Iterable[str]] = ..., ttl: _Optional[_Iterable[float]] = ..., scope: _Optional[_Union[Tag, _Mapping]] = ..., request_id: _Optional[str] = ..., retry_age: _Optional[float] = ...) -> None: ...

class DropScopeRequest(_message.Message):
    __slots__ = ("channel", "scope", "request_id", "retry_age")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_AGE_FIELD_NUMBER: _ClassVar[int]
    channel: str
    scope: Tag
    request_id: str
    retry_age: float
    def __init__(self, channel: _Optional[str] = ..., scope: _Optional[_Union[Tag, _Mapping]] = ..., request_id: _Optional[str] = ..., retry_age: _Optional[float] = ...) -> None: ...

class DropLabelRequest(_message.Message):
    __slots__ = ("channel", "label", "request_id", "retry_age")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_AGE_FIELD_NUMBER: _ClassVar[int]
    channel: str
    label: Tag
    request_id: str
    retry_age: float
    def __init__(self, channel: _Optional[str] = ..., label: _Optional[_Union[Tag, _Mapping]] = ..., request_id: _Optional[str] = ..., retry_age: _Optional[float] = ...) -> None: ...

class RenameLabelRequest(_message.Message):
    __slots__ = ("channel", "label", "new_label", "request_id", "retry_age")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    NEW_LABEL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_AGE_FIELD_NUMBER: _ClassVar[int]
    channel: str
    label: Tag
    new_label: Tag
    request_id: str
    retry_age: float
    def __init__(self, channel: _Optional[str] = ..., label: _Optional[_Union[Tag, _Mapping]] = ..., new_label: _Optional[_Union[Tag, _Mapping]] = ..., request_id: _Optional[str] = ..., retry_age: _Optional[float] = ...) -> None: ...

class ConfigureRequest(_message.Message):
    __slots__ = ("channel", "options", "scope", "request_id", "retry_age")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_AGE_FIELD_NUMBER: _ClassVar[int]
    channel: str
    options: _struct_pb2.Struct
    scope: Tag
    request_id: str
    retry_age: float
    def __init__(self, channel: _Optional[str] = ..., options: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., scope: _Optional[_Union[Tag, _Mapping]] = ..., request_id: _Optional[str] = ..., retry_age: _Optional[float] = ...) -> None: ...

class CalibrateRequest(_message.Message):
    __slots__ = ("channel", "cues", "labels", "ids", "max_error", "scope", "request_id", "retry_age")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    CUES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    MAX_ERROR_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_AGE_FIELD_NUMBER: _ClassVar[int]
    channel: str
    cues: Vectors
    labels: Tags
    ids: Tags
    max_error: float
    scope: Tag
    request_id: str
    retry_age: float
    def __init__(self, channel: _Optional[str] = ..., cues: _Optional[_Union[Vectors, _Mapping]] = ..., labels: _Optional[_Union[Tags, _Mapping]] = ..., ids: _Optional[_Union[Tags, _Mapping]] = ..., max_error: _Optional[float] = ..., scope: _Optional[_Union[Tag, _Mapping]] = ..., request_id: _Optional[str] = ..., retry_age: _Optional[float] = ...) -> None: ...

class WriteReply(_message.Message):
    __slots__ = ("position", "ids", "errors", "deleted", "updated", "min_score")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    UPDATED_FIELD_NUMBER: _ClassVar[int]
    MIN_SCORE_FIELD_NUMBER: _ClassVar[int]
    position: int
    ids: Tags
    errors: _containers.RepeatedScalarFieldContainer[float]
    deleted: int
    updated: int
    min_score: float
    def __init__(self, position: _Optional[int] = ..., ids: _Optional[_Union[Tags, _Mapping]] = ..., errors: _Optional[_Iterable[float]] = ..., deleted: _Optional[int] = ..., updated: _Optional[int] = ..., min_score: _Optional[float] = ...) -> None: ...

class RecallRequest(_message.Message):
    __slots__ = ("channel", "cues", "k", "min_score", "scope", "options", "where", "max_staleness", "min_position")
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    CUES_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    MIN_SCORE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    MAX_STALENESS_FIELD_NUMBER: _ClassVar[int]
    MIN_POSITION_FIELD_NUMBER: _ClassVar[int]
    channel: str
    cues: Vectors
    k: int
    min_score: float
    scope: Tag
    options: _containers.ScalarMap[str, float]
    where: str
    max_staleness: float
    min_position: int
    def __init__(self, channel: _Optional[str] = ..., cues: _Optional[_Union[Vectors, _Mapping]] = ..., k: _Optional[int] = ..., min_score: _Optional[float] = ..., scope: _Optional[_Union[Tag, _Mapping]] = ..., options: _Optional[_Mapping[str, float]] = ..., where: _Optional[str] = ..., max_staleness: _Optional[float] = ..., min_position: _Optional[int] = ...) -> None: ...

class RecallReply(_message.Message):
    __slots__ = ("scores", "found", "values", "ids", "labels", "payloads", "metadata", "probabilities")
    SCORES_FIELD_NUMBER: _ClassVar[int]
    FOUND_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    scores: _containers.RepeatedScalarFieldContainer[float]
    found: _containers.RepeatedScalarFieldContainer[bool]
    values: Vectors
    ids: Tags
    labels: Tags
    payloads: Payloads
    metadata: _containers.RepeatedScalarFieldContainer[str]
    probabilities: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, scores: _Optional[_Iterable[float]] = ..., found: _Optional[_Iterable[bool]] = ..., values: _Optional[_Union[Vectors, _Mapping]] = ..., ids: _Optional[_Union[Tags, _Mapping]] = ..., labels: _Optional[_Union[Tags, _Mapping]] = ..., payloads: _Optional[_Union[Payloads, _Mapping]] = ..., metadata: _Optional[_Iterable[str]] = ..., probabilities: _Optional[_Iterable[float]] = ...) -> None: ...

class GetRequest(_message.Message):
    __slots__ = ("channel", "ids", "scope", "packed", "min_position")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    PACKED_FIELD_NUMBER: _ClassVar[int]
    MIN_POSITION_FIELD_NUMBER: _ClassVar[int]
    channel: str
    ids: Tags
    scope: Tag
    packed: bool
    min_position: int
    def __init__(self, channel: _Optional[str] = ..., ids: _Optional[_Union[Tags, _Mapping]] = ..., scope: _Optional[_Union[Tag, _Mapping]] = ..., packed: _Optional[bool] = ..., min_position: _Optional[int] = ...) -> None: ...

class ScanRequest(_message.Message):
    __slots__ = ("channel", "cursor", "limit", "scope", "packed", "all_scopes", "where", "min_position")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    PACKED_FIELD_NUMBER: _ClassVar[int]
    ALL_SCOPES_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    MIN_POSITION_FIELD_NUMBER: _ClassVar[int]
    channel: str
    cursor: int
    limit: int
    scope: Tag
    packed: bool
    all_scopes: bool
    where: str
    min_position: int
    def __init__(self, channel: _Optional[str] = ..., cursor: _Optional[int] = ..., limit: _Optional[int] = ..., scope: _Optional[_Union[Tag, _Mapping]] = ..., packed: _Optional[bool] = ..., all_scopes: _Optional[bool] = ..., where: _Optional[str] = ..., min_position: _Optional[int] = ...) -> None: ...

class EntriesReply(_message.Message):
    __slots__ = ("ids", "keys", "values", "labels", "payloads", "expires", "cursor", "scopes", "metadata", "created")
    IDS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    SCOPES_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    ids: Tags
    keys: Vectors
    values: Vectors
    labels: Tags
    payloads: Payloads
    expires: _containers.RepeatedScalarFieldContainer[float]
    cursor: int
    scopes: Tags
    metadata: _containers.RepeatedScalarFieldContainer[str]
    created: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, ids: _Optional[_Union[Tags, _Mapping]] = ..., keys: _Optional[_Union[Vectors, _Mapping]] = ..., values: _Optional[_Union[Vectors, _Mapping]] = ..., labels: _Optional[_Union[Tags, _Mapping]] = ..., payloads: _Optional[_Union[Payloads, _Mapping]] = ..., expires: _Optional[_Iterable[float]] = ..., cursor: _Optional[int] = ..., scopes: _Optional[_Union[Tags, _Mapping]] = ..., metadata: _Optional[_Iterable[str]] = ..., created: _Optional[_Iterable[float]] = ...) -> None: ...

class CountRequest(_message.Message):
    __slots__ = ("channel", "scope", "all_scopes", "where", "min_position")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    ALL_SCOPES_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    MIN_POSITION_FIELD_NUMBER: _ClassVar[int]
    channel: str
    scope: Tag
    all_scopes: bool
    where: str
    min_position: int
    def __init__(self, channel: _Optional[str] = ..., scope: _Optional[_Union[Tag, _Mapping]] = ..., all_scopes: _Optional[bool] = ..., where: _Optional[str] = ..., min_position: _Optional[int] = ...) -> None: ...

class CountReply(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class ListScopesRequest(_message.Message):
    __slots__ = ("channel", "min_position")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    MIN_POSITION_FIELD_NUMBER: _ClassVar[int]
    channel: str
    min_position: int
    def __init__(self, channel: _Optional[str] = ..., min_position: _Optional[int] = ...) -> None: ...

class ListScopesReply(_message.Message):
    __slots__ = ("counts", "scopes")
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    SCOPES_FIELD_NUMBER: _ClassVar[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    scopes: Tags
    def __init__(self, counts: _Optional[_Iterable[int]] = ..., scopes: _Optional[_Union[Tags, _Mapping]] = ...) -> None: ...

class CreateRequest(_message.Message):
    __slots__ = ("channel", "kind", "preset", "options", "exist_ok", "request_id", "retry_age")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    PRESET_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    EXIST_OK_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_AGE_FIELD_NUMBER: _ClassVar[int]
    channel: str
    kind: str
    preset: str
    options: _struct_pb2.Struct
    exist_ok: bool
    request_id: str
    retry_age: float
    def __init__(self, channel: _Optional[str] = ..., kind: _Optional[str] = ..., preset: _Optional[str] = ..., options: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., exist_ok: _Optional[bool] = ..., request_id: _Optional[str] = ..., retry_age: _Optional[float] = ...) -> None: ...

class DropRequest(_message.Message):
    __slots__ = ("channel", "request_id", "retry_age")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_AGE_FIELD_NUMBER: _ClassVar[int]
    channel: str
    request_id: str
    retry_age: float
    def __init__(self, channel: _Optional[str] = ..., request_id: _Optional[str] = ..., retry_age: _Optional[float] = ...) -> None: ...

class SetAliasRequest(_message.Message):
    __slots__ = ("channel", "target", "request_id", "retry_age")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_AGE_FIELD_NUMBER: _ClassVar[int]
    channel: str
    target: str
    request_id: str
    retry_age: float
    def __init__(self, channel: _Optional[str] = ..., target: _Optional[str] = ..., request_id: _Optional[str] = ..., retry_age: _Optional[float] = ...) -> None: ...

class DropAliasRequest(_message.Message):
    __slots__ = ("channel", "request_id", "retry_age")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_AGE_FIELD_NUMBER: _ClassVar[int]
    channel: str
    request_id: str
    retry_age: float
    def __init__(self, channel: _Optional[str] = ..., request_id: _Optional[str] = ..., retry_age: _Optional[float] = ...) -> None: ...

class ChannelsRequest(_message.Message):
    __slots__ = ("shard", "for_backup")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    FOR_BACKUP_FIELD_NUMBER: _ClassVar[int]
    shard: int
    for_backup: bool
    def __init__(self, shard: _Optional[int] = ..., for_backup: _Optional[bool] = ...) -> None: ...

class ChannelsReply(_message.Message):
    __slots__ = ("names", "shard", "shards", "aliases")
    class AliasesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAMES_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    shard: int
    shards: int
    aliases: _containers.ScalarMap[str, str]
    def __init__(self, names: _Optional[_Iterable[str]] = ..., shard: _Optional[int] = ..., shards: _Optional[int] = ..., aliases: _Optional[_Mapping[str, str]] = ...) -> None: ...

class InfoRequest(_message.Message):
    __slots__ = ("channel", "scope", "min_position")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    MIN_POSITION_FIELD_NUMBER: _ClassVar[int]
    channel: str
    scope: Tag
    min_position: int
    def __init__(self, channel: _Optional[str] = ..., scope: _Optional[_Union[Tag, _Mapping]] = ..., min_position: _Optional[int] = ...) -> None: ...

class InfoReply(_message.Message):
    __slots__ = ("info",)
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: ChannelInfo
    def __init__(self, info: _Optional[_Union[ChannelInfo, _Mapping]] = ...) -> None: ...

class ChannelInfo(_message.Message):
    __slots__ = ("name", "kind", "key_dim", "value_dim", "entries", "capacity", "labels", "min_score", "bytes", "position", "options", "details", "rolling_error")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    KEY_DIM_FIELD_NUMBER: _ClassVar[int]
    VALUE_DIM_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    MIN_SCORE_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    ROLLING_ERROR_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    key_dim: int
    value_dim: int
    entries: int
    capacity: int
    labels: int
    min_score: float
    bytes: int
    position: int
    options: _struct_pb2.Struct
    details: _struct_pb2.Struct
    rolling_error: float
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., key_dim: _Optional[int] = ..., value_dim: _Optional[int] = ..., entries: _Optional[int] = ..., capacity: _Optional[int] = ..., labels: _Optional[int] = ..., min_score: _Optional[float] = ..., bytes: _Optional[int] = ..., position: _Optional[int] = ..., options: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., details: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., rolling_error: _Optional[float] = ...) -> None: ...

class StatsRequest(_message.Message):
    __slots__ = ("channel",)
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    channel: str
    def __init__(self, channel: _Optional[str] = ...) -> None: ...

class StatsReply(_message.Message):
    __slots__ = ("calls", "cues", "hits", "latency_bounds", "latency_counts", "score_bounds", "score_counts")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    CUES_FIELD_NUMBER: _ClassVar[int]
    HITS_FIELD_NUMBER: _ClassVar[int]
    LATENCY_BOUNDS_FIELD_NUMBER: _ClassVar[int]
    LATENCY_COUNTS_FIELD_NUMBER: _ClassVar[int]
    SCORE_BOUNDS_FIELD_NUMBER: _ClassVar[int]
    SCORE_COUNTS_FIELD_NUMBER: _ClassVar[int]
    calls: int
    cues: int
    hits: int
    latency_bounds: _containers.RepeatedScalarFieldContainer[float]
    latency_counts: _containers.RepeatedScalarFieldContainer[int]
    score_bounds: _containers.RepeatedScalarFieldContainer[float]
    score_counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, calls: _Optional[int] = ..., cues: _Optional[int] = ..., hits: _Optional[int] = ..., latency_bounds: _Optional[_Iterable[float]] = ..., latency_counts: _Optional[_Iterable[int]] = ..., score_bounds: _Optional[_Iterable[float]] = ..., score_counts: _Optional[_Iterable[int]] = ...) -> None: ...

class CheckpointRequest(_message.Message):
    __slots__ = ("channel",)
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    channel: str
    def __init__(self, channel: _Optional[str] = ...) -> None: ...

class SnapshotRequest(_message.Message):
    __slots__ = ("channel", "include_training_rows")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_TRAINING_ROWS_FIELD_NUMBER: _ClassVar[int]
    channel: str
    include_training_rows: bool
    def __init__(self, channel: _Optional[str] = ..., include_training_rows: _Optional[bool] = ...) -> None: ...

class SnapshotChunk(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class RestoreRequest(_message.Message):
    __slots__ = ("channel", "replace", "data", "request_id", "retry_age")
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RETRY_AGE_FIELD_NUMBER: _ClassVar[int]
    channel: str
    replace: bool
    data: bytes
    request_id: str
    retry_age: float
    def __init__(self, channel: _Optional[str] = ..., replace: _Optional[bool] = ..., data: _Optional[bytes] = ..., request_id: _Optional[str] = ..., retry_age: _Optional[float] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ("calls",)
    CALLS_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[Call]
    def __init__(self, calls: _Optional[_Iterable[_Union[Call, _Mapping]]] = ...) -> None: ...

class StreamReply(_message.Message):
    __slots__ = ("replies",)
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.RepeatedCompositeFieldContainer[Reply]
    def __init__(self, replies: _Optional[_Iterable[_Union[Reply, _Mapping]]] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("call_id", "more", "timeout", "cancel", "store", "train", "delete", "recall", "get", "scan", "count", "create", "drop", "channels", "info", "checkpoint", "update", "drop_scope", "drop_label", "rename_label", "configure", "calibrate", "list_scopes", "set_alias", "drop_alias", "stats")
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    TRAIN_FIELD_NUMBER: _ClassVar[int]
    DELETE_FIELD_NUMBER: _ClassVar[int]
    RECALL_FIELD_NUMBER: _ClassVar[int]
    GET_FIELD_NUMBER: _ClassVar[int]
    SCAN_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    CREATE_FIELD_NUMBER: _ClassVar[int]
    DROP_FIELD_NUMBER: _ClassVar[int]
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    DROP_SCOPE_FIELD_NUMBER: _ClassVar[int]
    DROP_LABEL_FIELD_NUMBER: _ClassVar[int]
    RENAME_LABEL_FIELD_NUMBER: _ClassVar[int]
    CONFIGURE_FIELD_NUMBER: _ClassVar[int]
    CALIBRATE_FIELD_NUMBER: _ClassVar[int]
    LIST_SCOPES_FIELD_NUMBER: _ClassVar[int]
    SET_ALIAS_FIELD_NUMBER: _ClassVar[int]
    DROP_ALIAS_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    call_id: int
    more: bool
    timeout: float
    cancel: bool
    store: StoreRequest
    train: TrainRequest
    delete: DeleteRequest
    recall: RecallRequest
    get: GetRequest
    scan: ScanRequest
    count: CountRequest
    create: CreateRequest
    drop: DropRequest
    channels: ChannelsRequest
    info: InfoRequest
    checkpoint: CheckpointRequest
    update: UpdateRequest
    drop_scope: DropScopeRequest
    drop_label: DropLabelRequest
    rename_label: RenameLabelRequest
    configure: ConfigureRequest
    calibrate: CalibrateRequest
    list_scopes: ListScopesRequest
    set_alias: SetAliasRequest
    drop_alias: DropAliasRequest
    stats: StatsRequest
    def __init__(self, call_id: _Optional[int] = ..., more: _Optional[bool] = ..., timeout: _Optional[float] = ..., cancel: _Optional[bool] = ..., store: _Optional[_Union[StoreRequest, _Mapping]] = ..., train: _Optional[_Union[TrainRequest, _Mapping]] = ..., delete: _Optional[_Union[DeleteRequest, _Mapping]] = ..., recall: _Optional[_Union[RecallRequest, _Mapping]] = ..., get: _Optional[_Union[GetRequest, _Mapping]] = ..., scan: _Optional[_Union[ScanRequest, _Mapping]] = ..., count: _Optional[_Union[CountRequest, _Mapping]] = ..., create: _Optional[_Union[CreateRequest, _Mapping]] = ..., drop: _Optional[_Union[DropRequest, _Mapping]] = ..., channels: _Optional[_Union[ChannelsRequest, _Mapping]] = ..., info: _Optional[_Union[InfoRequest, _Mapping]] = ..., checkpoint: _Optional[_Union[CheckpointRequest, _Mapping]] = ..., update: _Optional[_Union[UpdateRequest, _Mapping]] = ..., drop_scope: _Optional[_Union[DropScopeRequest, _Mapping]] = ..., drop_label: _Optional[_Union[DropLabelRequest, _Mapping]] = ..., rename_label: _Optional[_Union[RenameLabelRequest, _Mapping]] = ..., configure: _Optional[_Union[ConfigureRequest, _Mapping]] = ..., calibrate: _Optional[_Union[CalibrateRequest, _Mapping]] = ..., list_scopes: _Optional[_Union[ListScopesRequest, _Mapping]] = ..., set_alias: _Optional[_Union[SetAliasRequest, _Mapping]] = ..., drop_alias: _Optional[_Union[DropAliasRequest, _Mapping]] = ..., stats: _Optional[_Union[StatsRequest, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("call_id", "more", "error", "written", "recalled", "entries", "counted", "described", "listed", "scopes", "stats")
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    RECALLED_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    DESCRIBED_FIELD_NUMBER: _ClassVar[int]
    LISTED_FIELD_NUMBER: _ClassVar[int]
    SCOPES_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    call_id: int
    more: bool
    error: Error
    written: WriteReply
    recalled: RecallReply
    entries: EntriesReply
    counted: CountReply
    described: InfoReply
    listed: ChannelsReply
    scopes: ListScopesReply
    stats: StatsReply
    def __init__(self, call_id: _Optional[int] = ..., more: _Optional[bool] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., written: _Optional[_Union[WriteReply, _Mapping]] = ..., recalled: _Optional[_Union[RecallReply, _Mapping]] = ..., entries: _Optional[_Union[EntriesReply, _Mapping]] = ..., counted: _Optional[_Union[CountReply, _Mapping]] = ..., described: _Optional[_Union[InfoReply, _Mapping]] = ..., listed: _Optional[_Union[ChannelsReply, _Mapping]] = ..., scopes: _Optional[_Union[ListScopesReply, _Mapping]] = ..., stats: _Optional[_Union[StatsReply, _Mapping]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message", "details", "reason")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    details: _containers.RepeatedCompositeFieldContainer[_any_pb2.Any]
    reason: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., details: _Optional[_Iterable[_Union[_any_pb2.Any, _Mapping]]] = ..., reason: _Optional[str] = ...) -> None: ...
