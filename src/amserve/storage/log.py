"""The interface of one channel's write-ahead log."""

from abc import ABC, abstractmethod

from amserve.storage.archive import ArrayArchive


class WriteAheadLog(ABC):
    """One channel's checkpoint and the records that follow it.

    A position is the sequence number of a write. A record holds one or more writes at consecutive
    positions. Every method raises `Unavailable` if the storage fails.

    Attributes:
        log_bytes: Size of the records that no stored checkpoint covers.
        is_full: Whether the storage has run out of space since the last checkpoint.
    """

    log_bytes = 0
    is_full = False

    def admit_record(self, record: ArrayArchive, state_bytes: int) -> None:  # noqa: B027
        """Refuse a record that adds data if it would leave no space to delete and checkpoint.

        Args:
            record: The encoded writes, before they are staged.
            state_bytes: An upper estimate of the size of the channel's next checkpoint.
        """

    def release_reserve(self, record: ArrayArchive) -> bool:
        """Free space for a `record` of deletes that failed, and return whether to append again."""
        return False

    @abstractmethod
    def append(
        self, record: ArrayArchive, write_count: int, last_position: int, frees_space: bool = False
    ) -> int:
        """Make a record durable.

        Args:
            record: The encoded writes.
            write_count: Number of writes in `record`.
            last_position: Position of the last write in the state that `record` was staged on.
            frees_space: Whether the writes add no data, and so may use reserved space.

        Returns:
            The position of the record's first write.
        """

    @abstractmethod
    def rotate(self) -> None:
        """Mark the end of the records that the next checkpoint covers. Runs between appends."""

    @abstractmethod
    def write_checkpoint(self, archive: ArrayArchive, position: int) -> None:
        """Store a checkpoint and discard the records that it covers. May run during appends.

        Args:
            archive: The serialized channel state.
            position: Position of the last write in `archive`.
        """

    @abstractmethod
    def close(self) -> None:
        """Release the log's resources."""
