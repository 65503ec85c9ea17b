"""`amserve loadtest`."""

import signal
from pathlib import Path
from typing import Any

import click

from amserve.cli.assignments import kind_options
from amserve.cli.flags import Decorator, create_option
from amserve.cli.load_generator.plan import OPERATIONS, Plan
from amserve.cli.load_generator.report import PERCENTILES, PassCriteria, Report, build_report
from amserve.cli.output import json_option, print_json, print_note, print_table
from amserve.cli.plots import plot_option, write_figure
from amserve.cli.target import Target, server_options

_EXIT_TEST_FAILED = 9  # above the exit codes of all errors
_DEFAULT_TIMEOUT_SECONDS = 10.0
_TABLE_COLUMNS = ("calls", "calls_per_second", "rows_per_second", "errors", "wrong")


def _parse_limit(text: str) -> float:
    if not (number := float(text)) >= 0:
        raise ValueError(f"expected a non-negative number, got {text!r}")
    return number


def _parse_mix(text: str) -> dict[str, float]:
    items = (item.partition("=") for item in text.lower().split(","))
    return {operation.strip(): float(weight or 1) for operation, _, weight in items}


def _create_limit_option(name: str, text: str, unit: str = "MS", **settings: Any) -> Decorator:
    return create_option(name, text, type=_parse_limit, metavar=unit, **settings)


@click.command()
@create_option("--rate", "Calls per second in an open loop. Omit it for a closed loop.", type=float)
@create_option("--concurrency", "Closed-loop callers, or open-loop concurrent writes.", default=16)
@create_option("--processes", "Worker processes that share the rate or the callers.", default=1)
@create_option("--duration", "Seconds to measure.", default=10.0)
@create_option("--warmup", "Seconds of load before the measurement.", default=1.0)
@create_option(
    "--mix",
    f"Weights of {', '.join(OPERATIONS)}.",
    default="recall=9,store=1",
    type=_parse_mix,
    metavar="MIX",
)
@create_option("--batch", "Rows per call.", default=1)
@create_option("--kind", "Kind of the test's channel. It must support store.", default="sparse")
@create_option("--entries", "Entries to preload.  [default: 10000 if sparse, else 48]", type=int)
@create_option("--scopes", "Scopes that share the entries and the calls.", default=1)
@create_option("--key-dim", "Key length.", default=384)
@create_option("--value-dim", "Value length.", default=16)
@kind_options("density=10", "name", "kind", "key_dim", "value_dim", "exist_ok")
@_create_limit_option("--max-p50", "Fail above this median latency.")
@_create_limit_option("--max-p99", "Fail above this 99th percentile.")
@_create_limit_option("--max-p999", "Fail above this 99.9th percentile.")
@_create_limit_option("--min-throughput", "Fail below this many calls/s.", "RATE", default=0)
@_create_limit_option("--max-error-rate", "Fail above this error rate.", "FRACTION", default=0)
@plot_option
@json_option
@server_options
def loadtest(target: Target, plot: Path | None, as_json: bool, **flags: Any) -> None:
    """Load a server, verify its responses, and report throughput and latency.

    The test uses a temporary channel. A call that exceeds --timeout (default: 10 s) is an error.
    The exit code is 9 if a response was wrong or a limit was exceeded.
    """
    from amserve.cli.load_generator.runner import run_load_test

    limits = {name: flags.pop(f"max_{name.replace('.', '')}") for name in ("p50", "p99", "p99.9")}
    criteria = PassCriteria(
        max_latency_ms={name: limit for name, limit in limits.items() if limit is not None},
        min_throughput=flags.pop("min_throughput"),
        max_error_rate=flags.pop("max_error_rate"),
    )
    if flags["entries"] is None:
        flags["entries"] = 10_000 if flags["kind"] == "sparse" else 48
    plan = Plan(timeout=target.settings["timeout"] or _DEFAULT_TIMEOUT_SECONDS, **flags)
    # SIGTERM raises KeyboardInterrupt, so a container that is stopped still drops the channel.
    old_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    click.get_current_context().call_on_close(lambda: signal.signal(signal.SIGTERM, old_handler))
    report = build_report(plan, run_load_test(plan, target.address, target.settings), criteria)

    if as_json:
        print_json(report)
    else:
        _print_summaries(plan, report)
    _print_diagnostics(report)
    if plot:
        from amserve.cli.load_generator.plot import draw_report

        with write_figure(plot, 1, 3) as figure:
            figure.suptitle(_format_title(plan))
            draw_report(report, figure)
    if not report["passed"]:
        raise SystemExit(_EXIT_TEST_FAILED)


def _format_title(plan: Plan) -> str:
    loop = (
        f"Open loop at {plan.rate:,.10g}/s" if plan.rate else f"Closed loop of {plan.concurrency}"
    )
    return (
        f"{loop} for {plan.duration:g} s; {plan.kind}, {plan.entries:,} entries, "
        f"{plan.key_dim} → {plan.value_dim}, batches of {plan.batch:,}"
    )


def _print_summaries(plan: Plan, report: Report) -> None:
    header = ["call", *(column.replace("_per_second", "/s") for column in _TABLE_COLUMNS)]
    rows = [
        [name, *(summary[column] for column in _TABLE_COLUMNS), *summary["latency_ms"].values()]
        for name, summary in (report["calls"] | {"all": report["total"]}).items()
    ]
    print_table([*header, *(f"{name} ms" for name in PERCENTILES)], rows, _format_title(plan))


def _print_diagnostics(report: Report) -> None:
    for outcome, fault in report["faults"].items():
        print_note(f"{fault['count']:,} {outcome}: {fault['example']}")
    generator = report["generator"]
    usage = f"peak worker CPU {generator['cpu']:.0%}"
    if (lag_ms := generator["lateness_ms"])["p50"] is not None:
        usage += f", send lag {lag_ms['p50']:g} ms (p50) and {lag_ms['p99']:g} ms (p99)"
    if generator["kept_up"]:
        print_note(f"The generator kept up: {usage}.")
    else:
        print_note(
            f"The generator did not keep up: {usage}. The result may understate the server's "
            "capacity; use more --processes or dedicated cores."
        )
    print_note("Passed." if report["passed"] else f"Failed: {'; '.join(report['failures'])}.")
