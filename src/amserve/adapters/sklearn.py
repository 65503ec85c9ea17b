"""scikit-learn estimators that support `partial_fit`."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_X_y, gen_batches
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from amserve import Channel, Recall
from amserve.adapters.labels import check_label
from amserve.adapters.parameters import Parameters
from amserve.adapters.private_channel import PrivateChannel
from amserve.api.categories import encode_keys, find_text_columns
from amserve.api.errors import InvalidArgument
from amserve.api.limits import MAX_K, MAX_TABLE_COLUMNS
from amserve.arrays import Doubles, Floats

_MIN_LABEL_CAPACITY = 1024  # leaves capacity for classes that `partial_fit` adds
_MAX_BATCH_FLOATS = 1 << 24  # keeps each call below the request size limit


class _ElmEstimator(Parameters, BaseEstimator):  # type: ignore[misc]
    _categorical_indices: Sequence[int] = ()

    @property
    def channel_(self) -> Channel:
        """The fitted channel. Its snapshot can be restored on a server."""
        return self._private.channel

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_private")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _create_channel(self, keys: Floats, **options: Any) -> None:
        numeric_count = keys.shape[1] - len(self._categorical_indices)
        may_have_gaps = numeric_count <= MAX_TABLE_COLUMNS or np.isnan(keys).any()
        options |= self.get_params() | {"categorical": self._categorical_indices or None}
        missing = "impute" if may_have_gaps else "error"
        self._private = PrivateChannel(key_dim=keys.shape[1], missing=missing, **options)

    def _validate_rows(self, X: Any, y: Any = "no_validation", *, reset: bool, **rules: Any) -> Any:
        """Return the result of `validate_data`, with each category replaced by its code."""
        rules |= {"dtype": np.float32, "ensure_all_finite": "allow-nan"}
        declared = [] if self.categorical is None else list(self.categorical)
        has_categories = (declared or find_text_columns(X)) if reset else self._categorical_indices
        if not has_categories:
            self._categorical_indices = ()
            return validate_data(self, X, y, reset=reset, **rules)
        validate_data(self, X, y, reset=reset, skip_check_array=True)
        if reset:
            indices = {*find_text_columns(X), *self._find_column_indices(declared)}
            self._categorical_indices = sorted(indices)
        keys = encode_keys(X, self._categorical_indices, []).array
        return check_array(keys, **rules) if isinstance(y, str) else check_X_y(keys, y, **rules)

    def _find_column_indices(self, columns: list[Any]) -> list[int]:
        names = list(getattr(self, "feature_names_in_", ()))
        for column in columns:
            if isinstance(column, str | bool | np.bool_) and column not in names:
                message = f"categorical has {column!r}, which is not a name or index of X's columns"
                raise InvalidArgument(message, argument="categorical")
        return [names.index(column) if column in names else int(column) for column in columns]

    def _train_rows(self, keys: Floats, y: NDArray[Any], weights: Floats, partial: bool) -> None:
        """Train on labels `y` (row_count,) or values `y` (row_count, value_dim)."""
        if not partial and not weights.any():
            raise ValueError("sample_weight is zero for every row")
        if not partial and self.trainer == "ridge" and self.half_life is None:
            keys, y, weights = _canonicalise_rows(keys, y, weights)
        for batch in gen_batches(len(keys), max(_MAX_BATCH_FLOATS // keys.shape[1], 1)):
            targets: Any = {"labels" if y.ndim == 1 else "values": y[batch]}
            self.channel_.train(keys[batch], weights=weights[batch], **targets)

    def _recall_batches(self, X: ArrayLike, k: int | None = None) -> list[Recall]:
        check_is_fitted(self)
        cues = self._validate_rows(X, reset=False)
        batches = gen_batches(len(cues), max(_MAX_BATCH_FLOATS // max(cues.shape[1], k or 1), 1))
        return [self.channel_.recall(cues[batch], k, min_score=-1) for batch in batches]


class ElmClassifier(ClassifierMixin, _ElmEstimator):  # type: ignore[misc]
    """Single-pass extreme learning machine classifier. See `Parameters` for the arguments."""

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new model and return the estimator.

        Args:
            X: Features of shape (n_samples, n_features).
            y: Class labels of shape (n_samples,).
            sample_weight: Non-negative weights of shape (n_samples,), or None for all 1.
        """
        return self._fit_rows(X, y, None, sample_weight, partial=False)

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Update the model and return the estimator. New classes may appear in any call.

        Args:
            X: Features of shape (n_samples, n_features).
            y: Class labels of shape (n_samples,).
            classes: Further labels to include in `classes_`, or None.
            sample_weight: Non-negative weights of shape (n_samples,), or None for all 1.
        """
        return self._fit_rows(X, y, classes, sample_weight, partial=True)

    def _fit_rows(self, X: Any, y: Any, classes: Any, sample_weight: Any, partial: bool) -> Self:
        reset = not (partial and self.__sklearn_is_fitted__())
        _check_labels(y, "y")
        _check_labels(classes, "classes")
        keys, y = self._validate_rows(X, y, reset=reset)
        check_classification_targets(y)
        weights = _check_weights(sample_weight, keys)
        previous = [] if reset else [self.classes_]
        all_classes = unique_labels(y, *previous, *([] if classes is None else [classes]))
        if reset:
            self._create_channel(keys, max_labels=max(len(all_classes), _MIN_LABEL_CAPACITY))
        elif len(all_classes) > len(self.classes_):
            self._private.reserve_labels(len(all_classes))
        batch_classes, class_indices = np.unique(y, return_inverse=True)
        self._train_rows(keys, _to_labels(batch_classes)[class_indices], weights, partial)
        self.classes_: NDArray[Any] = all_classes
        return self

    def _index_classes(self) -> dict[Any, int]:
        return {label: index for index, label in enumerate(_to_labels(self.classes_))}

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the classes, of shape (n_samples,), for `X` of shape (n_samples, n_features)."""
        results, indices = self._recall_batches(X), self._index_classes()
        return self.classes_[[indices.get(label, 0) for r in results for label in r.labels]]

    def decision_function(self, X: ArrayLike) -> Floats | Doubles:
        """Return the score of each class.

        Args:
            X: Features of shape (n_samples, n_features).

        Returns:
            Scores in [-1, 1], of shape (n_samples, n_classes). For two classes, the probability of
            the second minus that of the first, of shape (n_samples,).
        """
        check_is_fitted(self)
        if len(self.classes_) == 2:
            return np.diff(self.predict_proba(X))[:, 0]
        return self._recall_by_class(X, "scores", -1)

    def predict_proba(self, X: ArrayLike) -> Doubles:
        """Return calibrated probabilities, of shape (n_samples, n_classes)."""
        probabilities = self._recall_by_class(X, "probabilities", 0).astype(np.float64)
        probabilities += np.finfo(np.float32).tiny  # uniform if no row has had any weight
        return np.asarray(probabilities / probabilities.sum(axis=1, keepdims=True))

    def _recall_by_class(self, X: ArrayLike, field: str, default: float) -> Floats:
        """Return `field` of the results, with one column for each class."""
        check_is_fitted(self)
        n_classes, indices = len(self.classes_), self._index_classes()
        results = self._recall_batches(X, min(n_classes, MAX_K))
        # Empty ranks have the label None, and go to an extra column that is then dropped.
        columns = [[indices.get(c, n_classes) for c in row] for r in results for row in r.labels]
        table = np.full((len(columns), n_classes + 1), default, np.float32)
        if getattr(results[0], field) is not None:
            ranked = np.concatenate([getattr(result, field) for result in results])
            np.put_along_axis(table, np.array(columns), ranked, axis=1)
        return table[:, :n_classes]


