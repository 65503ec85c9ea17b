import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Floats, Indices

def encode_patches(
    layout: tuple[int, ...], signs: Floats, images: Floats, out: Floats, start: int, stop: int
) -> None: ...
def run_reservoir(
    series: Floats,
    input_signs: Floats,
    recurrent_signs: Floats,
    bias: Floats,
    leak: float,
    state: Floats,
    out: Floats,
) -> None: ...
def fill_node_vectors(seeds: NDArray[np.uint32], out: Floats, start: int, stop: int) -> None: ...
def propagate_hop(
    adjacency: tuple[Indices, Indices, Floats],
    current: Floats,
    out: Floats,
    hop_weight: float,
    is_last_hop: bool,
    keys: Floats,
    start: int,
    stop: int,
) -> None: ...
