"""The default trainer: ridge regression with an intercept, whose residual AMTotal learns.

A write appends its rows to a buffer. Each complete block enters the sums and trains the network.
A recall adds the buffered rows to the linear solution, which is derived and never stored.
"""

import threading
import time
from dataclasses import dataclass, replace

import numpy as np

from amserve.api.errors import CorruptData
from amserve.arrays import Arrays, Doubles, Floats
from amserve.kernels.linalg import multiply_transposed
from amserve.kernels.total import compare_features
from amserve.learning.novelty import Prototypes
from amserve.learning.outliers import WARMUP_ROWS, OutlierGuard
from amserve.learning.primal_ridge import PrimalRidgeSolver
from amserve.learning.refit import get_last_refit, get_next_refit
from amserve.learning.scaling import MIN_SHARED_DIM
from amserve.learning.threshold import estimate_chance_cosine
from amserve.memories.base import Commit, TrainBatch
from amserve.memories.total.blocks import BLOCK_SIZE, BlockState
from amserve.memories.total.entries import require_floats
from amserve.memories.total.options import Layout, TotalOptions, create_residual_network
from amserve.memories.total.residual import VALIDATION_SIZE, ResidualTerm, Rows
from amserve.storage.validation import require_array

_TABLE_MIN_SCORE = 0.5
_ENTRY_VOLUME = 1 / 128  # the fraction of a table's key space in which an entry takes precedence
_COSINE_ERROR = 0.1  # of a cosine that the prototypes estimate from sign bits
_MAX_COMMIT_ROWS = 16  # more rows are added to a copy of the prototypes, while recalls continue


@dataclass(frozen=True, slots=True)
class LinearModel:
    """What a recall needs of the first `row_count` rows. Immutable.

    Attributes:
        row_count: Number of rows that `readout` has learnt.
        blocks: Has the scalers and the residual term.
        readout: (value_dim, key_dim + 1) map from features to scaled values.
        has_residual: Whether any share of the residual term is positive.
    """

    row_count: int
    blocks: BlockState
    readout: Floats
    has_residual: bool

    def predict(self, cues: Floats) -> tuple[Floats, Doubles]:
        """Return the (n, value_dim) values of `cues`, and their confidences by key magnitude."""
        features, confidences = self.blocks.compute_features(cues)
        outputs = multiply_transposed(features, self.readout, False)
        if self.has_residual:
            self.blocks.residual.add_outputs(features, confidences, outputs)
        centre, gain, _ = self.blocks.value_scaler
        values = outputs / gain
        values += centre
        return np.minimum(np.maximum(values, -1e38), 1e38, out=outputs), confidences


@dataclass(slots=True)
class _Solution:
    """A solver that has the rows of `blocks`, and the next rows up to `row_count`."""

    blocks: BlockState
    ridges: Doubles
    ridge_row_count: int  # the point of the refit schedule to which `ridges` belong
    solver: PrimalRidgeSolver
    row_count: int


