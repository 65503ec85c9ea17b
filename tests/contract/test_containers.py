"""Every common container gives the same result as a float32 array or a list."""

import subprocess
import sys
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import amserve
from amserve import InvalidArgument

# Multiples of 1/4 are exact in every floating-point type.
KEYS = np.float32([[1, 0, 2.5], [0, -3, 0.25], [4, 1, 0], [-2, 0.5, 1]])
COLUMNS = dict(zip("abc", KEYS.T, strict=True))
FIXED_LIST = pa.list_(pa.float32(), 3)


class DlpackOnly:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class ArrowStreamOnly:
    def __init__(self, data):
        self.__arrow_c_stream__ = data.__arrow_c_stream__


def create_tensor(data, dtype="float32", **keywords):
    torch = pytest.importorskip("torch")
    return torch.tensor(data, dtype=getattr(torch, dtype), **keywords)


FRAMES = {
    "pandas": pd.DataFrame,
    "pandas-nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas-arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "polars-lazy": pl.LazyFrame,
    "arrow-table": pa.table,
    "arrow-batch": pa.record_batch,
    "arrow-reader": lambda columns: pa.table(columns).to_reader(),
    "arrow-c-stream": lambda columns: ArrowStreamOnly(pa.table(columns)),
    "dict": dict,
    "structured": lambda columns: pd.DataFrame(columns).to_records(index=False).view(np.ndarray),
}
MATRICES = {
    "float16": lambda: KEYS.astype(np.float16),
    "big-endian": lambda: KEYS.astype(">f8"),
    "object": lambda: KEYS.astype(object),
    "decimals": lambda: [[Decimal(x) for x in row] for row in KEYS.tolist()],
    "generator": lambda: iter(KEYS),
    "pandas-arrays": lambda: pd.Series(list(KEYS), index=list("wxyz")),
    "pandas-lists": lambda: pd.Series(KEYS.tolist()),
    "pandas-list-column": lambda: pd.DataFrame({"embedding": list(KEYS)}),
    "pandas-arrow-lists": lambda: pd.Series(KEYS.tolist(), dtype=pd.ArrowDtype(FIXED_LIST)),
    "pandas-unnamed": lambda: pd.DataFrame(KEYS),
    "pandas-sparse": lambda: pd.DataFrame(KEYS).astype(pd.SparseDtype(float, 0)),
    "polars-arrays": lambda: pl.Series(KEYS),
    "polars-lists": lambda: pl.Series(KEYS.tolist()),
    "polars-mixed": lambda: pl.DataFrame({"pair": KEYS[:, :2], "last": KEYS[:, 2]}),
    "arrow-lists": lambda: pa.array([[9, 9, 9], *KEYS.tolist()])[1:],
    "arrow-chunks": lambda: pa.chunked_array([KEYS[:1].tolist(), KEYS[1:].tolist()], FIXED_LIST),
    "arrow-tensors": lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(KEYS),
    "arrow-scalars": lambda: list(pa.array(KEYS.tolist())),
    "arrow-c-column": lambda: ArrowStreamOnly(pa.chunked_array([KEYS.tolist()])),
    "csr-matrix": lambda: scipy.sparse.csr_matrix(KEYS),
    "coo-array": lambda: scipy.sparse.coo_array(KEYS),
    "sparse-rows": lambda: list(scipy.sparse.csr_matrix(KEYS)),
    "dlpack": lambda: DlpackOnly(KEYS),
    "torch-grad": lambda: create_tensor(KEYS, requires_grad=True),
    "torch-bfloat16": lambda: create_tensor(KEYS, "bfloat16"),
    "torch-sparse": lambda: create_tensor(KEYS).to_sparse(),
    "torch-rows": lambda: list(create_tensor(KEYS, requires_grad=True)),
} | {name: lambda build=build: build(COLUMNS) for name, build in FRAMES.items()}
SEQUENCES = {
    "object-array": lambda items: np.array(items, object),
    "column-vector": lambda items: np.array(items, object)[:, None],
    "pandas": pd.Series,
    "pandas-nullable": lambda items: pd.Series(items).convert_dtypes(),
    "pandas-categorical": pd.Categorical,
    "pandas-frame": lambda items: pd.DataFrame({"x": items}),
    "polars": pl.Series,
    "polars-frame": lambda items: pl.DataFrame({"x": items}),
    "arrow": pa.array,
    "arrow-dictionary": lambda items: pa.array(items).dictionary_encode(),
    "arrow-scalars": lambda items: list(pa.array(items)),
    "arrow-table": lambda items: pa.table({"x": items}),
    "arrow-c-stream": lambda items: ArrowStreamOnly(pa.chunked_array([items])),
}


