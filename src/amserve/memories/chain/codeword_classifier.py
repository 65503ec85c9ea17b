"""The classifier of a chain with a `total` first stage, or trained in format 1.

It is a regression from keys to label codewords. See
Dietterich and Bakiri (1995), "Solving multiclass learning problems via error-correcting output
codes".
"""

import copy
from functools import partial

import msgspec
import numpy as np

from amserve.api.errors import InvalidArgument
from amserve.arrays import Arrays, Doubles, Floats, Indices
from amserve.kernels.hidden import rank_outputs
from amserve.learning.probability import ProbabilityCalibrator
from amserve.memories.base import Commit, Memory, Query, RecallResult, TrainBatch
from amserve.memories.chain.class_balance import compute_class_balance_weights
from amserve.memories.chain.code import HadamardCode
from amserve.memories.chain.labels import build_elm_options
from amserve.memories.chain.options import ChainOptions, TotalSpec
from amserve.memories.chain.stages import TOP_1_QUERY
from amserve.memories.elm import Elm
from amserve.memories.elm.options import ElmOptions
from amserve.memories.parts import NO_SLOTS
from amserve.memories.total import Total, TotalOptions
from amserve.storage.validation import require_array

_UNUSED, _RETIRED = -1, -2  # the label of a codeword that is free, and of a dropped label's
_RIDGE = 0.05  # that of format 1
_MAX_CHUNK_ELEMENTS = 1 << 20  # correlations that are computed at once
_MAX_TRAIN_ELEMENTS = 1 << 21  # elements of the codewords that are encoded at once


def select_regressor(options: ChainOptions) -> tuple[type[Memory], ElmOptions | TotalOptions]:
    """Return the first stage's kind of memory, and options whose values are codewords."""
    dim, length, seed = options.key_dim, options.positions, options.seed
    if options.specs and isinstance(spec := options.specs[0], TotalSpec):
        return Total, TotalOptions(
            key_dim=dim, value_dim=length, seed=seed, density=spec.density, linear=False
        )
    return Elm, msgspec.structs.replace(build_elm_options(options), value_dim=length, ridge=_RIDGE)


