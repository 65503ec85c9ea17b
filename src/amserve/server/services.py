"""The methods of the proto, independent of the transport that frames their messages."""

import asyncio
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from amserve.api.errors import AmserveError, CapacityExceeded, InvalidArgument, Unavailable
from amserve.api.messages import Request, SnapshotRequest
from amserve.engine.idempotency import add_queue_time
from amserve.runtime.files import TEMPORARY_PREFIX
from amserve.server.admission import Permit
from amserve.server.audit import record_action
from amserve.server.authorization import Authorizer, Caller
from amserve.server.dispatch import Dispatcher
from amserve.server.pending_call import PendingCall
from amserve.server.stream import StreamHandler
from amserve.storage.disk_space import describe_error
from amserve.transport.chunking import estimate_message_bytes
from amserve.transport.codecs import REQUEST_CODECS, parse_proto, to_proto
from amserve.v1 import amserve_pb2 as pb


class Services:
    """The Data and Admin services.

    Args:
        dispatcher: Executes the requests.
        authorizer: Checks each request first.
        stopping: Done when the server begins to shut down.
    """

    def __init__(
        self, dispatcher: Dispatcher, authorizer: Authorizer, stopping: asyncio.Future[None]
    ) -> None:
        self.dispatcher = dispatcher
        self.authorizer = authorizer
        self._stopping = stopping
        # A snapshot or a restore makes a second copy of a channel, so only one does at a time.
        self._copy_lock = asyncio.Lock()

    def queue_request(
        self,
        request: Request,
        caller: Caller,
        permit: Permit,
        arrival_time: float,
        timeout: float | None,
        on_complete: Callable[[Any], object],
    ) -> PendingCall:
        """Queue a unary request, and return the call through which it can be cancelled.

        Args:
            request: An authorized request that `Dispatcher.try_execute_inline` did not execute.
            caller: Who sent it.
            permit: Its admission, which the caller must hold until `on_complete` is called.
            arrival_time: `time.perf_counter()` at its arrival.
            timeout: Seconds within which it must start, or None.
            on_complete: Receives the response or the error, which the metrics count.

        Raises:
            AmserveError: The request was rejected before it was queued, and is not counted.
        """
        origin = caller.client, caller.transport, self.authorizer.get_key_name(caller)
        pending = PendingCall([request], arrival_time, timeout, on_complete, *origin)
        permit.reserve(estimate_message_bytes(request))
        self.dispatcher.submit_call(pending, permit)
        return pending

    async def serve_stream(self, verb: str, context: Any, caller: Caller) -> None:
        """Serve a call of a streaming method.

        Args:
            verb: "stream", "snapshot" or "restore".
            context: Has the `read` and `write` of a `grpc.aio.ServicerContext`, for bytes.
            caller: Who sent it.
        """
        dispatcher = self.dispatcher
        if verb == "stream":
            with dispatcher.admission.admit_stream():
                handler = StreamHandler(dispatcher, self.authorizer, context, caller)
                await handler.serve_requests(self._stopping)
            return
        arrival_time = time.perf_counter()
        with dispatcher.admission.admit_transfer():
            if (data := await context.read()) is grpc.aio.EOF:
                raise InvalidArgument(f"the {verb} request is empty")
            proto = parse_proto(REQUEST_CODECS[verb].proto, data)
            request, response = REQUEST_CODECS[verb].read(proto), None
            self.authorizer.authorize(request, caller)
            key_name = self.authorizer.get_key_name(caller)
            try:
                if verb == "snapshot":
                    await self._send_snapshot(request, context)
                else:
                    with self._create_scratch_file() as path:
                        await self._receive_file(path, proto.data, context)
                        response = await self._restore_channel(request, path, arrival_time)
            except BaseException as error:
                outcome = error if isinstance(error, AmserveError) else Unavailable()
                record_action(key_name, request, outcome, caller.transport)
                raise
        record_action(key_name, request, response, caller.transport)
        seconds = time.perf_counter() - arrival_time
        dispatcher.record_outcome(request, response, seconds, caller.transport)
        if response is not None:
            await context.write(to_proto(response).SerializeToString())

    async def _send_snapshot(self, request: SnapshotRequest, context: Any) -> None:
        run_in_thread = self.dispatcher.run_in_thread
        # After a cancellation, the generator may still be running in a thread.
        engine, chunks_lock = self.dispatcher.engine, threading.Lock()
        chunks = engine.stream_snapshot(request.channel, request.include_training_rows)

        def encode_next_chunk() -> bytes:
            with chunks_lock:
                return pb.SnapshotChunk(data=next(chunks, b"")).SerializeToString()

        def close_chunks() -> None:
            with chunks_lock:
                chunks.close()

        try:
            async with self._copy_lock:
                data = await run_in_thread(encode_next_chunk)
            while data:
                await context.write(data)
                data = await run_in_thread(encode_next_chunk)
        finally:
            asyncio.get_running_loop().run_in_executor(None, close_chunks)

    async def _receive_file(self, path: Path, chunk: bytes, context: Any) -> None:
        limit = self.dispatcher.engine.quota.limit
        with path.open("wb") as file:
            while True:
                if file.tell() + len(chunk) > limit:
                    message = f"the snapshot exceeds max_memory={limit:,} bytes"
                    raise CapacityExceeded(message, argument="max_memory", limit=limit)
                await self.dispatcher.run_in_thread(file.write, chunk)
                if (data := await context.read()) is grpc.aio.EOF:
                    return
                chunk = parse_proto(pb.RestoreRequest, data).data

    async def _restore_channel(self, request: Any, path: Path, arrival_time: float) -> Any:
        dispatcher = self.dispatcher
        async with self._copy_lock:
            add_queue_time(request, arrival_time)
            task = asyncio.create_task(
                dispatcher.run_in_thread(dispatcher.engine.restore, request, path)
            )
            try:
                return await asyncio.shield(task)
            except asyncio.CancelledError:
                # A restore that has started needs its file and the lock until it ends.
                await asyncio.gather(task, return_exceptions=True)
                raise

    @contextmanager
    def _create_scratch_file(self) -> Iterator[Path]:
        scratch_directory = self.dispatcher.engine.log.scratch_directory
        try:
            directory = tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=scratch_directory)
            try:
                yield Path(directory, "snapshot")
            finally:
                # Deleting a large file would block the event loop.
                asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, directory, True)
        except OSError as error:
            message = f"the server cannot write the snapshot file: {describe_error(error)}"
            raise Unavailable(message) from error
