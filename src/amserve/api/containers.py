"""Conversion of other libraries' containers to NumPy arrays and lists.

It goes through the array interface, DLPack, the Arrow C interface and narwhals, so it imports no
data frame or tensor library that the caller has not loaded.
"""

import sys
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from amserve.api.errors import InvalidArgument
from amserve.api.limits import MAX_REQUEST_BYTES

if TYPE_CHECKING:
    import narwhals

_CONVERSION_ERRORS = (TypeError, ValueError, OverflowError, RuntimeError, BufferError)
_TEXT_HINTS = {
    "keys": "; embed sentences first, and name categories in the channel's categorical option",
    "values": "; pass classes as labels=",
}
_TEXT_TYPES = (str, bytes)
# Their missing value differs from itself. pandas's NaT is a datetime.
_NAN_TYPES = (float, np.floating, datetime, np.datetime64)


def as_frame(data: Any, name: str) -> narwhals.DataFrame[Any] | None:
    """Return the argument `name` as a narwhals frame, or None if `data` is not a data frame."""
    if not hasattr(type(data), "columns"):
        return None
    import narwhals

    try:
        frame = narwhals.from_native(data, pass_through=True)
    except narwhals.exceptions.NarwhalsError as error:  # such as duplicate column names
        raise InvalidArgument(f"{name}: {error}", argument=name) from None
    if isinstance(frame, narwhals.LazyFrame):
        return frame.collect()
    return frame if isinstance(frame, narwhals.DataFrame) else None


def needs_arrow_import(data: Any) -> bool:
    """Return whether `data` can be read faithfully only through the Arrow C interface."""
    if hasattr(data, "__arrow_c_array__") and hasattr(type(data), "field"):
        return True  # a record batch or a struct array, whose array interface drops the names
    is_arrow = hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__")
    return is_arrow and not hasattr(data, "__array__")


def import_arrow(data: Any) -> Any:
    """Return `data` as a pyarrow table or array if it needs that, and otherwise unchanged."""
    if not needs_arrow_import(data):
        return data
    import pyarrow

    is_stream = not hasattr(data, "__arrow_c_array__")
    array = pyarrow.chunked_array(data if is_stream else [pyarrow.array(data)])
    is_table = pyarrow.types.is_struct(array.type)
    return pyarrow.Table.from_struct_array(array) if is_table else array


def as_numbers(data: Any, name: str) -> NDArray[Any]:
    """Return `data` as a boolean, integer or floating-point array, in its own precision.

    Args:
        data: An array, tensor, sparse matrix, data frame, column of vectors or nested sequence.
        name: Name of the argument, for error messages.

    Raises:
        InvalidArgument: `data` is ragged, has missing values or is not numeric.
    """
    if type(data) is np.ndarray and data.dtype.kind in "biuf":
        return data
    try:
        return _convert_numbers(data, name)
    except InvalidArgument:
        raise
    except _CONVERSION_ERRORS as error:
        hint = _TEXT_HINTS.get(name, "") if "text" in str(error) else ""
        message = f"{name} must be an array of real numbers: {error}{hint}"
        raise InvalidArgument(message, argument=name) from None


def as_list(data: Any, name: str) -> Any:
    """Return a column as a list of Python objects, or a scalar as a Python object.

    Anything that is not an array, a tensor or a data frame is returned unchanged.
    """
    data = import_arrow(data)
    if (frame := as_frame(data, name)) is not None:
        if len(frame.columns) != 1:
            message = f"{name} must have one column, got {len(frame.columns)}"
            raise InvalidArgument(message, argument=name)
        return frame[:, 0].to_list()
    if getattr(data, "shape", ())[1:] == (1,):
        return [row[0] for row in _densify(data, name).tolist()]
    for method in ("tolist", "to_list", "to_pylist", "as_py"):
        if hasattr(data, method):
            return getattr(data, method)()
    return data


def is_missing(item: Any) -> bool:
    """Return whether `item` is None, NaN, NaT or pandas's NA."""
    if isinstance(item, _NAN_TYPES):
        return bool(item != item)
    return item is None or item is getattr(sys.modules.get("pandas"), "NA", None)


