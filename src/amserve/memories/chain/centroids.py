"""Nearest-centroid classification for very many labels. A chain's first memory finds them."""

from typing import NamedTuple

import numpy as np

from amserve.api.errors import CorruptData
from amserve.api.limits import MAX_LABELS
from amserve.arrays import Arrays, Doubles, Floats, Indices
from amserve.kernels.linalg import add_rows_by_label
from amserve.kernels.parallel import run_in_parallel
from amserve.learning.padding import pad_rows
from amserve.learning.probability import ProbabilityCalibrator
from amserve.learning.scaling import KeyScaler
from amserve.memories.base import Commit, RecallResult, TrainBatch
from amserve.memories.chain.counters import estimate_staged_bytes
from amserve.memories.chain.options import ChainOptions
from amserve.memories.chain.scope import MAX_SCANNED_ENTRIES, ScopeIndex
from amserve.memories.parts import add_prefix, select_prefix
from amserve.memories.sparse.table import sample_indices
from amserve.storage.validation import require_array

# The centroids that are ranked for each cue. Training rows are noisier than an entry's cues, so
# the decoder's list, which is twice as long, exceeds that of entries.
_NEIGHBOUR_COUNT = 96
_MAX_CALIBRATION_ROWS = 256  # of one write
_MAX_COORDINATE = 1e12  # leaves headroom for squares in float32
_MIN_DISTANCE = 1e-7  # the rounding error of a cosine
_DISTANCE_EXPONENT = 8  # spreads typical ratios of distances over [0, 1] for the calibrator
_BLOCK_ELEMENTS = 1 << 18  # of the rows that are converted to float64 at once
_LABEL_OBJECT_BYTES = 200


class _Update(NamedTuple):
    """The new mean key and total weight of each of some labels. Weight 0 removes a label."""

    labels: Indices
    means: Doubles
    weights: Doubles


