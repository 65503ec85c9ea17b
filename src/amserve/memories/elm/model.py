"""The solution for the durable state. It is derived on demand, and updated row by row."""

import math
from dataclasses import replace

import numpy as np

from amserve.arrays import Floats
from amserve.kernels.hidden import compute_label_factors
from amserve.kernels.linalg import multiply_transposed
from amserve.learning.padding import pad_rows
from amserve.learning.primal_ridge import PrimalRidgeSolver, SufficientStatistics
from amserve.learning.refit import get_last_refit, get_next_refit
from amserve.learning.scaling import KeyScaler
from amserve.memories.elm.blocks import BlockState, BlockTrainer, Summary
from amserve.memories.elm.entries import EntryCorrection, Solver, StoredEntries
from amserve.memories.elm.matching import EntryMatcher, estimate_spacing
from amserve.memories.elm.predictor import Predictor
from amserve.memories.elm.preprocessing import Preprocessor
from amserve.memories.elm.rows import TrainingRows, draw_priorities
from amserve.memories.elm.training_state import TrainingState

# A calibration costs width² for each row, and a wide readout also gets one within a block, so that
# it need not be factorised both at the start of the block and with the pending rows.
_MAX_NARROW_WIDTH = 512
_NARROW_CALIBRATION_ROWS, _WIDE_CALIBRATION_ROWS = 1024, 256
_WIDE_CALIBRATION_INTERVAL = 128
_MAX_LEVERAGE = 1 - 1e-4  # above it, rounding dominates a leave-one-out output


