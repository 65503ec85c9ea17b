"""Compressed text, word vectors, Parquet, Arrow IPC, large CSV and skipped rows."""

import bz2
import csv
import gzip
import io
import lzma
import uuid
import zipfile
from compression import zstd

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from amserve import InvalidArgument
from amserve.cli.datafiles import arrow_table, csv_table, source
from tests.datafiles.reading import read_fields

KEYS = np.arange(12, dtype=np.float32).reshape(4, 3)


def compress_zip(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("rows", data)
    return file.getvalue()


@pytest.mark.parametrize(
    ("suffix", "compress"),
    {
        ".gz": gzip.compress,
        ".bz2": bz2.compress,
        ".xz": lzma.compress,
        ".zst": zstd.compress,
        ".zip": compress_zip,
    }.items(),
)
def test_compressed_text_is_read_and_truncation_is_rejected(read_text, suffix, compress):
    expected = {"keys": [[1, 2, 3]], "ids": ["a"]}
    data = compress(b"id,x1,x2,x3\na,1,2,3\n")
    assert read_text(data, name=f"a.csv{suffix}") == expected
    assert read_text(compress(b'{"id":"a","key":[1,2,3]}'), name="data") == expected
    with pytest.raises(InvalidArgument, match="damaged"):
        read_text(data[:-6], name=f"a.csv{suffix}")


WORDS = ["the", '"we', ",", 'said"', '"', "7", "7.0", '"a"', "a", "id", "#", "\xa0", ". . .", "sum"]


@pytest.mark.parametrize("line_end", ["\n", " \n", "\r\n"])
@pytest.mark.parametrize("has_count_line", [False, True])
def test_word_vectors_give_one_text_id_per_line(read_text, has_count_line, line_end):
    lines = [f"{len(WORDS)} 3"] * has_count_line
    lines += [f"{word} {index}.5 0.25 -1" for index, word in enumerate(WORDS)]
    assert read_text(line_end.join([*lines, ""]), name="vectors.txt") == {
        "keys": [[index + 0.5, 0.25, -1] for index in range(len(WORDS))],
        "ids": WORDS,
    }


@pytest.mark.parametrize("delimiter", " \t,")
@pytest.mark.parametrize("first_row", [0, 60])
def test_unpaired_quotes_do_not_merge_rows(read_text, delimiter, first_row):
    words = [*(f"w{index}" for index in range(first_row)), '"we', "b", 'said"', "c"]
    text = "".join(f"{word} 0.2 0.5 -1\n" for word in words).replace(" ", delimiter)
    assert read_text(text, id="1")["ids"] == words


def test_word_vectors_after_blank_line(read_text):
    assert read_text("\n1 3\nthe 1 2 3\n") == {"keys": [[1, 2, 3]], "ids": ["the"]}


def test_numeric_header_is_not_read_as_word_vector(read_text):
    with pytest.raises(InvalidArgument, match="--header or --no-header"):
        read_text("sample 400 410 420\na 0.1 0.2 0.3\n")


def test_binary_cell_is_not_read_as_vector(tmp_path):
    pq.write_table(pa.table({"key": [b"abc"]}), tmp_path / "a.parquet")
    with pytest.raises(InvalidArgument, match="not a number"):
        read_fields(tmp_path / "a.parquet", key="key")


def test_count_line_like_row_stays_data(read_text):
    assert read_text("5 3\n4 2\n", key_dim=2) == {"keys": [[5, 3], [4, 2]]}


def test_text_in_vector_notation_is_unused_if_key_is_complete(read_text):
    assert read_text('x1,x2,x3,location\n1,2,3,"(4, 5)"') == {"keys": [[1, 2, 3]]}


def write_parquet(table, path):
    pq.write_table(table, path, row_group_size=3)


def write_feather(table, path):
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    with pa.ipc.new_file(path, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=3)


def write_arrow_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)


KEY_COLUMNS = {
    "list": {"key": pa.array(KEYS.tolist())},
    "large list": {"e": pa.array(KEYS.tolist(), pa.large_list(pa.float32()))},
    "int8 list": {"key": pa.array(KEYS.astype(int).tolist(), pa.list_(pa.int8()))},
    "float16 list": {"key": pa.FixedSizeListArray.from_arrays(KEYS.ravel().astype("f2"), 3)},
    "tensor": {"key": pa.FixedShapeTensorArray.from_numpy_ndarray(KEYS)},
    "text": {"key": list(map(str, KEYS.tolist()))},
    "scalars": {"x3": KEYS[:, 2].astype(int), "x1": KEYS[:, 0], "x2": KEYS[:, 1].astype("f8")},
}


@pytest.mark.parametrize("write_table", [write_parquet, write_feather, write_arrow_stream])
@pytest.mark.parametrize("key_columns", KEY_COLUMNS.values(), ids=KEY_COLUMNS)
def test_arrow_column_types(tmp_path, monkeypatch, write_table, key_columns):
    monkeypatch.setattr(arrow_table, "BATCH_ROWS", 2)
    ids, labels = [uuid.UUID(int=index) for index in range(4)], ["7", None, "a", "7"]
    columns = {
        "id": pa.array([each.bytes for each in ids], pa.uuid()),
        "label": pa.array(labels).dictionary_encode(),
        "payload": [b"\xff", None, b"a", b"b"],
    }
    write_table(pa.table(columns | key_columns), path := str(tmp_path / "data"))
    assert read_fields(path) == {
        "keys": KEYS.tolist(),
        "ids": list(map(str, ids)),
        "labels": labels,
        "payloads": columns["payload"],
    }


