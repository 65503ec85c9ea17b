"""The database log of one replica of a shard."""

import math
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from amserve.api.errors import AmserveError, CutOff, WrongShard
from amserve.api.messages import (
    DropRequest,
    ListChannelsRequest,
    ListChannelsResponse,
    MutationRequest,
    ReadRequest,
    Request,
    RestoreRequest,
    WriteRequest,
    WriteResponse,
    ensure_request_id,
    get_shard_index,
)
from amserve.api.validation import check_channel_name
from amserve.cluster.applier import LogApplier
from amserve.cluster.blobs import ORPHAN_TIMEOUT_SECONDS
from amserve.cluster.compaction import Compactor
from amserve.cluster.config import ClusterConfig
from amserve.cluster.connection import STARTUP_TIMEOUT_SECONDS, NatsConnection
from amserve.cluster.durability import SyncVerifier, require_monitor_urls
from amserve.cluster.follower import FAILOVER_TIMEOUT_SECONDS, Follower
from amserve.cluster.log import get_scratch_directory, upload_state
from amserve.cluster.message import MessageHeader, to_position, to_sequence
from amserve.cluster.reserve import RequiredTiers, StorageFull
from amserve.cluster.scheduler import ApplyScheduler
from amserve.cluster.shard import SequenceConflict, Shard
from amserve.engine.channel import Channel, WriteOutcome
from amserve.engine.log import DatabaseLog
from amserve.engine.registry import ChannelRegistry
from amserve.engine.serialization import serialize_state
from amserve.engine.state import ChannelState
from amserve.memories import ALIAS_KIND

# A pushed message usually arrives within this time, and waiting for it saves a heartbeat.
_PUSH_LATENCY_SECONDS = 0.02
# A replica that has been cut off for some time fails fast, so that its clients fail over.
_FAIL_FAST_TIMEOUT_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 30.0
_MAX_CONFLICTS, _MAX_FAILURES = 50, 3
# Unlike other rejections, these do not depend on whether the channel's state is the latest.
_FINAL_OUTCOMES = (WriteResponse, StorageFull)


