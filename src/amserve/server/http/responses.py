"""Serialization of HTTP response heads, Connect frames and errors."""

from http import HTTPStatus
from typing import ClassVar

import msgspec

from amserve.api.errors import AmserveError
from amserve.transport.connect_protocol import END_STREAM_FLAG, FRAME_PREFIX, encode_error_object

# The Connect specification's HTTP status for each gRPC status that the server uses.
_HTTP_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ALREADY_EXISTS": 409,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
    "DATA_LOSS": 500,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_REQUIRED_HEADERS = {401: "WWW-Authenticate: Bearer\r\n", 405: "Allow: POST\r\n"}


class Unimplemented(AmserveError):
    """The server has no such method or content encoding."""

    reason: ClassVar[str] = "INVALID_ARGUMENT"
    status: ClassVar[str] = "UNIMPLEMENTED"


def format_head(status: int, content_type: str) -> bytes:
    """Return a status line and headers, without the framing headers and the final blank line."""
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
        f"Content-Type: {content_type}\r\n{_REQUIRED_HEADERS.get(status, '')}"
    ).encode()


def encode_error_response(error: AmserveError, status: int | None = None) -> tuple[bytes, bytes]:
    """Return the head and the body for `error`. `status` overrides the status of its code."""
    head = format_head(status or _HTTP_STATUSES[error.status], "application/json")
    return head, msgspec.json.encode(encode_error_object(error)) + b"\n"


def encode_end_frame(error: AmserveError | None) -> bytes:
    """Return the last frame of a streaming response, which has `error` if the call failed."""
    data = msgspec.json.encode({"error": encode_error_object(error)} if error else {})
    return FRAME_PREFIX.pack(END_STREAM_FLAG, len(data)) + data