def test_wide_parquet_row_groups_are_joined_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_table, "MIN_STAGED_BYTES", 1)
    monkeypatch.setattr(arrow_table, "BATCH_ROWS", 3)
    keys, labels = np.arange(1500.0).reshape(10, 150), list("abcdefghij")
    columns = {f"x{index}": column for index, column in enumerate(keys.T)}
    table = pa.table(columns | {"label": pa.array(labels).dictionary_encode()})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=7)
    assert read_fields(path, key_dim=150) == {"keys": keys.tolist(), "labels": labels}


def test_unused_time_column_outside_the_range_of_datetime(tmp_path):
    columns = KEY_COLUMNS["list"] | {"valid_until": pa.array([10**7] * 4, pa.date32())}
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    assert read_fields(path) == {"keys": KEYS.tolist()}


def test_pandas_parquet_index_is_not_a_feature(tmp_path):
    frame = pd.DataFrame(KEYS, columns=["x1", "x2", "x3"], index=[9, 4, 7, 1])
    frame.to_parquet(tmp_path / "a.parquet")
    assert read_fields(tmp_path / "a.parquet", key_dim=None) == {"keys": KEYS.tolist()}


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ([[1, 2], [3, 4, 5, 6]], "expected 3 numbers, got 2"),
        ([None, [1, 2, 3]], "the number is missing"),
        ([[1, None, 3], [1, 2, 3]], "item 2 of the list: the number is missing"),
        ([[1, 2, np.nan], [1, 2, 3]], "item 3 of the list: NaN"),
    ],
)
def test_invalid_parquet_vector_names_row_and_column(tmp_path, vectors, message):
    pq.write_table(pa.table({"key": [[0.0, 1, 2], *vectors]}), path := tmp_path / "a.parquet")
    with pytest.raises(InvalidArgument, match=f"row 1, column 'key': {message}"):
        read_fields(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InvalidArgument, match="damaged"):
        read_fields(path)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_pyarrow_chunks_match_csv_module_rows_and_lines(tmp_path, monkeypatch, delimiter):
    monkeypatch.setattr(source, "CHUNK_BYTES", 200)
    monkeypatch.setattr(csv_table, "ARROW_CHUNK_BYTES", 300)
    monkeypatch.setattr(csv_table, "MIN_ARROW_BYTES", 1)
    parsed_blocks, parse_csv = [], arrow_table.parse_csv

    def record_block(*args):
        parsed_blocks.append(parse_csv(*args))
        return parsed_blocks[-1]

    monkeypatch.setattr(arrow_table, "parse_csv", record_block)
    rng = np.random.default_rng(0)
    keys = rng.standard_normal((400, 3), np.float32).tolist()
    labels = rng.choice(["a", 'b "c"', "d\ne", "é,;", "f\n\ng"], 400).tolist()
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerow(["x1", "label", "x2", "x3"])
    lines = []
    for index, (key, label) in enumerate(zip(keys, labels, strict=True)):
        lines.append(text.getvalue().count("\n") + 1)
        writer.writerows([[key[0], label, *key[1:]], *[[]] * (index % 97 == 0)])
    (tmp_path / "a.csv").write_bytes(text.getvalue().encode())
    assert read_fields(tmp_path / "a.csv", locate=True) == {
        "positions": lines,
        "row_indices": list(range(400)),
        "keys": keys,
        "labels": labels,
    }
    assert 0 < parsed_blocks.count(None) < len(parsed_blocks) / 2


@pytest.mark.parametrize(
    "bad_line", ["b,1,,3", "b,1,nan,3", "b,1,2", "b,1,2,3,4", ",1,2,3", '"b"c,1,2,3', "7.0,1,2,3"]
)
@pytest.mark.parametrize("bad_row", [0, 70, 99])
def test_bad_row_is_error_by_default_and_skipped_on_request(read_text, bad_line, bad_row):
    lines = [bad_line if row == bad_row else f"a{row},{row},2,3" for row in range(100)]
    text = "\n".join(["id,x1,x2,x3", *lines, ""])
    with pytest.raises(InvalidArgument, match=rf"line {bad_row + 2}\b"):
        read_text(text)
    fields = read_text(text, {"skip_bad_rows": True}, locate=True)
    good_rows = [row for row in range(100) if row != bad_row]
    assert fields["row_indices"] == good_rows == [key[0] for key in fields["keys"]]
    assert fields["ids"] == [f"a{row}" for row in good_rows]


def test_blank_row_between_vector_cells_is_skipped(read_text):
    rows = [f'a{row},"[{row},2,3]"' for row in range(100)]
    text = "\n".join(["id,key", *rows[:80], ",", *rows[80:], ""])
    assert read_text(text)["keys"] == [[row, 2, 3] for row in range(100)]


def test_unclosed_quote_is_never_skipped(read_text):
    with pytest.raises(InvalidArgument, match="line 3: a quoted cell is not closed"):
        read_text('x1,x2,x3,id\n1,2,3,a\n1,2,3,"b\n1,2,3,c\n', {"skip_bad_rows": True})