class ElmRegressor(RegressorMixin, _ElmEstimator):  # type: ignore[misc]
    """Single-pass extreme learning machine regressor. See `Parameters` for the arguments."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new model and return the estimator.

        Args:
            X: Features of shape (n_samples, n_features).
            y: Targets of shape (n_samples,) or (n_samples, n_outputs).
            sample_weight: Non-negative weights of shape (n_samples,), or None for all 1.
        """
        return self._fit_rows(X, y, sample_weight, partial=False)

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Update the model and return the estimator. The arguments are those of `fit`."""
        return self._fit_rows(X, y, sample_weight, partial=True)

    def _fit_rows(self, X: Any, y: Any, sample_weight: Any, partial: bool) -> Self:
        reset = not (partial and self.__sklearn_is_fitted__())
        keys, y = self._validate_rows(X, y, reset=reset, multi_output=True, y_numeric=True)
        values = y.reshape(len(y), -1).astype(np.float32)
        weights = _check_weights(sample_weight, keys)
        if reset:
            self._output_shape = y.shape[1:]
            self._create_channel(keys, value_dim=values.shape[1])
        self._train_rows(keys, values, weights, partial)
        return self

    def predict(self, X: ArrayLike) -> Doubles:
        """Return the predictions for `X` (n_samples, n_features), with rows shaped as in `y`."""
        values = np.concatenate([r.values for r in self._recall_batches(X)], dtype=np.float64)
        return values.reshape(-1, *self._output_shape)


def _check_labels(labels: Any, argument: str) -> None:
    """Reject missing values among non-numeric `labels`. NumPy would convert NaN to "nan"."""
    if labels is not None and np.asarray(labels).dtype.kind not in "biuf":
        for row, label in enumerate(np.asarray(labels, object).flat):
            if not isinstance(label, str):
                check_label(label, argument, row)


def _to_labels(classes: NDArray[Any]) -> NDArray[np.object_]:
    """Convert classes to the label types of a channel, `str` and `int`."""
    return np.array([str(c) if isinstance(c, str) else int(c) for c in classes], object)


def _check_weights(sample_weight: Any, keys: Floats) -> Floats:
    if sample_weight is None:
        return np.ones(len(keys), np.float32)
    weights: Floats = check_array(
        sample_weight, ensure_2d=False, dtype=np.float32, ensure_non_negative=True
    )
    if weights.ndim != 1:
        raise ValueError(f"sample_weight must have one dimension, got {weights.ndim}")
    check_consistent_length(weights, keys)
    return weights


def _canonicalise_rows(
    keys: Floats, y: NDArray[Any], weights: Floats
) -> tuple[Floats, NDArray[Any], Floats]:
    """Merge duplicate rows, summing their weights, and order the rows by content alone.

    A channel estimates its input scaling from its first rows. This makes `fit` invariant to row
    order, and makes a weight of 2 equivalent to a repeated row.
    """
    nonzero = np.flatnonzero(weights)
    targets = y if y.ndim == 2 else np.unique(y, return_inverse=True)[1][:, None]
    table = np.ascontiguousarray(np.hstack([keys, targets], dtype=np.float32)[nonzero])
    records = table.view(f"V{table.shape[1] * table.itemsize}")[:, 0]
    _, first_indices, groups = np.unique(records, return_index=True, return_inverse=True)
    order = np.random.default_rng(0).permutation(len(first_indices))
    rows = nonzero[first_indices[order]]
    return keys[rows], y[rows], np.bincount(groups, weights[nonzero])[order].astype(np.float32)
