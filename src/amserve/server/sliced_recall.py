"""Execution of a large recall in slices, so that other requests run between them."""

import time

from amserve.api.messages import RecallRequest, RecallResponse, concatenate_rows, slice_rows
from amserve.api.validation import check_request, check_size
from amserve.engine.channel import Channel

# CPU time of one slice. Scheduling a slice costs about 0.1 ms.
_SLICE_MILLISECONDS = 5
# Fewer cues would lose the efficiency of matrix products.
_MIN_SLICE_CUES = 16
_MAX_SLICE_GROWTH = 8


def estimate_slice_cues(channel: Channel, request: RecallRequest) -> int:
    """Return how many cues of `request` take one slice's time, or 0 if their cost is unknown."""
    if request.options:
        return 0
    max_rows = channel.state.memory.get_max_inline_rows(request.max_staleness)
    return _SLICE_MILLISECONDS * max_rows // max(request.k, 1)


class SlicedRecall:
    """The progress of one recall. Holding `channel.long_read_lock` gives all slices one state.

    Args:
        channel: The channel to recall from.
        request: The whole request.

    Raises:
        InvalidArgument: `request` or its response exceeds a limit.
    """

    def __init__(self, channel: Channel, request: RecallRequest) -> None:
        check_request(request)
        result_count = len(request.cues) * request.k
        check_size(result_count, 4 * result_count * (channel.state.memory.value_dim or 0))
        self._channel = channel
        self._request = request
        self._responses: list[RecallResponse] = []
        self._start = 0
        self._slice_cues = estimate_slice_cues(channel, request)

    def run_slice(self) -> RecallResponse | None:
        """Recall the next cues. Return the whole response after the last cue, and None before."""
        cue_count, start_time = max(self._slice_cues, _MIN_SLICE_CUES), time.thread_time()
        request = slice_rows(self._request, self._start, self._start + cue_count)
        self._responses.append(self._channel.recall_slice(request))
        self._start += cue_count
        if self._start >= len(self._request.cues):
            return concatenate_rows(self._responses)
        # CPU time rather than elapsed time, because contention must not shrink the slices.
        slice_fraction = 1000 * (time.thread_time() - start_time) / _SLICE_MILLISECONDS
        self._slice_cues = int(cue_count / max(slice_fraction, 1 / _MAX_SLICE_GROWTH))
        return None
