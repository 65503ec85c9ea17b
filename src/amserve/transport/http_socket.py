"""Blocking keep-alive sockets and their pool."""

import math
import os
import socket
import struct
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from amserve.api.errors import Unavailable
from amserve.transport.http_calls import Call, HealthCall
from amserve.transport.http_endpoint import ConnectionClosed, Endpoint, configure_socket
from amserve.transport.http_response import ResponseReader
from amserve.transport.retry import StaleConnection, get_remaining_seconds

_RECEIVE_BYTES = 1 << 16
_MAX_IDLE_SOCKETS = 128
# A Python timeout costs a poll before each send and receive, so the first 5 ms use the kernel's.
# That one restarts after each signal, so it cannot enforce a long timeout.
_KERNEL_TIMEOUT = struct.pack("ll", 0, 5000)


class BlockingSocket:
    """One connection, which carries one call at a time and closes when it is discarded.

    Each `deadline` is a `time.monotonic()` or None. Network failures raise ConnectionLost.
    """

    def __init__(self, endpoint: Endpoint, deadline: float | None) -> None:
        self.endpoint, self.reader = endpoint, ResponseReader(endpoint.address)
        self.is_reused = False
        self._is_sent = False
        self._process_id = os.getpid()
        self._socket: socket.socket | None = None
        self._has_kernel_timeout = os.name == "posix" and not endpoint.ssl_context
        timeout = self._get_timeout(deadline)
        try:
            self._socket = socket.create_connection((endpoint.host, endpoint.port), timeout)
            configure_socket(self._socket)
            if context := endpoint.ssl_context:
                self._socket = context.wrap_socket(self._socket, server_hostname=endpoint.host)
            if self._has_kernel_timeout:
                self._socket.settimeout(None)
                for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                    self._socket.setsockopt(socket.SOL_SOCKET, option, _KERNEL_TIMEOUT)
        except OSError as error:
            self.close()
            raise endpoint.classify_os_error(error) from None
        self._send, self._receive = self._socket.send, self._socket.recv

    def send_request(self, call: Call, deadline: float | None) -> None:
        """Send the request of `call`."""
        self._is_sent = False
        try:
            for data in call.buffers:
                offset = self._transfer(self._send, data, deadline)
                while offset < len(data):
                    offset += self._transfer(self._send, memoryview(data)[offset:], deadline)
        except ConnectionClosed:
            return  # the server may have sent the reason before it closed
        self._is_sent = True

    def try_send_request(self, call: Call) -> bool:
        """Return whether one send took the request of `call`. If not, discard this socket."""
        (data,) = call.buffers
        try:
            self._is_sent = self._send(data) == len(data)
        except OSError as error:
            if error.errno is None:
                raise  # from a signal handler
            return False
        return self._is_sent

    def receive_response(self, call: Call, deadline: float | None) -> bool:
        """Read the response of `call` into `reader`. Return whether the socket is reusable."""
        reader = self.reader
        while data := self._transfer(self._receive, _RECEIVE_BYTES, deadline):
            reader.feed_data(data)
            if reader.is_complete:
                return reader.is_reusable and self._is_sent
            call.consume_body(reader)
        if reader.feed_eof():
            return False
        raise self.endpoint.build_eof_error()

    def shut_down(self) -> None:
        """End the connection, which cancels its call and wakes a thread that is blocked on it."""
        # After a fork, the connection belongs to the parent.
        if self._socket and self._process_id == os.getpid():
            with suppress(OSError):
                # SSLSocket's own method would discard the TLS state under that thread.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        """End the connection and release its file descriptor."""
        self.shut_down()
        if self._socket:
            self._socket.close()

    def __del__(self) -> None:
        if hasattr(self, "_socket"):  # an interrupt may end the constructor early
            self.close()

    def _transfer(
        self, operation: Callable[[Any], Any], argument: Any, deadline: float | None
    ) -> Any:
        """Return `operation(argument)`, waiting for as long as the server passes health probes."""
        if deadline and time.monotonic() >= deadline:
            raise self.endpoint.build_silence_error()
        if self._has_kernel_timeout:
            try:
                return operation(argument)
            except BlockingIOError:
                pass
            except OSError as error:
                if error.errno is None:
                    raise  # from a signal handler
                raise self.endpoint.classify_os_error(error) from None
        assert self._socket
        while True:
            start_time, timeout = time.monotonic(), self._get_timeout(deadline)
            try:
                self._socket.settimeout(timeout)
                result = operation(argument)
                if self._has_kernel_timeout:
                    self._socket.settimeout(None)
                return result
            except OSError as error:
                if error.errno is not None:
                    raise self.endpoint.classify_os_error(error) from None
                if time.monotonic() - start_time < timeout:
                    raise  # not the socket's timeout but a signal handler's exception
            if timeout < self.endpoint.silence_seconds:
                raise self.endpoint.build_silence_error()
            # A server that refuses the probe may be finishing this call before it stops.
            with suppress(ConnectionClosed):
                fetch_status(self.endpoint, "/healthz", self._get_timeout(deadline))

    def _get_timeout(self, deadline: float | None) -> float:
        return min(self.endpoint.silence_seconds, get_remaining_seconds(deadline) or math.inf)


