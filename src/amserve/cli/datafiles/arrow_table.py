"""Readers built on pyarrow: Parquet, Arrow IPC and chunks of CSV. Imported only on demand."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import batched, chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from amserve.cli.datafiles.batches import BATCH_BYTES, BATCH_ROWS
from amserve.cli.datafiles.source import Source
from amserve.cli.datafiles.table import Block, ReadOptions, Table
from amserve.cli.datafiles.tabular import MISSING_TEXTS

# pyarrow holds up to 3 MB of pages and dictionary for each Parquet column that it is reading.
_MAX_OPEN_COLUMNS = 64
MIN_STAGED_BYTES = 1 << 28  # staging doubles the time, so a smaller row group is read directly


class ArrowBlock(Block):
    def __init__(self, positions: NDArray[Any], batch: pa.RecordBatch) -> None:
        super().__init__(positions)
        self._batch = batch

    def get_cells(self, column: int) -> list[Any]:
        return _to_cells(self._batch.column(column))

    def get_row(self, row: int) -> list[Any]:
        return [_to_cells(column[row : row + 1])[0] for column in self._batch.columns]

    def get_matrix(self, columns: Sequence[int], dim: int) -> NDArray[Any] | None:
        batch, array = self._batch.select(columns), self._batch.column(columns[0])
        array = getattr(array, "storage", array)  # of a tensor extension type
        is_list = isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
        if is_list and len(columns) == 1 and not array.null_count:
            lengths = np.diff(array.offsets) if hasattr(array, "offsets") else array.type.list_size
            if np.all(lengths == dim):
                batch = pa.record_batch([array.flatten()], ["items"])
        with suppress(pa.ArrowException):
            if batch.num_rows * batch.num_columns == len(array) * dim:
                # NumPy transposes faster than pyarrow.
                tensor = batch.to_tensor(null_to_nan=True, row_major=False)
                return np.asarray(tensor).reshape(-1, dim)
        return super().get_matrix(columns, dim)


class ArrowTable(Table):
    """A Parquet file, or Arrow IPC in the file (Feather) or the streaming format."""

    position_unit = "row"

    def __init__(self, source: Source, options: ReadOptions, is_parquet: bool) -> None:
        super().__init__(source, options)
        if is_parquet:
            from pyarrow.parquet import ParquetFile

            file = source.make_seekable(source.file)
            file = file.name if isinstance(file.name, str) else file  # a path bypasses the GIL
            # Without these options, pyarrow holds whole row groups in memory.
            reader = ParquetFile(file, pre_buffer=False, buffer_size=1 << 16)
            self._batches = _read_row_groups(reader)
        elif source.file.peek().startswith(b"ARROW1"):
            reader = pa.ipc.open_file(source.make_seekable(source.file))
            self._batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = self._batches = pa.ipc.open_stream(source.file)
        self.columns = (reader.schema_arrow if is_parquet else reader.schema).names

    def _parse_blocks(self) -> Iterator[Block]:
        stop = 0
        for batch in self._batches:
            batch.validate(full=True)  # pyarrow trusts the offsets in IPC buffers
            step = _get_block_rows(batch.get_total_buffer_size() / max(len(batch), 1))
            for start in range(0, len(batch), step):
                part = batch.slice(start, step)
                yield ArrowBlock(np.arange(stop, stop := stop + len(part)), part)


def _to_cells(array: pa.Array) -> list[Any]:
    try:
        return list(array.to_pylist())
    except ValueError, OverflowError:  # datetime has no nanoseconds, and ends in the year 9999
        return list(array.cast(pa.string()).to_pylist())


def _read_row_groups(reader: Any) -> Iterator[pa.RecordBatch]:
    """Yield the rows of a ParquetFile. Wide, large row groups pass through temporary files."""
    names = reader.schema_arrow.names
    groups = list(map(reader.metadata.row_group, range(reader.num_row_groups)))
    block_rows = _get_block_rows(max(map(_estimate_row_bytes, groups), default=1))
    is_large = any(group.total_byte_size >= MIN_STAGED_BYTES for group in groups)
    if not (is_large and len(set(names)) == len(names) > _MAX_OPEN_COLUMNS):
        yield from reader.iter_batches(block_rows)
        return
    for index in (index for index, group in enumerate(groups) if group.num_rows):
        with ExitStack() as cleanup:
            streams = []
            for columns in batched(names, _MAX_OPEN_COLUMNS, strict=False):
                file = cleanup.enter_context(tempfile.TemporaryFile())
                first = next(batches := reader.iter_batches(block_rows, [index], columns))
                with pa.ipc.new_stream(file, first.schema) as writer:
                    for batch in chain([first], batches):
                        writer.write_batch(batch)
                file.seek(0)
                streams.append(pa.ipc.open_stream(file))
            for parts in zip(*streams, strict=True):
                yield pa.record_batch([array for part in parts for array in part.columns], names)


def parse_csv(
    data: memoryview, table: Table, delimiter: str, is_quoted: bool, line_numbers: NDArray[Any]
) -> Block | None:
    """Parse records that start on `line_numbers`. Return None if any is blank or malformed."""
    from pyarrow import csv

    types = {
        str(index): pa.float64() if index in (table.numeric_columns or ()) else pa.string()
        for index in range(len(table.columns))
    }
    with suppress(ValueError):
        (batch,) = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=list(types)),
            csv.ParseOptions(
                delimiter=delimiter, quote_char=is_quoted and '"', newlines_in_values=is_quoted
            ),
            csv.ConvertOptions(
                column_types=types, null_values=MISSING_TEXTS, decimal_point=table.decimal
            ),
        ).to_batches()
        columns = map(batch.column, chain(table.numeric_columns or (), range(len(types))))
        if len(batch) == len(line_numbers) and any(map(_is_filled, columns)):
            return ArrowBlock(line_numbers, batch)
    return None


def _is_filled(column: pa.Array) -> bool:
    """Return whether `column` has no empty cell, which proves that no row is blank."""
    is_text = column.type == pa.string()
    return all(map(str.strip, column.to_pylist())) if is_text else not column.null_count


def _estimate_row_bytes(group: Any) -> float:
    """Dictionary encoding makes `total_byte_size` too small, so count the values too."""
    value_count = sum(group.column(index).num_values for index in range(group.num_columns))
    return float(max(group.total_byte_size, 4 * value_count) / max(group.num_rows, 1))


def _get_block_rows(row_bytes: float) -> int:
    return min(int(BATCH_BYTES / max(row_bytes, 1)) + 1, BATCH_ROWS)
