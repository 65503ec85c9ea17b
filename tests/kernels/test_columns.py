"""The entry table's indexes, compared with a dict model."""

import math

import numpy as np
import pytest

from amserve.kernels.columns import EntryColumns, IndexAllocator


def assert_matches_model(columns, model, rng):
    """`model` maps each slot to (id, scope, expires, digest), oldest first."""
    now, excluded = rng.uniform(0, 1), set(list(model)[::3])
    assert columns.get_slots_by_age().tolist() == list(model)
    assert columns.next_expiry == min((row[2] for row in model.values()), default=math.inf)
    expired_slots = sorted(slot for slot, row in model.items() if row[2] <= now)
    assert columns.list_expired(now) == expired_slots
    assert columns.count_expired(now) == len(expired_slots)
    for scope in (0, 1, 7):
        scope_slots = [slot for slot, row in model.items() if row[1] == scope]
        live = [slot for slot in scope_slots if model[slot][2] > now]
        assert columns.count_expired(now, scope) == len(scope_slots) - len(live)
        cursor, limit = int(rng.integers(columns.size + 9)), int(rng.choice([1, 4, 1000]))
        page = sorted(slot for slot in live if slot >= cursor)[:limit]
        assert columns.scan_scope(scope, len(scope_slots), cursor, limit, now) == page
        same_key = [slot for slot in live if model[slot][3] == 2 and slot not in excluded]
        assert columns.find_key(scope, 2, excluded, now) == [-1, *same_key][-1]
    for slot, (entry_id, scope, *_) in model.items():
        assert columns.find_id(scope, entry_id) == slot
        assert columns.find_id(scope + 1, entry_id) == -1


@pytest.mark.parametrize("size", [1, 15, 16, 17, 256, 700])
def test_indexes_match_model_after_put_clear_and_resize(size):
    rng, columns, model = np.random.default_rng(size), EntryColumns(size), {}
    for step in range(60):
        removed = [slot for slot in model if rng.random() < 0.2]
        columns.clear(removed)
        model = {slot: row for slot, row in model.items() if slot not in removed}
        if step % 4 == 0:  # each time, a different part of the table grows
            columns.reserve(columns.size + 1)
        free = [slot for slot in rng.permutation(columns.size).tolist() if slot not in model]
        for slot in free[: rng.integers(len(free) + 1)]:
            entry_id = (slot, -slot - 1, str(slot), (slot + 1) << 70)[step % 4]
            scope = int(rng.choice([0, 1, 7], p=[0.8, 0.19, 0.01]))
            expires, digest = float(rng.choice([rng.random(), math.inf])), int(rng.integers(9))
            columns.put([slot], [entry_id], ["λ"], [b"xy"], [scope], [expires], [digest])
            model[slot] = entry_id, scope, expires, digest
        assert_matches_model(columns, model, rng)
    assert columns.object_bytes > 3 * len(model) or not model
    columns.clear(list(model))
    assert (columns.count, columns.object_bytes) == (0, 0)


def test_allocator_returns_lowest_free_indices():
    rng, allocator, in_use = np.random.default_rng(0), IndexAllocator(), set()
    for _ in range(300):
        count, start = int(rng.integers(6)), int(rng.choice([0, 0, 9, 400]))
        indices = allocator.find_free(count, start)
        assert indices == [n for n in range(start, 1000) if n not in in_use][:count]
        released, allocated = [n for n in in_use if rng.random() < 0.05], indices[rng.integers(2) :]
        allocator.update(released, allocated)
        in_use = in_use.difference(released).union(allocated)
