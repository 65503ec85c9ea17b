"""River estimators: `learn_one` and `predict_one` on dictionaries of features."""

import math
import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np
from river import base

from amserve import Channel
from amserve.adapters.labels import check_label
from amserve.adapters.parameters import Parameters
from amserve.adapters.private_channel import PrivateChannel
from amserve.api.categories import encode_category
from amserve.api.containers import is_missing
from amserve.api.conversion import as_floats
from amserve.api.limits import MAX_K, MAX_TABLE_COLUMNS
from amserve.arrays import Floats

type Row = dict[Any, Any]
_MAX_REPLAY_ROWS = 1000  # bounds the memory of the replay buffer
_MIN_PROBABILITY = 1e-30  # makes the labels equally likely if no row has had any weight


@dataclass(eq=False, repr=False)
class _ElmEstimator(Parameters, base.Estimator):
    """Base class that maps feature dictionaries to the fixed columns of a channel.

    The first rows are buffered. A new feature among them takes an unused column if there is one;
    otherwise the channel is recreated with more columns and the buffer is replayed. An absent
    numeric feature is 0, whereas None and NaN are missing values. Text is a category.
    """

    _value_dim: ClassVar[int | None] = None
    _categorical_indices = cast("tuple[int, ...]", ())  # not annotated, so not a parameter

    def __post_init__(self) -> None:
        self._private: PrivateChannel | None = None
        self._features: dict[Hashable, float] = {}  # name to default value, in column order
        self._spare: list[float] = []  # one zero per unused column
        self._first_rows: list[tuple[Row, Any, float]] | None = []  # None once full

    @property
    def channel(self) -> Channel | None:
        """The underlying channel, or None before the first training row."""
        return None if self._private is None else self._private.channel

    def __getstate__(self) -> dict[str, Any]:
        """Omit the replay buffer, so that a pickle holds no training rows."""
        return vars(self) | {"_first_rows": None if self._private else []}

    def _build_keys(self, x: Row) -> Floats:
        """Return `x` as a batch of one key."""
        cells = [*map(x.get, self._features, self._features.values()), *self._spare]  # noqa: B912
        for index in self._categorical_indices:
            cells[index] = encode_category(cells[index])
        try:
            return np.fromiter(cells, np.float32, len(cells))[None]
        except ValueError, TypeError:  # text in a numeric feature, or pandas's NA
            return as_floats(np.array([cells], object), "x")

    def _learn_row(self, x: Row, target: Any, weight: float) -> None:
        if not x.keys() <= self._features.keys():
            self._add_features(x)
        if self._private is None:  # every row so far was empty
            return
        keys = self._build_keys(x)
        if weight != 1 or not self._private.direct.try_train(keys, target):
            self._train_channel(keys[0], target, weight)
        if self._first_rows is not None:
            self._first_rows.append((dict(x), target, weight))
            if len(self._first_rows) == _MAX_REPLAY_ROWS:
                self._first_rows = None

    def _train_channel(self, keys: Any, targets: Any, weights: Any) -> None:
        assert self._private is not None
        values, labels = (targets, None) if self._value_dim else (None, targets)
        self._private.channel.train(keys, values, labels, weights)

    def _add_features(self, x: Row) -> None:
        # The type of a feature is unknown until it has a value.
        added = sorted(
            (name for name in x.keys() - self._features.keys() if not is_missing(x[name])), key=repr
        )
        categories = [
            name for name in added if isinstance(x[name], str) or name in (self.categorical or ())
        ]
        numbers = [name for name in added if name not in categories]
        as_floats([x[name] for name in numbers], f"the features {numbers}")  # before mutating
        if len(numbers) <= len(self._spare) and not categories:
            self._features |= dict.fromkeys(numbers, 0.0)
            del self._spare[: len(numbers)]
        elif self._first_rows is None:
            warnings.warn(
                f"features that first appear after {_MAX_REPLAY_ROWS:,} rows, or after pickling, "
                "are ignored; include them in an earlier row, with value 0 if necessary",
                stacklevel=4,
            )
        else:
            spare_count = len(self._features) // 4  # geometric growth amortises the replays
            features = (
                self._features | dict.fromkeys(numbers, 0.0) | dict.fromkeys(categories, math.nan)
            )
            indices = tuple(index for index, default in enumerate(features.values()) if default)
            is_table = len(features) - len(indices) <= MAX_TABLE_COLUMNS
            options = self._get_params() | {"categorical": indices or None}
            self._private = PrivateChannel(
                key_dim=len(features) + spare_count,
                value_dim=self._value_dim,
                missing="impute" if is_table or any(map(is_missing, x.values())) else "error",
                **options,
            )
            self._features, self._categorical_indices = features, indices
            self._spare = [0.0] * spare_count
            if self._first_rows:
                rows, targets, weights = zip(*self._first_rows, strict=True)
                keys = np.concatenate([self._build_keys(row) for row in rows])
                self._train_channel(keys, list(targets), weights)


class ElmClassifier(_ElmEstimator, base.Classifier):
    """Online classifier. A label is any hashable value but None or NaN, and may be new."""

    _multiclass = True

    def learn_one(self, x: Row, y: Any, w: float = 1.0) -> None:
        """Train on the features `x`, with label `y` and sample weight `w`."""
        if self._private is None:
            self._codes: dict[Hashable, int] = {}
            self._classes: list[Any] = []
        code = self._codes.get(y, len(self._classes))
        if code == len(self._classes):
            check_label(y, "y")
            if self._private is not None:
                self._private.reserve_labels(code + 1)
        self._learn_row(x, code, w)
        if code == len(self._classes):
            self._codes[y] = code
            self._classes.append(y)

    def predict_one(self, x: Row, **kwargs: Any) -> Any:
        """Return the best label for the features `x`, or None before any training."""
        if self._private is None:
            return None
        direct = self._private.direct
        result: Any = direct.recall(self._build_keys(x))
        index: Any = direct.get_label(result.labels.item())
        return None if index is None else self._classes[index]

    def predict_proba_one(self, x: Row, **kwargs: Any) -> dict[Any, float]:
        """Return the calibrated probability of each label for the features `x`."""
        if self._private is None or not self._classes:
            return {}
        direct = self._private.direct
        result: Any = direct.recall(self._build_keys(x), min(len(self._classes), MAX_K))
        weights = [_MIN_PROBABILITY] * len(self._classes)
        if result.probabilities is not None:
            indices: list[Any] = list(map(direct.get_label, result.labels[0].tolist()))
            for index, probability in zip(indices, result.probabilities[0].tolist(), strict=True):
                if index is not None:
                    weights[index] += probability
        total = math.fsum(weights)
        return {label: weight / total for label, weight in zip(self._classes, weights, strict=True)}


class ElmRegressor(_ElmEstimator, base.Regressor):
    """Online regressor for one output."""

    _value_dim = 1

    def learn_one(self, x: Row, y: Any, w: float = 1.0) -> None:
        """Train on the features `x`, with numeric target `y` and sample weight `w`."""
        self._learn_row(x, y, w)

    def predict_one(self, x: Row) -> float:
        """Return the prediction for the features `x`, or 0 before any training."""
        if self._private is None:
            return 0.0
        result: Any = self._private.direct.recall(self._build_keys(x))
        return float(result.values.item())
