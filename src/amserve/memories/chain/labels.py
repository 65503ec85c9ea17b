"""The classifier behind `train`: a ridge readout for few labels, and centroids for very many."""

import math

from amserve.arrays import Arrays, Floats
from amserve.memories.base import Commit, Query, RecallResult, TrainBatch
from amserve.memories.chain.centroids import LabelCentroids
from amserve.memories.chain.options import ChainOptions, ElmSpec
from amserve.memories.elm import Elm
from amserve.memories.elm.options import ElmOptions
from amserve.memories.parts import NO_SLOTS, add_prefix, select_prefix

# A readout costs its width for each label, in bytes and in time, and its outputs shrink as labels
# compete for the features.
MAX_READOUT_LABELS = 1024


def build_elm_options(options: ChainOptions) -> ElmOptions:
    """Return the options of the `elm` that learns the labels of a chain with `options`."""
    first_stage = options.specs[0] if options.specs else None
    return ElmOptions(
        key_dim=options.key_dim,
        seed=options.seed,
        categorical=options.categorical,
        width=first_stage.width if isinstance(first_stage, ElmSpec) else None,
        max_labels=MAX_READOUT_LABELS,
    )


class LabelClassifier:
    """Answers from an `elm` until a label code reaches MAX_READOUT_LABELS, and then by centroids.

    `Memory` documents the methods. Either way, a score of 0.1 is the weakest that counts as a hit.
    """

    def __init__(self, options: ChainOptions) -> None:
        self._readout: Elm | None = Elm(build_elm_options(options))
        self._centroids = LabelCentroids(options)

    @staticmethod
    def estimate_footprint(options: ChainOptions) -> int:
        return Elm.estimate_footprint(build_elm_options(options))[0]

    def estimate_working_bytes(self, row_count: int) -> int:
        readout_bytes = (
            self._readout.estimate_working_bytes(row_count, True) if self._readout else 0
        )
        return readout_bytes + self._centroids.estimate_working_bytes(row_count)

    @property
    def nbytes(self) -> int:
        return self._centroids.nbytes + (self._readout.nbytes if self._readout else 0)

    def estimate_cue_nanos(self, max_staleness: float) -> float:
        """Return the time of `predict` per cue, in nanoseconds; infinite if a refit is due."""
        if not self._readout:
            return self._centroids.row_nanos
        row_count = self._readout.get_max_inline_rows(max_staleness)
        return 1e6 / row_count if row_count else math.inf

    def is_label_trained(self, code: int) -> bool:
        return self._centroids.has_label(code)

    def stage_train(self, batch: TrainBatch, replay: bool) -> Commit:
        assert batch.labels is not None
        if batch.weights is not None and not (kept := batch.weights > 0).all():
            batch = TrainBatch(batch.keys[kept], None, batch.labels[kept], batch.weights[kept])
        assert batch.labels is not None
        readout = self._readout if batch.labels.max() < MAX_READOUT_LABELS else None
        commit_readout = readout.stage_train(batch, replay) if readout else None
        return self._combine(self._centroids.stage_train(batch, not readout), commit_readout)

    def stage_drop_label(self, code: int) -> Commit:
        commit_readout = self._readout.stage_drop_label(code) if self._readout else None
        return self._combine(self._centroids.stage_drop_label(code), commit_readout)

    def _combine(self, commit_centroids: Commit, commit_readout: Commit | None) -> Commit:
        """Return one commit. Without `commit_readout`, it discards the readout."""

        def commit() -> None:
            commit_centroids()
            if commit_readout:
                commit_readout()
            else:
                self._readout = None

        return commit

    def predict(self, cues: Floats, query: Query) -> RecallResult:
        """Return the scores, labels and probabilities of the best labels for `cues`."""
        if not self._readout:
            return self._centroids.predict(cues, query.k)
        readout_query = Query(query.k, query.options, -1, None, query.now)
        readout_query.max_staleness = query.max_staleness
        return self._readout.recall(cues, readout_query)

    def export_state(self, shareable: bool) -> Arrays:
        arrays = add_prefix("centroids", self._centroids.export_state(shareable))
        if readout := self._readout:
            export = readout.export_shareable_state if shareable else readout.export_state
            arrays |= add_prefix("readout", export())
        return arrays

    def load_state(self, arrays: Arrays, label_count: int) -> None:
        self._centroids.load_state(select_prefix("centroids", arrays), label_count)
        if self._centroids.is_indexed:
            self._readout = None
        elif self._readout:
            self._readout.load_state(select_prefix("readout", arrays), NO_SLOTS, label_count)
