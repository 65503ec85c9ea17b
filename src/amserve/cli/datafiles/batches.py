"""Converts the rows of a table to the arguments of `store`, `train` and `recall`."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from amserve.api.limits import MAX_IDENTIFIER_LENGTH, MAX_MAGNITUDE
from amserve.cli.datafiles import cells
from amserve.cli.datafiles.columns import ColumnSelection, ColumnSpec
from amserve.cli.datafiles.metadata import read_metadata
from amserve.cli.datafiles.source import MAX_PIPE_DELAY_SECONDS
from amserve.cli.datafiles.table import Block, Table
from amserve.cli.datafiles.tabular import read_tabular_keys

# Large enough for efficient matrix products, and to amortize one fsync of the log.
BATCH_BYTES = 16 << 20
BATCH_ROWS = 1 << 16
_WORKER_COUNT = 2  # parses faster than a channel applies rows
_MIN_TTL_SECONDS = 1e-6  # for a row that has expired; a ttl must be positive


@dataclass
class Batch:
    source_name: str
    position_unit: str
    # "positions" and "row_indices" locate each row in the input. The others are those present of
    # keys, values, weights, ids, labels, payloads, scopes, metadata, ttl and expires_at.
    fields: dict[str, Any]
    # Set by `group_by_scope`: the last input row that no later group precedes.
    resume_point: Batch | None = None

    def __len__(self) -> int:
        return len(self.fields["positions"])

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, fields={name: column[rows] for name, column in self.fields.items()})

    def describe_row(self, row: int) -> str:
        return f"{self.position_unit} {self.fields['positions'][row]}"

    def split_rows(self, row_count: int) -> Iterator[Self]:
        return (self[start : start + row_count] for start in range(0, len(self), row_count))

    def split_runs(self, group_keys: Iterable[Any]) -> Iterator[tuple[Any, Self]]:
        """Yield each run of consecutive rows with an equal group key, after that key."""
        stop = 0
        for group_key, run in groupby(group_keys):
            yield group_key, self[stop : (stop := stop + len(list(run)))]

    def split_by_scope(self, default_scope: Any) -> Iterable[tuple[Any, Self]]:
        scopes = self.fields.get("scopes")
        return [(default_scope, self)] if scopes is None else self.split_runs(scopes)

    def group_by_scope(self, default_scope: Any) -> Iterator[tuple[Any, Self]]:
        """Yield each scope with all its rows, so that interleaved scopes need few requests."""
        rows_by_scope = defaultdict[Any, list[int]](list)
        for row, scope in enumerate(self.fields.get("scopes", ())):
            rows_by_scope[scope].append(row)
        if len(rows_by_scope) < 2:
            yield next(iter(rows_by_scope), default_scope), self
            return
        stops = [*(rows[0] for rows in rows_by_scope.values()), len(self)][1:]
        for (scope, rows), stop in zip(rows_by_scope.items(), stops, strict=True):
            yield (
                scope,
                replace(
                    self, fields=select_rows(self.fields, rows), resume_point=self[stop - 1 : stop]
                ),
            )

    def compute_ttl(self, ttl_option: float | None) -> Any:
        """Return `ttl_option` if set, else the earlier of each row's ttl and expires_at."""
        if ttl_option is not None or not self.fields.keys() & {"ttl", "expires_at"}:
            return ttl_option
        remaining = self.fields.get("expires_at", np.inf) - time.time()
        return np.minimum(self.fields.get("ttl", np.inf), np.maximum(remaining, _MIN_TTL_SECONDS))


def select_rows(columns: Mapping[str, Any], rows: list[int]) -> dict[str, Any]:
    """Return `rows` of each column, which is a list or an array."""
    return {
        name: [column[row] for row in rows] if isinstance(column, list) else column[rows]
        for name, column in columns.items()
    }


