"""The format of the messages in a shard's stream."""

from typing import Literal

import msgspec

from amserve.cluster.jetstream import StreamMessage
from amserve.engine.record import MAX_RECORD_WRITES


class MessageHeader(msgspec.Struct, omit_defaults=True):
    """The first line of a message, as JSON.

    Attributes:
        type: A channel's log consists of "record", "state" (a create or a restore) and "drop"
            messages, and of "marker" messages, which change nothing. A "checkpoint" has a separate
            subject.
        channel: The channel's name.
        after: Sequence of the preceding log message, or of the last that a checkpoint covers.
        blob: Name of the blob that holds the body, if the message does not.
        position: Position of the last write in a checkpoint.
        request_id: Request id of a drop.
    """

    type: Literal["record", "state", "drop", "marker", "checkpoint"]
    channel: str
    after: int
    blob: str = ""
    position: int = 0
    request_id: str = ""


def parse_header(message: StreamMessage) -> MessageHeader:
    """Return the header of `message`, or raise ValueError."""
    line_end = message.data.find(b"\n")
    line = message.data if line_end < 0 else message.data[:line_end]
    return msgspec.json.decode(line, type=MessageHeader)


def get_body(message: StreamMessage) -> bytes:
    """Return what follows the header of `message`."""
    return message.data.partition(b"\n")[2]


def to_position(sequence: int) -> int:
    """Return the position of the first write in the message with this sequence."""
    return sequence * MAX_RECORD_WRITES


def to_sequence(position: int) -> int:
    """Return the sequence of the message that holds the write at this position."""
    return position // MAX_RECORD_WRITES
