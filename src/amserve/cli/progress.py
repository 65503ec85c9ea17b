"""Progress on standard error: a bar on a terminal, otherwise structured log lines."""

import logging
import sys
import time
from typing import TYPE_CHECKING, Self

import click

from amserve.cli.output import escape_unprintable

if TYPE_CHECKING:
    import rich.progress

# A command that finishes sooner reports nothing, so it imports neither rich nor structlog.
_BAR_DELAY_SECONDS = 0.5
_LOG_INTERVAL_SECONDS = 5.0

quiet_option = click.option("-q", "--quiet", is_flag=True, help="Suppress progress and notes.")

logger = logging.getLogger(__name__)


class Progress:
    """A context manager that reports progress, unless `quiet` is set."""

    def __init__(self, quiet: bool) -> None:
        self._quiet, self._is_terminal = quiet, sys.stderr.isatty()
        delay = _BAR_DELAY_SECONDS if self._is_terminal else _LOG_INTERVAL_SECONDS
        self._next_report_time = time.monotonic() + delay
        self._bar: rich.progress.Progress | None = None

    def update(self, step: str, count: int, fraction: float | None, unit: str = "rows") -> None:
        """Report `count` units of `step`. `fraction` is its completed part, or None if unknown."""
        if self._quiet or (now := time.monotonic()) < self._next_report_time:
            return
        if self._is_terminal:
            self._draw_bar(step, f"{count:,} {unit}", fraction)
            return
        from amserve.cli.logs import configure_logs

        configure_logs("text", "info")
        self._next_report_time = now + _LOG_INTERVAL_SECONDS
        percent = {} if fraction is None else {"percent": round(100 * fraction)}
        logger.info(step, extra={unit: count, **percent})

    def _draw_bar(self, step: str, count: str, fraction: float | None) -> None:
        from rich import console, progress

        if self._bar is None:
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TextColumn("{task.fields[count]}"),
                progress.TimeElapsedColumn(),
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._bar.add_task("", total=None, count="")
            self._bar.start()
        (task_id,) = self._bar.task_ids
        # rich stops the timer of a task that reaches its total, but another step may follow.
        total = None if fraction is None else 1.001
        description, completed = escape_unprintable(step), fraction or 0
        self._bar.update(
            task_id, description=description, total=total, completed=completed, count=count
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
