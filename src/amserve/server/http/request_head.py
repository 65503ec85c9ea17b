"""Parsing, validation and authentication of a request's line and headers."""

import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import httptools
import msgspec

from amserve.api.errors import AmserveError, InvalidArgument, PermissionDenied
from amserve.server import console
from amserve.server.http import limits
from amserve.server.http.responses import Unimplemented, format_head
from amserve.server.keys import ApiKeys
from amserve.transport import connect_protocol as protocol
from amserve.transport.grpc_options import MAX_MESSAGE_BYTES

HEALTH_PATHS = ("/healthz", "/readyz")
_VERBS_BY_PATH = {path: verb for verb, path in protocol.PATHS.items()}
_PATHS_BY_NAME = {path.rpartition("/")[2].lower(): path for path in _VERBS_BY_PATH}
_HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?", re.ASCII)
# A client has a head for each method and body length, so few are in use at a time.
_MAX_CACHED_HEADS, _MAX_CACHED_HEAD_BYTES = 1024, 2048


class RequestHead(msgspec.Struct, gc=False):
    """What the server needs from a request's head. Requests with identical heads share one."""

    verb: str = "unknown"
    page_path: str | None = None  # of a GET or a HEAD: a health check or a file of the console
    is_head_method: bool = False
    content_length: int | None = 0  # None: chunked
    is_http11: bool = True
    keep_alive: bool = False
    expects_continue: bool = False
    is_stream: bool = False
    is_json: bool = False
    is_gzip: bool = False
    timeout: float | None = None  # seconds
    key_digest: str = ""
    response_head: bytes = b""  # of a successful call
    small_length: int = -1  # `content_length` if the call is unary, small and uncompressed
    error: AmserveError | None = None  # why the request is rejected
    error_status: int | None = None  # the HTTP status, for an error outside the Connect protocol


class HeadParser:
    """Turns the bytes of a request head into a `RequestHead`.

    Args:
        keys: Authenticates each call.
        allowed_hosts: Names that the Host header may have besides an IP address; one with a leading
            dot matches its subdomains. None accepts every Host and Origin.

    Attributes:
        cache: Accepted heads by their bytes. Its hash is keyed, so the duration of a lookup reveals
            nothing about the API key in another client's head.
    """

    def __init__(self, keys: ApiKeys, allowed_hosts: Sequence[str] | None) -> None:
        self.cache: dict[bytes, RequestHead] = {}
        self._keys = keys
        self._allowed_hosts = allowed_hosts and [name.lower() for name in allowed_hosts]

    def parse_head(self, data: bytes) -> RequestHead:
        """Return the head in `data`, which ends with a blank line. A rejected one has `error`."""
        if head := self.cache.get(data):
            return head
        head = RequestHead()
        try:
            self._read_head(head, data)
        except _HttpError as http_error:
            head.error_status, head.error = http_error.args
        except AmserveError as error:
            head.error = error.with_traceback(None)
        if not head.error and not head.page_path and len(data) <= _MAX_CACHED_HEAD_BYTES:
            if len(self.cache) >= _MAX_CACHED_HEADS:
                self.cache.clear()
            self.cache[data] = head
        return head

    def _read_head(self, head: RequestHead, data: bytes) -> None:
        method, path, headers = _parse_syntax(head, data)
        if path in HEALTH_PATHS and method in (b"GET", b"HEAD"):
            head.page_path = path
            return
        self._check_host(headers)
        if method in (b"GET", b"HEAD") and path in console.load_files():
            head.page_path = path
            return
        if path not in _VERBS_BY_PATH:
            example = _PATHS_BY_NAME.get(path.rpartition("/")[2].lower(), protocol.PATHS["recall"])
            message = f"there is no method at {path[:100]!r}; one is {example}"
            raise _HttpError(404, Unimplemented(message))
        head.verb = _VERBS_BY_PATH[path]
        if method != b"POST":
            raise _HttpError(405, InvalidArgument(f"{path} needs POST, got {method.decode()}"))
        _read_content_type(head, headers.get("content-type", ""))
        head.key_digest = self._keys.authenticate(headers.items())
        _read_connect_headers(head, headers)
        head.expects_continue = (
            head.is_http11 and headers.get("expect", "").lower() == "100-continue"
        )
        if head.is_stream or (length := head.content_length) is None:
            return
        if length > MAX_MESSAGE_BYTES:
            raise _HttpError(413, build_size_error())
        if length <= limits.SMALL_BODY_BYTES and not (head.is_gzip or head.expects_continue):
            head.small_length = length

    def _check_host(self, headers: dict[str, str]) -> None:
        """Reject the requests of web pages, including one whose name was rebound to this server."""
        host = headers.get("host", "").lower()
        if not (match := _HOST_PATTERN.fullmatch(host)):
            raise _HttpError(400, InvalidArgument(f"Host must be HOST[:PORT], got {host[:100]!r}"))
        if self._allowed_hosts is None:
            return
        name = match[1] or match[2]
        if not _is_ip_address(name) and not any(
            name.endswith(allowed) if allowed.startswith(".") else name == allowed
            for allowed in self._allowed_hosts
        ):
            message = (
                f"this server has no API key or TLS, so it rejects the host name {name[:100]!r}; "
                "use its IP address, or start it with --http-allowed-host"
            )
            raise _HttpError(403, PermissionDenied(message))
        if headers.get("origin", f"http://{host}").lower() != f"http://{host}":
            raise _HttpError(403, PermissionDenied("cross-origin requests are not allowed"))


