"""The interface of a chain's stages, and its implementation by a `total` memory."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from amserve.arrays import Arrays, Floats, Indices
from amserve.memories.base import Commit, EntryBatch, Query
from amserve.memories.chain.options import ChainOptions
from amserve.memories.parts import NO_SLOTS
from amserve.memories.total import Total, TotalRecallOptions

TOP_1_QUERY = Query(1, TotalRecallOptions(), -1, None, 0.0)


class StageRows(NamedTuple):
    """The input and target of a stage for each of some slots."""

    slots: Indices
    keys: Floats
    targets: Floats

    def select_rows(self, rows: Indices) -> StageRows:
        return StageRows(self.slots[rows], self.keys[rows], self.targets[rows])

    def update_rows(self, removed: Indices, added: StageRows) -> StageRows:
        """Return these rows without the slots `removed`, followed by the rows `added`."""
        kept = self
        if len(removed):
            kept = self.select_rows(np.flatnonzero(~np.isin(self.slots, removed)))
        return StageRows._make(np.concatenate([kept[i], added[i]]) for i in range(len(added)))


class StagedUpdate(NamedTuple):
    """A stage's commit, and the slots that list decoding may miss even for their exact keys."""

    commit: Commit
    fallback_slots: Indices = NO_SLOTS


class Stage(ABC):
    """Maps unit vectors to targets of norm 1 or 0.

    Attributes:
        weight_count: The number of weights at full capacity.
        nbytes: The current size in bytes.
        row_nanos: The estimated time of `predict` per row, in nanoseconds.
    """

    weight_count: int
    nbytes: int
    row_nanos: float

    @abstractmethod
    def __init__(self, options: ChainOptions, index: int) -> None:
        """Create the empty stage `index` of a chain with `options`."""

    @staticmethod
    @abstractmethod
    def estimate_footprint(options: ChainOptions, index: int) -> tuple[int, int]:
        """Return the fixed and per-entry bytes of stage `index`, as `Memory` defines them."""

    @abstractmethod
    def predict(self, keys: Floats, slots: Indices) -> Floats:
        """Return the outputs for `keys`. After the first stage, they are codewords of `slots`."""

    @abstractmethod
    def stage_rows(self, removed: Indices, added: StageRows, replay: bool) -> StagedUpdate:
        """Stage a change as `Memory.stage_entries` does, and verify every key that it affects."""

    def export_state(self, slots: Indices) -> Arrays:
        """Return the state that cannot be recomputed from the rows, which have these `slots`."""
        return {}

    def load_state(self, arrays: Arrays, rows: StageRows) -> StagedUpdate:
        """Stage the restoration of `rows` and the `arrays` of `export_state`."""
        return self.stage_rows(NO_SLOTS, rows, replay=True)


class TotalStage(Stage):
    """A `total` memory, which verifies its own recall guarantee."""

    def __init__(self, options: ChainOptions, index: int) -> None:
        self._memory = Total(options.build_total_options(index))
        sizes = self._memory.get_details()
        self.weight_count = 2 * math.prod(int(sizes[name]) for name in ("width", "density", "nets"))
        self._update_costs()

    @staticmethod
    def estimate_footprint(options: ChainOptions, index: int) -> tuple[int, int]:
        return Total.estimate_footprint(options.build_total_options(index))

    def _update_costs(self) -> None:
        self.nbytes = self._memory.nbytes
        self.row_nanos = 1e6 / (self._memory.max_inline_rows or 0.5)

    def predict(self, keys: Floats, slots: Indices) -> Floats:
        values = self._memory.recall(keys, TOP_1_QUERY).values
        assert values is not None
        return values[:, 0]

    def stage_rows(self, removed: Indices, added: StageRows, replay: bool) -> StagedUpdate:
        batch = EntryBatch(removed, *added, None, np.zeros_like(added.slots))
        commit_memory = self._memory.stage_entries(batch, replay)

        def commit() -> None:
            commit_memory()
            self._update_costs()

        return StagedUpdate(commit)

    def export_state(self, slots: Indices) -> Arrays:
        return self._memory.export_state()

    def load_state(self, arrays: Arrays, rows: StageRows) -> StagedUpdate:
        self._memory.load_state(arrays, rows.slots, 0)
        return StagedUpdate(self._update_costs)
