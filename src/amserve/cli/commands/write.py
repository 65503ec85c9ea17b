"""`amserve store` and `amserve train`."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import click
import numpy as np

from amserve import Channel
from amserve.api.errors import InvalidArgument
from amserve.api.messages import Identifier
from amserve.cli.datafiles.batches import Batch
from amserve.cli.datafiles.writers import Columns
from amserve.cli.flags import Command, apply_options
from amserve.cli.identifiers import create_scope_checker, scope_options
from amserve.cli.output import escape_unprintable, format_cell, format_count, print_json, print_note
from amserve.cli.progress import Progress
from amserve.cli.progress_counter import ProgressCounter, locate_errors
from amserve.cli.row_input import RowReader, get_input_paths, reader_options
from amserve.cli.row_output import Output, output_options
from amserve.cli.target import Target, target_options

_ARGUMENT_NAMES = ("keys", "values", "labels", "ids", "payloads", "metadata", "weights")


def _write_options(command: Command) -> Command:
    options = [
        click.argument("channel"),
        click.argument("files", nargs=-1, metavar="[FILE]..."),
        click.option(
            "--batch-rows",
            type=click.IntRange(1),
            metavar="N",
            help="Maximum rows per request; each request is atomic.  [default: about 16 MB]",
        ),
        click.option(
            "--resume-after",
            type=click.IntRange(0),
            default=0,
            metavar="N",
            help="Skip the first N rows, which an earlier run applied.",
        ),
    ]
    return apply_options(command, options)


@click.command()
@_write_options
@click.option(
    "--ttl",
    type=float,
    metavar="SECONDS",
    help="Time to live of the entries.  [default: the column named ttl or expires_at]",
)
@scope_options
@click.option("--print-ids", is_flag=True, help="Print each row's id, as --output saves them.")
@reader_options("key", "value", "label", "id", "payload", "metadata")
@output_options
@target_options
def store(
    channel: str,
    files: Sequence[str],
    batch_rows: int | None,
    resume_after: int,
    print_ids: bool,
    reader: RowReader,
    output: Output,
    target: Target,
    ttl: float | None,
    scope: Identifier | None,
) -> None:
    """Store each row of the files, or of standard input, as an entry.

    Files are validated completely before a row is stored. Rows from a pipe are stored as they
    arrive.
    """
    start_time, paths = time.perf_counter(), get_input_paths(files)
    has_rows = print_ids or output.path is not None
    roles = ("key", "value", "label", "id", "payload", "payload_base64")
    with target.open() as db:
        memory = db[channel]
        spec = reader.create_spec(roles, ["id"], memory.info(), scope)
        with (
            ProgressCounter("stored", resume_after) as counter,
            output.open_writer() as write_batch,
            Progress(reader.quiet or (has_rows and output.is_terminal)) as progress,
        ):
            batches = reader.read_validated_batches(paths, spec, progress, "storing")
            batches = _split_by_value_presence(counter.skip_applied_rows(batches, batch_rows))
            create_scope_checker(memory)(scope)
            split = Batch.split_by_scope if has_rows else Batch.group_by_scope  # ids print in order
            for batch_scope, batch in (part for b in batches for part in split(b, scope)):
                with counter.track_write(batch):
                    arguments = _get_arguments(batch)
                    ids = memory.store(**arguments, ttl=batch.compute_ttl(ttl), scope=batch_scope)
                if has_rows:
                    write_batch({"row": batch.fields["row_indices"], "id": ids})
        entry_count = memory.info()["entries"] if scope is None else memory.count(scope=scope)
    entries = format_count(entry_count, "entry", "entries")
    text = f"Stored {format_count(counter.applied_count, 'row')}; {entries} in all."
    fields = {"channel": channel, "rows": counter.applied_count, "entries": entry_count}
    _print_summary(text, fields, start_time, output, has_rows, reader)


@click.command()
@_write_options
@click.option(
    "--predict",
    is_flag=True,
    help="Predict each row before training on it, and print the prediction and the running score. "
    "With --batch-rows N, predict N rows and then train on them.",
)
@reader_options("key", "value", "label", "weight")
@output_options
@target_options
def train(
    channel: str,
    files: Sequence[str],
    batch_rows: int | None,
    resume_after: int,
    predict: bool,
    reader: RowReader,
    output: Output,
    target: Target,
) -> None:
    """Train on the rows of the files, or of standard input.

    Files are validated completely before a row is applied. Rows from a pipe are applied as they
    arrive.
    """
    if not predict and (output.path or output.format == "csv"):
        raise click.UsageError("--output and --csv require --predict")
    start_time, paths, scorer = time.perf_counter(), get_input_paths(files), _PrequentialScorer()
    with target.open() as db:
        memory = db[channel]
        spec = reader.create_spec(("key", "value", "label", "weight"), ["label"], memory.info())
        with (
            ProgressCounter("learnt", resume_after) as counter,
            output.open_writer() if predict else nullcontext() as write_batch,
            Progress(reader.quiet or (predict and output.is_terminal)) as progress,
        ):
            batches = reader.read_validated_batches(paths, spec, progress, "training")
            for batch in counter.skip_applied_rows(batches, batch_rows or (1 if predict else None)):
                _drop_unused_target(batch, spec.value_dim, reader)
                predictions = scorer.predict_batch(memory, batch) if write_batch else {}
                with counter.track_write(batch):
                    memory.train(**_get_arguments(batch))
                if write_batch:
                    write_batch({"row": batch.fields["row_indices"], **predictions})
    text = f"Learnt {format_count(counter.applied_count, 'row')}."
    for name, score in scorer.scores.items():
        text += f" Predicted before learning: {name} {format_cell(score)}."
    fields = {"channel": channel, "rows": counter.applied_count, **scorer.scores}
    _print_summary(text, fields, start_time, output, predict, reader)


def _get_arguments(batch: Batch) -> dict[str, Any]:
    return {name: batch.fields[name] for name in _ARGUMENT_NAMES if name in batch.fields}


def _split_by_value_presence(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Separate an export's entries without a value (NaN), since `store` takes all or none."""
    for batch in batches:
        if "values" not in batch.fields:
            yield batch
            continue
        for is_missing, run in batch.split_runs(np.isnan(batch.fields["values"][:, 0]).tolist()):
            if is_missing:
                del run.fields["values"]
            yield run


