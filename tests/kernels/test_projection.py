import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from amserve import InvalidArgument, RandomProjection
from amserve.kernels.transform import generate_sign_table
from tests.kernels import oracles


def test_sign_table_supports_start_offset():
    expected = oracles.generate_signs(5, 64)
    np.testing.assert_array_equal(generate_sign_table(5, 64, 0) * 8, expected)
    np.testing.assert_array_equal(generate_sign_table(2, 64, 0, start=192) * 8, expected[3:])


def test_sign_sequences_are_stable_and_uncorrelated():
    sequences = np.concatenate(
        [generate_sign_table(1, 4096, seed) for seed in (0, 1, 2, 3, 2**31, 2**32 - 1)]
    )
    assert np.abs(sequences @ sequences.T - np.eye(6)).max() < 0.06
    # Snapshots store weights but not signs, so the sequence must never change.
    assert np.packbits(sequences[1, :32] < 0).tobytes().hex() == "16dba5c4"


@pytest.mark.parametrize("rounds", [1, 2, 3])
def test_square_projection_matches_oracle(rounds):
    x = expected = np.random.default_rng(0).standard_normal((4, 128))
    for flip in oracles.generate_signs(rounds, 128):
        expected = oracles.compute_wht(flip * expected)
    np.testing.assert_allclose(RandomProjection(128, 128, rounds)(x), expected, atol=1e-5)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 1500), st.integers(200, 3000), st.integers(1, 3), st.integers(0, 2**32 - 1))
def test_projection_preserves_inner_products(in_dim, out_dim, rounds, seed):
    x = np.random.default_rng(seed).standard_normal((8, in_dim))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    projection = RandomProjection(in_dim, out_dim, rounds, seed)
    y = projection(x)
    assert y.shape == (8, out_dim)
    assert np.abs(y @ y.T - x @ x.T).max() < 6 / np.sqrt(out_dim)
    np.testing.assert_array_equal(projection(x[3]), y[3])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(projection))(x), y)


def test_low_dimensional_input_expands_to_distinct_directions():
    directions = RandomProjection(4, 1024)(np.eye(4)).T
    assert len(np.unique(directions.round(5), axis=0)) > 900


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RandomProjection(0, 4), "in_dim"),
        (lambda: RandomProjection(4, 2**40), "out_dim"),
        (lambda: RandomProjection(4, 4.0), "out_dim"),
        (lambda: RandomProjection(4, 4, rounds=4), "rounds"),
        (lambda: RandomProjection(4, 4, seed=-1), "seed"),
        (lambda: RandomProjection(384, 4)(np.ones(512)), "expected 384, got 512"),
        (lambda: RandomProjection(1, 4)(2.0), "got a scalar"),
    ],
)
def test_projection_rejects_invalid_arguments(call, message):
    with pytest.raises(InvalidArgument, match=message):
        call()
