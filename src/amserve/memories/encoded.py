"""A memory of any kind behind an encoder of its keys. `images` and `tabular` provide one each."""

from abc import abstractmethod
from collections.abc import Hashable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Protocol

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from amserve.api.errors import InvalidArgument
from amserve.api.limits import MAX_MAGNITUDE, MAX_REQUEST_BYTES
from amserve.arrays import Arrays, Floats, Indices
from amserve.kernels.rows import find_row_out_of_range
from amserve.memories.base import (
    Commit,
    EntryBatch,
    KeyConflict,
    Memory,
    Options,
    Query,
    RecallResult,
    TrainBatch,
)
from amserve.runtime.steps import slice_blocks
from amserve.storage.validation import require_array

# An object header, a digest, and their dict entries.
_KEY_OVERHEAD_BYTES = 400
# Bounds the encoded cues that a recall holds at once, to 32 MiB.
_CUE_BLOCK_FLOATS = 1 << 23


class Encoder(Protocol):
    """The sizes of an encoder, and its estimated nanoseconds per key."""

    @property
    def in_dim(self) -> int: ...
    @property
    def out_dim(self) -> int: ...
    @property
    def row_nanos(self) -> float: ...


class KeyIndex:
    """The slot of each entry, by its scope code and a `Hashable` form of its key."""

    def __init__(self) -> None:
        self.slots: dict[tuple[int, Hashable], int] = {}
        self._keys_by_slot: dict[int, tuple[int, Hashable]] = {}

    def update(self, batch: EntryBatch, keys: Iterable[Hashable]) -> None:
        """Apply `batch`, whose new entries have the `keys`."""
        for slot in batch.removed_slots.tolist():
            if self.slots.get(key := self._keys_by_slot.pop(slot)) == slot:
                del self.slots[key]
        scoped_keys = zip(batch.scopes.tolist(), keys, strict=True)
        for slot, key in zip(batch.slots.tolist(), scoped_keys, strict=True):
            self.slots[key], self._keys_by_slot[slot] = slot, key


