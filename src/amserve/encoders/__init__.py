"""Feature encoders, which map images, time series, graphs and vectors to keys."""

from amserve.encoders.bits import SparseBits, category_bits
from amserve.encoders.graph import fastrp
from amserve.encoders.noise import GaussianNoise
from amserve.encoders.patches import Patches
from amserve.encoders.projection import RandomProjection
from amserve.encoders.reservoir import Reservoir

__all__ = [
    "GaussianNoise",
    "Patches",
    "RandomProjection",
    "Reservoir",
    "SparseBits",
    "category_bits",
    "fastrp",
]
