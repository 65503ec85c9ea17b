from typing import Self

from amserve.arrays import Doubles, Floats

class RunningMoments:
    table: Doubles
    dim: int
    row_count: int
    observed_count: int
    unit_norm_count: int
    def __init__(self, dim: int, tracks_drift: bool = True) -> None: ...
    def copy(self) -> Self: ...
    def add_rows(self, rows: Floats) -> None: ...
    def compute_moments(self) -> Doubles: ...
    def merge_extremes(self) -> None: ...

def weigh_rows(
    key_moments: RunningMoments,
    value_moments: RunningMoments | None,
    keys: Floats,
    values: Floats | None,
    update: bool,
) -> Floats: ...
