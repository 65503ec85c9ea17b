"""The database engine: executes requests on named channels."""

import os
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, nullcontext
from numbers import Real
from pathlib import Path
from typing import Any

import msgspec

from amserve.api import messages
from amserve.api.errors import (
    AlreadyExists,
    CapacityExceeded,
    InvalidArgument,
    NotFound,
    Overloaded,
)
from amserve.api.limits import MAX_CHANNELS
from amserve.api.messages import (
    CreateRequest,
    DropRequest,
    RecallRequest,
    Request,
    RestoreRequest,
    WriteRequest,
    WriteResponse,
)
from amserve.api.validation import check_recall, check_request
from amserve.engine import reads
from amserve.engine.aliases import AliasTable, build_lag_error
from amserve.engine.channel import Channel, WriteOutcome
from amserve.engine.idempotency import IdempotencyCache
from amserve.engine.log import DatabaseLog
from amserve.engine.maintenance import CheckpointPolicy, MaintenanceThread
from amserve.engine.observer import Observer
from amserve.engine.options import resolve_options
from amserve.engine.quota import MemoryQuota, get_default_limit
from amserve.engine.registry import ChannelRegistry, build_not_found_error
from amserve.engine.serialization import deserialize_state
from amserve.engine.state import ChannelState, estimate_channel_bytes
from amserve.engine.write_queue import WriteQueue
from amserve.memories import ALIAS_KIND
from amserve.storage.archive import ArrayArchive, split_buffers
from amserve.storage.snapshot import (
    encode_snapshot,
    measure_snapshot,
    open_snapshot,
    write_snapshot,
)

_READ_HANDLERS: dict[type, Callable[[ChannelState, Any], messages.Message]] = {
    messages.GetRequest: reads.get_entries,
    messages.ScanRequest: reads.scan_entries,
    messages.CountRequest: reads.count_entries,
    messages.ListScopesRequest: reads.list_scopes,
    messages.InfoRequest: lambda state, request: messages.InfoResponse(
        reads.get_info(state, request.channel)
        | {"min_score": float(state.get_min_score(request.scope))}
    ),
}
# A dropped channel takes its idempotency cache with it, so the engine deduplicates drops.
_MAX_RECENT_DROPS = 1024
# None matches any value of these: the first data frame or a migration may have recorded one.
_RECORDED_OPTIONS = ("key_names", "value_names", "stages", "linear")
_SNAPSHOT_PART_BYTES = 1 << 20

