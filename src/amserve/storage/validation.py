"""Validation of the arrays in a snapshot or a log record."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from amserve.api.errors import CorruptData
from amserve.api.limits import MAX_MAGNITUDE
from amserve.arrays import Arrays
from amserve.storage.chunked import iter_chunks

_FINITE_RANGE = (-sys.float_info.max, sys.float_info.max)
# The range of each component of a key or a value.
STORABLE_RANGE = (-MAX_MAGNITUDE, MAX_MAGNITUDE)


def require_array(
    arrays: Arrays,
    name: str,
    dtype: DTypeLike,
    shape: tuple[int | None, ...],
    within: tuple[float, float] | None = _FINITE_RANGE,
) -> NDArray[Any]:
    """Validate one untrusted array and return it aligned and C-contiguous.

    Args:
        arrays: The arrays of a snapshot or log record, by name.
        name: The array to return.
        dtype: Its required type.
        shape: Its required shape. None matches any length.
        within: Inclusive bounds of its elements. Only None admits NaN and infinity.

    Raises:
        CorruptData: The array is missing or violates a requirement.
    """
    array = np.require(_check_layout(arrays, name, dtype, shape), requirements=("C", "A"))
    return _check_range(array, name, within)


def iter_array_chunks(
    arrays: Arrays,
    name: str,
    dtype: DTypeLike,
    shape: tuple[int | None, ...],
    within: tuple[float, float] | None = _FINITE_RANGE,
) -> Iterator[NDArray[Any]]:
    """Like `require_array`, but yield consecutive rows without materializing a `ChunkedArray`."""
    chunks = iter_chunks(_check_layout(arrays, name, dtype, shape))
    return (
        _check_range(np.require(chunk, requirements=("C", "A")), name, within) for chunk in chunks
    )


def _check_layout(
    arrays: Arrays, name: str, dtype: DTypeLike, shape: tuple[int | None, ...]
) -> NDArray[Any]:
    array = arrays.get(name)
    if (
        array is None
        or array.dtype != dtype
        or array.ndim != len(shape)
        or any(size not in (None, actual) for size, actual in zip(shape, array.shape, strict=True))
    ):
        raise CorruptData(f"array {name!r} is missing or not {np.dtype(dtype)} of shape {shape}")
    return array


def _check_range(
    array: NDArray[Any], name: str, within: tuple[float, float] | None
) -> NDArray[Any]:
    if within and array.size:
        low, high = within
        if not low <= array.min().item() <= array.max().item() <= high:
            raise CorruptData(f"array {name!r} has an element outside [{low:g}, {high:g}]")
    return array
