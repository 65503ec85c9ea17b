"""The `elm` stages: random WHT features, and a linear readout for each bank of slots."""

from typing import NamedTuple

import numpy as np

from amserve.api.errors import CapacityExceeded
from amserve.arrays import Arrays, Floats, Indices
from amserve.kernels.chain import multiply_sparse
from amserve.kernels.transform import aligned_empty
from amserve.learning.dual_ridge import ROWS_PER_UPDATE
from amserve.learning.features import RandomFeatures
from amserve.learning.scaling import KeyScaler
from amserve.memories.chain.code import HadamardCode
from amserve.memories.chain.options import FIRST_BANK_SIZE, LATER_BANK_SIZE, ChainOptions, ElmSpec
from amserve.memories.chain.readout import RidgeReadout, solve_ridge
from amserve.memories.chain.stages import Stage, StagedUpdate, StageRows
from amserve.memories.parts import NO_SLOTS
from amserve.storage.validation import require_array

# The first stage only has to put a key's codeword in the decoder's list. A strong ridge then
# amplifies the noise of a cue far less than exact interpolation does.
_DEFAULT_RIDGE = 0.5
_PENDING_BLOCK_SIZE = 32  # new rows that are fitted together, at about the cost of two single rows
_INTERPOLATION_RIDGE = 1e-9
_MAX_INTERPOLATION_ERROR = 2e-4  # a fifth of the documented bound


class _ElmStage(Stage):
    def __init__(self, options: ChainOptions, index: int) -> None:
        spec, width, dims = options.specs[index], options.get_width(index), options.get_dims(index)
        assert isinstance(spec, ElmSpec)
        self._spec, self._seed = spec, options.get_stage_seed(index)
        key_dim, self._output_count = dims
        self._layer = RandomFeatures(key_dim, width, spec.activation, False, self._seed)
        self._scaler = KeyScaler.identity(key_dim)
        self._no_rows = StageRows(NO_SLOTS, *(np.empty((0, dim), np.float32) for dim in dims))
        density = 0.16 if spec.activation == "shifted_relu" else 1  # of nonzero features
        self.row_nanos = self._layer.row_nanos + width * (0.3 + density * self._output_count / 25)

    def _compute_features(self, keys: Floats) -> Floats:
        return self._layer(keys, self._scaler)[0]


class _Bank(NamedTuple):
    readout: RidgeReadout
    fallback_slots: Indices  # see `StagedUpdate`


class FirstElmStage(_ElmStage):
    """Maps noisy keys to one soft codeword per bank of slots. The banks share the features.

    New rows are pending, and are recalled as fallback candidates, until they fill a block.
    """

    def __init__(self, options: ChainOptions, index: int) -> None:
        super().__init__(options, index)
        self._code = HadamardCode(options.positions, self._seed)
        self._transform_size = self._code.get_transform_size(options.first_bank_size)
        self.weight_count = self._layer.width * self._output_count * _count_first_banks(options)
        slots, keys, targets = self._pending = self._no_rows
        ridge = self._spec.ridge or _DEFAULT_RIDGE
        readout = RidgeReadout.fit(ridge, slots, self._compute_features(keys), targets)
        self._empty_bank, self._bank_nanos = _Bank(readout, NO_SLOTS), self.row_nanos
        # `_weights` is the banks' weights, concatenated along the output axis.
        self._banks, self._weights = [self._empty_bank], readout.weights
        self._update_costs()

    @staticmethod
    def estimate_footprint(options: ChainOptions, index: int) -> tuple[int, int]:
        width, output_count = options.get_width(index), options.positions
        # A factorisation holds the old state, the new state and a working copy.
        row_bytes = 3 * (1 + 1 / ROWS_PER_UPDATE) * (4 * width + 8 * output_count)
        layer_bytes = RandomFeatures.estimate_footprint(options.get_dims(index)[0], width)
        weight_bytes = 16 * width * output_count * _count_first_banks(options)
        return layer_bytes + weight_bytes, int(row_bytes + 24 * options.first_bank_size)

    def _update_costs(self) -> None:
        self.nbytes = sum(bank.readout.nbytes for bank in self._banks) + self._pending.keys.nbytes
        self.nbytes += self._layer.nbytes + self._weights.nbytes * (len(self._banks) > 1)
        self.row_nanos = self._bank_nanos * len(self._banks)

    def predict(self, keys: Floats, slots: Indices) -> Floats:
        return multiply_sparse(self._compute_features(keys), self._weights)

    def stage_rows(self, removed: Indices, added: StageRows, replay: bool) -> StagedUpdate:
        pending = self._pending.update_rows(removed, added)
        if len(removed):
            removed = np.setdiff1d(removed, self._pending.slots)
        if len(pending.slots) < _PENDING_BLOCK_SIZE:
            return self._stage_banks(removed, self._no_rows, pending)
        return self._stage_banks(removed, pending, self._no_rows)

    def _stage_banks(self, removed: Indices, added: StageRows, pending: StageRows) -> StagedUpdate:
        max_slot = max(added.slots.max(initial=0), pending.slots.max(initial=0))
        new_bank_count = max_slot // FIRST_BANK_SIZE + 1 - len(self._banks)
        banks = self._banks + [self._empty_bank] * new_bank_count
        changes = _group_by_bank(removed, added, FIRST_BANK_SIZE)
        for index, rows in changes.items():
            banks[index] = self._update_bank(banks[index].readout, removed, rows)
        weights = self._weights
        if len(banks) == 1:
            weights = banks[0].readout.weights
        elif new_bank_count > 0:
            weights = aligned_empty(self._layer.width, len(banks) * self._output_count)
            np.concatenate([bank.readout.weights for bank in banks], axis=1, out=weights)

        def commit() -> None:
            for index in changes if weights is self._weights else ():
                columns = slice(index * self._output_count, (index + 1) * self._output_count)
                weights[:, columns] = banks[index].readout.weights
            self._banks, self._weights, self._pending = banks, weights, pending
            self._update_costs()

        fallback_slots = np.concatenate([*(bank.fallback_slots for bank in banks), pending.slots])
        return StagedUpdate(commit, np.sort(fallback_slots))

    def _update_bank(self, readout: RidgeReadout, removed: Indices, added: StageRows) -> _Bank:
        features, size = self._compute_features(added.keys), self._transform_size
        readout = readout.update_rows(removed, added.slots, features, added.targets)
        rows = self._code.find_undecodable_rows(readout.outputs, readout.targets, size)
        return _Bank(readout, readout.slots[rows].compress(readout.slots[rows] >= 0))

    def export_state(self, slots: Indices) -> Arrays:
        return {"waiting": slots.searchsorted(self._pending.slots)}

    def load_state(self, arrays: Arrays, rows: StageRows) -> StagedUpdate:
        waiting = require_array(arrays, "waiting", np.int64, (None,))
        is_pending = np.isin(np.arange(len(rows.slots)), waiting)
        fitted, pending = (rows.select_rows(np.flatnonzero(m)) for m in (~is_pending, is_pending))
        return self._stage_banks(NO_SLOTS, fitted, pending)


