"""A shard's stream: how it is created, and how messages are published and read."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Literal

import msgspec
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import APIError, NotFoundError

from amserve.api.conversion import Buffer
from amserve.api.errors import CutOff, InvalidArgument, Unavailable
from amserve.cluster.blobs import BlobStore
from amserve.cluster.config import ClusterConfig
from amserve.cluster.connection import STARTUP_TIMEOUT_SECONDS, NatsConnection
from amserve.cluster.jetstream import StreamMessage
from amserve.cluster.message import MessageHeader
from amserve.cluster.reserve import RequiredTiers, StorageFull, StorageReserve
from amserve.storage.data_directory import hash_channel_name

STREAM_FORMAT_VERSION = 1
# In the name of the blob of a create or a restore, whose sequence is unknown at upload.
STATE_LIFETIME = "state"

_WRONG_LAST_SEQUENCE_CODES = (10071, 10164)
_MAX_INLINE_BYTES = 512 << 10
_MAX_HEADER_BYTES = 8 << 10
_STREAM_LIST_PAGE_SIZE = 256


class SequenceConflict(CutOff):
    """Another replica has changed the channel. Catch up, then stage the request again."""


class Shard:
    """The stream and the blob store of the shard in `config`, which are created if absent.

    Attributes:
        max_inline_bytes: Size above which a message body is stored as a blob.
        stream_names: The names of the log's stream and of the blob store's.
    """

    def __init__(self, connection: NatsConnection, config: ClusterConfig) -> None:
        self._client, self._jetstream = connection.client, connection.jetstream
        self._run_request, self._spawn_request = connection.run_request, connection.spawn_request
        self._stream = f"{config.nats_name}_{config.shard}"
        self._prefix = f"{config.nats_name}.{config.shard}"
        self._heartbeat_subject = f"{self._prefix}.in.beat"
        self.max_inline_bytes = min(_MAX_INLINE_BYTES, self._client.max_payload - _MAX_HEADER_BYTES)
        self.stream_names = (self._stream, f"OBJ_{self._stream}")
        self._is_clustered = bool(connection.server_info.get("cluster"))
        self._reserve = StorageReserve(connection, self._stream, self._prefix)
        self.blobs = BlobStore(connection, self._reserve, self._stream, self.max_inline_bytes)
        # Starts first, since a node that is over its limit cannot even list the streams.
        connection.start_task(self._reserve.run_maintenance())
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while True:
            try:
                self._run_request(self._create_streams(config))
                self._run_request(self._reserve.subscribe())
                self._run_request(self._reserve.restore_tiers())
                return
            except CutOff as error:  # NATS may still be starting
                if time.monotonic() > deadline:
                    raise Unavailable(f"cannot set up the stream {self._stream}: {error}") from None
                time.sleep(0.2)

    @property
    def is_full(self) -> bool:
        """Whether a storage limit has been reached, and no write has fitted since."""
        return self._reserve.tier_count < RequiredTiers.GROW

    def subscribe(
        self, on_message: Callable[[StreamMessage], None], on_backoff: Callable[[str, float], None]
    ) -> None:
        """Receive the messages that the leader republishes, at most once, and backoff requests."""

        async def handle_message(message: Msg) -> None:
            on_message(StreamMessage(int((message.headers or {})["Nats-Sequence"]), message.data))

        async def handle_backoff(message: Msg) -> None:
            on_backoff(*msgspec.json.decode(message.data, type=tuple[str, float]))

        self._run_request(self._client.subscribe(f"{self._prefix}.out.>", cb=handle_message))
        self._run_request(self._client.subscribe(f"{self._prefix}.yield", cb=handle_backoff))

    def request_backoff(self, channel: str, seconds: float) -> None:
        """Ask the other replicas to delay their writes to `channel` by up to `seconds`."""
        data = msgspec.json.encode((channel, seconds))
        self._spawn_request(self._client.publish(f"{self._prefix}.yield", data))

    def send_heartbeat(
        self, known_sequence: int, on_confirmed: Callable[[int, bool], None]
    ) -> None:
        """Ask for a sequence that no acknowledged write follows. Only a quorum can confirm one.

        Args:
            known_sequence: The highest sequence that this replica has seen.
            on_confirmed: Receives the sequence, and whether it is that of a new, empty message.
                While storage is full, nothing is stored.
        """

        async def confirm_sequence() -> tuple[int, bool]:
            subject, timeout = self._heartbeat_subject, STARTUP_TIMEOUT_SECONDS
            if not self.is_full:
                with suppress(StorageFull):
                    tiers = RequiredTiers.GROW
                    return await reserve.publish(subject, b"", tiers, timeout=timeout), True
            # A purge passes through Raft like a write, even if it matches no message.
            await jetstream.purge_stream(self._stream, subject=f"{self._prefix}.in.barrier")
            subject, sequence = f"{self._prefix}.in.>", known_sequence
            with suppress(NotFoundError):
                return (await jetstream.get_last_msg(self._stream, subject)).seq or 0, False
            # NATS 2.9 finds no last message after an account limit has rejected one.
            while message := await self._get_next_message(subject, sequence):
                sequence = message.sequence
            return sequence, False

        async def send() -> None:
            on_confirmed(*await confirm_sequence())
            reserve.on_heartbeat()

        reserve, jetstream = self._reserve, self._jetstream
        self._spawn_request(send())

    def purge_heartbeats(self, sequence: int) -> None:
        """Start removing the heartbeats before `sequence`."""
        subject = self._heartbeat_subject
        self._spawn_request(self._jetstream.purge_stream(self._stream, sequence, subject))

    def publish_message(
        self, header: MessageHeader, required_tiers: RequiredTiers, body: Sequence[Buffer] = ()
    ) -> int:
        """Append to a channel's log and return the message's sequence.

        Some JetStream versions check the expected sequence before replication, and so store both
        of two racing messages. The later one is void, for its publisher and for every reader.

        Raises:
            SequenceConflict: The message does not directly follow `header.after`.
            StorageFull: It does not fit, or fewer than `required_tiers` are in reserve.
        """

        async def publish() -> int:
            # Each node checks an expected sequence of 0 independently, and a rejection can make
            # their sequences diverge. The first message of a log therefore expects nothing.
            expectation = {api.Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(header.after)}
            nats_headers = expectation if header.after else None
            try:
                sequence = await self._reserve.publish(subject, data, required_tiers, nats_headers)
            except APIError as error:
                if error.err_code not in _WRONG_LAST_SEQUENCE_CODES:
                    raise
                raise SequenceConflict(
                    f"the log has advanced past sequence {header.after}: {error.description}"
                ) from None
            if sequence != header.after + 1:
                if (successor := await self._get_next_message(subject, header.after)) is None:
                    raise CutOff(f"the leader lacks message {sequence}, which it acknowledged")
                if successor.sequence != sequence:
                    raise SequenceConflict("another replica has written to the channel")
            return sequence

        subject = self.get_subject("log", hash_channel_name(header.channel))
        data = b"".join([msgspec.json.encode(header), b"\n", *body])
        return self._run_request(publish())

    def publish_checkpoint(self, checkpoint: MessageHeader) -> None:
        """Append `checkpoint` to its channel's checkpoint subject."""
        subject = self.get_subject("checkpoint", hash_channel_name(checkpoint.channel))
        tiers = RequiredTiers.RECLAIM if checkpoint.blob else RequiredTiers.DROP
        self._run_request(self._reserve.publish(subject, msgspec.json.encode(checkpoint), tiers))

    def upload_blob(
        self,
        channel: str,
        after: int | None,
        buffers: Iterable[Buffer],
        byte_count: int,
        required_tiers: RequiredTiers,
    ) -> str:
        """Return a new blob's name. A checkpoint beyond sequence `after`, if given, deletes it.

        The other arguments are as in `BlobStore.upload_buffers`.
        """
        lifetime = STATE_LIFETIME if after is None else after
        name = f"{hash_channel_name(channel)}.{lifetime}.{secrets.token_hex(8)}"
        self.blobs.upload_buffers(name, buffers, byte_count, required_tiers)
        return name

    def fetch_messages(self, after: int, count: int) -> list[StreamMessage]:
        """Return up to `count` messages after sequence `after`, skipping none that still exist."""

        async def fetch_concurrently() -> list[StreamMessage | BaseException | None]:
            subject = f"{self._prefix}.in.>"
            requests = (self._get_next_message(subject, after + offset) for offset in range(count))
            return await asyncio.gather(*requests, return_exceptions=True)

        messages: list[StreamMessage] = []
        for sequence, result in enumerate(self._run_request(fetch_concurrently()), after + 1):
            if not isinstance(result, StreamMessage):
                if result and not messages:
                    raise CutOff(f"JetStream did not respond ({result})")
                break
            messages.append(result)
            # The remaining results may predate the compaction that made this gap.
            if result.sequence > sequence:
                break
        return messages

    def fetch_log_message(self, channel: str, sequence: int) -> StreamMessage:
        """Return the first message in the log of `channel` from the announced `sequence` on."""
        subject = self.get_subject("log", hash_channel_name(channel))
        if message := next(self.iter_messages(subject, sequence - 1), None):
            return message
        raise CutOff("the leader lacks messages that it has announced")

    def iter_messages(self, subject: str, after: int = 0) -> Iterator[StreamMessage]:
        """Yield the messages on `subject` that follow sequence `after`, one request each."""
        while message := self._run_request(self._get_next_message(subject, after)):
            yield message
            after = message.sequence

    def purge_subject(self, subject: str, sequence: int) -> None:
        """Remove the messages on `subject` that precede `sequence`."""
        self._run_request(self._jetstream.purge_stream(self._stream, sequence, subject))

    def get_subject(self, category: Literal["log", "checkpoint"], channel_hash: str) -> str:
        """Return a channel's subject. Its name is hashed, since it may contain wildcards."""
        return f"{self._prefix}.in.{category}.{channel_hash}"

    async def _get_next_message(self, subject: str, after: int) -> StreamMessage | None:
        return await self._jetstream.get_next_message(self._stream, subject, after + 1)

    async def _create_streams(self, config: ClusterConfig) -> None:
        description = f"amserve format {STREAM_FORMAT_VERSION}, one of {config.shards} shards"
        infos: list[api.StreamInfo] = []
        while len(page := await self._jetstream.streams_info(len(infos))) == _STREAM_LIST_PAGE_SIZE:
            infos += page
        streams = {info.config.name: info.config for info in infos + page}
        for name, stream in streams.items():
            is_in_cluster = (name or "").rpartition("_")[0] == config.nats_name
            if is_in_cluster and stream.description != description:
                raise InvalidArgument(
                    f"the stream {name} is {stream.description!r}, not {description!r}; "
                    "the number of shards is fixed, so use another --nats-name"
                )
        replicas = config.nats_replicas or (3 if self._is_clustered else 1)
        if f"OBJ_{self._stream}" not in streams:
            await self._jetstream.create_object_store(
                self._stream, replicas=replicas, storage=api.StorageType.FILE
            )
        if self._stream not in streams:
            await self._jetstream.add_stream(
                name=self._stream,
                description=description,
                subjects=[f"{self._prefix}.in.>"],
                republish=api.RePublish(f"{self._prefix}.in.>", f"{self._prefix}.out.>"),
                storage=api.StorageType.FILE,
                num_replicas=replicas,
                # At a limit, reject new writes. The default would discard needed history.
                discard=api.DiscardPolicy.NEW,
            )
