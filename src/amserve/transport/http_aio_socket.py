"""Keep-alive sockets for asyncio, and their pool."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from amserve.api.errors import AmserveError, Unavailable
from amserve.transport.http_calls import Call, HealthCall
from amserve.transport.http_endpoint import ConnectionClosed, Endpoint, configure_socket
from amserve.transport.http_response import ResponseReader
from amserve.transport.retry import StaleConnection


class _Socket(asyncio.Protocol):
    """One connection, which carries one call at a time.

    Attributes:
        failure: The error that ended the connection, or None while it is open.
        progress_time: The `time.monotonic()` of the current call's last send or receive.
    """

    def __init__(self, endpoint: Endpoint, open_sockets: set[_Socket]) -> None:
        self.reader = ResponseReader(endpoint.address)
        self.call: Call | None = None
        self.failure: Exception | None = None
        self.is_reused = False
        self.progress_time = 0.0
        self._endpoint, self._open_sockets = endpoint, open_sockets
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] = self._loop.create_future()
        self._is_paused = False

    async def run_call(self, call: Call) -> bool:
        """Send `call` and read its response into `reader`. Return whether to reuse the socket."""
        reader, is_sent = self.reader, True
        self.call, self.progress_time = call, time.monotonic()
        for data in call.buffers:
            while self._is_paused and not (self.failure or reader.is_complete):
                self._waiter = self._loop.create_future()
                await self._waiter
            if self.failure or reader.is_complete or self._transport.is_closing():
                is_sent = False
                break
            self._transport.write(data)
        while not reader.is_complete:
            if self.failure:
                raise self.failure
            self._waiter = self._loop.create_future()
            await self._waiter
        self.call = None
        return is_sent and reader.is_reusable

    def close(self, error: Exception) -> None:
        """End the connection, which cancels its call on the server and fails it with `error`."""
        if not self.failure:
            self.failure = error
            self._open_sockets.discard(self)
            self._transport.abort()
            self._wake_caller()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._open_sockets.add(self)
        with suppress(OSError):  # the peer has already reset the connection
            configure_socket(transport.get_extra_info("socket"))

    def data_received(self, data: bytes) -> None:
        reader = self.reader
        try:
            reader.feed_data(data)
            if self.call is None:
                self.close(self._endpoint.build_eof_error())  # nothing was requested
            elif reader.is_complete:
                self._wake_caller()
            else:
                self.progress_time = time.monotonic()
                self.call.consume_body(reader)
        except Exception as error:  # raised by the caller
            self.close(error)

    def connection_lost(self, error: Exception | None) -> None:
        endpoint = self._endpoint
        self.reader.feed_eof()
        self.close(
            endpoint.classify_os_error(error)
            if isinstance(error, OSError)
            else endpoint.build_eof_error()
        )

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused, self.progress_time = False, time.monotonic()
        self._wake_caller()

    def _wake_caller(self) -> None:
        if not self._waiter.done():
            self._waiter.set_result(None)


class AsyncSocketPool:
    """The sockets to one server. While a call makes no progress, it probes the server's health."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._loop = asyncio.get_running_loop()
        self._idle_sockets: list[_Socket] = []
        self._open_sockets: set[_Socket] = set()
        # One timer for all calls, because one per call would add to the latency of each.
        self._watchdog: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._is_closed = False

    async def run_call(self, call: Call) -> Any:
        """Return the result of `call`, on an idle or a new socket."""
        idle_sockets = self._idle_sockets
        while idle_sockets and idle_sockets[-1].failure:
            idle_sockets.pop()
        connection = idle_sockets.pop() if idle_sockets else await self._connect()
        if self._watchdog is None:
            self._schedule_watchdog()
        reader, is_reusable = connection.reader, False
        try:
            is_reusable = await connection.run_call(call)
            return call.get_result(reader)
        except ConnectionClosed as error:
            if connection.is_reused and not reader.status:
                while idle_sockets:  # they have been idle for longer
                    idle_sockets.pop().close(error)
                raise StaleConnection(*error.args) from None
            raise
        finally:
            reader.reset()
            if is_reusable:
                connection.is_reused = True
                idle_sockets.append(connection)
            else:
                connection.call = None
                connection.close(self.endpoint.build_eof_error())

    def close(self) -> None:
        """Close the sockets, and make calls in progress fail with Unavailable."""
        self._is_closed = True
        for connection in list(self._open_sockets):
            with suppress(RuntimeError):  # a closed event loop leaves them to the finalizers
                connection.close(Unavailable("the database is closed"))
        self._idle_sockets.clear()
        if self._watchdog and not self._loop.is_closed():
            self._watchdog.cancel()

    async def _connect(self) -> _Socket:
        endpoint = self.endpoint
        try:
            async with asyncio.timeout(endpoint.silence_seconds):
                _, connection = await self._loop.create_connection(
                    lambda: _Socket(endpoint, self._open_sockets),
                    endpoint.host,
                    endpoint.port,
                    ssl=endpoint.ssl_context,
                )
        except OSError as error:
            raise endpoint.classify_os_error(error) from None
        if self._is_closed:
            connection.close(Unavailable("the database is closed"))
        return connection

    def _get_stalled_sockets(self) -> list[_Socket]:
        cutoff = time.monotonic() - self.endpoint.silence_seconds
        return [item for item in self._open_sockets if item.call and item.progress_time <= cutoff]

    def _schedule_watchdog(self) -> None:
        interval = self.endpoint.silence_seconds / 4
        self._watchdog = self._loop.call_later(interval, self._check_progress)

    def _check_progress(self) -> None:
        self._watchdog = None
        if self._get_stalled_sockets():
            self._watchdog = self._loop.create_task(self._probe_server())
        elif any(connection.call for connection in self._open_sockets):
            self._schedule_watchdog()

    async def _probe_server(self) -> None:
        try:
            async with asyncio.timeout(self.endpoint.silence_seconds):
                probe = await self._connect()
                try:
                    await probe.run_call(HealthCall(self.endpoint))
                finally:
                    probe.close(self.endpoint.build_eof_error())
        except ConnectionClosed:
            pass  # a server that refuses the probe may be finishing its calls before it stops
        except TimeoutError, AmserveError:
            for connection in self._get_stalled_sockets():
                connection.close(self.endpoint.build_silence_error())
        for connection in self._get_stalled_sockets():
            connection.progress_time = time.monotonic()
        self._schedule_watchdog()