class LaterElmStage(_ElmStage):
    """Maps exact codewords to their targets by interpolation.

    The decoder has identified the slot, so each bank can have a small readout. A change refits its
    banks from scratch, which costs the same at any channel size and accumulates no error.
    """

    def __init__(self, options: ChainOptions, index: int) -> None:
        super().__init__(options, index)
        self._index, self._weights = index, np.zeros(_get_weight_shape(options, index), np.float32)
        self._banks = [self._no_rows] * len(self._weights)
        self.weight_count = len(self._banks) * self._layer.width * self._output_count
        self._update_nbytes()

    @staticmethod
    def estimate_footprint(options: ChainOptions, index: int) -> tuple[int, int]:
        bank_count, width, column_count = _get_weight_shape(options, index)
        layer_bytes = RandomFeatures.estimate_footprint(options.get_dims(index)[0], width)
        solver_bytes = 32 * LATER_BANK_SIZE * (width + column_count + LATER_BANK_SIZE)
        weight_bytes = 8 * bank_count * width * column_count
        return layer_bytes + weight_bytes + solver_bytes, 12 * sum(options.get_dims(index))

    def _update_nbytes(self) -> None:
        row_bytes = sum(bank.keys.nbytes + bank.targets.nbytes for bank in self._banks)
        self.nbytes = self._weights.nbytes + self._layer.nbytes + row_bytes

    def predict(self, keys: Floats, slots: Indices) -> Floats:
        features, banks = self._compute_features(keys), slots // LATER_BANK_SIZE
        return multiply_sparse(features, self._weights, banks)[:, : self._output_count]

    def stage_rows(self, removed: Indices, added: StageRows, replay: bool) -> StagedUpdate:
        changes = {}
        for bank, bank_rows in _group_by_bank(removed, added, LATER_BANK_SIZE).items():
            rows = self._banks[bank].update_rows(removed, bank_rows)
            changes[bank] = rows, self._fit_weights(rows, replay)

        def commit() -> None:
            for bank, (rows, weights) in changes.items():
                self._banks[bank], self._weights[bank, :, : self._output_count] = rows, weights
            self._update_nbytes()

        return StagedUpdate(commit)

    def _fit_weights(self, rows: StageRows, replay: bool) -> Floats:
        features = self._compute_features(rows.keys)
        _, weights, outputs = solve_ridge(_INTERPOLATION_RIDGE, features, rows.targets)
        errors, limit = outputs - rows.targets, _MAX_INTERPOLATION_ERROR
        if not replay and not (np.einsum("ij,ij->i", errors, errors) <= limit**2).all():
            raise CapacityExceeded(
                f"stages[{self._index}] with width={self._layer.width} cannot fit these entries to "
                f"a relative error of {limit:g}; create the channel with a larger width",
                argument="stages",
            )
        return weights


def _count_first_banks(options: ChainOptions) -> int:
    return -(-options.max_entries // FIRST_BANK_SIZE)


def _get_weight_shape(options: ChainOptions, index: int) -> tuple[int, int, int]:
    """Return a later stage's (banks, width, outputs rounded up to a multiple of 16)."""
    bank_count = -(-options.max_entries // LATER_BANK_SIZE)
    _, output_count = options.get_dims(index)
    return bank_count, options.get_width(index), -(-output_count // 16) * 16


def _group_by_bank(removed: Indices, added: StageRows, bank_size: int) -> dict[int, StageRows]:
    """Return the added rows of each bank that has an added or removed slot."""
    if not (len(removed) or len(added.slots)):
        return {}
    added_banks = added.slots // bank_size
    banks = np.unique(np.concatenate([removed // bank_size, added_banks])).tolist()
    return {bank: added.select_rows(np.flatnonzero(added_banks == bank)) for bank in banks}
