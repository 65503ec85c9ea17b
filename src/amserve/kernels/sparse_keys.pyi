from typing import Any

from numpy.typing import NDArray

from amserve.arrays import Floats, Indices

SKETCH_BYTES: int

def normalise_rows(keys: Floats) -> Floats: ...

class KeyStore:
    def __init__(
        self,
        entries: NDArray[Any],
        directions: NDArray[Any],
        centre: Floats,
        sketches: NDArray[Any] | None = None,
    ) -> None: ...
    def write_keys(
        self, keys: Floats, first_row: int, is_new: bool, start: int, stop: int
    ) -> None: ...
    def write_sketches(self, start: int, stop: int) -> None: ...
    def read_directions(self, rows: Indices) -> Floats: ...
