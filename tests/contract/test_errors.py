"""The structured fields of errors, which are the same through each interface."""

import copy
import pickle

import numpy as np
import pytest

import amserve
from tests.support.vectors import generate_unit_rows

KEYS = generate_unit_rows(3, 16)


def get_fields(error):
    return error.argument, error.row, error.other_row, error.limit


def test_errors_have_structured_fields(db):
    channel = db.create("c", kind="sparse", key_dim=16)
    # Each case lists (argument, row, other_row, limit).
    for call, expected in (
        # Raised by the client.
        (lambda: channel.store(KEYS, ids=[1, 2.5, 3]), ("ids", 1, None, None)),
        (lambda: channel.store(KEYS, ids=[1, 2, 2**300]), ("ids", 2, None, 256)),
        (lambda: channel.store(KEYS, labels=["x" * 5000, 1, 2]), ("labels", 0, None, 4096)),
        (lambda: channel.store(KEYS, payloads=[b"", "text", b""]), ("payloads", 1, None, None)),
        (lambda: channel.store(KEYS[0], payloads=bytes(2**21)), ("payloads", 0, None, 2**20)),
        (lambda: channel.store(KEYS, ttl=[1, 1, 0]), ("ttl", 2, None, None)),
        (lambda: channel.store(KEYS, ids=[1]), ("ids", None, None, None)),
        (lambda: channel.store(KEYS, scope="s" * 5000), ("scope", None, None, 4096)),
        (lambda: channel.store(KEYS, colour=1), ("colour", None, None, None)),
        (lambda: channel.recall(KEYS, k=1001), ("k", None, None, 1000)),
        (lambda: channel.recall(KEYS, min_score=-2), ("min_score", None, None, -1)),
        (lambda: channel.recall([[1], [2, 3]]), ("cues", 1, None, None)),
        (lambda: db.drop("n" * 256), ("name", None, None, 255)),
        # Raised by the engine, so remote clients receive them over the network.
        (lambda: channel.recall(KEYS * [[1], [1], [np.nan]]), ("cues", 2, None, None)),
        (lambda: channel.store(KEYS * [[1], [1e20], [1]]), ("keys", 1, None, 1e15)),
    ):
        with pytest.raises(amserve.AmserveError) as raised:
            call()
        error = raised.value
        for clone in (error, copy.copy(error), pickle.loads(pickle.dumps(error))):
            assert get_fields(clone) == expected, error
            assert (type(clone), str(clone)) == (type(error), str(error))
    assert channel.count() == 0


def test_key_conflict_has_both_rows(db):
    channel = db.create("c", kind="total", key_dim=16)
    keys = np.stack([KEYS[0], KEYS[1], KEYS[0] + 1e-6 * KEYS[2]])
    with pytest.raises(amserve.KeyTooClose) as raised:
        channel.store(keys, KEYS)
    assert (raised.value.argument, {raised.value.row, raised.value.other_row}) == ("keys", {0, 2})
