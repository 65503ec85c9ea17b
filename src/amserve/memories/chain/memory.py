"""The `Memory` implementation of `chain`."""

import numpy as np

from amserve.arrays import Arrays, Floats, Indices
from amserve.memories.base import Commit, EntryBatch, Memory, Query, RecallResult, TrainBatch
from amserve.memories.chain.codeword_classifier import CodewordClassifier
from amserve.memories.chain.growing import GrowingEntries
from amserve.memories.chain.labels import LabelClassifier
from amserve.memories.chain.options import ChainOptions, TotalSpec
from amserve.memories.chain.solved import SolvedEntries
from amserve.memories.parts import add_prefix, select_prefix

_MAX_BLOCK_ELEMENTS = 1 << 20  # bounds the results and the label codewords that are ranked at once
_MIN_LABEL_SCORE = 0.1  # of a classifier's hit; it maps to the threshold of the entries
_MAX_LABEL_SCORE = 0.999  # ranks a stored key's own entry above any trained label


def _get_entries_type(options: ChainOptions) -> type[GrowingEntries | SolvedEntries]:
    return SolvedEntries if options.stages else GrowingEntries


def _get_classifier_type(options: ChainOptions) -> type[LabelClassifier | CodewordClassifier]:
    has_total = options.specs and isinstance(options.specs[0], TotalSpec)
    return CodewordClassifier if has_total else LabelClassifier


class Chain(Memory):
    """A chain of associative memories with error correction. `Memory` documents the methods."""

    options_type = ChainOptions
    state_version = 2
    train_target = "labels"
    supports_ttl = supports_scopes = True
    entry_scoring = "margin"

    def __init__(self, options: ChainOptions) -> None:
        self._options = options
        self.value_dim, self.capacity = options.value_dim, options.max_entries
        self.directional, self.supports_scopes = not options.has_tabular_keys, not options.stages
        self._entries = _get_entries_type(options)(options)
        self._classifier = _get_classifier_type(options)(options)
        self._is_trained = False

    @classmethod
    def estimate_footprint(cls, options: ChainOptions) -> tuple[int, int]:
        fixed_bytes, entry_bytes = _get_entries_type(options).estimate_footprint(options)
        return fixed_bytes + _get_classifier_type(options).estimate_footprint(options), entry_bytes

    def estimate_working_bytes(self, row_count: int, is_train: bool) -> int:
        return (self._classifier if is_train else self._entries).estimate_working_bytes(row_count)

    @property
    def nbytes(self) -> int:
        return self._entries.nbytes + self._classifier.nbytes

    @property
    def default_min_score(self) -> float:
        return 1 / 3

    @property
    def max_inline_rows(self) -> int:
        return self.get_max_inline_rows(0)

    def get_max_inline_rows(self, max_staleness: float) -> int:
        label_nanos = self._is_trained and self._classifier.estimate_cue_nanos(max_staleness)
        return int(1e6 / (self._entries.row_nanos + label_nanos))

    def get_details(self) -> dict[str, int | float | str]:
        return self._entries.get_details() | {"positions": self._options.positions}

    def recall(self, cues: Floats, query: Query) -> RecallResult:
        count, k = len(cues), query.k
        block_size = _MAX_BLOCK_ELEMENTS // max(k, self._options.positions)
        if count <= block_size:
            result = self._rank_results(cues, query)
        else:
            result = RecallResult.compute_in_blocks(
                lambda rows: self._rank_results(cues[rows], query), count, block_size
            )
        if self.value_dim:
            assert result.slots is not None
            values = self._entries.compute_values(result.slots.ravel())
            result.values = values.reshape(count, k, -1)
        return result

    def _rank_results(self, cues: Floats, query: Query) -> RecallResult:
        """Return the best entries and trained labels for `cues`, without values."""
        scores, slots = self._entries.search(cues, query.k, query.scope)
        if query.expires is not None:
            expired = (query.expires[slots] <= query.now) & (slots >= 0)
            expired |= expired[:, :1]  # a cue for an expired entry must not return its neighbour
            scores[expired], slots[expired] = np.nan, -1
        elif not self._is_trained:
            return RecallResult(scores, None, slots)
        columns: Arrays = {"scores": scores, "slots": slots}
        trained = self._classifier.predict(cues, query) if self._is_trained else None
        if trained and trained.probabilities is not None:  # None once every label is dropped
            knots = (-1, 0, _MIN_LABEL_SCORE, 1), (-1, 0, query.default_min_score, _MAX_LABEL_SCORE)
            trained.scores[:] = np.interp(trained.scores, *knots)
            trained.slots = padding = np.full_like(slots, -1)
            if slots.max() < 0:
                return trained
            # An entry has no model of its errors, so its score stands in for its probability.
            columns |= {"labels": padding, "probabilities": np.maximum(scores, 0)}
            columns = {n: np.concatenate([a, getattr(trained, n)], 1) for n, a in columns.items()}
        order = (-columns["scores"]).argsort(1, "stable")[:, : query.k]
        order = order + np.arange(0, columns["scores"].size, columns["scores"].shape[1])[:, None]
        return RecallResult(**{name: array.take(order) for name, array in columns.items()})

    def read_entries(self, slots: Indices) -> tuple[Floats, Floats | None]:
        keys, values = self._entries.read_entries(slots)
        return keys, values if self.value_dim else None

    def read_directions(self, slots: Indices) -> Floats:
        return self._entries.read_directions(slots)

    def stage_entries(self, batch: EntryBatch, replay: bool) -> Commit:
        return self._entries.stage_entries(batch, replay)

    def stage_train(self, batch: TrainBatch, replay: bool) -> Commit:
        if batch.weights is not None and not batch.weights.any():
            return lambda: None
        commit_rows = self._classifier.stage_train(batch, replay)

        def commit() -> None:
            commit_rows()
            self._is_trained = True

        return commit

    def stage_drop_label(self, code: int) -> Commit:
        return self._classifier.stage_drop_label(code)

    def is_label_trained(self, code: int) -> bool:
        return self._classifier.is_label_trained(code)

    def export_state(self) -> Arrays:
        return self._export_arrays(shareable=False)

    def export_shareable_state(self) -> Arrays:
        return self._export_arrays(shareable=True)

    def _export_arrays(self, shareable: bool) -> Arrays:
        trained = self._classifier.export_state(shareable) if self._is_trained else {}
        return self._entries.export_state() | add_prefix("trained", trained)

    def load_state(self, arrays: Arrays, slots: Indices, label_count: int) -> None:
        self._entries.load_state(arrays, slots)
        if trained := select_prefix("trained", arrays):
            if "codeword_labels" in trained:
                self._classifier = CodewordClassifier(self._options)
            self._classifier.load_state(trained, label_count)
            self._is_trained = True
