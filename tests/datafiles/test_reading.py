import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from amserve import InvalidArgument, NotFound
from amserve.cli.datafiles import array_table, source
from tests.datafiles.reading import read_fields

KEYS = [[0.5, 1.25, -3], [1500.5, 0.125, 2]]
BASE_CSV = "id,x1,x2,x3,label\n007,0.5,1.25,-3,café\n8,1500.5,0.125,2,dog\n"
RECORDS = [
    {"id": "007", "key": KEYS[0], "label": "café"},
    {"id": 8, "key": KEYS[1], "label": "dog"},
]


DIALECT_VARIANTS = {
    "clean": BASE_CSV,
    "bom": "\ufeff" + BASE_CSV,
    "crlf": BASE_CSV.replace("\n", "\r\n"),
    "cr": BASE_CSV.replace("\n", "\r"),
    "no last line end": BASE_CSV.strip(),
    "tabs": BASE_CSV.replace(",", "\t"),
    "bars": BASE_CSV.replace(",", "|"),
    "spaces": BASE_CSV.replace(",", "  "),
    "semicolons": BASE_CSV.replace(",", ";"),
    "decimal commas": BASE_CSV.replace(",", ";").replace(".", ","),
    "padded": BASE_CSV.replace(",", " , "),
    "title": "Readings of May\n\n" + BASE_CSV,
    "padded title": "Readings,,,,\nExported,2024,,,\n,,,,\n" + BASE_CSV,
    "sep line": "sep=;\n" + BASE_CSV.replace(",", ";"),
    "empty rows": "\n" * 80 + BASE_CSV.replace("café\n", "café\n,,,,\n  \n") + ",,,,\n\n",
    "last separator": BASE_CSV.replace("\n", ",\n"),
    "upper case": BASE_CSV.replace("id,x1,x2,x3,label", "ID,X1,X2,X3,Label"),
    "reversed": "\n".join(",".join(line.split(",")[::-1]) for line in BASE_CSV.split()),
    "scattered": "x3,id,x1,label,x2\n-3,007,.5,café,+1.25\n2.,8,1.5005E3,dog,0.125",
    "quoted": "\n".join(",".join(f'"{c}"' for c in line.split(",")) for line in BASE_CSV.split()),
    "pandas": ",id,0,1,2,label\n0,007,0.5,1.25,-3,café\n1,8,1500.5,0.125,2,dog",
    "notes": 'id,x1,x2,x3,label,note\n007,0.5,1.25,−3,café,"a;\nb"\n8,1500.5,0.125,2,dog,',
    "json cell": 'id,vector,label\n007,"[0.5, 1.25, -3]",café\n8,"[1500.5,0.125,2]",dog',
    "numpy cell": 'id,e,label\n007,"[ 0.5  1.25\n -3. ]",café\n8,[1500.5 0.125 2.],dog',
    "list in tsv": "id\tkey\tlabel\n007\t[0.5,1.25,-3]\tcafé\n8\t[1500.5,0.125,2]\tdog",
    "json": '{"id":"007","key":[0.5,1.25,-3],"label":"café"}\n \n'
    '{"label":"dog","id":8,"key":["1500.5",0.125,2],"more":1}',
    "numpy scalars": 'id,key,label\n007,"[np.float32(0.5), np.float64(1.25), np.int64(-3)]",café\n'
    '8,"array([1500.5, 0.125,\n 2. ], dtype=float32)",dog',
    "tensor cell": 'id,e,label\n007,"tensor([[0.5, 1.25, -3.]])",café\n'
    "8,\"tensor([1500.5, 0.125, 2.], device='cuda:0')\",dog",
    "postgres array": 'id,e,label\n007,"{0.5,1.25,-3}",café\n8,"{1500.5,0.125,2}",dog',
    "tuple and R": 'id,key,label\n007,"(0.5, 1.25, -3)",café\n8,"c(1500.5, 0.125, 2)",dog',
    "bare vector": "id,key,label\n007,0.5 1.25 -3,café\n8,1500.5 0.125 2,dog",
    "bare vector in tsv": "id\tkey\tlabel\n007\t0.5,1.25,-3\tcafé\n8\t1500.5,0.125,2\tdog",
    "json array": json.dumps(RECORDS),
    "indented json array": json.dumps(RECORDS, indent=2),
    "indented json objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "json fields": '\ufeff{"id":"007","x2":1.25,"x1":0.5,"x3":-3,"label":"café"}\r\n'
    '{"id":8.0,"x1":1500.5,"x2":0.125,"x3":2,"label":"dog"}',
}


