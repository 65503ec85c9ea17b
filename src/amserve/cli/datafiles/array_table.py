"""NumPy's .npy and .npz. np.load would hold a whole array, so only its header parser is used."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from amserve.api.errors import InvalidArgument
from amserve.api.limits import MAX_DIM
from amserve.cli.datafiles.source import MAX_ROW_BYTES, Source
from amserve.cli.datafiles.table import Block, ReadOptions, Table

_BLOCK_BYTES, _BLOCK_ROWS = 1 << 20, 1 << 14
_MAX_COLUMNS = 2 * MAX_DIM + 8  # a key, a value and the other roles


class ArrayReader:
    """Reads one .npy stream sequentially, some rows at a time."""

    def __init__(self, file: IO[bytes], name: str, source: Source) -> None:
        self._file, self.name, self._source = file, name, source
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read_header(file)
        self._memmap: NDArray[Any] | None = None

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        if self._is_fortran and len(self.shape) > 1:
            if self._memmap is None:
                file = self._source.make_seekable(self._file)
                self._memmap = np.memmap(file, self.dtype, "r", file.tell(), self.shape, "F")
            return np.array(self._memmap[start:stop], order="C")
        data = self._file.read((stop - start) * self.row_bytes)
        if (row := start + len(data) // self.row_bytes) < stop:
            raise InvalidArgument(
                f"{self.name} is damaged: it ends in row {row} of {self.shape[0]}"
            )
        return np.frombuffer(data, self.dtype).reshape(-1, *self.shape[1:])


class _ArrayBlock(Block):
    """Each column of `matrix` is a table column, and each of `arrays` is one more."""

    def __init__(self, start: int, matrix: NDArray[Any], arrays: list[NDArray[Any]]) -> None:
        super().__init__(np.arange(start, start + len(matrix)))
        self._matrix, self._arrays = matrix, [array.reshape(len(array), -1) for array in arrays]

    def get_cells(self, column: int) -> list[Any]:
        array = self._get_column(column)
        return list((array[:, 0] if array.shape[1] == 1 else array).tolist())

    def get_row(self, row: int) -> list[Any]:
        cells = [array[row].tolist() for array in self._arrays]
        return [*self._matrix[row].tolist(), *(c[0] if len(c) == 1 else c for c in cells)]

    def get_matrix(self, columns: Sequence[int], dim: int) -> NDArray[Any] | None:
        if columns == list(range(self._matrix.shape[1])):
            parts = [self._matrix]
        elif max(columns) < self._matrix.shape[1]:
            parts = [self._matrix.take(columns, axis=1)]
        else:
            parts = list(map(self._get_column, columns))
        if any(p.dtype.kind not in "biuf" for p in parts) or sum(p.shape[1] for p in parts) != dim:
            return None
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def _get_column(self, column: int) -> NDArray[Any]:
        width = self._matrix.shape[1]
        return (
            self._matrix[:, column : column + 1] if column < width else self._arrays[column - width]
        )


class ArrayTable(Table):
    """The columns or record fields of the `main` array, then one column for each of `arrays`."""

    position_unit = "row"

    def __init__(
        self,
        source: Source,
        options: ReadOptions,
        main: ArrayReader | None,
        arrays: Mapping[str, ArrayReader],
    ) -> None:
        super().__init__(source, options)
        self._main, self._arrays, self.columns = main, arrays, []
        if main:
            if len(main.shape) == 1 and not main.dtype.names and not arrays:
                main.shape = (1, *main.shape)  # one vector, as in the SDK
            if (width := math.prod(main.shape[1:])) > _MAX_COLUMNS:
                raise self.create_error(
                    f"rows have {width:,} numbers; the limit is {_MAX_COLUMNS:,}"
                )
            self.columns += main.dtype.names or [""] * width
        self.columns += arrays
        if not (readers := [*filter(None, [main]), *arrays.values()]):
            raise self.create_error("this archive holds no NumPy arrays; save a spreadsheet as CSV")
        for reader in readers:
            if reader.dtype.hasobject:
                raise InvalidArgument(
                    f"{reader.name} holds pickled Python objects, which can run code when loaded; "
                    "save array.astype(float) or array.astype(str)"
                )
            if min(reader.shape, default=-1) < 0 or not 0 < reader.row_bytes <= MAX_ROW_BYTES:
                raise InvalidArgument(f"{reader.name}: shape {reader.shape} is not a batch of rows")
            if reader.shape[0] != readers[0].shape[0]:
                raise InvalidArgument(
                    f"{reader.name} has {reader.shape[0]:,} rows, but {readers[0].name} has "
                    f"{readers[0].shape[0]:,}" + "; select arrays with --key etc." * (not main)
                )
        self._total_rows = readers[0].shape[0]
        self._block_rows = min(_BLOCK_BYTES // sum(r.row_bytes for r in readers) + 1, _BLOCK_ROWS)

    @property
    def fraction_read(self) -> float:
        return self.row_count / max(self._total_rows, 1)

    def _parse_blocks(self) -> Iterator[Block]:
        for start in range(0, self._total_rows, self._block_rows):
            stop = min(start + self._block_rows, self._total_rows)
            matrix = np.empty((stop - start, 0))
            rows: Any = self._main.read_rows(start, stop) if self._main else matrix
            arrays = [rows[name] for name in rows.dtype.names or ()]
            matrix = matrix if arrays or not self._main else rows.reshape(len(rows), -1)
            arrays += [reader.read_rows(start, stop) for reader in self._arrays.values()]
            yield _ArrayBlock(start, matrix, arrays)
