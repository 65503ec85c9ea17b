"""A punctured first-order Reed–Muller (Hadamard) code, soft-decoded by one WHT.

MacWilliams and Sloane (1977), "The Theory of Error-Correcting Codes".
"""

import math

import numpy as np

from amserve.arrays import Floats, Indices
from amserve.encoders.projection import next_power_of_two
from amserve.kernels.chain import correlate_codewords
from amserve.kernels.transform import generate_sign_table

LIST_SIZE = 32  # the minimum number of candidates from the list decoder
_PRIMITIVE_POLYNOMIALS = {128: 0x83, 256: 0x11D, 512: 0x211, 1024: 0x409}  # by field size
_CORRELATION_TOLERANCE = 1e-3  # rounding between incrementally updated outputs and a recall's


class HadamardCode:
    """Codeword i is row i of a Hadamard matrix, punctured to `length` columns, with random signs.

    The column indices are the bits of (x, x³, x⁵), least significant first, for each x in
    GF(`length`). This is the dual of a BCH code: the first `length` codewords are orthogonal, and
    no two of the first `length`² have a cosine above 2/√length, half that of random columns.
    Codewords have unit norm and are part of the file format.

    Args:
        length: The number of positions in a codeword: 128, 256, 512 or 1024.
        seed: The seed of the signs.
    """

    def __init__(self, length: int, seed: int) -> None:
        self.length = length
        powers = [1]
        for _ in range(length - 2):
            shifted = powers[-1] << 1
            powers.append(shifted ^ _PRIMITIVE_POLYNOMIALS[length] if shifted & length else shifted)
        elements, logs = np.array(powers, np.int64), np.arange(length - 1)
        cubes, fifth_powers = (elements[exponent * logs % (length - 1)] for exponent in (3, 5))
        self._columns = np.zeros(length, np.int64)
        self._columns[elements] = elements + length * cubes + length**2 * fifth_powers
        self._signs = generate_sign_table(1, length, seed, 1 << 40)[0]

    def get_transform_size(self, codeword_count: int) -> int:
        """Return the size of the WHT that decodes the first `codeword_count` codewords."""
        return max(next_power_of_two(codeword_count), self.length)

    def encode(self, indices: Indices) -> Floats:
        """Return the codewords, (rows, length), with these `indices`."""
        parity = np.bitwise_count(indices[:, None] & self._columns) & 1
        codewords: Floats = np.where(parity, -self._signs, self._signs)
        return codewords

    def correlate(self, rows: Floats, size: int) -> Floats:
        """Return the dot products of `rows`, (rows, length), with the first `size` codewords."""
        return correlate_codewords(rows, self._columns, self._signs, size)

    def find_undecodable_rows(self, rows: Floats, codewords: Floats, size: int) -> Indices:
        """Return the indices of `rows` whose codeword may not be in the top `LIST_SIZE` of `size`.

        By Parseval's identity, a row's squared correlations sum to size / length times its squared
        norm. That bound excludes most rows without decoding them.
        """
        correlations = np.einsum("ij,ij->i", rows, codewords) - _CORRELATION_TOLERANCE
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        indices = np.flatnonzero(correlations <= norms * math.sqrt(size / self.length / LIST_SIZE))
        ranks = (self.correlate(rows[indices], size) >= correlations[indices, None]).sum(axis=1)
        return indices.compress(ranks > LIST_SIZE)