def _drop_unused_target(batch: Batch, value_dim: int | None, reader: RowReader) -> None:
    """Keep values or labels: a file may have both, but a channel trains on one."""
    selected_roles = reader.selectors.keys() & {"value", "label"}
    if {"values", "labels"} <= batch.fields.keys() and len(selected_roles) < 2:
        uses_values = "value" in selected_roles if selected_roles else value_dim
        del batch.fields["labels" if uses_values else "values"]


class _PrequentialScorer:
    """The running accuracy or RMS error of predictions made before training on each row.

    A missing prediction counts as a wrong label, or as a value of zero.
    """

    def __init__(self) -> None:
        self.scores: dict[str, float] = {}
        self._row_count, self._total = 0, 0.0

    def predict_batch(self, memory: Channel, batch: Batch) -> Columns:
        with locate_errors(batch):
            result = memory.recall(batch.fields["keys"], min_score=-1)
        if "labels" in batch.fields:
            actual = batch.fields["labels"]
            is_correct = [a == b for a, b in zip(actual, result.labels, strict=True)]
            accuracy = self._update_mean(np.array(is_correct))
            self.scores = {"accuracy": float(accuracy[-1])}
            return {"actual": actual, "label": result.labels, "accuracy": accuracy}
        actual = batch.fields.get("values", batch.fields["keys"])
        if result.values is None or result.values.shape != actual.shape:
            option = "--label" if result.values is None else "--value"
            raise InvalidArgument(f"there is no target to predict; name a column with {option}")
        residuals = np.nan_to_num(result.values).astype(np.float64) - actual
        rms_error = np.sqrt(self._update_mean(np.square(residuals).mean(axis=1)))
        self.scores = {"rms_error": float(rms_error[-1])}
        return {"actual": actual, "value": result.values, "rms_error": rms_error}

    def _update_mean(self, terms: np.typing.NDArray[Any]) -> Any:
        """Add one term per row, and return the running mean after each."""
        totals = self._total + terms.cumsum()
        row_counts = self._row_count + np.arange(1, len(terms) + 1)
        self._total, self._row_count = totals[-1], row_counts[-1]
        return totals / row_counts


def _print_summary(
    text: str,
    fields: dict[str, Any],
    start_time: float,
    output: Output,
    has_rows: bool,
    reader: RowReader,
) -> None:
    """Print to standard output, or to standard error if the rows went to standard output."""
    if has_rows and output.path is None:
        if not reader.quiet:
            print_note(text)
    elif output.as_json:
        seconds = round(time.perf_counter() - start_time, 3)
        print_json({**fields, "skipped": reader.skipped_count, "seconds": seconds})
    else:
        click.echo(escape_unprintable(text))
