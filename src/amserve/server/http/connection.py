"""One HTTP/1.1 connection: request framing, flow control and timeouts."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, Protocol, cast

from amserve.api.conversion import Buffer
from amserve.api.errors import DeadlineExceeded, InvalidArgument
from amserve.server.access import format_address
from amserve.server.http import limits
from amserve.server.http.body import ChunkedDecoder, LengthDecoder
from amserve.server.http.limits import MAX_HEAD_BYTES
from amserve.server.http.request_head import HeadParser, RequestHead
from amserve.transport import connect_protocol

_HEAD_END = b"\r\n\r\n"
# How long a task may process buffered input before it yields to the event loop.
_TIME_SLICE_SECONDS = 0.001
# A client must read this much within WRITE_TIMEOUT_SECONDS.
_WRITE_SLICE_BYTES = 256 << 10
# A TLS peer may never acknowledge the close.
_CLOSE_TIMEOUT_SECONDS = 1.0


class RequestHandler(Protocol):
    """Receives the requests of a connection. It must respond to each, unless that is lost."""

    def handle_small_request(
        self, connection: HttpConnection, head: RequestHead, body: bytes
    ) -> None:
        """Handle a request whose `head.small_length` bytes have all arrived."""

    def handle_request(self, connection: HttpConnection, head: RequestHead) -> None:
        """Handle any other request, including a rejected one. Its body is unread."""


class HttpConnection(asyncio.Protocol):
    """Passes one request at a time to `handler`, so responses are in the order of the requests.

    Args:
        parser: Validates request heads.
        handler: Serves the requests.
        on_lost: Called with this connection when its socket has closed.

    Attributes:
        is_serving: Whether a request awaits the end of its response.
        is_lost: Whether the socket has closed.
        idle_since: `time.monotonic()` at its last response, or when it was accepted.
        deadline: `time.monotonic()` at which the listener closes it, unless it `is_serving`.
        write_deadline: `time.monotonic()` by which the client must read its pending output.
        cancel_request: Called if the socket closes before the current request has ended.
    """

    def __init__(
        self,
        parser: HeadParser,
        handler: RequestHandler,
        on_lost: Callable[[HttpConnection], object],
    ) -> None:
        self.is_serving = self.is_lost = False
        self.idle_since = monotonic()
        self.deadline = self.idle_since + limits.READ_TIMEOUT_SECONDS
        self.write_deadline = math.inf
        self.cancel_request: Callable[[], object] | None = None
        self._loop = asyncio.get_running_loop()
        self._parser = parser
        self._head_cache = parser.cache
        self._handler = handler
        self._on_lost = on_lost
        self._transport: asyncio.Transport
        self._buffer = bytearray()
        self._head = RequestHead()
        self._body: LengthDecoder | ChunkedDecoder | None = None  # None: no body is unread
        self._input_event, self._writable_event = asyncio.Event(), asyncio.Event()
        self._is_ready = True  # the next byte from the socket starts a request
        self._is_closing = False  # input is discarded
        self._is_stopping = self._is_reading_paused = self._is_writing_paused = False
        self._keep_alive = True
        self._needs_continue = False
        self._stall_allowance_seconds = self._yield_time = 0.0

    def __str__(self) -> str:
        host, port, *_ = self._transport.get_extra_info("peername") or ("", 0)
        return format_address(host, port)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = self._is_closing = True
        self._buffer.clear()
        if self.cancel_request:
            self.cancel_request()
        self._on_lost(self)

    def data_received(self, data: bytes) -> None:
        if self._is_ready:
            end = data.find(_HEAD_END, 0, MAX_HEAD_BYTES) + 4
            head = self._head_cache.get(data[:end])
            self._is_ready = False
            if head is not None and head.small_length == len(data) - end:
                self._head, self.is_serving = head, True
                self._handler.handle_small_request(self, head, data[end:])
                return
            self.deadline = min(self.deadline, monotonic() + limits.READ_TIMEOUT_SECONDS)
        if self._is_closing:
            return
        self._buffer += data
        self._input_event.set()
        self._start_buffered_request()
        if len(self._buffer) >= limits.READ_BUFFER_BYTES and not self._is_reading_paused:
            self._is_reading_paused = True
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._is_writing_paused, self._is_ready = True, False
        self.write_deadline = monotonic() + limits.WRITE_TIMEOUT_SECONDS
        self._writable_event.clear()

    def resume_writing(self) -> None:
        self._is_writing_paused, self.write_deadline = False, math.inf
        self._writable_event.set()
        if not self.is_serving and not self._is_closing:
            self._await_next_request()

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run `coroutine` for the current request, and cancel it if the client disconnects."""
        task = self._loop.create_task(coroutine, eager_start=True)
        if not task.done():  # otherwise it may have passed the request on, and set the attribute
            self.cancel_request = task.cancel

    async def read_body(self, wait: bool = True) -> bytes:
        """Return the next bytes of the request's body, or none at its end.

        Args:
            wait: Whether to wait for input. Otherwise none are returned if none have arrived.

        Raises:
            InvalidArgument: The chunked framing is malformed.
            DeadlineExceeded: The client sends too slowly.
        """
        await self.yield_if_due()
        while body := self._body:
            data = body.take_data(self._buffer)
            self._resume_reading()
            if body.is_done:
                self._body = None
            if data:
                earned_seconds = len(data) / limits.MIN_BODY_BYTES_PER_SECOND
                self._stall_allowance_seconds = min(
                    self._stall_allowance_seconds + earned_seconds, limits.READ_TIMEOUT_SECONDS
                )
                return data
            if not (self._body and wait):
                break
            await self._wait_for_input()
        return b""

    async def yield_if_due(self) -> None:
        """Let other connections run, if this one has not yielded for a time slice."""
        if monotonic() > self._yield_time:
            await asyncio.sleep(0)
            self._yield_time = monotonic() + _TIME_SLICE_SECONDS

    def send_response(self, response_head: bytes, body: bytes) -> None:
        """Send a whole response of at most about SMALL_RESPONSE_BYTES, and end the request."""
        if self._head.keep_alive and not (self._body or self._is_stopping or self.is_lost):
            self._write(b"%bContent-Length: %d\r\n\r\n%b" % (response_head, len(body), body))
            self.is_serving = False
            self._await_next_request()
        else:
            self._write_head(response_head, b"Content-Length: %d\r\n" % len(body))
            self._write(b"" if self._head.is_head_method else body)
            self._end_request()

    async def send_large_response(self, response_head: bytes, buffers: Sequence[Buffer]) -> None:
        """Send the concatenated `buffers` as fast as the client reads, and end the request."""
        self._write_head(response_head, b"Content-Length: %d\r\n" % sum(map(len, buffers)))
        await self._write_slices(buffers)
        self._end_request()

    def start_stream(self, response_head: bytes) -> None:
        """Begin a response of unknown length. In HTTP/1.0, closing the connection ends it."""
        self._write_head(response_head, b"Transfer-Encoding: chunked\r\n" * self._head.is_http11)

    async def write_chunk(self, *buffers: Buffer) -> None:
        """Send the concatenated `buffers`, which are not all empty, as part of a stream."""
        if self._head.is_http11:
            buffers = (b"%x\r\n" % sum(map(len, buffers)), *buffers, b"\r\n")
        await self._write_slices(buffers)

    def end_stream(self, data: bytes) -> None:
        """Send `data` as the last part of a stream, and end the request."""
        self._write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data) if self._head.is_http11 else data)
        self._end_request()

    def stop(self) -> None:
        """Close the connection, after the response to the current request if there is one."""
        self._is_stopping = True
        if not self.is_serving and not self.is_lost:
            self._is_closing, self._is_ready = True, False
            self.deadline = monotonic() + _CLOSE_TIMEOUT_SECONDS
            self._transport.close()

    def abort(self) -> None:
        """Close the socket at once, and discard any unsent output."""
        self._is_closing, self._is_ready = True, False
        self._transport.abort()

    def _start_buffered_request(self) -> None:
        buffer = self._buffer
        if self.is_serving or self._is_writing_paused or self._is_closing or not buffer:
            return
        if (end := buffer.find(_HEAD_END, 0, MAX_HEAD_BYTES) + 4) >= 4:
            head = self._parser.parse_head(bytes(buffer[:end]))
        elif len(buffer) >= MAX_HEAD_BYTES:
            message = f"the request line and headers exceed {MAX_HEAD_BYTES:,} bytes"
            error = InvalidArgument(message, limit=MAX_HEAD_BYTES)
            head = RequestHead(error=error, error_status=431)
        elif buffer[:1].isupper() or buffer[0] in b"\r\n":
            return
        else:
            error = InvalidArgument("the request is not HTTP/1.1; this port may not have TLS")
            head = RequestHead(error=error, error_status=400)
        self._head, self.is_serving = head, True
        del buffer[:end]
        if 0 <= head.small_length <= len(buffer):
            body = LengthDecoder(head.small_length).take_data(buffer)
            self._resume_reading()
            self._handler.handle_small_request(self, head, body)
            return
        if head.error or head.page_path:
            head.keep_alive = False  # so an unauthenticated client holds no buffered input
        elif head.content_length != 0:
            length = head.content_length
            self._body = ChunkedDecoder() if length is None else LengthDecoder(length)
        self._needs_continue = head.expects_continue
        self._stall_allowance_seconds = limits.READ_TIMEOUT_SECONDS
        self._yield_time = monotonic() + _TIME_SLICE_SECONDS
        self._handler.handle_request(self, head)

    def _await_next_request(self) -> None:
        self.idle_since = now = monotonic()
        if self._buffer:
            self.deadline = now + limits.READ_TIMEOUT_SECONDS
            # One pipelined request per iteration, so that other connections are served between.
            self._loop.call_soon(self._start_buffered_request)
        else:
            self.deadline = now + connect_protocol.IDLE_TIMEOUT_SECONDS
            self._is_ready = not (self._is_writing_paused or self._is_closing)

    def _end_request(self) -> None:
        self.is_serving, self._body = False, None
        if self._is_stopping or self.is_lost:
            self.stop()
        elif self._keep_alive:
            self._await_next_request()
        else:
            # Closing with unread input would reset the connection and could discard the response.
            self._is_closing, self.deadline = True, monotonic() + limits.READ_TIMEOUT_SECONDS
            self._buffer.clear()
            self._resume_reading()
            if self._transport.can_write_eof():
                with suppress(RuntimeError):
                    self._transport.write_eof()
            elif not self._head.is_http11:
                self._transport.close()

    async def _wait_for_input(self) -> None:
        if self._needs_continue:
            self._needs_continue = False
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._input_event.clear()
        start_time = monotonic()
        try:
            async with asyncio.timeout(self._stall_allowance_seconds):
                await self._input_event.wait()
        except TimeoutError:
            raise DeadlineExceeded(
                f"the request body stalled for {limits.READ_TIMEOUT_SECONDS:g} s, or arrived at "
                f"under {limits.MIN_BODY_BYTES_PER_SECOND:,} bytes per second"
            ) from None
        self._stall_allowance_seconds -= monotonic() - start_time

    def _resume_reading(self) -> None:
        if self._is_reading_paused and len(self._buffer) < limits.READ_BUFFER_BYTES:
            self._is_reading_paused = False
            if not self._transport.is_closing():
                self._transport.resume_reading()

    def _write_head(self, response_head: bytes, framing_header: bytes) -> None:
        self._needs_continue = False
        self._keep_alive = self._head.keep_alive and not (self._body or self._is_stopping)
        close_header = b"" if self._keep_alive else b"Connection: close\r\n"
        self._write(b"%b%b%b\r\n" % (response_head, framing_header, close_header))

    async def _write_slices(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            view = memoryview(buffer)
            for start in range(0, len(view), _WRITE_SLICE_BYTES):
                self._write(view[start : start + _WRITE_SLICE_BYTES])
                if self._is_writing_paused:
                    await self._writable_event.wait()
                await self.yield_if_due()

    def _write(self, data: Buffer) -> None:
        try:
            self._transport.write(data)
        except RuntimeError:  # the socket has failed, and `connection_lost` is scheduled
            self._is_closing = True
