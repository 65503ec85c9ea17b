"""Request validation that is independent of the channel. Remote clients run it before sending."""

from collections.abc import Sequence

import numpy as np

from amserve.api import limits, messages
from amserve.api.errors import InvalidArgument
from amserve.api.filters import Junction, check_metadata, parse_filter
from amserve.api.messages import Identifier, Request, ScanRequest


def build_argument_error(
    argument: str, predicate: str, *, row: int | None = None, limit: float | None = None
) -> InvalidArgument:
    """Return an error whose subject is `argument`, or its row `row`, followed by `predicate`."""
    detail = f"{argument} {predicate}" if row is None else predicate
    return InvalidArgument(detail, argument=argument, row=row, limit=limit)


def check_channel_name(name: str) -> None:
    """Raise InvalidArgument unless `name` is 1 to MAX_NAME_LENGTH printable characters."""
    if not isinstance(name, str) or not 0 < len(name) <= limits.MAX_NAME_LENGTH:
        limit = limits.MAX_NAME_LENGTH
        predicate = f"must be a string of 1 to {limit} characters, got {name!r:.40}"
        raise build_argument_error("name", predicate, limit=limit)
    if not name.isprintable():
        raise build_argument_error("name", f"must be printable, got {name!r}")


def check_size(
    row_count: int, byte_count: int, subject: str = "the request", argument: str | None = None
) -> None:
    """Raise InvalidArgument if a batch exceeds MAX_ROWS or MAX_REQUEST_BYTES.

    Args:
        row_count: Number of rows in the batch.
        byte_count: Size of the batch in bytes.
        subject: Name of the batch in the error message.
        argument: The error's `argument`, if the batch is a single argument.
    """
    if row_count > limits.MAX_ROWS:
        size, limit = f"{row_count:,} rows", limits.MAX_ROWS
    elif byte_count > limits.MAX_REQUEST_BYTES:
        size, limit = f"{byte_count:,} bytes", limits.MAX_REQUEST_BYTES
    else:
        return
    raise InvalidArgument(
        f"{subject} has {size}; the limit is {limit:,}", argument=argument, limit=limit
    )


def check_recall(request: messages.RecallRequest) -> None:
    """Raise InvalidArgument if a parameter of `request` is invalid."""
    if request.scope is not None:
        _check_identifier(request.scope, "scope")
    if not 1 <= request.k <= limits.MAX_K:
        raise _build_range_error("k", request.k, 1, limits.MAX_K)
    if request.min_score is not None and not -1 <= request.min_score <= 1:
        raise _build_range_error("min_score", request.min_score, -1, 1)
    if request.where is not None:
        parse_filter(request.where)
    if not request.max_staleness >= 0:
        predicate = f"must be a non-negative number of seconds, got {request.max_staleness}"
        raise build_argument_error("max_staleness", predicate, limit=0)


def check_request(request: Request) -> None:
    """Raise InvalidArgument if `request` is malformed or exceeds a fixed limit."""
    if type(request) is not messages.ListChannelsRequest:
        check_channel_name(request.channel)
    limit = limits.MAX_REQUEST_ID_LENGTH
    if isinstance(request, messages.MutationRequest) and len(request.request_id) > limit:
        raise build_argument_error("request_id", f"exceeds {limit} characters", limit=limit)
    _check_columns(request)
    if type(request) is messages.RecallRequest:
        check_recall(request)
        return
    if type(request) is messages.TrainRequest:
        if (weights := request.weights) is not None:
            maximum = limits.MAX_MAGNITUDE
            is_valid = (weights >= 0) & (weights <= maximum)
            _check_rows(is_valid, "weights", f"is not a number from 0 to {maximum:g}", maximum)
        return
    if (scope := getattr(request, "scope", None)) is not None:
        _check_identifier(scope, "scope")
    if isinstance(request, (messages.StoreRequest, messages.UpdateRequest)):
        if request.ttl is not None:
            _check_rows(request.ttl > 0, "ttl", "is not a positive number of seconds")
    elif isinstance(request, ScanRequest | messages.CountRequest | messages.DeleteRequest):
        _check_selection(request)
    elif isinstance(request, messages.SetAliasRequest):
        check_channel_name(request.target)
    elif isinstance(request, messages.CalibrateRequest):
        if (request.labels is None) == (request.ids is None) and request.row_count:
            raise build_argument_error("labels", "or ids is required, but not both")
        if not 0 < request.max_error < 1:
            predicate = f"must be above 0 and below 1, got {request.max_error}"
            raise build_argument_error("max_error", predicate)
    elif isinstance(request, messages.DropLabelRequest | messages.RenameLabelRequest):
        _check_identifier(request.label, "label")
        if isinstance(request, messages.RenameLabelRequest):
            _check_identifier(request.new_label, "new_label")


def check_identifiers(identifiers: Sequence[Identifier | None], name: str, optional: bool) -> int:
    """Validate ids, labels or scopes, and return the total length of the strings among them.

    Args:
        identifiers: One identifier per row.
        name: Name of the argument, for error messages.
        optional: Whether a row may be None.

    Raises:
        InvalidArgument: An identifier is missing or too long.
    """
    total_length = 0
    for row, identifier in enumerate(identifiers):
        if isinstance(identifier, str):
            total_length += len(identifier)
            if len(identifier) > (limit := limits.MAX_IDENTIFIER_LENGTH):
                raise build_argument_error(
                    name, f"is over {limit} characters", row=row, limit=limit
                )
        elif identifier is None:
            if not optional:
                raise build_argument_error(name, "is missing", row=row)
        elif identifier.bit_length() > (limit := limits.MAX_IDENTIFIER_BITS):
            raise build_argument_error(name, f"is over {limit} bits", row=row, limit=limit)
    return total_length


def _check_identifier(identifier: Identifier | None, name: str) -> None:
    try:
        check_identifiers([identifier], name, optional=False)
    except InvalidArgument as error:  # it belongs to the request, not to a row
        raise build_argument_error(name, error.detail, limit=error.limit) from None


def _check_selection(request: ScanRequest | messages.CountRequest | messages.DeleteRequest) -> None:
    if request.all_scopes and request.scope is not None:
        raise build_argument_error("all_scopes", f"cannot be combined with scope={request.scope!r}")
    tree = None if request.where is None else parse_filter(request.where)
    if isinstance(request, ScanRequest) and not 0 <= request.limit <= limits.MAX_SCAN_PAGE:
        raise _build_range_error("limit", request.limit, 0, limits.MAX_SCAN_PAGE)
    if isinstance(request, messages.DeleteRequest):
        if tree == Junction("$and", ()):
            raise build_argument_error("where", "is empty; drop_scope deletes a whole scope")
        if tree is not None and request.ids:
            raise build_argument_error("where", "cannot be combined with ids")
        if tree is None and request.all_scopes:
            raise build_argument_error("all_scopes", "needs where")


def _check_columns(request: Request) -> None:
    row_count, byte_count = request.row_count, 0
    if row_count > limits.MAX_ROWS:
        check_size(row_count, byte_count)
    for name in request.columns:
        column = getattr(request, name)
        if column is None:
            continue
        if len(column) != row_count:
            raise InvalidArgument(
                f"{name}: expected {row_count} rows, got {len(column)}", argument=name
            )
        if name == "payloads":
            byte_count += _check_payloads(column)
        elif name == "metadata":
            byte_count += check_metadata(column)
        elif isinstance(column, list):
            is_label = name == "labels" and type(request) is not messages.TrainRequest
            optional = is_label or type(request) is messages.CalibrateRequest
            byte_count += check_identifiers(column, name, optional)
        else:
            byte_count += column.nbytes
    check_size(row_count, byte_count)


def _check_payloads(payloads: Sequence[bytes | None]) -> int:
    sizes, limit = [len(payload or b"") for payload in payloads], limits.MAX_PAYLOAD_BYTES
    if max(sizes, default=0) > limit:
        _check_rows(np.array(sizes) <= limit, "payloads", f"is over {limit:,} bytes", limit)
    return sum(sizes)


def _check_rows(
    is_valid: np.typing.NDArray[np.bool_], name: str, predicate: str, limit: float | None = None
) -> None:
    if not is_valid.all():
        raise InvalidArgument(predicate, argument=name, row=int(is_valid.argmin()), limit=limit)


def _build_range_error(name: str, value: float, minimum: int, maximum: int) -> InvalidArgument:
    predicate = f"must be from {minimum} to {maximum}, got {value}"
    return build_argument_error(name, predicate, limit=minimum if value < minimum else maximum)
