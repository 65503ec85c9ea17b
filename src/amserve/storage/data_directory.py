"""The data directory: its lock, and a subdirectory with a log for each channel."""

import fcntl
import hashlib
import logging
import resource
import shutil
import threading
import weakref
from contextlib import suppress
from itertools import chain
from pathlib import Path

from amserve.api.errors import Unavailable
from amserve.runtime import files
from amserve.storage.archive import ArrayArchive
from amserve.storage.disk_space import DiskSpace, describe_error
from amserve.storage.snapshot import write_snapshot
from amserve.storage.sqlite_log import CHECKPOINT_FILE, SqliteLog

_MAX_OPEN_LOGS = 1024
# An open log uses three descriptors; the rest are left for sockets and the application's files.
_DESCRIPTORS_PER_LOG = 8
_RESERVE_FILE = "disk-reserve"

logger = logging.getLogger(__name__)

# The data directories that this process has open, by resolved path.
_open_directories: weakref.WeakValueDictionary[Path, DataDirectory] = weakref.WeakValueDictionary()


def hash_channel_name(name: str) -> str:
    """Return 32 hex digits that stand for the channel `name` in a path or a NATS subject."""
    return hashlib.sha256(name.encode()).hexdigest()[:32]


class DataDirectory:
    """An exclusively locked data directory.

    Args:
        path: The directory, which is created if it does not exist.

    Attributes:
        scratch_directory: Subdirectory for temporary files, which are removed on opening.

    Raises:
        Unavailable: The directory is locked or cannot be written.
    """

    def __init__(self, path: Path) -> None:
        root = path.resolve()
        self._channels_path, self.scratch_directory = root / "channels", root / "scratch"
        try:
            created = [parent for parent in self._channels_path.parents if not parent.exists()]
            for directory in (self._channels_path, self.scratch_directory):
                directory.mkdir(0o700, parents=True, exist_ok=True)
            self._lock_file = (path / "lock").open("ab")
            try:
                fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for directory in (self._channels_path, root, *(new.parent for new in created)):
                    files.sync_path(directory)
                self._remove_temporary_files()
                self._disk_space = DiskSpace(root / _RESERVE_FILE)
            except BaseException:
                self._lock_file.close()
                raise
        except BlockingIOError:
            other = _open_directories.get(root)
            cause = (
                "this process already has it open; use that database, or close() it first"
                if other and not other._lock_file.closed
                else "another process has it open"
            )
            raise Unavailable(f"the data directory {path} is locked: {cause}") from None
        except OSError as error:
            cause = describe_error(error)
            raise Unavailable(f"cannot use {path} as a data directory: {cause}") from error
        _open_directories[root] = self
        # Least recently opened first. Weak, so that a reference cycle does not keep the lock of a
        # database that is discarded without `close`.
        self._open_logs = weakref.WeakKeyDictionary[SqliteLog, None]()
        self._open_logs_lock = threading.Lock()

    def list_channel_names(self) -> list[str]:
        """Return the sorted names of the channels whose `name` file is intact."""
        names = []
        for directory in self._channels_path.iterdir():
            with suppress(OSError, UnicodeError):
                name = (directory / "name").read_text("utf-8")
                if self._get_path(name) == directory:
                    names.append(name)
                    continue
            logger.error("%s has no valid name file; its channel still opens by name", directory)
        return sorted(names)

    def find_log(self, name: str) -> SqliteLog | None:
        """Return the log of the channel `name`, or None if it has no directory."""
        path = self._get_path(name)
        return SqliteLog(path, self._disk_space, self._limit_open_logs) if path.is_dir() else None

    def repair_name_file(self, name: str) -> None:
        """Rewrite the `name` file of the channel `name`, so that it is listed again."""
        with suppress(OSError), files.replace_atomically(self._get_path(name) / "name") as path:
            path.write_text(name, "utf-8")

    def create_log(self, name: str, checkpoint: ArrayArchive) -> SqliteLog:
        """Create a channel's directory atomically and return its log.

        Args:
            name: The channel's name.
            checkpoint: Its serialized initial state.
        """
        path = self._get_path(name)
        staging_path = files.build_temporary_path(path)
        self._disk_space.admit_write(checkpoint.nbytes)
        try:
            staging_path.mkdir()
            (staging_path / "name").write_text(name, "utf-8")
            files.sync_path(staging_path / "name")
            write_snapshot(staging_path / CHECKPOINT_FILE, checkpoint)
            self._rename_durably(staging_path, path)
        except OSError as error:
            shutil.rmtree(staging_path, ignore_errors=True)
            raise Unavailable(f"cannot write channel {name!r}: {describe_error(error)}") from error
        return SqliteLog(path, self._disk_space, self._limit_open_logs)

    def remove_log(self, name: str) -> None:
        """Remove the directory of the channel `name` atomically."""
        trash_path = files.build_temporary_path(path := self._get_path(name))
        try:
            self._disk_space.run_with_reserve(lambda: self._rename_durably(path, trash_path))
        except OSError as error:
            raise Unavailable(f"cannot remove channel {name!r}: {describe_error(error)}") from error
        shutil.rmtree(trash_path, ignore_errors=True)
        self._disk_space.set_checkpoint_size(path, 0)

    def close(self) -> None:
        """Release the lock."""
        self._lock_file.close()

    def detach_after_fork(self) -> None:
        """Leave the files and the lock to the parent process."""
        for log in self._open_logs:
            log.detach_after_fork()
        self._lock_file.close()

    def _get_path(self, name: str) -> Path:
        # Hashing rules out path traversal and collisions on case-insensitive file systems.
        return self._channels_path / hash_channel_name(name)

    def _rename_durably(self, source: Path, target: Path) -> None:
        source.rename(target)
        try:
            files.sync_path(self._channels_path)
        except OSError:
            target.rename(source)
            raise

    def _remove_temporary_files(self) -> None:
        pattern = f"{files.TEMPORARY_PREFIX}*"
        for path in chain(
            self.scratch_directory.glob(pattern),
            self._channels_path.glob(pattern),
            self._channels_path.glob(f"*/{pattern}"),
        ):
            if path.is_dir(follow_symlinks=False):
                shutil.rmtree(path)
            else:
                path.unlink()

    def _limit_open_logs(self, opening_log: SqliteLog) -> None:
        max_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = max_descriptors // _DESCRIPTORS_PER_LOG if max_descriptors > 0 else _MAX_OPEN_LOGS
        with self._open_logs_lock:
            self._open_logs.pop(opening_log, None)
            for log in list(self._open_logs)[: -min(limit, _MAX_OPEN_LOGS)]:
                if log.close_if_idle():
                    del self._open_logs[log]
            self._open_logs[opening_log] = None
