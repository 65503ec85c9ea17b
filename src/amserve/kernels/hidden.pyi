import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Doubles, Floats, Indices

def expand_rows(
    layer: tuple[Floats, Floats, int, int, float, float, int, float],
    scaler: tuple[Doubles, Doubles, float],
    keys: Floats,
    out: Floats,
    energies: Doubles,
    start: int,
    stop: int,
) -> None: ...
def expand_single_row(
    layer: tuple[Floats, Floats, int, int, float, float, int, float],
    scaler: tuple[Doubles, Doubles, float],
    keys: Floats,
    width: int,
) -> tuple[Floats, Doubles]: ...
def apply_sgd_steps(
    readout: Floats,
    features: Floats,
    targets: Indices | Doubles,
    weights: Doubles,
    rate: float,
    normalised: bool,
) -> None: ...
def rank_outputs(
    outputs: Floats,
    mask: NDArray[np.bool_],
    confidences: Doubles,
    k: int,
    normalise: bool = False,
    factors: Floats | None = None,
) -> tuple[Floats, Indices]: ...
def convert_energy_to_confidence(energies: Doubles, max_energy: float) -> None: ...
def compute_label_factors(energies: Doubles, assume_equal_priors: bool) -> Floats: ...
def find_nearest_within(
    cues: Floats, keys: Floats, gains: Doubles, radius: float, out: Indices, start: int, stop: int
) -> None: ...
