"""Reading of whole messages from a request body, within the limits on size and memory."""

import asyncio
import zlib
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from amserve.api.errors import InvalidArgument
from amserve.server.admission import AdmissionController, Permit
from amserve.server.http import json_codec, limits
from amserve.server.http.connection import HttpConnection
from amserve.server.http.request_head import RequestHead, build_size_error
from amserve.transport.codecs import parse_proto
from amserve.transport.connect_protocol import COMPRESSED_FLAG, FRAME_PREFIX, METHODS
from amserve.transport.grpc_options import MAX_MESSAGE_BYTES

# A message is in memory as its received pieces, as their concatenation, and as a protobuf object.
_COPY_COUNT = 3
_INFLATE_STEP_BYTES = 128 << 10
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS


class MessageBuffer:
    """Collects one message. Memory is reserved as bytes arrive, so a stalled client holds little.

    Args:
        connection: The connection that it arrives on.
        permit: Where its memory is reserved.
        is_gzip: Whether the bytes are compressed.

    Attributes:
        byte_count: Size of the decompressed message so far.
    """

    def __init__(self, connection: HttpConnection, permit: Permit, is_gzip: bool) -> None:
        self.byte_count = 0
        self._connection = connection
        self._permit = permit
        self._pieces: list[bytes] = []
        self._tail = bytearray()  # coalesces small pieces, whose objects would outweigh their bytes
        self._inflater = zlib.decompressobj(_GZIP_WINDOW_BITS) if is_gzip else None
        self._received_bytes = 0

    async def append(self, data: bytes) -> None:
        """Add received `data`, or raise an AmserveError if the message exceeds a limit."""
        self._received_bytes += len(data)
        if self._received_bytes > MAX_MESSAGE_BYTES:
            raise build_size_error()
        if (inflater := self._inflater) is None:
            self._append_piece(data)
            return
        try:
            while piece := inflater.decompress(data, _INFLATE_STEP_BYTES):
                self._append_piece(piece)
                data = inflater.unconsumed_tail
                await self._connection.yield_if_due()
        except zlib.error as error:
            raise InvalidArgument(f"the message is not gzip data: {error}") from None
        if inflater.unused_data:
            raise InvalidArgument("the gzip data has trailing bytes")

    def take_message(self) -> bytes:
        """Return the whole message, and empty the buffer. May be called in a thread."""
        if self._inflater and self._received_bytes and not self._inflater.eof:
            raise InvalidArgument("the gzip data is truncated")
        pieces, self._pieces = self._pieces, []
        return b"".join([*pieces, bytes(self._tail)])

    def _append_piece(self, piece: bytes) -> None:
        self.byte_count += len(piece)
        if self.byte_count > MAX_MESSAGE_BYTES:
            raise build_size_error()
        self._permit.reserve(_COPY_COUNT * len(piece))
        if len(piece) >= limits.SMALL_BODY_BYTES and not self._tail:
            self._pieces.append(piece)
            return
        self._tail += piece
        if len(self._tail) >= limits.SMALL_BODY_BYTES:
            self._pieces.append(bytes(self._tail))
            self._tail.clear()


class StreamContext:
    """A Connect stream with the `read` and `write` of a gRPC servicer context.

    Args:
        connection: The connection whose current request is the stream.
        head: That request's head.
        buffers: Limits the memory of partly received messages.
    """

    def __init__(
        self, connection: HttpConnection, head: RequestHead, buffers: AdmissionController
    ) -> None:
        self._connection = connection
        self._head = head
        self._buffers = buffers
        method = METHODS[head.verb]
        self._request_type = GetMessageClass(method.input_type)
        self._response_type = GetMessageClass(method.output_type)
        self._unread = memoryview(b"")
        self._is_started = self._is_mid_frame = False

    async def read(self) -> Any:
        """Return the next message as binary protobuf, or `grpc.aio.EOF` after the last."""
        await self._connection.yield_if_due()
        if not await self._has_input():
            return grpc.aio.EOF
        prefix = b""
        while len(prefix) < FRAME_PREFIX.size:
            prefix += await self._read_bytes(FRAME_PREFIX.size - len(prefix))
        flags, remaining_bytes = FRAME_PREFIX.unpack(prefix)
        if flags not in (0, COMPRESSED_FLAG * self._head.is_gzip):
            raise InvalidArgument(f"a message of the stream has the invalid flags {flags:#04x}")
        if remaining_bytes > MAX_MESSAGE_BYTES:
            raise build_size_error()
        with self._buffers.admit() as permit:
            buffer = MessageBuffer(self._connection, permit, bool(flags))
            while remaining_bytes:
                await buffer.append(data := await self._read_bytes(remaining_bytes))
                remaining_bytes -= len(data)
            # If the body has ended, the response can keep the connection open.
            await self._has_input(wait=False)
            if not self._head.is_json:
                return buffer.take_message()
            return await asyncio.to_thread(self._convert_request, buffer)

    async def write(self, data: bytes) -> None:
        """Send the binary protobuf message `data`, and wait until the client is reading."""
        if self._head.is_json:
            data = await asyncio.to_thread(self._convert_response, data)
        self._start_response()
        self._is_mid_frame = True
        await self._connection.write_chunk(FRAME_PREFIX.pack(0, len(data)), data)
        self._is_mid_frame = False

    def finish(self, end_frame: bytes) -> None:
        """End the response with `end_frame`, or abort it if a `write` was interrupted."""
        if self._is_mid_frame:
            self._connection.abort()
        else:
            self._start_response()
            self._connection.end_stream(end_frame)

    def _start_response(self) -> None:
        if not self._is_started:
            self._is_started = True
            self._connection.start_stream(self._head.response_head)

    async def _has_input(self, wait: bool = True) -> bool:
        if not self._unread:
            self._unread = memoryview(await self._connection.read_body(wait))
        return bool(self._unread)

    async def _read_bytes(self, max_bytes: int) -> bytes:
        if not await self._has_input():
            raise InvalidArgument("the stream ends inside a message")
        data, self._unread = self._unread[:max_bytes], self._unread[max_bytes:]
        return bytes(data)

    def _convert_request(self, buffer: MessageBuffer) -> bytes:
        proto = json_codec.parse_json(self._request_type, buffer.take_message())
        return bytes(proto.SerializeToString())

    def _convert_response(self, data: bytes) -> bytes:
        return json_codec.encode_json(parse_proto(self._response_type, data))
