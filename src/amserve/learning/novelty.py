"""The novelty score: how close a cue's direction is to a prototype of the training keys.

With few labels, a readout gives a confident output for any cue, even noise. So a learner whose
keys have a shared scale multiplies its scores by `Prototypes.compute_confidences`.
"""

import numpy as np

from amserve.arrays import Arrays
from amserve.encoders.projection import next_power_of_two
from amserve.kernels.novelty import PrototypeSet
from amserve.storage.validation import require_array

_MIN_CAPACITY, _MAX_CAPACITY = 16, 1024
_MAX_ELEMENTS = 1 << 20  # bounds the prototypes of long keys to 4 MiB
_MAX_ELEMENT = 1e30  # leaves headroom for sums in float32


class Prototypes(PrototypeSet):
    """Online k-means prototypes of the keys of each label. See `kernels/novelty.pyx`.

    Scores depend only on the signs of a prototype's rotated mean, and the shareable state holds
    only those. So it gives the same scores, and has no training row, not even for a label with one
    row or with many copies of one row.

    Args:
        dim: Length of a key.
    """

    def __init__(self, dim: int) -> None:
        super().__init__(dim, _get_capacity(dim))

    @staticmethod
    def estimate_footprint(dim: int) -> int:
        """Return an upper bound on `nbytes` for keys of length `dim`."""
        return (5 * _get_capacity(dim) + 20) * (next_power_of_two(dim) + 64)

    @property
    def nbytes(self) -> int:
        """The memory in use, in bytes."""
        return len(self.means) * (16 + self.width * 33 // 8) + 20 * self.width

    def drop_label(self, code: int) -> None:
        """Remove the prototypes of the label `code`."""
        kept = np.flatnonzero(self.labels[: self.size] != code)
        arrays = self.means[kept], self.counts[kept], self.labels[kept]
        self.set_state(*arrays, self.centre, self.histogram)

    def export_state(self, prefix: str, shareable: bool = False) -> Arrays:
        """Return the state under names that start with `prefix`."""
        means = self.means[: self.size].copy()
        if shareable:
            np.copysign(np.abs(means).mean(axis=1, keepdims=True), means, out=means)
        return {
            f"{prefix}prototype_means": means,
            f"{prefix}prototype_counts": self.counts[: self.size].copy(),
            f"{prefix}prototype_labels": self.labels[: self.size].copy(),
            f"{prefix}prototype_centre": self.centre.copy(),
            f"{prefix}prototype_histogram": self.histogram.copy(),
        }

    def load_state(self, arrays: Arrays, prefix: str, label_count: int) -> None:
        """Load the untrusted result of `export_state`, or raise CorruptData."""
        name, limits = f"{prefix}prototype_", (-_MAX_ELEMENT, _MAX_ELEMENT)
        counts = require_array(arrays, name + "counts", np.int64, (None,), (1, 1 << 20))
        size = min(len(counts), self.capacity)
        self.set_state(
            require_array(arrays, name + "means", np.float32, (size, self.width), limits),
            require_array(arrays, name + "counts", np.int64, (size,)),
            require_array(arrays, name + "labels", np.int64, (size,), (0, max(label_count - 1, 0))),
            require_array(arrays, name + "centre", np.float64, (self.dim,), limits),
            require_array(arrays, name + "histogram", np.float64, self.histogram.shape, (0, 1e6)),
        )


def _get_capacity(dim: int) -> int:
    return min(max(_MAX_ELEMENTS // next_power_of_two(dim), _MIN_CAPACITY), _MAX_CAPACITY)
