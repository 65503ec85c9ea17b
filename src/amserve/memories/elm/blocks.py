"""The state of training after its last complete block of rows, and the transitions of it."""

import math
from dataclasses import dataclass, replace

import numpy as np

from amserve.arrays import Doubles, Floats, Indices
from amserve.kernels.linalg import multiply_matrices, multiply_transposed
from amserve.learning.features import RandomFeatures
from amserve.learning.padding import pad_rows
from amserve.learning.primal_ridge import FeatureRows, SufficientStatistics, encode_targets
from amserve.learning.probability import ProbabilityCalibrator
from amserve.learning.scaling import KeyScaler
from amserve.memories.elm.options import MAX_BATCH_ELEMENTS, ElmOptions
from amserve.memories.elm.preprocessing import Preprocessor
from amserve.memories.elm.rows import PrioritySample, TrainingRows
from amserve.memories.elm.sgd import SgdTrainer

type Trainer = SufficientStatistics | SgdTrainer

DEFAULT_RIDGE = 0.05  # until there are enough rows to select one
_MIN_SELECTION_ROWS = 32
# The candidate penalties of the linear features, relative to the random ones. With the last, a
# large ridge leaves plain linear regression. Labels gain nothing from the choice.
_LINEAR_PENALTIES = (1, 2**-5, 2**-10)
# The classes of embeddings are separated best with less shrinkage than minimises the MSE.
_EMBEDDING_LABEL_RIDGE_FACTOR, _MIN_EMBEDDING_DIM = 1 / 4, 128
# The row of a rare category has a leverage near 1, so GCV rewards fitting its value's noise.
_ONE_HOT_DEGREE_COST = 2
_DEFAULT_RATES = {"gradient": 0.2, "delta": 1.0}
# Retraining may forget rows that the sample never saw, so it waits until they have this share.
_MAX_UNSAMPLED_SHARE = 1 / 8
_MAX_AGE_HALF_LIVES = 8  # older sampled rows are ignored when the scaler is fitted
_SGD_HALF_LIFE = 1024  # rows; SGD forgets old rows implicitly, so its scaler must too
_MAX_TEACHER_GAIN_RATIO = 4  # beyond it, the old model could not resolve the column


@dataclass(frozen=True, slots=True)
class Summary:
    """What a shareable snapshot holds in place of the rows that it omits.

    Attributes:
        row_count: The number of rows that the sample has not seen.
        calibrator: Fitted to those rows.
        spacing: `estimate_spacing` of their keys.
        ridges: (width,) selected for them, or None once another block is complete.
        solution: The float32 readout and the energies of their solver, so that a restored channel
            answers with the same bits. None once another block is complete or a label is dropped.
        mixed_rows: Orthogonal combinations of their features and targets, which give the same
            sums and are smaller. None if the trainer includes them.
    """

    row_count: int
    calibrator: ProbabilityCalibrator
    spacing: float = math.inf
    ridges: Doubles | None = None
    solution: tuple[Floats, Doubles] | None = None
    mixed_rows: FeatureRows | None = None


@dataclass(frozen=True, slots=True)
class BlockState:
    """The state after the last complete block. Immutable once committed.

    Attributes:
        row_count: The number of rows so far.
        preprocessor: Fitted to them.
        trainer: Their sufficient statistics, or the SGD readout.
        sample: A sample of them.
        label_counts: (labels,) number of them with each label, for sampling.
        summary: Represents those that a snapshot omitted.
        ridge: The fixed ridge, or None to select it by generalised cross-validation. That of a
            migrated channel ends with its first block, if that was incomplete.
    """

    row_count: int
    preprocessor: Preprocessor
    trainer: Trainer
    sample: PrioritySample
    label_counts: Indices
    summary: Summary
    ridge: float | None


