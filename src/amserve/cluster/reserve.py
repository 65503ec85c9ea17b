"""Storage that a shard sets aside, so that it can recover from a JetStream storage limit.

A NATS node that exceeds `max_file_store` suspends all its Raft groups, so that even a purge fails.
Deleting a whole stream still works. A shard therefore keeps two streams of padding, called tiers,
and deletes one whenever it reaches a limit. Each operation requires a minimum number of tiers.
"""

import asyncio
import logging
import time
from contextlib import nullcontext, suppress
from enum import IntEnum

import msgspec
import nats.errors
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import APIError, NotFoundError

from amserve.api.errors import Unavailable
from amserve.cluster.connection import NatsConnection

# NATS checks its limit before it stores a message, so each replica can exceed it by one large
# message. A tier covers that, and leaves the rest for deletes and small checkpoints.
TIER_BYTES = 2 << 20
_LARGE_MESSAGE_BYTES = 32 << 10
_FILL_MESSAGE_BYTES = 256 << 10
# A limit on the shard's own stream is met by padding within it. Readers skip a message that has
# only headers.
_PADDING_HEADERS, _PADDING_COUNT = {"Padding": "0" * 2048}, 9
# An unsuccessful refill exceeds the limit for a moment, so it is not attempted for every write.
_REFILL_INTERVAL_SECONDS = 5.0
_POLL_SECONDS = 2.0
# Longer than a leader election. A node that is over its limit may give no error at all.
_MAX_POLLS_WITHOUT_HEARTBEAT = 6

_ACCOUNT_LIMIT_CODE, _SERVER_LIMIT_CODES, _STORE_FAILED_CODE = 10002, (10023, 10047), 10077
_NO_PEERS_CODE = 10005
_STREAM_LIMIT = "a stream has reached its limit"

logger = logging.getLogger(__name__)


class StorageFull(Unavailable):
    """JetStream has reached a storage limit. The request was not applied."""


class RequiredTiers(IntEnum):
    """The number of tiers that must exist for an operation to be attempted."""

    DROP = 0
    RECLAIM = 1  # a delete or a checkpoint
    GROW = 2


