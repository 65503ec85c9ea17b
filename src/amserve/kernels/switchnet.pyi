from typing import Any

import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Doubles, Floats, Indices

class Layers:
    width: int
    constants: Floats
    def __init__(self, key_dim: int, width: int, depth: int, block: int, seed: int) -> None: ...
    def create_weights(self) -> Floats: ...

class Model:
    layers: Layers
    weights: Floats
    accumulators: Floats
    label_codes: Indices
    seen_labels: NDArray[np.bool_]
    key_scaler: Any  # the arguments of set_scalers
    value_scaler: Any
    output_count: int
    row_count: int
    mean_row_weight: float
    mean_error: float
    def __init__(self, layers: Layers, value_dim: int, rate: float) -> None: ...
    def set_scalers(self, key_scaler: Any, value_scaler: Any) -> None: ...
    def copy(self) -> Model: ...
    def train_rows(
        self,
        keys: Floats,
        targets: Floats | Indices,
        weights: Floats | None,
        factors: Floats,
        calibration: Doubles,
    ) -> Indices | None: ...
    def predict_rows(
        self, cues: Floats, outputs: Floats, confidences: Doubles, start: int, stop: int
    ) -> None: ...
