import numpy as np
from numpy.typing import NDArray

def expand_bitmap(serialized: bytes, bit_count: int) -> NDArray[np.uint8]: ...
