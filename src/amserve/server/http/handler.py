"""Connect calls: decodes their bodies, delegates to `Services` and encodes their outcomes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from time import perf_counter
from typing import Any

from amserve.api.errors import AmserveError, DeadlineExceeded, Unauthenticated
from amserve.api.messages import MutationRequest
from amserve.server import console
from amserve.server.admission import AdmissionController, Permit
from amserve.server.authorization import Caller
from amserve.server.http import limits
from amserve.server.http.connection import HttpConnection
from amserve.server.http.messages import MessageBuffer, StreamContext
from amserve.server.http.recall_batcher import RecallBatcher
from amserve.server.http.request_head import HEALTH_PATHS, RequestHead
from amserve.server.http.responses import encode_end_frame, encode_error_response, format_head
from amserve.server.http.unary_call import UnaryCall
from amserve.server.pending_call import to_public_error
from amserve.server.services import Services
from amserve.server.unary_response import MAX_INLINE_ROWS, check_response_size

# Per byte of the response: its encoded form, and for JSON also the objects and the text.
_PROTO_COPY_COUNT, _JSON_COPY_COUNT = 1, 8


class ConnectHandler:
    """Serves the requests of every HTTP connection.

    Args:
        services: Serves the calls.
        is_ready: Returns whether /readyz reports success.
    """

    def __init__(self, services: Services, is_ready: Callable[[], bool]) -> None:
        self._services = services
        self._dispatcher, self._authorizer = services.dispatcher, services.authorizer
        self._is_ready = is_ready
        self._recalls = RecallBatcher(self._dispatcher, self._complete_call)
        # Separate, so that a multipart request that is too large is not reported as overload.
        max_streams = self._dispatcher.admission.max_streams
        self._stream_buffers = AdmissionController(0, max_streams, limits.STREAM_BUFFER_BYTES)

    def handle_small_request(
        self, connection: HttpConnection, head: RequestHead, body: bytes
    ) -> None:
        call = UnaryCall(connection, head)
        try:
            call.decode_body(body)
            call.request = self._authorizer.authorize(call.request, call.caller)
        except Exception as error:
            self._reject_call(call, error)
            return
        if head.verb == "recall":
            self._recalls.add_call(call)
        else:
            self._execute_call(call)

    def handle_request(self, connection: HttpConnection, head: RequestHead) -> None:
        call = UnaryCall(connection, head)
        if isinstance(head.error, Unauthenticated):
            self._authorizer.record_refusal(head.error, head.verb, call.caller)
        if head.page_path in HEALTH_PATHS:
            is_healthy = head.page_path == "/healthz" or self._is_ready()
            status, text = (200, b"200 OK") if is_healthy else (503, b"503 Service Unavailable")
            connection.send_response(format_head(status, "text/plain"), text)
        elif head.page_path:
            media_type, content = console.load_files()[head.page_path]
            response_head = format_head(200, media_type) + console.SECURITY_HEADERS
            connection.send_response(response_head, content)
        elif head.is_stream and not head.error_status:
            connection.start_task(self._serve_stream(connection, head, call.caller))
        elif head.error:
            self._record_rejection(head, head.error, perf_counter())
            connection.send_response(*encode_error_response(head.error, head.error_status))
        else:
            connection.start_task(self._read_and_execute(call))

    def _execute_call(self, call: UnaryCall) -> None:
        outcome = self._dispatcher.try_execute_inline(call.request, call.arrival_time, "http")
        self._complete_call(call, outcome)

    def _complete_call(self, call: UnaryCall, outcome: Any) -> None:
        """Send `outcome`, or queue the call if it is None. Never raises."""
        try:
            if call.connection.is_lost or call.try_send_outcome(outcome):
                call.release_permit()
                return
            call.permit = permit = call.permit or Permit(self._dispatcher.admission)
            permit.take_slot()
            if outcome is None:
                self._queue_call(call, permit)
            else:
                call.connection.start_task(self._send_large_response(call, permit, outcome))
        except Exception as error:
            self._reject_call(call, error)

    def _reject_call(self, call: UnaryCall, error: Exception) -> None:
        call.release_permit()
        call.try_send_outcome(self._record_rejection(call.head, error, call.arrival_time))

    def _queue_call(self, call: UnaryCall, permit: Permit) -> None:
        """Queue `call` with callbacks, since a task would add to the latency of a small write."""
        connection, head, timer = call.connection, call.head, None

        def send_outcome(outcome: Any) -> None:
            if pending.cancelled:
                permit.release()
                return
            cancel_call()
            self._complete_call(call, outcome)

        def cancel_call() -> None:
            pending.cancelled, connection.cancel_request = True, None
            if timer:
                timer.cancel()

        def send_timeout() -> None:
            cancel_call()
            call.try_send_outcome(_build_timeout_error(head))  # the dispatcher counts the call

        pending = self._services.queue_request(
            call.request, call.caller, permit, call.arrival_time, head.timeout, send_outcome
        )
        connection.cancel_request = cancel_call
        if head.timeout:
            delay = call.arrival_time + head.timeout - perf_counter()
            timer = asyncio.get_running_loop().call_later(delay, send_timeout)

    async def _read_and_execute(self, call: UnaryCall) -> None:
        connection, head = call.connection, call.head
        # A small read is never shed, so the body is buffered before its call takes a slot.
        call.permit = permit = Permit(self._dispatcher.admission)
        buffer = MessageBuffer(connection, permit, head.is_gzip)
        try:
            async with _enforce_timeout(head, call.arrival_time):
                while data := await connection.read_body():
                    if buffer.byte_count + len(data) > limits.SMALL_BODY_BYTES:
                        permit.take_slot()
                    await buffer.append(data)
                limit = limits.SMALL_BODY_BYTES if head.is_json else limits.INLINE_PROTO_BYTES
                await _run_function(
                    lambda: call.decode_body(buffer.take_message()), buffer.byte_count <= limit
                )
            call.request = self._authorizer.authorize(call.request, call.caller)
        except asyncio.CancelledError:
            permit.release()
            raise
        except Exception as error:
            self._reject_call(call, error)
        else:
            self._execute_call(call)

    async def _send_large_response(self, call: UnaryCall, permit: Permit, response: Any) -> None:
        is_quick = response.row_count <= MAX_INLINE_ROWS and call.packed and not call.head.is_json
        with permit:
            try:
                byte_count = await _run_function(partial(check_response_size, response), is_quick)
                copy_count = _JSON_COPY_COUNT if call.head.is_json else _PROTO_COPY_COUNT
                if not isinstance(call.request, MutationRequest):  # an applied write is not shed
                    permit.reserve(byte_count * copy_count)
                is_quick &= byte_count <= limits.INLINE_PROTO_BYTES
                buffers = await _run_function(
                    partial(call.encode_large_response, response), is_quick
                )
            except Exception as error:
                self._reject_call(call, error)
            else:
                await call.connection.send_large_response(call.head.response_head, buffers)

    async def _serve_stream(
        self, connection: HttpConnection, head: RequestHead, caller: Caller
    ) -> None:
        arrival_time, error = perf_counter(), None
        context = StreamContext(connection, head, self._stream_buffers)
        try:
            if head.error:
                raise head.error
            async with _enforce_timeout(head, arrival_time):
                await self._services.serve_stream(head.verb, context, caller)
        except Exception as failure:
            error = self._record_rejection(head, failure, arrival_time)
        context.finish(encode_end_frame(error))

    def _record_rejection(
        self, head: RequestHead, failure: Exception, arrival_time: float
    ) -> AmserveError:
        error = to_public_error(failure)
        self._dispatcher.record_rejection(head.verb, error, arrival_time, "http")
        return error


async def _run_function[T](function: Callable[[], T], is_quick: bool) -> T:
    """Return `function()`, called in a thread unless it `is_quick`."""
    return function() if is_quick else await asyncio.to_thread(function)


def _build_timeout_error(head: RequestHead) -> DeadlineExceeded:
    return DeadlineExceeded(f"{head.verb} exceeded timeout={head.timeout:g} s")


@asynccontextmanager
async def _enforce_timeout(head: RequestHead, arrival_time: float) -> AsyncIterator[None]:
    """Cancel the block and raise DeadlineExceeded at the timeout in `head`, if it has one."""
    try:
        async with asyncio.timeout(head.timeout and arrival_time + head.timeout - perf_counter()):
            yield
    except TimeoutError:
        raise _build_timeout_error(head) from None