def _convert_numbers(data: Any, name: str) -> NDArray[Any]:
    if type(data) not in (np.ndarray, list, tuple, float, int):
        data = import_arrow(data)
        if (frame := as_frame(data, name)) is not None:
            return _convert_frame(frame, name)
        if isinstance(data, Mapping):
            return _stack_columns(data, name)
        data = _unwrap(data, name)
    try:
        array = np.asarray(data)
    except _CONVERSION_ERRORS:
        if not isinstance(data, list | tuple):
            raise
        return _stack_rows(data, name)  # finds the row at fault, or converts tensors one by one
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.names:
        return _stack_columns({field: array[field] for field in array.dtype.names}, name)
    if array.dtype.kind != "O":
        raise TypeError(f"got {'text' if array.dtype.kind in 'SUT' else array.dtype.name} values")
    item_types = set(map(type, array.flat))
    if any(issubclass(item_type, _TEXT_TYPES) for item_type in item_types):
        raise TypeError("got text values")
    if array.ndim == 1 and any(hasattr(item_type, "__len__") for item_type in item_types):
        return _stack_rows(array.tolist(), name)
    return np.where(np.vectorize(is_missing, [bool])(array), np.nan, array).astype(np.float64)


def _unwrap(data: Any, name: str) -> Any:
    """Return something that `np.asarray` converts correctly."""
    if hasattr(data, "recordmask") and np.ma.is_masked(data):  # np.ma is slow to import
        raise TypeError("some values are masked")
    if (torch := sys.modules.get("torch")) and isinstance(data, torch.Tensor):
        if data.is_floating_point() and data.itemsize < 4:  # NumPy has no bfloat16 or float8
            data = data.float()
        return _densify(data, name).numpy(force=True)
    if hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
        return np.from_dlpack(data, device="cpu")
    if hasattr(data, "as_py"):
        return data.as_py()
    return list(data) if isinstance(data, Iterator) else _densify(data, name)


def _densify(data: Any, name: str) -> Any:
    """Return a SciPy or PyTorch sparse array in dense form, and anything else unchanged."""
    to_dense = getattr(type(data), "toarray", None) or getattr(type(data), "to_dense", None)
    if to_dense is None:
        return data
    if (size := 4 * np.prod(data.shape, dtype=float)) > MAX_REQUEST_BYTES:
        message = f"{name} takes {size:,.0f} bytes when dense; the limit is {MAX_REQUEST_BYTES:,}"
        raise InvalidArgument(message, argument=name, limit=MAX_REQUEST_BYTES)
    return to_dense(data)


def _stack_rows(rows: list[Any] | tuple[Any, ...], name: str) -> NDArray[Any]:
    arrays = []
    for index, row in enumerate(rows):
        if is_missing(row):
            raise InvalidArgument("is missing", argument=name, row=index)
        try:
            array = _convert_numbers(row, name)
        except _CONVERSION_ERRORS as error:
            detail = f"is not a vector of real numbers: {error}"
            raise InvalidArgument(detail, argument=name, row=index) from None
        # A sparse matrix or a frame represents one row with shape (1, dim).
        arrays.append(array[0] if array.ndim == 2 and len(array) == 1 else array)
        if arrays[-1].shape != arrays[0].shape:
            detail = f"has {array.size} elements, but the first row has {arrays[0].size}"
            raise InvalidArgument(detail, argument=name, row=index)
    return np.array(arrays)


def _convert_frame(frame: narwhals.DataFrame[Any], name: str) -> NDArray[Any]:
    if all(dtype.is_numeric() for dtype in frame.schema.values()):
        array: NDArray[Any] = frame.to_numpy()
        if array.dtype.kind in "iuf" and not np.isnan(array).any():
            return array
    return _stack_columns(
        {column.name: column.to_native() for column in frame.iter_columns()}, name
    )


def _stack_columns(columns: Mapping[Any, Any], name: str) -> NDArray[Any]:
    """Join scalars into one vector, or columns of numbers or vectors into a matrix."""
    arrays = []
    for column, data in columns.items():
        try:
            arrays.append(array := _convert_numbers(data, name))
            if len(missing := np.argwhere(np.isnan(np.atleast_1d(array)))):
                raise InvalidArgument("is missing (NaN)", row=missing[0, 0])
        except _CONVERSION_ERRORS as error:
            if not isinstance(error, InvalidArgument) or error.row is None:
                raise TypeError(f"column {column!r}: {error}") from None
            detail = f"{error.detail} in column {column!r}"
            raise InvalidArgument(detail, argument=name, row=error.row) from None
    return np.column_stack(arrays) if any(array.ndim for array in arrays) else np.array(arrays)