class EncodedMemory(Memory):
    """Passes encoded keys to an inner memory, and keeps the raw keys for `get` and `scan`.

    Args:
        options: The channel's options.
        memory_type: The class of the inner memory.

    Attributes:
        raw_keys_array: The name of the raw keys in a snapshot.
        raw_key_range: The valid range of their elements, or None to admit NaN.
        zero_key_detail: The error for a key that a directional memory cannot compare.
        keys_noun: What errors call the raw keys.
    """

    raw_keys_array: ClassVar[str]
    raw_key_range: ClassVar[tuple[float, float] | None]
    zero_key_detail: ClassVar[str]
    keys_noun: ClassVar[str]

    def __init__(self, options: Options, memory_type: type[Memory]) -> None:
        self._encoder, inner_options = self.resolve_inner_options(options, memory_type)
        self._inner = memory_type(inner_options)
        self._own_bytes = self._get_own_bytes(self._encoder)
        self._key_bytes = self._get_key_bytes(self._encoder)
        self._raw_keys: dict[int, bytes] = {}  # by slot
        self._digest_index = KeyIndex()  # of the encoded keys; empty if duplicates are allowed
        for name in Memory.__annotations__:
            setattr(self, name, getattr(self._inner, name))
        stores_values = memory_type.store_target == "values"
        self.autoassociative = stores_values and self.value_dim == options.key_dim

    @classmethod
    @abstractmethod
    def create_encoder(
        cls, options: Options, memory_type: type[Memory]
    ) -> tuple[Encoder, dict[str, object]]:
        """Return the encoder, and the options that it changes for the inner memory."""

    @abstractmethod
    def _encode_keys(self, keys: Floats, argument: str, first_row: int) -> Floats:
        """Encode `keys`, (n, in_dim), which start at `first_row` of the request's `argument`."""

    @classmethod
    def resolve_inner_options(
        cls, options: Options, memory_type: type[Memory]
    ) -> tuple[Encoder, Options]:
        """Return the encoder and the options of the inner memory, or raise InvalidArgument."""
        encoder, changes = cls.create_encoder(options, memory_type)
        changes |= {"key_dim": encoder.out_dim, "key_names": None, "encoder": None}
        if memory_type.store_target == "values":  # values default to the raw keys' length
            changes["value_dim"] = options.value_dim or options.key_dim
        try:
            return encoder, msgspec.convert(msgspec.to_builtins(options) | changes, type(options))
        except msgspec.ValidationError as error:
            message = f"for encoded keys of length {encoder.out_dim}: {error}"
            raise InvalidArgument(message) from None

    @classmethod
    def estimate_total_footprint(
        cls, options: Options, memory_type: type[Memory]
    ) -> tuple[int, int]:
        """Return `estimate_footprint` for an inner memory of `memory_type`."""
        encoder, inner_options = cls.resolve_inner_options(options, memory_type)
        fixed_bytes, entry_bytes = memory_type.estimate_footprint(inner_options)
        return fixed_bytes + cls._get_own_bytes(encoder), entry_bytes + cls._get_key_bytes(encoder)

    @staticmethod
    def _get_own_bytes(encoder: Any) -> int:
        return 0

    @staticmethod
    def _get_key_bytes(encoder: Encoder) -> int:
        return 4 * encoder.in_dim + _KEY_OVERHEAD_BYTES

    @classmethod
    def estimate_footprint(cls, options: Options) -> tuple[int, int]:
        raise NotImplementedError("it depends on the kind: use memories.estimate_footprint")

    def set_scratch_directory(self, directory: Path) -> None:
        self._inner.set_scratch_directory(directory)

    def estimate_working_bytes(self, row_count: int, is_train: bool) -> int:
        encoded_bytes = 4 * row_count * self._encoder.out_dim
        return encoded_bytes + self._inner.estimate_working_bytes(row_count, is_train)

    @property
    def nbytes(self) -> int:
        return self._inner.nbytes + self._own_bytes + len(self._raw_keys) * self._key_bytes

    @property
    def default_min_score(self) -> float:
        return self._inner.default_min_score

    @property
    def max_inline_rows(self) -> int:
        return self.get_max_inline_rows(0)

    def get_max_inline_rows(self, max_staleness: float) -> int:
        inner_rows = self._inner.get_max_inline_rows(max_staleness)  # per millisecond
        return inner_rows and int(1 / (1 / inner_rows + self._encoder.row_nanos / 1e6))

    def is_label_trained(self, code: int) -> bool:
        return self._inner.is_label_trained(code)

    def get_details(self) -> dict[str, int | float | str]:
        return self._inner.get_details() | {"encoded_dim": self._encoder.out_dim}

    def recall(self, cues: Floats, query: Query) -> RecallResult:
        if getattr(query.options, "passes", 1) > 1:
            raise InvalidArgument(
                "a channel that encodes its keys takes no passes", argument="passes"
            )

        block_size = _CUE_BLOCK_FLOATS // self._encoder.out_dim
        if len(cues) <= block_size:
            return self._inner.recall(self._encode_cues(cues, 0, query.scope), query)

        def recall_block(rows: slice) -> RecallResult:
            return self._inner.recall(self._encode_cues(cues[rows], rows.start, query.scope), query)

        return RecallResult.compute_in_blocks(recall_block, len(cues), block_size)

    def _encode_cues(self, cues: Floats, first_row: int, scope: int) -> Floats:
        keys = self._encode_keys(cues, "cues", first_row)
        self._check_directions(keys, "cues", first_row)
        return keys

    def stage_entries(self, batch: EntryBatch, replay: bool) -> Commit:
        keys, removed_slots = self._encode_checked(batch.keys), batch.removed_slots.tolist()
        digests = None if self.allows_duplicate_keys else _hash_keys(keys)
        if digests and not replay:
            self._check_duplicate_keys(batch, digests)
        commit_inner = self._inner.stage_entries(replace(batch, keys=keys), replay)
        raw_keys = _index_by_slot(batch.slots, batch.keys)

        def commit() -> None:
            commit_inner()
            for slot in removed_slots:
                del self._raw_keys[slot]
            self._raw_keys |= raw_keys
            if digests is not None:
                self._digest_index.update(batch, digests)

        return commit

    def stage_train(self, batch: TrainBatch, replay: bool) -> Commit:
        keys = self._encode_checked(batch.keys)
        batch = TrainBatch(keys, batch.values, batch.labels, batch.weights)
        return self._inner.stage_train(batch, replay)

    def stage_drop_label(self, code: int) -> Commit:
        return self._inner.stage_drop_label(code)

    def read_entries(self, slots: Indices) -> tuple[Floats, Floats | None]:
        return self._stack_raw_keys(slots.tolist()), self._inner.read_entries(slots)[1]

    def read_directions(self, slots: Indices) -> Floats:
        return self._inner.read_directions(slots)

    def export_state(self) -> Arrays:
        return self._inner.export_state() | self._export_own_state(shareable=False)

    def export_shareable_state(self) -> Arrays:
        return self._inner.export_shareable_state() | self._export_own_state(shareable=True)

    def _export_own_state(self, shareable: bool) -> Arrays:
        return {self.raw_keys_array: self._stack_raw_keys(sorted(self._raw_keys))}

    def load_state(self, arrays: Arrays, slots: Indices, label_count: int) -> None:
        name, shape = self.raw_keys_array, (len(slots), self._encoder.in_dim)
        raw_keys = require_array(arrays, name, np.float32, shape, self.raw_key_range)
        own_names = self._export_own_state(shareable=False).keys()
        inner_arrays = {name: array for name, array in arrays.items() if name not in own_names}
        self._inner.load_state(inner_arrays, slots, label_count)
        scopes = np.zeros(len(slots), np.int64)
        if self.supports_scopes:
            scopes[:] = arrays["scope"][arrays["slot"].argsort()]
        entries = EntryBatch(slots[:0], slots, raw_keys, None, None, scopes)
        self._load_own_state(arrays, entries)
        self._raw_keys = _index_by_slot(slots, raw_keys)
        if not self.allows_duplicate_keys:
            blocks = slice_blocks(len(slots), _CUE_BLOCK_FLOATS // self._encoder.out_dim)
            digests = (_hash_keys(self._inner.read_entries(slots[rows])[0]) for rows in blocks)
            self._digest_index.update(entries, chain.from_iterable(digests))

    def _load_own_state(self, arrays: Arrays, entries: EntryBatch) -> None:
        """Load what a subclass adds to `_export_own_state`. `entries` has the raw keys."""

    def _encode_checked(self, raw_keys: Floats) -> Floats:
        self._check_row_count(len(raw_keys))
        keys = self._encode_keys(raw_keys, "keys", 0)
        self._check_directions(keys, "keys", 0)
        return keys

    def _check_row_count(self, row_count: int) -> None:
        if row_count > (limit := MAX_REQUEST_BYTES // (4 * self._encoder.out_dim)):
            raise InvalidArgument(
                f"this channel encodes at most {limit:,} {self.keys_noun} in one write, "
                f"got {row_count:,}",
                argument="keys",
                limit=limit,
            )

    def _check_directions(self, keys: Floats, argument: str, first_row: int) -> None:
        if self._inner.directional:
            row = find_row_out_of_range(keys, 1 / MAX_MAGNITUDE, np.inf)
            if row >= 0:
                raise InvalidArgument(self.zero_key_detail, argument=argument, row=first_row + row)

    def _check_duplicate_keys(self, batch: EntryBatch, digests: list[int]) -> None:
        """Reject equal encodings, as of images that differ in brightness: the engine sees none."""
        removed_slots, new_slots = set(batch.removed_slots.tolist()), dict[Hashable, int]()
        scoped_digests = zip(batch.scopes.tolist(), digests, strict=True)
        for slot, key in zip(batch.slots.tolist(), scoped_digests, strict=True):
            other_slot = self._digest_index.slots.get(key)
            if other_slot is None or other_slot in removed_slots:
                other_slot = new_slots.setdefault(key, slot)
            if other_slot != slot:
                raise KeyConflict(slot, other_slot)

    def _stack_raw_keys(self, slots: list[int]) -> Floats:
        cells = bytearray().join(self._raw_keys[slot] for slot in slots)
        return np.frombuffer(cells, np.float32).reshape(-1, self._encoder.in_dim)


def _hash_keys(keys: Floats) -> list[int]:
    return [xxhash.xxh3_64_intdigest(key.data) for key in keys]


def _index_by_slot(slots: Indices, keys: Floats) -> dict[int, bytes]:
    return {slot: key.tobytes() for slot, key in zip(slots.tolist(), keys, strict=True)}
