"""The figure of `amserve evaluate --plot`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from matplotlib.ticker import LogLocator

from amserve.cli.evaluation.experiments import Report, TrialResult, select_largest_trials

_MARKERS = "osD^v<>P*X"


def draw_report(report: Report, figure: Any) -> None:
    """Draw `report` on a Matplotlib `figure` that has two axes for each experiment that ran."""
    unused_axes, legend_handles = iter(figure.axes), {}
    names = dict.fromkeys(result.name for result in (*report.correction, *report.generalisation))

    def draw_panel[R: TrialResult](
        results: Sequence[R], get_points: Callable[[R], Iterable[tuple[Any, Any]]], **settings: Any
    ) -> Any:
        axes = next(unused_axes)
        for index, name in enumerate(names):
            if series := [r for r in results if r.name == name and not r.failure]:
                (legend_handles[name],) = axes.plot(
                    *zip(*(point for r in series for point in get_points(r)), strict=True),
                    color=f"C{index % 10}",
                    marker=_MARKERS[(index + index // 10) % 10],
                    # Hollow markers of decreasing size stay visible where lines overlap.
                    markerfacecolor="none",
                    markersize=max(10 - index, 4),
                    linestyle=":" if series[0].baseline else "-",
                )
        axes.set(**settings)
        if axes.get_xscale() == "log":
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.xaxis.set_major_formatter("{x:,g}")
            axes.xaxis.set_minor_formatter("")
        axes.margins(y=0.1)
        axes.grid(alpha=0.3)
        return axes

    if report.correction:
        y_axis = {"ylabel": "correct recalls, %", "ylim": (-4, 104)}
        draw_panel(
            select_largest_trials(report.correction),
            lambda r: zip(report.noise, (100 * accuracy for accuracy in r.right), strict=True),
            title=f"Error correction with {report.correction[-1].rows:,} entries",
            xlabel="cue noise, standard deviations",
            **y_axis,
        )
        draw_panel(
            report.correction,
            lambda r: [(r.rows, 100 * r.right[report.median_noise_index])],
            title=f"Error correction at noise {report.noise[report.median_noise_index]:g}",
            xlabel="entries",
            xscale="log",
            **y_axis,
        )
    if report.generalisation:
        scale, metric = (100, "error, %") if report.target == "labels" else (1, "RMS error")
        shared = {"ylabel": f"held-out {metric}", "xscale": "log"}
        # The constant predictor is omitted, because its error would dominate the y range.
        results = [result for result in report.generalisation if result.how != "count"]
        draw_panel(
            results,
            lambda r: [(r.rows, scale * (r.error or 0))],
            title="Generalisation",
            xlabel="training rows",
            **shared,
        ).set_ylim(bottom=0)
        draw_panel(
            select_largest_trials(results),
            lambda r: [(r.recall_micros, scale * (r.error or 0))],
            title=f"Error and time after {results[-1].rows:,} rows",
            xlabel="µs per recall",
            **shared,
        ).set_ylim(bottom=0)
    labels, handles = zip(*legend_handles.items(), strict=True)
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
