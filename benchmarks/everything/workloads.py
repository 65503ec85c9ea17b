"""The benchmarked channel configurations and their synthetic data."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from amserve import Channel, Database
from amserve.arrays import Floats
from amserve.engine.embedded import EmbeddedEngine
from benchmarks.everything.measure import MemoryTimer, RunConfig

# Not multiples of a SIMD width, so that padding and tail loops are measured too.
KEY_DIM, VALUE_DIM = 301, 13
BATCH_SIZE = 1000
# A prime; `i * STRIDE % n` visits indices in a cache-unfriendly order.
STRIDE = 7919
_CLUSTER_COUNT, _LATENT_DIM = 37, 45


class Dataset:
    """`row_count` rows from a low-rank Gaussian mixture with unequal weights and nonzero mean."""

    def __init__(self, row_count: int) -> None:
        model_rng, rng = np.random.default_rng(7), np.random.default_rng(0)
        centroids = model_rng.standard_normal((_CLUSTER_COUNT, _LATENT_DIM), np.float32)
        basis = model_rng.standard_normal((_LATENT_DIM, KEY_DIM), np.float32) / _LATENT_DIM**0.5
        clusters = (_CLUSTER_COUNT * rng.random(row_count) ** 2).astype(int)
        latent = centroids[clusters] + rng.standard_normal((row_count, _LATENT_DIM), np.float32)
        with threadpool_limits(1):  # an idle BLAS thread would spin during the next measurement
            self.keys: Floats = latent @ basis
        self.keys += rng.random((row_count, KEY_DIM), np.float32) + np.float32(0.3)
        self.values: Floats = np.tanh(latent[:, :VALUE_DIM])
        self.labels = [f"topic {cluster}" for cluster in clusters.tolist()]
        self.ids = [f"doc/0/{row * STRIDE:x}" for row in range(row_count)]
        self.payloads = [entry_id.encode() * 5 for entry_id in self.ids]

    def sample_cues(self, key_count: int) -> Floats:
        """Return `BATCH_SIZE` noisy copies of keys drawn from the first `key_count`."""
        rng = np.random.default_rng(3)
        noise = rng.standard_normal((BATCH_SIZE, KEY_DIM), np.float32) / 2
        return self.keys[rng.integers(key_count, size=BATCH_SIZE)] + noise


@dataclass(frozen=True)
class Workload:
    """A channel kind and its options, with the numbers of rows stored and trained at scale 1."""

    kind: str
    store_rows: int = 0
    train_rows: int = 0
    options: dict[str, Any] = field(default_factory=dict)

    def create_channel(self, db: Database, name: str = "c") -> Channel:
        return db.create(name, self.kind, key_dim=KEY_DIM, **self.options)

    def get_entry_count(self, config: RunConfig) -> int:
        return config.scale_count(self.store_rows) if self.store_rows else 0

    def generate_dataset(self, config: RunConfig) -> Dataset:
        """Return enough rows for `populate_channel`, plus `BATCH_SIZE` that it does not use."""
        return Dataset(config.scale_count(max(self.store_rows, self.train_rows)) + BATCH_SIZE)

    def get_store_args(self, data: Dataset, index: int | slice) -> dict[str, Any]:
        train_args = self.get_train_args(data, index)
        return {**train_args, "ids": data.ids[index], "payloads": data.payloads[index]}

    def get_train_args(self, data: Dataset, index: int | slice) -> dict[str, Any]:
        if "value_dim" in self.options:
            return {"keys": data.keys[index], "values": data.values[index]}
        return {"keys": data.keys[index], "labels": data.labels[index]}

    def populate_channel(self, channel: Channel, data: Dataset, config: RunConfig) -> None:
        if self.train_rows:
            channel.train(**self.get_train_args(data, slice(config.scale_count(self.train_rows))))
        if self.store_rows:
            channel.store(**self.get_store_args(data, slice(self.get_entry_count(config))))


WORKLOADS = {
    "total": Workload("total", 2000, 500, {"value_dim": VALUE_DIM}),
    "elm-labels": Workload("elm", 100, 2000),
    "elm-values": Workload("elm", 100, 2000, {"value_dim": VALUE_DIM}),
    "chain": Workload("chain", 2000, 300),
    "sparse": Workload("sparse", 20_000, 0, {"value_dim": VALUE_DIM}),
    "switchnet": Workload("switchnet", 0, 2000),
}


class InstrumentedDatabase(Database):
    """An in-memory database that can attach a `MemoryTimer` to a channel."""

    def __init__(self) -> None:
        self._engine = EmbeddedEngine()
        super().__init__(self._engine)

    def attach_timer(self, channel: Channel, config: RunConfig) -> MemoryTimer:
        return MemoryTimer(self._engine.get_channel(channel.name).state.memory, config.min_seconds)
