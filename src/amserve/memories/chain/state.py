"""The arrays that every chain has in a snapshot."""

import numpy as np

from amserve.arrays import Arrays, Floats, Indices
from amserve.memories.base import EntryBatch
from amserve.memories.chain.options import ChainOptions
from amserve.storage.validation import STORABLE_RANGE, require_array


def export_entries(slots: Indices, scopes: Indices, keys: Floats, values: Floats) -> Arrays:
    """Return the arrays of n entries. Rows of NaN in `values`, which mean none, are zeroed."""
    has_value = np.array(~np.isnan(values).all(axis=1), np.uint8)
    values[has_value == 0] = 0
    columns = {"slot": slots.astype(np.int32), "scope": scopes.astype(np.int32)}
    return columns | {"keys": keys, "values": values, "has_value": has_value}


def load_entries(arrays: Arrays, options: ChainOptions, count: int) -> EntryBatch:
    """Return a batch that adds the `count` entries in the untrusted output of `export_entries`."""
    slots, scopes = (
        require_array(arrays, name, np.int32, (count,), (0, 2**31)).astype(np.int64)
        for name in ("slot", "scope")
    )
    keys, values = (
        require_array(arrays, name, np.float32, (count, dim), STORABLE_RANGE)
        for name, dim in (("keys", options.key_dim), ("values", options.value_dim or 0))
    )
    has_value = require_array(arrays, "has_value", np.uint8, (count,))
    values = np.where(has_value[:, None], values, np.float32(np.nan))
    return EntryBatch(slots[:0], slots, keys, values if options.value_dim else None, None, scopes)
