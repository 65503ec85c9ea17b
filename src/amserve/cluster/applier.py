"""Applies a shard's messages to this replica's channels."""

import logging
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

from amserve.api.errors import AmserveError, CorruptData, CutOff
from amserve.cluster.blobs import BlobNotFound
from amserve.cluster.compaction import Compactor
from amserve.cluster.jetstream import StreamMessage
from amserve.cluster.log import JetStreamLog, download_state, get_scratch_directory
from amserve.cluster.message import MessageHeader, get_body, to_position, to_sequence
from amserve.cluster.reserve import StorageFull
from amserve.cluster.shard import SequenceConflict, Shard
from amserve.engine.channel import Channel
from amserve.engine.quota import MemoryQuota
from amserve.engine.registry import ChannelRegistry, build_not_found_error
from amserve.engine.serialization import deserialize_state
from amserve.storage.archive import decode_archive

# A newer checkpoint deletes the blobs that it covers, and a further attempt finds that checkpoint.
_MAX_BLOB_ATTEMPTS = 5
# Each load holds a temporary file and a copy of its channel's arrays.
_MAX_CONCURRENT_LOADS = 3

logger = logging.getLogger(__name__)


class LogApplier:
    """Adds, updates and removes the channels in `registry`.

    Different channels may be applied concurrently, and each by one thread at a time.

    Attributes:
        last_drops: The sequence and the request id of the last drop of each channel.
    """

    def __init__(self, shard: Shard, compactor: Compactor, registry: ChannelRegistry) -> None:
        self.last_drops: dict[str, tuple[int, str]] = {}
        self._shard, self._compactor, self._registry = shard, compactor, registry
        self._channels, self._damaged = registry.channels, registry.damaged
        self._failed_sequences: dict[str, int] = {}  # the last message that each could not apply
        # The sequences of each log's last two messages. No message can follow one between them.
        self._last_two_sequences: dict[str, tuple[int, int]] = {}
        self._tail_sequences: dict[str, int] = {}  # of each log's last message, even a void one
        self._attempt_counts: Counter[str] = Counter()
        self._load_slots = threading.Semaphore(_MAX_CONCURRENT_LOADS)

    def get_last_sequence(self, name: str) -> int:
        """Return the sequence of the last message of the channel `name` that is applied here."""
        channel = self._channels.get(name)
        applied_sequence = to_sequence(channel.state.position) if channel else 0
        return max(applied_sequence, self._tail_sequences.get(name, 0))

    def has_channel(self, name: str) -> bool:
        """Return whether the channel `name` exists here, open or damaged."""
        return name in self._channels or name in self._damaged

    def apply_message(self, header: MessageHeader, message: StreamMessage) -> None:
        """Apply `message`, or raise CutOff to retry it. Other errors mark its channel damaged."""
        name = header.channel
        try:
            if header.type == "checkpoint":
                self._apply_checkpoint(header)
            else:
                self._apply_log_message(header, message)
        except CutOff:
            raise
        except Exception as error:
            self._attempt_counts[name] += 1
            is_transient = isinstance(error, BlobNotFound | OSError)
            if is_transient and self._attempt_counts[name] < _MAX_BLOB_ATTEMPTS:
                raise CutOff(f"cannot read a blob: {error}") from error
            load_error = CorruptData(f"channel {name!r} failed to load on this replica: {error!r}")
            if name not in self._damaged:
                is_bug = not isinstance(error, AmserveError | BlobNotFound)
                logger.error("%s", load_error, exc_info=is_bug)
            self._damaged[name] = load_error
            if header.type != "checkpoint":
                self._failed_sequences[name] = message.sequence
            self._remove_channel(name, load_error)
        self._attempt_counts.pop(name, None)
        if header.type != "checkpoint":
            self._advance_tail(name, message.sequence)

    def _apply_checkpoint(self, checkpoint: MessageHeader) -> None:
        name, position = checkpoint.channel, checkpoint.position
        channel = self._channels.get(name)
        if channel and channel.log and channel.checkpoint_position < position:
            if position <= channel.state.position:
                # Its publisher may die before it trims, and a clean channel is not checkpointed.
                with suppress(CutOff):
                    self._compactor.trim_log(name)
                    channel.checkpoint_position, channel.replay_seconds = position, 0.0
                    channel.log.log_bytes = 0
        elif name in self._damaged and checkpoint.after >= self._failed_sequences[name]:
            self._load_checkpoint(checkpoint)

    def _apply_log_message(self, header: MessageHeader, message: StreamMessage) -> None:
        name, sequence = header.channel, message.sequence
        older, newer = self._last_two_sequences.get(name, (0, 0))
        if older < header.after < newer:
            raise CorruptData(f"message {sequence} follows one that the stream has renumbered")
        self._last_two_sequences[name] = max(header.after, newer), sequence
        if header.after < self.get_last_sequence(name):  # already applied, or void
            return
        if header.type == "drop":
            self.last_drops[name] = sequence, header.request_id
            self._load_and_compact(MessageHeader("checkpoint", name, sequence))
            return
        # Compaction may have deleted the blob of a message that was read before it.
        with suppress(BlobNotFound):
            if self._try_append(header, message):
                return
        checkpoint = self._compactor.get_latest_checkpoint(name)
        if checkpoint and checkpoint.after >= sequence:
            self._load_and_compact(checkpoint)
        elif header.type == "state":
            position = to_position(sequence)
            self._load_and_compact(
                MessageHeader("checkpoint", name, sequence, header.blob, position)
            )
        else:
            if checkpoint and checkpoint.after == header.after:
                self._load_checkpoint(checkpoint)
            if not self._try_append(header, message):
                raise CorruptData(f"its log has a gap before message {sequence}")

    def _try_append(self, header: MessageHeader, message: StreamMessage) -> bool:
        """Apply a record or a marker that directly follows the state, or else return False."""
        channel = self._channels.get(header.channel)
        if header.type == "state" or not channel:
            return False
        if header.after > self.get_last_sequence(header.channel):
            return False
        if header.type == "record":
            channel.run_exclusive(lambda: self._replay_record(channel, header, message))
        return True

    def _replay_record(
        self, channel: Channel, header: MessageHeader, message: StreamMessage
    ) -> None:
        # This replica's own message may arrive before its acknowledgement, and be committed since.
        if channel.log and to_sequence(channel.state.position) < message.sequence:
            blob = header.blob
            record = self._shard.blobs.download_bytes(blob) if blob else get_body(message)
            channel.replay(to_position(message.sequence), decode_archive(record))
            channel.log.log_bytes += len(record)

    def _load_and_compact(self, checkpoint: MessageHeader) -> None:
        self._load_checkpoint(checkpoint)
        with suppress(CutOff, StorageFull):  # every replica compacts
            self._compactor.commit_checkpoint(checkpoint)

    def _load_checkpoint(self, checkpoint: MessageHeader) -> None:
        """Replace a channel with a checkpoint. One without a blob is the tombstone of a drop."""
        name = checkpoint.channel
        if checkpoint.blob:
            old_channel = self._channels.get(name)
            self._channels[name] = self._download_channel(checkpoint)
            if old_channel:
                _retire_channel(old_channel, SequenceConflict("the channel was reloaded"))
        else:
            self._remove_channel(name, build_not_found_error(name))
        self._damaged.pop(name, None)
        self._advance_tail(name, checkpoint.after)

    def _download_channel(self, checkpoint: MessageHeader) -> Channel:
        start_time, name, registry = time.perf_counter(), checkpoint.channel, self._registry
        # The replica that accepted the write enforced its max_memory; the others must follow it.
        with self._load_slots, download_state(self._shard, checkpoint.blob) as archive:
            state = deserialize_state(archive, MemoryQuota(sys.maxsize), 0, get_scratch_directory())
        # A create or a restore is uploaded before its position is known.
        state.position = checkpoint.position
        for receipt in state.receipts.to_list():
            receipt.position = receipt.position or state.position
        registry.observer.on_state_saved("recovery", time.perf_counter() - start_time)
        log = JetStreamLog(self._shard, self._compactor, name, self._tail_sequences)
        return Channel(name, state, log, registry.quota, registry.observer)

    def _remove_channel(self, name: str, error: AmserveError) -> None:
        if channel := self._channels.pop(name, None):
            _retire_channel(channel, error)

    def _advance_tail(self, name: str, sequence: int) -> None:
        self._tail_sequences[name] = max(self._tail_sequences.get(name, 0), sequence)


def _retire_channel(channel: Channel, error: AmserveError) -> None:
    """Stop writes to a replaced `channel` at once, and close it once its maintenance ends."""
    if channel.log:
        channel.log.close()
    # A restore holds the lock until its message, which may be this one, is applied.
    if channel.maintenance_lock.acquire(blocking=False):
        try:
            channel.close(error)
        finally:
            channel.maintenance_lock.release()
    else:
        threading.Thread(target=channel.close, args=[error], daemon=True).start()
