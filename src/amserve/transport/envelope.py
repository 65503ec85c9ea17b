"""Serialization of requests and responses as messages of the Stream RPC.

Concatenating serialized protobuf messages merges them: repeated fields are appended and others
are overwritten. So several envelopes form one message, and a large array can be appended to its
request without being copied through protobuf.
"""

from typing import Any

import msgspec

from amserve.api.conversion import Buffer, as_byte_view
from amserve.api.errors import AmserveError
from amserve.api.messages import Message, Request
from amserve.transport.codecs import CODECS_BY_TYPE
from amserve.transport.error_codec import encode_error
from amserve.v1 import amserve_pb2 as pb

# Protobuf copies a bytes field three times to serialize it, which is measurable from this size.
_MIN_APPENDED_BYTES = 1 << 15


def encode_envelope(
    call_id: int, message: Message, has_more: bool, timeout: float = 0.0, packed: bool = True
) -> bytes:
    """Return a serialized StreamRequest with one request, or a StreamReply with one response.

    Args:
        call_id: Identifies the request on its stream.
        message: The request or response, or one part of it.
        has_more: Whether more parts follow.
        timeout: Seconds within which the server must start the request. 0 is unlimited.
        packed: Whether vectors are encoded as bytes rather than as float lists.
    """
    codec = CODECS_BY_TYPE[type(message)]
    outer: Any
    if isinstance(message, Request):
        outer = pb.StreamRequest()
        inner = outer.calls.add()
    else:
        outer = pb.StreamReply()
        inner = outer.replies.add()
    inner.call_id = call_id
    if has_more:
        inner.more = True
    if timeout:
        inner.timeout = timeout
    large_arrays = {}
    for name in codec.vector_fields:
        array = getattr(message, name)
        if array is not None and array.nbytes >= _MIN_APPENDED_BYTES and packed:
            large_arrays[name] = array
    if not large_arrays:
        codec.write(getattr(inner, codec.name), message, packed)
        return outer.SerializeToString()  # type: ignore[no-any-return]

    empty_arrays = {name: array[:0] for name, array in large_arrays.items()}
    codec.write(getattr(inner, codec.name), msgspec.structs.replace(message, **empty_arrays))
    buffers: list[Buffer] = [inner.SerializeToString()]
    for name, array in large_arrays.items():
        vectors = frame_field(pb.Vectors, "packed", [as_byte_view(array)])
        buffers += frame_field(inner, codec.name, frame_field(codec.proto, name, vectors))
    return b"".join(frame_field(outer, outer.DESCRIPTOR.fields[0].name, buffers))


def encode_error_envelope(call_id: int, error: AmserveError) -> bytes:
    """Return a serialized StreamReply that fails the request `call_id` with `error`."""
    reply = pb.Reply(call_id=call_id, error=encode_error(error))
    return pb.StreamReply(replies=[reply]).SerializeToString()


def frame_field(owner: Any, name: str, buffers: list[Buffer]) -> list[Buffer]:
    """Return `buffers` prefixed as the length-delimited field `name` of the message `owner`."""
    header = bytearray()  # two varints: the tag with wire type 2, then the length
    for number in (owner.DESCRIPTOR.fields_by_name[name].number << 3 | 2, sum(map(len, buffers))):
        while number > 0x7F:
            header.append(number & 0x7F | 0x80)
            number >>= 7
        header.append(number)
    return [header, *buffers]
