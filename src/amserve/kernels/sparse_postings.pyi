from typing import Any

import numpy as np
from numpy.typing import NDArray

type _Words = NDArray[np.uint32]

def count_codes(extents: _Words, codes: _Words) -> None: ...
def allocate_lists(
    extents: _Words,
    arena: _Words,
    used: int,
    old_spans: _Words | None = None,
    old_arena: _Words | None = None,
    row_map: NDArray[np.int32] | None = None,
) -> int: ...
def pack_lists(
    spans: _Words, arena: _Words, row_map: NDArray[np.int32], lengths: _Words, packed_rows: _Words
) -> None: ...
def unpack_lists(
    extents: _Words,
    arena: _Words,
    lengths: _Words,
    list_counts: NDArray[np.uint8],
    max_list_count: int,
) -> int: ...
def append_rows(
    extents: _Words, arena: _Words, used: int, codes: _Words, first_row: int, entries: NDArray[Any]
) -> int: ...
def publish_spans(extents: _Words, spans: _Words, codes: _Words) -> None: ...
def revert_extents(extents: _Words, spans: _Words, codes: _Words) -> None: ...
