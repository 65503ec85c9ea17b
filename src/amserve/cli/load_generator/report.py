"""The summary of a load test, and its pass criteria."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from hdrh.histogram import HdrHistogram

from amserve.cli.load_generator.metrics import OK, WRONG, CallMetrics, RunMetrics, iterate_buckets
from amserve.cli.load_generator.plan import Plan

PERCENTILES = {"p50": 50.0, "p99": 99.0, "p99.9": 99.9, "max": 100.0}
# From p50 to p99.9999, evenly spaced in the logarithm of the tail probability.
_CURVE_PERCENTILES = [100 - 50 * 10 ** (-step / 10) for step in range(58)]
# Above either threshold, the generator and not the server may be the bottleneck.
_MAX_CPU_UTILISATION = 0.9
_MAX_SEND_LAG_MS = 1.0

type Report = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class PassCriteria:
    """Limits that a test must meet.

    Attributes:
        max_latency_ms: Maximum latency for some keys of `PERCENTILES`, in milliseconds.
        min_throughput: Minimum successful calls per second.
        max_error_rate: Maximum fraction of calls that fail.
    """

    max_latency_ms: dict[str, float]
    min_throughput: float
    max_error_rate: float


def build_report(plan: Plan, metrics: RunMetrics, criteria: PassCriteria) -> Report:
    """Return the object that `--json` prints, for the merged `metrics` of a run of `plan`."""
    seconds, bin_seconds = max(plan.duration, metrics.last_end_time), metrics.interval_seconds
    all_calls, summaries = CallMetrics(), {}
    for operation, calls in metrics.by_operation.items():
        if not plan.rate:
            calls = _correct_coordinated_omission(calls)
        all_calls.merge_from(calls)
        summaries[operation] = _summarise_calls(calls, seconds, plan.batch)
    total = _summarise_calls(all_calls, seconds, plan.batch)
    total["wrong"] += metrics.unmeasured_wrong_count
    faults = all_calls.outcomes + Counter({WRONG: metrics.unmeasured_wrong_count})
    del faults[OK]
    lag_ms = _get_percentiles_ms(metrics.send_lag)
    is_lagging = (lag_ms["p99"] or 0) > max(_MAX_SEND_LAG_MS, (total["latency_ms"]["p99"] or 0) / 2)
    failures = _find_failures(total, criteria)
    return {
        "passed": not failures,
        "failures": failures,
        "plan": asdict(plan),
        "seconds": seconds,
        "total": total,
        "calls": summaries,
        "faults": {
            outcome: {"count": count, "example": metrics.example_messages[outcome]}
            for outcome, count in faults.most_common()
        },
        "generator": {
            "kept_up": not is_lagging and metrics.cpu_utilisation < _MAX_CPU_UTILISATION,
            "cpu": metrics.cpu_utilisation,
            "lateness_ms": lag_ms,
        },
        "timeline": [
            {
                "second": (index + 0.5) * bin_seconds,
                "calls_per_second": calls.outcomes[OK] / bin_seconds,
                "faults_per_second": (calls.outcomes.total() - calls.outcomes[OK]) / bin_seconds,
                "latency_ms": _get_percentiles_ms(calls.latency),
            }
            for index, calls in enumerate(metrics.intervals)
        ],
    }


def _correct_coordinated_omission(calls: CallMetrics) -> CallMetrics:
    """Add the latencies of the calls that a closed loop omits during a stall.

    This is the correction of Gil Tene's HdrHistogram, with the median as the expected interval.
    """
    corrected = CallMetrics(outcomes=calls.outcomes)
    median = calls.latency.get_value_at_percentile(50)
    for item in calls.latency.get_recorded_iterator():
        micros, count = item.value_iterated_to, item.count_added_in_this_iter_step
        corrected.latency.record_value(micros, count)
        for omitted, size in iterate_buckets(range(micros - median, median - 1, -max(median, 1))):
            corrected.latency.record_value(omitted, count * size)
    return corrected


def _summarise_calls(calls: CallMetrics, seconds: float, batch_size: int) -> dict[str, Any]:
    outcomes, sample_count = calls.outcomes, calls.latency.get_total_count()
    resolvable = [p for p in _CURVE_PERCENTILES if (100 - p) * sample_count >= 100]
    curve = calls.latency.get_percentile_to_value_dict(resolvable)
    return {
        "calls": outcomes.total(),
        "errors": outcomes.total() - outcomes[OK] - outcomes[WRONG],
        "wrong": outcomes[WRONG],
        "calls_per_second": outcomes[OK] / seconds,
        "rows_per_second": outcomes[OK] * batch_size / seconds,
        "latency_ms": _get_percentiles_ms(calls.latency),
        "curve": [[round(percentile, 5), micros / 1e3] for percentile, micros in curve.items()],
    }


def _get_percentiles_ms(histogram: HdrHistogram) -> dict[str, Any]:
    """Return each of `PERCENTILES` in milliseconds, or None if `histogram` is empty."""
    if not histogram.get_total_count():
        return dict.fromkeys(PERCENTILES)
    micros = histogram.get_percentile_to_value_dict(list(PERCENTILES.values()))
    return {name: micros[percentile] / 1e3 for name, percentile in PERCENTILES.items()}


def _find_failures(total: dict[str, Any], criteria: PassCriteria) -> list[str]:
    """Return a message for each criterion that the summary `total` does not meet."""
    call_count, error_count, throughput = total["calls"], total["errors"], total["calls_per_second"]
    if not call_count:
        return ["no call was made during the measurement"]
    failures = []
    if total["wrong"]:
        failures.append(f"{total['wrong']:,} responses were wrong")
    if error_count > criteria.max_error_rate * call_count:
        failures.append(f"{error_count:,} of {call_count:,} calls failed")
    if throughput < criteria.min_throughput:
        failures.append(f"{throughput:,.0f} calls/s is below {criteria.min_throughput:,.0f}")
    for name, limit_ms in criteria.max_latency_ms.items():
        if (latency_ms := total["latency_ms"][name]) > limit_ms:
            failures.append(f"{name} is {latency_ms:g} ms, above {limit_ms:g} ms")
    return failures
