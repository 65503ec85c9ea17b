"""Choice of the ridge by generalised cross-validation (GCV).

GCV estimates the leave-one-out error as RSS / (rows − degrees of freedom)², so it needs only the
normal equations. Golub, Heath and Wahba (1979), "Generalized cross-validation as a method for
choosing a good ridge parameter". Both functions return the ridge and its score; lower is better.

GCV assumes that all rows have the same leverage, and overfits if they do not. The denominator is
raised to the power `degree_cost`, so a value above 1 charges more for each degree of freedom.
"""

import math

import numpy as np

from amserve.arrays import Doubles
from amserve.kernels.linalg import evaluate_resolvents

# The relative penalty of a constant feature, which leaves the intercept practically unshrunk.
INTERCEPT_PENALTY = 1e-6
# Powers of two, so that nearly equal data selects exactly the same ridge.
_RIDGES = np.exp2(np.arange(-30.0, 60))
# GCV tends to 0 / 0 as a fit approaches interpolation, where it is mostly noise. Counting one
# degree of freedom more makes it diverge there.
_EXTRA_DEGREES = 1


def select_primal_ridge(
    gram: Doubles,
    moments: Doubles,
    square_sum: float,
    row_count: float,
    min_ridge: float,
    degree_cost: float,
) -> tuple[float, float]:
    """Select the ridge from the weighted sums of the rows.

    Args:
        gram: (width, width) ΦᵀΦ, in the lower triangle. Overwritten.
        moments: (outputs, width) YᵀΦ. Overwritten.
        square_sum: The sum of the squared elements of Y.
        row_count: The effective number of rows.
        min_ridge: A lower bound on the result, above the rounding error of `gram`.
        degree_cost: See the module docstring.
    """
    ridges = _list_ridges(gram, min_ridge)
    traces, fits, norms = evaluate_resolvents(gram, moments, ridges)
    errors = np.maximum(square_sum - fits - ridges * norms, 0)
    return _select_best(ridges, errors, row_count - len(gram) + ridges * traces, degree_cost)


def select_dual_ridge(
    gram: Doubles, targets: Doubles, row_count: float, min_ridge: float, degree_cost: float
) -> tuple[float, float]:
    """Select the ridge from the rows' inner products, which is cheaper for few rows.

    Args:
        gram: (rows, rows) ΦΦᵀ, in the lower triangle. Overwritten.
        targets: (outputs, rows) Yᵀ. Overwritten.
        row_count: The effective number of rows.
        min_ridge: A lower bound on the result, above the rounding error of `gram`.
        degree_cost: See the module docstring.
    """
    ridges = _list_ridges(gram, min_ridge)
    traces, _, norms = evaluate_resolvents(gram, targets, ridges)
    return _select_best(
        ridges, ridges**2 * norms, row_count - len(gram) + ridges * traces, degree_cost
    )


def _list_ridges(gram: Doubles, min_ridge: float) -> Doubles:
    """Return the candidates from `min_ridge` to the trace of `gram`; at least one."""
    start, stop = _RIDGES[:-1].searchsorted([min_ridge, gram.trace()]).tolist()
    return _RIDGES[start : max(start, stop) + 1]


def _select_best(
    ridges: Doubles, errors: Doubles, free_degrees: Doubles, degree_cost: float
) -> tuple[float, float]:
    is_valid = (free_degrees > _EXTRA_DEGREES) & np.isfinite(errors)
    if not is_valid.any():
        return float(ridges[-1]), math.inf
    scores = errors[is_valid] / (free_degrees[is_valid] - _EXTRA_DEGREES) ** (2 * degree_cost)
    best = scores.argmin()
    return float(ridges[is_valid][best]), float(scores[best])