class SocketPool:
    """The sockets of one process. Each belongs to one thread for the duration of a call."""

    def __init__(self, endpoints: dict[str, Endpoint]) -> None:
        self.endpoints = endpoints
        self.is_closed = False
        # `list.pop` and `list.append` are atomic, so there is no lock for an interrupt to leak.
        self._idle_sockets: dict[str, list[BlockingSocket]] = {address: [] for address in endpoints}
        self._sockets: set[weakref.ref[BlockingSocket]] = set()

    def start_call(self, endpoint: Endpoint, call: Call, deadline: float | None) -> BlockingSocket:
        """Send the request of `call` on an idle or a new socket, and return that socket."""
        try:
            connection = self._idle_sockets[endpoint.address].pop()
        except IndexError:
            self._check_open()
            connection = BlockingSocket(endpoint, deadline)
            self._sockets.add(weakref.ref(connection, self._sockets.discard))
        try:
            self._check_open()
            connection.send_request(call, deadline)
        except BaseException:
            connection.close()
            raise
        return connection

    def try_start_call(self, address: str, call: Call) -> BlockingSocket | None:
        """Send the small request of `call` if a socket is idle, and return that socket."""
        try:
            connection = self._idle_sockets[address].pop()
        except IndexError:
            return None
        return connection if not self.is_closed and connection.try_send_request(call) else None

    def finish_call(self, connection: BlockingSocket, call: Call, deadline: float | None) -> Any:
        """Return the result of `call`, and release `connection`, on which it was started."""
        idle_sockets, reader = self._idle_sockets[connection.endpoint.address], connection.reader
        is_reusable = False
        try:
            is_reusable = connection.receive_response(call, deadline)
            return call.get_result(reader)
        except ConnectionClosed as error:
            self._check_open()
            if connection.is_reused and not reader.status:
                idle_sockets.clear()  # they have been idle for longer
                raise StaleConnection(*error.args) from None
            raise
        finally:
            reader.reset()
            if is_reusable and len(idle_sockets) < _MAX_IDLE_SOCKETS:
                connection.is_reused = True
                idle_sockets.append(connection)
            else:
                connection.close()

    def close(self) -> None:
        """Close the idle sockets, and make calls in progress fail with Unavailable."""
        self.is_closed = True
        for reference in self._sockets.copy():
            if connection := reference():
                connection.shut_down()
        for idle_sockets in self._idle_sockets.values():
            idle_sockets.clear()

    def _check_open(self) -> None:
        if self.is_closed:
            raise Unavailable("the database is closed") from None


def fetch_status(endpoint: Endpoint, path: str, timeout: float) -> int:
    """Return the status code of GET `path` on a new connection, within `timeout` seconds."""
    deadline, call = time.monotonic() + timeout, HealthCall(endpoint, path)
    connection = BlockingSocket(endpoint, deadline)
    try:
        connection.send_request(call, deadline)
        connection.receive_response(call, deadline)
        return call.get_result(connection.reader)
    finally:
        connection.close()
