"""The two memories of a growing chain. Both hold integers, so a removal is exact.

The first is a sparse distributed memory (Kanerva, 1988, "Sparse Distributed Memory") whose data
words are codewords. The second is a correlation matrix memory (Kohonen, 1972, "Correlation Matrix
Memories") from orthogonal codewords to values.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from amserve.arrays import Doubles, Floats, Indices
from amserve.kernels.algebra import compute_row_norms
from amserve.kernels.chain_counters import (
    MAX_PROBES,
    TRANSFORM_LANES,
    UNIT_COUNT,
    VALUE_BANK_SIZE,
    add_codewords,
    add_values,
    decode_lists,
    read_values,
)
from amserve.kernels.parallel import run_in_parallel
from amserve.memories.base import Commit
from amserve.memories.chain.addressing import Addressing
from amserve.memories.chain.code import HadamardCode
from amserve.memories.chain.options import MAX_GROWING_CAPACITY
from amserve.memories.sparse.allocation import allocate_zeros

# Cross-talk grows with a bank's entries. The first banks are smaller, because a few thousand
# entries can afford the counters that very noisy cues need.
MAX_BANK_SIZE = 8192
_BANK_STARTS = [0, 2048, 4096, *range(MAX_BANK_SIZE, MAX_GROWING_CAPACITY + 1, MAX_BANK_SIZE)]
_BANK_START_ARRAY = np.array(_BANK_STARTS, np.int64)
# The rows that a cue reads in all banks, which dominate its time, and the fewest in each.
_PROBE_BUDGET, _MIN_PROBES = 1024, 64
# More changes to one bank take longer than copying it, and are staged on a copy beside recalls.
_MAX_COMMIT_ROWS = 128
_ARRAY_BYTES = 150  # the header of an array, and its list item

type Bank = NDArray[np.int8]
# An addressing, the sign of the change, and the key in each changed row.
type RowChanges = tuple[Addressing, int, Iterable[tuple[int, bytes]]]


def count_banks(row_count: int) -> int:
    """Return the number of banks that `row_count` rows need."""
    return bisect_right(_BANK_STARTS, row_count - 1)


def estimate_staged_bytes(row_count: int, counter_bytes: int, length: int) -> int:
    """Return the bytes of new and copied banks when `row_count` rows join `counter_bytes`."""
    bank_bytes = UNIT_COUNT * length
    copied_bytes = min(4 * row_count // _MAX_COMMIT_ROWS * bank_bytes, counter_bytes)
    return count_banks(row_count) * bank_bytes + copied_bytes


@cache
def _build_code_tables(length: int) -> tuple[NDArray[np.int16], NDArray[np.int8]]:
    """Return the `lane_signs` and `hadamard` of the kernels, which factorise `HadamardCode`."""
    code, lane_count = HadamardCode(length, 0), max(MAX_BANK_SIZE // length, TRANSFORM_LANES)
    signs = np.sign(code.encode(np.arange(lane_count) * length) * code.encode(np.array([0])))
    lane_signs = signs.astype(np.int16).reshape(-1, TRANSFORM_LANES, length).transpose(0, 2, 1)
    indices = np.arange(length, dtype=np.int16)
    return lane_signs.copy(), 1 - 2 * (np.bitwise_count(indices[:, None] & indices) & 1).view("i1")


class CodewordCounters:
    """The first memory of one scope. Row i of a bank has codeword i, of `length` positions."""

    def __init__(self, length: int) -> None:
        self._length = length
        self.banks: list[Bank] = []

    def decode_lists(
        self, cues: Floats, segments: list[tuple[Addressing, int, int]], list_size: int
    ) -> Indices:
        """Return the (cues, list_size) likeliest rows. `segments` give each range's addressing."""
        inputs = [
            (a.encoder.kernel, a.normaliser(cues), start, stop) for a, start, stop in segments
        ]
        lane_signs, _ = _build_code_tables(self._length)
        probes = min(max(_PROBE_BUDGET // len(self.banks), _MIN_PROBES), MAX_PROBES)
        return decode_lists(self.banks, _BANK_START_ARRAY, inputs, lane_signs, probes, list_size)

    def stage_changes(self, changes: Iterable[RowChanges], row_count: int) -> Commit:
        """Stage `changes`, after which the counters hold the first `row_count` rows."""
        banks, deferred = self.banks[: count_banks(row_count)], []
        shared = set(range(len(banks)))  # the banks that recalls can read
        for _ in range(len(banks), count_banks(row_count)):
            banks.append(allocate_zeros((UNIT_COUNT, self._length), np.int8))
        for addressing, sign, items in changes:
            for index, indices, keys in _group_by_bank(items, len(banks)):
                if index in shared and len(keys) > _MAX_COMMIT_ROWS:
                    shared.remove(index)
                    banks[index] = allocate_zeros(banks[index].shape, np.int8)
                    banks[index][:] = self.banks[index]
                update = partial(self._add_keys, addressing, sign, indices, keys)
                if index in shared:
                    deferred.append((index, update))
                else:
                    update(banks[index])

        def commit() -> None:
            for index, update in deferred:
                update(banks[index])
            self.banks = banks

        return commit

    def _add_keys(
        self, addressing: Addressing, sign: int, indices: Indices, keys: list[bytes], bank: Bank
    ) -> None:
        tables = _build_code_tables(self._length)
        for block, unit_keys in addressing.iter_unit_keys(keys):
            add_codewords(bank, addressing.encoder.kernel, unit_keys, indices[block], *tables, sign)


def _group_by_bank(
    items: Iterable[tuple[int, bytes]], bank_count: int
) -> Iterator[tuple[int, Indices, list[bytes]]]:
    """Yield each of the first `bank_count` banks in `items`, with its codeword indices and keys."""
    groups: dict[int, tuple[list[int], list[bytes]]] = defaultdict(lambda: ([], []))
    for row, key in items:
        if (index := bisect_right(_BANK_STARTS, row) - 1) < bank_count:
            indices, keys = groups[index]
            indices.append(row - _BANK_STARTS[index])
            keys.append(key)
    for index, (indices, keys) in groups.items():
        yield index, np.array(indices, np.int64), keys


class ValueCounters:
    """The second memory, for values of `dim` columns. It holds their directions, by slot."""

    def __init__(self, dim: int) -> None:
        self._dim = dim
        self._banks: list[NDArray[np.int32] | None] = []
        self._entry_counts: Counter[int] = Counter()  # of each bank that exists

    @property
    def weight_count(self) -> int:
        return len(self._entry_counts) * VALUE_BANK_SIZE * self._dim

    @property
    def nbytes(self) -> int:
        return 4 * self.weight_count + _ARRAY_BYTES * len(self._entry_counts) + 8 * len(self._banks)

    def read_values(self, slots: Indices, norms: Doubles) -> Floats:
        """Return the (n, dim) values in `slots` with these `norms`; NaN where a norm is NaN."""
        values, row_nanos = np.empty((len(slots), self._dim), np.float32), 8 * self._dim
        run_in_parallel(read_values, len(slots), row_nanos, self._banks, slots, norms, values)
        return values

    def stage_changes(
        self, removed_slots: Indices, removed_values: Floats, slots: Indices, values: Floats
    ) -> Commit:
        """Stage the subtraction of `removed_values` and the addition of `values`, each (n, dim)."""
        added, removed = ((s // VALUE_BANK_SIZE).tolist() for s in (slots, removed_slots))
        shape, counts = (VALUE_BANK_SIZE, self._dim), self._entry_counts
        new_banks = {i: np.zeros(shape, np.int32) for i in set(added) if i not in counts}

        def commit() -> None:
            banks = self._banks
            for index, bank in new_banks.items():
                banks.extend([None] * (index + 1 - len(banks)))
                banks[index] = bank
            add_values(banks, slots, values, compute_row_norms(values), 1)
            add_values(banks, removed_slots, removed_values, compute_row_norms(removed_values), -1)
            counts.update(added)
            for index in removed:
                counts[index] -= 1
                if not counts[index]:
                    banks[index] = None
                    del counts[index]

        return commit
