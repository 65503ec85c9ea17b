"""Counts the rows that a command has applied, so that any error can report them."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self

from amserve.api import errors
from amserve.cli.datafiles.batches import Batch
from amserve.cli.output import format_count

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def locate_errors(batch: Batch) -> Iterator[None]:
    """Name the file and line, instead of the row index within `batch`, in an API error."""
    try:
        yield
    except errors.AmserveError as error:
        if error.row is not None:
            error.args = (f"{batch.source_name}: {error.format_message(batch.describe_row)}",)
        raise


class ProgressCounter:
    """A context manager that adds a note of the applied rows to any exception.

    The first SIGINT or SIGTERM waits for the write in flight, so that the count is exact.
    `participle` is the verb of the note, such as "stored". `resume_after` is the number of input
    rows to skip, or None if the command has no such option.
    """

    def __init__(self, participle: str, resume_after: int | None) -> None:
        self.applied_count = 0
        self._participle, self._resume_after = participle, resume_after
        self._last_batch: Batch | None = None
        self._in_flight_count = 0
        self._is_stopping = False
        self._is_prefix = True  # whether no row after `_last_batch` can have been applied

    def skip_applied_rows(self, batches: Iterable[Batch], max_rows: int | None) -> Iterator[Batch]:
        """Yield the rows after `resume_after`, at most `max_rows` per batch."""
        for batch in batches:
            start = batch.fields["row_indices"].searchsorted(self._resume_after or 0)
            yield from batch[start:].split_rows(max_rows or len(batch))

    @contextmanager
    def track_write(self, batch: Batch) -> Iterator[None]:
        """Count `batch` as applied if the body succeeds."""
        self._in_flight_count = len(batch)
        try:
            with locate_errors(batch):
                yield
        except errors.AmserveError as error:
            is_unknown = isinstance(error, errors.Unavailable | errors.OutcomeUnknown)
            if isinstance(error, errors.Overloaded) or not (
                is_unknown or error.reason == "INTERNAL"
            ):
                self._in_flight_count = 0
            raise
        self.applied_count += len(batch)
        self._last_batch, self._in_flight_count = batch.resume_point or batch, 0
        self._is_prefix = not batch.resume_point
        if self._is_stopping:
            raise KeyboardInterrupt

    def _handle_signal(self, *_: object) -> None:
        if self._is_stopping or not self._in_flight_count:
            raise KeyboardInterrupt
        self._is_stopping = True

    def __enter__(self) -> Self:
        self._previous_handlers = {s: signal.signal(s, self._handle_signal) for s in _STOP_SIGNALS}
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)
        if error is None:
            return
        if batch := self._last_batch:
            rows = format_count(self.applied_count, "row was", "rows were")
            location = f"{batch.describe_row(-1)} of {batch.source_name}"
            extent = "up to" if self._is_prefix else "including all up to"
            error.add_note(f"{rows} {self._participle}, {extent} {location}.")
        if self._in_flight_count:
            rows = format_count(self._in_flight_count, "row")
            error.add_note(
                f"The request with the {'next' if batch else 'first'} {rows} got no response: "
                f"either all or none were {self._participle}."
            )
        elif not batch:
            error.add_note(f"Nothing was {self._participle}.")
        elif self._resume_after is not None:
            next_row = batch.fields["row_indices"][-1] + 1
            error.add_note(f"To continue from there, add --resume-after {next_row}.")
