"""Node embeddings by FastRP.

Chen, Sultan, Tian, Chen and Skiena (2019), "Fast and accurate network embeddings via very sparse
random projection".
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh32_intdigest

from amserve.api.conversion import as_floats
from amserve.api.errors import InvalidArgument
from amserve.api.limits import MAX_DIM, MAX_MAGNITUDE
from amserve.arrays import Floats, Indices
from amserve.encoders.validation import MAX_SEED, MIN_MAGNITUDE, check_integer
from amserve.kernels.encode import fill_node_vectors, propagate_hop
from amserve.kernels.parallel import run_in_parallel

DEFAULT_HOP_WEIGHTS = (0, 0, 1, 1)
_MAX_HOPS = 64


def fastrp(
    edges: ArrayLike,
    dim: int = 256,
    hops: ArrayLike = DEFAULT_HOP_WEIGHTS,
    weights: ArrayLike | None = None,
    seed: int = 0,
) -> tuple[list[Any], Floats]:
    """Embed the nodes of an undirected graph, so that nearby nodes have similar keys.

    Each node starts with a random vector. Each hop replaces it with the normalised, weighted sum of
    its neighbours' vectors. The random vector is seeded by the node's name, so adding an edge
    changes only the keys within `len(hops)` hops of it.

    Args:
        edges: Node names of shape (edge_count, 2), either all integers or all strings.
        dim: Length of a key.
        hops: `hops[i]` is the weight in the key of the node's vector after i + 1 hops.
        weights: Positive edge weights of shape (edge_count,). None gives every edge weight 1.
        seed: Seed of the random vectors.

    Returns:
        The node names in ascending order, and their unit-norm keys of shape (node_count, dim).
    """
    dim = check_integer("dim", dim, 1, MAX_DIM)
    seed = check_integer("seed", seed, 0, MAX_SEED)
    factors = as_floats(hops, "hops")
    if factors.ndim != 1 or len(factors) > _MAX_HOPS or not 0 < np.abs(factors).sum() < np.inf:
        message = f"hops must list 1 to {_MAX_HOPS} finite weights, not all zero; got {hops!r}"
        raise InvalidArgument(message, argument="hops")
    nodes, pairs = _index_nodes(edges)
    graph = _build_adjacency(pairs, _check_weights(weights, len(pairs)), len(nodes))
    seeds = np.array([xxh32_intdigest(str(node).encode(), seed) for node in nodes], np.uint32)

    current, out, keys = (np.zeros((len(nodes), dim), np.float32) for _ in range(3))
    run_in_parallel(fill_node_vectors, len(nodes), dim, seeds, current)
    row_nanos = dim / 8 * (2 + len(graph[1]) / max(len(nodes), 1))
    for hop, factor in enumerate((factors / np.abs(factors).max()).tolist(), 1):
        arguments = graph, current, out, factor, hop == len(factors), keys
        run_in_parallel(propagate_hop, len(nodes), row_nanos, *arguments)
        current, out = out, current
    return nodes, keys


def _index_nodes(edges: Any) -> tuple[list[Any], Indices]:
    """Return the sorted distinct node names, and the edges as pairs of indices into them."""
    # Without the object dtype, NumPy would coerce a list that mixes 1 and "1" to strings.
    names: NDArray[Any] = np.asarray(edges, None if hasattr(edges, "__array__") else object)
    if names.size and names.shape[1:] != (2,):
        message = f"edges must be pairs, of shape (edge_count, 2), got {names.shape}"
        raise InvalidArgument(message, argument="edges")
    if names.dtype.kind in "iu":
        unique_names, indices = np.unique(names, return_inverse=True)
        return unique_names.tolist(), indices.reshape(-1, 2)
    endpoints = names.ravel().tolist()
    types = set(map(type, endpoints))
    if not any(all(issubclass(t, base) for t in types) for base in (str, int | np.integer)):
        actual = " and ".join(sorted(t.__name__ for t in types))
        message = f"edges must contain only integers or only strings, got {actual}"
        raise InvalidArgument(message, argument="edges")
    nodes = [n.item() if isinstance(n, np.generic) else n for n in sorted(set(endpoints))]
    index_by_name = {node: index for index, node in enumerate(nodes)}
    return nodes, np.fromiter(map(index_by_name.__getitem__, endpoints), np.int64).reshape(-1, 2)


def _check_weights(weights: ArrayLike | None, edge_count: int) -> Floats:
    array = np.ones(edge_count, np.float32) if weights is None else as_floats(weights, "weights")
    if array.shape != (edge_count,):
        message = f"weights: expected one for each of {edge_count} edges, got shape {array.shape}"
        raise InvalidArgument(message, argument="weights")
    valid = (array >= MIN_MAGNITUDE) & (array <= MAX_MAGNITUDE)
    if not valid.all():
        row = int(valid.argmin())
        detail = f"must be from {MIN_MAGNITUDE:g} to {MAX_MAGNITUDE:g}, got {array[row]:g}"
        raise InvalidArgument(detail, argument="weights", row=row)
    return array


def _build_adjacency(pairs: Indices, weights: Floats, size: int) -> tuple[Indices, Indices, Floats]:
    """Return the row-stochastic (size, size) adjacency matrix as CSR (indptr, indices, data)."""
    from scipy.sparse import csr_array

    directed = csr_array((weights, tuple(pairs.T)), (size, size), np.float64)
    matrix = directed + directed.T
    matrix.sort_indices()  # makes the summation order independent of the edge order
    # Rows that sum to 1 keep the squared norms of a hop within the range of float32.
    data = matrix.data / np.repeat(matrix.sum(axis=1), np.diff(matrix.indptr))
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), data.astype(np.float32)