@pytest.mark.parametrize("chunk_bytes", [7, 1 << 18])
@pytest.mark.parametrize("content", DIALECT_VARIANTS.values(), ids=DIALECT_VARIANTS)
def test_dialect_variants_give_same_rows(read_text, content, chunk_bytes, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_BYTES", chunk_bytes)
    assert read_text(content, name="data") == {
        "keys": KEYS,
        "ids": ["007", 8],
        "labels": ["café", "dog"],
    }


@pytest.mark.parametrize(
    "content",
    [
        "0.5,1.25,-3\n1500.5,0.125,2",
        "0,5;1,25;-3\n1500,5;0,125;2",
        "# a b c\n5.0e-01 1.25e+00 -3.0e+00\n1.5005e+03 1.25e-01 2.0e+00",
        "Readings\n0.5,1.25,-3\n1500.5,0.125,2",
        "0,1,2\n0.5,1.25,-3\n1500.5,0.125,2",
        "[0.5,1.25,-3]\n[1500.5,0.125,2]",
        "[[0.5,1.25,-3],[1500.5,0.125,2]]",
        '"{0.5,1.25,-3}"\n"{1500.5,0.125,2}"',
    ],
)
def test_numeric_only_file_keeps_every_row(read_text, content):
    assert read_text(content, name="data") == {"keys": KEYS}


def test_headerless_file_takes_label_by_position(read_text):
    rows = read_text("5.1,3.5,1.4,setosa\n7,3.2,4.5,other", label="-1")
    assert rows["labels"] == ["setosa", "other"]


INVALID_FILES = [
    (BASE_CSV.replace("0.125", ""), {}, "line 3, column 'x2': the number is missing"),
    (BASE_CSV.replace("0.125", "n/a"), {}, "line 3, column 'x2': 'n/a' is not a number"),
    (BASE_CSV.replace("0.125", "nan"), {}, "line 3, column 'x2': NaN is not a finite"),
    (BASE_CSV.replace("0.125", "1e39"), {}, "line 3, column 'x2': 1e39 is not a finite"),
    (BASE_CSV.replace("1500.5", '"1,500"'), {}, "line 3, column 'x1'.*--decimal ,"),
    (
        BASE_CSV.replace(",dog", ""),
        {},
        "line 3, column 'label': expected 5 cells, got 4",
    ),
    (BASE_CSV.replace("dog", "dog,1") + "9,1,2,3,a", {}, "line 3: expected 5 cells.* got 6"),
    (BASE_CSV.replace("dog", '"dog') + "9,1,2,3,a", {}, "line 3: a quoted cell is not closed"),
    (BASE_CSV.replace("8,", ","), {}, "line 3, column 'id': the id is missing"),
    (BASE_CSV.replace("8,", "8.0,"), {}, "line 3, column 'id'.*--id-type"),
    (BASE_CSV + "Total,1501,1.375,-1,", {}, "line 4: the last row looks like totals"),
    (BASE_CSV.encode("cp1252"), {}, "line 2: this is not utf-8 text.*--encoding"),
    (BASE_CSV, {"key_dim": 4}, "expected a key of 4 numbers, got 3"),
    (BASE_CSV, {"label": "lable"}, "--label: no column is named 'lable'; did you mean 'label'"),
    (BASE_CSV, {"key": "1:3", "id": "id"}, "column 'id' is named by both"),
    (BASE_CSV, {"key": "2:9"}, "there is no column 9"),
    (
        BASE_CSV,
        {"weight": "x3", "key_dim": 2},
        "line 2, column 'x3': a weight must not be negative",
    ),
    ("x1;x2;x3\n1,500;2;3", {}, "line 2, column 'x1'.*--decimal ,"),
    ("0,1,2\n3,4,5", {}, "line 1: .*--header or --no-header"),
    ("1,oops,2\n3,4,5", {}, "line 1: .*--header or --no-header"),
    ("1,2\n3,4,5\n6,7,8", {"key_dim": 2}, "line 2: expected 2 cells"),
    ("7,1,2,3\n8,4,5,6", {}, "expected a key of 3 numbers, got 4"),
    ("user_id,x1,x2\n7,1,2", {}, "expected a key of 3 numbers, got 2"),
    (",x1,x2\n0,1,2", {}, "expected a key of 3 numbers, got 2"),
    ("x1,x2,x3,class\n1,2,3,0", {}, "'class' would be ignored"),
    ("wind,rain,sun\n1,2,3", {}, "--key 'wind,rain,sun'"),
    ("wind,rain,fog\n1,2,3", {"key_names": ["sun", "wind", "rain"]}, "has a column 'sun'"),
    ('{"key":[1,2,3]}\n{"key":[1,2]}', {}, "line 2, column 'key': expected 3 numbers, got 2"),
    ('{"key":[1,2,3]}\n{"key":[1,null,2]}', {}, "line 2, column 'key': item 2 of the list"),
    ('{"key":[1,2,3]}\n{"kye":[1,2,3]}', {}, "line 2, column 'key': the number is missing"),
    ('{"key":[1,2,3]}\n{"key":[1,2,3],}', {}, "line 2: JSON is malformed.*at column 15"),
    ('{"key":[1,2,3],"id":1.5}', {}, "line 1, column 'id': the id must be text or an integer"),
    ('[{"key":[1,2,3]},{"key":[1,2]}]', {}, "row 1, column 'key': expected 3 numbers"),
    ('[\n{"key":[1,2,3]},\n', {}, "row 1: JSON is malformed"),
    ('[{"key":[1,2,3]}]\n[{"key":[1,2,3]}]', {}, "row 1: JSON is malformed"),
    ('{"key":[1,2,3]}\n{"key":[1,NaN,3]}', {}, "line 2, column 'key': item 2 .*NaN"),
    ('{"key":[1,2,3],"label":NaN}', {}, "line 1, column 'label': .*NaN"),
    ('{"key":[1,2,3],"payload":NaN}', {}, "line 1, column 'payload': .*NaN"),
    ("id,key\na,[1. ... 3.]", {}, "line 2, column 'key': .*truncated"),
    ("(1,2,3)\n(4,5,6)", {"key_dim": None}, "line 1, column 1: .*not a number"),
    ("3 3\na 1 2 3\nb 4 5 6", {}, "declares 3 rows, but 2 follow"),
    ("2 3\na 1 2 3\nb 4 5 6 7", {}, "line 3: expected a word and 3 numbers"),
]


@pytest.mark.parametrize(("content", "keywords", "message"), INVALID_FILES)
def test_invalid_file_error_names_location_and_cause(read_text, content, keywords, message):
    with pytest.raises(InvalidArgument, match=message):
        read_text(content, name="data", **keywords)


def test_options_resolve_ambiguous_files(read_text):
    assert read_text("0,1,2\n3,4,5", {"header": False})["keys"] == [[0, 1, 2], [3, 4, 5]]
    assert read_text("0,1,2\n3,4,5", {"header": True})["keys"] == [[3, 4, 5]]
    assert read_text("x1;x2;x3\n1,500;2;3", {"decimal": ","})["keys"] == [[1.5, 2, 3]]
    assert read_text(BASE_CSV.encode("utf-16"), {"encoding": "utf-16"})["labels"] == ["café", "dog"]
    assert read_text("9,9,9\n" + BASE_CSV, {"skip_lines": 1})["keys"] == KEYS
    assert read_text(BASE_CSV, identifier_types={"id": "text"})["ids"] == ["007", "8"]
    assert read_text(BASE_CSV.replace("8,", "8.0e+00,"), identifier_types={"id": "integer"})[
        "ids"
    ] == [7, 8]


def test_json_role_field_absent_from_first_rows_is_error(read_text, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_BYTES", 8)
    with pytest.raises(InvalidArgument, match="line 2: the first rows have no field 'label'"):
        read_text('{"key":[1,2,3]}\n{"key":[1,2,3],"label":"a"}\n', name="a.jsonl")


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("b,A,f1", [2, 1, 4]),
        ("2:4", [2, 3, 4]),
        ("2-4", [2, 3, 4]),
        ("a:f10", [1, 2, 3]),
        ("f*", [4, 5, 3]),
        ("3:", [3, 4, 5]),
        ("3:1", [3, 2, 1]),
    ],
)
def test_selector_lists_ranges_and_patterns(read_text, selector, expected):
    assert read_text("a,b,f10,f1,f2\n1,2,3,4,5", key=selector)["keys"] == [expected]