class CodewordClassifier:
    """Decodes the output of the regression. `LabelClassifier` has the same methods.

    The regression cannot forget one label, so the codeword of a dropped label is retired. Its
    probabilities are a fixed function of the correlations, not a calibrated one.
    """

    def __init__(self, options: ChainOptions) -> None:
        memory_type, regressor_options = select_regressor(options)
        self.regressor = memory_type(regressor_options)
        self._code = HadamardCode(options.positions, options.seed)
        self._set_labels(np.full(options.positions, _UNUSED))
        self._set_label_weights(np.zeros(options.positions))

    def _set_labels(self, labels: Indices) -> None:
        """Set the label of each codeword. Their number is the transform size."""
        self._labels, self._label_mask = labels, labels >= 0
        indices = np.flatnonzero(self._label_mask)
        self._indices = dict(zip(labels[indices].tolist(), indices.tolist(), strict=True))

    def _set_label_weights(self, weights: Doubles) -> None:
        """Set the total sample weight of each of the first `code.length` labels."""
        self._label_weights = weights
        self._balance_weights = compute_class_balance_weights(weights).astype(np.float32)

    @staticmethod
    def estimate_footprint(options: ChainOptions) -> int:
        """Return an upper bound, in bytes, for the classifier of a chain with `options`."""
        memory_type, regressor_options = select_regressor(options)
        return memory_type.estimate_footprint(regressor_options)[0]

    def estimate_working_bytes(self, row_count: int) -> int:
        return self.regressor.estimate_working_bytes(row_count, True)

    @property
    def nbytes(self) -> int:
        return self.regressor.nbytes

    def estimate_cue_nanos(self, max_staleness: float) -> float:
        row_count = self.regressor.get_max_inline_rows(max_staleness)
        return 1e6 / row_count + len(self._labels) if row_count else np.inf

    def is_label_trained(self, code: int) -> bool:
        return code in self._indices

    def _assign_codewords(self, batch: TrainBatch) -> tuple[Indices, Indices]:
        """Return the codeword index of each row of `batch`, and the new label of each codeword."""
        assert batch.labels is not None
        trained = batch.labels if batch.weights is None else batch.labels[batch.weights > 0]
        labels, indices = self._labels, self._indices
        if new_labels := sorted(set(trained.tolist()) - indices.keys()):
            size = np.count_nonzero(labels != _UNUSED) + len(new_labels)
            padding = max(self._code.get_transform_size(int(size)) - len(labels), 0)
            labels = np.pad(labels, (0, padding), constant_values=_UNUSED)
            free = np.flatnonzero(labels == _UNUSED)[: len(new_labels)]
            labels[free] = new_labels
            indices = indices | dict(zip(new_labels, free.tolist(), strict=True))
        return np.array([indices.get(label, 0) for label in batch.labels.tolist()]), labels

    def stage_train(self, batch: TrainBatch, replay: bool) -> Commit:
        labels, codeword_labels = self._assign_codewords(batch)
        batch = TrainBatch(batch.keys, None, labels, batch.weights)
        regressor, block_size = self.regressor, _MAX_TRAIN_ELEMENTS // self._code.length
        last_start = (len(labels) - 1) // block_size * block_size
        if last_start:  # earlier blocks are committed to a private copy
            regressor = copy.copy(regressor)
            for start in range(0, last_start, block_size):
                self._stage_block(regressor, batch, slice(start, start + block_size), replay)()
        commit_rows = self._stage_block(regressor, batch, slice(last_start, None), replay)
        label_weights = self._label_weights
        if len(codeword_labels) == len(label_weights):
            label_weights = label_weights + np.bincount(labels, batch.weights, len(label_weights))

        def commit() -> None:
            commit_rows()
            self.regressor = regressor
            self._set_label_weights(label_weights)
            if codeword_labels is not self._labels:
                self._set_labels(codeword_labels)

        return commit

    def stage_drop_label(self, code: int) -> Commit:
        return partial(self._set_labels, np.where(self._labels == code, _RETIRED, self._labels))

    def _stage_block(
        self, regressor: Memory, batch: TrainBatch, rows: slice, replay: bool
    ) -> Commit:
        """Stage the `rows` of `batch` on `regressor`, with their labels' codewords as values."""
        assert batch.labels is not None
        distinct_labels, indices = np.unique(batch.labels[rows], return_inverse=True)
        codewords = self._code.encode(distinct_labels)[indices]
        weights = None if batch.weights is None else batch.weights[rows]
        try:
            return regressor.stage_train(
                TrainBatch(batch.keys[rows], codewords, None, weights), replay
            )
        except InvalidArgument as error:
            row = None if error.row is None else rows.start + error.row
            raise InvalidArgument(
                error.detail, argument=error.argument, row=row, limit=error.limit
            ) from None

    def predict(self, cues: Floats, query: Query) -> RecallResult:
        regressor, size, k = self.regressor, len(self._labels), query.k
        result = regressor.recall(
            cues, copy.replace(TOP_1_QUERY, max_staleness=query.max_staleness)
        )
        assert result.values is not None
        confidences = result.scores[:, 0].astype(np.float64)
        if isinstance(regressor, Total):  # its score is a similarity, not a factor
            confidences = (confidences >= regressor.default_min_score).astype(np.float64)
        outputs, mask = np.ascontiguousarray(result.values[:, 0]), self._label_mask
        scores, labels = np.empty((len(cues), k), np.float32), np.empty((len(cues), k), np.int64)
        probabilities, calibrator = np.empty_like(scores), ProbabilityCalibrator()
        # Balancing needs orthogonal codewords; otherwise it also amplifies their cross-talk.
        is_orthogonal = size == self._code.length
        is_balanced = is_orthogonal and isinstance(regressor, Elm) and regressor.has_shared_scale
        chunk_size = max(_MAX_CHUNK_ELEMENTS // size, 1)
        for start in range(0, len(cues), chunk_size):
            rows = slice(start, start + chunk_size)
            correlations = self._code.correlate(outputs[rows], size)
            if is_balanced:
                correlations *= self._balance_weights
            scores[rows], labels[rows] = rank_outputs(correlations, mask, confidences[rows], k)
            probabilities[rows] = calibrator.compute_probabilities(correlations, labels[rows], mask)
        labels = np.where(labels < 0, -1, self._labels[labels])
        return RecallResult(scores, None, None, labels, probabilities)

    def export_state(self, shareable: bool) -> Arrays:
        regressor = self.regressor
        arrays = regressor.export_shareable_state() if shareable else regressor.export_state()
        return arrays | {"codeword_labels": self._labels, "label_weights": self._label_weights}

    def load_state(self, arrays: Arrays, label_count: int) -> None:
        bounds = _RETIRED, label_count - 1
        labels = require_array(arrays, "codeword_labels", np.int64, (None,), bounds)
        padding = self._code.get_transform_size(len(labels)) - len(labels)
        self._set_labels(np.pad(labels, (0, padding), constant_values=_UNUSED))
        shape = self._label_weights.shape
        self._set_label_weights(require_array(arrays, "label_weights", float, shape, (0, 1e100)))
        self.regressor.load_state(arrays, NO_SLOTS, 0)
