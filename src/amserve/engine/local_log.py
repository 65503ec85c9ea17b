"""The log of a single process: a data directory, or nothing for an in-memory database."""

import logging
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

from amserve.api.errors import AmserveError, CorruptData, InvalidArgument, Unavailable
from amserve.api.messages import (
    DropRequest,
    ListChannelsRequest,
    ListChannelsResponse,
    MutationRequest,
    WriteRequest,
    WriteResponse,
)
from amserve.engine.channel import Channel, WriteOutcome
from amserve.engine.log import DatabaseLog
from amserve.engine.recovery import recover_channel
from amserve.engine.registry import ChannelRegistry, build_not_found_error
from amserve.engine.serialization import serialize_state
from amserve.engine.state import ChannelState
from amserve.storage.data_directory import DataDirectory
from amserve.storage.migrations import VERSION_ARGUMENT
from amserve.storage.sqlite_log import SqliteLog

_BACKUP_FILES = "channel-*.safetensors"

logger = logging.getLogger(__name__)


class LocalLog(DatabaseLog):
    """Stores each channel in a `SqliteLog`.

    Args:
        path: The data directory, or None to store nothing.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def open(self, registry: ChannelRegistry) -> None:
        # A reference cycle would keep the lock of a database that is discarded without `close`.
        self._registry: ChannelRegistry = weakref.proxy(registry)
        self._channels = registry.channels
        if self._path is None:
            return
        if not (self._path / "channels").exists() and any(self._path.glob(_BACKUP_FILES)):
            message = f"{self._path} is a backup, not a data directory; use restore_backup"
            raise InvalidArgument(message, argument="path")
        self.data_directory = directory = DataDirectory(self._path)
        try:
            for name in directory.list_channel_names():
                self._load_channel(directory, name)
        except BaseException:
            directory.close()
            raise

    def close(self) -> None:
        for channel in list(self._registry.channels.values()):
            try:
                channel.write_checkpoint()
            except Exception as error:
                logger.warning("final checkpoint of channel %r failed: %s", channel.name, error)
            channel.close(Unavailable(self._registry.closed_reason or ""))
        self._registry.channels.clear()
        if self.data_directory:
            self.data_directory.close()

    def apply_writes(self, name: str, requests: Sequence[WriteRequest]) -> list[WriteOutcome]:
        return (self._channels.get(name) or self._registry.get_channel(name)).write(requests)

    def install_state(
        self, state: ChannelState, request: MutationRequest, arrival_time: float
    ) -> WriteResponse:
        name, registry, directory = request.channel, self._registry, self.data_directory
        if channel := registry.channels.get(name):
            with channel.maintenance_lock:
                return channel.run_exclusive(
                    lambda: _replace_state(channel, state, request, arrival_time)
                )
        self.drop_channel(DropRequest(name))  # a damaged channel may have this name
        state.position, state.receipts.creation_time = 1, time.time()
        state.receipts.add(request, response := WriteResponse(1), time.time())
        log = directory.create_log(name, serialize_state(state, True)()) if directory else None
        registry.channels[name] = Channel(name, state, log, registry.quota, registry.observer)
        return response

    def drop_channel(self, request: DropRequest) -> WriteResponse:
        name, registry = request.channel, self._registry

        def remove_files() -> None:
            if self.data_directory:
                self.data_directory.remove_log(name)

        if channel := registry.channels.get(name):
            channel.close(build_not_found_error(name), remove_files)
            del registry.channels[name]
        elif name in registry.damaged:
            remove_files()
            del registry.damaged[name]
        return WriteResponse(0)

    def list_channels(self, request: ListChannelsRequest) -> ListChannelsResponse:
        return ListChannelsResponse(self._registry.list_names())

    def discover_channel(self, name: str) -> None:
        directory, registry = self.data_directory, self._registry
        if directory is None or name in registry.channels:
            return
        if isinstance(error := registry.damaged.get(name), Unavailable):
            self._load_channel(directory, name)
        elif error is None:
            self._load_channel(directory, name)  # its name file may be damaged
            if name in registry.channels:
                directory.repair_name_file(name)

    def detach_after_fork(self) -> str | None:
        if self.data_directory is None:
            return None
        self.data_directory.detach_after_fork()
        return (
            "this process was forked from the one that has the data directory open; "
            "run `amserve serve` and connect from each worker"
        )

    def _load_channel(self, directory: DataDirectory, name: str) -> None:
        """Recover a channel if it is stored. A failure marks only that channel as damaged."""
        if (log := directory.find_log(name)) is None:
            return
        registry, start_time = self._registry, time.perf_counter()
        try:
            registry.channels[name] = recover_channel(
                name, log, registry.quota, registry.observer, directory.scratch_directory
            )
        except (Unavailable, OSError, MemoryError) as error:
            cause = getattr(error, "strerror", None) or str(error) or "out of memory"
            registry.damaged[name] = Unavailable(f"channel {name!r} is unreadable: {cause}")
            logger.error("%s", registry.damaged[name])
        except Exception as error:
            is_newer = isinstance(error, InvalidArgument) and error.argument == VERSION_ARGUMENT
            error_type = InvalidArgument if is_newer else CorruptData
            registry.damaged[name] = error_type(f"channel {name!r} failed to load: {error}")
            logger.error("%s", registry.damaged[name], exc_info=not isinstance(error, AmserveError))
        else:
            registry.damaged.pop(name, None)
            registry.observer.on_state_saved("recovery", time.perf_counter() - start_time)


def _replace_state(
    channel: Channel, state: ChannelState, request: MutationRequest, arrival_time: float
) -> WriteResponse:
    """Replace a channel's state as one write, which takes the next position."""
    if response := channel.state.receipts.deduplicate(request, arrival_time):
        return response
    state.position, state.receipts = channel.state.position + 1, channel.state.receipts.copy()
    state.receipts.add(request, response := WriteResponse(state.position), time.time())
    if isinstance(channel.log, SqliteLog):
        channel.log.replace_state(serialize_state(state, True)(), state.position)
    channel.swap_state(state)
    return response
