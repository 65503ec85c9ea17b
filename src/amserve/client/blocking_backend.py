"""Lets synchronous client code, running in a thread, use an asynchronous connection."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from amserve.api.errors import Unavailable
from amserve.api.messages import ListChannelsRequest, Request, RestoreRequest
from amserve.transport.factory import AsyncConnection

_POLL_SECONDS = 0.1


class BlockingBackend:
    """A `Backend` whose calls run on the event loop that creates it. Use it from another thread."""

    def __init__(self, connection: AsyncConnection) -> None:
        self._connection, self._loop = connection, asyncio.get_running_loop()
        self._is_cancelled = False

    async def run_in_thread[T](self, function: Callable[[], T]) -> T:
        """Return `function()`. After a cancellation, its next call to this backend raises."""
        # The loop's default executor could fill with such threads, and file transfers need it.
        executor = ThreadPoolExecutor(1)
        try:
            return await self._loop.run_in_executor(executor, function)
        finally:
            self._is_cancelled = True
            executor.shutdown(wait=False)

    def execute(self, request: Request) -> Any:
        return self.submit(request)()

    def submit(self, request: Request) -> Callable[[], Any]:
        return self._start(self._connection.execute(request))

    def build_list_requests(self) -> Iterator[ListChannelsRequest]:
        return self._connection.build_list_requests()

    def snapshot(self, name: str, path: Path, include_training_rows: bool) -> None:
        self._start(self._connection.snapshot(name, path, include_training_rows))()

    def restore(self, request: RestoreRequest, path: Path) -> Any:
        return self._start(self._connection.restore(request, path))()

    def close(self) -> None:
        self._start(self._connection.close())()

    def _start(self, call: Coroutine[Any, Any, Any]) -> Callable[[], Any]:
        if self._is_cancelled:
            call.close()
            raise Unavailable("the call was cancelled")
        future = asyncio.run_coroutine_threadsafe(call, self._loop)

        def wait_for_result() -> Any:
            while not wait([future], _POLL_SECONDS).done:
                if self._is_cancelled:  # the loop may have ended, and the future with it
                    raise Unavailable("the call was cancelled")
            return future.result()

        return wait_for_result
