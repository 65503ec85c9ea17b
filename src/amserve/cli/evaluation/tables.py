"""The tables of `amserve evaluate`."""

from collections.abc import Iterable
from decimal import Decimal

import click

from amserve.cli.evaluation.experiments import Report, TrialResult, select_largest_trials
from amserve.cli.output import escape_unprintable, format_count, print_table

_COST_HEADERS = ("µs to learn", "µs to recall", "MB")


def print_report(report: Report) -> None:
    """Print one table for each experiment in `report` to standard output."""
    click.echo(escape_unprintable(f"{report.source}: key_dim={report.key_dim}"))
    if report.correction:
        _print_correction(report)
    if report.generalisation:
        _print_generalisation(report)


def _print_correction(report: Report) -> None:
    levels, rows = [f"{level:g}" for level in report.noise], []
    for result in report.correction:
        metrics: list[object] = [None] * (len(levels) + 1)
        if not result.failure:
            metrics = [_round_decimal(100 * accuracy, 1) for accuracy in result.right]
            metrics.append(_round_decimal(result.error[report.median_noise_index], 2))
        rows.append([result.rows, result.name, result.how, *metrics, *_format_costs(result)])
    click.echo("\nError correction: % of cues recalled correctly at each noise level")
    error_header = f"error at {levels[report.median_noise_index]}"
    print_table(["entries", "kind", "by", *levels, error_header, *_COST_HEADERS], rows)
    _print_failures(report.correction)


def _print_generalisation(report: Report) -> None:
    results, rows = select_largest_trials(report.generalisation), []
    has_labels = report.target == "labels"
    for result in results:
        metrics = [
            _round_decimal(100 * metric, 1) if has_labels and metric is not None else metric
            for metric in (result.error, result.margin)
        ]
        rows.append([result.name, result.how, *metrics, *_format_costs(result)])
    click.echo(f"\nGeneralisation: {results[0].rows:,} training rows, {report.held_out:,} held out")
    error_header = "error, %" if has_labels else "RMS error"
    print_table(["kind", "by", error_header, "±", *_COST_HEADERS], rows)
    _print_failures(results)


def _round_decimal(number: float, digits: int) -> Decimal:
    """Return a number that prints with exactly `digits` decimals."""
    return Decimal(f"{number:.{digits}f}")


def _format_costs(result: TrialResult) -> list[object]:
    costs = (result.learn_micros, result.recall_micros, result.bytes and result.bytes / 1e6)
    return [None if cost is None else _round_decimal(cost, 2) for cost in costs]


def _print_failures(results: Iterable[TrialResult]) -> None:
    for result in results:
        if result.failure or result.refused:
            reason = result.failure or f"{format_count(result.refused, 'key')} raised KeyTooClose"
            click.echo(escape_unprintable(f"{result.name}, {result.rows:,} rows: {reason}"))
