"""Zero padding for arrays that grow by rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def pad_rows(array: NDArray[Any], row_count: int) -> NDArray[Any]:
    """Return `array` zero-padded along axis 0 to `row_count` rows; itself if it has that many."""
    if len(array) >= row_count:
        return array
    padded = np.zeros((row_count, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded
