"""Alignment of named columns with a channel's `key_names` and `value_names`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from amserve.api.categories import (
    EncodedKeys,
    encode_keys,
    get_categorical_indices,
    may_have_categories,
)
from amserve.api.containers import as_frame, import_arrow, needs_arrow_import
from amserve.api.conversion import FLOAT32
from amserve.api.errors import InvalidArgument
from amserve.api.limits import MAX_IDENTIFIER_LENGTH


def needs_alignment(keys: Any) -> bool:
    """Return whether converting `keys` depends on the channel's options."""
    if type(keys) is np.ndarray:
        return keys.dtype is not FLOAT32 and keys.dtype.kind in "OUTV"
    return has_column_names(keys) or may_have_categories(keys)


def has_column_names(data: Any) -> bool:
    """Return whether `data` may have column names, and so needs `align_columns`."""
    if data is None:
        return False
    if type(data) is np.ndarray:
        return data.dtype.names is not None
    if isinstance(data, (float, int, np.number)):
        return False
    if isinstance(data, list | tuple):
        return bool(data) and has_column_names(data[0])
    # An Arrow stream can be read only once, so it is not inspected here.
    is_table = hasattr(type(data), "columns") or needs_arrow_import(data)
    return is_table or bool(get_column_names(data))


def align_columns(info: Mapping[str, Any], keys: Any, values: Any = None) -> tuple[Any, Any]:
    """Return `keys` and `values` with the channel's columns, in the channel's order.

    Categories in `keys` become their codes.

    Args:
        info: The result of `Channel.info`.
        keys: A data frame, a structured array, a dict, a named row or a list of such rows. Other
            input is returned unchanged.
        values: Like `keys`.

    Raises:
        InvalidArgument: A column that the channel names is missing.
    """
    options = info["options"]
    is_tabular = options["categorical"] or options["missing"] == "impute"
    needs_encoding = is_tabular and needs_alignment(keys)
    keys = _select_columns(keys, options["key_names"], "key")
    if needs_encoding:
        keys = encode_keys(keys, get_categorical_indices(options), get_column_names(keys))
    return keys, _select_columns(values, options["value_names"], "value")


def get_column_names(data: Any) -> list[str]:
    """Return the column names of a result of `align_columns`, if they are distinct strings."""
    labels: Any = ()
    if isinstance(data, EncodedKeys):
        return data.names
    if isinstance(data, list | tuple):
        return get_column_names(data[0]) if data else []
    if isinstance(data, np.ndarray | np.void):
        labels = data.dtype.names or ()
    elif isinstance(data, Mapping):
        labels = data
    elif (frame := as_frame(data, "keys")) is not None:
        labels = frame.columns
    elif getattr(data, "axes", None) and len(data) and np.ndim(next(iter(data))) == 0:
        labels = data.axes[0]  # one row of a pandas frame, as opposed to a column of vectors
    is_named = all(isinstance(x, str) and 0 < len(x) <= MAX_IDENTIFIER_LENGTH for x in labels)
    return list(labels) if is_named and len(set(labels)) == len(labels) else []


def _select_columns(data: Any, expected: list[str] | None, role: str) -> Any:
    if isinstance(data, list | tuple):
        # Without recorded names, the first row sets the order of the others.
        expected = expected or get_column_names(data)
        return [_select_columns(row, expected, role) for row in data] if expected else data
    data = import_arrow(data)
    if (frame := as_frame(data, f"{role}s")) is not None:
        data = frame.to_native()
    names = get_column_names(data) if frame is None else frame.columns
    if not expected or names == expected or not any(isinstance(name, str) for name in names):
        return data
    if missing := set(expected).difference(names):
        # A Series with one value per named row looks like one row with named columns.
        if role == "value" and len(expected) == 1 and frame is None and hasattr(data, "axes"):
            return data
        raise InvalidArgument(
            f"the channel's {role} has a column {min(missing)!r} that is missing from the frame",
            argument=f"{role}_names",
        )
    if isinstance(data, Mapping):
        return {name: data[name] for name in expected}
    return data[expected] if frame is None else frame[:, expected].to_native()
