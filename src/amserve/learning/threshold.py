"""The default `min_score`, estimated from the similarity between a channel's entries.

Each entry acts as an unrelated cue for the other entries. These leave-one-out scores estimate the
score distribution of a miss, for centred and for non-negative data.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

_FALSE_POSITIVE_RATE = 0.01
_MAX_THRESHOLD = 0.99  # allows for rounding in the score of an exact key

SMALL_SAMPLE_PENALTY = 0.6
_MAX_MARGIN_FRACTION = 0.73


def estimate_chance_cosine(dim: int, key_count: int) -> float:
    """Return the cosine that about 1% of random directions reach with any key.

    Args:
        dim: The number of key columns.
        key_count: The number of keys.
    """
    return math.sqrt(-math.expm1(-2 * math.log(max(key_count, 1) / _FALSE_POSITIVE_RATE) / dim))


def estimate_threshold(
    scores: ArrayLike, dim: int, key_count: int, penalty: float = 0, maximum: float = _MAX_THRESHOLD
) -> float:
    """Return a threshold a third of the way from the median of `scores` to 1, and above chance.

    The median is insensitive to a minority of near duplicates.

    Args:
        scores: (entries,) best leave-one-out score of all entries or a sample. May be empty.
        dim: The number of key columns.
        key_count: The number of keys.
        penalty: Adds `penalty` / √`key_count` to the third, as a small sample is unreliable.
        maximum: The upper bound on the result.
    """
    ordered = np.sort(scores).tolist() or [0.0]  # np.median takes milliseconds to import
    median = max((ordered[len(ordered) // 2] + ordered[~(len(ordered) // 2)]) / 2, 0.0)
    fraction = min(1 / 3 + penalty / math.sqrt(max(key_count, 1)), _MAX_MARGIN_FRACTION)
    threshold = max(median + (1 - median) * fraction, estimate_chance_cosine(dim, key_count))
    return min(threshold, maximum)
