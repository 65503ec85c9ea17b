"""The recent predict-then-learn error of a learner, from a sample of its training rows."""

import math
from collections.abc import Callable
from time import perf_counter

import numpy as np
from msgspec.structs import replace

from amserve.api.errors import AmserveError
from amserve.api.messages import TrainRequest
from amserve.arrays import Floats

_WINDOW_ROWS = 500  # the weight of a measured row falls to 1/e after this many more
_MAX_SAMPLE_ROWS = 128
# A prediction may make the learner refit, so the time that it takes limits how often one is made.
_TIME_SHARE = 0.02
_BURST_SECONDS = 0.02


class RollingError:
    """An exponentially weighted mean of prequential errors.

    The sample depends on timing, so this is not stored, and replay adds only `errors=True` rows.

    Attributes:
        value: The mean error, or None before the first row.
        next_sample_time: The `perf_counter` time from which `measure_sample` should be called.
    """

    def __init__(self) -> None:
        self.value: float | None = None
        self.next_sample_time = 0.0
        self._weight = 0.0
        self._is_first_train = True

    def measure_sample(
        self, request: TrainRequest, compute_errors: Callable[[TrainRequest], Floats]
    ) -> Floats | None:
        """Return `compute_errors` of evenly spaced rows of `request`, or None to count none."""
        if self._is_first_train:  # the learner may have no model yet
            self._is_first_train = False
            return None
        start_time = perf_counter()
        if request.row_count > _MAX_SAMPLE_ROWS:
            request = _take_every(request, -(-request.row_count // _MAX_SAMPLE_ROWS))
        try:
            return compute_errors(request)
        except AmserveError:  # staging reports it, with the right row
            return None
        finally:
            credit_time = max(self.next_sample_time, start_time - _BURST_SECONDS / _TIME_SHARE)
            self.next_sample_time = credit_time + (perf_counter() - start_time) / _TIME_SHARE

    def add_errors(self, errors: Floats) -> None:
        """Add the `errors` (rows,) of an accepted write, which count as equally recent."""
        retained = math.exp(-len(errors) / _WINDOW_ROWS)
        self._weight = self._weight * retained + 1 - retained
        mean = errors.item() if len(errors) == 1 else float(errors.mean(dtype=np.float64))
        previous = mean if self.value is None else self.value
        self.value = previous + (mean - previous) * (1 - retained) / self._weight


def _take_every(request: TrainRequest, step: int) -> TrainRequest:
    columns = {name: getattr(request, name) for name in request.columns}
    return replace(
        request,
        **{name: column[::step].copy() for name, column in columns.items() if column is not None},
    )
