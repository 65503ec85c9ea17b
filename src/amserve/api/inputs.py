"""Conversion of the public API's arguments to requests.

The `build_*_request` functions take the parameters of the `Channel` or `Database` method of the
same verb, which documents them. Those that take vectors also return `is_single`: whether the
caller passed one vector rather than a batch.
"""

import operator
from collections.abc import Iterable, Mapping
from datetime import timedelta
from numbers import Integral, Number
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import ArrayLike, NDArray

from amserve.api import messages
from amserve.api.containers import as_list, as_numbers, is_missing, needs_arrow_import
from amserve.api.conversion import (
    FLOAT32,
    Buffer,
    as_floats,
    check_integers_preserved,
    check_rows_distinguishable,
)
from amserve.api.errors import InvalidArgument
from amserve.api.filters import encode_filter, encode_metadata
from amserve.api.frames import get_column_names, has_column_names
from amserve.api.limits import MAX_ROWS
from amserve.api.messages import Identifier, StoreRequest, TrainRequest
from amserve.api.scalars import MAX_EXACT_FLOAT, to_flag, to_float, to_number
from amserve.api.validation import build_argument_error, check_channel_name, check_size
from amserve.arrays import Floats

type Identifiers = Identifier | np.integer[Any] | Iterable[Any]
type Payloads = Buffer | Iterable[Buffer | None]
type TrainArguments = Mapping[str, Any] | tuple[Any, ...]
type Durations = ArrayLike | timedelta
type Where = Mapping[str, Any]

_SCALAR_TYPES = (str, int, bytes, bytearray, memoryview, np.generic)
_TRAIN_PARAMETERS = ("keys", "values", "labels", "weights")


def is_scalar(data: object) -> bool:
    """Return whether `data` is one id, label or payload rather than a sequence of them."""
    if isinstance(data, _SCALAR_TYPES) or getattr(data, "ndim", None) == 0:
        return True
    return not (isinstance(data, Iterable) or hasattr(data, "columns") or needs_arrow_import(data))


def to_identifiers(data: Any, name: str) -> list[Any]:
    """Return the ids or labels in the argument `name` as a list of `str`, `int` and None."""
    if type(data) is int or (type(data) is str and data.isascii()):
        return [data]
    items = _to_list(data, name)
    item_types = set(map(type, items))
    if item_types == {int}:
        return items
    try:
        if item_types == {str}:
            "".join(items).encode()
            return items
    except UnicodeError:
        pass  # the loop below reports the row
    return [to_identifier(item, name, row) for row, item in enumerate(items)]


def to_identifier(item: Any, name: str, row: int | None = None) -> Identifier | None:
    """Return `item` as a `str`, an `int` or None. Errors name the argument `name` and `row`.

    A UUID becomes its text, an integral number an `int`, and a missing value None.
    """
    if type(item) not in (str, int) and is_scalar(item):
        item = as_list(item, name)
    try:
        if isinstance(item, str | UUID):
            return (item if isinstance(item, str) else str(item)).encode().decode()
        if is_missing(item):
            return None
        if not isinstance(item, Number) or isinstance(item, Integral):
            return int(operator.index(item))
        if item % 1 == 0 and abs(item) < MAX_EXACT_FLOAT:  # type: ignore[operator, arg-type]
            return int(item)  # type: ignore[call-overload, no-any-return]
        predicate = f"must be a string or an integer, got {type(item).__name__} {item}"
    except UnicodeError:
        predicate = "is not valid Unicode"
    except TypeError, ArithmeticError:
        predicate = f"must be a string or an integer, got {type(item).__name__}"
    raise build_argument_error(name, predicate, row=row)


def to_scope(scope: Any) -> Identifier | None:
    """Return the argument `scope` as a `str`, an `int` or None."""
    if scope is None:
        return None
    if (identifier := to_identifier(scope, "scope")) is None:
        raise build_argument_error("scope", f"is missing ({scope}); the default scope is None")
    return identifier


def to_filter(where: Any) -> str | None:
    """Return the argument `where` as JSON text, or None."""
    return None if where is None else encode_filter(where)


def build_store_request(
    channel: str,
    keys: ArrayLike,
    values: ArrayLike | None,
    labels: Identifiers | None,
    payloads: Payloads | None,
    ids: Identifiers | None,
    ttl: Durations | None,
    scope: Identifier | None,
    metadata: Any,
    unknown: dict[str, Any],
) -> tuple[StoreRequest, bool]:
    """Return the request for `Channel.store`, and `is_single`."""
    _reject_unknown_keywords(unknown, "store")
    batch, is_single = _to_batch(keys, "keys", is_stored=True)
    request = StoreRequest(channel, batch, _to_values(values, is_single, is_stored=True))
    request.scope = to_scope(scope)
    _set_column_names(request, keys, values, is_single)
    if ids is not None:
        request.ids = to_identifiers(ids, "ids")
    _set_entry_fields(request, labels, payloads, metadata, ttl)
    return request, is_single


