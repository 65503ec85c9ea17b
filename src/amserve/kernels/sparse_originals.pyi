from array import array
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from amserve.arrays import Floats, Indices

type _Allocator = Callable[[tuple[int, ...], str], NDArray[Any]]

def choose_locations(
    free_locations: array[int], reused_count: int, row_count: int, first_new: int
) -> Indices: ...
def assign_locations(
    location_by_slot: NDArray[Any],
    free_locations: array[int],
    removed_slots: Indices,
    slots: Indices,
    locations: Indices,
) -> None: ...

class RowBuffer:
    heap_row_bytes: int
    def __init__(self, dim: int, allocate: _Allocator) -> None: ...
    def write_rows(self, indices: Indices, rows: Floats, row_count: int) -> None: ...
    def read_rows(self, indices: Indices) -> Floats: ...
    def truncate_rows(self, row_count: int) -> None: ...

class RowFile(RowBuffer):
    def __init__(self, dim: int, allocate: _Allocator, path: bytes) -> None: ...
