"""Approximately Gaussian noise: the WHT of uniform samples, by the central limit theorem."""

import math

import numpy as np

from amserve.arrays import Floats
from amserve.encoders.projection import wht
from amserve.encoders.validation import MAX_SEED, check_integer
from amserve.kernels.transform import aligned_empty

_BLOCK_SIZE = 4096
_BLOCKS_PER_CHUNK = 16  # one chunk fits in the L2 cache
_MAX_AXIS_LENGTH = 1 << 40
# Standard deviation of the odd integers from -32,767 to 32,767, whose mean is 0.
_UNIFORM_STD = np.float32(math.sqrt((4**16 - 4) / 12))


class GaussianNoise:
    """A stream of float32 samples with mean 0 and variance 1. Each call continues the stream.

    Each block of 4,096 samples is one transform, so its samples are uncorrelated but not
    independent: their sum of squares has 0.4 times the variance that independent samples give. Use
    it to perturb data. Do not use it for statistics of such sums, for secrets or for privacy.

    Args:
        seed: Seed of the underlying PCG64 generator.
    """

    def __init__(self, seed: int = 0) -> None:
        # These attribute names are part of the pickle format.
        self._source = np.random.PCG64(check_integer("seed", seed, 0, MAX_SEED))
        self._spare = np.empty(0, np.float32)  # unconsumed samples of the last block

    def __call__(self, *shape: int) -> Floats:
        """Return the next samples.

        Args:
            *shape: Length of each axis of the result.
        """
        count = math.prod(check_integer("shape", length, 0, _MAX_AXIS_LENGTH) for length in shape)
        buffered = len(self._spare)
        if count <= buffered:
            samples, self._spare = self._spare[:count].copy(), self._spare[count:]
            return samples.reshape(shape)
        samples = aligned_empty(buffered + -(-(count - buffered) // _BLOCK_SIZE) * _BLOCK_SIZE)
        samples[:buffered] = self._spare
        blocks = samples[buffered:].reshape(-1, _BLOCK_SIZE)
        for start in range(0, len(blocks), _BLOCKS_PER_CHUNK):
            chunk = blocks[start : start + _BLOCKS_PER_CHUNK]
            uniform = self._source.random_raw(chunk.size // 4).view(np.int16)
            uniform |= 1
            chunk[:] = uniform.reshape(chunk.shape)
            chunk *= 1 / _UNIFORM_STD
            wht(chunk, out=chunk)
        self._spare = samples[count:].copy()
        return samples[:count].reshape(shape)
