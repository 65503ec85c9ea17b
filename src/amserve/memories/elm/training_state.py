"""The durable state of training: complete blocks of rows, and the rows of the incomplete block."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from amserve.kernels.rows import copy_training_rows
from amserve.learning.novelty import Prototypes
from amserve.learning.padding import pad_rows
from amserve.learning.primal_ridge import MAX_TILED_WIDTH, get_update_capacity
from amserve.learning.scaling import MIN_SHARED_DIM
from amserve.memories.base import TrainBatch
from amserve.memories.elm.blocks import BlockState, BlockTrainer
from amserve.memories.elm.options import ElmOptions
from amserve.memories.elm.rows import TrainingRows


class TrainingState(NamedTuple):
    """All durable state of `train`. Immutable, except for the unused end of `buffer`.

    Attributes:
        blocks: The state after the last complete block.
        buffer: Its first `pending_count` rows are the incomplete block. Its length is at most the
            rest of that block.
        pending_count: The number of those rows.
        label_mask: (labels,) True for each label code that has been trained.
    """

    blocks: BlockState
    buffer: TrainingRows
    pending_count: int
    label_mask: NDArray[np.bool_]

    @classmethod
    def create_empty(cls, trainer: BlockTrainer) -> Self:
        return cls(trainer.create_empty_state(), trainer.allocate_rows(0), 0, np.zeros(0, np.bool_))

    @property
    def row_count(self) -> int:
        return self.blocks.row_count + self.pending_count

    @property
    def pending_rows(self) -> TrainingRows:
        return self.buffer.select(slice(self.pending_count))

    @property
    def output_count(self) -> int:
        return len(self.blocks.preprocessor.offset) or len(self.label_mask)

    def add_rows(
        self, trainer: BlockTrainer, batch: TrainBatch, label_mask: NDArray[np.bool_]
    ) -> TrainingState:
        """Return the state after `batch`, whose labels are in the new `label_mask`."""
        blocks, buffer, pending_count, _ = self
        keys, weights, block_size = batch.keys, batch.weights, trainer.block_size
        targets = batch.values if batch.labels is None else batch.labels
        assert targets is not None
        start, row_count = 0, len(keys)
        while start < row_count:
            room = block_size - blocks.row_count % block_size
            stop = min(row_count, start + room - pending_count)
            if (new_count := pending_count + stop - start) > len(buffer.keys):
                capacity = get_capacity(trainer.options, blocks.row_count + new_count)
                size = min(capacity - blocks.row_count, room)
                buffer = TrainingRows._make(pad_rows(array, size) for array in buffer)
            copy_training_rows(buffer, pending_count, keys, targets, weights, start, stop)
            start, pending_count = stop, new_count
            if pending_count == room:
                output_count = trainer.options.value_dim or len(label_mask)
                if blocks is self.blocks:
                    blocks = replace(blocks, trainer=blocks.trainer.copy(output_count))
                blocks = trainer.add_block(blocks, buffer, output_count)
                buffer, pending_count = trainer.allocate_rows(0), 0
        return TrainingState(blocks, buffer, pending_count, label_mask)

    def drop_label(self, trainer: BlockTrainer, code: int) -> TrainingState:
        """Return the state without the trained label `code`."""
        rows, label_mask = self.pending_rows, self.label_mask.copy()
        rows, label_mask[code] = rows.select(rows.targets != code), False
        blocks = trainer.drop_label(self.blocks, code, len(label_mask))
        return TrainingState(blocks, rows, len(rows.keys), label_mask)


def get_capacity(options: ElmOptions, row_count: int) -> int:
    """Return the row count up to which the buffers for `row_count` rows last."""
    if row_count >= (block_size := options.block_size):
        return row_count - row_count % block_size + block_size
    row_elements = max(options.feature_count, options.row_elements)
    return min(get_update_capacity(row_count, row_elements), block_size)


def estimate_training_bytes(options: ElmOptions, row_count: int, output_count: int) -> int:
    """Return the size of the state and of its model after `row_count` rows.

    The model is built by a recall, which cannot be refused, so it counts before it exists.
    """
    width, block_size, dim = options.feature_count, options.block_size, options.key_dim
    capacity = get_capacity(options, row_count)
    buffered_count = min(capacity, block_size)
    sampled_count = min(row_count - row_count % block_size, options.sample_size)
    byte_count = (buffered_count + sampled_count) * (4 * options.row_elements + 32)
    if options.scaling == "auto" and dim >= MIN_SHARED_DIM:
        prototype_bytes = min(Prototypes.estimate_footprint(dim), 10 * dim * capacity)
        byte_count += prototype_bytes * (1 + (row_count >= block_size))
    if options.trainer != "ridge":
        return byte_count + 12 * width * output_count
    update_count = min(get_update_capacity(capacity, width), block_size)
    byte_count += width * (8 * update_count + 4 * output_count)
    if row_count >= block_size or capacity > width:  # the sums and their factor
        byte_count += width * (12 * width + 8 * output_count)
        byte_count += 5 * width**2 * (width <= MAX_TILED_WIDTH)  # the explicit inverse
    return byte_count
