"""Checkpoints and records that exceed the message size, in JetStream's object store."""

import asyncio
import base64
import hashlib
import io
import json
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import nats.errors
from nats.js import api
from nats.js.errors import ObjectNotFoundError
from nats.js.object_store import ObjectStore

from amserve.api.conversion import Buffer
from amserve.api.errors import CutOff
from amserve.cluster.connection import NatsConnection
from amserve.cluster.reserve import StorageFull, StorageReserve
from amserve.storage.archive import split_buffers

_DOWNLOAD_STALL_SECONDS = 3.0
# Each chunk of a live upload is acknowledged within seconds, or the upload fails.
ORPHAN_TIMEOUT_SECONDS = 600.0
# Reaching a limit interrupts all writes, so a size that did not fit is rejected for this long.
_SIZE_LIMIT_SECONDS = 60.0
# Together longer than the leader election that follows a limit or a node's failure.
_MAX_DISCARD_ATTEMPTS, _DISCARD_RETRY_SECONDS = 60, 0.5


class BlobNotFound(Exception):
    """The blob was deleted, usually because a newer checkpoint supersedes it."""


class BlobStore:
    """The object store `bucket`, written in chunks of `chunk_bytes`."""

    def __init__(
        self, connection: NatsConnection, reserve: StorageReserve, bucket: str, chunk_bytes: int
    ) -> None:
        self._run_request, self._jetstream = connection.run_request, connection.jetstream
        self._spawn_request, self._reserve, self._bucket = connection.spawn_request, reserve, bucket
        self._rejected_bytes, self._size_limit_deadline = 0, 0.0
        self._stream = f"OBJ_{bucket}"
        self._metadata_prefix, self._chunk_prefix = f"$O.{bucket}.M.", f"$O.{bucket}.C."
        self._store = ObjectStore(bucket, self._stream, self._jetstream)
        self._chunk_bytes = chunk_bytes
        # By upload id: the chunk count, and the monotonic time at which it last changed.
        self._unfinished_uploads: dict[str, tuple[int, float]] = {}

    def upload_buffers(
        self, name: str, buffers: Iterable[Buffer], byte_count: int, required_tiers: int
    ) -> None:
        """Store the concatenation of `buffers` as the blob `name`.

        Args:
            name: The new blob's name.
            buffers: Its contents.
            byte_count: Their approximate size.
            required_tiers: As in `StorageReserve.publish`.

        Raises:
            StorageFull: The blob does not fit.
        """
        reserve, start_time = self._reserve, time.monotonic()
        if start_time < self._size_limit_deadline and byte_count >= self._rejected_bytes:
            raise reserve.build_error()
        self._run_request(reserve.require_tiers(required_tiers))
        # An upload that reaches the limit ends there, and does not also consume the next tier.
        required_tiers = max(required_tiers, reserve.tier_count)
        upload_id, digest, size, chunk_count = secrets.token_hex(11), hashlib.sha256(), 0, 0
        try:
            # nats-py's `put` would lose the cause of a failure, and its chunks, without a leader.
            for chunk in filter(None, split_buffers(buffers, self._chunk_bytes)):
                subject = self._chunk_prefix + upload_id
                self._run_request(reserve.publish(subject, chunk, required_tiers))
                digest.update(chunk)
                size, chunk_count = size + len(chunk), chunk_count + 1
            info = api.ObjectInfo(
                name=name,
                bucket=self._bucket,
                nuid=upload_id,
                size=size,
                chunks=chunk_count,
                digest=f"SHA-256={base64.urlsafe_b64encode(digest.digest()).decode()}",
            )
            subject, metadata = self._get_metadata_subject(name), json.dumps(info.as_dict())
            self._run_request(reserve.publish(subject, metadata.encode(), required_tiers))
        except BaseException as error:
            if isinstance(error, StorageFull):
                self._rejected_bytes = byte_count
                self._size_limit_deadline = time.monotonic() + _SIZE_LIMIT_SECONDS
            self._spawn_request(self._discard_blob(name, upload_id))
            raise
        if time.monotonic() - start_time > ORPHAN_TIMEOUT_SECONDS / 2:  # e.g. a paused process
            chunk_counts = self._run_request(self._count_messages(self._chunk_prefix))
            if chunk_counts.get(upload_id, 0) != chunk_count:
                self.delete_blob(name)
                raise CutOff("the upload stalled, and its chunks were removed as orphans")

    def on_space_freed(self) -> None:
        """Let writes that did not fit be attempted again without delay."""
        self._size_limit_deadline = 0.0
        self._reserve.on_space_freed()

    def download_file(self, name: str, file: Any) -> None:
        """Write the blob `name` to the binary `file`, or raise BlobNotFound."""

        async def download() -> None:
            # nats-py waits indefinitely for chunks that were deleted or whose node has died.
            task, byte_count = asyncio.create_task(self._store.get(name, file)), -1
            while byte_count < (byte_count := file.tell()):
                if (await asyncio.wait([task], timeout=_DOWNLOAD_STALL_SECONDS))[0]:
                    try:
                        task.result()
                        return
                    except ObjectNotFoundError:
                        raise BlobNotFound(name) from None
            task.cancel()
            raise TimeoutError

        self._run_request(download())

    def download_bytes(self, name: str) -> bytes:
        """Return the blob `name`, or raise BlobNotFound."""
        self.download_file(name, buffer := io.BytesIO())
        return buffer.getvalue()

    def list_names(self) -> list[str]:
        """Return the name of every blob."""
        encoded_names = self._run_request(self._count_messages(self._metadata_prefix))
        return [base64.urlsafe_b64decode(name).decode() for name in encoded_names]

    def delete_blob(self, name: str) -> None:
        """Delete the blob `name`, if it exists."""
        self._run_request(self._delete_blob(name))

    def discard_blob(self, name: str) -> None:
        """Start deleting the blob `name`, which no message names."""
        self._spawn_request(self._discard_blob(name))

    def remove_orphan_chunks(self) -> None:
        """Remove the chunks of uploads that died before writing their metadata."""
        self._run_request(self._remove_orphan_chunks())

    async def _remove_orphan_chunks(self) -> None:
        jetstream, now = self._jetstream, time.monotonic()
        chunk_counts = await self._count_messages(self._chunk_prefix)
        encoded_names = await self._count_messages(self._metadata_prefix)
        if len(chunk_counts) <= len(encoded_names):
            chunk_counts = {}
        for name in encoded_names if chunk_counts else ():
            metadata = await jetstream.get_last_msg(self._stream, self._metadata_prefix + name)
            chunk_counts.pop(json.loads(metadata.data or b"{}").get("nuid"), None)
        previous_uploads, self._unfinished_uploads = self._unfinished_uploads, {}
        for upload_id, chunk_count in chunk_counts.items():
            previous_count, change_time = previous_uploads.get(upload_id, (0, now))
            is_stalled = previous_count == chunk_count
            self._unfinished_uploads[upload_id] = chunk_count, change_time if is_stalled else now
            if is_stalled and now - change_time >= ORPHAN_TIMEOUT_SECONDS:
                await jetstream.purge_stream(self._stream, subject=self._chunk_prefix + upload_id)

    async def _discard_blob(self, name: str, upload_id: str | None = None) -> None:
        for _ in range(_MAX_DISCARD_ATTEMPTS):
            with suppress(nats.errors.Error, OSError):
                await self._delete_blob(name, upload_id)
                self._reserve.on_space_freed()
                return
            await asyncio.sleep(_DISCARD_RETRY_SECONDS)

    async def _delete_blob(self, name: str, upload_id: str | None = None) -> None:
        # nats-py's `delete` publishes a tombstone, which needs storage and stays indefinitely.
        try:
            upload_id = upload_id or (await self._store.get_info(name, show_deleted=True)).nuid
        except ObjectNotFoundError:
            return
        for subject in (self._chunk_prefix + upload_id, self._get_metadata_subject(name)):
            await self._jetstream.purge_stream(self._stream, subject=subject)

    def _get_metadata_subject(self, name: str) -> str:
        return self._metadata_prefix + base64.urlsafe_b64encode(name.encode()).decode()

    async def _count_messages(self, prefix: str) -> dict[str, int]:
        """Return the message count of each subject under `prefix`, by the rest of the subject."""
        state = (await self._jetstream.stream_info(self._stream, prefix + ">")).state
        return {name.removeprefix(prefix): count for name, count in (state.subjects or {}).items()}
