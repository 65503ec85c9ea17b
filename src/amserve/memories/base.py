"""The interface between the engine and a kind of memory.

A memory sees only arrays and small integers. The engine assigns each entry a *slot* (the lowest
free one; an overwrite keeps its slot), and each learnt label and each scope a *code*. It validates
shapes and magnitudes, and passes C-contiguous arrays that belong to the caller: a memory never
modifies them, and copies what it keeps. A free slot may cost it at most the size of one key, and
only a few bytes if it supports scopes.

A write has two phases. `stage_*` does the computation and may reject the write. It changes no
result, runs concurrently with recalls, and may be discarded. The `Commit` that it returns runs once
the write is logged, while recalls are blocked, so it must be fast and cannot fail. Writes are
serialized, and one may hold the rows of several requests. Recalls run in many threads at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from amserve.api.limits import MAX_DIM
from amserve.arrays import Arrays, Doubles, Floats, Indices
from amserve.encoders import patches

type Commit = Callable[[], None]
type Target = Literal["values", "labels"]
type Dimension = Annotated[int, msgspec.Meta(ge=1, le=MAX_DIM)]


class EncoderOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The arguments of `encoders.Patches`, for a channel whose keys are images."""

    image: tuple[int, ...]
    patch: int = patches.DEFAULT_PATCH
    filters: int = patches.DEFAULT_FILTERS
    grid: int = patches.DEFAULT_GRID


