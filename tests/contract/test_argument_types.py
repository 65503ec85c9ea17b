"""Values of other libraries, and of the wrong type, in metadata, filters, flags and options."""

import datetime
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import amserve
from amserve.api.categories import encode_category
from amserve.api.frames import needs_alignment

KEY = [1.0, 0.0]


@pytest.fixture
def channel():
    with amserve.open() as db:
        yield db.create("cache", "sparse", key_dim=2)


@pytest.mark.parametrize("container", [np.array, pd.Series, pl.Series, pa.array, set])
def test_metadata_and_filters_take_any_column(channel, container):
    document_id = uuid.UUID(int=7)
    metadata = {"tags": container(["a"]), "document": document_id, "seen": pd.NaT}
    channel.store(KEY, ids="x", metadata=metadata)
    assert channel.get("x").metadata == {"tags": ["a"], "document": str(document_id)}
    assert channel.count(where={"tags": {"$in": container(["a", "b"])}}) == 1
    assert channel.count(where={"document": document_id}) == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"seen": datetime.date(2020, 1, 1)}, "date in field 'seen'.*Unix time"),
        ({"seen": np.datetime64(1, "ns")}, "datetime64 in field 'seen'"),
        ({"size": np.inf}, "inf in field 'size'"),
        ({7: "a"}, "field name 7"),
    ],
)
def test_an_unsupported_value_is_reported_with_its_field(channel, fields, cause):
    with pytest.raises(amserve.InvalidArgument, match=cause):
        channel.store(KEY, metadata=fields)
    with pytest.raises(amserve.InvalidArgument, match=cause):
        channel.count(where={name: {"$gt": value} for name, value in fields.items()})


def test_text_is_not_a_flag(channel, tmp_path):
    channel.store(KEY, scope="acme", metadata={"a": 1})
    with pytest.raises(amserve.InvalidArgument, match="all_scopes"):
        channel.delete(where={"a": 1}, all_scopes="false")
    with pytest.raises(amserve.InvalidArgument, match="include_training_rows"):
        channel.snapshot(tmp_path / "snapshot", "no")
    assert channel.count(all_scopes=np.True_) == 1


@pytest.mark.filterwarnings("error")
def test_a_returned_score_serves_as_a_threshold(channel):
    channel.configure(min_score=np.float32(0.5))
    assert channel.info()["min_score"] == 0.5


def test_rows_without_elements_are_rejected(db):
    with pytest.raises(amserve.InvalidArgument, match="0 elements"):
        db.create("cache", "sparse", key_dim=2).recall([[]])


def test_categories_of_other_types():
    assert encode_category(b"Rome") == encode_category("Rome")
    assert encode_category(10**400) == encode_category(str(10**400))
    assert np.isnan(encode_category(pd.NaT))


def test_a_list_of_numpy_numbers_needs_no_info_call():
    assert not needs_alignment(list(np.ones(3, np.float32)))
    assert needs_alignment([[1.0, float("nan")], [2.0, "Rome"]])
