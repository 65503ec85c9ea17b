"""A channel's write-ahead log in its shard's stream."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from amserve.api.errors import CutOff
from amserve.cluster.compaction import Compactor
from amserve.cluster.message import MessageHeader, to_position, to_sequence
from amserve.cluster.reserve import RequiredTiers, StorageFull
from amserve.cluster.shard import SequenceConflict, Shard
from amserve.storage.archive import ArrayArchive, encode_archive
from amserve.storage.log import WriteAheadLog
from amserve.storage.snapshot import encode_snapshot, open_snapshot


class JetStreamLog(WriteAheadLog):
    """Publishes each record as one message. `append` may raise SequenceConflict.

    Args:
        shard: The channel's shard.
        compactor: Publishes its checkpoints.
        name: The channel's name.
        tail_sequences: A live view of the sequence of the last message seen in each channel's log.
    """

    def __init__(
        self, shard: Shard, compactor: Compactor, name: str, tail_sequences: Mapping[str, int]
    ) -> None:
        self._shard = shard
        self._compactor = compactor
        self._name = name
        self._tail_sequences = tail_sequences
        self._rotated_bytes = 0
        self._is_closed = False

    @property
    def is_full(self) -> bool:  # type: ignore[override]
        return self._shard.is_full

    def append(
        self, record: ArrayArchive, write_count: int, last_position: int, frees_space: bool = False
    ) -> int:
        shard, name, buffers = self._shard, self._name, encode_archive(record)
        after = max(to_sequence(last_position), self._tail_sequences.get(name, 0))
        if self._is_closed:  # checked second, since `after` may belong to the channel's successor
            raise SequenceConflict("the channel was reloaded or dropped")
        header, byte_count = MessageHeader("record", name, after), sum(map(len, buffers))
        tiers = RequiredTiers.RECLAIM if frees_space else RequiredTiers.GROW
        if byte_count > shard.max_inline_bytes:
            # One message names the blob, so the write is still atomic.
            header.blob, buffers = shard.upload_blob(name, after, buffers, byte_count, tiers), []
        try:
            sequence = shard.publish_message(header, tiers, buffers)
        except SequenceConflict, StorageFull:
            if header.blob:
                shard.blobs.discard_blob(header.blob)
            raise
        self.log_bytes += byte_count
        return to_position(sequence)

    def rotate(self) -> None:
        self._rotated_bytes = self.log_bytes

    def write_checkpoint(self, archive: ArrayArchive, position: int) -> None:
        shard, compactor, after = self._shard, self._compactor, to_sequence(position)
        blob = upload_state(shard, self._name, after, archive)
        checkpoint = MessageHeader("checkpoint", self._name, after, blob, position)
        try:
            checkpoint = compactor.ensure_successor(checkpoint)
        except CutOff, StorageFull:
            shard.blobs.discard_blob(blob)
            raise
        compactor.commit_checkpoint(checkpoint)
        self.log_bytes = max(self.log_bytes - self._rotated_bytes, 0)

    def close(self) -> None:
        self._is_closed = True


def get_scratch_directory() -> Path:
    """Return where a replica keeps temporary files: TMPDIR, since it has no data directory."""
    return Path(tempfile.gettempdir())


def upload_state(shard: Shard, name: str, after: int | None, archive: ArrayArchive) -> str:
    """Upload a checkpoint, or a new state if `after` is None, and return the blob's name."""
    tiers = RequiredTiers.GROW if after is None else RequiredTiers.RECLAIM
    return shard.upload_blob(name, after, encode_snapshot(archive), archive.nbytes, tiers)


@contextmanager
def download_state(shard: Shard, blob: str) -> Iterator[ArrayArchive]:
    """Yield the contents of the snapshot file in the blob named `blob`."""
    with tempfile.NamedTemporaryFile() as file:
        shard.blobs.download_file(blob, file)
        file.flush()
        with open_snapshot(Path(file.name)) as archive:
            yield archive
