import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Doubles, Floats, Indices

def fit_rows(
    state: Doubles,
    outputs: Floats,
    labels: Indices,
    mask: NDArray[np.bool_] | None,
    other_count: float,
) -> None: ...
def compute_ranked_probabilities(
    state: Doubles,
    outputs: Floats,
    ranked: Indices,
    mask: NDArray[np.bool_] | None,
    other_count: float,
) -> Floats: ...
