"""gRPC method handlers, which authenticate, delegate to `Services` and map errors to statuses."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from amserve.api.errors import AmserveError, Unauthenticated
from amserve.server.authorization import Caller
from amserve.server.pending_call import to_public_error
from amserve.server.services import Services
from amserve.server.unary_response import (
    check_response_size,
    encode_large_response,
    is_small_response,
)
from amserve.transport.codecs import REQUEST_CODECS, parse_proto, requests_packed_vectors, to_proto
from amserve.transport.connect_protocol import METHODS
from amserve.transport.grpc_status import set_error_status

# Takes the verb, the request bytes or their iterator, the context and the caller.
type _Method = Callable[[str, Any, Any, Caller], Awaitable[bytes | None]]


class GrpcHandlers:
    """Handlers that take bytes, so nothing is parsed before authentication.

    Args:
        services: Serves the calls.
    """

    def __init__(self, services: Services) -> None:
        self._services = services
        self._dispatcher = services.dispatcher
        self._authorizer = services.authorizer

    def build_handlers(self) -> list[grpc.GenericRpcHandler]:
        """Return one generic handler for each service in the proto."""
        # On the wire, a stream in one direction is a bidirectional one with a single message.
        streaming: tuple[Any, _Method] = grpc.stream_stream_rpc_method_handler, self._handle_stream
        unary: tuple[Any, _Method] = grpc.unary_unary_rpc_method_handler, self._handle_unary
        services: dict[str, dict[str, Any]] = {}
        for verb, method in METHODS.items():
            is_streaming = method.client_streaming or method.server_streaming
            create_handler, handle = streaming if is_streaming else unary
            methods = services.setdefault(method.containing_service.full_name, {})
            methods[method.name] = create_handler(self._wrap_method(verb, handle))
        return [grpc.method_handlers_generic_handler(*service) for service in services.items()]

    def _wrap_method(self, verb: str, method: _Method) -> Callable[[Any, Any], Awaitable[Any]]:
        """Return `method` with authentication and the mapping of errors to statuses."""

        async def handle_call(data: Any, context: Any) -> bytes | None:
            arrival_time = time.perf_counter()
            try:
                return await method(verb, data, context, self._authenticate(verb, context))
            except grpc.aio.BaseError:
                return None  # the client has disconnected
            except Exception as failure:
                error = to_public_error(failure)
                set_error_status(context, error)
                self._dispatcher.record_rejection(verb, error, arrival_time)
            return None

        return handle_call

    def _authenticate(self, verb: str, context: Any) -> Caller:
        try:
            digest = self._authorizer.keys.authenticate(context.invocation_metadata())
        except Unauthenticated as error:
            self._authorizer.record_refusal(error, verb, Caller("grpc", context.peer(), ""))
            raise
        return Caller("grpc", context.peer(), digest)

    async def _handle_unary(
        self, verb: str, data: bytes, context: Any, caller: Caller
    ) -> bytes | None:
        dispatcher, arrival_time = self._dispatcher, time.perf_counter()
        proto = parse_proto(REQUEST_CODECS[verb].proto, data)
        request, packed = REQUEST_CODECS[verb].read(proto), requests_packed_vectors(proto)
        del proto  # free this copy before the request is queued
        request = self._authorizer.authorize(request, caller)
        outcome = dispatcher.try_execute_inline(request, arrival_time)
        if outcome is None:
            with dispatcher.admission.admit() as permit:
                permit.reserve(2 * len(data))  # gRPC's copies
                future, timeout = asyncio.Future[Any](), context.time_remaining()
                pending = self._services.queue_request(
                    request, caller, permit, arrival_time, timeout, future.set_result
                )
                permit.hold_until(future)
                try:
                    outcome = await asyncio.shield(future)
                finally:
                    pending.cancelled = True
        if isinstance(outcome, AmserveError):
            set_error_status(context, outcome)
            return None
        if is_small_response(outcome):
            return bytes(to_proto(outcome, packed).SerializeToString())

        def encode_response() -> bytes:
            check_response_size(outcome)
            return b"".join(encode_large_response(outcome, packed))

        return await asyncio.to_thread(encode_response)

    async def _handle_stream(self, verb: str, _: Any, context: Any, caller: Caller) -> None:
        await self._services.serve_stream(verb, context, caller)
