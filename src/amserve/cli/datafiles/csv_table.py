"""Delimited text: CSV, and the word-vector format of word2vec, GloVe and fastText.

pyarrow parses large chunks on worker threads. It reports no line numbers and accepts only regular
rows, so the csv module parses the chunks that it rejects, and those too small to repay its import.
"""

import csv
import re
import reprlib
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from amserve.cli.datafiles import csv_layout
from amserve.cli.datafiles.cells import count_numbers
from amserve.cli.datafiles.names import normalize_name
from amserve.cli.datafiles.source import TextReader
from amserve.cli.datafiles.table import Block, ReadOptions, RowBlock, Table

ARROW_CHUNK_BYTES = 4 << 20  # amortizes pyarrow's cost per column
MIN_ARROW_BYTES = 1 << 20
_EXPORT_HEADER = b"id,label,payload,payload_base64,expires_at,key"
_TOTAL_NAMES = {"total", "totals", "grand total", "sum"}
_COUNT_LINE = re.compile(r"(\d{1,12}) (\d{1,6}) ?")


class CsvTable(Table):
    is_typed = False
    _is_quoted = True

    def __init__(self, reader: TextReader, options: ReadOptions, names: Collection[str]) -> None:
        super().__init__(reader.source, options)
        self._reader, self.columns = reader, []
        self._read_header(names)

    def _read_header(self, known_names: Collection[str]) -> None:
        reader, options = self._reader, self.options
        if "\0" in "".join(reader.peek_lines(1)):
            raise self.create_error("this is not CSV, or needs --encoding utf-16-le")
        is_export = reader.data.startswith(_EXPORT_HEADER)
        self._delimiter, rows = csv_layout.read_sample(reader, "," * is_export or options.delimiter)
        if not rows:
            return
        self.decimal = options.decimal or "." * is_export or csv_layout.infer_decimal_mark(rows)
        has_header = options.header
        if has_header is None:
            rows = rows if is_export else csv_layout.drop_title_rows(rows)
            try:
                has_header = csv_layout.has_header(rows, known_names)
            except ValueError as error:
                message = f"this row may be names or data: {error}. Pass --header or --no-header"
                raise self.create_error(message, reader.line_number + rows[0].line_offset) from None
        reader.consume_lines(rows[0].line_offset)
        cells = rows[0].cells
        if has_header:
            records = csv_layout.split_records(reader.peek_lines(), self._delimiter, 0)
            _, stop, header = next(records)
            if isinstance(header, csv.Error):
                raise self.create_error(
                    f"a quoted name is not closed ({header})", reader.line_number
                )
            reader.consume_lines(stop)
            # np.savetxt writes "# " before the header.
            is_marker = cells[0] == "#" and self._delimiter == " "
            cells = cells[1:] if is_marker else [cells[0].removeprefix("# "), *cells[1:]]
        # A delimiter at the end of every line does not add a column.
        filled = (i for row in rows for i, cell in enumerate(row.cells[: len(cells)], 1) if cell)
        column_count = max(filled, default=0)
        self.columns = cells[:column_count] if has_header else [""] * column_count
        self._has_trailing_delimiter = column_count < len(cells)

    def _parse_blocks(self) -> Iterator[Block | Callable[[], Block]]:
        reader, is_large = self._reader, False
        while self.columns:
            is_large |= self.numeric_columns is not None and len(reader.data) >= MIN_ARROW_BYTES
            if task := is_large and self._create_parse_task():
                yield task
            else:
                lines = reader.peek_lines()
                block, line_count = self._parse_lines(lines, reader.line_number, reader.at_end)
                reader.consume_lines(line_count)
                yield block
            if not reader.fill_buffer(0 if self.numeric_columns is None else ARROW_CHUNK_BYTES):
                return

    def _create_parse_task(self) -> Callable[[], Block] | None:
        """Consume the complete records in the buffer, unless their quoting violates RFC 4180."""
        reader, delimiter, data = self._reader, self._delimiter, self._reader.data
        codes = np.frombuffer(data, np.uint8)
        line_starts = np.append(0, np.flatnonzero(codes == ord("\n")) + 1)
        first_lines = np.arange(len(line_starts))  # of each record, and of the incomplete rest
        if self._is_quoted and b'"' in data:
            quotes = np.flatnonzero(codes[: line_starts[-1]] == ord('"'))
            outside = np.append(quotes[::2] - 1, quotes[1::2] + 1)
            if not np.isin(codes[outside[outside >= 0]], list(f'"\n{delimiter}'.encode())).all():
                return None
            first_lines = np.flatnonzero(quotes.searchsorted(line_starts) % 2 == 0)
            for index in first_lines[:-1][np.diff(first_lines) > 1]:
                line = data[line_starts[index] : line_starts[index + 1] - 1].decode()
                if csv_layout.has_literal_quote(line, delimiter, len(self.columns)):
                    return None
        if len(first_lines) < 2 or reader.at_end:
            return None
        line_numbers, size = reader.line_number + first_lines[:-1], line_starts[first_lines[-1]]
        reader.data, reader.line_number = data[size:], reader.line_number + int(first_lines[-1])
        return partial(self._parse_chunk, data, int(size), line_numbers)

    def _parse_chunk(self, data: bytes, size: int, line_numbers: np.ndarray) -> Block:
        from amserve.cli.datafiles.arrow_table import parse_csv

        delimiter, records = self._delimiter, memoryview(data)[:size]
        is_quoted = self._is_quoted and b'"' in data
        if self._has_trailing_delimiter and not is_quoted:
            records = memoryview(data[:size].replace(f"{delimiter}\n".encode(), b"\n"))
        if block := parse_csv(records, self, delimiter, is_quoted, line_numbers):
            return block
        lines = data[:size].decode().split("\n")[:-1]
        return self._parse_lines(lines, int(line_numbers[0]), at_end=True)[0]

    def _parse_lines(self, lines: list[str], first_line: int, at_end: bool) -> tuple[Block, int]:
        """Return the complete records in `lines`, and the number of lines that they span."""
        block, width = RowBlock(self.decimal), len(self.columns)
        records = csv_layout.split_records(lines, self._delimiter, 0 if self.is_export else width)
        for start, stop, cells in records:
            if isinstance(cells, csv.Error):
                if stop > len(lines) and not at_end:
                    return block, start
                message = f"a quoted cell is not closed properly ({cells})"
                if stop > start + 1:  # skipping it would drop an unknown number of rows
                    raise self.create_error(message, first_line + start)
                block.errors[first_line + start] = message, ()
            elif not any(map(str.strip, cells)):
                continue
            elif len(cells) < width or any(map(str.strip, cells[width:])):
                message = f"expected {width} cells, got {len(cells)}: {reprlib.repr(cells)}"
                hint = "; if the layout was misdetected, pass --delimiter or --skip-lines"
                block.errors[first_line + start] = message + hint, range(len(cells), width)[:1]
            else:
                block.append_row(first_line + start, cells)
        return block, len(lines)

    def check_end(self, last_block: Block) -> None:
        first_cell, position = str(last_block.get_cells(0)[-1]), last_block.positions[-1]
        is_inferred = self.options.header is None and not self.is_export
        if is_inferred and normalize_name(first_cell) in _TOTAL_NAMES:
            option = "--header" if any(self.columns) else "--no-header"
            message = f"the last row looks like totals. Remove it, or pass {option} to read it"
            raise self.create_error(message, position)


