"""Random features: a randomised Walsh–Hadamard projection of the scaled key, and an activation.

This is the hidden layer of an extreme learning machine (Huang, Zhu and Siew, 2006, "Extreme
learning machine: theory and applications"), with Sean O'Connor's sign flips and WHT in place of a
dense random matrix.
"""

import math
from typing import Literal, get_args

import numpy as np

from amserve.arrays import Doubles, Floats
from amserve.encoders.projection import (
    MIN_EXPANSION_WIDTH,
    estimate_wht_nanos,
    next_power_of_two,
    wht,
)
from amserve.kernels.hidden import expand_rows, expand_single_row
from amserve.kernels.parallel import run_in_parallel
from amserve.kernels.transform import generate_sign_table
from amserve.learning.scaling import KeyScaler

type Activation = Literal["relu", "shifted_relu", "sign", "crelu", "decoupled", "binary"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation.__value__)

# The mean and mean square of a unit with standard normal input. Other activations have 0 and 1.
_MOMENTS = {"relu": (0.3989, 0.5), "shifted_relu": (0.0833, 0.0753)}


def count_features_per_unit(activation: Activation) -> int:
    """Return the number of features that one hidden unit with `activation` produces."""
    return 2 if activation in ("crelu", "decoupled", "binary") else 1


class RandomFeatures:
    """Maps keys to `width` features. The hidden units' features have a norm near 1.

    The feature layout is part of the file format.

    Args:
        key_dim: The number of key columns.
        width: The number of features.
        activation: The nonlinearity of the hidden units.
        bias: Whether to add random biases to the units, direct links from the scaled key (if it
            takes under a third of `width`), and a constant 1 as the last feature.
        seed: The seed of the sign flips and biases.
        always_link: Whether `bias` adds the direct links whatever their share of `width`.

    Attributes:
        random_count: The number of leading features that come from the hidden units.
        row_nanos: The estimated time per key, in nanoseconds.
        rate_scale: The learning rate on these features that is equivalent to a rate of
            1 / (unit count) on the features of an orthonormal WHT.
    """

    def __init__(
        self,
        key_dim: int,
        width: int,
        activation: Activation,
        bias: bool,
        seed: int,
        always_link: bool = False,
    ) -> None:
        self.width = width
        link_count = key_dim if bias and (always_link or 3 * key_dim <= width - 3) else 0
        unit_count = (width - link_count - bias) // count_features_per_unit(activation)
        self.random_count = unit_count * count_features_per_unit(activation)
        wht_size = next_power_of_two(max(key_dim, min(unit_count, MIN_EXPANSION_WIDTH)))
        block_count = -(-unit_count // wht_size)
        wht_count = block_count * (4 if activation == "decoupled" else 2)
        signs = generate_sign_table(wht_count, wht_size, seed).reshape(block_count, -1, wht_size)
        signs[:, 1] *= np.float32(math.sqrt(wht_size))  # a unit key gives N(0, 1) pre-activations
        biases = np.zeros((block_count, wht_size), np.float32)
        if bias:
            biases = wht(generate_sign_table(block_count, wht_size, seed, signs.size))
            # Low-dimensional keys need larger biases to move the breakpoints off the origin.
            biases *= np.float32((0.4 + 1.2 / key_dim) * math.sqrt(wht_size))
        mean, mean_square = _MOMENTS.get(activation, (0.0, 1.0))
        mean *= bias  # centring needs the constant feature to represent the intercept
        gain = 1 / math.sqrt(unit_count * (mean_square - mean**2))
        code = ACTIVATIONS.index(activation)
        self._layer = (signs, biases, code, unit_count, mean, gain, link_count, float(bias))
        self.nbytes = signs.nbytes + biases.nbytes
        self.row_nanos = wht_count * estimate_wht_nanos(wht_size) + width / 8 + key_dim / 2
        energy_ratio = 1 if activation in ("sign", "binary") else wht_size
        self.rate_scale = 1 / (unit_count * gain**2 * energy_ratio)

    @staticmethod
    def estimate_footprint(key_dim: int, width: int) -> int:
        """Return an upper bound, in bytes, for a layer from `key_dim` columns to `width`."""
        return 20 * (width + next_power_of_two(key_dim) + MIN_EXPANSION_WIDTH)

    def __call__(self, keys: Floats, scaler: KeyScaler) -> tuple[Floats, Doubles]:
        """Compute the features of `keys`, (rows, key_dim), after scaling them with `scaler`.

        Returns:
            The features, (rows, width), and the mean square of each scaled key, (rows,).
        """
        if (row_count := len(keys)) == 1:
            return expand_single_row(self._layer, scaler, keys, self.width)
        features, energies = np.empty((row_count, self.width), np.float32), np.empty(row_count)
        arguments = self._layer, scaler, keys, features, energies
        run_in_parallel(expand_rows, row_count, self.row_nanos, *arguments)
        return features, energies
