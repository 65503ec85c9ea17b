"""The engine as the backend of an embedded database."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from amserve.api.errors import NotFound
from amserve.api.messages import ListChannelsRequest, Request
from amserve.engine.aliases import follows_alias
from amserve.engine.engine import Engine
from amserve.engine.local_log import LocalLog


class EmbeddedEngine(Engine):
    """An engine on a `LocalLog` that implements the client's `Backend` protocol.

    Args:
        path: The data directory, or None for an in-memory database.
        *args: The arguments of `Engine` that follow its log.
        **kwargs: The same, by name.
    """

    def __init__(self, path: Path | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(LocalLog(path), *args, **kwargs)

    def execute(self, request: Request) -> Any:
        """Execute `request`, on the channel behind its alias if it names one."""
        name = request.channel
        target = isinstance(name, str) and self.aliases.find_target(name)
        if not (target and follows_alias(request)):
            return Engine.execute(self, request)
        self.aliases.redirect_request(request, target)
        try:
            return Engine.execute(self, request)
        except NotFound:
            if not self.aliases.is_stale(request):
                raise
        request.channel = name  # the alias was switched and its old channel dropped meanwhile
        return self.execute(request)

    def snapshot(self, name: str, path: Path, include_training_rows: bool = False) -> None:
        """Write a snapshot of the channel `name`, or of the channel behind that alias."""
        super().snapshot(self.aliases.find_target(name) or name, path, include_training_rows)

    def submit(self, request: Request) -> Callable[[], Any]:
        """Execute `request` at once, and return a function that returns its response."""
        response = self.execute(request)
        return lambda: response

    def build_list_requests(self) -> Iterator[ListChannelsRequest]:
        """Yield the single request that lists every channel."""
        yield ListChannelsRequest("")