class WordVectorTable(CsvTable):
    """An optional line "COUNT DIM", then a word and DIM numbers a line. The word is a text id."""

    is_typed = True
    _is_quoted = False

    def _read_header(self, known_names: Collection[str]) -> None:
        self._delimiter, self._declared_count = " ", None
        while self._reader.data.startswith(b"\n"):
            self._reader.consume_lines(1)
        if not (lines := self._reader.peek_lines(2)):
            return
        dim, self._has_trailing_delimiter = len(lines[0].split()) - 1, lines[-1].endswith(" ")
        if match := _COUNT_LINE.fullmatch(lines[0]):
            self._declared_count, dim = map(int, match.groups())
            self._reader.consume_lines(1)
        self.columns = ["id", *[""] * dim]

    def _parse_lines(self, lines: list[str], first_line: int, at_end: bool) -> tuple[Block, int]:
        block, dim = RowBlock(), len(self.columns) - 1
        for line_number, line in enumerate(lines, first_line):
            cells = line.replace("\t", " ").rstrip(" ").rsplit(" ", dim)
            # A GloVe word may contain spaces, but a number after one is a surplus component.
            _, space, word_end = cells[0].rpartition(" ")
            if len(cells) > dim and not (space and count_numbers(word_end)):
                block.append_row(line_number, cells)
            elif line.strip():
                message = f"expected a word and {dim} numbers, got {len(line.split())} items"
                block.errors[line_number] = message, ()
        return block, len(lines)

    def check_end(self, last_block: Block) -> None:
        if self._declared_count not in (None, self.row_count):
            raise self.create_error(
                f"the first line declares {self._declared_count:,} rows, but {self.row_count:,} "
                "follow; pass --skip-lines 1 to read an excerpt"
            )


def is_word_vector_file(lines: list[str], key_dim: int | None, has_selectors: bool) -> bool:
    """Return whether `lines` start with a count line, or are distinct words with numbers."""
    rows = [line.split() for line in lines if line.strip()]
    if match := rows and _COUNT_LINE.fullmatch(" ".join(rows[0])):
        dim = int(match[2])
        return len(rows[1]) > dim > 1 if len(rows) > 1 else dim == key_dim and dim > 2
    if has_selectors or not rows or len(rows[0]) < 3 or re.match(r"\S*(\t|[,;|]\S)", lines[0]):
        return False
    words, first_numbers = {row[0] for row in rows}, rows[0][1:]
    numeric_word_count = sum(count_numbers(word.replace(",", ".")) for word in words)
    # Increasing integers are column names, such as 0 1 2 or wavelengths.
    is_header = all(
        a.isdecimal() and b.isdecimal() and int(a) < int(b) for a, b in pairwise(first_numbers)
    )
    is_numeric = all(map(count_numbers, first_numbers)) and not is_header
    return is_numeric and 2 * numeric_word_count < len(words) == len(rows)
