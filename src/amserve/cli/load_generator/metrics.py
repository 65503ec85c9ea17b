"""Outcome counts and latency histograms that can be pickled and merged."""

import copyreg
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from hdrh.histogram import HdrHistogram

from amserve.cli.load_generator.plan import MAX_SECONDS, Plan

OK, WRONG, UNSENT = "OK", "WRONG", "UNSENT"  # every other outcome is an AmserveError.reason

_MAX_INTERVALS = 100
_MIN_INTERVAL_SECONDS = 0.1
_MAX_BUCKETS = 1000  # bounds the time to record the millions of calls that a stall can delay

copyreg.pickle(HdrHistogram, lambda histogram: (HdrHistogram.decode, (histogram.encode(),)))


def create_histogram(significant_digits: int = 3) -> HdrHistogram:
    """Return an empty histogram of microseconds whose range exceeds the longest test."""
    return HdrHistogram(1, 2 * MAX_SECONDS * 10**6, significant_digits)


def iterate_buckets(values: range) -> Iterator[tuple[int, int]]:
    """Split `values` into at most `_MAX_BUCKETS` runs, and yield each run's median and length."""
    size = len(values) // _MAX_BUCKETS + 1
    for start in range(0, len(values), size):
        bucket = values[start : start + size]
        yield bucket[len(bucket) // 2], len(bucket)


@dataclass
class CallMetrics:
    """Latencies in microseconds, and counts by outcome, of a set of calls."""

    latency: HdrHistogram = field(default_factory=create_histogram)
    outcomes: Counter[str] = field(default_factory=Counter)

    def merge_from(self, other: CallMetrics) -> None:
        """Add the calls of `other`."""
        self.latency.add(other.latency)
        self.outcomes.update(other.outcomes)


class RunMetrics:
    """Measurements of one or more workers. Times are seconds since the end of the warm-up.

    Attributes:
        by_operation: Metrics of each operation in `plan`.
        intervals: For each interval of `interval_seconds`, the latencies of the calls scheduled in
            it and the outcomes of the calls that ended in it.
        send_lag: Microseconds by which the generator itself delayed each call.
        unmeasured_wrong_count: Wrong responses in the warm-up and the final verification.
        example_messages: The first message for each outcome.
        last_end_time: When the last call ended.
        cpu_utilisation: The largest fraction of one core that a worker used.
    """

    def __init__(self, plan: Plan) -> None:
        self.by_operation = {operation: CallMetrics() for operation in plan.operations}
        count = min(_MAX_INTERVALS, math.floor(round(plan.duration / _MIN_INTERVAL_SECONDS, 6)))
        self.interval_seconds = plan.duration / count
        self.intervals = [CallMetrics(create_histogram(2)) for _ in range(count)]
        self.send_lag = create_histogram()
        self.unmeasured_wrong_count = 0
        self.example_messages: dict[str, str] = {}
        self.last_end_time = self.cpu_utilisation = 0.0

    def record_calls(
        self, operation: str, outcome: str, scheduled_time: float, end_time: float, count: int = 1
    ) -> None:
        """Record `count` identical calls. A negative `scheduled_time` is in the warm-up."""
        if scheduled_time < 0:
            self.unmeasured_wrong_count += outcome == WRONG
            return
        micros, calls = int((end_time - scheduled_time) * 1e6), self.by_operation[operation]
        calls.latency.record_value(micros, count)
        calls.outcomes[outcome] += count
        start_index = min(int(scheduled_time / self.interval_seconds), len(self.intervals) - 1)
        self.intervals[start_index].latency.record_value(micros, count)
        if (end_index := int(end_time / self.interval_seconds)) < len(self.intervals):
            self.intervals[end_index].outcomes[outcome] += count
        self.last_end_time = end_time

    def merge_from(self, other: RunMetrics) -> None:
        """Add the measurements of `other`, a worker with the same plan."""
        for operation, calls in self.by_operation.items():
            calls.merge_from(other.by_operation[operation])
        for interval, other_interval in zip(self.intervals, other.intervals, strict=True):
            interval.merge_from(other_interval)
        self.send_lag.add(other.send_lag)
        self.unmeasured_wrong_count += other.unmeasured_wrong_count
        self.example_messages = other.example_messages | self.example_messages
        self.last_end_time = max(self.last_end_time, other.last_end_time)
        self.cpu_utilisation = max(self.cpu_utilisation, other.cpu_utilisation)