class LabelCentroids:
    """The weighted mean key of each label and, once `stage_train` asks for it, their index.

    The index holds the means scaled and rounded to a grid of about one standard deviation, and
    answers depend on nothing finer. So the shareable state needs no label's exact training row.
    """

    def __init__(self, options: ChainOptions) -> None:
        self._options = options
        self._means, self._weights = np.zeros((0, options.key_dim)), np.zeros(0)  # by label code
        # With few columns, labels are closer together than their standard deviation.
        self._step = float(MAX_LABELS ** (-1 / options.key_dim))
        self._scaler: KeyScaler | None = None
        self._index = ScopeIndex(options)  # its slots are label codes
        self._rows: dict[int, int] = {}  # of the index, by label code
        self._calibrator = ProbabilityCalibrator()

    @property
    def is_indexed(self) -> bool:
        return self._scaler is not None

    @property
    def nbytes(self) -> int:
        row_bytes = len(self._rows) * (4 * self._options.key_dim + _LABEL_OBJECT_BYTES)
        return self._means.nbytes + self._weights.nbytes + row_bytes + self._index.index_bytes

    @property
    def row_nanos(self) -> float:
        """The estimated time of `predict` per cue, in nanoseconds."""
        return self._index.estimate_cue_nanos(_NEIGHBOUR_COUNT)

    def estimate_working_bytes(self, row_count: int) -> int:
        """Return the bytes that training needs if each of `row_count` rows has a new label."""
        label_count = row_count + (0 if self.is_indexed else len(self._weights))
        byte_count = label_count * (32 * self._options.key_dim + 4 * _LABEL_OBJECT_BYTES)
        if len(self._weights) + row_count > MAX_SCANNED_ENTRIES:
            byte_count += estimate_staged_bytes(
                row_count, self._index.index_bytes, self._options.positions
            )
        return byte_count

    def has_label(self, code: int) -> bool:
        return code < len(self._weights) and bool(self._weights[code])

    def stage_train(self, batch: TrainBatch, needs_index: bool) -> Commit:
        """Stage the rows of `batch`, whose weights are positive."""
        assert batch.labels is not None
        row_labels, keys = batch.labels, batch.keys
        row_weights = np.ones(len(keys)) if batch.weights is None else batch.weights.astype(float)
        labels, inverse = np.unique(row_labels, return_inverse=True)
        if needs_index and not self.is_indexed:
            labels = np.union1d(labels, np.flatnonzero(self._weights))
            inverse = labels.searchsorted(row_labels)
        known = labels[: labels.searchsorted(len(self._weights))]
        weights = pad_rows(self._weights[known], len(labels))
        sums = pad_rows(self._means[known], len(labels)) * weights[:, None]
        add_rows_by_label(sums, keys, inverse, row_weights)
        weights = weights + np.bincount(inverse, row_weights, len(labels))
        sums /= weights[:, None]
        scaler = self._scaler or (KeyScaler.fit(sums.astype(np.float32)) if needs_index else None)
        commit_update = self._stage_update(_Update(labels, sums, weights), scaler)
        if scaler is None:
            return commit_update

        def commit() -> None:
            commit_update()
            rows = sample_indices(len(keys), _MAX_CALIBRATION_ROWS)
            self._calibrate(keys[rows], row_labels[rows], row_weights[rows])

        return commit

    def stage_drop_label(self, code: int) -> Commit:
        """Stage the removal of the trained label `code`."""
        update = _Update(np.array([code]), np.zeros((1, self._options.key_dim)), np.zeros(1))
        return self._stage_update(update, self._scaler)

    def _stage_update(self, update: _Update, scaler: KeyScaler | None) -> Commit:
        means, weights, labels = self._means, self._weights, update.labels.tolist()
        if labels[-1] >= len(weights):
            size = max(labels[-1] + 1, len(weights) * 5 // 4)
            means, weights = pad_rows(means, size), pad_rows(weights, size)
        staged = None
        if scaler:
            points = zip(labels, self._quantise(update.means, scaler), update.weights, strict=True)
            added = [(label, point.tobytes()) for label, point, weight in points if weight]
            removed = {label: self._rows[label] for label in labels if label in self._rows}
            staged = self._index.stage_rows(removed, added)

        def commit() -> None:
            means[update.labels], weights[update.labels] = update.means, update.weights
            self._means, self._weights, self._scaler = means, weights, scaler
            if staged:
                placed, commit_index = staged
                commit_index()
                for label in removed:
                    del self._rows[label]
                self._rows.update((label, row) for row, (label, _) in placed.items())

        return commit

    def _quantise(self, means: Doubles, scaler: KeyScaler) -> Floats:
        """Return the grid point of each of `means`, in the units of `_scale`."""
        return np.rint(self._scale(means, scaler))

    def _scale(self, keys: Floats | Doubles, scaler: KeyScaler) -> Floats:
        """Return `keys` in steps of the grid."""
        scaled = (keys - scaler.centre) * (scaler.gain / self._step)
        return np.asarray(scaled.clip(-_MAX_COORDINATE, _MAX_COORDINATE, out=scaled), np.float32)

    def _find_neighbours(self, cues: Floats, k: int) -> tuple[Floats, Indices, Floats]:
        """Return the scores, labels and cosine distances, each (cues, k), of the nearest means."""
        assert self._scaler is not None
        index, points = self._index, self._scale(cues, self._scaler)
        scores, rows = index.search(points, np.full(len(cues), -1), k)
        normaliser = index.get_normaliser()
        nearest = normaliser.gather_unit_keys(index.keys, rows[:, 0].copy())
        distances = _compute_distances(normaliser(points), nearest)[:, None]
        return scores, index.get_slots(rows), distances + (scores[:, :1] - scores)

    def _calibrate(self, keys: Floats, labels: Indices, weights: Doubles) -> None:
        """Fit the probabilities to rows that have been learnt, by leaving each out of its mean."""
        assert self._scaler is not None
        remainders = self._weights[labels] - weights
        has_others = remainders > _MIN_DISTANCE * weights
        if not has_others.any():
            return
        keys, labels = keys[has_others], labels[has_others]
        ratios = (weights[has_others] / remainders[has_others])[:, None]
        means = self._means[labels] * (1 + ratios) - keys * ratios
        _, neighbours, distances = self._find_neighbours(keys, _NEIGHBOUR_COUNT)
        normaliser = self._index.get_normaliser()
        points = self._scale(keys, self._scaler), self._quantise(means, self._scaler)
        distances[neighbours == labels[:, None]] = np.nan
        distances = np.column_stack([_compute_distances(*map(normaliser, points)), distances])
        self._calibrator.add_rows(_compute_outputs(distances), np.zeros(len(labels), np.int64))

    def predict(self, cues: Floats, k: int) -> RecallResult:
        """Return the `k` best labels for each of `cues`, with margin scores and probabilities."""
        shape, count = (len(cues), k), max(k, _NEIGHBOUR_COUNT)
        scores, probabilities = np.full((2, *shape), np.nan, np.float32)
        labels = np.full(shape, -1)

        def predict_rows(start: int, stop: int) -> None:
            block_size = _BLOCK_ELEMENTS // max(cues.shape[1], 2 * count) + 1
            for offset in range(start, stop, block_size):
                rows = slice(offset, min(offset + block_size, stop))
                all_scores, neighbours, distances = self._find_neighbours(cues[rows], count)
                scores[rows], labels[rows] = all_scores[:, :k], neighbours[:, :k]
                columns = np.where(labels[rows] < 0, -1, np.arange(k))
                outputs = _compute_outputs(distances)
                probabilities[rows] = self._calibrator.compute_probabilities(outputs, columns)

        if self._rows:
            run_in_parallel(predict_rows, len(cues), self.row_nanos)
        return RecallResult(scores, None, None, labels, probabilities)

    def export_state(self, shareable: bool) -> Arrays:
        """Return the state. With `shareable`, the means are rounded to the grid."""
        labels = np.array(self._index.slots or np.flatnonzero(self._weights), np.int64)
        means, arrays = self._means[labels], self._calibrator.export_state("")
        if shareable and len(labels):
            scaler = self._scaler or KeyScaler.fit(means.astype(np.float32))
            means = self._quantise(means, scaler) * (self._step / scaler.gain) + scaler.centre
        if self._scaler:
            arrays |= self._scaler.export_state("") | add_prefix(
                "index", self._index.export_state()
            )
        return arrays | {"labels": labels, "means": means, "weights": self._weights[labels]}

    def load_state(self, arrays: Arrays, label_count: int) -> None:
        """Restore the `arrays` of `export_state`, whose label codes are below `label_count`."""
        dim = self._options.key_dim
        labels = require_array(arrays, "labels", np.int64, (None,), (0, label_count - 1))
        means = require_array(arrays, "means", np.float64, (len(labels), dim), (-1e30, 1e30))
        weights = require_array(arrays, "weights", np.float64, labels.shape, (1e-100, 1e100))
        if len(np.unique(labels)) < len(labels):
            raise CorruptData("array 'labels' has a duplicate")
        size = int(labels.max(initial=-1)) + 1
        self._means, self._weights = np.zeros((size, dim)), np.zeros(size)
        self._means[labels], self._weights[labels] = means, weights
        self._calibrator.load_state(arrays, "")
        if "gain" in arrays:
            self._scaler = KeyScaler.load_state(arrays, "", dim)
            points = [point.tobytes() for point in self._quantise(means, self._scaler)]
            self._index.load_state(select_prefix("index", arrays), labels.tolist(), points)
            self._rows = {label: row for row, label in enumerate(self._index.slots)}


def _compute_distances(unit_keys: Floats, other_keys: Floats) -> Floats:
    """Return the cosine distance of each pair of rows."""
    distances: Floats = np.square(unit_keys - other_keys).sum(axis=1) / 2
    return distances


def _compute_outputs(distances: Floats) -> Floats:
    """Return 1 for the least of each row of `distances`, less for the others, and 0 for NaN."""
    distances = np.maximum(np.nan_to_num(distances, nan=np.inf), _MIN_DISTANCE)
    outputs: Floats = distances.min(axis=1, keepdims=True) / distances
    for _ in range(_DISTANCE_EXPONENT.bit_length() - 1):  # `power` differs between machines
        outputs *= outputs
    return outputs
