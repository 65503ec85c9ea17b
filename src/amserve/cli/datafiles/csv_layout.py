"""Infers the delimiter, decimal mark and header of a CSV file from its first lines."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import multimode

from amserve.cli.datafiles.cells import count_numbers
from amserve.cli.datafiles.names import ROLE_BY_NAME, normalize_name
from amserve.cli.datafiles.source import MAX_ROW_BYTES, TextReader

_DELIMITERS = "\t;|, "  # the first wins a tie, so that "1,5;2,5" has two cells
_DECIMAL_COMMA = re.compile(r"(?![+-]?[1-9]\d{0,2},\d{3}$)[+-]?\d+,\d+([eE][+-]?\d+)?")
_SAMPLE_LINES, _SAMPLE_LENGTH = 50, 20_000


@dataclass
class SampleRow:
    line_offset: int
    cells: list[str]

    @property
    def filled_count(self) -> int:
        return sum(map(bool, self.cells))

    @cached_property
    def number_count(self) -> int:
        return sum(map(_count_numbers, self.cells))


def has_literal_quote(line: str, delimiter: str, cell_count: int | None) -> bool:
    """Return whether the unpaired quote of `line` starts a word, as in `"we 0.2 0.5`."""
    if line.count('"') != 1:
        return False
    before, _, after = line.partition('"')
    word, *following = after.split(delimiter, 3)
    is_row = cell_count in (None, line.rstrip(" ").count(delimiter) + 1)
    starts_word = before[-1:] in ("", delimiter) and not word.startswith("[")
    return is_row and starts_word and sum(map(count_numbers, following[:2])) == 2


def split_records(
    lines: list[str], delimiter: str, cell_count: int | None = None, strict: bool = True
) -> Iterator[tuple[int, int, list[str] | csv.Error]]:
    """Yield start, stop and cells of each record in `lines`. `stop > len(lines)` if incomplete."""
    start = 0

    def escape_literal_quotes() -> Iterator[str]:
        for index, line in enumerate([*lines, ""]):
            if index == start and '"' in line and has_literal_quote(line, delimiter, cell_count):
                line = re.sub(f'"[^{re.escape(delimiter)}]*', r'""\g<0>"', line)
            yield line + "\n"

    csv.field_size_limit(MAX_ROW_BYTES)
    escaped = escape_literal_quotes()
    reader = csv.reader(escaped, delimiter=delimiter, skipinitialspace=True, strict=strict)
    while start < len(lines):
        try:
            cells: list[str] | csv.Error = next(reader)
        except csv.Error as error:
            cells = error
        yield start, reader.line_num, cells
        start = reader.line_num


def read_sample(reader: TextReader, delimiter: str | None) -> tuple[str, list[SampleRow]]:
    """Return the delimiter and the first non-empty rows. On a pipe, wait for a row of numbers."""
    while True:
        blank_count = re.split(rb"[^ \t,;|\n]", reader.data, maxsplit=1)[0].count(b"\n")
        lines = reader.peek_lines(blank_count + _SAMPLE_LINES)
        is_full = len(lines) == blank_count + _SAMPLE_LINES
        while len(lines) > 5 and sum(map(len, lines[:-1])) >= _SAMPLE_LENGTH:
            lines, is_full = lines[:-1], True
        candidates = delimiter or [d for d in _DELIMITERS if any(d in s for s in lines)] or ","
        splits = {candidate: _split_sample(lines, candidate) for candidate in candidates}
        best = delimiter or _select_delimiter(splits)
        rows = splits.get(best) or _split_sample(lines, best)
        has_data = any(_count_numbers(cell, True) for row in rows for cell in row.cells)
        # A single row that ends in 0, 1, 2 may be a header; the next row decides.
        count = rows[0].number_count if len(rows) == 1 else 0
        is_undecided = count and rows[0].cells[-2:] == [str(count - 2), str(count - 1)]
        is_ready = is_full or (has_data and not is_undecided and reader.source.is_idle())
        if is_ready or not reader.fill_buffer():
            return best, rows


def infer_decimal_mark(rows: list[SampleRow]) -> str:
    """Return "," if some comma cannot be a thousands separator and no number has a point."""
    cells = [cell for row in rows for cell in row.cells]
    has_point = any("." in cell and cell[0] != "[" and count_numbers(cell) for cell in cells)
    return "," if not has_point and any(map(_DECIMAL_COMMA.fullmatch, cells)) else "."


def drop_title_rows(rows: list[SampleRow]) -> list[SampleRow]:
    """Drop the short rows above the table, unless they could be data."""
    numeric_widths = [row.filled_count for row in rows if row.number_count]
    width = max(multimode(numeric_widths or [rows[0].filled_count]))
    # pandas leaves the name of its index empty.
    start = next(i for i, row in enumerate(rows) if row.filled_count + (not row.cells[0]) >= width)
    if rows[start].number_count:
        is_title = all(row.filled_count == 1 and not row.number_count for row in rows[:start])
    else:
        is_title = not any(_count_numbers(row.cells[0]) for row in rows[:start])
    return rows[start:] if is_title else rows


def has_header(rows: list[SampleRow], known_names: Collection[str]) -> bool:
    """Return whether the first row holds column names. Raise ValueError if that is ambiguous."""
    numbers = [cell for cell in rows[0].cells if _count_numbers(cell, True)]
    words = set(map(normalize_name, set(rows[0].cells).difference(numbers, [""])))
    if not numbers or words & {*ROLE_BY_NAME, *map(normalize_name, known_names)}:
        return True
    if len(rows) == 1:
        return False
    pairs = [
        (a, b) for a, b in zip(rows[0].cells, rows[1].cells, strict=False) if _count_numbers(b)
    ]
    word_above_number = next((a for a, _ in pairs if a and not _count_numbers(a)), None)
    has_fractions = any(_count_numbers(a) and not b.lstrip("-").isdigit() for a, b in pairs)
    # pandas names columns 0, 1, 2, and spectra are named by increasing wavelength.
    integers = (
        [int(n) for n in numbers] if all(map(re.compile(r"\d{1,9}").fullmatch, numbers)) else []
    )
    is_range = len(integers) > 1 and integers == list(range(len(integers)))
    is_increasing = len(integers) > 2 and all(a < b for a, b in pairwise(integers))
    if is_range and (word_above_number or (has_fractions and len(integers) > 2)):
        return True
    if word_above_number:
        raise ValueError(f"it has numbers, but {word_above_number!r} is not one")
    if is_range or (is_increasing and has_fractions and words):
        raise ValueError("its numbers are increasing integers")
    return False


def _select_delimiter(splits: dict[str, list[SampleRow]]) -> str:
    widths = {d: [len(row.cells) for row in rows] or [1] for d, rows in splits.items()}
    number_counts = {d: sum(row.number_count for row in rows) for d, rows in splits.items()}
    is_splitting = {d: max(multimode(counts)) > 1 for d, counts in widths.items()}
    candidates = [d for d in splits if d != " "]
    # Commas inside vector cells are absent from the header, and the real delimiter is not.
    if any(min(widths[d]) == max(widths[d]) > 1 for d in candidates):
        candidates = [d for d in candidates if widths[d][0] > 1]
    best = max(candidates, key=lambda d: (number_counts[d], is_splitting[d]), default=",")
    # Spaces also separate words, so they count only if nothing else splits the lines.
    has_more_numbers = number_counts.get(" ", 0) > number_counts.get(best, 0)
    return " " if has_more_numbers and not is_splitting.get(best) else best


def _split_sample(lines: list[str], delimiter: str) -> list[SampleRow]:
    records = split_records(lines, delimiter, strict=False)
    rows = [SampleRow(i, [*map(str.strip, c)]) for i, _, c in records if isinstance(c, list)]
    return [row for row in rows if row.filled_count]


def _count_numbers(cell: str, any_notation: bool = False) -> int:
    return count_numbers(cell, ".", any_notation) or count_numbers(cell, ",")
