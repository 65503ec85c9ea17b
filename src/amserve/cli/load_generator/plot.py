"""The figure of `amserve loadtest --plot`."""

from typing import Any

import numpy as np
from matplotlib.ticker import LogLocator

from amserve.cli.load_generator.report import Report

_DECIMAL_FORMAT = "{x:,.10g}"


def draw_report(report: Report, figure: Any) -> None:
    """Draw latency by percentile, latency over time and throughput on the 3 axes of `figure`."""
    percentile_axes, latency_axes, throughput_axes = figure.axes
    for operation, summary in report["calls"].items():
        percentiles, latencies = np.reshape(summary["curve"], (-1, 2)).T
        percentile_axes.plot(100 / (100 - percentiles), latencies, label=operation)
    percentile_axes.set_xlim(2, x_limit := max(report["total"]["calls"], 100))
    percentile_axes.set(title="Latency by percentile", xlabel="percentile", xscale="log")
    ticks = [tick for tick in (2, *10 ** np.arange(1, 7)) if tick <= x_limit]
    percentile_axes.set_xticks(ticks, [f"{100 - 100 / tick:g}" for tick in ticks])
    percentile_axes.set_xticks([], minor=True)

    timeline = report["timeline"]
    series = {name: [interval[name] for interval in timeline] for name in timeline[0]}
    for name in ("p50", "p99", "max"):
        latencies = np.array([latency_ms[name] for latency_ms in series["latency_ms"]], float)
        latency_axes.plot(series["second"], latencies, ".-", markersize=3, label=name)
    latency_axes.set_title("Latency by scheduled time")

    throughput_axes.plot("second", "calls_per_second", "-", data=series, label="successful")
    throughput_axes.plot("second", "faults_per_second", "C3", data=series, label="failed or wrong")
    if rate := report["plan"]["rate"]:
        throughput_axes.axhline(rate, color="grey", linestyle=":", label="target rate")
    throughput_axes.set(title="Throughput", ylabel="calls per second")

    for axes in (latency_axes, throughput_axes):
        axes.set(xlabel="seconds", xlim=(0, report["plan"]["duration"]))
    # Both latency axes share a range, which is valid even with too few calls for a curve.
    summaries = (*timeline, *report["calls"].values())
    all_ms = [ms for summary in summaries for ms in summary["latency_ms"].values() if ms] or [1.0]
    for axes in (percentile_axes, latency_axes):
        axes.set_ylim(min(all_ms) / 1.5, max(all_ms) * 1.5)
        axes.set(ylabel="ms", yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_formatter("")
    for axes in figure.axes:
        axes.yaxis.set_major_formatter(_DECIMAL_FORMAT)
        axes.grid(alpha=0.3)
        axes.legend()
