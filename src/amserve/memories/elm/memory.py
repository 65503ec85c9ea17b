"""The `Memory` implementation of `elm`."""

import copy
import math
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from threading import Lock
from time import monotonic
from typing import ClassVar, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from amserve.api.errors import CapacityExceeded
from amserve.arrays import Arrays, Floats, Indices
from amserve.kernels.linalg import is_blas_busy
from amserve.learning.features import RandomFeatures
from amserve.learning.padding import pad_rows
from amserve.memories.base import Commit, EntryBatch, Memory, Query, RecallResult, TrainBatch
from amserve.memories.elm.blocks import BlockTrainer
from amserve.memories.elm.entries import StoredEntries
from amserve.memories.elm.model import Model
from amserve.memories.elm.options import MAX_DEFAULT_WIDTH, PRESETS, ElmOptions
from amserve.memories.elm.predictor import Predictor
from amserve.memories.elm.snapshot import export_training_state, load_training_state
from amserve.memories.elm.training_state import TrainingState, estimate_training_bytes

_DEFAULT_MIN_SCORE = 0.1
_MAX_CHUNK_ELEMENTS = 1 << 21  # bounds the temporary arrays of a recall
_MIN_CHUNK_SIZE = 4
_RESULT_ELEMENTS = 8  # 4-byte elements of temporary arrays for each of a cue's k results
_MAX_INLINE_UPDATE_WIDTH = 256  # the first single-row update inverts a (width, width) factor
_MAX_INLINE_UPDATE_ROWS = 32
_INLINE_MARGIN_SECONDS = 0.01  # between the decision to recall inline and the recall
_STATISTICS_BYTES = 400  # for each column: the running statistics and the scaler, and their copies

_update_pool: ThreadPoolExecutor


def _reset_pool() -> None:
    global _update_pool
    _update_pool = ThreadPoolExecutor(thread_name_prefix="amserve-refit")


_reset_pool()
os.register_at_fork(after_in_child=_reset_pool)  # a child inherits the pool but not its threads


class _Revision:
    """Identifies the result of one write, and records when the next write replaced it."""

    replaced_at = math.inf


