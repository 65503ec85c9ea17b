"""The channels of a database, by name."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from amserve.api.errors import AmserveError, NotFound, Unavailable
from amserve.api.messages import MutationRequest, WriteResponse
from amserve.api.validation import check_channel_name
from amserve.engine.channel import Channel
from amserve.engine.observer import Observer
from amserve.engine.quota import MemoryQuota


def build_not_found_error(name: str) -> NotFound:
    """Return the error for a request to the missing channel `name`."""
    return NotFound(f"there is no channel {name!r}")


class ChannelRegistry:
    """The state that the engine and its log share. Only the log adds and removes channels.

    Args:
        quota: The memory quota of all channels.
        observer: Receives the events of all channels.
        discover_channel: `DatabaseLog.discover_channel`.

    Attributes:
        channels: The open channels.
        damaged: The error of each channel that failed to load.
        closed_reason: Why the database rejects requests, or None while it is open.
    """

    def __init__(
        self, quota: MemoryQuota, observer: Observer, discover_channel: Callable[[str], None]
    ) -> None:
        self.quota = quota
        self.observer = observer
        self.channels: dict[str, Channel] = {}
        self.damaged: dict[str, AmserveError] = {}
        self.closed_reason: str | None = None
        self._discover_channel = discover_channel
        self._locked_names: set[str] = set()
        self._name_unlocked = threading.Condition()

    def get_channel(self, name: str) -> Channel:
        """Return the channel `name`, waiting for a concurrent create or restore if it is absent."""
        if channel := self.channels.get(name):
            return channel
        check_channel_name(name)
        with self.lock_name(name):
            return self.require_channel(name)

    def has_channel(self, name: str) -> bool:
        """Return whether the channel exists, open or damaged. The caller holds its name's lock."""
        self._discover_channel(name)
        return name in self.channels or name in self.damaged

    def require_channel(self, name: str) -> Channel:
        """Return the channel, or raise why it is not open. The caller holds its name's lock."""
        if not self.has_channel(name):
            raise build_not_found_error(name)
        if error := self.damaged.get(name):
            raise copy.copy(error)
        return self.channels[name]

    def list_names(self) -> list[str]:
        """Return the sorted names of the open and the damaged channels."""
        self._check_open()
        return sorted({*self.channels, *self.damaged})

    def find_cached_response(self, request: MutationRequest) -> WriteResponse | None:
        """Return the response to an earlier attempt at `request`, if its channel has one."""
        channel = self.channels.get(request.channel)
        return channel.state.receipts.get_response(request) if channel else None

    @contextmanager
    def lock_name(self, name: str) -> Iterator[None]:
        """Hold the exclusive right to create, replace or drop the channel `name`."""
        with self._name_unlocked:
            self._name_unlocked.wait_for(lambda: name not in self._locked_names)
            self._check_open()
            self._locked_names.add(name)
        try:
            yield
        finally:
            with self._name_unlocked:
                self._locked_names.remove(name)
                self._name_unlocked.notify_all()

    def close(self) -> bool:
        """Reject new name locks and wait for the held ones. Return False if already closed."""
        with self._name_unlocked:
            if self.closed_reason:
                return False
            self.closed_reason = "the database is closed"
            return self._name_unlocked.wait_for(lambda: not self._locked_names)

    def reset_after_fork(self, closed_reason: str | None) -> None:
        """Replace all locks in a forked child, which keeps the channels only if they were idle."""
        if self._locked_names or any(channel.is_writing for channel in self.channels.values()):
            closed_reason = closed_reason or (
                "this process was forked during a write; open the database after the fork"
            )
        self.closed_reason = self.closed_reason or closed_reason
        self._name_unlocked, self._locked_names = threading.Condition(), set()
        for channel in self.channels.values():
            channel.reset_after_fork(self.closed_reason)

    def _check_open(self) -> None:
        if self.closed_reason:
            raise Unavailable(self.closed_reason)
