import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import amserve
from amserve import InvalidArgument, RandomProjection
from amserve.encoders import SparseBits, category_bits
from tests.support.vectors import generate_unit_rows


@given(in_dim=st.integers(1, 70), bits=st.sampled_from([1, 16, 100, 2048]), ratio=st.floats(0, 1))
def test_top_outputs_are_active_and_ties_go_to_lowest_index(in_dim, bits, ratio):
    active = max(round(ratio * bits), 1)
    vectors = np.concatenate([generate_unit_rows(70, in_dim), np.eye(in_dim)])
    order = np.argsort(-RandomProjection(in_dim, bits, 3)(vectors), kind="stable")
    encode = SparseBits(in_dim, bits, active)
    np.testing.assert_array_equal(encode(vectors), order.argsort() < active)
    np.testing.assert_array_equal(encode(vectors[3]), order[3].argsort() < active)
    assert not encode(np.zeros(in_dim)).any()


def test_overlap_decreases_with_angle():
    encode = SparseBits(70)
    keys, noise = generate_unit_rows(50, 70), generate_unit_rows(50, 70, seed=1)
    cues = (3 * keys, keys + 0.3 * noise, keys + noise, noise)
    same, near, far, unrelated = ((encode(keys) & encode(c)).sum(axis=1).mean() for c in cues)
    assert same > 39.9 > near > 25 > far > 8 > 2 > unrelated


def test_category_bits_are_value_signs_and_zero_on_miss():
    keys, categories = generate_unit_rows(4, 70), np.array([[1, -1], [-1, 1], [1, 1], [-1, -1]])
    with amserve.open() as db:
        channel = db.create("c", kind="total", key_dim=70, value_dim=2)
        channel.store(keys, categories)
        np.testing.assert_array_equal(category_bits(channel.recall(keys)), categories > 0)
        assert category_bits(channel.recall(keys[0]), 3).tolist() == [1, 1, 1, 0, 0, 0]
        misses = channel.recall(generate_unit_rows(20, 70, seed=5))
        assert (misses.values > 0).any()
        assert not category_bits(misses).any()
        with pytest.raises(InvalidArgument, match="channel of values"):
            category_bits(db.create("labels", kind="elm", key_dim=70).recall(keys))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SparseBits(4, bits=30), "active must be an integer from 1 to 30"),
        (lambda: SparseBits(4)([1, 2, 3]), "expected 4, got 3"),
        (lambda: SparseBits(1)([[1], [np.nan]]), "row 1 contains NaN"),
        (lambda: SparseBits(1)(5), "one vector or a batch"),
        (lambda: category_bits(np.ones(3)), "result of recall"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(InvalidArgument, match=message):
        call()
