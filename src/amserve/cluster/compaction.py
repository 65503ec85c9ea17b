"""Publishes checkpoints, and removes the messages and blobs that nothing needs."""

import logging
import threading
import time
from contextlib import suppress

import msgspec

from amserve.api.errors import CutOff
from amserve.cluster import blobs
from amserve.cluster.message import MessageHeader, parse_header
from amserve.cluster.reserve import RequiredTiers
from amserve.cluster.shard import STATE_LIFETIME, SequenceConflict, Shard
from amserve.storage.data_directory import hash_channel_name

GARBAGE_COLLECTION_SECONDS = 60.0

logger = logging.getLogger(__name__)


class Compactor:
    """Compacts the logs of `shard`. Any number of replicas may do so at once."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        # When each blob of a create or a restore was first seen, or last found to be in use.
        self._state_blob_times: dict[str, float] = {}
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name="amserve-compactor", daemon=True)

    def start(self) -> None:
        """Start removing orphans periodically."""
        self._thread.start()

    def stop(self) -> None:
        """Stop removing orphans."""
        self._stop_event.set()
        if self._thread.is_alive():
            self._thread.join()

    def get_latest_checkpoint(self, channel: str) -> MessageHeader | None:
        """Return the checkpoint that covers most of the log of `channel`, or None."""
        return next(iter(self._list_checkpoints(channel).values()), None)

    def ensure_successor(self, checkpoint: MessageHeader) -> MessageHeader:
        """Make a valid message follow `checkpoint`, so that all it covers can be removed.

        A log always keeps a message: the next write must name its sequence, and it tells a lagging
        replica that it has missed the others. A covered one could reveal a deleted entry.

        Returns:
            `checkpoint`, extended over any void messages before the successor.
        """
        shard, name, after = self._shard, checkpoint.channel, checkpoint.after
        subject = shard.get_subject("log", hash_channel_name(name))
        while True:
            for message in shard.iter_messages(subject, after):
                if (header := parse_header(message)).after == after:
                    return msgspec.structs.replace(checkpoint, after=after)
                if header.after > after:  # a later checkpoint has compacted the log
                    return checkpoint
                after = message.sequence
            try:
                shard.publish_message(MessageHeader("marker", name, after), RequiredTiers.RECLAIM)
            except SequenceConflict:
                if next(shard.iter_messages(subject, after), None) is None:
                    raise
            else:
                return msgspec.structs.replace(checkpoint, after=after)

    def commit_checkpoint(self, checkpoint: MessageHeader) -> None:
        """Publish `checkpoint` unless another replica has, and trim its channel's log."""
        published = list(self._list_checkpoints(checkpoint.channel).values())
        if published == [checkpoint]:  # the older ones are removed last, so the log is trimmed
            self._shard.blobs.on_space_freed()
            return
        if checkpoint not in published:
            self._shard.publish_checkpoint(checkpoint)
        self.trim_log(checkpoint.channel)

    def trim_log(self, name: str) -> None:
        """Remove the messages and blobs that the latest checkpoint of channel `name` supersedes."""
        shard, channel_hash = self._shard, hash_channel_name(name)
        if not (checkpoints := self._list_checkpoints(name)):
            raise CutOff("the leader lacks a checkpoint that it has acknowledged")
        sequence, latest = next(iter(checkpoints.items()))
        log_subject = shard.get_subject("log", channel_hash)
        successor = next(shard.iter_messages(log_subject, latest.after), None)
        is_followed = successor and parse_header(successor).after == latest.after
        # A drop stays, since it holds the request id that deduplicates its retry.
        shard.purge_subject(log_subject, latest.after + bool(is_followed and latest.blob))
        checkpoint_blobs = {header.blob for header in checkpoints.values()}
        for blob in shard.blobs.list_names():
            owner, after, _ = blob.split(".")
            is_own_record = owner == channel_hash and after != STATE_LIFETIME
            is_covered = is_own_record and int(after) < latest.after
            if (is_covered or blob in checkpoint_blobs) and blob != latest.blob:
                shard.blobs.delete_blob(blob)
        shard.purge_subject(shard.get_subject("checkpoint", channel_hash), sequence)
        shard.blobs.on_space_freed()

    def remove_orphans(self) -> None:
        """Remove the uploads of replicas that died before they could publish a message."""
        store, now = self._shard.blobs, time.monotonic()
        store.remove_orphan_chunks()
        # The next checkpoint of their channel removes all other orphan blobs.
        self._state_blob_times = {
            blob: self._state_blob_times.get(blob, now)
            for blob in store.list_names()
            if blob.split(".")[1] == STATE_LIFETIME
        }
        for blob, check_time in self._state_blob_times.items():
            if now - check_time >= blobs.ORPHAN_TIMEOUT_SECONDS and not self._stop_event.is_set():
                if not self._is_referenced(blob):
                    logger.info("removing the orphan blob %s", blob)
                    store.delete_blob(blob)
                self._state_blob_times[blob] = now

    def _run(self) -> None:
        while not self._stop_event.wait(GARBAGE_COLLECTION_SECONDS):
            with suppress(CutOff, ValueError):
                self.remove_orphans()

    def _is_referenced(self, blob: str) -> bool:
        shard, channel_hash = self._shard, blob.split(".")[0]
        # During the scan of the log, a compaction may move the reference to a checkpoint.
        return any(
            parse_header(message).blob == blob
            for category in ("checkpoint", "log", "checkpoint")
            for message in shard.iter_messages(shard.get_subject(category, channel_hash))
        )

    def _list_checkpoints(self, channel: str) -> dict[int, MessageHeader]:
        """Return the checkpoints by sequence, latest first. Replicas publish them in any order."""
        subject = self._shard.get_subject("checkpoint", hash_channel_name(channel))
        checkpoints = [(m.sequence, parse_header(m)) for m in self._shard.iter_messages(subject)]
        return dict(sorted(checkpoints, key=lambda item: -item[1].after))
