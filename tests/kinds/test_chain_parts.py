"""The code, kernels and readout of `chain`, against float64 NumPy references."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import hadamard

from amserve.kernels.chain import multiply_sparse, rerank_candidates
from amserve.memories.chain.code import LIST_SIZE, HadamardCode
from amserve.memories.chain.readout import RidgeReadout
from tests.support.vectors import generate_unit_rows

NO_SLOTS = np.empty(0, np.int64)


@pytest.mark.parametrize("length", [128, 256, 512, 1024])
def test_codeword_cosines_meet_bch_bound(length):
    code = HadamardCode(length, seed=3)
    codewords = code.encode(np.arange(length))
    np.testing.assert_allclose(codewords @ codewords.T, np.eye(length), atol=1e-5)
    # The code is linear, so every codeword has the same multiset of cosines.
    for size, bound in (length**2, 2), (1 << 20, 4):
        cosines = code.correlate(codewords[:1], size)[0]
        assert np.abs(cosines[1:]).max() <= bound / np.sqrt(length) + 1e-5


def test_codewords_are_punctured_hadamard_rows():
    codewords = HadamardCode(128, seed=0).encode(np.arange(512))
    columns = {column.tobytes() for column in hadamard(512, np.float32)}
    code_columns = {np.sign(column * column[0]).tobytes() for column in codewords.T}
    assert len(code_columns) == 128
    assert code_columns <= columns


@pytest.mark.parametrize("size", [256, 4096])
def test_correlate_matches_matrix_product(size):
    code, outputs = HadamardCode(256, seed=1), generate_unit_rows(5, 256)
    expected = outputs.astype(float) @ code.encode(np.arange(size)).T
    np.testing.assert_allclose(code.correlate(outputs, size), expected, atol=1e-5)


def test_find_undecodable_rows_matches_brute_force_ranks():
    code = HadamardCode(256, seed=0)
    codewords = code.encode(np.arange(2048))
    outputs = codewords[:300] * np.linspace(0, 0.8, 300, dtype=np.float32)[:, None] ** 2
    outputs += generate_unit_rows(300, 256)
    correlations = outputs.astype(float) @ codewords.T
    ranks = (correlations > correlations.diagonal()[:, None]).sum(axis=1)
    undecodable = set(code.find_undecodable_rows(outputs, codewords[:300], 2048).tolist())
    assert set(np.flatnonzero(ranks >= LIST_SIZE)) <= undecodable
    assert undecodable <= set(np.flatnonzero(ranks >= LIST_SIZE - 6))
    assert 50 < len(undecodable) < 250


@pytest.mark.parametrize(("width", "output_count"), [(17, 16), (700, 256), (300, 176)])
def test_multiply_sparse_matches_dense_product(width, output_count):
    features = np.maximum(generate_unit_rows(7, width), 0)
    weights = generate_unit_rows(3 * width, output_count, 1).reshape(3, width, output_count)
    banks = np.arange(7) % 3
    expected = np.einsum("ij,ijk->ik", features, weights[banks], dtype=float)
    np.testing.assert_allclose(multiply_sparse(features, weights, banks), expected, atol=1e-5)
    np.testing.assert_allclose(multiply_sparse(features, weights[0])[::3], expected[::3], atol=1e-5)


@settings(max_examples=40)
@given(count=st.integers(1, 400), list_size=st.integers(1, 40), seed=st.integers(0, 1000))
def test_rerank_orders_top_and_fallback_candidates_by_cosine(count, list_size, seed):
    rng = np.random.default_rng(seed)
    keys, cue = generate_unit_rows(count, 20, seed), generate_unit_rows(1, 20, seed + 1)
    correlations = rng.standard_normal((1, count)).astype(np.float32)
    slot_states = rng.choice(["free", "decoded", "fallback"], count, p=[0.2, 0.75, 0.05])
    decoded_slots, fallback_slots = (
        np.flatnonzero(slot_states == "decoded"),
        np.flatnonzero(slot_states == "fallback"),
    )
    top_slots = decoded_slots[np.argsort(-correlations[0, decoded_slots])[:list_size]]
    mask = np.where(slot_states == "decoded", 0, -np.inf).astype(np.float32)
    (scores,), (slots,) = rerank_candidates(
        correlations, mask, fallback_slots, cue, keys, count, list_size, count + 1
    )
    candidates = slots[slots >= 0]
    assert {*top_slots, *fallback_slots} <= set(candidates) <= {*decoded_slots, *fallback_slots}
    assert len(set(candidates)) == len(candidates)
    assert (np.diff(keys[candidates] @ cue[0]) <= 1e-6).all()
    assert (np.diff(scores[: len(candidates)]) <= 0).all()
    assert np.isnan(scores[len(candidates) :]).all()


def test_rerank_selects_candidates_per_bank():
    keys, correlations = generate_unit_rows(250, 20), -np.arange(250, dtype=np.float32)[None]
    mask = np.zeros(250, np.float32)
    _, (slots,) = rerank_candidates(correlations, mask, NO_SLOTS, keys[:1], keys, 100, 3, 12)
    assert sorted(slots[slots >= 0]) == [0, 1, 2, 100, 101, 102, 200, 201, 202]


def test_readout_updates_match_ridge_solution_in_bounded_memory():
    rng = np.random.default_rng(0)
    features, targets = np.abs(generate_unit_rows(100, 64)), generate_unit_rows(100, 16, 1)
    active_slots, sizes = set(range(80)), []
    readout = RidgeReadout.fit(0.05, np.arange(80), features[:80].copy(), targets[:80].copy())
    for step in range(600):
        removed = rng.choice(sorted(active_slots), rng.integers(4), replace=False)
        active_slots -= set(removed.tolist())
        free_slots = sorted(set(range(100)) - active_slots)
        added = rng.choice(
            free_slots, rng.integers(4) if len(active_slots) > 75 else 4, replace=False
        )
        added = added[: 85 - len(active_slots)]
        active_slots |= set(added.tolist())
        features[added] = np.abs(generate_unit_rows(len(added), 64, step))
        readout.update_rows(NO_SLOTS, np.array([100]), features[:1], targets[:1])  # discarded
        readout = readout.update_rows(removed, added, features[added], targets[added])
        sizes.append(readout.nbytes)
        if step % 7 == 0:
            x, y = features[sorted(active_slots)].astype(float), targets[sorted(active_slots)]
            expected = np.linalg.solve(x.T @ x + 0.05 * np.eye(64), x.T @ y)
            np.testing.assert_allclose(readout.weights, expected, atol=1e-4)
            is_active = readout.slots >= 0
            outputs = features[readout.slots[is_active]] @ expected
            np.testing.assert_allclose(readout.outputs[is_active], outputs, atol=1e-4)
    assert max(sizes) < 1.2 * sizes[0]
