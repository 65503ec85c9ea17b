"""The asyncio gRPC connection: all tasks share one long-lived stream per server."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc

from amserve.api.errors import AmserveError, Unavailable
from amserve.api.messages import Request, RestoreRequest, WriteResponse
from amserve.transport.grpc_channel import build_metadata, check_not_forked, create_channel
from amserve.transport.grpc_options import STREAM_METHOD
from amserve.transport.grpc_status import classify_rpc_error
from amserve.transport.grpc_transfer import download_snapshot, upload_snapshot
from amserve.transport.multiplexer import Attempt, Multiplexer
from amserve.transport.retry import RetryState, get_remaining_seconds
from amserve.transport.routing import ShardRouter
from amserve.transport.settings import ConnectionSettings


class _Stream:
    """One Stream RPC, with a sender task and a receiver task."""

    def __init__(self, channel: Any, address: str, settings: ConnectionSettings) -> None:
        self._address = address
        self._send_event = asyncio.Event()
        self.multiplexer = Multiplexer(self._send_event.set)
        self._rpc: Any = channel.stream_stream(STREAM_METHOD)(metadata=build_metadata(settings))
        self.tasks = list(map(asyncio.create_task, [self._run_sender(), self._run_receiver()]))

    def close(self, error: AmserveError) -> None:
        self.multiplexer.fail_attempts(error)
        self._rpc.cancel()
        for task in self.tasks:
            task.cancel()

    async def _run_sender(self) -> None:
        # The receiver reports why the stream ended.
        with suppress(grpc.RpcError, asyncio.InvalidStateError):
            while True:
                self._send_event.clear()
                while message := self.multiplexer.pop_message():
                    await self._rpc.write(message)
                await self._send_event.wait()

    async def _run_receiver(self) -> None:
        rpc_error = None
        try:
            while (message := await self._rpc.read()) is not grpc.aio.EOF:
                self.multiplexer.receive_message(message)
        except grpc.RpcError as error:
            rpc_error = error
        finally:
            self.close(classify_rpc_error(rpc_error, self._address))


class AsyncGrpcConnection:
    """The asynchronous counterpart of `Backend`, bound to the event loop that created it.

    Args:
        settings: Addresses, credentials and timeouts. No request is sent on construction.
    """

    def __init__(self, settings: ConnectionSettings) -> None:
        self._router = ShardRouter(settings)
        self.build_list_requests = self._router.build_list_requests
        self._loop = asyncio.get_running_loop()
        self._channels = {
            address: create_channel(address, settings, grpc.aio) for address in settings.addresses
        }
        self._streams: dict[str, _Stream] = {}
        self._closed = False

    async def execute(self, request: Request) -> Any:
        """Send `request`, with retries, and return its response."""
        retry = RetryState(request, self._router)
        while True:
            multiplexer, future = self._get_multiplexer(retry.address), self._loop.create_future()

            def resolve_future(_: None, future: asyncio.Future[None] = future) -> None:
                if not future.done():
                    future.set_result(None)

            attempt = Attempt(request, retry.deadline, resolve_future)
            multiplexer.add_attempt(attempt)
            timeout = get_remaining_seconds(retry.deadline)
            try:
                await (asyncio.wait_for(future, timeout) if timeout else future)
            except TimeoutError:
                raise retry.record_timeout() from None
            finally:
                if not attempt.done:
                    multiplexer.cancel_attempt(attempt)
            if not isinstance(attempt.outcome, AmserveError):
                return retry.record_success(attempt.outcome)
            await asyncio.sleep(retry.prepare_retry(attempt.outcome))

    async def snapshot(self, name: str, path: Path, include_training_rows: bool) -> None:
        """Download the channel `name` to `path`, in a thread because file I/O blocks."""
        self._check_open()
        await asyncio.to_thread(download_snapshot, self._router, name, path, include_training_rows)

    async def restore(self, request: RestoreRequest, path: Path) -> WriteResponse:
        """Upload `path` as `request.channel`, in a thread because file I/O blocks."""
        self._check_open()
        return await asyncio.to_thread(upload_snapshot, self._router, request, path)

    async def close(self) -> None:
        """Fail the pending requests with Unavailable and close the gRPC channels, from any loop."""
        if self._closed:
            return
        self._closed = True
        if self._loop.is_running() and self._loop is not asyncio.get_running_loop():
            closing = asyncio.run_coroutine_threadsafe(self._close_channels(), self._loop)
            await asyncio.wrap_future(closing)
        else:
            await self._close_channels()

    async def _close_channels(self) -> None:
        for stream in self._streams.values():
            with suppress(RuntimeError):  # a closed loop cannot wake the stream's tasks
                stream.close(Unavailable("the database is closed"))
            if self._loop.is_running():
                await asyncio.wait(stream.tasks)
        for channel in self._channels.values():
            await channel.close()

    def _get_multiplexer(self, address: str) -> Multiplexer:
        self._check_open()
        stream = self._streams.get(address)
        if stream is None or stream.multiplexer.failure:
            stream = _Stream(self._channels[address], address, self._router.settings)
            self._streams[address] = stream
        return stream.multiplexer

    def _check_open(self) -> None:
        check_not_forked()
        if self._closed:
            raise Unavailable("the database is closed")
        if asyncio.get_running_loop() is not self._loop:
            raise Unavailable("this connection belongs to another event loop; connect in this one")