def concatenate_columns(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the lists or arrays of the same name."""
    columns = dict(parts[0])
    for name in columns if len(parts) > 1 else ():
        items = [part[name] for part in parts]
        columns[name] = list(chain(*items)) if isinstance(items[0], list) else np.concatenate(items)
    return columns


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    return replace(batches[0], fields=concatenate_columns([batch.fields for batch in batches]))


def read_batches(table: Table, spec: ColumnSpec, selection: ColumnSelection) -> Iterator[Batch]:
    """Yield batches of about BATCH_BYTES, and from a pipe also whenever it is idle or slow."""
    pending: list[Batch] = []
    row_count = byte_count = 0
    deadline = 0.0
    for batch in _read_valid_rows(table, spec, selection):
        if batch:
            deadline = deadline if pending else time.monotonic() + MAX_PIPE_DELAY_SECONDS
            pending.append(batch)
            row_count += len(batch)
            byte_count += sum(getattr(column, "nbytes", 0) for column in batch.fields.values())
            byte_count += sum(map(len, filter(None, batch.fields.get("payloads", ()))))
            byte_count += len(msgspec.json.encode(batch.fields.get("metadata")))
        # One large block is not worth the copy that concatenation makes.
        max_bytes = BATCH_BYTES // 2 if len(pending) == 1 else BATCH_BYTES
        is_full = row_count >= BATCH_ROWS or byte_count >= max_bytes
        is_due = table.source.is_pipe and time.monotonic() > deadline
        if pending and (is_full or is_due or table.source.is_idle()):
            yield concatenate_batches(pending)
            pending, row_count, byte_count = [], 0, 0
    if pending:
        yield concatenate_batches(pending)


def _read_valid_rows(table: Table, spec: ColumnSpec, selection: ColumnSelection) -> Iterator[Batch]:
    numeric_columns: set[int] = set()
    for role, dim in selection.dims.items():
        numeric_columns.update(selection.columns[role] * (len(selection.columns[role]) == dim))
    text_columns = (columns for r, columns in selection.columns.items() if r not in selection.dims)
    categorical = [
        c for i, c in enumerate(selection.columns.get("key", ())) if i in spec.categorical
    ]
    table.numeric_columns = numeric_columns.difference(*text_columns, categorical)
    convert = partial(_convert_block, table, spec, selection)
    last_block, file_scope = None, None if table.is_export else spec.scope
    with ThreadPoolExecutor(_WORKER_COUNT) as pool:
        # Reading ahead on a pipe would delay rows that have already arrived.
        map_blocks: Any = map if table.source.is_pipe else partial(pool.map, buffersize=3)
        for block, fields in map_blocks(convert, table.read_blocks()):
            table.record_errors(block)
            positions, bad_positions = fields["positions"], list(block.errors)
            last_block = block if len(positions) else last_block
            all_positions = np.union1d(positions, bad_positions) if bad_positions else positions
            fields["row_indices"] = table.row_count + all_positions.searchsorted(positions)
            table.row_count += len(all_positions)
            if bad_positions:
                is_valid = ~np.isin(positions, bad_positions)
                fields = select_rows(fields, np.flatnonzero(is_valid).tolist())
            # --scope may copy an export of one scope to another, but never merges scopes.
            for row, scope in enumerate(fields.pop("scopes", ()) if spec.scope is not None else ()):
                scope = spec.scope if scope is None else scope
                if scope != (file_scope := scope if file_scope is None else file_scope):
                    message = f"the scope {scope!r} conflicts with --scope; omit it or pass "
                    location = fields["positions"][row], selection.columns["scope"]
                    raise table.create_error(message + "--ignore scope", *location)
            yield Batch(table.source.name, table.position_unit, fields)
    if last_block:
        table.check_end(last_block)


def _convert_block(
    table: Table, spec: ColumnSpec, selection: ColumnSelection, task: Block | Callable[[], Block]
) -> tuple[Block, dict[str, Any]]:
    """Return the block and its fields. A bad row gets placeholders and an entry in `errors`."""
    block = task if isinstance(task, Block) else task()
    fields: dict[str, Any] = {"positions": np.asarray(block.positions, np.int64)}
    if not len(block.positions):
        return block, fields
    for column in selection.unsupported:
        if not all(map(cells.is_empty, block.get_cells(column))):
            message = f"this kind of channel cannot store {table.describe_columns([column])}"
            raise table.create_error(f"{message}; use the kind sparse, or exclude it with --ignore")
    for role, columns in selection.columns.items():
        if role in selection.dims:
            is_store = "payload" in spec.roles
            is_optional = role == "value" and table.is_export and is_store
            dim = selection.dims[role]
            if role == "key" and (spec.categorical or spec.allows_missing):
                vectors = read_tabular_keys(
                    table, block, columns, dim, spec.categorical, spec.allows_missing
                )
            else:
                vectors = _read_vectors(block, columns, dim, table, is_optional)
            # `store` needs the file's precision, to reject what float32 would merge or change.
            fields[f"{role}s"] = np.ascontiguousarray(vectors, None if is_store else np.float32)
        elif role in ("ttl", "expires_at"):
            to_seconds = partial(cells.to_seconds, decimal=table.decimal)
            fields[role] = np.array(block.convert_cells(columns[0], to_seconds), np.float64)
        elif role == "metadata":
            fields[role] = read_metadata(table, block, columns, spec.selectors.get(role, ""))
        elif role != "payload_base64":
            fields[f"{role}s"] = items = _read_items(table, block, columns[0], role, spec)
            for row, item in enumerate(items * (role in spec.required_roles and None in items)):
                if item is None:
                    block.reject_row(row, columns, f"the {role} is missing")
    if "weights" in fields:
        fields["weights"] = fields["weights"][:, 0]
        for row in np.flatnonzero(fields["weights"] < 0).tolist():
            block.reject_row(row, selection.columns["weight"], "a weight must not be negative")
    for column in selection.columns.get("payload_base64", ()):
        decoded = block.convert_cells(column, cells.decode_base64)
        pairs = zip(fields.get("payloads", decoded), decoded, strict=True)
        fields["payloads"] = [text or binary or text for text, binary in pairs]
    return block, fields


def _read_vectors(
    block: Block, columns: list[int], dim: int, table: Table, is_optional: bool
) -> NDArray[Any]:
    """Return shape (rows, dim). With `is_optional`, an empty cell gives a row of NaN."""
    if (vectors := block.get_matrix(columns, dim)) is None:
        vectors = np.full((len(block.positions), dim), np.nan)
    if -MAX_MAGNITUDE <= float(vectors.min()) <= float(vectors.max()) <= MAX_MAGNITUDE:
        return vectors
    vectors = vectors.astype(np.float64)
    for row in np.flatnonzero(~(abs(vectors) <= MAX_MAGNITUDE).all(axis=1)).tolist():
        row_cells, numbers = block.get_row(row), []
        if is_optional and cells.is_empty(row_cells[columns[0]]):
            continue
        for column in columns:
            try:
                numbers += cells.parse_numbers(row_cells[column], table.decimal)
            except ValueError as error:
                block.reject_row(row, [column], error)
        if len(numbers) == dim:
            vectors[row] = numbers
        else:
            vectors[row] = 0
            block.reject_row(row, columns, f"expected {dim} numbers, got {len(numbers)}")
    return vectors


def _read_items(table: Table, block: Block, column: int, role: str, spec: ColumnSpec) -> list[Any]:
    """Return a column of ids, labels, scopes or payloads."""
    type_name, is_payload = spec.identifier_types.get(role), role == "payload"
    items = block.get_cells(column)
    is_export, json_name = table.is_export, f"{table.columns[column]}_json"
    has_json_column = is_export and json_name in table.columns
    if table.is_typed and not (type_name or is_payload or has_json_column):
        types = set(map(type, items))
        is_text = types == {str} and all(items) and max(map(len, items)) <= MAX_IDENTIFIER_LENGTH
        if is_text or types == {int}:
            return items

    def convert_typed(cell: Any) -> Any:
        if is_export and cell == "":
            return b"" if is_payload else ""
        return cells.to_payload(cell) if is_payload else cells.to_identifier(cell, role, type_name)

    def convert_text(cell: str) -> Any:
        text = cell.strip()
        if is_payload:
            return cells.to_payload(text)
        return cells.parse_identifier(text, role, type_name)

    convert = convert_typed if table.is_typed else convert_text
    if not has_json_column:
        return block.convert_cells(column, convert, items)

    def convert_pair(pair: tuple[Any, str | None]) -> Any:
        return convert_typed(msgspec.json.decode(pair[1])) if pair[1] else convert(pair[0])

    pairs = zip(items, block.get_cells(table.columns.index(json_name)), strict=True)
    return block.convert_cells(column, convert_pair, list(pairs))