@pytest.fixture
def channel():
    with amserve.open() as database:
        yield database.create("c", "sparse", key_dim=3, value_dim=3)


@pytest.mark.parametrize("build", MATRICES.values(), ids=MATRICES)
def test_vectors_match_float32_array(build):
    channel = amserve.open().create("c", "total", key_dim=3)
    channel.store(build(), build(), ids=range(4))
    entries = channel.get(range(4))
    assert np.array_equal([entry.key for entry in entries], KEYS)
    assert np.array_equal([entry.value for entry in entries], KEYS)
    assert channel.recall(build(), min_score=0.999).ids == [0, 1, 2, 3]


@pytest.mark.parametrize("build", SEQUENCES.values(), ids=SEQUENCES)
def test_identifiers_and_payloads_match_list(channel, build):
    ids, labels, payloads = [7, -1, 1 << 60, 0], ["x", None, "7", "y"], [b"a\0", None, b"", b"d"]
    assert channel.store(KEYS, None, build(labels), build(payloads), build(ids)) == ids
    entries = channel.get(build(ids))
    assert [(e.id, e.label, e.payload) for e in entries] == list(
        zip(ids, labels, payloads, strict=True)
    )
    assert channel.delete(build(ids)) == 4


@pytest.mark.parametrize("build", SEQUENCES.values(), ids=SEQUENCES)
def test_weights_match_list(build):
    weights, db = [0.5, 2.0, 0.0, 1.0], amserve.open()
    actual, expected = (db.create(name, "elm", key_dim=3, value_dim=1) for name in "ab")
    actual.train(KEYS, build([1.0, 2.0, 3.0, 4.0]), weights=build(weights))
    expected.train(KEYS, [1, 2, 3, 4], weights=weights)
    assert np.array_equal(actual.recall(KEYS).values, expected.recall(KEYS).values)


def test_tensor_identifiers(channel):
    ids = create_tensor([3, 4, 5, 6], "int64")
    assert channel.store(KEYS, labels=ids.float(), ids=ids) == [3, 4, 5, 6]
    assert channel.get(ids[1]).label == 4
    assert channel.delete(list(ids)) == 4


def test_uuids_become_text_and_integral_floats_become_integers(db):
    channel, identifier = db.create("c", "sparse", key_dim=3), uuid.UUID(int=5)
    assert channel.store(KEYS[0], labels=np.float64(1), ids=identifier, scope=identifier) == str(
        identifier
    )
    label = channel.get(str(identifier), scope=str(identifier)).label
    assert (label, type(label)) == (1, int)
    for invalid in (0.5, np.inf, 2.0**53, 1j):
        with pytest.raises(InvalidArgument) as caught:
            channel.store(KEYS[:2], labels=[0.0, invalid])
        assert (caught.value.argument, caught.value.row) == ("labels", 1)
    with pytest.raises(InvalidArgument, match="scope is missing"):
        channel.count(scope=float("nan"))


@pytest.mark.parametrize("build", FRAMES.values(), ids=FRAMES)
def test_columns_are_matched_by_name(db, build):
    channel = db.create("c", "total", key_dim=3, key_names=list("abc"))
    shuffled = {"c": COLUMNS["c"], "note": list("wxyz"), "a": COLUMNS["a"], "b": COLUMNS["b"]}
    channel.store(build(shuffled), ids=range(4))
    assert np.array_equal([entry.key for entry in channel.get(range(4))], KEYS)
    with pytest.raises(InvalidArgument, match="column 'b' that is missing"):
        channel.recall(build({"a": COLUMNS["a"], "c": COLUMNS["c"], "d": COLUMNS["b"]}))


