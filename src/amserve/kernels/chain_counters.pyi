import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Doubles, Floats, Indices
from amserve.kernels.sparse_encoder import EncoderKernel

MAX_PROBES: int
UNIT_COUNT: int
TRANSFORM_LANES: int
VALUE_BANK_SIZE: int

def sum_statistics(encoder: EncoderKernel, directions: Floats, sums: Indices) -> None: ...
def add_codewords(
    bank: NDArray[np.int8],
    encoder: EncoderKernel,
    directions: Floats,
    indices: Indices,
    lane_signs: NDArray[np.int16],
    hadamard: NDArray[np.int8],
    sign: int,
) -> None: ...
def decode_lists(
    banks: list[NDArray[np.int8]],
    bank_starts: Indices,
    segments: list[tuple[EncoderKernel, Floats, int, int]],
    lane_signs: NDArray[np.int16],
    probe_count: int,
    list_size: int,
) -> Indices: ...
def add_values(
    banks: list[NDArray[np.int32] | None], slots: Indices, values: Floats, norms: Doubles, sign: int
) -> None: ...
def read_values(
    banks: list[NDArray[np.int32] | None],
    slots: Indices,
    norms: Doubles,
    values: Floats,
    start: int,
    stop: int,
) -> None: ...