def test_key_names_define_column_order(read_text):
    names = ["sun", "wind", "rain"]
    for selectors in ({}, {"key": "1:3"}):
        assert read_text("Wind,rain,sun,fog\n1,2,3,4", key_names=names, **selectors)["keys"] == [
            [3, 1, 2]
        ]


def test_key_pattern_excludes_id_and_label(read_text):
    assert read_text("id,x1,x2,x3,y\n7,1,2,3,0", key="*", label="y")["keys"] == [[1, 2, 3]]


labels_text = st.text(
    st.characters(codec="utf-8", exclude_characters="\r\0") | st.sampled_from(',;"\n'), max_size=8
).map("w{}w".format)
tables = st.integers(1, 6).flatmap(
    lambda rows: st.tuples(
        arrays(np.float32, (rows, 3), elements=st.floats(-(2.0**49), 2.0**49, width=32)),
        st.lists(labels_text | st.integers(), min_size=rows, max_size=rows),
    )
)


@given(tables, st.sampled_from(",;\t"), st.sampled_from([0, 20]))
def test_reads_pandas_csv_and_json_lines(tmp_path_factory, table, separator, note_count):
    (keys, labels), directory = table, tmp_path_factory.mktemp("round")
    frame = pd.DataFrame(keys, columns=["x1", "x2", "x3"]).assign(label=pd.array(labels, object))
    frame = frame.assign(**{f"note{n}": 'a "b",;\t' for n in range(note_count)})
    frame.to_csv(directory / "a.csv", sep=separator)
    rows = (json.dumps({"key": k, "label": n}) for k, n in zip(keys.tolist(), labels, strict=True))
    (directory / "a.jsonl").write_text("\n".join(rows))
    for name in ("a.csv", "a.jsonl"):
        assert read_fields(directory / name) == {"keys": keys.tolist(), "labels": labels}


