from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Doubles, Floats, Indices

def find_row_out_of_range(matrix: Floats, low: float, high: float) -> int: ...
def pack_key(keys: Floats, row: int) -> bytes: ...
def pack_indices(items: list[int]) -> Indices: ...
def look_up_codes(codes: dict[Any, int], labels: Sequence[Any]) -> Indices | None: ...
def copy_training_rows(
    buffer: tuple[Floats, NDArray[Any], Doubles],
    offset: int,
    keys: Floats,
    targets: Indices | Floats,
    weights: Floats | None,
    start: int,
    stop: int,
) -> None: ...
def resolve_results(
    scores: Floats,
    values: Floats | None,
    slots: Indices | None,
    label_codes: Indices | None,
    probabilities: Floats | None,
    threshold: float,
    keep_values: bool,
    id_column: NDArray[np.object_],
    label_column: NDArray[np.object_],
    payload_column: NDArray[np.object_],
    label_table: list[Any],
) -> tuple[
    Floats, NDArray[np.bool_], Floats | None, list[Any], list[Any], list[Any], None, Floats | None
]: ...
