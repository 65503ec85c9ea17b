"""`calibrate`: the lowest threshold whose share of wrong hits is bounded with 95% confidence.

Lowering the threshold admits the cues in order of score. For each number of hits, an exact binomial
test asks whether the error rate is within the bound. The search stays valid by fixed-sequence
testing from several starts (Angelopoulos et al., "Learn then Test", 2021): each start tests ever
more hits until one test fails, and the starts share the 5% risk. The starts double, so that a few
wrong hits with high scores do not end the search.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain, count, islice, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amserve.api.errors import InvalidArgument
from amserve.api.messages import CalibrateRequest, RecallRequest
from amserve.arrays import Floats, Indices
from amserve.engine.reads import recall_cues
from amserve.engine.state import ChannelState

# The shares of the 5% risk. The first is the largest, so that few examples can suffice.
# The next starts cover the usual sizes of a calibration set, and later ones divide the rest.
_START_RISKS, _REMAINING_RISK = (0.025, *[0.005] * 4), 0.005
_MAX_HITS = 1 << 30  # more than any request can hold
_MAX_ESTIMATED_STARTS = 20
_BLOCK_FLOATS = 1 << 22  # bounds the values that one recall returns


def compute_min_score(state: ChannelState, request: CalibrateRequest) -> float:
    """Recall the cues of `request`, and return the threshold for its `max_error`.

    Raises:
        InvalidArgument: The request does not suit the channel, or supports no threshold.
    """
    argument = "labels" if request.ids is None else "ids"
    expected, found = getattr(request, argument) or [], []
    if argument == "ids" and state.memory.capacity == 0:
        raise InvalidArgument(f"{state.kind} has no entries, so give labels", argument="ids")
    scores, is_wrong = np.empty(len(expected), np.float32), np.empty(len(expected), np.bool_)
    block_size = _BLOCK_FLOATS // (state.memory.value_dim or 1) + 1
    for start in range(0, len(expected), block_size):
        rows = slice(start, start + block_size)
        recall = RecallRequest(
            request.channel, request.cues[rows], min_score=-1, scope=request.scope
        )
        response = recall_cues(state, recall)
        pairs = zip(getattr(response, argument), expected[rows], strict=True)
        is_wrong[rows] = [actual is None or actual != item for actual, item in pairs]
        scores[rows] = response.scores
        found += response.found.tolist()
    if not any(found):
        hint = (
            "pass the scope of the entries" if state.table.entry_count else "store or train first"
        )
        message = f"no cue has a result in scope={request.scope!r}; {hint}"
        raise InvalidArgument(message, argument="cues")
    return select_min_score(scores[found], is_wrong[found], request.max_error)


def select_min_score(scores: Floats, is_wrong: NDArray[np.bool_], max_error: float) -> float:
    """Return the lowest threshold whose error rate among hits is shown to be within `max_error`.

    Args:
        scores: Shape (cues,), the best score of each cue; at least one.
        is_wrong: Shape (cues,), whether that result is wrong.
        max_error: Above 0 and below 1.

    Raises:
        InvalidArgument: There is no such threshold.
    """
    order = np.argsort(-scores)
    scores = scores[order]
    # A threshold cannot separate equal scores.
    hit_counts = np.append(np.flatnonzero(np.diff(scores)) + 1, len(scores))
    error_counts = np.cumsum(is_wrong[order])[hit_counts - 1]
    p_values, best_count = _compute_p_values(error_counts, hit_counts, max_error), 0
    for start, risk in takewhile(lambda item: item[0] <= len(scores), _iter_starts(max_error)):
        first = hit_counts.searchsorted(start)
        if passed_count := int(np.logical_and.accumulate(p_values[first:] <= risk).sum()):
            best_count = max(best_count, int(hit_counts[first + passed_count - 1]))
    if not best_count:
        raise _build_shortage_error(hit_counts, error_counts, max_error)
    if best_count == len(scores):
        return float(scores[-1])
    return float(np.nextafter(scores[best_count], np.float32(1)))


def _iter_starts(max_error: float) -> Iterator[tuple[int, float]]:
    """Yield the hit count and the share of the risk of each start."""
    # The fewest hits that can pass the first test.
    hit_count = math.ceil(min(math.log(_START_RISKS[0]) / math.log1p(-max_error), _MAX_HITS))
    later_risks = (_REMAINING_RISK / (index * (index + 1)) for index in count(1))
    for index, risk in enumerate(chain(_START_RISKS, later_risks)):
        yield hit_count << index, risk


def _compute_p_values(error_counts: Any, hit_counts: Any, error_rate: float) -> Any:
    """Return the probability of at most `error_counts` among `hit_counts` at `error_rate`."""
    from scipy.special import betaincc  # its import takes 0.1 s

    return betaincc(error_counts + 1, hit_counts - error_counts, error_rate)


def _build_shortage_error(
    hit_counts: Indices, error_counts: Indices, max_error: float
) -> InvalidArgument:
    """Return an error with the number of cues that would pass at the observed error rates."""
    cue_count, error_rates, factors = int(hit_counts[-1]), error_counts / hit_counts, []
    for start, risk in islice(_iter_starts(max_error), _MAX_ESTIMATED_STARTS):
        allowed_errors = -1 + bisect_right(
            range(start), risk, key=lambda errors: _compute_p_values(errors, start, max_error)
        )
        is_usable = (error_rates <= allowed_errors / start) & (hit_counts < start)
        if is_usable.any():
            factors.append(start / hit_counts[is_usable][-1])
    if not factors:
        return InvalidArgument(
            f"no threshold meets max_error={max_error:g}: at least {error_rates.min():.1%} of the "
            "hits are wrong at each one, so more examples like these would not help",
            argument="max_error",
        )
    required_count = math.ceil(min(factors) * cue_count)
    return InvalidArgument(
        f"max_error={max_error:g} needs about {required_count - cue_count:,} more examples like "
        f"these {cue_count:,} for 95% confidence",
        argument="cues",
        limit=required_count,
    )