def build_update_request(
    channel: str,
    ids: Identifiers,
    labels: Identifiers | None,
    payloads: Payloads | None,
    metadata: Any,
    ttl: Durations | None,
    scope: Identifier | None,
) -> messages.UpdateRequest:
    """Return the request for `Channel.update`."""
    if labels is None and payloads is None and metadata is None and ttl is None:
        raise InvalidArgument("update needs labels, payloads, metadata or ttl")
    request = messages.UpdateRequest(channel, to_identifiers(ids, "ids"), scope=to_scope(scope))
    _set_entry_fields(request, labels, payloads, metadata, ttl)
    return request


def build_delete_request(
    channel: str, ids: Identifiers | None, scope: Identifier | None, where: Any, all_scopes: bool
) -> messages.DeleteRequest:
    """Return the request for `Channel.delete`."""
    if (ids is None) == (where is None):
        raise build_argument_error("ids", "or where is required, but not both")
    id_list = [] if ids is None else to_identifiers(ids, "ids")
    return messages.DeleteRequest(
        channel, id_list, to_scope(scope), to_filter(where), to_flag(all_scopes, "all_scopes")
    )


def build_calibrate_request(
    channel: str,
    cues: ArrayLike,
    labels: Identifiers | None,
    ids: Identifiers | None,
    max_error: float,
    scope: Identifier | None,
) -> messages.CalibrateRequest:
    """Return the request for `Channel.calibrate`."""
    return messages.CalibrateRequest(
        channel,
        _to_batch(cues, "cues")[0],
        None if labels is None else to_identifiers(labels, "labels"),
        None if ids is None else to_identifiers(ids, "ids"),
        to_float(max_error, "max_error"),
        to_scope(scope),
    )


def build_configure_request(
    channel: str, options: dict[str, Any], scope: Identifier | None
) -> messages.ConfigureRequest:
    """Return the request for `Channel.configure`."""
    options = {option: _to_json_value(value, option) for option, value in options.items()}
    return messages.ConfigureRequest(channel, options, to_scope(scope))


def build_train_request(
    channel: str,
    keys: ArrayLike,
    values: ArrayLike | None,
    labels: Identifiers | None,
    weights: ArrayLike | None,
    errors: bool,
    unknown: dict[str, Any],
) -> tuple[TrainRequest, bool]:
    """Return the request for `Channel.train`, and `is_single`."""
    _reject_unknown_keywords(unknown, "train")
    batch, is_single = _to_batch(keys, "keys")
    request = TrainRequest(channel, batch, _to_values(values, is_single), errors=bool(errors))
    _set_column_names(request, keys, values, is_single)
    if labels is not None:
        request.labels = to_identifiers(labels, "labels")
    if weights is not None:
        request.weights = as_floats(_broadcast_to_rows(weights, len(batch), "weights"), "weights")
    return request, is_single


def to_train_keywords(batch: TrainArguments, errors: bool) -> dict[str, Any]:
    """Return one item of `Channel.train_stream` as the keywords of `Channel.train`."""
    if isinstance(batch, tuple) and len(batch) <= len(_TRAIN_PARAMETERS):
        batch = dict(zip(_TRAIN_PARAMETERS, batch, strict=False))
    if not isinstance(batch, Mapping) or "keys" not in batch:
        predicate = f"must yield a dict or a tuple of {', '.join(_TRAIN_PARAMETERS)}"
        raise build_argument_error("batches", predicate)
    return {"errors": errors, **batch}


def build_recall_request(
    channel: str,
    cues: ArrayLike,
    k: int | None,
    min_score: float | None,
    scope: Identifier | None,
    where: Any,
    max_staleness: float | None,
    options: dict[str, Any],
) -> tuple[messages.RecallRequest, bool]:
    """Return the request for `Channel.recall`, and `is_single`."""
    batch, is_single = _to_batch(cues, "cues")
    request = messages.RecallRequest(channel, batch)
    if k is not None:
        if type(k) is not int and not isinstance(k, np.integer):
            raise build_argument_error("k", f"must be an integer, got {k!r}")
        request.k = int(k)
    if min_score is not None:
        request.min_score = to_float(min_score, "min_score")
    if scope is not None:
        request.scope = to_scope(scope)
    if where is not None and (text := encode_filter(where)) != "{}":
        request.where = text
    if max_staleness is not None:
        request.max_staleness = to_float(max_staleness, "max_staleness")
    if options:
        request.options = numbers = {}
        for name, value in options.items():
            if type(value) is dict:
                raise InvalidArgument(f"recall has no option {name!r}; use where", argument=name)
            if value is not None:
                numbers[name] = to_number(value, name)
    return request, is_single


def build_create_request(
    name: str, kind: str | None, preset: str | None, exist_ok: bool, options: dict[str, Any]
) -> messages.CreateRequest:
    """Return the request for `Database.create`."""
    check_channel_name(name)
    for argument, value in (("kind", kind), ("preset", preset)):
        if value is not None and not (isinstance(value, str) and value.isprintable() and value):
            raise build_argument_error(argument, f"must be a name, got {value!r}")
    options = {option: _to_json_value(value, option) for option, value in options.items()}
    return messages.CreateRequest(name, kind, preset, options, bool(exist_ok))


