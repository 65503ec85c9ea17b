from typing import Any

import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Indices

def compute_bound(indices: Indices) -> int: ...
def assign_rows(entries: NDArray[Any], first_row: int, slots: Indices, scopes: Indices) -> None: ...
def register_rows(
    entries: NDArray[Any],
    row_by_slot: NDArray[np.int32],
    scope_sizes: Indices,
    start: int,
    stop: int,
) -> None: ...
def tombstone_rows(
    entries: NDArray[Any], scope_sizes: Indices, rows: NDArray[np.int32]
) -> None: ...