def test_line_numbers_span_chunks_and_quoted_newlines(read_text, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_BYTES", 64)
    file = io.StringIO()
    rows = [[n, 1, 2, "a\nb" if n % 10 == 0 else "c"] for n in range(100)]
    csv.writer(file).writerows([["x1", "x2", "x3", "label"], *rows, [1, "?", 3, "d"]])
    with pytest.raises(InvalidArgument, match="line 112, column 'x2'"):
        read_text(file.getvalue())


MATRIX = np.arange(60).reshape(20, 3)


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "f2", "u1", "U4"])
@pytest.mark.parametrize("order", "CF")
def test_npy_dtypes_and_memory_orders(tmp_path, dtype, order, monkeypatch):
    monkeypatch.setattr(array_table, "_BLOCK_ROWS", 7)
    keys, labels = np.array(MATRIX, dtype, order=order), np.array(["007", "7"] * 10)
    np.save(tmp_path / "a.npy", keys)
    np.save(tmp_path / "y.npy", labels)
    np.savez_compressed(tmp_path / "a.npz", keys=keys, labels=labels, version=3)
    expected = {"keys": MATRIX.tolist(), "labels": labels.tolist()}
    assert read_fields(tmp_path / "a.npy", label=str(tmp_path / "y.npy")) == expected
    assert read_fields(tmp_path / "a.npz") == expected


def test_npy_shapes_and_records(tmp_path):
    def save_and_read(array, **keywords):
        np.save(tmp_path / "a.npy", array)
        return read_fields(tmp_path / "a.npy", **keywords)

    assert save_and_read(np.arange(3.0)) == {"keys": [[0, 1, 2]]}
    assert save_and_read(np.asfortranarray(MATRIX.reshape(10, 2, 3)), key_dim=6)["keys"][1][:2] == [
        6,
        7,
    ]
    assert save_and_read(MATRIX[:1] / 1, key_dim=2, label="3") == {"keys": [[0, 1]], "labels": [2]}
    records = np.array([(5, [1, 2, 3])], [("id", "i8"), ("key", "f4", 3)])
    assert save_and_read(records) == {"keys": [[1, 2, 3]], "ids": [5]}
    np.savez(tmp_path / "a.npz", x=MATRIX, y=MATRIX[:, 0], x_test=MATRIX[:2])
    assert read_fields(tmp_path / "a.npz", key="x", label="y")["labels"] == MATRIX[:, 0].tolist()
    with pytest.raises(InvalidArgument, match="'x_test' has 2 rows"):
        read_fields(tmp_path / "a.npz")


def test_invalid_npy_is_rejected(tmp_path):
    path = tmp_path / "a.npy"
    with pytest.raises(NotFound):
        read_fields(path)
    np.save(path, MATRIX.astype(object))
    with pytest.raises(InvalidArgument, match="pickled"):
        read_fields(path)
    np.save(path, np.where(MATRIX == 13, np.inf, MATRIX).astype("f2"))
    with pytest.raises(InvalidArgument, match="row 4, column 2: inf"):
        read_fields(path)
    np.save(path, MATRIX)
    data = path.read_bytes()
    for length in (0, 5, 40, len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(InvalidArgument, match="damaged"):
            read_fields(path)