_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Engine:
    """A database, local or clustered. All methods are thread-safe.

    Args:
        log: Where the channels are stored. The engine opens and closes it.
        max_memory: Bytes that all channels may use; by default, `get_default_limit()`.
        policy: When to write checkpoints in the background.
        observer: Receives events for metrics.

    Attributes:
        quota: The memory quota of all channels.
        aliases: Resolves aliases. The caller does so before it executes a request.
        damaged: The error of each channel that failed to load, by name.
        write_queue: The queue that every logged write passes through.
    """

    def __init__(
        self,
        log: DatabaseLog,
        max_memory: int | None = None,
        policy: CheckpointPolicy | None = None,
        observer: Observer | None = None,
    ) -> None:
        if max_memory is not None and not (isinstance(max_memory, Real) and max_memory >= 1):
            raise InvalidArgument(
                f"max_memory must be a positive number of bytes, got {max_memory!r}",
                argument="max_memory",
            )
        self.log = log
        self.quota = MemoryQuota(max_memory or get_default_limit())
        self.write_queue = WriteQueue(log.apply_writes)
        self._registry = ChannelRegistry(self.quota, observer or Observer(), log.discover_channel)
        self._channels, self.damaged = self._registry.channels, self._registry.damaged
        self.aliases = AliasTable(self._registry, log)
        self._recent_drops: OrderedDict[tuple[str, str], None] = OrderedDict()
        log.open(self._registry)
        policy = policy or CheckpointPolicy()
        self._maintenance = MaintenanceThread(
            self.list_open_channels, policy.add_jitter() if log.is_shared else policy
        )
        _engines.add(self)

    def execute(self, request: Request) -> Any:
        """Execute a request and return its response.

        Args:
            request: Any request except a snapshot or a restore, which need a file.
        """
        if type(request) is RecallRequest:
            check_recall(request)
            if not self.log.is_shared and (channel := self._channels.get(request.channel)):
                return channel.recall(request)
            return self.log.run_read(request, self._read)
        if isinstance(request, WriteRequest):
            (outcome,) = self.write_queue.write(request.channel, [request])
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        check_request(request)
        match request:
            case messages.ReadRequest():
                return self.log.run_read(request, self._read)
            case messages.ListChannelsRequest():
                return self.aliases.split_listing(self.log.list_channels(request))
            case CreateRequest():
                return self.log.run_linearizable(request, lambda: self._create_channel(request))
            case messages.SetAliasRequest():
                return self.log.run_linearizable(request, lambda: self._set_alias(request))
            case DropRequest() | messages.DropAliasRequest():
                return self.log.run_linearizable(request, lambda: self._drop_channel(request))
            case messages.CheckpointRequest(name):
                return self.log.run_linearizable(
                    request, lambda: WriteResponse(self.get_channel(name).write_checkpoint())
                )
        raise InvalidArgument(f"a {request.verb} request needs a file")

    def write(self, name: str, requests: Sequence[WriteRequest]) -> list[WriteOutcome]:
        """Apply or reject each write in order, and return each one's response or error.

        Args:
            name: The channel's name.
            requests: One or more writes.
        """
        return self.write_queue.write(name, requests)

    def find_open_channel(self, name: str) -> Channel | None:
        """Return the channel `name` if it is open. Never blocks."""
        return self._channels.get(name)

    def get_channel(self, name: str) -> Channel:
        """Return the channel `name`, or raise NotFound or the error that it failed to load with."""
        return self._channels.get(name) or self._registry.get_channel(name)

    def list_open_channels(self) -> list[Channel]:
        """Return the channels that are open, without the aliases."""
        channels = list(self._channels.values())
        return [channel for channel in channels if channel.state.kind != ALIAS_KIND]

    def snapshot(self, name: str, path: Path, include_training_rows: bool = False) -> None:
        """Write a snapshot of a channel.

        Args:
            name: The channel's name.
            path: The file to create or replace.
            include_training_rows: Whether to include the rows that a learner keeps for refits.

        Raises:
            OSError: The file cannot be written.
        """

        def write_file() -> None:
            start_time = time.perf_counter()
            with self.get_channel(name).capture_snapshot(include_training_rows) as archive:
                write_snapshot(path, archive)
            self._registry.observer.on_state_saved("snapshot", time.perf_counter() - start_time)

        self.log.run_linearizable(messages.SnapshotRequest(name), write_file)

    def stream_snapshot(self, name: str, include_training_rows: bool = False) -> Generator[bytes]:
        """Yield a snapshot file in parts of at most 1 MiB, without using any disk space.

        The first `next` copies the state. No lock is held between parts, so each may be taken in
        any thread, however slowly. Close the generator to release the copy.

        Args:
            name: The channel's name.
            include_training_rows: As in `snapshot`.

        Raises:
            Overloaded: The copies of other snapshots in progress leave no memory for this one.
        """
        start_time, quota = time.perf_counter(), self.quota

        def capture_state() -> ArrayArchive:
            channel = self.get_channel(name)
            if channel.state.kind == ALIAS_KIND:  # set after the caller resolved `name`
                raise build_lag_error(name)
            # A single snapshot always runs, even of a channel that was opened over the quota.
            consumer = "the snapshot" if quota.has_copies else None
            try:
                stack.enter_context(quota.reserve_copy(channel.reserved_bytes, consumer))
            except CapacityExceeded as error:
                raise Overloaded(error.detail, limit=error.limit) from None
            with channel.capture_snapshot(include_training_rows) as archive:
                return archive

        with ExitStack() as stack:
            archive = self.log.run_linearizable(messages.SnapshotRequest(name), capture_state)
            yield from filter(None, split_buffers(encode_snapshot(archive), _SNAPSHOT_PART_BYTES))
        self._registry.observer.on_state_saved("snapshot", time.perf_counter() - start_time)

    def restore(self, request: RestoreRequest, path: Path) -> WriteResponse:
        """Create or replace a channel from a snapshot.

        Args:
            request: Names the channel, and says whether it may be replaced.
            path: The snapshot file.

        Raises:
            OSError: The file cannot be read.
        """
        check_request(request)
        return self.log.run_linearizable(request, lambda: self._restore_channel(request, path))

    def close(self) -> None:
        """Wait for running operations, then close the log. Further calls do nothing."""
        if self._registry.close():
            self._maintenance.stop()
            self.log.close()

    def _read(self, request: Request) -> Any:
        channel = self.get_channel(request.channel)
        if type(request) is RecallRequest:
            return channel.recall(request)
        return channel.read(_READ_HANDLERS[type(request)], request)

    def _create_channel(self, request: CreateRequest) -> WriteResponse:
        name, registry = request.channel, self._registry
        if request.kind == ALIAS_KIND:
            raise InvalidArgument("an alias is created by set_alias", argument="kind")
        kind, options = resolve_options(request.kind, request.preset, request.options)
        with registry.lock_name(name):
            if not registry.has_channel(name):
                self._check_channel_limit()
                with self.quota.reserve(estimate_channel_bytes(kind, options, 0), "the channel"):
                    state = ChannelState(kind, options, self.log.scratch_directory)
                    return self.log.install_state(state, request, time.time())
            if response := registry.find_cached_response(request):
                return response
            self._reject_alias(name)
            if not request.exist_ok:
                raise AlreadyExists(f"the channel {name!r} exists")
            state = registry.require_channel(name).state
        actual = {"kind": state.kind, **msgspec.structs.asdict(state.options)}
        for option, value in {"kind": kind, **msgspec.structs.asdict(options)}.items():
            is_recorded = value is None and option in _RECORDED_OPTIONS
            is_initial = state.initial_options.get(option, actual[option]) == value
            if actual[option] != value and not (is_recorded or is_initial):
                raise AlreadyExists(
                    f"the channel {name!r} exists with {option}={actual[option]!r}, not {value!r}",
                    argument=option,
                )
        return WriteResponse(state.position)

    def _restore_channel(self, request: RestoreRequest, path: Path) -> WriteResponse:
        name, registry = request.channel, self._registry
        start_time, arrival_time = time.perf_counter(), time.time()
        with registry.lock_name(name):
            if not registry.has_channel(name):
                self._check_channel_limit()
            elif response := registry.find_cached_response(request):
                return response
            elif not request.replace:
                raise AlreadyExists(f"the channel {name!r} exists; restore with replace")
            self._reject_alias(name)
            response = self._install_snapshot(request, path, arrival_time)
        registry.observer.on_state_saved("restore", time.perf_counter() - start_time)
        return response

    def _install_snapshot(
        self, request: RestoreRequest, path: Path, arrival_time: float
    ) -> WriteResponse:
        channel, quota = self._channels.get(request.channel), self.quota
        loaded_bytes, payload_bytes = measure_snapshot(path)
        # The lock excludes a checkpoint's copy of the state that is being replaced.
        with channel.maintenance_lock if channel else nullcontext():
            replaced_bytes = channel.reserved_bytes if channel else 0
            stored_bytes = loaded_bytes + payload_bytes
            # The old and the new state coexist, first with the loaded arrays and then with the
            # copy of them that becomes the checkpoint.
            copy_bytes = min(replaced_bytes, stored_bytes) + loaded_bytes
            with ExitStack() as stack:
                with quota.reserve(stored_bytes - replaced_bytes, "the snapshot"):
                    stack.enter_context(quota.reserve_copy(copy_bytes, "the restore"))
                    archive = stack.enter_context(open_snapshot(path))
                state = deserialize_state(
                    archive, quota, replaced_bytes, self.log.scratch_directory, compact_slots=True
                )
                del archive
            if state.kind == ALIAS_KIND:
                raise InvalidArgument("the file holds an alias, not a channel", argument="path")
            state.receipts = IdempotencyCache()
            with (
                quota.reserve(state.reserved_bytes - replaced_bytes, "the snapshot"),
                quota.reserve_copy(copy_bytes, None),
            ):
                return self.log.install_state(state, request, arrival_time)

    def _set_alias(self, request: messages.SetAliasRequest) -> WriteResponse:
        self.aliases.check_target(request.target)
        with self._registry.lock_name(request.channel):
            if not self._registry.has_channel(request.channel):
                self._check_channel_limit()
            return self.aliases.set_alias(request)

    def _reject_alias(self, name: str) -> None:
        if self.aliases.find_target(name) is not None:
            raise AlreadyExists(f"{name!r} is an alias; remove it with drop_alias")

    def _drop_channel(self, request: DropRequest | messages.DropAliasRequest) -> WriteResponse:
        name, arrival_time = request.channel, time.time()
        with self._registry.lock_name(name):
            if (name, request.request_id) in self._recent_drops:
                return WriteResponse(0)
            exists, is_alias = self._registry.has_channel(name), self.aliases.find_target(name)
            if isinstance(request, messages.DropAliasRequest):
                if not is_alias and (exists or not request.retry_age):
                    raise NotFound(f"there is no alias {name!r}")
            elif is_alias:
                raise InvalidArgument(f"{name!r} is an alias; use drop_alias", argument="name")
            elif not exists and not request.retry_age:
                raise build_not_found_error(name)
            if channel := self._channels.get(name):
                channel.state.receipts.reject_stale_retry(request, arrival_time)
            response = self.log.drop_channel(DropRequest(name, request_id=request.request_id))
            if request.request_id:
                self._recent_drops[name, request.request_id] = None
                if len(self._recent_drops) > _MAX_RECENT_DROPS:
                    self._recent_drops.popitem(last=False)
        return response

    def _check_channel_limit(self) -> None:
        if len(self._channels) >= MAX_CHANNELS:
            raise CapacityExceeded(
                f"a database holds at most {MAX_CHANNELS:,} channels", limit=MAX_CHANNELS
            )


def _reset_after_fork() -> None:
    for engine in _engines:
        engine.write_queue = WriteQueue(engine.log.apply_writes)
        engine._maintenance.detach_after_fork()
        engine._registry.reset_after_fork(engine.log.detach_after_fork())


os.register_at_fork(after_in_child=_reset_after_fork)
