"""Run the benchmark groups whose names match, and print one table per group."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import click

from amserve.memories import KINDS, get_memory_type
from benchmarks.everything import disk, processes, remote, scaling, threads, verbs
from benchmarks.everything.measure import Measurement, RunConfig
from benchmarks.everything.workloads import WORKLOADS
from benchmarks.timing import print_table

# The scale of a normal run and of --quick, and how long each repeats a job.
_FULL, _QUICK = RunConfig(scale=1, min_seconds=0.05), RunConfig(scale=0.002, min_seconds=0)


class Group(NamedTuple):
    """A benchmark function, and the input scales at which it runs."""

    measure: Callable[[RunConfig], Iterable[Measurement]]
    scales: tuple[int, ...] = (1, 10)


def _build_groups(
    prefix: str,
    measure: Callable[..., Iterable[Measurement]],
    scales: tuple[int, ...] = (1, 10),
    names: Iterable[str] = WORKLOADS,
) -> dict[str, Group]:
    return {f"{prefix}/{n}": Group(partial(measure, WORKLOADS[n]), scales) for n in names}


GROUPS = {
    **_build_groups("verbs", verbs.measure_verbs),
    "scaling/cache": Group(scaling.measure_eviction),
    "scaling/expiry": Group(scaling.measure_expiry),
    "scaling/scopes": Group(scaling.measure_scopes),
    "scaling/filters": Group(scaling.measure_filters),
    **_build_groups(
        "scaling/labels", scaling.measure_labels, names=["elm-labels", "chain", "switchnet"]
    ),
    "scaling/channels": Group(scaling.measure_channels),
    **_build_groups("disk/files", disk.measure_snapshots),
    **_build_groups("disk/log", disk.measure_log),
    **_build_groups("disk/bulk", disk.measure_bulk_store, names=["sparse", "chain", "total"]),
    **_build_groups("remote", remote.measure_clients, (1,)),
    "threads/two": Group(threads.measure_two_threads, (10,)),
    "threads/processes": Group(threads.measure_two_processes, (3,)),
    "start": Group(processes.measure_startup, (1,)),
    **_build_groups("commands", processes.measure_commands, (1,)),
}


def report_group(name: str, group: Group, config: RunConfig) -> None:
    """Run `group` at each of its scales times `config.scale`, and print its table."""
    runs = [list(group.measure(config._replace(scale=s * config.scale))) for s in group.scales]
    header = ["Job", *(f"×{scale}, µs" for scale in group.scales)]
    header += ["Growth"] * (len(runs) - 1) + ["Baseline, µs", "Over baseline", "Baseline"]
    rows = []
    for results in zip(*runs, strict=True):
        first, last = results[0], results[-1]
        row: list[object] = [last.job, *(result.seconds * 1e6 for result in results)]
        row += [last.seconds / first.seconds] * (len(runs) - 1)
        if baseline_seconds := last.baseline_seconds:
            row += [baseline_seconds * 1e6, last.seconds / baseline_seconds, last.baseline]
        rows.append(row)
    print_table(name, header, rows)


@click.command(epilog=f"Groups: {', '.join(GROUPS)}")
@click.argument("patterns", nargs=-1)
@click.option("--quick", is_flag=True, help="Use tiny inputs, as a smoke test.")
def main(patterns: tuple[str, ...], quick: bool) -> None:
    """Time the groups whose names match one of the regular expressions PATTERNS (default: all)."""
    selected = [name for name in GROUPS if any(re.search(p, name) for p in patterns or [""])]
    if not selected:
        raise click.UsageError(f"no group matches {' or '.join(patterns)}; --help lists the groups")
    for kind in KINDS:
        get_memory_type(kind)  # keeps lazy imports out of the measurements
    for name in selected:
        report_group(name, GROUPS[name], _QUICK if quick else _FULL)


if __name__ == "__main__":
    main()
