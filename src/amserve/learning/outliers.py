"""The outlier guard: row weights that bound the influence of a corrupt value or an odd key."""

import copy
from typing import Self

from amserve.arrays import Arrays, Floats
from amserve.kernels.statistics import weigh_rows
from amserve.learning.scaling import ColumnStatistics

WARMUP_ROWS = 16  # an outlier among so few rows may be recognised only after its arrival
_COLUMN_BYTES = 256  # 14 float64 statistics, and the temporary arrays of `create_scaler`


class OutlierGuard:
    """Weighs each training row by its distance from the others, without a model.

    The weight is 1 for an ordinary row. It falls as 1/r² for a key beyond 4 units (root mean square
    over the columns), which bounds the row's leverage, and for a value that is further out than its
    key explains. After a real shift the statistics follow within about 30 rows.

    Args:
        key_dim: Length of a key.
        value_dim: Length of a value, or 0 for a classifier.

    Attributes:
        key_statistics: The source of the learner's key scaler.
        value_statistics: The source of its value scaler. It has no columns for a classifier.
    """

    def __init__(self, key_dim: int, value_dim: int) -> None:
        self.key_statistics = ColumnStatistics(key_dim)
        self.value_statistics = ColumnStatistics(value_dim)
        self.nbytes = self.key_statistics.nbytes + self.value_statistics.nbytes

    @staticmethod
    def estimate_footprint(key_dim: int, value_dim: int) -> int:
        """Return an upper bound on the bytes of a guard and of the scalers made from it."""
        return _COLUMN_BYTES * (key_dim + value_dim)

    def copy(self) -> Self:
        """Return an independent copy."""
        clone = copy.copy(self)
        clone.key_statistics = self.key_statistics.copy()
        clone.value_statistics = self.value_statistics.copy()
        return clone

    def add_rows(self, keys: Floats, values: Floats | None) -> Floats:
        """Add rows to the statistics, and return the weight of each on its arrival.

        Args:
            keys: (n, key_dim).
            values: (n, value_dim), or None for a classifier.

        Returns:
            (n,) weights in (0, 1].
        """
        return weigh_rows(self.key_statistics, self.value_statistics, keys, values, True)

    def compute_weights(self, keys: Floats, values: Floats | None) -> Floats:
        """Return the weights of rows by the current statistics; otherwise as `add_rows`."""
        return weigh_rows(self.key_statistics, self.value_statistics, keys, values, False)

    def export_state(self, prefix: str, shareable: bool = False) -> Arrays:
        """Return the state under names that start with `prefix`."""
        arrays = self.key_statistics.export_state(f"{prefix}key_", shareable)
        return arrays | self.value_statistics.export_state(f"{prefix}value_", shareable)

    def load_state(self, arrays: Arrays, prefix: str) -> None:
        """Load the untrusted result of `export_state`, or raise CorruptData."""
        self.key_statistics.load_state(arrays, f"{prefix}key_")
        self.value_statistics.load_state(arrays, f"{prefix}value_")
