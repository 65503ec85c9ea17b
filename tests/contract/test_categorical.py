"""Categorical columns and missing cells, from every kind of input."""

import zlib

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import amserve

COLUMNS = {"size": [1.5, None, 3.0], "city": ["Oslo", "Lima", None], "zone": [7, 8, 1 << 30]}
ROWS = [list(row) for row in zip(*COLUMNS.values(), strict=True)]
INPUTS = {
    "pandas": lambda: pd.DataFrame(COLUMNS)[["zone", "city", "size"]],
    "pandas categories": lambda: pd.DataFrame(COLUMNS).astype({"city": "category"}),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "arrow": lambda: pa.table(COLUMNS),
    "dict": lambda: COLUMNS,
    "dicts": lambda: [dict(zip(COLUMNS, row, strict=True)) for row in ROWS],
    "lists": lambda: ROWS,
    "objects": lambda: np.array(ROWS, object),
}
OPTIONS = {"key_names": list(COLUMNS), "categorical": ["city", "zone"]}


def hash_text(text):
    return zlib.crc32(text.encode()) % 2**24


@pytest.mark.parametrize("build_input", INPUTS.values(), ids=INPUTS)
def test_every_input_gives_the_documented_codes(build_input):
    channel = amserve.open().create("c", "elm", **OPTIONS, missing="impute")
    channel.store(build_input(), labels=["a", "b", "c"], ids=[0, 1, 2])
    expected = [
        [1.5, hash_text("Oslo"), 7],
        [np.nan, hash_text("Lima"), 8],
        [3, np.nan, hash_text(str(1 << 30))],
    ]
    np.testing.assert_array_equal([entry.key for entry in channel.get([0, 1, 2])], expected)


def test_a_category_is_learnt_and_recalled_by_its_text(db):
    rng = np.random.default_rng(0)
    cities = rng.choice(["Oslo", "Lima"], 200)
    frame = pd.DataFrame({"size": rng.random(200), "city": cities, "zone": 1})
    channel = db.create("c", "elm", **OPTIONS)
    channel.train(frame, labels=[city.lower() for city in cities])
    for cue in ([0.5, "Lima", "1"], {"city": "Lima", "zone": 1, "size": 0.5}, frame.iloc[0]):
        expected = cue["city"].lower() if isinstance(cue, pd.Series) else "lima"
        assert channel.recall(cue, min_score=-1).labels == expected
    with pytest.raises(amserve.InvalidArgument, match="size"):
        channel.recall([None, "Lima", 1])
    with pytest.raises(amserve.InvalidArgument, match="column 0"):
        channel.recall(["large", "Lima", 1])
