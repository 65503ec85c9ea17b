"""The blocking HTTP connection: each caller does its own I/O on a pooled keep-alive socket."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from amserve.api import messages
from amserve.api.errors import AmserveError
from amserve.api.messages import RecallRequest, Request, RestoreRequest, WriteResponse
from amserve.runtime.files import replace_atomically
from amserve.transport import http_calls
from amserve.transport.http_calls import Call
from amserve.transport.http_endpoint import Endpoint, create_endpoints
from amserve.transport.http_socket import BlockingSocket, SocketPool
from amserve.transport.recall_batching import RequestPipeline, ThreadRecallMerger
from amserve.transport.retry import ConnectionLost, RetryState
from amserve.transport.routing import ShardRouter
from amserve.transport.settings import ConnectionSettings


class BlockingClient:
    """Sends requests with retries, on sockets that belong to the process that created it."""

    def __init__(self, router: ShardRouter, endpoints: dict[str, Endpoint]) -> None:
        self.process_id = os.getpid()
        self.pool = SocketPool(endpoints)
        self._router = router

    def execute(self, request: Request) -> Any:
        """Send `request` and return its response."""
        return self._run_with_retries(RetryState(request, self._router), http_calls.build_call)

    def execute_recall(self, request: Request) -> Any:
        """Like `execute`, but if possible prepare for retries while the server is working."""
        pool, started = self.pool, None
        if (
            (address := self._router.fixed_address)
            and (call := http_calls.build_cached_recall(pool.endpoints[address], request))
            and (connection := pool.try_start_call(address, call))
        ):
            started = connection, call
        retry = RetryState(request, self._router)
        return self._run_with_retries(retry, http_calls.build_call, started)

    def start(self, request: Request) -> Callable[[], Any]:
        """Send `request`, and return a function that returns its response or raises its error."""
        try:
            retry = RetryState(request, self._router)
            endpoint = self.pool.endpoints[retry.address]
            call = http_calls.build_call(endpoint, retry)
            connection = self.pool.start_call(endpoint, call, retry.deadline)
        except AmserveError as error:
            if isinstance(error, ConnectionLost):
                self._router.record_failure(retry.address)
            return partial(self.execute, request)

        def wait_for_response() -> Any:
            if self.process_id != os.getpid():  # the response belongs to the parent
                return BlockingClient(self._router, self.pool.endpoints).execute(request)
            retry.restart_timeout()  # nothing read the response while the caller was elsewhere
            return self._run_with_retries(retry, http_calls.build_call, (connection, call))

        return wait_for_response

    def download_snapshot(self, name: str, path: Path, include_training_rows: bool) -> None:
        """Write the channel `name` atomically to `path`."""
        retry = RetryState(messages.SnapshotRequest(name, include_training_rows), self._router)
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            self._run_with_retries(retry, partial(http_calls.SnapshotCall, file))

    def upload_snapshot(self, request: RestoreRequest, path: Path) -> WriteResponse:
        """Send `request` and the file `path`."""
        retry = RetryState(request, self._router)
        with path.open("rb") as file:
            response: WriteResponse = self._run_with_retries(
                retry, partial(http_calls.RestoreCall, file)
            )
        return response

    def _run_with_retries(
        self,
        retry: RetryState,
        build_call: Callable[[Endpoint, RetryState], Call],
        started: tuple[BlockingSocket, Call] | None = None,
    ) -> Any:
        pool = self.pool
        while True:
            try:
                if started:
                    (connection, call), started = started, None
                else:
                    endpoint = pool.endpoints[retry.address]
                    call = build_call(endpoint, retry)
                    connection = pool.start_call(endpoint, call, retry.deadline)
                return retry.record_success(pool.finish_call(connection, call, retry.deadline))
            except AmserveError as error:
                if build_call is http_calls.build_call and http_calls.needs_multipart_call(error):
                    build_call = http_calls.MultipartCall
                else:
                    time.sleep(retry.prepare_retry(error))


class HttpConnection:
    """The HTTP implementation of `amserve.client.backend.Backend`, which documents the methods.

    A forked process may keep using it, and then opens sockets of its own.

    Args:
        settings: Addresses, credentials and timeouts. Construction sends one request, which
            verifies them and discovers the shard count.
    """

    def __init__(self, settings: ConnectionSettings) -> None:
        self._router = ShardRouter(settings)
        self.build_list_requests = self._router.build_list_requests
        self._endpoints = create_endpoints(settings)
        self._is_closed = False
        self._create_process_state()
        try:
            self.execute(messages.ListChannelsRequest(""))
        except BaseException:
            self.close()
            raise

    def execute(self, request: Request) -> Any:
        client = self._get_client()
        if type(request) is RecallRequest:
            return self._merger.execute_recall(request)
        return client.execute(request)

    def submit(self, request: Request) -> Callable[[], Any]:
        client = self._get_client()
        if not hasattr(self._thread_state, "pipeline"):
            self._thread_state.pipeline = RequestPipeline(client.execute, client.start)
        pipeline: RequestPipeline = self._thread_state.pipeline
        return pipeline.submit(request)

    def snapshot(self, name: str, path: Path, include_training_rows: bool) -> None:
        self._get_client().download_snapshot(name, path, include_training_rows)

    def restore(self, request: RestoreRequest, path: Path) -> WriteResponse:
        return self._get_client().upload_snapshot(request, path)

    def close(self) -> None:
        self._is_closed = True
        self._client.pool.close()

    def _get_client(self) -> BlockingClient:
        if self._client.process_id != os.getpid():
            self._create_process_state()
        return self._client

    def _create_process_state(self) -> None:
        """Create the sockets and locks, which a forked process must not share with its parent."""
        client = BlockingClient(self._router, self._endpoints)
        client.pool.is_closed = self._is_closed
        self._merger = ThreadRecallMerger(client.execute_recall)
        self._thread_state = threading.local()
        self._client = client  # last, since other threads take it as the sign of completion
