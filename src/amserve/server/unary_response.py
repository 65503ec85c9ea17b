"""Serialization of a response as one protobuf message, without holding the GIL for long.

Concatenated protobuf messages merge: repeated fields are appended and others are overwritten.
"""

from typing import Any

import msgspec

from amserve.api.conversion import Buffer, as_byte_view
from amserve.api.errors import InvalidArgument
from amserve.api.messages import Message
from amserve.transport.chunking import estimate_message_bytes, split_message
from amserve.transport.codecs import CODECS_BY_TYPE, to_proto
from amserve.transport.connect_protocol import MAX_UNARY_RESPONSE_BYTES
from amserve.transport.envelope import frame_field
from amserve.v1 import amserve_pb2 as pb

# A response up to this size is encoded on the event loop.
SMALL_RESPONSE_BYTES = 64 << 10
MAX_INLINE_ROWS = 1000


def is_small_response(response: Message) -> bool:
    """Return whether `response` is at most SMALL_RESPONSE_BYTES, in constant time."""
    return (
        response.row_count <= MAX_INLINE_ROWS
        and estimate_message_bytes(response) <= SMALL_RESPONSE_BYTES
    )


def check_response_size(response: Message) -> int:
    """Return an upper bound on the bytes of `response`, or raise InvalidArgument if too many."""
    if (byte_count := estimate_message_bytes(response)) > (limit := MAX_UNARY_RESPONSE_BYTES):
        raise InvalidArgument(f"the response exceeds {limit:,} bytes; use Stream", limit=limit)
    return byte_count


def encode_large_response(response: Message, packed: bool) -> list[Buffer]:
    """Return buffers whose concatenation is the protobuf form of `response`. Run it in a thread.

    Args:
        response: Any response. The buffers may refer to its arrays.
        packed: Whether vectors are encoded as bytes rather than as float lists.
    """
    codec = CODECS_BY_TYPE[type(response)]
    # `Vectors.packed` is not a repeated field, so each array is appended whole.
    arrays = {name: getattr(response, name) for name in codec.vector_fields if packed}
    arrays = {name: array for name, array in arrays.items() if array is not None}
    parts = msgspec.structs.replace(response, **dict.fromkeys(arrays))
    row_counts, protos = [], []
    for part, _ in split_message(parts):
        row_counts.append(part.row_count)
        protos.append(to_proto(part, packed))
    for name in response.columns:
        column_type = type(getattr(protos[0], name))
        if column_type in (pb.Tags, pb.Payloads) and any(p.HasField(name) for p in protos):
            align_columns = _align_tags if column_type is pb.Tags else _align_payloads
            align_columns([getattr(proto, name) for proto in protos], row_counts)
    buffers: list[Buffer] = [proto.SerializeToString() for proto in protos]
    for name, array in arrays.items():
        dim = pb.Vectors(dim=array.shape[1]).SerializeToString()
        vectors = frame_field(pb.Vectors, "packed", [as_byte_view(array)])
        buffers += frame_field(codec.proto, name, [dim, *vectors])
    return buffers


def _align_tags(parts: list[Any], row_counts: list[int]) -> None:
    """Give each part its `kinds`, unless all the rows are texts or all are numbers."""
    for name in ("texts", "numbers"):
        if [len(getattr(tags, name)) for tags in parts if not tags.kinds] == row_counts:
            return
    for tags, row_count in zip(parts, row_counts, strict=True):
        if not tags.kinds:
            present_kind = pb.Tags.KIND_TEXT if tags.texts else pb.Tags.KIND_NUMBER
            kind = present_kind if tags.texts or tags.numbers else pb.Tags.KIND_NONE
            tags.kinds.extend([kind] * row_count)


def _align_payloads(parts: list[Any], row_counts: list[int]) -> None:
    """Give each part an item for every row, and count `absent` from the first part."""
    start = 0
    for payloads, row_count in zip(parts, row_counts, strict=True):
        absent_rows = payloads.absent[:] if payloads.items else range(row_count)
        payloads.absent[:] = [start + row for row in absent_rows]
        payloads.items.extend([b""] * (row_count - len(payloads.items)))
        start += row_count
