"""The server's end of one Stream RPC, which multiplexes many requests."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import grpc
import msgspec

from amserve.api.errors import AmserveError, InvalidArgument, Unavailable
from amserve.api.messages import Request, slice_rows
from amserve.api.validation import check_size
from amserve.server.admission import Permit
from amserve.server.authorization import Authorizer, Caller
from amserve.server.dispatch import Dispatcher
from amserve.server.pending_call import PendingCall
from amserve.transport.chunking import MESSAGE_BYTES, estimate_message_bytes, split_message
from amserve.transport.codecs import REQUEST_CODECS, parse_proto, requests_packed_vectors
from amserve.transport.envelope import encode_envelope, encode_error_envelope
from amserve.v1 import amserve_pb2 as pb

# The longest that a response is buffered while the other requests of its message are processed.
_FLUSH_SECONDS = 0.0003
# Encoding a part of this many rows blocks the event loop for about 1 ms.
_MAX_PART_ROWS = 2048
_MAX_ENCODING_SECONDS = 0.001
# These two bound the memory of a client that never ends its requests, or never reads.
_MAX_REJECTED_IDS = 4096
_MAX_QUEUED_RESPONSES = 32

# The serialized parts of one response, each with whether more follow.
type _ResponseParts = Iterator[tuple[bytes, bool]]


class _OpenRequest(msgspec.Struct):
    """A request from its first part to its response. `pending` is set once all parts are in."""

    permit: Permit
    arrival_time: float
    timeout: float
    packed: bool
    parts: list[Request] = msgspec.field(default_factory=list)
    row_count: int = 0
    pending: PendingCall | None = None
    has_outcome: bool = False


class StreamHandler:
    """Reads the requests of one stream, dispatches them and writes their responses.

    Args:
        dispatcher: Executes the requests.
        authorizer: Checks each request first.
        context: The stream, with the `read` and `write` methods of `grpc.aio.ServicerContext`.
        caller: Who opened the stream.
    """

    def __init__(
        self, dispatcher: Dispatcher, authorizer: Authorizer, context: Any, caller: Caller
    ) -> None:
        self._caller, self._transport = caller, caller.transport
        self._dispatcher, self._authorizer = dispatcher, authorizer
        self._context = context
        self._open_requests: dict[int, _OpenRequest] = {}
        self._rejected_ids: set[int] = set()  # multipart requests whose later parts are discarded
        # Sent round-robin, one part at a time, so that a large response delays no other.
        self._send_queue: deque[_ResponseParts] = deque()
        self._write_lock = asyncio.Lock()
        self._send_event = asyncio.Event()
        self._is_reading = True

    async def serve_requests(self, stopping: asyncio.Future[None]) -> None:
        """Serve until the client half-closes or `stopping` is done, then drain the responses."""
        reader = asyncio.create_task(self._run_reader())
        writer = asyncio.create_task(self._run_writer())
        try:
            await asyncio.wait([reader, writer, stopping], return_when=asyncio.FIRST_COMPLETED)
            if not reader.done():
                async with self._write_lock:
                    reader.cancel()
            else:
                reader.result()
            self._is_reading = False
            for call_id, request in list(self._open_requests.items()):
                if request.pending is None:
                    self._close_request(call_id)
            self._send_event.set()
            await writer
            if stopping.done():
                raise Unavailable("the server is stopping")
        finally:
            for task in (reader, writer):
                task.cancel()
                # Retrieving the exception keeps asyncio from logging it.
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._is_reading = False
            for call_id in list(self._open_requests):
                self._close_request(call_id)
            self._send_queue.clear()

    async def _run_reader(self) -> None:
        context, clock = self._context, time.perf_counter
        while (data := await context.read()) is not grpc.aio.EOF:
            arrival_time = flush_time = clock()
            for call in parse_proto(pb.StreamRequest, data).calls:
                request = self._open_requests.get(call.call_id)
                if request and request.pending and not call.cancel:
                    raise InvalidArgument(f"call_id {call.call_id} is in use", argument="call_id")
                try:
                    self._accept_call(call, arrival_time)
                except AmserveError as error:
                    self._reject_call(call, error, arrival_time)
                if clock() - flush_time > _FLUSH_SECONDS:
                    await self._send_message()
                    await asyncio.sleep(0)
                    flush_time = clock()
            await self._send_message()
            # Backpressure on a client that sends faster than it reads.
            while len(self._send_queue) > _MAX_QUEUED_RESPONSES:
                await self._send_message()

    def _accept_call(self, call: pb.Call, arrival_time: float) -> None:
        call_id, dispatcher = call.call_id, self._dispatcher
        if call.cancel or call_id in self._rejected_ids:
            self._close_request(call_id)
            if not call.more:
                self._rejected_ids.discard(call_id)
            return
        verb = call.WhichOneof("request")
        if verb is None:
            raise InvalidArgument("the Call has no request type that this server supports")
        proto = getattr(call, verb)
        part, request = REQUEST_CODECS[verb].read(proto), self._open_requests.get(call_id)
        if request is None:
            part = self._authorizer.authorize(part, self._caller)
            packed = requests_packed_vectors(proto)
            if (
                not call.more
                and (outcome := dispatcher.try_execute_inline(part, arrival_time, self._transport))
                is not None
            ):
                self._send_queue.append(_encode_outcome(call_id, outcome, packed))
                return
            request = _OpenRequest(dispatcher.admission.admit(), arrival_time, call.timeout, packed)
            self._open_requests[call_id] = request
        request.row_count += part.row_count
        check_size(request.row_count, 0)
        request.permit.reserve(estimate_message_bytes(part))
        request.parts.append(part)
        if not call.more:
            self._dispatch_request(call_id, request)

    def _dispatch_request(self, call_id: int, request: _OpenRequest) -> None:
        def queue_response(outcome: Any) -> None:
            request.has_outcome = True
            if self._open_requests.get(call_id) is request:
                self._send_queue.append(self._generate_response(call_id, request, outcome))
                self._send_event.set()
            else:
                request.permit.release()

        key_name = self._authorizer.get_key_name(self._caller)
        timing = request.arrival_time, request.timeout
        pending = PendingCall(
            request.parts, *timing, queue_response, self, self._transport, key_name
        )
        self._dispatcher.submit_call(pending, request.permit)
        request.pending, request.parts = pending, []

    def _generate_response(
        self, call_id: int, request: _OpenRequest, outcome: Any
    ) -> _ResponseParts:
        """Yield the response's parts. The request holds its permit until the last one."""
        for data, has_more in _encode_outcome(call_id, outcome, request.packed):
            if self._open_requests.get(call_id) is not request:
                return
            if not has_more:
                self._close_request(call_id)
            yield data, has_more

    def _reject_call(self, call: pb.Call, error: AmserveError, arrival_time: float) -> None:
        verb = call.WhichOneof("request") or "unknown"
        self._dispatcher.record_rejection(verb, error, arrival_time, self._transport)
        self._close_request(call.call_id)
        if call.more:
            if len(self._rejected_ids) >= _MAX_REJECTED_IDS:
                message = f"over {_MAX_REJECTED_IDS:,} rejected multipart requests are unfinished"
                raise InvalidArgument(message, limit=_MAX_REJECTED_IDS)
            self._rejected_ids.add(call.call_id)
        self._send_queue.append(_encode_outcome(call.call_id, error, True))

    def _close_request(self, call_id: int) -> None:
        if request := self._open_requests.pop(call_id, None):
            if request.pending:
                request.pending.cancelled = True
            if not request.pending or request.has_outcome:
                request.permit.release()

    async def _run_writer(self) -> None:
        while self._is_reading or self._open_requests or self._send_queue:
            await self._send_event.wait()
            self._send_event.clear()
            while self._send_queue:
                await self._send_message()

    async def _send_message(self) -> None:
        """Send one message. The writer task sends the remainder, so that reading can continue."""
        if not self._send_queue:
            return
        async with self._write_lock:
            envelopes, size, queue = [], 0, self._send_queue
            end_time = time.perf_counter() + _MAX_ENCODING_SECONDS
            while queue and size < MESSAGE_BYTES:
                parts = queue.popleft()
                data, has_more = next(parts, (b"", False))
                envelopes.append(data)
                size += len(data)
                if has_more:
                    queue.append(parts)
                    if time.perf_counter() > end_time:
                        break
            if size:
                await self._context.write(b"".join(envelopes))
        if queue:
            await asyncio.sleep(0)  # a write need not yield to the event loop
            self._send_event.set()


def _encode_outcome(call_id: int, outcome: Any, packed: bool) -> _ResponseParts:
    if isinstance(outcome, AmserveError):
        yield encode_error_envelope(call_id, outcome), False
        return
    row_count = outcome.row_count
    for start in range(0, row_count or 1, _MAX_PART_ROWS):
        stop = start + _MAX_PART_ROWS
        block = slice_rows(outcome, start, stop) if row_count > _MAX_PART_ROWS else outcome
        for part, has_more in split_message(block):
            has_more = has_more or stop < row_count
            yield encode_envelope(call_id, part, has_more, packed=packed), has_more
