"""The interface between the engine and the storage of its channels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from amserve.api.messages import (
    DropRequest,
    ListChannelsRequest,
    ListChannelsResponse,
    MutationRequest,
    ReadRequest,
    Request,
    WriteRequest,
    WriteResponse,
)
from amserve.engine.channel import WriteOutcome
from amserve.engine.registry import ChannelRegistry
from amserve.engine.state import ChannelState
from amserve.storage.data_directory import DataDirectory


class DatabaseLog(ABC):
    """The log of all the channels of a database.

    It fills a `ChannelRegistry` with the stored channels, gives each a `WriteAheadLog`, and orders
    this process's requests with those of any other writer. The default implementations suit a log
    that has no other writer.

    Attributes:
        is_shared: Whether other processes write to the log.
        data_directory: The local data directory, if there is one.
    """

    is_shared = False
    data_directory: DataDirectory | None = None

    @property
    def scratch_directory(self) -> Path | None:
        """The directory for the memories' temporary files, if there is a data directory."""
        return self.data_directory.scratch_directory if self.data_directory else None

    @abstractmethod
    def open(self, registry: ChannelRegistry) -> None:
        """Load the stored channels into `registry`, and keep it up to date until `close`."""

    @abstractmethod
    def close(self) -> None:
        """Persist what is needed for a quick restart, and release all resources."""

    @abstractmethod
    def apply_writes(self, name: str, requests: Sequence[WriteRequest]) -> list[WriteOutcome]:
        """Apply or reject each write in order. Calls for one channel never overlap.

        Args:
            name: The channel's name.
            requests: Its stores, trains and deletes.

        Returns:
            The response or the error of each request.
        """

    @abstractmethod
    def install_state(
        self, state: ChannelState, request: MutationRequest, arrival_time: float
    ) -> WriteResponse:
        """Create or replace a channel durably. The caller holds the lock on its name.

        Args:
            state: The channel's new state.
            request: The request to create, to restore or to set an alias.
            arrival_time: Unix time at which the request arrived.
        """

    @abstractmethod
    def drop_channel(self, request: DropRequest) -> WriteResponse:
        """Remove a channel durably, if it exists. The caller holds the lock on its name."""

    @abstractmethod
    def list_channels(self, request: ListChannelsRequest) -> ListChannelsResponse:
        """Return the names of all channels, damaged ones included."""

    def discover_channel(self, name: str) -> None:  # noqa: B027
        """Load the channel `name` if it is stored but `open` could not load it."""

    def detach_after_fork(self) -> str | None:
        """In a forked child, return why the log is unusable there, or None if it is usable."""
        return None

    @property
    def staleness(self) -> float | None:
        """Age in seconds beyond which all acknowledged writes are applied; None if unshared."""
        return None

    @property
    def is_ready(self) -> bool:
        """Whether the channels are recent enough to serve."""
        return True

    def check_route(self, name: str) -> None:  # noqa: B027
        """Raise WrongShard if the name `name` belongs to another shard."""

    def is_current(self, request: ReadRequest) -> bool:
        """Return whether `request` can run without waiting for another process's writes."""
        return True

    def run_read(self, request: ReadRequest, read: Callable[[ReadRequest], Any]) -> Any:
        """Return `read(request)`, once the channel has reached `request.min_position`."""
        return read(request)

    def run_linearizable[T](self, request: Request, operation: Callable[[], T]) -> T:
        """Return `operation()`, run on the latest state of the channel of `request`.

        The operation is repeated if it conflicts with another process's write.
        """
        return operation()
