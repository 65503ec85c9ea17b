"""The interface that the synchronous client needs from an embedded engine or a connection."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from amserve.api.messages import ListChannelsRequest, Request, RestoreRequest, WriteResponse


class Backend(Protocol):
    """Executes requests. Every method is thread-safe and raises `AmserveError` on failure."""

    def execute(self, request: Request, /) -> Any:
        """Execute `request` and return its response."""

    def submit(self, request: Request, /) -> Callable[[], Any]:
        """Start `request`, and return a function that blocks until it can return the response.

        Discarding that function without calling it cancels the request.
        """

    def build_list_requests(self) -> Iterator[ListChannelsRequest]:
        """Yield one request per shard. Together their responses name every channel."""

    def snapshot(self, name: str, path: Path, include_training_rows: bool, /) -> None:
        """Write the channel `name` atomically to the local file `path`."""

    def restore(self, request: RestoreRequest, path: Path, /) -> WriteResponse:
        """Create or replace `request.channel` from the local snapshot file `path`."""

    def close(self) -> None:
        """Release all resources. Idempotent."""
