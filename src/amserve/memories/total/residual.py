"""The AMTotal term behind the linear one, and the share of its output that a recall uses.

The share is fitted to validation rows that the network never learns. They are drawn from the whole
stream, so the term is dropped where it does not generalise, even if the rows arrive sorted.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from amserve.arrays import Arrays, Doubles, Floats
from amserve.kernels.algebra import compute_row_norms
from amserve.kernels.parallel import run_in_parallel
from amserve.kernels.total import Network, add_network_outputs, get_statistics_size, train_rows
from amserve.kernels.transform import aligned_copy
from amserve.memories.total.entries import require_floats
from amserve.memories.total.online import require_statistics
from amserve.storage.validation import STORABLE_RANGE, require_array

VALIDATION_SIZE = 256
_MAX_VALIDATION_FRACTION = 1 / 8
_INVERSE_GOLDEN_RATIO = 0.6180339887498949  # its multiples sample any periodic stream evenly
_AVERAGED_ITERATES = 8  # per block of rows
_MAX_TWO_EPOCH_WEIGHTS = 1 << 14  # a second pass over a block is cheap for so small a network
_MAX_GAIN = 1e6  # of a scaled residual over its scaled key; a row beyond it is not learnt


class Rows(NamedTuple):
    """Keys (n, key_dim), values (n, value_dim), and two float64 columns, each (n,).

    Attributes:
        weights: The sample weights that the caller gave.
        factors: The outlier guard's factors on them.
    """

    keys: Floats
    values: Floats
    weights: Doubles
    factors: Doubles

    @classmethod
    def allocate(cls, row_count: int, key_dim: int, value_dim: int) -> Self:
        keys, values = (np.zeros((row_count, dim), np.float32) for dim in (key_dim, value_dim))
        return cls(keys, values, np.zeros(row_count), np.zeros(row_count))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)

    def select(self, rows: slice | np.ndarray) -> Rows:
        return Rows._make(array[rows] for array in self)

    def write_rows(self, rows: Rows, start: int) -> None:
        """Copy `rows` to these arrays, from the index `start`."""
        destination = slice(start, start + len(rows.keys))
        self.keys[destination], self.values[destination] = rows.keys, rows.values
        self.weights[destination], self.factors[destination] = rows.weights, rows.factors

    def export_state(self, prefix: str) -> Arrays:
        return {prefix + name: array for name, array in self._asdict().items()}

    def load_state(self, arrays: Arrays, prefix: str, row_count: int) -> Rows:
        """Return the `row_count` untrusted rows in `arrays`, which are shaped like these."""
        ranges = STORABLE_RANGE, STORABLE_RANGE, (0, 1e39), (0, 1)
        return Rows._make(
            require_array(arrays, name, like.dtype, (row_count, *like.shape[1:]), within)
            for (name, like), within in zip(self.export_state(prefix).items(), ranges, strict=True)
        )


@dataclass(frozen=True, slots=True)
class ResidualTerm:
    """The network's weights, and what decides their share. Immutable.

    Attributes:
        network: Maps features to scaled residuals.
        weights: (density, 2, width).
        statistics: See `train_rows`.
        shares: (value_dim,) factors in [0, 1] on the network's output.
        validation: The rows that are withheld from the network.
        priorities: Their quasi-random numbers, (rows,). The lowest are kept.
    """

    network: Network
    weights: Floats
    statistics: Doubles
    shares: Doubles
    validation: Rows
    priorities: Doubles

    @classmethod
    def create_empty(cls, network: Network, key_dim: int) -> Self:
        state = network.allocate_weights(), np.zeros(get_statistics_size(network))
        validation = Rows.allocate(0, key_dim, network.value_dim)
        return cls(network, *state, np.zeros(network.value_dim), validation, np.zeros(0))

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes + self.validation.nbytes + self.priorities.nbytes

    def add_rows(
        self, rows: Rows, first_row: int, features: Floats, residuals: Floats, rate: float
    ) -> Self:
        """Return the term after `rows`, which start at the index `first_row` of the stream.

        Args:
            rows: The rows, some of which are withheld.
            first_row: The number of earlier rows.
            features: Their features, (n, key_dim + 1).
            residuals: Their scaled values minus the linear term, (n, value_dim).
            rate: Step size.
        """
        network, old_count = self.network, len(self.priorities)
        new_priorities = (first_row + 1 + np.arange(len(features))) * _INVERSE_GOLDEN_RATIO % 1
        priorities = np.concatenate([self.priorities, new_priorities], dtype=np.float64)
        kept = np.sort(priorities.argsort(kind="stable")[:VALIDATION_SIZE])
        kept = kept[priorities[kept] < _MAX_VALIDATION_FRACTION]
        old_rows, new_rows = kept[kept < old_count], kept[kept >= old_count] - old_count
        validation = Rows.allocate(len(kept), rows.keys.shape[1], network.value_dim)
        validation.write_rows(self.validation.select(old_rows), 0)
        validation.write_rows(rows.select(new_rows), len(old_rows))

        keys = np.ascontiguousarray(features[:, : network.key_dim])
        steps = (np.minimum(rows.weights, 1) * rows.factors).astype(np.float32)
        steps[compute_row_norms(residuals) > _MAX_GAIN * compute_row_norms(keys)] = 0
        steps[new_rows] = 0
        weights, statistics = aligned_copy(self.weights), self.statistics.copy()
        state, average = (weights, None, statistics, keys[:0], 0), network.allocate_weights()
        if weights.size <= _MAX_TWO_EPOCH_WEIGHTS:
            train_rows(network, *state, keys, residuals, steps, rate, True)
        # The mean of the iterates has far less of the residuals' noise than the last one.
        chunks = (np.array_split(array, _AVERAGED_ITERATES) for array in (keys, residuals, steps))
        for chunk_keys, chunk_residuals, chunk_steps in zip(*chunks, strict=True):
            train_rows(network, *state, chunk_keys, chunk_residuals, chunk_steps, rate, True)
            average += weights
        average /= _AVERAGED_ITERATES
        return type(self)(network, average, statistics, self.shares, validation, priorities[kept])

    def fit_shares(
        self, features: Floats, confidences: Doubles, residuals: Floats, is_shared: bool
    ) -> Self:
        """Return the term with the least-squares shares, less one standard error.

        Args:
            features: Those of the validation rows, (n, key_dim + 1).
            confidences: Factors on the network's output for them, (n,).
            residuals: Their scaled values minus the linear term, (n, value_dim).
            is_shared: Whether all outputs get one share, instead of one each.
        """
        outputs, rows = np.zeros_like(residuals), self.validation
        replace(self, shares=np.ones_like(self.shares)).add_outputs(features, confidences, outputs)
        weighted = outputs * (rows.weights * rows.factors)[:, None]
        products, energies = weighted * residuals, weighted * outputs
        if is_shared:
            products, energies = products.sum(1, keepdims=True), energies.sum(1, keepdims=True)
        totals = np.maximum(energies.sum(0), 1e-300)
        estimates = products.sum(0) / totals
        errors = np.linalg.norm(products - estimates * energies, axis=0) / totals
        return replace(self, shares=np.resize(np.clip(estimates - errors, 0, 1), len(self.shares)))

    def add_outputs(self, features: Floats, confidences: Doubles, out: Floats) -> None:
        """Add the term, times the (n,) `confidences`, to the scaled values `out` (n, value_dim)."""
        arguments = self.network, self.weights, features, confidences, self.shares, out
        run_in_parallel(add_network_outputs, len(out), self.network.forward_nanos, *arguments)

    def drop_validation(self) -> Self:
        """Return the term without its validation rows. It keeps its shares."""
        return replace(self, validation=self.validation.select(slice(0)), priorities=np.zeros(0))

    def export_state(self) -> Arrays:
        arrays: Arrays = {"residual_weights": self.weights, "residual_statistics": self.statistics}
        arrays |= {"residual_shares": self.shares, "validation_priorities": self.priorities}
        return arrays | self.validation.export_state("validation_")

    def load_state(self, arrays: Arrays) -> Self:
        """Return the term in the untrusted `arrays`, which has this network."""
        weights = require_floats(arrays, "residual_weights", np.float32, *self.weights.shape)
        statistics = require_statistics(arrays, "residual_statistics", self.network)
        shares = require_array(arrays, "residual_shares", np.float64, self.shares.shape, (0, 1))
        priorities = require_array(arrays, "validation_priorities", np.float64, (None,), (0, 1))
        row_count = min(len(priorities), VALIDATION_SIZE)
        validation = self.validation.load_state(arrays, "validation_", row_count)
        state = aligned_copy(weights), statistics, shares, validation, priorities[:row_count]
        return type(self)(self.network, *state)
