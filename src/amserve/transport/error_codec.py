"""Conversion between `AmserveError` and `pb.Error`, a google.rpc.Status with an ErrorInfo."""

from collections.abc import Callable
from typing import Any

from google.rpc.code_pb2 import Code
from google.rpc.error_details_pb2 import ErrorInfo

from amserve.api import errors
from amserve.api.errors import AmserveError, WrongShard
from amserve.v1 import amserve_pb2 as pb

ERROR_DOMAIN = "amserve"
# A status is sent in headers, which clients limit to 8 KiB. They hold the message percent-encoded,
# which can triple it, and three texts in base64.
_MAX_TEXT_BYTES = 800
# Attributes that are sent in ErrorInfo.metadata. Those of WrongShard are in constructor order.
_SHARD_FIELDS = ("shard", "asked", "shards")
_FIELD_PARSERS: dict[str, Callable[[str], Any]] = {
    "argument": str,
    "row": int,
    "other_row": int,
    "limit": lambda text: int(text) if text.removeprefix("-").isdecimal() else float(text),
}
_ERROR_TYPES: dict[str, type[AmserveError]] = {
    member.reason: member
    for member in vars(errors).values()
    if isinstance(member, type) and issubclass(member, AmserveError)
}


def encode_error(error: AmserveError) -> pb.Error:
    """Return `error` as a protobuf message, with its structured fields in the ErrorInfo."""
    message = _truncate_text(str(error))
    proto = pb.Error(code=Code.Value(error.status), message=message, reason=error.reason)
    fields = {name: getattr(error, name, None) for name in (*_SHARD_FIELDS, *_FIELD_PARSERS)}
    if error.row is not None:
        fields["detail"] = error.detail
    metadata = {
        name: _truncate_text(str(value)) for name, value in fields.items() if value is not None
    }
    if isinstance(error, WrongShard) and error.target:
        metadata["target"] = error.target  # a name must stay whole
    info = ErrorInfo(reason=error.reason, domain=ERROR_DOMAIN, metadata=metadata)
    proto.details.add().Pack(info)
    return proto


def decode_error(proto: pb.Error) -> AmserveError:
    """Return the error that `proto` encodes. An unknown reason gives a plain `AmserveError`."""
    metadata = ErrorInfo.FromString(proto.details[0].value).metadata if proto.details else {}
    if proto.reason == WrongShard.reason:
        error = WrongShard(proto.message, *(int(metadata[name]) for name in _SHARD_FIELDS))
        error.target = metadata.get("target")
        return error
    fields = {
        name: parse(metadata[name]) for name, parse in _FIELD_PARSERS.items() if name in metadata
    }
    error_type = _ERROR_TYPES.get(proto.reason, AmserveError)
    return error_type(metadata.get("detail", proto.message), **fields)


def _truncate_text(text: str) -> str:
    """Return the whole characters within _MAX_TEXT_BYTES of UTF-8, with surrogates escaped."""
    return text.encode(errors="backslashreplace")[:_MAX_TEXT_BYTES].decode(errors="ignore")
