"""Jittered Cholesky factorisation, for Gram matrices that rounding may have made indefinite."""

from collections.abc import Callable

from amserve.arrays import Doubles
from amserve.kernels.linalg import factorise_cholesky

_RIDGE_GROWTH = 10
# The ridge then exceeds any finite sum of valid rows, so only NaN or infinity can fail every one.
_MAX_ATTEMPTS = 128

# Writes a Gram matrix, regularised by the given ridge, to the lower triangle of the given array.
type GramWriter = Callable[[Doubles, float], None]


def factorise_with_jitter(
    write_gram: GramWriter, lower: Doubles, ridge: float, increment: float = 0
) -> float:
    """Factorise a regularised Gram matrix, increasing the ridge until it is positive definite.

    Args:
        write_gram: Called before each attempt, since a failed attempt overwrites the matrix.
        lower: (size, size) output, whose lower triangle receives the Cholesky factor. Its rows may
            be strided.
        ridge: The ridge of the first attempt. It or `increment` is positive.
        increment: Each further attempt uses 10 · ridge + `increment`.

    Returns:
        The ridge that the factor includes.

    Raises:
        FloatingPointError: No ridge makes the matrix positive definite.
    """
    for _ in range(_MAX_ATTEMPTS):
        write_gram(lower, ridge)
        if factorise_cholesky(lower):
            return ridge
        ridge = _RIDGE_GROWTH * ridge + increment
    raise FloatingPointError(
        f"a Gram matrix of {len(lower)} rows is not positive definite with a ridge up to {ridge:g}"
    )
