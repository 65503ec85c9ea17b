"""Datasets for evaluation: sampling, leak-free splits and synthetic data."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from amserve.arrays import Floats, Indices
from amserve.engine.edit import hash_keys

_LATENT_DIM = 8
_CLASS_COUNT, _CLUSTERS_PER_CLASS = 10, 4


@dataclass(frozen=True)
class Dataset:
    """Keys with optional targets.

    Attributes:
        keys: (row_count, key_dim).
        targets: Values (row_count, value_dim), label codes (row_count,), or None.
    """

    keys: Floats
    targets: NDArray[Any] | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Indices | NDArray[np.bool_] | slice) -> Self:
        return type(self)(self.keys[rows], None if self.targets is None else self.targets[rows])

    @property
    def has_labels(self) -> bool:
        return self.targets is not None and self.targets.ndim == 1

    @property
    def value_dim(self) -> int | None:
        return None if self.targets is None or self.has_labels else self.targets.shape[1]

    def compute_key_std(self) -> Floats:
        """Return the standard deviation of each key column, (key_dim,)."""
        return np.asarray(self.keys.std(axis=0, dtype=np.float64), np.float32)

    def append_rows(self, other: Self) -> Self:
        """Return the rows of this dataset followed by those of `other`."""
        keys = np.concatenate([self.keys, other.keys])
        if self.targets is None or other.targets is None:
            return type(self)(keys)
        return type(self)(keys, np.concatenate([self.targets, other.targets]))

    def drop_duplicate_keys(self) -> Self:
        """Return the first row with each key."""
        return self[np.sort(np.unique(hash_keys(self.keys), return_index=True)[1])]

    def drop_keys_of(self, other: Self) -> Self:
        """Return the rows whose key does not occur in `other`."""
        return self[~np.isin(hash_keys(self.keys), hash_keys(other.keys))]


class ReservoirSampler:
    """Uniform sample of at most `capacity` rows of a stream, in stream order.

    Each row draws a random priority from `rng`, and the lowest priorities are retained.
    """

    def __init__(self, capacity: int, rng: Generator) -> None:
        self.sample: Dataset | None = None
        self.seen_count = 0
        self._capacity, self._rng, self._priorities = capacity, rng, np.empty(0)

    def add_batch(self, batch: Dataset) -> None:
        """Offer each row of `batch` to the sample."""
        self.seen_count += len(batch)
        priorities = np.concatenate([self._priorities, self._rng.random(len(batch))])
        candidates = self.sample.append_rows(batch) if self.sample else batch
        retained = np.sort(priorities.argsort()[: self._capacity])
        self.sample, self._priorities = candidates[retained], priorities[retained]


def split_dataset(
    dataset: Dataset, test_fraction: float, rng: Generator | None
) -> tuple[Dataset, Dataset]:
    """Return a training set and a test set.

    Args:
        dataset: The rows to split.
        test_fraction: Fraction to hold out, in (0, 1).
        rng: Selects distinct keys at random, so rows with equal keys stay together. With None,
            the last rows are held out.
    """
    if rng is None:
        test_count = max(1, round(test_fraction * len(dataset)))
        return dataset[:-test_count], dataset[-test_count:]
    groups = np.unique(hash_keys(dataset.keys), return_inverse=True)[1]
    group_count = groups.max() + 1
    is_test = rng.permutation(group_count)[groups] < max(1, round(test_fraction * group_count))
    return dataset[~is_test], dataset[is_test]


def generate_dataset(target: str, row_count: int, key_dim: int, rng: Generator) -> Dataset:
    """Return keys that are noisy linear projections of the latent variables behind the targets.

    Args:
        target: "labels" for classes that are overlapping Gaussian mixtures, or "values" for one
            continuous nonlinear function.
        row_count: Number of rows.
        key_dim: Length of a key.
        rng: Source of all randomness.
    """
    latent = rng.standard_normal((row_count, _LATENT_DIM))
    targets: NDArray[Any]
    if target == "labels":
        centres = 2 * rng.standard_normal((_CLASS_COUNT * _CLUSTERS_PER_CLASS, _LATENT_DIM))
        clusters = rng.integers(len(centres), size=row_count)
        latent, targets = (latent + centres[clusters]) / 5**0.5, clusters % _CLASS_COUNT
    else:
        a, b, c, d, *_ = latent.T
        targets = (np.sin(2 * a) + b * c + abs(d))[:, None].astype(np.float32)
    projection = rng.standard_normal((_LATENT_DIM, key_dim)) / _LATENT_DIM**0.5
    keys = latent @ projection + 0.3 * rng.standard_normal((row_count, key_dim))
    return Dataset(keys.astype(np.float32), targets)
