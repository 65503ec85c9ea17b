from typing import Self

from amserve.arrays import Doubles, Floats, Indices

class PrototypeSet:
    means: Floats
    counts: Indices
    labels: Indices
    centre: Doubles
    histogram: Doubles
    dim: int
    width: int
    size: int
    capacity: int
    def __init__(self, dim: int, capacity: int) -> None: ...
    def set_state(
        self, means: Floats, counts: Indices, labels: Indices, centre: Doubles, histogram: Doubles
    ) -> None: ...
    def copy(self) -> Self: ...
    def set_centre(self, centre: Doubles) -> None: ...
    @property
    def levels(self) -> tuple[float, float, float]: ...
    def add_rows(self, keys: Floats, labels: Indices | None) -> None: ...
    def compute_cosines(self, cues: Floats) -> Doubles: ...
    def compute_confidences(
        self, cues: Floats, labels: Indices | None = None, graded: bool = True
    ) -> Doubles: ...
