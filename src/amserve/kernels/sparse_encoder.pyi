import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Doubles, Floats, Indices
from amserve.kernels.sparse_keys import KeyStore

UNITS_PER_TILE: int
GROUPS_PER_TILE: int
POOL_RMS: int
MAX_RANK: int
DRIFT_FEATURES: int
DIRECTION_SCALE: float
ENERGY_SCALE: float

def compare_sums(
    sums: Indices, row_count: int, feature_means: Doubles, min_energies: Doubles, centre: Floats
) -> tuple[float, bool, float]: ...

class EncoderKernel:
    def __init__(
        self,
        whitening: object,
        signs: Floats,
        feature_count: int,
        taps: NDArray[np.uint16],
        bucket_count: int,
    ) -> None: ...
    def subtract_rows(
        self,
        keys: KeyStore,
        rows: NDArray[np.int32],
        sums: NDArray[np.int64],
        start: int,
        stop: int,
    ) -> None: ...
    def encode_rows(
        self,
        keys: KeyStore,
        first_row: int,
        codes: NDArray[np.uint32],
        sums: NDArray[np.int64],
        start: int,
        stop: int,
    ) -> None: ...
