import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Doubles, Floats, Indices
from amserve.kernels.sparse_encoder import EncoderKernel
from amserve.kernels.sparse_keys import KeyStore

class Searcher:
    def __init__(
        self, keys: KeyStore, encoder: EncoderKernel, active_units: int, max_k: int
    ) -> None: ...
    def search_rows(
        self,
        spans: NDArray[np.uint32],
        arena: NDArray[np.uint32],
        row_by_slot: NDArray[np.int32],
        row_count: int,
        cues: Floats,
        scope: int,
        scope_size: int,
        filter_bits: NDArray[np.uint8] | None,
        passing_count: int,
        is_exhaustive: bool,
        effort: float,
        expires: Doubles | None,
        now: float,
        scores: Floats,
        slots: Indices,
        start: int,
        stop: int,
    ) -> None: ...
