"""Training of AMTotal alone, by one gradient step a row. Its results are the same on every CPU."""

from dataclasses import dataclass

import numpy as np

from amserve.api.errors import CorruptData, InvalidArgument
from amserve.arrays import Arrays, Doubles, Floats
from amserve.kernels.algebra import compute_gram_matrix
from amserve.kernels.total import Model, Network, get_statistics_size, train_rows
from amserve.kernels.transform import aligned_copy
from amserve.learning.threshold import estimate_chance_cosine
from amserve.memories.base import TrainBatch
from amserve.memories.total.entries import require_floats
from amserve.memories.total.options import Layout, TotalOptions

_MIN_AVERAGED_ROWS = 8


@dataclass(frozen=True, slots=True)
class OnlineState:
    model: Model
    sample: Floats  # reservoir sample of the training keys; "landmarks" in a snapshot
    statistics: Doubles  # see kernels/total_train.pxi; "tally" in a snapshot

    @property
    def nbytes(self) -> int:
        arrays = self.model.unit_keys, self.model.gram, *self.export_state().values()
        return sum(array.nbytes for array in arrays)

    def export_state(self, shareable: bool = False) -> Arrays:
        """Return the state. If `shareable`, the sample keeps one bit of each number."""
        sample = self.sample
        if shareable:
            # The column statistics of a few rows would reveal them, so those use each row's own.
            axis = 0 if len(sample) >= _MIN_AVERAGED_ROWS else 1
            centre = sample.mean(axis=axis, keepdims=True)
            magnitudes = np.abs(sample - centre).mean(axis=axis, keepdims=True)
            sample = centre + np.where(sample > centre, magnitudes, -magnitudes)
        arrays: Arrays = {"landmarks": sample, "tally": self.statistics}
        arrays["trained_weights"] = self.model.weights
        if self.model.scaler is not None:
            arrays["trained_frame"] = self.model.scaler
        return arrays


class OnlineTrainer:
    """Computes each `OnlineState` from the previous one, or from None before the first row."""

    def __init__(self, options: TotalOptions, network: Network) -> None:
        self._options, self._network = options, network
        self._sample_capacity = Layout(options).sample_capacity

    def add_rows(self, training: OnlineState | None, batch: TrainBatch) -> OnlineState | None:
        """Return the state after `batch`. `training` is not modified."""
        assert batch.values is not None
        network, options = self._network, self._options
        if training:
            weights, statistics = aligned_copy(training.model.weights), training.statistics.copy()
            scaler = None if training.model.scaler is None else training.model.scaler.copy()
            old_sample = training.sample
        else:
            weights, statistics = network.allocate_weights(), np.zeros(get_statistics_size(network))
            scaler = np.zeros(network.scaler_size) if network.has_scaler else None
            old_sample = np.empty((0, network.key_dim), np.float32)
        state = weights, scaler, statistics, old_sample, self._sample_capacity
        rows = batch.keys, batch.values, batch.weights
        try:
            sample = train_rows(network, *state, *rows, options.rate, options.step == "normalised")
        except OverflowError as error:  # never on replay, which repeats accepted arithmetic
            raise self._create_train_error(*error.args) from None
        if sample is not old_sample:
            model = self._build_trained_model(weights, scaler, sample)
            training = OnlineState(model, sample, statistics)
        elif training:
            model = training.model.replace_weights(weights, scaler)
            training = OnlineState(model, sample, statistics)
        return training

    def _create_train_error(self, row: int, diverged: bool) -> InvalidArgument:
        if not diverged:
            message = "has a norm over 1e15 times the norm of its key"
            return InvalidArgument(message, argument="values", row=row, limit=1e15)
        message = (
            f"diverges with step='fixed' and rate={self._options.rate:g}; keep rate × the keys' "
            "mean square near or below 1, or use step='normalised'"
        )
        return InvalidArgument(message, argument="keys", row=row)

    def _build_trained_model(
        self, weights: Floats, scaler: Doubles | None, sample: Floats
    ) -> Model:
        """Return the model of the reference `sample`, with its novelty threshold."""
        unit_keys, _ = self._network.normalise_keys(sample, scaler)
        model = Model(self._network, weights, scaler, unit_keys, compute_gram_matrix(unit_keys))
        # Leave-one-out scores estimate those of unseen rows, nearly all of which should pass.
        # The smaller the sample, the further an unseen row can fall below its 1st percentile.
        scores = sorted(model.compute_held_out_correlations())
        percentile_1, median = scores[model.count // 100], scores[model.count // 2]
        lower_bound = percentile_1 - (median - percentile_1) * min(8 / model.count, 1)
        chance = min(estimate_chance_cosine(self._network.key_dim, model.count), 0.5)
        # Until the sample is full it has every training key, so a cue at chance level is novel.
        floor = chance if model.count < self._sample_capacity else -0.5
        # Half of any interval above chance is left for noisy cues.
        model.threshold = max(min(lower_bound, (lower_bound + chance) / 2), floor)
        return model

    def load_state(self, arrays: Arrays) -> OnlineState | None:
        """Return the state in the untrusted `arrays`, or None if they have none."""
        network = self._network
        if not arrays.keys() & {"trained_weights", "landmarks", "tally"}:
            return None
        sample = require_floats(arrays, "landmarks", np.float32, None, network.key_dim)
        statistics = require_statistics(arrays, "tally", network)
        if not 1 <= len(sample) <= min(self._sample_capacity, statistics[0]):
            raise CorruptData(f"array 'landmarks' has an invalid row count of {len(sample)}")
        shape = network.density, 2, network.width
        weights, scaler = require_floats(arrays, "trained_weights", np.float32, *shape), None
        if network.has_scaler:
            scaler = require_floats(arrays, "trained_frame", np.float64, network.scaler_size)
        model = self._build_trained_model(aligned_copy(weights), scaler, sample)
        return OnlineState(model, sample, statistics)


def require_statistics(arrays: Arrays, name: str, network: Network) -> Doubles:
    """Return the untrusted `arrays[name]`, which must be valid statistics for `train_rows`."""
    statistics: Doubles = require_floats(arrays, name, np.float64, get_statistics_size(network))
    row_count, norm_exponent, _, halving_count = statistics[:4]
    if not (0 <= row_count < 2**53 and abs(norm_exponent) <= 200 and 0 <= halving_count < 10):
        raise CorruptData(f"array {name!r} has a training statistic out of range")
    return statistics
