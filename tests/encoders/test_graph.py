import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amserve import InvalidArgument
from amserve.encoders import fastrp

PATH_EDGES = [(node, node + 1) for node in range(30)]


def normalise_float64(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@given(
    edges=st.lists(st.tuples(st.integers(-5, 20), st.integers(-5, 20)), min_size=1, max_size=60),
    hops=st.sampled_from([(1,), (0, 0, 1, 1), (1, 0.5, 0), (3e20, 0, 1e20)]),
    dim=st.sampled_from([37, 256]),
)
def test_keys_match_dense_reference(edges, hops, dim):
    weights = np.arange(1.0, len(edges) + 1) ** 2
    nodes, keys = fastrp(edges, dim, hops, weights)
    assert nodes == sorted({node for edge in edges for node in edge})
    matrix = np.zeros((len(nodes), len(nodes)))
    np.add.at(matrix, tuple(np.searchsorted(nodes, edges).T), weights)
    # A node with only a self-loop keeps its initial vector.
    vectors, expected = fastrp([(node, node) for node in nodes], dim, [1])[1], 0
    np.testing.assert_allclose(np.abs(vectors), dim**-0.5, rtol=1e-5)
    for hop_weight in hops:
        vectors = normalise_float64((matrix + matrix.T) @ vectors)
        expected += hop_weight * vectors
    np.testing.assert_allclose(keys, normalise_float64(expected), atol=1e-5)


def test_nearest_neighbours_share_community():
    rng = np.random.default_rng(0)
    sources = np.repeat(np.arange(400), 5)
    offsets = np.where(rng.random(2000) < 0.9, 4, 1) * rng.integers(100, size=2000)
    _, keys = fastrp(np.column_stack([sources, (sources + offsets) % 400]))
    nearest = (keys @ keys.T - np.eye(400)).argmax(axis=1)
    assert np.mean(nearest % 4 == np.arange(400) % 4) > 0.95


def test_initial_vectors_are_uncorrelated_across_nodes_and_seeds():
    self_loops = [(node, node) for node in range(500)]
    vectors = np.concatenate([fastrp(self_loops, seed=seed)[1] for seed in (0, 1)])
    cosines = (vectors @ vectors.T)[np.triu_indices(1000, 1)]
    assert cosines.std() == pytest.approx(1 / 16, rel=0.02)
    assert np.abs(cosines).max() < 0.36


def test_new_edge_changes_only_nearby_keys():
    _, before = fastrp(PATH_EDGES)
    nodes, after = fastrp([(-(10**30), 0), *PATH_EDGES])
    assert nodes == [-(10**30), *range(31)]
    assert (after[1:] != before).any(axis=1).tolist() == [True] * 4 + [False] * 27


def test_keys_are_invariant_to_edge_container_order_and_direction():
    named_edges = [(f"n{a}", f"n{b}") for a, b in PATH_EDGES]
    for edges in (PATH_EDGES, named_edges):
        nodes, keys = fastrp(edges)
        for equivalent in (np.array(edges)[::-1, ::-1], pd.DataFrame(edges), list(np.array(edges))):
            actual_nodes, actual_keys = fastrp(equivalent)
            assert [(type(n), n) for n in actual_nodes] == [(type(n), n) for n in nodes]
            np.testing.assert_array_equal(actual_keys, keys)
    nodes, keys = fastrp([])
    assert (nodes, keys.shape) == ([], (0, 256))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"edges": np.transpose(PATH_EDGES)}, r"got \(2, 30\)"),
        ({"edges": [(1, 2), (3,)]}, "must be pairs"),
        ({"edges": [(1, "1")]}, "got int and str"),
        ({"edges": np.array([[0.5, 1]])}, "got float"),
        ({"edges": [("a", None)]}, "NoneType"),
        ({"weights": [1, 2]}, "one for each of 30"),
        ({"weights": [1, -1] * 15}, "row 1"),
        ({"hops": 3}, "hops must list"),
        ({"hops": [0, 0]}, "hops must list"),
        ({"hops": [np.nan]}, "hops must list"),
        ({"dim": 0}, "dim"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        fastrp(**({"edges": PATH_EDGES} | arguments))
