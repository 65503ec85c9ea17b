"""Shared code of the `sparse` benchmarks. Run them with AMSERVE_THREADS=1."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import faiss
import numpy as np
from numpy.typing import ArrayLike

import amserve
from amserve.arrays import Floats, Indices
from benchmarks.timing import time_best
from tests.support.vectors import normalise_rows

BATCH_SIZE = 1000
SINGLE_CUE_COUNT = 500  # cues that are also timed one at a time

type Search = Callable[[Floats, int], ArrayLike]  # returns the k best ids for each row of cues

faiss.omp_set_num_threads(1)


@dataclass
class Dataset:
    keys: Floats
    cues: Floats
    targets: Indices  # the expected rows of `keys`: shape (n,), or (n, k) for the top k

    @property
    def k(self) -> int:
        return self.targets.size // len(self.cues)

    def compute_recall(self, ids: ArrayLike) -> float:
        """Return the share of `targets` that are among their cue's k `ids`."""
        actual = np.reshape(ids, (len(self.cues), 1, self.k))
        return float(np.mean((self.targets.reshape(-1, self.k, 1) == actual).any(axis=2)))


@dataclass
class Measurement:
    """Recall and latency of one system at one setting."""

    setting: str
    recall: float
    batched_us: float  # for each cue, with all cues in one call
    single_us: float  # for each cue, with one cue in each call


def generate_dataset(key_count: int, dim: int, cosine: float = 0.8) -> Dataset:
    """Return random unit keys, and 1,000 cues at approximately `cosine` to their targets."""
    rng = np.random.default_rng(0)
    keys = normalise_rows(rng.standard_normal((key_count, dim), np.float32))
    targets = rng.integers(key_count, size=1000)
    noise = normalise_rows(rng.standard_normal((len(targets), dim), np.float32))
    cues = normalise_rows(cosine * keys[targets] + np.sqrt(1 - cosine**2) * noise)
    return Dataset(keys, cues, targets)


def find_nearest(keys: Floats, cues: Floats, k: int) -> Indices:
    """Return the (n, k) rows of the unit `keys` that are nearest to `cues`, by an exact scan."""
    nearest: Indices = faiss.knn(cues, keys, k, faiss.METRIC_INNER_PRODUCT)[1]
    return nearest


def time_inserts(insert: Callable[[Floats, Indices], object], keys: Floats) -> float:
    """Call `insert(batch, row_indices)` for each batch of `keys`. Return the µs for each key."""
    start_time = time.perf_counter()
    for start in range(0, len(keys), BATCH_SIZE):
        batch = keys[start : start + BATCH_SIZE]
        insert(batch, np.arange(start, start + len(batch)))
    return (time.perf_counter() - start_time) * 1e6 / len(keys)


def store_keys(channel: Any, keys: Floats) -> float:
    """Store `keys` in batches, with row indices as ids. Return the µs for each key."""
    return time_inserts(lambda batch, ids: channel.store(batch, ids=ids), keys)


def build_channel(keys: Floats) -> tuple[Any, float]:
    """Return a new channel that holds `keys`, and the µs to store each key."""
    channel = amserve.open().create("bench", kind="sparse", key_dim=keys.shape[1])
    return channel, store_keys(channel, keys)


def measure_searches(searches: Sequence[tuple[str, Search]], dataset: Dataset) -> list[Measurement]:
    """Measure each (setting, search). Their timings are interleaved, so noise affects all alike."""
    cues, k = dataset.cues, dataset.k
    single_cues = list(cues[:SINGLE_CUE_COUNT, None])

    def search_singly(search: Search) -> None:
        for cue in single_cues:
            search(cue, k)

    batched = time_best(*(partial(search, cues, k) for _, search in searches), seconds=0.1)
    single = time_best(*(partial(search_singly, search) for _, search in searches), seconds=0.1)
    return [
        Measurement(
            setting,
            dataset.compute_recall(search(cues, k)),
            batched_seconds * 1e6 / len(cues),
            single_seconds * 1e6 / len(single_cues),
        )
        for (setting, search), batched_seconds, single_seconds in zip(
            searches, batched, single, strict=True
        )
    ]


def bind_recall(channel: Any, **options: Any) -> tuple[str, Search]:
    """Return the description and the search of `channel.recall` with these keyword `options`."""
    setting = ", ".join(f"{name}={value}" for name, value in options.items()) or "defaults"
    return setting, lambda cues, k: channel.recall(cues, k=k, min_score=-1, **options).ids


def measure_channel(channel: Any, dataset: Dataset, **options: Any) -> Measurement:
    """Measure `channel.recall` with these keyword `options`."""
    return measure_searches([bind_recall(channel, **options)], dataset)[0]
