"""Categorical columns and missing cells in front of every kind."""

import numpy as np
import pytest

import amserve
from amserve.api.errors import InvalidArgument

OPTIONS = {"key_names": ["size", "zone", "year"], "categorical": ["zone"], "missing": "impute"}


def create_table(row_count, zone_count=200, seed=0):
    """Return keys with gaps, and values that are linear in their one-hot encoding."""
    rng = np.random.default_rng(seed)
    size, year = rng.normal(size=row_count), rng.normal(2020, 3, row_count)
    zones = rng.integers(zone_count, size=row_count)
    is_missing = rng.random(row_count) < 0.2
    effects = np.random.default_rng(99).normal(size=zone_count)
    values = size + effects[zones] + np.where(is_missing, 2, (year - 2020) / 3)
    keys = np.column_stack([size, zones * 7919 - 5000, np.where(is_missing, np.nan, year)])
    return keys.astype("f4"), values.astype("f4")[:, None]


@pytest.fixture
def db():
    with amserve.open() as database:
        yield database


def test_learns_hundreds_of_categories_and_informative_gaps(db):
    channel = db.create("c", "elm", key_dim=3, value_dim=1, width=2048, **OPTIONS)
    channel.train(*create_table(2000))
    cues, expected = create_table(500, seed=1)
    assert np.abs(channel.recall(cues).values - expected).mean() < 0.25 * expected.std()


@pytest.mark.parametrize("kind", ["elm", "total", "chain", "sparse"])
def test_entries_hold_while_training_changes_the_statistics(db, kind, tmp_path):
    has_values = kind in ("elm", "total")
    channel = db.create("c", kind, key_dim=3, value_dim=1 if has_values else None, **OPTIONS)
    keys, values = create_table(120, zone_count=30)
    keys[:, 2] -= 2020
    keys[0, 1] = np.nan

    def get_targets(rows):
        return {"values": values[rows]} if has_values else {"labels": (values[rows, 0] > 0) * 1}

    channel.store(keys[:20], ids=range(20), **get_targets(slice(20)))
    if kind != "sparse":
        channel.train(keys[20:], **get_targets(slice(20, None)))
    channel.snapshot(tmp_path / "c")
    for copy in (channel, db.restore("restored", tmp_path / "c")):
        assert copy.recall(keys[:20]).ids == list(range(20))
        np.testing.assert_array_equal([entry.key for entry in copy.get(range(20))], keys[:20])


def test_result_is_independent_of_batches(db):
    keys, values = create_table(150)
    whole, split = (db.create(n, "switchnet", key_dim=3, value_dim=1, **OPTIONS) for n in "ab")
    whole.train(keys, values)
    for rows in np.split(np.arange(150), [1, 2, 40, 41]):
        split.train(keys[rows], values[rows])
    np.testing.assert_array_equal(whole.recall(keys).values, split.recall(keys).values)


def test_more_categories_than_columns_stay_distinct(db):
    channel = db.create("c", "sparse", key_dim=1, categorical=[0])
    keys = np.arange(2000, dtype="f4")[:, None]
    channel.store(keys, ids=range(2000))
    assert channel.recall(keys).ids == list(range(2000))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ([np.nan, 1], "row 1 contains NaN in column 0"),
        ([1, 0.5], "row 1 contains 0.5 in the categorical column 1"),
        ([1, 2**25], "row 1 contains .* in the categorical column 1"),
        ([np.inf, np.nan], "row 1 contains NaN, infinity"),
    ],
)
def test_invalid_cells_are_rejected(db, key, message):
    channel = db.create("c", "switchnet", key_dim=2, categorical=[1])
    with pytest.raises(InvalidArgument, match=message):
        channel.train(np.array([[0, np.nan], key], "f4"), labels=[0, 1])
    assert channel.info()["details"]["rows_learnt"] == 0


@pytest.mark.parametrize("categorical", [["city"], [2], [-1], [0, 0]])
def test_invalid_columns_are_rejected(db, categorical):
    with pytest.raises(InvalidArgument, match="categorical has"):
        db.create("c", "elm", key_dim=2, categorical=categorical)


@pytest.mark.parametrize("is_restored", [False, True])
def test_scopes_hold_the_same_row_independently(db, is_restored, tmp_path):
    channel, row = db.create("c", "chain", **OPTIONS), [1.0, 5.0, np.nan]
    channel.store(row, labels="x", ids="a", scope="A")
    channel.train([[1.0, 5.0, 2000.0]] * 8, labels=["y"] * 8)  # changes the encoding of `row`
    channel.store(row, labels="x", ids="b", scope="B")
    channel.train([[1.0, 6.0, -900.0]] * 30, labels=["y"] * 30)
    if is_restored:
        channel.snapshot(tmp_path / "c")
        channel = db.restore("copy", tmp_path / "c")
    assert channel.recall(row, min_score=1, scope="A").ids == "a"
    channel.delete("a", scope="A")
    assert channel.recall(row, min_score=1, scope="B").ids == "b"