class StorageReserve:
    """The tiers of the shard with this `stream` and subject `prefix`. Runs on the NATS loop.

    Attributes:
        tier_count: Number of tiers that have not been released at a limit.
    """

    def __init__(self, connection: NatsConnection, stream: str, prefix: str) -> None:
        self.tier_count: int = RequiredTiers.GROW
        self._client, self._jetstream = connection.client, connection.jetstream
        self._stream, self._prefix = stream, prefix
        self._cause = self._last_fill_error = ""
        self._next_refill_time = 0.0
        self._polls_without_heartbeat = 0
        self._needs_restore = False
        self._tier_lock, self._large_message_lock = asyncio.Lock(), asyncio.Lock()

    async def publish(
        self,
        subject: str,
        data: bytes,
        required_tiers: int,
        headers: dict[str, str] | None = None,
        timeout: float | None = None,
    ) -> int:
        """Store a message and return its sequence, releasing tiers down to `required_tiers`.

        Raises:
            StorageFull: The message does not fit, or fewer than `required_tiers` exist.
        """
        if data and self._needs_restore:  # a write must not use the space of a deleted tier
            await self.restore_tiers()
        while True:
            await self.require_tiers(required_tiers)
            tier, is_large = self.tier_count, len(data) > _LARGE_MESSAGE_BYTES
            try:
                async with self._large_message_lock if is_large else nullcontext():
                    if self.tier_count == tier:
                        ack = await self._jetstream.publish(subject, data, timeout, headers=headers)
                        return ack.seq
            except APIError as error:
                if not (cause := _describe_limit(error)):
                    raise
                async with self._tier_lock:
                    await self._release_tier(tier, cause)
                if tier <= required_tiers:
                    raise self.build_error() from None

    async def require_tiers(self, required_tiers: int) -> None:
        """Refill released tiers if that is due, and raise StorageFull if too few exist."""
        if self.tier_count < RequiredTiers.GROW:
            async with self._tier_lock:  # also waits for a release to complete
                if self.tier_count < required_tiers and time.monotonic() >= self._next_refill_time:
                    await self._fill_tiers(RequiredTiers.GROW)
            if self.tier_count < required_tiers:
                raise self.build_error()

    def build_error(self) -> StorageFull:
        """Return the error for a request that the last limit prevents."""
        return StorageFull(
            f"JetStream's storage is full: {self._cause}. Drop a channel, delete entries and "
            "checkpoint, or raise the limit"
        )

    def on_space_freed(self) -> None:
        """Let the next write attempt a refill without delay."""
        self._next_refill_time = 0.0

    def on_heartbeat(self) -> None:
        """Note that the shard's stream has a leader and a quorum."""
        self._polls_without_heartbeat = 0

    async def subscribe(self) -> None:
        """Follow the releases of other replicas, so that writes here do not use the freed space."""

        async def handle_release(message: Msg) -> None:
            self._record_release(*msgspec.json.decode(message.data, type=tuple[int, str]))

        await self._client.subscribe(f"{self._prefix}.full", cb=handle_release)

    async def restore_tiers(self) -> None:
        """Create the tiers that are missing although they were not released at a limit."""
        async with self._tier_lock:
            await self._fill_tiers(self.tier_count)
            self._needs_restore = False

    async def run_maintenance(self) -> None:
        """Keep the tiers filled, and release one if heartbeats stop, until cancelled."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._polls_without_heartbeat += 1
            if self._polls_without_heartbeat == 1:
                await self.restore_tiers()
            elif self._polls_without_heartbeat % _MAX_POLLS_WITHOUT_HEARTBEAT == 0:
                for tier in (RequiredTiers.GROW, RequiredTiers.RECLAIM):
                    if not self._client.is_connected or await self._delete_tier(tier):
                        break
                self._needs_restore = True

    async def _fill_tiers(self, tier_count: int) -> None:
        tier, initial_count = 0, self.tier_count
        try:
            config = (await self._jetstream.stream_info(self._stream)).config
            for tier in range(1, tier_count + 1):
                if max(config.max_bytes or 0, config.max_msgs or 0) > 0:
                    await self._fill_padding(tier)
                await self._fill_stream(tier, config)
                if tier > initial_count:
                    self.tier_count = tier
        except (nats.errors.Error, OSError) as error:
            self._next_refill_time = time.monotonic() + _REFILL_INTERVAL_SECONDS
            if isinstance(error, APIError) and (cause := _describe_limit(error)):
                await self._release_tier(tier, cause)
            elif self._last_fill_error != (description := str(error) or "timeout"):
                logger.warning("cannot reserve storage in JetStream: %s", description)
                self._last_fill_error = description

    async def _fill_stream(self, tier: int, config: api.StreamConfig) -> None:
        jetstream, name = self._jetstream, self._get_stream_name(tier)
        subject = f"{self._prefix}.reserve.{tier}"
        try:
            info = await jetstream.stream_info(name)
        except NotFoundError:
            info = await jetstream.add_stream(
                name=name,
                description="amserve deletes this padding when JetStream's storage is full",
                subjects=[subject],
                storage=api.StorageType.FILE,
                num_replicas=config.num_replicas,
                placement=config.placement,
            )
        if info.state.bytes < TIER_BYTES:
            data = bytes(min(_FILL_MESSAGE_BYTES, self._client.max_payload))
            while (await jetstream.publish(subject, data)).seq * len(data) < TIER_BYTES:
                pass
            # NATS accepts the message that crosses its limit, and rejects the next.
            await jetstream.publish(subject)

    async def _fill_padding(self, tier: int) -> None:
        subject = self._get_padding_subject(tier)
        state = (await self._jetstream.stream_info(self._stream, subject)).state
        for _ in range(_PADDING_COUNT - (state.subjects or {}).get(subject, 0)):
            await self._jetstream.publish(subject, headers=_PADDING_HEADERS)

    async def _release_tier(self, tier: int, cause: str) -> None:
        self._record_release(tier, cause)
        if tier:
            with suppress(nats.errors.Error, OSError):
                data = msgspec.json.encode((int(tier), cause))
                await self._client.publish(f"{self._prefix}.full", data)
            await self._delete_tier(tier)
            if cause.startswith(_STREAM_LIMIT):
                await self._purge_padding(tier)

    def _record_release(self, tier: int, cause: str) -> None:
        if self.tier_count == RequiredTiers.GROW:
            logger.error("JetStream's storage is full: %s", cause)
        self.tier_count, self._cause = max(min(self.tier_count, tier - 1), 0), cause
        self._next_refill_time = time.monotonic() + _REFILL_INTERVAL_SECONDS

    async def _delete_tier(self, tier: int) -> bool:
        """Delete the stream of `tier`, and return whether it may have existed."""
        try:
            await self._jetstream.delete_stream(self._get_stream_name(tier))
        except NotFoundError:
            return False
        except nats.errors.Error, OSError:
            pass  # a stream without a leader is deleted without a response
        return True

    async def _purge_padding(self, tier: int) -> None:
        subject = self._get_padding_subject(tier)
        with suppress(nats.errors.Error, OSError):
            # The last message stays, since followers wait for the last sequence that they saw.
            last_message = await self._jetstream.get_last_msg(self._stream, subject)
            await self._jetstream.purge_stream(self._stream, last_message.seq, subject)

    def _get_stream_name(self, tier: int) -> str:
        return f"RESERVE{tier:d}_{self._stream}"

    def _get_padding_subject(self, tier: int) -> str:
        return f"{self._prefix}.in.padding.{tier:d}"


def _describe_limit(error: APIError) -> str:
    """Return the storage limit that caused `error`, or "" if it has another cause."""
    code, description = error.err_code, error.description or ""
    if code in _SERVER_LIMIT_CODES or (code == _NO_PEERS_CODE and "storage" in description):
        return "a NATS node has reached max_file_store"
    if code == _ACCOUNT_LIMIT_CODE:
        return "the NATS account has reached its storage limit"
    if code == _STORE_FAILED_CODE and "maximum" in description:
        return f"{_STREAM_LIMIT} ({description})"
    return ""
