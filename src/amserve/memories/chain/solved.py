"""The entries of a chain with explicit `stages`, whose weights are solved for."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from amserve.api.errors import CapacityExceeded, CorruptData
from amserve.arrays import Arrays, Floats, Indices
from amserve.kernels.chain import rerank_candidates
from amserve.kernels.parallel import run_in_parallel
from amserve.memories.base import Commit, EntryBatch, KeyConflict
from amserve.memories.chain.code import LIST_SIZE, HadamardCode
from amserve.memories.chain.elm_stages import FirstElmStage, LaterElmStage
from amserve.memories.chain.entries import EntryTable
from amserve.memories.chain.options import ChainOptions, ElmSpec
from amserve.memories.chain.stages import Stage, StagedUpdate, StageRows, TotalStage
from amserve.memories.chain.state import load_entries
from amserve.memories.parts import NO_SLOTS, add_prefix, select_prefix

_CHUNK_SIZE = 32  # cues that pass through the stages together, so their arrays stay in cache


def _get_stage_types(options: ChainOptions) -> Iterator[tuple[int, type[Stage]]]:
    """Yield the index and class of each active stage."""
    for index, spec in enumerate(options.specs[: options.active_stage_count]):
        elm_type = LaterElmStage if index else FirstElmStage
        yield index, elm_type if isinstance(spec, ElmSpec) else TotalStage


class SolvedEntries:
    """The stages and their entries. `GrowingEntries` has the same methods.

    Attributes:
        row_nanos: The estimated time to recall one cue, in nanoseconds.
    """

    def __init__(self, options: ChainOptions) -> None:
        self._options = options
        # Code i encodes the slot between stages i and i + 1.
        seeds = map(options.get_stage_seed, range(len(options.specs) - 1))
        self._codes = [HadamardCode(options.positions, seed) for seed in seeds]
        self._stages = [stage_type(options, i) for i, stage_type in _get_stage_types(options)]
        self._transform_size = self._codes[0].get_transform_size(options.max_entries)
        self._bank_size = self._codes[0].get_transform_size(options.first_bank_size)
        self._set_entries(EntryTable.create_empty(options), NO_SLOTS)

    def _set_entries(self, entries: EntryTable, fallback_slots: Indices) -> None:
        """Publish `entries`. `fallback_slots` are reranked for every cue, without decoding."""
        self._entries, self._fallback_slots = entries, fallback_slots
        self._decoding_mask = entries.build_decoding_mask(fallback_slots)
        # The appended NaN is the norm for slot -1.
        self._value_norms = np.append(entries.value_norms, np.float32(np.nan))[:, None]
        bank_count = 1 + len(entries.unit_keys) // self._bank_size
        dot_count = 3 * LIST_SIZE * bank_count + 2 * len(fallback_slots)
        stage_nanos = sum(stage.row_nanos + self._transform_size / 2 for stage in self._stages)
        self.row_nanos = stage_nanos + dot_count * (5 + self._options.key_dim / 16)

    @staticmethod
    def estimate_footprint(options: ChainOptions) -> tuple[int, int]:
        sizes = [stage.estimate_footprint(options, i) for i, stage in _get_stage_types(options)]
        fixed_bytes, entry_bytes = map(sum, zip(*sizes, strict=True))
        entry_bytes += 20 * (options.key_dim + 1) + 12 * (options.value_dim or 0) + 200
        return fixed_bytes, entry_bytes

    def estimate_working_bytes(self, row_count: int) -> int:
        return 0  # it is part of the footprint

    @property
    def nbytes(self) -> int:
        return self._entries.nbytes + sum(stage.nbytes for stage in self._stages)

    def get_details(self) -> dict[str, int | float | str]:
        stage_names = (
            "total" if isinstance(stage, TotalStage) else f"elm({self._options.get_width(index)})"
            for index, stage in enumerate(self._stages)
        )
        return {
            "stages": ", ".join(stage_names),
            "weights": sum(stage.weight_count for stage in self._stages),
            "watched": len(self._fallback_slots),
        }

    def search(self, cues: Floats, k: int, scope: int) -> tuple[Floats, Indices]:
        count = len(cues)
        scores, slots = np.empty((count, k), np.float32), np.empty((count, k), np.int64)
        if len(self._entries.slots):
            run_in_parallel(self._decode_slots, count, self.row_nanos, cues, scores, slots)
        else:
            scores[:], slots[:] = np.nan, -1
        return scores, slots

    def compute_values(self, slots: Indices) -> Floats:
        values = np.empty((len(slots), self._entries.value_dim), np.float32)
        run_in_parallel(self._compute_values, len(slots), self._stages[-1].row_nanos, slots, values)
        return values

    def _decode_slots(
        self, cues: Floats, scores: Floats, slots: Indices, start: int, stop: int
    ) -> None:
        """Write the top `scores` and `slots` for rows `start` to `stop` of `cues`."""
        entries, code, k = self._entries, self._codes[0], scores.shape[1]
        for offset in range(start, stop, _CHUNK_SIZE):
            rows = slice(offset, min(offset + _CHUNK_SIZE, stop))
            unit_cues = entries.normaliser(cues[rows])
            outputs = self._stages[0].predict(unit_cues, NO_SLOTS).reshape(-1, code.length)
            correlations = code.correlate(outputs, self._bank_size).reshape(len(unit_cues), -1)
            candidates = correlations, self._decoding_mask, self._fallback_slots
            scores[rows], slots[rows] = rerank_candidates(
                *candidates, unit_cues, entries.unit_keys, self._bank_size, max(LIST_SIZE, 2 * k), k
            )

    def _compute_values(self, slots: Indices, values: Floats, start: int, stop: int) -> None:
        """Pass rows `start` to `stop` of `slots` through the later stages, into `values`."""
        for offset in range(start, stop, _CHUNK_SIZE):
            rows = slice(offset, min(offset + _CHUNK_SIZE, stop))
            decoded = np.maximum(slots[rows], 0)
            for index, stage in enumerate(self._stages[1:], 1):
                outputs = stage.predict(self._codes[index - 1].encode(decoded), decoded)
                if index < len(self._codes):
                    correlations = self._codes[index].correlate(outputs, self._transform_size)
                    decoded = correlations[:, : self._options.max_entries].argmax(axis=1)
            np.multiply(outputs, self._value_norms[slots[rows]], out=values[rows])

    def read_entries(self, slots: Indices) -> tuple[Floats, Floats]:
        return self._entries.read_entries(slots)

    def read_directions(self, slots: Indices) -> Floats:
        return self._entries.unit_keys[slots]

    def stage_entries(self, batch: EntryBatch, replay: bool) -> Commit:
        entries = self._entries.apply_batch(batch)
        is_delete = not len(batch.slots)
        if is_delete and not entries.has_stale_normaliser:
            return self._stage_table(entries, batch, replay=True)
        # A batch that is rejected under one normaliser is retried under the next. Replay makes
        # the same attempts, so it ends with the same normaliser.
        for candidate in entries.iter_normalisations():
            with suppress(KeyConflict, CapacityExceeded):
                return self._stage_table(candidate, batch, replay=False)
        return self._stage_table(entries, batch, replay or is_delete)

    def _stage_table(self, entries: EntryTable, batch: EntryBatch, replay: bool) -> Commit:
        """Stage every stage's update from the current entries to `entries`, after `batch`."""
        previous, dim = self._entries, self._options.key_dim
        is_renormalised = entries.normaliser is not previous.normaliser
        if not replay:
            entries.check_distinct_keys(entries.slots if is_renormalised else batch.slots)
        # An overwrite skips the stages in which its input and its target are unchanged.
        overwritten = np.intersect1d(batch.removed_slots, batch.slots, assume_unique=True)
        is_equal = previous.read_records(overwritten) == entries.read_records(overwritten)
        updates: list[StagedUpdate] = []
        fallback_slots = self._fallback_slots
        for index, stage in enumerate(self._stages):
            removed, added, unchanged = batch.removed_slots, batch.slots, overwritten
            if index == 0 and is_renormalised:
                removed, added, unchanged = previous.slots, entries.slots, NO_SLOTS
            elif index == 0:
                unchanged = overwritten[is_equal[:, :dim].all(axis=1)]
            elif index == len(self._codes):
                unchanged = overwritten[is_equal[:, dim:].all(axis=1)]
            if len(unchanged):
                removed, added = np.setdiff1d(removed, unchanged), np.setdiff1d(added, unchanged)
            if len(removed) or len(added):
                rows = self._build_stage_rows(entries, index, added)
                updates.append(stage.stage_rows(removed, rows, replay))
                if index == 0:
                    fallback_slots = updates[0].fallback_slots

        def commit() -> None:
            for update in updates:
                update.commit()
            self._set_entries(entries, fallback_slots)

        return commit

    def _build_stage_rows(self, entries: EntryTable, index: int, slots: Indices) -> StageRows:
        """Return the inputs and targets of stage `index` for `slots`."""
        keys = self._codes[index - 1].encode(slots) if index else entries.unit_keys[slots]
        if index < len(self._codes):
            targets = self._codes[index].encode(slots if index else slots % self._bank_size)
        else:  # in shared weights, the rounding error of a large value would swamp a small one
            (_, values), norms = entries.read_entries(slots), entries.value_norms[slots, None]
            targets = np.divide(values, norms, np.zeros_like(values), where=norms > 0)
        return StageRows(slots, keys, targets)

    def export_state(self) -> Arrays:
        arrays = self._entries.export_state()
        for index, stage in enumerate(self._stages):
            arrays |= add_prefix(f"stage{index}", stage.export_state(self._entries.slots))
        return arrays

    def load_state(self, arrays: Arrays, slots: Indices) -> None:
        if len(slots) and slots[-1] >= (capacity := self._options.max_entries):
            raise CorruptData(f"entry slot {slots[-1]} is not below capacity={capacity}")
        batch = load_entries(arrays, self._options, len(slots))
        if not np.array_equal(batch.slots, slots):
            raise CorruptData("array 'slot' does not match the channel's entry slots")
        entries = self._entries.load_state(arrays, batch)
        updates = [
            stage.load_state(
                select_prefix(f"stage{i}", arrays), self._build_stage_rows(entries, i, slots)
            )
            for i, stage in enumerate(self._stages)
        ]
        for update in updates:
            update.commit()
        self._set_entries(entries, updates[0].fallback_slots)
