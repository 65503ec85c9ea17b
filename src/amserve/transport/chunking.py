"""Splitting of a request or a response into parts that each fit in one stream message."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from amserve.api.messages import Message, slice_rows

# Parts are appended to a stream message until it reaches MESSAGE_BYTES. The last part is at most
# PART_BYTES or a single row (just over 3 MiB), so the message is under gRPC's 4 MiB default limit.
MESSAGE_BYTES = 1 << 19
PART_BYTES = 1 << 20
_ITEM_BYTES = 96  # the largest integer identifier, with protobuf framing
_MAX_BYTES_PER_ELEMENT: dict[type, int] = {str: 4, bytes: 1}
_MESSAGE_OVERHEAD_BYTES = 1024


def estimate_message_bytes(message: Message) -> int:
    """Return an upper bound on the size of the rows of `message`, encoded or in memory."""
    size = _MESSAGE_OVERHEAD_BYTES
    for name in message.columns:
        column = getattr(message, name)
        if isinstance(column, np.ndarray):
            size += column.nbytes
        elif column:
            size += sum(_estimate_item_bytes(column))
    return size


def split_message[M: Message](message: M) -> Iterator[tuple[M, bool]]:
    """Yield `(part, has_more)` for consecutive row ranges of `message`, each about PART_BYTES."""
    row_count, start = message.row_count, 0
    if row_count > 1 and estimate_message_bytes(message) > PART_BYTES:
        end_offsets = _estimate_row_bytes(message).cumsum()
        while True:
            offset = end_offsets[start - 1] if start else 0
            stop = max(int(end_offsets.searchsorted(offset + PART_BYTES, "right")), start + 1)
            if stop >= row_count:
                break
            yield slice_rows(message, start, stop), True
            start = stop
    yield slice_rows(message, start, row_count) if start else message, False


def _estimate_row_bytes(message: Message) -> np.typing.NDArray[np.int64]:
    sizes = np.zeros(message.row_count, np.int64)
    for name in message.columns:
        column = getattr(message, name)
        if isinstance(column, np.ndarray):
            sizes += column.nbytes // len(sizes)
        elif column and (item_sizes := _estimate_item_bytes(column)):
            sizes += item_sizes
    return sizes


def _estimate_item_bytes(items: list[Any]) -> list[int]:
    """Return an upper bound for each item, or an empty list if all are None."""
    if items.count(None) == len(items):
        return []
    scales = _MAX_BYTES_PER_ELEMENT
    return [
        _ITEM_BYTES + scales[type(item)] * len(item) if type(item) in scales else _ITEM_BYTES
        for item in items
    ]
