"""Writers of JSON Lines, CSV, .npy, Parquet and Arrow IPC, which take one batch at a time.

Where a cell cannot hold a value exactly, such as the text "7" in CSV, the column NAME_json holds
that value as JSON, and readers of an export prefer it.
"""

import csv
import io
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import IO, Any

import msgspec
import numpy as np
import orjson
from numpy.lib import format as npy

from amserve.api.errors import InvalidArgument
from amserve.cli.datafiles.batches import BATCH_BYTES
from amserve.cli.datafiles.cells import parse_identifier
from amserve.cli.datafiles.names import is_export

type Columns = Mapping[str, Any]  # lists or arrays of equal length; NaN is a missing value
type WriteBatch = Callable[[Columns], None]

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")  # a spreadsheet evaluates such a cell
# orjson prints float32 in its shortest round-trip form, but rejects ids over 64 bits.
_encode_numpy = partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)
json_encoder = msgspec.json.Encoder(enc_hook=lambda value: msgspec.Raw(_encode_numpy(value)))


@contextmanager
def _open_jsonl_writer(file: IO[bytes]) -> Iterator[WriteBatch]:
    def write_batch(columns: Columns) -> None:
        rows = zip(*map(_to_list, columns.values()), strict=True)
        file.write(json_encoder.encode_lines([dict(zip(columns, r, strict=True)) for r in rows]))

    yield write_batch


@contextmanager
def _open_csv_writer(file: IO[bytes]) -> Iterator[WriteBatch]:
    has_header = False

    def write_batch(columns: Columns) -> None:
        nonlocal has_header
        cells = {name: [*map(_format_csv_cell, _to_list(items))] for name, items in columns.items()}
        for name in ("id", "label", "payload", "scope") if is_export(columns) else ():
            encodings = {item: _encode_if_lossy(item, name) for item in set(columns[name])}
            cells[f"{name}_json"] = list(map(encodings.get, columns[name]))
        writer = csv.writer(text := io.StringIO())
        writer.writerows([] if has_header else [cells])
        writer.writerows(zip(*cells.values(), strict=True))
        file.write(text.getvalue().encode())
        has_header = True

    yield write_batch


@contextmanager
def _open_npy_writer(file: IO[bytes]) -> Iterator[WriteBatch]:
    row_count = 0

    def write_batch(columns: Columns) -> None:
        nonlocal row_count
        if (vectors := columns.get("key", columns.get("value"))) is None:
            raise InvalidArgument("there are no vectors to save as .npy; use another format")
        row_count += len(vectors)
        # NumPy pads the header, so the row count can grow in place.
        file.seek(0)
        shape = (row_count, vectors.shape[1])
        npy.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        file.seek(0, io.SEEK_END)
        file.write(np.asarray(vectors, "<f4").tobytes())

    yield write_batch


@contextmanager
def _open_arrow_writer(file: IO[bytes], is_parquet: bool) -> Iterator[WriteBatch]:
    """Spool the batches first, because the schema depends on the types of all ids and labels."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    item_types: dict[str, set[type]] = {}

    def spool_batch(columns: Columns) -> None:
        pickle.dump(columns, spool, pickle.HIGHEST_PROTOCOL)
        for name, items in columns.items():
            if isinstance(items, list):
                is_large = any(isinstance(item, int) and item.bit_length() > 63 for item in items)
                item_types.setdefault(name, set()).update(map(type, items), [str] * is_large)

    def convert_batch(columns: Columns) -> Any:
        arrays = {}
        for name, items in columns.items():
            types = item_types.get(name, set()) - {type(None)}
            if isinstance(items, np.ndarray) and items.ndim > 1:
                arrays[name] = pa.array(_to_list(items), pa.list_(pa.float32()))
            elif isinstance(items, np.ndarray):
                arrays[name] = pa.array(items, from_pandas=True)  # NaN becomes null
            elif types == {int}:
                arrays[name] = pa.array(items, pa.int64())
            elif types == {dict}:
                arrays[name] = pa.array(list(map(_format_csv_cell, items)), pa.string())
            else:
                arrays[name] = pa.array([i if i is None else str(i) for i in items], pa.string())
                if int in types:
                    integers = [str(item) if isinstance(item, int) else None for item in items]
                    arrays[f"{name}_json"] = pa.array(integers, pa.string())
        return pa.table(arrays)

    with tempfile.SpooledTemporaryFile(BATCH_BYTES) as spool:
        yield spool_batch
        size = spool.tell()
        spool.seek(0)
        first = convert_batch(pickle.load(spool) if size else {})
        with (ParquetWriter if is_parquet else pa.ipc.new_file)(file, first.schema) as writer:
            spool.seek(0)
            while (start := spool.tell()) < size:
                tables = []
                while spool.tell() < min(start + BATCH_BYTES, size):
                    tables.append(convert_batch(pickle.load(spool)))
                writer.write_table(pa.concat_tables(tables).combine_chunks())


WRITERS: dict[str, Callable[[IO[bytes]], AbstractContextManager[WriteBatch]]] = {
    "jsonl": _open_jsonl_writer,
    "csv": _open_csv_writer,
    "npy": _open_npy_writer,
    "parquet": partial(_open_arrow_writer, is_parquet=True),
    "arrow": partial(_open_arrow_writer, is_parquet=False),
}


def _to_list(column: Any) -> Any:
    if not isinstance(column, np.ndarray):
        return column
    if column.ndim == 1:
        return orjson.loads(_encode_numpy(np.ascontiguousarray(column)))
    is_missing = np.isnan(column).all(axis=1).tolist()
    return [None if missing else row for missing, row in zip(is_missing, column, strict=True)]


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if value.lstrip(" ").startswith(_FORMULA_PREFIXES) else value
    if isinstance(value, dict):
        return json_encoder.encode(value).decode()
    if isinstance(value, np.ndarray):
        return _encode_numpy(value if len(value) > 1 else value[0]).decode()
    return str(value).lower() if isinstance(value, bool) else value


def _encode_if_lossy(value: Any, role: str) -> str | None:
    """Return `value` as JSON, or None if its CSV cell reads back unchanged."""
    text = str(_format_csv_cell(value)).replace("\r", "\n").strip()
    with suppress(ValueError):
        parsed = (text or None) if role == "payload" else parse_identifier(text, role)
        if value in (None, parsed):
            return None
    return json_encoder.encode(value).decode()