class Model:
    """The solver for one `BlockState` or, within the first block, for one scheduled refit.

    Its results depend only on the state that it is updated to, up to rounding.

    Args:
        trainer: The channel's constants.
        state: The first state to update to.
        entries: They determine the scaler of an untrained channel.
    """

    def __init__(self, trainer: BlockTrainer, state: TrainingState, entries: StoredEntries) -> None:
        self._trainer, self.blocks, block_size = trainer, state.blocks, trainer.block_size
        blocks, fit_count, self._next_refit = state.blocks, 0, math.inf
        if state.row_count < block_size:
            fit_count = max(get_last_refit(state.row_count) - blocks.row_count, 0)
            self._next_refit = get_next_refit(state.row_count) - blocks.row_count
        rows = state.buffer.select(slice(fit_count))
        # The pending rows' weights after the outlier guard.
        self._weights, self._weighed_count = np.empty(block_size), 0
        preprocessor = blocks.preprocessor.copy()
        if fit_count and not blocks.row_count:
            preprocessor, self._weights[:fit_count] = Preprocessor.fit(trainer.options, rows)
            self._weighed_count = fit_count
        elif not state.row_count:
            preprocessor = preprocessor._replace(scaler=self._fit_entry_scaler(entries))
        self._mean = preprocessor.offset
        is_migrated = blocks.ridge != trainer.options.ridge and not blocks.row_count
        if is_migrated and fit_count and trainer.options.value_dim and trainer.options.bias:
            # Version 1 centres the values of its first block on the first of them.
            preprocessor = preprocessor._replace(offset=rows.targets[0].astype(np.float32))
        self._fitted = replace(blocks, preprocessor=preprocessor)
        rows = self._weigh_rows(state, fit_count).select(slice(fit_count))
        self._ridges = trainer.select_ridges(self._fitted, rows, state.output_count)
        self._fit_rows, self._spacing = rows, math.nan
        self._solver: Solver | None = None
        self.solved_count = 0  # pending rows that the solver includes
        self._calibrator, self._calibrated_count = blocks.summary.calibrator, -1
        self._calibration_interval = block_size
        if trainer.layer.width > _MAX_NARROW_WIDTH and state.row_count >= block_size:
            self._calibration_interval = _WIDE_CALIBRATION_INTERVAL
        self._fit_count, self._has_labels = fit_count, not trainer.options.value_dim
        self._correction: EntryCorrection | None = None
        self._matcher: EntryMatcher | None = None
        self._plain_predictor: Predictor | None = None  # the last one, if `_add_row` can extend it

    @property
    def entry_bytes(self) -> int:
        """The memory that the entries' correction uses."""
        return correction.constraints.nbytes if (correction := self._correction) else 0

    def can_update(self, state: TrainingState, entries: StoredEntries) -> bool:
        """Return whether `update` accepts `state`, which is later than the previous one."""
        if state.blocks is not self.blocks or state.pending_count >= self._next_refit:
            return False
        if state.pending_count or self.blocks.row_count:
            return True
        return self._fitted.preprocessor.scaler.is_equal(self._fit_entry_scaler(entries))

    def _fit_entry_scaler(self, entries: StoredEntries) -> KeyScaler:
        if self._trainer.options.scaling == "none":
            return self.blocks.preprocessor.scaler
        return KeyScaler.fit(entries.keys[: get_last_refit(len(entries.keys))])

    def update(self, state: TrainingState, entries: StoredEntries) -> Predictor:
        """Return the predictor for `state` and `entries`. Earlier predictors stay valid."""
        count, label_mask, last = state.pending_count, state.label_mask, self._plain_predictor
        is_next_row = count == self.solved_count + 1 and count % self._calibration_interval
        if len(entries.slots) or not (last and is_next_row and label_mask is last.label_mask):
            return self._update_fully(state, entries)
        return self._add_row(state, last) or self._update_fully(state, entries)

    def _update_fully(self, state: TrainingState, entries: StoredEntries) -> Predictor:
        count, label_mask = state.pending_count, state.label_mask
        rows = self._weigh_rows(state, count)
        if self._has_labels:
            calibrated_count = count - count % self._calibration_interval or self._fit_count
            if calibrated_count != self._calibrated_count:
                self._solve(state, rows, calibrated_count)
                self._calibrate(state, rows.select(slice(calibrated_count)))
        solver = self._solve(state, rows, count)
        scaler, offset, _, prototypes = self._fitted.preprocessor
        readout, factors, matcher = solver.readout, self._compute_factors(solver), None
        if len(entries.slots):
            if self._has_labels:
                label_mask = pad_rows(label_mask.copy(), int(entries.targets.max()) + 1)
                label_mask[entries.targets] = True
            if self._correction is None:
                trainer = self._trainer
                self._correction = EntryCorrection(solver, trainer.layer, scaler, trainer.options)
            if factors is not None:
                readout, factors = readout * factors[:, None], None
            readout = pad_rows(readout, len(label_mask))
            weight = self._compute_total_weight(rows)
            readout = self._correction.correct_readout(readout, entries, offset, weight)
            readout = readout.astype(np.float32)
        else:
            self._correction = None
        if len(entries.slots) or not (count or self.blocks.row_count):
            matcher = self._get_matcher(entries, bool(state.row_count))
        head = readout, factors, offset, label_mask, self._calibrator
        predictor = Predictor(self._trainer.layer, scaler, *head, prototypes, matcher)
        is_plain = not (prototypes or matcher)
        self._plain_predictor = predictor if is_plain and solver.energies is not None else None
        return predictor

    def _add_row(self, state: TrainingState, last: Predictor) -> Predictor | None:
        """Return `update` for one more row of a table, or None if it needs a refit.

        This is the path of predict-then-learn, where the general one takes twice as long. It
        leaves a labelled row for the next `_weigh_rows`, whose result is the row's own weight.
        """
        solver, start, has_labels = self._solver, self.solved_count, self._has_labels
        assert isinstance(solver, PrimalRidgeSolver)
        rows = state.buffer if has_labels else self._weigh_rows(state, start + 1)
        solver.readout = last.readout.copy()
        if not solver.add_rows(*self._trainer.expand_rows(self._fitted, rows, start, start + 1)):
            self._solver = None
            return None
        self.solved_count += 1
        solver.readout = readout = solver.readout.astype(np.float32, copy=False)
        factors = compute_label_factors(solver.energies, False) if has_labels else None
        self._plain_predictor = predictor = Predictor(
            last.layer, last.scaler, readout, factors, last.offset, last.label_mask, last.calibrator
        )
        return predictor

    def _weigh_rows(self, state: TrainingState, stop: int) -> TrainingRows:
        """Preprocess the pending rows up to `stop`, and return the buffer with their weights."""
        buffer, start, preprocessor = state.buffer, self._weighed_count, self._fitted.preprocessor
        if start < stop:
            rows, self._weighed_count = buffer.select(slice(start, stop)), stop
            self._weights[start:stop] = preprocessor.weigh_rows(rows)
            if preprocessor.prototypes:  # earlier predictors read the old ones
                preprocessor = preprocessor._replace(prototypes=preprocessor.prototypes.copy())
                preprocessor.update_prototypes(rows)
                self._fitted = replace(self._fitted, preprocessor=preprocessor)
        return TrainingRows(buffer.keys, buffer.targets, self._weights)

    def _solve(self, state: TrainingState, rows: TrainingRows, count: int) -> Solver:
        """Return the solver for the first `count` of `rows`: the current one if possible.

        Its readout is a new float32 array, which takes half the memory and serves a predictor.
        """
        trainer, solver, output_count = self._trainer, self._solver, state.output_count
        if solver and len(solver.readout) < output_count:
            solver.add_outputs(output_count)
        while not solver or self.solved_count < count:
            start = self.solved_count
            stop = min(start + trainer.batch_size, count)
            if solver:
                solver.readout = solver.readout.astype(solver.dtype)
            if not (
                solver and solver.add_rows(*trainer.expand_rows(self._fitted, rows, start, stop))
            ):
                solver = self._solver = self._correction = None  # frees the old factor
                features = trainer.expand_first_rows(self._fitted, rows, stop, output_count)
                solver = self._solver = self.blocks.trainer.fit(
                    *features, output_count, self._ridges
                )
                if not stop and (solution := self.blocks.summary.solution):
                    assert isinstance(solver, PrimalRidgeSolver)
                    solver.readout, solver.energies = solution[0], solution[1].copy()
                    solver.add_outputs(output_count)
            solver.readout, self.solved_count = solver.readout.astype(np.float32, copy=False), stop
        return solver

    def _compute_factors(self, solver: Solver) -> Floats | None:
        if solver.energies is None or not self._has_labels:
            return None
        return compute_label_factors(solver.energies, bool(self._fitted.preprocessor.prototypes))

    def _compute_total_weight(self, rows: TrainingRows) -> float:
        """Return the decayed weight of all rows if the trainer tracks it, else the row count."""
        blocks, count = self.blocks, self.solved_count
        if not (self._trainer.options.bias and isinstance(blocks.trainer, SufficientStatistics)):
            return blocks.row_count + count
        recency = self._trainer.compute_recency_weights(blocks, blocks.row_count + np.arange(count))
        mixed_weight = mixed[2].sum() if (mixed := blocks.summary.mixed_rows) else 0
        return float(blocks.trainer.total_weight + mixed_weight + rows.weights[:count] @ recency)

    def _calibrate(self, state: TrainingState, pending: TrainingRows) -> None:
        """Fit the calibrator to leave-one-out outputs. The solver ends with the rows `pending`."""
        trainer, blocks, solver = self._trainer, self._fitted, self._solver
        assert solver is not None
        self._calibrated_count = count = len(pending.keys)
        positions = np.concatenate([blocks.sample.positions, blocks.row_count + np.arange(count)])
        if not len(positions):
            return
        # Without the sample's preference for rare labels, and in quasi-random order.
        order = np.argsort(draw_priorities(positions) + positions * trainer.decay_rate)
        is_narrow = trainer.layer.width <= _MAX_NARROW_WIDTH
        order = order[-(_NARROW_CALIBRATION_ROWS if is_narrow else _WIDE_CALIBRATION_ROWS) :]
        keys, labels, weights = blocks.sample.rows.concatenate(pending).select(order)
        features, _ = trainer.layer(keys, blocks.preprocessor.scaler)
        outputs = multiply_transposed(features, solver.readout)
        if isinstance(solver, PrimalRidgeSolver):
            weights *= trainer.compute_recency_weights(blocks, positions[order])
            leverages = np.clip(weights * solver.compute_variances(features), 0, _MAX_LEVERAGE)
            outputs[np.arange(len(labels)), labels] -= leverages
            factors = compute_label_factors(solver.energies, bool(blocks.preprocessor.prototypes))
            outputs *= factors / (1 - leverages)[:, None]
            # Without its only row, a label would not exist.
            has_other_rows = solver.energies[labels, 0] > weights / _MAX_LEVERAGE
            outputs, labels = outputs[has_other_rows], labels[has_other_rows]
            mask = solver.energies[:, 0] > 0
        else:
            mask = solver.readout.any(axis=1)
        self._calibrator = blocks.summary.calibrator.copy()
        self._calibrator.add_rows(outputs, labels, mask)

    def _get_spacing(self) -> float:
        if math.isnan(self._spacing):
            self._spacing = self.blocks.summary.spacing
            if prototypes := self._fitted.preprocessor.prototypes:
                keys = np.concatenate([self.blocks.sample.rows.keys, self._fit_rows.keys])
                self._spacing = min(self._spacing, estimate_spacing(keys, prototypes.centre))
        return self._spacing

    def _get_matcher(self, entries: StoredEntries, is_trained: bool) -> EntryMatcher:
        if self._matcher is None or self._matcher.entries is not entries:
            scaler = self._fitted.preprocessor.scaler
            self._matcher = EntryMatcher(entries, scaler, self._get_spacing(), is_trained)
        return self._matcher

    def summarise(self, state: TrainingState) -> BlockState:
        """Return a state without rows that gives the same results.

        `state` is that of the last `update`, and has at least one row.
        """
        rows = self._weigh_rows(state, state.pending_count).select(slice(state.pending_count))
        preprocessor, solution = self._fitted.preprocessor, None
        if isinstance(self._solver, PrimalRidgeSolver):
            solution = self._solver.readout.copy(), self._solver.energies.copy()
            if preprocessor.offset is not self._mean:  # it is a training value
                solution[0][:, -1] += preprocessor.offset - self._mean
        fitted = replace(self._fitted, preprocessor=preprocessor.copy()._replace(offset=self._mean))
        blocks = self._trainer.absorb_rows(fitted, rows, state.output_count)
        ridges, mixed_rows = self._ridges if solution else None, blocks.summary.mixed_rows
        summary = Summary(
            blocks.row_count, self._calibrator, self._get_spacing(), ridges, solution, mixed_rows
        )
        return replace(blocks, summary=summary)