def _reject_unknown_keywords(keywords: dict[str, Any], verb: str) -> None:
    for name in keywords:
        raise InvalidArgument(f"{verb} has no option {name!r}", argument=name)


def _set_entry_fields(
    request: StoreRequest | messages.UpdateRequest,
    labels: Identifiers | None,
    payloads: Payloads | None,
    metadata: Any,
    ttl: Durations | None,
) -> None:
    if labels is not None:
        request.labels = to_identifiers(labels, "labels")
    if payloads is not None:
        request.payloads = _to_payloads(payloads)
    if metadata is not None:
        request.metadata = encode_metadata(metadata, request.row_count)
    if ttl is not None:
        ttl = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
        request.ttl = _broadcast_to_rows(ttl, request.row_count, "ttl").astype(np.float64)


def _set_column_names(
    request: StoreRequest | TrainRequest, keys: Any, values: Any, is_single: bool
) -> None:
    """Attach the names of named columns, so that a channel without names records them."""
    if has_column_names(keys) and len(names := get_column_names(keys)) == request.keys.shape[1]:
        request.key_names = names or None
    # With a batch of keys, the labels of a one-dimensional Series name rows and not columns.
    if has_column_names(values) and (is_single or getattr(values, "ndim", 2) > 1):
        names = get_column_names(values)
        if request.values is not None and len(names) == request.values.shape[1]:
            request.value_names = names or None


def _to_batch(data: Any, name: str, is_stored: bool = False) -> tuple[Floats, bool]:
    """Return `data` with shape (rows, dim), and whether it was a single vector.

    If it `is_stored`, it is rejected where rounding to float32 would lose data.
    """
    if type(data) is np.ndarray and data.dtype is FLOAT32:
        if 0 < data.size <= MAX_ROWS and data.flags.carray:
            if (ndim := data.ndim) == 1:
                return data[None], True
            if ndim == 2:
                return data, False
        is_stored = False  # nothing is rounded
    else:
        data = as_numbers(data, name)
    # A broadcast or a memory map may be far larger than memory, so check before converting.
    if data.size > MAX_ROWS:
        check_size(len(data) if data.ndim > 1 else 1, 4 * data.size, name, argument=name)
    array = as_floats(data, name)
    if is_single := array.ndim == 1 and len(array) > 0:
        array = array[None]
    elif array.ndim == 1:
        array = array.reshape(0, 0)
    elif array.ndim != 2:
        predicate = f"must be one vector or a batch of shape (rows, dim), got shape {array.shape}"
        raise build_argument_error(name, predicate)
    elif len(array) and not array.size:  # on the wire, such rows would vanish
        raise build_argument_error(name, "has rows of 0 elements")
    if is_stored and not np.can_cast(data.dtype, array.dtype):
        original = data.reshape(array.shape)
        if name == "keys" and len(array) > 1:
            check_rows_distinguishable(original, array, name)
        check_integers_preserved(original, array, name)
    return array, is_single


def _to_list(data: Any, name: str) -> list[Any]:
    if type(data) is list:
        return data.copy()
    if type(data) not in (str, int, bytes) and not isinstance(data, memoryview):
        data = as_list(data, name)
    if is_scalar(data):
        return [data]
    if isinstance(data, Mapping):
        raise build_argument_error(name, f"must be a sequence, got {type(data).__name__}")
    return list(data)


def _to_payloads(data: Payloads) -> list[bytes | None]:
    payloads = _to_list(data, "payloads")
    for row, payload in enumerate(payloads):
        if payload is not None and type(payload) is not bytes:
            if not isinstance(payload, bytes | bytearray | memoryview):
                payload = as_list(payload, "payloads")
            if isinstance(payload, bytes | bytearray | memoryview):
                payloads[row] = bytes(payload)
            elif is_missing(payload):
                payloads[row] = None
            else:
                predicate = f"must be bytes, got {type(payloads[row]).__name__}"
                raise build_argument_error("payloads", predicate, row=row)
    return payloads


def _to_values(data: Any, is_single_key: bool, is_stored: bool = False) -> Floats | None:
    """Return shape (rows, value_dim). With a batch of keys, 1-D `data` is one value per row."""
    if data is None:
        return None
    data = as_numbers(data, "values")
    if data.ndim == 0 or (data.ndim == 1 and not is_single_key):
        data = data.reshape(-1, 1)
    return _to_batch(data, "values", is_stored)[0]


def _broadcast_to_rows(data: Any, row_count: int, name: str) -> NDArray[Any]:
    array = as_numbers(data, name)
    if array.shape[1:] not in ((), (1,)):
        predicate = f"must be a number, or one per row, got shape {array.shape}"
        raise build_argument_error(name, predicate)
    return array.ravel() if array.ndim else np.full(row_count, array)


def _to_json_value(value: Any, name: str) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray) else as_list(value, name)
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item, name) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item, name) for item in value]
    if value is None or isinstance(value, bool):
        return value
    return to_identifier(value, name) if isinstance(value, str) else to_number(value, name)
