"""Which recalls can share one request, and how its response is divided among them."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import accumulate, pairwise, starmap
from typing import Any

import msgspec

from amserve.api.errors import AmserveError, CapacityExceeded, InvalidArgument
from amserve.api.messages import RecallRequest, RecallResponse, Request

# Small enough that the server processes one batch while the callers of the previous one resume.
MAX_MERGED_REQUESTS = 32
_MAX_MERGEABLE_CUE_BYTES = 1 << 14
MAX_SHORT_FILTER_LENGTH = 1 << 10


def get_merge_key(request: Request) -> Hashable:
    """Return a key that is equal for recalls that can share a batch, or None for other requests."""
    if type(request) is not RecallRequest:
        return None
    if not 0 < request.cues.nbytes <= _MAX_MERGEABLE_CUE_BYTES:
        return None
    if (where := request.where) and len(where) > MAX_SHORT_FILTER_LENGTH:
        return None
    options = tuple(request.options.items()) if request.options else None
    parameters = request.k, request.min_score, request.scope, request.min_position, options
    return request.channel, request.cues.shape[1], parameters, where, request.max_staleness


def split_response(requests: Iterable[Any], response: RecallResponse) -> Iterator[RecallResponse]:
    """Return the rows of `response` that belong to each of the merged recalls `requests`."""
    offsets = accumulate([len(request.cues) * request.k for request in requests], initial=0)
    slices = list(starmap(slice, pairwise(offsets)))
    # By column, which is three times faster than `slice_rows` for each request.
    columns: list[Any] = [
        [None] * len(slices) if column is None else [column[rows] for rows in slices]
        for column in msgspec.structs.astuple(response)
    ]
    return map(RecallResponse, *columns, strict=True)


def depends_on_batch(error: AmserveError) -> bool:
    """Return whether merged recalls that failed with `error` must be resent separately.

    Only those at fault then fail, and the `row` of each error indexes its caller's own cues.
    """
    return isinstance(error, InvalidArgument | CapacityExceeded) or error.row is not None