class LinearTrainer:
    """The training state of a channel with a linear term. The methods are those of `Memory`.

    Attributes:
        row_count: Number of rows with a positive weight so far.
    """

    def __init__(self, options: TotalOptions) -> None:
        network, key_dim = create_residual_network(options), options.key_dim
        self._rate, self._dimensions = options.rate, (key_dim, network.value_dim)
        self._blocks = BlockState.create_empty(ResidualTerm.create_empty(network, key_dim))
        self._buffer = Rows.allocate(0, *self._dimensions)  # the rows after those of `_blocks`
        self._guard, self._prototypes = OutlierGuard(*self._dimensions), Prototypes(key_dim)
        self._has_shared_scale = False
        self.row_count = 0
        self._lock = threading.Lock()  # serialises updates of the two derived attributes below
        self._solution: _Solution | None = None
        self._model: LinearModel | None = None
        self._stale_time = 0.0  # of the first write that `_model` lacks, on the monotonic clock

    @staticmethod
    def estimate_bytes(options: TotalOptions) -> int:
        """Return an upper bound on `nbytes`."""
        layout, width = Layout(options), options.key_dim + 1
        solver_floats = width * (5 * width + 5 * layout.value_dim + 2 * BLOCK_SIZE)
        row_floats = (BLOCK_SIZE + VALIDATION_SIZE) * (width + layout.value_dim + 6)
        network_floats = 3 * (layout.density + 1) * layout.width
        byte_count = 4 * (solver_floats + row_floats + network_floats)
        return byte_count + Prototypes.estimate_footprint(options.key_dim)

    @property
    def nbytes(self) -> int:
        blocks, solution, model = self._blocks, self._solution, self._model
        parts = blocks.sums, blocks.residual, blocks.residual.network.sign_table, self._buffer
        byte_count = sum(part.nbytes for part in (*parts, self._guard, self._prototypes))
        byte_count += solution.solver.nbytes if solution else 0
        return byte_count + (model.readout.nbytes if model else 0)

    @property
    def default_min_score(self) -> float:
        if not self._has_shared_scale:
            return _TABLE_MIN_SCORE
        outlier_cosine, inlier_cosine, _ = self._prototypes.levels
        chance = estimate_chance_cosine(self._dimensions[0], self._prototypes.size)
        return max((outlier_cosine + inlier_cosine) / 2, min(chance, inlier_cosine))

    @property
    def row_nanos(self) -> float:
        """The estimated time to recall one cue in nanoseconds; infinite if a refit is due."""
        model = self._model
        if model is None or model.row_count < self.row_count:
            return np.inf
        network_nanos = model.has_residual * model.blocks.residual.network.forward_nanos
        return 2000 + model.readout.size / 8 + network_nanos

    @property
    def residual_share(self) -> float:
        """The mean factor on the output of the AMTotal term."""
        return float(self._blocks.residual.shares.mean())

    def recall(self, cues: Floats, passes: int, max_staleness: float) -> tuple[Floats, Doubles]:
        """Return the values (n, value_dim) after `passes` passes, and the novelty scores (n,)."""
        model = self._model
        if model is None or (
            model.row_count < self.row_count
            and time.monotonic() - self._stale_time >= max_staleness
        ):
            model = self._update_model()
        values, confidences = model.predict(cues)
        for _ in range(1, passes):
            values = model.predict(values)[0]
        if self._has_shared_scale:
            return values, self._prototypes.compute_cosines(cues)
        return values, confidences

    def compare_entries(self, cues: Floats, keys: Floats) -> tuple[Doubles, Doubles]:
        """Return the novelty scores of `cues`, and the margins of their nearest stored `keys`.

        A margin is near 1 for an equal key, and below 0 where the training rows are nearer.
        """
        features, confidences = self._blocks.compute_features(cues)
        correlations, distances = compare_features(features, self._blocks.compute_features(keys)[0])
        if not self._has_shared_scale:
            return confidences, 1 - 2 * distances / _ENTRY_VOLUME ** (1 / cues.shape[1])
        scores, key_scores = map(self._prototypes.compute_cosines, (cues, keys))
        # The margin score, with the prototypes as the competitor.
        margins = (1 + _COSINE_ERROR) * correlations - scores
        return scores, margins / (1 + _COSINE_ERROR - key_scores)

    def _update_model(self) -> LinearModel:
        with self._lock:
            if self._model is None or self._model.row_count < self.row_count:
                self._model = _build_model(self._update_solution())
            return self._model

    def _update_solution(self) -> _Solution:
        """Bring the solution up to date with the buffer. The caller holds the lock."""
        blocks, row_count = self._blocks, self.row_count

        def get_rows(start: int, stop: int) -> Rows:
            return self._buffer.select(slice(start - blocks.row_count, stop - blocks.row_count))

        # Between blocks, only the first rows of a channel reach a point of the schedule.
        ridge_row_count = max(get_last_refit(row_count, BLOCK_SIZE), blocks.row_count)
        solution, self._solution = self._solution, None
        if solution and solution.blocks is blocks and solution.ridge_row_count == ridge_row_count:
            ridges, new_rows = solution.ridges, get_rows(solution.row_count, row_count)
            if not len(new_rows.keys) or solution.solver.add_rows(*blocks.encode_rows(new_rows)):
                self._solution = replace(solution, row_count=row_count)
                return self._solution
        elif ridge_row_count > blocks.row_count:
            scheduled_rows = get_rows(blocks.row_count, ridge_row_count)
            ridges = blocks.select_ridges(blocks.encode_rows(scheduled_rows))
        else:
            ridges = blocks.ridges
        solver = blocks.fit(blocks.encode_rows(get_rows(blocks.row_count, row_count)), ridges)
        self._solution = _Solution(blocks, ridges, ridge_row_count, solver, row_count)
        return self._solution

    def stage_train(self, batch: TrainBatch) -> Commit:
        assert batch.values is not None
        keys, values, weights = batch.keys, batch.values, batch.weights
        if weights is not None and not weights.all():
            keys, values, weights = keys[weights > 0], values[weights > 0], weights[weights > 0]
        blocks, buffer, row_count = self._blocks, self._buffer, self.row_count
        guard, prototypes, solver = self._guard.copy(), self._prototypes, None
        has_prototypes, deferred_keys, start = keys.shape[1] >= MIN_SHARED_DIM, None, 0
        while start < len(keys):
            refit_count = get_next_refit(row_count, BLOCK_SIZE)
            rows = slice(start, min(start + refit_count - row_count, len(keys)))
            offset, start = row_count - blocks.row_count, rows.stop
            row_count += rows.stop - rows.start
            destination = slice(offset, row_count - blocks.row_count)
            if destination.stop > len(buffer.keys):
                buffer = _resize_buffer(buffer, offset, refit_count - blocks.row_count)
            buffer.keys[destination], buffer.values[destination] = keys[rows], values[rows]
            buffer.weights[destination] = 1 if weights is None else weights[rows]
            buffer.factors[destination] = guard.add_rows(keys[rows], values[rows])
            if has_prototypes and row_count < refit_count and len(keys) <= _MAX_COMMIT_ROWS:
                deferred_keys = keys[rows]
            elif has_prototypes:
                prototypes = prototypes.copy() if prototypes is self._prototypes else prototypes
                prototypes.add_rows(keys[rows], None)
            if row_count < refit_count:
                break
            if not blocks.row_count:
                blocks, buffer = blocks.replace_scalers(guard), _reweigh_first_rows(buffer, guard)
            if not row_count % BLOCK_SIZE:
                block, scaler = buffer.select(slice(destination.stop)), guard.key_statistics
                blocks, solver = blocks.add_block(block, scaler.create_scaler(), self._rate)
                buffer = Rows.allocate(0, *self._dimensions)
            if has_prototypes:
                prototypes.set_centre(blocks.key_scaler.centre)
        solution = model = None
        if solver:
            blocks = blocks.fit_shares(solver)
            solution = _Solution(blocks, blocks.ridges, blocks.row_count, solver, blocks.row_count)
            model = _build_model(solution)

        def commit() -> None:
            if deferred_keys is not None:
                prototypes.add_rows(deferred_keys, None)
            if model:
                self._solution, self._model = solution, model
            if model or (self._model and self._model.row_count == self.row_count):
                self._stale_time = time.monotonic()
            if blocks is not self._blocks:
                self._blocks, self._has_shared_scale = blocks, blocks.key_scaler.has_shared_scale
            self._buffer, self._guard, self._prototypes = buffer, guard, prototypes
            self.row_count = row_count

        return commit

    def export_state(self, shareable: bool) -> Arrays:
        """Return the state. If `shareable`, sums and the readout replace all training rows."""
        blocks, rows = self._blocks, self._get_pending_rows()
        arrays = self._guard.export_state("guard_", shareable)
        arrays |= self._prototypes.export_state("", shareable)
        if shareable:
            arrays["readout"] = self._update_model().readout
            blocks = replace(blocks, residual=blocks.residual.drop_validation())
            if len(rows.keys):
                with self._lock:
                    blocks = replace(blocks.add_sums(rows), ridges=self._update_solution().ridges)
                rows = rows.select(slice(0))
        arrays["row_counts"] = np.array([blocks.row_count, len(rows.keys)], np.int64)
        return arrays | blocks.export_state() | rows.export_state("pending_")

    def _get_pending_rows(self) -> Rows:
        return self._buffer.select(slice(self.row_count - self._blocks.row_count))

    def load_state(self, arrays: Arrays) -> None:
        counts = require_array(arrays, "row_counts", np.int64, (2,), (0, 1 << 52)).tolist()
        block_row_count, pending_count = counts
        if not sum(counts) or block_row_count % BLOCK_SIZE + pending_count >= BLOCK_SIZE:
            raise CorruptData(f"array 'row_counts' has the invalid counts {counts}")
        self._guard.load_state(arrays, "guard_")
        self._prototypes.load_state(arrays, "", 0)
        self._blocks = blocks = self._blocks.load_state(arrays, block_row_count)
        self._buffer = self._buffer.load_state(arrays, "pending_", pending_count)
        self.row_count, self._has_shared_scale = sum(counts), blocks.key_scaler.has_shared_scale
        if "readout" in arrays:  # a new factorisation of the sums would round differently
            shape = self._dimensions[1], len(blocks.ridges)
            readout = require_floats(arrays, "readout", np.float32, *shape)
            self._model = LinearModel(self.row_count, blocks, readout, self.residual_share > 0)


def _build_model(solution: _Solution) -> LinearModel:
    blocks, readout = solution.blocks, solution.solver.readout.astype(np.float32)
    return LinearModel(solution.row_count, blocks, readout, bool(blocks.residual.shares.any()))


def _resize_buffer(buffer: Rows, row_count: int, capacity: int) -> Rows:
    """Return a new buffer of `capacity` rows that starts with `row_count` rows of `buffer`."""
    resized = Rows.allocate(capacity, buffer.keys.shape[1], buffer.values.shape[1])
    resized.write_rows(buffer.select(slice(row_count)), 0)
    return resized


def _reweigh_first_rows(buffer: Rows, guard: OutlierGuard) -> Rows:
    """Return `buffer` with new factors for the rows that `guard` could not judge on arrival."""
    rows, factors = slice(WARMUP_ROWS), buffer.factors.copy()
    factors[rows] = guard.compute_weights(buffer.keys[rows], buffer.values[rows])
    return buffer._replace(factors=factors)
