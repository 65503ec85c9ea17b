"""Learners under evaluation: channels of any kind, and baselines."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import amserve
from amserve import Channel, Database
from amserve.arrays import Floats, Indices
from amserve.cli.evaluation.datasets import Dataset

type Objective = Literal["memorise", "generalise"]

_MEMORISE_EPOCHS = 30  # for a kind without `store`
_MAX_REJECTED_STORES = 100
_MAX_ONE_HOT_ELEMENTS = 1 << 28
_BLOCK_ELEMENTS = 1 << 22  # bounds the temporary matrix of an exact search


@dataclass
class FittedModel:
    """The result of `Learner.fit`.

    Attributes:
        predict: Maps cues (cue_count, key_dim) to values, or to label codes with -1 for none.
        method: How the rows were learnt, such as "store" or "train".
        nbytes: Size of the model in bytes.
        fit_seconds: Time that fitting took.
        rejected_count: Number of rows that the learner rejected.
    """

    predict: Callable[[Floats], NDArray[Any]]
    method: str
    nbytes: int
    fit_seconds: float
    rejected_count: int = 0


class Learner(ABC):
    """A named learning method."""

    name: str
    is_baseline = True

    @abstractmethod
    def fit(self, dataset: Dataset, objective: Objective, db: Database) -> FittedModel:
        """Return a new model of `dataset`.

        Args:
            dataset: Keys and targets.
            objective: Whether the model is tested on these keys or on others.
            db: An empty database that stays open while the model is in use.

        Raises:
            AmserveError: The learner cannot fit the dataset.
        """


def search_inner_product(queries: Floats, keys: Floats, biases: Floats | None = None) -> Indices:
    """Return, for each query, the index of the key that maximises query · key + bias.

    Args:
        queries: (query_count, dim).
        keys: (key_count, dim).
        biases: (key_count,), or None for zeros.
    """
    block_size = max(_BLOCK_ELEMENTS // len(keys), 64)
    indices = np.empty(len(queries), np.int64)
    for start in range(0, len(queries), block_size):
        products = queries[start : start + block_size] @ keys.T
        if biases is not None:
            products += biases
        indices[start : start + block_size] = products.argmax(axis=1)
    return indices


class NearestNeighbour(Learner):
    """Exact 1-nearest-neighbour search.

    Args:
        metric: Cosine similarity, or Euclidean distance between standardised columns.
        key_std: Column scales for "distance", (key_dim,). Defaults to those of the fitted keys.
    """

    def __init__(self, metric: Literal["cosine", "distance"], key_std: Floats | None = None):
        self.name, self._metric, self._key_std = f"nearest by {metric}", metric, key_std

    def fit(self, dataset: Dataset, objective: Objective, db: Database) -> FittedModel:
        start_time, keys, targets = time.perf_counter(), dataset.keys, dataset.targets
        assert targets is not None
        if self._metric == "cosine":
            keys, biases = keys / _replace_zeros(np.linalg.norm(keys, axis=1, keepdims=True)), None
        else:
            mean = keys.mean(axis=0, dtype=np.float64).astype(np.float32)
            std = dataset.compute_key_std() if self._key_std is None else self._key_std
            keys = (keys - mean) / (std := _replace_zeros(std))
            biases = -0.5 * np.einsum("ij,ij->i", keys, keys)

        def predict(cues: Floats) -> NDArray[Any]:
            queries = cues if biases is None else (cues - mean) / std
            return targets[search_inner_product(queries, keys, biases)]

        seconds = time.perf_counter() - start_time
        return FittedModel(predict, "keep", keys.nbytes + targets.nbytes, seconds)


class ConstantPredictor(Learner):
    """Predicts the most frequent label or the mean value, whatever the cue."""

    name = "constant"

    def fit(self, dataset: Dataset, objective: Objective, db: Database) -> FittedModel:
        start_time, targets = time.perf_counter(), dataset.targets
        assert targets is not None
        target = np.bincount(targets).argmax() if dataset.has_labels else targets.mean(axis=0)
        nbytes, seconds = target.nbytes, time.perf_counter() - start_time
        return FittedModel(lambda cues: np.repeat([target], len(cues), 0), "count", nbytes, seconds)


@dataclass
class ChannelLearner(Learner):
    """An in-memory channel.

    Attributes:
        name: Name in the report.
        kind: A kind or a preset.
        options: Keywords of `create`.
        recall_options: Keywords of `recall`.
        epochs: If given, fit by this many passes of `train` even if the kind has `store`.
    """

    name: str
    kind: str
    options: Mapping[str, Any] = field(default_factory=dict)
    recall_options: Mapping[str, Any] = field(default_factory=dict)
    epochs: int | None = None
    is_baseline = False

    def validate_options(self, key_dim: int, value_dim: int | None) -> None:
        """Raise if the options are invalid for these dimensions, and import the kind's modules."""
        with amserve.open() as db:
            channel = self._create_channel(db, key_dim, value_dim)
            channel.recall(np.ones(key_dim), **self.recall_options)
            if self.epochs:
                channel.train([])

    def fit(self, dataset: Dataset, objective: Objective, db: Database) -> FittedModel:
        key_dim, classes = dataset.keys.shape[1], None
        channel = self._create_channel(db, key_dim, dataset.value_dim)
        info = channel.info()
        uses_store = info["capacity"] != 0 and not self.epochs
        uses_store = uses_store and (objective == "memorise" or not _supports_train(channel))
        sizing = {"capacity": len(dataset)} if uses_store and "capacity" in info["options"] else {}
        if dataset.has_labels and info["value_dim"] is not None:  # the kind has no label outputs
            classes, dataset = _encode_one_hot(dataset)
        db.drop(channel.name)
        channel = self._create_channel(db, key_dim, dataset.value_dim, **sizing)

        def predict(cues: Floats) -> NDArray[Any]:
            result = channel.recall(cues, min_score=-1, **self.recall_options)
            if dataset.has_labels:
                return np.array([-1 if label is None else label for label in result.labels])
            values: Floats = np.nan_to_num(result.values, copy=False)
            return values if classes is None else classes[values.argmax(axis=1)]

        epochs = self.epochs or (_MEMORISE_EPOCHS if objective == "memorise" else 1)
        start_time, rejected_count = time.perf_counter(), 0
        if uses_store:
            method, rejected_count = "store", _store_bisecting(channel, dataset)
        else:
            method = f"train ×{epochs}" if epochs > 1 else "train"
            for _ in range(epochs):
                channel.train(dataset.keys, **_get_target_keywords(dataset))
        predict(dataset.keys[:1])  # some kinds fit lazily, at the first recall
        seconds = time.perf_counter() - start_time
        return FittedModel(predict, method, channel.info()["bytes"], seconds, rejected_count)

    def _create_channel(
        self, db: Database, key_dim: int, value_dim: int | None, **defaults: Any
    ) -> Channel:
        options = {**defaults, **self.options, "key_dim": key_dim, "value_dim": value_dim}
        options["kind" if self.kind.islower() else "preset"] = self.kind  # presets are capitalised
        return db.create("candidate", **options)


