"""A bounded number of entries, all of which a cue is compared with.

Each partition of slots has its own set of weights.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from amserve.api.errors import CapacityExceeded, InvalidArgument
from amserve.arrays import Arrays, Doubles, Floats, Indices
from amserve.kernels.algebra import compute_gram_matrix, compute_row_norms
from amserve.kernels.parallel import run_in_parallel
from amserve.kernels.total import (
    MAX_LIPSCHITZ,
    MAX_RELATIVE_ERROR,
    MAX_STORE_STALLS,
    Model,
    Network,
    Predictor,
    solve_weights,
)
from amserve.kernels.transform import aligned_copy, aligned_empty
from amserve.memories.base import EntryBatch, KeyConflict
from amserve.storage.validation import require_array

# Valid ranges of a snapshot's arrays, which leave headroom for sums.
_VALID_RANGES = {np.float32: (-1e30, 1e30), np.float64: (-1e100, 1e100)}
_MAX_DELETE_STALLS = 10 * MAX_STORE_STALLS  # a delete cannot be rejected
_PASSES_PER_SOLVE = 30  # typical number of forward and adjoint passes, for scheduling
# Entries whose ‖value‖ / ‖key‖ is within this factor of the median share one gain, so the map
# between them is continuous.
_GAIN_BAND = 4
_NEIGHBOUR_COSINE = 1 - 2 / MAX_LIPSCHITZ**2
_MIN_CONFLICT_COSINE = 0.9  # below it, a failed solve is attributed to capacity, not to two keys
_MIN_ROWS_FOR_RANGE = 8  # with fewer rows, a column's range may be small by chance
_MAX_SCALE_RATIO = 32  # of the keys' RMS to a column's range; above it, columns are scaled apart


@dataclass(slots=True)
class StoredEntries:
    """Entries in ascending slot order. Immutable once visible to a recall.

    The value of entry i is gains[i] · network(keys[i]).

    Attributes:
        network: The network that all partitions share.
        partition_size: Number of consecutive slots that share one set of weights.
        slots: (count,).
        keys: (count, key_dim).
        values: (count, value_dim).
        gains: Factors on the network's output, (count,).
        model: Weights and unit keys, or None if there are no entries.
    """

    network: Network
    partition_size: int
    slots: Indices
    keys: Floats
    values: Floats
    gains: Doubles
    model: Model | None = None

    @classmethod
    def create_empty(cls, network: Network, partition_size: int) -> Self:
        """Return an instance with no entries."""
        keys, values = (np.empty((0, n), np.float32) for n in (network.key_dim, network.value_dim))
        return cls(network, partition_size, np.empty(0, np.int64), keys, values, np.empty(0))

    def build_model(
        self, weights: Floats, scaler: Doubles | None, gram_cache: tuple[Floats, Indices] | None
    ) -> Model:
        """Set and return `model`.

        Args:
            weights: (partition_count, density, 2, width).
            scaler: Shifts and factors, (2, key_dim), or None.
            gram_cache: A Gram matrix under the same scaler, and each entry's row in it or -1.
        """
        unit_keys, _ = self.network.normalise_keys(self.keys, scaler)
        gram = compute_gram_matrix(unit_keys, *gram_cache or ())
        self.model = Model(self.network, weights, scaler, unit_keys, gram)
        return self.model

    @property
    def count(self) -> int:
        return len(self.slots)

    @property
    def scaler(self) -> Doubles | None:
        """The shifts and factors under which cues are scored, or None."""
        return self.model.scaler if self.model else None

    @property
    def nbytes(self) -> int:
        arrays = [self.model.unit_keys, self.model.gram] if self.model else []
        return sum(array.nbytes for array in (*arrays, *self.export_state().values()))

    def read_entries(self, slots: Indices) -> tuple[Floats, Floats]:
        """Return copies of the keys and the values in `slots`."""
        rows = np.searchsorted(self.slots, slots)
        return self.keys[rows], self.values[rows]

    def export_state(self) -> Arrays:
        """Return the arrays of a snapshot."""
        names = "slots", "keys", "values", "gains"
        arrays: Arrays = {name: getattr(self, name) for name in names}
        if self.model:
            arrays["stored_weights"] = self.model.weights
        if self.scaler is not None:
            arrays["stored_frame"] = self.scaler
        return arrays

    def load_state(self, arrays: Arrays, slots: Indices) -> Self:
        """Return the entries in the untrusted `arrays`, which must have the ascending `slots`."""
        network, count = self.network, len(slots)
        keys = require_floats(arrays, "keys", np.float32, count, network.key_dim)
        values = require_floats(arrays, "values", np.float32, count, network.value_dim)
        gains = require_floats(arrays, "gains", np.float64, count)
        entries = type(self)(network, self.partition_size, slots.copy(), keys, values, gains)
        if count:
            shape = int(slots[-1]) // self.partition_size + 1, network.density, 2, network.width
            weights, scaler = require_floats(arrays, "stored_weights", np.float32, *shape), None
            if network.has_scaler:
                scaler = require_floats(arrays, "stored_frame", np.float64, 2, network.key_dim)
            entries.build_model(aligned_copy(weights), scaler, None)
        return entries

    def merge_batch(self, batch: EntryBatch) -> EntryBatch:
        """Return a batch that adds to an empty memory all the entries that `batch` leaves."""
        assert batch.values is not None
        retained = np.flatnonzero(~np.isin(self.slots, batch.removed_slots))
        slots, keys, values = batch.slots, batch.keys, batch.values
        if retained.size:
            slots = np.concatenate([self.slots[retained], slots])
            keys = np.concatenate([self.keys[retained], keys])
            values = np.concatenate([self.values[retained], values])
        return EntryBatch(slots[:0], slots, keys, values, None, np.zeros_like(slots))

    def apply_batch(self, batch: EntryBatch, can_reject: bool) -> Self:
        """Return the entries after `batch`, with solved weights. This instance is not modified.

        Args:
            batch: Entries to remove and to add.
            can_reject: Whether to raise if an entry would miss `MAX_RELATIVE_ERROR`.

        Raises:
            KeyConflict: Two keys are too close for their values.
            CapacityExceeded: The density is too low.
            InvalidArgument: A key is all zero.
        """
        network, size, merged = self.network, self.partition_size, self.merge_batch(batch)
        assert merged.values is not None
        if not merged.slots.size:
            return self.create_empty(network, size)
        order = np.argsort(merged.slots)
        slots, keys, values = merged.slots[order], merged.keys[order], merged.values[order]
        is_retained = order < len(order) - len(batch.slots)
        old_rows = np.where(is_retained, np.searchsorted(self.slots, slots), -1)
        entries = type(self)(network, size, slots, keys, values, np.empty(len(slots)))

        for scaler in self._iterate_scalers(keys, batch.removed_slots.size > 0):
            cache = (old.gram, old_rows) if (old := self.model) and scaler is old.scaler else None
            weights = aligned_empty(slots[-1] // size + 1, network.density, 2, network.width)
            model = entries.build_model(weights, scaler, cache)
            errors = entries._fit_weights(self if cache else None, old_rows, batch, can_reject)
            if errors.max() <= 1:
                return entries
        if can_reject:
            raise _create_fit_error(slots, model.gram, old_rows < 0, int(errors.argmax()))
        return entries

    def _iterate_scalers(self, keys: Floats, has_removals: bool) -> Iterator[Doubles | None]:
        """Yield the scalers to try: the preferred one, the current one, then any alternative.

        The current one may describe removed keys, so with `has_removals` it is the last resort.
        """
        if not self.network.has_scaler:
            yield None
            return
        preferred, *alternatives = propose_scalers(keys)
        if self.model is None:
            yield from (preferred, *alternatives)
            return
        current = self.model.scaler
        if (preferred != current).any():
            yield preferred
            if has_removals and not any((scaler == current).all() for scaler in alternatives):
                yield from (*alternatives, current)
                return
        yield from (current, *alternatives)

    def _fit_weights(
        self, old: Self | None, old_rows: Indices, batch: EntryBatch, can_reject: bool
    ) -> Doubles:
        """Fill the weights and gains, and return each entry's error over its tolerance.

        `old` has the entries before `batch` if their scaler is the same, and `old_rows` has each
        entry's row there, or -1 for a new entry.
        """
        network, model, is_new = self.network, self.model, old_rows < 0
        assert model is not None
        _, key_norms = network.normalise_keys(self.keys, model.scaler)
        check_key_norms(key_norms)
        is_neighbour = model.gram[is_new] > _NEIGHBOUR_COSINE
        if can_reject and not network.has_scaler:
            for row, mask in zip(np.flatnonzero(is_new).tolist(), is_neighbour, strict=True):
                self._check_lipschitz_bound(model.unit_keys, key_norms, row, np.flatnonzero(mask))

        partitions = self.slots // self.partition_size
        bounds = np.searchsorted(partitions, np.arange(len(model.weights) + 1)).tolist()
        shrunk_partitions = set((batch.removed_slots // self.partition_size).tolist())
        needs_check = np.asarray(is_neighbour.any(axis=0))  # a new key can shadow its neighbours
        tasks = []
        for partition, weights in enumerate(model.weights):
            rows = slice(bounds[partition], bounds[partition + 1])
            is_retained = ~is_new[rows]
            self.gains[rows] = gains = _compute_gains(self.values[rows], key_norms[rows])
            # A warm start would retain a component of a removed entry, so it is for inserts only.
            is_warm = False
            if old and old.model and partition not in shrunk_partitions and is_retained.any():
                is_warm = np.array_equal(old.gains[old_rows[rows][is_retained]], gains[is_retained])
            weights[...] = old.model.weights[partition] if old and old.model and is_warm else 0
            if is_retained.size and not (is_warm and is_retained.all()):
                tasks.append((weights, rows))
                needs_check[rows] = True

        def solve_partitions(start: int, stop: int) -> None:
            for weights, rows in tasks[start:stop]:
                scales = key_norms[rows] * np.where(self.gains[rows] > 0, self.gains[rows], 1)
                targets = (self.values[rows] / scales[:, None]).astype(np.float32)
                max_stalls = MAX_STORE_STALLS if is_new[rows].any() else _MAX_DELETE_STALLS
                gram = model.gram[rows, rows].copy()
                solve_weights(network, weights, model.unit_keys[rows], gram, targets, max_stalls)

        task_nanos = _PASSES_PER_SOLVE * self.partition_size * network.forward_nanos
        run_in_parallel(solve_partitions, len(tasks), task_nanos)
        errors = np.zeros(len(self.slots))
        errors[needs_check] = self._measure_errors(needs_check)
        return errors

    def _measure_errors(self, mask: NDArray[np.bool_]) -> Doubles:
        """Recall the selected keys, and return each error over its tolerance; inf if mismatched."""
        predictor = Predictor(self.network, self, None, self.network.forward_nanos)
        _, recalled, slots = predictor.recall(self.keys[mask], 1, 0)
        values = self.values[mask]
        tolerances = np.maximum(MAX_RELATIVE_ERROR * compute_row_norms(values), 1e-200)
        errors = compute_row_norms(recalled[:, 0] - values) / tolerances
        return np.where((slots[:, 0] == self.slots[mask]) & np.isfinite(errors), errors, np.inf)

    def _check_lipschitz_bound(
        self, unit_keys: Floats, key_norms: Doubles, row: int, neighbours: Indices
    ) -> None:
        """Raise KeyConflict if `row` and one of its `neighbours` exceed `MAX_LIPSCHITZ`."""
        if len(neighbours) < 2:  # `neighbours` includes `row`
            return
        target = self.values[row] / key_norms[row]
        others = self.values[neighbours] / key_norms[neighbours, None]
        scales = np.maximum(np.linalg.norm(others, axis=1), np.linalg.norm(target))
        key_distances = compute_row_norms(unit_keys[neighbours] - unit_keys[row])
        limits = (MAX_LIPSCHITZ * key_distances + MAX_RELATIVE_ERROR) * scales
        if (conflicts := neighbours[np.linalg.norm(others - target, axis=1) > limits]).size:
            raise KeyConflict(int(self.slots[row]), int(self.slots[conflicts[0]]))


def require_floats(arrays: Arrays, name: str, dtype: Any, *shape: int | None) -> Any:
    """Return the untrusted `arrays[name]`, which must have `dtype`, `shape` and a safe range."""
    return require_array(arrays, name, dtype, shape, _VALID_RANGES[dtype])


def check_key_norms(key_norms: Doubles) -> None:
    """Raise InvalidArgument if one of `key_norms` is zero."""
    if not key_norms.all():
        message = "keys contains an all-zero key, which has no direction to compare"
        raise InvalidArgument(message, argument="keys")


def propose_scalers(keys: Floats) -> list[Doubles]:
    """Return candidate scalers of shape (2, key_dim), the preferred one first.

    All columns share one factor unless a column's range would be negligible. Factors are powers
    of two, so few stores change them.
    """
    rms = _compute_quantised_median(compute_row_norms(keys) / math.sqrt(keys.shape[1]))
    sorted_columns = np.sort(keys, axis=0).astype(np.float64)
    ranges, medians = sorted_columns[-1] - sorted_columns[0], sorted_columns[len(keys) // 2]
    uniform = np.repeat([[0], [1 / rms]], keys.shape[1], axis=1)
    if not ((ranges > 0) & (ranges < rms / _MAX_SCALE_RATIO)).any():
        return [uniform]
    scales = np.ldexp(0.25, np.frexp(np.where(ranges > 0, ranges, rms))[1])
    per_column = np.stack([np.rint(medians / scales) * scales, 1 / scales])
    return [per_column, uniform] if len(keys) >= _MIN_ROWS_FOR_RANGE else [uniform, per_column]


def _compute_gains(values: Floats, key_norms: Doubles) -> Doubles:
    """Return gains that equalise the targets, so rounding of large values spares small ones."""
    ratios = compute_row_norms(values) / key_norms
    median = _compute_quantised_median(ratios)
    return np.asarray(np.clip(median, ratios / _GAIN_BAND, ratios * _GAIN_BAND))


def _compute_quantised_median(magnitudes: Doubles) -> float:
    """Return the power of two nearest to the median positive magnitude, or 1 if there is none."""
    positive = np.sort(magnitudes[magnitudes > 0])
    if not positive.size:
        return 1.0
    return math.ldexp(1, math.frexp(positive[positive.size // 2] * math.sqrt(0.5))[1])


def _create_fit_error(
    slots: Indices, gram: Floats, is_new: NDArray[np.bool_], worst_row: int
) -> Exception:
    """Attribute a failed fit to the new entry nearest to `worst_row` and its nearest neighbour."""
    row = int(np.where(is_new, gram[worst_row], -np.inf).argmax())
    cosines = gram[row].copy()
    cosines[row] = -np.inf
    if cosines.max() < _MIN_CONFLICT_COSINE:
        return CapacityExceeded(
            f"the weights cannot fit {len(slots)} entries within a relative error of "
            f"{MAX_RELATIVE_ERROR:g}; create the channel with a higher density",
            argument="density",
        )
    return KeyConflict(int(slots[row]), int(slots[cosines.argmax()]))