class Replica(DatabaseLog):
    """Stores channels in the JetStream shard of `config`. `open` waits until it has caught up."""

    is_shared = True

    def __init__(self, config: ClusterConfig) -> None:
        self._config = config
        self._backoff_deadlines = weakref.WeakKeyDictionary[Channel, float]()

    @property
    def scratch_directory(self) -> Path:
        return get_scratch_directory()

    def open(self, registry: ChannelRegistry) -> None:
        self._registry, self._channels, config = registry, registry.channels, self._config
        require_monitor_urls(config)
        with ExitStack() as stack:
            connection = NatsConnection(config)
            stack.callback(connection.close)
            self._shard = shard = Shard(connection, config)
            self._verifier = SyncVerifier(connection, config, shard.stream_names)
            compactor = Compactor(shard)
            self._applier = LogApplier(shard, compactor, registry)
            self._scheduler = ApplyScheduler(shard, self._applier)
            self._follower = Follower(shard, self._scheduler.enqueue_message)
            for service in (self._verifier, compactor, self._scheduler, self._follower):
                stack.callback(service.stop)
            if not config.nats_allow_unsynced:
                self._verifier.start()
            shard.subscribe(self._follower.buffer_message, self._on_backoff_request)
            self._follower.start()
            compactor.start()
            for _ in range(2):  # the second pass applies what arrived during the first
                self._follower.catch_up(STARTUP_TIMEOUT_SECONDS)
                self._scheduler.wait_for_all(STARTUP_TIMEOUT_SECONDS)
            self._resources = stack.pop_all()

    def close(self) -> None:
        self._resources.close()

    @property
    def staleness(self) -> float:
        return time.monotonic() - self._scheduler.get_synced_time(self._follower.synced_time)

    @property
    def is_ready(self) -> bool:
        """Whether the stream is followed closely. A channel that lags delays only its own reads."""
        return self._get_stream_lag() <= self._config.max_staleness

    def is_current(self, request: ReadRequest) -> bool:
        min_time = time.monotonic() - self._config.max_staleness
        return (
            self._follower.synced_time >= min_time
            and self._scheduler.is_synced(request.channel, min_time)
            and self._has_reached_position(request)
        )

    def run_read(self, request: ReadRequest, read: Callable[[ReadRequest], Any]) -> Any:
        if not self.is_current(request):
            self.check_route(request.channel)
            self._check_ready()
            if request.channel not in self._channels or not self._scheduler.wait_until(
                lambda: self.is_current(request), _PUSH_LATENCY_SECONDS
            ):
                self._catch_up(request.channel, is_read=True)
        try:
            return read(request)
        except SequenceConflict:  # the channel was reloaded meanwhile
            return read(request)

    def run_linearizable[T](self, request: Request, operation: Callable[[], T]) -> T:
        self.check_route(request.channel)
        ensure_request_id(request)
        for _ in range(_MAX_CONFLICTS):
            self._catch_up(request.channel)
            with suppress(SequenceConflict):
                return operation()
        raise CutOff(f"the {request.verb} conflicted with other replicas {_MAX_CONFLICTS} times")

    def list_channels(self, request: ListChannelsRequest) -> ListChannelsResponse:
        self._check_shard(request.shard, "this listing")
        self._follower.catch_up(timeout := self._get_failover_timeout())
        self._scheduler.wait_for_all(timeout, existence_only=True)
        config = self._config
        return ListChannelsResponse(self._registry.list_names(), config.shard, config.shards)

    def apply_writes(self, name: str, requests: Sequence[WriteRequest]) -> list[WriteOutcome]:
        """Apply writes optimistically. A rejection is final only if made on the latest state."""
        self.check_route(name)
        self._check_ready()
        self._verifier.check_synced()
        for request in requests:
            ensure_request_id(request)  # a publish that appears to fail may still be stored
        self._wait_for_backoff(name)
        final_outcomes: list[WriteOutcome] = []
        attempt_count = 0
        while True:
            start_time, channel = time.monotonic(), self._channels.get(name)
            known_sequence = self._applier.get_last_sequence(name)
            outcomes = self._attempt_writes(name, requests[len(final_outcomes) :])
            if all(isinstance(outcome, _FINAL_OUTCOMES) for outcome in outcomes):
                return final_outcomes + outcomes
            # A write that JetStream accepted proves that the rejections before it are final.
            final_count = 0
            for count, outcome in enumerate(outcomes, 1):
                if _get_sequence(outcome) > known_sequence:
                    final_count = count
            known_sequence = max(known_sequence, *map(_get_sequence, outcomes))
            final_outcomes, outcomes = (
                final_outcomes + outcomes[:final_count],
                outcomes[final_count:],
            )
            try:
                self._catch_up(name)
            except CutOff as error:
                return final_outcomes + _replace_errors(outcomes, error)
            has_conflict = self._applier.get_last_sequence(name) != known_sequence
            is_cut_off = any(isinstance(outcome, CutOff) for outcome in outcomes)
            if not (has_conflict or is_cut_off or self._channels.get(name) is not channel):
                return final_outcomes + outcomes
            attempt_count, elapsed_seconds = attempt_count + 1, time.monotonic() - start_time
            is_slow = elapsed_seconds > FAILOVER_TIMEOUT_SECONDS
            if has_conflict and (attempt_count > 1 or is_slow):
                self._shard.request_backoff(name, 2 * elapsed_seconds)
            # After a long wait the client may have had the write applied elsewhere, and its
            # receipt may have been evicted. Only the client knows the age of its retry.
            if is_slow or attempt_count >= (_MAX_CONFLICTS if has_conflict else _MAX_FAILURES):
                lag_error = CutOff("this replica fell behind its shard during the write")
                return final_outcomes + _replace_errors(outcomes, lag_error)

    def install_state(
        self, state: ChannelState, request: MutationRequest, arrival_time: float
    ) -> WriteResponse:
        name, registry = request.channel, self._registry
        may_replace = isinstance(request, RestoreRequest) and request.replace
        is_alias = state.kind == ALIAS_KIND
        if (may_replace or is_alias) and (channel := self._channels.get(name)):
            state.receipts = channel.run_exclusive(channel.state.receipts.copy)
            if response := state.receipts.deduplicate(request, arrival_time):
                return response
        else:
            state.receipts.creation_time = time.time()
        state.receipts.add(request, WriteResponse(0), time.time())
        blob = upload_state(self._shard, name, None, serialize_state(state, True)())
        publish_deadline = time.monotonic() + ORPHAN_TIMEOUT_SECONDS / 2

        def publish_state() -> WriteResponse | None:
            after = self._applier.get_last_sequence(name)
            is_duplicate = registry.find_cached_response(request)
            # Another replica may have created a channel or an alias of this name meanwhile.
            was_alias = name in self._channels and self._channels[name].state.kind == ALIAS_KIND
            is_replaceable = is_alias if was_alias else may_replace
            if is_duplicate or (registry.has_channel(name) and not is_replaceable):
                return None
            if time.monotonic() > publish_deadline:
                raise CutOff(f"the {request.verb} stalled until its upload counted as an orphan")
            header = MessageHeader("state", name, after, blob)
            try:
                return self._publish_and_apply(header, RequiredTiers.GROW)
            except StorageFull:
                self._shard.blobs.discard_blob(blob)
                raise

        if response := self.run_linearizable(request, publish_state):
            return response
        if not registry.find_cached_response(request):
            self._shard.blobs.discard_blob(blob)
        raise SequenceConflict("another replica has created the channel")

    def drop_channel(self, request: DropRequest) -> WriteResponse:
        name = request.channel
        after = self._applier.get_last_sequence(name)
        sequence, request_id = self._applier.last_drops.get(name, (0, ""))
        is_duplicate = request_id and request_id == request.request_id
        if is_duplicate or not self._registry.has_channel(name):
            return WriteResponse(to_position(sequence))
        header = MessageHeader("drop", name, after, request_id=request.request_id)
        return self._publish_and_apply(header, RequiredTiers.DROP)

    def _has_reached_position(self, request: ReadRequest) -> bool:
        if (channel := self._channels.get(request.channel)) is None:
            return False
        # An alias's position has been applied, so every earlier message is queued or applied too.
        return channel.state.position >= request.min_position or (
            bool(request.alias) and self._scheduler.is_synced(request.channel, math.inf)
        )

    def _attempt_writes(self, name: str, requests: Sequence[WriteRequest]) -> list[WriteOutcome]:
        try:
            channel = self._registry.get_channel(name)
        except AmserveError as error:
            return [error] * len(requests)
        return channel.write(requests)

    def _publish_and_apply(self, header: MessageHeader, tiers: RequiredTiers) -> WriteResponse:
        """Publish a state or a drop, which is applied here as on every replica."""
        self._verifier.check_synced()
        self._shard.request_backoff(header.channel, _PUSH_LATENCY_SECONDS)
        sequence = self._shard.publish_message(header, tiers)
        self._catch_up(header.channel)
        return WriteResponse(to_position(sequence))

    def _catch_up(self, name: str, is_read: bool = False) -> None:
        """Wait until every write to the channel `name` acknowledged before this call is applied."""
        self._follower.catch_up(timeout := self._get_failover_timeout())
        self._scheduler.wait_for_channel(name, timeout, is_read)

    def _get_failover_timeout(self) -> float:
        is_recent = self._get_stream_lag() < 2 * FAILOVER_TIMEOUT_SECONDS
        return FAILOVER_TIMEOUT_SECONDS if is_recent else _FAIL_FAST_TIMEOUT_SECONDS

    def _get_stream_lag(self) -> float:
        return time.monotonic() - self._follower.synced_time

    def _check_ready(self) -> None:
        if (lag_seconds := self._get_stream_lag()) > self._config.max_staleness:
            raise CutOff(
                f"this replica has not synchronized with its shard for {lag_seconds:.0f} s",
                limit=self._config.max_staleness,
            )

    def check_route(self, name: str) -> None:
        if name not in self._channels:
            check_channel_name(name)
            self._check_shard(get_shard_index(name, self._config.shards), f"the channel {name!r}")

    def _check_shard(self, shard: int | None, subject: str) -> None:
        own_shard, shard_count = self._config.shard, self._config.shards
        if shard is not None and shard != own_shard:
            message = f"{subject} belongs to shard {shard} of {shard_count}, not shard {own_shard}"
            raise WrongShard(message, shard, own_shard, shard_count)

    def _on_backoff_request(self, name: str, seconds: float) -> None:
        """Note an advisory request to delay writes, which prevents starvation.

        The loser of a race must first apply the winner's write, so it would lose the next one too.
        """
        if channel := self._channels.get(name):
            self._backoff_deadlines[channel] = time.monotonic() + min(seconds, _MAX_BACKOFF_SECONDS)

    def _wait_for_backoff(self, name: str) -> None:
        """Wait until the replica that asked for a backoff has written, or its deadline passes."""
        channel, applier = self._channels.get(name), self._applier
        if channel and (timeout := self._backoff_deadlines.get(channel, 0) - time.monotonic()) > 0:
            sequence = to_sequence(channel.state.position)
            self._scheduler.wait_until(lambda: applier.get_last_sequence(name) != sequence, timeout)
            self._backoff_deadlines[channel] = 0


def _get_sequence(outcome: WriteOutcome) -> int:
    return to_sequence(outcome.position) if isinstance(outcome, WriteResponse) else 0


def _replace_errors(outcomes: list[WriteOutcome], error: CutOff) -> list[WriteOutcome]:
    return [outcome if isinstance(outcome, _FINAL_OUTCOMES) else error for outcome in outcomes]
