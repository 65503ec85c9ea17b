"""The asyncio HTTP connection: each request takes a keep-alive socket from a bounded pool."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from amserve.api.errors import AmserveError, Unavailable
from amserve.api.messages import ReadRequest, RecallRequest, Request, RestoreRequest, WriteResponse
from amserve.transport import http_calls
from amserve.transport.http_aio_socket import AsyncSocketPool
from amserve.transport.http_connection import BlockingClient
from amserve.transport.http_endpoint import Endpoint, create_endpoints
from amserve.transport.recall_batching import TaskRecallMerger
from amserve.transport.retry import RetryState, get_remaining_seconds
from amserve.transport.routing import ShardRouter
from amserve.transport.settings import ConnectionSettings

# Per server, and separately for reads and for other requests, so that slow writes delay no read.
# Further requests queue in the client.
_MAX_CONCURRENT_CALLS = 64


class AsyncHttpConnection:
    """The asynchronous counterpart of `Backend`, bound to the event loop that created it.

    Args:
        settings: Addresses, credentials and timeouts. No request is sent on construction.
    """

    def __init__(self, settings: ConnectionSettings) -> None:
        self._router = ShardRouter(settings)
        self.build_list_requests = self._router.build_list_requests
        self._loop = asyncio.get_running_loop()
        endpoints = create_endpoints(settings)
        self._pools = {address: AsyncSocketPool(item) for address, item in endpoints.items()}
        self._call_slots = {
            (address, is_read): asyncio.Semaphore(_MAX_CONCURRENT_CALLS)
            for address in endpoints
            for is_read in (False, True)
        }
        self._merger = TaskRecallMerger(self._run_with_retries)
        self._file_client = BlockingClient(self._router, endpoints)
        self._is_closed = False

    async def execute(self, request: Request) -> Any:
        """Send `request`, with retries, and return its response."""
        self._check_open()
        if type(request) is RecallRequest:
            return await self._merger.execute_recall(request)
        return await self._run_with_retries(request)

    async def snapshot(self, name: str, path: Path, include_training_rows: bool) -> None:
        """Download the channel `name` to `path`, in a thread because file I/O blocks."""
        self._check_open()
        await asyncio.to_thread(
            self._file_client.download_snapshot, name, path, include_training_rows
        )

    async def restore(self, request: RestoreRequest, path: Path) -> WriteResponse:
        """Upload `path` as `request.channel`, in a thread because file I/O blocks."""
        self._check_open()
        return await asyncio.to_thread(self._file_client.upload_snapshot, request, path)

    async def close(self) -> None:
        """Fail the pending requests with Unavailable and close the sockets, from any loop."""
        self._is_closed = True
        self._file_client.pool.close()
        for pool in self._pools.values():
            if self._loop.is_running() and self._loop is not asyncio.get_running_loop():
                self._loop.call_soon_threadsafe(pool.close)
            else:
                pool.close()
        await asyncio.sleep(0)  # a transport releases its socket in the next iteration

    async def _run_with_retries(self, request: Request, start_time: float | None = None) -> Any:
        retry = RetryState(request, self._router)
        if start_time:
            retry.restart_timeout(start_time)
        build_call: Callable[[Endpoint, RetryState], http_calls.Call] = http_calls.build_call
        while True:
            try:
                attempt = self._run_attempt(retry, build_call)
                if retry.deadline:
                    attempt = asyncio.wait_for(attempt, get_remaining_seconds(retry.deadline))
                return retry.record_success(await attempt)
            except TimeoutError:
                raise retry.record_timeout() from None
            except AmserveError as error:
                if build_call is http_calls.build_call and http_calls.needs_multipart_call(error):
                    build_call, delay = http_calls.MultipartCall, 0.0
                else:
                    delay = retry.prepare_retry(error)
            await asyncio.sleep(delay)

    async def _run_attempt(
        self, retry: RetryState, build_call: Callable[[Endpoint, RetryState], http_calls.Call]
    ) -> Any:
        pool = self._pools[retry.address]
        async with self._call_slots[retry.address, isinstance(retry.request, ReadRequest)]:
            self._check_open()
            retry.update_retry_age()
            return await pool.run_call(build_call(pool.endpoint, retry))

    def _check_open(self) -> None:
        if self._is_closed:
            raise Unavailable("the database is closed")
        if asyncio.get_running_loop() is not self._loop:
            raise Unavailable("this connection belongs to another event loop; connect in this one")
