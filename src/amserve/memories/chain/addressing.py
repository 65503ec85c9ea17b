"""The map from keys to the rows of counters that they select, fitted to a sample of a scope."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from amserve.arrays import Arrays, Floats, Indices
from amserve.kernels.chain_counters import UNIT_COUNT, sum_statistics
from amserve.kernels.sparse_encoder import DRIFT_FEATURES
from amserve.memories.chain.normalisation import Normaliser
from amserve.memories.chain.options import ChainOptions
from amserve.memories.sparse.baseline import FitBaseline, RefitUrgency, choose_centre
from amserve.memories.sparse.encoder import SparseEncoder
from amserve.memories.sparse.snapshot import export_fit, load_fit
from amserve.memories.sparse.whitening import WhiteningTransform, fit_whitening

SAMPLE_SIZE = 512  # enough for 64 principal axes, which images and clustered keys need
# Only the entries of one bank interfere with each other, so the whitening is chosen for that many.
_COST_MODEL_ENTRIES = 4096
_BLOCK_ELEMENTS = 1 << 18  # of the keys that are normalised at once


@dataclass(frozen=True, slots=True)
class Addressing:
    """A normaliser and the whitened encoder of `sparse`. Its parameters reveal no single key.

    They may reveal a group of keys, so `baseline` shows when such a group has been removed. It
    describes the sample until `adopt_all_keys`, and all keys of the scope afterwards.

    Attributes:
        normaliser: Maps keys to the unit vectors that `encoder` takes.
        encoder: Selects the rows.
        baseline: What `sums` was like at the start.
        sums: The statistics of the keys that have been passed to `update_sums`.
        sample: The slots of the sampled keys that are still stored, and their statistics.
    """

    normaliser: Normaliser
    encoder: SparseEncoder
    baseline: FitBaseline
    sums: Indices
    sample: tuple[frozenset[int], Indices] | None = None

    @classmethod
    def fit(cls, options: ChainOptions, slots: list[int], keys: Floats) -> Self:
        """Return the addressing for a shuffled sample of `keys`, which are stored in `slots`."""
        normaliser = options.normaliser_type.fit(keys).round_parameters(keys)
        unit_keys = normaliser(keys)
        encoder = _create_encoder(options, fit_whitening(unit_keys, _COST_MODEL_ENTRIES))
        sum_statistics(encoder.kernel, unit_keys, sums := _create_sums(encoder))
        baseline = FitBaseline.from_sums(sums, len(keys), *choose_centre(unit_keys, None))
        return cls(normaliser, encoder, baseline, _create_sums(encoder), (frozenset(slots), sums))

    @classmethod
    def load_state(
        cls, options: ChainOptions, arrays: Arrays, sample: dict[int, bytes] | None
    ) -> Self:
        """Restore the `arrays` of `export_state`, and the key in each slot of the `sample`."""
        whitening, baseline = load_fit(arrays, options.unit_key_dim)
        encoder = _create_encoder(options, whitening)
        normaliser = options.normaliser_type.load_state(arrays, options.key_dim)
        result = cls(normaliser, encoder, baseline, _create_sums(encoder))
        if sample is None:
            return result
        return replace(result, sample=(frozenset(sample), result._sum_keys([*sample.values()])))

    def export_state(self) -> Arrays:
        assert self.encoder.whitening is not None
        return self.normaliser.export_state() | export_fit(self.encoder.whitening, self.baseline)

    def iter_unit_keys(self, keys: list[bytes]) -> Iterator[tuple[Indices, Floats]]:
        """Yield the indices and the normalised form of each block of the float32 `keys`."""
        block_size = _BLOCK_ELEMENTS // len(self.baseline.centre) + 1
        for start in range(0, len(keys), block_size):
            indices = np.arange(start, min(start + block_size, len(keys)))
            yield indices, self.normaliser.gather_unit_keys(keys, indices)

    def _sum_keys(self, keys: list[bytes]) -> Indices:
        sums = np.zeros(len(self.sums), np.int64)
        for _, unit_keys in self.iter_unit_keys(keys):
            sum_statistics(self.encoder.kernel, unit_keys, sums)
        return sums

    def update_sums(self, removed_keys: list[bytes], added_keys: list[bytes]) -> Self:
        """Return the addressing whose `sums` lack `removed_keys`, and include `added_keys`."""
        sums = self.sums + self._sum_keys(added_keys) - self._sum_keys(removed_keys)
        return type(self)(self.normaliser, self.encoder, self.baseline, sums, self.sample)

    def adopt_all_keys(self, entry_count: int) -> Self:
        """Return the addressing without a sample, once `sums` covers all `entry_count` keys."""
        baseline = FitBaseline.from_sums(self.sums, entry_count, self.baseline.centre, 0)
        return replace(self, baseline=baseline, sample=None)

    def record_write(
        self, removed: dict[int, bytes], added_keys: list[bytes], entry_count: int
    ) -> tuple[Self, RefitUrgency]:
        """Return the addressing after a write, and when it must be replaced.

        Args:
            removed: The key in each removed slot.
            added_keys: The new keys. While there is a sample, neither is applied to `sums`.
            entry_count: The number of entries afterwards.
        """
        if self.sample is None:
            result = self.update_sums([*removed.values()], added_keys)
            return result, self.baseline.get_urgency(result.sums, entry_count, bool(removed))
        slots, sums = self.sample
        if not (removed_slots := slots.intersection(removed)):
            return self, RefitUrgency.NONE
        slots, urgency = slots - removed_slots, RefitUrgency.IMMEDIATE
        sums = sums - self._sum_keys([removed[slot] for slot in removed_slots])
        if slots:
            urgency = self.baseline.get_urgency(sums, len(slots), True)
        return replace(self, sample=(slots, sums)), urgency


def _create_encoder(options: ChainOptions, whitening: WhiteningTransform) -> SparseEncoder:
    return SparseEncoder(whitening.axes.shape[1], options.seed, whitening, 0, width=UNIT_COUNT)


def _create_sums(encoder: SparseEncoder) -> Indices:
    assert encoder.whitening is not None
    return np.zeros(DRIFT_FEATURES + sum(encoder.whitening.axes.shape), np.int64)
