"""Filters on many entries, compared with an evaluation of one dict at a time."""

import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyroaring import BitMap

import amserve
from amserve.engine.metadata import ALL_SCOPES, MetadataIndex
from amserve.kernels.bitmaps import expand_bitmap
from tests.support.filter_oracle import filters, metadata_values, passes_filter
from tests.support.vectors import generate_unit_rows


def edit_index(index, removed_slots, rows):
    texts = [item and json.dumps(item, separators=",:") for item in rows.values()]
    index.stage_rows(removed_slots, [0] * len(removed_slots), list(rows), [0] * len(rows), texts)()


def check_filter(index, rows, where):
    expected = sorted(slot for slot, item in rows.items() if passes_filter(item, where))
    assert list(index.select_slots(json.dumps(where), ALL_SCOPES)) == expected
    slot_filter = index.compile_filter(json.dumps(where), 0)
    assert slot_filter.count == len(expected)
    assert np.flatnonzero(np.unpackbits(slot_filter.bits, bitorder="little")).tolist() == expected


@given(
    st.lists(metadata_values, min_size=6, max_size=20), st.lists(filters, min_size=1, max_size=5)
)
def test_operators_match_oracle(items, wheres):
    index, rows = MetadataIndex(), dict(enumerate(items))
    edit_index(index, [], rows)
    edit_index(index, [1, 4], {})
    del rows[1], rows[4]
    for where in wheres:
        check_filter(index, rows, where)


@pytest.mark.parametrize("value_count", [3, 300, 1 << 40])
def test_ranges_match_oracle_as_the_tree_grows_and_shrinks(value_count):
    rng, index, rows = np.random.default_rng(0), MetadataIndex(), {}
    constant_filter = {"n": {"$gte": 1}}  # its cached result must not outlast a write
    for step, added_count in enumerate([2500, *[1] * 4, 700, 40, 2000, 0, 0, 0, 300, 1]):
        if step % 2:  # empties whole nodes
            removed = sorted(rows, key=lambda slot: rows[slot]["n"])[: len(rows) // 3]
        else:
            removed = [slot for slot in rows if rng.random() < 0.1]
        for slot in removed:
            del rows[slot]
        free_slots = [slot for slot in range(9000) if slot not in rows][:added_count]
        added = {slot: {"n": int(rng.integers(value_count)) / 2} for slot in free_slots}
        edit_index(index, removed, added)
        rows |= added
        low, high = sorted(rows[slot]["n"] for slot in rng.choice(list(rows), 2))
        check_filter(index, rows, constant_filter)
        for tests in ({"$gt": low, "$lte": high}, {"$lt": high}, {"$gte": high, "$lt": low}, low):
            check_filter(index, rows, {"n": tests})


@pytest.mark.parametrize("container_count", [1, 3, 9])
@pytest.mark.parametrize("optimize", [False, True])
def test_expansion_reads_every_container_type(container_count, optimize):
    rng = np.random.default_rng(container_count)
    for first_type in range(4):
        blocks = [
            np.repeat(rng.random(1 << 16) < density, run_length)[: 1 << 16]
            for density, run_length in [(0.5, 1), (0.01, 1), (0.5, 37), (0, 1)] * 4
        ]
        mask = np.concatenate(blocks[first_type : first_type + container_count])[:-1001]
        bitmap = BitMap(np.flatnonzero(mask).tolist(), optimize=optimize)
        bits = np.unpackbits(expand_bitmap(bitmap.serialize(), len(mask)), bitorder="little")
        np.testing.assert_array_equal(np.flatnonzero(bits), np.flatnonzero(mask))


@pytest.mark.parametrize(
    "build_item",
    [
        lambda slot: {"n": slot * 1.5, "document": f"document {slot}"},
        lambda slot: {f"field {slot}": slot},
        lambda slot: {"tags": [f"tag {slot // 2}", "é" * 300]},
    ],
)
def test_estimate_covers_the_python_heap_and_returns_to_zero(build_item):
    tracemalloc.start()
    try:
        edit_index(index := MetadataIndex(), [], {slot: build_item(slot) for slot in range(3000)})
        for value in range(200):
            index.compile_filter(json.dumps({"n": {"$ne": value}}), 0)
        heap_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert heap_bytes < index.nbytes < 4 * heap_bytes
    edit_index(index, list(range(3000)), {})
    assert index.nbytes <= 16 * 3000


def test_first_metadata_indexes_the_entries_that_have_none():
    channel, keys = amserve.open().create("c", "sparse", key_dim=8), generate_unit_rows(2500, 8)
    channel.store(keys, ids=range(2500))
    for _ in range(2):  # before and after the index exists
        assert channel.recall(keys[3], where={"a": {"$ne": 1}}).ids == 3
        assert not channel.recall(keys[3], where={"a": 2}, min_score=-1).found
        scanned_ids = [entry.id for entry in channel.scan(where={"a": {"$exists": False}})]
        assert scanned_ids == list(range(2500))
        channel.store(keys[0], ids="tagged", metadata={"a": 1})
    assert channel.recall(keys[3], where={"a": 1}, min_score=-1).ids == "tagged"


def test_kind_without_metadata_rejects_it():
    channel, key = amserve.open().create("c", "total", key_dim=8), np.ones(8)
    for call, argument in (
        (lambda: channel.store(key, metadata={"a": 1}), "metadata"),
        (lambda: channel.update("id", metadata={"a": 1}), "metadata"),
        (lambda: channel.recall(key, where={"a": 1}), "where"),
        (lambda: channel.count(where={"a": 1}), "where"),
        (lambda: channel.scan(where={"a": 1}), "where"),
        (lambda: channel.delete(where={"a": {"$ne": 1}}), "where"),
    ):
        with pytest.raises(amserve.InvalidArgument, match="keeps no metadata") as raised:
            call()
        assert raised.value.argument == argument