def test_named_rows_follow_the_first_row(channel):
    rows = [{"a": 1, "b": 2, "c": 3}, {"c": 6, "b": 5, "a": 4}]
    channel.store(rows, ids=[0, 1])
    assert channel.get(1).key.tolist() == pytest.approx([4, 5, 6])


@pytest.mark.parametrize("build", FRAMES.values(), ids=FRAMES)
@pytest.mark.parametrize(
    ("column", "cause", "row"),
    [
        (["1", "2", "3", "4"], "text", None),
        (np.arange(4).astype("M8[ms]"), "datetime|Timestamp", None),
        ([1.0, 2.0, None, 4.0], "missing", 2),
    ],
)
def test_invalid_column_is_named(channel, build, column, cause, row):
    with pytest.raises(InvalidArgument, match=cause) as caught:
        channel.store(build(COLUMNS | {"b": column}))
    assert "column 'b'" in str(caught.value)
    assert (caught.value.argument, caught.value.row, channel.count()) == ("keys", row, 0)


@pytest.mark.parametrize("build", [list, pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize("cell", [None, [1.0, 2.0]])
def test_invalid_vector_cell_is_located(channel, build, cell):
    with pytest.raises(InvalidArgument) as caught:
        channel.recall(build([[1.0, 2.0, 3.0], cell]))
    assert (caught.value.argument, caught.value.row) == ("cues", 1)


def test_huge_sparse_matrix_is_rejected_before_densifying(channel):
    with pytest.raises(InvalidArgument) as caught:
        channel.store(scipy.sparse.coo_array((10**7, 10**6)))
    assert caught.value.limit == 2 << 30


def test_conversion_imports_no_unused_library():
    script = """
import sys, amserve, polars
channel = amserve.open().create("c", "sparse", key_dim=2)
channel.store([[1, 2]], ids=[0])
assert "narwhals" not in sys.modules
channel.store(polars.DataFrame({"a": [1.0], "b": [3]}), ids=polars.Series([1]))
assert not {"pandas", "pyarrow", "scipy.sparse", "scipy.linalg", "torch"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("kind", ["sparse", "elm", "chain", "total"])
def test_store_rejects_keys_that_float32_would_merge(db, kind):
    channel = db.create("c", kind, key_dim=2)
    with pytest.raises(InvalidArgument, match="equal in float32") as caught:
        channel.store([[1.8e9 + t + 0.5, 1] for t in range(100)], labels=range(100))
    assert (caught.value.row, caught.value.other_row) == (0, 1)
    with pytest.raises(InvalidArgument, match="integer 1800000001 at index 0"):
        channel.store([1.8e9 + 1, 1], labels=0)
    assert channel.count() == 0


@given(st.integers(-(10**12), 10**12))
def test_stored_integer_is_exact_or_rejected(number):
    channel = amserve.open().create("c", "sparse", key_dim=2, value_dim=1)
    if int(np.float32(number)) == number:
        channel.store([1, 2], number, ids=0)
        assert int(channel.get(0).value[0]) == number
    else:
        with pytest.raises(InvalidArgument) as caught:
            channel.store([[1, 2], [2, 1]], [0, number])
        assert (caught.value.argument, caught.value.row) == ("values", 1)


def test_store_accepts_ordinary_rounding(channel):
    measurements = np.random.default_rng(0).standard_normal((50, 3)) * 1e12
    channel.store(np.vstack([measurements, measurements]))
    channel.store([1e12, 1e15, 0.1])
    channel.store(np.float32([123456789, 1, 1]))
    assert channel.count() == 52


def test_first_frame_sets_the_column_order(db):
    frame = pd.DataFrame(np.random.default_rng(0).random((200, 2)), columns=["a", "b"])
    channel = db.create("c", "elm", key_dim=2, value_dim=1)
    channel.train(frame, frame["a"].set_axis(list(map(str, range(200)))))
    options = channel.info()["options"]
    assert (options["key_names"], options["value_names"]) == (["a", "b"], None)
    expected = channel.recall(frame.to_numpy()).values
    for swapped in (frame[["b", "a"]], pa.table(frame[["b", "a"]])):
        assert np.array_equal(channel.recall(swapped).values, expected)
