"""Incremental parsing of HTTP responses, and conversion of failed ones to errors."""

import json
from http import HTTPStatus
from typing import Any

import httptools

from amserve.api.errors import AmserveError, PermissionDenied, Unauthenticated, Unavailable
from amserve.transport.connect_protocol import decode_error_object
from amserve.transport.retry import ConnectionLost

# What a proxy's own statuses mean. Its 5xx responses leave open whether a write was applied.
_PROXY_ERROR_TYPES: dict[int, type[AmserveError]] = {
    HTTPStatus.UNAUTHORIZED: Unauthenticated,
    HTTPStatus.FORBIDDEN: PermissionDenied,
    HTTPStatus.REQUEST_TIMEOUT: ConnectionLost,
    HTTPStatus.TOO_MANY_REQUESTS: ConnectionLost,
    HTTPStatus.BAD_GATEWAY: ConnectionLost,
    HTTPStatus.SERVICE_UNAVAILABLE: ConnectionLost,
    HTTPStatus.GATEWAY_TIMEOUT: ConnectionLost,
}
# Bytes 3 to 8 of the SETTINGS frame with which every HTTP/2 server starts (RFC 9113, 3.4).
_HTTP2_SETTINGS = b"\x04\x00\x00\x00\x00\x00"


class ResponseReader:
    """Parses the consecutive responses of one connection to the server `address`.

    Attributes:
        chunks: The pieces of the body that have arrived. A consumer may remove them.
        status: The status code, or 0 until the head has arrived.
        is_reusable: Whether the response is complete and the connection stays open.
    """

    def __init__(self, address: str) -> None:
        self.address = address
        self.chunks: list[bytes] = []
        self._headers: dict[bytes, bytes] = {}
        self.status = 0
        self.is_complete = self.is_reusable = False
        # The parser calls the `on_*` attributes. These two run no Python code.
        self.on_body, self.on_header = self.chunks.append, self._headers.__setitem__
        self._parser = httptools.HttpResponseParser(self)

    def reset(self) -> None:
        """Release the current response and prepare for the next one."""
        self.chunks.clear()
        self._headers.clear()
        self.status = 0
        self.is_complete = self.is_reusable = False

    def feed_data(self, data: bytes) -> None:
        """Parse `data`. Raise Unavailable if it is not HTTP/1.1."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            raise (error.__context__ or error) from None  # from a signal handler
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if data[3:9] == _HTTP2_SETTINGS:
                raise Unavailable(
                    f"{self.address} is a gRPC port; connect to it without a scheme, as HOST:PORT, "
                    "or use the port of `amserve serve --http`"
                ) from None
            raise Unavailable(f"{self.address} sent an invalid HTTP response: {error}") from None

    def feed_eof(self) -> bool:
        """Return whether the end of the connection completes a proxy's error response.

        A successful response needs a length or chunks, since a truncated message may still parse.
        """
        has_length = {b"content-length", b"transfer-encoding"} & {*map(bytes.lower, self._headers)}
        self.is_complete |= self.status >= 300 and not has_length
        return self.is_complete

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        if self.status >= 200:  # not an interim response
            self.is_reusable = not self.is_complete and self._parser.should_keep_alive()
            self.is_complete = True

    def is_successful(self, content_type: bytes) -> bool:
        """Return whether the status is 200 and the media type is `content_type`."""
        if self.status != 200:
            return False
        return self._headers.get(b"Content-Type") == content_type or any(
            name.lower() == b"content-type" and value.lower().split(b";")[0].strip() == content_type
            for name, value in self._headers.items()
        )

    def build_error(self) -> AmserveError:
        """Return the error for a complete response that is not successful."""
        if error := decode_error_object(parse_json(b"".join(self.chunks))):
            return error
        message = f"{self.address} responded with HTTP status {self.status}"
        if error_type := _PROXY_ERROR_TYPES.get(self.status):
            return error_type(message)
        return Unavailable(f"{message}; it is not an amserve server, or a proxy rejected the call")


def parse_json(data: bytes) -> Any:
    """Return the JSON value in `data`, or None if it is malformed."""
    try:
        return json.loads(data)
    except ValueError, RecursionError:
        return None
