"""Filtered recall of the `sparse` kind, against an exhaustive float64 search of the same rows."""

import numpy as np
import pytest

import amserve
from tests.support.vectors import generate_unit_rows, normalise_rows

ENTRY_COUNT, KEY_DIM, CLUSTER_COUNT = 20_000, 160, 400
CLUSTERS = np.arange(ENTRY_COUNT) % CLUSTER_COUNT
KEYS = normalise_rows(
    generate_unit_rows(CLUSTER_COUNT, KEY_DIM, 1)[CLUSTERS]
    + generate_unit_rows(ENTRY_COUNT, KEY_DIM)
)
CUES = normalise_rows(KEYS[:CLUSTER_COUNT] + 0.6 * generate_unit_rows(CLUSTER_COUNT, KEY_DIM, 2))
# Metadata fields with values in [0, 1000). A filter on "cluster" excludes whole neighbourhoods.
FIELDS = {
    "random": np.random.default_rng(1).integers(1000, size=ENTRY_COUNT),
    "cluster": CLUSTERS * 1000 // CLUSTER_COUNT,
}


@pytest.fixture(scope="module")
def channel():
    with amserve.open() as db:
        channel = db.create("c", kind="sparse", key_dim=KEY_DIM)
        # Overwrites and another scope add ineligible rows, and make rows differ from slots.
        channel.store(CUES, ids=np.arange(len(CUES)), metadata=[{"random": 0}] * len(CUES))
        channel.store(CUES, metadata=[{"random": 0, "cluster": 0}] * len(CUES), scope="other")
        metadata = [
            {name: int(values[row]) for name, values in FIELDS.items()}
            for row in range(ENTRY_COUNT)
        ]
        channel.store(KEYS, ids=np.arange(ENTRY_COUNT), metadata=metadata)
        yield channel


@pytest.mark.parametrize("limit", [900, 500, 200, 50, 5])
@pytest.mark.parametrize("field", FIELDS)
def test_filtered_recall_matches_exhaustive_search(channel, field, limit):
    rows, where = np.flatnonzero(FIELDS[field] < limit), {field: {"$lt": limit}}
    expected = rows[(np.float64(CUES) @ KEYS[rows].T).argmax(axis=1)]
    actual = channel.recall(CUES, where=where, min_score=-1).ids
    assert np.isin(actual, rows).all()
    assert np.mean(actual == expected) >= 0.95
    assert channel.recall(KEYS[rows[:200]], where=where).ids == rows[:200].tolist()


def test_filter_with_fewer_than_k_entries_returns_all_of_them(channel):
    rows = np.flatnonzero((FIELDS["cluster"] == 0) & (FIELDS["random"] < 100))
    where = {"cluster": 0, "random": {"$lt": 100}}
    ids = channel.recall(CUES[7], k=20, where=where, min_score=-1).ids
    assert 0 < len(rows) < 20
    assert ids == [*rows[np.argsort(-KEYS[rows] @ CUES[7])], *[None] * (20 - len(rows))]
