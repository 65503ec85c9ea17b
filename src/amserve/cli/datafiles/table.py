"""The interface of every input format: named columns, and rows in blocks."""

import struct
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from amserve.api.errors import InvalidArgument
from amserve.cli.datafiles.names import is_export
from amserve.cli.datafiles.source import Source
from amserve.cli.datafiles.spellings import SpellingChecker

_decode_vector = msgspec.json.Decoder(list[float]).decode


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading a file. None is inferred from the file."""

    format: str | None = None
    encoding: str = "utf-8-sig"
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_lines: int = 0
    skip_bad_rows: bool = False


class BadRowError(InvalidArgument):
    """An error confined to one row, which --skip-bad-rows can skip."""


class Block(ABC):
    """Consecutive rows. A position is a line number, or a row index in a format without lines."""

    def __init__(self, positions: Any) -> None:
        self.positions = positions
        # Message and columns by position, including rows too malformed to be in `positions`.
        self.errors: dict[int, tuple[str, Sequence[int]]] = {}

    @abstractmethod
    def get_cells(self, column: int) -> list[Any]: ...

    @abstractmethod
    def get_row(self, row: int) -> Sequence[Any]: ...

    def get_matrix(self, columns: Sequence[int], dim: int) -> NDArray[Any] | None:
        """Return `columns` as an array of shape (rows, dim), or None if that needs cell parsing."""
        with suppress(ValueError, TypeError, OverflowError, struct.error):
            if len(columns) == 1 and isinstance((cells := self.get_cells(*columns))[0], str | list):
                vectors = map(_decode_vector, cells) if isinstance(cells[0], str) else cells
                pack_row = struct.Struct(f"{dim}d").pack  # twice as fast as np.array
                return np.frombuffer(b"".join([pack_row(*v) for v in vectors])).reshape(-1, dim)
        return None

    def convert_cells(
        self, column: int, convert: Callable[[Any], Any], items: list[Any] | None = None
    ) -> list[Any]:
        """Convert `items`, by default the cells of `column`, and reject the rows that fail."""
        items = items or self.get_cells(column)
        if len(set(map(type, items))) == 1:
            with suppress(ValueError, TypeError):  # the loop below locates the error
                return list(map({item: convert(item) for item in set(items)}.get, items))
        results: list[Any] = [None] * len(items)
        for row, item in enumerate(items):
            try:
                results[row] = convert(item)
            except (ValueError, TypeError) as error:
                self.reject_row(row, [column], error)
        return results

    def reject_row(self, row: int, columns: Sequence[int], message: object) -> None:
        self.errors.setdefault(int(self.positions[row]), (str(message), columns))


class RowBlock(Block):
    """Rows of Python objects, appended one at a time."""

    def __init__(self, decimal: str = ".") -> None:
        super().__init__([])
        self._rows: list[list[Any]] = []
        self._decimal = decimal

    def append_row(self, position: int, cells: list[Any]) -> None:
        self.positions.append(position)
        self._rows.append(cells)

    def get_cells(self, column: int) -> list[Any]:
        return [row[column] for row in self._rows]

    def get_row(self, row: int) -> list[Any]:
        return self._rows[row]

    def get_matrix(self, columns: Sequence[int], dim: int) -> NDArray[Any] | None:
        if len(columns) == dim and self._decimal == ".":
            selected = map(itemgetter(*columns), self._rows)
            with suppress(ValueError, TypeError, OverflowError):
                numbers = map(float, chain.from_iterable(selected) if dim > 1 else selected)
                return np.fromiter(numbers, np.float64).reshape(-1, dim)
        return super().get_matrix(columns, dim)


class Table(ABC):
    """A file that is read once, sequentially."""

    columns: list[str]  # "" for an unnamed column
    position_unit = "line"
    is_typed = True  # False if every cell is text
    decimal = "."
    numeric_columns: Collection[int] | None = None  # parsed as floats; None until roles are known

    def __init__(self, source: Source, options: ReadOptions) -> None:
        self.source, self.options = source, options
        self.row_count = self.skipped_count = 0  # `row_count` includes the skipped rows
        self.first_error: BadRowError | None = None
        self.warnings: dict[int, str] = {}  # the first of each column
        self.category_checkers = defaultdict[int, SpellingChecker](SpellingChecker)  # by column
        self._blocks = self._parse_blocks()
        self._first_block: Block | None = None

    @abstractmethod
    def _parse_blocks(self) -> Iterator[Block | Callable[[], Block]]:
        """Yield a block for each read, or once `numeric_columns` is set, a task that parses one."""

    @property
    def is_export(self) -> bool:
        return is_export(self.columns)

    @property
    def fraction_read(self) -> float | None:
        """The fraction that has been read, or None if the size is unknown."""
        return self.source.get_fraction_read()

    def peek_block(self) -> Block | None:
        """Return the first block that has rows, without consuming it."""
        with self.source.translate_errors():
            while not self._first_block and isinstance(block := next(self._blocks, None), Block):
                if len(block.positions):
                    self._first_block = block
                else:
                    self.record_errors(block)
                    self.row_count += len(block.errors)
        return self._first_block

    def read_blocks(self) -> Iterator[Block | Callable[[], Block]]:
        with self.source.translate_errors():
            yield from chain(filter(None, [self.peek_block()]), self._blocks)

    def check_end(self, last_block: Block) -> None:  # noqa: B027
        """Validate the file once all rows are read."""

    def record_errors(self, block: Block) -> None:
        """Count the bad rows of `block`, or raise BadRowError without `skip_bad_rows`."""
        if block.errors and not self.first_error:
            message, columns = block.errors[position := min(block.errors)]
            self.first_error = BadRowError(str(self.create_error(message, position, columns)))
            if not self.options.skip_bad_rows:
                raise self.first_error
        self.skipped_count += len(block.errors)

    def describe_columns(self, columns: Sequence[int]) -> str:
        names = [repr(self.columns[i]) if self.columns[i] else str(i + 1) for i in columns]
        if len(names) > 8:
            names[4:-2] = ["..."]
        return f"column{'s' * (len(columns) > 1)} {', '.join(names)}"

    def create_error(
        self, message: str, position: int | None = None, columns: Sequence[int] = ()
    ) -> InvalidArgument:
        """Return an error that prefixes `message` with the file name, position and columns."""
        location = f", {self.position_unit} {position}" if position is not None else ""
        location += f", {self.describe_columns(columns)}" if columns else ""
        return InvalidArgument(f"{self.source.name}{location}: {message}")
