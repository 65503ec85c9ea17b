"""Accepts HTTP connections, limits their number and enforces their timeouts."""

import asyncio
import logging
import resource
import socket
from collections.abc import Sequence
from time import monotonic

from amserve.server.http import limits
from amserve.server.http.connection import HttpConnection, RequestHandler
from amserve.server.http.request_head import HeadParser
from amserve.server.tls import CertificateLoader

# Connections take at most one file descriptor in this many, which leaves the rest for the logs.
DESCRIPTOR_SHARE = 2
_ACCEPT_RETRY_SECONDS = 0.1
_DRAIN_POLL_SECONDS = 0.01

logger = logging.getLogger(__name__)


class HttpListener:
    """Serves HTTP from `start` until `stop`.

    Args:
        parser: Validates request heads.
        handler: Serves the requests.
        certificates: The source of TLS contexts, or None for plain HTTP.
        max_connections: Limit on open connections, including those in a TLS handshake.
    """

    def __init__(
        self,
        parser: HeadParser,
        handler: RequestHandler,
        certificates: CertificateLoader | None,
        max_connections: int,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._sockets: Sequence[socket.socket] = ()
        self._parser = parser
        self._handler = handler
        self._certificates = certificates
        max_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_connections = min(max_connections, max_descriptors // DESCRIPTOR_SHARE)
        # Each with the task that sets up its transport and does its TLS handshake.
        self._connections: dict[HttpConnection, asyncio.Task[None]] = {}
        self._timeout_task: asyncio.Task[None]
        self._is_stopping = False

    @property
    def connection_count(self) -> int:
        """The number of open connections."""
        return len(self._connections)

    def start(self, sockets: Sequence[socket.socket]) -> None:
        """Accept connections on the listening `sockets`, which `stop` closes."""
        self._sockets = sockets
        self._timeout_task = asyncio.create_task(self._enforce_timeouts())
        for server_socket in sockets:
            server_socket.setblocking(False)
            self._watch_socket(server_socket)

    async def stop(self, grace: float) -> None:
        """Stop accepting, and wait up to `grace` seconds for the current requests to finish."""
        self._is_stopping = True
        for server_socket in self._sockets:
            self._loop.remove_reader(server_socket)
            server_socket.close()
        for connection, setup_task in list(self._connections.items()):
            if setup_task.done():
                connection.stop()
            else:
                self._abort_connection(connection)
        deadline = monotonic() + grace
        while self._connections and monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        for connection in list(self._connections):
            self._abort_connection(connection)
        self._timeout_task.cancel()
        await asyncio.sleep(_DRAIN_POLL_SECONDS)  # the aborted requests are cancelled meanwhile

    def _watch_socket(self, server_socket: socket.socket) -> None:
        if not self._is_stopping:
            self._loop.add_reader(server_socket, self._accept_connection, server_socket)

    def _accept_connection(self, server_socket: socket.socket) -> None:
        try:
            client_socket, _ = server_socket.accept()
        except BlockingIOError, ConnectionAbortedError:
            return
        except OSError as error:  # out of file descriptors or memory
            logger.warning("cannot accept an HTTP connection: %s", error.strerror)
            self._loop.remove_reader(server_socket)
            self._loop.call_later(_ACCEPT_RETRY_SECONDS, self._watch_socket, server_socket)
            return
        if len(self._connections) >= self._max_connections:
            # Refusing new connections instead would let silent ones lock every client out.
            idle_connections = [other for other in self._connections if not other.is_serving]
            if not idle_connections:
                client_socket.close()
                return
            self._abort_connection(min(idle_connections, key=lambda other: other.idle_since))
        connection = HttpConnection(self._parser, self._handler, self._remove_connection)
        setup_task = self._loop.create_task(self._set_up_connection(connection, client_socket))
        self._connections[connection] = setup_task
        # The transport takes over the descriptor, unless the task is cancelled before it starts.
        setup_task.add_done_callback(lambda _: client_socket.close())

    async def _set_up_connection(
        self, connection: HttpConnection, client_socket: socket.socket
    ) -> None:
        context = self._certificates.get_ssl_context() if self._certificates else None
        try:
            await self._loop.connect_accepted_socket(
                lambda: connection, socket.socket(fileno=client_socket.detach()), ssl=context
            )
        except OSError:  # the handshake failed
            self._remove_connection(connection)

    def _remove_connection(self, connection: HttpConnection) -> None:
        self._connections.pop(connection, None)

    def _abort_connection(self, connection: HttpConnection) -> None:
        if not self._connections.pop(connection).cancel():
            connection.abort()

    async def _enforce_timeouts(self) -> None:
        """Check every connection periodically, which costs less than a timer for each request."""
        while True:
            await asyncio.sleep(limits.TIMEOUT_CHECK_SECONDS)
            now = monotonic()
            for connection in list(self._connections):
                has_expired = not connection.is_serving and now > connection.deadline
                if has_expired or now > connection.write_deadline:
                    self._abort_connection(connection)
