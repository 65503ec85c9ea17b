"""FastRP on WordNet's pointer graph: 1-NN accuracy at predicting each lexicographer class.

Needs Debian's `wordnet-base` and scikit-learn. `--validate` uses validation nodes, not test nodes.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from sklearn.preprocessing import normalize
from sklearn.random_projection import SparseRandomProjection

from amserve.arrays import Floats, Indices
from amserve.encoders.graph import DEFAULT_HOP_WEIGHTS, fastrp
from benchmarks.timing import print_table, time_best
from examples.sample_data import WORDNET_DIRECTORY

DIM = 256
TEST_SIZE = 5000
PARTS_OF_SPEECH = {"n": "noun", "v": "verb", "a": "adj", "r": "adv"}


def load_pointer_graph() -> tuple[Indices, Indices]:
    """Return the distinct synset pairs joined by a pointer, and the class of each synset."""
    classes, pointers = {}, []
    for letter, part in PARTS_OF_SPEECH.items():
        for line in (WORDNET_DIRECTORY / f"data.{part}").read_text().splitlines():
            if line.startswith(" "):  # licence header
                continue
            offset, lexicographer_file, _, word_count, *fields = line.partition(" | ")[0].split()
            count, *fields = fields[2 * int(word_count, 16) :]
            classes[letter + offset] = int(lexicographer_file)
            for index in range(0, 4 * int(count), 4):
                pointers.append((letter + offset, fields[index + 2] + fields[index + 1]))
    pairs = [pair for pair in pointers if pair[0] != pair[1]]
    names, endpoints = np.unique(pairs, return_inverse=True)
    edges = np.unique(np.sort(endpoints.reshape(-1, 2)), axis=0)
    return edges, np.array([classes[name] for name in names])


def build_adjacency(edges: Indices) -> Any:
    endpoints = tuple(np.concatenate([edges, edges[:, ::-1]]).T.astype(np.int32))
    return csr_array((np.ones(2 * len(edges), np.float32), endpoints))


def project_adjacency(edges: Indices) -> Floats:
    """Project the rows of the adjacency matrix. Of the standard densities, 1/3 scores best."""
    projection = SparseRandomProjection(DIM, density=1 / 3, dense_output=True, random_state=0)
    return normalize(projection.fit_transform(build_adjacency(edges)))


def run_scipy_fastrp(edges: Indices) -> Floats:
    """Run FastRP with SciPy's sparse matrix products."""
    matrix = build_adjacency(edges)
    vectors = np.random.default_rng(0).integers(2, size=(matrix.shape[0], DIM), dtype=np.int8)
    vectors = (2 * vectors - 1).astype(np.float32)
    keys = np.zeros_like(vectors)
    for hop_weight in DEFAULT_HOP_WEIGHTS:
        vectors = matrix @ vectors
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
        if hop_weight:
            keys += hop_weight * vectors
    keys /= np.sqrt(np.einsum("ij,ij->i", keys, keys))[:, None]
    return keys


def compute_accuracy(keys: Floats, classes: Indices, train: Indices, test: Indices) -> float:
    """Return the percentage of `test` nodes whose nearest `train` node has the same class."""
    train_keys = keys[train].T
    nearest = [(keys[batch] @ train_keys).argmax(axis=1) for batch in np.array_split(test, 20)]
    return 100 * float(np.mean(classes[train[np.concatenate(nearest)]] == classes[test]))


def main() -> None:
    edges, classes = load_pointer_graph()
    order = np.random.default_rng(0).permutation(len(classes))
    test = order[-TEST_SIZE:] if "--validate" in sys.argv else order[-2 * TEST_SIZE : -TEST_SIZE]
    methods: dict[str, Callable[[], Floats]] = {
        "fastrp": lambda: fastrp(edges, DIM)[1],
        "FastRP on SciPy": lambda: run_scipy_fastrp(edges),
        "scikit-learn SparseRandomProjection": lambda: project_adjacency(edges),
    }
    rows = []
    for (name, method), seconds in zip(methods.items(), time_best(*methods.values()), strict=True):
        keys = method()
        splits = (order[: len(order) * percent // 100] for percent in (10, 80))
        rows.append([name, *(compute_accuracy(keys, classes, s, test) for s in splits), seconds])
    print_table(
        f"{len(classes):,} nodes, {len(edges):,} edges, {len(set(classes))} classes; "
        f"the largest has {np.bincount(classes).max() / len(classes):.1%}",
        ["Keys", "Accuracy, 10% labelled", "80% labelled", "Seconds"],
        rows,
    )


if __name__ == "__main__":
    main()
