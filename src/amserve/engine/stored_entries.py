"""The entry table as a snapshot stores it. Large tables are validated and loaded as arrays."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from amserve.api import limits
from amserve.api.errors import CorruptData
from amserve.api.messages import Identifier
from amserve.api.validation import check_identifiers
from amserve.arrays import Arrays, Doubles, Indices
from amserve.storage.payloads import unpack_payloads
from amserve.storage.validation import require_array

ENTRIES_PREFIX = "entries."
MAX_SLOTS = (1 << 31) - 1
_SIZE_FUNCTIONS: dict[type, Callable[[Any], int]] = {str: len, int: abs}


class StoredEntries(NamedTuple):
    """The fields of `EntryRows`, oldest entry first. `metadata` is None if no entry has any."""

    slots: Indices
    ids: list[Identifier]
    labels: list[Identifier | None]
    payloads: list[bytes | None]
    scope_codes: Indices
    expires: Doubles
    key_digests: Indices
    created: Doubles
    metadata: list[str | None] | None

    @property
    def free_slot_count(self) -> int:
        """The number of free slots below the highest slot or scope code in use."""
        highest_index = max(self.slots.max(initial=-1), self.scope_codes.max(initial=-1))
        return int(highest_index) + 1 - len(self.slots)

    def check_memory_arrays(self, memory_arrays: Arrays) -> None:
        """Raise CorruptData unless a memory's `slot` and `scope` describe these entries."""
        slots = require_array(memory_arrays, "slot", np.int32, self.slots.shape)
        codes = require_array(memory_arrays, "scope", np.int32, self.slots.shape)
        memory_order, entry_order = slots.argsort(kind="stable"), self.slots.argsort(kind="stable")
        if not np.array_equal(slots[memory_order], self.slots[entry_order]):
            raise CorruptData("the snapshot's memory.slot does not match its entries.slots")
        if not np.array_equal(codes[memory_order], self.scope_codes[entry_order]):
            raise CorruptData("the snapshot's memory.scope does not match its entries.scopes")


def check_stored_identifiers(items: Sequence[Any], name: str) -> None:
    """Like `check_identifiers`, but visit only the largest string and integer in Python code."""
    types = set(map(type, items))
    for item_type, get_size in _SIZE_FUNCTIONS.items():
        if item_type in types:
            same = items if len(types) == 1 else [item for item in items if type(item) is item_type]
            largest: Any = max(same, key=get_size)
            check_identifiers([largest], name, optional=False)


def read_stored_entries(
    arrays: Arrays,
    ids: list[Identifier],
    labels: list[Identifier | None],
    metadata: list[str | None] | None,
    used_codes: list[int],
) -> StoredEntries:
    """Return the entries in a snapshot's untrusted `arrays` and document, or raise CorruptData.

    Args:
        arrays: All the arrays of the snapshot.
        ids: The id of each entry.
        labels: The label of each entry.
        metadata: The metadata of each entry, or None.
        used_codes: The code of each scope.
    """
    shape = (len(ids),)
    slots, scope_codes, digests = (
        require_array(arrays, ENTRIES_PREFIX + name, np.int64, shape, None)
        for name in ("slots", "scopes", "digests")
    )
    expires = require_array(arrays, ENTRIES_PREFIX + "expires", np.float64, shape, None)
    created = np.full(shape, np.nan)  # format 1 has no creation times
    if (name := ENTRIES_PREFIX + "created") in arrays:
        created = require_array(arrays, name, np.float64, shape, None)
    payloads = unpack_payloads(arrays, ENTRIES_PREFIX)
    names = ids if len(used_codes) < 2 else zip(scope_codes.tolist(), ids, strict=False)
    if not (
        len(labels) == len(payloads) == len(metadata or ids) == len(ids)
        and np.diff(np.sort(slots)).all()
        and 0 <= slots.min(initial=0) <= slots.max(initial=0) < MAX_SLOTS
        and not np.isnan(expires).any()
        and not np.isinf(created).any()
        and sorted(used_codes) == np.unique(scope_codes).tolist()
        and max(map(len, filter(None, payloads)), default=0) <= limits.MAX_PAYLOAD_BYTES
        and len(set(names)) == len(ids)
    ):
        raise CorruptData("the snapshot's entries are inconsistent")
    return StoredEntries(
        slots, ids, labels, payloads, scope_codes, expires, digests, created, metadata or None
    )
