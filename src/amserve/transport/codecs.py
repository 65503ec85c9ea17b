"""Conversion between messages and protobuf. Each field has the same name in both."""

from typing import Any

import msgspec
from google.protobuf.message import DecodeError

from amserve.api import messages
from amserve.api.errors import InvalidArgument
from amserve.api.messages import Message
from amserve.transport.fields import encode_float_list, get_field_codec
from amserve.v1 import amserve_pb2 as pb

# The field of pb.Reply that holds each type of response.
_REPLY_FIELD_NAMES = {field.message_type: field.name for field in pb.Reply.DESCRIPTOR.fields}


class MessageCodec[M: Message]:
    """Converts one type of request or response.

    A field that is absent from the protobuf message takes its default in `struct`. If it has none,
    it takes the protobuf zero value, such as an array with no rows.

    Args:
        struct: The message class.
        proto: The generated protobuf class.
        *sparse_columns: List columns that are omitted when all their rows are None.
        **defaults: Values for absent fields that override the zero value.
    """

    def __init__(self, struct: type[M], proto: Any, *sparse_columns: str, **defaults: Any) -> None:
        self.struct = struct
        self.proto = proto
        # The name of this message's field in pb.Call or pb.Reply.
        self.name: str = getattr(struct, "verb", None) or _REPLY_FIELD_NAMES[proto.DESCRIPTOR]
        self._sparse_columns = sparse_columns
        self._defaults = defaults
        descriptors, empty = proto.DESCRIPTOR.fields_by_name, proto()
        names = [name for name in struct.__struct_fields__ if name in descriptors]
        codecs = {name: get_field_codec(descriptors[name], getattr(empty, name)) for name in names}
        self._encoders = [(name, encode) for name, (encode, _) in codecs.items()]
        self._decoders = {descriptors[name]: (name, decode) for name, (_, decode) in codecs.items()}
        for field in msgspec.structs.fields(struct):
            if field.required and field.name in codecs:
                zero, decode = getattr(empty, field.name), codecs[field.name].decode
                defaults.setdefault(field.name, decode(zero) if decode else zero)
        self.vector_fields = [name for name in names if type(getattr(empty, name)) is pb.Vectors]
        self._presence_fields = [name for name in names if descriptors[name].has_presence]
        self._has_packed_flag = "packed" in descriptors

    def write(self, proto: Any, message: M, packed: bool = True) -> None:
        """Write `message` into `proto`, with vectors as bytes if `packed`, else as float lists."""
        proto.SetInParent()
        if self._has_packed_flag:
            proto.packed = True
        for name, encode in self._encoders:
            value = getattr(message, name)
            if value is None:
                continue
            if encode is None:
                if value or name in self._presence_fields:
                    setattr(proto, name, value)
            elif not packed and name in self.vector_fields:
                encode_float_list(getattr(proto, name), value)
            elif name not in self._sparse_columns or value.count(None) < len(value):
                encode(getattr(proto, name), value)

    def read(self, proto: Any) -> M:
        """Return the message in `proto`. Raise InvalidArgument if a field is malformed."""
        fields, decoders = self._defaults.copy(), self._decoders
        for descriptor, value in proto.ListFields():
            if descriptor in decoders:
                name, decode = decoders[descriptor]
                try:
                    fields[name] = value if decode is None else decode(value)
                except InvalidArgument as error:
                    raise InvalidArgument(f"{name}: {error}", argument=name) from None
        for name in self._sparse_columns:
            if not fields[name]:
                fields[name] = [None] * len(fields[self.struct.columns[0]])
        return self.struct(**fields)


def _index_by_name(*codecs: MessageCodec[Any]) -> dict[str, MessageCodec[Any]]:
    return {codec.name: codec for codec in codecs}


