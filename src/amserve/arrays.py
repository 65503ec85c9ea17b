"""NumPy array types, for the annotations of amserve and of its callers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float32]
type Doubles = NDArray[np.float64]
type Indices = NDArray[np.int64]
type Arrays = dict[str, NDArray[Any]]
