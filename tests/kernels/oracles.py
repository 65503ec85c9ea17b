"""Reference implementations in float64 NumPy, with explicit Hadamard matrices."""

import numpy as np
from scipy.linalg import hadamard


def compute_wht(x):
    """Return the orthonormal WHT of the last axis. H_(ab) = H_a ⊗ H_b keeps the matrices small."""
    width = x.shape[-1]
    a = 1 << (width.bit_length() - 1) // 2
    matrices = np.asarray(x, np.float64).reshape(-1, a, width // a)
    product = hadamard(a, float) @ matrices @ hadamard(width // a, float)
    return product.reshape(x.shape) / np.sqrt(width)


def generate_signs(row_count, width):
    """Return the sign sequence of seed 0, as ±1 of shape (row_count, width)."""
    state, sequence = 0x9E3779B9, []
    for _ in range(row_count * width):
        sequence.append(-1 if state >> 31 else 1)
        state = state * 0x93D765DD % 2**32
    return np.reshape(sequence, (row_count, width))


class ReferenceTotal:
    """Sean O'Connor's AMTotal listing, or his AM listing if `mixing` is false."""

    def __init__(self, width, density, rate, mixing):
        self.flips, self.rate, self.mixing = generate_signs(density + 1, width), rate, mixing
        self.weights = np.zeros((density, 2, width))

    def _compute_features(self, z):
        layers = [z := compute_wht(flip * z) for flip in self.flips]
        return [np.stack([np.maximum(z, 0), np.minimum(z, 0)]) for z in layers[1:]]

    def recall(self, key):
        y = 0
        for k, feature in enumerate(self._compute_features(key)):
            y = y + (feature * self.weights[k]).sum(axis=0)
            if self.mixing:
                y = self.flips[k] * compute_wht(y)
        return y

    def train(self, key, value):
        error = (value - self.recall(key)) * self.rate / len(self.weights)
        for k, feature in reversed(list(enumerate(self._compute_features(key)))):
            if self.mixing:
                error = compute_wht(self.flips[k] * error)
            self.weights[k] += feature * error
