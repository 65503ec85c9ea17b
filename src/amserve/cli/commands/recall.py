"""`amserve recall`."""

import csv
from collections.abc import Sequence
from itertools import chain
from typing import Any

import click
import numpy as np

from amserve import Recall
from amserve.api.limits import MAX_K
from amserve.api.messages import Identifier
from amserve.cli.assignments import kind_options
from amserve.cli.datafiles.batches import BATCH_BYTES, Batch, concatenate_columns, select_rows
from amserve.cli.datafiles.cells import parse_numbers
from amserve.cli.datafiles.columns import ColumnSpec
from amserve.cli.datafiles.tabular import convert_cell
from amserve.cli.datafiles.writers import Columns
from amserve.cli.flags import where_option
from amserve.cli.identifiers import create_scope_checker, scope_options
from amserve.cli.progress import Progress
from amserve.cli.progress_counter import locate_errors
from amserve.cli.row_input import RowReader, get_entry_roles, get_input_paths, reader_options
from amserve.cli.row_output import Output, build_payload_columns, output_options
from amserve.cli.target import Target, target_options

_RESULT_BYTES = 1000  # the approximate size of one result's Python objects, excluding its value


def _parse_cue(text: str, spec: ColumnSpec) -> list[float]:
    try:
        if spec.categorical or spec.allows_missing:
            return [
                convert_cell(cell, index in spec.categorical, spec.allows_missing, ".")
                for index, cell in enumerate(next(csv.reader([text]), ()))
            ]
        is_closed = text.strip().endswith((")", "}"))
        return parse_numbers(text if is_closed else f"[{text.strip('[] ')}]")
    except (ValueError, csv.Error) as error:
        raise click.BadParameter(str(error), param_hint="'--cue'") from None


@click.command()
@click.argument("channel")
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("--cue", "cues", multiple=True, metavar="1,2,3", help="A cue. Repeatable.")
@click.option("-k", "--k", type=click.IntRange(1, MAX_K), metavar="K", help="Return the top K.")
@click.option(
    "--min-score",
    type=click.FloatRange(-1, 1),
    metavar="SCORE",
    help="A lower score is a miss; -1 always answers.  [default: the channel's]",
)
@scope_options
@where_option
@click.option(
    "--max-staleness",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="Let a learner answer from a model this old rather than wait for a refit.",
)
@kind_options("passes=4", "cues", "k", "min_score", "scope", "where", "max_staleness")
@reader_options("key", "id")
@output_options
@target_options
def recall(
    channel: str,
    files: Sequence[str],
    cues: Sequence[str],
    k: int | None,
    options: dict[str, Any],
    reader: RowReader,
    output: Output,
    target: Target,
    min_score: float | None,
    scope: Identifier | None,
    where: dict[str, Any] | None,
    max_staleness: float | None,
) -> None:
    """Recall the cues in the files, or on standard input.

    The id column of the cues, if there is one, is printed as cue_id.
    """
    if cues and files:
        raise click.UsageError("give files or --cue, not both")
    options |= {"where": where, "max_staleness": max_staleness}
    paths = [] if cues else get_input_paths(files)
    with (
        target.open() as db,
        output.open_writer() as write_batch,
        Progress(reader.quiet or output.is_terminal) as progress,
    ):
        memory = db[channel]
        spec = reader.create_spec(("key", "id"), [], info := memory.info(), scope)
        has_metadata = "metadata" in get_entry_roles(info["kind"])
        batches = reader.stream_batches(paths, spec, progress, "recalling")
        if cues:
            indices, keys = np.arange(len(cues)), [_parse_cue(cue, spec) for cue in cues]
            fields = {"positions": indices + 1, "row_indices": indices, "keys": keys}
            batches = Batch("--cue", "cue", fields).split_rows(1)
        max_rows = BATCH_BYTES // ((k or 1) * (4 * (spec.value_dim or 0) + _RESULT_BYTES)) + 1
        result, check_scope = None, create_scope_checker(memory, reader.print_note)
        for page in chain.from_iterable(batch.split_rows(max_rows) for batch in batches):
            parts = []
            for group_scope, group in page.group_by_scope(scope):
                check_scope(group_scope)
                with locate_errors(group):
                    result = memory.recall(
                        group.fields["keys"], k, min_score, scope=group_scope, **options
                    )
                parts.append(_build_result_columns(result, group.fields, k, has_metadata))
            columns = concatenate_columns(parts)
            if len(parts) > 1:
                columns = select_rows(columns, columns["row"].argsort(stable=True).tolist())
            write_batch(columns)
        if result is None:  # write the header alone
            write_batch(
                _build_result_columns(
                    memory.recall([], k), {"row_indices": np.arange(0)}, k, has_metadata
                )
            )


def _build_result_columns(
    result: Recall, cue_fields: Columns, k: int | None, has_metadata: bool
) -> Columns:
    """Return one row per result, which is `k` rows per cue."""

    def flatten(column: list[Any]) -> list[Any]:
        return column if k is None else list(chain.from_iterable(column))

    columns = {"row": cue_fields["row_indices"].repeat(k or 1)}
    if "ids" in cue_fields:
        columns["cue_id"] = [cue_id for cue_id in cue_fields["ids"] for _ in range(k or 1)]
    if k is not None:
        columns["rank"] = np.tile(np.arange(1, k + 1), len(cue_fields["row_indices"]))
    columns |= {
        "found": result.found.ravel(),
        "score": result.scores.ravel(),
        "id": flatten(result.ids),
        "label": flatten(result.labels),
        **build_payload_columns(flatten(result.payloads)),
    }
    if result.values is not None:
        columns["value"] = result.values.reshape(-1, result.values.shape[-1])
    if has_metadata:
        columns["metadata"] = flatten(result.metadata)
    if result.probabilities is not None:
        columns["probability"] = result.probabilities.ravel()
    return columns