class Options(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The options common to all kinds. Snapshots store every option, defaults included.

    A kind's subclass adds its own, and rejects a combination by raising ValueError in
    `__post_init__`.

    Attributes:
        key_dim: Length of a key.
        value_dim: Length of a value, or None.
        seed: Seed of the random projections.
        min_score: Score threshold of a recall, or None for the kind's default.
        key_names: Name of each key column, for matching data frames and files.
        value_names: Name of each value column.
        encoder: Applied by `EncodedMemory`; the wrapped memory sees None.
        categorical: The key columns that hold category codes, by name or by index. The memory
            inside `TabularMemory` sees the indices of the columns that encode categories and gaps.
        missing: Whether NaN in another key column is an error or is imputed.
    """

    key_dim: Dimension
    value_dim: Dimension | None = None
    seed: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] = 0
    min_score: Annotated[float, msgspec.Meta(ge=-1, le=1)] | None = None
    key_names: tuple[str, ...] | None = None
    value_names: tuple[str, ...] | None = None
    encoder: EncoderOptions | None = None
    categorical: tuple[str | int, ...] | None = None
    missing: Literal["error", "impute"] = "error"


class RecallOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base class of a kind's numeric keyword arguments of `recall`."""


class EntryBatch(msgspec.Struct, gc=False, eq=False):
    """Entries to remove, then n entries to add, oldest first. An overwritten slot is in both.

    Attributes:
        removed_slots: The slots to remove, in ascending order.
        slots: Shape (n,).
        keys: Shape (n, key_dim).
        values: Shape (n, value_dim), with NaN for an entry without one. None without value_dim.
        labels: Label codes, shape (n,), if `store_target` is "labels".
        scopes: Scope codes, shape (n,). The code of an emptied scope is reused.
    """

    removed_slots: Indices
    slots: Indices
    keys: Floats
    values: Floats | None
    labels: Indices | None
    scopes: Indices


class TrainBatch(msgspec.Struct, gc=False, eq=False):
    """n training rows, in order, with values or labels according to `train_target`.

    Attributes:
        keys: Shape (n, key_dim).
        values: Shape (n, value_dim).
        labels: Label codes, shape (n,). They may be new, and need not be consecutive.
        weights: Non-negative, shape (n,), or None for all ones. Weight 0 has no effect.
    """

    keys: Floats
    values: Floats | None
    labels: Indices | None
    weights: Floats | None


class SlotFilter(msgspec.Struct, gc=False, eq=False):
    """The entries of the queried scope that pass a `where` filter. Expired ones may be among them.

    Attributes:
        bits: Bit `slot % 8` of byte `slot // 8` is set if the slot passes. It covers every slot,
            and its length is a multiple of 8.
        count: The number of set bits.
    """

    bits: NDArray[np.uint8]
    count: int


class Query(msgspec.Struct, gc=False, eq=False):
    """The parameters of a recall.

    Attributes:
        k: Number of results per cue.
        options: An instance of the kind's `recall_options_type`.
        scope: A scope code, or -1 for a scope without entries.
        expires: Unix expiry time by slot, or None if no entry has expired.
        now: The current Unix time. An entry has expired if `expires[slot] <= now`.
        slot_filter: The only entries that may be returned, or None. Needs `supports_metadata`.
        max_staleness: Seconds for which a learner may answer from the model that preceded a write.
        default_min_score: The scope's default threshold, for a kind with `entry_scoring` that must
            put the scores of a trained model on the scale of its entries' scores.
    """

    k: int
    options: Any
    scope: int
    expires: Doubles | None
    now: float
    slot_filter: SlotFilter | None = None
    max_staleness: float = 0.0
    default_min_score: float = 1 / 3


class RecallResult(msgspec.Struct, gc=False, eq=False):
    """The best k results for each of m cues, best first, before the score threshold.

    The arrays are new and C-contiguous, and the engine may modify them.

    Attributes:
        scores: Shape (m, k), in [-1, 1]. NaN where there is no result.
        values: Shape (m, k, value_dim), whenever the channel has a value_dim.
        slots: Shape (m, k): the matching entry, or -1.
        labels: Shape (m, k): a learnt label's code, or -1 for the matching entry's label.
        probabilities: Shape (m, k): that each label is right. None unless labels were trained.
    """

    scores: Floats
    values: Floats | None = None
    slots: Indices | None = None
    labels: Indices | None = None
    probabilities: Floats | None = None

    @classmethod
    def compute_in_blocks(
        cls, recall_block: Callable[[slice], RecallResult], cue_count: int, block_size: int
    ) -> RecallResult:
        """Recall in blocks, to bound working memory, and concatenate the results.

        Args:
            recall_block: Returns the result for a slice of the cues.
            cue_count: Total number of cues, at least 1.
            block_size: Number of cues per block.
        """
        if cue_count <= block_size:
            return recall_block(slice(0, block_size))
        arrays: Arrays = {}
        for start in range(0, cue_count, block_size):
            block = recall_block(rows := slice(start, start + block_size))
            for name in ("scores", "values", "slots", "labels", "probabilities"):
                if (array := getattr(block, name)) is not None:
                    if name not in arrays:  # -1 remains for a block without slots or labels
                        arrays[name] = np.full((cue_count, *array.shape[1:]), -1, array.dtype)
                    arrays[name][rows] = array
        return cls(**arrays)


class KeyConflict(Exception):
    """The keys in `slot` and `other_slot` are too close for both entries to be recalled."""

    def __init__(self, slot: int, other_slot: int) -> None:
        self.slot = slot
        self.other_slot = other_slot


class Memory(ABC):
    """One kind of memory. The engine validates requests against its attributes.

    Attributes:
        options_type: The kind's subclass of `Options`.
        recall_options_type: Its subclass of `RecallOptions`.
        presets: Named sets of options.
        state_version: Version of the stored options and arrays; see `storage.migrations`.
        value_dim: Length of a value, or None.
        capacity: Maximum number of entries: None if unlimited, 0 if the kind has no `store`.
        store_target: What every entry must have, or None.
        train_target: What `train` learns, or None if the kind has no `train`.
        autoassociative: Whether missing values default to the keys.
        returns_estimates: Whether values are estimates, which a miss returns too. k must then be 1.
        directional: Whether keys are compared by direction, which makes a zero vector invalid.
        allows_missing: Whether a key may have NaN. The memory then checks where.
        allows_duplicate_keys: Whether several ids may have the same key.
        supports_ttl: Whether the kind supports `ttl`.
        supports_scopes: Whether it supports `scope`. It must then export int32 `slot` and `scope`
            arrays, which a restore may renumber in order, and no other slots or scope codes.
        supports_metadata: Whether it supports `metadata`, and applies `Query.slot_filter`.
        entry_scoring: How a cue is scored against `read_directions`: by "cosine", or by the
            "margin" of kernels/margin.pxd. The engine then calibrates the default threshold of
            each scope that has entries. With None, `default_min_score` always applies.
    """

    options_type: ClassVar[type[Options]]
    recall_options_type: type[RecallOptions] = RecallOptions
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    state_version: ClassVar[int] = 1

    value_dim: int | None
    capacity: int | None = None
    store_target: Target | None = None
    train_target: Target | None = None
    autoassociative: bool = False
    returns_estimates: bool = False
    directional: bool = False
    allows_missing: bool = False
    allows_duplicate_keys: bool = False
    supports_ttl: bool = False
    supports_scopes: bool = False
    supports_metadata: bool = False
    entry_scoring: Literal["cosine", "margin"] | None = None

    @abstractmethod
    def __init__(self, options: Any) -> None:
        """Create an empty memory from an instance of `options_type`."""

    @classmethod
    @abstractmethod
    def estimate_footprint(cls, options: Any) -> tuple[int, int]:
        """Return upper bounds on the fixed bytes and the bytes per entry, without allocating."""

    def set_scratch_directory(self, directory: Path, /) -> None:  # noqa: B027
        """Accept a directory for temporary files, which all channels share.

        It is called once, before any state is loaded or stored, and only if the database has a data
        directory. The files need not survive a restart: `export_state` still returns all state.
        """

    def estimate_working_bytes(self, row_count: int, is_train: bool, /) -> int:
        """Return the temporary bytes that staging a store or a train of `row_count` rows needs.

        The quota counts them before staging, and may reject the write. Memory that is bounded by a
        small constant need not be counted.
        """
        return 0

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory in use, in bytes."""

    @property
    @abstractmethod
    def default_min_score(self) -> float:
        """The score threshold where the engine calibrates none. It is read on every recall."""

    @property
    @abstractmethod
    def max_inline_rows(self) -> int:
        """The number of cues that a default recall handles in about 1 ms; 0 if work is pending.

        A server runs such recalls on its event loop, and larger ones in a thread.
        """

    def get_max_inline_rows(self, max_staleness: float, /) -> int:
        """Return `max_inline_rows` for recalls with this `Query.max_staleness`."""
        return self.max_inline_rows

    @abstractmethod
    def recall(self, cues: Floats, query: Query, /) -> RecallResult:
        """Return the results of `query` for `cues`, of shape (m, key_dim) with m at least 1."""

    def stage_entries(self, batch: EntryBatch, replay: bool, /) -> Commit:
        """Compute a change of entries and return its commit.

        Args:
            batch: The entries to remove and add. A batch that only removes must be accepted.
            replay: Whether the batch comes from the log, in which case it must be accepted.

        Raises:
            KeyConflict: Two keys are too close.
            AmserveError: The batch is rejected for another reason.
        """
        raise NotImplementedError

    def stage_train(self, batch: TrainBatch, replay: bool, /) -> Commit:
        """Compute the update for one or more training rows; otherwise as `stage_entries`."""
        raise NotImplementedError

    def stage_drop_label(self, code: int, /) -> Commit:
        """Compute the removal of all that `train` has learnt for the label `code`.

        No entry has that label by then, and the code may be reused afterwards.
        """
        raise NotImplementedError

    def read_entries(self, slots: Indices, /) -> tuple[Floats, Floats | None]:
        """Return copies of the keys (n, key_dim) and values (n, value_dim) in `slots` (n,)."""
        raise NotImplementedError

    def read_directions(self, slots: Indices, /) -> Floats:
        """Return a new (n, dim) array of the vectors that cues are scored against in `slots` (n,).

        Only their directions matter. Needed with `entry_scoring`. It may overlap recalls.
        """
        raise NotImplementedError

    def is_label_trained(self, code: int, /) -> bool:
        """Return whether `train` has learnt the label `code`. Needed if `store_target` is "labels".

        The code of an untrained label is reused once its last entry is removed, even within one
        `EntryBatch`, so the memory must then keep no state for it.
        """
        return True

    def get_details(self) -> dict[str, int | float | str]:
        """Return the `details` of `info()`: derived parameters, such as a default width."""
        return {}

    @abstractmethod
    def export_state(self) -> Arrays:
        """Return all state as arrays that later writes do not modify. May overlap recalls."""

    def export_shareable_state(self) -> Arrays:
        """Return `export_state` without training rows, which gives the same answers once loaded."""
        return self.export_state()

    @abstractmethod
    def load_state(self, arrays: Arrays, slots: Indices, label_count: int, /) -> None:
        """Load exported state into this new memory.

        Args:
            arrays: Untrusted output of `export_state`, which the memory may keep and modify.
            slots: The slots, in ascending order, of exactly the entries that it must hold.
            label_count: Exclusive upper bound on its label codes.

        Raises:
            CorruptData: The arrays are invalid or do not match `slots` or `label_count`.
        """