class BlockTrainer:
    """Computes block states for one channel. It holds only constants.

    With a `half_life`, weights grow within a block, and the sums decay between blocks.
    """

    def __init__(self, options: ElmOptions) -> None:
        self.options, self.block_size = options, options.block_size
        self.layer = RandomFeatures(
            options.key_dim,
            options.feature_count,
            options.activation,
            options.bias,
            options.seed,
            options.always_link,
        )
        self.sample_size, self.batch_size = options.sample_size, options.feature_batch_size
        self.decay_rate = 1 / (options.half_life or math.inf)  # half-lives per row

    def allocate_rows(self, row_count: int) -> TrainingRows:
        return TrainingRows.allocate(row_count, self.options.key_dim, self.options.value_dim)

    def create_empty_state(self) -> BlockState:
        empty, preprocessor = np.zeros(0, np.int64), Preprocessor.create_empty(self.options)
        sample = PrioritySample.from_rows(self.allocate_rows(0), empty, np.zeros(0))
        summary, trainer = Summary(0, ProbabilityCalibrator()), self._create_trainer()
        return BlockState(0, preprocessor, trainer, sample, empty, summary, self.options.ridge)

    def _create_trainer(self) -> Trainer:
        options, width = self.options, self.layer.width
        if options.trainer == "ridge":
            return SufficientStatistics(width, self.block_size)
        rate = options.rate or _DEFAULT_RATES[options.trainer]
        if options.trainer == "gradient":
            return SgdTrainer(width, rate, normalised=True)
        return SgdTrainer(width, rate * self.layer.rate_scale, normalised=False)

    def compute_recency_weights(self, state: BlockState, positions: Indices) -> Doubles:
        """Return the factor that forgetting gives the rows at the stream `positions`."""
        centre = state.row_count - state.row_count % self.block_size + self.block_size / 2
        weights: Doubles = np.exp2((positions - centre) * self.decay_rate)
        return weights

    def expand_rows(
        self, state: BlockState, rows: TrainingRows, start: int, stop: int
    ) -> FeatureRows:
        """Return the trainer's input for `rows[start:stop]`. `rows` follow those of `state`."""
        scaler, offset, _, _ = state.preprocessor
        targets, weights = rows.targets[start:stop], rows.weights[start:stop]
        if self.decay_rate:
            positions = np.arange(state.row_count + start, state.row_count + stop)
            weights = weights * self.compute_recency_weights(state, positions)
        features, _ = self.layer(rows.keys[start:stop], scaler)
        return features, targets - offset if len(offset) else targets, weights

    def expand_first_rows(
        self, state: BlockState, rows: TrainingRows, stop: int, output_count: int
    ) -> FeatureRows:
        """Return the mixed rows of `state`, followed by `expand_rows` up to `stop`."""
        features, targets, weights = self.expand_rows(state, rows, 0, stop)
        if not (mixed := state.summary.mixed_rows):
            return features, targets, weights
        mixed_targets = pad_rows(mixed[1].T, output_count).T
        all_targets = np.concatenate([mixed_targets, encode_targets(targets, output_count)])
        all_features, all_weights = np.concatenate([mixed[0], features]), np.r_[mixed[2], weights]
        return all_features, np.ascontiguousarray(all_targets), all_weights

    def select_ridges(self, state: BlockState, rows: TrainingRows, output_count: int) -> Doubles:
        """Return the (width,) ridges for the rows of `state` and the following `rows`."""
        layer, row_count = self.layer, len(rows.keys)
        if state.summary.ridges is not None and not row_count:
            return state.summary.ridges
        is_ready = state.row_count + row_count >= _MIN_SELECTION_ROWS
        if state.ridge or not is_ready or isinstance(state.trainer, SgdTrainer):
            return np.full(layer.width, state.ridge or DEFAULT_RIDGE)
        features = self.expand_first_rows(state, rows, row_count, output_count)
        if state.trainer.is_empty and not len(features[0]):  # every label was dropped
            return np.full(layer.width, DEFAULT_RIDGE)
        is_linear = np.arange(layer.width) >= layer.random_count
        penalties = _LINEAR_PENALTIES if self.options.value_dim else (1,)
        candidates = [np.where(is_linear, penalty, 1.0) for penalty in penalties]
        has_rare_columns = self.options.value_dim and self.options.categorical
        arguments = (
            output_count,
            layer.random_count,
            _ONE_HOT_DEGREE_COST if has_rare_columns else 1,
        )
        ridges = state.trainer.select_ridges(candidates, features, *arguments)
        is_long = self.options.key_dim >= _MIN_EMBEDDING_DIM  # not a standardised table
        if state.preprocessor.prototypes and not self.options.value_dim and is_long:
            return np.maximum(ridges * _EMBEDDING_LABEL_RIDGE_FACTOR, DEFAULT_RIDGE)
        return ridges

    def add_block(self, state: BlockState, block: TrainingRows, output_count: int) -> BlockState:
        """Return the state after the rows that complete a block. Modifies `state.trainer`."""
        if state.row_count:
            preprocessor = state.preprocessor.copy()
            weights = preprocessor.weigh_rows(block)
            state = replace(state, preprocessor=preprocessor)
            state = self._update_scaler(state, block.keys, output_count)
            state.preprocessor.update_prototypes(block)
        else:
            preprocessor, weights = Preprocessor.fit(self.options, block)
            state = replace(state, preprocessor=preprocessor, ridge=self.options.ridge)
        block = block._replace(weights=weights)
        state = self._add_to_sample(self._add_to_trainer(state, block, output_count), block)
        trainer, preprocessor = state.trainer, state.preprocessor
        if isinstance(trainer, SufficientStatistics):
            if self.options.value_dim and self.options.bias:
                offset = trainer.centre_targets(preprocessor.offset)
                preprocessor = preprocessor._replace(offset=offset)
            if self.decay_rate:
                trainer.decay(2 ** (-self.block_size * self.decay_rate))
        row_count = state.row_count + len(block.keys)
        return replace(state, row_count=row_count, preprocessor=preprocessor)

    def _add_to_trainer(
        self, state: BlockState, rows: TrainingRows, output_count: int
    ) -> BlockState:
        """Add the mixed rows and `rows` to `state.trainer`. Return `state` without the former."""
        row_count = len(rows.keys)
        if state.summary.mixed_rows:
            state.trainer.add_rows(*self.expand_first_rows(state, rows, 0, output_count))
        for start in range(0, row_count, self.batch_size):
            stop = min(start + self.batch_size, row_count)
            state.trainer.add_rows(*self.expand_rows(state, rows, start, stop))
        summary = replace(state.summary, ridges=None, solution=None, mixed_rows=None)
        return replace(state, summary=summary)

    def _add_to_sample(self, state: BlockState, block: TrainingRows) -> BlockState:
        if not self.sample_size:
            return state
        row_count, label_counts = state.row_count + len(block.keys), state.label_counts
        positions = np.arange(state.row_count, row_count)
        log_importances = np.log2(block.weights) + positions * self.decay_rate
        if block.targets.ndim == 1:
            block_counts = np.bincount(block.targets, minlength=len(label_counts))
            label_counts = pad_rows(label_counts, len(block_counts)) + block_counts
            log_importances += np.log2(row_count / label_counts[block.targets])
        block_sample = PrioritySample.from_rows(block, positions, log_importances)
        sample = state.sample.merge(block_sample, self.sample_size)
        return replace(state, sample=sample, label_counts=label_counts)

    def _is_sample_complete(self, state: BlockState) -> bool:
        return state.row_count <= self.sample_size and not state.summary.row_count

    def _update_scaler(self, state: BlockState, keys: Floats, output_count: int) -> BlockState:
        """Return `state`, retrained if its scaler does not suit it and the next block's `keys`."""
        old, sample, unsampled_count = state.preprocessor, state.sample, state.summary.row_count
        unsampled_age = (state.row_count - unsampled_count) * self.decay_rate
        if unsampled_count * 2**-unsampled_age > _MAX_UNSAMPLED_SHARE * state.row_count:
            return state
        if not (old.guard and old.scaler.needs_update(old.guard.key_statistics.create_scaler())):
            return state
        # The statistics follow recent rows, but the scaler must suit all that the trainer keeps.
        decay_rate = self.decay_rate if self.options.trainer == "ridge" else 1 / _SGD_HALF_LIFE
        is_recent = (state.row_count - sample.positions) * decay_rate <= _MAX_AGE_HALF_LIVES
        keys = np.concatenate([sample.rows.keys[is_recent], keys])
        scaler = KeyScaler.fit(keys)
        if not (scaler.has_shared_scale or old.prototypes):  # a constant column shows no scale
            gain = np.where((keys == keys[0]).all(axis=0), old.scaler.gain, scaler.gain)
            scaler = scaler._replace(gain=gain)
        if not (len(sample.positions) and old.scaler.needs_update(scaler)):
            return state
        trainer = self._retrain_from_sample(state, scaler, output_count)
        preprocessor = old.replace_scaler(scaler, state.sample.rows)
        return replace(state, trainer=trainer, preprocessor=preprocessor)

    def _retrain_from_sample(
        self, state: BlockState, scaler: KeyScaler, output_count: int
    ) -> Trainer:
        """Return a trainer for `scaler`, fitted to the sample.

        The targets of an incomplete sample are noisier than the old model, so its predictions
        replace them (self-distillation).
        """
        sample, (old_scaler, offset, _, _) = state.sample, state.preprocessor
        keys, targets, weights = sample.rows
        is_complete, teacher = self._is_sample_complete(state), None
        if self.options.trainer == "ridge":
            weights = weights * self.compute_recency_weights(state, sample.positions)
            if state.row_count - state.summary.row_count > self.sample_size:
                weights *= sample.compute_inverse_probabilities()
        if not is_complete and (scaler.gain < _MAX_TEACHER_GAIN_RATIO * old_scaler.gain).all():
            no_rows = self.allocate_rows(0)
            ridges = self.select_ridges(state, no_rows, output_count)
            teacher = state.trainer.fit(
                *self.expand_rows(state, no_rows, 0, 0), output_count, ridges
            )
            teacher.readout = teacher.readout.astype(np.float32)
        trainer = self._create_trainer().copy(output_count)
        batch_size = min(self.batch_size, MAX_BATCH_ELEMENTS // output_count)
        for start in range(0, len(keys), batch_size):
            rows = slice(start, start + batch_size)
            block_targets = targets[rows] - offset if len(offset) else targets[rows]
            if teacher:
                old_features, _ = self.layer(keys[rows], old_scaler)
                block_targets = multiply_transposed(old_features, teacher.readout).astype(float)
            trainer.add_rows(self.layer(keys[rows], scaler)[0], block_targets, weights[rows])
        if teacher and teacher.energies is not None:
            assert isinstance(trainer, SufficientStatistics)
            assert isinstance(state.trainer, SufficientStatistics)
            trainer.restore_noise(state.trainer, teacher.energies[:, 1])
        return trainer

    def drop_label(self, state: BlockState, code: int, output_count: int) -> BlockState:
        """Return `state` without the output, the prototypes and the sampled rows of a label.

        Once the sample is incomplete, the label's rows stay in ΦᵀΦ as rows of no label.
        """
        preprocessor, summary = state.preprocessor.copy(), replace(state.summary, solution=None)
        if preprocessor.prototypes:
            preprocessor.prototypes.drop_label(code)
        if summary.mixed_rows:
            features, targets, weights = summary.mixed_rows
            targets = targets * (np.arange(targets.shape[1]) != code)
            summary = replace(summary, mixed_rows=(features, targets, weights))
        state = replace(
            state,
            preprocessor=preprocessor,
            sample=state.sample.select(state.sample.rows.targets != code),
            label_counts=state.label_counts * (np.arange(len(state.label_counts)) != code),
            summary=summary,
        )
        if self._is_sample_complete(state):
            trainer = self._retrain_from_sample(state, preprocessor.scaler, output_count)
        else:
            trainer = state.trainer.copy(output_count)
            trainer.clear_output(code)
        return replace(state, trainer=trainer)

    def absorb_rows(self, state: BlockState, rows: TrainingRows, output_count: int) -> BlockState:
        """Return `state` with the weighed `rows` of an incomplete block added, and no sample."""
        trainer, row_count = state.trainer, state.row_count + len(rows.keys)
        is_dual = isinstance(trainer, SufficientStatistics) and trainer.is_empty
        if is_dual and row_count < min(self.layer.width, self.block_size):
            mixed = _mix_rows(
                self.expand_first_rows(state, rows, len(rows.keys), output_count), output_count
            )
            state = replace(state, summary=replace(state.summary, mixed_rows=mixed))
        else:
            state = replace(state, trainer=trainer.copy(output_count))
            state = self._add_to_trainer(state, rows, output_count)
        sample = state.sample.select(np.zeros(len(state.sample.positions), np.bool_))
        return replace(state, row_count=row_count, sample=sample)


def _mix_rows(rows: FeatureRows, output_count: int) -> FeatureRows:
    """Return the triangular factor of `rows`, which depends only on their sums of products."""
    features, targets, weights = rows
    mean_weight, count = weights.mean(), len(weights)
    roots = np.sqrt(weights / mean_weight)[:, None]
    scaled = np.multiply(features, roots, dtype=np.float64)
    mixing = np.linalg.qr(scaled[:, :count]).Q.T
    mixed_features: Floats = multiply_matrices(mixing, scaled).astype(np.float32)
    mixed_targets = multiply_matrices(mixing, encode_targets(targets, output_count) * roots)
    return mixed_features, mixed_targets, np.full(count, mean_weight)
