"""Class-imbalance correction for least-squares classifiers."""

import numpy as np

from amserve.arrays import Doubles

# Least squares shrinks the output of a label with n rows by about 1 + _SHRINKAGE / √n.
_SHRINKAGE = 6.0


def compute_class_balance_weights(label_weights: Doubles) -> Doubles:
    """Return the factors that compensate for the shrunken outputs of rare labels.

    Args:
        label_weights: (labels,) total sample weight of each label.

    Returns:
        (labels,) factors. A label of at least the typical weight gets 1, and a rarer one more.
    """
    typical_weight = np.square(label_weights).sum() / max(label_weights.sum(), 1e-300)
    factors: Doubles = 1 + _SHRINKAGE / np.sqrt(np.maximum(label_weights, 1))
    factors /= 1 + _SHRINKAGE / np.sqrt(max(typical_weight, 1))
    return np.maximum(factors, 1)
