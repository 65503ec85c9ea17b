"""The `Memory` implementation of the `total` kind."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from amserve.api.errors import CorruptData, InvalidArgument
from amserve.arrays import Arrays, Floats, Indices
from amserve.kernels.total import MAX_PARTIAL_SUMS, Predictor
from amserve.memories.base import Commit, EntryBatch, Memory, Query, RecallResult, TrainBatch
from amserve.memories.parts import NO_SLOTS
from amserve.memories.total.blocks import BLOCK_SIZE
from amserve.memories.total.entries import StoredEntries
from amserve.memories.total.indexed import MAX_ENTRIES, IndexedEntries
from amserve.memories.total.linear import LinearTrainer
from amserve.memories.total.online import OnlineState, OnlineTrainer
from amserve.memories.total.options import Layout, TotalOptions, TotalRecallOptions, create_network
from amserve.storage.migrations import register_migration
from amserve.storage.validation import require_array

type Entries = StoredEntries | IndexedEntries

_EMPTY_MIN_SCORE = 1 / 3


class Total(Memory):
    """AMTotal with exact storage and online training. `Memory` documents the methods."""

    options_type = TotalOptions
    recall_options_type = TotalRecallOptions
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "AMTotal": {"step": "fixed"},
        "AM": {"step": "fixed", "mixing": False},
    }
    state_version = 2
    store_target = train_target = "values"
    returns_estimates = True
    entry_scoring = "margin"

    def __init__(self, options: TotalOptions) -> None:
        self._options = options
        self._layout = layout = Layout(options)
        self.value_dim = layout.value_dim
        self.capacity = MAX_ENTRIES if layout.grows else layout.capacity
        self.autoassociative = layout.value_dim == options.key_dim
        self._network = create_network(options)
        self._no_entries = StoredEntries.create_empty(self._network, layout.partition_size)
        self._trainer = OnlineTrainer(options, self._network)
        self._linear: LinearTrainer | None = None  # created by the first train
        self._set_state(self._no_entries, None)

    def _set_state(self, entries: Entries, training: OnlineState | None) -> None:
        self._entries, self._training = entries, training
        network, trained = self._network, training.model if training else None
        key_count, row_nanos = trained.count if trained else 0, network.forward_nanos
        if isinstance(entries, StoredEntries):
            key_count += entries.count
        elif not trained:
            row_nanos = entries.forward_nanos
        row_nanos += key_count * (5 + network.unit_dim / 32)
        self._predictor = Predictor(network, entries if entries.count else None, trained, row_nanos)

    @classmethod
    def estimate_footprint(cls, options: TotalOptions) -> tuple[int, int]:
        layout = Layout(options)
        # Arrays of (density, width) floats. A partition has its weights and, during a write, new
        # weights, a search direction, partial sums and activations. The trained weights and the
        # sign table take 3 more.
        array_count = layout.partition_count * (6 + 3 * MAX_PARTIAL_SUMS) + 3
        sample_floats = 2 * layout.sample_capacity * (2 * layout.width + layout.sample_capacity)
        fixed_floats = array_count * (layout.density + 1) * layout.width + sample_floats
        entry_floats = 4 * (options.key_dim + 16) + 10 * layout.value_dim + 8 * layout.capacity
        if not layout.grows:
            return 4 * fixed_floats, 4 * entry_floats
        fixed_bytes, entry_bytes = IndexedEntries.estimate_footprint(options)
        return max(fixed_bytes, 4 * layout.capacity * entry_floats) + 4 * fixed_floats, entry_bytes

    def estimate_working_bytes(self, row_count: int, is_train: bool) -> int:
        if is_train:  # the first train allocates the sums, and each block a new copy of them
            done_count = self._linear.row_count if self._linear else 0
            is_allocating = not done_count or done_count % BLOCK_SIZE + row_count >= BLOCK_SIZE
            has_sums = self._layout.has_linear_term and is_allocating
            return 2 * LinearTrainer.estimate_bytes(self._options) if has_sums else 0
        if not self._layout.grows:
            return 0
        return IndexedEntries.estimate_working_bytes(self._options, self._entries.count, row_count)

    @property
    def nbytes(self) -> int:
        training = self._linear or self._training
        training_bytes = training.nbytes if training else 0
        return self._network.sign_table.nbytes + self._entries.nbytes + training_bytes

    @property
    def default_min_score(self) -> float:
        if self._linear:
            return self._linear.default_min_score
        return self._training.model.threshold if self._training else _EMPTY_MIN_SCORE

    @property
    def max_inline_rows(self) -> int:
        entries, row_nanos = self._entries, self._predictor.row_nanos
        if isinstance(entries, IndexedEntries):
            row_nanos += entries.search_nanos
        if self._linear:
            row_nanos = self._linear.row_nanos + (row_nanos if entries.count else 0)
        return int(1e6 / row_nanos)

    def get_details(self) -> dict[str, int | float | str]:
        layout, entries = self._layout, self._entries
        count = entries.set_count if isinstance(entries, IndexedEntries) else layout.partition_count
        details: dict[str, int | float | str] = {"width": layout.width, "density": layout.density}
        details |= {"nets": count, "linear": int(layout.has_linear_term)}
        if self._linear:
            details["residual_share"] = self._linear.residual_share
        return details

    def recall(self, cues: Floats, query: Query) -> RecallResult:
        passes, entries = query.options.passes, self._entries
        if passes > 1 and not self.autoassociative:
            message = f"passes={passes} feeds values back as cues, so value_dim must be key_dim"
            raise InvalidArgument(message, argument="passes", limit=1)
        if self._linear and not entries.count:
            values, scores = self._linear.recall(cues, passes, query.max_staleness)
            return RecallResult(scores.astype(np.float32)[:, None], values[:, None])
        candidates = entries.find_candidates(cues) if isinstance(entries, IndexedEntries) else None
        arrays = self._predictor.recall(cues, passes, query.default_min_score, candidates)
        if self._linear:
            self._merge_linear(self._linear, cues, query, *arrays)
        return RecallResult(*arrays)

    def _merge_linear(
        self,
        linear: LinearTrainer,
        cues: Floats,
        query: Query,
        scores: Floats,
        values: Floats,
        slots: Indices,
    ) -> None:
        """Replace the entries' results for the cues that the training rows explain better."""
        threshold, knot = query.default_min_score, linear.default_min_score
        is_entry = slots[:, 0] >= 0  # the index may find no candidate
        keys = cues.copy()
        keys[is_entry] = self.read_entries(slots[is_entry, 0])[0]
        if len(rows := (keys != cues).any(axis=1).nonzero()[0]):
            novelty, margins = linear.compare_entries(cues.take(rows, 0), keys.take(rows, 0))
            is_hit = scores[rows, 0] >= threshold
            is_entry[rows] = np.where(
                novelty < knot, is_hit | (margins > 0), is_hit & (margins >= threshold)
            )
        if len(rows := (~is_entry).nonzero()[0]):
            # All cues, because BLAS would round a value according to the entries' hits.
            estimates, novelty = linear.recall(cues, query.options.passes, query.max_staleness)
            values[rows, 0], slots[rows] = estimates[rows], -1
            scores[rows, 0] = np.interp(novelty[rows], (-1, knot, 1), (-1, threshold, 1))

    def read_entries(self, slots: Indices) -> tuple[Floats, Floats]:
        return self._entries.read_entries(slots)

    def read_directions(self, slots: Indices) -> Floats:
        entries = self._entries
        return self._network.normalise_keys(entries.read_entries(slots)[0], entries.scaler)[0]

    def stage_entries(self, batch: EntryBatch, replay: bool) -> Commit:
        entries, can_reject = self._entries, not replay and batch.slots.size > 0
        if entries.count == len(batch.removed_slots) and isinstance(entries, IndexedEntries):
            entries = self._no_entries
            batch = EntryBatch(NO_SLOTS, batch.slots, batch.keys, batch.values, None, batch.scopes)
        if isinstance(entries, StoredEntries):
            if batch.slots.max(initial=0) < self._layout.max_scanned_entries:
                new_entries = entries.apply_batch(batch, can_reject)
                return lambda: self._set_state(new_entries, self._training)
            batch = entries.merge_batch(batch)
            entries = IndexedEntries(self._options)
        commit_entries = entries.stage_entries(batch, replay)

        def commit() -> None:
            commit_entries()
            self._set_state(entries, self._training)

        return commit

    def stage_train(self, batch: TrainBatch, replay: bool) -> Commit:
        if not self._layout.has_linear_term:
            training = self._trainer.add_rows(self._training, batch)
            return lambda: self._set_state(self._entries, training)
        if self._linear:
            return self._linear.stage_train(batch)
        linear = LinearTrainer(self._options)
        linear.stage_train(batch)()
        return lambda: setattr(self, "_linear", linear if linear.row_count else None)

    def export_state(self) -> Arrays:
        return self._export_arrays(shareable=False)

    def export_shareable_state(self) -> Arrays:
        return self._export_arrays(shareable=True)

    def _export_arrays(self, shareable: bool) -> Arrays:
        arrays, training = self._entries.export_state(), self._linear or self._training
        return arrays | training.export_state(shareable) if training else arrays

    def load_state(self, arrays: Arrays, slots: Indices, label_count: int) -> None:
        is_indexed = self._layout.grows and len(slots) and "gains" not in arrays
        capacity = MAX_ENTRIES if is_indexed else self._layout.capacity
        stored_slots = require_array(arrays, "slots", np.int64, (len(slots),))
        if slots.max(initial=0) >= capacity or not np.array_equal(stored_slots, slots):
            raise CorruptData("array 'slots' does not match the channel's entries and capacity")
        empty = IndexedEntries(self._options) if is_indexed else self._no_entries
        training = None
        if not self._layout.has_linear_term:
            training = self._trainer.load_state(arrays)
        elif arrays.keys() & {"row_counts", "key_gain"}:
            self._linear = LinearTrainer(self._options)
            self._linear.load_state(arrays)
        self._set_state(empty.load_state(arrays, slots), training)


@register_migration("total", 1)
def _migrate_version_1(options: dict[str, Any], arrays: Arrays) -> None:
    """Version 1 has no linear term, and its channels keep their answers."""
    options["linear"] = False
