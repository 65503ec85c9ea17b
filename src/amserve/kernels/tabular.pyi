from amserve.arrays import Floats, Indices

HASHED_COLUMN_COUNT: int

def encode_rows(
    layout: tuple[Indices, Indices, int, int],
    state: tuple[Floats, Indices, Floats, Indices],
    rows: Floats,
    learn: bool,
) -> tuple[Floats, bool]: ...