class Elm(Memory):
    """An extreme learning machine with stored entries. `Memory` documents the methods."""

    options_type = ElmOptions
    presets: ClassVar = PRESETS
    state_version = 2

    def __init__(self, options: ElmOptions) -> None:
        self.value_dim, self.capacity = options.value_dim, options.capacity
        self.returns_estimates = options.value_dim is not None
        self.store_target = self.train_target = "values" if self.returns_estimates else "labels"
        self._options, self._trainer = options, BlockTrainer(options)
        entries = StoredEntries.create_empty(options.key_dim, options.value_dim)
        # Each of these tuples is replaced whole, because a background update holds no engine lock.
        self._head = TrainingState.create_empty(self._trainer), entries, _Revision()
        self._published: tuple[Predictor, StoredEntries, _Revision] | None = None
        self._model: Model | None = None
        self._update_lock = Lock()
        self._background_update: Future[Predictor] | None = None
        self._cue_elements = max(options.feature_count, options.key_dim, options.capacity)
        self._update_training_bytes()

    def __copy__(self) -> Self:
        """Return a memory on which writes can be committed without changing this one's results.

        They share the buffer of pending rows, so only one of the two may take further writes.
        """
        result = object.__new__(type(self))
        vars(result).update(vars(self))
        result._model = result._background_update = None
        result._update_lock = Lock()
        return result

    @classmethod
    def estimate_footprint(cls, options: ElmOptions) -> tuple[int, int]:
        """Return the size of an untrained channel. `nbytes` grows with the training rows."""
        width, value_dim = options.feature_count, options.value_dim or 0
        fixed_bytes = RandomFeatures.estimate_footprint(options.key_dim, width)
        fixed_bytes += _STATISTICS_BYTES * (options.key_dim + value_dim) + 8 * options.block_size
        # The entries' correction copies the readout in float64.
        fixed_bytes += 32 * width * value_dim
        entry_bytes = (24 if value_dim else 36) * width + 36 * options.capacity
        return fixed_bytes, entry_bytes + 8 * options.row_elements

    def estimate_working_bytes(self, row_count: int, is_train: bool) -> int:
        state, options, width = self._head[0], self._trainer.options, self._trainer.layer.width
        if not is_train:
            return 0
        if state.pending_count + row_count < len(state.buffer.keys):
            return 0 if self.value_dim else 24 * width * row_count  # each may have a new label
        total_count = state.row_count + row_count
        output_count = self.value_dim or min(state.output_count + row_count, options.max_labels)
        byte_count = estimate_training_bytes(options, total_count, output_count)
        if total_count >= self._trainer.block_size:  # the staged trainer, and a batch's product
            gram_width = width if options.trainer == "ridge" else 0
            byte_count += 8 * width * (gram_width + output_count + self._trainer.batch_size)
        return max(byte_count - self._training_bytes, 0)

    def _update_training_bytes(self) -> None:
        state, options = self._head[0], self._trainer.options
        self._training_bytes = estimate_training_bytes(options, state.row_count, state.output_count)
        self._training_bytes += self._trainer.layer.nbytes + _STATISTICS_BYTES * options.key_dim
        summary = state.blocks.summary
        restored_arrays = *(summary.mixed_rows or ()), *(summary.solution or ())
        self._training_bytes += sum(array.nbytes for array in restored_arrays)

    @property
    def nbytes(self) -> int:
        entries, model = self._head[1], self._model
        if not len(entries.slots):
            return self._training_bytes
        return self._training_bytes + 2 * entries.nbytes + (model.entry_bytes if model else 0)

    @property
    def default_min_score(self) -> float:
        return _DEFAULT_MIN_SCORE

    @property
    def max_inline_rows(self) -> int:
        return self.get_max_inline_rows(0)

    def get_max_inline_rows(self, max_staleness: float) -> int:
        (state, entries, _), layer = self._head, self._trainer.layer
        update_nanos, output_count = 0.0, state.output_count
        if predictor := self._find_predictor(max_staleness - _INLINE_MARGIN_SECONDS):
            output_count = len(predictor.readout)  # entries may add labels
        else:
            model = self._model  # None while another thread updates it
            if model is None or len(entries.slots) or layer.width > _MAX_INLINE_UPDATE_WIDTH:
                return 0
            row_count = state.pending_count - model.solved_count
            if row_count > _MAX_INLINE_UPDATE_ROWS or is_blas_busy():
                return 0
            if not model.can_update(state, entries):
                return 0
            update_nanos = row_count * layer.width * (layer.width + output_count) / 4
        elements = layer.width * output_count + len(entries.slots) * self._options.key_dim
        return int(max(1e6 - update_nanos, 0) / (2 * layer.row_nanos + elements / 10))

    @property
    def has_shared_scale(self) -> bool:
        """Whether the keys so far are homogeneous, as embeddings and pixels are."""
        return self._update_predictor().scaler.has_shared_scale

    def recall(self, cues: Floats, query: Query) -> RecallResult:
        published = self._published
        if published and published[2] is self._head[2]:
            predictor = published[0]
        elif query.max_staleness and (stale := self._find_predictor(query.max_staleness)):
            predictor = stale
            if self._background_update is None or self._background_update.done():
                with suppress(RuntimeError):  # no new threads, as at shutdown
                    self._background_update = _update_pool.submit(self._update_predictor)
        else:
            predictor = self._update_predictor(query.max_staleness)
        if len(cues) <= _MIN_CHUNK_SIZE:
            return predictor.predict(cues, query.k)
        cue_elements = max(self._cue_elements, len(predictor.readout), _RESULT_ELEMENTS * query.k)
        chunk_size = max(_MAX_CHUNK_ELEMENTS // cue_elements, _MIN_CHUNK_SIZE)
        return RecallResult.compute_in_blocks(
            lambda rows: predictor.predict(cues[rows], query.k), len(cues), chunk_size
        )

    def _find_predictor(self, max_staleness: float) -> Predictor | None:
        """Return the last predictor if it lacks only `train` calls of `max_staleness` seconds."""
        published, (_, entries, revision) = self._published, self._head
        if published is None or published[1] is not entries:
            return None
        if published[2] is revision or monotonic() - published[2].replaced_at < max_staleness:
            return published[0]
        return None

    def _update_predictor(self, max_staleness: float = 0) -> Predictor:
        """Return a current predictor, or a recent enough one that another thread has just built."""
        with self._update_lock:
            if max_staleness and (predictor := self._find_predictor(max_staleness)):
                return predictor
            return self._update_model(*self._head)[1]

    def _update_model(
        self, state: TrainingState, entries: StoredEntries, revision: _Revision
    ) -> tuple[Model, Predictor]:
        """Bring the model to the head that is passed. The caller holds the update lock."""
        model, published = self._model, self._published
        if model and published and published[2] is revision:
            return model, published[0]
        self._model = None  # an interrupted update must not leave a partial model
        if not (model and model.can_update(state, entries)):
            del model  # frees its factor first
            model = Model(self._trainer, state, entries)
        predictor = model.update(state, entries)
        self._model, self._published = model, (predictor, entries, revision)
        return model, predictor

    def _commit(self, state: TrainingState, entries: StoredEntries) -> None:
        old, _, revision = self._head
        revision.replaced_at = monotonic()
        self._head = state, entries, _Revision()
        if state.blocks is not old.blocks:
            self._model = None
        if state.buffer is not old.buffer or state.label_mask is not old.label_mask:
            self._update_training_bytes()

    def stage_train(self, batch: TrainBatch, replay: bool) -> Commit:
        if batch.weights is not None and not batch.weights.all():
            kept = batch.weights > 0
            if not kept.any():
                return lambda: None
            values = None if batch.values is None else batch.values[kept]
            labels = None if batch.labels is None else batch.labels[kept]
            batch = TrainBatch(batch.keys[kept], values, labels, batch.weights[kept])
        state = self._head[0]
        label_mask = state.label_mask
        if batch.labels is not None and not _has_all_labels(label_mask, batch.labels):
            label_mask = pad_rows(label_mask.copy(), self._check_label_count(batch.labels, replay))
            label_mask[batch.labels] = True
        state = state.add_rows(self._trainer, batch, label_mask)
        return lambda: self._commit(state, self._head[1])

    def stage_entries(self, batch: EntryBatch, replay: bool) -> Commit:
        if batch.labels is not None and len(batch.labels):
            self._check_label_count(batch.labels, replay)
        entries = self._head[1].apply_batch(batch)
        return lambda: self._commit(self._head[0], entries)

    def stage_drop_label(self, code: int) -> Commit:
        if not self.is_label_trained(code):
            return lambda: None
        state = self._head[0].drop_label(self._trainer, code)
        # Other entries make earlier predictors unusable, which could return the reused code.
        return lambda: self._commit(state, copy.copy(self._head[1]))

    def _check_label_count(self, labels: Indices, replay: bool) -> int:
        """Return the label count that `labels` needs, after checking it against `max_labels`."""
        label_count, limit = int(labels.max()) + 1, self._options.max_labels
        if label_count > limit and not replay:
            raise CapacityExceeded(
                f"{label_count} labels exceed max_labels={limit}; create the channel with a larger "
                "max_labels, or with kind='chain', which takes up to 1,048,576 labels",
                argument="labels",
                limit=limit,
            )
        return label_count

    def is_label_trained(self, code: int) -> bool:
        mask = self._head[0].label_mask
        return code < len(mask) and bool(mask[code])

    def read_entries(self, slots: Indices) -> tuple[Floats, Floats | None]:
        entries = self._head[1]
        rows = entries.find_rows(slots)
        return entries.keys[rows], entries.targets[rows] if self.returns_estimates else None

    def get_details(self) -> dict[str, int | float | str]:
        return {"width": self._trainer.layer.width, "rows_learnt": self._head[0].row_count}

    def export_state(self) -> Arrays:
        state, entries, _ = self._head
        return self._export_arrays(state, entries, shareable=False)

    def _export_arrays(
        self, state: TrainingState, entries: StoredEntries, shareable: bool
    ) -> Arrays:
        arrays = export_training_state(self._trainer, state, shareable) | entries.export_state()
        if self._trainer.options is not self._options:
            arrays["has_version_1_width"] = np.ones(1, np.uint8)
        return arrays

    def export_shareable_state(self) -> Arrays:
        if not self._head[0].row_count:
            return self.export_state()
        with self._update_lock:
            state, entries, _ = head = self._head
            blocks = self._update_model(*head)[0].summarise(state)
        state = TrainingState(blocks, self._trainer.allocate_rows(0), 0, state.label_mask)
        return self._export_arrays(state, entries, shareable=True)

    def load_state(self, arrays: Arrays, slots: Indices, label_count: int) -> None:
        if "has_version_1_width" in arrays and self._options.always_link:
            options = msgspec.structs.replace(self._options, width=MAX_DEFAULT_WIDTH)
            self._trainer = BlockTrainer(options)
        state = load_training_state(self._trainer, arrays, label_count)
        self._commit(state, self._head[1].load_state(arrays, slots, label_count))


def _has_all_labels(label_mask: NDArray[np.bool_], labels: Indices) -> bool:
    try:
        return bool(
            label_mask.item(labels.item()) if len(labels) == 1 else label_mask[labels].all()
        )
    except IndexError:
        return False
