"""The measurement record, and timers that report mean times."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from amserve.memories.base import Commit, Memory
from benchmarks.timing import time_once

_MEMORY_BASELINE = "memory only"


class Measurement(NamedTuple):
    """The time of a job, and of a baseline that is its practical lower bound."""

    job: str
    seconds: float
    baseline: str
    baseline_seconds: float

    def divide_by(self, unit_count: float) -> Measurement:
        """Return both times per unit, for a job of `unit_count` rows, calls or megabytes."""
        seconds, baseline_seconds = self.seconds / unit_count, self.baseline_seconds / unit_count
        return Measurement(self.job, seconds, self.baseline, baseline_seconds)


class RunConfig(NamedTuple):
    """The multiplier of input sizes, and the minimum time for which a job is repeated."""

    scale: float
    min_seconds: float

    def scale_count(self, base_count: int) -> int:
        return max(round(base_count * self.scale), 4)


def time_mean(call: Callable[[], object], min_seconds: float) -> float:
    """Return the mean seconds per `call`. Unlike the minimum, it includes amortized work."""
    call_count, start_time = 0, perf_counter()
    while call_count < 2 or perf_counter() - start_time < min_seconds:
        call()
        call_count += 1
    return (perf_counter() - start_time) / call_count


class MemoryTimer:
    """Times API calls. The baseline is the part spent in `memory`, without client and engine."""

    def __init__(self, memory: Memory, min_seconds: float) -> None:
        self._min_seconds = min_seconds
        self._memory_seconds = 0.0
        for name in ("recall", "read_entries"):
            setattr(memory, name, self._wrap_method(getattr(memory, name)))
        for name in ("stage_entries", "stage_train"):
            setattr(memory, name, self._wrap_stage_and_commit(getattr(memory, name)))

    def time_once(self, job: str, call: Callable[[], object]) -> Measurement:
        self._memory_seconds = 0.0
        return Measurement(job, time_once(call), _MEMORY_BASELINE, self._memory_seconds)

    def time_interleaved(self, steps: dict[str, Callable[[int], object]]) -> list[Measurement]:
        """Call `steps` round-robin with the round index, and return the mean time of each."""
        total_seconds, memory_seconds = dict.fromkeys(steps, 0.0), dict.fromkeys(steps, 0.0)
        round_count, deadline = 0, perf_counter() + self._min_seconds * len(steps)
        while round_count < 2 or perf_counter() < deadline:
            for job, step in steps.items():
                self._memory_seconds, start_time = 0.0, perf_counter()
                step(round_count)
                total_seconds[job] += perf_counter() - start_time
                memory_seconds[job] += self._memory_seconds
            round_count += 1
        return [
            Measurement(job, seconds, _MEMORY_BASELINE, memory_seconds[job]).divide_by(round_count)
            for job, seconds in total_seconds.items()
        ]

    def time_mean(self, job: str, step: Callable[[int], object]) -> Measurement:
        return self.time_interleaved({job: step})[0]

    def _wrap_method(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*arguments: Any) -> Any:
            start_time = perf_counter()
            result = method(*arguments)
            self._memory_seconds += perf_counter() - start_time
            return result

        return call_timed

    def _wrap_stage_and_commit(self, stage: Callable[..., Commit]) -> Callable[..., Commit]:
        timed_stage = self._wrap_method(stage)
        return lambda *arguments: self._wrap_method(timed_stage(*arguments))
