"""What the sync and async HTTP clients know about one server: location, headers and TLS."""

import math
import socket
import ssl
from collections.abc import Hashable
from typing import Any
from urllib.parse import urlsplit

from amserve.api.errors import InvalidArgument
from amserve.api.paths import StrPath, resolve_user_path
from amserve.runtime import allocator
from amserve.transport.connect_protocol import (
    MAX_TIMEOUT_MS,
    METHODS,
    PATHS,
    STREAM_PROTO,
    UNARY_PROTO,
)
from amserve.transport.retry import ConnectionLost
from amserve.transport.settings import TLS, ConnectionSettings

# As for gRPC's keepalive: a silent server is given up sooner if there is another one.
_SILENCE_SECONDS, _FAILOVER_SILENCE_SECONDS = 10.0, 2.0
# These detect a connection that a firewall or a restarted host has forgotten, which a health probe
# on another connection cannot. The last two names exist only on macOS and only on Linux.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 20,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 4,
    "TCP_KEEPALIVE": 20,
    "TCP_USER_TIMEOUT": 60_000,
}


class ConnectionClosed(ConnectionLost):
    """The peer refused, reset or closed the connection, so its host is reachable."""


class Endpoint:
    """One server.

    Attributes:
        address: The server's URL.
        silence_seconds: The timeout for connecting, and the time without progress on a request
            after which a health probe checks that the server is alive.
        heads: The request head of each verb. A unary one lacks the value of its last header,
            Content-Length. It is constant because the server caches validated heads.
        recall_templates: A cache of the bytes before and after the cues of a small recall.
    """

    def __init__(
        self, address: str, settings: ConnectionSettings, ssl_context: ssl.SSLContext | None
    ) -> None:
        url = urlsplit(address)
        self.address, self.ssl_context = address, ssl_context
        self.host, self.port = str(url.hostname), url.port or (443 if ssl_context else 80)
        self.silence_seconds = (
            _FAILOVER_SILENCE_SECONDS if len(settings.addresses) > 1 else _SILENCE_SECONDS
        )
        self._path_prefix, self._host_header = url.path, f"Host: {url.netloc}"
        headers = ["Connect-Protocol-Version: 1"]
        if settings.api_key:
            headers.append(f"Authorization: Bearer {settings.api_key}")
        if settings.timeout:
            timeout_ms = min(math.ceil(settings.timeout * 1000), MAX_TIMEOUT_MS)
            headers.append(f"Connect-Timeout-Ms: {timeout_ms}")
        unary = f"Content-Type: {UNARY_PROTO}", "Content-Length: "
        streaming = f"Content-Type: {STREAM_PROTO}", "Transfer-Encoding: chunked\r\n\r\n"
        self.recall_templates: dict[Hashable, tuple[bytes, bytes]] = {}
        self.heads = {
            verb: self._build_head("POST", PATHS[verb], *headers, *framing)
            for verb, method in METHODS.items()
            for framing in [
                streaming if method.client_streaming or method.server_streaming else unary
            ]
        }

    def build_get_request(self, path: str) -> bytes:
        """Return a complete GET request for `path`, without credentials."""
        return self._build_head("GET", path, "\r\n")

    def classify_os_error(self, error: OSError) -> ConnectionLost:
        """Return the retryable error for the socket or TLS failure `error`."""
        if isinstance(error, ssl.SSLCertVerificationError):
            return ConnectionLost(
                f"the certificate of {self.address} is not trusted: {error.verify_message}; "
                "for a private authority, pass tls=amserve.TLS(ca=...)"
            )
        message = f"cannot reach {self.address}: {error.strerror or str(error) or 'timed out'}"
        is_reset = isinstance(error, ConnectionResetError | BrokenPipeError)
        if isinstance(error, ssl.SSLError) or (is_reset and self.ssl_context):
            message += (
                "; check that the port serves HTTPS, and whether it needs a client certificate"
            )
        is_closed = isinstance(error, ConnectionError | ssl.SSLError)
        return ConnectionClosed(message) if is_closed else ConnectionLost(message)

    def build_eof_error(self) -> ConnectionClosed:
        """Return the error for a connection that ended before its response did."""
        hint = "a client certificate" if self.ssl_context else "https://"
        return ConnectionClosed(
            f"{self.address} closed the connection without a complete response; "
            f"it may have stopped, or it may require {hint}"
        )

    def build_silence_error(self) -> ConnectionLost:
        """Return the error for a server that has stopped responding."""
        return ConnectionLost(f"{self.address} is not responding")

    def _build_head(self, method: str, path: str, *headers: str) -> bytes:
        request_line = f"{method} {self._path_prefix}{path} HTTP/1.1"
        return "\r\n".join([request_line, self._host_header, *headers]).encode()


def create_endpoints(settings: ConnectionSettings) -> dict[str, Endpoint]:
    """Return the endpoint of each of `settings.addresses`."""
    allocator.raise_mmap_threshold()
    context = None
    if settings.scheme == "https":
        context = _create_ssl_context(settings.tls if isinstance(settings.tls, TLS) else TLS())
    return {address: Endpoint(address, settings, context) for address in settings.addresses}


def configure_socket(connection: Any) -> None:
    """Disable Nagle's algorithm and enable TCP keepalive on the socket `connection`."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _create_ssl_context(tls: TLS) -> ssl.SSLContext:
    """Return a context that verifies the server's certificate and host name."""
    ca, cert, key = (path and _check_readable(path) for path in (tls.ca, tls.cert, tls.key))
    try:
        context = ssl.create_default_context(cafile=ca)
        if cert:
            context.load_cert_chain(cert, key, password=b"")  # never prompt on the terminal
    except ssl.SSLError as error:
        raise InvalidArgument(f"tls has an invalid PEM file: {error}", argument="tls") from None
    context.set_alpn_protocols(["http/1.1"])
    return context


def _check_readable(path: StrPath) -> str:
    with resolve_user_path(path) as resolved_path, resolved_path.open("rb"):
        return str(resolved_path)