REQUEST_CODECS = _index_by_name(
    MessageCodec(messages.StoreRequest, pb.StoreRequest),
    MessageCodec(messages.TrainRequest, pb.TrainRequest),
    MessageCodec(messages.DeleteRequest, pb.DeleteRequest),
    MessageCodec(messages.UpdateRequest, pb.UpdateRequest),
    MessageCodec(messages.DropScopeRequest, pb.DropScopeRequest),
    MessageCodec(messages.ConfigureRequest, pb.ConfigureRequest),
    MessageCodec(messages.CalibrateRequest, pb.CalibrateRequest),
    MessageCodec(messages.DropLabelRequest, pb.DropLabelRequest),
    MessageCodec(messages.RenameLabelRequest, pb.RenameLabelRequest),
    MessageCodec(messages.ListScopesRequest, pb.ListScopesRequest),
    MessageCodec(messages.RecallRequest, pb.RecallRequest),
    MessageCodec(messages.GetRequest, pb.GetRequest),
    MessageCodec(messages.ScanRequest, pb.ScanRequest),
    MessageCodec(messages.CountRequest, pb.CountRequest),
    MessageCodec(messages.CreateRequest, pb.CreateRequest, kind=None, preset=None),
    MessageCodec(messages.DropRequest, pb.DropRequest),
    MessageCodec(messages.ListChannelsRequest, pb.ChannelsRequest, channel=""),
    MessageCodec(messages.SetAliasRequest, pb.SetAliasRequest),
    MessageCodec(messages.DropAliasRequest, pb.DropAliasRequest),
    MessageCodec(messages.InfoRequest, pb.InfoRequest),
    MessageCodec(messages.StatsRequest, pb.StatsRequest),
    MessageCodec(messages.CheckpointRequest, pb.CheckpointRequest),
    MessageCodec(messages.SnapshotRequest, pb.SnapshotRequest),
    MessageCodec(messages.RestoreRequest, pb.RestoreRequest),
)
RESPONSE_CODECS = _index_by_name(
    MessageCodec(messages.WriteResponse, pb.WriteReply),
    MessageCodec(messages.RecallResponse, pb.RecallReply, "ids", "labels", "payloads", values=None),
    MessageCodec(
        messages.EntriesResponse,
        pb.EntriesReply,
        "labels",
        "payloads",
        "scopes",
        values=None,
        scopes=[],
    ),
    MessageCodec(messages.ListScopesResponse, pb.ListScopesReply, "scopes"),
    MessageCodec(messages.CountResponse, pb.CountReply),
    MessageCodec(messages.InfoResponse, pb.InfoReply),
    MessageCodec(messages.StatsResponse, pb.StatsReply),
    MessageCodec(messages.ListChannelsResponse, pb.ChannelsReply),
)
CODECS_BY_TYPE: dict[type[Message], MessageCodec[Any]] = {
    codec.struct: codec for codec in (*REQUEST_CODECS.values(), *RESPONSE_CODECS.values())
}


def parse_proto(proto_type: Any, data: bytes) -> Any:
    """Parse `data` as the protobuf class `proto_type`, or raise InvalidArgument."""
    try:
        return proto_type.FromString(data)
    except DecodeError:
        raise InvalidArgument(f"the message is not a {proto_type.DESCRIPTOR.name}") from None


def to_proto(message: Message, packed: bool = True) -> Any:
    """Return `message` as protobuf, with vectors as bytes if `packed`, else as float lists."""
    codec = CODECS_BY_TYPE[type(message)]
    proto = codec.proto()
    codec.write(proto, message, packed)
    return proto


def copy_read_only_arrays[M: Message](response: M) -> M:
    """Return `response`, with copies of the vectors that were decoded as read-only views."""
    for name in CODECS_BY_TYPE[type(response)].vector_fields:
        array = getattr(response, name)
        if array is not None and not array.flags.writeable:
            setattr(response, name, array.copy())
    return response


def requests_packed_vectors(request: Any) -> bool:
    """Return whether the response to the protobuf `request` has bytes rather than float lists."""
    if type(request) is pb.RecallRequest:
        return not request.cues.floats
    return bool(getattr(request, "packed", True))