def build_size_error() -> InvalidArgument:
    """Return the error for a message that exceeds MAX_MESSAGE_BYTES."""
    return InvalidArgument(
        f"the message exceeds {MAX_MESSAGE_BYTES:,} bytes; send its rows in parts with Data/Stream",
        limit=MAX_MESSAGE_BYTES,
    )


class _HttpError(Exception):
    """Its arguments are an HTTP status and the `AmserveError` to send with it."""


class _HeadFields:
    """Receives the callbacks of llhttp. Repeated headers are joined with commas."""

    def __init__(self) -> None:
        self.target = b""
        self.headers: dict[str, str] = {}
        self.is_complete = False

    def on_url(self, target: bytes) -> None:
        self.target += target

    def on_header(self, name: bytes, value: bytes) -> None:
        key, text = name.decode("latin-1").lower(), value.decode("latin-1").strip(" \t")
        self.headers[key] = f"{self.headers[key]},{text}" if key in self.headers else text

    def on_headers_complete(self) -> None:
        self.is_complete = True


def _parse_syntax(head: RequestHead, data: bytes) -> tuple[bytes, str, dict[str, str]]:
    """Set the framing fields of `head`, and return the method, the path and the headers."""
    if data.startswith(b"PRI * HTTP/2"):
        message = "this port serves HTTP/1.1; gRPC is at the server's --listen address"
        raise _HttpError(505, InvalidArgument(message))
    fields: Any = _HeadFields()
    parser = httptools.HttpRequestParser(fields)
    try:
        with suppress(httptools.HttpParserUpgrade):  # a server may ignore an offer, such as of h2c
            parser.feed_data(data)
        path = (httptools.parse_url(fields.target).path or b"/").decode("latin-1")
    except httptools.HttpParserError as error:
        raise _HttpError(400, InvalidArgument(f"malformed HTTP request: {error}"[:200])) from None
    headers, version, method = fields.headers, parser.get_http_version(), parser.get_method()
    if not fields.is_complete or version not in ("1.0", "1.1"):
        raise _HttpError(400, InvalidArgument("the request is not HTTP/1.1"))
    head.is_head_method, head.is_http11 = method == b"HEAD", version == "1.1"
    head.keep_alive = head.is_http11 and "close" not in headers.get("connection", "").lower()
    if (coding := headers.get("transfer-encoding")) is None:
        # llhttp has checked its digits and its range, but `int` refuses thousands of zeros.
        head.content_length = int(headers.get("content-length", "").lstrip("0") or 0)
    elif coding.lower() == "chunked" and head.is_http11 and "content-length" not in headers:
        head.content_length = None
    else:
        raise _HttpError(400, InvalidArgument("Transfer-Encoding must be chunked, in HTTP/1.1"))
    return method, path, headers


def _read_content_type(head: RequestHead, header: str) -> None:
    """Accept only media types that a browser cannot send to another origin without a preflight."""
    method = protocol.METHODS[head.verb]
    is_stream = method.client_streaming or method.server_streaming
    proto_type, json_type = (
        (protocol.STREAM_PROTO, protocol.STREAM_JSON)
        if is_stream
        else (protocol.UNARY_PROTO, protocol.UNARY_JSON)
    )
    media_type = header.partition(";")[0].strip().lower()
    if media_type not in (proto_type, json_type) or "," in header:
        message = f"Content-Type must be {json_type} or {proto_type}, got {header[:100]!r}"
        raise _HttpError(415, InvalidArgument(message))
    head.is_stream, head.is_json = is_stream, media_type == json_type
    head.response_head = format_head(200, media_type)


def _read_connect_headers(head: RequestHead, headers: dict[str, str]) -> None:
    if (version := headers.get("connect-protocol-version", "1")) != "1":
        raise InvalidArgument(f"Connect-Protocol-Version must be 1, got {version[:20]!r}")
    if (timeout := headers.get("connect-timeout-ms")) is not None:
        if not re.fullmatch("[0-9]{1,10}", timeout) or not int(timeout):
            raise InvalidArgument(
                f"Connect-Timeout-Ms must be a positive integer of at most 10 digits, "
                f"got {timeout[:20]!r}",
                argument="timeout",
            )
        head.timeout = int(timeout) / 1000
    name = "connect-content-encoding" if head.is_stream else "content-encoding"
    if (encoding := headers.get(name, "identity").lower()) not in ("identity", "gzip"):
        raise Unimplemented(f"{name} must be identity or gzip, got {encoding[:20]!r}")
    head.is_gzip = encoding == "gzip"


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
