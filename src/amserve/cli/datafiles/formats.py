"""Detects the format of a file or of standard input, and opens it as a table."""

import io
import os
import re
import stat
import sys
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from fnmatch import fnmatchcase
from pathlib import Path

from amserve.api.paths import resolve_user_path
from amserve.cli.datafiles.array_table import ArrayReader, ArrayTable
from amserve.cli.datafiles.columns import ColumnSpec
from amserve.cli.datafiles.csv_table import CsvTable, WordVectorTable, is_word_vector_file
from amserve.cli.datafiles.json_table import JsonTable
from amserve.cli.datafiles.names import get_default_role, normalize_name
from amserve.cli.datafiles.source import COMPRESSORS, Source, TextReader
from amserve.cli.datafiles.table import ReadOptions, Table

STANDARD_INPUT = "-"
# The file name suffixes of each format, and a pattern for its first bytes.
FORMATS = {
    "jsonl": ((".jsonl", ".json", ".ndjson"), rb"(\xef\xbb\xbf)?\s*[{[]"),
    "npy": ((".npy",), rb"\x93NUMPY"),
    "npz": ((".npz",), rb"PK\x03\x04"),
    "parquet": ((".parquet", ".pq"), rb"PAR1\x15"),
    "arrow": ((".arrow", ".feather", ".ipc"), rb"ARROW1\0|\xff{4}"),
    "csv": ((".csv", ".tsv"), rb""),
    "word2vec": ((".vec",), rb""),
}


def get_format(path: str) -> str | None:
    """Return the format that the suffix of `path` implies, ignoring a compression suffix."""
    name = Path(path.lower())
    suffix = Path(name.stem).suffix if name.suffix in COMPRESSORS else name.suffix
    return next((key for key, (suffixes, _) in FORMATS.items() if suffix in suffixes), None)


def is_pipe(path: str) -> bool:
    """Return whether `path` is a pipe or a device, which has no size and cannot be replaced."""
    try:
        mode = os.stat(sys.stdin.fileno() if path == STANDARD_INPUT else path).st_mode  # noqa: PTH116
    except OSError:
        return False  # opening it reports the cause
    return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)


@contextmanager
def open_table(path: str, options: ReadOptions, spec: ColumnSpec) -> Iterator[Table]:
    """Open `path`, or standard input for "-". `spec` supplies the column names to expect."""
    with ExitStack() as cleanup:
        source = _open_source(path, cleanup)
        with source.translate_errors():
            table = _create_table(source, options.format or get_format(path), options, spec)
        yield table


def _open_source(path: str, cleanup: ExitStack) -> Source:
    if path == STANDARD_INPUT:
        stream = cleanup.enter_context(open(sys.stdin.fileno(), "rb", closefd=False))  # noqa: SIM115
        return Source(stream, "standard input", cleanup)
    with nullcontext(Path(path)) if is_pipe(path) else resolve_user_path(path) as resolved:
        return Source(cleanup.enter_context(resolved.open("rb")), path, cleanup)


def _create_table(
    source: Source, file_format: str | None, options: ReadOptions, spec: ColumnSpec
) -> Table:
    matches = (key for key, (_, magic) in FORMATS.items() if re.match(magic, source.file.peek()))
    file_format, cleanup = file_format or next(matches), source.cleanup
    names = [name for selector in spec.selectors.values() for name in re.split("[,:]", selector)]
    if file_format in ("parquet", "arrow"):
        from amserve.cli.datafiles.arrow_table import ArrowTable

        return ArrowTable(source, options, file_format == "parquet")
    if file_format in ("npy", "npz"):
        main, arrays = None, {}
        if file_format == "npy":
            main = ArrayReader(source.file, source.name, source)
        else:
            archive = cleanup.enter_context(zipfile.ZipFile(source.make_seekable(source.file)))
            members = archive.namelist()
            if len(members) == 1 and not members[0].endswith(".npy"):  # a compressed file
                source.file = io.BufferedReader(cleanup.enter_context(archive.open(members[0])))
                return _create_table(source, get_format(members[0]), options, spec)
            for name in (member[:-4] for member in members if member.endswith(".npy")):
                # With --key, the archive may also hold unrelated arrays, such as a test set.
                is_named = any(fnmatchcase(normalize_name(name), normalize_name(n)) for n in names)
                if is_named or get_default_role(name) or "key" not in spec.selectors:
                    file = cleanup.enter_context(archive.open(f"{name}.npy"))
                    if (array := ArrayReader(file, f"{source.name}, array {name!r}", source)).shape:
                        arrays[name] = array
        for name in (name for name in names if get_format(name) == "npy"):
            with (column_source := _open_source(name, cleanup)).translate_errors():
                arrays[name] = ArrayReader(column_source.file, name, column_source)
        return ArrayTable(source, options, main, arrays)
    reader = TextReader(source, options.encoding, options.skip_lines)
    if file_format == "jsonl":
        return JsonTable(reader, options, spec.requires_fields)
    while b"\n" not in reader.data and reader.fill_buffer():
        pass
    is_csv = options.format == "csv" or options.header or options.delimiter not in (None, " ")
    lines, has_selectors = reader.peek_lines(20), bool(spec.selectors)
    if file_format == "word2vec" or (
        not is_csv and is_word_vector_file(lines, spec.key_dim, has_selectors)
    ):
        return WordVectorTable(reader, options, ())
    return CsvTable(reader, options, [*names, *(spec.key_names or ()), *(spec.value_names or ())])