def _replace_zeros(scales: Floats) -> Floats:
    return np.where(scales > 0, scales, np.float32(1))


def _supports_train(channel: Channel) -> bool:
    try:
        channel.train([])
    except amserve.InvalidArgument:
        return False
    return True


def _encode_one_hot(dataset: Dataset) -> tuple[Indices, Dataset]:
    """Return the label of each output, and the dataset with one-hot values."""
    assert dataset.targets is not None
    classes, codes = np.unique(dataset.targets, return_inverse=True)
    if len(classes) * len(dataset) > _MAX_ONE_HOT_ELEMENTS:
        message = f"{len(classes):,} one-hot labels exceed {_MAX_ONE_HOT_ELEMENTS:,} elements"
        raise amserve.CapacityExceeded(message, limit=_MAX_ONE_HOT_ELEMENTS)
    one_hot = codes[:, None] == np.arange(len(classes))
    return classes, Dataset(dataset.keys, one_hot.astype(np.float32))


def _get_target_keywords(dataset: Dataset) -> dict[str, Any]:
    return {"labels" if dataset.has_labels else "values": dataset.targets}


def _store_bisecting(channel: Channel, dataset: Dataset) -> int:
    """Store the rows, bisecting batches with a key conflict. Return the number of rejected rows."""
    rejected_rows = rejected_stores = 0
    pending = [dataset]
    while pending:
        batch = pending.pop()
        try:
            channel.store(batch.keys, **_get_target_keywords(batch))
        except amserve.AlreadyExists:
            rejected_stores += 1
            if rejected_stores > _MAX_REJECTED_STORES:
                message = f"over {_MAX_REJECTED_STORES} stores had a key too close to another"
                raise amserve.KeyTooClose(message, limit=_MAX_REJECTED_STORES) from None
            if len(batch) == 1:
                rejected_rows += 1
            else:
                pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
    return rejected_rows
